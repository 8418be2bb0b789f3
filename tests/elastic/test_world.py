import math

import attrs
import numpy as np
import pytest

from eeplan import PlanError, elastic, experts, step
from eeplan.elastic import Member, Role, World, plan_resize
from eeplan.elastic import protocol as p
from eeplan.elastic._world import plan_regroup

WORLD = World.of(4, hosts=["a", "a", "b", "b"], experts=8, slots_per_rank=4, ports=(5000, 5001))


def test_an_impossible_size_names_the_minimum():
    with pytest.raises(PlanError, match=r"size=1 .* the minimum size is 2"):
        plan_resize(World.of(2, experts=128, slots_per_rank=64), 1)
    assert plan_resize(World.of(2, experts=128, slots_per_rank=32, tp=4), 1).after.size == 1


def test_growing_keeps_ranks_and_seats_joiners_on_free_local_ranks():
    resize = plan_resize(WORLD, 6, hosts=["a", "c"], ports=[5002], address="10.0.0.9")
    assert resize.after.members == (*WORLD.members, Member(4, "a", 2), Member(5, "c", 0))
    assert (resize.after.epoch, resize.after.address, resize.after.ports) == (1, "10.0.0.9", (5002,))
    assert [resize.role(member) for member in resize.bridge] == [Role.EXISTING] * 4 + [Role.NEW] * 2


def test_shrinking_renumbers_ranks_and_the_address_follows_rank_0():
    assert plan_resize(WORLD, 3).after.ids == (0, 1, 2)
    resize = plan_resize(WORLD, 2, leave=[0, 2])
    assert resize.after.members == (Member(1, "a", 1), Member(3, "b", 1))
    assert [row["new_rank"] for row in resize.records()] == [0, 1, None, None]
    assert (resize.role(0), resize.role(1)) == (Role.REMOVING, Role.REMAINING)
    assert plan_resize(WORLD, 2, leave=[0, 2], renumber_local=True).after.members == (Member(1, "a"), Member(3, "b"))
    assert (resize.after.address, plan_resize(WORLD, 2, leave=[0, 1]).after.address) == ("a", "b")


def test_a_replacement_does_not_take_the_device_of_one_that_still_serves():
    resize = plan_resize(WORLD, 4, leave=[3])
    assert (resize.joining, resize.leaving) == ((Member(4, "b", 2),), (Member(3, "b", 1),))


def test_moves_follow_members_with_tp():
    world = World.of(3, hosts=["a", "b", "c"], experts=8, slots_per_rank=2, tp=2)
    loads = np.arange(1.0, 17.0).reshape(2, 8)
    old = experts.place(loads, 6, 2).slots
    planned = plan_resize(world, 2, leave=[0]).plan_moves(old, loads)
    assert (planned.members, planned.new_ranks, planned.reloads) == (tuple(range(6)), (2, 3, 4, 5), ())
    assert planned.new.nodes == (1, 1, 2, 2)
    regroup = plan_regroup(world, [0, 2], 1).plan_moves(old, loads)
    orphans = {(layer, e) for layer in range(2) for e in range(8) if e not in old[layer, [0, 1, 4, 5]]}
    assert regroup.members == (0, 1, 4, 5)
    assert set(regroup.reloads) == orphans != set()
    experts.check(regroup)


def test_the_step_configuration_changes_on_every_rank_at_one_step():
    """32 -> 36 crosses the fused-MC2 guard. Only rank 31 has read the commit when the step runs."""
    world = World.of(32, experts=256, slots_per_rank=9)
    resize = plan_resize(world, 36)
    proposed = p.Ledger.of(world).propose(resize).new

    def after(state, *events):
        for event in events:
            state = elastic.advance(state, event)[0]
        while state.tasks:
            state = elastic.advance(state, p.Finished())[0]
        return state

    def collectives(states):
        config = step.Config(
            device="a3", dp=32, experts=256, top_k=8, fused_mc2=1, max_batched_tokens=64, max_requests=64
        )
        sizes = {state.world.size for state in states if state.can_step}
        return {step.plan_forward(attrs.evolve(config, dp=n), 8, (8,) * n).moe_comm.name for n in sizes}

    states = [after(elastic.Engine(m), p.Observed(p.Ledger.of(world)), p.Observed(proposed)) for m in world.ids]
    states[31] = after(states[31], p.Observed(proposed.commit(resize.after).new))
    assert collectives(states) == {"FUSED_MC2"}
    vote = max(state.vote for state in states)
    assert collectives([after(state, p.Stepped(vote)) for state in states]) == {"MC2"}


@pytest.mark.parametrize(
    ("field", "call"),
    [
        *[("size", lambda bad=bad: plan_resize(WORLD, bad)) for bad in (0, -1, 2.0, None, "3", True, math.nan, 10**9)],
        ("world", lambda: plan_resize(None, 2)),
        ("world", lambda: plan_resize(attrs.evolve(WORLD, members=()), 2)),
        *[("leave", lambda bad=bad: plan_resize(WORLD, 3, leave=bad)) for bad in ([9], [1, 1], [], 1, "1", [0.0])],
        ("leave", lambda: plan_resize(WORLD, 4, leave=[0, 1, 2, 3])),
        *[("hosts", lambda bad=bad: plan_resize(WORLD, 5, hosts=bad)) for bad in ("a", [], ["a", "b"], [1])],
        *[("ports", lambda bad=bad: plan_resize(WORLD, 5, ports=bad)) for bad in ([5001], [0], [70000], 80, None)],
        ("address", lambda: plan_resize(WORLD, 5, address=1)),
        ("renumber_local", lambda: plan_resize(WORLD, 5, renumber_local="no")),
        ("size", lambda: World.of(1, experts=8, slots_per_rank=4)),
        ("tp", lambda: World.of(2, experts=8, slots_per_rank=4, tp=0)),
        ("spare", lambda: World.of(2, experts=8, slots_per_rank=4, spare=0)),
        ("member", lambda: World(members=[Member(0), Member(0)], experts=1, slots_per_rank=1)),
        ("member", lambda: WORLD.rank(7)),
        ("member", lambda: elastic.Engine(-1)),
        *[("step", lambda bad=bad: elastic.Deadlines(step=bad)) for bad in (0, -1, math.nan, math.inf, None, "1")],
        ("state", lambda: elastic.advance(None, p.Started())),
        ("event", lambda: elastic.advance(elastic.Engine(0), p.Lost(0))),
        ("event", lambda: elastic.advance(elastic.Coordinator(), "tick")),
        ("status", lambda: elastic.advance(elastic.Coordinator(), p.Requested(plan_resize(WORLD, 3)))),
        ("status", lambda: elastic.advance(elastic.Coordinator(), p.Decided(True))),
    ],
)
def test_bad_input_names_its_field(field, call):
    with pytest.raises(PlanError, match=f"^{field}"):
        call()
