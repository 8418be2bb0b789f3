"""One engine's machine, in each of the four roles and in a regroup.

    JOINING --+--> SERVING --> PREPARING --> READY --> GATE --> SWITCHING --> SERVING or LEFT
              +----------------^   |           |                    |
                      SERVING <----+-- abort --+                    v
              a failed step --> ROLL_CALL --> PREPARING ...     ROLL_CALL

The machine reconciles itself with each read of the store, so a missed or repeated read does no harm.
"""

import enum
from typing import final

import attrs
from attrs import evolve

from eeplan._values import within
from eeplan.elastic import protocol as p
from eeplan.elastic._world import Resize, Role, World, plan_regroup
from eeplan.elastic.protocol import Sign, Task
from eeplan.errors import PlanError

MAX_SETBACKS = 5  # Failed attempts to get back to serving, in a row, before an engine stops.


class Phase(enum.Enum):
    JOINING = "joining"  # Has not read the store yet.
    SERVING = "serving"
    PREPARING = "preparing"  # Runs tasks in the background, and may still back out alone.
    READY = "ready"  # Has promised to follow the ledger.
    GATE = "gate"  # Knows of the commit, and serves until a step has told the others.
    SWITCHING = "switching"  # The pause.
    ROLL_CALL = "roll_call"  # Has lost its group, and looks for survivors.
    LEFT = "left"
    STOPPED = "stopped"  # With an error: see `Engine.reason`.


_PREPARE = {
    Role.EXISTING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.NEW: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY, Task.WARM_UP),
    Role.REMAINING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.REMOVING: (Task.CONNECT, Task.MOVE, Task.MIN_KV_MEMORY),
}
_SWITCH = (Task.FINISH_MOVE, Task.SWITCH, Task.MAX_COUNTERS, Task.WARM_GROUP, Task.CAPTURE)
_PAUSE = {Role.EXISTING: _SWITCH, Role.NEW: _SWITCH, Role.REMAINING: _SWITCH, Role.REMOVING: _SWITCH[:1]}
_DEADLINE = {
    Phase.JOINING: "store",
    Phase.PREPARING: "prepare",
    Phase.READY: "prepare",
    Phase.GATE: "step",
    Phase.SWITCHING: "step",
    Phase.ROLL_CALL: "roll_call",
}


@final
@attrs.frozen(cache_hash=True)
class Engine:
    """The state of the member with this id. Begin with `Engine(member)` and the event `Started`."""

    member: int = attrs.field(validator=within())
    phase: Phase = Phase.JOINING
    world: World | None = None
    resize: Resize | None = None
    tasks: tuple[Task, ...] = ()  # The first is running.
    can_step: bool = False
    closed: int = 0  # No attempt up to this epoch, other than `world`, can commit.
    overdue: bool = False
    witness: bool = False  # Knows that no earlier world can complete another step.
    setbacks: int = 0
    reason: str = p.reason_field()

    @property
    def vote(self) -> int:
        """What this rank knows of the latest attempt: twice its epoch, plus one for a commit."""
        return 2 * self.resize.epoch + 1 if self.resize and self.phase is Phase.GATE else 2 * self.closed


Next = tuple[Engine, tuple[p.Effect, ...]]


def advance_engine(engine: Engine, event: p.Event) -> Next:
    if engine.phase in (Phase.LEFT, Phase.STOPPED):
        return engine, ()
    after, effects = _react(engine, event)
    if isinstance(event, p.Started | p.TimedOut) or _wait(after) != _wait(engine):
        effects += (p.Arm("store" if after.overdue else _DEADLINE.get(after.phase)),)
    return after, effects


def _wait(e: Engine) -> object:
    return e.phase in _DEADLINE and (e.phase, e.overdue, e.closed, e.resize)


def _react(e: Engine, event: p.Event) -> Next:
    match event:
        case p.Observed():
            return _observed(e, event)
        case p.Finished() if e.resize and e.tasks:
            witness = e.witness or e.tasks[0] is Task.MAX_COUNTERS
            return _run(evolve(e, tasks=e.tasks[1:], witness=witness), e.resize)
        case p.Failed(reason) if e.resize and e.tasks:
            return _task_failed(e, e.resize, f"{e.tasks[0].value} failed on member {e.member}: {reason}")
        case p.Stepped(vote) if e.resize and e.can_step and vote >= 2 * e.resize.epoch:
            if vote == 2 * e.resize.epoch + 1:
                return _pause(e, e.resize)
            return _back_out(e, e.resize, "another member backed out")
        case p.StepFailed(reason) if e.can_step:
            return _break(e, f"a step failed on member {e.member}: {reason}")
        case p.TimedOut() if e.phase in _DEADLINE:
            return _timed_out(e)
        case p.Started() | p.Finished() | p.Failed() | p.Stepped() | p.StepFailed() | p.TimedOut():
            return e, ()
    raise PlanError(
        f"event={event!r} is not for an engine", "see eeplan.elastic.protocol for those that are", field="event"
    )


