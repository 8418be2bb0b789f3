"""For real devices: `pytest -m cuda` or `-m npu`. With one device, all that needs no second one runs."""

import time
from datetime import timedelta

import pytest
import torch

from eeexec import PeerError, devices, local
from eeexec.cli import _device_runs
from eeexec.experts import stage
from eeexec.kv import gather_heads
from eeplan.experts import Placement, plan_moves
from tests.devices import work
from tests.devices.harness import in_thread, simulated

EVERY_ACCELERATOR = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "npu")]
)


@EVERY_ACCELERATOR
@pytest.mark.parametrize("check", _device_runs.CHECKS)
def test_the_doctors_check(kind, check):
    (finding,) = _device_runs.Launcher(kind, timeout=180).run([check])
    if finding.status == "absent":
        pytest.skip(finding.found)
    assert finding.status == "ok", finding.found


def _use_a_group(me, device):
    """Experts move in a thread that has chosen no device, heads are gathered, and a guard keeps its deadline."""
    group = me.group(device=device)
    rows = [[2 * rank, 2 * rank + 1] for rank in range(me.size)]
    plan = plan_moves(Placement([rows]), Placement([[row[::-1] for row in reversed(rows)]]))
    weights = [[work.expert(number, device) for number in rows[me.rank]]]
    in_thread(lambda: stage(plan, weights, group)).result().switch()
    assert work.experts_in(weights) == plan.new.slots[:, me.rank].tolist()

    heads = gather_heads(torch.full((me.size, 1, 4), float(me.rank), device=device), group)
    assert heads[0, :, 0].tolist() == list(range(me.size))

    with group.guard():
        assert work.launch_a_step(group).item() == me.size
    me.store().set(f"stepped/{me.rank}", "")
    me.store().wait([f"stepped/{rank}" for rank in range(me.size)], timedelta(seconds=100))
    with pytest.raises(PeerError, match="deadline"), group.guard(0.01):
        while group.alive:
            time.sleep(0.01)
    group.restore()
    assert work.launch_a_step(group).item() == me.size


def _on_hardware(me, kind):
    device = f"{kind}:{me.rank}"
    devices.get(device)  # This imports torch_npu.
    getattr(torch, kind).set_device(me.rank)
    _use_a_group(me, device)


@EVERY_ACCELERATOR
def test_a_group_on_one_device_or_two(kind):
    local.run(_on_hardware, min(2, getattr(torch, kind).device_count()), kind)


@simulated(2, kinds=["cuda"])
def test_that_test_on_the_simulator(me):
    _use_a_group(me.local, me.device)
