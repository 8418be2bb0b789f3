"""The experts that each engine of the model really holds, as the real move plans fill its slots."""

import functools
from typing import NamedTuple

import attrs
import numpy as np

from eeplan import experts
from eeplan.elastic._world import Resize, World

Row = tuple[int | None, ...]  # The expert in each slot. None is memory that holds no expert.


class HeldExperts(NamedTuple):
    placement: tuple[Row, ...]  # By rank: where this engine believes the experts to be.
    held: Row


def _as_one_rank_each(world: World) -> World:
    """The model does not look inside an engine."""
    return attrs.evolve(world, tp=1, slots_per_rank=world.slots_per_rank * world.tp)


def first_holdings(world: World) -> list[HeldExperts]:
    world = _as_one_rank_each(world)
    placement = _rows(experts.place(np.ones((1, world.experts)), world.size, world.slots_per_rank))
    return [HeldExperts(placement, row) for row in placement]


@functools.lru_cache(maxsize=4096)
def after_moving(resize: Resize, holdings: tuple[HeldExperts | None, ...]) -> dict[int, HeldExperts]:
    """What each member of the new world has, given what each of `resize.bridge` has.

    As in `eeexec.elastic.Experts`, all plan from the first one's placement. A copy brings what its source really holds.
    """
    first = holdings[0]
    if first is None or len(first.placement) != resize.before.size:
        return {}
    resize = attrs.evolve(resize, before=_as_one_rank_each(resize.before), after=_as_one_rank_each(resize.after))
    plan = resize.plan_moves(np.array([first.placement]), np.ones((1, resize.before.experts)))
    nothing = (None,) * resize.after.slots_per_rank
    before = {rank: holding.held if holding else nothing for rank, holding in zip(plan.members, holdings, strict=False)}
    after = {rank: list(before.get(rank, nothing)) for rank in plan.new_ranks}
    for move in plan.moves:
        if move.src is None or move.src_slot is None:
            after[move.dst][move.dst_slot] = move.expert  # from the checkpoint
        else:
            after[move.dst][move.dst_slot] = before.get(move.src, nothing)[move.src_slot]
    placement = _rows(plan.new)
    ranks = zip(resize.after.ids, plan.new_ranks, strict=True)
    return {member: HeldExperts(placement, tuple(after[rank])) for member, rank in ranks}


def _rows(placement: experts.Placement) -> tuple[Row, ...]:
    return tuple(map(tuple, placement.slots[0].tolist()))
