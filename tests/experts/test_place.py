import copy
import pickle

import numpy as np
import pytest

from benchmarks.experts import CASES, crossing, zipf_loads
from eeplan import PlanError, experts
from eeplan.experts import Placement, _arrange, place

LOADS = np.random.default_rng(0).lognormal(0, 0.7, (3, 32))


def balance(placement, loads):
    """The worst layer's max/mean, computed apart from the library."""
    worst = 0
    for slots, load in zip(placement.slots, loads, strict=True):
        by_rank = (load / np.bincount(slots.ravel()))[slots].sum(axis=1)
        worst = max(worst, by_rank.max() / by_rank.mean())
    return worst


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("exponent", [0.5, 1.0])
@pytest.mark.parametrize(("before", "after", "drift", "most"), [case[:4] for case in CASES])
def test_every_layer_is_balanced_and_few_slots_cross_ranks(before, after, drift, most, exponent, seed):
    loads, later = zipf_loads(exponent, drift, seed)
    old = place(loads, ranks=before, slots_per_rank=9)
    new = place(later, ranks=after, slots_per_rank=9, previous=old)
    assert max(balance(old, loads), balance(new, later)) <= 1.02
    assert new.balance(later) == pytest.approx(balance(new, later))
    assert crossing(old, new) <= most


def test_balance_survives_a_long_run_of_resizes_and_drifts():
    loads = zipf_loads(1.0, 0, 0)[0][:6]
    rng, old = np.random.default_rng(1), place(loads, 32, 9)
    for ranks in [48, 48, 32, 36, 36, 40, 33, 64, 32, 32] * 2:
        later = loads * rng.lognormal(0, 0.2, loads.shape)
        new = place(later, ranks, 9, previous=old)
        assert balance(new, later) <= 1.02
        assert crossing(old, new) < 0.3 + max(0, 1 - old.ranks / ranks)
        old = new


def test_a_balanced_placement_is_left_alone():
    old = place(LOADS, 4, 10)
    assert place(LOADS * 7, 4, 10, previous=old) == old


def test_a_balance_out_of_reach_causes_no_churn():
    old = Placement([[[0, 1], [2, 3]]])
    assert place([[1000, 2, 1, 1]], 2, 2, previous=old) == old
    assert place([[1000, 200, 1, 1]], 2, 2, previous=old) != old


def test_replicas_follow_the_load():
    assert place([[90, 5, 5]], 3, 2).replicas[0, 0] == 3
    old = Placement([[[0, 1], [0, 2], [0, 3]]])
    assert place([[1, 1, 1, 90]], 3, 2, previous=old).replicas.tolist() == [[1, 1, 1, 3]]


def test_a_shrink_below_the_minimum_is_refused_and_names_it():
    old = place(np.ones((1, 128)), 2, 64)
    with pytest.raises(PlanError, match="minimum is 2 ranks"):
        place(np.ones((1, 128)), 1, 64, previous=old)


def test_one_engine_of_tp4_is_enough_if_it_has_the_slots():
    loads = np.ones((1, 128))
    assert place(loads, 4, 32, previous=place(loads, 8, 32)).replicas.min() == 1
    assert experts.min_ranks(128, 32, multiple_of=4) == 4
    assert (experts.min_ranks(256, 9), experts.min_ranks(256, 9, multiple_of=8)) == (29, 32)


@pytest.mark.parametrize(
    ("gone", "stay"),
    [({}, [0, 1, 2]), ({"leaving": [0]}, [1, 2, 3]), ({"dead": [1]}, [0, 2, 3]), ({"dead": {0}}, [1, 2, 3])],
)
def test_those_who_stay_are_renumbered_in_order(gone, stay):
    old = Placement([[[0, 1], [2, 3], [4, 5], [0, 2]]], nodes=(0, 0, 1, 1))
    new = place(np.ones((1, 6)), 3, 2, previous=old, **gone)
    assert new.nodes == tuple(old.nodes[rank] for rank in stay)
    assert (new.slots == old.slots[:, stay]).sum() == len(np.unique(old.slots[:, stay]))


