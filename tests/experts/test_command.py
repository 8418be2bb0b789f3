import json
import subprocess
import sys

import numpy as np
import pytest

from eeexec.cli import main
from eeexec.expert_files import read_placement, write_placement
from eeplan.experts import place

CONFIG = {  # One dense layer and two with experts, of 3 x 1024 x 512 x 2 bytes each
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "vocab_size": 100,
    "torch_dtype": "bfloat16",
}
EXPERT_BYTES = 3 * 2**20
LOADS = np.random.default_rng(0).lognormal(5, 0.6, (3, 16)).round() * [[0], [1], [1]]
OLD = place(LOADS[:, ::-1], 4, 5)
SIZE = "--ranks 4 --slots-per-rank 5"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flat = OLD.slots[1:].reshape(2, -1)
    by_slot = np.take_along_axis(LOADS[1:] / OLD.replicas[1:], flat, 1).tolist()
    for name, document in {
        "config": CONFIG,
        "loads": {"logical_count": LOADS.tolist()},
        "idle": {"logical_count": (LOADS * 0).tolist()},
        "vllm": {"expert_load_window": [by_slot], "physical_to_logical_map": flat.tolist()},
        "bare": by_slot,
        "hot": [[1000] + [1] * 15] * 3,
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    write_placement(OLD, "old.json", "sglang")


@pytest.fixture
def report(capsys):
    def run(words):
        assert main(["place", *words.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_figures_are_those_of_the_file_that_it_writes(report):
    said = report(f"loads.json {SIZE} --previous old.json --model . --link-gbps 8 --out new.json --format sglang")
    new = read_placement("new.json", ranks=4)
    arrivals = (new.slots[..., None] != OLD.slots[:, :, None]).all(axis=3).sum(axis=2)
    assert not arrivals[0].any() and (said["layers"], said["slots"]) == (2, 40)
    assert said["moved"] == arrivals.sum() > 0 and said["gib"] == said["moved"] * EXPERT_BYTES / 2**30
    assert arrivals.sum(axis=0).max() <= round(said["seconds"] * 1e9 / EXPERT_BYTES) <= said["moved"]
    assert (said["before"]["worst_layer"], said["after"]["worst_layer"]) == (OLD.balance(LOADS), new.balance(LOADS))


@pytest.mark.parametrize("files_given", ["vllm.json", "bare.json --previous old.json"])
def test_loads_by_slot_give_what_those_by_expert_do(report, files_given):
    by_expert, by_slot = (report(f"{f} {SIZE} --model .") for f in ("loads.json --previous old.json", files_given))
    assert by_slot["experts"] == 16 and by_slot["moved"] == by_expert["moved"]
    assert by_slot["after"] == pytest.approx(by_expert["after"])


@pytest.mark.parametrize(("form", "rows"), [("sglang", 3), ("vllm-ascend", 2), ("vllm-ascend-0.23", 2), ("eeplan", 2)])
@pytest.mark.parametrize("loads", ["loads.json", "vllm.json"])
def test_each_format_gets_the_rows_that_it_wants_and_is_a_previous(report, loads, form, rows):
    report(f"{loads} {SIZE} --model . --out new.json --format {form}")
    assert read_placement("new.json", ranks=4).layers == rows
    assert report(f"{loads} {SIZE} --model . --previous new.json")["moved"] == 0


def test_an_idle_window_moves_nothing(report):
    assert report(f"idle.json {SIZE} --previous old.json --out new.json --format sglang")["moved"] == 0
    assert read_placement("new.json", ranks=4) == OLD


def test_a_resize_with_a_cap_that_survives_a_node(report):
    said = report("loads.json --from-ranks 4 --ranks 6 --slots-per-rank 8 --nodes 3 --survive node --max-moved 34%")
    assert (said["before"]["ranks"], said["before"]["survives"], said["after"]["survives"]) == (4, "node", "node")
    assert (said["moved"], said["slots"], said["gib"]) == (48, 144, None)


@pytest.mark.parametrize(
    ("form", "survives", "note"), [("eeplan", "node", ""), ("sglang", "nothing", "--survive node")]
)
def test_it_keeps_what_the_file_was_placed_to_survive_or_says_that_it_does_not(capsys, form, survives, note):
    write_placement(place(LOADS, 4, 8, nodes=2, survive="node"), "safe.json", form)
    words = "hot.json --previous safe.json --ranks 4 --slots-per-rank 8 --nodes 2 --json"
    assert main(["place", *words.split()]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["after"]["survives"] == survives
    assert note in err and bool(note) == bool(err)


def test_the_text_and_no_torch():
    words = f"place loads.json {SIZE} --model .".split()
    code = f"import sys; sys.modules['torch'] = None; from eeexec.cli import main; main({words})"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=200).splitlines()
    assert lines[0] == "2 layers x 16 experts, 1 sample"
    assert [line.split()[:3] for line in lines[2:4]] == [["before", "4", "5"], ["after", "4", "5"]]
    assert "of 40 slots move" in lines[4] and "GiB, in at least" in lines[4]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.json", "cannot read missing.json"),
        ("loads.json vllm.json", "loads differ"),
        ("bare.json --model .", "20 experts a layer, and --model 16; if the loads are by slot"),
        ("loads.json --model deepseek-v3", "loads has 3 layers, and the model 61"),
        ("vllm.json --previous old.json", "add --model"),
        ("vllm.json --out new.json --format sglang", "which layers are dense"),
        ("loads.json --out new.json --format vllm-ascend", "which layers are dense"),
        ("loads.json --out new.json --format vllm", "loads no placement"),
        ("loads.json --format sglang", "add --out"),
        ("loads.json --max-moved 30", "write 30% or 0.3"),
        ("loads.json --survive rank --out new.json", "minimum is 8 slots a rank"),
        ("loads.json --from-ranks 2", "--from-ranks: ranks=2"),
        ("vllm.json --from-ranks 3", "do not fill 3 ranks"),
        ("loads.json --nodes 3", "does not divide"),
        ("loads.json --link-gbps 0 --out new.json", "link_gbps=0"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(capsys, tmp_path, words, message):
    assert main(["place", *words.split(), *SIZE.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new.json").exists()
