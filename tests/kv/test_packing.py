"""How many calls a pack takes. property_tests/test_kv_bytes.py checks its bytes."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eeexec import ExecError
from eeexec.kv import Cache, _packing
from eeplan import CacheGroup, Layout, Model, Part, kv
from property_tests.test_kv_bytes import exchange


def gpu_pages(heads, device="cpu"):
    return (torch.rand(6, heads, 16, 32, device=device).transpose(1, 2),)


def cpu_pages(heads, device="cpu"):
    """vLLM's CPU back end keeps a head's keys as columns, then its values as rows."""
    keys, values = torch.rand(6, heads, 16, 32, device=device).flatten(2).chunk(2, 2)
    return keys.unflatten(2, (-1, 16)).permute(0, 3, 1, 2), values.unflatten(2, (16, -1)).transpose(1, 2)


def setting(layers, src_pages, dst_pages, tokens, tp=1, device="cpu"):
    model = Model(layers, [CacheGroup("kv", range(layers), 4, [Part("cell", 32, "float32")])])
    src = Cache(model, Layout(tp=tp), 0, {layer: src_pages(4 // tp, device) for layer in range(layers)})
    dst = Cache(model, Layout(), 0, {layer: dst_pages(4, device) for layer in range(layers)})
    (leg,) = kv.plan_routes(model, src.layout, dst.layout).bind(tokens, [4, 0, 2, 5], [1, 5, 3, 0]).sends(0)
    return src, dst, leg, torch.empty(2**22, dtype=torch.uint8, device=device)


def calls_made(function):
    """Of any C function, once the plans of a first call are cached. Looking at a storage keeps the GIL."""
    function()
    calls = []
    sys.setprofile(lambda frame, event, arg: event == "c_call" and calls.append(arg.__name__))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(name not in ("data_ptr", "nbytes") for name in calls)


@pytest.mark.parametrize("pages", [(gpu_pages, gpu_pages), (cpu_pages, cpu_pages), (cpu_pages, gpu_pages)])
@pytest.mark.parametrize("tokens", [range(64), range(3, 59)])
@pytest.mark.parametrize("by_numpy", [("cpu",), ()])
def test_the_calls_of_a_pack_do_not_grow_with_layers(monkeypatch, pages, tokens, by_numpy):
    monkeypatch.setattr(_packing, "_BY_NUMPY", by_numpy)  # Without numpy, it takes CUDA's way.
    counts = []
    for layers in (2, 40):
        src, dst, leg, buffer = setting(layers, *pages, tokens)
        counts.append(calls_made(lambda: (src.pack(leg, buffer), dst.unpack(leg, buffer))))  # noqa: B023
    assert counts[1] < counts[0] + 10  # A fast path may be taken or not.


@pytest.mark.parametrize("pages", [gpu_pages, cpu_pages])
@pytest.mark.parametrize("tp", [1, 2])
def test_pages_that_are_laid_out_alike_move_whole(pages, tp):
    src, dst, leg, buffer = setting(3, pages, pages, range(64), tp)
    page = 16 * 4 // tp * 128
    (in_place,) = exchange(src, dst, leg, buffer, min_piece=page // 8)
    assert in_place.descriptors().total_bytes == 3 * 4 * page
    assert in_place.descriptors().lengths.min() >= page
    (staged,) = exchange(src, dst, leg, buffer, min_piece=None)
    for side in ("src", "dst"):
        assert [(rows.cache.size, rows.cache.starts.shape) for rows in staged.rows(side)] == [(page, (3, 4))]
    for source, target in zip(src.tensors["kv", 2], dst.tensors["kv", 2], strict=True):
        assert torch.equal(target[[1, 5, 3, 0], :, : 4 // tp], source[[4, 0, 2, 5]])


class Indexed(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(name in str(op) for name in ("index", "scatter", "gather")):
            self.tensors.append(args[0])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("pages", [gpu_pages, cpu_pages])
def test_a_device_indexes_only_contiguous_tensors(pages):
    """CANN would copy a strided view, and write all of it back."""
    src, dst, leg, buffer = setting(2, pages, pages, range(3, 59), tp=2, device="meta")
    with Indexed() as indexed:
        src.pack(leg, buffer)
        dst.unpack(leg, buffer)
    assert indexed.tensors and all(tensor.is_contiguous() for tensor in indexed.tensors)


def test_storages_too_far_apart_for_one_array_are_copied_one_by_one(monkeypatch):
    monkeypatch.setattr(_packing, "_MAX_ARRAY_BYTES", 0)
    src, dst, leg, buffer = setting(3, gpu_pages, gpu_pages, range(64))
    src.pack(leg, buffer)
    dst.unpack(leg, buffer)
    assert all(torch.equal(dst.tensors[key][0][[1, 5, 3, 0]], src.tensors[key][0][[4, 0, 2, 5]]) for key in src.tensors)


@pytest.mark.parametrize("pages", [(cpu_pages, cpu_pages), (cpu_pages, gpu_pages), (gpu_pages, cpu_pages)])
@pytest.mark.parametrize("by_numpy", [("cpu",), ()])
def test_ragged_ends_of_keys_in_columns_arrive_and_touch_nothing_else(monkeypatch, pages, by_numpy):
    monkeypatch.setattr(_packing, "_BY_NUMPY", by_numpy)
    src, dst, leg, buffer = setting(3, *pages, range(3, 59), tp=2)

    def cells(cache, layer, table):
        return torch.cat(cache.tensors["kv", layer], 3)[table].flatten(0, 1)

    expected = [cells(dst, layer, [1, 5, 3, 0, 2, 4]) for layer in range(3)]
    for layer in range(3):
        expected[layer][3:59, :2] = cells(src, layer, [4, 0, 2, 5])[3:59]
    (step,) = exchange(src, dst, leg, buffer, min_piece=None)
    assert all(torch.equal(cells(dst, layer, [1, 5, 3, 0, 2, 4]), expected[layer]) for layer in range(3))
    assert max(len(rows.cache.starts) for side in ("src", "dst") for rows in step.rows(side)) == 3


@pytest.mark.parametrize("by_numpy", [("cpu",), ()])
def test_a_cache_follows_storages_that_a_sleep_has_freed_and_a_wake_has_moved(monkeypatch, by_numpy):
    monkeypatch.setattr(_packing, "_BY_NUMPY", by_numpy)
    src, dst, leg, buffer = setting(3, gpu_pages, gpu_pages, range(64))
    squatters = []
    for cache in (src, dst):
        for (tensor,) in reversed(cache.tensors.values()):
            size = tensor.untyped_storage().nbytes()
            tensor.untyped_storage().resize_(0)
            squatters.append(torch.zeros(size, dtype=torch.uint8))
            with pytest.raises(ExecError, match="has been released"):
                (cache.pack if cache is src else cache.unpack)(leg, buffer)
            tensor.untyped_storage().resize_(size)
            tensor.uniform_()
    src.pack(leg, buffer)
    dst.unpack(leg, buffer)
    assert all(torch.equal(dst.tensors[key][0][[1, 5, 3, 0]], src.tensors[key][0][[4, 0, 2, 5]]) for key in src.tensors)
    assert not any(squatter.any() for squatter in squatters)
