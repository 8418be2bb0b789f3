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

from eeplan._values import brief, within
from eeplan.elastic import protocol as p
from eeplan.elastic._world import Resize, Role, World, plan_regroup
from eeplan.elastic.protocol import Sign, Task, tasks_of
from eeplan.errors import PlanError

MAX_SETBACKS = 5  # Failed attempts to get back to serving, in a row, before an engine stops.
_NOBODY_TO_BLAME = "the prepare deadline passed before all had connected"


class Phase(enum.Enum):
    """Where an engine stands."""

    JOINING = "joining"  # Has not read the store yet.
    SERVING = "serving"
    PREPARING = "preparing"  # Runs tasks in the background, and may still back out alone.
    READY = "ready"  # Has promised to follow the ledger.
    GATE = "gate"  # Knows of the commit, and serves until a step has told the others.
    SWITCHING = "switching"  # The pause.
    ROLL_CALL = "roll_call"  # Has lost its group, and looks for survivors.
    LEFT = "left"
    STOPPED = "stopped"  # With an error: see `Engine.reason`.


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
    overdue: bool = False  # Its phase's deadline has passed, and the store has one more to settle the matter.
    witness: bool = False  # Knows that no earlier world can complete another step.
    setbacks: int = 0
    reason: str = p.reason_field()
    asleep: bool = False
    in_census: bool = False  # Its last read of the store found no ledger.

    @property
    def vote(self) -> int:
        """What this rank knows of the latest attempt: twice its epoch, plus one for a commit."""
        if self.resize and self.phase is Phase.GATE:
            return _commit_vote(self.resize)
        return _abort_vote(self.closed)


Next = tuple[Engine, tuple[p.Effect, ...]]


def advance_engine(engine: Engine, event: p.Event) -> Next:
    if engine.phase in (Phase.LEFT, Phase.STOPPED):
        return engine, ()
    after, effects = _react(engine, event)
    if isinstance(event, p.Started | p.TimedOut) or _wait(after) != _wait(engine):
        effects += (p.Arm(_deadline(after)),)
    return after, effects


def _deadline(engine: Engine) -> str | None:
    if engine.asleep and engine.phase is Phase.ROLL_CALL:
        return None  # It waits for its wake.
    return "store" if engine.overdue else _DEADLINE.get(engine.phase)


def _wait(engine: Engine) -> object:
    """What the engine waits for. The timer starts again whenever this changes."""
    if _deadline(engine) is None:
        return None
    return engine.phase, engine.overdue, engine.closed, engine.resize, engine.in_census


def _abort_vote(epoch: int) -> int:
    """Says that no attempt up to `epoch` can still commit."""
    return 2 * epoch


def _commit_vote(resize: Resize) -> int:
    """Outranks the votes of all who do not know of the commit yet."""
    return _abort_vote(resize.epoch) + 1


def _react(engine: Engine, event: p.Event) -> Next:
    resize = engine.resize
    match event:
        case p.Observed() if engine.in_census:
            return _after_census(engine, event)
        case p.Observed():
            return _observed(engine, event)
        case p.Census():
            return _testify(engine, event)
        case p.Finished() if resize and engine.tasks:
            witness = engine.witness or engine.tasks[0] is Task.MAX_COUNTERS
            return _run(evolve(engine, tasks=engine.tasks[1:], witness=witness), resize)
        case p.Failed(reason) if resize and engine.tasks:
            return _task_failed(engine, resize, f"{engine.tasks[0].value} failed on member {engine.member}: {reason}")
        case p.Stepped(vote) if resize and engine.can_step and vote >= _abort_vote(resize.epoch):
            if vote == _commit_vote(resize):
                return _pause(engine, resize)
            return _back_out(engine, resize, "another member backed out")
        case p.StepFailed(reason) if engine.can_step:
            return _break(engine, f"a step failed on member {engine.member}: {reason}")
        case p.TimedOut() if _deadline(engine):
            return _timed_out(engine)
        case p.Slept() if resize is None:
            return evolve(engine, asleep=True), ()
        case p.Woke():
            return evolve(engine, asleep=False), ()
        case p.Started() | p.Finished() | p.Failed() | p.Stepped() | p.StepFailed() | p.TimedOut() | p.Slept():
            return engine, ()
    raise PlanError(
        f"event={brief(event)} is not for an engine", "see eeplan.elastic.protocol for those that are", field="event"
    )


