"""Conformance: every transport moves exactly the planned bytes, however it is asked to."""

import gc
import os
import random
import threading

import pytest
import torch
import torch.distributed as dist

from eeexec import devices, local
from eeexec.kv import Cache
from eeexec.sleep import Sleeper
from eeplan import CacheGroup, Layout, Model, Part, kv
from tests.transports.harness import (
    BLANK,
    DIRECT,
    KEY_VALUE,
    STAGED,
    Peer,
    before_stages,
    eventually,
    fails,
    on_processes,
    request_on,
    routes_of,
)

MODES = [{"push": push, **how} for push in (True, False) for how in (DIRECT, STAGED)]
QUANTISED = Part("key", 8, "int8"), Part("key_scale", 1, "float32"), Part("value", 8, "int8")
EVERY_KIND = Model(
    4,
    [
        CacheGroup("full", [0], 6, KEY_VALUE),
        CacheGroup("indexer", [0], 1, [Part("key", 5, "float8_e4m3fn"), Part("scale", 1, "float32")], follows="full"),
        CacheGroup("sliding", [1], 6, QUANTISED, kind="sliding", window=10),
        CacheGroup("chunked", [2], 6, KEY_VALUE, kind="chunked", window=16),
        CacheGroup("state", [3], 6, [Part("conv", 9), Part("ssm", 16, "float32")], kind="state"),
        CacheGroup("draft", [4], 1, [Part("latent", 12)]),
    ],
    draft_layers=1,
)
MLA = Model(3, [CacheGroup("kv", range(3), 1, [Part("latent", 16), Part("rope", 4)])])
SIZES = {"full": 4, "indexer": 4, "sliding": 2, "chunked": 8, "state": 1, "draft": 4}
ROUTES = {
    "every kind": kv.plan_routes(EVERY_KIND, Layout(tp=2, block_size=SIZES), Layout(tp=3, block_size=6), draft=True),
    "cp to pp": kv.plan_routes(MLA, Layout(tp=2, dcp=2, block_size=4, interleave=1), Layout(pp=3, block_size=8)),
}


def _every_way(me, routes):
    """Whole, layer by layer, and in chunks; sent, and fetched. The cache is checked after each."""
    tokens = range(3, 39)
    me.move("whole", request_on(routes, tokens, salt=1))
    me.move("whole, fetched", request_on(routes, tokens, salt=2), held=True)

    me.prepare(request := request_on(routes, tokens, salt=3))
    layers = range(routes.model.layers + routes.model.draft_layers)
    order = layers if me.sending else reversed(layers)
    handles = [me.post(f"layer {n}", request.bind(layers=[n])) for n in order]
    for handle in handles:
        handle.wait()
    me.verify(request)
    owed = request.bind().receivers_of(me.rank) if me.sending else request.bind().senders_to(me.rank)
    assert sum(handle.moved_bytes for handle in handles) == sum(owed.values())

    me.prepare(request := request_on(routes, tokens, salt=4))
    for chunk in [tokens] if me.sending else [range(3, 20), range(20, 21), range(21, 39)]:
        me.post("one hold for all chunks", request.bind(tokens=chunk), held=True).wait()
    me.verify(request)


@on_processes(5, cases=[(name,) for name in ROUTES])
def test_exactly_the_planned_bytes_arrive(me, name):
    """Push and pull, direct and staged. Staging is small, so that a leg takes several packs."""
    me.take_place(ROUTES[name])
    packs = []
    before_stages(lambda step: packs.append(step.size))
    if me.sending:
        me.open(staging_bytes=8 * 1024)
    me.introduce("first")
    for mode in MODES[:1] if me.transport == "torch" else MODES:
        packs.clear()
        if not me.sending:
            me.open(**mode)
        _every_way(me, me.routes)
        if not me.sending:
            me.end.close()
            assert bool(packs) == (me.transport == "torch" or mode["min_piece"] > 0)
            assert max(packs, default=0) <= 1024
    assert not dist.is_initialized()


