"""One order of launches across the NCCL or HCCL communicators of all pairs.

A send's kernel runs until its peer's has started, so two devices that launch on two communicators in opposite orders
may each wait for the other. Here a device has one turn, and a pair launches only while it has the turns of both its
devices. It takes them in the order of their names, so no ring of pairs can wait for each other.
"""

import functools
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from eeexec.devices._work import until

_LEASE_SECONDS = 1.0  # A pair that keeps a turn for longer has a silent peer, and must not hold up the others.


class Turn:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._changed = threading.Condition()
        self._holder: object = None
        self._due = 0.0

    @contextmanager
    def taken(self) -> Iterator[None]:
        me = object()
        with self._changed:
            while self._holder is not None and (left := self._due - time.monotonic()) > 0:
                self._changed.wait(left)
            self._holder = me
            self._due = time.monotonic() + _LEASE_SECONDS
        try:
            yield
        finally:
            with self._changed:
                if self._holder is me:
                    self._holder = None
                    self._changed.notify()


_turns: dict[torch.device, Turn] = {}


class PairTurns:
    """One end of a pair. The two ends signal through `keys`, which nothing else waits on meanwhile."""

    def __init__(self, device: torch.device, keys: dist.Store, sending: bool, deadline: float) -> None:
        self._turn = _turns.setdefault(device, Turn())
        self._keys = keys
        keys.set(f"turn/{sending}", self._turn.name)
        theirs = self._hear(f"turn/{not sending}", deadline).decode()
        # Two ends in one process may share a turn; the receiver then goes first.
        self._goes_first = (self._turn.name, sending) < (theirs, not sending)

    @contextmanager
    def both(self, deadline: float) -> Iterator[None]:
        """Both ends enter it together. Neither takes its turn before the other is known to be waiting."""
        hear = functools.partial(self._hear, deadline=deadline)
        if self._goes_first:
            hear("second is ready")
            with self._turn.taken():
                self._keys.set("first has its turn", "")
                hear("second has its turn")
                yield
        else:
            self._keys.set("second is ready", "")
            hear("first has its turn")
            with self._turn.taken():
                self._keys.set("second has its turn", "")
                yield

    def _hear(self, signal: str, deadline: float) -> bytes:
        self._keys.wait([signal], until(deadline))
        value = self._keys.get(signal)
        self._keys.delete_key(signal)
        return value
