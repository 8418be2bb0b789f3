"""What the machines and their driver say to each other. Only the author of a driver needs these names.

The store holds one `Ledger`, changed only by compare-and-set, and a growing set of `Mark`s for each version.
A store that replaces a lost one holds `Testimony` instead, until the coordinator has written a ledger from it.

A driver owes its machine three things: it applies `Swap`, `Post` and `Testimony` in order; it reports `Observed` or
`Census` only from a read made after those; and it delivers events between steps.
"""

import enum
import math
from collections.abc import Iterable

import attrs

from eeplan._values import deadline
from eeplan.elastic._world import Resize, Role, World

__all__ = [
    "Arm", "Census", "Decided", "Drop", "Effect", "Event", "Failed", "Finished", "Ledger", "Lost", "Mark", "Observed",
    "Post", "Release", "Requested", "Run", "Sign", "Slept", "Started", "StepFailed", "Stepped", "StoreLost", "Swap",
    "Task", "Testimony", "TimedOut", "Woke", "tasks_of",
]  # fmt: skip

CENSUS_VERSION = -1  # The version of a mark in a store that has no ledger.


@attrs.frozen(kw_only=True)
class Deadlines:
    """How many seconds each kind of wait may last."""

    prepare: float = attrs.field(default=600.0, validator=deadline)
    """For joiners to start and weights to move; then again for the commit."""
    step: float = attrs.field(default=30.0, validator=deadline)
    """For one collective of a step, for the steps until the next vote, and for the pause."""
    roll_call: float = attrs.field(default=40.0, validator=deadline)
    """For survivors to answer after a failure. Above `step`, so that one stuck in a collective is heard."""
    store: float = attrs.field(default=60.0, validator=deadline)
    """For the store to settle a matter once one of the others has passed."""


def reason_field() -> str:
    """Words for people. No decision reads them, so they take no part in equality."""
    return attrs.field(default="", eq=False)


def version(epoch: int, *, decided: bool) -> int:
    return 2 * epoch + 1 if decided else 2 * epoch


def has_superseded(resize: Resize, epoch: int) -> bool:
    """Whether nobody needs the attempt `epoch` once `resize` is proposed. The world that still serves needs its own."""
    return epoch < resize.epoch and epoch != resize.before.epoch


@attrs.frozen(cache_hash=True)
class Ledger:
    """The last committed world, and the attempt that is still undecided, if any."""

    world: World
    epoch: int
    next_id: int
    pending: Resize | None = None
    reason: str = reason_field()

    @classmethod
    def of(cls, world: World) -> "Ledger":
        return cls(world, world.epoch, max(world.ids + world.lost, default=-1) + 1)

    @property
    def version(self) -> int:
        """Grows with every change."""
        return version(self.epoch, decided=self.pending is None)

    def propose(self, resize: Resize, reason: str = "") -> "Swap":
        next_id = self.next_id + len(resize.joining)
        return Swap(self, Ledger(self.world, resize.epoch, next_id, resize, reason))

    def commit(self, world: World, reason: str = "") -> "Swap":
        return Swap(self, Ledger(world, world.epoch, self.next_id, None, reason or self.reason))

    def abort(self, reason: str) -> "Swap":
        return Swap(self, Ledger(self.world, self.epoch, self.next_id, None, f"aborted: {reason}"))


class Sign(enum.Enum):
    """What a `Mark` says of its member."""

    READY = "ready"  # Prepared, and bound by the outcome.
    DONE = "done"  # Has switched, or has left.
    STALLED = "stalled"  # Has dropped its group and answers the roll call.
    GONE = "gone"  # Has died or stopped.


@attrs.frozen(cache_hash=True)
class Mark:
    """A member's note on one version of the ledger. It lapses when the ledger changes."""

    version: int
    member: int
    sign: Sign
    reason: str = reason_field()


