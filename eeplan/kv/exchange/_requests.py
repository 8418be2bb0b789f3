"""What a request asks of one rank: its legs, the blocks that they write, and the cells that are still unread."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from eeplan.errors import PlanError
from eeplan.kv._holding import Holding, Side, difference
from eeplan.kv._leg import Leg
from eeplan.kv._runs import spread
from eeplan.kv._transfer import Transfer


@attrs.frozen(cache_hash=True)
class Assignment:
    """One rank's legs of `transfer`, by the rank at their other end."""

    transfer: Transfer
    legs: Mapping[int, list[Leg]] = attrs.field(eq=False, repr=False)

    def legs_with(self, ranks: Iterable[int]) -> tuple[Leg, ...]:
        return tuple(leg for rank in sorted(ranks) for leg in self.legs.get(rank, ()))

    def digest(self, rank: int) -> str:
        """Equal on both sides only if they planned the same legs between them."""
        return hashlib.sha256(b"".join(leg.digest() for leg in self.legs.get(rank, ()))).hexdigest()


def assign(transfer: Transfer, holding: Holding, side: Side) -> Assignment:
    """The part of `transfer` that falls to `holding`, checked against its bounds."""
    routes = transfer.routes
    field = "prefill" if side == "src" else "decode"
    layout = getattr(routes, field)
    if found := difference("model", routes.model, holding.model) or difference(field, layout, holding.layout):
        raise PlanError("the transfer has {}={}, but the cache has {}; plan with the cache's".format(*found))
    legs: dict[int, list[Leg]] = {}
    for leg in transfer.sends(holding.rank) if side == "src" else transfer.receives(holding.rank):
        holding.check(leg, side)
        legs.setdefault(leg.dst if side == "src" else leg.src, []).append(leg)
    return Assignment(transfer, legs)


def written_blocks(legs: Iterable[Leg], holding: Holding) -> dict[str, frozenset[int]]:
    """For each cache group, the blocks of `holding` in which `legs` write anything."""
    blocks: dict[str, frozenset[int]] = {}
    for leg in legs:
        size = holding.shards[leg.group].share.block_size
        first = leg.dst_slots // size
        run, nth = spread((leg.dst_slots + leg.lengths - 1) // size - first + 1)
        blocks[leg.group] = blocks.get(leg.group, frozenset()).union((first[run] + nth).tolist())
    return blocks


def unread_senders(transfer: Transfer, rank: int) -> list[int]:
    """The prefill ranks that nobody reads, and that it falls to decode `rank` to tell so.

    Each is told once a request: with the chunk that has its last token and layer 0.
    """
    routes = transfer.routes
    request = transfer.request
    has_layer_0 = transfer.layers is None or 0 in transfer.layers
    if transfer.tokens.stop < request.stop or not has_layer_0:
        return []
    mine = range(rank, routes.prefill.ranks, routes.decode.ranks)
    return [src for src in mine if not routes.receivers_of(src, request, request_key=transfer.request_key)]


class Box(NamedTuple):
    """The cells of a request that decode rank `reader` has in these layers and tokens."""

    reader: int
    layers: frozenset[int]
    tokens: range

    def minus(self, other: "Box") -> list["Box"]:
        start = max(self.tokens.start, other.tokens.start)
        stop = min(self.tokens.stop, other.tokens.stop)
        shared = self.layers & other.layers
        if self.reader != other.reader or not shared or start >= stop:
            return [self]
        rest = (
            Box(self.reader, self.layers - shared, self.tokens),
            Box(self.reader, shared, range(self.tokens.start, start)),
            Box(self.reader, shared, range(stop, self.tokens.stop)),
        )
        return [box for box in rest if box.layers and box.tokens]


@attrs.frozen
class Coverage:
    """The cells of prefill `rank` that no reader has confirmed. Reading a cell twice covers it once."""

    first: Assignment  # Its routes, request and key are those of every chunk.
    rank: int
    unread: tuple[Box, ...]

    @classmethod
    def of_chunk(cls, assignment: Assignment, rank: int) -> "Coverage":
        return cls(assignment, rank, tuple(_box(assignment.transfer, reader) for reader in sorted(assignment.legs)))

    @classmethod
    def of_request(cls, assignment: Assignment, rank: int) -> "Coverage":
        """All of the request that `assignment` is a chunk of."""
        transfer = assignment.transfer
        readers = transfer.routes.receivers_of(rank, transfer.request, request_key=transfer.request_key)
        return cls(assignment, rank, tuple(Box(reader, _all_layers(transfer), transfer.request) for reader in readers))

    @property
    def readers(self) -> list[int]:
        """The decode ranks that have something left to read."""
        return sorted({box.reader for box in self.unread})

    def includes(self, chunk: Transfer) -> bool:
        first = self.first.transfer
        return (chunk.routes, chunk.request, chunk.request_key) == (first.routes, first.request, first.request_key)

    def after(self, chunk: Transfer, reader: int) -> "Coverage":
        """What is left once `reader` has `chunk`."""
        read = _box(chunk, reader)
        unread = (rest for box in self.unread for rest in box.minus(read))
        return Coverage(self.first, self.rank, tuple(box for box in unread if box in self.unread or self._has(box)))

    def _has(self, box: Box) -> bool:
        """Whether any cell of `box` comes from this rank."""
        first = self.first.transfer
        flow = first.routes._flow(box.tokens, first.request, first.request_key, box.layers)
        return box.reader in flow.receivers_of(self.rank)


def _all_layers(transfer: Transfer) -> frozenset[int]:
    return frozenset(range(transfer.routes._layer_count))


def _box(transfer: Transfer, reader: int) -> Box:
    layers = _all_layers(transfer) if transfer.layers is None else frozenset(transfer.layers)
    return Box(reader, layers, transfer.tokens)
