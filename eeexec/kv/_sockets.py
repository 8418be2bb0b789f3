"""The control connections: non-blocking sockets, which one thread watches. The caller holds a lock for the rest."""

import ctypes
import errno
import itertools
import os
import resource
import secrets
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from eeexec.errors import ExecError
from eeexec.kv._handle import log
from eeplan._wire import NONCE_BYTES, Wire, refusal
from eeplan.kv.exchange import _protocol as p

_HEADROOM = 32  # descriptors left to the rest of the process; gloo and UCX abort it when they run out
_CHUNK = 2**16  # bytes

# `socket.send` and `recv` give up the GIL, and beside a busy thread wait a switch interval to get it back. These
# sockets never block, so libc is called in the way that keeps it.
_libc = ctypes.PyDLL(None, use_errno=True)


def _keeping_the_gil(call: Any, connection: socket.socket, data: Any, size: int) -> int:
    count: int = call(connection.fileno(), data, ctypes.c_size_t(size), 0)
    if count < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return count


def need_descriptors(count: int) -> None:
    """Refuse a new peer unless `count` descriptors can be spared."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        in_use = len(os.listdir("/dev/fd"))
    except OSError as error:
        in_use = limit if error.errno in (errno.EMFILE, errno.ENFILE) else 0
    if limit != resource.RLIM_INFINITY and in_use + count + _HEADROOM > limit:
        raise ExecError(
            f"process {os.getpid()} on {socket.gethostname()} has too few file descriptors for a new peer "
            f"({in_use:,} of {limit:,} are in use); raise its limit with ulimit -n"
        )


class _PeerSocket(NamedTuple):
    socket: socket.socket
    wire: Wire


class Sockets:
    def __init__(self, listener: socket.socket | None, secret: bytes, report: Callable[[p.Event], None]) -> None:
        self._listener = listener
        self._secret = secret
        self._report = report
        self._selector = selectors.DefaultSelector()
        self._connections: dict[int, _PeerSocket] = {}
        self._unflushed: set[int] = set()
        self._inbox = ctypes.create_string_buffer(_CHUNK)
        self._numbers = itertools.count()
        self._spare = socket.socket()  # so that a newcomer can be refused when none is left
        if listener is not None:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)

    def add(self, peer: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):  # A connection that is already lost fails at its first read.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # to notice a host that vanished
            if hasattr(socket, "TCP_KEEPIDLE"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        wire = Wire(self._secret, secrets.token_bytes(NONCE_BYTES), sending=self._listener is not None)
        self._connections[peer] = _PeerSocket(connection, wire)
        self._selector.register(connection, selectors.EVENT_READ, peer)
        self._unflushed.add(peer)

    def send(self, peer: int, message: p.Message) -> None:
        if peer in self._connections:
            self._connections[peer].wire.send(message)
            self._unflushed.add(peer)

    def flush(self) -> None:
        while self._unflushed:
            self._write(self._unflushed.pop())

    def remove(self, peer: int) -> None:
        if peer in self._connections:
            self._write(peer)
            connection = self._connections.pop(peer).socket
            self._selector.unregister(connection)
            connection.close()

    def close(self) -> None:
        for peer in list(self._connections):
            self.remove(peer)
        self._selector.close()
        self._spare.close()
        if self._listener is not None:
            self._listener.close()

    def wait(self, seconds: float) -> list[int | None]:
        """The peers to `serve`, with None for the listener. It needs no lock."""
        return [key.data for key, _ in self._selector.select(seconds)]

    def serve(self, peer: int | None) -> None:
        if peer is None:
            self._accept()
        elif peer in self._connections:
            try:
                self._read(peer)
            except Exception as error:  # Whatever a peer sends, it ends that connection alone.
                self._report(p.Disconnected(peer, str(error) or repr(error)))
            self._unflushed.add(peer)

    def _read(self, peer: int) -> None:
        connection, wire = self._connections[peer]
        try:
            data = ctypes.string_at(self._inbox, _keeping_the_gil(_libc.recv, connection, self._inbox, _CHUNK))
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            raise ExecError("the connection closed, so the peer died, stopped or went to sleep")
        for message in wire.feed(data):
            self._report(p.Received(peer, message))

    def _write(self, peer: int) -> None:
        if peer not in self._connections or not self._connections[peer].wire.outgoing:
            return
        connection, wire = self._connections[peer]
        chunk = bytes(wire.outgoing[: 16 * _CHUNK])
        try:
            del wire.outgoing[: _keeping_the_gil(_libc.send, connection, chunk, len(chunk))]
        except BlockingIOError:
            pass
        except OSError:  # The next read says why, after any last words from the peer.
            wire.outgoing.clear()
        events = selectors.EVENT_READ | selectors.EVENT_WRITE if wire.outgoing else selectors.EVENT_READ
        self._selector.modify(connection, events, peer)

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            need_descriptors(1)
        except ExecError as error:
            log.warning("A new peer is refused: %s", error)
            self._spare.close()
            with suppress(OSError), self._listener.accept()[0] as connection:
                connection.send(refusal(str(error)))
            with suppress(OSError):
                self._spare = socket.socket()
            return
        with suppress(BlockingIOError, ConnectionError):
            connection, address = self._listener.accept()
            peer = next(self._numbers)
            self.add(peer, connection)
            self._report(p.Accepted(peer, address[0]))
