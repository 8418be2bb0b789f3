"""NIXL over UCX. It reports errors as exceptions.

This uses NIXL's bindings rather than its `nixl_agent` wrapper, whose progress thread cannot be made to
sleep, and so keeps a core busy while nothing moves.
"""

import base64
import json
import threading
import uuid
from collections import Counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from eeexec.errors import ExecError
from eeexec.transports._protocol import Setup, library, poll
from eeplan import PlanError
from eeplan._values import Ints, whole
from eeplan.kv import Descriptors

_INSTALL = "pip install nixl (without CUDA: pip install --no-deps nixl nixl-cu12)"
_NAP_MICROSECONDS = 10_000  # Traffic wakes the progress thread sooner.
_UNUSED_PEERS = 1024
_UCX = {"engine_config": "USE_MT_MUTEX=y"}  # Our threads share a UCX worker with it, and would spin on its lock.


class _MemoryPlace(NamedTuple):
    is_cuda: bool
    device: int

    def segment(self, api: Any) -> Any:
        return api.VRAM_SEG if self.is_cuda else api.DRAM_SEG


class Nixl:
    min_piece: ClassVar[int | None] = 32 * 1024
    push: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        device = setup.staging.device
        if device.type not in ("cpu", "cuda"):
            raise PlanError(
                f"transport='nixl' cannot reach a cache on {device}", "use 'mooncake' or 'torch'", field="transport"
            )
        api = library("nixl", _INSTALL)
        self.api = api
        self.sending = setup.sending
        self.timeout = setup.timeout
        self.place = _MemoryPlace(device.type == "cuda", device.index or 0)
        self.peers: Counter[str] = Counter()  # A peer's new link may open before its old one has closed.
        self.unused: dict[str, None] = {}  # peers with no link, oldest first
        self.lock = threading.Lock()
        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _NAP_MICROSECONDS
        config.syncMode = api.NIXL_THREAD_SYNC_RW
        spans = [(region.start, region.size, self.place.device, "") for region in setup.regions]
        self._regions = api.nixlRegDList(self.place.segment(api), spans)
        try:
            self.agent = api.nixlAgent(f"eeplan-{uuid.uuid4().hex}", config)
            self.agent.createBackend("UCX", _UCX)
            self.agent.registerMem(self._regions, [])
        except Exception as error:  # Its exceptions have no base of their own.
            raise ExecError(f"NIXL could not start and register {len(spans)} regions: {error}") from error

    def card(self) -> str:
        return json.dumps([*self.place, base64.b64encode(self.agent.getLocalMD()).decode()])

    def link(self, ours: str, theirs: str) -> "_Remote":
        return _Remote(self, theirs)

    def close(self) -> None:
        try:
            self.agent.deregisterMem(self._regions, [])
        finally:
            del self.agent


class _Remote:
    def __init__(self, owner: Nixl, card: str) -> None:
        cuda, index, metadata = json.loads(card)
        self._owner = owner
        self._place = _MemoryPlace(bool(cuda), whole("the peer's device", index))
        self._metadata = base64.b64decode(metadata, validate=True)
        self._name: str | None = None
        self._sound = True  # No copy has failed, so none may still be on its way.

    def _list(self, place: _MemoryPlace, addresses: Ints, lengths: Ints) -> Any:
        api = self._owner.api
        rows = np.column_stack([addresses, lengths, np.full_like(lengths, place.device)])
        return api.nixlXferDList(place.segment(api), rows)

    def connect(self) -> None:
        """UCX dials now, while the peer is known to have its port, and never dials again."""
        owner = self._owner
        with owner.lock:
            self._name = owner.agent.loadRemoteMD(self._metadata)
            owner.peers[self._name] += 1
            owner.unused.pop(self._name, None)

    def move(self, descriptors: Descriptors) -> None:
        owner = self._owner
        api = self._owner.api
        if self._name is None:
            self.connect()
        self._sound = False
        here, there = (descriptors.src, descriptors.dst) if owner.sending else (descriptors.dst, descriptors.src)
        request = owner.agent.createXferReq(
            api.NIXL_WRITE if owner.sending else api.NIXL_READ,
            self._list(owner.place, here, descriptors.lengths),
            self._list(self._place, there, descriptors.lengths),
            self._name,
            b"",
            [],
        )
        try:
            owner.agent.postXferReq(request, b"")
            poll(lambda: owner.agent.getXferStatus(request) == api.NIXL_SUCCESS, owner.timeout)
        finally:
            owner.agent.releaseXferReq(request)  # This does not stop a copy that UCX has begun.
        self._sound = True

    def close(self) -> None:
        """Over TCP, forgetting a live peer and meeting it again leaks a socket. So a sound endpoint is kept a while."""
        owner = self._owner
        if self._name is None:
            return
        with owner.lock:
            owner.peers -= Counter([self._name])
            if self._name in owner.peers:
                return
            owner.unused[self._name] = None
            if not self._sound or len(owner.unused) > _UNUSED_PEERS:
                name = next(iter(owner.unused)) if self._sound else self._name
                del owner.unused[name]
                owner.agent.invalidateRemoteMD(name)
