"""Placing for a server that is running. It must get a placement, so limits that cannot be met give way, with a note."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from numpy.typing import ArrayLike

from eeplan._values import brief
from eeplan.errors import PlanError
from eeplan.experts._loads import read_loads
from eeplan.experts._place import CapTooLow, place
from eeplan.experts._placement import Placement, read_nodes
from eeplan.experts._survival import greatest_loss, no_room


class Limits(NamedTuple):
    max_moved: float | None = None
    survive: str = "nothing"


def parse_share(name: str, text: str) -> float:
    """'0.3' or '30%'."""
    text = text.strip()
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
        if 0 <= share <= 1:
            return share
    raise PlanError(f"{name}={brief(text)} is not a share of the slots", "write 30% or 0.3", field=name)


def place_within(
    limits: Limits,
    loads: ArrayLike,
    ranks: int,
    width: int,
    *,
    previous: Placement | None,
    nodes: int | Iterable[int],
    groups: int,
) -> tuple[Placement, list[PlanError]]:
    """What `place` gives, or else the closest that it can give and the refusals that were set aside."""
    loads = read_loads(loads) if previous is None else previous.expert_loads(loads)
    nodes = read_nodes(nodes, ranks)
    survive = greatest_loss(limits.survive, loads.shape[2], nodes, width)
    unmet = [] if survive == limits.survive else [no_room(limits.survive, loads.shape[2], nodes, width)]
    max_moved = None if previous is None else limits.max_moved
    try:
        placement = place(
            loads, ranks, width, previous=previous, nodes=nodes, groups=groups, max_moved=max_moved, survive=survive
        )
    except CapTooLow as error:
        return error.closest, [*unmet, error]
    return placement, unmet
