"""The coordinator's machine: it proposes a resize, commits it once all are ready, and reports each change once.

All that matters is in the ledger, so engines outlive a coordinator and a new one can take over.
"""

from collections.abc import Iterable
from typing import Any, final

import attrs
from attrs import evolve

from eeplan._values import MAX_RANKS, brief, items, whole
from eeplan.elastic import protocol as p
from eeplan.elastic._census import ended_members, rewritten_ledger
from eeplan.elastic._world import Resize, plan_resize, restamp
from eeplan.elastic.protocol import Sign, Status
from eeplan.errors import PlanError

_SETTLED = (Status.SERVING, Status.DEGRADED)
_BUSY = (Status.SCALING, Status.PREPARED, Status.RECOVERING)


@final
@attrs.frozen(cache_hash=True)
class Coordinator:
    """The coordinator's state. Begin with `Coordinator()`, and let it observe the store.

    If the store was replaced as well, begin with `running`: every member whose process may be alive.
    """

    status: Status = Status.UNKNOWN
    ledger: p.Ledger | None = None
    resize: Resize | None = None  # Its own request, until that has an outcome.
    hold: bool = False
    cancel: bool = False
    overdue: bool = False
    running: frozenset[int] = frozenset()  # Members that no notice has ended yet.
    lost: frozenset[int] = frozenset()

    @property
    def idle(self) -> bool:
        """Whether a resize may be requested."""
        return self.status in _SETTLED and self.resize is None

    @property
    def busy(self) -> bool:
        """Whether a change is under way. It ends within the deadlines: as `idle`, as FAILED or as UNKNOWN."""
        return not self.idle and self.status not in (Status.FAILED, Status.UNKNOWN)

    @property
    def removable(self) -> tuple[int, ...]:
        """Every member that has had a part and will never have one again, so that its process may be deleted."""
        if self.ledger is None:
            return ()
        return tuple(member for member in range(self.ledger.next_id) if member not in self.running)


Next = tuple[Coordinator, tuple[p.Effect, ...]]


def plan_request(coordinator: Coordinator, size: int, **options: Any) -> Resize | None:
    """`plan_resize`, or None if the cluster is at `size` without the members in `leave`, or on its way there."""
    ledger = coordinator.ledger
    if ledger is None:
        raise _not_idle(coordinator)
    leave = None
    if options.get("leave") is not None:
        leave = [whole("leave", member) for member in items("leave", options["leave"], MAX_RANKS)]
    under_way = coordinator.resize or ledger.pending
    goal = under_way.after if under_way else ledger.world
    have_left = all(member < ledger.next_id and member not in goal.ids for member in leave or ())
    if goal.size == whole("size", size, 1, MAX_RANKS) and have_left:
        return None
    return plan_resize(ledger.world, size, **{**options, "leave": leave})


def advance_coordinator(coordinator: Coordinator, event: p.Event) -> Next:
    after, effects = _react(coordinator, event)
    if _wait(after) != _wait(coordinator):
        effects += (p.Arm(_deadline(after)),)
    return after, effects


def _deadline(state: Coordinator) -> str | None:
    if not state.busy:
        return None
    return "store" if state.overdue else "prepare"


def _wait(state: Coordinator) -> object:
    """What the coordinator waits for. The timer starts again whenever this changes."""
    return (_deadline(state), state.ledger) if state.busy else None


