"""From a checked request to slots: which method each layer gets."""

import math
from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.experts import _groups
from eeplan.experts._balance import solve
from eeplan.experts._cap import repair, spend
from eeplan.experts._descent import FOCUS, WORTH, Descent, descend
from eeplan.experts._holdings import Holdings
from eeplan.experts._loads import Window
from eeplan.experts._slots import EMPTY, Flags, align, most_copies, moved, occurrence
from eeplan.experts._survival import domains_of, survives

BATCH = 2**22  # Layers are balanced together while their scratch arrays stay below this many entries.


class Rules(NamedTuple):
    """What the new slots must be like. `groups` is 1 unless the groups are to be kept on nodes, and can be."""

    experts: int
    width: int
    nodes: tuple[int, ...]
    groups: int
    balance: float
    survive: str

    @property
    def domains(self) -> Ints | None:
        return domains_of(self.survive, self.nodes)

    @property
    def aim(self) -> float:
        """The balance sought on a window's samples. The other half of `balance` is left for the loads to come."""
        return math.sqrt(self.balance)


def arrange(window: Window, old: Ints, rules: Rules, budget: int | None) -> Ints:
    """The new slots. They differ from `old` in more than `budget` slots only as far as they must."""
    ranks = len(rules.nodes)
    size = max(1, BATCH // (ranks * max(rules.experts // 4, rules.width * max(rules.width, FOCUS))))
    batches = [slice(first, first + size) for first in range(0, len(old), size)]
    best = np.concatenate([_without_cap(window.only(batch), old[batch], rules) for batch in batches])
    if budget is None:
        return align(best, old)
    moves = np.concatenate([moved(best[batch], old[batch]) for batch in batches])
    if moves.sum() <= budget:
        return align(best, old)

    # A layer's options are the points of its descent, and last, what it gets without a cap.
    descents = [_from_fewest_moves(window.only(batch), old[batch], best[batch], rules) for batch in batches]
    costs = [column for descent in descents for column in descent.moved.T]
    results = [column for descent in descents for column in descent.balance.T]
    chosen = spend(
        [np.append(*pair) for pair in zip(costs, moves, strict=True)],
        [np.append(*pair) for pair in zip(results, window.balance(best), strict=True)],
        budget,
    )
    capped = np.concatenate([descent.at(chosen[batch]) for descent, batch in zip(descents, batches, strict=True)])
    is_last = chosen == [len(cost) for cost in costs]
    return align(np.where(is_last[:, None, None], best, capped), old)


def _without_cap(window: Window, old: Ints, rules: Rules) -> Ints:
    loads = window.mean
    if rules.groups == 1:
        slots = solve(loads, old, rules.width, rules.balance, rules.domains)
    else:
        twice = rules.survive == "rank"
        slots = _groups.solve_by_node(loads, old, rules.width, rules.balance, rules.nodes, rules.groups, twice=twice)
    if (idle := np.flatnonzero(window.idle & (old != EMPTY).any(axis=(1, 2)))).size:
        slots[idle] = repair(loads[idle], old[idle], slots[idle], rules.domains)
    unfinished = window.varies
    if rules.survive != "nothing":  # That bars many swaps, so the simpler search can get stuck.
        unfinished |= window.balance(slots) > rules.balance
    if (rows := np.flatnonzero(unfinished)).size:
        slots[rows] = _refine(window.only(rows), old[rows], slots[rows], rules)
    return slots


def _refine(window: Window, old: Ints, for_the_mean: Ints, rules: Rules) -> Ints:
    """Go on from the slots that balance the mean, as far as the moves are worth it. Or stay with the old ones."""
    before = np.full(len(old), np.inf)
    if (usable := np.flatnonzero(_can_stay(old, rules))).size:
        before[usable] = window.only(usable).balance(old[usable])
    slots = old.copy() if usable.size else for_the_mean.copy()
    if (rows := np.flatnonzero(before > rules.balance)).size:
        descent = descend(window.only(rows), _holdings(for_the_mean[rows], old[rows], rules), rules.aim)
        cost = np.maximum(descent.balance, rules.aim) + WORTH * descent.moved / slots[0].size
        pays = cost.min(axis=0) * rules.aim < before[rows]
        slots[rows[pays]] = descent.at(cost.argmin(axis=0))[pays]
    return slots


def _can_stay(old: Ints, rules: Rules) -> Flags:
    """Whether each layer's old slots keep every rule."""
    if old.shape[2] != rules.width:
        return np.zeros(len(old), bool)
    within_reach = rules.experts if rules.groups == 1 else rules.experts // len(set(rules.nodes))
    allowed = (old != EMPTY) & (occurrence(old) < most_copies(rules.width, within_reach))
    usable = allowed.all(axis=(1, 2)) & survives(old, rules.experts, rules.domains)
    if rules.groups > 1:
        usable &= (_groups.homes(old, rules.experts, rules.nodes, rules.groups).sum(axis=2) == 1).all(axis=1)
    return np.asarray(usable)


def _from_fewest_moves(window: Window, old: Ints, best: Ints, rules: Rules) -> Descent:
    """Make the moves that must be, get the most out of those, and only then descend at a price."""
    holdings = _holdings(repair(window.mean, old, best, rules.domains), old, rules)
    goal = np.where(window.varies, rules.aim, rules.balance - 1e-4)  # The margin covers the descent's rounding.
    if moved(holdings.slots, old).any():
        free = descend(window, holdings, goal, free_only=True)
        holdings = _holdings(free.at(free.balance.argmin(axis=0)), old, rules)
    return descend(window, holdings, goal, thrifty=True)


def _holdings(slots: Ints, old: Ints, rules: Rules) -> Holdings:
    """For a descent, which may not spread a group to further nodes."""
    welcome = None if rules.groups == 1 else _groups.at_home(slots, rules.experts, rules.nodes, rules.groups)
    return Holdings(slots, old, rules.experts, rules.domains, welcome)
