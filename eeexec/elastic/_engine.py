"""Drives one engine's machine."""

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial

import torch

from eeexec import devices
from eeexec.elastic._attempt import Attempt, Hooks, connect, destroy, meet
from eeexec.elastic._driver import Driver
from eeexec.errors import ExecError
from eeexec.groups import Group, connect_store
from eeplan import PlanError, elastic
from eeplan._values import instance, seconds_or_zero, whole
from eeplan.elastic import Phase
from eeplan.elastic import protocol as p


def _reason(error: BaseException) -> str:
    """The error in one line. Its frames are cleared, for they would keep a dropped group's sockets open."""
    cause: BaseException | None = error
    for _ in range(10):
        if cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:300]


def _indexed(device: str) -> str:
    """Background threads have chosen no device, so name the one that this thread has."""
    devices.get(device)
    if device == "cpu" or ":" in device:
        return device
    return f"{device}:{torch.get_device_module(device).current_device()}"


class EngineDriver(Driver[elastic.Engine]):
    """Takes the engine with id `member` through resizes and failures. Use it from the thread that steps.

    `groups` maps a name to a device for each group that a world needs; weights move on the first's device.
    A founder's constructor waits for the other founders, builds the groups and sets `world`. A joiner's
    returns with `world` None, and its hooks are first called from `progress`.
    """

    def __init__(
        self,
        host: str,
        port: int,
        member: int,
        hooks: Hooks,
        *,
        groups: Mapping[str, str] | None = None,
        deadlines: elastic.Deadlines | None = None,
    ) -> None:
        for name in ("stage", "kv_memory", "warm_up", "switch", "counters", "sleeper"):
            if not hasattr(hooks, name):
                raise PlanError(
                    f"hooks is a {type(hooks).__name__} without {name}", "see eeexec.elastic.Hooks", field="hooks"
                )
        wanted = {"ep": "cpu"} if groups is None else groups
        if not isinstance(wanted, Mapping) or not wanted:
            raise PlanError(f"groups={groups!r} names no group", "pass a mapping such as {'ep': 'cpu'}", field="groups")
        self._devices = {instance("groups", name, str): _indexed(device) for name, device in wanted.items()}
        self._hooks = hooks
        self._attempt: Attempt | None = None
        self._next: p.Run | None = None
        self._threads: list[threading.Thread] = []
        self.groups: dict[str, Group] = {}
        super().__init__(elastic.Engine(member), host, port, deadlines)
        try:
            while self.state.phase is Phase.JOINING:
                self._pump(1.0)
            self._check()
            if self.world:
                store, due = connect_store(host, port, self.deadlines.step), time.monotonic() + self.deadlines.prepare
                meet(store, 0, self.world.size, lambda: time.monotonic() > due)
                self.groups.update(connect(store, self.world, member, self._devices, self.deadlines.step))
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
        """What the next step must max-reduce over all engines, for `stepped`. While it is odd, step even if idle."""
        return self.state.vote

    def progress(self, *, wait: float = 0.0) -> bool:
        """Call it between steps, and while idle or asleep. It tells whether a step may run now.

        It blocks only for the pause, and for up to `wait` seconds when no step may run. It raises `ExecError`
        if the engine has to stop.
        """
        wait = seconds_or_zero("wait", wait)
        self._pump(0.0 if self._next or self.state.can_step or not self.active else wait)
        while run := self._next:
            self._next = None
            self._start(run)
        self._check()
        return self.state.can_step

    def stepped(self, vote: int) -> None:
        """Report a step that completed, with the greatest `vote` of all engines."""
        self._handle(p.Stepped(whole("vote", vote)))

    def step_failed(self, error: BaseException) -> None:
        """Report a step whose collective raised. Run that step again once `progress` allows."""
        self._handle(p.StepFailed(_reason(instance("error", error, BaseException))))

    def close(self) -> None:
        """Free the groups and threads. To engines that still serve, this is a failure."""
        self._apply(p.Drop())
        self._apply(p.Release())
        super().close()
        for thread in self._threads:
            thread.join(2.0)

    def _check(self) -> None:
        if self.state.phase is Phase.STOPPED:
            self.close()
            raise ExecError(f"member {self.state.member} stopped: {self.state.reason}")

    def _interval(self) -> float:
        if self.state.phase is Phase.READY and not self.state.can_step:
            return 0.002  # The others' pause lasts until this engine has seen the commit.
        return 0.05 if self.state.phase is Phase.SERVING else 0.01

    def _spawn(self, call: Callable[[], None]) -> None:
        def run() -> None:
            for device in map(torch.device, self._devices.values()):
                torch.get_device_module(device).set_device(device)
            call()

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=run, name="eeplan-elastic", daemon=True))
        self._threads[-1].start()

    def _apply(self, effect: p.Effect) -> None:
        if isinstance(effect, p.Run):
            self._next = effect  # Hooks run from `progress` alone.
        elif isinstance(effect, p.Drop):
            self._spawn(partial(destroy, list(self.groups.values())))
        elif isinstance(effect, p.Release):
            attempt, self._attempt, self._next = self._attempt, None, None
            if attempt:
                attempt.over.set()
                self._spawn(attempt.release)
                if sleeper := self._hooks.sleeper:
                    sleeper.end_resize()

    def _start(self, run: p.Run) -> None:
        if (attempt := self._attempt) is None:
            try:
                if sleeper := self._hooks.sleeper:
                    sleeper.begin_resize()
            except PlanError as error:
                return self._handle(p.Failed(_reason(error)))
            attempt = self._attempt = Attempt(
                run.resize,
                self.state.member,
                self._hooks,
                self.groups,
                self._devices,
                self._address,
                self.deadlines.step,
            )

        def work() -> p.Event:
            try:
                getattr(attempt, run.task.value)()
            except Exception as error:
                return p.Failed(_reason(error))
            return p.Finished()

        def in_background() -> None:
            self._news.put((work(), lambda: attempt is self._attempt))
            if attempt.over.is_set():
                attempt.release()

        return self._handle(work()) if run.paused else self._spawn(in_background)
