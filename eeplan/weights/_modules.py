"""Finds a module among the names, globs and regular expressions that quantisation configs list."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from eeplan._values import brief
from eeplan.weights._keys import unknown_size

T = TypeVar("T")

# Where a checkpoint keeps its language model. Modules are named from there.
_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "backbone.", "model.", "")
_SLOW_REGEX = re.compile(r"\)[*+{]|([*+{].*){6}")


def _regex(text: str) -> re.Pattern[str]:
    if len(text) > 1000 or _SLOW_REGEX.search(text):
        raise unknown_size(f"the quantisation config's pattern {brief(text)} could take too long to match")
    try:
        return re.compile(text)
    except re.error:
        raise unknown_size(f"the quantisation config's pattern {brief(text)} is not valid") from None


def _paths(module: str) -> Iterator[str]:
    """Each run of the name's parts, the longest first. A pattern may name a module, its parent, or only its end."""
    parts = module.split(".")
    for length in range(len(parts), 0, -1):
        for start in range(len(parts) - length + 1):
            yield ".".join(parts[start : start + length])


class Modules(Generic[T]):
    """Values by pattern. A pattern that starts with "re:" is a regular expression."""

    def __init__(self, patterns: Iterable[tuple[str, T]]) -> None:
        self._names: dict[str, T] = {}
        self._regexes: list[tuple[re.Pattern[str], T]] = []
        globs: dict[T, list[str]] = {}
        for pattern, value in patterns:
            name = pattern.removeprefix(next(prefix for prefix in _PREFIXES if pattern.startswith(prefix)))
            if pattern.startswith("re:"):
                self._regexes.append((_regex(pattern.removeprefix("re:")), value))
            elif "*" in name:
                globs.setdefault(value, []).extend(map(fnmatch.translate, (name, f"{name}.*")))
            else:
                self._names[name] = value
        self._globs = [(re.compile("|".join(texts)), value) for value, texts in globs.items()]

    def get(self, module: str, default: T) -> T:
        for path in _paths(module):
            if path in self._names:
                return self._names[path]
        for regex, value in self._regexes:
            if any(regex.match(prefix + module) for prefix in _PREFIXES):
                return value
        for glob, value in self._globs:
            if glob.match(module) or glob.match(f"model.{module}"):
                return value
        return default
