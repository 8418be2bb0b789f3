"""What each rank does in `eeplan rehearse`.

Every cell is filled with a hash of its layer, head and token, so a receiver works out alone what each byte of
its cache must be, including the bytes that the transfer must leave alone.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
import torch.distributed as dist

from eeexec import PeerError, local
from eeexec.cli import _torchrun
from eeexec.kv import Cache, Handle, Receiver, Sender
from eeplan import Layout, PlanError, kv
from eeplan._values import Ints, ceil_div
from eeplan.kv._check import deal
from eeplan.kv._tables import Blocks
from eeplan.layout import table_length
from eeplan.views import format_bytes

_MAX_LOCAL_RANKS = 64
_MAX_FAULTS = 3  # that one rank reports
_PHASES = ("warming up", "moving")  # The first pass also pays for connections.


class Result(NamedTuple):
    total_bytes: int
    seconds: float
    faults: list[str]
    speaks: bool  # Under torchrun, one rank prints for all.


@attrs.frozen
class Rehearsal:
    routes: kv.Routes
    tokens: range
    request_key: int
    transport: str
    device: str
    timeout: float

    @property
    def size(self) -> int:
        return self.routes.prefill.ranks + self.routes.decode.ranks

    def run(self) -> Result:
        if self.device != "cpu" and not (hasattr(torch, self.device) and getattr(torch, self.device).is_available()):
            raise PlanError(
                f"--device={self.device}, but torch finds no such device", "use --device cpu", field="--device"
            )
        if _torchrun.is_launcher():
            return self._under_torchrun()
        need = sum(self._cache_bytes(side) for side in (self.routes.prefill, self.routes.decode))
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        if self.size > _MAX_LOCAL_RANKS or (need > room and self.device == "cpu"):
            raise PlanError(
                f"{self.size} ranks with {format_bytes(need)} of cache are too much for one machine (at most "
                f"{_MAX_LOCAL_RANKS} ranks and {format_bytes(room)})",
                "use fewer ranks or --tokens, or use torchrun",
            )
        first, *_ = local.run(self._locally, self.size, timeout=5 * self.timeout)
        assert first is not None, "no rank may die"
        return first

    def _locally(self, me: local.Rank) -> Result:
        os.environ.setdefault("UCX_NET_DEVICES", local.LOOPBACK)
        os.environ.setdefault("UCX_TLS", "tcp" if self.device == "cpu" else "all")
        return self._run_rank(me.store(self.timeout), me.rank, me.rank, me.host)

    def _under_torchrun(self) -> Result:
        if (given := os.environ.get("WORLD_SIZE")) != str(self.size):
            raise PlanError(
                f"torchrun started {given} ranks, but the two layouts have {self.size}", f"start {self.size}"
            )
        store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=self.timeout)))
        host = _torchrun.host()
        return self._run_rank(
            dist.PrefixStore("eeplan/rehearse", store), rank, int(os.environ.get("LOCAL_RANK", 0)), host
        )

    def _blocks(self, layout: Layout) -> dict[str, int]:
        """How many blocks each group gets: what the prompt needs, and a few that must stay untouched."""
        counts = {}
        for name, (shard, *_) in layout.shards(self.routes.model).items():
            counts[name] = table_length(self.routes.model.group(name), shard.share, self.tokens.stop) + 2
        return counts

    def _cache_bytes(self, layout: Layout) -> int:
        blocks = self._blocks(layout)
        model = self.routes.model
        return sum(
            blocks[name] * share.block_size * len(layers) * len(heads) * model.group(name).cell_bytes
            for name, shards in layout.shards(model).items()
            for layers, heads, share in shards
        )

    def _contents(self, cache: Cache, tables: dict[str, Ints]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """(name, bytes as they are, bytes as they should be) for each tensor of the cache."""
        model = self.routes.model
        for name, shards in cache.layout.shards(model).items():
            group = model.group(name)
            layers, heads, share = shards[cache.rank]
            span = group.positions(self.tokens, self.tokens)
            tokens = np.arange(span.start, span.stop)
            holder, slots = deal(group, tokens, share, Blocks(0, tables[name].astype(np.uint32).tobytes()))
            tokens = tokens[holder == share.turn]
            slots = slots[holder == share.turn]
            for layer in layers:
                for part, tensor in zip(group.parts, cache.tensors[name, layer], strict=True):
                    actual = tensor.view(torch.uint8).flatten(0, 1)
                    wanted = np.zeros(actual.shape, np.uint8)
                    if layer < model.layers or self.routes.draft:
                        wanted[slots] = _noise(f"{name} {layer} {part.name}", tokens, heads, part.nbytes)
                    yield f"{name} layer {layer} {part.name}", actual, torch.from_numpy(wanted).to(cache.device)

    def _tables(self) -> list[dict[str, Ints]]:
        """Prefill's and decode's, by group: all of a cache's blocks, shuffled alike on every rank."""
        shuffle = np.random.default_rng(0).permutation
        layouts = self.routes.prefill, self.routes.decode
        return [{name: shuffle(count) for name, count in self._blocks(layout).items()} for layout in layouts]

    def _own_device(self, local_rank: int) -> torch.device:
        if self.device == "cpu":
            return torch.device("cpu")
        api = getattr(torch, self.device)
        device = torch.device(self.device, local_rank % api.device_count())
        api.set_device(device)
        return device

    def _run_rank(self, store: dist.Store, rank: int, local_rank: int, host: str) -> Result:
        """Prefill's ranks come first."""
        model = self.routes.model
        prefill = self.routes.prefill
        decode = self.routes.decode
        device = self._own_device(local_rank)
        src_tables, dst_tables = self._tables()
        transfer = self.routes.bind(self.tokens, src_tables, dst_tables, request_key=self.request_key)
        meetings = _Meetings(store, rank, self.size, self.timeout, transfer.total_bytes)
        options: dict[str, Any] = {"transport": self.transport, "host": host, "timeout": self.timeout}
        if rank < prefill.ranks:
            cache = Cache.zeros(model, prefill, rank, self._blocks(prefill), device=device)
            with Sender(cache, **options) as sender:
                for _, actual, wanted in self._contents(cache, src_tables):
                    actual.copy_(wanted)
                meetings.meet("filling caches", sender.address)
                for phase in _PHASES:
                    seconds = meetings.timed(phase, partial(sender.send, phase, transfer), counts_bytes=False)
                faults = meetings.meet("verifying", [])
        else:
            cache = Cache.zeros(model, decode, rank - prefill.ranks, self._blocks(decode), device=device)
            with Receiver(cache, **options) as receiver:
                senders = meetings.meet("filling caches")[: prefill.ranks]
                for phase in _PHASES:
                    for tensor in itertools.chain(*cache.tensors.values()):
                        tensor.view(torch.uint8).zero_()
                    receive = partial(receiver.receive, phase, transfer, senders)
                    seconds = meetings.timed(phase, receive, counts_bytes=True)
                faults = meetings.meet("verifying", self._faults(cache, dst_tables)[:_MAX_FAULTS])
        return Result(transfer.total_bytes, seconds, list(itertools.chain(*faults)), speaks=rank == 0)

    def _faults(self, cache: Cache, tables: dict[str, Ints]) -> list[str]:
        return [
            f"decode rank {cache.rank}: {int((actual != wanted).sum()):,} wrong bytes in {name}"
            for name, actual, wanted in self._contents(cache, tables)
            if not torch.equal(actual, wanted)
        ]


