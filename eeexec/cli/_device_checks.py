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

_LAYERS = 8
_MODEL = Model(_LAYERS, [CacheGroup("kv", range(_LAYERS), 4, [Part("key", 128), Part("value", 128)])])
_LAYOUT = Layout(block_size=64)  # A block of one layer's keys is 64 KiB.
_DEAD_PEER_SECONDS = 5.0


@attrs.frozen
class Seat:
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

    def __init__(self, seat: Seat) -> None:
        self._device = seat.device
        self._blocks = 2 * seat.blocks
        shuffle = np.random.default_rng(0).permutation
        self._src = shuffle(self._blocks)[: seat.blocks]
        self._dst = shuffle(self._blocks)[: seat.blocks]
        routes = kv.plan_routes(_MODEL, _LAYOUT, _LAYOUT)
        self.transfer = routes.bind(range(seat.blocks * 64), self._src, self._dst)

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


def pack_ratios(seat: Seat, repeats: int) -> tuple[float, float]:
    """The speeds of packing and of unpacking, each over that of one contiguous copy: medians of interleaved runs."""
    request = _ShuffledRequest(seat)
    backend = devices.get(seat.device)
    source, _ = request.cache(seed=1)
    target, pages = request.cache(seed=None)
    (leg,) = request.transfer.sends(0)
    staging = torch.zeros(leg.total_bytes, dtype=torch.uint8, device=seat.device)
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


def pack(seat: Seat) -> str:
    packing, unpacking = pack_ratios(seat, repeats=5)
    return f"every byte is right; packs at {packing:.2f} and unpacks at {unpacking:.2f} of a contiguous copy's speed"


def transfer(transport: str, seat: Seat) -> str:
    """The first half of the ranks send to the second half, which is on other machines if there are any."""
    request = _ShuffledRequest(seat)
    half = seat.size // 2
    sends = seat.rank < half
    source_rank = seat.rank % half
    cache, pages = request.cache(seed=source_rank if sends else None)
    options: dict[str, Any] = {"transport": transport, "host": seat.host, "timeout": seat.timeout}
    with Sender(cache, **options) if sends else Receiver(cache, **options) as end:
        addresses = seat.meet("addresses", end.address if isinstance(end, Sender) else None)
        for name in ("connecting", "connected"):
            seat.meet(name)
            start = time.perf_counter()
            if isinstance(end, Sender):
                end.send(name, request.transfer).wait()
            elif seat.rank < 2 * half:
                end.receive(name, request.transfer, [addresses[source_rank]]).wait()
        seconds = max(seat.meet("moved", time.perf_counter() - start))
        if half <= seat.rank < 2 * half:
            request.verify(pages, seed=source_rank)
        seat.meet("verified")
    size = request.transfer.total_bytes
    return f"every byte is right; {format_bytes(size)} at {size / seconds / 1e9:.2f} GB/s for each pair"


def sync(seat: Seat) -> str:
    config = step.SyncConfig(dp=seat.size, device=torch.device(seat.device).type, prefer_device=True, row_width=11)
    group = seat.group("step")
    exchange = DPSync(config, timeout=seat.timeout).exchange
    times = []
    for first in range(1, 21):
        row = step.sync_row(config, step.Batch(step.Mode.DECODE, requests=first + seat.rank))
        start = time.perf_counter()
        tokens = exchange(group, row).tokens
        times.append(time.perf_counter() - start)
        _expect(tokens == tuple(range(first, first + seat.size)), f"the ranks' token counts arrived as {tokens}")
    seat.meet("synced")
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


