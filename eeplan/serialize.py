"""Plans' inputs and expert placements as versioned JSON.

A document is `{"format": "eeplan", "version": 2, "type": ..., "value": ...}`. Loading builds each value through
its public constructor, so text from anywhere is checked like any other input. The keys are written out
here rather than taken from the classes, so that a change to a class cannot change the format unnoticed.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from eeplan import kv
from eeplan._values import instance, items, one_of, whole
from eeplan.errors import PlanError
from eeplan.experts import Placement
from eeplan.kv._tables import MAX_BLOCK_ID, Blocks
from eeplan.layout import Layout
from eeplan.model import CacheGroup, Model, Part

__all__ = ["VERSION", "dumps", "loads"]

VERSION = 2
_MAX_CHARACTERS = 2**28

# Each stored class, its keys, and the class of what a key holds (in brackets: a list of it).
_KEYS: dict[type, dict[str, Any]] = {
    Part: dict.fromkeys(("name", "size", "dtype")),
    CacheGroup: dict.fromkeys(("name", "layers", "heads", "kind", "window", "follows", "tokens_per_cell"))
    | {"parts": [Part]},
    Model: dict.fromkeys(("name", "layers", "draft_layers", "query_heads", "experts", "top_k", "unmodelled"))
    | {"groups": [CacheGroup]},
    Layout: dict.fromkeys(("tp", "pp", "pcp", "dcp", "block_size", "interleave", "layer_split", "convention")),
    kv.Routes: {"model": Model, "prefill": Layout, "decode": Layout, "draft": None},
    kv.Transfer: {
        "routes": kv.Routes,
        "tokens": range,
        "request": range,
        "request_key": None,
        "layers": None,
    },
    kv.Extent: dict.fromkeys(("storage", "start", "size", "logical_size")),
    kv.Buffer: dict.fromkeys(("group", "layer", "address", "blocks", "block_size", "first_head", "heads", "size"))
    | dict.fromkeys(("block_stride", "token_stride", "head_stride")),
    kv.Memory: {"buffers": [kv.Buffer]},
    Placement: dict.fromkeys(("slots", "nodes", "survive")),
    range: dict.fromkeys(("start", "stop")),
}
_TYPES = {kind.__name__: kind for kind in _KEYS if kind is not range}
# What each version added, with the value that an older document means: (version, class, key, value).
_ADDED: tuple[tuple[int, type, str, Any], ...] = (
    (2, CacheGroup, "tokens_per_cell", 1),
    (2, Placement, "survive", "nothing"),
)
_TABLES = ("src_blocks", "dst_blocks")


def dumps(value: object) -> str:
    """A `Model`, `Layout`, `kv.Routes`, `kv.Transfer`, `kv.Extent`, `kv.Memory` or `experts.Placement` as JSON."""
    if type(value) not in _TYPES.values():
        raise PlanError(f"a {type(value).__name__} cannot be stored", f"store one of: {', '.join(_TYPES)}")
    document = {"format": "eeplan", "version": VERSION, "type": type(value).__name__, "value": value}
    return json.dumps(document, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    fields = {key: getattr(value, key) for key in _KEYS[type(value)]}
    if isinstance(value, kv.Transfer):  # Only the entries that it uses were ever read.
        for side, key in enumerate(_TABLES):
            fields[key] = {
                wiring.group.name: {"first": tables[side].first, "ids": tables[side].ids}
                for (wiring, _), tables in zip(value._flow.groups, value._tables, strict=True)
            }
    return fields


def loads(text: str | bytes) -> Any:
    """The value that `dumps` stored, in this release or an earlier one."""
    if not isinstance(text, str | bytes) or len(text) > _MAX_CHARACTERS:
        raise PlanError(
            f"loads takes JSON text of at most {_MAX_CHARACTERS:,} characters",
            "pass what dumps returned",
            field="text",
        )
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"the text is not JSON ({error})", "pass what dumps returned") from None
    if not isinstance(document, dict) or document.get("format") != "eeplan":
        raise PlanError('the JSON has no "format": "eeplan"', "pass what dumps returned")
    if (version := whole("version", document.get("version"), 1)) > VERSION:
        raise PlanError(
            f"version={version} comes from a newer release, and this one reads {VERSION}",
            "upgrade eeplan",
            field="version",
        )
    return _build("value", document.get("value"), _TYPES[one_of("type", document.get("type"), _TYPES)], version)


def _object(name: str, data: Any, keys: list[str]) -> dict[str, Any]:
    if odd := sorted(set(keys) ^ set(instance(name, data, dict))):
        raise PlanError(
            f"{name} {'lacks' if odd[0] in keys else 'has the unknown key'} {odd[0]!r}", f"give {', '.join(keys)}"
        )
    return dict(data)


def _build(name: str, data: Any, kind: Any, version: int) -> Any:
    if kind is None:
        return data
    if isinstance(kind, list):
        return [_build(name, item, kind[0], version) for item in items(name, data, 2**16)]
    later = {key: value for since, owner, key, value in _ADDED if owner is kind and since > version}
    keys = [key for key in _KEYS[kind] if key not in later]
    fields = _object(name, data, [*keys, *(_TABLES if kind is kv.Transfer else ())]) | later
    for key, inner in _KEYS[kind].items():
        if inner is kv.Routes:
            fields[key] = _routes(json.dumps(fields[key]), version)
        else:
            fields[key] = _build(key, fields[key], inner, version)
    special: dict[type, Callable[..., Any]] = {range: _range, kv.Transfer: _transfer}
    return special.get(kind, kind)(**fields)


@functools.lru_cache(maxsize=32)  # A sender loads a transfer for each fetch, mostly on the same routes.
def _routes(text: str, version: int) -> Any:
    return _build("routes", json.loads(text), kv.Routes, version)


def _range(start: int, stop: int) -> range:
    return range(whole("start", start), whole("stop", stop))


def _transfer(routes: kv.Routes, **fields: Any) -> kv.Transfer:
    for key in _TABLES:
        tables = {
            group: _object(key, table, ["first", "ids"]) for group, table in instance(key, fields[key], dict).items()
        }
        fields[key] = {
            group: Blocks(
                whole("first", table["first"]),
                np.array(
                    [whole(key, n, 0, MAX_BLOCK_ID) for n in instance("ids", table["ids"], list)], np.uint32
                ).tobytes(),
            )
            for group, table in tables.items()
        }
    return routes.bind(**fields)
