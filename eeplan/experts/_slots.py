"""Arithmetic on many independent rows at once. A row is a layer, or one node's part of a layer.

`slots` is [row, rank, slot] -> expert. Every sort is stable or has no ties, so that all ranks compute the same.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints, ceil_div

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Table = NDArray[np.int16]

EMPTY = -1


def totals(slots: Ints, experts: int, values: NDArray[Any] | None = None) -> NDArray[Any]:
    """The sum of `values`, one a slot, over each expert's slots: [row, expert]. Without values, the count of slots."""
    rows = len(slots)
    keys = slots.reshape(rows, -1) + 1 + np.arange(rows)[:, None] * (experts + 1)
    weights = None if values is None else values.ravel()
    return np.bincount(keys.ravel(), weights, rows * (experts + 1)).reshape(rows, -1)[:, 1:]


def tally(slots: Ints, experts: int) -> Ints:
    """How many of each row's slots hold each expert: [row, expert]."""
    return totals(slots, experts)


def copies_in(slots: Ints, experts: int, places: Ints | None = None) -> Table:
    """The copies of each expert on each rank, [row, expert, rank]; or in each place, if `places[rank]` is given."""
    if places is None:
        places = np.arange(slots.shape[1])
    rows = len(slots)
    count = int(places.max()) + 1
    keys = (np.arange(rows)[:, None, None] * experts + slots) * count + places[:, None]
    table = np.zeros(rows * experts * count, np.int16)
    np.add.at(table, keys[slots != EMPTY], np.int16(1))
    return table.reshape(rows, experts, count)


def lookup(table: NDArray[Any], slots: Ints) -> NDArray[Any]:
    """`table[row, expert]` for each of `slots[row, rank, slot]`, and 0 for an empty slot."""
    rows, experts = table.shape
    padded = np.zeros((rows, experts + 1), table.dtype)
    padded[:, 1:] = table
    return np.asarray(padded.take(slots + (1 + np.arange(rows)[:, None, None] * (experts + 1))))


def slot_loads(loads: Floats, slots: Ints) -> Floats:
    """The load of each slot, where replicas share their expert's load evenly."""
    return lookup(loads / np.maximum(tally(slots, loads.shape[1]), 1), slots)


def most_copies(width: int, experts: int) -> int:
    """The copies of one expert that a rank may hold: 1, unless its slots outnumber the experts."""
    return ceil_div(width, experts)


def moved(slots: Ints, old: Ints) -> Ints:
    """How many of each row's slots hold an expert that their rank did not hold in `old`."""
    had = copies_in(old, int(slots.max()) + 1)
    row = np.arange(len(slots))[:, None, None]
    rank = np.arange(slots.shape[1])[:, None]
    return np.asarray((had[row, slots, rank] == 0).sum(axis=(1, 2)))


def occurrence(values: Ints) -> Ints:
    """For each entry, how many equal entries come before it on the last axis."""
    order = np.argsort(values, axis=-1, kind="stable")
    ordered = np.take_along_axis(values, order, -1)
    index = np.arange(values.shape[-1])
    starts = np.where(np.diff(ordered, prepend=ordered[..., :1] - 1) != 0, index, 0)
    result = np.empty_like(values)
    np.put_along_axis(result, order, index - np.maximum.accumulate(starts, axis=-1), -1)
    return result


def lowest(scores: NDArray[Any], count: int) -> Ints:
    """The columns of each row's `count` lowest scores, lowest first. Scores are within +-2**18, and tie within 1e-9.

    A score goes into the high bits of an integer and its column into the low ones: much quicker than a stable argsort.
    """
    if count == 1:
        return np.asarray(scores.argmin(axis=1)[:, None])
    bits = scores.shape[1].bit_length()
    keys = (scores * 2.0**30).astype(np.int64)
    keys <<= bits
    keys |= np.arange(scores.shape[1])
    if 4 * count < scores.shape[1]:
        keys.partition(count)
        keys = keys[:, :count]
    return np.asarray(np.sort(keys)[:, :count] & (1 << bits) - 1)


def resize(slots: Ints, width: int) -> Ints:
    """Pad or cut each rank to `width` slots, with the empty ones last."""
    padded = np.pad(slots, ((0, 0), (0, 0), (0, max(0, width - slots.shape[2]))), constant_values=EMPTY)
    return -np.sort(-padded)[:, :, :width]


def align(slots: Ints, old: Ints) -> Ints:
    """Reorder each rank's slots so that an expert that stays on its rank stays in its slot."""
    width = slots.shape[2]
    before = np.full_like(slots, EMPTY)
    before[:, :, : old.shape[2]] = old[:, :, :width]
    # Key a slot by (rank, expert, which copy), so that equal keys are the same copy in both placements.
    base = np.arange(slots.size // width).reshape(*slots.shape[:2], 1) * (max(slots.max(), old.max()) + 2)
    was, now = ((base + side + 1) * width + occurrence(side) for side in (before, slots))
    _, stays, placed = np.intersect1d(was, now, assume_unique=True, return_indices=True)
    holes = np.ones(slots.size, bool)
    holes[stays] = False
    before[holes.reshape(slots.shape)] = np.delete(slots, placed)
    return before
