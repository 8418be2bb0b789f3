"""How the ranks of one group agree, at the store, on each attempt to build it.

Ranks keep no count of their own, which a failure could put out of step: the store numbers each attempt. In an
attempt the ranks meet, connect, and meet again. A meeting's verdict is written once, by the last rank to arrive or
the first to give up. The last rank to leave deletes the attempt's keys and those of earlier ones; only the attempt's
number stays.
"""

import hashlib
import time
from contextlib import ExitStack, suppress
from urllib.parse import quote

import torch.distributed as dist

from eeexec.devices import Backend
from eeexec.errors import PeerError
from eeplan._values import brief


class Rendezvous:
    def __init__(self, store: dist.Store, name: str, rank: int, size: int) -> None:
        self._name = name
        self._rank = rank
        self._size = size
        self._prefix = f"eeplan/group/{quote(name, safe='')}/{size}"
        self._keys = dist.PrefixStore(self._prefix, store)

    def join(self, timeout: float) -> int:
        """The number of the attempt that all ranks have joined."""
        deadline = time.monotonic() + timeout
        meetings = []
        while True:
            attempt = self._keys.add("attempt", 0)
            meetings.append(f"{attempt}/joined")
            met = self._meet(meetings[-1], deadline)
            self._keys.compare_set("attempt", str(attempt), str(attempt + 1))
            if met:
                return attempt
            if time.monotonic() >= deadline:  # Otherwise another rank gave up, and may yet retry.
                raise self._absent(meetings, f"join within {timeout:g} s")

    def connect(self, attempt: int, backend: Backend, timeout: float) -> dist.ProcessGroup:
        """The attempt's group, once every rank has built it."""
        deadline = time.monotonic() + timeout
        meeting = f"{attempt}/connected"
        digest = hashlib.sha256(self._prefix.encode()).hexdigest()[:16]  # HCCL cuts long names short
        store = dist.PrefixStore(f"{attempt}/library", self._keys)
        with ExitStack() as undo:
            undo.callback(self._keys.compare_set, meeting, "", "no")
            group = backend.connect(store, f"eeplan_{digest}_{attempt}", self._rank, self._size, timeout)
            undo.callback(backend.disconnect, group)
            if not self._meet(meeting, deadline):
                raise self._absent([meeting], f"connect within {timeout:g} s")
            undo.pop_all()
        return group

    def leave(self, attempt: int) -> None:
        with suppress(RuntimeError):  # A store that is gone has no keys to delete.
            if self._arrive(f"{attempt}/left"):
                for key in self._keys.list_keys():
                    if key != "attempt" and int(key.partition("/")[0]) <= attempt:
                        self._keys.delete_key(key)

    def _arrive(self, meeting: str) -> bool:
        """Whether this rank is the last to arrive. A restarted rank is not counted twice."""
        first_time = self._keys.add(f"{meeting}/{self._rank}", 1) == 1
        return first_time and self._keys.add(f"{meeting}/count", 1) == self._size

    def _meet(self, meeting: str, deadline: float) -> bool:
        last = self._arrive(meeting)
        pause = 0.0002
        # Polling, unlike the store's own wait, leaves the client free for other threads.
        while not (last or self._keys.check([meeting]) or time.monotonic() >= deadline):
            pause = min(pause * 1.3, 0.05)
            time.sleep(pause)
        verdict = "yes" if last and time.monotonic() < deadline else "no"
        return self._keys.compare_set(meeting, "", verdict) == b"yes"

    def _absent(self, meetings: list[str], failed_to: str) -> PeerError:
        keys = set(self._keys.list_keys())
        absent = [rank for rank in range(self._size) if keys.isdisjoint(f"{m}/{rank}" for m in meetings)]
        who = f"ranks {brief(absent)} of {self._size}" if absent else "a rank"
        return PeerError(f"group {self._name!r}: {who} did not {failed_to}", absent[0] if absent else None)
