"""Balance many independent rows at once. A row is a layer, or one node's part of a layer.

`slots` is [row, rank, slot] and `loads` is [row, expert], each row summing to 1. Only `align` cares about
the order of a rank's slots. Every sort is stable, so that all ranks compute the same placement.
"""

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints
from eeplan.experts._placement import EMPTY, Floats, lookup, shares, slot_loads, tally

STICKY = 1.5  # A replica that exists outbids a new one unless the new one would carry this much more.
WORTHWHILE = 0.002  # The least gain, as a share of a rank's mean load, that pays for moving a weight.
FREE = 0.25  # What a swap costs, in moved weights, beyond the weights that it moves.


def solve(loads: Floats, old: Ints, width: int, balance: float) -> Ints:
    """Full slots, `width` a rank, that reach `balance` if they can and differ little from `old`."""
    loads = shares(loads)
    slots = _attempt(loads, old, width, balance, STICKY)
    if (old != EMPTY).any():
        for start in (old, np.full_like(old, EMPTY)):
            rows = np.flatnonzero(_peak(loads, slots) > balance)
            if not rows.size:
                break
            retry = _attempt(loads[rows], start[rows], width, balance, 1.0)
            better = _peak(loads[rows], retry) * balance < _peak(loads[rows], slots[rows])
            slots[rows[better]] = retry[better]
    return slots


def _peak(loads: Floats, slots: Ints) -> Floats:
    return np.asarray(slot_loads(loads, slots).sum(axis=2).max(axis=1) * slots.shape[1])


