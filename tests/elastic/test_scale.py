"""What a request for a size comes to, in each state of the coordinator."""

import attrs
import pytest

from eeplan import PlanError
from eeplan.elastic import Coordinator, Status, World, advance, plan_resize
from eeplan.elastic import protocol as p
from eeplan.elastic._scale import ScaleAction, draining, may_commit, plan_scale

WORLD = World.of(3, experts=8, slots_per_rank=4)


def after(state, *events):
    for event in events:
        state, _ = advance(state, event)
    return state


def seen(ledger, sign=None):
    marks = {p.Mark(ledger.version, member, sign) for member in WORLD.ids} if sign else ()
    return p.Observed(ledger, frozenset(marks))


SHRINK = plan_resize(WORLD, 2)
PROPOSED = p.Ledger.of(WORLD).propose(SHRINK).new
IDLE = after(Coordinator(), seen(p.Ledger.of(WORLD)))
PREPARING = after(IDLE, p.Requested(SHRINK, hold=True), seen(PROPOSED))
PREPARED = after(PREPARING, seen(PROPOSED, p.Sign.READY))
COMMITTED = after(PREPARED, p.Decided(commit=True), seen(PROPOSED.commit(SHRINK.after).new))


@pytest.mark.parametrize(
    ("state", "size", "action"),
    [
        (IDLE, 2, ScaleAction.BEGIN),
        (IDLE, 3, ScaleAction.WAIT),
        (PREPARING, 2, ScaleAction.WAIT),
        (PREPARING, 3, ScaleAction.CANCEL),
        (PREPARED, 3, ScaleAction.CANCEL),
        (COMMITTED, 2, ScaleAction.WAIT),
    ],
)
def test_a_request(state, size, action):
    assert plan_scale(state, size, maximum=4) is action


@pytest.mark.parametrize(
    ("state", "size", "field", "cure"),
    [
        (IDLE, 1, "size", "the minimum size is 2"),
        (IDLE, 5, "size", "the maximum size is 4"),
        (PREPARING, 1, "size", "the minimum size is 2"),
        (PREPARING, 4, "status", "wait for it, or ask for 3 to call it off"),
        (COMMITTED, 3, "status", "wait for it"),
        (attrs.evolve(IDLE, status=Status.FAILED), 3, "status", "restart it"),
    ],
)
def test_a_refusal(state, size, field, cure):
    with pytest.raises(PlanError) as refusal:
        plan_scale(state, size, maximum=4)
    assert (refusal.value.field, refusal.value.cure) == (field, cure)


def test_leavers_drain_from_when_all_are_prepared_and_the_commit_waits_for_them():
    assert [draining(state, everyone=False) for state in (IDLE, PREPARING, PREPARED, COMMITTED)] == [(), (), (2,), (2,)]
    assert [may_commit(PREPARED, drained, everyone=False) for drained in ([], [0], [2])] == [False, False, True]
    assert [may_commit(PREPARED, drained, everyone=True) for drained in ([2], [0, 1, 2])] == [False, True]
    assert not may_commit(PREPARING, [2], everyone=False)
    assert not may_commit(after(PREPARED, p.Decided(commit=False)), [2], everyone=False)
