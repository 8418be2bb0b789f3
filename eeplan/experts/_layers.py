"""Files differ on whether a dense layer has a row. These go between the two forms."""

from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.errors import PlanError
from eeplan.experts._placement import Placement


class Layers(NamedTuple):
    """A model's count of layers, and those of them that have experts."""

    total: int
    routed: tuple[int, ...]

    def rows(self, name: str, count: int) -> Ints:
        """Which of a file's `count` rows are layers with experts."""
        if count == len(self.routed):
            return np.arange(count)
        if count == self.total:
            return np.array(self.routed)
        raise PlanError(
            f"{name} has {count} layers, and the model {self.total}, of which {len(self.routed)} have experts",
            "pass files of this model, with all pipeline stages",
            field=name,
        )

    def without_dense(self, placement: Placement) -> Placement:
        return Placement(placement.slots[self.rows("previous", placement.layers)], placement.nodes)

    def with_dense(self, placement: Placement, previous: Placement) -> Placement:
        """A row for every layer. A dense one stays as in `previous`, if that has one of the same size."""
        shape = self.total, placement.ranks, placement.slots_per_rank
        slots = (previous if previous.slots.shape == shape else in_order(placement.experts, *shape)).slots.copy()
        slots[list(self.routed)] = placement.slots
        return Placement(slots, placement.nodes)


def in_order(experts: int, layers: int, ranks: int, width: int) -> Placement:
    """What vLLM and SGLang start from: the experts by number, and the first ones again in the spare slots."""
    return Placement(np.broadcast_to(np.arange(ranks * width).reshape(ranks, width) % experts, (layers, ranks, width)))
