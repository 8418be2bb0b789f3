"""From loads to a placement: check the request, then balance across nodes and within them."""

import math
import numbers
import reprlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from eeplan._values import MAX_RANKS, Ints, instance, items, nearest, whole
from eeplan.errors import PlanError
from eeplan.experts._balance import align, solve
from eeplan.experts._placement import EMPTY, Floats, Placement, read_loads, read_nodes, roster, shares, tally

MAX_SLOTS = 2**14  # In one layer, over all ranks.
MAX_SLOTS_PER_RANK = 2**10
MAX_TABLE = 2**24  # Ranks x experts.
BATCH = 2**22  # Layers are balanced together while their scratch arrays stay below this many entries.


def min_ranks(experts: int, slots_per_rank: int, *, multiple_of: int = 1) -> int:
    """The fewest ranks that hold every expert. Where ranks come in engines of tp, pass `multiple_of=tp`."""
    step = whole("multiple_of", multiple_of, 1)
    return -(-whole("experts", experts, 1) // (whole("slots_per_rank", slots_per_rank, 1) * step)) * step


def place(
    loads: ArrayLike,
    ranks: int,
    slots_per_rank: int,
    *,
    previous: Placement | None = None,
    leaving: Iterable[int] = (),
    dead: Iterable[int] = (),
    nodes: int | Iterable[int] | None = None,
    groups: int = 1,
    balance: float = 1.02,
) -> Placement:
    """Fill every slot so that `loads[layer, expert]` is spread evenly and few experts change rank.

    `leaving` and `dead` name ranks of `previous`; if more must go, the highest do. Those that stay are
    renumbered in order, and joiners come last. `nodes` is a count of equal nodes, or the node of each new
    rank. The experts form `groups` consecutive groups, each kept on one node if equal nodes can share the
    groups evenly. Work on a layer stops once its hottest rank is within `balance` times the mean; some
    loads allow no such placement, so read `Placement.balance` for what was reached.
    """
    checked = read_loads(loads)
    layers, experts = checked.shape
    ranks, width = (
        whole("ranks", ranks, 1, MAX_RANKS),
        whole("slots_per_rank", slots_per_rank, 1, MAX_SLOTS_PER_RANK),
    )
    if ranks * width < experts:
        raise PlanError(
            f"ranks={ranks} with slots_per_rank={width} cannot hold {experts} experts",
            f"the minimum is {min_ranks(experts, width)} ranks, or {min_ranks(experts, ranks)} slots a rank",
            field="ranks",
        )
    whole("ranks * slots_per_rank", ranks * width, 1, MAX_SLOTS)
    whole("ranks * experts", ranks * experts, 1, MAX_TABLE)
    if experts % whole("groups", groups, 1, experts):
        fits = nearest(groups, (n for n in range(1, experts + 1) if experts % n == 0))
        raise PlanError(f"groups={groups} does not divide {experts} experts", f"use {fits}", field="groups")
    if isinstance(balance, bool) or not isinstance(balance, numbers.Real) or not 1 <= balance <= MAX_RANKS:
        raise PlanError(
            f"balance={reprlib.repr(balance)} is not a ratio of loads", "use 1.0 or more, like 1.02", field="balance"
        )

    if previous is None:
        if items("leaving", leaving, MAX_RANKS) or items("dead", dead, MAX_RANKS):
            raise PlanError(
                f"leaving={leaving!r} and dead={dead!r} name old ranks", "pass previous= too", field="leaving"
            )
        old = np.full((layers, ranks, 1), EMPTY)
    else:
        instance("previous", previous, Placement)._own(checked)
        _, staying = roster(previous.ranks, ranks, leaving, dead)
        old = np.full((layers, ranks, previous.slots_per_rank), EMPTY)
        old[:, : len(staying)] = previous.slots[:, staying]
        nodes = _inherit(previous.nodes, staying, ranks) if nodes is None else nodes
    nodes = read_nodes(nodes, ranks)

    step = max(1, BATCH // (ranks * max(experts, width * width)))
    parts = [
        _by_node(shares(checked[at : at + step]), old[at : at + step], width, nodes, groups, float(balance))
        for at in range(0, layers, step)
    ]
    return Placement(align(np.concatenate(parts), old), nodes)


def _inherit(nodes: tuple[int, ...], staying: list[int], ranks: int) -> list[int]:
    if len(set(nodes)) == 1:
        return [nodes[0]] * ranks
    if len(staying) < ranks:
        raise PlanError(
            f"nodes=None, but previous spans {len(set(nodes))} nodes and ranks join",
            "pass a count of equal nodes, or the node of each rank",
            field="nodes",
        )
    return [nodes[rank] for rank in staying]


def _by_node(loads: Floats, old: Ints, width: int, nodes: tuple[int, ...], groups: int, balance: float) -> Ints:
    """Place groups on nodes, then each node's experts on its ranks; or ignore nodes if they do not fit."""
    sizes = np.unique(nodes, return_counts=True)[1]
    count, (layers, experts) = len(sizes), loads.shape
    if count == 1 or groups % count or sizes.min() != sizes.max():
        return solve(loads, old, width, balance)
    balance = math.sqrt(balance)  # The two levels' ratios multiply.
    size, by_node = experts // groups, np.argsort(nodes, kind="stable")
    before = old[:, by_node].reshape(layers * count, sizes[0], -1)

    # A group was at home on a node that held most of its experts.
    held = (tally(before, experts) > 0).reshape(layers, count, groups, size).sum(axis=3)
    homes = np.where(2 * held > size, np.arange(groups), EMPTY)
    homes = solve(loads.reshape(layers, groups, size).sum(axis=2), homes, groups // count, balance)

    # Number each node's experts from 0, and treat the node as a layer of its own.
    own = (np.sort(homes)[..., None] * size + np.arange(size)).reshape(layers * count, -1)
    rows = np.arange(layers * count)[:, None]
    local = np.full((layers * count, experts + 1), EMPTY)  # The last column translates an empty slot.
    local[rows, own] = np.arange(own.shape[1])
    inner = solve(loads[rows // count, own], local[rows[..., None], before], width, balance)
    return np.asarray(own[rows[..., None], inner].reshape(layers, -1, width)[:, np.argsort(by_node)])
