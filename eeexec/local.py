"""Run a function on several local processes that talk over loopback: for rehearsals, examples and tests."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import attrs
import torch
import torch.distributed as dist

from eeexec.errors import PeerError
from eeexec.groups import Group, connect_store, serve_store
from eeplan._values import seconds, whole

__all__ = ["Rank", "run"]

T = TypeVar("T")

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@attrs.frozen
class Rank:
    """One process among `size`, and where their store listens."""

    rank: int
    size: int
    host: str
    port: int

    def store(self, timeout: float = 60.0) -> dist.TCPStore:
        """A new client of the shared store."""
        return connect_store(self.host, self.port, timeout)

    def group(self, name: str = "world", *, device: str = "cpu", timeout: float = 60.0) -> Group:
        """A group of all the ranks."""
        return Group(self.store(timeout), name, self.rank, self.size, device=device, timeout=timeout)


def _child(function: Callable[..., Any], me: Rank, args: tuple[Any, ...], parent: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    try:
        parent.send((True, function(me, *args)))
    except Exception as error:
        parent.send((False, (f"{type(error).__name__}: {error}", traceback.format_exc())))
    parent.poll(None)  # Stay reachable for slower peers until the parent ends this process, or itself dies.
    os._exit(0)


def run(
    function: Callable[..., T], size: int, *args: Any, timeout: float = 120.0, may_die: Collection[int] = ()
) -> list[T | None]:
    """Call `function(Rank, *args)` on `size` new processes and return their results in rank order.

    The function, its arguments and its result must pickle. An exception, a death or the deadline ends
    every process and raises `PeerError`. A rank in `may_die` that dies gives None instead.
    """
    size = whole("size", size, 1, 1024)
    timeout = seconds("timeout", timeout)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # torch is imported once, not once a rank
    store = serve_store()
    deadline = time.monotonic() + timeout
    results: list[T | None] = [None] * size
    pipes: dict[Any, int] = {}
    processes = []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            me = Rank(rank, size, "127.0.0.1", store.port)
            process = context.Process(target=_child, args=(function, me, args, theirs))
            process.start()
            processes.append(process)
            theirs.close()
            pipes[ours] = rank
        running = dict(pipes)
        while running:
            ready: list[Any] = wait(list(running), max(0.0, deadline - time.monotonic()))
            if not ready:
                late = sorted(running.values())
                raise PeerError(f"ranks {late} did not finish within {timeout:g} s", late[0])
            for pipe in ready:
                rank = running.pop(pipe)
                try:
                    finished, value = pipe.recv()
                except (EOFError, ConnectionError):
                    if rank not in may_die:
                        raise PeerError(f"rank {rank} died", rank) from None
                    continue
                if not finished:
                    failure = PeerError(f"rank {rank} failed with {value[0]}", rank)
                    failure.add_note(value[1])
                    raise failure
                results[rank] = value
        return results
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join(10)
        for pipe in pipes:
            pipe.close()