@attrs.frozen(cache_hash=True)
class Testimony:
    """What a member knows, for a store that has no ledger. As an effect, it is to be written there.

    `world` is the last that it knows to have committed, and `epoch` the last attempt that it has seen. It will complete
    no further step with a member in `ended`, so it can learn nothing more from those.
    """

    member: int
    world: World | None
    epoch: int
    ended: frozenset[int]


class Task(enum.Enum):
    """Work for the driver. See `party` for who does it together."""

    CONNECT = "connect"  # Build the bridge and the standby group.
    WARM_GROUP = "warm_group"  # Run a first collective on the new group.
    MOVE = "move"  # Place the experts, and copy weights into spare memory.
    MIN_KV_MEMORY = "min_kv_memory"  # Agree on the least KV cache memory.
    WARM_UP = "warm_up"  # A joiner allocates its KV cache and warms its kernels.
    FINISH_MOVE = "finish_move"  # Copy what found no spare memory.
    SWITCH = "switch"  # Adopt the new group, experts and configuration.
    MAX_COUNTERS = "max_counters"  # Agree on the greatest (running, wave, step).
    CAPTURE = "capture"  # Capture graphs again.

    def party(self, resize: Resize) -> tuple[int, ...]:
        """The members that run this task as one collective; none if each runs it alone."""
        if self in (Task.WARM_UP, Task.SWITCH):
            return ()
        return resize.after.ids if self in (Task.WARM_GROUP, Task.MAX_COUNTERS, Task.CAPTURE) else resize.bridge


WHILE_SERVING = {
    Role.EXISTING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.NEW: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY, Task.WARM_UP),
    Role.REMAINING: (Task.CONNECT, Task.WARM_GROUP, Task.MOVE, Task.MIN_KV_MEMORY),
    Role.REMOVING: (Task.CONNECT, Task.MOVE, Task.MIN_KV_MEMORY),
}
_SWITCH = (Task.FINISH_MOVE, Task.SWITCH, Task.MAX_COUNTERS, Task.WARM_GROUP, Task.CAPTURE)
_IN_THE_PAUSE = {Role.EXISTING: _SWITCH, Role.NEW: _SWITCH, Role.REMAINING: _SWITCH, Role.REMOVING: (Task.FINISH_MOVE,)}


def tasks_of(member: int, resize: Resize, *, paused: bool) -> tuple[Task, ...]:
    """What `member` does in the pause, or before it, in order."""
    needed = {
        Task.MIN_KV_MEMORY: bool(resize.joining),
        Task.WARM_GROUP: resize.after.warm_in_pause == paused,
        Task.FINISH_MOVE: resize.after.spare is not None,
    }
    table = _IN_THE_PAUSE if paused else WHILE_SERVING
    return tuple(task for task in table[resize.role(member)] if needed.get(task, True))


# Events


@attrs.frozen
class Started:
    """The first event of every machine."""


@attrs.frozen(cache_hash=True)
class Observed:
    """A read of the store: the ledger, and the marks of its version.

    `absent` lists the joiners whose drivers have not started. It only words a reason, so equality ignores it.
    """

    ledger: Ledger
    marks: frozenset[Mark] = frozenset()
    absent: tuple[int, ...] = attrs.field(default=(), eq=False)

    def signed(self, *signs: Sign) -> set[int]:
        return {mark.member for mark in self.marks if mark.sign in signs}

    def trouble(self, members: Iterable[int]) -> str:
        """What is wrong with any of `members`, the gravest first; empty if nothing is."""
        among = set(members)
        for sign in (Sign.GONE, Sign.STALLED):
            if marks := [mark for mark in self.marks if mark.member in among and mark.sign is sign]:
                mark = min(marks, key=lambda mark: mark.member)
                trouble = f"member {mark.member} is {sign.value}"
                return f"{trouble} ({mark.reason})" if mark.reason else trouble
        return ""


