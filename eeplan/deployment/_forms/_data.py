"""Parsed YAML, and how its values become words."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Located(str):
    """A string that knows the line on which it starts."""

    line = 1


class Document(NamedTuple):
    """`name` is what a `--config` flag would call it. `section` is its place in its file."""

    file: str
    name: str
    data: Any
    section: tuple[str, ...] = ()
    is_excerpt: bool = False


def line_of(*values: object) -> int:
    return next((value.line for value in values if isinstance(value, Located)), 1)


def mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


def listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def at(value: object, *keys: str) -> Any:
    for key in keys:
        value = mapping(value).get(key)
    return value


def text_of(value: object) -> str:
    if isinstance(value, bool | Mapping | list):
        return json.dumps(value, default=str, skipkeys=True, ensure_ascii=False)
    return "" if value is None else str(value)


def flags_of(config: Mapping[Any, Any], program: str) -> list[str]:
    """A `--config` file's keys as flags, the way the frameworks turn them."""
    words = []
    for key, value in config.items():
        flag = str(key).replace("_", "-") if "." not in str(key) else str(key)
        if value is True:
            words.append(f"--{flag}")
        elif value is False and program == "vllm":
            words.append(f"--no-{flag}")
        elif value is not False and listed(value):
            words += [f"--{flag}", *map(text_of, listed(value))]
    return words


def exports(environment: Mapping[str, str]) -> str:
    """A script that exports these variables, whose values are quoted already."""
    return "".join(f"export {name}={value}\n" for name, value in environment.items() if _NAME.fullmatch(name))


def quoted(values: object) -> dict[str, str]:
    return {str(name): shlex.quote(text_of(value)) for name, value in mapping(values).items()}