def _react(state: Coordinator, event: p.Event) -> Next:
    match event:
        case p.Observed():
            return _observed(state, event)
        case p.Census():
            return _census(state, event)
        case p.Requested(resize, hold):
            return _requested(state, resize, hold)
        case p.Decided(commit):
            cancels_a_predecessors = state.status is Status.SCALING and not commit
            if state.resize is None and not cancels_a_predecessors:
                cause = f"status={state.status.value} has no resize to decide"
                raise PlanError(cause, "request one first", field="status")
            return evolve(state, hold=False) if commit else evolve(state, cancel=True), ()
        case p.Lost(member):
            return evolve(state, lost=(state.lost | {member}) & state.running), ()
        case p.StoreLost():
            return _lose_track(state, "the store does not answer; replace it")
        case p.TimedOut() if state.busy and state.overdue:
            return _lose_track(state, "neither the store nor an engine has answered")
        case p.TimedOut() if state.busy:
            return evolve(state, overdue=True), ()
        case p.Started() | p.TimedOut():
            return state, ()
    raise PlanError(
        f"event={brief(event)} is not for a coordinator",
        "see eeplan.elastic.protocol for those that are",
        field="event",
    )


def _not_idle(state: Coordinator) -> PlanError:
    status = Status.SCALING if state.status in _SETTLED else state.status
    return PlanError(f"status={status.value} allows no resize", "ask when it is serving or degraded", field="status")


def _requested(state: Coordinator, resize: Resize, hold: bool) -> Next:
    ledger = state.ledger
    goes_on = state.busy and not state.cancel
    if state.resize and goes_on and _is_repeat(resize, state.resize):
        return state, ()
    if ledger is None or not state.idle:
        raise _not_idle(state)
    if resize.before != ledger.world or resize.regroup:
        raise PlanError("resize starts from another world", f"plan it from epoch {ledger.world.epoch}", field="resize")
    resize = restamp(resize, ledger.epoch + 1, ledger.next_id)
    return evolve(state, resize=resize, hold=hold), (ledger.propose(resize),)


def _is_repeat(asked: Resize, under_way: Resize) -> bool:
    if asked.before != under_way.before or asked.after.size != under_way.after.size:
        return False
    first_id = under_way.joining[0].id if under_way.joining else max(asked.bridge) + 1
    return restamp(asked, under_way.epoch, first_id) == under_way


def _lose_track(state: Coordinator, reason: str) -> Next:
    if state.ledger is None or state.status in (Status.UNKNOWN, Status.FAILED):
        return state, ()
    return evolve(state, status=Status.UNKNOWN), (p.Notice(Status.UNKNOWN, state.ledger.world, reason=reason),)


def _mark_gone(version: int, members: Iterable[int]) -> tuple[p.Effect, ...]:
    return tuple(p.Post(p.Mark(version, member, Sign.GONE)) for member in sorted(members))


def _census(state: Coordinator, census: p.Census) -> Next:
    if not state.running:
        return state, ()
    ended = ended_members(census, state.running, state.lost)
    silent = census.silent(state.running - ended)
    undeclared = ended - census.ended
    remembered = state.ledger
    if remembered and state.resize and state.resize.epoch > remembered.epoch:
        remembered = remembered.propose(state.resize).new  # The old store may have taken it.
    ledger = rewritten_ledger(census, remembered, state.running)
    if silent or undeclared or ledger is None:
        state, notices = _lose_track(state, f"the store has no ledger; waiting for members {silent}, or for lost()")
        return state, _mark_gone(p.CENSUS_VERSION, undeclared) + notices
    # SCALING lasts until all have switched, so no notice ends a leaver before that.
    lost = state.lost | ended.intersection(ledger.world.ids)
    return evolve(state, status=Status.SCALING, ledger=ledger, overdue=False, lost=lost), (p.Swap(None, ledger),)


