"""What both ends do alike: keep connections, watch peers, sleep and wake.

A machine's fields hold only values that never change. `advance` copies the machine, and the copy's methods rebind
its fields and list its effects. So no machine changes once a caller has seen it.
"""

import enum
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan._values import instance
from eeplan.errors import PlanError
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._settings import Settings
from eeplan.kv.exchange._terms import CopyMode, Profile, Terms

REST_SECONDS = 1.0


class Watch(enum.StrEnum):
    """What a peer's timer is for."""

    NONE = "none"  # It has jobs, but owes no answer.
    AWAITED = "awaited"  # It owes an answer, and will count as stalled.
    STALLED = "stalled"  # It gives way to other peers, and will be dropped.
    RESTING = "resting"  # It has no job, and will count as idle.
    IDLE = "idle"  # It will be evicted.
    REDIAL = "redial"


class Connection(NamedTuple):
    where: str
    rank: int | None = None
    link: p.LinkId | None = None
    terms: Terms | None = None
    staging: int = 0  # the address of the peer's
    ready: bool = False  # to carry jobs
    jobs: int = 0
    watch: Watch = Watch.NONE


@attrs.define(unsafe_hash=True, slots=False)
class Machine:
    PEERS: ClassVar[str]  # "prefill" or "decode"
    HANDLERS: ClassVar[dict[type, Callable[[Any, Any], None]]]  # by the type of an event
    MESSAGES: ClassVar[dict[type, Callable[[Any, int, Any], None]]]  # by the type of a message

    settings: Settings
    profile: Profile
    awake: bool = True
    generation: int = 0
    connections: FrozenMap[int, Connection] = EMPTY
    names: FrozenMap[str, int] = EMPTY  # the use that has each name now
    troubles: FrozenMap[int | None, str] = EMPTY  # by rank, why it is not connected; quoted at a deadline
    _effects: list[p.Effect] = attrs.field(factory=list, init=False, eq=False, repr=False)
    _touched: dict[int, bool] = attrs.field(factory=dict, init=False, eq=False, repr=False)

    def advance(self, event: p.Event) -> tuple[Self, tuple[p.Effect, ...]]:
        if type(event) not in self.HANDLERS:
            raise PlanError(
                f"{type(event).__name__} is not an event of {type(self).__name__}", "pass it to the other end"
            )
        after = object.__new__(type(self))
        vars(after).update(vars(self), _effects=[], _touched={})
        self.HANDLERS[type(event)](after, event)
        after._schedule()
        for peer, progressed in after._touched.items():
            if peer in after.connections:
                after._watch(peer, progressed=progressed)
        effects = tuple(after._effects)
        after._effects.clear()
        return after, effects

    # What each end decides for itself

    def _schedule(self) -> None:
        """Start whatever can start now."""
        raise NotImplementedError

    def _owes_answer(self, peer: int) -> bool:
        raise NotImplementedError

    def _patience(self, peer: int) -> float:
        """Seconds after which a peer that owes an answer counts as stalled."""
        raise NotImplementedError

    def _abandon(self, peer: int, reason: str) -> None:
        """End the jobs and packs of a peer that is about to be dropped."""
        raise NotImplementedError

    def _uses(self) -> list[int]:
        raise NotImplementedError

    def _fail_locally(self, use: int, cause: p.Cause, what: str) -> None:
        raise NotImplementedError

    # Events

    def _received(self, event: p.Received) -> None:
        peer = event.peer
        message = event.message
        if peer not in self.connections:
            return
        self._touch(peer, progressed=not self._owes_answer(peer))
        try:
            is_greeted = self.connections[peer].terms is not None or isinstance(message, p.Hello | p.Decline | p.Bye)
            if type(message) not in self.MESSAGES or not is_greeted:
                raise PlanError(f"the peer broke the protocol: it should not say {type(message).__name__} now")
            self.MESSAGES[type(message)](self, peer, message)
        except PlanError as error:
            self._drop(peer, str(error))

    def _bye(self, peer: int, bye: p.Bye) -> None:
        self._drop(peer, bye.reason)

    def _disconnected(self, event: p.Disconnected) -> None:
        if event.peer in self.connections:
            self._drop(event.peer, event.reason)

    def _cancelled(self, event: p.Cancelled) -> None:
        self._fail_locally(event.use, p.Cause.CANCELLED, "was cancelled")

    def _unregistered(self, _: p.Unregistered) -> None:
        if not self.awake:
            return
        self.awake = False
        for use in self._uses():
            self._fail_locally(use, p.Cause.ASLEEP, "failed: the cache was unregistered, for a sleep or a close")
        for peer in sorted(self.connections):
            self._drop(peer, "the peer went to sleep or closed")
        self._retire()

    def _registered(self, event: p.Registered) -> None:
        self.awake = True
        self.profile = event.profile

    # Requests

    def _claim(self, name: str, use: int) -> None:
        if name in self.names:
            raise PlanError(
                f"name={name!r} is already in progress", "give each chunk or layer its own name", field="name"
            )
        self.names = self.names.set(name, use)

    def _blame(self, cause: p.Cause, name: str, peer: int, reason: str) -> p.Failure:
        connection = self.connections[peer]
        who = self.PEERS if connection.rank is None else f"{self.PEERS} rank {connection.rank}"
        message = f"{name!r} failed with {who} ({connection.where}): {reason}"
        return p.Failure(cause, message, connection.rank)

    def _overdue(self, name: str, timeout: float, late: list[int]) -> p.Failure:
        trouble = self.troubles.get(late[0]) or f"is each alive, and given the same name and plan?{self._stranger()}"
        ranks = f"{late}" if len(late) <= 8 else f"{late[:8]} and more"
        message = f"{name!r} expired after {timeout:g} s, waiting for {self.PEERS} ranks {ranks}: {trouble}"
        return p.Failure(p.Cause.DEADLINE, message, late[0])

    def _stranger(self) -> str:
        """A peer with another secret or format is dropped before it has named its rank."""
        return f" (the last peer that failed to shake hands: {self.troubles[None]})" if None in self.troubles else ""

    # Connections

    def _do(self, effect: p.Effect) -> None:
        self._effects.append(effect)

    def _update(self, peer: int, **fields: Any) -> None:
        self.connections = self.connections.set(peer, self.connections[peer]._replace(**fields))

    def _admit(self, peer: int, connection: Connection) -> None:
        if len(self.connections) >= self.settings.keep_peers:
            idle = {number for number, other in self.connections.items() if other.watch is Watch.IDLE}
            if unneeded := idle - self._touched.keys():
                self._evict(min(unneeded))
        self.connections = self.connections.set(peer, connection)
        self._touch(peer)

    def _count_jobs(self, peer: int, change: int) -> None:
        self._update(peer, jobs=self.connections[peer].jobs + change)
        self._touch(peer)

    def _terms(self, peer: int) -> Terms:
        terms = self.connections[peer].terms
        assert terms is not None, "jobs and packs come after the hellos"
        return terms

    def _link(self, peer: int) -> p.LinkId:
        link = self.connections[peer].link
        assert link is not None, "jobs and packs come after the hellos"
        return link

    def _mode(self, peer: int) -> CopyMode:
        return self._terms(peer).mode

    def _is_current(self, link: p.LinkId) -> bool:
        return link.peer in self.connections and self.connections[link.peer].link == link

    def _is_stalled(self, peer: int) -> bool:
        return self.connections[peer].watch is Watch.STALLED

    def _remote(self, peer: int, theirs: Profile, slot: int) -> int:
        """The address of one of the peer's slots."""
        if not 0 <= slot < self.settings.slots:
            raise PlanError(f"the peer broke the protocol: it has no slot {slot}")
        return self.connections[peer].staging + slot * theirs.slot_bytes

    def _evict(self, peer: int) -> None:
        self._drop(peer, "")

    def _drop(self, peer: int, reason: str) -> None:
        """Hang up. An empty reason is an eviction."""
        self._abandon(peer, reason)
        connection = self.connections[peer]
        self.connections = self.connections.without(peer)
        if reason:
            self.troubles = self.troubles.set(connection.rank, reason)
        self._do(p.Send(peer, p.Bye(reason)))
        self._do(p.Close(peer, reason))
        self._do(p.SetTimer(p.Timer(p.Clock.WATCH, peer), None))
        if connection.link is not None:
            self._do(p.CloseLink(connection.link))

    def _retire(self) -> None:
        self._do(p.Retire(self.generation))
        self.generation += 1

    # The watch on each peer

    def _touch(self, peer: int, *, progressed: bool = False) -> None:
        """Look at the peer's timer at the end of this turn, and restart it if the peer has `progressed`."""
        self._touched[peer] = progressed or self._touched.get(peer, False)

    def _watch(self, peer: int, *, progressed: bool) -> None:
        connection = self.connections[peer]
        if connection.watch is Watch.REDIAL:
            return
        if self._owes_answer(peer):
            if progressed or connection.watch not in (Watch.AWAITED, Watch.STALLED):
                self._arm(peer, Watch.AWAITED, min(self._patience(peer), self.settings.timeout / 2))
        elif connection.jobs or not connection.ready:
            if connection.watch is not Watch.NONE:
                self._arm(peer, Watch.NONE, None)
        elif progressed or connection.watch not in (Watch.RESTING, Watch.IDLE):
            self._arm(peer, Watch.RESTING, min(REST_SECONDS, self.settings.idle_timeout / 2))

    def _arm(self, peer: int, watch: Watch, seconds: float | None) -> None:
        if self.connections[peer].watch is not watch:
            self._update(peer, watch=watch)
        self._do(p.SetTimer(p.Timer(p.Clock.WATCH, peer), seconds))

    def _watch_expired(self, peer: int) -> None:
        timeout = self.settings.timeout
        idle_timeout = self.settings.idle_timeout
        watch = self.connections[peer].watch
        if watch is Watch.AWAITED:
            self._arm(peer, Watch.STALLED, timeout - min(self._patience(peer), timeout / 2))
        elif watch is Watch.STALLED:
            self._drop(peer, f"no answer came within {timeout:g} s")
        elif watch is Watch.RESTING and len(self.connections) <= self.settings.keep_peers:
            self._arm(peer, Watch.IDLE, idle_timeout - min(REST_SECONDS, idle_timeout / 2))
        else:
            self._evict(peer)


State = TypeVar("State", bound=Machine)


def advance(state: State, event: p.Event) -> tuple[State, tuple[p.Effect, ...]]:
    """The next state of a sender or a receiver, and the effects for its driver to apply, in order."""
    instance("state", state, Machine)
    return state.advance(event)
