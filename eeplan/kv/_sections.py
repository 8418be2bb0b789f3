"""A leg between two known memories, as the sections that copy fastest.

Whole blocks are set apart from ragged ends, so that they make rows of one size. Where both sides lay a page out
alike, the order of its bytes does not matter: the page is then described as a single cell, and moves whole.
"""

import functools
import math
from typing import NamedTuple

import attrs
import numpy as np

from eeplan._values import Ints
from eeplan.kv._descriptors import Descriptors, count_descriptors, is_worth_copying_in_place, plan_descriptors
from eeplan.kv._holding import Side
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Buffer, Memory
from eeplan.kv._rows import Rows, plan_rows
from eeplan.kv._runs import DST, LENGTH, SRC, cut

_MOST_BUFFERS_IN_PLACE = 16  # in a layer. A cell in more pieces, as with keys stored as columns, is always staged.


class Section(NamedTuple):
    """Some of a leg's cells, with both memories as its slots count them. `parts` are a cell's, in bytes."""

    leg: Leg
    src: Memory
    dst: Memory
    parts: tuple[int, ...]

    def split(self, max_bytes: int) -> list["Section"]:
        if self.leg.total_bytes <= max_bytes:
            return [self]
        return [self._replace(leg=leg) for leg in self.leg.split(max_bytes)]

    def has_pieces_of(self, min_piece: int) -> bool:
        """Whether its byte ranges average `min_piece` or more, or are just one."""
        if min_piece == 0:
            return True
        layer = self.leg.group, self.leg.layers[0]
        if any(len(memory._by_layer.get(layer, ())) > _MOST_BUFFERS_IN_PLACE for memory in (self.src, self.dst)):
            return False
        return is_worth_copying_in_place(self.leg, count_descriptors(self.leg, self.src, self.dst), min_piece)

    def descriptors(self) -> Descriptors:
        return plan_descriptors(self.leg, self.src, self.dst)

    def rows(self, side: Side) -> list[Rows]:
        if side == "src":
            return plan_rows(self.leg, self.leg.src_slots, self.src, self.parts)
        return plan_rows(self.leg, self.leg.dst_slots, self.dst, self.parts)


class _PagePiece(NamedTuple):
    """Where the `number`th buffer of a cell lies in a span."""

    number: int
    offset: int
    size: int
    token_stride: int
    head_stride: int


class _PageSpan(NamedTuple):
    """Bytes of block 0 that `pieces` fill without a gap, as one cell of a block of one token."""

    buffer: Buffer
    pieces: tuple[_PagePiece, ...]


class _PageLayout(NamedTuple):
    """One side's pages. Two sides are alike if their `block_size` and `pieces` are equal."""

    block_size: int
    pieces: tuple[tuple[tuple[_PagePiece, ...], ...], ...]  # by layer, then by span
    parts: tuple[int, ...]
    memory: Memory


def plan_sections(leg: Leg, src: Memory, dst: Memory, parts: tuple[int, ...], max_page: int) -> list[Section]:
    """The leg's whole blocks and its ragged rest. Pages of more than `max_page` bytes do not move whole."""
    sizes = [_block_size(memory, leg) for memory in (src, dst)]
    unit = math.gcd(*sizes)
    runs = cut(np.array([leg.src_slots, leg.dst_slots, leg.lengths]), SRC, unit)
    is_whole = (runs[LENGTH] == unit) & (runs[DST] % unit == 0)
    src_pages = _pages(src, leg.group, leg.layers, leg.heads)
    dst_pages = _pages(dst, leg.group, leg.layers, leg.heads)
    sections = []
    if is_whole.any():
        if src_pages and dst_pages and _move_whole(src_pages, dst_pages, max_page):
            pages = _with_runs(leg, runs[:, is_whole] // unit)
            pages = attrs.evolve(pages, heads=range(1), cell_bytes=sum(src_pages.parts))
            sections.append(Section(pages, src_pages.memory, dst_pages.memory, src_pages.parts))
        else:
            sections.append(Section(_with_runs(leg, runs[:, is_whole]), src, dst, parts))
    if not is_whole.all():
        sections.append(Section(_with_runs(leg, runs[:, ~is_whole]), src, dst, parts))
    return sections


def _block_size(memory: Memory, leg: Leg) -> int:
    return min((buffer.block_size for buffer in memory._by_layer.get((leg.group, leg.layers[0]), ())), default=1)


def _with_runs(leg: Leg, runs: Ints) -> Leg:
    return attrs.evolve(leg, src_slots=runs[SRC], dst_slots=runs[DST], lengths=runs[LENGTH])


def _move_whole(src: _PageLayout, dst: _PageLayout, max_page: int) -> bool:
    are_alike = src.block_size == dst.block_size and src.pieces == dst.pieces
    return are_alike and sum(src.parts) <= max_page


@functools.lru_cache(maxsize=1024)
def _pages(memory: Memory, group: str, layers: tuple[int, ...], heads: range) -> _PageLayout | None:
    """The pages of `heads` in `layers`, or None if they have gaps or differ in size from layer to layer."""
    buffers = [memory._by_layer.get((group, layer), []) for layer in layers]
    block_sizes = {buffer.block_size for layer in buffers for buffer in layer}
    spans = [_spans(layer, heads) for layer in buffers]
    parts = {tuple(span.buffer.size for span in layer) for layer in spans}
    if len(block_sizes) != 1 or len(parts) != 1 or not spans[0]:
        return None
    pieces = tuple(tuple(span.pieces for span in layer) for layer in spans)
    return _PageLayout(block_sizes.pop(), pieces, parts.pop(), Memory(span.buffer for layer in spans for span in layer))


def _spans(buffers: list[Buffer], heads: range) -> list[_PageSpan]:
    """One layer's page, in the order of its cell. Empty if it has gaps."""

    def start(buffer: Buffer) -> int:
        return buffer.address + (heads.start - buffer.first_head) * buffer.head_stride

    def stop(buffer: Buffer) -> int:
        last_cell = (buffer.block_size - 1) * buffer.token_stride + (len(heads) - 1) * buffer.head_stride
        return start(buffer) + last_cell + buffer.size

    interleaved: list[list[tuple[int, Buffer]]] = []
    end = 0
    for number in sorted(range(len(buffers)), key=lambda number: start(buffers[number])):
        buffer = buffers[number]
        if start(buffer) >= end:
            interleaved.append([])
        interleaved[-1].append((number, buffer))
        end = max(end, stop(buffer))
    spans = []
    for members in sorted(interleaved):  # By the number of the buffer that comes first in memory.
        _, first = members[0]
        size = max(stop(buffer) for _, buffer in members) - start(first)
        filled = sum(buffer.size * buffer.block_size * len(heads) for _, buffer in members)
        if filled != size or len({(buffer.blocks, buffer.block_stride) for _, buffer in members}) > 1:
            return []
        pieces = tuple(
            _PagePiece(number, start(b) - start(first), b.size, b.token_stride, b.head_stride if len(heads) > 1 else 0)
            for number, b in members
        )
        cell = attrs.evolve(
            first,
            address=start(first),
            block_size=1,
            first_head=0,
            heads=1,
            size=size,
            token_stride=size,
            head_stride=size,
        )
        spans.append(_PageSpan(cell, pieces))
    return spans