def _observed(state: Coordinator, seen: p.Observed) -> Next:
    ledger = seen.ledger
    if state.resize and ledger.epoch < state.resize.epoch:
        return state, ()  # The proposal is still on its way.
    if state.ledger is None:
        state = evolve(state, running=frozenset())  # No census was needed.
    is_news = ledger != state.ledger
    if is_news:
        state = evolve(state, overdue=False)
    involved = set(ledger.pending.bridge if ledger.pending else ledger.world.ids)
    unmarked = (state.lost & involved) - seen.signed(Sign.GONE)
    effects = _mark_gone(ledger.version, unmarked) or _decide(state, seen)

    status = _status(state, seen)
    changed = status is not state.status
    reason = _reason(state, seen, status)
    start: tuple[int, ...] = ()
    if ledger.pending and ledger.pending == state.resize:
        start = tuple(sorted(involved - state.running))
    state = evolve(state, status=status, ledger=ledger, running=state.running | involved)
    end: tuple[int, ...] = ()
    if status in (*_SETTLED, Status.FAILED):
        kept = frozenset(() if status is Status.FAILED else ledger.world.ids)
        end = tuple(sorted(state.running - kept))
        state = Coordinator(status, ledger, running=kept, lost=state.lost & kept)
    has_settled_anew = is_news and status in _SETTLED
    if changed or start or has_settled_anew:
        effects += (p.Notice(status, ledger.world, start, end, reason),)
    return state, effects


def _decide(state: Coordinator, seen: p.Observed) -> tuple[p.Effect, ...]:
    """The commit gate."""
    ledger = seen.ledger
    pending = ledger.pending
    if pending is None or pending.regroup:
        return ()
    late = sorted(set(pending.bridge) - seen.signed(Sign.READY))
    if trouble := seen.trouble(pending.bridge):
        return (ledger.abort(trouble),)
    if state.cancel:
        return (ledger.abort("cancelled"),)
    if state.overdue and seen.absent:  # The others only wait for those.
        return (ledger.abort(f"members {list(seen.absent)} were not ready in time: they never connected"),)
    if state.overdue:
        return (ledger.abort(f"members {late} were not ready in time" if late else "no commit came in time"),)
    if late or state.hold or pending != state.resize:
        return ()
    return (ledger.commit(pending.after),)


def _status(state: Coordinator, seen: p.Observed) -> Status:
    ledger = seen.ledger
    world = ledger.world
    pending = ledger.pending
    gone = state.lost | seen.signed(Sign.GONE)
    failing = (gone | seen.signed(Sign.STALLED)) & set(world.ids)
    had_failed = state.status is Status.FAILED and state.ledger is not None and state.ledger.world == world
    cannot_recover = gone >= set(world.ids) or (failing and not world.regroups)
    if had_failed or cannot_recover:
        return Status.FAILED
    is_still_silent = state.status is Status.UNKNOWN and ledger == state.ledger
    if is_still_silent and (pending or seen.trouble(world.ids)):
        return Status.UNKNOWN
    if failing or (pending and pending.regroup):
        return Status.RECOVERING
    if state.status is Status.RECOVERING and ledger.epoch > world.epoch:
        return Status.RECOVERING  # Only a commit ends a recovery.
    if pending:
        held = state.hold and seen.signed(Sign.READY) >= set(pending.bridge)
        return Status.PREPARED if held or state.status is Status.PREPARED else Status.SCALING
    awaited = state.resize.bridge if state.resize and state.resize.after == world else world.ids
    switching = ledger.epoch == world.epoch and set(awaited) - gone - seen.signed(Sign.DONE)
    if state.status in _BUSY and switching and not state.overdue:
        return state.status
    return Status.DEGRADED if world.lost else Status.SERVING


def _reason(state: Coordinator, seen: p.Observed, status: Status) -> str:
    """Why the status is what it is. The ledger's reason is that of its last change, which may be long past."""
    ledger = seen.ledger
    if lost := state.lost.intersection(ledger.world.ids) - seen.signed(Sign.GONE):
        return f"member {min(lost)} is gone"
    if trouble := seen.trouble(ledger.world.ids):
        return trouble
    aborted = ledger.epoch > ledger.world.epoch and status in _SETTLED
    lost_joiners = sorted(state.lost - set(ledger.world.ids))
    if aborted and lost_joiners and f"member {lost_joiners[0]} " not in ledger.reason:
        return f"{ledger.reason}; member {lost_joiners[0]} is gone"  # A peer may have noticed first.
    return ledger.reason
