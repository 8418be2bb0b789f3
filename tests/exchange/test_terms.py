"""What both ends work out alone: the terms of a pair, and the parts of a request."""

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan._frozen_map import EMPTY
from eeplan.kv._holding import Holding
from eeplan.kv.exchange._requests import Coverage, assign, unread_senders, written_blocks
from eeplan.kv.exchange._terms import CopyMode, Profile, Terms
from eeplan.testing import requests

MODEL = Model(4, [CacheGroup("kv", range(4), 4, [Part("key", 128), Part("value", 128)])])
MLA = Model(1, [CacheGroup("kv", [0], 1, [Part("latent", 16)])])
LAYOUT = Layout(block_size=64)  # 64 KiB of keys a block
ROUTES = kv.plan_routes(MODEL, LAYOUT, LAYOUT)
LEGS = ROUTES.bind(range(192), [4, 0, 2], [1, 5, 3]).sends(0)


def holding(model=MODEL, layout=LAYOUT, rank=0, blocks=8):
    return Holding(model, layout, rank, kv.Memory.dense(model, layout, rank, blocks))


PROFILE = Profile(transport="nixl", model_id="", holding=holding(), slot_bytes=2**19, min_piece=0, push=False)


def steps(legs=LEGS, **decode):
    return Terms(PROFILE, attrs.evolve(PROFILE, **decode)).steps(legs, "").steps


def test_piece_size_chooses_between_in_place_and_staged():
    assert [step.descriptors().lengths.tolist() for step in steps(min_piece=65_536)] == [[65_536] * 12] * 2
    assert [(step.in_place, step.size) for step in steps(min_piece=65_537)] == [(False, 384 * 1024)] * 4


def test_a_ragged_end_does_not_drag_whole_pages_into_staging():
    legs = ROUTES.bind(range(130), [4, 0, 2], [1, 5, 3]).sends(0)
    assert [(s.in_place, s.size) for s in steps(legs, min_piece=65_536)] == [(True, 2**20), (False, 16_384)]


@pytest.mark.parametrize(("min_piece", "slots"), [(0, 2), (2**30, 1)])
def test_packs_fit_the_smaller_side(min_piece, slots):
    assert max(step.size for step in steps(min_piece=min_piece, slot_bytes=2**17)) == slots * 2**17
    assert max(step.size for step in steps(min_piece=min_piece, slot_bytes=2**14)) == slots * 2**14  # under a page
    assert max(step.size for step in steps(min_piece=min_piece, slot_bytes=2**30)) <= slots * 2**19


def test_a_two_sided_transport_is_always_staged_whatever_the_peer_says():
    terms = Terms(attrs.evolve(PROFILE, min_piece=None), PROFILE)
    assert (terms.mode, Terms(PROFILE, PROFILE).mode) == (CopyMode.TWO_SIDED, CopyMode.READ)
    assert not any(step.in_place for step in terms.steps(LEGS, "").steps)


def test_routes_must_be_between_the_two_layouts():
    with pytest.raises(PlanError, match=r"decode\.block_size: prefill has 64 and decode has 16"):
        Terms(PROFILE, attrs.evolve(PROFILE, holding=holding(layout=Layout()))).check(ROUTES)


def test_written_blocks_include_the_partly_written():
    legs = ROUTES.bind(range(100, 129), [4, 0, 2], [1, 5, 3]).receives(0)
    assert written_blocks(legs, holding()) == {"kv": {5, 3}}


@pytest.mark.parametrize("key", range(4))
def test_each_unread_sender_is_told_once_with_the_last_chunk(key):
    routes = kv.plan_routes(MLA, Layout(tp=8), Layout(tp=2))
    first, last = (routes.bind(t, [0], [0], request=range(9), request_key=key) for t in (range(4), range(4, 9)))
    told = [src for rank in range(2) for src in unread_senders(last, rank)]
    read = {leg.src for rank in range(2) for leg in last.receives(rank)}
    assert sorted([*told, *read]) == list(range(8))
    assert not any(unread_senders(first, rank) for rank in range(2))


def _cells(transfer, rank):
    return {
        (leg.dst, leg.group, layer, head, first + n)
        for leg in transfer.sends(rank)
        for layer in leg.layers
        for head in leg.heads
        for first, length in zip(leg.dst_slots.tolist(), leg.lengths.tolist(), strict=True)
        for n in range(length)
    }


@given(requests(max_tokens=40), st.data())
def test_a_hold_is_covered_exactly_when_every_cell_has_been_read(case, data):
    """Chunks of any tokens and layers, which may overlap and repeat."""
    routes, request = case.routes, case.request
    rank = data.draw(st.integers(0, routes.prefill.ranks - 1))
    all_layers = range(routes.model.layers + routes.model.draft_layers * routes.draft)
    table = {group.name: range(64) for group in routes.model.groups}

    def chunk(tokens, layers=None):
        return routes.bind(tokens, table, table, request=request, layers=layers, request_key=7)

    unread = _cells(chunk(request), rank)
    coverage = Coverage.of_request(assign(chunk(request), holding(routes.model, routes.prefill, rank, 64), "src"), rank)
    for _ in range(12):
        assert coverage.readers == sorted({cell[0] for cell in unread})
        if not unread:
            return
        ends = st.sampled_from([request.start, request.stop]) | st.integers(request.start, request.stop)
        layers = data.draw(st.none() | st.sets(st.sampled_from(all_layers), min_size=1))
        part = chunk(range(*sorted(data.draw(st.tuples(ends, ends)))), layers)
        reader = data.draw(st.sampled_from(coverage.readers))
        unread -= {cell for cell in _cells(part, rank) if cell[0] == reader}
        coverage = coverage.after(part, reader)


def test_a_frozen_map_agrees_with_a_dict_at_every_size_and_never_changes():
    frozen, plain, history = EMPTY, {}, []
    for n in [*range(700), *range(-699, 0)]:
        frozen = frozen.set(str(n), n) if n >= 0 else frozen.without(str(-n)).without("absent")
        plain = {**plain, str(n): n} if n >= 0 else {key: value for key, value in plain.items() if value != -n}
        history.append((frozen, plain))
    for frozen, plain in history[::7]:
        assert dict(frozen) == plain and len(frozen) == len(plain) and ("5" in frozen) == ("5" in plain)
    grown, shrunk = history[199][0], history[-200][0]  # One has been large, and the other never.
    assert grown == shrunk and shrunk == grown and hash(grown) == hash(shrunk)
