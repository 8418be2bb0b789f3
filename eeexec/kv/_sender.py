"""The prefill side: it listens, and serves whichever receivers ask for what it offers."""

import copy
import select
from contextlib import ExitStack

from eeexec.errors import ExecError
from eeexec.groups import listen
from eeexec.kv._cache import Cache
from eeexec.kv._lane import Lane
from eeexec.kv._request import Handle, Request, Stopped
from eeexec.kv._station import MAX_NAME, MAX_REQUESTS, STAGING_BYTES, TICK, Facade, Options, Station
from eeexec.kv._wire import MAX_BYTES, Farewell, Message, Wire
from eeplan import PlanError, kv, serialize
from eeplan._values import instance, whole
from eeplan.kv._steps import Step, digest

MAX_LANES = 4096
_REMEMBERED = 4096  # failed names


class Sender(Facade):
    """Serves one prefill rank's `cache` on `host:port`. Port 0 picks a free one: read `address`.

    `transport` is "torch", "mooncake" or "nixl". `timeout` is each request's default deadline, and how long a
    peer may stay silent in the middle of one. `staging_bytes` is all the memory used for packing. Receivers
    must give the same `model_id`, which tells apart checkpoints of one shape.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        transport: str = "torch",
        host: str = "127.0.0.1",
        port: int = 0,
        timeout: float = 60.0,
        staging_bytes: int = STAGING_BYTES,
        model_id: str = "",
    ) -> None:
        self._station: _Server = _Server(port, Options(cache, transport, host, timeout, staging_bytes, model_id))

    @property
    def address(self) -> kv.Endpoint:
        """The host and port to give receivers. It lasts through sleeps."""
        return self._station.address

    def send(self, name: str, transfer: kv.Transfer, *, timeout: float | None = None) -> Handle:
        """Offer this rank's legs to the ranks that `receive` the same name and transfer."""
        return self._station.offer(self._station.request(name, instance("transfer", transfer, kv.Transfer), timeout))

    def hold(self, name: str, *, timeout: float | None = None) -> Handle:
        """Let ranks of any layout `fetch` a request. It is done when they have all of `transfer.request`."""
        request = self._station.request(name, None, timeout)
        request.held = True
        return self._station.offer(request)


class _Server(Station):
    def __init__(self, port: int, options: Options) -> None:
        super().__init__(options, sending=True)
        port = whole("port", port, 0, 65_535)
        self.failed: dict[str, ExecError] = {}  # so that the side that comes second fails at once
        try:
            self._listener = listen(self.host, port)
        except OSError as error:
            raise ExecError(f"cannot listen on {self.host}:{port} ({error}); use a free port of this host") from error
        self._listener.setblocking(False)
        self.address = kv.Endpoint(self.host, self._listener.getsockname()[1])
        try:
            self.start()
        except BaseException:
            self._listener.close()
            raise

    def close(self) -> None:
        super().close()
        self._listener.close()

    def pause(self) -> None:
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        if not waiting.poll(TICK * 1000):
            return
        try:
            connection, address = self._listener.accept()
            with self.lock:
                if len(self.lanes) >= MAX_LANES or self.closed.is_set():
                    connection.close()
                    return
                lane = _Outbound(self, Wire(connection, self.timeout), address[0])
                lane.thread.start()
                self.lanes.add(lane)
        except (OSError, RuntimeError):  # Out of descriptors or threads, for now. Deadlines must still be kept.
            super().pause()

    def offer(self, request: Request) -> Handle:
        with self.lock:
            self.post(request)
            error = self.failed.get(request.name)
        if error is not None or request.owed == {}:
            request.end(None if request.owed == {} else copy.copy(error))
        for lane in list(self.lanes):
            if isinstance(lane, _Outbound) and lane.wants:
                lane.wake()
        return Handle(request)

    def fail(self, name: str, error: ExecError) -> None:
        """Fail a request, whether or not it has been offered yet."""
        with self.lock:
            self._remember(name, error)
            request = self.requests.get(name)
        if request is not None:
            request.end(error)
        self.wake()

    def ended(self, request: Request) -> None:
        with self.lock:
            if request.error is not None:
                self._remember(request.name, request.error)
            super().ended(request)

    def _remember(self, name: str, error: ExecError) -> None:
        kept = copy.copy(error)  # Once a caller has raised an error, it keeps that caller's frames alive.
        kept.args = (f"{error} (to retry, use a new name)",)
        self.failed.setdefault(name, kept)
        if len(self.failed) > _REMEMBERED:
            del self.failed[next(iter(self.failed))]


