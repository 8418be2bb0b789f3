"""Tensors as `Cache` and descriptors see them. property_tests/test_kv_bytes.py covers arbitrary strides."""

import pytest
import torch

from eeexec.kv import Cache, split_conv
from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from tests.kv.helpers import attention

MODEL = attention(4, layers=1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]


def cache(layout, order, rank=0, device="cpu"):
    """Keys and values in four blocks, stored with their axes in `order`."""
    sizes = {"B": 4, "N": 16, "H": 4 // layout.tp, "D": 4}
    stored = [torch.randn([sizes[axis] for axis in order], device=device).bfloat16() for _ in "kv"]
    return Cache(MODEL, layout, rank, {0: [tensor.permute([order.index(a) for a in "BNHD"]) for tensor in stored]})


@pytest.mark.parametrize(
    ("decode", "orders", "count", "length"),
    [
        (Layout(), ("BNHD", "BNHD"), 2 * 2, 16 * 4 * 8),
        (Layout(tp=2), ("BNHD", "BNHD"), 2 * 32, 2 * 8),
        (Layout(tp=2), ("BHND", "BHND"), 2 * 2, 2 * 16 * 8),
        (Layout(), ("BNHD", "BHND"), 2 * 32 * 4, 8),
    ],
)
def test_descriptors_are_as_long_as_both_memory_layouts_allow(decode, orders, count, length):
    (leg,) = kv.plan_routes(MODEL, Layout(), decode).bind(range(32), [2, 0], [1, 3]).receives(0)
    found = kv.plan_descriptors(leg, cache(Layout(), orders[0]).memory, cache(decode, orders[1]).memory)
    assert found.records() == [{"bytes": length, "count": count}]


def test_a_block_past_the_cache_is_refused_before_anything_is_written():
    (leg,) = kv.plan_routes(MODEL, Layout(), Layout()).bind(range(32), [2, 0], [1, 4]).receives(0)
    target = Cache.zeros(MODEL, Layout(), 0, 4)
    with pytest.raises(PlanError, match="block 4 of dst_memory, which has 4 blocks"):
        kv.plan_descriptors(leg, target.memory, target.memory)
    with pytest.raises(PlanError, match="dst_blocks names block 4, but rank 0 has 4"):
        target.unpack(leg, torch.ones(leg.total_bytes, dtype=torch.uint8))
    assert not any(tensor.any() for tensor in target.tensors["attention", 0])


@pytest.mark.parametrize("device", DEVICES)
def test_a_pack_moves_heads_between_axis_orders(device):
    src, dst = cache(Layout(), "BHND", device=device), cache(Layout(tp=2), "BNHD", 1, device)
    (leg,) = kv.plan_routes(MODEL, src.layout, dst.layout).bind(range(32), [2, 0], [1, 3]).receives(1)
    buffer = torch.empty(leg.total_bytes, dtype=torch.uint8, device=device)
    src.pack(leg, buffer)
    dst.unpack(leg, buffer)
    for source, target in zip(src.tensors["attention", 0], dst.tensors["attention", 0], strict=True):
        assert torch.equal(target[[1, 3]], source[[2, 0], :, 2:])


GOOD = torch.zeros(2, 16, 4, 4, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([GOOD, GOOD], "is not a mapping"),
        ({}, "lacks 'attention' layers 0"),
        ({1: (GOOD, GOOD)}, "use the model's layer numbers"),
        ({0: GOOD}, "has 8 bytes for each token and head, not 16"),
        ({0: (GOOD, GOOD.half())}, "is torch.float16, but the model caches bfloat16"),
        ({0: (GOOD, GOOD.transpose(1, 2))}, r"with .transpose\(1, 2\)"),
        ({0: (GOOD, GOOD[:1].expand(2, -1, -1, -1))}, "makes cells overlap"),
        ({0: (GOOD, GOOD.to("meta"))}, "on one device"),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_refused(tensors, message):
    with pytest.raises(PlanError, match=message):
        Cache(MODEL, Layout(), 0, tensors)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_conv_state_splits_by_its_parts(transposed):
    """Query and key have 2 heads of 3 channels, value has 4 heads of 2, and each channel keeps 3 inputs."""
    keys = CacheGroup("keys", [0], 2, [Part(name, 9, "float32") for name in "qk"], kind="state")
    model = Model(1, [keys, CacheGroup("values", [0], 4, [Part("v", 6, "float32")], kind="state")])

    def wrap(conv, tp, rank):
        q, k, v = split_conv(conv, [6 // tp, 6 // tp, 8 // tp], [2 // tp, 2 // tp, 4 // tp])
        return Cache(model, Layout(tp=tp), rank, {("keys", 0): (q, k), ("values", 0): v})

    whole, half = (torch.randn(2, 3, n).transpose(1, 2) if transposed else torch.randn(2, n, 3) for n in (20, 10))
    src, dst, buffer = wrap(whole, 1, 0), wrap(half, 2, 1), torch.empty(1024, dtype=torch.uint8)
    for leg in kv.plan_routes(model, src.layout, dst.layout).bind(range(7), [0], [1]).receives(1):
        src.pack(leg, buffer)
        dst.unpack(leg, buffer)
    assert torch.equal(half[1], whole[0, [3, 4, 5, 9, 10, 11, 16, 17, 18, 19]])