def homes(placement, groups):
    """[layer][group] -> the nodes that hold any of the group."""
    nodes, size = np.array(placement.nodes), placement.experts // groups
    return [[set(nodes[(s // size == g).any(axis=1)]) for g in range(groups)] for s in placement.slots]


@pytest.mark.parametrize("nodes", [4, [0, 1, 2, 3] * 8])
def test_a_group_stays_on_its_node_through_a_drift(nodes):
    loads, later = (array[:8] for array in zipf_loads(0.5, 0.02, 0))
    old = place(loads, 32, 9, nodes=nodes, groups=8)
    new = place(later, 32, 9, previous=old, groups=8)
    assert {len(home) for layer in homes(old, 8) for home in layer} == {1}
    assert homes(new, 8) == homes(old, 8)
    assert crossing(old, new) < 0.1
    by_node = new.rank_loads(later)[:, np.argsort(new.nodes)].reshape(8, 4, 8)
    assert (by_node.max(axis=2) / by_node.mean(axis=2)).max() <= 1.02


def test_groups_spread_to_new_nodes_and_half_of_them_stay():
    loads = np.ones((2, 64))
    old = place(loads, 4, 16, nodes=2, groups=8)
    new = place(loads, 8, 16, previous=old, nodes=4, groups=8)
    for before, after in zip(homes(old, 8), homes(new, 8), strict=True):
        assert {len(home) for home in after} == {1}
        assert sum(a == b for a, b in zip(before, after, strict=True)) == 4


@pytest.mark.parametrize("nodes", [3, [0, 0, 0, 0, 1, 1]])
def test_groups_that_nodes_cannot_share_evenly_are_ignored(nodes):
    assert (place(LOADS, 6, 6, nodes=nodes, groups=4).slots == place(LOADS, 6, 6).slots).all()


def test_batching_layers_changes_nothing(monkeypatch):
    together = place(LOADS, 6, 8, previous=place(LOADS, 4, 8))
    monkeypatch.setattr(_arrange, "BATCH", 1)
    assert place(LOADS, 6, 8, previous=place(LOADS, 4, 8)) == together


@pytest.mark.parametrize("scale", [0, 5e-324, 1e308])
def test_extreme_loads_are_only_ratios(scale):
    loads = np.full((1, 8), scale)
    assert place(loads, 4, 3) == place(np.ones((1, 8)), 4, 3)
    assert place(loads, 4, 2).balance(loads) == 1


def test_a_placement_is_a_value():
    placement = place(LOADS, 4, 9, nodes=2)
    twins = [Placement(placement.slots.tolist(), [0, 0, 1, 1]), copy.deepcopy(placement)]
    for twin in (*twins, pickle.loads(pickle.dumps(placement))):
        assert twin == placement and hash(twin) == hash(placement)
        assert not twin.slots.flags.writeable
    assert Placement(placement.slots) != placement


def test_records_carry_each_slots_share_of_the_load():
    placement = Placement([[[0, 1], [0, -1]]], nodes=2)
    assert [row["load"] for row in placement.records([[6, 1]])] == [3, 1, 3, 0]
    assert placement.records()[2] == {"layer": 0, "rank": 1, "node": 1, "slot": 0, "expert": 0}
    assert placement.rank_loads([[6, 1]]).tolist() == [[4, 3]]
    assert "2 experts on 2 ranks" in str(placement)


OLD = place(LOADS, 4, 9, nodes=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loads": None}, "loads=None"),
        ({"loads": [1, 2]}, "layer, expert"),
        ({"loads": [[1, 2], [3]]}, "not an array"),
        ({"loads": [["1"]]}, "pass numbers"),
        ({"loads": [[]]}, "shape"),
        ({"loads": [[1, float("nan")]]}, r"loads\[0, 1\]=nan"),
        ({"loads": [[float("inf")]]}, "finite"),
        ({"loads": [[-1]]}, "0 or more"),
        ({"ranks": 0}, "ranks=0"),
        ({"ranks": 4.0}, "ranks=4.0"),
        ({"ranks": 10**12}, "limit"),
        ({"slots_per_rank": 10**12}, "limit"),
        ({"slots_per_rank": True}, "slots_per_rank"),
        ({"groups": 5}, "use 4 or 8"),
        ({"groups": 0}, "groups=0"),
        ({"balance": 0.9}, "balance=0.9"),
        ({"balance": float("nan")}, "balance=nan"),
        ({"balance": "1"}, "balance="),
        ({"loads": np.ones((1, 1, 1, 1))}, "sample, layer, expert"),
        ({"loads": [[[1, 1]], [[1, -1]]]}, r"loads\[1, 0, 1\]=-1"),
        ({"survive": "host"}, "node, rank, nothing"),
        ({"survive": True}, "survive=True"),
        ({"max_moved": 0.1}, "previous="),
        ({"previous": OLD, "max_moved": 30}, "like 0.3"),
        ({"previous": OLD, "max_moved": float("nan")}, "max_moved=nan"),
        ({"previous": OLD, "max_moved": 10**400}, "max_moved="),
        ({"nodes": 3}, "does not divide"),
        ({"nodes": [0, 1]}, "list 4"),
        ({"nodes": "abcd"}, "not a list"),
        ({"nodes": [0, 0, 1, 1.0]}, r"nodes\[3\]"),
        ({"dead": [1]}, "previous="),
        ({"leaving": 1}, "leaving=1"),
        ({"previous": OLD.slots}, "pass a Placement"),
        ({"previous": OLD, "loads": LOADS[:2]}, r"\(3, 32\)"),
        ({"previous": OLD, "dead": [4]}, "3 or less"),
        ({"previous": OLD, "leaving": None}, "leaving=None"),
        ({"previous": OLD, "ranks": 6}, "spans 2 nodes"),
    ],
)
def test_bad_requests_are_refused(change, message):
    with pytest.raises(PlanError, match=message):
        place(**{"loads": LOADS, "ranks": 4, "slots_per_rank": 9, **change})


@pytest.mark.parametrize(
    "slots", [None, [[0]], [[[0.0]]], [[[-1]]], [[[0, -2]]], [[[0, 10**15]]], [[[0, 1]], [[1, 1]]]]
)
def test_bad_stored_slots_are_refused(slots):
    with pytest.raises(PlanError, match="slots"):
        Placement(slots)
