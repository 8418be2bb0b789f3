"""The one driver of both machines: events in, effects out.

Whichever thread has an event takes the lock, advances the machine and applies the effects, so a post goes out on
its caller's thread, and a worker's result on the worker's. One thread watches the sockets and the timers.
"""

import itertools
import socket
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import attrs
import torch

from eeexec._exit import at_exit
from eeexec.devices._streams import side_stream
from eeexec.errors import ExecError, PeerError
from eeexec.kv._cache import Cache
from eeexec.kv._generation import Generation
from eeexec.kv._handle import Handle, PostedRequest, Stats, count, log
from eeexec.kv._sockets import Sockets
from eeexec.kv._timers import Timers
from eeexec.kv._workers import Workers
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._machine import Machine
from eeplan.kv.exchange._terms import Profile

CLOSE_SECONDS = 5.0
_TICK = 0.05  # seconds between looks at the timers
_DIAL_SECONDS = 3.0


class ExchangeDriver:
    """With a `listener` it drives a sender, and otherwise a receiver. `machine` starts asleep."""

    def __init__(
        self, machine: Machine, cache: Cache, host: str, secret: bytes, listener: socket.socket | None
    ) -> None:
        self.machine = machine
        self._cache = cache
        self._host = host
        self._role = "receiver" if listener is None else "sender"
        self._lock = threading.Condition()
        self._sleeping = threading.RLock()  # Waking is slow, and must not hold up the callers of `post`.
        self._closed = False
        self._device = torch.get_device_module(cache.device)
        self._stream = side_stream(cache.device, "kv") if cache.device.type != "cpu" else None
        self._sockets = Sockets(listener, secret, self._advance)
        self._timers = Timers()
        self._workers = Workers(self._on_device, self._report_result)
        self._generations: dict[int, Generation] = {}  # by number
        self._users: Counter[int] = Counter()  # of each: its links, and its packs in hand
        self._ranks: dict[p.LinkId, int | None] = {}  # at the far end of each open link
        self._uses = itertools.count()
        self._requests: dict[int, PostedRequest] = {}  # in progress or in quarantine
        self._holds: set[int] = set()
        self._notices: set[int] = set()
        self._later: list[Callable[[], None]] = []
        self._stats = Stats()
        self._watcher = threading.Thread(target=self._watch, name="eeplan-kv", daemon=True)
        try:
            self.register()
        except BaseException:
            self._sockets.close()
            raise
        self._watcher.start()
        at_exit(self, ExchangeDriver.close)

    # For callers

    def post(self, *events: Callable[[int], p.Offered | p.Asked]) -> Handle:
        """Post a use, and any notices that go with it. Each is made from its number."""
        queued = None if self._stream is None else self._device.current_stream(self._cache.device).record_event()
        with self._turn():
            self._check_awake()
            if len(self._requests) + len(events) > p.MAX_REQUESTS:
                raise ExecError(f"{p.MAX_REQUESTS:,} requests are in progress, which is the limit; wait for some")
            requests = [self._post(make(next(self._uses)), queued) for make in events]
        return Handle(requests[0])

    def _post(self, event: p.Offered | p.Asked, queued: torch.Event | None) -> PostedRequest:
        self._advance(event)
        cancel = partial(self.report, p.Cancelled(event.use))
        request = PostedRequest(event.name, event.timeout, self._cache._holding, cancel)
        self._requests[event.use] = request
        if event.assignment is None:
            self._holds.add(event.use)
        if isinstance(event, p.Asked) and event.notice:
            self._notices.add(event.use)
        if queued is None:
            self._advance(p.Computed(event.use))
        else:  # If the device has failed, so will the first pack.
            self._submit("device", queued.synchronize, lambda _: p.Computed(event.use))
        return request

    def tell(self, event: p.Renewed | p.Declined) -> None:
        with self._turn():
            self._check_awake()
            self._advance(event)

    def _check_awake(self) -> None:
        if not self.machine.awake:
            state = "closed; make a new one" if self._closed else "unregistered; call register() first"
            raise ExecError(f"the {self._role} is {state}")

    def stats(self) -> Stats:
        with self._lock:
            machine = self.machine
            now = {"in_progress": len(machine.names), "held": len(self._holds), "peers": len(machine.connections)}
            return attrs.evolve(self._stats, failures=dict(self._stats.failures), **now)

    def register(self) -> None:
        with self._sleeping:
            if self._closed:
                raise ExecError("it is closed; make a new one")
            if self.machine.awake:
                return
            old = self._cache  # A wake may have put its tensors at new addresses.
            self._cache = Cache(old.model, old.layout, old.rank, old.tensors)
            profile = attrs.evolve(self.machine.profile, holding=self._cache._holding)
            generation = self._new_generation(profile)
            generation.open()
            with self._turn():
                self._generations[self.machine.generation] = generation
                self._advance(p.Registered(profile))

    def unregister(self, patience: float) -> None:
        with self._sleeping:
            self.report(p.Unregistered())
            with self._lock:
                if not self._lock.wait_for(lambda: not self._generations, patience):
                    stuck = sorted({rank for rank in self._ranks.values() if rank is not None})
                    message = f"copies with {self.machine.PEERS} ranks {stuck} are still in progress; unregister again"
                    raise PeerError(message, stuck[0] if stuck else None)

    def close(self) -> None:
        with self._sleeping:
            if self._closed:
                return
            with self._lock:  # Nobody has a handle on a notice, so give those that are on their way a moment.
                self._lock.wait_for(lambda: not self._notices, CLOSE_SECONDS)
            try:
                self.unregister(CLOSE_SECONDS)
                patience = CLOSE_SECONDS
            except PeerError:  # The last copy to end destroys its generation.
                patience = 0
            self._closed = True
            self._watcher.join(CLOSE_SECONDS)
            self._workers.close(patience)

    # Events

    def report(self, event: p.Event) -> None:
        with self._turn():
            self._advance(event)

    def _report_result(self, event: p.Event) -> None:
        try:
            self.report(event)
        except Exception:  # The worker must live on.
            log.exception("The %s met an error of its own", self._role)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Messages and copies go first: packing would keep them off the cores, and a handle's caller may exit."""
        with self._lock:
            try:
                yield
            finally:
                self._sockets.flush()
                while self._later:
                    self._later.pop(0)()

    def _advance(self, event: p.Event) -> None:
        self.machine, effects = self.machine.advance(event)
        for effect in effects:
            self._apply(effect)
        match event:
            case p.PackStaged(p.PackId(link)):
                self._give_back(link.generation)
            case p.LinkClosed(link):
                self._ranks.pop(link, None)
                self._give_back(link.generation)
            case p.Destroyed(generation):
                del self._generations[generation], self._users[generation]
                self._lock.notify_all()

    def _watch(self) -> None:
        while not self._closed:
            ready = self._sockets.wait(_TICK)
            try:
                with self._turn():
                    for peer in ready:
                        self._sockets.serve(peer)
                    for timer in self._timers.expired():
                        self._advance(p.Expired(timer))
            except Exception:  # Deadlines must still be kept.
                log.exception("The %s met an error of its own", self._role)
            self._workers.review()
        with self._lock:
            self._sockets.close()

    # Effects

    def _apply(self, effect: p.Effect) -> None:
        match effect:
            case p.SetTimer():
                self._timers.set(effect)
            case p.Send(peer, message):
                self._sockets.send(peer, message)
            case p.Progress(use, size):
                self._requests[use].moved += size
            case p.MovePack(pack):
                move = partial(self._generations[pack.link.generation].move, effect)
                self._submit(pack.link, move, partial(p.PackMoved, pack))
            case p.StagePack(pack):
                stage = partial(self._borrow(pack.link.generation).stage, effect)
                self._later.append(partial(self._submit, "staging", stage, partial(p.PackStaged, pack)))
            case p.End():
                self._later.append(partial(self._end, effect))
            case p.EndQuarantine(use):
                self._later.append(partial(self._end_quarantine, use))
            case _:
                self._apply_to_connections(effect)

    def _apply_to_connections(self, effect: p.Effect) -> None:
        match effect:
            case p.Dial(peer):
                self._workers.submit(("dial", peer), partial(self._dial, effect))
            case p.Close(peer, reason):
                log.info("The %s closes connection %d: %s", self._role, peer, reason or "it is idle")
                self._sockets.remove(peer)
            case p.Greet(link):
                greet = partial(self._greet, self._borrow(link.generation), link)
                self._submit(link, greet, lambda error: p.LinkOpened(link, error) if error else None)
            case p.OpenLink(link):
                if connection := self.machine.connections.get(link.peer):
                    self._ranks[link] = connection.rank
                self._submit(
                    link, partial(self._generations[link.generation].link, effect), partial(p.LinkOpened, link)
                )
            case p.CloseLink(link):  # Closing a link to a dead peer may fail.
                unlink = partial(self._generations[link.generation].unlink, link)
                self._submit(link, unlink, lambda _: p.LinkClosed(link))
            case p.Retire(generation):
                log.info("The %s retires generation %d of its transport", self._role, generation)
                self._borrow(generation)
                self._give_back(generation)  # That destroys it now, unless a link or a pack still has it.

    def _submit(self, key: Hashable, call: Callable[[], object], result: Callable[[str], p.Event | None]) -> None:
        """Make a blocking call on a worker. Its event is `result(error)`, where an empty error means success."""

        def task() -> p.Event | None:
            try:
                call()
            except Exception as error:  # The libraries' errors share no base.
                return result(str(error) or repr(error))
            return result("")

        self._workers.submit(key, task)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._device.set_device(self._cache.device)
        with torch.inference_mode(), self._device.stream(self._stream):
            yield

    def _dial(self, effect: p.Dial) -> p.DialFailed | None:
        try:
            connection = socket.create_connection(effect.address, min(self.machine.settings.timeout, _DIAL_SECONDS))
        except (OSError, UnicodeError) as error:
            return p.DialFailed(effect.peer, str(error), refused=isinstance(error, ConnectionRefusedError))
        with self._turn():
            if self._closed:
                connection.close()
            else:
                self._sockets.add(effect.peer, connection)
                self._advance(p.Dialled(effect.peer))
        return None

    def _greet(self, generation: Generation, link: p.LinkId) -> None:
        hello = generation.hello(link)
        with self._turn():
            self._sockets.send(link.peer, hello)

    def _end_quarantine(self, use: int) -> None:
        self._requests.pop(use).released = True

    def _end(self, effect: p.End) -> None:
        request = self._requests[effect.use] if effect.quarantined else self._requests.pop(effect.use)
        self._holds.discard(effect.use)
        if effect.use in self._notices:
            self._notices.remove(effect.use)
            self._lock.notify_all()
        else:
            self._stats = count(self._stats, request, effect.failure)
        request.finish(effect)

    # Generations

    def _borrow(self, generation: int) -> Generation:
        if generation not in self._generations:
            self._generations[generation] = self._new_generation(self.machine.profile)
        self._users[generation] += 1
        return self._generations[generation]

    def _give_back(self, generation: int) -> None:
        self._users[generation] -= 1
        if generation < self.machine.generation and not self._users[generation]:
            self._submit("generations", self._generations[generation].close, lambda _: p.Destroyed(generation))

    def _new_generation(self, profile: Profile) -> Generation:
        timeout = self.machine.settings.timeout
        return Generation(self._cache, profile, sending=self._role == "sender", host=self._host, timeout=timeout)
