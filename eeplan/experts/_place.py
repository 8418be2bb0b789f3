"""From loads to a placement: the request and its checks."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from eeplan._values import MAX_RANKS, brief, ceil_div, instance, items, nearest, one_of, whole
from eeplan.errors import PlanError
from eeplan.experts._arrange import Rules, arrange
from eeplan.experts._groups import can_share
from eeplan.experts._loads import Window, read_loads
from eeplan.experts._placement import Placement, read_nodes, read_real, roster
from eeplan.experts._slots import EMPTY, moved
from eeplan.experts._survival import LOSSES, greatest_loss, has_room, no_room

MAX_SLOTS = 2**14  # In one layer, over all ranks.
MAX_SLOTS_PER_RANK = 2**10
MAX_TABLE = 2**24  # Ranks x experts.


class CapTooLow(PlanError):
    """More slots must move than `max_moved` allows. `closest` moves only those."""

    closest: Placement


def min_ranks(experts: int, slots_per_rank: int, *, multiple_of: int = 1) -> int:
    """The fewest ranks that hold every expert. Where ranks come in engines of tp, pass `multiple_of=tp`."""
    step = whole("multiple_of", multiple_of, 1)
    return ceil_div(whole("experts", experts, 1), whole("slots_per_rank", slots_per_rank, 1) * step) * step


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
    max_moved: float | None = None,
    survive: str | None = None,
) -> Placement:
    """Fill every slot so that the load is spread evenly and few experts change rank.

    `loads` is [layer, expert], or a window [sample, layer, expert] whose samples are each to be balanced. A layer
    without load keeps its experts. Work on a layer stops once its hottest rank is within `balance` times the mean;
    some loads allow no such placement, so read `Placement.balance` for what was reached.

    `leaving` and `dead` name ranks of `previous`; if more must go, the highest do. Those that stay are
    renumbered in order, and joiners come last. `nodes` is a count of equal nodes, or the node of each new
    rank. The experts form `groups` consecutive groups, each kept on one node if equal nodes can share the
    groups evenly.

    `max_moved` caps the share of all slots that is filled from another rank. With `survive` "rank" or "node", the
    loss of any one leaves a copy of every expert. By default it is as for `previous`; "nothing" gives that up.
    """
    checked = read_loads(loads) if previous is None else instance("previous", previous, Placement).expert_loads(loads)
    _, layers, experts = checked.shape
    ranks, width = check_size(experts, ranks, slots_per_rank)
    if experts % whole("groups", groups, 1, experts):
        fits = nearest(groups, (n for n in range(1, experts + 1) if experts % n == 0))
        raise PlanError(f"groups={groups} does not divide {experts} experts", f"use {fits}", field="groups")
    balance = read_real("balance", balance, 1, MAX_RANKS, "a ratio of loads, like 1.02")
    share = None if max_moved is None else read_real("max_moved", max_moved, 0, 1, "a share of the slots, like 0.3")

    dead = items("dead", dead, MAX_RANKS)
    if previous is None:
        _refuse_without_previous(items("leaving", leaving, MAX_RANKS), dead, share)
        old = np.full((layers, ranks, 1), EMPTY)
    else:
        _, staying = roster(previous.ranks, ranks, leaving, dead)
        old = np.full((layers, ranks, previous.slots_per_rank), EMPTY)
        old[:, : len(staying)] = previous.slots[:, staying]
        nodes = _inherit(previous.nodes, staying, ranks) if nodes is None else nodes
    nodes = read_nodes(nodes, ranks)

    if survive is None:
        survive = "nothing" if previous is None else previous.survive
        if dead:  # The loss has come. Those that are left must serve, whether or not they can survive another.
            survive = greatest_loss(survive, experts, nodes, width)
    if not has_room(one_of("survive", survive, LOSSES), experts, nodes, width):
        raise no_room(survive, experts, nodes, width)

    rules = Rules(experts, width, nodes, groups if _keeps_groups(groups, nodes, survive) else 1, balance, survive)
    budget = None if share is None else math.floor(share * layers * ranks * width + 1e-6)
    placement = Placement(arrange(Window.of(checked).pooled(), old, rules, budget), nodes, survive=survive)
    if budget is not None and (moves := int(moved(placement.slots, old).sum())) > budget:
        raise _cap_too_low(placement, moves, max_moved)
    return placement


def check_size(experts: int, ranks: int, slots_per_rank: int) -> tuple[int, int]:
    """The last two, if they hold the experts."""
    ranks = whole("ranks", ranks, 1, MAX_RANKS)
    width = whole("slots_per_rank", slots_per_rank, 1, MAX_SLOTS_PER_RANK)
    if ranks * width < experts:
        raise PlanError(
            f"ranks={ranks} with slots_per_rank={width} cannot hold {experts} experts",
            f"the minimum is {min_ranks(experts, width)} ranks, or {min_ranks(experts, ranks)} slots a rank",
            field="ranks",
        )
    whole("ranks * slots_per_rank", ranks * width, 1, MAX_SLOTS)
    whole("ranks * experts", ranks * experts, 1, MAX_TABLE)
    return ranks, width


def _refuse_without_previous(leaving: Sequence[int], dead: Sequence[int], max_moved: float | None) -> None:
    if leaving or dead:
        raise PlanError(
            f"leaving={brief(leaving)} and dead={brief(dead)} name old ranks", "pass previous= too", field="leaving"
        )
    if max_moved is not None:
        raise PlanError(f"max_moved={max_moved} has nothing to move from", "pass previous= too", field="max_moved")


def _keeps_groups(groups: int, nodes: tuple[int, ...], survive: str) -> bool:
    """A group that is on one node is lost with it, and so it is with a rank that is alone on its node."""
    lost_with_node = survive == "node" or (survive == "rank" and len(set(nodes)) == len(nodes))
    return can_share(groups, nodes) and not lost_with_node


def _cap_too_low(closest: Placement, moves: int, max_moved: object) -> CapTooLow:
    total = closest.slots.size
    error = CapTooLow(
        f"max_moved={max_moved} is too low: {moves:,} of {total:,} slots must be filled from another rank",
        f"use {ceil_div(moves * 1000, total) / 1000} or more",
        field="max_moved",
    )
    error.closest = closest
    return error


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
