"""The terms of a lane, which both ends work out alone."""

import attrs
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.kv._steps import Hello, Terms, digest, unread_senders, written_blocks

MODEL = Model(4, [CacheGroup("kv", range(4), 4, [Part("key", 128), Part("value", 128)])])
MLA = Model(1, [CacheGroup("kv", [0], 1, [Part("latent", 16)])])
LAYOUT = Layout(block_size=64)  # 64 KiB of keys a block
ROUTES = kv.plan_routes(MODEL, LAYOUT, LAYOUT)
LEGS = ROUTES.bind(range(192), [4, 0, 2], [1, 5, 3]).sends(0)
HELLO = Hello(
    transport="nixl",
    model_id="",
    model=MODEL,
    layout=LAYOUT,
    memory=kv.Memory.dense(MODEL, LAYOUT, 0, 8),
    rank=0,
    pack_bytes=2**19,
    min_piece=0,
    push=False,
)


def steps(**decode):
    return Terms(HELLO, attrs.evolve(HELLO, **decode)).steps(ROUTES, LEGS)


def test_piece_size_chooses_between_direct_and_staged():
    (direct,) = steps(min_piece=65_536)
    assert direct.descriptors.lengths.tolist() == [65_536] * 24
    staged = steps(min_piece=65_537)
    assert [(step.descriptors, step.leg.total_bytes) for step in staged] == [(None, 384 * 1024)] * 4
    assert digest(staged) != digest([direct])


def test_packs_fit_the_smaller_side():
    assert max(step.leg.total_bytes for step in steps(min_piece=2**30, pack_bytes=2**17)) == 2**17
    assert max(step.leg.total_bytes for step in steps(min_piece=2**30, pack_bytes=2**30)) <= 2**19


def test_a_two_sided_transport_is_always_staged_and_pushed_whatever_the_peer_says():
    terms = Terms(attrs.evolve(HELLO, min_piece=None), HELLO)
    assert terms.push and not Terms(HELLO, HELLO).push
    assert all(step.descriptors is None for step in terms.steps(ROUTES, LEGS))


def test_routes_must_be_between_the_two_layouts():
    with pytest.raises(PlanError, match=r"decode\.block_size: prefill has 64 and decode has 16"):
        steps(layout=Layout())


def test_written_blocks_include_the_partly_written():
    legs = ROUTES.bind(range(100, 129), [4, 0, 2], [1, 5, 3]).receives(0)
    assert written_blocks(legs, {"kv": 64}) == {"kv": {5, 3}}


@pytest.mark.parametrize("key", range(4))
def test_each_unread_sender_is_told_once_with_the_last_chunk(key):
    routes = kv.plan_routes(MLA, Layout(tp=8), Layout(tp=2))
    first, last = (routes.bind(t, [0], [0], request=range(9), request_key=key) for t in (range(4), range(4, 9)))
    told = [src for rank in range(2) for src in unread_senders(last, rank)]
    read = {leg.src for rank in range(2) for leg in last.receives(rank)}
    assert sorted([*told, *read]) == list(range(8))
    assert not any(unread_senders(first, rank) for rank in range(2))
