"""The ledger and its marks in a real store. One thread talks to it, so a silent store blocks nobody else."""

import json
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import torch.distributed as dist

from eeexec.errors import ExecError
from eeexec.groups import connect_store
from eeplan.elastic import Member, Resize, World
from eeplan.elastic import protocol as p

_LEDGER, _MARKS = "eeplan/elastic/1/ledger", "eeplan/elastic/1/marks/"  # 1 is the version of the format.


def _encode(ledger: p.Ledger) -> str:
    return json.dumps(attrs.asdict(ledger))


def _decode(text: bytes) -> p.Ledger:
    def world(fields: dict[str, Any]) -> World:
        return World(**{**fields, "members": [Member(**member) for member in fields["members"]]})

    fields = json.loads(text)
    if pending := fields["pending"]:
        pending = Resize(world(pending["before"]), world(pending["after"]), regroup=pending["regroup"])
    return p.Ledger(**{**fields, "world": world(fields["world"]), "pending": pending})


def found(store: dist.Store, world: World) -> bool:
    """Write the first ledger. False if the store holds another."""
    text = _encode(p.Ledger.of(world))
    return store.compare_set(_LEDGER, "", text) == text.encode()


class StoreLink:
    """Applies writes in order and reads after them, every `interval` seconds and at once after `send`.

    `report(ticket, observed)` gets each read that differs from the last, or is the first after a `send`.
    `ticket` counts the sends before that read began, so the caller can tell a stale one.
    """

    def __init__(self, host: str, port: int, timeout: float, report: Callable[[int, p.Observed], None]) -> None:
        self.ticket, self.interval = 0, 0.01
        self._address, self._report = (host, port, timeout), report
        self._outbox: deque[p.Swap | p.Post] = deque()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="eeplan-store", daemon=True)
        self._thread.start()

    def send(self, writes: list[p.Swap | p.Post]) -> None:
        self._outbox.extend(writes)
        self.ticket += 1
        self._wake.set()

    def close(self) -> None:
        """Stop, after a short wait for the last writes."""
        self._closed.set()
        self._wake.set()
        self._thread.join(2.0)

    def _serve(self) -> None:
        while True:
            try:
                return self._poll(connect_store(*self._address))
            except (RuntimeError, ExecError):  # The machine's own deadlines say when silence is fatal.
                if self._closed.wait(1.0):
                    return None

    def _poll(self, store: dist.Store) -> None:
        last: tuple[int, bytes, bytes] = (-1, b"", b"")
        ledger = None
        while True:
            self._wake.clear()
            ticket, closed = self.ticket, self._closed.is_set()
            while self._outbox:
                _write(store, self._outbox[0])
                self._outbox.popleft()  # Only now: both kinds of write are safe to repeat.
            if closed:
                return
            if ledger or store.check([_LEDGER]):
                text = store.get(_LEDGER)
                ledger = ledger if ledger and text == last[1] else _decode(text)
                lines = store.compare_set(f"{_MARKS}{ledger.version}", "", "")  # A read that never waits.
                if last != (last := (ticket, text, lines)):
                    rows = map(json.loads, lines.splitlines())
                    marks = frozenset(p.Mark(ledger.version, who, p.Sign(sign), why) for who, sign, why in rows)
                    self._report(ticket, p.Observed(ledger, marks))
            self._wake.wait(self.interval)


def _write(store: Any, effect: p.Swap | p.Post) -> None:
    if isinstance(effect, p.Swap):
        store.compare_set(_LEDGER, _encode(effect.expected), _encode(effect.new))
    else:
        mark = effect.mark
        store.append(f"{_MARKS}{mark.version}", json.dumps([mark.member, mark.sign.value, mark.reason]) + "\n")
