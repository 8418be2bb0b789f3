"""A leg as byte ranges, for engines that copy by address.

Each side cuts a layer's cell into buffers in its own way, and the intersection of the two cuts gives spans.
Spans that interleave in memory form a bundle. Layers mostly repeat one bundle at other addresses, so its
byte pattern is computed, sorted and coalesced once, and then only shifted.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from eeplan._values import Ints, Value, array_field, instance, sealed, whole
from eeplan.errors import PlanError
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Memory
from eeplan.kv._runs import DST, LENGTH, SRC, coalesce, cut, spread
from eeplan.views import Record, Shown, format_bytes, format_ranges

MAX_DESCRIPTORS = 2**27


@attrs.frozen(repr=False)
class Descriptors(Value, Shown):
    """Copy `lengths[i]` bytes from address `src[i]` to address `dst[i]`."""

    src: Ints = array_field()
    dst: Ints = array_field()
    lengths: Ints = array_field()

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def total_bytes(self) -> int:
        return int(self.lengths.sum())

    def records(self) -> list[Record]:
        """How many descriptors there are of each length."""
        lengths, counts = np.unique(self.lengths, return_counts=True)
        return [{"bytes": size, "count": n} for size, n in zip(lengths.tolist(), counts.tolist(), strict=True)]

    def _headline(self) -> str:
        return f"{len(self):,} descriptors, {format_bytes(self.total_bytes)}"

    def __repr__(self) -> str:
        return f"<{self._headline()}>"


@attrs.frozen
class Staged(Shown):
    """A leg to be packed into a staging buffer, sent whole and unpacked, one of `packs` at a time."""

    packs: tuple[Leg, ...]

    @property
    def total_bytes(self) -> int:
        return sum(pack.total_bytes for pack in self.packs)

    def records(self) -> list[Record]:
        return [
            {
                "layers": format_ranges(p.layers),
                "heads": format_ranges(p.heads),
                "tokens": p.tokens,
                "bytes": p.total_bytes,
            }
            for p in self.packs
        ]

    def _headline(self) -> str:
        return f"{len(self.packs):,} packs, {format_bytes(self.total_bytes)}"


class _Strides(NamedTuple):
    """How a buffer is paged and strided."""

    blocks: int
    block_size: int
    block_stride: int
    token_stride: int
    head_stride: int


class _LegBox(NamedTuple):
    """A leg without its tokens."""

    group: str
    layers: tuple[int, ...]
    heads: range
    cell_bytes: int


class _CellPart(NamedTuple):
    """`size` bytes of every cell on one side, which for slot 0 and the leg's first head lie at `address`."""

    address: int
    size: int
    strides: _Strides


class _CellSpan(NamedTuple):
    """A `_CellPart` of both sides at once."""

    src: int
    dst: int
    size: int
    src_strides: _Strides
    dst_strides: _Strides


class _Bundle(NamedTuple):
    """Byte ranges, as runs, that occur at each pair of addresses in the rows SRC and DST of `bases`."""

    pieces: Ints
    bases: Ints

    @property
    def descriptors(self) -> int:
        return int(self.pieces.shape[1] * self.bases.shape[1])


def _cell_parts(side: str, memory: Memory, box: _LegBox, layer: int) -> list[_CellPart]:
    """A layer's cell, in order. Views that lie side by side in one cell are joined."""
    parts: list[_CellPart] = []
    for buffer in memory._by_layer.get((box.group, layer), ()):
        if not buffer.first_head <= box.heads.start < box.heads.stop <= buffer.first_head + buffer.heads:
            raise PlanError(
                f"{side} lacks heads {format_ranges(box.heads)} of layer {layer}", "pass the leg's own rank's"
            )
        address = buffer.address + (box.heads.start - buffer.first_head) * buffer.head_stride
        strides = _Strides(
            buffer.blocks, buffer.block_size, buffer.block_stride, buffer.token_stride, buffer.head_stride
        )
        if parts and parts[-1].strides == strides and parts[-1].address + parts[-1].size == address:
            parts[-1] = parts[-1]._replace(size=parts[-1].size + buffer.size)
        else:
            parts.append(_CellPart(address, buffer.size, strides))
    found = sum(part.size for part in parts)
    if found != box.cell_bytes:
        raise PlanError(
            f"{side} has {found} bytes a cell in {box.group!r} layer {layer}, but the model has {box.cell_bytes}",
            "list every buffer of the layer, and check the model's dtype",
        )
    return parts


def _cell_spans(src_parts: list[_CellPart], dst_parts: list[_CellPart]) -> Iterator[_CellSpan]:
    """The intersection of two cuts of one cell. It uses up both lists."""
    while src_parts:
        src = src_parts[0]
        dst = dst_parts[0]
        size = min(src.size, dst.size)
        yield _CellSpan(src.address, dst.address, size, src.strides, dst.strides)
        for parts in (src_parts, dst_parts):
            part = parts.pop(0)
            if part.size > size:
                parts.insert(0, _CellPart(part.address + size, part.size - size, part.strides))


def _interleaves(span: _CellSpan, first: _CellSpan) -> bool:
    """Whether on both sides `span` starts inside the first block of `first`, which is at a lower source address."""
    in_src_block = span.src - first.src < first.src_strides.block_stride
    in_dst_block = 0 < span.dst - first.dst < first.dst_strides.block_stride
    return in_src_block and in_dst_block


