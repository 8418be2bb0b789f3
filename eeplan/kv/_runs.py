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
    runs: Ints  # 3 x 1 x n
    step: Ints  # 3 x 1 x 1: what one period adds
    span: int  # source positions in a period
    starts: list[int]
    stops: list[int]


@functools.lru_cache(maxsize=2048)
def _pattern(src: Share, dst: Share) -> _Pattern | None:
    period = math.lcm(*(side.ways * math.lcm(side.interleave, side.block_size) for side in (src, dst)))
    if period > _MAX_PERIOD * max(src.ways, dst.ways):
        return None
    runs = _compute(src, dst, 0, period)
    step = np.array([period // src.ways, period // dst.ways, 0]).reshape(3, 1, 1)
    stops = runs[SRC] + runs[LENGTH]
    return _Pattern(runs[:, None, :], step, period // src.ways, runs[SRC].tolist(), stops.tolist())


def common(src: Share, dst: Share, tokens: range) -> Ints:
    """The runs of `tokens` that both shares hold, in a new array."""
    pattern = _pattern(src, dst)
    if pattern is None:
        return _compute(src, dst, tokens.start, tokens.stop)
    one, step, span, starts, stops = pattern
    first, low = divmod(src.before(tokens.start), span)
    last, high = divmod(src.before(tokens.stop), span)
    head, tail = bisect_right(stops, low), bisect_left(starts, high)
    end = (last - first) * len(starts) + tail
    if end <= head or (first, low) == (last, high):
        return np.empty((3, 0), np.int64)
    runs: Ints = (one + step * np.arange(first, last + 1)[:, None]).reshape(3, -1)[:, head:end]
    if head < len(starts) and (extra := low - starts[head]) > 0:
        runs[:, 0] += (extra, extra, -extra)
    if tail and (extra := stops[tail - 1] - high) > 0:
        runs[LENGTH, -1] -= extra
    return runs


@functools.lru_cache(maxsize=2**14)
def _count(src: Share, dst: Share, start: int, stop: int) -> int:
    return int(_compute(src, dst, start, stop)[LENGTH].sum())


def count_common(src: Share, dst: Share, tokens: range) -> int:
    """How many of `tokens` both shares hold, in time that does not grow past one period."""
    for one, other in ((src, dst), (dst, src)):
        if other.ways == 1:
            return one.before(tokens.stop) - one.before(tokens.start)
    period = math.lcm(src.interleave * src.ways, dst.interleave * dst.ways)
    src, dst = src._replace(block_size=period), dst._replace(block_size=period)
    periods, rest = divmod(len(tokens), period)
    start = tokens.start % period
    return _count(src, dst, start, start + rest) + (periods and periods * _count(src, dst, 0, period))
