"""Finds what launches a server anywhere in some YAML, whatever the kind of manifest or recipe around it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eeplan.deployment._finding import Finding
from eeplan.deployment._forms import _containers
from eeplan.deployment._forms._data import Document, at, exports, flags_of, line_of, mapping, quoted, text_of
from eeplan.deployment._gaps import brief
from eeplan.deployment._launch import MENTIONS_A_LAUNCH, SIDES, Place, Script, side_named_in
from eeplan.weights import Checkpoint

_HOLDS_A_COMMAND = re.compile(r"(^|[_-])(cmd|command|run|script)s?($|[_-])", re.IGNORECASE)
_SAYS_A_SIDE = ("name", "role", "type", "subComponentType", "container_name")
_RECIPE_SECTIONS = {"sglang_config": "sglang", "vllm_config": "vllm"}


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
        self.findings: list[Finding] = []
        self._config_maps: dict[str, Any] = {}
        for document in documents:
            if at(document.data, "kind") == "ConfigMap":
                self._mount(document)
        for document in documents:
            if at(document.data, "kind") != "ConfigMap":
                self.scripts += self._search(document, document.data, _Around())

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
                made = _containers.Container(value, line_of(value), exports(around.environment), True)
                yield _script(document, made, around)._replace(harness="a recipe")
        elif isinstance(value, Mapping):
            yield from self._search_mapping(document, value, self._inside(value, around))

    def _inside(self, value: Mapping[Any, Any], around: _Around) -> _Around:
        names = [*around.path[-1:], at(value, "metadata", "name"), *(value.get(key) for key in _SAYS_A_SIDE)]
        return around._replace(
            hint=side_named_in(" ".join(name for name in names if isinstance(name, str))) or around.hint,
            environment={**around.environment, **_containers.kubernetes_environment(value, self._config_maps)},
            devices=_containers.devices(value) or around.devices,
            spans_nodes=around.spans_nodes or bool(value.get("multinode")),
        )

    def _search_mapping(self, document: Document, value: Mapping[Any, Any], around: _Around) -> Iterator[Script]:
        is_listed = any(key.lower().endswith("containers") for key in around.path[-2:-1])
        if len(around.path) == 2 and around.path[0] == "services" and "kind" not in mapping(document.data):
            shares_the_host = value.get("network_mode") == "host" and not value.get("profiles")
            around = around._replace(pod=() if shares_the_host else around.path)
            yield _script(document, _containers.compose(value), around, value)
        elif "modelCommand" in value:
            container = _containers.from_chart(value, around.owner, document.data)
            yield self._container(document, container, self._inside(container, around))
        elif (
            is_listed
            or ("image" in value and value.keys() & {"command", "args"})
            or isinstance(value.get("args"), list)
        ):
            yield self._container(document, value, around)
        elif mapping(value.get("backend")).keys() & _RECIPE_SECTIONS.keys():
            yield from self._recipe(document, value, around)
        else:
            pod = around.path if "containers" in value else around.pod
            for key, item in value.items():
                yield from self._search(
                    document, item, around._replace(path=(*around.path, str(key)), owner=value, pod=pod)
                )

    def _container(self, document: Document, container: Mapping[Any, Any], around: _Around) -> Script:
        made = _containers.kubernetes(container, around.environment, self._config_maps)
        return _script(document, made, around, container)

    def _recipe(self, document: Document, recipe: Mapping[Any, Any], around: _Around) -> Iterator[Script]:
        """srt-slurm's: a table of flags for each side, which it starts under Dynamo."""
        if "override" in "".join(around.path):
            message = f"{brief(around.path[-1])} was not read, only the recipe that it changes; pass the two merged"
            self.findings.append(Finding("warning", "unresolved", brief(document.file), message))
            return
        backend = recipe["backend"]
        for section, program in _RECIPE_SECTIONS.items():
            for mode, config in mapping(backend.get(section)).items():
                if not mapping(config):
                    continue
                names = [text_of(at(recipe, "model", "path")), text_of(config.get("served-model-name"))]
                words = [
                    "python",
                    "-m",
                    f"dynamo.{program}",
                    "--model",
                    next(filter(Checkpoint.named, names), names[0]),
                ]
                words += ["--disaggregation-mode", mode] * (mode in SIDES)
                words += ["--connector", "none"] * (program == "vllm" and not backend.get("connector", "nixl"))
                environment = exports(quoted(backend.get(f"{mode}_environment")))
                text = shlex.join([*words, *flags_of(config, program)])
                made = _containers.Container(text, line_of(mode), environment, True)
                image = {"image": at(recipe, "model", "container")}
                yield _script(document, made, around._replace(path=(*around.path, str(mode)), spans_nodes=True), image)


def _script(document: Document, made: _containers.Container, around: _Around, container: object = None) -> Script:
    """Each pod is a machine."""
    where = " ".join(document.section)
    place = Place(
        machine=f"{where} {'.'.join(around.path if around.pod is None else around.pod)}",
        container=f"{where} {'.'.join(around.path)}",
        image=text_of(at(container, "image")),
        devices=None if around.spans_nodes else around.devices,
        section=document.section,
        is_excerpt=document.is_excerpt,
        run=f"{where} {'.'.join(around.path)}",
        has_scheduler=around.spans_nodes,
        has_unread_environment=made.has_unread_environment,
    )
    return Script(document.file, made.text, made.line, (made.prelude,), around.hint, place)
