"""The drop-ins for vllm-ascend's KV helpers, beside its own code."""

import functools
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from eeexec import local
from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm_ascend import kv_transfer as ours
from tests import peers
from tests.peers import ascend_kv
from tests.peers.ascend_kv import PORT, Side

BLOCK = 4
SRC, DST = list(range(100, 140)), list(range(200, 240))
VERSIONS = peers.versions("vllm-ascend")
pytestmark = pytest.mark.interface


@pytest.fixture(scope="module", params=VERSIONS)
def theirs(request):
    return ascend_kv.load(version=request.param)


def splits(function, heads, prefill, decode, prompt, request=0, **step):
    """What each prefill rank sends, and whether it then counts as finished."""
    found = []
    for rank in range(prefill.tp * prefill.pcp):
        meta = ascend_kv.step(decode, SRC, DST, prompt, **step)
        tasks = function(ascend_kv.worker(heads, prefill, decode, rank, BLOCK), meta, request, f"id{request}", 0)
        found.append((tasks, meta.chunk_finish))
    return found


def moves(found, heads, prefill):
    """The same without the choice among replicas."""
    return sorted(
        (rank % prefill.tp * min(heads, prefill.tp) // prefill.tp, rank // prefill.tp, rank % prefill.dcp, peer, pair)
        for rank, (tasks, _) in enumerate(found)
        for peer, task in tasks.items()
        for pair in zip(task["local_block_ids"], task["remote_block_ids"], strict=True)
    )


def pairs():
    """Layouts that its connector accepts and serves in full: one peer a rank, and no pcp on decode."""
    sides = [Side(tp, pcp, dcp) for tp in (1, 2, 4, 8) for pcp in (1, 2) for dcp in (1, 2, 4, 8) if tp % dcp == 0]
    for heads, p, d in itertools.product((1, 2, 8), sides, sides):
        copies = [max(1, side.tp // heads) / side.dcp for side in (p, d)]
        if d.pcp == 1 and p.tp >= d.tp and copies[0] >= copies[1] >= 1 and p.pcp * p.dcp % d.dcp == 0:
            yield heads, p, d


STEPS = [
    {"prompt": 130},
    {"prompt": 130, "chunk": range(50)},
    {"prompt": 130, "chunk": range(50, 126)},
    {"prompt": 130, "chunk": range(50, 130), "cached": 64},
    {"prompt": 3},
]


@pytest.mark.parametrize("step", STEPS)
def test_the_split_agrees_wherever_theirs_is_right(theirs, step):
    compared = 0
    for heads, p, d in pairs():
        expected = splits(theirs._get_kv_split_metadata, heads, p, d, **step)
        found = splits(ours.get_kv_split_metadata, heads, p, d, **step)
        assert moves(found, heads, p) == moves(expected, heads, p), (heads, p, d)
        assert [finished for _, finished in found] == [finished for _, finished in expected]
        assert all(len(tasks) <= 1 for tasks, _ in found)
        if step == STEPS[0]:
            counts = [
                {peer: t["trans_count"] for tasks, _ in f for peer, t in tasks.items()} for f in (found, expected)
            ]
            assert counts[0] == counts[1]
        compared += 1
    assert compared > 100


def test_pcp_on_decode_is_not_swapped(theirs):
    functions = ours.get_kv_split_metadata, theirs._get_kv_split_metadata
    found = [splits(function, 1, Side(1, 2), Side(1, 2), 16)[1][0]["decode", PORT + 1] for function in functions]
    assert [task["remote_block_ids"] for task in found] == [[200, 201], [239, 200]]


def test_a_prefix_hit_lowers_the_count_of_senders(theirs):
    functions = ours.get_kv_split_metadata, theirs._get_kv_split_metadata
    found = [splits(function, 1, Side(1, 2), Side(1), 8, cached=4)[1][0]["decode", PORT] for function in functions]
    assert [task["trans_count"] for task in found] == [1, 2]


def test_decode_replicas_and_hosts(theirs):
    with pytest.raises(AssertionError):
        splits(theirs._get_kv_split_metadata, 1, Side(1), Side(2), 8)
    ((tasks, _),) = splits(ours.get_kv_split_metadata, 1, Side(1), Side(2), 8, host=["a", "b"])
    task = {"local_block_ids": [100, 101], "remote_block_ids": [200, 201], "trans_count": 1}
    assert tasks == {("a", PORT): task, ("b", PORT + 1): task}


@pytest.mark.parametrize("step", STEPS[:2])
def test_the_split_of_a_state_agrees(theirs, step):
    for p, d in [(1, 1), (4, 2), (8, 1), (6, 3)]:
        expected = splits(theirs._get_kv_split_metadata_for_mamba, 24, Side(p), Side(d), **step)
        assert splits(ours.get_kv_split_metadata_for_mamba, 24, Side(p), Side(d), **step) == expected


def test_an_unknown_interface_is_named():
    with pytest.raises(InterfaceError, match=r"block_size.*tested with vllm-ascend 0\.23\.0"):
        ours.get_kv_split_metadata(SimpleNamespace(), SimpleNamespace(), 0, "id", 0)


def test_regions_agree_for_contiguous_tensors(theirs):
    pool = torch.empty(100_000, dtype=torch.uint8)
    caches = {"a": (pool[:10], pool[4000:5000]), "b": [pool[50_000:], None, {"c": torch.empty(3, 3)}]}
    found, expected = (module.collect_storage_merged_register_regions(caches) for module in (ours, theirs))
    assert sorted(zip(found.ptrs, found.lengths, strict=True)) == sorted(
        zip(expected.ptrs, expected.lengths, strict=True)
    )
    for name in ("logical_tensor_count", "logical_total_bytes", "registered_bytes"):
        assert getattr(found, name) == getattr(expected, name)


def test_only_separate_allocations_can_pass_the_limit(theirs):
    views, separate = {"views": list(torch.empty(257, 2000)[:, :1])}, {n: torch.empty(1) for n in range(257)}
    assert len(ours.collect_storage_merged_register_regions(views).ptrs) == 256
    for module, caches in ((theirs, views), (theirs, separate), (ours, separate)):
        regions = module.collect_storage_merged_register_regions(caches)
        with pytest.raises(RuntimeError, match="257"):
            module.validate_register_region_count(regions)


def test_alignment_and_the_timeout_agree(theirs, monkeypatch):
    tensor = torch.empty(5000, dtype=torch.float16)[3:]
    assert ours.align_memory(tensor, 2048).data_ptr() == theirs.align_memory(tensor, 2048).data_ptr()
    for exponent, retries in itertools.product(range(5, 25), range(1, 8)):
        monkeypatch.setenv("HCCL_RDMA_TIMEOUT", str(exponent))
        monkeypatch.setenv("HCCL_RDMA_RETRY_CNT", str(retries))
        assert ours.get_transfer_timeout_value() == theirs.get_transfer_timeout_value()


def _all_to_all(me, versions):
    dist.init_process_group("gloo", store=me.store(), rank=me.rank, world_size=me.size)
    key, value = torch.arange(2 * 6 * 2 * 4).view(2, 6, 2, 4) + 1000 * me.rank
    wheels = [ascend_kv.load(dist.group.WORLD, version) for version in versions]
    expected = [wheel.kv_alltoall_and_rearrange(me.size, key, value) for wheel in wheels]
    state = SimpleNamespace(get_p_tp_group=lambda: SimpleNamespace(device_group=dist.group.WORLD))
    with mock.patch.dict(sys.modules, {"vllm_ascend.distributed.parallel_state": state}):
        found = ours.kv_alltoall_and_rearrange(me.size, key, value)
    return [[tensor.tolist() for tensor in pair] for pair in (found, *expected)]


def test_the_all_to_all_agrees_on_real_processes():
    for version in VERSIONS:
        peers.wheel("vllm-ascend", version)  # Not downloaded by three ranks at once.
    for found, *expected in local.run(functools.partial(_all_to_all, versions=VERSIONS), 3):
        assert expected == [found] * len(VERSIONS)
    assert ours.kv_alltoall_and_rearrange(1, None, None) == (None, None)
