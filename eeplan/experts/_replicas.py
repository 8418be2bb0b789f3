"""How many replicas each expert gets, which of the old ones go, and where the new ones start.

`loads` is [row, expert], each row summing to 1. `each` is the load of one replica, as a share of the mean rank load.
"""

import numpy as np

from eeplan._values import Ints
from eeplan.experts._slots import EMPTY, Floats, Table, copies_in, lookup, lowest, most_copies, occurrence, tally

RANKS_A_PICK = 32  # `relieve` picks one expert at a time for each so many ranks that stay.

# The reasons not to put a replica on a rank, the gravest first. Each outweighs any load.
FULL = 2.0**17
HAS_IT = 2.0**16
SAME_DOMAIN = 2.0**15


def count(loads: Floats, held: Ints, total: int, least: int, most: int, sticky: float) -> Ints:
    """`least` replicas each, and each further slot to the expert whose replicas carry the most.

    A replica in `held` outbids a new one unless the new one would carry `sticky` times as much.
    """
    loads = loads + 1e-12  # Idle experts take turns too.

    def bid(load: Floats, has: Ints, had: Ints) -> Floats:
        return np.where(has < most, load / has * np.where(had > has, sticky, 1), -1)

    # Every expert wins its whole share of the slots that no held replica can claim, so bidding starts there.
    spare = total - least * loads.shape[1]
    unclaimed = np.maximum(spare - np.maximum(held - least, 0).sum(axis=1, keepdims=True), 0)
    counts: Ints = np.clip((loads * unclaimed / loads.sum(axis=1, keepdims=True)).astype(np.int64), least, most)
    bids = bid(loads, counts, held)
    left = total - counts.sum(axis=1)
    for given in range(left.max()):
        rows = np.flatnonzero(left > given)
        winner = rows, bids.argmax(axis=1)[rows]
        counts[winner] += 1
        bids[winner] = bid(loads[winner], counts[winner], held[winner])
    return counts


