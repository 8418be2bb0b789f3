import attrs
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from eeplan import PlanError
from eeplan.experts import Placement, check, min_ranks, place, plan_moves
from eeplan.experts._place import CapTooLow

spares = st.none() | st.integers(1, 3)


@st.composite
def sizes(draw, experts):
    slots = draw(st.integers(1, 7))
    return min_ranks(experts, slots) + draw(st.integers(0, 4)), slots


@st.composite
def placements(draw, layers, experts):
    """Any valid placement: with twins on a rank, and with empty slots."""
    ranks, slots = draw(sizes(experts))
    extra = arrays(np.int64, ranks * slots - experts, elements=st.integers(-1, experts - 1))
    rows = [draw(st.permutations([*range(experts), *draw(extra)])) for _ in range(layers)]
    return Placement(np.reshape(rows, (layers, ranks, slots)), draw(arrays(int, ranks, elements=st.integers(0, 2))))


@st.composite
def starts(draw):
    layers, experts = draw(st.integers(1, 3)), draw(st.integers(1, 12))
    loads = draw(arrays(float, (layers, experts), elements=st.floats(0, 1e6) | st.integers(0, 9)))
    old = draw(placements(layers, experts))
    some = st.sets(st.integers(0, old.ranks - 1), max_size=2)
    return loads, old, {"leaving": draw(some), "dead": draw(some)}


@given(starts(), st.data(), spares)
def test_any_resize_is_complete_and_can_be_carried_out(start, data, spare):
    loads, old, gone = start
    ranks, slots = data.draw(sizes(old.experts))
    nodes = data.draw(st.sampled_from([n for n in range(1, ranks + 1) if ranks % n == 0]))
    groups = data.draw(st.sampled_from([n for n in range(1, old.experts + 1) if old.experts % n == 0]))
    new = place(loads, ranks, slots, previous=old, nodes=nodes, groups=groups, **gone)
    assert new.slots.shape == (old.layers, ranks, slots)
    within = old.experts if groups % nodes else old.experts // nodes
    assert new.slots.min() == 0 and new.experts == old.experts
    for layer in new.slots[loads.any(axis=1)]:  # An idle layer stays as it is, rules or no rules.
        assert max(np.bincount(rank).max() for rank in layer) == -(-slots // within)
        if groups % nodes == 0:
            by_node = layer.reshape(nodes, -1) // (old.experts // groups)
            assert sum(len(set(node)) for node in by_node) == groups
    check(plan_moves(old, new, spare=spare, **gone))


@given(starts(), st.data())
def test_the_past_costs_little_balance_and_an_expert_that_stays_keeps_its_slot(start, data):
    loads, old, gone = start
    ranks = min_ranks(old.experts, old.slots_per_rank) + data.draw(st.integers(0, 4))
    new = place(loads, ranks, old.slots_per_rank, previous=old, nodes=1, **gone)
    assert new.balance(loads) <= place(loads, ranks, old.slots_per_rank).balance(loads) * 1.02 + 1e-6
    if old.slots_per_rank <= old.experts:
        assert all(move.src != move.dst for move in plan_moves(old, new, **gone).moves)


@st.composite
def requests(draw):
    """A window, and `place`'s arguments for any resize that may be refused only for what it must survive."""
    _, old, gone = draw(starts())
    shape = draw(st.sampled_from([1, 2, 3, 20])), old.layers, old.experts
    window = np.random.default_rng(draw(st.integers(0, 99))).lognormal(0, draw(st.integers(0, 3)), shape)
    window *= draw(arrays(bool, (*shape[:2], 1), fill=st.booleans()))
    ranks, slots = draw(sizes(old.experts * draw(st.integers(1, 2))))
    nodes = draw(arrays(int, ranks, elements=st.integers(0, 2)) | st.just(np.arange(ranks) % 2))
    groups = draw(st.sampled_from([n for n in range(1, old.experts + 1) if old.experts % n == 0]))
    return window, {"ranks": ranks, "slots_per_rank": slots, "previous": old, "nodes": nodes, "groups": groups}, gone


@given(requests(), st.sampled_from(["rank", "node"]), st.none() | st.floats(0, 1))
def test_a_loss_is_survived_exactly_where_there_is_room(request, loss, cap):
    window, arguments, gone = request
    experts, slots = window.shape[2], arguments["slots_per_rank"]
    lost_together = arguments["nodes"] if loss == "node" else np.arange(arguments["ranks"])
    room = np.minimum(np.bincount(lost_together) * slots, experts).sum() >= 2 * experts
    try:
        new = place(window, **arguments, **gone, survive=loss, max_moved=cap)
    except CapTooLow as error:
        new = error.closest
    except PlanError:
        assert not room
        return
    assert room and new.slots.min() == 0
    for lost in set(lost_together):
        for layer in new.slots:
            assert set(layer[lost_together != lost].ravel()) == set(range(experts))


@given(requests(), st.floats(0, 1))
def test_a_cap_is_kept_or_cannot_be(request, cap):
    window, arguments, gone = request
    old = arguments["previous"]
    try:
        new = place(window, **arguments, **gone, max_moved=cap)
    except CapTooLow as error:
        plan = plan_moves(old, error.closest, **gone)
        assert plan.crossing > cap
        if old.slots_per_rank == plan.new.slots_per_rank:
            staying = old.slots[:, [rank for rank in plan.new_ranks if rank < old.ranks]]
            holes = plan.new.slots[0].size - (staying >= 0).sum(axis=(1, 2))
            missing = [len(set(range(old.experts)) - set(layer.ravel())) for layer in staying]
            assert plan.crossing <= np.maximum(holes, missing).sum() / plan.new.slots.size
    else:
        assert new.slots.min() == 0 and plan_moves(old, new, **gone).crossing <= cap + 1e-6


@given(starts(), st.integers(1, 3))
def test_no_load_moves_nothing(start, samples):
    loads, old, _ = start
    new = place(np.zeros((samples, *loads.shape)), old.ranks, old.slots_per_rank, previous=old)
    assert (new.slots == old.slots)[old.slots >= 0].all()


@given(starts(), st.data(), spares)
def test_moves_join_any_two_placements(start, data, spare):
    _, old, gone = start
    plan = plan_moves(old, data.draw(placements(old.layers, old.experts)), spare=spare, **gone)
    check(plan)
    assert plan.rounds == 1 if spare is None else plan.spare_needed <= spare
    alive = [rank for rank in range(old.ranks) if rank not in gone["dead"]]
    lost = [(n, e) for n in range(old.layers) for e in range(old.experts) if e not in old.slots[n, alive]]
    assert plan.reloads == tuple(lost)
    node = dict(zip(plan.new_ranks, plan.new.nodes, strict=True)) | dict(enumerate(old.nodes))
    for move in plan.moves:
        if any(node[r] == node[move.dst] and move.expert in old.slots[move.layer, r] for r in alive):
            assert node[move.src] == node[move.dst]


@given(starts(), st.data(), spares)
def test_the_checker_misses_no_dropped_move(start, data, spare):
    _, old, gone = start
    plan = plan_moves(old, data.draw(placements(old.layers, old.experts)), spare=spare, **gone)
    assume(plan.moves)
    dropped = data.draw(st.sampled_from(plan.moves))
    with pytest.raises(PlanError):
        check(attrs.evolve(plan, moves=tuple(move for move in plan.moves if move != dropped)))
