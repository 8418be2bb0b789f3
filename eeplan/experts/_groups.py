"""Keeping each group of experts on one node: the same problem as experts on ranks, one level up."""

import math

import numpy as np

from eeplan._values import Ints
from eeplan.experts._balance import solve
from eeplan.experts._slots import EMPTY, Flags, Floats, copies_in, tally


def can_share(groups: int, nodes: tuple[int, ...]) -> bool:
    """Whether there are several nodes, all equal, that can have equally many groups."""
    sizes = np.unique(nodes, return_counts=True)[1]
    return len(sizes) > 1 and groups % len(sizes) == 0 and bool(sizes.min() == sizes.max())


def homes(slots: Ints, experts: int, nodes: tuple[int, ...], groups: int) -> Flags:
    """Whether each node has any expert of each group: [layer, group, node]."""
    return copies_in(slots // (experts // groups), groups, np.unique(nodes, return_inverse=True)[1]) > 0


def at_home(slots: Ints, experts: int, nodes: tuple[int, ...], groups: int) -> Flags:
    """Whether each rank's node has any of each expert's group: [layer, expert, rank]."""
    by_rank = homes(slots, experts, nodes, groups)[:, :, np.unique(nodes, return_inverse=True)[1]]
    return np.repeat(by_rank, experts // groups, axis=1)


def solve_by_node(
    loads: Floats, old: Ints, width: int, balance: float, nodes: tuple[int, ...], groups: int, *, twice: bool
) -> Ints:
    """Place groups on nodes, then each node's experts on its ranks: on two of them, if `twice`."""
    layers, experts = loads.shape
    count = len(set(nodes))
    balance = math.sqrt(balance)  # The two levels' ratios multiply.
    size = experts // groups
    by_node = np.argsort(nodes, kind="stable")
    before = old[:, by_node].reshape(layers * count, len(nodes) // count, -1)

    # A group was at home on a node that held most of its experts.
    held = (tally(before, experts) > 0).reshape(layers, count, groups, size).sum(axis=3)
    were = np.where(2 * held > size, np.arange(groups), EMPTY)
    placed = solve(loads.reshape(layers, groups, size).sum(axis=2), were, groups // count, balance)

    # Number each node's experts from 0, and treat the node as a layer of its own.
    own = (np.sort(placed)[..., None] * size + np.arange(size)).reshape(layers * count, -1)
    rows = np.arange(layers * count)[:, None]
    local = np.full((layers * count, experts + 1), EMPTY)  # The last column translates an empty slot.
    local[rows, own] = np.arange(own.shape[1])
    domains = np.arange(before.shape[1]) if twice else None
    inner = solve(loads[rows // count, own], local[rows[..., None], before], width, balance, domains)
    return np.asarray(own[rows[..., None], inner].reshape(layers, -1, width)[:, np.argsort(by_node)])
