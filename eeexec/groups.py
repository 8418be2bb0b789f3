"""Process groups that stand apart from torch's default group, and can be destroyed and rebuilt.

Ranks keep no count of their own, which a failure could put out of step: the store numbers each attempt to
build a group. In an attempt the ranks meet, connect, and meet again. A meeting's verdict is written once, by
the last rank to arrive or the first to give up, so either all ranks have the group or none has. The last
rank to destroy a group deletes its keys and those of earlier attempts; only the attempt's number stays.
"""

import hashlib
import reprlib
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import torch
import torch.distributed as dist

from eeexec import devices
from eeexec._exit import at_exit
from eeexec._threads import in_thread
from eeexec.errors import ExecError, PeerError
from eeplan._values import MAX_RANKS, instance, seconds, whole

__all__ = ["Group", "connect_store", "serve_store"]

T = TypeVar("T")

_GRACE = 5.0  # seconds for a store or a library to return from a call that should not wait


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on `host` alone, by IPv4 or IPv6."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)


def serve_store(host: str = "127.0.0.1", port: int = 0, timeout: float = 60.0) -> dist.TCPStore:
    """Start a store that listens on `host` alone. Port 0 picks a free one: read `.port`."""
    timeout, port = seconds("timeout", timeout), whole("port", port, 0, 65_535)
    listener = listen(host, port)  # TCPStore binds every interface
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
    timeout, port = seconds("timeout", timeout), whole("port", port, 1, 65_535)
    try:
        _await_listener(host, port, timeout)
        return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    except (OSError, RuntimeError) as error:
        raise PeerError(f"no store answered at {host}:{port} within {timeout:g} s; start it first") from error


def _await_listener(host: str, port: int, timeout: float) -> None:
    """torch would wait twice as long, and a thread that comes back from it while Python exits aborts the process."""
    due = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), timeout).close()
        except OSError:
            if time.monotonic() > due:
                raise
            time.sleep(0.05)
        else:
            return


