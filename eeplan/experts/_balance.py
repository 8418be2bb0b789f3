"""Balance one load, from the old slots: count replicas, drop the surplus, fill the holes, swap."""

import numpy as np

from eeplan._values import Ints
from eeplan.experts import _replicas
from eeplan.experts._holdings import Holdings
from eeplan.experts._loads import shares
from eeplan.experts._slots import EMPTY, Floats, most_copies, occurrence, resize, slot_loads, tally
from eeplan.experts._survival import cover, survives
from eeplan.experts._swaps import swap

STICKY = 1.5  # A replica that exists outbids a new one unless the new one would carry this much more.


def solve(loads: Floats, old: Ints, width: int, balance: float, domains: Ints | None = None) -> Ints:
    """Full slots, `width` a rank, that reach `balance` if they can and differ little from `old`.

    A row tries four things in turn: no change, a repair, a repair with fresh replica counts, and a start
    from nothing. Each moves more, so it stands only if it reaches `balance` or gains a factor of `balance`.
    """
    loads, experts = shares(loads), loads.shape[1]
    old = np.where(occurrence(old) < most_copies(width, experts), old, EMPTY)
    slots = resize(old, width)
    usable = (slots != EMPTY).all(axis=(1, 2)) & survives(slots, experts, domains)
    peak = np.where(usable, _peak(loads, slots), np.inf)
    repairs = [(old, False), (old, True)] if (old != EMPTY).any() else []
    for start, recount in (*repairs, (np.full_like(old, EMPTY), True)):
        rows = np.flatnonzero(peak > balance)
        if not rows.size:
            break
        enough = np.maximum(balance, peak[rows] / balance - 1e-9)
        kept, counts = _recount(loads[rows], start[rows], width, balance, domains, afresh=recount)
        hopeful = _least_peak(loads[rows], counts, width) <= enough
        if hopeful.any():
            rows, enough = rows[hopeful], enough[hopeful]
            tried = _arrange(loads[rows], kept[hopeful], counts[hopeful], start[rows], balance, domains)
            reached = _peak(loads[rows], tried)
            better = reached <= enough
            slots[rows[better]], peak[rows[better]] = tried[better], reached[better]
    return slots


def _peak(loads: Floats, slots: Ints) -> Floats:
    return np.asarray(slot_loads(loads, slots).sum(axis=2).max(axis=1) * slots.shape[1])


def _least_peak(loads: Floats, counts: Ints, width: int) -> Floats:
    """What no arrangement of these replicas beats. With 1 or 2 slots a rank, the best one reaches it.

    The k heaviest replicas have k x (width - 1) neighbours, of which one is no lighter than that many others.
    """
    each = np.sort(np.repeat((loads / counts).ravel(), counts.ravel()).reshape(len(loads), -1))
    ranks = each.shape[1] // width
    least = each[:, ::-1][:, :ranks]
    if width > 1:
        least = least + each[:, width - 2 :: width - 1][:, :ranks] + each[:, : width - 2].sum(axis=1, keepdims=True)
    return np.asarray(least.max(axis=1) * ranks - 1e-9)


def _recount(
    loads: Floats, old: Ints, width: int, balance: float, domains: Ints | None, *, afresh: bool
) -> tuple[Ints, Ints]:
    """The old replicas that stay, and how many each expert is to have."""
    ranks, experts = old.shape[1], loads.shape[1]
    least = 1 if domains is None else 2
    held = tally(old, experts)
    joiners = 0 if afresh else int((old == EMPTY).all(axis=(0, 2)).sum())
    shared = max(least * experts, (ranks - joiners) * width)
    cap = ranks * most_copies(width, experts)
    counts = _replicas.count(loads, held, shared, least, cap, 1.0 if afresh else STICKY)
    if joiners:
        intact = (held.sum(axis=1) == shared) & (held >= least).all(axis=1)
        counts[intact] = held[intact]
    kept = resize(_replicas.drop(old, loads / counts, counts, domains), width)
    if shared < ranks * width:
        counts = _replicas.relieve(loads, kept, counts, joiners, balance)
    return kept, counts


def _arrange(loads: Floats, kept: Ints, counts: Ints, old: Ints, balance: float, domains: Ints | None) -> Ints:
    (_, ranks, width), experts = kept.shape, loads.shape[1]
    slots = _replicas.fill(kept, loads / counts * ranks, counts, domains)
    if domains is not None:
        slots = cover(slots, loads, domains)
        counts = tally(slots, experts)
    goal = np.maximum(balance, _least_peak(loads, counts, width) + 2e-5)
    swap(Holdings(slots, old, experts, domains), loads / counts * ranks, goal)
    if domains is not None:  # Two lanes may have moved the last two copies of an expert into one domain.
        slots = cover(slots, loads, domains)
    return slots
