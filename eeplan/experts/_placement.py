"""The placement value, and the inputs that both planners read: loads, nodes and who stays."""

import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import MAX_RANKS, Ints, Value, frozen, items, whole
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Floats = NDArray[np.float64]

EMPTY = -1


def _array(name: str, value: Any, kinds: str, axes: tuple[str, ...], what: str) -> NDArray[Any]:
    wanted = f"pass {what} shaped [{', '.join(axes)}]"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PlanError(f"{name}={reprlib.repr(value)} is not an array", wanted, field=name) from error
    if array.ndim != len(axes) or not array.size or array.dtype.kind not in kinds:
        raise PlanError(f"{name}={reprlib.repr(value)} has shape {array.shape} of {array.dtype}", wanted, field=name)
    return array


def read_loads(value: ArrayLike) -> Floats:
    """Checked `loads[layer, expert]`."""
    loads = _array("loads", value, "iuf", ("layer", "expert"), "numbers").astype(np.float64, order="C")
    bad = ~(np.isfinite(loads) & (loads >= 0))
    if bad.any():
        layer, expert = np.argwhere(bad)[0]
        raise PlanError(
            f"loads[{layer}, {expert}]={loads[layer, expert]}", "use a finite load, 0 or more", field="loads"
        )
    return loads


def shares(loads: Floats) -> Floats:
    """Each row scaled to sum to 1. A row with no load counts as even."""
    top = loads.max(axis=1, keepdims=True)
    scaled = np.divide(loads, top, out=np.ones_like(loads), where=top > 0)
    return np.asarray(scaled / scaled.sum(axis=1, keepdims=True))


def tally(slots: Ints, experts: int) -> Ints:
    """How many of each row's slots hold each expert: [row, expert]."""
    rows = len(slots)
    keys = slots.reshape(rows, -1) + 1 + np.arange(rows)[:, None] * (experts + 1)
    return np.bincount(keys.ravel(), minlength=rows * (experts + 1)).reshape(rows, -1)[:, 1:]


def lookup(table: NDArray[Any], slots: Ints) -> NDArray[Any]:
    """`table[row, expert]` for each of `slots[row, rank, slot]`, and 0 for an empty slot."""
    return np.where(slots == EMPTY, 0, table[np.arange(len(slots))[:, None, None], slots])


def slot_loads(loads: Floats, slots: Ints) -> Floats:
    """The load of each slot, where replicas share their expert's load evenly."""
    return lookup(loads / np.maximum(tally(slots, loads.shape[1]), 1), slots)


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
        raise PlanError(
            f"nodes={reprlib.repr(listed)} has {len(listed)} entries", f"list {ranks}, one a rank", field="nodes"
        )
    return listed


def roster(before: int, after: int, leaving: Iterable[int], dead: Iterable[int]) -> tuple[list[int], list[int]]:
    """The old ranks that are alive, and those of them that stay."""
    lost, going = set(_wholes("dead", dead, before - 1)), set(_wholes("leaving", leaving, before - 1))
    alive = [rank for rank in range(before) if rank not in lost]
    return alive, [rank for rank in alive if rank not in going][:after]


def _read_slots(value: ArrayLike) -> Ints:
    slots = _array("slots", value, "iu", ("layer", "rank", "slot"), "expert numbers")
    whole("ranks", slots.shape[1], 1, MAX_RANKS)
    low, high = int(slots.min()), int(slots.max())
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

    Every layer holds every expert at least once.
    """

    slots: Ints = attrs.field(converter=_read_slots, eq=lambda a: (a.shape, a.tobytes()))
    nodes: tuple[int, ...] = attrs.field(
        default=None,
        converter=attrs.Converter(_read_own_nodes, takes_self=True),  # type: ignore[misc]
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

    def rank_loads(self, loads: ArrayLike) -> Floats:
        """The load on each rank, [layer, rank], if replicas share their expert's load evenly."""
        return np.asarray(slot_loads(self._own(loads), self.slots).sum(axis=2))

    def balance(self, loads: ArrayLike) -> float:
        """The hottest rank's load over the mean, in the worst layer that has any load. 1.0 is perfect."""
        checked = self._own(loads)
        busy = self.rank_loads(shares(checked))[checked.any(axis=1)]
        return max(1.0, float(busy.max(initial=0)) * self.ranks)

    def records(self, loads: ArrayLike | None = None) -> list[Record]:
        """One row a slot. Given `loads`, each row also has the slot's load."""
        rows: list[Record] = [
            {"layer": layer, "rank": rank, "node": self.nodes[rank], "slot": slot, "expert": int(expert)}
            for (layer, rank, slot), expert in np.ndenumerate(self.slots)
        ]
        if loads is not None:
            for row, load in zip(rows, slot_loads(self._own(loads), self.slots).flat, strict=True):
                row["load"] = float(load)
        return rows

    def figure(self, loads: ArrayLike | None = None, *, layer: int = 0) -> "Figure":
        """Who holds what in `layer`, and the replicas in all. Given `loads`, also each expert's and rank's load."""
        from eeplan.experts._picture import of_placement

        return of_placement(self, loads, layer)

    def _own(self, loads: ArrayLike) -> Floats:
        checked, shape = read_loads(loads), (self.layers, self.experts)
        if checked.shape != shape:
            raise PlanError(
                f"loads has shape {checked.shape}", f"this placement's [layer, expert] is {shape}", field="loads"
            )
        return checked

    def _headline(self) -> str:
        layers, ranks, slots = self.slots.shape
        return f"{layers} layers x {self.experts} experts on {ranks} ranks x {slots} slots"

    def __repr__(self) -> str:
        return f"<Placement: {self._headline()}>"
