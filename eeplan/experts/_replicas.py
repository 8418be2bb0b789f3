"""How many replicas each expert gets, which of the old ones go, and where the new ones start.

`loads` is [row, expert], each row summing to 1. `each` is the load of one replica, as a share of the mean rank load.
"""

import numpy as np

from eeplan._values import Ints
from eeplan.experts._slots import EMPTY, Floats, copies_in, lookup, lowest, most_copies, occurrence, tally

RANKS_A_PICK = 32  # `relieve` picks one expert at a time for each so many ranks that stay.
FULL, CLASH, SAME_DOMAIN = 2.0**17, 2.0**16, 2.0**15  # Reasons against a rank, each graver than any load.


def count(loads: Floats, held: Ints, total: int, least: int, cap: int, sticky: float) -> Ints:
    """`least` replicas each, and each further slot to the expert whose replicas carry the most.

    A replica in `held` outbids a new one unless the new one would carry `sticky` times as much.
    """
    rows = np.arange(len(loads))
    loads = loads + 1e-12  # Idle experts take turns too.
    spare = total - least * loads.shape[1]
    # Every expert wins its whole share of the slots that no held replica can claim, so bidding starts there.
    unclaimed = np.maximum(spare - np.maximum(held - least, 0).sum(axis=1, keepdims=True) * (sticky > 1), 0)
    counts = np.clip((loads * unclaimed / loads.sum(axis=1, keepdims=True)).astype(np.int64), least, cap)
    bids = np.where(counts < cap, loads / counts * np.where(held > counts, sticky, 1), -1)
    left = total - counts.sum(axis=1)
    for step in range(left.max()):
        won = rows, bids.argmax(axis=1)
        now = counts[won] = counts[won] + (left > step)
        bids[won] = np.where(now < cap, loads[won] / now * np.where(held[won] > now, sticky, 1), -1)
    return np.asarray(counts)


def relieve(loads: Floats, slots: Ints, counts: Ints, joiners: int, balance: float) -> Ints:
    """Give the joiners' slots to the experts whose new replicas best level the ranks that stay.

    The joiners' slots must be filled in any case, so balance that is won here costs no move.
    """
    (_, ranks, width), experts = slots.shape, loads.shape[1]
    loads, counts, slack = loads * ranks, counts.copy(), (balance - 1) / 2
    slots = slots[:, (slots != EMPTY).any(axis=(0, 2))]
    held = tally(slots, experts)
    cap = np.minimum(ranks * most_copies(width, experts), held + joiners * most_copies(width, experts))
    holders = copies_in(slots, experts)
    excess = lookup(loads / counts, slots).sum(axis=2) - 1 - slack
    row, picks = np.arange(len(slots))[:, None], max(1, slots.shape[1] // RANKS_A_PICK)
    for left in range(ranks * width - counts[0].sum(), 0, -picks):
        # The hottest rank goes first. Of those nearly done, finish the closest: slots may run out.
        nearly = (excess > slack) & (excess < 1 / width)
        hot = lowest(np.where(nearly, excess - 1 / width - slack, -excess), min(picks, left))
        mine = row[..., None], slots[row, hot]
        now = counts[mine]
        drop = loads[mine] / (now * (now + 1))
        on_holders = np.einsum("rpsh,rh->rps", holders[mine], excess)
        gain = drop * (2 * on_holders - drop * held[mine])  # The fall in squared excess.
        gain[(now >= cap[mine]) | (mine[1] == EMPTY)] = -np.inf
        for expert in np.where(gain.max(axis=2) > -np.inf, slots[row, hot, gain.argmax(axis=2)], EMPTY).T:
            rows = row[:, 0]
            stuck = (expert == EMPTY) | (counts[rows, expert] >= cap[rows, expert])
            expert[stuck] = counts[stuck].argmin(axis=1)
            now = counts[rows, expert]
            excess -= (loads[rows, expert] / (now * (now + 1)))[:, None] * holders[rows, expert]
            counts[rows, expert] += 1
    return counts


def drop(slots: Ints, each: Floats, counts: Ints, domains: Ints | None) -> Ints:
    """Take surplus replicas off the hottest ranks; but first, those that share a domain with another."""
    rows, _, width = slots.shape
    flat = slots.reshape(rows, -1)
    coolest_first = np.argsort(lookup(each, slots).sum(axis=2), kind="stable")
    order = (coolest_first[..., None] * width + np.arange(width)).reshape(rows, -1)
    if domains is not None:
        keys = np.take_along_axis(flat * len(domains) + np.repeat(domains, width), order, 1)
        order = np.take_along_axis(order, np.argsort(occurrence(keys) > 0, kind="stable"), 1)
    nth = np.empty_like(flat)
    np.put_along_axis(nth, order, occurrence(np.take_along_axis(flat, order, 1)), 1)
    return np.where(nth.reshape(slots.shape) < lookup(counts, slots), slots, EMPTY)


def fill(slots: Ints, each: Floats, counts: Ints, domains: Ints | None) -> Ints:
    """Put the missing replicas, heaviest first, on the ranks with the most load to spare for each hole.

    A rank's holes come last. An expert that is in only one domain goes to another, if that has a hole.
    """
    experts, width = each.shape[1], slots.shape[2]
    most = most_copies(width, experts)
    copies = copies_in(slots, experts)
    load = lookup(each, slots).sum(axis=2)
    holes = (slots == EMPTY).sum(axis=2)
    need = np.where(holes > 0, (load - 1) / np.maximum(holes, 1), FULL)
    missing = counts - tally(slots, experts)
    waiting = np.where(missing > 0, each, -1)
    while (rows := np.flatnonzero(holes.any(axis=1))).size:
        expert = waiting.argmax(axis=1)[rows]
        wanted, holders = missing[rows, expert], copies[rows, expert]
        against = need[rows] + CLASH * (holders >= most)
        if domains is not None:
            home = domains == domains[holders.argmax(axis=1)][:, None]
            confined = ~(holders * ~home).any(axis=1)
            against += SAME_DOMAIN * (home & (confined & holders.any(axis=1))[:, None])
            wanted = np.where(confined, 1, wanted)
        best = lowest(against, int(wanted.max()))
        fits = (holes[rows[:, None], best] > 0) & (copies[rows[:, None], expert[:, None], best] < most)
        takes = fits & (np.arange(best.shape[1]) < wanted[:, None])
        missing[rows, expert] -= np.maximum(takes.sum(axis=1), 1)
        waiting[rows, expert] = np.where(missing[rows, expert] > 0, each[rows, expert], -1)

        for i in np.flatnonzero(~takes[:, 0]):
            # Every rank with a hole has this expert already: a full rank takes it, and hands over another.
            row, new = rows[i], expert[i]
            can_go = (copies[row, slots[row], best[i, 0]] < most) & (holders[i] < most)[:, None]
            donor, slot = np.argwhere(can_go)[0]
            expert[i], slots[row, donor, slot] = slots[row, donor, slot], new
            copies[row, [new, expert[i]], donor] += (1, -1)
            takes[i, 0] = True

        which, place = np.nonzero(takes)
        row, rank, arriving = rows[which], best[which, place], expert[which]
        slots[row, rank, width - holes[row, rank]] = arriving
        copies[row, arriving, rank] += 1
        left = holes[row, rank] = holes[row, rank] - 1
        now = load[row, rank] = load[row, rank] + each[row, arriving]
        need[row, rank] = np.where(left > 0, (now - 1) / np.maximum(left, 1), FULL)
    return slots
