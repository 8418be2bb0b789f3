"""One side of a leg as a few indexed copies between a cache and a pack, however many layers it has.

A pack is [layer][part][token, head, byte]. A row is a strip of tokens within one block of one buffer. Buffers with
the same strides have rows of the same shape, so one table of addresses lists all their rows.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.kv._leg import Leg, strips
from eeplan.kv._memory import Memory, by_layer


class Table(NamedTuple):
    """Rows of `shape` = (tokens, heads, bytes) that start at `starts[buffer, row]`. Strides are in bytes."""

    starts: Ints
    shape: tuple[int, int, int]
    strides: tuple[int, int]

    @property
    def first(self) -> int:
        return int(self.starts.min())

    @property
    def stop(self) -> int:
        return int(self.starts.max()) + self._row_extent

    @property
    def _row_extent(self) -> int:
        tokens, heads, size = self.shape
        return (tokens - 1) * self.strides[0] + (heads - 1) * self.strides[1] + size

    @property
    def step(self) -> int:
        """What all the distances between rows are multiples of."""
        starts = self.starts
        return int(np.gcd.reduce(np.concatenate([starts[:, 0], starts[0]]) - starts[0, 0])) or self.shape[2]

    @property
    def width(self) -> int:
        """The longest unit of which all its bytes are whole ones, counted from `first`."""
        strides = [stride for stride, count in zip(self.strides, self.shape, strict=False) if count > 1]
        return math.gcd(self.shape[2], self.step, *strides)

    @property
    def is_in_order(self) -> bool:
        """Whether the rows of a pack fill a stretch of it, one after another. There, starts only ever rise."""
        row_bytes = math.prod(self.shape)
        span = int(self.starts[-1, -1] - self.starts[0, 0])
        return self._row_extent == row_bytes and span == (self.starts.size - 1) * row_bytes

    def units(self, width: int) -> tuple[Ints, Ints]:
        """In units of `width` bytes: where each row starts, counted from `first`, and where its units lie in it."""
        tokens, heads, size = self.shape
        cells = np.add.outer(np.arange(tokens) * self.strides[0], np.arange(heads) * self.strides[1])
        return (self.starts.ravel() - self.first) // width, np.add.outer(
            cells, np.arange(0, size, width)
        ).ravel() // width

    def shifted(self, by: int) -> "Table":
        return self._replace(starts=self.starts + by)


class Rows(NamedTuple):
    """One indexed copy. `pack` counts from the start of the pack."""

    cache: Table
    pack: Table

    def of_buffers(self, which: Any) -> "Rows":
        return Rows(*(table._replace(starts=table.starts[which]) for table in self))


class _Geometry(NamedTuple):
    """What the buffers of one copy share. Each has `size` bytes of a part that is `part_bytes` long."""

    block_size: int
    block_stride: int
    token_stride: int
    head_stride: int
    size: int
    part_bytes: int


class _Places(NamedTuple):
    """For each buffer: its address at the leg's first head, its part's start in a cell of all the leg's layers,
    and its own start within that part."""

    addresses: Ints
    part_starts: Ints
    offsets: Ints


def plan_rows(leg: Leg, slots: Ints, memory: Memory, parts: tuple[int, ...]) -> list[Rows]:
    """The copies for the leg's `slots` in `memory`. `parts` are the sizes of a cell's parts, in bytes."""
    heads = len(leg.heads)
    cells = leg.tokens * heads
    copies = []
    for geometry, places in _families(memory, leg.group, leg.layers, leg.heads.start, parts).items():
        packed_token = heads * geometry.part_bytes
        packed = places.part_starts * cells + places.offsets
        for tokens, numbers in _strips(slots.tobytes(), leg.lengths.tobytes(), geometry.block_size):
            blocks, first_tokens = np.divmod(numbers * tokens, geometry.block_size)
            in_buffer = blocks * geometry.block_stride + first_tokens * geometry.token_stride
            in_part = np.arange(len(numbers)) * (tokens * packed_token)
            cache_strides = geometry.token_stride, geometry.head_stride
            pack_strides = packed_token, geometry.part_bytes
            shape = _folded((tokens, heads, geometry.size), cache_strides, pack_strides)
            cache = Table(np.add.outer(places.addresses, in_buffer), shape, cache_strides)
            copies.append(Rows(cache, Table(np.add.outer(packed, in_part), shape, pack_strides)))
            packed = packed + len(numbers) * tokens * packed_token
    return copies


def _folded(shape: tuple[int, int, int], cache: tuple[int, int], pack: tuple[int, int]) -> tuple[int, int, int]:
    """Heads, and then tokens, fold into the last axis while the strides of cache and pack keep them adjacent."""
    tokens, heads, size = shape
    if heads > 1 and not cache[1] == pack[1] == size:
        return shape
    if not cache[0] == pack[0] == heads * size:
        return tokens, 1, heads * size
    return 1, 1, tokens * heads * size


@functools.lru_cache(maxsize=1024)
def _families(
    memory: Memory, group: str, layers: tuple[int, ...], first_head: int, parts: tuple[int, ...]
) -> dict[_Geometry, _Places]:
    found = defaultdict(list)
    for number, layer in enumerate(layers):
        for geometry, address, part_start, offset in _pieces(memory, group, layer, first_head, parts):
            found[geometry].append((address, number * sum(parts) + part_start, offset))
    return {geometry: _Places(*np.array(places, np.int64).T) for geometry, places in found.items()}


def _pieces(
    memory: Memory, group: str, layer: int, first_head: int, parts: tuple[int, ...]
) -> Iterator[tuple[_Geometry, int, int, int]]:
    """A layer's buffers, cut at the borders of the parts: (geometry, address, part's start, offset in the part)."""
    buffer_start = 0
    for buffer in by_layer(memory)[group, layer]:
        address = buffer.address + (first_head - buffer.first_head) * buffer.head_stride
        strides = buffer.block_stride, buffer.token_stride, buffer.head_stride
        part_start = 0
        for part_bytes in parts:
            start = max(buffer_start, part_start)
            stop = min(buffer_start + buffer.size, part_start + part_bytes)
            if start < stop:
                geometry = _Geometry(buffer.block_size, *strides, stop - start, part_bytes)
                yield geometry, address + start - buffer_start, part_start, start - part_start
            part_start += part_bytes
        buffer_start += buffer.size


@functools.lru_cache(maxsize=32)  # The packs of a leg mostly differ in their layers alone.
def _strips(slots: bytes, lengths: bytes, block_size: int) -> list[tuple[int, Ints]]:
    return strips(np.frombuffer(slots, np.int64), np.frombuffer(lengths, np.int64), block_size)
