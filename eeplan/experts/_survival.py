"""Keeping a copy of every expert through the loss of a rank or a node.

A domain is what is lost together, and `domains[rank]` numbers them from 0. The experts survive the loss of any one
exactly if each is in two domains.
"""

import numpy as np

from eeplan._values import Ints, ceil_div
from eeplan.errors import PlanError
from eeplan.experts._slots import EMPTY, Flags, Floats, copies_in, lookup, tally

LOSSES = ("node", "rank", "nothing")  # The greatest first.


def domains_of(loss: str, nodes: tuple[int, ...]) -> Ints | None:
    if loss == "nothing":
        return None
    return np.arange(len(nodes)) if loss == "rank" else np.unique(nodes, return_inverse=True)[1]


def least_replicas(domains: Ints | None) -> int:
    return 1 if domains is None else 2


def survives(slots: Ints, experts: int, domains: Ints | None) -> Flags:
    """Whether each row holds every expert: in two domains, if there are domains."""
    if domains is None:
        return np.asarray(tally(slots, experts).all(axis=1))
    return np.asarray((np.count_nonzero(copies_in(slots, experts, domains), axis=2) >= 2).all(axis=1))


def slots_needed(experts: int, domains: Ints) -> int | None:
    """The fewest slots a rank that put every expert in two domains, or None if there is only one.

    There must be two slots an expert, and room for all experts outside the largest domain. `cover` needs no more.
    """
    ranks = len(domains)
    largest = int(np.bincount(domains).max())
    if largest == ranks:
        return None
    return max(ceil_div(2 * experts, ranks), ceil_div(experts, ranks - largest))


def has_room(loss: str, experts: int, nodes: tuple[int, ...], width: int) -> bool:
    domains = domains_of(loss, nodes)
    if domains is None:
        return True
    needed = slots_needed(experts, domains)
    return needed is not None and needed <= width


def greatest_loss(wanted: str, experts: int, nodes: tuple[int, ...], width: int) -> str:
    """`wanted`, or else the greatest lesser loss that these slots can survive."""
    return next(loss for loss in LOSSES[LOSSES.index(wanted) :] if has_room(loss, experts, nodes, width))


def no_room(loss: str, experts: int, nodes: tuple[int, ...], width: int) -> PlanError:
    """The refusal where `has_room` is false."""
    domains = domains_of(loss, nodes)
    needed = None if domains is None else slots_needed(experts, domains)
    if needed is None:
        return PlanError(f"survive={loss!r}, but there is only one {loss}", f"use {loss}s=2 or more", field=f"{loss}s")
    return PlanError(
        f"survive={loss!r} needs each of {experts} experts on two {loss}s, "
        f"and ranks={len(nodes)} with slots_per_rank={width} have no room for that",
        f"the minimum is {needed} slots a rank, {needed * len(nodes)} in all; or use survive='nothing'",
        field="slots_per_rank",
    )


def cover(slots: Ints, loads: Floats, domains: Ints | None) -> Ints:
    """Bring in each expert that `survives` misses, heaviest first, in place of an empty slot or a spare copy."""
    experts = loads.shape[1]
    wanted = least_replicas(domains)
    if domains is None:
        domains = np.zeros(slots.shape[1], np.int64)
    slots = slots.copy()
    present = copies_in(slots, experts, domains)
    spread = np.count_nonzero(present, axis=2)  # How many domains have each expert.
    while (rows := np.flatnonzero(spread.min(axis=1) < wanted)).size:
        mine = slots[rows]
        load = loads[rows]
        expert = np.where(spread[rows] == spread[rows].min(axis=1, keepdims=True), load, -1).argmax(axis=1)
        has_twin = present[rows[:, None, None], mine, domains[:, None]] > 1
        spare = (mine == EMPTY) | has_twin | (lookup(spread[rows], mine) > wanted)
        for i in np.flatnonzero(~(spare.any(axis=2) & (present[rows, expert][:, domains] == 0)).any(axis=1)):
            # Only the expert's own domain has room. One that it lacks goes there first, which frees a slot elsewhere.
            home = present[rows[i], expert[i]].argmax()
            expert[i] = np.where(present[rows[i], :, home] == 0, load[i], np.inf).argmin()

        counts = tally(mine, experts)
        weights = lookup(load / np.maximum(counts, 1), mine)
        passed_on = weights / np.maximum(lookup(counts, mine) - 1, 1)  # To each other copy of the expert that goes.
        cost = weights.sum(axis=2, keepdims=True) - weights + passed_on
        cost[mine == EMPTY] -= 2  # Empty slots go first: no load is above 1.
        cost[~spare | (present[rows, expert][:, domains, None] > 0)] = np.inf
        rank, slot = np.unravel_index(cost.reshape(len(rows), -1).argmin(axis=1), mine.shape[1:])

        leaving = slots[rows, rank, slot]
        slots[rows, rank, slot] = expert
        present[rows, expert, domains[rank]] += 1
        was_full = leaving != EMPTY
        present[rows[was_full], leaving[was_full], domains[rank[was_full]]] -= 1
        for changed in (expert, leaving):
            spread[rows, changed] = np.count_nonzero(present[rows, changed], axis=1)
    return slots
