"""A container of a Kubernetes pod, of a compose file or of llm-d's chart, as a script."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from eeplan.deployment._forms._data import at, exports, line_of, listed, mapping, text_of
from eeplan.deployment._launch import MENTIONS_A_LAUNCH, file_name, serves_by_default
from eeplan.deployment._shell._wrappers import SHELLS

_KUBERNETES = re.compile(r"\$\$|\$\((?P<own>\w+)\)|(?P<other>\$\{\w+(?::?-[^}'\"]*)?\}|\$[A-Z_]\w*)")
_COMPOSE = re.compile(r"\$\$|(?P<other>\$\{\w+(?::?[-?+][^}'\"]*)?\}|\$\w+)")
_DEVICE = re.compile(r"(.*/)?gpu|huawei\.com/ascend[\w-]*", re.IGNORECASE)
_CHART_SIZES = {
    "tensor": "--tensor-parallel-size",
    "data": "--data-parallel-size",
    "dataLocal": "--data-parallel-size-local",
}
_CHART_VARIABLES = {"tensor": "TP_SIZE", "data": "DP_SIZE", "dataLocal": "DP_SIZE_LOCAL"}


class Container(NamedTuple):
    """`text` starts on `line`, and `prelude` sets its variables."""

    text: str
    line: int
    prelude: str
    has_unread_environment: bool


def _spliced(text: str, references: re.Pattern[str], meaning: Callable[[re.Match[str]], str | None]) -> str:
    """`text` as one shell word, in which each reference that has a `meaning` is an expansion."""
    word = ""
    done = 0
    for found in references.finditer(text):
        if (expansion := "'$'" if found[0] == "$$" else meaning(found)) is not None:
            word += shlex.quote(text[done : found.start()]) + expansion
            done = found.end()
    return word + shlex.quote(text[done:])


def kubernetes_word(text: str, names: Collection[str], *, is_script: bool = False) -> str:
    """Kubernetes fills in `$(NAME)`; an operator may add variables. `${NAME}` is for a shell or for `envsubst`."""

    def meaning(found: re.Match[str]) -> str | None:
        if name := found["own"]:
            return f'"${{{name}}}"' if name in names or name.isupper() else None
        return None if is_script else f'"{found["other"]}"'

    return _spliced(text, _KUBERNETES, meaning)


def _compose_word(text: str) -> str:
    return _spliced(text, _COMPOSE, lambda found: f'"{found["other"]}"')


def _entry_point(image: str, arguments: Sequence[str]) -> list[str]:
    """Where none is given, the image's own. If that is not known, the flags tell a server from a sidecar."""
    text = " ".join(arguments)
    if MENTIONS_A_LAUNCH.search(text):
        return ["sh", "-c"] if len(arguments) == 1 else []
    if serves_by_default(image) or re.search(r"--kv[-_]transfer[-_]config", text):
        return ["vllm", "serve"]
    return ["sglang", "serve"] if "--model-path" in text and "--disaggregation-mode" in text else []


def _script_at(words: Sequence[str]) -> int | None:
    """Which word a shell is given to run."""
    options = (n for n, word in enumerate(words) if re.fullmatch(r"-[a-z]*c[a-z]*", word))
    return next((n + 1 for n in options if {*map(file_name, words[:n])} & {*SHELLS}), None)


def kubernetes_environment(owner: Mapping[Any, Any], config_maps: Mapping[str, Any]) -> dict[str, str]:
    """What a container, or something around it, gives as `env` or `envs`. A value from elsewhere stays open."""
    environment: dict[str, str] = {}
    for source in listed(owner.get("envFrom")):
        values = mapping(config_maps.get(text_of(at(source, "configMapRef", "name"))))
        environment |= {str(name): shlex.quote(text_of(value)) for name, value in values.items()}
    for key in ("envs", "env", "environment"):
        entries = owner.get(key)
        if isinstance(entries, Mapping):
            entries = [{"name": name, "value": value} for name, value in entries.items()]
        for entry in map(mapping, listed(entries)):
            name = text_of(entry.get("name"))
            reference = at(entry, "valueFrom", "configMapKeyRef")
            value = entry.get("value", at(config_maps, text_of(at(reference, "name")), text_of(at(reference, "key"))))
            is_open = value is None and "valueFrom" in entry
            environment[name] = f'"${name}"' if is_open else kubernetes_word(text_of(value), environment)
    return environment


