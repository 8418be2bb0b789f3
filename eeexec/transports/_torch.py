"""torch.distributed: gloo, NCCL or HCCL, on a group of two ranks for each link.

A wait that expires breaks a whole group, and NCCL ignores tags, so pairs share nothing. They meet at a store
that the sender serves.
"""

import json
import time
import uuid
from contextlib import nullcontext
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist

from eeexec import devices
from eeexec.devices._work import finish
from eeexec.errors import ExecError
from eeexec.groups import connect_store, serve_store
from eeexec.transports._protocol import Setup
from eeexec.transports._turns import PairTurns
from eeplan.kv import Descriptors


class _PairCard(NamedTuple):
    """A pair meets at the sender's store, under the sender's `name`."""

    device: str
    host: str
    port: int
    name: str


class Torch:
    min_piece: ClassVar[int | None] = None
    push: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._store = serve_store(setup.host, 0, setup.timeout) if setup.sending else None

    def card(self) -> str:
        port = self._store.port if self._store is not None else 0
        return json.dumps(_PairCard(self._setup.staging.device.type, self._setup.host, port, uuid.uuid4().hex))

    def link(self, ours: str, theirs: str) -> "_Pair":
        setup = self._setup
        peer = _PairCard(*json.loads(theirs))
        if peer.device != setup.staging.device.type:
            raise ExecError(f"torch.distributed cannot join a cache on {setup.staging.device} to one on {peer.device}")
        sender = _PairCard(*json.loads(ours)) if setup.sending else peer
        return _Pair(setup, f"eeplan_kv_{sender.name}", connect_store(sender.host, sender.port, setup.timeout))

    def close(self) -> None:
        del self._store, self._setup


class _Pair:
    def __init__(self, setup: Setup, name: str, store: dist.Store) -> None:
        self._setup = setup
        self._keys = dist.PrefixStore(name, store)
        self._device = devices.get(str(setup.staging.device))
        self._group = self._device.connect_pair(self._keys, name, 0 if setup.sending else 1, setup.timeout)
        self._turns: PairTurns | None = None
        try:
            if not setup.staging.is_cpu:
                deadline = time.monotonic() + setup.timeout
                self._turns = PairTurns(setup.staging.device, self._keys, setup.sending, deadline)
            self._prove(name)
        except BaseException:
            self.close()
            raise

    def _prove(self, name: str) -> None:
        """The first send builds the communicator. It also shows that no other process has taken a port meanwhile."""
        expected = torch.tensor(list(name.encode()), dtype=torch.uint8, device=self._setup.staging.device)
        token = expected if self._setup.sending else torch.zeros_like(expected)
        self._transfer(token)
        if not torch.equal(token, expected):
            raise ExecError("torch.distributed connected to another process than the one that shook hands")

    def move(self, descriptors: Descriptors) -> None:
        staging = self._setup.staging
        start = int((descriptors.src if self._setup.sending else descriptors.dst)[0]) - staging.data_ptr()
        self._transfer(staging[start : start + descriptors.total_bytes])

    def _transfer(self, tensor: torch.Tensor) -> None:
        deadline = time.monotonic() + self._setup.timeout
        with nullcontext() if self._turns is None else self._turns.both(deadline):
            work = self._group.send([tensor], 1, 0) if self._setup.sending else self._group.recv([tensor], 0, 0)
            finish(work, tensor.device, deadline)

    def close(self) -> None:
        self._device.disconnect(self._group)
        if self._setup.sending:
            for key in self._keys.list_keys():
                self._keys.delete_key(key)
        del self._group, self._keys, self._turns, self._setup
