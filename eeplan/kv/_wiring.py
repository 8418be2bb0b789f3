"""Which ranks feed which in one cache group: the intersection of two tables of shards."""

import math
import operator
from bisect import bisect, bisect_left
from collections.abc import Iterator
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
    place: int  # of `dst` among all the ranks that read this shard
    dst: int
    layers: tuple[int, ...]
    heads: range
    src_share: Share
    dst_share: Share

    def source(self, request_key: int) -> int:
        """Readers take the replicas in turn, and each request starts the turn at another replica."""
        return self.sources[(self.place + request_key) % len(self.sources)]


def _replicas(shards: tuple[Shard, ...]) -> dict[Shard, tuple[int, ...]]:
    ranks: dict[Shard, list[int]] = {}
    for rank, shard in enumerate(shards):
        if shard.layers:
            ranks.setdefault(shard, []).append(rank)
    return {shard: tuple(holders) for shard, holders in ranks.items()}


def _box(shard: Shard) -> tuple[int, ...]:
    turn, ways, stripe, _ = shard.share
    layers, heads = shard.layers, shard.heads
    return layers[0], layers[-1] + 1, heads.start, heads.stop, turn * stripe, stripe, ways * stripe


def _meets(shard: Shard, boxes: Ints) -> NDArray[np.bool_]:
    """Which of `boxes` have a layer, a head and a token in common with `shard`."""
    layer, layer_end, head, head_end, token, stripe, cycle = _box(shard)
    meets = (boxes[0] < layer_end) & (layer < boxes[1]) & (boxes[2] < head_end) & (head < boxes[3])
    circle = math.gcd(cycle, boxes[6, 0])  # Stripes of two cycles ever meet only if they do modulo this.
    ahead = (boxes[4] - token) % circle
    return meets & ((ahead < stripe) | (circle - ahead < boxes[5]))  # type: ignore[no-any-return]


class Wiring:
    """Edges are worked out for a rank when it first asks, since most processes plan for one rank only."""

    def __init__(self, group: CacheGroup, sources: tuple[Shard, ...], targets: tuple[Shard, ...]) -> None:
        self.group, self.sources, self.targets = group, sources, targets
        self._holders = _replicas(sources)
        self._readers = [rank for ranks in _replicas(targets).values() for rank in ranks]
        self._source_boxes = np.array([_box(shard) for shard in self._holders]).T
        self._reader_boxes = np.array([_box(targets[rank]) for rank in self._readers]).T
        self._out: dict[int, tuple[list[Edge], int, int]] = {}  # its shard's edges; its place among the replicas
        self._in: dict[int, tuple[Edge, ...]] = {}

    def _edge(self, source: Shard, place: int, dst: int) -> Edge:
        target = self.targets[dst]
        layers = source.layers[bisect_left(source.layers, target.layers[0]) : bisect(source.layers, target.layers[-1])]
        heads = range(max(source.heads.start, target.heads.start), min(source.heads.stop, target.heads.stop))
        return Edge(self._holders[source], place, dst, layers, heads, source.share, target.share)

    def edge_counts(self) -> Iterator[int]:
        """How many ranks read each distinct shard."""
        return (int(_meets(shard, self._reader_boxes).sum()) for shard in self._holders)

    def out_of(self, rank: int, request_key: int) -> list[Edge]:
        if rank not in self._out:
            source = self.sources[rank]
            found = np.flatnonzero(_meets(source, self._reader_boxes)).tolist() if source.layers else []
            edges = [self._edge(source, place, self._readers[index]) for place, index in enumerate(found)]
            replicas = self._holders.get(source, (rank,))
            self._out.update({replica: (edges, n, len(replicas)) for n, replica in enumerate(replicas)})
        edges, mine, count = self._out[rank]
        return sorted(edges[(mine - request_key) % count :: count], key=_BY_RECEIVER)

    def into(self, rank: int) -> tuple[Edge, ...]:
        if rank not in self._in:
            edges, target = [], self.targets[rank]
            if target.layers:
                shards, earlier = list(self._holders), self._readers.index(rank)
                for index in np.flatnonzero(_meets(target, self._source_boxes)):
                    place = int(_meets(shards[index], self._reader_boxes)[:earlier].sum())
                    edges.append(self._edge(shards[index], place, rank))
            self._in[rank] = tuple(edges)
        return self._in[rank]
