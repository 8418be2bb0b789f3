"""What a request for a size comes to, in a deployment whose operator repeats requests, and whose leavers drain."""

import enum
from collections.abc import Collection

from eeplan._values import MAX_RANKS, whole
from eeplan.elastic._coordinator import Coordinator, plan_request
from eeplan.elastic._world import Resize
from eeplan.elastic.protocol import Status
from eeplan.errors import PlanError


class ScaleAction(enum.Enum):
    BEGIN = "begin"
    WAIT = "wait"  # The deployment is at that size, or on its way there.
    CANCEL = "cancel"  # It is on its way from that size.


class ScaleOutcome(enum.Enum):
    SCALED = "scaled"
    IMPOSSIBLE = "impossible"  # Refused, with nothing changed.
    BUSY = "busy"  # The same, because of the deployment's state.
    NOT_DRAINED = "not drained"
    FAILED = "failed"


def plan_scale(coordinator: Coordinator, size: int, *, maximum: int) -> ScaleAction:
    """Or a `PlanError`, whose field is "status" if the same request could work later."""
    if whole("size", size, 1, MAX_RANKS) > maximum:
        raise PlanError(
            f"size={size} is above --elastic-ep-max-dp-size", f"the maximum size is {maximum}", field="size"
        )
    if not (coordinator.idle or coordinator.busy):
        raise PlanError(f"the deployment's status is {coordinator.status.value}", "restart it", field="status")
    under_way = coordinator.resize
    has_committed = under_way and coordinator.ledger and coordinator.ledger.world == under_way.after
    if under_way and size == under_way.before.size and not has_committed:
        return ScaleAction.CANCEL
    if plan_request(coordinator, size) is None:
        return ScaleAction.WAIT
    if under_way:
        cure = "wait for it" if has_committed else f"wait for it, or ask for {under_way.before.size} to call it off"
        raise PlanError(f"a resize to {under_way.after.size} is under way", cure, field="status")
    return ScaleAction.BEGIN


def must_drain(resize: Resize, *, everyone: bool) -> tuple[int, ...]:
    """The members that finish their requests before the commit."""
    return resize.before.ids if everyone else tuple(member.id for member in resize.leaving)


def draining(coordinator: Coordinator, *, everyone: bool) -> tuple[int, ...]:
    """The members that take no new request now. Until all are prepared, a failure would have cost them for nothing."""
    if coordinator.resize is None or coordinator.status is not Status.PREPARED:
        return ()
    return must_drain(coordinator.resize, everyone=everyone)


def may_commit(coordinator: Coordinator, drained: Collection[int], *, everyone: bool) -> bool:
    awaits_its_commit = coordinator.status is Status.PREPARED and coordinator.hold and not coordinator.cancel
    return awaits_its_commit and all(member in drained for member in draining(coordinator, everyone=everyone))