def kubernetes(
    container: Mapping[Any, Any], environment: Mapping[str, str], config_maps: Mapping[str, Any]
) -> Container:
    given = [*listed(container.get("command")), *listed(container.get("args"))]
    words = [text_of(word) for word in given]
    if not container.get("command"):
        words = [*_entry_point(text_of(container.get("image")), words), *words]
    script = _script_at(words)
    if script is not None and words[script + 1 :] and " " not in words[script]:  # Dynamo's operator joins them.
        words[script:] = [" ".join(words[script:])]
    text = " ".join(kubernetes_word(word, environment, is_script=n == script) for n, word in enumerate(words))
    sources = [text_of(at(source, "configMapRef", "name")) for source in listed(container.get("envFrom"))]
    is_unread = any(name and name not in config_maps for name in sources)
    return Container(text, _line(given), exports(environment), is_unread)


def _line(words: Sequence[object]) -> int:
    return line_of(*(word for word in words if MENTIONS_A_LAUNCH.search(text_of(word))), *words)


def from_chart(container: Mapping[Any, Any], side: Mapping[Any, Any], values: object) -> dict[Any, Any]:
    """The container that llm-d's modelservice chart makes of one in its values."""
    sizes = {key: at(side, "parallelism", key) or 1 for key in _CHART_SIZES}
    variables = [{"name": _CHART_VARIABLES[key], "value": size} for key, size in sizes.items()]
    made = {**container, "env": [*variables, *listed(container.get("env"))]}
    if container["modelCommand"] == "custom":
        return made
    uri = text_of(at(values, "modelArtifacts", "uri"))
    model = at(values, "modelArtifacts", "name") if "{{" in uri or not uri else uri.split("://", 1)[-1]
    flags = [word for key, size in sizes.items() if size != 1 for word in (_CHART_SIZES[key], size)]
    return made | {"command": ["vllm", "serve"], "args": [text_of(model), *flags, *listed(container.get("args"))]}


def compose(service: Mapping[Any, Any]) -> Container:
    entry, arguments = (_split(service.get(key)) for key in ("entrypoint", "command"))
    words = [*(entry or _entry_point(text_of(service.get("image")), arguments)), *arguments]
    entries = service.get("environment")
    if not isinstance(entries, Mapping):
        pairs = (text_of(entry).partition("=") for entry in listed(entries))
        entries = {name: value if equals else None for name, equals, value in pairs}
    environment = {str(k): f'"${k}"' if v is None else _compose_word(text_of(v)) for k, v in entries.items()}
    line = _line([*listed(service.get("entrypoint")), *listed(service.get("command"))])
    return Container(" ".join(map(_compose_word, words)), line, exports(environment), "env_file" in service)


def _split(command: object) -> list[str]:
    """Compose splits a string like a shell, but runs none."""
    if not isinstance(command, str):
        return [text_of(word) for word in listed(command)]
    try:
        return [word for word in shlex.split(command) if word.strip()]
    except ValueError:
        return ["sh", "-c", command]  # The shell reader names the quote that is never closed.


def devices(owner: Mapping[Any, Any]) -> int | None:
    """How many accelerators a container asks for."""
    limits = mapping(at(owner, "resources", "limits"))
    counts = [text_of(count) for key, count in limits.items() if _DEVICE.fullmatch(str(key))]
    return int(counts[0]) if counts and re.fullmatch("[1-9][0-9]{0,3}", counts[0]) else None
