import copy
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from tests.kv.helpers import MLA, attention, bind, runs


def test_tensor_parallel_sizes_need_not_divide():
    transfer = bind(attention(12), Layout(tp=6), Layout(tp=4), 20)
    assert [(leg.src, list(leg.heads)) for leg in transfer.receives(1)] == [(1, [3]), (2, [4, 5])]


def test_everything_may_differ_at_once():
    prefill = Layout(tp=8, pp=2, pcp=3, dcp=2, block_size=48, interleave=5, layer_split=(1, 4))
    decode = Layout(tp=16, pp=3, pcp=2, dcp=2, block_size=7, convention="vllm")
    transfer = bind(attention(4, layers=5), prefill, decode, range(33, 2000))
    assert transfer.total_bytes == 4 * 5 * 4 * 1967 * 16  # Decode keeps four copies.


@pytest.mark.parametrize(
    ("layout", "holders"),
    [
        (Layout(tp=2, pcp=2, dcp=2, block_size=1), [[0], [1], [2], [3]]),
        (Layout(tp=2, pcp=2, dcp=4, block_size=1, convention="vllm"), [[0], [2], [1], [3]]),
        (Layout(tp=2, pcp=2, block_size=1, convention="vllm"), [[0, 1, 2, 3]] * 4),
        (Layout(tp=4, dcp=2, block_size=16, convention="sglang"), [[0, 2], [1, 3]] * 2),
    ],
)
def test_each_convention_deals_tokens_its_own_way(layout, holders):
    transfers = [bind(MLA, Layout(), layout, range(token, token + 1)) for token in range(4)]
    assert [list(transfer.receivers_of(0)) for transfer in transfers] == holders


@pytest.mark.parametrize(("convention", "split"), [("vllm", [15, 15, 16, 15]), ("sglang", [15, 15, 15, 16])])
def test_each_convention_splits_layers_its_own_way(convention, split):
    assert list(map(len, Layout(pp=4, convention=convention).stages(attention(1, layers=61)))) == split


@pytest.mark.parametrize(
    ("kind", "window", "moved"), [("full", 0, (0, 100)), ("sliding", 32, (68, 32)), ("chunked", 32, (96, 4))]
)
def test_only_the_window_moves(kind, window, moved):
    model = Model(1, [CacheGroup("g", [0], 1, [Part("k", 1)], kind=kind, window=window)])
    (leg,) = bind(model, Layout(block_size=128), Layout(block_size=128), 100).sends(0)
    assert runs(leg) == [(100 * 128 + moved[0], 200 * 128 + moved[0], moved[1])]


def test_a_state_moves_with_the_last_chunk():
    model = Model.preset("qwen3-next-80b-a3b")
    chunks = [bind(model, Layout(), Layout(), tokens, request=range(50)) for tokens in (range(32), range(32, 50))]
    assert [[leg.group for leg in c.sends(0)] for c in chunks] == [["attention"], ["attention", "state", "state_keys"]]


def test_a_draft_model_may_cache_differently_from_its_target():
    model = Model.preset("deepseek-v3").with_draft(attention(4, layers=1))
    transfer = bind(model, Layout(tp=2), Layout(tp=4), 20, draft=True)
    assert [(leg.group, leg.layers[-1], leg.heads) for leg in transfer.receives(3)] == [
        ("attention", 60, range(1)),
        ("draft_attention", 61, range(3, 4)),
    ]


@pytest.mark.parametrize(("senders", "receivers"), [(8, 8), (8, 2), (2, 8), (3, 4), (16, 1)])
def test_replicas_share_the_work_over_ranks_and_over_requests(senders, receivers):
    routes, total = kv.plan_routes(MLA, Layout(tp=senders), Layout(tp=receivers)), Counter()
    for key in range(senders):
        reads = [len(routes.receivers_of(rank, range(9), request_key=key)) for rank in range(senders)]
        assert max(reads) - min(reads) <= 1
        total.update(dict(enumerate(reads)))
    assert set(total.values()) == {receivers}


def test_a_request_id_gives_the_same_key_in_every_process():
    code = "from tests.kv.helpers import *; from eeplan import *; "
    code += "print(bind(MLA, Layout(), Layout(), 1, request_key='chatcmpl-1').request_key)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=120).stdout
    assert int(printed) == bind(MLA, Layout(), Layout(), 1, request_key="chatcmpl-1").request_key


def test_plans_are_values():
    one, two, other = (bind(MLA, Layout(tp=2, dcp=2), Layout(), n) for n in (40, 40, 41))
    assert one == two != other and len({one, two, other, *one.sends(0), *two.sends(0)}) == 3
    for again in (copy.deepcopy(one), pickle.loads(pickle.dumps(one))):
        assert again == one and again.receives(0) == one.receives(0)
    for leg in (one.sends(0)[0], pickle.loads(pickle.dumps(one.sends(0)[0]))):
        with pytest.raises(ValueError, match="WRITEABLE"):
            leg.lengths.setflags(write=True)


def test_a_plan_does_not_change_with_the_callers_table():
    for table in ([4, 5], np.array([4, 5])):
        transfer = kv.plan_routes(MLA, Layout(), Layout()).bind(range(32), table, table)
        table[0] = 9
        assert runs(transfer.sends(0)[0]) == [(64, 64, 16), (80, 80, 16)]


