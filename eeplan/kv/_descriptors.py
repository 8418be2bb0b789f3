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


class _Grid(NamedTuple):
    blocks: int
    block_size: int
    block_stride: int
    token_stride: int
    head_stride: int


class _Span(NamedTuple):
    """`size` bytes of every cell, which for slot 0 and the leg's first head lie at `src` and `dst`."""

    src: int
    dst: int
    size: int
    src_grid: _Grid
    dst_grid: _Grid


def _cells(
    side: str, memory: Memory, box: tuple[str, tuple[int, ...], range, int]
) -> Iterator[list[tuple[int, int, _Grid]]]:
    """For each layer, its (address, size, grid) pieces. Views that lie side by side in one cell are joined."""
    group, layers, heads, cell_bytes = box
    buffers = memory._by_layer
    for layer in layers:
        pieces: list[tuple[int, int, _Grid]] = []
        for b in buffers.get((group, layer), ()):
            if not b.first_head <= heads.start < heads.stop <= b.first_head + b.heads:
                raise PlanError(
                    f"{side} lacks heads {format_ranges(heads)} of layer {layer}", "pass the leg's own rank's"
                )
            address, size = b.address + (heads.start - b.first_head) * b.head_stride, b.size
            grid = _Grid(b.blocks, b.block_size, b.block_stride, b.token_stride, b.head_stride)
            if pieces and pieces[-1][2] == grid and pieces[-1][0] + pieces[-1][1] == address:
                address, before, _ = pieces.pop()
                size += before
            pieces.append((address, size, grid))
        if (found := sum(size for _, size, _ in pieces)) != cell_bytes:
            raise PlanError(
                f"{side} has {found} bytes a cell in {group!r} layer {layer}, but the model has {cell_bytes}",
                "list every buffer of the layer, and check the model's dtype",
            )
        yield pieces


@functools.lru_cache(maxsize=256)
def _bundles(src: Memory, dst: Memory, box: tuple[str, tuple[int, ...], range, int]) -> dict[tuple[_Span, ...], Ints]:
    """Each distinct bundle, with the (source, destination) addresses at which it occurs."""
    spans = []
    for ours, theirs in zip(_cells("src_memory", src, box), _cells("dst_memory", dst, box), strict=True):
        while ours:
            size = min(ours[0][1], theirs[0][1])
            spans.append(_Span(ours[0][0], theirs[0][0], size, ours[0][2], theirs[0][2]))
            for pieces in (ours, theirs):
                address, left, grid = pieces.pop(0)
                if left > size:
                    pieces.insert(0, (address + size, left - size, grid))
    bundles: list[list[_Span]] = []
    for span in sorted(spans):
        first = bundles[-1][0] if bundles else None
        if (
            first
            and span.src - first.src < first.src_grid.block_stride
            and 0 < span.dst - first.dst < first.dst_grid.block_stride
        ):
            bundles[-1].append(span)
        else:
            bundles.append([span])
    places = defaultdict(list)
    for bundle in bundles:
        src_base, dst_base = bundle[0][:2]
        shape = tuple(span._replace(src=span.src - src_base, dst=span.dst - dst_base) for span in bundle)
        places[shape].append((src_base, dst_base))
    return {shape: np.array(bases).T for shape, bases in places.items()}


def _offsets(side: str, slots: Ints, grid: _Grid) -> Ints:
    blocks = slots // grid.block_size
    if blocks.min() < 0 or blocks.max() >= grid.blocks:
        raise PlanError(
            f"the leg reaches block {blocks.min() if blocks.min() < 0 else blocks.max()} of {side}, which has "
            f"{grid.blocks} blocks of {grid.block_size} tokens",
            "use block ids that the cache has",
        )
    return blocks * grid.block_stride + (slots - blocks * grid.block_size) * grid.token_stride


def _pieces(leg: Leg, size: int, src: _Grid, dst: _Grid) -> Ints:
    """The byte ranges of one span. Heads, then tokens, fold into a piece while both sides keep them adjacent."""
    runs = cut(cut(np.array([leg.src_slots, leg.dst_slots, leg.lengths]), SRC, src.block_size), DST, dst.block_size)
    heads = len(leg.heads)
    if src.head_stride == dst.head_stride == size:
        heads, size = 1, size * heads
    by_token = not src.token_stride == dst.token_stride == size
    _limit(heads * (leg.tokens if by_token else runs.shape[1]))
    pieces = np.array(
        [_offsets("src_memory", runs[SRC], src), _offsets("dst_memory", runs[DST], dst), runs[LENGTH] * size]
    )
    if by_token:
        parents, nth = spread(runs[LENGTH])
        pieces = pieces[:, parents] + np.outer((src.token_stride, dst.token_stride, 0), nth)
        pieces[LENGTH] = size
    steps = np.outer((src.head_stride, dst.head_stride, 0), np.arange(heads))
    return (pieces[:, None, :] + steps[:, :, None]).reshape(3, -1)  # type: ignore[no-any-return]


def _limit(count: int) -> int:
    if count > MAX_DESCRIPTORS:
        raise PlanError(
            f"the leg needs {count:,} descriptors, past the limit of {MAX_DESCRIPTORS:,}",
            "move it in chunks, or stage it with Leg.split",
        )
    return count


def _patterns(leg: Leg, src: Memory, dst: Memory) -> list[tuple[Ints, Ints]]:
    """(coalesced pieces, the addresses to shift them to) for each distinct bundle."""
    box = instance("leg", leg, Leg).group, leg.layers, leg.heads, leg.cell_bytes
    pieces = functools.cache(functools.partial(_pieces, leg))
    patterns = []
    for shape, bases in _bundles(instance("src_memory", src, Memory), instance("dst_memory", dst, Memory), box).items():
        every = np.hstack([pieces(*span[2:]) + np.array([[span.src], [span.dst], [0]]) for span in shape])
        patterns.append((coalesce(every.take(np.argsort(every[SRC]), axis=1)), bases))
    return patterns


def _count(patterns: list[tuple[Ints, Ints]]) -> int:
    return sum(pieces.shape[1] * bases.shape[1] for pieces, bases in patterns)


def _expand(patterns: list[tuple[Ints, Ints]]) -> Descriptors:
    out, done = np.empty((3, _limit(_count(patterns))), np.int64), 0
    for pieces, bases in patterns:
        count = _count([(pieces, bases)])
        for row, shifts in enumerate((*bases, np.zeros_like(bases[0]))):
            np.add(shifts[:, None], pieces[row], out=out[row, done : done + count].reshape(len(shifts), -1))
        done += count
    return Descriptors(*map(sealed, out))


def plan_descriptors(leg: Leg, src_memory: Memory, dst_memory: Memory) -> Descriptors:
    """The coalesced byte ranges of `leg`, checked against the bounds of both ranks' buffers."""
    return _expand(_patterns(leg, src_memory, dst_memory))


def count_descriptors(leg: Leg, src_memory: Memory, dst_memory: Memory) -> int:
    """`len(plan_descriptors(...))` without building them."""
    return _count(_patterns(leg, src_memory, dst_memory))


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
    patterns = _patterns(leg, src_memory, dst_memory)
    staging_bytes = whole("staging_bytes", staging_bytes, leg.cell_bytes)
    if is_worth_copying_in_place(leg, _count(patterns), whole("min_piece", min_piece)):
        return _expand(patterns)
    return Staged(leg.split(staging_bytes))
