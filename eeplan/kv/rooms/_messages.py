"""What the two sides say to each other, and its form as one line of JSON."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from eeplan.errors import PlanError

# The tables of a request's windows and states, by name. A window's ends with the page of the prompt's last token.
States = Mapping[str, list[int]]


@attrs.frozen(kw_only=True)
class PromptDigest:
    """Equal on both sides only if they were given the same tokens."""

    length: int
    digest: str

    @classmethod
    def of(cls, tokens: Sequence[int], *, first_placeholder: int) -> "PromptDigest":
        """Ids from `first_placeholder` on stand for an image by a hash that may differ from host to host."""
        ids = np.minimum(np.asarray(tokens, np.int64), first_placeholder)
        return cls(length=len(ids), digest=hashlib.sha256(ids.tobytes()).hexdigest()[:16])


@attrs.frozen(kw_only=True)
class Open:
    """Decode `rank` lacks the tokens from `start` on. `pages` are int32, from the one that holds `start`."""

    room: int
    ticket: str  # the same on all of decode's ranks; it tells apart two requests that name one room
    instance: str
    rank: int
    length: int
    digest: str
    start: int
    pages: bytes
    states: States = attrs.field(factory=dict, hash=False)

    @property
    def prompt(self) -> PromptDigest:
        return PromptDigest(length=self.length, digest=self.digest)


@attrs.frozen(kw_only=True)
class Chunk:
    """Tokens `start` to `stop` lie in `pages`, from the one that holds `start`. Their sender listens on `port`."""

    room: int
    ticket: str
    start: int
    stop: int
    pages: bytes
    port: int
    states: States = attrs.field(factory=dict, hash=False)  # in the last chunk


@attrs.frozen(kw_only=True)
class Aux:
    room: int
    ticket: str
    row: bytes


@attrs.frozen(kw_only=True)
class Abort:
    room: int
    ticket: str
    reason: str
    requested: bool  # A client asked for it, so it is no fault.


Message = Open | Chunk | Aux | Abort

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in (Open, Chunk, Aux, Abort)}


def dumps(message: Message) -> bytes:
    fields = {"kind": type(message).__name__, **attrs.asdict(message)}
    return json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()


def loads(line: bytes) -> Message:
    try:
        fields = json.loads(line)
        kind = _KINDS[fields["kind"]]
        return kind(**{field.name: _typed(fields[field.name], field.type) for field in attrs.fields(kind)})
    except (ValueError, RecursionError, LookupError, TypeError) as error:
        raise PlanError(f"a message is not one of eeplan's ({error!r})", "check the port") from None


def _typed(value: Any, kind: Any) -> Any:
    if kind is bytes:
        return base64.b64decode(value, validate=True)
    if kind == States:
        return {name: [_typed(n, int) for n in _typed(ids, list)] for name, ids in _typed(value, dict).items()}
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands for a {kind.__name__}")
    return value
