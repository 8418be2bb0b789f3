"""Connections that carry the messages of rooms, a line each. One thread reads them; any thread may write."""

import logging
import selectors
import socket
import threading
import time
from contextlib import suppress
from typing import Protocol

import attrs

from eeexec._exit import at_exit
from eeexec.errors import ExecError
from eeplan.kv import Endpoint
from eeplan.kv.rooms import _messages
from eeplan.kv.rooms._messages import Message

log = logging.getLogger("eeexec.sglang")

SILENCE_SECONDS = 30.0  # A peer that has not even sent an empty line for so long is lost.
_TICK_SECONDS = 0.05
_MAX_LINE = 64 * 2**20
_READ_BYTES = 2**18


class Owner(Protocol):
    """Called on the channel's thread, with its lock held."""

    def on_message(self, peer: Endpoint, message: Message) -> None: ...

    def on_lost(self, peer: Endpoint, reason: str) -> None: ...

    def on_tick(self) -> None: ...


@attrs.define
class _ChannelConnection:
    socket: socket.socket
    incoming: bytearray = attrs.field(factory=bytearray)
    outgoing: bytearray = attrs.field(factory=bytearray)
    read_at: float = attrs.field(factory=time.monotonic)
    written_at: float = attrs.field(factory=time.monotonic)


class Channel:
    """With a `listener` it accepts its peers, and otherwise it dials them. Hold `lock` to `send` or `watch`."""

    def __init__(self, owner: Owner, listener: socket.socket | None = None) -> None:
        self.lock = threading.RLock()
        self._owner = owner
        self._listener = listener
        self._connections: dict[Endpoint, _ChannelConnection] = {}
        self._unreachable: dict[Endpoint, str] = {}  # for the thread to report
        self._selector = selectors.DefaultSelector()
        self._closed = False
        if listener is not None:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="eeplan-rooms", daemon=True)

    def start(self) -> None:
        self._thread.start()
        at_exit(self, Channel.close)

    def close(self) -> None:
        self._closed = True
        self._thread.join(SILENCE_SECONDS)

    def watch(self, peer: Endpoint) -> None:
        """Connect to `peer` if need be, so that its loss is reported."""
        if peer in self._connections or self._listener is not None:
            return
        try:
            family, _, _, _, address = socket.getaddrinfo(*peer, type=socket.SOCK_STREAM)[0]
            connection = socket.socket(family)
            connection.setblocking(False)
            connection.connect_ex(address)  # A failure shows at the first read.
        except (OSError, UnicodeError) as error:
            self._unreachable[peer] = str(error)
        else:
            self._add(peer, connection)

    def send(self, peer: Endpoint, message: Message) -> None:
        """It never blocks. What is sent to a lost peer is dropped."""
        self.watch(peer)
        if peer in self._connections:
            self._connections[peer].outgoing += _messages.dumps(message) + b"\n"
            self._write(peer)

    def _add(self, peer: Endpoint, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[peer] = _ChannelConnection(connection)
        self._selector.register(connection, selectors.EVENT_READ, peer)

    def _drop(self, peer: Endpoint, reason: str) -> None:
        connection = self._connections.pop(peer).socket
        self._selector.unregister(connection)
        connection.close()
        self._owner.on_lost(peer, reason)

    def _write(self, peer: Endpoint) -> None:
        connection = self._connections[peer]
        connection.written_at = time.monotonic()
        try:
            del connection.outgoing[: connection.socket.send(connection.outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # The next read fails too, after any last words from the peer.
            connection.outgoing.clear()
        events = selectors.EVENT_READ | selectors.EVENT_WRITE if connection.outgoing else selectors.EVENT_READ
        self._selector.modify(connection.socket, events, peer)

    def _read(self, peer: Endpoint) -> list[Message]:
        connection = self._connections[peer]
        try:
            data = connection.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            raise ExecError("the connection closed, so it died or stopped")
        connection.read_at = time.monotonic()
        connection.incoming += data
        if len(connection.incoming) > _MAX_LINE:
            raise ExecError(f"it sent a message of more than {_MAX_LINE:,} bytes")
        if b"\n" not in data:
            return []
        *lines, connection.incoming = connection.incoming.split(b"\n")
        return [_messages.loads(bytes(line)) for line in lines if line]

    def _serve(self) -> None:
        next_tick = 0.0
        while not self._closed:
            ready = self._selector.select(_TICK_SECONDS)
            with self.lock:
                try:
                    for key, _ in ready:
                        self._attend(key.data)
                    if time.monotonic() >= next_tick:
                        next_tick = time.monotonic() + _TICK_SECONDS
                        self._tick()
                except Exception:  # Other requests must go on.
                    log.exception("The channel met an error of its own")
        with self.lock:
            for key in list(self._selector.get_map().values()):
                assert isinstance(key.fileobj, socket.socket)
                key.fileobj.close()
            self._connections.clear()
            self._selector.close()

    def _attend(self, peer: Endpoint | None) -> None:
        if peer is None:
            assert self._listener is not None
            with suppress(OSError):
                connection, (host, port, *_) = self._listener.accept()
                self._add(Endpoint(host, port), connection)
            return
        try:
            for message in self._read(peer):
                self._owner.on_message(peer, message)
        except Exception as error:  # Whatever a peer sends, it ends that connection alone.
            self._drop(peer, str(error) or repr(error))
            return
        if self._connections[peer].outgoing:
            self._write(peer)

    def _tick(self) -> None:
        while self._unreachable:
            self._owner.on_lost(*self._unreachable.popitem())
        now = time.monotonic()
        for peer, connection in list(self._connections.items()):
            if now - connection.read_at > SILENCE_SECONDS:
                self._attend(peer)  # It may be this process that stood still.
            if peer not in self._connections:
                continue
            if now - connection.read_at > SILENCE_SECONDS:
                self._drop(peer, f"it has been silent for {SILENCE_SECONDS:g} s")
            elif now - connection.written_at > SILENCE_SECONDS / 10:
                connection.outgoing += b"\n"
                self._write(peer)
        self._owner.on_tick()
