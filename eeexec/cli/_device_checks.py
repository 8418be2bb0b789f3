"""What each rank does in `eeplan doctor --device`. A check returns a line that says what held, or raises."""

import json
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np
import torch
import torch.distributed as dist

from eeexec import devices
from eeexec.elastic import CoordinatorDriver, EngineDriver, Experts
from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group, connect_store
from eeexec.kv import Cache, Receiver, Sender
from eeexec.sleep import Sleeper
from eeexec.step import DPSync
from eeplan import CacheGroup, Layout, Model, Part, elastic, experts, kv, step
from eeplan.views import format_bytes
from eeplan.views._shown import headline

_LAYERS = 8
_MODEL = Model(_LAYERS, [CacheGroup("kv", range(_LAYERS), 4, [Part("key", 128), Part("value", 128)])])
_LAYOUT = Layout(block_size=64)  # A block of one layer's keys is 64 KiB.
_DEAD_PEER_SECONDS = 5.0


@attrs.frozen
class CheckRank:
    """One rank of a check: its device, its own address, and the store where the ranks meet."""

    rank: int
    size: int
    device: str
    host: str
    store_address: tuple[str, int]
    timeout: float
    blocks: int = 128  # that a request has: 1 MiB each, over all layers
    linger: float = 0.0  # seconds that the survivors of a killed peer must last

    def store(self) -> dist.Store:
        return connect_store(*self.store_address, self.timeout)

    def group(self, name: str, size: int | None = None) -> Group:
        return Group(self.store(), name, self.rank, size or self.size, device=self.device, timeout=self.timeout)

    def meet(self, name: str, value: object = None) -> list[Any]:
        """Wait for every rank, and return the value that each brought."""
        store = self.store()
        store.set(f"doctor/{name}/{self.rank}", json.dumps(value))
        return [json.loads(store.get(f"doctor/{name}/{rank}")) for rank in range(self.size)]


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ExecError(otherwise)


class _ShuffledRequest:
    """One request in shuffled blocks, of caches twice its size. A seed tells what a prefill cache holds."""

    def __init__(self, me: CheckRank) -> None:
        self._device = me.device
        self._blocks = 2 * me.blocks
        shuffle = np.random.default_rng(0).permutation
        self._src = shuffle(self._blocks)[: me.blocks]
        self._dst = shuffle(self._blocks)[: me.blocks]
        routes = kv.plan_routes(_MODEL, _LAYOUT, _LAYOUT)
        self.transfer = routes.bind(range(me.blocks * 64), self._src, self._dst)

    def _bytes(self, seed: int | None) -> torch.Tensor:
        shape = _LAYERS, 2, self._blocks, 64, 4, 256  # [layer, part, block, token, head, byte]
        if seed is None:
            return torch.zeros(shape, dtype=torch.uint8)
        return torch.from_numpy(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))

    def cache(self, seed: int | None) -> tuple[Cache, torch.Tensor]:
        """A cache, which is blank without a seed, and the one tensor that its layers share."""
        pages = self._bytes(seed).to(self._device)
        return Cache(_MODEL, _LAYOUT, 0, {layer: pages[layer].unbind() for layer in range(_LAYERS)}), pages

    def verify(self, pages: torch.Tensor, seed: int) -> None:
        wanted = self._bytes(None)
        wanted[:, :, self._dst] = self._bytes(seed)[:, :, self._src]
        _expect(torch.equal(pages.cpu(), wanted), "the bytes that arrived are wrong, or others were overwritten")


def pack_ratios(me: CheckRank, repeats: int) -> tuple[float, float]:
    """The speeds of packing and of unpacking, each over that of one contiguous copy: medians of interleaved runs."""
    request = _ShuffledRequest(me)
    backend = devices.get(me.device)
    source, _ = request.cache(seed=1)
    target, pages = request.cache(seed=None)
    (leg,) = request.transfer.sends(0)
    staging = torch.zeros(leg.total_bytes, dtype=torch.uint8, device=me.device)
    spare = torch.zeros_like(staging)
    calls = (lambda: source.pack(leg, staging), lambda: target.unpack(leg, staging), lambda: spare.copy_(staging))

    def seconds(call: Callable[[], object]) -> float:
        backend.synchronize()
        start = time.perf_counter()
        call()
        backend.synchronize()
        return time.perf_counter() - start

    _warm_up, *runs = [[seconds(call) for call in calls] for _ in range(1 + repeats)]
    request.verify(pages, seed=1)
    packing, unpacking, copying = map(statistics.median, zip(*runs, strict=True))
    return copying / packing, copying / unpacking


