"""Replay a move plan on labelled slots. Nothing here comes from the planner but the plan."""

from collections import Counter, defaultdict

import numpy as np

from eeplan._values import instance
from eeplan.errors import PlanError
from eeplan.experts._moves import Move, MovePlan, Slot


def check(plan: MovePlan) -> None:
    """Raise `PlanError` at the first fault, if the plan would not turn `plan.old` into `plan.new` safely."""
    instance("plan", plan, MovePlan)
    members = set(plan.members)
    new_ranks = set(plan.new_ranks)
    if not (len(new_ranks) == len(plan.new_ranks) == plan.new.ranks and new_ranks <= members):
        raise PlanError(f"new_ranks={plan.new_ranks} must name {plan.new.ranks} different members", field="new_ranks")
    memory = {
        (layer, rank, slot): int(expert)
        for (layer, rank, slot), expert in np.ndenumerate(plan.old.slots)
        if rank in members and expert >= 0
    }
    goal = {
        (layer, plan.new_ranks[rank], slot): int(expert)
        for (layer, rank, slot), expert in np.ndenumerate(plan.new.slots)
        if expert >= 0
    }
    survived = {(layer, expert) for (layer, _, _), expert in memory.items()}

    rounds = plan.rounds
    starts = defaultdict(list)
    ends = defaultdict(list)
    written = set()
    for move in plan.moves:
        target = _target(move)
        _require(goal.get(target) == move.expert, move, "writes an expert that the new placement lacks there")
        _require(target not in written, move, "writes a slot that another move writes")
        _require(move.round >= 0, move, "starts before round 0")
        written.add(target)
        starts[move.round].append(move)
        if move.held_until is not None:
            _require(move.round <= move.held_until < rounds, move, "is held until a round it is not in")
            ends[move.held_until].append(move)

    spare: Counter[int] = Counter()
    for number in sorted({*starts, *ends}):
        overwritten = {_target(move) for move in starts[number] if move.held_until is None}
        for move in starts[number]:
            if move.src is None or move.src_slot is None:
                _require(move.src is move.src_slot, move, "has half a source")
                _require((move.layer, move.expert) not in survived, move, "reloads what a live rank holds")
            else:
                source = move.layer, move.src, move.src_slot
                _require(move.src in members, move, "reads from a rank that takes no part")
                _require(memory.get(source) == move.expert, move, "reads a slot that lacks the expert by then")
                _require(source not in overwritten, move, "reads a slot that the same round overwrites")
            if move.held_until is None:
                _require(number > 0 or _target(move) not in memory, move, "overwrites a slot that is serving")
            else:
                spare[move.dst] += 1
                _require(plan.spare is None or spare[move.dst] <= plan.spare, move, "overfills spare memory")
        spare.subtract(move.dst for move in ends[number])
        memory.update({slot: goal[slot] for slot in overwritten.union(map(_target, ends[number]))})

    for (layer, rank, slot), expert in goal.items():
        if memory.get((layer, rank, slot)) != expert:
            raise PlanError(f"layer {layer}, rank {rank}, slot {slot} never receives expert {expert}", field="layer")


def _target(move: Move) -> Slot:
    return move.layer, move.dst, move.dst_slot


def _require(holds: bool, move: Move, fault: str) -> None:
    if not holds:
        raise PlanError(f"{move} {fault}")
