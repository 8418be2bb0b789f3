"""Process groups that stand apart from torch's default group, and can be destroyed and rebuilt."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from eeexec.errors import ExecError, PeerError
from eeplan._values import one_of, whole


def serve_store(host: str = "127.0.0.1", port: int = 0, timeout: float = 60.0) -> dist.TCPStore:
    """Start a store that listens on `host` alone. Port 0 picks a free one: read `.port`."""
    listener = socket.create_server((host, port), backlog=4096)  # TCPStore itself binds every interface
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(host: str, port: int, timeout: float = 60.0) -> dist.TCPStore:
    """A client of the store at `host:port`. A waiting client blocks, so give each thread its own."""
    try:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise PeerError(f"no store answered at {host}:{port} within {timeout:g} s; start it first") from error


def _gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Any, Any]:
    return dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, timeout)


def _nccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Any, Any]:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)


def _hccl(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Any, Any]:
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    options = ProcessGroupHCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroup.BackendType.CUSTOM, ProcessGroupHCCL(store, rank, size, options)


_BACKENDS = {"cpu": _gloo, "cuda": _nccl, "npu": _hccl}


class Group:
    """A handle on one process group. It stays valid for its holders across `destroy` and `restore`.

    All `size` ranks construct it with the same store and name. `device` picks the library: gloo for
    "cpu", NCCL for "cuda", HCCL for "npu". `timeout` bounds, in seconds, the rendezvous and each collective.
    """

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        size: int,
        *,
        device: str = "cpu",
        timeout: float = 60.0,
    ) -> None:
        self.size = whole("size", size, 1)
        self.rank = whole("rank", rank, 0, size - 1)
        self.device = one_of("device", device, _BACKENDS)
        self.store, self.name, self.timeout = store, name, timeout
        self._generation = 0
        self._group: dist.ProcessGroup | None = None
        self.restore()

    @property
    def alive(self) -> bool:
        return self._group is not None

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The torch group, for one call. Keeping it would keep its sockets open after `destroy`."""
        if self._group is None:
            raise ExecError(f"group {self.name!r} is destroyed; restore it before a collective")
        return self._group

    def restore(self) -> None:
        """Build the group with the other ranks, unless it is alive."""
        if self._group is not None:
            return
        store = dist.PrefixStore(f"eeplan/group/{self.name}/{self._generation}", self.store)
        try:
            kind, backend = _BACKENDS[self.device](
                store, self.rank, self.size, timedelta(seconds=self.timeout)
            )
        except RuntimeError as error:
            raise PeerError(
                f"group {self.name!r}: not all {self.size} ranks joined within {self.timeout:g} s ({error})"
            ) from error
        group = dist.ProcessGroup(store, self.rank, self.size)
        group._set_default_backend(kind)
        group._register_backend(torch.device(self.device), kind, backend)
        self._group = group
        self._generation += 1

    def destroy(self) -> None:
        """Drop the group. Closing its sockets is also what frees peers that wait on this rank."""
        group, self._group = self._group, None
        if group is not None:
            group.shutdown()
