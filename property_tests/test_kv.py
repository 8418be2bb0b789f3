"""Any two layouts against an oracle that places every cell by the documented formulas."""

import itertools
from collections import Counter

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from eeplan import kv, serialize
from eeplan.testing import models, requests, routes
from property_tests.kv_oracle import cells_of, held, wanted

REQUESTS = requests(routes(models() | models(irregular=True)))


@settings(max_examples=300)
@given(REQUESTS)
def test_every_wanted_cell_arrives_once_from_a_rank_that_holds_it(case):
    routes, transfer = case.routes, case.bind()
    sent = [leg for rank in range(routes.prefill.ranks) for leg in transfer.sends(rank)]
    holdings = [
        held(routes.model, routes.prefill, rank, case.src_blocks, case.request) for rank in range(routes.prefill.ranks)
    ]
    for rank in range(routes.decode.ranks):
        legs = transfer.receives(rank)
        assert Counter(legs) == Counter(leg for leg in sent if leg.dst == rank)
        arrived = [(dst, holdings[leg.src][src]) for leg in legs for src, dst in cells_of(leg)]
        assert Counter(arrived) == Counter(wanted(case, rank).items())
    assert transfer.total_bytes == sum(leg.total_bytes for leg in sent) == sum(r["bytes"] for r in transfer.records())
    kv.check(transfer)


@given(REQUESTS, st.data())
def test_chunks_and_layers_add_up_to_what_both_sides_expect_without_tables(case, data):
    routes, request = case.routes, case.request
    cuts = sorted(data.draw(st.lists(st.integers(request.start, request.stop), max_size=3)))
    layers = range(routes.model.layers + routes.draft * routes.model.draft_layers)
    moved = Counter()
    for (start, stop), layer in itertools.product(itertools.pairwise([request.start, *cuts, request.stop]), layers):
        chunk = attrs.evolve(case, tokens=range(start, stop)).bind(layers=[layer])
        for rank in range(routes.prefill.ranks):
            sizes = Counter()
            for leg in chunk.sends(rank):
                sizes[leg.dst] += leg.total_bytes
                moved[rank, leg.dst] += leg.total_bytes
            assert chunk.receivers_of(rank) == sizes
    for rank in range(routes.prefill.ranks):
        expected = {dst: size for (src, dst), size in moved.items() if src == rank}
        assert routes.receivers_of(rank, request, request_key=case.request_key) == expected
    for rank in range(routes.decode.ranks):
        expected = {src: size for (src, dst), size in moved.items() if dst == rank}
        assert routes.senders_to(rank, request, request_key=case.request_key) == expected


@given(REQUESTS, st.integers(1, 200))
def test_packs_hold_the_same_cells_within_their_budget(case, cells):
    for leg in case.bind().receives(0):
        packs = leg.split(cells * leg.cell_bytes)
        assert all(pack.total_bytes <= cells * leg.cell_bytes for pack in packs)
        assert Counter(cell for pack in packs for cell in cells_of(pack)) == Counter(cells_of(leg))


@given(REQUESTS)
def test_a_stored_transfer_opens_equal(case):
    transfer = case.bind()
    again = serialize.loads(serialize.dumps(transfer))
    assert (again, hash(again), again.receives(0)) == (transfer, hash(transfer), transfer.receives(0))