@on_processes(2, transports=["torch"])
def test_the_check_sees_one_wrong_byte(me):
    me.join(routes_of())
    me.move("a", request := request_on(me.routes))
    keys = me.bytes()["kv", 1, 0]
    for slot in (keys != BLANK).any(2).any(1).nonzero()[0], (keys == BLANK).all(2).all(1).nonzero()[0]:
        keys[slot, 0, 0] ^= 1
        with pytest.raises(AssertionError, match="wrong bytes"):
            me.verify(request)
        keys[slot, 0, 0] ^= 1


@on_processes(2)
def test_any_memory_order_and_kernel_blocks(me):
    """K and V in one HND tensor with padded pages and half-size kernel blocks, into plain NHD tensors."""
    me.take_place(routes_of())
    me.prepare(request := request_on(me.routes))
    if me.sending:
        tensors = {}
        for (_, layer), parts in me.cache.tensors.items():
            pages = torch.zeros(48, 2, 3, 16, dtype=torch.bfloat16)[:, :, :2].transpose(1, 2)
            tensors[layer] = pages.copy_(torch.cat(parts, 3).view(48, 2, 2, 16))
        me.cache = Cache(me.routes.model, me.routes.prefill, 0, tensors)
        me.open()
    for number, mode in enumerate(MODES):
        if not me.sending:
            me.wipe()
            me.open(**mode)
        me.introduce("first")
        me.post(str(number), request.bind()).wait()
        if not me.sending:
            me.verify(request)
            me.end.close()


@on_processes(3)
def test_a_handle_returns_at_once_and_either_side_may_come_first(me):
    me.join(routes_of(2, 1))
    for name, early in (("sender first", me.sending), ("receiver first", not me.sending)):
        me.prepare(request := request_on(me.routes, salt=len(name)))
        if early:
            handle = me.post(name, request.bind())
            with pytest.raises(TimeoutError, match="still in progress"):
                handle.wait(0.05)
            assert not handle.done() and handle.error is None and "in progress" in repr(handle)
        me.meet(name)
        if not early:
            handle = me.post(name, request.bind())
        eventually(handle.done)
        assert handle.error is None and handle.invalid == handle.quarantined == {}
        me.verify(request)


@on_processes(3, transports=["torch"])
def test_ranks_with_nothing_to_move_are_released(me):
    """One of two MLA replicas is read. The other must hear so, even from a receiver that closes at once."""
    with me.join(routes_of(2, 1, MLA)):
        me.move("sent", request_on(me.routes), timeout=60)
        me.move("all cached", request_on(me.routes, range(8, 8)), held=True)
        me.move("fetched", request_on(me.routes, salt=1), held=True)


def _footprint():
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "objects": len(gc.get_objects()),
        "memory": devices.get("cpu").used_bytes(),
    }


def _assert_level(before, slack):
    after = _footprint()
    assert all(after[key] - before[key] <= slack[key] for key in after), f"{before} grew to {after}"


@on_processes(3)
def test_1000_requests_32_at_a_time_lose_nothing_and_leak_nothing(me):
    """Each rank posts in its own order. Every request carries other bytes, in blocks that were just reused."""
    me.take_place(routes_of(2, 1), blocks=64)
    me.open(staging_bytes=2**16)  # A slot's first use would otherwise add a huge page, which is no leak.
    me.introduce("first")
    tensors, order = (
        [t.view(torch.int16) for parts in me.cache.tensors.values() for t in parts],
        random.Random(me.process),
    )
    heads = torch.tensor([me.rank] if me.sending else [0, 1], dtype=torch.int16)[:, None]
    numbers = iter(range(1000))
    while batch := [number for _, number in zip(range(32), numbers, strict=False)]:
        if batch[0] == 128:
            before = _footprint()
        order.shuffle(batch)
        posted = []
        for number in batch:
            src, dst = [number % 32, 63 - number % 32], [32 + number * 7 % 32, number * 7 % 32]
            contents = [8 * number + 2 * n + heads for n in range(len(tensors))]
            for tensor, content in zip(tensors, contents, strict=True) if me.sending else ():
                tensor[src] = content
            handle = me.post(f"request {number}", me.routes.bind(range(8), src, dst), held=number % 2 == 1)
            posted.append((handle, src if me.sending else dst, contents))
        for handle, blocks, contents in posted:
            handle.wait()
            assert all((tensor[blocks] == content).all() for tensor, content in zip(tensors, contents, strict=True))
    del posted
    _assert_level(before, {"descriptors": 8, "threads": 10, "objects": 600, "memory": 4 * 2**20})


