"""The caches of the newest families between real servers, whose network is a toy. Run with `make test-sglang`."""

import json
import re

import pytest

from tests.sglang.families import COMMON, FAMILIES
from tests.sglang.servers import Decode, Prefill, background, generate
from tests.sglang.test_kv_servers import assert_nothing_is_held

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(1500)]

TOY = ("--load-format=dummy", "--dtype=bfloat16", "--max-running-requests=8", "--max-total-tokens=16384")
# On and off the ends of cells, windows, pages and chunks.
LENGTHS = (1, 3, 4, 127, 128, 129, 255, 256, 257, 259, 383, 512, 515, 1100)
NEW_TOKENS = 6
WRONG = 0


@pytest.mark.parametrize("name", FAMILIES)
def test_every_cell_that_decode_reads_has_arrived(folder, start, name):
    family = FAMILIES[name]
    model = folder / name
    model.mkdir()
    config = COMMON | {"model_type": name, "architectures": [family.architecture]} | family.config
    (model / "config.json").write_text(json.dumps(config))
    toy = {"SGLANG_EXTERNAL_MODEL_PACKAGE": "sglang_toy", "TOY_ARCHITECTURE": family.architecture}
    toy |= {"SGLANG_PROBE": "toy", "TOY_CONV": json.dumps(family.conv)}
    options = {"model": model, "parts": "kv", "ranks": 2, "environment": toy}
    prefill = start(Prefill, *TOY, "--chunked-prefill-size=512", *family.prefill, **options)
    decode = start(Decode, *TOY, *family.decode, **options)

    def answer(prompt):
        return generate(prefill, decode, prompt, NEW_TOKENS)["output_ids"]

    tokens = range(20, 20 + len(LENGTHS))
    for more in (0, 300):  # The second round finds the first one's prefixes, where they are cached.
        prompts = [[token] * (length + more) for token, length in zip(tokens, LENGTHS, strict=True)]
        answers = list(background.map(answer, prompts))
        assert answers == [[token] * NEW_TOKENS for token in tokens], re.findall("toy: .*", decode.log.read_text())

    # Prefill answers 8 to a cache of 7s. Each of the toy's checks must see that.
    assert answer([7] * 258 + [8])[:2] == [8, WRONG]
    counts = re.findall(r"toy: (\d+) of (\d+) caches are wrong for 259 x token 8", decode.log.read_text())
    assert counts and all(wrong == total for wrong, total in counts)
    assert_nothing_is_held(prefill)
