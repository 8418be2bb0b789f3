"""The machines' timers."""

import heapq
import time
from collections.abc import Iterator

from eeplan.kv.exchange._protocol import SetTimer, Timer


class Timers:
    def __init__(self) -> None:
        self._due: dict[Timer, float] = {}
        self._heap: list[tuple[float, Timer]] = []  # It may also hold times that no longer count.

    def set(self, effect: SetTimer) -> None:
        if effect.seconds is None:
            self._due.pop(effect.timer, None)
            return
        due = time.monotonic() + effect.seconds
        self._due[effect.timer] = due
        heapq.heappush(self._heap, (due, effect.timer))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((due, timer) for timer, due in self._due.items())

    def expired(self) -> Iterator[Timer]:
        now = time.monotonic()
        while self._heap and self._heap[0][0] <= now:
            due, timer = heapq.heappop(self._heap)
            if self._due.get(timer) == due:
                del self._due[timer]
                yield timer