def relieve(loads: Floats, slots: Ints, counts: Ints, joiners: int, balance: float) -> Ints:
    """Give the joiners' slots to the experts whose new replicas best level the ranks that stay.

    The joiners' slots must be filled in any case, so balance that is won here costs no move.
    """
    _, ranks, width = slots.shape
    experts = loads.shape[1]
    loads = loads * ranks
    counts = counts.copy()
    slots = slots[:, (slots != EMPTY).any(axis=(0, 2))]
    held = tally(slots, experts)
    most = np.minimum(ranks * most_copies(width, experts), held + joiners * most_copies(width, experts))
    holders = copies_in(slots, experts)
    slack = (balance - 1) / 2
    excess = lookup(loads / counts, slots).sum(axis=2) - 1 - slack
    rows = np.arange(len(slots))
    picks = max(1, slots.shape[1] // RANKS_A_PICK)
    for left in range(ranks * width - counts[0].sum(), 0, -picks):
        # The hottest rank goes first. Of those nearly done, finish the closest: slots may run out.
        nearly_done = (excess > slack) & (excess < 1 / width)
        hot = lowest(np.where(nearly_done, excess - 1 / width - slack, -excess), min(picks, left))
        candidates = slots[rows[:, None], hot]  # [row, pick, slot]
        at = rows[:, None, None], candidates
        relief = _relief(loads[at], counts[at])
        on_holders = np.einsum("rpsh,rh->rps", holders[at], excess)
        gain = relief * (2 * on_holders - relief * held[at])  # The fall in squared excess.
        gain[(counts[at] >= most[at]) | (candidates == EMPTY)] = -np.inf
        picked = np.where(gain.max(axis=2) > -np.inf, slots[rows[:, None], hot, gain.argmax(axis=2)], EMPTY)
        for expert in picked.T:
            stuck = (expert == EMPTY) | (counts[rows, expert] >= most[rows, expert])
            expert[stuck] = counts[stuck].argmin(axis=1)
            excess -= _relief(loads[rows, expert], counts[rows, expert])[:, None] * holders[rows, expert]
            counts[rows, expert] += 1
    return counts


def _relief(loads: Floats, counts: Ints) -> Floats:
    """How much lighter each replica of an expert becomes with one more."""
    return loads / (counts * (counts + 1))


def drop(slots: Ints, each: Floats, counts: Ints, domains: Ints | None) -> Ints:
    """Take surplus replicas off the hottest ranks; but first, those that share a domain with another."""
    rows, _, width = slots.shape
    flat = slots.reshape(rows, -1)
    coolest_first = np.argsort(lookup(each, slots).sum(axis=2), kind="stable")
    order = (coolest_first[..., None] * width + np.arange(width)).reshape(rows, -1)
    if domains is not None:
        expert_and_domain = np.take_along_axis(flat * len(domains) + np.repeat(domains, width), order, 1)
        order = np.take_along_axis(order, np.argsort(occurrence(expert_and_domain) > 0, kind="stable"), 1)
    nth = np.empty_like(flat)
    np.put_along_axis(nth, order, occurrence(np.take_along_axis(flat, order, 1)), 1)
    return np.where(nth.reshape(slots.shape) < lookup(counts, slots), slots, EMPTY)


def fill(slots: Ints, each: Floats, counts: Ints, domains: Ints | None) -> Ints:
    """Put the missing replicas, heaviest first, on the ranks with the most load to spare for each hole.

    Each rank's holes are its last slots. An expert that is in only one domain goes to another, if that has a hole.
    """
    experts = each.shape[1]
    width = slots.shape[2]
    most = most_copies(width, experts)
    copies = copies_in(slots, experts)
    load = lookup(each, slots).sum(axis=2)
    holes = np.count_nonzero(slots == EMPTY, axis=2)
    crowding = _crowding(load, holes)
    missing = counts - tally(slots, experts)
    while (rows := np.flatnonzero(holes.any(axis=1))).size:
        expert = np.where(missing > 0, each, -1).argmax(axis=1)[rows]
        wanted = missing[rows, expert]
        holders = copies[rows, expert]
        against = crowding[rows]
        against[holders >= most] += HAS_IT
        if domains is not None:
            at_home = domains == domains[holders.argmax(axis=1)][:, None]
            confined = ~((holders > 0) & ~at_home).any(axis=1)
            against[at_home & (confined & holders.any(axis=1))[:, None]] += SAME_DOMAIN
            wanted = np.where(confined, 1, wanted)
        best = lowest(against, int(wanted.max()))
        fits = (holes[rows[:, None], best] > 0) & (np.take_along_axis(holders, best, 1) < most)
        takes = fits & (np.arange(best.shape[1]) < wanted[:, None])
        missing[rows, expert] -= np.maximum(takes.sum(axis=1), 1)
        for i in np.flatnonzero(~takes[:, 0]):
            expert[i] = _displace(slots[rows[i]], copies[rows[i]], expert[i], best[i, 0], most)
            takes[i, 0] = True

        which, choice = np.nonzero(takes)
        row = rows[which]
        rank = best[which, choice]
        arriving = expert[which]
        slots[row, rank, width - holes[row, rank]] = arriving
        copies[row, arriving, rank] += 1
        holes[row, rank] -= 1
        load[row, rank] += each[row, arriving]
        crowding[row, rank] = _crowding(load[row, rank], holes[row, rank])
    return slots


def _crowding(load: Floats, holes: Ints) -> Floats:
    """A rank's load above the mean, for each hole that it has."""
    return np.where(holes > 0, (load - 1) / np.maximum(holes, 1), FULL)


def _displace(slots: Ints, copies: Table, expert: int, with_hole: int, most: int) -> int:
    """In one row, every rank with a hole has `expert` already. A full rank takes it, and gives up what is returned."""
    can_trade = (copies[slots, with_hole] < most) & (copies[expert] < most)[:, None]
    rank, slot = np.argwhere(can_trade)[0]
    displaced = int(slots[rank, slot])
    slots[rank, slot] = expert
    copies[expert, rank] += 1
    copies[displaced, rank] -= 1
    return displaced
