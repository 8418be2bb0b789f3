"""The front end: it holds the store and the coordinator, starts engines, and sees each request through."""

import math
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

from eeexec.elastic import CoordinatorDriver
from eeexec.errors import ExecError
from eeexec.groups import serve_store
from eeplan import PlanError, elastic, sleep
from examples.engine.checkpoint import Checkpoint
from examples.engine.engine import MAX_LENGTH, Settings, serve
from examples.engine.launch import Kill, Processes, RayActors

PATIENT = elastic.Deadlines(step=120, roll_call=150)  # A CPU's step can be slow, and deaths are reported anyway.


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # When each token arrived.
    member: int | None = None
    done: bool = False


class Message(NamedTuple):
    """Anything that an engine sends but a token."""

    member: int
    kind: str
    value: Any = None


class Cluster:
    """`size` engines, each with slots for half of the experts. `world` holds more fields of its `World`."""

    def __init__(
        self,
        model: str,
        size: int,
        *,
        launcher: Processes | RayActors | None = None,
        deadlines: elastic.Deadlines = PATIENT,
        target: Callable[[Settings, int], None] = serve,
        **world: Any,
    ) -> None:
        self.config = Checkpoint(model).config
        experts = self.config.num_local_experts
        first = elastic.World.of(size, **{"experts": experts, "slots_per_rank": math.ceil(experts / 2), **world})
        self.requests: list[Request] = []
        self.notices: list[elastic.Notice] = []
        self.reports: list[Message] = []
        self.store = serve_store()
        self.coordinator = CoordinatorDriver("127.0.0.1", self.store.port, first, deadlines=deadlines)
        self._folder = tempfile.TemporaryDirectory()  # Private, since what comes through its socket is unpickled.
        address = str(Path(self._folder.name, "socket"))
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._settings = Settings(model, self.store.port, address, deadlines)
        self._launcher = launcher or Processes()
        self._target = target
        self._kills: dict[int, Kill] = {}
        self._lines: dict[int, Connection] = {}
        try:
            self._start(first.ids)
            self.run_until(lambda: len(self.reported("started")) == size or self.coordinator.state.lost)
            if lost := sorted(self.coordinator.state.lost):
                raise ExecError(f"members {lost} ended while starting; engines said {self.reported('stopped')}")
        except BaseException:
            self.close()
            raise

    def submit(self, prompt: list[int], max_tokens: int) -> Request:
        if not (prompt and 0 < max_tokens <= MAX_LENGTH - len(prompt)):
            raise PlanError(
                f"max_tokens={max_tokens} after {len(prompt)} tokens; use 1 or more of each, {MAX_LENGTH} in all"
            )
        if not all(type(token) is int and 0 <= token < self.config.vocab_size for token in prompt):
            raise PlanError(f"prompt={prompt} is not tokens; use ints below {self.config.vocab_size}")
        self.requests.append(Request(list(prompt), max_tokens))
        return self.requests[-1]

    def kill(self, member: int) -> None:
        if kill := self._kills.pop(member, None):
            kill()

    def sleep(self, level: int = 1) -> list[Any]:
        """Each engine's report. While they step, one engine is told, and its next step tells the rest."""
        sleep.plan_sleep(sleep.Worker(), level=level)  # Refuses a bad level before it enters a collective.
        members = self._running()
        said = self.reported("awake")
        are_stepping = said[-1] if said else True
        return self._ask(members[:1] if are_stepping else members, ("sleep", level))

    def wake(self, tags: tuple[str, ...] | None = None) -> list[Any]:
        return self._ask(self._running(), ("wake", tags))

    def reported(self, kind: str) -> list[Any]:
        return [report.value for report in self.reports if report.kind == kind]

    def run_until(self, done: Callable[[], object], timeout: float = 600.0) -> None:
        deadline = time.monotonic() + timeout
        while not done():
            if self.coordinator.state.status is elastic.Status.FAILED or time.monotonic() > deadline:
                raise ExecError(f"the cluster is stuck, {self.notices[-1]}; engines said {self.reported('stopped')}")
            self._turn()

    def close(self) -> None:
        for member in list(self._kills):
            self.kill(member)
        self.coordinator.close()
        for line in (*self._lines.values(), self._listener):
            line.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, members: Iterable[int]) -> None:
        for member in members:
            self._kills[member] = self._launcher.start(self._target, self._settings, member)

    def _running(self) -> list[int]:
        return [member for member in self.coordinator.world.ids if member in self._kills]

    def _ask(self, members: Iterable[int], message: tuple[Any, ...]) -> list[Any]:
        before = len(self.reported("answer"))
        for member in members:
            self._lines[member].send(message)
        self.run_until(lambda: len(self.reported("answer")) == before + len(self._running()))
        answers = self.reported("answer")[before:]
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise errors[0]
        return answers

    def _turn(self) -> None:
        for notice in self.coordinator.progress():
            self.notices.append(notice)
            self._start(notice.start)
            for member in notice.end:
                self.kill(member)
        self._route()
        members = {line: member for member, line in self._lines.items()}
        for line in wait([self._listener, *members], 0.005):
            with suppress(EOFError, ConnectionError):
                if line is self._listener:
                    accepted, _ = self._listener.accept()
                    line = Connection(accepted.detach())
                    self._lines[line.recv()] = line
                else:
                    self._receive(members[line], line)

    def _receive(self, member: int, line: Connection) -> None:
        try:
            while line.poll():
                match line.recv():
                    case "token", number, token, done:
                        request = self.requests[number]
                        request.tokens.append(token)
                        request.times.append(time.monotonic())
                        request.done = done
                    case report:
                        self.reports.append(Message(member, *report))
        except (EOFError, OSError):  # It has left or died, and all that it ever sent has been read.
            self._lines.pop(member).close()
            self.coordinator.lost(member)

    def _route(self) -> None:
        """A request whose engine has gone starts again elsewhere, from the tokens that it has so far."""
        unfinished = [(number, it) for number, it in enumerate(self.requests) if not it.done]
        load = Counter(it.member for _, it in unfinished)
        resize = self.coordinator.state.resize
        leaving = {member.id for member in resize.leaving} if resize else set()
        members = [member for member in self.coordinator.world.ids if member in self._lines and member not in leaving]
        if not members:
            return
        for number, request in unfinished:
            if request.member not in self._lines:
                request.member = min(members, key=load.__getitem__)
                load[request.member] += 1
                message = "request", number, request.prompt + request.tokens, len(request.prompt) + request.max_tokens
                with suppress(OSError):
                    self._lines[request.member].send(message)
