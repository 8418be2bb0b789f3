from collections import Counter

import attrs
import numpy as np
import pytest

from benchmarks.experts import zipf_loads
from eeplan import PlanError
from eeplan.experts import Move, Placement, check, place, plan_moves


def checked(old, new, **options):
    plan = plan_moves(old, new, **options)
    check(plan)
    return plan


@pytest.mark.parametrize(("before", "after"), [(32, 48), (36, 32)])
def test_with_enough_memory_everything_moves_while_serving(before, after):
    loads = zipf_loads(1.0, 0, 0)[0][:10]
    old = place(loads, before, 9)
    new = place(loads, after, 9, previous=old)
    plan = checked(old, new)
    assert (plan.rounds, plan.reloads, plan.members) == (1, (), tuple(range(max(before, after))))
    assert all(move.src != move.dst for move in plan.moves)
    assert checked(old, new, spare=plan.spare_needed).rounds == 1
    assert checked(old, new, spare=plan.spare_needed - 1).rounds > 1
    assert checked(old, new, spare=1).spare_needed == 1


@pytest.mark.parametrize(("dead", "orphan"), [(1, 3), (0, 1)])
def test_the_dead_take_no_part_and_their_orphans_reload(dead, orphan):
    old = Placement([[[0, 1], [2, 3], [4, 5], [0, 2]]])
    plan = checked(old, place(np.ones((1, 6)), 3, 2, previous=old, dead=[dead]), dead=[dead])
    assert plan.members == plan.new_ranks == tuple(rank for rank in range(4) if rank != dead)
    assert plan.reloads == ((0, orphan),)


def test_a_leaver_still_sends_and_a_joiner_follows_the_old_ranks():
    plan = checked(Placement([[[0], [1]]]), Placement([[[1], [0]]]), leaving=[0])
    assert (plan.members, plan.new_ranks) == ((0, 1, 2), (1, 2))
    assert plan.moves == (Move(0, 0, src=0, src_slot=0, dst=2, dst_slot=0, round=0, held_until=None),)
    assert plan.records()[0]["dst"] == 2 and "50.0% of slots" in str(plan)


def test_senders_are_spread():
    plan = checked(Placement([[[0]] * 4]), Placement([[[0]] * 12]))
    assert Counter(move.src for move in plan.moves) == {0: 2, 1: 2, 2: 2, 3: 2}


def test_the_only_holder_of_one_expert_is_spared_the_others():
    plan = checked(Placement([[[0, 1], [0, -1]]]), Placement([[[0, 1], [0, -1], [0, 1]]]))
    assert {move.expert: move.src for move in plan.moves} == {0: 1, 1: 0}


def test_the_same_rank_then_the_same_node_is_preferred():
    old = Placement([[[0, 1], [0, 1]]], nodes=[0, 1])
    plan = checked(old, Placement([[[1, 0], [0, 1], [0, 1], [0, 1]]], nodes=[0, 1, 1, 1]))
    assert {(move.dst, move.src) for move in plan.moves} == {(0, 0), (2, 1), (3, 1)}
    assert plan.crossing == 0.5


def test_one_spare_expert_opens_a_cycle_that_passes_each_rank_twice():
    plan = checked(Placement([[[0, 2], [1, 3]]]), Placement([[[3, 1], [0, 2]]]), spare=1)
    assert plan.spare_needed == 1 and plan.rounds > 1


# Ranks 0 and 1 trade experts 0 and 2, and then 1 and 3; rank 2 is dead.
GOOD = plan_moves(Placement([[[0, 1], [2, 3], [0, 1]]]), Placement([[[2, 3], [0, 1]]]), dead=[2], spare=1)


def edit(index, **change):
    moves = list(GOOD.moves)
    moves[index] = attrs.evolve(moves[index], **change)
    return attrs.evolve(GOOD, moves=tuple(moves))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (attrs.evolve(GOOD, moves=GOOD.moves[:-1]), "never receives"),
        (attrs.evolve(GOOD, moves=GOOD.moves * 2), "another move writes"),
        (attrs.evolve(GOOD, new_ranks=(0, 0)), "different members"),
        (attrs.evolve(GOOD, new_ranks=(0, 2)), "different members"),
        (edit(0, expert=3), "new placement lacks"),
        (edit(0, dst_slot=9), "new placement lacks"),
        (edit(0, src_slot=1), "lacks the expert"),
        (edit(0, src_slot=None), "half a source"),
        (edit(1, src=2), "takes no part"),
        (edit(0, src=None, src_slot=None), "a live rank holds"),
        (edit(0, round=-1), "before round 0"),
        (edit(0, held_until=7), "held until"),
        (edit(0, held_until=None), "is serving"),
        (edit(3, held_until=None), "same round overwrites"),
        (edit(3, round=2, held_until=2), "lacks the expert by then"),
        (edit(0, held_until=1), "overfills"),
        (edit(2, round=0), "overfills"),
    ],
)
def test_the_checker_catches_a_broken_plan(broken, message):
    check(GOOD)
    with pytest.raises(PlanError, match=message):
        check(broken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old": None}, "old=None"),
        ({"new": Placement([[[0]]])}, "same model"),
        ({"spare": 0}, "1 or more"),
        ({"spare": 1.5}, "spare=1.5"),
        ({"dead": [3]}, "2 or less"),
        ({"leaving": [-1]}, "leaving"),
    ],
)
def test_bad_requests_are_refused(change, message):
    with pytest.raises(PlanError, match=message):
        plan_moves(**{"old": GOOD.old, "new": GOOD.new, **change})