def pack(me: CheckRank) -> str:
    packing, unpacking = pack_ratios(me, repeats=5)
    return f"every byte is right; packs at {packing:.2f} and unpacks at {unpacking:.2f} of a contiguous copy's speed"


def transfer(transport: str, me: CheckRank) -> str:
    """The first half of the ranks send to the second half, which is on other machines if there are any."""
    request = _ShuffledRequest(me)
    half = me.size // 2
    sends = me.rank < half
    source_rank = me.rank % half
    cache, pages = request.cache(seed=source_rank if sends else None)
    options: dict[str, Any] = {"transport": transport, "host": me.host, "timeout": me.timeout}
    with Sender(cache, **options) if sends else Receiver(cache, **options) as end:
        addresses = me.meet("addresses", end.address if isinstance(end, Sender) else None)
        for name in ("connecting", "connected"):
            me.meet(name)
            start = time.perf_counter()
            if isinstance(end, Sender):
                end.send(name, request.transfer).wait()
            elif me.rank < 2 * half:
                end.receive(name, request.transfer, [addresses[source_rank]]).wait()
        seconds = max(me.meet("moved", time.perf_counter() - start))
        if half <= me.rank < 2 * half:
            request.verify(pages, seed=source_rank)
        me.meet("verified")
    size = request.transfer.total_bytes
    return f"every byte is right; {format_bytes(size)} at {size / seconds / 1e9:.2f} GB/s for each pair"


def sync(me: CheckRank) -> str:
    config = step.SyncConfig(dp=me.size, device=torch.device(me.device).type, prefer_device=True, row_width=11)
    group = me.group("step")
    exchange = DPSync(config, timeout=me.timeout).exchange
    times = []
    for first in range(1, 21):
        row = step.sync_row(config, step.Batch(step.Mode.DECODE, requests=first + me.rank))
        start = time.perf_counter()
        tokens = exchange(group, row).tokens
        times.append(time.perf_counter() - start)
        _expect(tokens == tuple(range(first, first + me.size)), f"the ranks' token counts arrived as {tokens}")
    me.meet("synced")
    return f"a DP sync takes {statistics.median(times) * 1e6:.0f} us"


def _sum_of_ones(group: Group) -> float:
    with group.guard():
        ones = torch.ones(1, device=group.indexed_device)
        dist.all_reduce(ones, group=group.process_group)
        return float(ones.item())


