"""The KV exchange's messages as bytes: JSON objects with fixed, typed fields, in authenticated frames of bounded size.

Each side opens with a random nonce. Every later frame ends in an HMAC of its number and its body, under a key made
from the shared secret, the direction and both nonces. So no frame can be forged, replayed or reordered.
"""

import functools
import hmac
import json
import struct
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from eeplan import kv, serialize
from eeplan._values import instance
from eeplan.errors import PlanError
from eeplan.kv._holding import Holding
from eeplan.kv.exchange._protocol import Message
from eeplan.kv.exchange._terms import Profile

VERSION = 2  # of the frames, the messages, and the steps that both sides work out from them
MAX_BYTES = 64 * 2**20
NONCE_BYTES = 16

_MAGIC = b"EEKV"
_HEADER = struct.Struct("!4sHI")  # magic, version, length: the same in every version
# The first byte of the first frame:
_NONCE = b"N"
_REFUSAL = b"R"
_MAX_UNPROVEN = 2048  # bytes in a frame from a peer that has not yet shown the secret
_MAX_REASON = 1000
_TAG = 32
_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}
_STORED = ("model", "layout", "memory")

dumps = functools.lru_cache(maxsize=16)(serialize.dumps)  # A transfer goes to several senders, a memory to all.
_loads = functools.lru_cache(maxsize=64)(serialize.loads)


def frame(body: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, len(body)) + body


def refusal(reason: str) -> bytes:
    """All that a newcomer is told if there is no room for it."""
    return frame(_REFUSAL + reason[:_MAX_REASON].encode())


def check_fits_a_frame(transfer: kv.Transfer) -> None:
    """A fetch's transfer travels as a string within JSON, so it needs room for its escapes."""
    size = len(dumps(transfer))
    if 1.5 * size > MAX_BYTES:
        raise PlanError(f"the transfer takes {size:,} characters, too many for one fetch", "fetch it in chunks")


class _Keys(NamedTuple):
    ours: bytes
    theirs: bytes


class Wire:
    """One connection's bytes, with no socket: write out `outgoing`, and `feed` what comes in."""

    def __init__(self, secret: bytes, nonce: bytes, *, sending: bool) -> None:
        self._secret = secret
        self._sending = sending
        self._nonce = nonce
        self._keys: _Keys | None = None
        self._sent = 0
        self._received = 0
        self._held_back = [b""]  # until there are keys; the empty frame proves the secret
        self._incoming = bytearray()
        self.outgoing = bytearray(frame(_NONCE + self._nonce))

    def send(self, message: Message) -> None:
        self._sign(json.dumps(_plain(message)).encode())

    def _sign(self, body: bytes) -> None:
        if self._keys is None:
            self._held_back.append(body)
            return
        self.outgoing += frame(body + _tag(self._keys.ours, self._sent, body))
        self._sent += 1

    def feed(self, data: bytes) -> Iterator[Message]:
        self._incoming += data
        while (body := self._next_frame()) is not None:
            if self._keys is None:
                self._open(body)
                continue
            if not hmac.compare_digest(body[-_TAG:], _tag(self._keys.theirs, self._received, body[:-_TAG])):
                raise PlanError("the peer does not have our secret", "give both ends the same secret=")
            self._received += 1
            if self._received > 1:
                yield _message(body[:-_TAG])

    def _next_frame(self) -> bytes | None:
        if len(self._incoming) < _HEADER.size:
            return None
        magic, version, length = _HEADER.unpack_from(self._incoming)
        limit = MAX_BYTES if self._received else _MAX_UNPROVEN
        if magic != _MAGIC:
            raise PlanError("the peer does not speak eeplan's protocol", "check the port")
        if version != VERSION:
            raise PlanError(f"format version {version} met version {VERSION}", "run one eeplan release on both sides")
        if length > limit:
            raise PlanError(f"a message of {length:,} bytes is past the limit of {limit:,}")
        end = _HEADER.size + length
        if len(self._incoming) < end:
            return None
        body = bytes(self._incoming[_HEADER.size : end])
        del self._incoming[:end]
        return body

    def _open(self, body: bytes) -> None:
        if body.startswith(_REFUSAL):
            raise PlanError(body[1:].decode(errors="replace"))
        if not body.startswith(_NONCE) or len(body) != 1 + NONCE_BYTES:
            raise PlanError("the peer did not open with a nonce")
        their_nonce = body.removeprefix(_NONCE)
        our_role, their_role = (b"sender", b"receiver") if self._sending else (b"receiver", b"sender")
        self._keys = _Keys(
            ours=hmac.digest(self._secret, our_role + self._nonce + their_nonce, "sha256"),
            theirs=hmac.digest(self._secret, their_role + their_nonce + self._nonce, "sha256"),
        )
        for held in self._held_back:
            self._sign(held)
        self._held_back.clear()


def _tag(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.new(key, number.to_bytes(8) + body, "sha256").digest()


def _plain(message: Message) -> dict[str, Any]:
    fields = attrs.asdict(message, recurse=False)
    if "reason" in fields:
        fields["reason"] = fields["reason"][:_MAX_REASON]
    if fields.get("transfer") is not None:
        fields["transfer"] = dumps(fields["transfer"])
    if "profile" in fields:
        holding = fields["profile"].holding
        stored = {"rank": holding.rank} | {key: dumps(getattr(holding, key)) for key in _STORED}
        fields["profile"] = attrs.asdict(fields["profile"], recurse=False) | {"holding": stored}
    return {"kind": type(message).__name__, **fields}


def _message(body: bytes) -> Any:
    try:
        fields = json.loads(body)
        kind = _KINDS[fields.pop("kind")]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        raise PlanError("a message is not JSON of a known kind") from None
    return _build(kind, fields)


def _build(kind: Any, fields: Any) -> Any:
    declared = attrs.fields_dict(kind)
    if not isinstance(fields, dict) or fields.keys() != declared.keys():
        raise PlanError(f"a {kind.__name__} has the wrong fields")
    for name, field in declared.items():
        value = fields[name]
        if field.type in (Profile, Holding):
            value = _build(field.type, value)
        elif name in _STORED and isinstance(value, str):
            value = _loads(value)
        elif name == "transfer" and value is not None:
            value = instance("the peer's transfer", serialize.loads(value), kv.Transfer)
        is_too_long = name == "reason" and len(str(value)) > _MAX_REASON
        if is_too_long or not isinstance(value, typing.cast(type, field.type)):
            raise PlanError(f"a {kind.__name__} has the wrong fields: {name}")
        fields[name] = value
    return kind(**fields)
