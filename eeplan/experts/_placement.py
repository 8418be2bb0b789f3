"""The placement value, and the inputs that both planners read: numbers, nodes and who stays."""

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from eeplan._values import MAX_RANKS, Ints, Value, brief, frozen, items, one_of, whole
from eeplan.errors import PlanError
from eeplan.experts._loads import Window, read_array, read_loads, sum_by_expert
from eeplan.experts._slots import EMPTY, Floats, slot_loads, tally
from eeplan.experts._survival import LOSSES, domains_of, survives
from eeplan.views import Drawn, Record
from eeplan.views._shown import picture_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def read_real(name: str, value: Any, low: float, high: float, what: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise PlanError(f"{name}={brief(value)} is not a number from {low} to {high}", f"use {what}", field=name)
    return float(value)


def _wholes(name: str, values: Any, high: int) -> tuple[int, ...]:
    return tuple(whole(f"{name}[{i}]", value, 0, high) for i, value in enumerate(items(name, values, MAX_RANKS)))


def read_nodes(nodes: int | Iterable[int] | None, ranks: int) -> tuple[int, ...]:
    """The node of each rank, from a count of equal nodes or from a list."""
    if not isinstance(nodes, Iterable):
        number = 1 if nodes is None else whole("nodes", nodes, 1)
        if ranks % number:
            raise PlanError(
                f"nodes={number} does not divide ranks={ranks}", "list the node of each rank", field="nodes"
            )
        return tuple(rank * number // ranks for rank in range(ranks))
    listed = _wholes("nodes", nodes, MAX_RANKS)
    if len(listed) != ranks:
        raise PlanError(f"nodes={brief(listed)} has {len(listed)} entries", f"list {ranks}, one a rank", field="nodes")
    return listed


def roster(before: int, after: int, leaving: Iterable[int], dead: Iterable[int]) -> tuple[list[int], list[int]]:
    """The old ranks that are alive, and those of them that stay."""
    lost = set(_wholes("dead", dead, before - 1))
    going = set(_wholes("leaving", leaving, before - 1))
    alive = [rank for rank in range(before) if rank not in lost]
    return alive, [rank for rank in alive if rank not in going][:after]


def _read_slots(value: ArrayLike) -> Ints:
    slots = read_array("slots", value, "iu", (3,), "pass expert numbers shaped [layer, rank, slot]")
    whole("ranks", slots.shape[1], 1, MAX_RANKS)
    low = int(slots.min())
    high = int(slots.max())
    if low < EMPTY or not 0 <= high < slots[0].size:
        raise PlanError(
            f"slots run from {low} to {high}",
            f"number the experts from 0 to at most {slots[0].size - 1}, and mark an empty slot with -1",
            field="slots",
        )
    result: Ints = frozen(slots)
    for layer, expert in np.argwhere(tally(result, high + 1) == 0)[:1]:
        raise PlanError(
            f"slots[{layer}] lacks expert {expert}", f"each layer must hold experts 0 to {high}", field="slots"
        )
    return result


def _read_own_nodes(nodes: int | Iterable[int] | None, placement: Any) -> tuple[int, ...]:
    return read_nodes(nodes, placement.ranks)


@attrs.frozen(repr=False)
class Placement(Value, Drawn):
    """`slots[layer, rank, slot]` is an expert, or -1 if empty; `nodes[rank]` is the rank's node.

    Every layer holds every expert at least once. `survive` is the loss that it was placed for, which `place` keeps
    to in its successors. It is stored, but not compared.
    """

    slots: Ints = attrs.field(converter=_read_slots, eq=lambda a: (a.shape, a.tobytes()))
    nodes: tuple[int, ...] = attrs.field(
        default=None,
        converter=attrs.Converter(_read_own_nodes, takes_self=True),  # type: ignore[misc]
    )
    survive: str = attrs.field(default="nothing", kw_only=True, eq=False)

    def __attrs_post_init__(self) -> None:
        if not self.survives(self.survive):
            raise PlanError(
                f"survive={self.survive!r}, but some expert is on only one {self.survive}",
                "pass survive= to place instead",
                field="survive",
            )

    @property
    def layers(self) -> int:
        return len(self.slots)

    @property
    def ranks(self) -> int:
        return int(self.slots.shape[1])

    @property
    def slots_per_rank(self) -> int:
        return int(self.slots.shape[2])

    @property
    def experts(self) -> int:
        return int(self.slots[0].max()) + 1

    @property
    def replicas(self) -> Ints:
        """How many slots hold each expert: [layer, expert]."""
        return tally(self.slots, self.experts)

    def survives(self, loss: str) -> bool:
        """Whether a copy of every expert is left after the loss of any one "rank", or any one "node"."""
        domains = domains_of(one_of("survive", loss, LOSSES), self.nodes)
        return domains is None or bool(survives(self.slots, self.experts, domains).all())

    def expert_loads(self, loads: ArrayLike) -> Floats:
        """`loads` as a window [sample, layer, expert]. Loads with an entry for each slot are summed by expert.

        With no spare slot the two forms have the same shape, and the loads are taken to be by expert.
        """
        checked = read_loads(loads)
        if checked.shape[1:] == (self.layers, self.experts):
            return checked
        if checked.shape[1:] == (self.layers, self.slots[0].size):
            return sum_by_expert(checked, self.slots)
        raise PlanError(
            f"loads has shape {np.shape(loads)}",
            f"this placement's [layer, expert] is {self.layers, self.experts}",
            field="loads",
        )

    def rank_loads(self, loads: ArrayLike) -> Floats:
        """The load on each rank, [layer, rank], if replicas share their expert's load evenly. A window is summed."""
        return np.asarray(slot_loads(self._total(loads), self.slots).sum(axis=2))

    def balance(self, loads: ArrayLike) -> float:
        """The hottest rank's load over the mean, in the worst layer. 1.0 is perfect.

        For a window, a layer's figure is the mean over its samples.
        """
        return float(self.balance_by_layer(loads).max())

    def balance_by_layer(self, loads: ArrayLike) -> Floats:
        """`balance` of each layer. It is 1.0 in a layer without load."""
        return Window.of(self.expert_loads(loads)).balance(self.slots)

    def records(self, loads: ArrayLike | None = None) -> list[Record]:
        """One row a slot. Given `loads`, each row also has the slot's load."""
        rows: list[Record] = [
            {"layer": layer, "rank": rank, "node": self.nodes[rank], "slot": slot, "expert": int(expert)}
            for (layer, rank, slot), expert in np.ndenumerate(self.slots)
        ]
        if loads is not None:
            for row, load in zip(rows, slot_loads(self._total(loads), self.slots).flat, strict=True):
                row["load"] = float(load)
        return rows

    def figure(self, loads: ArrayLike | None = None, *, layer: int = 0) -> "Figure":
        """Who holds what in `layer`, and the replicas in all. Given `loads`, also each expert's and rank's load."""
        return picture_of(self, loads, layer)

    def _total(self, loads: ArrayLike) -> Floats:
        return np.asarray(self.expert_loads(loads).sum(axis=0))

    def _headline(self) -> str:
        layers, ranks, slots = self.slots.shape
        return f"{layers} layers x {self.experts} experts on {ranks} ranks x {slots} slots"

    def __repr__(self) -> str:
        return f"<Placement: {self._headline()}>"
