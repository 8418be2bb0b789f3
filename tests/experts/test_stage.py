import os
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

from eeexec import ExecError, PeerError, local
from eeexec.experts import stage
from eeexec.groups import Group
from eeplan import PlanError
from eeplan.experts import Placement, place, plan_moves

LOADS = np.random.default_rng(0).lognormal(0, 1, (3, 12))


def checkpoint(layer, expert):
    generator = torch.Generator().manual_seed(layer * 100 + expert + 1)
    up, down = torch.randn(2, 64 + layer, 96, generator=generator)
    return up.bfloat16(), down.to(torch.float8_e4m3fn), torch.tensor(float(expert))


def holding(placement, rank, device="cpu"):
    """A rank's weights. One that is not in `placement` gets a blank slot a layer."""
    rows = placement.slots[:, rank].tolist() if rank < placement.ranks else [[-1]] * placement.layers
    return [[tuple(t.to(device) for t in checkpoint(n, e)) for e in row] for n, row in enumerate(rows)]


def contents(weights):
    return [[[t.float().cpu().numpy().tobytes() for t in expert] for expert in slots] for slots in weights]


def resize(before, after, slots=6, spare=None, **gone):
    old = place(LOADS, before, 6)
    return plan_moves(old, place(LOADS[::-1], after, slots, previous=old, **gone), spare=spare, **gone)


def shuffle(spare):
    rng = np.random.default_rng(0)
    old, new = (Placement(rng.permuted([range(12)] * 3, axis=1).reshape(3, 4, 3)) for _ in range(2))
    return plan_moves(old, new, spare=spare)


def _apply(me, plans, device="cpu"):
    group, counts = me.group(device=device), []
    for plan in plans:
        group.restore()
        rank = plan.members[me.rank]
        weights = holding(plan.old, rank, device)
        before = contents(weights)
        stage(plan, weights, group, reload=checkpoint)  # Dropped: an abort.
        staged = stage(plan, weights, group, reload=checkpoint)
        assert rank >= plan.old.ranks or contents(weights) == before
        if plan.rounds == 1:
            group.destroy()
        with Operations() as operations:
            staged.switch()
        counts.append(operations.count)
        stays = rank in plan.new_ranks
        assert contents(weights) == (contents(holding(plan.new, plan.new_ranks.index(rank))) if stays else before)
        with pytest.raises(ExecError, match="already"):
            staged.switch()
    return counts