def _within(seconds: float, call: Callable[[], T]) -> T:
    """`call()`, or `TimeoutError`. A call that is stuck inside a library is left to its own thread."""
    outcome = in_thread(call, "eeplan-group")
    wait([outcome], seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


class Group:
    """A handle on one process group. It stays valid for its holders across `destroy` and `restore`.

    All `size` ranks construct it with the same store and name. `device` picks the library: gloo for "cpu",
    NCCL for "cuda", HCCL for "npu"; in a thread that has not chosen its device, add the index ("cuda:3").
    `timeout` bounds, in seconds, the wait for the other ranks, then the connecting, and each collective.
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
        self.size = whole("size", size, 1, MAX_RANKS)
        self.rank = whole("rank", rank, 0, self.size - 1)
        self.store, self.name = instance("store", store, dist.Store), instance("name", name, str)
        self._device = devices.get(device)
        self.device, self.timeout = device.partition(":")[0], seconds("timeout", timeout)
        self._prefix = f"eeplan/group/{quote(name, safe='')}/{self.size}"
        self._keys = dist.PrefixStore(self._prefix, store)
        self._attempt = -1
        self._group: dist.ProcessGroup | None = None
        self.restore()
        at_exit(self, partial(Group._destroy, tidy=False))  # By then the store's process may have ended.

    @property
    def alive(self) -> bool:
        return self._group is not None

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The torch group, for one call. Keeping it would keep its sockets open after `destroy`."""
        if self._group is None:
            raise ExecError(f"group {self.name!r} is destroyed; restore it before a collective")
        return self._group

    @property
    def communicator_name(self) -> str:
        """What MC2's kernels take as their group. It changes with each restore."""
        return self._device.communicator_name(self.process_group)

    def restore(self) -> None:
        """Build the group with the other ranks, unless it is alive. Retry it after a `PeerError`."""
        if self._group is not None:
            return
        try:
            self._attempt = _within(self.timeout + _GRACE, self._join)
            self._group = _within(self.timeout + _GRACE, partial(self._connect, self._attempt))
        except PeerError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise PeerError(f"group {self.name!r} could not be built: {error}") from error

    def suspend(self) -> None:
        """Free the communicator's device buffers until `resume`. That needs NCCL 2.29.7; gloo has none to free."""
        if self.device != "cpu":
            self._library_group().suspend()

    def resume(self) -> None:
        if self.device != "cpu":
            self._library_group().resume()

    def _library_group(self) -> Any:
        return self.process_group._get_backend(torch.device(self.device))

    def destroy(self) -> None:
        """Drop the group, needing no other rank. Closing its sockets also frees peers that wait on this one.

        If work that a silent peer never answers is in the way, the rest happens in the background.
        """
        self._destroy(tidy=True)

    def _destroy(self, *, tidy: bool) -> None:
        if self._group is None:
            return
        last_reference, attempt = [self._group], self._attempt
        self._group = None

        def close() -> None:
            self._device.disconnect(last_reference.pop())
            with suppress(RuntimeError):  # A store that is gone has no keys to delete.
                if tidy and self._arrive(f"{attempt}/left"):
                    for key in self._keys.list_keys():
                        if key != "attempt" and int(key.partition("/")[0]) <= attempt:
                            self._keys.delete_key(key)

        with suppress(TimeoutError):
            _within(_GRACE, close)

    def _join(self) -> int:
        deadline, meetings = time.monotonic() + self.timeout, []
        while True:
            attempt = self._keys.add("attempt", 0)
            meetings.append(f"{attempt}/joined")
            met = self._meet(meetings[-1], deadline)
            self._keys.compare_set("attempt", str(attempt), str(attempt + 1))
            if met:
                return attempt
            if time.monotonic() >= deadline:  # Otherwise another rank gave up, and may yet retry.
                raise self._absent(meetings, "join")

    def _connect(self, attempt: int) -> dist.ProcessGroup:
        deadline, meeting = time.monotonic() + self.timeout, f"{attempt}/connected"
        digest = hashlib.sha256(self._prefix.encode()).hexdigest()[:16]  # HCCL cuts long names short
        store = dist.PrefixStore(f"{attempt}/library", self._keys)
        with ExitStack() as undo:
            undo.callback(self._keys.compare_set, meeting, "", "no")
            group = self._device.connect(store, f"eeplan_{digest}_{attempt}", self.rank, self.size, self.timeout)
            undo.callback(self._device.disconnect, group)
            if not self._meet(meeting, deadline):
                raise self._absent([meeting], "connect")
            undo.pop_all()
        return group

    def _arrive(self, meeting: str) -> bool:
        """Whether this rank is the last to arrive. A restarted rank is not counted twice."""
        first_time = self._keys.add(f"{meeting}/{self.rank}", 1) == 1
        return first_time and self._keys.add(f"{meeting}/count", 1) == self.size

    def _meet(self, meeting: str, deadline: float) -> bool:
        last, pause = self._arrive(meeting), 0.0002
        # Polling, unlike the store's own wait, leaves the client free for other threads.
        while not (last or self._keys.check([meeting]) or time.monotonic() >= deadline):
            time.sleep(pause := min(pause * 1.3, 0.05))
        verdict = "yes" if last and time.monotonic() < deadline else "no"
        return self._keys.compare_set(meeting, "", verdict) == b"yes"

    def _absent(self, meetings: list[str], verb: str) -> PeerError:
        keys = set(self._keys.list_keys())
        absent = [rank for rank in range(self.size) if keys.isdisjoint(f"{m}/{rank}" for m in meetings)]
        who = f"ranks {reprlib.repr(absent)} of {self.size}" if absent else "a rank"
        message = f"group {self.name!r}: {who} did not {verb} within {self.timeout:g} s"
        return PeerError(message, absent[0] if absent else None)
