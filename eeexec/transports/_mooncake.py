"""Mooncake's transfer engine, with peer-to-peer metadata. It reports errors as return codes.

An engine is known only by two ports that it draws at random, and its peers forget nothing. They cache its metadata
by "host:port" for good (`TransferMetadata::getSegmentID`). Over TCP they also pool sockets by its data port,
reconnect to whoever has that port now, and are asked only whether the address is registered there. So a link:

- spells the peer's name in a way that this engine has not seen, and so fetches its metadata anew;
- reads the peer's token, which proves who answers and uses up any dead pooled sockets;
- over TCP, reads the token again before it writes, and writes one entry at a time. That entry takes the socket that
  the token came by, and fails if the socket has died. In a batch, the later entries would reconnect.
"""

import glob
import itertools
import json
import os
import secrets
import threading
from collections import Counter
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from eeexec.errors import ExecError
from eeexec.transports._protocol import Setup, library, poll
from eeplan._values import whole
from eeplan.kv import Descriptors, transfer_timeout_ms

_INSTALL = (
    "pip install mooncake-transfer-engine (for CUDA 12; add -cuda13, -npu or -non-cuda to the name for the others); "
    "it also needs libibverbs (apt-get install libibverbs1)"
)

# Over TCP, entries past the 1,024 that may queue for a peer fail, at once or within a second. Where the
# connection pool is off, each entry of a batch takes a socket instead.
_BATCH = 256
_SOCKETS = 4  # that it pools for each peer, unless MC_TCP_LANES_PER_PEER allows more
_MOST_SOCKETS = 16
_TOKEN = 16  # bytes
_INBOXES = 8192  # one for each link, to read a token into
_DEPARTED = 64  # peers whose pooled sockets may still be open
_SWEEP_SECONDS = 0.05

# What `transfer_check_status` returns.
_SUCCEEDED = 1
_RUNNING = 0
_FAILED = -1
_TIMED_OUT = -2

_CODES = {
    -1: "invalid argument or general failure",
    -2: "too many requests",
    -3: "address not registered",
    -6: "device not found",
    -7: "overlapping addresses",
    -102: "socket error",
    -200: "metadata error",
    -202: "RDMA context error",
    -302: "out of memory",
}


def _check(action: str, code: int) -> None:
    if code:
        raise ExecError(f"Mooncake could not {action}: code {code} ({_CODES.get(code, 'see its log')})")


class _Card(NamedTuple):
    host: str
    port: int
    token_address: int
    token: str


class Mooncake:
    min_piece: ClassVar[int | None] = 256 * 1024
    push: ClassVar[bool] = False  # A read changes no other process, and may take many entries at once.

    def __init__(self, setup: Setup) -> None:
        self.sending = setup.sending
        self.timeout = setup.timeout
        self.engine = library("mooncake.engine", _INSTALL).TransferEngine()
        # "rdma" falls back on TCP where there is no RDMA device.
        protocol = "ascend" if setup.staging.device.type == "npu" else "rdma"
        if protocol == "ascend":  # Mooncake's own default gives up while RDMA still retries.
            os.environ["ASCEND_TRANSFER_TIMEOUT"] = str(transfer_timeout_ms(os.environ))
        has_fabric = protocol == "ascend" or glob.glob("/dev/infiniband/uverbs*")
        self.over_tcp = "MC_FORCE_TCP" in os.environ or not has_fabric
        self.has_tokens = self.over_tcp or protocol == "rdma"  # Ascend's transport reaches device memory alone.
        host = f"[{setup.host}]" if ":" in setup.host else setup.host
        _check(f"start on {host}", self.engine.initialize(host, "P2PHANDSHAKE", protocol, ""))
        self.tokens = np.zeros((1 + _INBOXES, _TOKEN), np.uint8)  # ours, then the inboxes
        self.tokens[0] = list(secrets.token_bytes(_TOKEN))
        self._card = _Card(host, self.engine.get_rpc_port(), self.tokens.ctypes.data, self.tokens[0].tobytes().hex())
        self.lock = threading.Lock()
        self.spellings: Counter[tuple[str, int]] = Counter()  # how many names each host and port has had
        self.links = itertools.count()
        self.connects = 0  # reads that may have opened a socket to a new process
        self.departed: dict[_Card, _Segment] = {}
        regions = [(region.start, region.size) for region in setup.regions]
        if self.has_tokens:
            regions.append((self.tokens.ctypes.data, self.tokens.nbytes))
        self._starts = [start for start, _ in regions]
        sizes = [size for _, size in regions]
        _check(f"register {len(sizes)} regions", self.engine.batch_register_memory(self._starts, sizes))

    def card(self) -> str:
        return json.dumps(self._card)

    def link(self, ours: str, theirs: str) -> "_Segment":
        return _Segment(self, _Card(*json.loads(theirs)))

    def close(self) -> None:
        code = self.engine.batch_unregister_memory(self._starts)
        self.departed.clear()
        del self.engine  # It has no call to stop it. Its destructor closes its ports and joins its threads.
        _check("unregister its regions", code)


