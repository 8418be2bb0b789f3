"""Moving no more than must be, and spending a limited number of moves where they gain the most."""

from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.experts._slots import EMPTY, Floats, align, most_copies, occurrence, tally
from eeplan.experts._survival import cover


class _Upgrade(NamedTuple):
    gain_a_move: float
    option: int


def repair(loads: Floats, old: Ints, wanted: Ints, domains: Ints | None) -> Ints:
    """`old` with only the changes that it needs to be full, complete and of `wanted`'s width.

    An empty slot takes what `wanted` has there, if the rank lacks that.
    """
    rows, _, width = wanted.shape
    experts = loads.shape[1]
    most = most_copies(width, experts)
    # A rank that has too many slots keeps first the copies that no earlier slot has.
    nth = np.where(old == EMPTY, old.size, occurrence(old.reshape(rows, -1)).reshape(old.shape))
    kept = np.take_along_axis(old, np.argsort(nth, kind="stable"), 2)[:, :, :width]
    slots = np.pad(kept, ((0, 0), (0, 0), (0, width - kept.shape[2])), constant_values=EMPTY)
    slots = cover(slots, loads, domains)

    offered = np.where(slots == EMPTY, align(wanted, slots), EMPTY)
    has_room = occurrence(np.concatenate([slots, offered], axis=2))[:, :, width:] < most
    slots = np.where((slots == EMPTY) & has_room, offered, slots)
    counts = tally(slots, experts)
    for row, rank, slot in np.argwhere(slots == EMPTY):
        here = tally(slots[None, row, rank], experts)[0]
        expert = np.where(here < most, loads[row] / counts[row], -1).argmax()
        slots[row, rank, slot] = expert
        counts[row, expert] += 1
    return slots


def spend(moved: list[Ints], balance: list[Floats], budget: int) -> Ints:
    """One option for each layer, given the moves and the balance of each; at least, the one with the fewest moves.

    The next moves always go where they lower the squared excess over a balance of 1 the most, which favours the worst
    layers.
    """
    excess = [(options - 1) ** 2 for options in balance]
    chosen = np.array([options.argmin() for options in moved])
    left = budget - sum(int(options.min()) for options in moved)

    def best_upgrade(layer: int) -> _Upgrade:
        cost = moved[layer] - moved[layer][chosen[layer]]
        gain = excess[layer][chosen[layer]] - excess[layer]
        rate = np.where(cost <= max(left, 0), gain / np.maximum(cost, 0.01), 0)
        return _Upgrade(float(rate.max()), int(rate.argmax()))

    upgrades = [best_upgrade(layer) for layer in range(len(moved))]
    while (upgrade := max(upgrades)).gain_a_move > 0:
        layer = upgrades.index(upgrade)
        cost = int(moved[layer][upgrade.option] - moved[layer][chosen[layer]])
        if cost <= max(left, 0):  # Otherwise others have spent it since.
            chosen[layer] = upgrade.option
            left -= cost
        upgrades[layer] = best_upgrade(layer)
    return chosen