def _enter(engine: Engine, phase: Phase) -> Engine:
    return evolve(engine, phase=phase, overdue=False, tasks=())


def _then(effects: tuple[p.Effect, ...], rest: Next) -> Next:
    engine, later = rest
    return engine, effects + later


def _post(engine: Engine, sign: Sign) -> p.Post:
    undecided = engine.phase in (Phase.PREPARING, Phase.READY)
    version = p.version(engine.resize.epoch if engine.resize else engine.closed, decided=not undecided)
    return p.Post(p.Mark(version, engine.member, sign, engine.reason))


def _end(engine: Engine, phase: Phase, sign: Sign, reason: str = "") -> Next:
    effects = (p.Drop(), p.Release(), _post(evolve(engine, reason=reason), sign))
    return Engine(engine.member, phase, reason=reason), effects


def _stop(engine: Engine, reason: str) -> Next:
    return _end(engine, Phase.STOPPED, Sign.GONE, reason)


# Tasks


def _begin(engine: Engine, resize: Resize, phase: Phase) -> Next:
    tasks = tasks_of(engine.member, resize, paused=phase is Phase.SWITCHING)
    return _run(evolve(_enter(engine, phase), resize=resize, tasks=tasks, reason=""), resize)


def _pause(engine: Engine, resize: Resize) -> Next:
    return _begin(evolve(engine, can_step=False), resize, Phase.SWITCHING)


def _run(engine: Engine, resize: Resize) -> Next:
    """Start the next task, or end the phase."""
    if engine.tasks:
        return engine, (p.Run(engine.tasks[0], resize, engine.phase is Phase.SWITCHING),)
    if engine.phase is Phase.PREPARING:
        return _enter(engine, Phase.READY), (_post(engine, Sign.READY),)
    if resize.role(engine.member) is Role.REMOVING:
        return _end(engine, Phase.LEFT, Sign.DONE)
    return _serving(engine, resize.after), (p.Release(), _post(engine, Sign.DONE))


def _serving(engine: Engine, world: World) -> Engine:
    return Engine(
        engine.member, Phase.SERVING, world, can_step=True, closed=world.epoch, witness=True, in_census=engine.in_census
    )


# Failures


def _back_out(engine: Engine, resize: Resize, reason: str) -> Next:
    """The attempt will never commit: it was aborted, or this member is not ready and now never will be."""
    if engine.world is None:
        return _end(engine, Phase.LEFT, Sign.GONE, reason)
    return _settle(engine, resize, reason)


def _settle(engine: Engine, resize: Resize, reason: str) -> Next:
    """Put a fruitless attempt behind: serve on if the group is intact, else call the roll."""
    if engine.setbacks >= MAX_SETBACKS:
        return _stop(engine, f"gave up after {engine.setbacks} attempts to regroup; the last: {reason}")
    if engine.can_step:
        engine = evolve(_enter(engine, Phase.SERVING), setbacks=0)
    else:
        engine = evolve(_enter(engine, Phase.ROLL_CALL), setbacks=engine.setbacks + 1)
    return evolve(engine, resize=None, closed=resize.epoch, reason=reason), (p.Release(),)


def _task_failed(engine: Engine, resize: Resize, reason: str) -> Next:
    task = engine.tasks[0]
    if not task.party(resize):  # No peer is to blame.
        return _stop(engine, reason)
    if engine.phase is Phase.PREPARING:
        return _back_out(engine, resize, reason)
    if not resize.after.regroups:
        return _stop(engine, reason)
    if task is Task.FINISH_MOVE:  # There is no way back: the switch reloads what did not arrive.
        return _run(evolve(engine, tasks=engine.tasks[1:]), resize)
    return _then((p.Drop(),), _settle(evolve(engine, world=resize.after), resize, reason))


