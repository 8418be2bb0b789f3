"""What one rank holds, and whether a leg lies inside it."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from eeplan._values import brief, of_type, one_of, whole
from eeplan.errors import PlanError
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Memory
from eeplan.layout import Layout, Shard
from eeplan.model import Model
from eeplan.views import format_ranges

Side = Literal["src", "dst"]


@attrs.frozen(cache_hash=True)
class Holding:
    """A rank's cache as plain numbers."""

    model: Model = attrs.field(validator=of_type(Model))
    layout: Layout = attrs.field(validator=of_type(Layout))
    rank: int
    memory: Memory = attrs.field(validator=of_type(Memory))

    def __attrs_post_init__(self) -> None:
        whole("rank", self.rank, 0, self.layout.ranks - 1)

    @functools.cached_property
    def shards(self) -> dict[str, Shard]:
        return {group: shards[self.rank] for group, shards in self.layout.shards(self.model).items()}

    @functools.cached_property
    def _slots(self) -> dict[tuple[str, int], int]:
        """How many slots each layer has."""
        return {
            key: min(buffer.blocks * buffer.block_size for buffer in buffers)
            for key, buffers in self.memory._by_layer.items()
        }

    def check(self, leg: Leg, side: Side) -> None:
        """Refuse a leg whose `side` lies outside this cache."""
        one_of("side", side, ("src", "dst"))
        rank = leg.src if side == "src" else leg.dst
        shard = self.shards.get(leg.group)
        if rank != self.rank or not shard or not _is_within(leg.heads, shard.heads):
            raise PlanError(
                f"{leg} does not have this cache (rank {self.rank} of {self.layout}) as its {side}", "pass that rank's"
            )
        if missing := [layer for layer in leg.layers if (leg.group, layer) not in self._slots]:
            raise PlanError(f"{leg} needs layers {format_ranges(missing)}, which this cache lacks", "add their tensors")
        if leg.cell_bytes != self.model.group(leg.group).cell_bytes:
            raise PlanError(
                f"{leg} was planned for another model or dtype", "use one Model for the routes and the cache"
            )
        room = min(self._slots[leg.group, layer] for layer in leg.layers)
        slots = leg.src_slots if side == "src" else leg.dst_slots
        for slot in (int(slots.min()), int((slots + leg.lengths).max()) - 1):
            if not 0 <= slot < room:
                size = shard.share.block_size
                raise PlanError(
                    f"{side}_blocks names block {slot // size}, but rank {rank} has {room // size}",
                    "use ids below that",
                )


def _is_within(inner: range, outer: range) -> bool:
    return outer.start <= inner.start < inner.stop <= outer.stop


def difference(name: str, left: Any, right: Any) -> tuple[str, str, str] | None:
    """The innermost field in which two values first differ, and what each has there. None if they are equal."""
    if left is right or left == right:
        return None
    for suffix, left_part, right_part in _paired_parts(left, right):
        if found := difference(name + suffix, left_part, right_part):
            return found
    return name, brief(left), brief(right)


def _paired_parts(left: Any, right: Any) -> Iterator[tuple[str, Any, Any]]:
    """The fields or items of two values of one shape, each with the way to write it after the value's name."""
    if type(left) is type(right) and attrs.has(type(left)):
        for field in attrs.fields(type(left)):
            if field.eq:
                yield f".{field.name}", getattr(left, field.name), getattr(right, field.name)
    elif type(left) is type(right) is tuple and len(left) == len(right):
        for index, (left_item, right_item) in enumerate(zip(left, right, strict=True)):
            yield f"[{index}]", left_item, right_item
