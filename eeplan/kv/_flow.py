"""The edges that carry a range of tokens, and how much each carries. No block table is needed for that."""

import itertools
from collections.abc import Iterable, Iterator

import attrs

from eeplan._values import whole
from eeplan.errors import PlanError
from eeplan.kv._runs import count_common
from eeplan.kv._wiring import Edge, Wiring

_MAX_LISTED = 2**20


@attrs.define(unsafe_hash=True)  # private and never changed; a frozen class is slower to build
class Flow:
    tokens: range
    request: range
    key: int
    layers: frozenset[int] | None
    groups: list[tuple[Wiring, range]] = attrs.field(eq=False)  # each with the positions that it moves

    def out_of(self, rank: int) -> list[tuple[int, Edge]]:
        """(group number, edge) for prefill `rank`."""
        rank = whole("prefill rank", rank, 0, len(self.groups[0][0].sources) - 1)
        return self._chosen([wiring.out_of(rank, self.key) for wiring, _ in self.groups])

    def into(self, rank: int) -> list[tuple[int, Edge]]:
        rank = whole("decode rank", rank, 0, len(self.groups[0][0].targets) - 1)
        return self._chosen([wiring.into(rank) for wiring, _ in self.groups])

    def every_sender(self) -> range:
        """For a listing of all the legs, which is refused if it would take minutes."""
        counts = (count for wiring, _ in self.groups for count in wiring.edge_counts())
        if any(total > _MAX_LISTED for total in itertools.accumulate(counts)):
            raise PlanError(
                f"these layouts have more than {_MAX_LISTED:,} legs, too many to list or draw",
                "use fewer context-parallel ranks, or ask for one rank with sends(rank) or receives(rank)",
            )
        return range(len(self.groups[0][0].sources))

    def _chosen(self, by_group: Iterable[Iterable[Edge]]) -> list[tuple[int, Edge]]:
        edges = [(number, edge) for number, edges in enumerate(by_group) for edge in edges]
        if (layers := self.layers) is None:
            return edges
        kept = ((number, edge, tuple(sorted(layers.intersection(edge.layers)))) for number, edge in edges)
        return [(number, edge._replace(layers=layers)) for number, edge, layers in kept if layers]

    def loads(self, edges: Iterable[tuple[int, Edge]]) -> Iterator[tuple[str, Edge, int, int]]:
        """(group, edge, tokens, bytes) of the edges that carry anything."""
        for number, edge in edges:
            wiring, positions = self.groups[number]
            if tokens := count_common(edge.src_share, edge.dst_share, positions):
                size = tokens * len(edge.layers) * len(edge.heads) * wiring.group.cell_bytes
                yield wiring.group.name, edge, tokens, size

    def senders_to(self, rank: int) -> dict[int, int]:
        return _totals((edge.source(self.key), size) for _, edge, _, size in self.loads(self.into(rank)))

    def receivers_of(self, rank: int) -> dict[int, int]:
        return _totals((edge.dst, size) for _, edge, _, size in self.loads(self.out_of(rank)))

    def total_bytes(self) -> int:
        """Each decode rank gets what it holds, once, so no edge has to be found."""
        total = 0
        for wiring, positions in self.groups:
            for layers, heads, share in wiring.targets:
                depth = len(layers if self.layers is None else self.layers.intersection(layers))
                tokens = share.before(positions.stop) - share.before(positions.start)
                total += depth * len(heads) * tokens * wiring.group.cell_bytes
        return total


def _totals(sizes: Iterable[tuple[int, int]]) -> dict[int, int]:
    totals: dict[int, int] = {}
    for rank, size in sorted(sizes):
        totals[rank] = totals.get(rank, 0) + size
    return totals
