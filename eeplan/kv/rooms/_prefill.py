"""A room on one prefill rank. The request and decode's Opens may come in any order."""

from typing import NamedTuple, Self

import attrs

from eeplan.errors import PlanError
from eeplan.kv._endpoints import Endpoint
from eeplan.kv.rooms._effects import Cancel, Effects, PostSend, RoomFailure, RoomStatus, Tell
from eeplan.kv.rooms._messages import Abort, Aux, Chunk, Open, PromptDigest, States
from eeplan.kv.rooms._pair import ServerInstance, ServerPair, page_size, plan_pair

IN_USE = "another request has this bootstrap_room, or lately failed in it; give each request its own"


class Opener(NamedTuple):
    peer: Endpoint
    message: Open


@attrs.frozen(kw_only=True)
class PrefillRoom:
    number: int
    instance: ServerInstance
    rank: int
    port: int  # of this rank's sender
    prompt: PromptDigest | None = None  # once the request has arrived here
    openers: tuple[Opener, ...] = ()
    pair: ServerPair | None = None  # once the request and all openers are here, and agree
    sent: int | None = None  # the token that the last chunk stopped at
    moving: int = 0  # sends in progress
    failure: RoomFailure | None = None

    @property
    def status(self) -> RoomStatus:
        if self.failure:
            return RoomStatus.FAILED
        if self.pair is None:
            return RoomStatus.BOOTSTRAPPING
        if self.sent is None:
            return RoomStatus.WAITING
        return RoomStatus.SUCCESS if self.is_all_sent and not self.moving else RoomStatus.TRANSFERRING

    @property
    def is_all_sent(self) -> bool:
        return self.prompt is not None and self.sent == self.prompt.length

    @property
    def is_spent(self) -> bool:
        """Decode may have finished, so whoever comes next under this number gets a new room."""
        return self.is_all_sent and not self.failure

    @property
    def is_taken(self) -> bool:
        """Whether a request that arrives here now is a second one."""
        return self.prompt is not None

    @property
    def first_token(self) -> int:
        """Where chunks start: decode's cached prefix, back to the start of one of our pages."""
        if self.pair is None:
            return 0
        start = min(opener.message.start for opener in self.openers)
        return start - start % page_size(self.instance.layout)

    def arrived(self, prompt: PromptDigest) -> tuple[Self, Effects]:
        return attrs.evolve(self, prompt=prompt)._meet()

    def opened(self, peer: Endpoint, message: Open) -> tuple[Self, Effects]:
        opener = Opener(peer, message)
        if self.failure:
            return self, (self._abort(opener, self.failure),)
        is_repeated = any(other.message.rank == message.rank for other in self.openers)
        if is_repeated or not self._is_ours(message.ticket):
            return self, (self._abort(opener, RoomFailure(IN_USE)),)
        return attrs.evolve(self, openers=(*self.openers, opener))._meet()

    def _is_ours(self, ticket: str) -> bool:
        return all(opener.message.ticket == ticket for opener in self.openers)

    def _meet(self) -> tuple[Self, Effects]:
        if self.failure or self.prompt is None or not self.openers:
            return self, ()
        first = self.openers[0].message
        try:
            pair = plan_pair(self.instance, self.instance.description, first.instance)
        except PlanError as error:
            return self.failed(RoomFailure(str(error)))
        if any(opener.message.prompt != self.prompt for opener in self.openers):
            lengths = f"{self.prompt.length} and {first.length} tokens"
            reason = f"prefill and decode got different prompts ({lengths}) for one bootstrap_room"
            return self.failed(RoomFailure(reason))
        if {opener.message.rank for opener in self.openers} != pair.openers(self.rank, self.number):
            return self, ()
        return attrs.evolve(self, pair=pair), ()

    def computed(self, count: int, pages: bytes, aux: bytes, states: States | None = None) -> tuple[Self, Effects]:
        """The next `count` tokens lie in `pages`. The `aux` row and the `states` count only with the last chunk."""
        if self.failure:
            return self, ()
        if self.pair is None or self.is_all_sent:
            return self.failed(RoomFailure("a chunk came before the room was open, or after the last one"))
        start = self.first_token if self.sent is None else self.sent
        room = attrs.evolve(self, sent=start + count)
        try:
            tells, sends = self._plan_chunk(self.pair, range(start, start + count), pages, states or {})
        except PlanError as error:
            return self.failed(RoomFailure(str(error)))
        if room.is_all_sent:
            tells += [
                Tell(peer, Aux(room=self.number, ticket=opened.ticket, row=aux))
                for peer, opened in self.openers
                if self.pair.aux_source(opened.rank) == self.rank
            ]
        return attrs.evolve(room, moving=self.moving + len(sends)), (*tells, *sends)

    def _plan_chunk(
        self, pair: ServerPair, tokens: range, pages: bytes, states: States
    ) -> tuple[list[Tell], list[PostSend]]:
        readers = pair.readers(self.rank, self.number)
        size = page_size(self.instance.layout)
        tells = []
        sends: dict[int, list[PostSend]] = {}  # by decode stage
        for peer, opened in self.openers:
            start = max(tokens.start, opened.start)  # Decode's cached prefix is shared, and must not be written.
            has_states = bool(pair.tables) and tokens.stop == opened.length
            if opened.rank not in readers or (start >= tokens.stop and not has_states):
                continue
            skipped = start // size - tokens.start // size
            chunk = Chunk(
                room=self.number,
                ticket=opened.ticket,
                start=start,
                stop=tokens.stop,
                pages=memoryview(pages).cast("i")[skipped:].tobytes(),
                port=self.port,
                states=pair.used(states) if has_states else {},
            )
            tells.append(Tell(peer, chunk))
            stage = pair.decode_stage(opened.rank)
            if stage not in sends:
                transfers = pair.transfers(self.rank, chunk, opened)
                sends[stage] = [
                    PostSend(name, transfer) for name, transfer in transfers if transfer.receivers_of(self.rank)
                ]
        return tells, [send for stage in sends.values() for send in stage]

    def moved(self) -> tuple[Self, Effects]:
        return attrs.evolve(self, moving=self.moving - 1), ()

    def aborted(self, message: Abort) -> tuple[Self, Effects]:
        if not self._is_ours(message.ticket):
            return self, ()
        return self.failed(RoomFailure(message.reason, message.requested))

    def lost(self, peer: Endpoint, reason: str) -> tuple[Self, Effects]:
        if all(opener.peer != peer for opener in self.openers):
            return self, ()
        return self.failed(RoomFailure(f"decode at {peer.host} is lost: {reason}"))

    def failed(self, failure: RoomFailure) -> tuple[Self, Effects]:
        """The first failure stands. A room that has succeeded cannot fail, since decode may be serving it."""
        if self.status in (RoomStatus.FAILED, RoomStatus.SUCCESS):
            return self, ()
        aborts = [self._abort(opener, failure) for opener in self.openers]
        return attrs.evolve(self, failure=failure), (*aborts, Cancel())

    def _abort(self, opener: Opener, failure: RoomFailure) -> Tell:
        ticket = opener.message.ticket
        abort = Abort(room=self.number, ticket=ticket, reason=failure.reason, requested=failure.requested)
        return Tell(opener.peer, abort)
