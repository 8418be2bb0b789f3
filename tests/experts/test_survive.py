import copy
import pickle

import numpy as np
import pytest

from benchmarks.experts import crossing, zipf_loads
from eeplan import PlanError, elastic, serialize
from eeplan.elastic._world import plan_regroup
from eeplan.experts import Placement, check, place, plan_moves

LOADS = np.random.default_rng(0).lognormal(0, 0.7, (3, 32))
SAFE = place(LOADS, 8, 8, nodes=4, survive="node")


def reloads(placement, lost_together):
    """The most experts that any one loss takes with it, over all layers."""
    everything = placement.layers * placement.experts
    left = [placement.slots[:, np.array(lost_together) != lost] for lost in set(lost_together)]
    return max(everything - sum(len(np.unique(layer)) for layer in slots) for slots in left)


def test_a_lost_node_of_four_takes_no_expert_and_recovery_reads_no_checkpoint():
    loads = np.random.default_rng(1).lognormal(0, 0.7, (3, 256))
    plain, safe = (place(loads, 32, 16, nodes=4, survive=loss) for loss in (None, "node"))
    assert reloads(plain, plain.nodes) > 30 and not plain.survives("node")
    assert reloads(safe, safe.nodes) == 0 and safe.survives("node") and safe.balance(loads) <= 1.02
    for node in range(4):
        dead = range(8 * node, 8 * node + 8)
        plan = plan_moves(safe, place(loads, 24, 16, previous=safe, dead=dead), dead=dead)
        check(plan)
        assert plan.reloads == () and plan.new.survive == "nothing"


def test_a_rank_is_survived_with_groups_on_their_nodes():
    placement = place(LOADS, 8, 8, nodes=2, groups=4, survive="rank")
    assert reloads(placement, range(8)) == 0 and placement.survives("rank") and not placement.survives("node")
    assert {len(set(node // 8)) for node in placement.slots.reshape(6, -1)} == {2}


def test_surviving_a_node_comes_before_groups():
    assert place(LOADS, 8, 8, nodes=4, groups=4, survive="node") == SAFE


@pytest.mark.parametrize("nodes", [[0] * 4 + [1] * 2 + [2] * 2, [0] * 6 + [1] * 4, [7, 3] * 5])
def test_nodes_may_differ_in_size(nodes):
    assert reloads(place(LOADS**3, len(nodes), 8, nodes=nodes, survive="node"), nodes) == 0


def test_many_ranks_survive_too():
    loads = zipf_loads(0.5, 0, 0)[0][:2]
    placement = place(loads, 256, 3, nodes=2, survive="node")
    assert reloads(placement, placement.nodes) == 0 and placement.balance(loads) <= 1.02


@pytest.mark.parametrize(
    ("ranks", "nodes", "loss", "message", "enough"),
    [
        (8, 4, "node", "the minimum is 8 slots a rank, 64 in all", 8),
        (9, 1, "rank", "the minimum is 8 slots a rank, 72 in all", 8),
        (10, [0] * 8 + [1] * 2, "node", "the minimum is 16 slots a rank, 160 in all", 16),
    ],
)
def test_too_few_slots_are_refused_with_the_number_needed(ranks, nodes, loss, message, enough):
    with pytest.raises(PlanError, match=message):
        place(LOADS, ranks, enough - 1, nodes=nodes, survive=loss)
    assert place(LOADS, ranks, enough, nodes=nodes, survive=loss).survives(loss)


def test_one_node_cannot_be_survived():
    with pytest.raises(PlanError, match="only one node; use nodes=2 or more"):
        place(LOADS, 8, 32, survive="node")


@pytest.mark.parametrize("window", [LOADS[::-1], np.array([LOADS, LOADS[::-1]]), LOADS * 0])
@pytest.mark.parametrize("cap", [None, 0.4])
def test_each_successor_keeps_the_property(window, cap):
    old = SAFE
    for ranks, gone in ((8, {}), (12, {}), (10, {"leaving": [0, 1]}), (8, {"dead": [2, 3]})):
        new = place(window, ranks, 8, previous=old, nodes=ranks // 2, max_moved=cap, **gone)
        assert reloads(new, new.nodes) == 0 and new.survive == "node"
        assert crossing(old, new) < 0.5 or gone
        old = new


def test_a_planned_shrink_that_would_end_it_is_refused_unless_it_is_given_up():
    with pytest.raises(PlanError, match="minimum is 11 slots"):
        place(LOADS, 6, 8, previous=SAFE)
    assert not place(LOADS, 6, 8, previous=SAFE, survive="nothing").survives("rank")


def test_a_placement_that_happens_to_survive_does_not_bind_the_next():
    even = place(np.ones((1, 4)), 8, 1)
    assert even.survives("rank") and place([[50, 1, 1, 1]], 8, 1, previous=even).replicas.tolist() == [[5, 1, 1, 1]]


def test_the_loss_is_checked_copied_and_stored_but_not_compared():
    for same in (copy.deepcopy(SAFE), pickle.loads(pickle.dumps(SAFE)), serialize.loads(serialize.dumps(SAFE))):
        assert same.survive == "node" and same == Placement(SAFE.slots, SAFE.nodes)
    with pytest.raises(PlanError, match="only one node"):
        Placement(SAFE.slots, survive="node")


class TestResize:
    WORLD = elastic.World.of(4, hosts=list("abcd"), tp=2, experts=32, slots_per_rank=8)

    def test_it_keeps_what_the_slots_survive(self):
        plan = elastic.plan_resize(self.WORLD, 5, hosts=["d"]).plan_moves(SAFE.slots, LOADS**2)
        assert reloads(plan.new, [0, 0, 1, 1, 2, 2, 3, 3, 3, 3]) == 0

    def test_an_engine_is_lost_with_all_its_ranks(self):
        world = elastic.World.of(4, tp=2, experts=32, slots_per_rank=8)
        plan = elastic.plan_resize(world, 5).plan_moves(place(LOADS, 8, 8).slots, LOADS, survive="rank")
        assert reloads(plan.new, np.arange(10) // 2) == 0 and set(plan.new.nodes) == {0}

    def test_only_a_named_loss_refuses_a_shrink(self):
        shrink = elastic.plan_resize(self.WORLD, 3)
        assert shrink.plan_moves(SAFE.slots, LOADS).new.survive == "nothing"
        for loss in ("node", "rank"):
            with pytest.raises(PlanError, match="minimum is 11 slots"):
                shrink.plan_moves(SAFE.slots, LOADS, survive=loss)

    def test_a_regroup_reloads_nothing_and_a_replacement_regains_the_property(self):
        regroup = plan_regroup(self.WORLD, [0, 2, 3], 1)
        plan = regroup.plan_moves(SAFE.slots, LOADS, survive="node")
        assert plan.reloads == ()
        again = elastic.plan_resize(regroup.after, 4, hosts=["e"]).plan_moves(plan.new.slots, LOADS, survive="node")
        assert reloads(again.new, np.arange(8) // 2) == 0
