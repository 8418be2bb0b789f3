"""One rank's part in one transfer: the state that its lanes share, and the handle that its caller holds."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from eeexec.errors import ExecError
from eeplan._values import seconds_or_zero
from eeplan.kv import Leg, Transfer
from eeplan.kv._steps import written_blocks


class Stopped(Exception):
    """The request has failed, so a lane's job for it ends. The lane itself is sound."""


class Request:
    """It succeeds when no peer is owed a byte. It fails once, and is over when no lane touches its blocks."""

    def __init__(self, name: str, timeout: float, on_end: Callable[["Request"], None]) -> None:
        self.name, self.timeout, self.deadline = name, timeout, time.monotonic() + timeout
        self.key: object = name  # in its station's table
        self.transfer: Transfer | None = None
        self.held = False  # A held request learns its transfer from its readers.
        self.queued: Any = None  # the device's event for the work that the caller had queued
        self.legs: dict[int, list[Leg]] = {}  # by peer
        self.owed: dict[int, int] | None = None  # bytes by peer, None until they are known
        self.exposed: dict[int, Leg] = {}  # by peer, the leg that an engine may be writing
        self.block_sizes: Mapping[str, int] | None = None  # on the receiving side
        self.moved = 0
        self.error: ExecError | None = None
        self.over = threading.Event()
        self.lock = threading.RLock()
        self._touching, self._ended, self._on_end = 0, False, on_end

    def check(self) -> None:
        if self._ended:
            raise Stopped

    @contextmanager
    def touching(self) -> Iterator[None]:
        """While this process packs or unpacks, a failure is not yet shown to the caller."""
        with self.lock:
            self.check()
            self._touching += 1
        try:
            yield
        finally:
            with self.lock:
                self._touching -= 1
                self._settle()

    def expose(self, peer: int, leg: Leg) -> None:
        with self.lock:
            self.check()
            self.exposed[peer] = leg

    def credit(self, peer: int, size: int) -> None:
        """`peer` has confirmed `size` bytes."""
        with self.lock:
            if self._ended or self.owed is None:
                return
            self.owed[peer] = max(self.owed.get(peer, 0) - size, 0)
            if not any(self.owed.values()):
                self.end(None)

    def end(self, error: ExecError | None) -> None:
        with self.lock:
            if not self._ended:
                self.error, self._ended = error, True
                self._settle()

    def _settle(self) -> None:
        if self._ended and not self._touching and not self.over.is_set():
            self._on_end(self)
            self.over.set()


class Handle:
    """A transfer in progress on one rank. It always ends, at its deadline if not before."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __repr__(self) -> str:
        state = "in progress" if not self.done() else "done" if self.error is None else f"failed: {self.error}"
        return f"<Handle {self.name!r}, {self.moved_bytes:,} bytes moved, {state}>"

    @property
    def name(self) -> str:
        return self._request.name

    @property
    def moved_bytes(self) -> int:
        return self._request.moved

    @property
    def error(self) -> ExecError | None:
        """Why it failed: a `PeerError` if a peer was the cause. None while it runs, and after a success."""
        return self._request.error if self.done() else None

    @property
    def invalid(self) -> dict[str, frozenset[int]]:
        """After a receiver's failure, by cache group, the blocks that lack some of their data."""
        request = self._request
        if self.error is None or request.block_sizes is None or request.owed is None:
            return {}
        legs = [leg for peer, legs in request.legs.items() if request.owed[peer] for leg in legs]
        return written_blocks(legs, request.block_sizes)

    @property
    def quarantined(self) -> dict[str, frozenset[int]]:
        """Those `invalid` blocks in which a write may still land. Reuse none until it has left this mapping."""
        request = self._request
        if self.error is None or request.block_sizes is None:
            return {}
        return written_blocks(list(request.exposed.values()), request.block_sizes)

    def done(self) -> bool:
        """Whether it has ended, well or badly. A sender may then free its blocks."""
        return self._request.over.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Return when it has succeeded, or raise `error`. After a `TimeoutError`, the transfer goes on."""
        request = self._request
        # The second term only matters if the device hangs in the middle of a pack.
        limit = max(request.deadline - time.monotonic(), 0) + request.timeout + 10
        if timeout is not None:
            limit = seconds_or_zero("timeout", timeout)
        if not request.over.wait(limit):
            raise TimeoutError(f"{self.name!r} is still in progress after {limit:g} s")
        if request.error is not None:
            raise request.error.with_traceback(None)

    def cancel(self) -> None:
        """Fail it, here and on its peers, unless it is done. Returns once any pack in hand is put down."""
        self._request.end(ExecError(f"{self.name!r} was cancelled"))
        self._request.over.wait(self._request.timeout)
