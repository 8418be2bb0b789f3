"""Faults that connectors have had, each with a small input and the right answer."""

import attrs
import pytest

from eeplan import Layout, Model, PlanError, kv
from tests.kv.helpers import MLA, attention, bind, runs


def test_a_rank_that_holds_no_token_waits_for_nobody():
    transfer = bind(MLA, Layout(tp=2, dcp=2), Layout(tp=2, dcp=2), 16)
    assert (transfer.receives(1), transfer.senders_to(1), transfer.routes.senders_to(1, range(16))) == ((), {}, {})
    assert list(transfer.senders_to(0)) == [0]


@pytest.mark.parametrize("prefill", [Layout(), Layout(tp=2, dcp=2)])
def test_every_replica_on_decode_gets_the_data(prefill):
    transfer = bind(MLA, prefill, Layout(tp=2), 64)
    assert [sum(leg.tokens for leg in transfer.receives(rank)) for rank in (0, 1)] == [64, 64]


def test_pcp_on_decode_keeps_the_order_of_blocks():
    (leg,) = bind(MLA, Layout(pcp=2), Layout(pcp=2), 64).receives(1)
    assert (leg.src, runs(leg)) == (1, [(1600, 3200, 16), (1616, 3216, 16)])


def test_a_prefix_hit_removes_a_sender():
    routes = kv.plan_routes(MLA, Layout(pcp=2), Layout())
    assert list(routes.senders_to(0, range(16, 32))) == [1]
    assert routes.receivers_of(0, range(16, 32)) == {}


def test_decode_may_span_hosts():
    assert kv.plan_endpoints(Layout(tp=4), ["a", "b"], 7000) == (("a", 7000), ("a", 7001), ("b", 7002), ("b", 7003))


def test_a_chunk_reads_only_its_slice_of_each_table():
    class Table:
        read = 0

        def __getitem__(self, part):
            self.read += part.stop - part.start
            return list(range(part.start, part.stop))

    routes, src, dst = kv.plan_routes(MLA, Layout(tp=2, dcp=2), Layout()), Table(), Table()
    (leg,) = routes.bind(range(2**20 - 8192, 2**20), src, dst, request=range(2**20)).sends(1)
    assert (src.read, dst.read, leg.tokens) == (256, 512, 4096)


def test_both_copies_of_a_head_get_all_of_it():
    transfer = bind(attention(8), Layout(tp=8), Layout(tp=16), 40)
    for rank in range(16):
        (leg,) = transfer.receives(rank)
        assert (leg.src, list(leg.heads), leg.tokens) == (rank // 2, [rank // 2], 40)


@pytest.mark.parametrize(("draft", "end"), [(False, 61), (True, 62)])
def test_uneven_stages_and_the_draft_layer(draft, end):
    transfer = bind(Model.preset("deepseek-v3"), Layout(pp=2, layer_split=(33, 28)), Layout(), 5, draft=draft)
    assert [(leg.src, leg.layers) for leg in transfer.receives(0)] == [(0, (*range(33),)), (1, (*range(33, end),))]


def test_a_split_that_does_not_add_up_is_refused():
    with pytest.raises(PlanError, match=r"prefill: layer_split=\(33, 29\) adds up to 62.*use \(33, 28\)"):
        kv.plan_routes(Model.preset("deepseek-v3"), Layout(pp=2, layer_split=(33, 29)), Layout())


def test_caches_pair_by_layer_however_a_stage_packs_them():
    model, prefill = Model.preset("qwen3-next-80b-a3b"), Layout(pp=2, layer_split=(23, 25))
    transfer = kv.plan_routes(model, prefill, Layout()).bind(range(16), [0], [0])
    stage = kv.Memory.dense(model, prefill, 1, 1)
    shuffled = kv.Memory(sorted(stage.buffers, key=lambda buffer: -buffer.layer))
    whole = kv.Memory.dense(model, Layout(), 0, 1)
    first = {(b.group, b.layer): b.address for b in reversed(whole.buffers)}
    for leg in transfer.sends(1):
        found = kv.plan_descriptors(leg, shuffled, whole)
        assert found == kv.plan_descriptors(leg, stage, whole)
        assert found.dst.min() == first[leg.group, leg.layers[0]]


def test_each_sender_knows_how_many_reads_to_await_zero_included():
    routes = kv.plan_routes(MLA, Layout(tp=4, dcp=4), Layout(tp=2))
    assert [len(routes.receivers_of(rank, range(40))) for rank in range(4)] == [2, 2, 2, 0]


def test_a_spare_block_is_ignored():
    (leg,) = kv.plan_routes(MLA, *[Layout(block_size=128)] * 2).bind(range(256), [7, 8, 9], [3, 4]).sends(0)
    assert runs(leg) == [(7 * 128, 3 * 128, 128), (8 * 128, 4 * 128, 128)]


def test_kernel_blocks_smaller_than_the_schedulers():
    model, layout = attention(1, layers=1), Layout(block_size=32)
    (leg,) = kv.plan_routes(model, layout, layout).bind(range(32), [1], [2]).sends(0)
    sizes = {"group": "attention", "layer": 0, "first_head": 0, "heads": 1, "size": 16, "head_stride": 16}
    src = kv.Buffer(**sizes, address=0, blocks=4, block_size=32, block_stride=512, token_stride=16)
    dst = attrs.evolve(src, address=10_000, blocks=8, block_size=16, block_stride=300)  # Pages are padded too.
    found = kv.plan_descriptors(leg, kv.Memory([src]), kv.Memory([dst]))
    assert [array.tolist() for array in attrs.astuple(found)] == [[512, 768], [11_200, 11_500], [256, 256]]


def test_each_group_of_a_hybrid_model_is_mapped_alone():
    model = Model.preset("qwen3-next-80b-a3b")
    routes = kv.plan_routes(model, Layout(tp=4, block_size=544), Layout(tp=2, block_size=1088))
    transfer = routes.bind(range(600), {"attention": [5, 6], "state": [9]}, {"attention": [1], "state": [3]})
    kv.check(transfer)
    assert [(leg.group, leg.src, leg.heads, runs(leg)) for leg in transfer.receives(1)] == [
        ("attention", 2, range(1, 2), [(2720, 1088, 544), (3264, 1632, 56)]),
        ("state", 2, range(16, 24), [(9, 3, 1)]),
        ("state", 3, range(24, 32), [(9, 3, 1)]),
        ("state_keys", 2, range(8, 12), [(9, 3, 1)]),
        ("state_keys", 3, range(12, 16), [(9, 3, 1)]),
    ]


def test_small_descriptors_are_coalesced_or_staged():
    model, layout, blocks = Model.preset("llama-3.1-70b"), Layout(tp=4), 313
    routes, memory = kv.plan_routes(model, layout, layout), kv.Memory.dense(model, layout, 0, 2 * blocks)
    (together,) = routes.bind(range(5000), range(blocks), range(blocks)).sends(0)
    (scattered,) = routes.bind(range(5000), range(0, 2 * blocks, 2), range(blocks)).sends(0)
    assert len(kv.plan_copy(together, memory, memory)) == 80 * 2
    assert kv.count_descriptors(scattered, memory, memory) == 80 * 2 * blocks
    staged = kv.plan_copy(scattered, memory, memory, staging_bytes=2**24)
    assert (len(staged.packs), staged.total_bytes) == (27, 5000 * 80 * 1024)
