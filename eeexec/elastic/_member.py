"""Drives one engine's machine, whoever owns its groups."""

import traceback
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from eeexec.elastic._driver import Driver
from eeexec.elastic._lifeline import Lifeline
from eeexec.elastic._link import StoreRead
from eeexec.elastic._store import say_present
from eeexec.errors import ExecError
from eeplan import PlanError, elastic
from eeplan._values import instance, seconds_or_zero, whole
from eeplan.elastic import Phase
from eeplan.elastic import protocol as p

_MOST_CAUSES = 10  # A chain of errors may be a ring.


class Runner(Protocol):
    """An engine that owns its groups and weights, wherever they are. All calls come from the thread that steps."""

    def run(self, task: p.Task, resize: elastic.Resize, paused: bool) -> Future[None] | None:
        """Do the task, or start it and return a future. Unless `paused`, steps wait for this call, so do not block."""

    def release(self) -> None:
        """The resize is over. Abandon its running task, and free all that does not serve: standby or retired groups."""

    def drop(self) -> None:
        """Close the serving groups, which frees peers that wait on this engine."""


def reason_of(error: BaseException) -> str:
    """The error in one line. Its frames are cleared, for they would keep a dropped group's sockets open."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:300]


class MemberDriver(Driver[elastic.Engine]):
    """Takes the engine with id `member` through resizes and failures, and leaves all the work to `runner`.

    Use it from the thread that steps. A founder's constructor sets `world`; a joiner's leaves it None.
    """

    def __init__(
        self, host: str, port: int, member: int, runner: Runner, *, deadlines: elastic.Deadlines | None = None
    ) -> None:
        for name in ("run", "release", "drop"):
            if not callable(getattr(runner, name, None)):
                cause = f"runner is a {type(runner).__name__} without {name}"
                raise PlanError(cause, "see eeexec.elastic.Runner", field="runner")
        self._runner = runner
        self._next: p.Run | None = None
        self._running: Future[None] | None = None
        self._lifeline = Lifeline(member)
        super().__init__(elastic.Engine(member), host, port, deadlines)
        try:
            while self.state.phase is Phase.JOINING:
                self._pump(1.0)
            self._check()
            if self.world is None and (resize := self.state.resize):
                self._link.send([self._lifeline.dial, partial(say_present, epoch=resize.epoch, member=member)])
        except BaseException:
            self.close()
            raise

    @property
    def world(self) -> elastic.World | None:
        """The world that this engine serves in."""
        return self.state.world

    @property
    def active(self) -> bool:
        """False once the engine has left, after which its process may end."""
        return self.state.phase not in (Phase.LEFT, Phase.STOPPED)

    @property
    def vote(self) -> int:
        """What the next vote must max-reduce over all engines, for `stepped`. While it is odd, step even if idle."""
        return self.state.vote

    def progress(self, *, wait: float = 0.0) -> bool:
        """Call it between steps, and while idle or asleep. It tells whether a step may run now.

        It blocks only for the pause, and for up to `wait` seconds when no step may run. It raises `ExecError`
        if the engine has to stop.
        """
        wait = seconds_or_zero("wait", wait)
        has_nothing_to_do = self.active and not self._next and not self.state.can_step
        self._pump(wait if has_nothing_to_do else 0.0)
        while run := self._next:
            self._next = None
            self._start(run)
        self._check()
        return self.state.can_step

    def stepped(self, vote: int) -> None:
        """Report a step that carried a vote, with the greatest `vote` of all engines. Other steps need no report."""
        self._handle(p.Stepped(whole("vote", vote)))

    def step_failed(self, error: BaseException) -> None:
        """Report a step whose collective raised. Run that step again once `progress` allows."""
        self._handle(p.StepFailed(reason_of(instance("error", error, BaseException))))

    def set_asleep(self, asleep: bool) -> None:
        """Say whether the engine sleeps, or is otherwise unable to step. A resize then aborts, and a regroup waits."""
        if instance("asleep", asleep, bool) != self.state.asleep:
            self._handle(p.Slept() if asleep else p.Woke())

    def close(self) -> None:
        """Free the groups and threads. To engines that still serve, this is a failure."""
        self._apply(p.Drop())
        self._apply(p.Release())
        super().close()
        self._lifeline.close()

    def _check(self) -> None:
        if self.state.phase is Phase.STOPPED:
            self.close()
            raise ExecError(f"member {self.state.member} stopped: {self.state.reason}")

    def _read(self, ticket: int, read: StoreRead) -> None:
        if not isinstance(read, p.StoreLost):  # An engine serves on without a store.
            super()._read(ticket, read)

    def _interval(self) -> float:
        if self.state.phase is Phase.READY and not self.state.can_step:
            return 0.002  # The others' pause lasts until this engine has seen the commit.
        return 0.05 if self.state.phase is Phase.SERVING else 0.01

    def _apply(self, effect: p.Effect) -> None:
        if isinstance(effect, p.Run):
            self._next = effect  # Tasks run from `progress` alone.
        elif isinstance(effect, p.Drop):
            self._runner.drop()
        elif isinstance(effect, p.Release):
            self._next = None
            self._running = None
            self._runner.release()
            if self.world or not self.active:  # It is in a group now, or has given its own reason.
                self._link.send([lambda _: self._lifeline.let_go()])

    def _start(self, run: p.Run) -> None:
        try:
            self._running = self._runner.run(run.task, run.resize, run.paused)
        except Exception as error:
            self._handle(p.Failed(reason_of(error)))
            return
        if self._running is None:
            self._handle(p.Finished())
        else:
            self._running.add_done_callback(self._ended)

    def _ended(self, task: Future[None]) -> None:
        error = ExecError("it was cancelled") if task.cancelled() else task.exception()
        event = p.Finished() if error is None else p.Failed(reason_of(error))
        self._news.put((event, lambda: task is self._running))
