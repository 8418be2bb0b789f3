"""Balance one load, from the old slots: count replicas, drop the surplus, fill the holes, swap."""

import numpy as np

from eeplan._values import Ints
from eeplan.experts import _replicas
from eeplan.experts._holdings import Holdings
from eeplan.experts._loads import shares
from eeplan.experts._slots import EMPTY, Floats, most_copies, occurrence, resize, slot_loads, tally
from eeplan.experts._survival import cover, least_replicas, survives
from eeplan.experts._swaps import swap

STICKY = 1.5  # A replica that exists outbids a new one unless the new one would carry this much more.


def solve(loads: Floats, old: Ints, width: int, balance: float, domains: Ints | None = None) -> Ints:
    """Full slots, `width` a rank, that reach `balance` if they can and differ little from `old`.

    A row tries four things in turn: no change, a repair, a repair with fresh replica counts, and a start
    from nothing. Each moves more, so it stands only if it reaches `balance` or gains a factor of `balance`.
    An attempt is skipped if its replica counts show that it would not stand, or that a later one would replace it.
    """
    loads = shares(loads)
    ranks = old.shape[1]
    experts = loads.shape[1]
    old = np.where(occurrence(old) < most_copies(width, experts), old, EMPTY)
    slots = resize(old, width)
    usable = (slots != EMPTY).all(axis=(1, 2)) & survives(slots, experts, domains)
    peak = np.where(usable, _peak(loads, slots), np.inf)
    repairs = [(old, False), (old, True)] if (old != EMPTY).any() else []
    for start, afresh in (*repairs, (np.full_like(old, EMPTY), True)):
        rows = np.flatnonzero(peak > balance)
        if not rows.size:
            break
        if afresh:
            counts = _fresh_counts(loads[rows], ranks, width, domains)
            kept = resize(_replicas.drop(start[rows], loads[rows] / counts, counts, domains), width)
        else:
            kept, counts = _recount(loads[rows], start[rows], width, balance, domains)
        enough = np.maximum(balance, peak / balance - 1e-9)
        least = _least_peak(loads[rows], counts, width)
        hopeful = least <= enough[rows]
        if not afresh and (least > balance).any():
            with_fresh_counts = _least_peak(loads[rows], _fresh_counts(loads[rows], ranks, width, domains), width)
            hopeful &= least <= with_fresh_counts * balance
        if not hopeful.any():
            continue
        rows = rows[hopeful]
        tried = _fill_and_swap(loads[rows], kept[hopeful], counts[hopeful], start[rows], balance, domains)
        reached = _peak(loads[rows], tried)
        better = reached <= enough[rows]
        slots[rows[better]] = tried[better]
        peak[rows[better]] = reached[better]
    return slots


def _peak(loads: Floats, slots: Ints) -> Floats:
    return np.asarray(slot_loads(loads, slots).sum(axis=2).max(axis=1) * slots.shape[1])


def _least_peak(loads: Floats, counts: Ints, width: int) -> Floats:
    """A balance that no arrangement of these replicas beats. With 1 or 2 slots a rank, the best one reaches it.

    The ranks of the k heaviest replicas have k x (width - 1) further slots. So one of those ranks also holds a
    replica that is at least the k x (width - 1)th lightest, and its other slots hold at least the very lightest.
    """
    lightest_first = np.sort(np.repeat((loads / counts).ravel(), counts.ravel()).reshape(len(loads), -1))
    ranks = lightest_first.shape[1] // width
    least = lightest_first[:, ::-1][:, :ranks]
    if width > 1:
        neighbour = lightest_first[:, width - 2 :: width - 1][:, :ranks]
        least = least + neighbour + lightest_first[:, : width - 2].sum(axis=1, keepdims=True)
    return np.asarray(np.maximum(least.max(axis=1) * ranks - 1e-9, 1))


def _fresh_counts(loads: Floats, ranks: int, width: int, domains: Ints | None) -> Ints:
    """The replicas that the loads ask for, whatever there is now."""
    most = ranks * most_copies(width, loads.shape[1])
    return _replicas.count(loads, np.zeros(loads.shape, np.int64), ranks * width, least_replicas(domains), most, 1)


def _recount(loads: Floats, old: Ints, width: int, balance: float, domains: Ints | None) -> tuple[Ints, Ints]:
    """The old replicas that stay, and how many each expert is to have. Those that exist are favoured."""
    ranks = old.shape[1]
    experts = loads.shape[1]
    least = least_replicas(domains)
    held = tally(old, experts)
    joiners = np.count_nonzero((old == EMPTY).all(axis=(0, 2)))
    without_joiners = max(least * experts, (ranks - joiners) * width)
    counts = _replicas.count(loads, held, without_joiners, least, ranks * most_copies(width, experts), STICKY)
    if joiners:
        intact = (held.sum(axis=1) == without_joiners) & (held >= least).all(axis=1)
        counts[intact] = held[intact]
    kept = resize(_replicas.drop(old, loads / counts, counts, domains), width)
    if without_joiners < ranks * width:
        counts = _replicas.relieve(loads, kept, counts, int(joiners), balance)
    return kept, counts


def _fill_and_swap(loads: Floats, kept: Ints, counts: Ints, old: Ints, balance: float, domains: Ints | None) -> Ints:
    _, ranks, width = kept.shape
    experts = loads.shape[1]
    slots = _replicas.fill(kept, loads / counts * ranks, counts, domains)
    if domains is not None:
        slots = cover(slots, loads, domains)
        counts = tally(slots, experts)
    goal = np.maximum(balance, _least_peak(loads, counts, width) + 2e-5)
    swap(Holdings(slots, old, experts, domains), loads / counts * ranks, goal)
    if domains is not None:  # Two swaps of one pass may have moved the last two copies of an expert into one domain.
        slots = cover(slots, loads, domains)
    return slots
