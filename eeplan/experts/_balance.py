"""Balance many independent rows at once. A row is a layer, or one node's part of a layer.

`slots` is [row, rank, slot] and `loads` is [row, expert], each row summing to 1. Only `align` cares about
the order of a rank's slots. `each` is the load of one replica, as a share of the mean rank load.
Every sort is stable, so that all ranks compute the same placement.
"""

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints
from eeplan.experts._placement import EMPTY, Floats, lookup, shares, slot_loads, tally

STICKY = 1.5  # A replica that exists outbids a new one unless the new one would carry this much more.
PARTNERS = 8  # The hottest rank looks for a swap among this many of the coolest, and then among all.
FREE = 0.25  # What a swap costs, in moved weights, beyond the weights that it moves.


def solve(loads: Floats, old: Ints, width: int, balance: float) -> Ints:
    """Full slots, `width` a rank, that reach `balance` if they can and differ little from `old`.

    A row tries four things in turn: no change, a repair, a repair with fresh replica counts, and a start
    from nothing. Each moves more, so it stands only if it reaches `balance` or gains a factor of `balance`.
    """
    loads, experts = shares(loads), loads.shape[1]
    most = -(-width // experts)  # Copies of one expert on one rank: 1, unless slots outnumber experts.
    old = np.where(_occurrence(old) < most, old, EMPTY)
    slots = _resize(old, width)
    usable = (slots != EMPTY).all(axis=(1, 2)) & tally(slots, experts).all(axis=1)
    peak = np.where(usable, _peak(loads, slots), np.inf)
    repairs = [(old, False), (old, True)] if (old != EMPTY).any() else []
    for start, recount in (*repairs, (np.full_like(old, EMPTY), True)):
        rows = np.flatnonzero(peak > balance)
        if rows.size:
            tried = _attempt(loads[rows], start[rows], width, most, balance, recount=recount)
            reached = _peak(loads[rows], tried)
            better = reached <= np.maximum(balance, peak[rows] / balance - 1e-9)
            slots[rows[better]], peak[rows[better]] = tried[better], reached[better]
    return slots


def _peak(loads: Floats, slots: Ints) -> Floats:
    return np.asarray(slot_loads(loads, slots).sum(axis=2).max(axis=1) * slots.shape[1])


def _attempt(loads: Floats, old: Ints, width: int, most: int, balance: float, *, recount: bool) -> Ints:
    ranks, experts = old.shape[1], loads.shape[1]
    held = tally(old, experts)
    joiners = 0 if recount else int((old == EMPTY).all(axis=(0, 2)).sum())
    shared = max(experts, (ranks - joiners) * width)
    counts = _count(loads, held, shared, ranks * most, 1.0 if recount else STICKY)
    if joiners:
        intact = (held.sum(axis=1) == shared) & held.all(axis=1)
        counts[intact] = held[intact]
    slots = _resize(_drop(old, loads / counts, counts), width)
    if shared < ranks * width:
        counts = _relieve(loads * ranks, slots, counts, joiners, most, balance)
    each = loads / counts * ranks
    return _swap(_fill(slots, each, counts, most), each, _by_rank(old, experts) > 0, most, balance)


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


def _relieve(loads: Floats, slots: Ints, counts: Ints, joiners: int, most: int, balance: float) -> Ints:
    """Give the joiners' slots to the experts whose new replicas best level the ranks that stay.

    The joiners' slots must be filled in any case, so balance that is won here costs no move.
    """
    rows, (_, ranks, width) = np.arange(len(slots)), slots.shape
    row, counts, slack = rows[:, None], counts.copy(), (balance - 1) / 2
    holders = np.ascontiguousarray(_by_rank(slots, loads.shape[1]).transpose(0, 2, 1))
    held = tally(slots, loads.shape[1])
    cap = np.minimum(ranks * most, held + joiners * most)
    excess = lookup(loads / counts, slots).sum(axis=2) - 1 - slack
    for _ in range(ranks * width - counts[0].sum()):
        # The hottest rank goes first. Of those nearly done, finish the closest: slots may run out.
        nearly = (excess > slack) & (excess < 1 / width)
        mine = slots[rows, np.where(nearly, 1 / width + slack - excess, excess).argmax(axis=1)]
        now = counts[row, mine]
        drop = loads[row, mine] / (now * (now + 1))
        gain = drop * (2 * (holders[row, mine] * excess[:, None]).sum(axis=2) - drop * held[row, mine])
        gain[(now >= cap[row, mine]) | (mine == EMPTY)] = -np.inf  # Otherwise: the fall in squared excess.
        expert, stuck = mine[rows, gain.argmax(axis=1)], np.isinf(gain.max(axis=1))
        expert[stuck] = counts[stuck].argmin(axis=1)
        now = counts[rows, expert]
        excess -= (loads[rows, expert] / (now * (now + 1)))[:, None] * holders[rows, expert]
        counts[rows, expert] += 1
    return counts


def _drop(slots: Ints, each: Floats, counts: Ints) -> Ints:
    """Take surplus replicas off the hottest ranks."""
    coolest_first = np.arange(len(slots))[:, None], np.argsort(lookup(each, slots).sum(axis=2), kind="stable")
    nth = np.empty_like(slots)
    nth[coolest_first] = _occurrence(slots[coolest_first].reshape(len(slots), -1)).reshape(slots.shape)
    return np.where(nth < lookup(counts, slots), slots, EMPTY)


def _resize(slots: Ints, width: int) -> Ints:
    """Pad or cut each rank to `width` slots, with the empty ones last."""
    padded = np.pad(slots, ((0, 0), (0, 0), (0, max(0, width - slots.shape[2]))), constant_values=EMPTY)
    return -np.sort(-padded)[:, :, :width]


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
    load, limit = weights.sum(axis=2), np.float32(balance - 1e-5)  # The margin covers float32's error.
    settled = np.asarray(had.any(axis=2))
    fresh = ~settled & settled.any(axis=1, keepdims=True)  # Swaps among joiners are free: try them first.
    few = PARTNERS + min(int(fresh.sum(axis=1).max()), 2 * PARTNERS)
    for partners in sorted({min(few, ranks), ranks}):
        rows = np.arange(len(slots))
        for _ in range(4 * ranks * width):
            rows = rows[load[rows].max(axis=1) > limit]
            if not rows.size:
                break
            # Axes: row, the hot rank's slot, partner, the partner's slot.
            hottest, order = load[rows].argmax(axis=1), np.argsort(load[rows] - fresh[rows], kind="stable")
            row, hot = rows[:, None, None, None], hottest[:, None, None, None]
            cool = order[:, None, :partners, None]
            ours, theirs = (row, hot, np.arange(width)[:, None, None]), (row, cool, np.arange(width))
            give, take = slots[ours], slots[theirs]
            excess, room = load[row, hot] - limit, limit - load[row, cool]
            shift = weights[ours] - weights[theirs]
            relief = np.minimum(shift, excess + room - shift)  # How far the higher of the two loads falls.
            gain = np.clip(relief, 0, np.maximum(np.minimum(excess, room), 0)) + relief * np.float32(0.01)
            cost = np.full(1, FREE, np.float32)
            for expert, src, dst in ((give, hot, cool), (take, cool, hot)):
                moved = had[row, src, expert].astype(np.float32) - had[row, dst, expert]
                cost = cost + np.where(copies[row, dst, expert] < most, moved, np.float32(np.inf))
            score = (gain / np.maximum(cost, FREE)).reshape(len(rows), -1)
            best = score.argmax(axis=1)
            found = np.flatnonzero(score[np.arange(len(rows)), best] > 1e-6)
            slot, partner, other = np.unravel_index(best[found], (width, partners, width))
            rows = rows[found]
            a, b = (rows, hottest[found], slot), (rows, order[found, partner], other)
            for array in (slots, weights):
                array[a], array[b] = array[b], array[a]
            for here, there in ((a, b), (b, a)):
                copies[rows, here[1], slots[here]] += 1
                copies[rows, here[1], slots[there]] -= 1
                load[here[:2]] = weights[here[:2]].sum(axis=1)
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
    before[holes.reshape(slots.shape)] = np.delete(slots, placed)
    return before
