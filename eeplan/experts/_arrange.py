"""From a checked request to slots: which method each layer gets."""

import math
from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.experts import _groups
from eeplan.experts._balance import solve
from eeplan.experts._cap import repair, spend
from eeplan.experts._descent import FOCUS, WORTH, Path, descend
from eeplan.experts._holdings import Holdings
from eeplan.experts._loads import Window
from eeplan.experts._slots import EMPTY, Flags, align, most_copies, moved, occurrence
from eeplan.experts._survival import domains_of, survives

BATCH = 2**22  # Layers are balanced together while their scratch arrays stay below this many entries.


class Request(NamedTuple):
    """`groups` is 1 unless the groups are to be kept on nodes, and can be."""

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


def arrange(window: Window, old: Ints, request: Request, budget: int | None) -> Ints:
    """The new slots. They differ from `old` in more than `budget` slots only as far as they must."""
    ranks = len(request.nodes)
    size = max(1, BATCH // (ranks * max(request.experts // 4, request.width * max(request.width, FOCUS))))
    batches = [slice(first, first + size) for first in range(0, len(old), size)]
    best = np.concatenate([_without_cap(window.only(batch), old[batch], request) for batch in batches])
    if budget is None:
        return align(best, old)
    moves = np.concatenate([moved(best[batch], old[batch]) for batch in batches])
    if moves.sum() <= budget:
        return align(best, old)

    # A layer's options are the points of its path, and last, what it gets without a cap.
    paths = [_from_fewest_moves(window.only(batch), old[batch], best[batch], request) for batch in batches]
    costs = [column for path in paths for column in path.moved.T]
    results = [column for path in paths for column in path.balance.T]
    chosen = spend(
        [np.append(*pair) for pair in zip(costs, moves, strict=True)],
        [np.append(*pair) for pair in zip(results, window.balance(best), strict=True)],
        budget,
    )
    capped = np.concatenate([path.at(chosen[batch]) for path, batch in zip(paths, batches, strict=True)])
    is_last = chosen == [len(cost) for cost in costs]
    return align(np.where(is_last[:, None, None], best, capped), old)


def _without_cap(window: Window, old: Ints, request: Request) -> Ints:
    loads, width = window.mean, request.width
    if request.groups == 1:
        slots = solve(loads, old, width, request.balance, request.domains)
    else:
        twice = request.survive == "rank"
        slots = _groups.solve_by_node(loads, old, width, request.balance, request.nodes, request.groups, twice=twice)
    if (idle := np.flatnonzero(window.idle & (old != EMPTY).any(axis=(1, 2)))).size:
        slots[idle] = repair(loads[idle], old[idle], slots[idle], request.domains)
    unfinished = window.varies
    if request.survive != "nothing":  # The rule bars so many swaps that the hottest rank can be left without one.
        unfinished |= window.balance(slots) > request.balance
    if (rows := np.flatnonzero(unfinished)).size:
        slots[rows] = _go_on(window.only(rows), old[rows], slots[rows], request)
    return slots


def _go_on(window: Window, old: Ints, for_the_mean: Ints, request: Request) -> Ints:
    """Go on from the slots that balance the mean, as far as the moves are worth it. Or stay with the old ones."""
    before = np.full(len(old), np.inf)
    if (usable := np.flatnonzero(_can_stay(old, request))).size:
        before[usable] = window.only(usable).balance(old[usable])
    slots = old.copy() if usable.size else for_the_mean.copy()
    if (rows := np.flatnonzero(before > request.balance)).size:
        path = descend(window.only(rows), _holdings(for_the_mean[rows], old[rows], request), request.aim)
        cost = np.maximum(path.balance, request.aim) + WORTH * path.moved / slots[0].size
        pays = cost.min(axis=0) * request.aim < before[rows]
        slots[rows[pays]] = path.at(cost.argmin(axis=0))[pays]
    return slots


def _can_stay(old: Ints, request: Request) -> Flags:
    """Whether each layer's old slots keep every rule."""
    if old.shape[2] != request.width:
        return np.zeros(len(old), bool)
    within_reach = request.experts if request.groups == 1 else request.experts // len(set(request.nodes))
    allowed = (old != EMPTY) & (occurrence(old) < most_copies(request.width, within_reach))
    usable = allowed.all(axis=(1, 2)) & survives(old, request.experts, request.domains)
    if request.groups > 1:
        usable &= (_groups.homes(old, request.experts, request.nodes, request.groups).sum(axis=2) == 1).all(axis=1)
    return np.asarray(usable)


def _from_fewest_moves(window: Window, old: Ints, best: Ints, request: Request) -> Path:
    holdings = _holdings(repair(window.mean, old, best, request.domains), old, request)
    goal = np.where(window.varies, request.aim, request.balance - 1e-4)  # The margin covers the descent's rounding.
    if moved(holdings.slots, old).any():
        free = descend(window, holdings, goal, free_only=True)
        holdings = _holdings(free.at(free.balance.argmin(axis=0)), old, request)
    return descend(window, holdings, goal, thrifty=True)


def _holdings(slots: Ints, old: Ints, request: Request) -> Holdings:
    """For a descent, which may not spread a group to further nodes."""
    welcome = None if request.groups == 1 else _groups.at_home(slots, request.experts, request.nodes, request.groups)
    return Holdings(slots, old, request.experts, request.domains, welcome)
