"""Threads for the calls that block. They follow the calls in progress, not the peers."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

_AT_ONCE = 10  # threads, apart from those that are stuck on a silent peer
_STUCK_SECONDS = 0.1
_KEPT = 3  # threads that stay when there is nothing to do
_LINGER_SECONDS = 1.0

Task = Callable[[], Any]


class _WorkerThread:
    def __init__(self, work: Callable[["_WorkerThread"], None]) -> None:
        self.inbox: queue.SimpleQueue[Hashable] = queue.SimpleQueue()  # None ends it.
        self.since = 0.0  # when it last took a task or ended one
        self.thread = threading.Thread(target=work, args=(self,), name="eeplan-kv-worker", daemon=True)


class Workers:
    """Tasks with one key run in order, and each result is given to `report`. Threads run inside `context()`."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]], report: Callable[[Any], None]) -> None:
        self._context = context
        self._report = report
        self._lock = threading.Lock()
        self._tasks: dict[Hashable, deque[Task]] = {}
        self._runnable: deque[Hashable] = deque()
        self._workers: set[_WorkerThread] = set()
        self._idle: list[_WorkerThread] = []
        self._reporting: dict[Hashable, _WorkerThread] = {}  # by key, the worker that is reporting its task's result
        self._closed = False

    def submit(self, key: Hashable, task: Task) -> None:
        with self._lock:
            if key not in self._tasks:
                self._runnable.append(key)
            elif self._reporting.get(key) in self._idle:  # It has the key still, so keep it free for this task.
                self._idle.remove(self._reporting[key])
            self._tasks.setdefault(key, deque()).append(task)
            self._assign()

    def review(self) -> None:
        """Call it now and then: it replaces threads that are stuck, and ends those that are spare."""
        with self._lock:
            self._assign()
            while len(self._idle) > _KEPT and time.monotonic() > self._idle[0].since + _LINGER_SECONDS:
                self._end_worker(self._idle[0])

    def close(self, timeout: float) -> None:
        """Threads end once they have nothing left to do. Wait for that, unless one is stuck."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._closed = True
            threads = [worker.thread for worker in self._workers]
            self._assign()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _end_worker(self, worker: _WorkerThread) -> None:
        self._idle.remove(worker)
        self._workers.remove(worker)
        worker.inbox.put(None)

    def _assign(self) -> None:
        now = time.monotonic()
        while self._runnable and (self._idle or self._start_worker(now)):
            worker = self._idle.pop()
            worker.since = now
            worker.inbox.put(self._runnable.popleft())
        while self._closed and self._idle and not self._tasks:
            self._end_worker(self._idle[0])

    def _start_worker(self, now: float) -> bool:
        not_stuck = [worker for worker in self._workers if now < worker.since + _STUCK_SECONDS]
        if len(not_stuck) >= _AT_ONCE:
            return False
        worker = _WorkerThread(self._work)
        try:
            worker.thread.start()
        except RuntimeError:  # Out of threads, for now.
            return False
        self._workers.add(worker)
        self._idle.append(worker)
        return True

    def _work(self, worker: _WorkerThread) -> None:
        with self._context():
            while (key := worker.inbox.get()) is not None:
                result = self._tasks[key][0]()
                with self._lock:  # It is idle already, so that what follows from its result needs no other thread.
                    worker.since = time.monotonic()
                    self._idle.append(worker)
                    self._reporting[key] = worker
                if result is not None:
                    self._report(result)
                with self._lock:
                    del self._reporting[key]
                    if worker not in self._idle and worker.inbox.empty():
                        self._idle.append(worker)
                    self._tasks[key].popleft()
                    if self._tasks[key]:
                        self._runnable.appendleft(key)
                    else:
                        del self._tasks[key]
                    self._assign()
