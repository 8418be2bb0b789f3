"""Which tokens two shares have in common, as runs that are consecutive on both ranks.

Runs are a 3 x n array: source positions, destination positions, lengths. They are in token order and stay
within one block on each side. The pattern repeats, so one period is worked out and then tiled.
"""

import functools
import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.kv._tables import Blocks
from eeplan.layout import Share

SRC, DST, LENGTH = range(3)
_MAX_PERIOD = 4096  # positions; a longer pattern costs more to keep than to compute
_ID_BYTES = 4  # of a block id in `Blocks.packed`


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` children of each parent `i`: every child's parent, and its number among its siblings."""
    parents = np.repeat(np.arange(len(counts)), counts)
    return parents, np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]


def cut(runs: Ints, row: int, size: int) -> Ints:
    """Cut runs wherever `row` crosses a multiple of `size`. The last row holds the lengths, and the others starts."""
    first_block = runs[row] // size
    last_block = (runs[row] + runs[-1] - 1) // size
    if (first_block == last_block).all():
        return runs
    parents, nth = spread(last_block - first_block + 1)
    pieces: Ints = runs[:, parents]
    block_start = (first_block[parents] + nth) * size
    start = np.maximum(pieces[row], block_start)
    stop = np.minimum(pieces[row] + pieces[-1], block_start + size)
    pieces[:-1] += start - pieces[row]
    pieces[-1] = stop - start
    return pieces


def coalesce(runs: Ints) -> Ints:
    """Join each run to the one before it where it continues that one in every row."""
    breaks = (runs[:-1, 1:] != runs[:-1, :-1] + runs[-1, :-1]).any(axis=0)
    if breaks.all():
        return runs
    firsts = np.flatnonzero(np.append(True, breaks))
    joined: Ints = runs[:, firsts]
    joined[-1] = np.add.reduceat(runs[-1], firsts)
    return joined


def _before(share: Share, tokens: Ints) -> Ints:
    """`Share.before`, for an array."""
    cycles, rest = np.divmod(tokens, share.interleave * share.ways)
    return np.asarray(cycles * share.interleave + np.clip(rest - share.turn * share.interleave, 0, share.interleave))


def _token(share: Share, positions: Ints) -> Ints:
    """The tokens at these local positions."""
    stripes, rest = np.divmod(positions, share.interleave)
    return np.asarray((stripes * share.ways + share.turn) * share.interleave + rest)


def _compute(src: Share, dst: Share, start: int, stop: int) -> Ints:
    """Walk the stripes of the side that has fewer, and find the other side's positions inside each."""
    if src.interleave * src.ways < dst.interleave * dst.ways:
        dst_positions, src_positions, lengths = _intersect(dst, src, start, stop)
    else:
        src_positions, dst_positions, lengths = _intersect(src, dst, start, stop)
    runs = np.array([src_positions, dst_positions, lengths])
    return cut(cut(coalesce(runs), SRC, src.block_size), DST, dst.block_size)


def _intersect(coarse: Share, fine: Share, start: int, stop: int) -> Ints:
    """Runs of the tokens from `start` to `stop` that both hold: positions in `coarse`, in `fine`, and lengths."""
    first = coarse.before(start)
    count = coarse.before(stop) - first
    if not count:
        return np.empty((3, 0), np.int64)
    stripe_positions, stripe_lengths = cut(np.array([[first], [count]]), row=0, size=coarse.interleave)
    stripe_tokens = _token(coarse, stripe_positions)
    fine_starts = _before(fine, stripe_tokens)
    fine_counts = _before(fine, stripe_tokens + stripe_lengths) - fine_starts
    in_stripes = np.array([fine_starts, fine_counts])[:, fine_counts > 0]
    fine_positions, lengths = cut(in_stripes, row=0, size=fine.interleave)
    return np.array([_before(coarse, _token(fine, fine_positions)), fine_positions, lengths])


class _Pattern(NamedTuple):
    """The runs of one period. `starts` and `stops` are their source positions, as lists for `bisect`."""

    runs: Ints
    shift: tuple[int, int, int]  # what one period adds to a run
    starts: list[int]
    stops: list[int]


@functools.lru_cache(maxsize=2048)
def _pattern(src: Share, dst: Share) -> _Pattern | None:
    period = math.lcm(*(side.ways * math.lcm(side.interleave, side.block_size) for side in (src, dst)))
    if period > _MAX_PERIOD * max(src.ways, dst.ways):
        return None
    runs = _compute(src, dst, 0, period)
    shift = period // src.ways, period // dst.ways, 0
    return _Pattern(runs, shift, runs[SRC].tolist(), (runs[SRC] + runs[LENGTH]).tolist())


def common(src: Share, dst: Share, tokens: range, src_table: Blocks, dst_table: Blocks) -> Ints | None:
    """The runs of `tokens` that both shares hold, with slots in place of positions. None if there are none."""
    pattern = _pattern(src, dst)
    if pattern is None:
        runs = _compute(src, dst, tokens.start, tokens.stop)
        return _to_slots(runs, src, dst, src_table, dst_table) if runs.size else None

    # The runs that the tokens touch: from `first_run` of the first period to before `stop_run` of the last.
    one_period, shift, starts, stops = pattern
    first_period, start = divmod(src.before(tokens.start), shift[SRC])
    last_period, stop = divmod(src.before(tokens.stop), shift[SRC])
    first_run = bisect_right(stops, start)
    stop_run = bisect_left(starts, stop)
    count = (last_period - first_period) * len(starts) + stop_run - first_run
    if count <= 0 or (first_period, start) == (last_period, stop):
        return None

    if len(starts) == 1:  # As with equal block sizes.
        runs = np.empty((3, count), np.int64)
        period = first_period + first_run
        for row, table, block_size in ((SRC, src_table, src.block_size), (DST, dst_table, dst.block_size)):
            _fill_evenly(runs[row], one_period.item(row) + period * shift[row], shift[row], table, block_size)
        runs[LENGTH] = one_period.item(LENGTH)
    else:
        shifts = np.multiply.outer(shift, np.arange(first_period, last_period + 1))
        tiled = (one_period[:, None] + shifts[:, :, None]).reshape(3, -1)
        runs = _to_slots(tiled[:, first_run : first_run + count], src, dst, src_table, dst_table)

    # The first and the last run may reach past the tokens.
    if first_run < len(starts) and (early := start - starts[first_run]) > 0:
        runs[:, 0] += (early, early, -early)
    if stop_run and (late := stops[stop_run - 1] - stop) > 0:
        runs[LENGTH, -1] -= late
    return runs


def _fill_evenly(slots: Ints, position: int, distance: int, table: Blocks, block_size: int) -> None:
    """Write the slots of positions that lie whole blocks apart. Their blocks are a strided slice of the table."""
    index, offset = divmod(position, block_size)
    first_byte = _ID_BYTES * (index - table.first)
    slots[:] = np.ndarray(len(slots), np.uint32, table.packed, first_byte, _ID_BYTES * distance // block_size)
    slots *= block_size
    if offset:
        slots += offset


def _to_slots(runs: Ints, src: Share, dst: Share, src_table: Blocks, dst_table: Blocks) -> Ints:
    for row, table, size in ((SRC, src_table, src.block_size), (DST, dst_table, dst.block_size)):
        index = runs[row] // size
        runs[row] += (table.ids.take(index - table.first) - index) * size
    return runs


@functools.lru_cache(maxsize=2**14)
def _count(coarse: Share, fine: Share, end: int) -> int:
    """How many of the tokens before `end` both hold."""
    stripes = range(coarse.turn * coarse.interleave, end, coarse.ways * coarse.interleave)
    if len(stripes) < 16:  # Too few to pay for numpy.
        return sum(fine.before(min(start + coarse.interleave, end)) - fine.before(start) for start in stripes)
    starts = np.arange(stripes.start, end, stripes.step)
    return int((_before(fine, np.minimum(starts + coarse.interleave, end)) - _before(fine, starts)).sum())


def count_common(src: Share, dst: Share, tokens: range) -> int:
    """How many of `tokens` both shares hold, in time that does not grow past one period."""
    if dst.ways == 1:
        return src.before(tokens.stop) - src.before(tokens.start)
    if src.ways == 1:
        return dst.before(tokens.stop) - dst.before(tokens.start)
    src_cycle = src.interleave * src.ways
    dst_cycle = dst.interleave * dst.ways
    coarse, fine = (src, dst) if src_cycle > dst_cycle else (dst, src)
    period = math.lcm(src_cycle, dst_cycle)
    first_period, start = divmod(tokens.start, period)
    last_period, stop = divmod(tokens.stop, period)
    count = _count(coarse, fine, stop) - _count(coarse, fine, start)
    if last_period > first_period:
        count += (last_period - first_period) * _count(coarse, fine, period)
    return count
