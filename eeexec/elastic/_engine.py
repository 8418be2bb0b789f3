"""The driver for an engine that leaves its groups to eeplan."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import torch

from eeexec.devices._backends import device_of, get
from eeexec.devices._streams import background
from eeexec.elastic._attempt import Attempt, Hooks, connect, destroy, meet
from eeexec.elastic._member import MemberDriver
from eeexec.errors import PeerError
from eeexec.groups import Group, connect_store
from eeexec.sleep import Report
from eeplan import PlanError, elastic
from eeplan._values import instance
from eeplan.elastic import protocol as p


class _GroupRunner:
    """Runs each resize as an `Attempt`: in threads, and in the caller's for the pause."""

    def __init__(
        self, hooks: Hooks, serving: dict[str, Group], devices: Mapping[str, str], new_attempt: Callable[..., Attempt]
    ) -> None:
        self._hooks = hooks
        self._serving = serving
        self._devices = devices
        self._new_attempt = new_attempt
        self._attempt: Attempt | None = None
        self._threads: list[threading.Thread] = []

    def run(self, task: p.Task, resize: elastic.Resize, paused: bool) -> Future[None] | None:
        if self._attempt is None:
            if sleeper := self._hooks.sleeper:
                sleeper.begin_resize()
            self._attempt = self._new_attempt(resize)
        attempt = self._attempt
        work = getattr(attempt, task.value)
        if paused:
            work()
            return None
        outcome: Future[None] = Future()
        streams = [background(torch.device(device)) for device in dict.fromkeys(self._devices.values())]

        def in_background() -> None:
            try:
                with ExitStack() as entered:
                    for stream in streams:
                        entered.enter_context(stream)
                    work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)
            if attempt.over.is_set():
                attempt.release()

        self._spawn(in_background)
        return outcome

    def release(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.over.set()
            self._spawn(attempt.release)
            if sleeper := self._hooks.sleeper:
                sleeper.end_resize()

    def drop(self) -> None:
        self._spawn(partial(destroy, list(self._serving.values())))
        sleeper = self._hooks.sleeper
        if sleeper and sleeper.state.asleep:
            sleeper.lose_groups([name for name in self._serving if name in sleeper.state.groups])

    def join(self) -> None:
        """Let the threads end: one that comes back from torch while Python exits aborts the process."""
        for thread in self._threads:
            thread.join(2.0)

    def _spawn(self, call: Callable[[], None]) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=call, name="eeplan-elastic", daemon=True))
        self._threads[-1].start()


class EngineDriver(MemberDriver):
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
        self._devices = {instance("groups", name, str): str(device_of(get(device))) for name, device in wanted.items()}
        self._hooks = hooks
        self.groups: dict[str, Group] = {}
        self._tasks = _GroupRunner(hooks, self.groups, self._devices, self._new_attempt)
        super().__init__(host, port, member, self._tasks, deadlines=deadlines)
        if self.world is None:
            return
        try:
            store = connect_store(host, port, self.deadlines.step)
            due = time.monotonic() + self.deadlines.prepare
            meet(store, 0, self.world.size, lambda: time.monotonic() > due)
            self.groups.update(connect(store, self.world, member, self._devices, self.deadlines.step))
        except BaseException:
            self.close()
            raise

    def progress(self, *, wait: float = 0.0) -> bool:
        """Call it between steps, and while idle or asleep. It tells whether a step may run now.

        It blocks only for the pause, and for up to `wait` seconds when no step may run. It raises `ExecError`
        if the engine has to stop.
        """
        if sleeper := self._hooks.sleeper:
            self.set_asleep(sleeper.state.asleep)
        return super().progress(wait=wait)

    def wake(self, tags: Iterable[str] | None = None) -> Report:
        """`hooks.sleeper.wake`, which also succeeds if a rank has died in the sleep. `progress` then regroups."""
        sleeper = self._hooks.sleeper
        if sleeper is None:
            raise PlanError("hooks.sleeper is None, so there is nothing to wake", "give it a Sleeper", field="hooks")
        self.progress()
        try:
            return sleeper.wake(tags)
        except PeerError as error:
            self.step_failed(error)
        return sleeper.wake(tags)

    def close(self) -> None:
        """Free the groups and threads. To engines that still serve, this is a failure."""
        super().close()
        self._tasks.join()

    def _new_attempt(self, resize: elastic.Resize) -> Attempt:
        return Attempt(
            resize,
            self.state.member,
            self._hooks,
            serving=self.groups,
            devices=self._devices,
            address=self._link.address,
            timeout=self.deadlines.step,
        )
