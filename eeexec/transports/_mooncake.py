"""Mooncake's transfer engine, with peer-to-peer metadata. It reports errors as return codes."""

from typing import ClassVar

from eeexec.errors import ExecError
from eeexec.transports._protocol import Setup, library, poll
from eeplan.kv import Descriptors

_INSTALL = (
    "pip install mooncake-transfer-engine (without CUDA: mooncake-transfer-engine-non-cuda); "
    "it also needs libibverbs (apt-get install libibverbs1)"
)

# Over TCP, entries past the 1,024 that may queue for a peer fail, at once or within a second. Where the
# connection pool is off, each entry of a batch takes a socket instead.
_BATCH = 256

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


class Mooncake:
    min_piece: ClassVar[int | None] = 256 * 1024
    push: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        self.sending, self.timeout = setup.sending, setup.timeout
        self.engine = library("mooncake.engine", _INSTALL).TransferEngine()
        # "rdma" falls back on TCP where there is no RDMA device.
        protocol = "ascend" if setup.staging.device.type == "npu" else "rdma"
        host = f"[{setup.host}]" if ":" in setup.host else setup.host
        _check(f"start on {host}", self.engine.initialize(host, "P2PHANDSHAKE", protocol, ""))
        self._segment = f"{host}:{self.engine.get_rpc_port()}"
        self._starts = [region.start for region in setup.regions]
        sizes = [region.size for region in setup.regions]
        _check(f"register {len(sizes)} regions", self.engine.batch_register_memory(self._starts, sizes))

    def card(self) -> str:
        return self._segment

    def link(self, ours: str, theirs: str) -> "_Segment":
        return _Segment(self, theirs)

    def close(self) -> None:
        code = self.engine.batch_unregister_memory(self._starts)
        del self.engine  # It has no call to stop it. Its destructor closes its ports and joins its threads.
        _check("unregister its regions", code)


class _Segment:
    def __init__(self, owner: Mooncake, peer: str) -> None:
        self._owner, self._peer = owner, peer

    def move(self, descriptors: Descriptors) -> None:
        verb = "write" if self._owner.sending else "read"
        ends = (descriptors.src, descriptors.dst) if self._owner.sending else (descriptors.dst, descriptors.src)
        for first in range(0, len(descriptors), _BATCH):
            batch = [column[first : first + _BATCH].tolist() for column in (*ends, descriptors.lengths)]
            if len(batch[0]) == 1:
                self._one(verb, batch)
            else:  # This call spins, for MC_TRANSFER_TIMEOUT at most. No other reports on a whole batch.
                _check(verb, getattr(self._owner.engine, f"batch_transfer_sync_{verb}")(self._peer, *batch))

    def _one(self, verb: str, batch: list[list[int]]) -> None:
        """A single entry can be polled, which leaves the core to packing."""
        ticket = getattr(self._owner.engine, f"batch_transfer_async_{verb}")(self._peer, *batch)

        def finished() -> bool:
            status: int = self._owner.engine.transfer_check_status(ticket) if ticket else -1
            if status < 0:
                raise ExecError(f"Mooncake could not {verb}: {'it timed out' if status == -2 else 'see its log'}")
            return status == 1

        poll(finished, self._owner.timeout)

    def close(self) -> None:
        pass  # The engine has no call to forget a peer.
