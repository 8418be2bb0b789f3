"""The decode side: it dials the senders that a transfer names, and asks each for its legs."""

import itertools
import reprlib
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import attrs
import torch

from eeexec.errors import ExecError
from eeexec.kv._cache import Cache
from eeexec.kv._engine import Unsettled
from eeexec.kv._lane import Lane
from eeexec.kv._request import Handle, Request, Stopped
from eeexec.kv._station import CLOSE_SECONDS, STAGING_BYTES, TICK, Facade, Options, Station, host_name
from eeexec.kv._wire import MAX_BYTES, Farewell, Message, Wire
from eeplan import PlanError, kv, serialize
from eeplan._values import instance, whole
from eeplan.kv._steps import Step, digest, unread_senders

Addresses = Sequence[tuple[str, int]] | Mapping[int, tuple[str, int]]


class Receiver(Facade):
    """Fills one decode rank's `cache`. The options that `Sender` has too mean the same here.

    On Mooncake and NIXL, `push=True` has senders write and `push=False` has this side read. Legs whose pieces
    average under `min_piece` bytes go through staging. Both default to what suits TCP.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        transport: str = "torch",
        host: str = "127.0.0.1",
        timeout: float = 60.0,
        staging_bytes: int = STAGING_BYTES,
        model_id: str = "",
        push: bool | None = None,
        min_piece: int | None = None,
    ) -> None:
        options = Options(cache, transport, host, timeout, staging_bytes, model_id, push, min_piece)
        self._station: _Client = _Client(options)

    def receive(self, name: str, transfer: kv.Transfer, senders: Addresses, *, timeout: float | None = None) -> Handle:
        """Get this rank's legs from ranks that `send` the same name and transfer.

        `senders[rank]` is a prefill rank's `Sender.address`.
        """
        return self._station.ask(name, instance("transfer", transfer, kv.Transfer), senders, timeout, held=False)

    def fetch(self, name: str, transfer: kv.Transfer, senders: Addresses, *, timeout: float | None = None) -> Handle:
        """Like `receive`, from ranks that `hold` the name. Every decode rank must call it, even with no legs.

        Prefill ranks that nobody reads are told so. To release them all, fetch an empty range of tokens.
        """
        return self._station.ask(name, instance("transfer", transfer, kv.Transfer), senders, timeout, held=True)


def _address(senders: Any, rank: int) -> kv.Endpoint:
    try:
        host, port = senders[rank]
    except (LookupError, TypeError, ValueError):
        raise PlanError(
            f"senders={reprlib.repr(senders)} has no (host, port) for prefill rank {rank}; "
            "give each rank's Sender.address, in a list or a dict"
        ) from None
    return kv.Endpoint(host_name(f"senders[{rank}]'s host", host), whole(f"senders[{rank}]'s port", port, 1, 65_535))


@attrs.define
class _Job:
    request: Request
    routes: kv.Routes
    text: str  # the transfer, for a sender that only holds
    steps: list[Step] | None = None  # None until it has been asked for


class _Client(Station):
    def __init__(self, options: Options) -> None:
        super().__init__(options, sending=False)
        self.dialled: dict[tuple[int, kv.Endpoint], _Inbound] = {}
        self._numbers = itertools.count()
        cache = self.cache
        shards = cache.layout.shards(cache.model)
        self._block_sizes = {group: ranks[cache.rank].share.block_size for group, ranks in shards.items()}
        self.start()

    def ask(self, name: str, transfer: kv.Transfer, senders: Any, timeout: float | None, *, held: bool) -> Handle:
        request = self.request(name, transfer, timeout)
        request.block_sizes = self._block_sizes
        jobs = dict.fromkeys(request.legs, request)
        # Telling a sender that nobody reads it is a request apart, so that the caller never waits for it.
        for rank in unread_senders(transfer, self.cache.rank) if held else ():
            jobs[rank] = notice = self.request(name, None, timeout)
            notice.key, notice.owed = notice, {rank: 0}
        addresses = {rank: _address(senders, rank) for rank in jobs}
        text = serialize.dumps(transfer) if held and jobs else ""
        if 1.5 * len(text) > MAX_BYTES:
            raise PlanError(f"the transfer takes {len(text):,} characters, too many for one fetch; fetch it in chunks")
        with self.lock:
            self.post(request)
            for rank, owner in jobs.items():
                self.requests[owner.key] = owner
                self._lane(rank, addresses[rank]).add(next(self._numbers), _Job(owner, transfer.routes, text))
        if not request.legs:
            request.end(None)
        return Handle(request)

    def close(self) -> None:
        """Nobody has a handle on a notice, so give those that are still on their way a moment."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for notice in [request for request in list(self.requests.values()) if request.key is request]:
            notice.over.wait(deadline - time.monotonic())
        super().close()

    def _lane(self, rank: int, address: kv.Endpoint) -> "_Inbound":
        if (rank, address) not in self.dialled:
            self.dialled[rank, address] = lane = _Inbound(self, rank, address)
            self.lanes.add(lane)
            lane.thread.start()
        return self.dialled[rank, address]


