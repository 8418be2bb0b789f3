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


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` children of each parent `i`: every child's parent, and its number among its siblings."""
    parents = np.repeat(np.arange(len(counts)), counts)
    return parents, np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]


def cut(runs: Ints, row: int, size: int) -> Ints:
    """Cut runs wherever `row` crosses a multiple of `size`. The last row holds the lengths."""
    first, last = runs[row] // size, (runs[row] + runs[-1] - 1) // size
    if (first == last).all():
        return runs
    parents, nth = spread(last - first + 1)
    pieces: Ints = runs[:, parents]
    edge = (first[parents] + nth) * size
    start, stop = np.maximum(pieces[row], edge), np.minimum(pieces[row] + pieces[-1], edge + size)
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
    cycles, rest = np.divmod(tokens, share.interleave * share.ways)
    return np.asarray(cycles * share.interleave + np.clip(rest - share.turn * share.interleave, 0, share.interleave))


def _token(share: Share, positions: Ints) -> Ints:
    stripes, rest = np.divmod(positions, share.interleave)
    return np.asarray((stripes * share.ways + share.turn) * share.interleave + rest)


def _compute(src: Share, dst: Share, start: int, stop: int) -> Ints:
    """Walk the stripes of the side that has fewer, and find the other side's positions inside each."""
    flip = src.interleave * src.ways < dst.interleave * dst.ways
    coarse, fine = (dst, src) if flip else (src, dst)
    first, last = coarse.before(start), coarse.before(stop)
    if first == last:
        return np.empty((3, 0), np.int64)
    positions, lengths = cut(np.array([[first], [last - first]]), 0, coarse.interleave)
    tokens = _token(coarse, positions)
    low, high = _before(fine, tokens), _before(fine, tokens + lengths)
    positions, lengths = cut(np.array([low, high - low])[:, high > low], 0, fine.interleave)
    others = _before(coarse, _token(fine, positions))
    runs = coalesce(np.array([positions, others, lengths] if flip else [others, positions, lengths]))
    return cut(cut(runs, SRC, src.block_size), DST, dst.block_size)


class _Pattern(NamedTuple):
    runs: Ints
    step: tuple[int, int, int]  # what one period adds to a run
    starts: list[int]
    stops: list[int]


@functools.lru_cache(maxsize=2048)
def _pattern(src: Share, dst: Share) -> _Pattern | None:
    period = math.lcm(*(side.ways * math.lcm(side.interleave, side.block_size) for side in (src, dst)))
    if period > _MAX_PERIOD * max(src.ways, dst.ways):
        return None
    runs = _compute(src, dst, 0, period)
    step = period // src.ways, period // dst.ways, 0
    return _Pattern(runs, step, runs[SRC].tolist(), (runs[SRC] + runs[LENGTH]).tolist())


def common(src: Share, dst: Share, tokens: range, src_table: Blocks, dst_table: Blocks) -> Ints | None:
    """The runs of `tokens` that both shares hold, with slots in place of positions. None if there are none."""
    pattern = _pattern(src, dst)
    if pattern is None:
        runs = _compute(src, dst, tokens.start, tokens.stop)
        return _to_slots(runs, src, dst, src_table, dst_table) if runs.size else None
    one, step, starts, stops = pattern
    first, low = divmod(src.before(tokens.start), step[SRC])
    last, high = divmod(src.before(tokens.stop), step[SRC])
    head, tail = bisect_right(stops, low), bisect_left(starts, high)
    count = (last - first) * len(starts) + tail - head
    if count <= 0 or (first, low) == (last, high):
        return None
    if len(starts) == 1:  # As with equal block sizes: the blocks are a strided slice of each table.
        runs = np.empty((3, count), np.int64)
        for row, table, size in ((SRC, src_table, src.block_size), (DST, dst_table, dst.block_size)):
            index, offset = divmod(one.item(row) + (first + head) * step[row], size)
            ids = np.ndarray(count, np.uint32, table.packed, 4 * (index - table.first), 4 * step[row] // size)
            runs[row] = ids
            runs[row] *= size
            if offset:
                runs[row] += offset
        runs[LENGTH] = one.item(LENGTH)
    else:
        tiled = one[:, None] + np.multiply.outer(step, np.arange(first, last + 1))[:, :, None]
        runs = _to_slots(tiled.reshape(3, -1)[:, head : head + count], src, dst, src_table, dst_table)
    if head < len(starts) and (extra := low - starts[head]) > 0:
        runs[:, 0] += (extra, extra, -extra)
    if tail and (extra := stops[tail - 1] - high) > 0:
        runs[LENGTH, -1] -= extra
    return runs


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
    for one, other in ((src, dst), (dst, src)):
        if other.ways == 1:
            return one.before(tokens.stop) - one.before(tokens.start)
    cycles = src.interleave * src.ways, dst.interleave * dst.ways
    pair, period = (src, dst) if cycles[0] > cycles[1] else (dst, src), math.lcm(*cycles)
    (first, low), (last, high) = divmod(tokens.start, period), divmod(tokens.stop, period)
    whole = (last - first) * _count(*pair, period) if last > first else 0
    return whole + _count(*pair, high) - _count(*pair, low)
