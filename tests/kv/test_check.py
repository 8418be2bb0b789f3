"""`kv.check` catches each way in which a plan can be wrong."""

import attrs
import pytest

from eeplan import Layout, PlanError, kv
from eeplan.kv import _transfer
from tests.kv.helpers import attention, bind

TRANSFER = bind(attention(2, layers=4), Layout(tp=4, pp=2, dcp=2), Layout(block_size=8), range(3, 70))
FIRST, *REST = TRANSFER.receives(0)


def changed(**fields):
    return [attrs.evolve(FIRST, **fields), *REST]


@pytest.mark.parametrize(
    ("legs", "message"),
    [
        (REST, "token 3 arrives 0 times"),
        ([FIRST, FIRST, *REST], "token 3 arrives 2 times"),
        (changed(layers=(0,)), "layer 1, head 0, token 3 arrives 0 times"),
        (changed(lengths=FIRST.lengths - 1), "arrives 0 times"),
        (changed(src=1), "prefill rank 1 does not hold token 3"),
        (changed(src=2), "heads that its sender does not hold"),
        (changed(layers=(0, 1, 2)), "its sender does not hold"),
        (changed(src=8), "a rank that does not exist"),
        (changed(src_slots=FIRST.src_slots + 1), "reads token 3 from the wrong slot"),
        (changed(dst_slots=FIRST.dst_slots - 1), "writes slot 1602, which holds no wanted token"),
        (changed(dst_slots=FIRST.dst_slots + 10**6), "holds no wanted token"),
        (changed(lengths=FIRST.lengths * 0), "empty or unpaired runs"),
        (changed(layers=(0, 0, 1)), "repeats a layer"),
        (changed(cell_bytes=1), "a cell size"),
    ],
)
def test_a_broken_plan_is_caught(legs, message):
    with pytest.raises(PlanError, match=message):
        kv.check(TRANSFER, legs)


def test_legs_may_come_in_any_order_and_any_cut():
    assert kv.check(TRANSFER, [*reversed(REST), *FIRST.split(48)]) is None


def test_a_fault_in_the_planner_itself_is_caught(monkeypatch):
    common = _transfer.common
    monkeypatch.setattr(_transfer, "common", lambda src, *rest: common(src._replace(turn=1 - src.turn), *rest))
    with pytest.raises(PlanError, match="does not hold token"):
        kv.check(TRANSFER)


def test_sides_that_disagree_are_caught(monkeypatch):
    monkeypatch.setattr(kv.Transfer, "receives", lambda self, rank: REST)
    with pytest.raises(PlanError, match="not the legs that decode waits for"):
        kv.check(TRANSFER)