class _Pages:
    """Frees a cache's memory, and allocates it again somewhere else."""

    def __init__(self, cache):
        self._storages = [t.untyped_storage() for parts in cache.tensors.values() for t in parts]
        self._sizes, self.squatters = [storage.nbytes() for storage in self._storages], []

    def release(self, offload):
        for storage, size in zip(self._storages, self._sizes, strict=True):
            storage.resize_(0)
            self.squatters.append(torch.zeros(size, dtype=torch.uint8))

    def restore(self):
        for storage, size in zip(self._storages, self._sizes, strict=True):
            storage.resize_(size)


@on_processes(2, cases=[("push",), ("pull",)])
def test_sleep_unregisters_and_wake_registers_the_new_memory(me, direction):
    end, pages = me.join(routes_of(), push=direction == "push", **DIRECT), _Pages(me.cache)
    sleeper = Sleeper(regions={"kv": end}, memory={"kv_cache": pages})
    me.move("before", request := request_on(me.routes))
    for cycle, sleepers in enumerate([{0}, {1}, {0, 1}, {0, 1}]):
        me.meet(f"awake {cycle}")
        if me.process in sleepers:
            pending, awake, memory = (
                me.post(f"pending {me.process} {cycle}", request.bind()),
                _footprint(),
                me.cache.memory,
            )
            sleeper.sleep()
            fails(pending, "unregistered|went to sleep")
            assert _footprint()["descriptors"] < awake["descriptors"]
            with pytest.raises(RuntimeError, match="call register"):
                me.post("asleep", request.bind())
        me.meet(f"asleep {cycle}")
        if sleepers == {0} and not me.sending:
            fails(me.post("too soon", request.bind()), "asleep|went to sleep", rank=0)
        me.meet(f"waking {cycle}")
        sleeper.wake()
        if me.process in sleepers:
            me.cache = Cache(me.cache.model, me.cache.layout, 0, me.cache.tensors)
            assert me.cache.memory != memory
        me.meet(f"woken {cycle}")
        me.move(f"after {cycle}", request_on(me.routes, salt=cycle + 1))
    assert not any(squatter.any() for squatter in pages.squatters)


@on_processes(2)
def test_close_leaves_no_thread_or_socket(me):
    me.take_place(routes_of())
    for cycle in range(4):
        with me.open():
            me.introduce(f"cycle {cycle}")
            me.move("a", request := request_on(me.routes, salt=cycle))
            me.meet(f"moved {cycle}")
        me.end.close()
        assert threading.active_count() == 1
        if cycle == 0:  # A library may keep a thread or a descriptor for the life of the process.
            before = _footprint()
    _assert_level(before, {"descriptors": 0, "threads": 0, "objects": 300, "memory": 16 * 2**20})
    for call in me.end.register, lambda: me.post("b", request.bind()):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def _on_accelerators(rank, device):
    me = Peer(rank, "torch")
    getattr(torch, device).set_device(me.process)
    me.take_place(routes_of(model=EVERY_KIND), device=f"{device}:{me.process}")
    with me.open(staging_bytes=8 * 1024):
        me.introduce("first")
        _every_way(me, kv.plan_routes(EVERY_KIND, me.routes.prefill, me.routes.decode))
        me.meet("done")


@pytest.mark.parametrize("device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")])
def test_nccl_and_hccl(device):
    if getattr(torch, device).device_count() < 2:
        pytest.skip("a group needs a device for each of its two ranks")
    local.run(_on_accelerators, 2, device)
