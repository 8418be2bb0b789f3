"""Windows, idle layers, loads by slot and the cap on moves."""

import json

import numpy as np
import pytest

from benchmarks.experts import crossing, zipf_loads
from benchmarks.experts_unseen import folds, mean_balance, mixed_workloads
from eeplan import PlanError
from eeplan.experts import Placement, _arrange, _balance, place, plan_moves

RNG = np.random.default_rng(0)
FIRST, MONDAY, TUESDAY = RNG.lognormal(0, 0.6, (3, 3, 64))
OLD = place(FIRST, 8, 9)
WINDOW = np.array([MONDAY, TUESDAY])


def test_each_sample_is_balanced_where_their_sum_would_not_do():
    for previous in (None, OLD):
        for_each, for_sum = (place(loads, 8, 9, previous=previous) for loads in (WINDOW, WINDOW.sum(axis=0)))
        assert max(mean_balance(for_each, day) for day in WINDOW) < 1.03
        assert min(mean_balance(for_sum, day) for day in WINDOW) > 1.1


def test_the_balance_of_a_window_is_the_mean_over_its_busy_samples():
    placement = Placement([[[0], [1]], [[0], [1]]])
    window = [[[3, 1], [0, 0]], [[0, 0], [0, 0]], [[2, 2], [0, 0]]]
    assert placement.balance_by_layer(window).tolist() == [1.25, 1]
    assert placement.balance(window) == 1.25
    assert placement.rank_loads(window).tolist() == [[5, 3], [0, 0]]


def test_a_window_of_one_load_is_that_load():
    window = np.array([MONDAY, 0 * MONDAY, 2 * MONDAY])
    assert (
        place(window, 8, 9, previous=OLD)
        == place(MONDAY[None], 8, 9, previous=OLD)
        == place(MONDAY, 8, 9, previous=OLD)
    )


def test_the_same_window_again_moves_nothing():
    new = place(WINDOW, 8, 9, previous=OLD)
    assert place(WINDOW, 8, 9, previous=new) == new


def test_a_step_with_one_token_does_not_outweigh_the_others():
    lone = np.zeros_like(MONDAY)
    lone[:, 5] = 1
    new = place([MONDAY * 1000, lone, TUESDAY * 1000], 8, 9, previous=OLD)
    assert max(new.balance(day) for day in WINDOW) < 1.06


@pytest.mark.parametrize("order", [np.arange(301) % 2, np.arange(301) > 150], ids=["alternating", "in turn"])
def test_a_long_noisy_window_keeps_its_workloads_apart(order):
    steps = np.random.default_rng(1).poisson(WINDOW[order.astype(int)] * 100)
    new = place(steps, 8, 9, previous=OLD)
    assert max(mean_balance(new, day) for day in WINDOW) < 1.05


def test_steady_traffic_is_not_chased_through_its_noise():
    def steps(seed):
        return np.random.default_rng(seed).poisson(MONDAY * 20, (500, 3, 64))

    settled = place(steps(0), 8, 9, previous=OLD)
    assert place(steps(1), 8, 9, previous=settled) == settled


@pytest.mark.parametrize(("experts", "ranks", "slots"), [(256, 32, 9), (128, 16, 9), (160, 48, 4)])
def test_an_unseen_mix_of_the_same_workloads_is_balanced_too(experts, ranks, slots):
    first, samples = mixed_workloads(2, experts, seed=1)
    old = place(first, ranks, slots)
    window, unseen = next(folds(samples))
    new, for_sum = (place(loads, ranks, slots, previous=old) for loads in (window, window.sum(axis=0)))
    assert mean_balance(new, unseen) - 1 < (mean_balance(for_sum, unseen) - 1) * 0.6
    assert crossing(old, new) < 0.5


def test_unseen_real_loads_meet_the_goals(shared):
    def read(path):
        return np.array(json.loads(path.read_text())["logical_count"])[3::12]

    old = place(read(shared / "loads/prefill_in512.json"), 32, 9)
    decodes = np.array([read(path) for path in sorted(shared.glob("loads/decode*"))])
    results = [(place(window, 32, 9, previous=old), unseen) for window, unseen in folds(decodes)]
    assert np.mean([mean_balance(new, unseen) for new, unseen in results]) <= 1.045
    assert np.mean([crossing(old, new) for new, _ in results]) <= 0.3


