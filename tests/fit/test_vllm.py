"""A rank holds what vLLM's own model classes allocate for it: `tests/vllm/run tests/fit -k vllm_allocates`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from eeplan import Layout
from eeplan.weights import Checkpoint
from eeplan.weights._ranks import cuts, stage_bytes
from eeplan.weights._sized import sized
from tests.vllm.servers import ENVIRONMENT, REAL_SERVERS

pytestmark = REAL_SERVERS
# A published config, tp, pp, dp and ep.
CASES = [
    ("llama-3.1-70b", 16, 1, 1, 1),
    ("llama-3.1-70b", 4, 3, 1, 1),
    ("deepseek-v3", 4, 1, 8, 32),
    ("deepseek-v3", 8, 2, 1, 1),
    ("minimax-m2", 4, 1, 2, 8),
    ("mixtral-8x7b", 2, 1, 4, 8),
    ("qwen3-235b-a22b", 8, 1, 4, 32),
    ("qwen3-235b-a22b", 4, 1, 2, 1),
    ("qwen3-next-80b-a3b", 4, 1, 2, 8),
]


def test_a_rank_holds_what_vllm_allocates(shared, tmp_path):
    """In bfloat16: the quantised layers need a GPU."""
    cases, ours = [], []
    for name, tp, pp, dp, ep in CASES:
        published = json.loads((shared / "models" / f"{name}.json").read_text())
        config = {key: value for key, value in published.items() if key not in ("auto_map", "quantization_config")}
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        cases.append([str(tmp_path / name), tp, pp, dp, ep])
        weights = sized(Checkpoint.from_hf_config(config))
        layout = Layout(tp=tp, pp=pp, convention="vllm")
        stages = stage_bytes(weights, layout, cuts(weights.model, layout, dp, ep, redundant=0), draft=False)
        ours.append(pytest.approx([held.total for held in stages], rel=2e-3))
    done = subprocess.run(
        [os.environ["EEPLAN_VLLM_PYTHON"], Path(__file__).with_name("vllm_rank.py")],
        input=json.dumps(cases),
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line.removeprefix("BYTES") for line in done.stdout.splitlines() if line.startswith("BYTES")]
    assert list(map(json.loads, lines)) == ours
