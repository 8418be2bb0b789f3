"""One thread talks to the store, so a silent store blocks nobody else."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

import torch.distributed as dist

from eeexec.elastic._store import Reader
from eeexec.errors import PeerError
from eeexec.groups import connect_store
from eeplan.elastic import protocol as p

StoreCall = Callable[[dist.Store], None]
StoreRead = p.Observed | p.Census | p.StoreLost


class StoreLink:
    """Runs calls in order and reads after them, every `interval` seconds and at once after `send`.

    `report(ticket, read)` gets each read that differs from the last, or is the first after a `send`.
    `ticket` counts the sends before that read began, so the caller can tell a stale one. `greet` runs on each
    connection.
    """

    def __init__(
        self,
        address: tuple[str, int],
        timeout: float,
        report: Callable[[int, StoreRead], None],
        greet: StoreCall | None = None,
    ) -> None:
        self.ticket = 0
        self.interval = 0.01
        self._timeout = timeout
        self._report = report
        self._greet = greet
        self._calls: deque[StoreCall] = deque()
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self.connect(address)

    def connect(self, address: tuple[str, int]) -> None:
        """Talk to this store from now on. The last thread may be stuck on the last store, so it is left to end."""
        with self._lock:
            self.address = address
            self._thread = threading.Thread(target=self._serve, args=(address,), name="eeplan-store", daemon=True)
            self.ticket += 1
        self._thread.start()

    def send(self, calls: Iterable[StoreCall]) -> None:
        self._calls.extend(calls)
        self.ticket += 1
        self._wake.set()

    def close(self) -> None:
        """Stop, after a short wait for the last calls."""
        self._closed.set()
        self._wake.set()
        self._thread.join(2.0)

    def _is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _serve(self, address: tuple[str, int]) -> None:
        while self._is_current():
            try:
                self._poll(connect_store(*address, self._timeout))
            except PeerError:
                ticket = self.ticket
                if self._is_current():
                    self._report(ticket, p.StoreLost())
            except RuntimeError:
                pass  # The connection broke. The machine's own deadlines say when silence is fatal.
            if self._closed.wait(0.2):
                return

    def _poll(self, store: dist.Store) -> None:
        if self._greet:
            self._greet(store)
        reader = Reader(store)
        reported = -1
        while True:
            self._wake.clear()
            ticket = self.ticket
            closed = self._closed.is_set()
            if not self._run_calls(store) or closed:
                return
            if read := reader.read(even_if_same=ticket != reported):
                self._report(ticket, read)
                reported = ticket
            self._wake.wait(self.interval)

    def _run_calls(self, store: dist.Store) -> bool:
        """False if another thread has taken over. A call leaves the queue only once it has run."""
        done = False
        while True:
            with self._lock:
                if not self._is_current():
                    return False
                if done:
                    self._calls.popleft()
                if not self._calls:
                    return True
                call = self._calls[0]
            call(store)
            done = True
