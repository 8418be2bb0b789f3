"""What all drivers share: a machine, its news, its timer and its trace."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, Self

from eeexec._exit import at_exit
from eeexec.elastic._link import StoreCall, StoreLink, StoreRead
from eeexec.elastic._store import write
from eeplan import elastic
from eeplan._values import instance, whole
from eeplan.elastic import protocol as p
from eeplan.elastic._advance import State
from eeplan.elastic._trace import Entry


def checked_address(host: str, port: int) -> tuple[str, int]:
    return instance("host", host, str), whole("port", port, 1, 65_535)


def checked_deadlines(deadlines: elastic.Deadlines | None) -> elastic.Deadlines:
    return instance("deadlines", elastic.Deadlines() if deadlines is None else deadlines, elastic.Deadlines)


class Driver(Generic[State]):
    def __init__(
        self, state: State, host: str, port: int, deadlines: elastic.Deadlines | None, greet: StoreCall | None = None
    ) -> None:
        self.state: State = state
        self.deadlines = checked_deadlines(deadlines)
        # Each item is an event, and a test of whether it is still current once its turn comes.
        self._news: queue.SimpleQueue[tuple[p.Event, Callable[[], bool]]] = queue.SimpleQueue()
        self._due = math.inf
        self._handled = 0
        self._entries: deque[Entry] = deque(maxlen=1000)
        self._link = StoreLink(checked_address(host, port), self.deadlines.store, self._read, greet)
        at_exit(self, type(self).close)
        self._handle(p.Started())

    @property
    def trace(self) -> elastic.Trace:
        """The last thousand events that changed anything."""
        return elastic.Trace(type(self).__name__, tuple(self._entries))

    def use_store(self, host: str, port: int) -> None:
        """Go over to an empty store that replaces a dead one. One that restarts at the same address needs no call."""
        self._link.connect(checked_address(host, port))

    def close(self) -> None:
        """Stop talking to the store."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, ticket: int, read: StoreRead) -> None:
        self._news.put((read, lambda: ticket == self._link.ticket))

    def _pump(self, wait: float) -> None:
        """Handle all the news, waiting up to `wait` seconds for the first. Then look at the timer."""
        count = self._news.qsize()
        if wait and not count:
            count = 1
        try:
            for _ in range(count):
                event, is_current = self._news.get(timeout=max(0.0, min(wait, self._due - time.monotonic())))
                if is_current():
                    self._handle(event)
        except queue.Empty:
            pass
        if time.monotonic() >= self._due:
            self._due = math.inf
            self._handle(p.TimedOut())

    def _handle(self, event: p.Event) -> None:
        before = self.state
        self.state, effects = elastic.advance(before, event)
        if not effects and (self.state is before or self.state == before):
            return
        self._handled += 1
        self._entries.append(Entry.of(self._handled, event, self.state, effects, time.time()))
        self._link.interval = self._interval()
        self._link.send([partial(write, effect=effect) for effect in effects if isinstance(effect, p.Write)])
        for effect in effects:
            if isinstance(effect, p.Arm):
                self._due = time.monotonic() + effect.seconds(self.deadlines)
            else:
                self._apply(effect)

    def _interval(self) -> float:
        """The seconds between reads of the store."""
        raise NotImplementedError

    def _apply(self, effect: p.Effect) -> None:
        raise NotImplementedError
