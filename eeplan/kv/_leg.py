"""A leg: what one rank sends to one other, in one cache group."""

import hashlib
import math

import attrs
import numpy as np

from eeplan._values import Ints, Value, array_field, whole
from eeplan.kv._runs import coalesce, cut
from eeplan.views import format_ranges


@attrs.frozen(repr=False)
class Leg(Value):
    """In each of `layers` and `heads`, run `i` copies `lengths[i]` slots from `src_slots[i]` to `dst_slots[i]`.

    A slot is `block id * block size + offset`. Layers and heads have the model's numbers, not the rank's.
    """

    src: int
    dst: int
    group: str
    layers: tuple[int, ...]
    heads: range
    cell_bytes: int
    src_slots: Ints = array_field()
    dst_slots: Ints = array_field()
    lengths: Ints = array_field()

    def __repr__(self) -> str:
        return (
            f"<Leg {self.src} -> {self.dst}: {self.group} layers {format_ranges(self.layers)}, "
            f"heads {format_ranges(self.heads)}, {self.tokens} tokens in {len(self.lengths)} runs>"
        )

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def total_bytes(self) -> int:
        return len(self.layers) * len(self.heads) * self.tokens * self.cell_bytes

    def digest(self) -> bytes:
        """16 bytes that two processes can compare to learn that they planned the same leg."""
        box = (self.src, self.dst, self.group, self.layers, self.heads, self.cell_bytes)
        runs = np.array([self.src_slots, self.dst_slots, self.lengths], "<i8")
        return hashlib.sha256(repr(box).encode() + runs.tobytes()).digest()[:16]

    def split(self, max_bytes: int) -> tuple["Leg", ...]:
        """The same cells as legs of at most `max_bytes`, layer after layer, to fit a staging buffer."""
        cells = whole("max_bytes", max_bytes, self.cell_bytes) // self.cell_bytes
        heads = min(cells, len(self.heads))
        tokens = min(cells // heads, self.tokens)
        layers = cells // heads // tokens if tokens == self.tokens else 1
        slices = self._slices(tokens)
        return tuple(
            Leg(self.src, self.dst, self.group, self.layers[a : a + layers], self.heads[b : b + heads], *rest)
            for a in range(0, len(self.layers), layers)
            for b in range(0, len(self.heads), heads)
            for rest in ((self.cell_bytes, src, dst, lengths) for src, dst, lengths in slices)
        )

    def _slices(self, tokens: int) -> list[tuple[Ints, ...]]:
        """The runs, `tokens` or fewer at a time. A run is cut only if it is longer than that."""
        if tokens == self.tokens:
            return [(self.src_slots, self.dst_slots, self.lengths)]
        runs = cut(np.array([self.src_slots, self.dst_slots, np.zeros_like(self.lengths), self.lengths]), 2, tokens)
        ends, slices, first = np.cumsum(runs[-1]), [], 0
        while first < len(ends):
            stop = int(np.searchsorted(ends, ends[first] - runs[-1, first] + tokens, "right"))
            slices.append(tuple(runs[row, first:stop] for row in (0, 1, -1)))
            first = stop
        return slices


def strips(slots: Ints, lengths: Ints, block_size: int) -> list[tuple[int, Ints]]:
    """One side of a leg, in order, as a few strips that are each one gather: (slots a row, row numbers).

    Row `n` of `size` slots starts at slot `n * size`, and `size` divides `block_size`. A ragged first or last
    block gets a strip of its own, so that the rest keep long rows.
    """
    runs = cut(coalesce(np.array([slots, lengths])), 0, block_size)
    even = not (runs % runs[1, 0]).any() and block_size % runs[1, 0] == 0 and runs[1, 0] == runs[1].max()
    found = []
    for part in [runs] if even else [runs[:, :1], runs[:, 1:-1], runs[:, 1:][:, -1:]]:
        if part.size:
            size = math.gcd(block_size, int(np.gcd.reduce(part, axis=None)))
            found.append((size, cut(part, 0, size)[0] // size))
    return found