class _Outbound(Lane):
    station: _Server
    wire: Wire

    def __init__(self, station: _Server, wire: Wire, where: str) -> None:
        super().__init__(station, None, where)
        self.wire = wire
        self.wants: dict[int, Message] = {}  # by job, oldest first
        self._kept = 0  # characters of the transfers in them

    def serve(self, cleanup: ExitStack) -> None:
        cleanup.callback(self.wire.socket.close)
        hello = self.wire.receive("hello")
        self.borrow(cleanup)
        self.agree(hello)
        self.greet(self.wire)
        self.connect(hello, cleanup)
        try:
            while not self.stopping:
                if not self._answer() and self.idle(self.wire):
                    self._note(self.wire.receive("want", "stop"))
        except Farewell as farewell:
            if str(farewell):
                raise
            self.wants.clear()
            self.wire.send("bye", reason="")
            self.stopping = True

    def abandon(self, reason: str) -> None:
        while self.wants:
            name = self.wants.popitem()[1]["name"]
            self.station.fail(name, self.blame(name, reason))

    def _note(self, message: Message) -> None:
        if message["kind"] == "stop":
            if (name := self._forget(message["job"])) is not None:
                self.station.fail(name, self.blame(name, message["reason"]))
            return
        self._kept += len(message["transfer"])
        if message["job"] in self.wants or len(message["name"]) > MAX_NAME or len(message["digest"]) > 64:
            raise ExecError("a 'want' message is malformed or repeated")
        if len(self.wants) >= MAX_REQUESTS or self._kept > 4 * MAX_BYTES:
            raise ExecError("too many requests wait for the sender; keep fewer in progress")
        self.wants[message["job"]] = message

    def _forget(self, job: int) -> str | None:
        if (want := self.wants.pop(job, None)) is None:
            return None
        self._kept -= len(want["transfer"])
        return str(want["name"])

    def _answer(self) -> bool:
        """Run or refuse the oldest want that can be answered, if there is one."""
        requests, failed = self.station.requests, self.station.failed
        for want in self.wants.values():
            request = requests.get(name := want["name"])
            served = request is not None and request.owed is not None and request.owed.get(self._peer) == 0
            # If served, it wants the name's next use.
            if want["digest"] and (name in failed or (request is not None and not served)):
                break
        else:
            return False
        try:
            if request is None or name in failed:
                raise Stopped
            self._run(want["job"], request, self._steps(request, want))
        except Stopped:
            error = (request and request.error) or failed.get(name) or f"{name!r} has already ended"
            if want["job"] in self.wants:
                self.wire.send("stop", job=want["job"], reason=str(error))
        self._forget(want["job"])
        return True

    @property
    def _peer(self) -> int:
        return self.rank or 0

    def _steps(self, request: Request, want: Message) -> list[Step]:
        try:
            if request.held != bool(want["transfer"]):
                raise ExecError("send() pairs with receive(), and hold() with fetch()")
            transfer, legs = request.transfer, request.legs
            if transfer is None or request.held:
                transfer = instance("the peer's transfer", serialize.loads(want["transfer"]), kv.Transfer)
                legs = self.station.legs(transfer)
                self._learn(request, transfer)
            steps = self.terms.steps(transfer.routes, legs.get(self._peer, ()))
            if digest(steps) != want["digest"]:
                raise ExecError("the two sides planned differently; give both the same tokens, tables and request_key")
        except (ExecError, PlanError) as error:
            request.end(self.blame(request.name, str(error)))
            raise Stopped from None
        return steps

    def _learn(self, request: Request, transfer: kv.Transfer) -> None:
        """The first fetch tells a held request who all its readers are."""
        with request.lock:
            first = request.transfer = request.transfer or transfer
            if request.owed is None:
                rank = self.station.cache.rank
                request.owed = first.routes.receivers_of(rank, first.request, request_key=first.request_key)
        if any(getattr(first, field) != getattr(transfer, field) for field in ("routes", "request", "request_key")):
            raise ExecError("its readers planned differently; give all the same routes, request and request_key")

    def _run(self, job: int, request: Request, steps: list[Step]) -> None:
        request.queued.synchronize()
        for step in steps:
            size = step.leg.total_bytes
            with self.engine.slot(size if step.descriptors is None else 0) as slot:
                if step.descriptors is None:
                    self.stage(request, self.station.cache.pack, step.leg, slot)
                theirs = self._ready(job, request, slot.data_ptr())
                if self.terms.push:
                    self.move(step, slot.data_ptr(), theirs)
                    if not self.terms.two_sided:
                        self.wire.send("landed")
            with request.lock:
                request.moved += size
        self._ready(job, request, 0)
        self._forget(job)
        request.credit(self._peer, sum(step.leg.total_bytes for step in steps))

    def _ready(self, job: int, request: Request, slot: int) -> int:
        """Say "ready", and return the slot that the receiver answers with."""
        request.check()
        self.wire.send("ready", job=job, slot=slot)
        while (message := self.wire.receive("go", "want", "stop"))["kind"] != "go":
            self._note(message)
            if job not in self.wants:
                raise Stopped
        if message["job"] != job:
            raise ExecError("a 'go' message is for another job")
        return int(message["slot"])
