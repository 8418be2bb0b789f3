"""A leg: what one rank sends to one other, in one cache group."""

import hashlib

import attrs
import numpy as np

from eeplan._values import Ints, Value, array_field, whole
from eeplan.kv._runs import cut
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
        legs = []
        for first_layer in range(0, len(self.layers), layers):
            for first_head in range(0, len(self.heads), heads):
                for src_slots, dst_slots, lengths in slices:
                    leg = Leg(
                        src=self.src,
                        dst=self.dst,
                        group=self.group,
                        layers=self.layers[first_layer : first_layer + layers],
                        heads=self.heads[first_head : first_head + heads],
                        cell_bytes=self.cell_bytes,
                        src_slots=src_slots,
                        dst_slots=dst_slots,
                        lengths=lengths,
                    )
                    legs.append(leg)
        return tuple(legs)

    def _slices(self, tokens: int) -> list[tuple[Ints, Ints, Ints]]:
        """The runs, `tokens` or fewer at a time. A run is cut only if it is longer than that."""
        if tokens == self.tokens:
            return [(self.src_slots, self.dst_slots, self.lengths)]
        offsets_in_run = np.zeros_like(self.lengths)
        runs = np.array([offsets_in_run, self.src_slots, self.dst_slots, self.lengths])
        _, src_slots, dst_slots, lengths = cut(runs, row=0, size=tokens)
        ends = np.cumsum(lengths)
        slices = []
        first = 0
        while first < len(ends):
            tokens_before = ends[first] - lengths[first]
            stop = int(np.searchsorted(ends, tokens_before + tokens, "right"))
            slices.append((src_slots[first:stop], dst_slots[first:stop], lengths[first:stop]))
            first = stop
        return slices