def _break(engine: Engine, reason: str) -> Next:
    """The serving group is lost. That opens the gate too: it will never complete another step."""
    if engine.world and not engine.world.regroups:
        return _stop(engine, reason)
    engine = evolve(engine, can_step=False, reason=reason)
    rest: Next
    if engine.resize is None:
        rest = _enter(engine, Phase.ROLL_CALL), ()
    elif engine.phase is Phase.PREPARING:
        rest = _back_out(engine, engine.resize, reason)
    elif engine.phase is Phase.GATE:
        rest = _pause(engine, engine.resize)
    else:
        rest = evolve(engine, overdue=True), ()
    return _then((p.Drop(),), rest)


def _timed_out(engine: Engine) -> Next:
    if engine.overdue or engine.phase is Phase.JOINING:
        matter = f"whether epoch {engine.resize.epoch} committed" if engine.resize else "who serves"
        cause = f", after: {engine.reason}" if engine.reason else ""
        return _stop(engine, f"could not learn from the store {matter}{cause}")
    reason = f"member {engine.member} passed the {_DEADLINE[engine.phase]} deadline while {engine.phase.name}"
    if engine.resize and engine.tasks:
        waits_for_others = engine.tasks[0] is Task.CONNECT
        return _task_failed(engine, engine.resize, _NOBODY_TO_BLAME if waits_for_others else reason)
    if engine.phase is Phase.GATE:
        return _break(engine, reason)
    return evolve(engine, overdue=True, reason=engine.reason or reason), ()


# Reads of the ledger


def _observed(engine: Engine, seen: p.Observed) -> Next:
    ledger = seen.ledger
    if engine.phase is Phase.SWITCHING:
        return engine, ()  # The pause ends by itself.
    if engine.world and ledger.world.epoch < engine.world.epoch:
        return engine, ()  # A step has brought news that this read is too old for.
    if engine.resize and ledger.pending == engine.resize:
        return _undecided(engine, engine.resize, seen)
    if engine.resize:
        return _decided(engine, engine.resize, seen)
    if engine.world is None:
        return _join(engine, ledger)
    others_regroup_without_it = ledger.pending and engine.member not in ledger.pending.bridge
    if engine.member not in ledger.world.ids or others_regroup_without_it:
        return _stop(engine, f"left out at epoch {ledger.epoch}: {ledger.reason}")
    if engine.can_step and (trouble := seen.trouble(ledger.world.ids)):
        return _break(engine, trouble)
    if ledger.pending:
        return _proposed(engine, ledger.pending, seen)
    if engine.closed != ledger.epoch:  # The store has moved on, so any wait for it starts again.
        engine = evolve(engine, closed=ledger.epoch, overdue=False)
    if engine.can_step or engine.asleep:
        return engine, ()
    return _roll_call(engine, seen)


def _join(engine: Engine, ledger: p.Ledger) -> Next:
    if ledger.pending and any(member.id == engine.member for member in ledger.pending.joining):
        return _begin(engine, ledger.pending, Phase.PREPARING)
    if engine.member >= ledger.next_id:
        return _stop(engine, "no resize has named it; start only the ids that a notice gives")
    if engine.member not in ledger.world.ids:
        return _end(engine, Phase.LEFT, Sign.GONE, "its resize is over")
    if ledger.world.epoch:
        return _stop(evolve(engine, closed=ledger.epoch), "a member cannot restart; resize to add one")
    return _serving(engine, ledger.world), ()


