"""Control messages: JSON objects with a fixed set of typed fields, in frames of bounded size, over TCP."""

import json
import socket
import struct
import time
from contextlib import suppress
from typing import Any

from eeexec.errors import ExecError

VERSION = 1
MAX_BYTES = 64 * 2**20

_MAGIC = b"EEKV"
_HEADER = struct.Struct("!4sHI")  # magic, version, length: the same in every version
_REASON = 1000

Message = dict[str, Any]

_FIELDS: dict[str, dict[str, Any]] = {
    # Who I am and where my cache lies. The receiver speaks first, and its `push` and `min_piece` hold.
    "hello": dict.fromkeys(("transport", "model_id", "model", "layout", "memory", "card"), str)
    | {"rank": int, "pack_bytes": int, "min_piece": int | None, "push": bool},
    # The receiver asks for a request. `job` numbers it on this lane. `transfer` is empty unless it fetches.
    # `digest` is empty if the request has failed already, and then a "stop" follows.
    "want": {"job": int, "name": str, "digest": str, "transfer": str},
    # The sender still has the blocks, and the next step (if any is left) is packed at address `slot`.
    "ready": {"job": int, "slot": int},
    # The receiver has read that step, or has room for it at `slot`.
    "go": {"job": int, "slot": int},
    # The sender's write has arrived.
    "landed": {},
    # In place of "ready" or "go", or between jobs: the job is off, and I am not copying for it.
    "stop": {"job": int, "reason": str},
    # I am hanging up. With no reason nothing has failed: the receiver will dial again and repeat its wants.
    "bye": {"reason": str},
}


class Farewell(ExecError):
    """The peer said "bye"."""


class Wire:
    """One connection. `timeout` bounds each whole message, however slowly it trickles."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.socket, self._timeout = connection, timeout
        with suppress(OSError):  # A connection that is already lost fails at its first message.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # to notice a host that vanished
            if hasattr(socket, "TCP_KEEPIDLE"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)

    def send(self, kind: str, **fields: Any) -> None:
        if "reason" in fields:
            fields["reason"] = fields["reason"][:_REASON]
        body = json.dumps({"kind": kind, **fields}).encode()
        self.socket.settimeout(self._timeout)
        self.socket.sendall(_HEADER.pack(_MAGIC, VERSION, len(body)) + body)

    def receive(self, *kinds: str) -> Message:
        """The next message, which must be one of `kinds`."""
        deadline = time.monotonic() + self._timeout
        magic, version, length = _HEADER.unpack(self._read(_HEADER.size, deadline))
        if magic != _MAGIC:
            raise ExecError("the peer does not speak eeplan's protocol; check the port")
        if version != VERSION:
            raise ExecError(f"format version {version} met version {VERSION}; run one eeplan release on both sides")
        if length > MAX_BYTES:
            raise ExecError(f"a message of {length:,} bytes is past the limit of {MAX_BYTES:,}")
        try:
            message = json.loads(self._read(length, deadline))
        except (ValueError, RecursionError):
            raise ExecError("a message is not JSON") from None
        if not isinstance(message, dict) or message.get("kind") not in (*kinds, "bye"):
            raise ExecError(f"a message is not the expected {' or '.join(kinds)}")
        fields = {"kind": str} | _FIELDS[message["kind"]]
        if message.keys() != fields.keys() or not all(isinstance(message[key], fields[key]) for key in fields):
            raise ExecError(f"a {message['kind']!r} message has the wrong fields")
        if len(message.get("reason", "")) > _REASON:
            raise ExecError(f"a reason is past the limit of {_REASON:,} characters")
        if message["kind"] == "bye":
            raise Farewell(message["reason"])
        return message

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray()  # It grows as bytes arrive, so a length alone costs nothing.
        while len(data) < size:
            self.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                chunk = self.socket.recv(min(size - len(data), 2**20))
            except TimeoutError:
                raise ExecError(f"no answer came within {self._timeout:g} s") from None
            if not chunk:
                raise ExecError("the connection closed, so the peer died, stopped or went to sleep")
            data += chunk
        return data
