"""One side of a leg as a few indexed copies between a cache and a pack, however many layers it has.

A pack is [layer][part][token, head, byte]. A row is a strip of tokens within one block of one buffer. Buffers with
the same strides have rows of the same shape, so one table of addresses lists all their rows.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Memory
from eeplan.kv._runs import coalesce, cut


class RowTable(NamedTuple):
    """Rows that start at `starts[buffer, row]`. A row is runs of `size` bytes, on axes with `shape` and `strides`."""

    starts: Ints
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    size: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.size

    @property
    def first(self) -> int:
        return int(self.starts.min())

    @property
    def stop(self) -> int:
        return int(self.starts.max()) + self._row_extent

    @property
    def _row_extent(self) -> int:
        return sum((count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True)) + self.size

    @property
    def spacing(self) -> int:
        """What all the distances between rows are multiples of."""
        starts = self.starts
        return int(np.gcd.reduce(np.concatenate([starts[:, 0], starts[0]]) - starts[0, 0])) or self.size

    @property
    def width(self) -> int:
        """The longest unit of which all its bytes are whole ones, counted from `first`."""
        return math.gcd(self.size, self.spacing, *self.strides)

    @property
    def is_in_order(self) -> bool:
        """Whether the rows of a pack fill a stretch of it, one after another. There, starts only ever rise."""
        span = int(self.starts[-1, -1] - self.starts[0, 0])
        return self._row_extent == self.row_bytes and span == (self.starts.size - 1) * self.row_bytes

    def units(self, width: int) -> tuple[Ints, Ints]:
        """In units of `width` bytes: where each row starts, counted from `first`, and where its units lie in it."""
        axes = [np.arange(count) * stride for count, stride in zip(self.shape, self.strides, strict=True)]
        within_row = functools.reduce(np.add.outer, [*axes, np.arange(0, self.size, width)])
        return (self.starts.ravel() - self.first) // width, within_row.ravel() // width

    def shifted(self, by: int) -> "RowTable":
        return self._replace(starts=self.starts + by)


class Rows(NamedTuple):
    """One indexed copy. `pack` counts from the start of the pack."""

    cache: RowTable
    pack: RowTable

    def of_buffers(self, which: Any) -> "Rows":
        return Rows(*(table._replace(starts=table.starts[which]) for table in self))


class _Geometry(NamedTuple):
    """What the buffers of one copy share. Each has `runs` runs of `size` bytes, of a part that is `part_bytes` long."""

    block_size: int
    block_stride: int
    token_stride: int
    head_stride: int
    size: int
    part_bytes: int
    runs: int = 1
    run_stride: int = 0


class _BufferPart(NamedTuple):
    geometry: _Geometry
    address: int
    part_start: int
    offset: int  # within the part


class _RowAxis(NamedTuple):
    length: int
    cache_stride: int
    pack_stride: int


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
            axes = [
                _RowAxis(tokens, geometry.token_stride, packed_token),
                _RowAxis(heads, geometry.head_stride, geometry.part_bytes),
                _RowAxis(geometry.runs, geometry.run_stride, geometry.size),
            ]
            starts = np.add.outer(places.addresses, in_buffer), np.add.outer(packed, in_part)
            copies.append(_rows(*starts, axes, geometry.size))
            packed = packed + len(numbers) * tokens * packed_token
    return copies


def _rows(in_cache: Ints, in_pack: Ints, axes: list[_RowAxis], size: int) -> Rows:
    """Inner axes fold into the run while cache and pack both keep them adjacent."""
    axes = [axis for axis in axes if axis.length > 1]
    while axes and axes[-1].cache_stride == axes[-1].pack_stride == size:
        size *= axes.pop().length
    shape = tuple(axis.length for axis in axes)
    cache = RowTable(in_cache, shape, tuple(axis.cache_stride for axis in axes), size)
    return Rows(cache, RowTable(in_pack, shape, tuple(axis.pack_stride for axis in axes), size))


@functools.lru_cache(maxsize=1024)
def _families(
    memory: Memory, group: str, layers: tuple[int, ...], first_head: int, parts: tuple[int, ...]
) -> dict[_Geometry, _Places]:
    found = defaultdict(list)
    for number, layer in enumerate(layers):
        for geometry, address, part_start, offset in _merged(_pieces(memory, group, layer, first_head, parts)):
            found[geometry].append((address, number * sum(parts) + part_start, offset))
    return {geometry: _Places(*np.array(places, np.int64).T) for geometry, places in found.items()}


def _pieces(memory: Memory, group: str, layer: int, first_head: int, parts: tuple[int, ...]) -> Iterator[_BufferPart]:
    """A layer's buffers, cut at the borders of the parts."""
    buffer_start = 0
    for buffer in memory._by_layer[group, layer]:
        address = buffer.address + (first_head - buffer.first_head) * buffer.head_stride
        strides = buffer.block_stride, buffer.token_stride, buffer.head_stride
        part_start = 0
        for part_bytes in parts:
            start = max(buffer_start, part_start)
            stop = min(buffer_start + buffer.size, part_start + part_bytes)
            if start < stop:
                geometry = _Geometry(buffer.block_size, *strides, stop - start, part_bytes)
                yield _BufferPart(geometry, address + start - buffer_start, part_start, start - part_start)
            part_start += part_bytes
        buffer_start += buffer.size


def _merged(pieces: Iterable[_BufferPart]) -> list[_BufferPart]:
    """Like pieces of one part at even distances, as of keys that are stored in columns, become the runs of one."""
    merged: list[_BufferPart] = []
    for piece in pieces:
        if merged and merged[-1].part_start == piece.part_start:
            last = merged[-1].geometry
            distance = piece.address - merged[-1].address
            stride = last.run_stride or distance
            is_like = last._replace(runs=1, run_stride=0) == piece.geometry
            if is_like and 0 < distance == last.runs * stride < last.block_stride:
                merged[-1] = merged[-1]._replace(geometry=last._replace(runs=last.runs + 1, run_stride=stride))
                continue
        merged.append(piece)
    return merged


@functools.lru_cache(maxsize=32)  # The packs of a leg mostly differ in their layers alone.
def _strips(slots: bytes, lengths: bytes, block_size: int) -> list[tuple[int, Ints]]:
    """One side of a leg, in order, as a few strips that are each one gather: (slots a row, row numbers).

    Row `n` of `size` slots starts at slot `n * size`, and `size` divides `block_size`. A ragged first or last
    block gets a strip of its own, so that the rest keep long rows.
    """
    runs = np.array([np.frombuffer(slots, np.int64), np.frombuffer(lengths, np.int64)])
    runs = cut(coalesce(runs), row=0, size=block_size)
    _, run_lengths = runs
    longest = run_lengths.max()
    are_all_whole_rows = block_size % longest == 0 and not (runs % longest).any()
    if are_all_whole_rows or len(run_lengths) == 1:
        parts = [runs]
    else:
        parts = [runs[:, :1], runs[:, 1:-1], runs[:, -1:]]
    strips = []
    for part in parts:
        if part.size:
            size = math.gcd(block_size, int(np.gcd.reduce(part, axis=None)))
            row_starts, _ = cut(part, row=0, size=size)
            strips.append((size, row_starts // size))
    return strips