@pytest.mark.parametrize("cap", [None, 0.05])
def test_groups_stay_on_their_nodes(cap):
    old = place(FIRST, 8, 9, nodes=2, groups=4)
    new = place(WINDOW, 8, 9, previous=old, groups=4, max_moved=cap)
    assert {len(set(node // 16)) for node in new.slots.reshape(6, -1)} == {2}
    assert new.balance(WINDOW) < old.balance(WINDOW) - 0.1


@pytest.mark.parametrize("options", [{}, {"nodes": 2, "groups": 4}, {"max_moved": 0.5}])
def test_a_dense_layer_and_an_idle_window_move_nothing(options):
    assert (place(WINDOW * 0, 8, 9, previous=OLD, **options).slots == OLD.slots).all()
    new = place(WINDOW * [[1], [0], [1]], 8, 9, previous=OLD, **options)
    assert (new.slots == OLD.slots).all(axis=(1, 2)).tolist() == [False, True, False]


def test_an_idle_resize_moves_only_what_it_must():
    idle = np.zeros_like(FIRST)
    grown = place(idle, 10, 9, previous=OLD)
    assert (grown.slots[:, :8] == OLD.slots).all()
    plan = plan_moves(grown, place(idle, 8, 9, previous=grown, dead=[0, 1]), dead=[0, 1])
    assert plan.moved == len(plan.reloads) > 0


def test_loads_by_slot_are_summed_by_expert():
    placement = Placement([[[0, 1], [2, 0], [-1, 2]]])
    by_slot, by_expert = [[1, 2, 3, 40, 99, 5]], [[41, 2, 8]]
    assert placement.rank_loads(by_slot).tolist() == placement.rank_loads(by_expert).tolist()
    assert place(by_slot, 3, 2, previous=placement) == place(by_expert, 3, 2, previous=placement)


@pytest.mark.parametrize("loads", [MONDAY, WINDOW], ids=["one load", "window"])
def test_each_higher_cap_is_kept_and_buys_balance(loads):
    caps = [0, 0.02, 0.05, 0.1]
    placements = [place(loads, 8, 9, previous=OLD, max_moved=cap) for cap in caps]
    assert placements[0] == OLD
    assert all(cap - 0.01 <= plan_moves(OLD, new).crossing <= cap for cap, new in zip(caps, placements, strict=True))
    assert (np.diff([new.balance(loads) for new in placements]) < 0).all()
    assert place(loads, 8, 9, previous=OLD, max_moved=1) == place(loads, 8, 9, previous=OLD)


def test_one_move_goes_where_a_search_of_all_would_put_it():
    old = Placement([[[0, 1], [2, 3], [4, 1]], [[0, 1], [2, 3], [4, 1]]])
    loads = [[11, 20, 10, 10, 10], [2, 2, 30, 4, 2]]
    options = []
    for layer, rank, slot, expert in np.ndindex(2, 3, 2, 5):
        slots = old.slots.copy()
        slots[layer, rank, slot] = expert
        if len(set(slots[layer].ravel())) == 5:
            options.append(Placement(slots).balance(loads))
    assert place(loads, 3, 2, previous=old, max_moved=1 / 12).balance(loads) == min(options) < old.balance(loads)


def test_a_cap_below_what_must_move_is_refused_with_the_number():
    with pytest.raises(PlanError, match=r"108 of 324 slots must be filled.*use 0.334 or more") as refusal:
        place(FIRST, 12, 9, previous=OLD, max_moved=0.3)
    assert refusal.value.field == "max_moved"
    grown = place(FIRST, 12, 9, previous=OLD, max_moved=0.334)
    assert (grown.slots[:, :8] == OLD.slots).all() and grown.balance(FIRST) < 1.1


def test_batching_layers_changes_nothing(monkeypatch):
    together = place(WINDOW, 8, 9, previous=OLD, max_moved=0.1)
    monkeypatch.setattr(_arrange, "BATCH", 1)
    assert place(WINDOW, 8, 9, previous=OLD, max_moved=0.1) == together


def test_the_loads_are_not_changed():
    window = WINDOW.copy()
    place(window, 8, 9, previous=OLD).balance(window)
    assert (window == WINDOW).all()


def test_one_slot_a_rank_needs_no_search(monkeypatch):
    loads = np.random.default_rng(0).lognormal(0, 1, (2, 384))
    monkeypatch.setattr("eeplan.experts._swaps._SwapSearch.improve", None)
    old = place(loads, 384, 1)
    monkeypatch.setattr(_balance, "_fill_and_swap", None)
    assert place(loads[::-1], 384, 1, previous=old) == old


def test_many_ranks_of_two_slots_grow_to_a_balance_as_good_as_a_fresh_one():
    loads = zipf_loads(0.5, 0, 0)[0][:2]
    old = place(loads, 256, 2)
    new = place(loads, 1024, 2, previous=old)
    assert new.balance(loads) <= 1.02 and crossing(old, new) < 0.85
    assert (new.slots[..., 0] != new.slots[..., 1]).all()
