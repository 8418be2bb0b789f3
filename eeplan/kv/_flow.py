"""The edges that carry a range of tokens, and how much each carries. No block table is needed for that."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from eeplan._values import whole
from eeplan.errors import PlanError
from eeplan.kv._runs import count_common
from eeplan.kv._wiring import Edge, Wiring

_MAX_LISTED = 2**20

GroupEdge = tuple[int, Edge]  # with the number of its cache group


@attrs.define(unsafe_hash=True)  # private and never changed; a frozen class is slower to build
class Flow:
    tokens: range
    request: range
    key: int
    layers: frozenset[int] | None
    groups: list[tuple[Wiring, range]] = attrs.field(eq=False)  # each with the positions that it moves

    def out_of(self, rank: int) -> list[GroupEdge]:
        first_wiring, _ = self.groups[0]
        rank = whole("prefill rank", rank, 0, len(first_wiring.sources) - 1)
        return self._in_chosen_layers([wiring.out_of(rank, self.key) for wiring, _ in self.groups])

    def into(self, rank: int) -> list[GroupEdge]:
        first_wiring, _ = self.groups[0]
        rank = whole("decode rank", rank, 0, len(first_wiring.targets) - 1)
        return self._in_chosen_layers([wiring.into(rank) for wiring, _ in self.groups])

    def every_sender(self) -> range:
        """For a listing of all the legs, which is refused if it would take minutes."""
        counts = (count for wiring, _ in self.groups for count in wiring.edge_counts())
        if any(total > _MAX_LISTED for total in itertools.accumulate(counts)):
            raise PlanError(
                f"these layouts have more than {_MAX_LISTED:,} legs, too many to list or draw",
                "use fewer context-parallel ranks, or ask for one rank with sends(rank) or receives(rank)",
            )
        first_wiring, _ = self.groups[0]
        return range(len(first_wiring.sources))

    def _in_chosen_layers(self, by_group: Sequence[Sequence[Edge]]) -> list[GroupEdge]:
        edges = [(number, edge) for number, of_group in enumerate(by_group) for edge in of_group]
        if self.layers is None:
            return edges
        kept = []
        for number, edge in edges:
            if layers := self.layers.intersection(edge.layers):
                kept.append((number, edge._replace(layers=tuple(sorted(layers)))))
        return kept

    def sizes(self, edges: Iterable[GroupEdge]) -> Iterator[tuple[str, Edge, int, int]]:
        """(group, edge, tokens, bytes) of the edges that carry anything."""
        for number, edge in edges:
            wiring, positions = self.groups[number]
            if tokens := count_common(edge.src_share, edge.dst_share, positions):
                size = tokens * len(edge.layers) * len(edge.heads) * wiring.group.cell_bytes
                yield wiring.group.name, edge, tokens, size

    def senders_to(self, rank: int) -> dict[int, int]:
        return _sum_by_rank((edge.source(self.key), size) for _, edge, _, size in self.sizes(self.into(rank)))

    def receivers_of(self, rank: int) -> dict[int, int]:
        return _sum_by_rank((edge.dst, size) for _, edge, _, size in self.sizes(self.out_of(rank)))

    def total_bytes(self) -> int:
        """Each decode rank gets what it holds, once, so no edge has to be found."""
        total = 0
        for wiring, positions in self.groups:
            for layers, heads, share in wiring.targets:
                moving_layers = layers if self.layers is None else self.layers.intersection(layers)
                tokens = share.before(positions.stop) - share.before(positions.start)
                total += len(moving_layers) * len(heads) * tokens * wiring.group.cell_bytes
        return total

    def of_token(self, token: int) -> "Flow":
        """The same edges, with only the cell that holds `token`, in the groups where that moves."""
        groups = []
        for wiring, positions in self.groups:
            position = 0 if wiring.group.kind == "state" else token // wiring.group.tokens_per_cell
            groups.append((wiring, range(position, position + 1) if position in positions else range(0)))
        return attrs.evolve(self, groups=groups)


def _sum_by_rank(sizes: Iterable[tuple[int, int]]) -> dict[int, int]:
    totals: dict[int, int] = {}
    for rank, size in sorted(sizes):
        totals[rank] = totals.get(rank, 0) + size
    return totals
