"""The ledger, its marks and a census in a real store."""

import json
import re
from typing import Any

import attrs
import torch.distributed as dist

from eeplan.elastic import Member, Resize, World
from eeplan.elastic import protocol as p

PREFIX = "eeplan/elastic/1/"  # 1 is the version of the format.
_LEDGER = f"{PREFIX}ledger"
_MARKS = f"{PREFIX}marks/"
_TESTIMONY = f"{PREFIX}testimony"
_PRESENT = f"{PREFIX}present/"
_KEY_OF_VERSION = re.compile(rf"{_MARKS}(-?\d+)")
_KEY_OF_EPOCH = re.compile(rf"(?:{_PRESENT}|eeplan/elastic/arrived/|eeplan/group/elastic%2F)(\d+)")


def _encode(value: p.Ledger | p.Testimony) -> str:
    """A compare-and-set compares text, so a world that regroups is written as the first release wrote it."""

    def is_written(field: "attrs.Attribute[Any]", given: object) -> bool:
        return field.name != "regroups" or given is False

    return json.dumps(attrs.asdict(value, filter=is_written), default=sorted)


def _world(fields: dict[str, Any]) -> World:
    return World(**{**fields, "members": [Member(**member) for member in fields["members"]]})


def _ledger(text: bytes) -> p.Ledger:
    fields = json.loads(text)
    if pending := fields["pending"]:
        pending = Resize(_world(pending["before"]), _world(pending["after"]), regroup=pending["regroup"])
    return p.Ledger(**{**fields, "world": _world(fields["world"]), "pending": pending})


def _testimony(line: bytes) -> p.Testimony:
    fields = json.loads(line)
    world = _world(fields["world"]) if fields["world"] else None
    return p.Testimony(fields["member"], world, fields["epoch"], frozenset(fields["ended"]))


def _marks(version: int, lines: bytes) -> frozenset[p.Mark]:
    rows = map(json.loads, lines.splitlines())
    return frozenset(p.Mark(version, member, p.Sign(sign), reason) for member, sign, reason in rows)


def peek(store: dist.Store, key: str) -> bytes:
    """A read that never waits. A missing key reads as empty."""
    return store.compare_set(key, "", "")


def write_first_ledger(store: dist.Store, world: World) -> bool:
    """False if the store holds another."""
    text = _encode(p.Ledger.of(world))
    return store.compare_set(_LEDGER, "", text) == text.encode()


def say_present(store: Any, epoch: int, member: int) -> None:
    store.append(f"{_PRESENT}{epoch}", f"{member}\n")


def absent_joiners(store: dist.Store, resize: Resize | None) -> tuple[int, ...]:
    if resize is None or not resize.joining:
        return ()
    present = set(map(int, peek(store, f"{_PRESENT}{resize.epoch}").split()))
    return tuple(member.id for member in resize.joining if member.id not in present)


def write(store: Any, effect: p.Write) -> None:
    """Every kind of write is safe to repeat."""
    match effect:
        case p.Swap(expected, new):
            text = _encode(new)
            won = store.compare_set(_LEDGER, _encode(expected) if expected else "", text) == text.encode()
            if won and new.pending:
                _sweep(store, new, new.pending)
        case p.Post(mark):
            store.append(f"{_MARKS}{mark.version}", json.dumps([mark.member, mark.sign.value, mark.reason]) + "\n")
        case p.Testimony():
            store.append(_TESTIMONY, _encode(effect) + "\n")


def _sweep(store: Any, ledger: p.Ledger, pending: Resize) -> None:
    """Delete what earlier attempts left. A slow sweeper does no harm: it spares all that came after its own."""
    for key in store.list_keys():
        if version := _KEY_OF_VERSION.match(key):
            is_stale = int(version[1]) < ledger.version
        elif epoch := _KEY_OF_EPOCH.match(key):
            is_stale = p.has_superseded(pending, int(epoch[1]))
        else:
            is_stale = key == _TESTIMONY
        if is_stale:
            store.delete_key(key)


class Reader:
    """Reads one store, and decodes only what has changed."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._text = b""
        self._ledger: p.Ledger | None = None
        self._last: tuple[bytes, bytes] | None = None

    def read(self, *, even_if_same: bool) -> p.Observed | p.Census | None:
        store = self._store
        if self._ledger is None and not store.check([_LEDGER]):
            testimony = peek(store, _TESTIMONY)
            ended = peek(store, f"{_MARKS}{p.CENSUS_VERSION}")
            if not self._is_new(testimony, ended) and not even_if_same:
                return None
            return p.Census(frozenset(map(_testimony, testimony.splitlines())), _marks(p.CENSUS_VERSION, ended))
        text = store.get(_LEDGER)
        if self._ledger is None or text != self._text:
            self._ledger = _ledger(text)
            self._text = text
        ledger = self._ledger
        marks = peek(store, f"{_MARKS}{ledger.version}")
        if not self._is_new(text, marks) and not even_if_same:
            return None
        return p.Observed(ledger, _marks(ledger.version, marks), absent_joiners(store, ledger.pending))

    def _is_new(self, first: bytes, second: bytes) -> bool:
        is_new = (first, second) != self._last
        self._last = first, second
        return is_new
