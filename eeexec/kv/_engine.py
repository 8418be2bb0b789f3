"""A transport with its registered memory, which lanes borrow."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from eeexec.errors import ExecError
from eeexec.kv._cache import Cache
from eeexec.kv._tensors import align, extents_of
from eeexec.transports import TRANSPORTS, Setup
from eeplan import kv
from eeplan.kv._regions import HCCL_REGIONS
from eeplan.kv._steps import Hello

SLOTS = 8
_NPU_ALIGNMENT = 2 * 2**20


class Engine:
    """One life of a transport, from registering the cache and the staging slots to unregistering them.

    No library can withdraw a copy. So after one is lost track of, the engine is retired: lanes move to a new
    one, the last to leave destroys this one, and only then is the copy's target safe to use again.
    """

    def __init__(self, cache: Cache, hello: Hello, *, sending: bool, host: str, timeout: float) -> None:
        kind, pack_bytes = TRANSPORTS[hello.transport], hello.pack_bytes
        npu, size = cache.device.type == "npu", SLOTS * pack_bytes
        if cache.device.type == "cpu":
            staging = torch.from_numpy(np.empty(size, np.uint8))  # numpy asks for huge pages, which copy faster.
        else:
            staging = torch.empty(size + npu * _NPU_ALIGNMENT, dtype=torch.uint8, device=cache.device)
            staging = align(staging, _NPU_ALIGNMENT)[:size] if npu else staging
        regions: tuple[kv.Region, ...] = ()
        if kind.min_piece is not None:
            extents = [*cache.extents(), *extents_of(staging)]
            regions = kv.plan_regions(extents, max_regions=HCCL_REGIONS if npu else None).regions
        self.transport = kind(Setup(sending, host, staging, regions, timeout))
        self.hello, self.retired = hello, False
        self._staging: torch.Tensor | None = staging  # Slots that are never given back must outlive the transport.
        self._timeout = timeout
        self._free: queue.LifoQueue[torch.Tensor] = queue.LifoQueue()  # The last one used is still in cache.
        for slot in staging.view(SLOTS, pack_bytes):
            self._free.put(slot)
        self._users, self._lock = 0, threading.Lock()
        self._on_close: list[Callable[[], object]] = []

    def borrow(self) -> bool:
        with self._lock:
            self._users += not self.retired
            return not self.retired

    def give_back(self) -> None:
        with self._lock:
            self._users -= 1
            self._close_if_unused()

    def retire(self, then: Callable[[], object] | None = None) -> None:
        """Take no new lane. `then` is called when nothing can land any more."""
        with self._lock:
            self.retired = True
            self._on_close += [then] if then else []
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        if not self.retired or self._users or self._staging is None:
            return
        try:
            self.transport.close()
        except Exception:
            logging.getLogger(__name__).exception("a transport did not close cleanly")
        self._staging, self._free = None, queue.LifoQueue()
        while self._on_close:
            self._on_close.pop()()

    @contextmanager
    def slot(self, size: int) -> Iterator[torch.Tensor]:
        """`size` bytes of staging. Size 0 takes no slot."""
        if not size:
            yield torch.empty(0)
            return
        try:
            slot = self._free.get(timeout=self._timeout)
        except queue.Empty:
            raise ExecError(f"stalled peers kept all {SLOTS} staging slots for {self._timeout:g} s") from None
        try:
            yield slot[:size]
        except Unsettled:
            raise
        except BaseException:
            self._free.put(slot)
            raise
        self._free.put(slot)


class Unsettled(ExecError):
    """A copy into this process failed, or its sender fell silent, and bytes may still land."""
