"""What a sender and a receiver share: their requests, deadlines, lanes and registered memory."""

import reprlib
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import attrs
import torch

from eeexec._exit import at_exit
from eeexec.errors import ExecError, PeerError
from eeexec.kv._cache import Cache
from eeexec.kv._engine import SLOTS, Engine
from eeexec.kv._request import Request
from eeexec.transports import TRANSPORTS
from eeplan import PlanError, kv
from eeplan._values import instance, one_of, seconds, whole
from eeplan.kv._steps import Hello, difference

if TYPE_CHECKING:
    from eeexec.kv._lane import Lane

STAGING_BYTES = 128 * 2**20
MAX_NAME = 1024
MAX_REQUESTS = 65_536
TICK = 0.05  # seconds between looks at the deadlines
CLOSE_SECONDS = 5.0


def host_name(name: str, host: Any) -> str:
    if not isinstance(host, str) or host.strip() in ("", "0.0.0.0", "::") or not host.isprintable():
        raise PlanError(f"{name}={reprlib.repr(host)} is not one host; give an address that peers can reach")
    return host


class Options(NamedTuple):
    cache: Cache
    transport: str
    host: str
    timeout: float
    staging_bytes: int
    model_id: str
    push: bool | None = None
    min_piece: int | None = None


class Station:
    """One rank's end of all its lanes. `lock` may be taken while a request's is held, never the reverse."""

    def __init__(self, options: Options, *, sending: bool) -> None:
        cache, transport, host, timeout, staging_bytes, model_id, push, min_piece = options
        self.sending, self.peers = sending, "decode" if sending else "prefill"
        self.cache = instance("cache", cache, Cache)
        kind = TRANSPORTS[one_of("transport", transport, TRANSPORTS)]
        self.host, self.timeout = host_name("host", host), seconds("timeout", timeout)
        cell = kv.align_up(max(group.cell_bytes for group in cache.model.groups), 64)
        min_piece = kind.min_piece if min_piece is None else whole("min_piece", min_piece)
        self._hello = Hello(
            transport=transport,
            model_id=instance("model_id", model_id, str),
            model=cache.model,
            layout=cache.layout,
            memory=cache.memory,
            rank=cache.rank,
            pack_bytes=whole("staging_bytes", staging_bytes, SLOTS * cell, 2**34) // SLOTS // 64 * 64,
            min_piece=kind.min_piece and min_piece,
            push=kind.push if push is None else instance("push", push, bool),
        )
        self.lock = threading.RLock()
        self.requests: dict[object, Request] = {}
        self.lanes: set[Lane] = set()
        self.troubles: dict[int | None, str] = {}  # by peer, why it has no lane; quoted when a deadline passes
        self.registered = False
        self.closed = threading.Event()
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()  # Starting a library is slow, and must not hold up callers.
        self._watcher = threading.Thread(target=self._watch, name="eeplan-kv", daemon=True)

    def start(self) -> None:
        self.register()
        self._watcher.start()
        at_exit(self, type(self).close)

    def register(self) -> None:
        if self.closed.is_set():
            raise ExecError("it is closed; make a new one")
        with self._engine_lock:
            if not self.registered:  # A wake may have put the tensors at new addresses.
                self.cache = Cache(self.cache.model, self.cache.layout, self.cache.rank, self.cache.tensors)
            self._renew()
            self.registered = True

    def _renew(self) -> Engine:
        if self._engine is None or self._engine.retired:
            hello = attrs.evolve(self._hello, memory=self.cache.memory)
            self._engine = Engine(self.cache, hello, sending=self.sending, host=self.host, timeout=self.timeout)
        return self._engine

    def borrow(self) -> Engine:
        with self._engine_lock:
            while self.registered:
                if (engine := self._renew()).borrow():
                    return engine
        raise ExecError(f"the {'sender' if self.sending else 'receiver'} is asleep: its cache is unregistered")

    def unregister(self, patience: float) -> None:
        with self._engine_lock, self.lock:
            self.registered = False
            lanes = list(self.lanes)
        for request in list(self.requests.values()):
            request.end(ExecError(f"{request.name!r} failed: the cache was unregistered, for a sleep or a close"))
        for lane in lanes:
            lane.stop()
        deadline = time.monotonic() + patience
        for lane in lanes:
            lane.thread.join(max(deadline - time.monotonic(), 0))
        if self._engine is not None:
            self._engine.retire()
        if stuck := [lane.rank for lane in lanes if lane.thread.is_alive()]:
            raise PeerError(f"copies with {self.peers} ranks {stuck} are still in progress; unregister again", stuck[0])

    def close(self) -> None:
        self.closed.set()
        with suppress(PeerError):  # The last lane to end destroys the engine.
            self.unregister(CLOSE_SECONDS)
        self._watcher.join(CLOSE_SECONDS)

    def request(self, name: str, transfer: kv.Transfer | None, timeout: float | None) -> Request:
        """A checked request that is not yet posted."""
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise PlanError(f"name={reprlib.repr(name)} cannot name a request; use a str of 1 to {MAX_NAME} characters")
        request = Request(name, self.timeout if timeout is None else seconds("timeout", timeout), self.ended)
        if transfer is not None:
            request.transfer, request.legs = transfer, self.legs(transfer)
            request.owed = {peer: sum(leg.total_bytes for leg in legs) for peer, legs in request.legs.items()}
        device = torch.get_device_module(self.cache.device)
        request.queued = device.Event()
        request.queued.record(device.current_stream(self.cache.device))
        return request

    def legs(self, transfer: kv.Transfer) -> dict[int, list[kv.Leg]]:
        """This rank's legs by peer, checked against its cache."""
        cache, routes = self.cache, transfer.routes
        side: Literal["src", "dst"] = "src" if self.sending else "dst"
        field, layout = ("prefill", routes.prefill) if self.sending else ("decode", routes.decode)
        if found := difference("model", routes.model, cache.model) or difference(field, layout, cache.layout):
            raise PlanError("the transfer has {}={}, but the cache has {}; plan with the cache's".format(*found))
        legs: dict[int, list[kv.Leg]] = {}
        for leg in transfer.sends(cache.rank) if self.sending else transfer.receives(cache.rank):
            cache.check(leg, side)
            legs.setdefault(leg.dst if self.sending else leg.src, []).append(leg)
        return legs

    def post(self, request: Request) -> None:
        """Start its clock. The caller holds `lock`."""
        if not self.registered:
            state = "closed; make a new one" if self.closed.is_set() else "unregistered; call register() first"
            raise ExecError(f"the {'sender' if self.sending else 'receiver'} is {state}")
        if request.name in self.requests:
            raise PlanError(f"name={request.name!r} is already in progress; give each chunk or layer its own name")
        if len(self.requests) >= MAX_REQUESTS:
            raise ExecError(f"{MAX_REQUESTS:,} requests are in progress, which is the limit; wait for some")
        self.requests[request.key] = request

    def ended(self, request: Request) -> None:
        with self.lock:
            del self.requests[request.key]
        if request.error is not None:
            self.wake()

    def wake(self) -> None:
        for lane in list(self.lanes):
            lane.wake()

    def pause(self) -> None:
        """Let up to a `TICK` pass."""
        self.closed.wait(TICK)

    def _watch(self) -> None:
        while not self.closed.is_set():
            self.pause()
            now = time.monotonic()
            for request in list(self.requests.values()):
                if now >= request.deadline:
                    request.end(self._overdue(request))

    def _overdue(self, request: Request) -> PeerError:
        message = f"{request.name!r} expired after {request.timeout:g} s"
        with request.lock:
            late = [peer for peer, size in (request.owed or {}).items() if size]
        if not late:
            return PeerError(f"{message}: no decode rank fetched it")
        trouble = self.troubles.get(late[0], "is each alive, and given the same name and plan?")
        return PeerError(f"{message}, waiting for {self.peers} ranks {reprlib.repr(late)}: {trouble}", late[0])


class Facade:
    """The part of the public interface that `Sender` and `Receiver` share."""

    _station: Station

    def unregister(self) -> None:
        """Before the cache's memory is released: fail what is in progress, and free staging and connections."""
        self._station.unregister(self._station.timeout + CLOSE_SECONDS)

    def register(self) -> None:
        """Undo `unregister`, wherever the cache's tensors now lie. Peers shake hands again by themselves."""
        self._station.register()

    def close(self) -> None:
        """Unregister for good, and end the threads."""
        self._station.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