@attrs.frozen(cache_hash=True)
class Census:
    """A read of a store that has no ledger."""

    testimonies: frozenset[Testimony] = frozenset()
    marks: frozenset[Mark] = frozenset()

    @property
    def ended(self) -> frozenset[int]:
        """The members that the coordinator has declared to be no more."""
        return frozenset(mark.member for mark in self.marks if mark.version == CENSUS_VERSION)

    def silent(self, members: Iterable[int]) -> list[int]:
        """Those of `members` that have neither ended, nor testified since the last end was declared."""
        ended = self.ended
        heard = {testimony.member for testimony in self.testimonies if testimony.ended == ended}
        return sorted(set(members) - ended - heard)


@attrs.frozen
class StoreLost:
    """To the coordinator: the store has not answered for the `store` deadline."""


@attrs.frozen
class Slept:
    """To an engine: it has begun a sleep, as have the others."""


@attrs.frozen
class Woke:
    """To an engine: all of its memory is back."""


@attrs.frozen
class TimedOut:
    """The deadline of the last `Arm` has passed."""


@attrs.frozen
class Finished:
    """The task of the last `Run` succeeded."""


@attrs.frozen
class Failed:
    """The task of the last `Run` raised."""

    reason: str = reason_field()


@attrs.frozen
class Stepped:
    """A step completed. `vote` is the greatest `Engine.vote` among the ranks that ran it."""

    vote: int


@attrs.frozen
class StepFailed:
    """A collective of a step raised."""

    reason: str = reason_field()


@attrs.frozen
class Requested:
    """To the coordinator: begin `resize`. With `hold`, wait for `Decided` before the commit."""

    resize: Resize
    hold: bool = False


@attrs.frozen
class Decided:
    """To the coordinator: let the resize commit, or cancel it."""

    commit: bool


@attrs.frozen
class Lost:
    """To the coordinator: this member's process has ended."""

    member: int


Event = (
    Started | Observed | Census | TimedOut
    | Finished | Failed | Stepped | StepFailed | Slept | Woke
    | Requested | Decided | Lost | StoreLost
)  # fmt: skip


# Effects


@attrs.frozen
class Swap:
    """Replace the ledger with `new` if it still is `expected`. The next `Observed` tells who won."""

    expected: Ledger | None
    new: Ledger


@attrs.frozen
class Post:
    """Add `mark` to the store."""

    mark: Mark


@attrs.frozen
class Run:
    """Start `task`: in the background, or at once if the engine is `paused`."""

    task: Task
    resize: Resize
    paused: bool


@attrs.frozen
class Arm:
    """Replace the timer with the named field of `Deadlines`, or with none."""

    deadline: str | None

    def seconds(self, deadlines: Deadlines) -> float:
        return math.inf if self.deadline is None else float(getattr(deadlines, self.deadline))


@attrs.frozen
class Drop:
    """Close the serving group. That is what frees peers who wait on this rank."""


@attrs.frozen
class Release:
    """Abandon the running task, and free all that does not serve: standby or retired groups and weights."""


class Status(enum.Enum):
    """Where the cluster stands, as its coordinator knows."""

    SERVING = "serving"
    SCALING = "scaling"
    PREPARED = "prepared"  # A held resize awaits its commit.
    RECOVERING = "recovering"  # A rank failed, and the survivors are regrouping.
    DEGRADED = "degraded"  # Serving, without the members in `world.lost`.
    FAILED = "failed"
    UNKNOWN = "unknown"  # The store or every engine fell silent. Engines may still be serving.


@attrs.frozen
class Notice:
    """The coordinator's report of a change. Start a process for each member id in `start`; end each in `end`."""

    status: Status
    world: World
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    reason: str = reason_field()

    def __str__(self) -> str:
        return f"{self.status.value} at size {self.world.size}" + (f": {self.reason}" if self.reason else "")


Write = Swap | Post | Testimony
Effect = Swap | Post | Testimony | Run | Arm | Drop | Release | Notice