@functools.lru_cache(maxsize=256)
def _bases_by_shape(src: Memory, dst: Memory, box: _LegBox) -> dict[tuple[_CellSpan, ...], Ints]:
    """The spans of each distinct bundle, counted from its first, and the addresses at which it occurs."""
    spans: list[_CellSpan] = []
    for layer in box.layers:
        spans += _cell_spans(_cell_parts("src_memory", src, box, layer), _cell_parts("dst_memory", dst, box, layer))
    bundles: list[list[_CellSpan]] = []
    for span in sorted(spans):
        if bundles and _interleaves(span, first=bundles[-1][0]):
            bundles[-1].append(span)
        else:
            bundles.append([span])
    bases = defaultdict(list)
    for bundle in bundles:
        first = bundle[0]
        shape = tuple(span._replace(src=span.src - first.src, dst=span.dst - first.dst) for span in bundle)
        bases[shape].append((first.src, first.dst))
    return {shape: np.array(addresses).T for shape, addresses in bases.items()}


def _offsets(side: str, slots: Ints, strides: _Strides) -> Ints:
    blocks = slots // strides.block_size
    if blocks.min() < 0 or blocks.max() >= strides.blocks:
        raise PlanError(
            f"the leg reaches block {blocks.min() if blocks.min() < 0 else blocks.max()} of {side}, which has "
            f"{strides.blocks} blocks of {strides.block_size} tokens",
            "use block ids that the cache has",
        )
    return blocks * strides.block_stride + (slots - blocks * strides.block_size) * strides.token_stride


def _pieces(leg: Leg, size: int, src: _Strides, dst: _Strides) -> Ints:
    """The byte ranges of one span. Heads, then tokens, fold into a piece while both sides keep them adjacent."""
    runs = cut(cut(np.array([leg.src_slots, leg.dst_slots, leg.lengths]), SRC, src.block_size), DST, dst.block_size)
    heads = len(leg.heads)
    if src.head_stride == dst.head_stride == size:
        size *= heads
        heads = 1
    tokens_are_adjacent = src.token_stride == dst.token_stride == size
    _limit(heads * (runs.shape[1] if tokens_are_adjacent else leg.tokens))
    pieces = np.array(
        [_offsets("src_memory", runs[SRC], src), _offsets("dst_memory", runs[DST], dst), runs[LENGTH] * size]
    )
    if not tokens_are_adjacent:
        parents, nth = spread(runs[LENGTH])
        pieces = pieces[:, parents] + np.outer((src.token_stride, dst.token_stride, 0), nth)
        pieces[LENGTH] = size
    head_shifts = np.outer((src.head_stride, dst.head_stride, 0), np.arange(heads))
    return (pieces[:, None, :] + head_shifts[:, :, None]).reshape(3, -1)  # type: ignore[no-any-return]


def _limit(count: int) -> int:
    if count > MAX_DESCRIPTORS:
        raise PlanError(
            f"the leg needs {count:,} descriptors, past the limit of {MAX_DESCRIPTORS:,}",
            "move it in chunks, or stage it with Leg.split",
        )
    return count


def _bundles(leg: Leg, src: Memory, dst: Memory) -> list[_Bundle]:
    instance("leg", leg, Leg)
    instance("src_memory", src, Memory)
    instance("dst_memory", dst, Memory)
    pieces_of = functools.cache(functools.partial(_pieces, leg))
    bundles = []
    for shape, bases in _bases_by_shape(src, dst, _LegBox(leg.group, leg.layers, leg.heads, leg.cell_bytes)).items():
        by_span = [
            pieces_of(span.size, span.src_strides, span.dst_strides) + np.array([[span.src], [span.dst], [0]])
            for span in shape
        ]
        pieces = np.hstack(by_span)
        bundles.append(_Bundle(coalesce(pieces.take(np.argsort(pieces[SRC]), axis=1)), bases))
    return bundles


def _count(bundles: list[_Bundle]) -> int:
    return sum(bundle.descriptors for bundle in bundles)


def _expand(bundles: list[_Bundle]) -> Descriptors:
    """Each bundle's pieces at each of its addresses, written straight into the result."""
    result = np.empty((3, _limit(_count(bundles))), np.int64)
    done = 0
    for bundle in bundles:
        pieces, bases = bundle
        stop = done + bundle.descriptors
        src, dst, lengths = (row[done:stop].reshape(-1, pieces.shape[1]) for row in result)
        np.add(bases[SRC][:, None], pieces[SRC], out=src)
        np.add(bases[DST][:, None], pieces[DST], out=dst)
        lengths[:] = pieces[LENGTH]
        done = stop
    return Descriptors(*map(sealed, result))


def plan_descriptors(leg: Leg, src_memory: Memory, dst_memory: Memory) -> Descriptors:
    """The coalesced byte ranges of `leg`, checked against the bounds of both ranks' buffers."""
    return _expand(_bundles(leg, src_memory, dst_memory))


def count_descriptors(leg: Leg, src_memory: Memory, dst_memory: Memory) -> int:
    """`len(plan_descriptors(...))` without building them."""
    return _count(_bundles(leg, src_memory, dst_memory))


def is_worth_copying_in_place(leg: Leg, count: int, min_piece: int) -> bool:
    """Whether the leg's `count` descriptors average `min_piece` bytes or more, or are just one."""
    return count == 1 or leg.total_bytes >= min_piece * count


def plan_copy(
    leg: Leg,
    src_memory: Memory,
    dst_memory: Memory,
    *,
    min_piece: int = 32 * 1024,
    staging_bytes: int = 4 * 2**20,
) -> Descriptors | Staged:
    """Descriptors if they average `min_piece` bytes or more, or else packs of at most `staging_bytes`."""
    bundles = _bundles(leg, src_memory, dst_memory)
    staging_bytes = whole("staging_bytes", staging_bytes, leg.cell_bytes)
    if is_worth_copying_in_place(leg, _count(bundles), whole("min_piece", min_piece)):
        return _expand(bundles)
    return Staged(leg.split(staging_bytes))
