"""`eeplan transfer` and `eeplan rehearse`."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest
import torch

from eeexec import local
from eeexec.cli import main
from eeexec.cli._output import libraries_on_stderr
from eeexec.cli._rehearsal import Rehearsal
from eeexec.kv._generation import Generation
from eeplan import Layout, kv
from tests.kv.helpers import attention
from tests.transports import isolated

PLAN = "transfer --model deepseek-v3 --prefill tp=8,dcp=2 --decode tp=4 --tokens 5000"
TINY = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
STATE = dict.fromkeys(("linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"), 2)
EVERY_KIND = TINY | STATE | {
    "layer_types": ["full_attention", "sliding_attention", "chunked_attention", "linear_attention"],
    "sliding_window": 20, "attention_chunk_size": 32, "num_nextn_predict_layers": 1,
    "linear_num_value_heads": 4, "linear_value_head_dim": 4,
}  # fmt: skip
SPARSE = TINY | {"kv_lora_rank": 128, "qk_rope_head_dim": 8, "index_head_dim": 128}


@pytest.fixture
def eeplan(capsys):
    def run(line):
        return main(shlex.split(line)), *capsys.readouterr()

    return run


def config(folder, keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


def test_what_a_rank_prints_stays_out_of_the_result(capfd):
    with libraries_on_stderr():
        subprocess.run(["echo", "connected"], check=True)
    subprocess.run(["echo", "result"], check=True)
    assert tuple(capfd.readouterr()) == ("result\n", "connected\n")


def test_a_plan_as_json(eeplan):
    status, out, _ = eeplan(f"{PLAN} --json --cached 1000 --draft")
    plan = json.loads(out)
    assert status == 0 and plan["total_bytes"] == sum(leg["bytes"] for leg in plan["legs"]) == 4 * 62 * 4000 * 1152


@pytest.mark.parametrize("layout", ["tp=2,pp=2,layer_split=31,30", "'tp = 2 pp=2, layer-split=(31, 30),'"])
def test_a_plan_as_a_table(eeplan, layout):
    status, out, _ = eeplan(f"{PLAN} --prefill {layout}")
    assert status == 0 and "Layout(tp=2, pp=2, layer_split=(31, 30))" in out and "31-60" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decode tp=4,dcp=3", "--decode: dcp=3 does not divide tp=4; use dcp=2 or 4"),
        ("--decode 4", "is not KEY=VALUE"),
        ("--decode tp=4,tp=2", "given twice"),
        ("--decode blocksize=4", "did you mean 'block_size'"),
        ("--decode tp=four", "tp='four' is not a whole number"),
        ("--tokens 0", "--tokens=0 is too small"),
        ("--tokens 999999999999", "past the limit"),
        ("--cached 5001", "use 5,000 or less"),
        ("--model nowhere.json", "does not exist"),
    ],
)
def test_bad_input_gives_status_2_and_one_line(eeplan, flags, message):
    status, out, err = eeplan(f"{PLAN} {flags}")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_planning_loads_nothing_heavy():
    code = f"import sys; from eeexec.cli import main; main({PLAN.split()}); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120).stdout
    assert "numpy" in out.split() and not {"torch", "matplotlib", "hypothesis"} & set(out.split())


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (EVERY_KIND, "--prefill tp=2,pcp=2 --decode pp=2,block_size=7 --dtype fp8_per_token_head --draft --cached 9"),
        (SPARSE, "--prefill tp=2,dcp=2 --decode tp=2 --dtype fp8_ds_mla"),
    ],
)
def test_a_rehearsal_verifies_every_cache_kind(eeplan, tmp_path, keys, flags):
    status, out, _ = eeplan(f"rehearse --model {config(tmp_path, keys)} --tokens 75 {flags} --json")
    result = json.loads(out)
    assert (status, result["verified"]) == (0, True) and result["bytes_per_second"] > 0


def test_a_rehearsal_too_large_for_the_machine_is_refused(eeplan):
    status, _, err = eeplan("rehearse --model kimi-k2 --prefill tp=8 --decode tp=8 --tokens 50000000")
    assert status == 2 and "too much for one machine" in err


def _rehearse(me, transport, damage):
    if damage is not None:
        stage = Generation.stage

        def damaging(engine, effect):
            stage(engine, effect)
            leg = effect.step.sections[-1].leg  # the ragged end
            slot = {"inside": leg.dst_slots[0], "outside": leg.dst_slots[-1] + leg.lengths[-1]}[damage]
            if not engine._sending:
                engine._cache.tensors["attention", 1][0].flatten(0, 1).view(torch.uint8)[slot, 0, 0] += 1

        Generation.stage = damaging
    routes = kv.plan_routes(attention(2), Layout(), Layout(tp=2))
    return Rehearsal(routes, range(20), 0, transport, "cpu", 60)._locally(me).faults


@pytest.mark.parametrize("damage", ["inside", "outside"])
def test_a_rehearsal_finds_one_wrong_byte(damage):
    faults = local.run(_rehearse, 3, "torch", damage)[0]
    assert faults == [f"decode rank {rank}: 1 wrong bytes in attention layer 1 k" for rank in (0, 1)]


@pytest.mark.parametrize("transport", ["mooncake", "nixl"])
def test_a_rehearsal_on_a_transfer_engine(transport):
    if reason := isolated.obstacle(transport):
        pytest.skip(reason)
    assert isolated.run(transport, _rehearse, 3, transport, None) == [[]] * 3


def test_a_rehearsal_under_torchrun(tmp_path):
    """torchrun's own store listens on every interface, so it runs where there is only loopback."""
    if reason := isolated.obstacle("mooncake"):
        pytest.skip(reason)
    out = isolated.run("mooncake", _torchrun, 1, config(tmp_path, TINY))[0]
    assert out.count("verified every byte on 2 decode ranks") == 1


def _torchrun(me, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"-m torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {port} "
    command += f"-m eeexec.cli rehearse --model {folder} --prefill tp=1 --decode tp=2 --tokens 50"
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "text": True, "check": True, "timeout": 110}
    return subprocess.run([sys.executable, *command.split()], stdout=subprocess.PIPE, **options).stdout