def sleep(seat: Seat) -> str:
    group = seat.group("sleep")
    weights = _Weights(seat.device)

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        output = hidden * weights.tensor[:8]
        dist.all_reduce(output, group=group.process_group)
        return output

    def check_replay(when: str) -> None:
        with group.guard():
            output = graphs.replay(4, torch.ones(3, 8, device=seat.device)).tolist()
        _expect(output == [[3.0 * seat.size] * 8] * 3, f"the graph's output is wrong {when}")

    graphs = devices.Graphs(
        forward, lambda rows: (torch.zeros(rows, 8, device=seat.device),), (1, 4), device=seat.device
    )
    with group.guard():
        graphs.capture()
    sleeper = Sleeper(seat.device, groups={"ep": group}, graphs={"main": graphs}, memory={"weights": weights})
    check_replay("before any sleep")
    for _ in range(2):
        seat.meet("stepped")
        asleep = sleeper.sleep()
        awake = sleeper.wake()
        check_replay("after a wake")
    seat.meet("woken")
    return (
        f"a graph with a collective replays alike after a wake. Sleep: {asleep._headline()}; wake: {awake._headline()}"
    )


class _ExpertsOnly:
    """`eeexec.elastic.Hooks` for a model of nothing but experts. Each is filled with its own number."""

    sleeper = None

    def __init__(self, seat: Seat, world: elastic.World) -> None:
        self._device = seat.device
        self._loads = np.ones((2, world.experts))
        self.counters = (0, 0, 0)
        placement = experts.place(self._loads, world.size, world.slots_per_rank)
        weights = [[self._expert(0, number) for number in row] for row in placement.slots[:, seat.rank].tolist()]
        self.experts = Experts(weights, placement, reload=self._expert, timeout=seat.timeout)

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


def resize(seat: Seat) -> str:
    """The last rank leaves, and its experts move while all keep stepping."""
    world = elastic.World.of(seat.size, experts=2 * (seat.size - 1), slots_per_rank=2)
    deadlines = elastic.Deadlines(prepare=seat.timeout, step=seat.timeout, roll_call=2 * seat.timeout)
    engine = _ExpertsOnly(seat, world)
    steps = 0
    with ExitStack() as opened:
        coordinator = None
        if seat.rank == 0:
            coordinator = opened.enter_context(CoordinatorDriver(*seat.store_address, world, deadlines=deadlines))
        seat.meet("founded")
        driver = EngineDriver(*seat.store_address, seat.rank, engine, groups={"ep": seat.device}, deadlines=deadlines)
        opened.enter_context(driver)
        start = time.monotonic()
        if coordinator:
            coordinator.resize(seat.size - 1)
        while driver.active and not _serves_in(driver, seat.size - 1):
            notices = coordinator.progress() if coordinator else []
            _expect(time.monotonic() < start + seat.timeout, f"the resize did not end in {seat.timeout:g} s")
            if coordinator and coordinator.state.idle:
                _expect(coordinator.world.size < seat.size, f"the resize ended as: {'; '.join(map(str, notices))}")
            if driver.progress(wait=0.01) and _serves_in(driver, seat.size):
                _step(driver)
                steps += 1
        seconds = time.monotonic() - start
        if driver.active:
            engine.verify(seat.rank)
            _expect(_sum_of_ones(driver.groups["ep"]) == seat.size - 1, "the new group sums wrongly")
        seat.meet("resized")
    return f"{seat.size} to {seat.size - 1} ranks in {seconds:.1f} s, beside {steps} steps; every expert is in its slot"


def killed_peer(seat: Seat) -> str:
    """The last rank is killed. The others must get an error rather than a result, stay alive, and regroup."""
    group = seat.group("doomed")
    _expect(_sum_of_ones(group) == seat.size, "the group sums wrongly")
    seat.meet("summed")
    if seat.rank == seat.size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    group.timeout = min(_DEAD_PEER_SECONDS, seat.timeout)
    start = time.monotonic()
    try:
        total = _sum_of_ones(group)
    except RuntimeError as error:
        if seat.device != "cpu" and not isinstance(error, PeerError):
            raise
        seconds = time.monotonic() - start
    else:
        raise ExecError(f"a collective without its dead peer gave {total}, and raised nothing")
    group.destroy()
    survivors = seat.group("survivors", seat.size - 1)
    time.sleep(seat.linger)
    _expect(_sum_of_ones(survivors) == seat.size - 1, "the survivors' group sums wrongly")
    return f"the others got an error after {seconds:.1f} s, lived on, and regrouped"