class _Inbound(Lane):
    station: _Client

    def __init__(self, station: _Client, rank: int, address: kv.Endpoint) -> None:
        super().__init__(station, rank, f"{address.host}:{address.port}")
        self._peer, self._address = rank, address
        self._jobs: dict[int, _Job] = {}

    def add(self, number: int, job: _Job) -> None:
        self._jobs[number] = job
        self.wake()

    def _leave(self) -> list[_Job]:
        """Later requests for this sender get a new lane."""
        with self.station.lock:
            if self.station.dialled.get((self._peer, self._address)) is self:
                del self.station.dialled[self._peer, self._address]
            jobs, self._jobs, self.stopping = self._jobs, {}, True
        return list(jobs.values())

    def abandon(self, reason: str) -> None:
        for job in self._leave():
            job.request.end(self.blame(job.request.name, reason))

    def serve(self, cleanup: ExitStack) -> None:
        if (wire := self._dial()) is None:
            return
        cleanup.callback(wire.socket.close)
        self.borrow(cleanup)
        self.greet(wire)
        self.agree(hello := wire.receive("hello"))
        self.connect(hello, cleanup)
        while not (self.stopping or self.engine.retired):
            self._tell(wire)
            if self.idle(wire):
                self._follow(wire, wire.receive("ready", "stop"))
        wire.send("bye", reason="")  # The engine is retired. Once the sender agrees, dial again with a new one.
        with suppress(Farewell):
            while True:
                wire.receive("ready", "stop")
        for job in list(self._jobs.values()):
            job.steps = None

    def _dial(self) -> Wire | None:
        """A sender may start after its receivers, so keep trying while any request waits.

        A sender that holds a request was listening already, so to a fetch a refusal means that it is dead.
        """
        self.wire = None
        while not self.stopping:
            try:
                connection = socket.create_connection(self._address, min(self.station.timeout, 3))
            except OSError as error:
                self.station.troubles[self._peer] = trouble = f"nothing answers at {self._where} ({error})"
                for job in list(self._jobs.values()):
                    if job.text and isinstance(error, ConnectionRefusedError):
                        job.request.end(self.blame(job.request.name, trouble))
            else:
                self.wire = Wire(connection, self.station.timeout)
                return self.wire
            with self.station.lock:
                self._jobs = {number: job for number, job in self._jobs.items() if job.request.error is None}
                if not self._jobs:
                    self._leave()
            time.sleep(TICK)
        return None

    def _tell(self, wire: Wire) -> None:
        """Ask for new jobs, and call off failed ones."""
        for number, job in list(self._jobs.items()):
            request = job.request
            if job.steps is None:
                job.steps = []
                try:
                    job.steps = self.terms.steps(job.routes, request.legs.get(self._peer, ()))
                except PlanError as error:
                    request.end(self.blame(request.name, str(error)))
                planned = digest(job.steps) if request.error is None else ""
                wire.send("want", job=number, name=request.name, digest=planned, transfer=job.text)
            if request.error is not None:
                wire.send("stop", job=number, reason=str(request.error))
                del self._jobs[number]

    def _follow(self, wire: Wire, message: Message) -> None:
        """Take the receiver's turns in the job that the sender has begun."""
        number = message["job"]
        if (job := self._jobs.get(number)) is None or job.steps is None:
            return  # It crossed our "stop".
        request = job.request
        request.queued.synchronize()
        try:
            for step in [*job.steps, None]:
                if message["job"] != number:
                    raise ExecError("a message is for another job")
                if message["kind"] == "stop":
                    request.end(self.blame(request.name, message["reason"]))
                request.check()
                if step is not None:
                    self._take(wire, message, request, step)
                    message = wire.receive("ready", "stop")
        except Stopped:
            return  # `_tell` says so.
        wire.send("go", job=number, slot=0)
        del self._jobs[number]
        request.credit(self._peer, sum(step.leg.total_bytes for step in job.steps))

    def _take(self, wire: Wire, ready: Message, request: Request, step: Step) -> None:
        size = step.leg.total_bytes
        with self.engine.slot(size if step.descriptors is None else 0) as slot:
            if step.descriptors is not None:
                request.expose(self._peer, step.leg)
            release = partial(request.exposed.pop, self._peer, None)
            try:
                self._copy(wire, ready, step, slot)
            except Exception as error:
                self.engine.retire(release)
                self.station.wake()
                raise Unsettled(str(error)) from None
            release()
            if not self.terms.push:
                wire.send("go", job=ready["job"], slot=0)
            if step.descriptors is None:
                self.stage(request, self.station.cache.unpack, step.leg, slot)
        with request.lock:
            request.moved += size

    def _copy(self, wire: Wire, ready: Message, step: Step, slot: torch.Tensor) -> None:
        if self.terms.push:
            wire.send("go", job=ready["job"], slot=slot.data_ptr())
        if self.terms.push and not self.terms.two_sided:
            wire.receive("landed")
        else:
            self.move(step, ready["slot"], slot.data_ptr())
