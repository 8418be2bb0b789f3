"""YAML as plain data, by PyYAML's safe loader, within limits."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from eeplan import PlanError
from eeplan.deployment._forms._data import Document, Located, at, line_of, mapping
from eeplan.deployment._gaps import RESERVED, brief

MAX_ALIASES = 1000
MAX_EXPANDED = 4 * 2**20  # characters and nodes, with every alias written out
MAX_DEPTH = 48
_NODE_SIZE = 8  # what a node counts as, beside its characters

_TEMPLATE = re.compile(r"^[^#\n'\"]*\{\{-? *(\.|\$|if |range |include |define |with |toYaml )|^\s*\{%", re.MULTILINE)
_HERE_DOCUMENT = re.compile(
    r"^(?P<command>[^\n]*<<-?[ \t]*['\"]?(?P<tag>\w+)[^\n]*\n)(?P<text>.*?)^[ \t]*(?P=tag)$", re.MULTILINE | re.DOTALL
)
_YAML_NAME = re.compile(r"[\w.-]+\.ya?ml\b")


class _Loader(yaml.SafeLoader):
    """Its strings know their lines."""

    first_line = 1

    def construct_located(self, node: yaml.ScalarNode) -> Located:
        text = Located(self.construct_scalar(node))
        if "\0" in text or RESERVED.search(text):
            raise ValueError("it holds NUL or private-use characters")
        text.line = self.first_line + node.start_mark.line
        if node.style in ("|", ">"):  # A block starts below its mark.
            text.line += 1
        return text


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_located)
_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_located)  # A lone "=".


def _check_limits(text: str) -> None:
    """Before anything is built: a few aliases of aliases can stand for gigabytes."""
    sizes: dict[str, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    size = 0
    aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            aliases += 1
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise PlanError("an alias is inside its own anchor", "write the value out")
            size += sizes.get(str(event.anchor), 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[str(event.anchor)] = len(event.value) + _NODE_SIZE
            size += len(event.value) + _NODE_SIZE
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, size))
            size += _NODE_SIZE
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[str(anchor)] = size - before
        if aliases > MAX_ALIASES or size > MAX_EXPANDED or len(open_nodes) > MAX_DEPTH:
            cause = (
                f"it is past a limit: {MAX_ALIASES} aliases, {MAX_DEPTH} levels or {MAX_EXPANDED >> 20} MiB written out"
            )
            raise PlanError(cause, "pass only the part that launches the servers")


def _depth(value: object, known: dict[int, int]) -> int:
    """Aliases can nest deeper than any text does."""
    if not isinstance(value, dict | list):
        return 0
    children = list(value.values()) if isinstance(value, dict) else value
    if children and id(value) not in known:
        known[id(value)] = 1 + max(_depth(child, known) for child in children)
    return known.get(id(value), 0)


def _load(text: str, line: int) -> list[Any]:
    loader = None
    try:
        _check_limits(text)
        loader = _Loader(text)
        loader.first_line = line
        found = []
        while loader.check_node():
            found.append(loader.get_data())
        if _depth(found, {}) > MAX_DEPTH:
            raise RecursionError
    except PlanError:
        raise
    except RecursionError:
        raise PlanError(
            f"it has more than {MAX_DEPTH} levels", "pass only the part that launches the servers"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        if _TEMPLATE.search(text):
            raise PlanError("it is a template, not YAML", "render it first, as with `helm template`") from None
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            raise PlanError(f"line {line + error.problem_mark.line} is not YAML ({error.problem})", "mend it") from None
        raise PlanError(f"it is not YAML ({brief(str(error))})", "mend it") from None
    return found


def documents(
    file: str, text: str, line: int = 1, section: tuple[str, ...] = (), name: str = "", *, is_excerpt: bool = False
) -> Iterator[Document]:
    """Those of a file, or of the part of it that starts on `line`; and the YAML files that their ConfigMaps hold."""
    try:
        found = _load(text, line)
    except PlanError as error:
        raise error.within(brief(file)) from None
    for number, data in enumerate(found):
        own_section = (*(section or (file,)), f"{line}.{number}")
        yield Document(file, name or (file if not section else ""), data, own_section, is_excerpt)
        if at(data, "kind") != "ConfigMap":
            continue
        for key, value in mapping(at(data, "data")).items():
            if _YAML_NAME.fullmatch(str(key)) and isinstance(value, str):
                yield from if_yaml(file, value, line_of(value), own_section, key, is_excerpt=is_excerpt)


def if_yaml(
    file: str, text: str, line: int, section: tuple[str, ...], name: str, *, is_excerpt: bool
) -> list[Document]:
    """For text that may be for any program. A launch that names it says so if it is missing."""
    try:
        return list(documents(file, text, line, section, name, is_excerpt=is_excerpt))
    except PlanError:
        return []


def name_in(text: str) -> str:
    """The last YAML file that `text` speaks of."""
    return "".join(_YAML_NAME.findall(text)[-1:])


def here_documents(
    file: str, script: str, line: int, section: tuple[str, ...], *, is_excerpt: bool = False
) -> Iterator[Document]:
    """The manifests that a script applies, and the YAML files that it writes. Its variables are not filled in."""
    for found in _HERE_DOCUMENT.finditer(script):
        name = name_in(found["command"])
        is_manifest = re.search(r"^\s*apiVersion:", found["text"], re.MULTILINE)
        if is_manifest or (name and "$" not in found["text"]):
            start = line + script.count("\n", 0, found.start("text"))
            text = found["text"] if re.search("<<-?[ \t]*['\"]", found["command"]) else _unescaped(found["text"])
            yield from if_yaml(file, text, start, section, name, is_excerpt=is_excerpt)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([$`\\])", r"\1", text)