class Operations(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_the_switch_touches_no_tensor_growing_shrinking_or_after_a_death():
    plans = [resize(2, 4), resize(4, 3), resize(4, 2, leaving=[0, 2]), resize(5, 4, dead=[0]), shuffle(None)]
    plans += [resize(2, 4, slots=3), resize(4, 2, slots=8), resize(2, 4, dead=[1])]
    assert plans[-1].reloads
    assert local.run(_apply, 4, plans) == [[0] * len(plans)] * 4


def test_bounded_memory_moves_in_rounds():
    plans = [shuffle(1), shuffle(2), resize(4, 3, spare=1, leaving=[1]), resize(3, 4, 4, spare=1, dead=[0])]
    assert all(plan.rounds > 1 for plan in plans)
    assert np.sum(local.run(_apply, 4, plans), axis=0).all()


def _stacked(me, plan):
    def views(stacks):
        return [list(zip(*stack, strict=True)) for stack in stacks]

    layers = holding(plan.old, me.rank)
    stacks = [[torch.nn.Parameter(torch.stack(kind)) for kind in zip(*slots, strict=True)] for slots in layers]
    alive, allocate, peak = weakref.WeakValueDictionary(), torch.empty_like, 0

    def counted(like):
        nonlocal peak
        tensor = allocate(like)
        alive[id(tensor)] = tensor
        peak = max(peak, len(alive))
        return tensor

    torch.empty_like = counted
    with torch.no_grad():
        weights = views(stacks)
    stage(plan, weights, me.group(), in_place=True).switch()
    with torch.no_grad():
        return contents(views(stacks)) == contents(holding(plan.new, me.rank)), peak // 3


@pytest.mark.parametrize("spare", [1, 2])
def test_stacked_parameters_change_in_place_within_the_spare_memory(spare):
    assert local.run(_stacked, 4, shuffle(spare)) == [(True, spare)] * 4


def _fault(me, fault):
    plan, group, store = shuffle(None), me.group(timeout=250), me.store()
    weights = holding(plan.old, me.rank)
    if me.rank == 1:
        if fault == "dies":
            os._exit(1)
        if fault == "dies midway":
            torch.empty_like = lambda _: os._exit(1)
        if fault in ("stalls", "stalls midway"):
            stall = torch.empty_like = lambda _: (store.wait(["0", "2", "3"]), os._exit(1))
            if fault == "stalls":
                stall(None)
        if fault == "other plan":
            plan = shuffle(1)
        if fault == "other shapes":
            weights = [[expert[:2] for expert in slots] for slots in weights]
    before = contents(weights)
    with pytest.raises(PeerError) as caught:
        stage(plan, weights, group, timeout=1 if "stalls" in fault else 200)
    store.set(str(me.rank), "")
    store.wait(["0", "2", "3"])  # With the exception in hand, this rank must not keep the others waiting.
    assert contents(weights) == before and not group.alive
    return str(caught.value)


@pytest.mark.parametrize("fault", ["dies", "dies midway", "stalls", "stalls midway", "other plan", "other shapes"])
def test_a_fault_frees_everyone_and_leaves_the_old_weights(fault):
    messages = local.run(_fault, 4, fault, may_die=[1], timeout=50)
    expected = "rank 1 has another move plan" if "other" in fault else "deadline"
    assert all(expected in messages[rank] for rank in (0, 2, 3))


ALONE = plan_moves(Placement([[[0, 1], [2, 3]]]), Placement([[[0, 1, 2, 3]]]), dead=[1])
ONE = checkpoint(0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plan": None}, "plan=None"),
        ({"plan": shuffle(None)}, "group has 1 ranks"),
        ({"group": None}, "group=None"),
        ({"reload": None}, "reloads 2 experts"),
        ({"reload": lambda layer, expert: None}, r"reload\(0, \d\)=None"),
        ({"reload": lambda layer, expert: checkpoint(1, expert)}, "return tensors like"),
        ({"timeout": 0}, "timeout=0"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"in_place": True}, "pass 4"),
        ({"weights": []}, "0 layers"),
        ({"weights": [(ONE, ONE)]}, "pass a list"),
        ({"weights": [[ONE]]}, "pass 2"),
        ({"weights": [[ONE[0], ONE[0]]]}, "tuple of tensors"),
        ({"weights": [[ONE, ONE]]}, "shares memory"),
        ({"weights": [[ONE, checkpoint(1, 0)]]}, "like slot 0"),
        ({"weights": [[(torch.ones(2, 2).T,)] * 2]}, "contiguous"),
    ],
)
def test_bad_input_is_refused(change, message):
    group = Group(dist.HashStore(), "alone", 0, 1)
    arguments = {"plan": ALONE, "weights": holding(ALONE.old, 0), "group": group, "reload": checkpoint}
    with pytest.raises(PlanError, match=message):
        stage(**arguments | change)


def test_later_rounds_without_their_group_are_refused_before_any_change():
    plan = plan_moves(Placement([[[0, 1, 2]]]), Placement([[[1, 2, 0]]]), spare=1)
    group, weights = Group(dist.HashStore(), "alone", 0, 1), holding(plan.old, 0)
    staged = stage(plan, weights, group)
    group.destroy()
    with pytest.raises(ExecError, match="keep it"):
        staged.switch()
    assert contents(weights) == contents(holding(plan.old, 0))


def _apply_on(me, device):
    if device == "npu":
        import torch_npu  # noqa: F401
    getattr(torch, device).set_device(me.rank)
    return _apply(me, [resize(2, 2, slots=8)], device)


@pytest.mark.parametrize("device", [pytest.param(d, marks=getattr(pytest.mark, d)) for d in ("cuda", "npu")])
def test_two_devices_trade_experts(device):
    if getattr(torch, device).device_count() < 2:
        pytest.skip("needs two devices")
    assert local.run(_apply_on, 2, device) == [[0], [0]]
