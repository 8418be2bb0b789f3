"""One generation: a transport with the cache and fresh staging registered, and its links. Every call may block."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from eeexec.errors import ExecError
from eeexec.kv._cache import Cache
from eeexec.kv._handle import log
from eeexec.kv._sockets import need_descriptors
from eeexec.kv._tensors import align, extents_of
from eeexec.transports import TRANSPORTS, Link, Setup, Transport
from eeplan import kv
from eeplan.kv._regions import HCCL_REGIONS
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._settings import SLOTS
from eeplan.kv.exchange._terms import Profile

_NPU_ALIGNMENT = 2 * 2**20
_FILE_DESCRIPTORS = {"nixl": 4, "mooncake": 5}  # the most that one link opens
_MOST_FILE_DESCRIPTORS = 12  # on any other transport


class Generation:
    _staging: torch.Tensor

    def __init__(self, cache: Cache, profile: Profile, *, sending: bool, host: str, timeout: float) -> None:
        self._cache = cache
        self._profile = profile
        self._sending = sending
        self._host = host
        self._timeout = timeout
        self._transport: Transport | None = None
        self._lock = threading.Lock()
        self._cards: dict[p.LinkId, str] = {}  # ours, until the link is made
        self._links: dict[p.LinkId, Link] = {}

    def open(self) -> Transport:
        with self._lock, _current(self._cache.device):  # On Ascend, Mooncake binds to the calling thread's device.
            if self._transport is None:
                kind = TRANSPORTS[self._profile.transport]
                self._staging = _allocate(SLOTS * self._profile.slot_bytes, self._cache.device)
                regions: tuple[kv.Region, ...] = ()
                copies_by_address = kind.min_piece is not None
                if copies_by_address:
                    extents = [*self._cache.extents(), *extents_of(self._staging)]
                    most = HCCL_REGIONS if self._cache.device.type == "npu" else None
                    regions = kv.plan_regions(extents, max_regions=most).regions
                self._transport = kind(Setup(self._sending, self._host, self._staging, regions, self._timeout))
            return self._transport

    def close(self) -> None:
        if self._transport is not None:
            try:
                self._transport.close()
            except Exception:
                log.exception("A transport did not close cleanly")
            self._transport = None
            del self._staging

    def hello(self, link: p.LinkId) -> p.Hello:
        opening = len(self._cards) + 1
        need_descriptors(opening * _FILE_DESCRIPTORS.get(self._profile.transport, _MOST_FILE_DESCRIPTORS))
        self._cards[link] = self.open().card()
        return p.Hello(self._profile, self._cards[link], self._staging.data_ptr())

    def link(self, effect: p.OpenLink) -> None:
        if effect.link not in self._cards:
            raise ExecError("there was no hello")
        try:
            link = self.open().link(self._cards[effect.link], effect.card)
            self._links[effect.link] = link
            if effect.copies and hasattr(link, "connect"):
                link.connect()
        finally:
            del self._cards[effect.link]

    def unlink(self, link: p.LinkId) -> None:
        self._cards.pop(link, None)
        if link in self._links:
            self._links.pop(link).close()

    def stage(self, effect: p.StagePack) -> None:
        """Pack or unpack, and wait for the device to finish: engines and peers know nothing of streams."""
        arenas = self._cache._arenas
        copy = arenas.gather if self._sending else arenas.scatter
        for rows in effect.step.rows("src" if self._sending else "dst"):
            copy(rows, self._staging, effect.slot * self._profile.slot_bytes)
        if not self._staging.is_cpu:
            torch.get_device_module(self._cache.device).current_stream().synchronize()

    def move(self, effect: p.MovePack) -> None:
        link = self._links[effect.pack.link]
        if effect.in_place is not None:
            link.move(effect.in_place.descriptors())
            return
        local = self._staging.data_ptr() + effect.slot * self._profile.slot_bytes
        src, dst = (local, effect.remote) if self._sending else (effect.remote, local)
        link.move(kv.Descriptors(*np.array([[src], [dst], [effect.size]])))


def _current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device.index)


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.empty(size, np.uint8))  # numpy asks for huge pages, which copy faster.
    if device.type == "npu":
        return align(torch.empty(size + _NPU_ALIGNMENT, dtype=torch.uint8, device=device), _NPU_ALIGNMENT)[:size]
    return torch.empty(size, dtype=torch.uint8, device=device)