def _attempt(loads: Floats, old: Ints, width: int, balance: float, sticky: float) -> Ints:
    rows, ranks, _ = old.shape
    experts = loads.shape[1]
    most = -(-width // experts)  # Copies of one expert on one rank: 1, unless slots outnumber experts.
    slots = np.where(_occurrence(old) < most, old, EMPTY)
    held = tally(slots, experts)
    counts = _count(loads, held, ranks * width, ranks * most, sticky)
    done = (held.sum(axis=1) == ranks * width) & held.all(axis=1) & (_peak(loads, slots) <= balance)
    counts[done] = held[done]
    each = loads / counts * ranks
    slots = _fill(_drop(slots, each, counts, width), each, counts, most)
    return _swap(slots, each, _by_rank(old, experts) > 0, most, balance)


def _by_rank(slots: Ints, experts: int) -> NDArray[np.int32]:
    """How many copies of each expert each rank holds: [row, rank, expert]."""
    flat = tally(slots.reshape(-1, slots.shape[2]), experts)
    return flat.astype(np.int32).reshape(*slots.shape[:2], experts)


def _occurrence(values: Ints) -> Ints:
    """For each entry, how many equal entries come before it on the last axis."""
    order = np.argsort(values, axis=-1, kind="stable")
    ordered, index = np.take_along_axis(values, order, -1), np.arange(values.shape[-1])
    starts = np.where(np.diff(ordered, prepend=EMPTY - 1) != 0, index, 0)
    result = np.empty_like(values)
    np.put_along_axis(result, order, index - np.maximum.accumulate(starts, axis=-1), -1)
    return result


def _count(loads: Floats, held: Ints, total: int, cap: int, sticky: float) -> Ints:
    """Give each spare slot to the expert whose replicas carry the most."""
    rows, counts = np.arange(len(loads)), np.ones_like(held)
    loads = loads + 1e-12  # Idle experts take turns too.
    bids = loads * np.where(held > 1, sticky, 1)
    for _ in range(total - loads.shape[1]):
        won = rows, bids.argmax(axis=1)
        now = counts[won] = counts[won] + 1
        bids[won] = np.where(now < cap, loads[won] / now * np.where(held[won] > now, sticky, 1), -1)
    return counts


def _drop(slots: Ints, each: Floats, counts: Ints, width: int) -> Ints:
    """Take surplus replicas off the hottest ranks, and cut each rank to `width` slots."""
    rows = np.arange(len(slots))[:, None]
    order = np.argsort(lookup(each, slots).sum(axis=2), axis=1, kind="stable")
    coolest_first = slots[rows, order]
    nth = _occurrence(coolest_first.reshape(len(slots), -1)).reshape(slots.shape)
    kept = np.full((*slots.shape[:2], max(width, slots.shape[2])), EMPTY)
    kept[rows, order, : slots.shape[2]] = np.where(nth < lookup(counts, coolest_first), coolest_first, EMPTY)
    return -np.sort(-kept, axis=2)[:, :, :width]


def _fill(slots: Ints, each: Floats, counts: Ints, most: int) -> Ints:
    """Put the missing replicas, heaviest first, on the ranks with the most load to spare for each hole."""
    experts, width = each.shape[1], slots.shape[2]
    copies, load, used = _by_rank(slots, experts), lookup(each, slots).sum(axis=2), (slots != EMPTY).sum(2)
    order = np.argsort(-each, axis=1, kind="stable")
    missing = np.take_along_axis(counts - tally(slots, experts), order, 1)
    queue, lengths = np.repeat(order.ravel(), missing.ravel()), missing.sum(axis=1)
    starts = lengths.cumsum() - lengths
    for step in range(lengths.max()):
        rows = np.flatnonzero(lengths > step)
        expert, holes = queue[starts[rows] + step], width - used[rows]
        room = np.where(holes > 0, (1 - load[rows]) / np.maximum(holes, 1), -np.inf)
        clash = copies[rows, :, expert] >= most
        rank = np.where(clash, room - 1e6, room).argmax(axis=1)
        for i in np.flatnonzero(clash[np.arange(len(rows)), rank]):
            # Every rank with a hole has this expert already: a full rank takes it, and hands over another.
            row, new = rows[i], expert[i]
            fits = (copies[row, rank[i], slots[row]] < most) & ~clash[i][:, None]
            donor, slot = np.argwhere(fits)[0]
            expert[i], slots[row, donor, slot] = slots[row, donor, slot], new
            copies[row, donor, [new, expert[i]]] += (1, -1)
            load[row, donor] += each[row, new] - each[row, expert[i]]
        slots[rows, rank, used[rows, rank]] = expert
        used[rows, rank] += 1
        copies[rows, rank, expert] += 1
        load[rows, rank] += each[rows, expert]
    return slots


def _swap(slots: Ints, each: Floats, had: NDArray[np.bool_], most: int, balance: float) -> Ints:
    """Trade experts off each row's hottest rank, taking the most relief for each weight moved."""
    _, ranks, width = slots.shape
    copies, weights = _by_rank(slots, each.shape[1]), lookup(each, slots).astype(np.float32)
    limit = np.float32(balance - 1e-5)
    rows, every = np.arange(len(slots)), np.arange(ranks)
    home = had[rows[:, None, None], every[:, None], slots]
    for _ in range(4 * ranks * width):
        load = weights[rows].sum(axis=2)
        over = load.max(axis=1) > limit
        rows, load = rows[over], load[over]
        if not rows.size:
            break
        n, index, hot = len(rows), np.arange(len(rows)), load.argmax(axis=1)
        r, h = rows[:, None], hot[:, None]
        mine, theirs = slots[rows, hot], slots[rows].reshape(n, -1)
        excess = (load[index, hot] - limit)[:, None, None]
        room = np.repeat(limit - load, width, axis=1)[:, None, :]
        # Axes: row, the hot rank's slot, any slot. `shift` is the load that the swap takes off the hot rank.
        shift = weights[rows, hot][:, :, None] - weights[rows].reshape(n, 1, -1)
        relief = np.minimum(shift, excess + room - shift)
        gain = np.minimum(relief, np.minimum(excess, room))
        gain = np.maximum(gain, 0) + relief * np.float32(0.01)
        out = (~had[r, :, mine]).astype(np.float32) - ~home[rows, hot][:, :, None]
        back = (~had[r, h, theirs]).astype(np.float32) - ~home[rows].reshape(n, -1) + FREE
        out[copies[r, :, mine] >= most] = np.inf
        back[copies[r, h, theirs] >= most] = np.inf
        gain /= np.maximum(np.repeat(out, width, axis=2) + back[:, None, :], FREE)
        gain = gain.reshape(n, -1)
        best = gain.argmax(axis=1)
        found = gain[index, best] > 1e-6
        rows, hot = rows[found], hot[found]
        slot, rank, other = np.unravel_index(best[found], (width, ranks, width))
        a, b = (rows, hot, slot), (rows, rank, other)
        for array in (slots, weights):
            array[a], array[b] = array[b], array[a]
        for here, there in ((a, b), (b, a)):
            copies[rows, here[1], slots[here]] += 1
            copies[rows, here[1], slots[there]] -= 1
            home[here] = had[rows, here[1], slots[here]]
    return slots


def align(slots: Ints, old: Ints) -> Ints:
    """Reorder each rank's slots so that an expert that stays on its rank stays in its slot."""
    width = slots.shape[2]
    before = np.full_like(slots, EMPTY)
    before[:, :, : old.shape[2]] = old[:, :, :width]
    # Key a slot by (rank, expert, which copy), so that equal keys are the same copy in both placements.
    base = np.arange(slots.size // width).reshape(*slots.shape[:2], 1) * (max(slots.max(), old.max()) + 2)
    was, now = ((base + side + 1) * width + _occurrence(side) for side in (before, slots))
    _, stays, placed = np.intersect1d(was, now, assume_unique=True, return_indices=True)
    holes = np.ones(slots.size, bool)
    holes[stays] = False
    before.reshape(-1)[holes] = np.delete(slots, placed)
    return before