def _enter(e: Engine, phase: Phase, **changes: object) -> Engine:
    return evolve(e, **{"phase": phase, "overdue": False, "tasks": (), **changes})  # type: ignore[arg-type]


def _then(effects: tuple[p.Effect, ...], rest: Next) -> Next:
    return rest[0], effects + rest[1]


def _post(e: Engine, sign: Sign) -> p.Post:
    undecided = e.phase in (Phase.PREPARING, Phase.READY)
    version = p.version(e.resize.epoch if e.resize else e.closed, decided=not undecided)
    return p.Post(p.Mark(version, e.member, sign, e.reason))


def _end(e: Engine, phase: Phase, sign: Sign, reason: str = "") -> Next:
    effects = (p.Drop(), p.Release(), _post(evolve(e, reason=reason), sign))
    return Engine(e.member, phase, reason=reason), effects


def _stop(e: Engine, reason: str) -> Next:
    return _end(e, Phase.STOPPED, Sign.GONE, reason)


def _begin(e: Engine, resize: Resize, phase: Phase) -> Next:
    paused = phase is Phase.SWITCHING
    needed = {
        Task.MIN_KV_MEMORY: bool(resize.joining),
        Task.WARM_GROUP: resize.after.warm_in_pause == paused,
        Task.FINISH_MOVE: resize.after.spare is not None,
    }
    tasks = (_PAUSE if paused else _PREPARE)[resize.role(e.member)]
    e = _enter(e, phase, resize=resize, tasks=tuple(t for t in tasks if needed.get(t, True)), reason="")
    return _run(e, resize)


def _pause(e: Engine, resize: Resize) -> Next:
    return _begin(evolve(e, can_step=False), resize, Phase.SWITCHING)


def _run(e: Engine, resize: Resize) -> Next:
    """Start the next task, or end the phase."""
    if e.tasks:
        return e, (p.Run(e.tasks[0], resize, e.phase is Phase.SWITCHING),)
    if e.phase is Phase.PREPARING:
        return _enter(e, Phase.READY), (_post(e, Sign.READY),)
    if resize.role(e.member) is Role.REMOVING:
        return _end(e, Phase.LEFT, Sign.DONE)
    return _serving(e.member, resize.after), (p.Release(), _post(e, Sign.DONE))


def _serving(member: int, world: World) -> Engine:
    return Engine(member, Phase.SERVING, world, can_step=True, closed=world.epoch, witness=True)


def _back_out(e: Engine, resize: Resize, reason: str) -> Next:
    """The attempt will never commit: it was aborted, or this member is not ready and now never will be."""
    if e.world is None:
        return _end(e, Phase.LEFT, Sign.GONE, reason)
    return _settle(e, resize, reason)


def _settle(e: Engine, resize: Resize, reason: str) -> Next:
    """Put a fruitless attempt behind: serve on if the group is intact, else call the roll."""
    if e.setbacks >= MAX_SETBACKS:
        return _stop(e, f"gave up after {e.setbacks} attempts to regroup; the last: {reason}")
    phase, setbacks = (Phase.SERVING, 0) if e.can_step else (Phase.ROLL_CALL, e.setbacks + 1)
    return _enter(e, phase, resize=None, closed=resize.epoch, setbacks=setbacks, reason=reason), (p.Release(),)


def _task_failed(e: Engine, resize: Resize, reason: str) -> Next:
    if not e.tasks[0].party(resize):  # No peer is to blame.
        return _stop(e, reason)
    if e.phase is Phase.PREPARING:
        return _back_out(e, resize, reason)
    if e.tasks[0] is Task.FINISH_MOVE:  # There is no way back: the switch reloads what did not arrive.
        return _run(evolve(e, tasks=e.tasks[1:]), resize)
    return _then((p.Drop(),), _settle(evolve(e, world=resize.after), resize, reason))