def test_tables_of_any_sort_give_the_same_plan():
    import torch

    routes = kv.plan_routes(MLA, Layout(), Layout())
    tables = [[5, 3, 1], (5, 3, 1), range(5, 0, -2), np.array([5, 3, 1], np.uint8), torch.tensor([5, 3, 1])]
    assert len({routes.bind(range(48), table, table) for table in tables}) == 1


def test_plans_print_readably():
    transfer = bind(Model.preset("deepseek-v3"), Layout(tp=2, dcp=2), Layout(), 40)
    assert str(transfer).splitlines() == [
        "deepseek-v3: Layout(tp=2, dcp=2) -> Layout(tp=1)",
        "tokens 0-39, 2.7 MiB",
        "src  dst  group      layers  heads  tokens  bytes",
        "0    0    attention  0-60    0      24      1.6 MiB",
        "1    0    attention  0-60    0      16      1.1 MiB",
    ]
    assert repr(transfer.sends(1)[0]) == "<Leg 1 -> 0: attention layers 0-60, heads 0, 16 tokens in 1 runs>"


def test_thousands_of_ranks_and_millions_of_tokens():
    routes = kv.plan_routes(MLA, Layout(tp=64, pcp=32, dcp=64), Layout(tp=2048, dcp=2))
    assert sum(routes.senders_to(2047, range(50_000_000)).values()) == 25_000_000 * 2 * 16
    with pytest.raises(PlanError, match="too many to list"):
        routes.bind(range(1), [0], [0]).records()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp": 0}, "tp=0 is too small; use 1"),
        ({"tp": 2.0}, "tp=2.0 is not a whole number"),
        ({"tp": True}, "tp=True is not a whole number"),
        ({"tp": np.array([1, 2])}, "is not a whole number"),
        ({"tp": 10**30}, "past the limit; use 16,384"),
        ({"tp": 4096, "pcp": 8}, r"tp \* pp \* pcp=32768 is past the limit"),
        ({"tp": 8, "dcp": 3}, "use dcp=2 or 4"),
        ({"tp": 2, "pcp": 3, "dcp": 2, "convention": "vllm"}, "use dcp=1 or 3"),
        ({"tp": 6}, "use tp=4 or 8"),
        ({"tp": 8, "dcp": 2}, "use dcp=1, or tp=16"),
        ({"pp": 3}, "use pp=2 or less"),
        ({"pp": 2, "layer_split": (2,)}, "give 2 layer counts, or use pp=1"),
        ({"layer_split": np.array(2)}, "is not a list"),
        ({"block_size": 0}, "block_size=0 is too small"),
        ({"block_size": {"atention": 16}}, "did you mean 'attention'"),
        ({"block_size": {}}, "no entry for cache group 'attention'"),
        ({"interleave": -1}, "interleave=-1 is too small"),
        ({"convention": "SGLang"}, "did you mean 'sglang'"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_valid_values(fields, message):
    with pytest.raises(PlanError, match=message):
        kv.plan_routes(attention(8), Layout(), Layout(**fields))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src_blocks": [1]}, "src_blocks has 1 blocks, but tokens 0 to 19 need 2"),
        ({"dst_blocks": [1, -2]}, r"dst_blocks\[1\]=-2 is too small"),
        ({"dst_blocks": np.array([1, -2])}, r"dst_blocks\[1\]=-2 is too small"),
        ({"dst_blocks": range(-1, 1)}, r"dst_blocks\[0\]=-1 is too small"),
        ({"dst_blocks": [1, 2**40]}, "past the limit"),
        ({"dst_blocks": [1, 2.5]}, "not a whole number"),
        ({"dst_blocks": np.ones((2, 2), int)}, "not a whole number"),
        ({"dst_blocks": [3, 3]}, "lists block 3 twice"),
        ({"dst_blocks": None}, "is not a block table"),
        ({"dst_blocks": "12"}, "is not a block table"),
        ({"dst_blocks": {"other": [1, 2]}}, "no table for cache group 'attention'"),
        ({"tokens": 20}, r"pass range\(start, stop\)"),
        ({"tokens": range(-1, 5)}, "0 <= start <= stop"),
        ({"tokens": range(0, 20, 2)}, "is not a run"),
        ({"tokens": range(10**12)}, "past the limit"),
        ({"request": range(10)}, "is not inside request"),
        ({"layers": [2]}, "layers=2 is past the limit; use 1"),
        ({"request_key": -1}, "request_key=-1"),
    ],
)
def test_a_bad_request_is_refused(arguments, message):
    good = {"tokens": range(20), "src_blocks": [1, 2], "dst_blocks": [3, 4]}
    with pytest.raises(PlanError, match=message):
        kv.plan_routes(MLA, Layout(), Layout()).bind(**good | arguments)


def test_a_rank_that_does_not_exist_and_absent_draft_layers_are_refused():
    with pytest.raises(PlanError, match="decode rank=2 is past the limit; use 1"):
        bind(MLA, Layout(), Layout(tp=2), 5).receives(2)
    with pytest.raises(PlanError, match="has no draft layers"):
        kv.plan_routes(MLA, Layout(), Layout(), draft=True)
