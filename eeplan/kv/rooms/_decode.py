"""A room on one decode rank. It succeeds when every token that it lacked, and the aux row, are in place."""

import hashlib
from typing import NamedTuple, Self

import attrs

from eeplan.errors import PlanError
from eeplan.kv._endpoints import Endpoint
from eeplan.kv.rooms._effects import Cancel, Effects, PostReceive, RoomFailure, RoomStatus, Tell, WriteAux
from eeplan.kv.rooms._messages import Abort, Aux, Chunk, Open, PromptDigest, States
from eeplan.kv.rooms._pair import ServerInstance, ServerPair, plan_pair


def plan_ticket(room: int, request_id: str, prompt: PromptDigest) -> str:
    """A request that is retracted comes back with the same room and id, and a longer prompt."""
    return hashlib.sha256(ascii((room, request_id, prompt.length)).encode()).hexdigest()[:16]


class Announcement(NamedTuple):
    rank: int
    chunk: Chunk


@attrs.frozen(kw_only=True)
class DecodeRoom:
    number: int
    ticket: str
    prompt: PromptDigest
    instance: ServerInstance
    rank: int
    pair: ServerPair | None = None  # once prefill is found
    contacts: dict[Endpoint, int] = attrs.field(factory=dict, hash=False)  # their ranks
    opened: Open | None = None
    reached: dict[int, int] = attrs.field(factory=dict, hash=False)  # by source, where its next chunk must start
    owe_states: frozenset[int] = frozenset()  # sources whose last chunk is due even if it has no tokens
    announced: tuple[Announcement, ...] = ()  # chunks that another source of their stage has yet to announce
    moving: int = 0  # receives in progress
    has_aux: bool = False
    failure: RoomFailure | None = None

    @property
    def status(self) -> RoomStatus:
        if self.failure:
            return RoomStatus.FAILED
        if self.pair is None:
            return RoomStatus.BOOTSTRAPPING
        if self.opened is None:
            return RoomStatus.WAITING
        is_all_announced = all(token == self.prompt.length for token in self.reached.values()) and not self.owe_states
        is_all_received = is_all_announced and not self.announced and not self.moving
        if is_all_received and self.has_aux:
            return RoomStatus.SUCCESS
        return RoomStatus.TRANSFERRING

    def found(self, prefill: str, ranks: tuple[Endpoint, ...]) -> tuple[Self, Effects]:
        """The request went to the instance that `prefill` describes, whose ranks listen at `ranks`."""
        if self.failure:
            return self, ()
        try:
            pair = plan_pair(self.instance, prefill, self.instance.description)
            if self.number == 0:
                raise PlanError(
                    "bootstrap_room=0 is what SGLang reads as an empty aux row",
                    "use another number",
                    field="bootstrap_room",
                )
        except PlanError as error:
            return attrs.evolve(self, contacts={ranks[0]: 0}).failed(RoomFailure(str(error)))
        contacts = {ranks[rank]: rank for rank in sorted(pair.contacts(self.rank, self.number))}
        return attrs.evolve(self, pair=pair, contacts=contacts), ()

    def allocated(self, start: int, pages: bytes, states: States | None = None) -> tuple[Self, Effects]:
        """The tokens before `start` are cached here, and the others go to `pages`."""
        if self.failure:
            return self, ()
        assert self.pair is not None, "pages are allocated only for a room that waits for them"
        opened = Open(
            room=self.number,
            ticket=self.ticket,
            instance=self.instance.description,
            rank=self.rank,
            length=self.prompt.length,
            digest=self.prompt.digest,
            start=start,
            pages=pages,
            states=self.pair.used(states or {}),
        )
        reached = dict.fromkeys(self.pair.sources(self.rank, self.number), start)
        room = attrs.evolve(
            self, opened=opened, reached=reached, owe_states=frozenset(reached if self.pair.tables else ())
        )
        return room, tuple(Tell(peer, opened) for peer in self.contacts)

    def heard(self, peer: Endpoint, message: Chunk | Aux | Abort) -> tuple[Self, Effects]:
        if peer not in self.contacts:
            return self, ()
        if isinstance(message, Abort):
            return self.failed(RoomFailure(message.reason, message.requested))
        if self.status is not RoomStatus.TRANSFERRING:
            return self, ()  # After a failure, the pages and the row may be another request's.
        if isinstance(message, Aux):
            return attrs.evolve(self, has_aux=True), (WriteAux(message.row),)
        try:
            return self._announced(self.contacts[peer], message)
        except PlanError as error:
            return self.failed(RoomFailure(str(error)))

    def _announced(self, rank: int, chunk: Chunk) -> tuple[Self, Effects]:
        """The ranks of a stage send a chunk under one name, so it is received once they have all announced it."""
        pair = self.pair
        assert pair is not None and self.opened is not None
        is_last = chunk.stop == self.prompt.length
        has_news = chunk.start < chunk.stop or (is_last and rank in self.owe_states)
        is_next = self.reached.get(rank) == chunk.start <= chunk.stop <= self.prompt.length
        if not (has_news and is_next):
            raise PlanError(f"prefill rank {rank} announced tokens {chunk.start} to {chunk.stop} out of turn")
        owe_states = self.owe_states - {rank} if is_last else self.owe_states
        room = attrs.evolve(self, reached=self.reached | {rank: chunk.stop}, owe_states=owe_states)
        stage = {source for source in self.reached if pair.prefill_stage(source) == pair.prefill_stage(rank)}
        announced = (*self.announced, Announcement(rank, chunk))
        alike = [each for each in announced if each.rank in stage and each.chunk.start == chunk.start]
        if any(attrs.evolve(each.chunk, port=chunk.port) != chunk for each in alike):
            raise PlanError(f"prefill ranks {sorted(stage)} disagree on the chunk from token {chunk.start}")
        if len(alike) < len(stage):
            return attrs.evolve(room, announced=announced), ()
        hosts = {source: peer.host for peer, source in self.contacts.items()}
        senders = {each.rank: Endpoint(hosts[each.rank], each.chunk.port) for each in alike}
        receives = []
        for name, transfer in pair.transfers(rank, chunk, self.opened):
            if sources := transfer.senders_to(self.rank):  # A source may hold none of a transfer's groups.
                receives.append(PostReceive(name, transfer, {source: senders[source] for source in sources}))
        others = tuple(each for each in announced if each not in alike)
        return attrs.evolve(room, announced=others, moving=self.moving + len(receives)), tuple(receives)

    def moved(self) -> tuple[Self, Effects]:
        return attrs.evolve(self, moving=self.moving - 1), ()

    def lost(self, peer: Endpoint, reason: str) -> tuple[Self, Effects]:
        if peer not in self.contacts:
            return self, ()
        return self.failed(RoomFailure(f"prefill rank {self.contacts[peer]} at {peer.host} is lost: {reason}"))

    def failed(self, failure: RoomFailure) -> tuple[Self, Effects]:
        """The first failure stands. Only a client's abort undoes a success, which the scheduler may not have seen."""
        if self.failure or (self.status is RoomStatus.SUCCESS and not failure.requested):
            return self, ()
        abort = Abort(room=self.number, ticket=self.ticket, reason=failure.reason, requested=failure.requested)
        return attrs.evolve(self, failure=failure), (*(Tell(peer, abort) for peer in self.contacts), Cancel())