def _break(e: Engine, reason: str) -> Next:
    """The serving group is lost. That opens the gate too: it will never complete another step."""
    e = evolve(e, can_step=False, reason=reason)
    if e.resize is None:
        rest: Next = _enter(e, Phase.ROLL_CALL), ()
    elif e.phase is Phase.PREPARING:
        rest = _back_out(e, e.resize, reason)
    else:
        rest = _pause(e, e.resize) if e.phase is Phase.GATE else (evolve(e, overdue=True), ())
    return _then((p.Drop(),), rest)


def _timed_out(e: Engine) -> Next:
    reason = f"member {e.member} passed the {_DEADLINE[e.phase]} deadline while {e.phase.name}"
    if e.overdue or e.phase is Phase.JOINING:
        matter = f"whether epoch {e.resize.epoch} committed" if e.resize else "who serves"
        return _stop(e, f"could not learn from the store {matter}" + (f", after: {e.reason}" * bool(e.reason)))
    if e.resize and e.tasks:
        return _task_failed(e, e.resize, reason)
    if e.phase is Phase.GATE:
        return _break(e, reason)
    return evolve(e, overdue=True, reason=e.reason or reason), ()


def _observed(e: Engine, seen: p.Observed) -> Next:
    world, pending = seen.ledger.world, seen.ledger.pending
    if e.phase is Phase.SWITCHING or (e.world and world.epoch < e.world.epoch):
        return e, ()  # The pause ends by itself; and a step can bring news before the store does.
    if e.resize:
        return _undecided(e, e.resize, seen) if pending == e.resize else _decided(e, e.resize, seen)
    if e.world is None:
        if pending and any(member.id == e.member for member in pending.joining):
            return _begin(e, pending, Phase.PREPARING)
        if e.member >= seen.ledger.next_id:
            return _stop(e, "no resize has named it; start only the ids that a notice gives")
        if e.member not in world.ids:
            return _end(e, Phase.LEFT, Sign.GONE, "its resize is over")
        if world.epoch:
            return _stop(evolve(e, closed=seen.ledger.epoch), "a member cannot restart; resize to add one")
        return _serving(e.member, world), ()
    if e.member not in world.ids or (pending and e.member not in pending.bridge):
        return _stop(e, f"left out at epoch {seen.ledger.epoch}: {seen.ledger.reason}")
    if e.can_step and (trouble := seen.trouble(world.ids)):
        return _break(e, trouble)
    if pending is None:
        e = evolve(e, closed=seen.ledger.epoch, overdue=e.overdue and e.closed == seen.ledger.epoch)
        return (e, ()) if e.can_step else _roll_call(e, seen)
    if pending.epoch > e.closed and pending.regroup != e.can_step:
        return _begin(e, pending, Phase.PREPARING)
    return e, (seen.ledger.abort(e.reason),)


def _undecided(e: Engine, resize: Resize, seen: p.Observed) -> Next:
    if trouble := (e.reason if e.overdue else seen.trouble(resize.bridge)):
        return e, (seen.ledger.abort(trouble),)
    if resize.regroup and seen.signed(Sign.READY) >= set(resize.bridge):
        return e, (seen.ledger.commit(resize.after),)  # Survivors need no coordinator.
    return e, ()


def _decided(e: Engine, resize: Resize, seen: p.Observed) -> Next:
    world = seen.ledger.world
    if world.epoch < resize.epoch:
        return _back_out(e, resize, seen.ledger.reason)
    if world != resize.after:
        return _stop(e, f"left out at epoch {world.epoch}: {seen.ledger.reason}")
    if not e.can_step:
        return _pause(e, resize)
    e = _enter(e, Phase.GATE)
    return _break(e, trouble) if (trouble := seen.trouble(world.ids)) else (e, ())


def _roll_call(e: Engine, seen: p.Observed) -> Next:
    """Answer; then propose a world of those who answered. Only a witness may: the old world might be serving."""
    ledger, stalled, gone = seen.ledger, seen.signed(Sign.STALLED), seen.signed(Sign.GONE)
    if e.member in gone:
        return _stop(e, f"member {e.member} was reported lost")
    if e.member not in stalled:
        return e, (_post(e, Sign.STALLED),)
    if not e.witness or not (e.overdue or stalled | gone >= set(ledger.world.ids)):
        return e, ()
    regroup = plan_regroup(ledger.world, stalled - gone, ledger.epoch + 1)
    lost = list(regroup.after.lost[len(ledger.world.lost) :])
    reason = f"lost members {lost}" if lost else seen.trouble(stalled)
    if regroup.after.members:
        return e, (ledger.propose(regroup, reason),)
    return e, (ledger.commit(regroup.after, f"{reason}, and the minimum size is {ledger.world.minimum}"),)