class _Segment:
    def __init__(self, owner: Mooncake, card: _Card) -> None:
        self._owner = owner
        self._card = card
        self._name: str | None = None
        self._broken = False
        self._sockets = 1  # the most that the engine may have opened for it
        self._inbox = owner.tokens[1 + next(owner.links) % _INBOXES]

    def connect(self) -> None:
        owner = self._owner
        card = self._card
        with owner.lock:
            zeros = "0" * owner.spellings[card.host, card.port]  # Before the port, they make a name that is new.
            owner.spellings[card.host, card.port] += 1
            departed = [segment for other, segment in owner.departed.items() if other != card]
            owner.departed = {}
        for segment in departed:
            segment._close_dead_sockets()
        self._name = f"{card.host}:{zeros}{whole('port', card.port, 1, 65_535)}"
        if not owner.has_tokens:
            return
        if hasattr(owner.engine, "send_probe"):  # The first copy would wait for a silent peer under the engine's lock.
            _check(f"reach {card.host}:{card.port}", owner.engine.send_probe(self._name))
        if not any(self._shows_token(connecting=True) for _ in range(_MOST_SOCKETS + 1)):
            raise ExecError(f"Mooncake does not reach the peer's engine at {card.host}:{card.port}; see its log")

    def move(self, descriptors: Descriptors) -> None:
        if self._broken:
            raise ExecError("an earlier copy on this link has failed")
        try:
            if self._name is None:
                self.connect()
            self._move(descriptors)
        except BaseException:
            self._broken = True
            raise

    def _move(self, descriptors: Descriptors) -> None:
        owner = self._owner
        ends = (descriptors.src, descriptors.dst) if owner.sending else (descriptors.dst, descriptors.src)
        columns = [column.tolist() for column in (*ends, descriptors.lengths)]
        if owner.sending and owner.over_tcp:
            self._write_each(list(zip(*columns, strict=True)))
            return
        verb = "write" if owner.sending else "read"
        self._sockets = max(self._sockets, min(len(descriptors), _SOCKETS))
        for first in range(0, len(descriptors), _BATCH):
            batch = [column[first : first + _BATCH] for column in columns]
            if len(descriptors) - first == 1:  # A single entry can be polled, which leaves the core to packing.
                self._wait(verb, getattr(owner.engine, f"batch_transfer_async_{verb}")(self._name, *batch))
            else:  # This call spins, for MC_TRANSFER_TIMEOUT at most. No other reports on a whole batch.
                _check(verb, getattr(owner.engine, f"batch_transfer_sync_{verb}")(self._name, *batch))

    def _write_each(self, entries: list[tuple[int, int, int]]) -> None:
        owner = self._owner
        proven_at = None
        for local, remote, length in entries:
            ticket = None
            while ticket is None:
                if proven_at != owner.connects:  # Another link may have put a new process behind our pooled sockets.
                    proven_at = owner.connects
                    if not self._shows_token(connecting=False):
                        raise ExecError("Mooncake no longer reaches the process that shook hands")
                with owner.lock:
                    if proven_at == owner.connects:
                        ticket = owner.engine.batch_transfer_async_write(self._name, [local], [remote], [length])
            self._wait("write", ticket)

    def _shows_token(self, *, connecting: bool, timeout: float | None = None) -> bool:
        owner = self._owner
        if connecting:
            with owner.lock:
                owner.connects += 1
        self._inbox[:] = 0
        entry = [self._inbox.ctypes.data], [self._card.token_address], [_TOKEN]
        status = self._final_status(owner.engine.batch_transfer_async_read(self._name, *entry), timeout)
        return status == _SUCCEEDED and self._inbox.tobytes().hex() == self._card.token

    def _wait(self, verb: str, ticket: int) -> None:
        status = self._final_status(ticket, None)
        if status != _SUCCEEDED:
            raise ExecError(f"Mooncake could not {verb}: {'it timed out' if status == _TIMED_OUT else 'see its log'}")

    def _final_status(self, ticket: int, timeout: float | None) -> int:
        """The status that an entry ends with. One that could not be submitted has no ticket."""
        if not ticket:
            return _FAILED
        status = _RUNNING

        def finished() -> bool:
            nonlocal status
            status = int(self._owner.engine.transfer_check_status(ticket))
            return status != _RUNNING

        poll(finished, timeout or self._owner.timeout)
        return status

    def close(self) -> None:
        """The engine has no call to forget a peer. The next link to connect closes this one's sockets."""
        owner = self._owner
        if self._name is not None and owner.over_tcp:
            with owner.lock:
                owner.departed[self._card] = self
                if len(owner.departed) > _DEPARTED:
                    del owner.departed[next(iter(owner.departed))]

    def _close_dead_sockets(self) -> None:
        """The engine closes a socket when a read fails on it. A peer that still answers is tried again later."""
        with suppress(ExecError):  # A silent peer: the read that waits for it will fail when it dies.
            if any(self._shows_token(connecting=True, timeout=_SWEEP_SECONDS) for _ in range(self._sockets)):
                self.close()
