"""The coordinator's machine: it proposes a resize, commits it once all are ready, and reports each change once.

All that matters is in the ledger, so engines outlive a coordinator and a new one can take over.
"""

from typing import final

import attrs
from attrs import evolve

from eeplan.elastic import protocol as p
from eeplan.elastic._world import Resize, restamp
from eeplan.elastic.protocol import Sign, Status
from eeplan.errors import PlanError

_SETTLED = (Status.SERVING, Status.DEGRADED)
_BUSY = (Status.SCALING, Status.PREPARED, Status.RECOVERING)


@final
@attrs.frozen(cache_hash=True)
class Coordinator:
    """The coordinator's state. Begin with `Coordinator()`, and let it observe the store."""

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


Next = tuple[Coordinator, tuple[p.Effect, ...]]


def advance_coordinator(coordinator: Coordinator, event: p.Event) -> Next:
    after, effects = _react(coordinator, event)
    if (wait := _wait(after)) != _wait(coordinator):
        effects += (p.Arm(wait and wait[0]),)
    return after, effects


def _wait(c: Coordinator) -> tuple[str, p.Ledger] | None:
    if c.ledger is None or c.idle or c.status in (Status.FAILED, Status.UNKNOWN):
        return None
    return "store" if c.overdue else "prepare", c.ledger


def _react(c: Coordinator, event: p.Event) -> Next:
    match event:
        case p.Observed():
            return _observed(c, event)
        case p.Requested(resize, hold):
            if c.ledger is None or not c.idle:
                now = Status.SCALING if c.status in _SETTLED else c.status
                raise PlanError(
                    f"status={now.value} allows no resize", "ask when it is serving or degraded", field="status"
                )
            if resize.before != c.ledger.world or resize.regroup:
                raise PlanError(
                    "resize starts from another world", f"plan it from epoch {c.ledger.world.epoch}", field="resize"
                )
            resize = restamp(resize, c.ledger.epoch + 1, c.ledger.next_id)
            return evolve(c, resize=resize, hold=hold), (c.ledger.propose(resize),)
        case p.Decided(commit):
            inherited = c.status is Status.SCALING and not commit  # A predecessor's may be cancelled.
            if c.resize is None and not inherited:
                raise PlanError(f"status={c.status.value} has no resize to decide", "request one first", field="status")
            return evolve(c, hold=c.hold and not commit, cancel=c.cancel or not commit), ()
        case p.Lost(member):
            return evolve(c, lost=(c.lost | {member}) & c.running), ()
        case p.TimedOut() if c.ledger and _wait(c):
            if not c.overdue:
                return evolve(c, overdue=True), ()
            reason = "neither the store nor an engine has answered"
            return evolve(c, status=Status.UNKNOWN), (p.Notice(Status.UNKNOWN, c.ledger.world, reason=reason),)
        case p.Started() | p.TimedOut():
            return c, ()
    raise PlanError(
        f"event={event!r} is not for a coordinator", "see eeplan.elastic.protocol for those that are", field="event"
    )


def _observed(c: Coordinator, seen: p.Observed) -> Next:
    ledger, pending = seen.ledger, seen.ledger.pending
    if c.resize and ledger.epoch < c.resize.epoch:
        return c, ()  # The proposal is still on its way.
    news = ledger != c.ledger
    involved = set(pending.bridge if pending else ledger.world.ids)
    c = evolve(c, overdue=c.overdue and not news)
    unmarked = (c.lost & involved) - seen.signed(Sign.GONE)
    writes = tuple(p.Post(p.Mark(ledger.version, member, Sign.GONE)) for member in sorted(unmarked))
    effects = writes or _decide(c, seen)

    status, before = _status(c, seen), c.status
    start = tuple(sorted(involved - c.running)) if pending and pending == c.resize else ()
    c = evolve(c, status=status, ledger=ledger, running=c.running | involved)
    end: tuple[int, ...] = ()
    if status in (*_SETTLED, Status.FAILED):
        kept = frozenset(() if status is Status.FAILED else ledger.world.ids)
        end = tuple(sorted(c.running - kept)) if news or status is not before else ()
        c = Coordinator(status, ledger, running=kept, lost=c.lost & kept)
    if status is not before or start or (news and status in _SETTLED):
        reason = seen.trouble(ledger.world.ids) or ledger.reason
        effects += (p.Notice(status, ledger.world, start, end, reason),)
    return c, effects


def _decide(c: Coordinator, seen: p.Observed) -> tuple[p.Effect, ...]:
    """The commit gate."""
    ledger, pending = seen.ledger, seen.ledger.pending
    if pending is None or pending.regroup:
        return ()
    late = sorted(set(pending.bridge) - seen.signed(Sign.READY))
    if trouble := seen.trouble(pending.bridge):
        return (ledger.abort(trouble),)
    if c.cancel:
        return (ledger.abort("cancelled"),)
    if c.overdue:
        return (ledger.abort(f"members {late} were not ready in time" if late else "no commit came in time"),)
    return () if late or c.hold or pending != c.resize else (ledger.commit(pending.after),)


def _status(c: Coordinator, seen: p.Observed) -> Status:
    ledger, world, pending = seen.ledger, seen.ledger.world, seen.ledger.pending
    gone = c.lost | seen.signed(Sign.GONE)
    same_world = c.ledger is not None and c.ledger.world == world
    if gone >= set(world.ids) or (c.status is Status.FAILED and same_world):
        return Status.FAILED
    if c.status is Status.UNKNOWN and ledger == c.ledger and (pending or seen.trouble(world.ids)):
        return Status.UNKNOWN
    if (gone | seen.signed(Sign.STALLED)) & set(world.ids) or (pending and pending.regroup):
        return Status.RECOVERING
    if c.status is Status.RECOVERING and ledger.epoch > world.epoch:
        return Status.RECOVERING  # Only a commit ends a recovery.
    if pending:
        held = c.hold and seen.signed(Sign.READY) >= set(pending.bridge)
        return Status.PREPARED if held or c.status is Status.PREPARED else Status.SCALING
    awaited = set(c.resize.bridge if c.resize and c.resize.after == world else world.ids)
    switching = ledger.epoch == world.epoch and awaited - gone - seen.signed(Sign.DONE)
    if c.status in _BUSY and switching and not c.overdue:
        return c.status
    return Status.DEGRADED if world.lost else Status.SERVING