class _Weights:
    """Sleep's memory hooks for one tensor, which comes back at another address."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._saved = torch.full((2**20,), 3.0)
        self.restore()

    def release(self, offload: bool, /) -> None:
        self.tensor.untyped_storage().resize_(0)

    def restore(self) -> None:
        self.tensor = self._saved.to(self._device, copy=True)


def sleep(me: CheckRank) -> str:
    group = me.group("sleep")
    weights = _Weights(me.device)

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        output = hidden * weights.tensor[:8]
        dist.all_reduce(output, group=group.process_group)
        return output

    def check_replay(when: str) -> None:
        with group.guard():
            output = graphs.replay(4, torch.ones(3, 8, device=me.device)).tolist()
        _expect(output == [[3.0 * me.size] * 8] * 3, f"the graph's output is wrong {when}")

    graphs = devices.Graphs(forward, lambda rows: (torch.zeros(rows, 8, device=me.device),), (1, 4), device=me.device)
    with group.guard():
        graphs.capture()
    sleeper = Sleeper(me.device, groups={"ep": group}, graphs={"main": graphs}, memory={"weights": weights})
    check_replay("before any sleep")
    for _ in range(2):
        me.meet("stepped")
        asleep = sleeper.sleep()
        awake = sleeper.wake()
        check_replay("after a wake")
    me.meet("woken")
    return f"a graph with a collective replays alike after a wake. Sleep: {headline(asleep)}; wake: {headline(awake)}"


class _ExpertsOnly:
    """`eeexec.elastic.Hooks` for a model of nothing but experts. Each is filled with its own number."""

    sleeper = None

    def __init__(self, me: CheckRank, world: elastic.World) -> None:
        self._device = me.device
        self._loads = np.ones((2, world.experts))
        self.counters = (0, 0, 0)
        placement = experts.place(self._loads, world.size, world.slots_per_rank)
        weights = [[self._expert(0, number) for number in row] for row in placement.slots[:, me.rank].tolist()]
        self.experts = Experts(weights, placement, reload=self._expert, timeout=me.timeout)

    def _expert(self, layer: int, number: int) -> tuple[torch.Tensor]:
        return (torch.full((256, 256), float(number), device=self._device),)

    def stage(self, resize: elastic.Resize, bridge: Group) -> Callable[[], None]:
        return self.experts.stage(resize, bridge, self._loads)

    def kv_memory(self) -> None:
        pass

    def warm_up(self, kv_memory: int | None) -> None:
        pass

    def switch(self, world: elastic.World, groups: Mapping[str, Group]) -> None:
        pass

    def verify(self, rank: int) -> None:
        wanted = self.experts.placement.slots[:, rank].tolist() if self.experts.placement else None
        found = [[tensor.mean().item() for (tensor,) in slots] for slots in self.experts.weights]
        _expect(found == wanted, f"the slots hold experts {found}, not {wanted}")


def _step(driver: EngineDriver) -> None:
    group = driver.groups["ep"]
    with group.guard():
        vote = torch.tensor([driver.vote], device=group.indexed_device)
        dist.all_reduce(vote, dist.ReduceOp.MAX, group.process_group)
    driver.stepped(int(vote.item()))


def _serves_in(driver: EngineDriver, size: int) -> bool:
    return driver.world is not None and driver.world.size == size and driver.state.can_step


def resize(me: CheckRank) -> str:
    """The last rank leaves, and its experts move while all keep stepping."""
    world = elastic.World.of(me.size, experts=2 * (me.size - 1), slots_per_rank=2)
    deadlines = elastic.Deadlines(prepare=me.timeout, step=me.timeout, roll_call=2 * me.timeout)
    engine = _ExpertsOnly(me, world)
    steps = 0
    with ExitStack() as opened:
        coordinator = None
        if me.rank == 0:
            coordinator = opened.enter_context(CoordinatorDriver(*me.store_address, world, deadlines=deadlines))
        me.meet("founded")
        driver = EngineDriver(*me.store_address, me.rank, engine, groups={"ep": me.device}, deadlines=deadlines)
        opened.enter_context(driver)
        start = time.monotonic()
        if coordinator:
            coordinator.resize(me.size - 1)
        while driver.active and not _serves_in(driver, me.size - 1):
            notices = coordinator.progress() if coordinator else []
            _expect(time.monotonic() < start + me.timeout, f"the resize did not end in {me.timeout:g} s")
            if coordinator and coordinator.state.idle:
                _expect(coordinator.world.size < me.size, f"the resize ended as: {'; '.join(map(str, notices))}")
            if driver.progress(wait=0.01) and _serves_in(driver, me.size):
                _step(driver)
                steps += 1
        seconds = time.monotonic() - start
        if driver.active:
            engine.verify(me.rank)
            _expect(_sum_of_ones(driver.groups["ep"]) == me.size - 1, "the new group sums wrongly")
        me.meet("resized")
    return f"{me.size} to {me.size - 1} ranks in {seconds:.1f} s, beside {steps} steps; every expert is in its slot"


def killed_peer(me: CheckRank) -> str:
    """The last rank is killed. The others must get an error rather than a result, stay alive, and regroup."""
    group = me.group("doomed")
    _expect(_sum_of_ones(group) == me.size, "the group sums wrongly")
    me.meet("summed")
    if me.rank == me.size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    group.timeout = min(_DEAD_PEER_SECONDS, me.timeout)
    start = time.monotonic()
    try:
        total = _sum_of_ones(group)
    except RuntimeError as error:
        if me.device != "cpu" and not isinstance(error, PeerError):
            raise
        seconds = time.monotonic() - start
    else:
        raise ExecError(f"a collective without its dead peer gave {total}, and raised nothing")
    group.destroy()
    survivors = me.group("survivors", me.size - 1)
    time.sleep(me.linger)
    _expect(_sum_of_ones(survivors) == me.size - 1, "the survivors' group sums wrongly")
    return f"the others got an error after {seconds:.1f} s, lived on, and regrouped"