def _proposed(engine: Engine, resize: Resize, seen: p.Observed) -> Next:
    """Take part in an attempt, or abort it."""
    has_backed_out = resize.epoch <= engine.closed
    # A regroup is for members that have lost their group, and a planned resize for those that have it.
    is_for_this_member = not engine.can_step if resize.regroup else engine.can_step
    if is_for_this_member and not has_backed_out and not engine.asleep:
        return _begin(engine, resize, Phase.PREPARING)
    reason = engine.reason
    if engine.asleep:
        reason = f"cannot resize: member {engine.member} is asleep; wake it fully, then resize"
    elif reason == _NOBODY_TO_BLAME and seen.absent:
        reason = f"members {list(seen.absent)} were not ready in time: they never connected"
    return engine, (seen.ledger.abort(seen.trouble(resize.bridge) or reason),)


def _undecided(engine: Engine, resize: Resize, seen: p.Observed) -> Next:
    trouble = engine.reason if engine.overdue else seen.trouble(resize.bridge)
    if trouble:
        return engine, (seen.ledger.abort(trouble),)
    if resize.regroup and seen.signed(Sign.READY) >= set(resize.bridge):
        return engine, (seen.ledger.commit(resize.after),)  # Survivors need no coordinator.
    return engine, ()


def _decided(engine: Engine, resize: Resize, seen: p.Observed) -> Next:
    world = seen.ledger.world
    if world.epoch < resize.epoch:
        return _back_out(engine, resize, seen.ledger.reason)
    if world != resize.after:
        return _stop(engine, f"left out at epoch {world.epoch}: {seen.ledger.reason}")
    if not engine.can_step:
        return _pause(engine, resize)
    engine = _enter(engine, Phase.GATE)
    if trouble := seen.trouble(world.ids):
        return _break(engine, trouble)
    return engine, ()


def _roll_call(engine: Engine, seen: p.Observed) -> Next:
    """Answer; then propose a world of those who answered. Only a witness may: the old world might be serving."""
    ledger = seen.ledger
    stalled = seen.signed(Sign.STALLED)
    gone = seen.signed(Sign.GONE)
    if engine.member in gone:
        return _stop(engine, f"member {engine.member} was reported lost")
    if engine.member not in stalled:
        return engine, (_post(engine, Sign.STALLED),)
    all_are_counted = stalled | gone >= set(ledger.world.ids)
    if not engine.witness or not (all_are_counted or engine.overdue):
        return engine, ()
    regroup = plan_regroup(ledger.world, stalled - gone, ledger.epoch + 1)
    lost = list(regroup.after.lost[len(ledger.world.lost) :])
    reason = f"lost members {lost}" if lost else seen.trouble(stalled)
    if regroup.after.members:
        return engine, (ledger.propose(regroup, reason),)
    return engine, (ledger.commit(regroup.after, f"{reason}, and the minimum size is {ledger.world.minimum}"),)


# A store without a ledger


def _testify(engine: Engine, census: p.Census) -> Next:
    """Say what this member knows. First it drops a group with an ended peer, whose vote could still bring news."""
    engine = evolve(engine, in_census=True)
    if engine.member in census.ended:
        return _stop(engine, f"member {engine.member} was reported lost")
    if engine.can_step and engine.world and (ended := census.ended.intersection(engine.world.ids)):
        return _break(engine, f"member {min(ended)} is gone")
    if not census.silent([engine.member]):
        return engine, ()
    world = engine.world
    if engine.resize and engine.phase in (Phase.GATE, Phase.SWITCHING):
        world = engine.resize.after
    epoch = engine.resize.epoch if engine.resize else engine.closed
    return engine, (p.Testimony(engine.member, world, epoch, census.ended),)


def _after_census(engine: Engine, seen: p.Observed) -> Next:
    """The old store's marks are lost: a roll call starts over, and a member that has switched says so again."""
    engine = evolve(engine, in_census=False)
    if engine.phase is Phase.ROLL_CALL:
        engine = evolve(engine, overdue=False)
    if engine.phase is Phase.SERVING:
        return _then((_post(engine, Sign.DONE),), _observed(engine, seen))
    return _observed(engine, seen)
