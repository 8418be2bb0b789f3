"""How the coordinator learns at once that a joiner has died: it holds a connection to each, which a death closes.

A joiner is in no group yet, so nothing else would tell. One that cannot reach the coordinator goes without.
"""

import json
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from eeexec.elastic._store import PREFIX, peek
from eeexec.groups import listen

_KEY = f"{PREFIX}lifeline"
_GOODBYE = b"."
_DIAL_SECONDS = 2.0
_MAX_BYTES = 32


def _address_toward(host: str, port: int) -> str:
    """This machine's address on its route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


class Lifelines:
    """The coordinator's end. `lost(member)` is called from a thread."""

    def __init__(self, store_address: tuple[str, int], lost: Callable[[int], None]) -> None:
        self._listener = listen(_address_toward(*store_address), 0)
        self._address = self._listener.getsockname()[:2]
        self._lost = lost
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="eeplan-lifelines", daemon=True)
        self._thread.start()

    def publish(self, store: dist.Store) -> None:
        store.set(_KEY, json.dumps(self._address))

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2.0)

    def _watch(self) -> None:
        heard: dict[socket.socket, bytes] = {}
        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ, self._listener)
            while not self._closed.is_set():
                for key, _ in selector.select(0.1):
                    line: socket.socket = key.data
                    if line is self._listener:
                        with suppress(ConnectionError):
                            line, _ = line.accept()
                            selector.register(line, selectors.EVENT_READ, line)
                            heard[line] = b""
                    elif more := _receive(line):
                        heard[line] = (heard[line] + more)[:_MAX_BYTES]
                    else:
                        selector.unregister(line)
                        line.close()
                        if (said := heard.pop(line)).isdigit():  # Its id, and no goodbye.
                            self._lost(int(said))
        for line in heard:
            line.close()


def _receive(line: socket.socket) -> bytes:
    try:
        return line.recv(_MAX_BYTES)
    except OSError:
        return b""


class Lifeline:
    """A joiner's end."""

    def __init__(self, member: int) -> None:
        self._member = member
        self._line: socket.socket | None = None

    def dial(self, store: dist.Store) -> None:
        if self._line is None and (address := peek(store, _KEY)):
            with suppress(OSError):
                self._line = socket.create_connection(tuple(json.loads(address)), _DIAL_SECONDS)
                self._line.sendall(str(self._member).encode())

    def let_go(self) -> None:
        """End it, without being taken for dead."""
        if self._line:
            with suppress(OSError):
                self._line.sendall(_GOODBYE)
        self.close()

    def close(self) -> None:
        if self._line:
            self._line.close()
