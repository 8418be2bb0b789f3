"""Which ranks feed which in one cache group: the intersection of two tables of shards."""

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints
from eeplan.layout import Shard, Share
from eeplan.model import CacheGroup

_BY_RECEIVER = operator.attrgetter("dst")


class Edge(NamedTuple):
    """Cells that rank `dst` wants and that each of `sources` holds."""

    sources: tuple[int, ...]
    reader_index: int  # of `dst` among all the ranks that read this shard
    dst: int
    layers: tuple[int, ...]
    heads: range
    src_share: Share
    dst_share: Share

    def source(self, request_key: int) -> int:
        """Readers are spread over the replicas round-robin, and each request starts at another replica."""
        return self.sources[(self.reader_index + request_key) % len(self.sources)]


class _Bounds(NamedTuple):
    """The shards of one side, as an array for each bound, so that one shard is compared with all at once."""

    first_layer: Ints
    last_layer: Ints
    first_head: Ints
    last_head: Ints
    first_token: Ints  # of the shard's first stripe
    interleave: int
    cycle: int  # the tokens from one of a shard's stripes to its next

    @classmethod
    def of(cls, shards: Iterable[Shard]) -> "_Bounds":
        listed = list(shards)
        share = listed[0].share
        return cls(
            first_layer=np.array([shard.layers[0] for shard in listed]),
            last_layer=np.array([shard.layers[-1] for shard in listed]),
            first_head=np.array([shard.heads[0] for shard in listed]),
            last_head=np.array([shard.heads[-1] for shard in listed]),
            first_token=np.array([shard.share.turn * share.interleave for shard in listed]),
            interleave=share.interleave,
            cycle=share.ways * share.interleave,
        )

    def overlapping(self, shard: Shard) -> NDArray[np.bool_]:
        """Which of them have a layer, a head and a token in common with `shard`."""
        share_a_layer = (self.first_layer <= shard.layers[-1]) & (shard.layers[0] <= self.last_layer)
        share_a_head = (self.first_head <= shard.heads[-1]) & (shard.heads[0] <= self.last_head)
        return share_a_layer & share_a_head & self._share_a_token(shard.share)

    def _share_a_token(self, share: Share) -> NDArray[np.bool_]:
        """Two stripes that each repeat meet somewhere exactly if they overlap modulo the gcd of their cycles."""
        modulus = math.gcd(self.cycle, share.ways * share.interleave)
        distance = (self.first_token - share.turn * share.interleave) % modulus
        start_inside_its_stripe = distance < share.interleave
        reach_its_next_stripe = modulus - distance < self.interleave
        return start_inside_its_stripe | reach_its_next_stripe


class _Outgoing(NamedTuple):
    """The edges of a rank's shard, and which of the shard's replicas the rank is."""

    edges: list[Edge]
    replica: int
    replicas: int


def _ranks_by_shard(shards: tuple[Shard, ...]) -> dict[Shard, tuple[int, ...]]:
    """The replicas of each distinct shard that has a layer."""
    ranks: dict[Shard, list[int]] = {}
    for rank, shard in enumerate(shards):
        if shard.layers:
            ranks.setdefault(shard, []).append(rank)
    return {shard: tuple(holders) for shard, holders in ranks.items()}


class Wiring:
    """Edges are worked out for a rank when it first asks, since most processes plan for one rank only."""

    def __init__(self, group: CacheGroup, sources: tuple[Shard, ...], targets: tuple[Shard, ...]) -> None:
        self.group = group
        self.sources = sources
        self.targets = targets
        self._holders = _ranks_by_shard(sources)
        # Replicas stand side by side here, so that they read from different replicas of a source.
        self._readers = [rank for ranks in _ranks_by_shard(targets).values() for rank in ranks]
        self._source_bounds = _Bounds.of(self._holders)
        self._reader_bounds = _Bounds.of(targets[rank] for rank in self._readers)
        self._outgoing: dict[int, _Outgoing] = {}
        self._incoming: dict[int, tuple[Edge, ...]] = {}

    def edge_counts(self) -> Iterator[int]:
        """How many ranks read each distinct shard."""
        return (int(self._reader_bounds.overlapping(shard).sum()) for shard in self._holders)

    def out_of(self, rank: int, request_key: int) -> list[Edge]:
        """The edges for which `Edge.source` chooses prefill `rank`."""
        if rank not in self._outgoing:
            self._find_outgoing(rank)
        edges, replica, replicas = self._outgoing[rank]
        first = (replica - request_key) % replicas
        return sorted(edges[first::replicas], key=_BY_RECEIVER)

    def into(self, rank: int) -> tuple[Edge, ...]:
        if rank not in self._incoming:
            self._incoming[rank] = tuple(self._find_incoming(rank))
        return self._incoming[rank]

    def _find_outgoing(self, rank: int) -> None:
        source = self.sources[rank]
        if not source.layers:
            self._outgoing[rank] = _Outgoing(edges=[], replica=0, replicas=1)
            return
        readers = [self._readers[index] for index in np.flatnonzero(self._reader_bounds.overlapping(source))]
        edges = [self._edge(source, reader_index, dst) for reader_index, dst in enumerate(readers)]
        holders = self._holders[source]
        for replica, holder in enumerate(holders):
            self._outgoing[holder] = _Outgoing(edges, replica, len(holders))

    def _find_incoming(self, rank: int) -> Iterator[Edge]:
        target = self.targets[rank]
        if not target.layers:
            return
        sources = list(self._holders)
        earlier_readers = self._readers.index(rank)
        for index in np.flatnonzero(self._source_bounds.overlapping(target)):
            source = sources[index]
            reader_index = int(self._reader_bounds.overlapping(source)[:earlier_readers].sum())
            yield self._edge(source, reader_index, rank)

    def _edge(self, source: Shard, reader_index: int, dst: int) -> Edge:
        target = self.targets[dst]
        first_layer = bisect_left(source.layers, target.layers[0])
        after_last_layer = bisect_right(source.layers, target.layers[-1])
        return Edge(
            sources=self._holders[source],
            reader_index=reader_index,
            dst=dst,
            layers=source.layers[first_layer:after_last_layer],
            heads=range(max(source.heads.start, target.heads.start), min(source.heads.stop, target.heads.stop)),
            src_share=source.share,
            dst_share=target.share,
        )