def _noise(label: str, tokens: Ints, heads: range, size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """[token, head, byte]: bytes that differ for each label, token, head and position in the cell."""
    seeds = (tokens.astype(np.uint64)[:, None] << np.uint64(20)) + np.array(heads, np.uint64) + np.uint64(1)
    seeds *= np.uint64(0x9E3779B97F4A7C15)
    seeds ^= seeds >> np.uint64(32)
    columns = np.random.default_rng(list(label.encode())).integers(2**64, size=ceil_div(size, 8), dtype=np.uint64)
    words = np.asarray(seeds[:, :, None] * (columns | np.uint64(1)), np.uint64)
    return words.view(np.uint8)[:, :, :size]


@attrs.define
class _Meetings:
    """The ranks' meeting points in the store. Rank 0 reports progress while it waits."""

    store: dist.Store
    rank: int
    size: int
    timeout: float
    total_bytes: int
    _reported: float = attrs.field(factory=time.monotonic, init=False)

    def _report(self, phase: str) -> None:
        if self.rank == 0 and time.monotonic() - self._reported > 2:
            self._reported = time.monotonic()
            moved = self.store.add(f"{phase}/bytes", 0)
            share = f": {format_bytes(moved)} of {format_bytes(self.total_bytes)}" if moved else "..."
            print(f"{phase}{share}", file=sys.stderr, flush=True)

    def meet(self, phase: str, value: object = None) -> list[Any]:
        """Wait for every rank, and return the value that each brought."""
        keys = [f"{phase}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + self.timeout
        self.store.set(keys[self.rank], json.dumps(value))
        while not self.store.check(keys):
            if time.monotonic() > deadline:
                self._refuse_latecomers(phase, keys)
            self._report(phase)
            time.sleep(0.005)
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def _refuse_latecomers(self, phase: str, keys: list[str]) -> None:
        late = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
        if late:
            raise PeerError(f"ranks {late} were still {phase} after {self.timeout:g} s; raise --timeout", late[0])

    def timed(self, phase: str, post: Callable[[], Handle], *, counts_bytes: bool) -> float:
        """All ranks post together. The result is the seconds that the slowest took."""
        self.meet(f"before {phase}")
        start = time.perf_counter()
        handle = post()
        counted = 0
        while not _ends_soon(handle):
            if counts_bytes:
                moved = handle.moved_bytes
                self.store.add(f"{phase}/bytes", moved - counted)
                counted = moved
            self._report(phase)
        seconds = time.perf_counter() - start
        if counts_bytes:
            self.store.add(f"{phase}/bytes", handle.moved_bytes - counted)
        return float(max(self.meet(phase, seconds)))


def _ends_soon(handle: Handle) -> bool:
    try:
        handle.wait(0.5)
    except TimeoutError:
        return False
    return True
