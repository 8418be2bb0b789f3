"""Finds what launches a server anywhere in some YAML, whatever the kind of manifest or recipe around it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eeplan.deployment._forms import _containers, _recipes
from eeplan.deployment._forms._data import Document, at, exports, line_of, mapping, text_of
from eeplan.deployment._launch import MENTIONS_A_LAUNCH, Place, Script, check_count, side_named_in

_HOLDS_A_COMMAND = re.compile(r"(^|[_-])(cmd|command|run|script)s?($|[_-])", re.IGNORECASE)
_SAYS_A_SIDE = ("name", "role", "type", "subComponentType", "container_name")
_GROUPS = ("leaderWorkerTemplate", "leaderWorkerPattern", "leaderWorkerSet")
_GROUP_SIZE_VARIABLES = ("LWS_GROUP_SIZE", "RBG_LWP_GROUP_SIZE")
_SCRIPTS_TO_A_SERVER = 4  # Each sidecar is a script too.


class _Around(NamedTuple):
    """What a value takes from those that enclose it."""

    path: tuple[str, ...] = ()
    owner: Mapping[Any, Any] = {}
    pod: tuple[str, ...] | None = None
    hint: str = ""
    environment: Mapping[str, str] = {}
    devices: int | None = None
    spans_nodes: bool = False


class Documents:
    """The `scripts` that `documents` start, and the `mounted` ones that a ConfigMap holds for them to run."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self.scripts: list[Script] = []
        self.mounted: dict[str, Script] = {}
        self._config_maps: dict[str, Any] = {}
        manifests = []
        for document in documents:
            if at(document.data, "kind") == "ConfigMap":
                self._mount(document)
            else:
                manifests.append(document)
        for document in manifests:
            for variant in _recipes.variants(document):
                self.scripts += self._search(variant, variant.data, _Around())
                check_count(len(self.scripts) // _SCRIPTS_TO_A_SERVER)

    def _mount(self, document: Document) -> None:
        data = mapping(document.data.get("data"))
        self._config_maps[text_of(at(document.data, "metadata", "name"))] = data
        for name, text in data.items():
            if str(name).endswith(".sh") and isinstance(text, str):
                place = Place(section=document.section, is_excerpt=document.is_excerpt)
                self.mounted[f"{document.file}/{name}"] = Script(document.file, text, line_of(text), place=place)

    def _search(self, document: Document, value: object, around: _Around) -> Iterator[Script]:
        if isinstance(value, list):
            for number, item in enumerate(value):
                yield from self._search(document, item, around._replace(path=(*around.path, str(number))))
        elif isinstance(value, str):
            key = next((key for key in reversed(around.path) if not key.isdigit()), "")
            if _HOLDS_A_COMMAND.search(key) and MENTIONS_A_LAUNCH.search(value):
                prelude = exports(around.environment)
                made = _containers.Container(value, line_of(value), prelude, has_unread_environment=True)
                yield _script(document, made, around)._replace(harness="a recipe")
        elif isinstance(value, Mapping):
            yield from self._search_mapping(document, value, self._inside(value, around))

    def _inside(self, value: Mapping[Any, Any], around: _Around) -> _Around:
        names = [*around.path[-1:], at(value, "metadata", "name"), *(value.get(key) for key in _SAYS_A_SIDE)]
        own = _containers.kubernetes_environment(value, self._config_maps)
        return around._replace(
            hint=side_named_in(" ".join(name for name in names if isinstance(name, str))) or around.hint,
            environment={**around.environment, **_group_size(value), **own},
            devices=_containers.devices(value) or around.devices,
            spans_nodes=around.spans_nodes or bool(value.get("multinode")),
        )

    def _search_mapping(self, document: Document, value: Mapping[Any, Any], around: _Around) -> Iterator[Script]:
        if around.path[:-1] == ("services",) and "kind" not in mapping(document.data):
            shares_the_host = value.get("network_mode") == "host" and not value.get("profiles")
            around = around._replace(pod=() if shares_the_host else around.path)
            yield _script(document, _containers.compose(value), around, value.get("image"))
        elif "modelCommand" in value:
            container = _containers.from_chart(value, around.owner, document.data)
            yield self._container(document, container, self._inside(container, around))
        elif _is_a_container(value, around.path):
            yield self._container(document, value, around)
        elif workers := _recipes.workers(value):
            for worker in workers:
                node = (*around.path, worker.node)
                there = around._replace(path=(*node, worker.name), pod=node, spans_nodes=worker.spans_nodes)
                yield _script(document, worker.command, there, worker.image)
        else:
            around = around._replace(owner=value, pod=around.path if "containers" in value else around.pod)
            for key, item in value.items():
                yield from self._search(document, item, around._replace(path=(*around.path, str(key))))

    def _container(self, document: Document, container: Mapping[Any, Any], around: _Around) -> Script:
        made = _containers.kubernetes(container, around.environment, self._config_maps)
        return _script(document, made, around, container.get("image"))


def _is_a_container(value: Mapping[Any, Any], path: tuple[str, ...]) -> bool:
    is_listed = any(key.lower().endswith("containers") for key in path[-2:-1])
    runs_an_image = "image" in value and ("command" in value or "args" in value)
    return is_listed or runs_an_image or isinstance(value.get("args"), list)


def _group_size(value: Mapping[Any, Any]) -> dict[str, str]:
    """What the operators of leader and worker sets tell each pod of a group."""
    sizes = [at(value, key, "size") for key in _GROUPS]
    return {name: str(size) for size in sizes if type(size) is int for name in _GROUP_SIZE_VARIABLES}


def _script(document: Document, made: _containers.Container, around: _Around, image: object = None) -> Script:
    """Each pod is a machine."""
    where = " ".join(document.section)
    place = Place(
        machine=f"{where} {'.'.join(around.path if around.pod is None else around.pod)}",
        container=f"{where} {'.'.join(around.path)}",
        image=text_of(image),
        devices=None if around.spans_nodes else around.devices,
        section=document.section,
        is_excerpt=document.is_excerpt,
        run=f"{where} {'.'.join(around.path)}",
        has_scheduler=around.spans_nodes,
        has_unread_environment=made.has_unread_environment,
    )
    return Script(document.file, made.text, made.line, (made.prelude,), around.hint, place)
