"""Reads a deployment's files, and finds what they name: other scripts, `--config` files and models."""

import codecs
import os
from collections.abc import Iterator, Mapping, Sequence

import attrs

from eeexec._files import find_checkpoint
from eeplan import PlanError
from eeplan._values import instance, items
from eeplan.deployment import Deployment, Finding, _read
from eeplan.deployment._forms._kinds import kind_of
from eeplan.deployment._gaps import UNKNOWN, brief
from eeplan.deployment._gather import Source
from eeplan.deployment._launch import DP_LAUNCHER, MAX_SERVERS, file_name
from eeplan.weights import Checkpoint

MAX_FILE = _read.MAX_TEXT
MAX_FILES = 4 * MAX_FILE

_MAX_ROUNDS = 4  # A file that was found may name another.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _text(name: str) -> str:
    """Bytes that are not UTF-8, as in a comment saved in a local encoding, are replaced."""
    try:
        with open(0 if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-") as file:
            data = file.read(MAX_FILE + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise PlanError(f"cannot read {brief(name)} ({reason})", "pass a launch script", field="paths") from None
    if len(data) > MAX_FILE:
        raise PlanError(f"{name} is past the limit of {MAX_FILE // 1024} KiB", "pass only the launch commands")
    codec = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), "utf-8")
    return _read.clean(name, data.decode(codec, "replace"))


def _sources(name: str, text: str) -> Iterator[Source]:
    """The parsers are imported only for a file that needs them."""
    kind = kind_of(name, text)
    if kind == "Markdown":
        from eeexec._deployment import _markdown

        yield from _markdown.sources(name, text)
        return
    if kind == "shell":
        yield _read.shell_script(name, text)
    if kind == "YAML" or "<<" in text:
        from eeexec._deployment import _yaml

        yield from _yaml.documents(name, text) if kind == "YAML" else _yaml.here_documents(name, text, 1, (name,))


def _is_beside(path: str) -> bool:
    """Only a YAML file is read from an absolute path: a script there belongs to the machine, not to the deployment."""
    is_allowed = not path.startswith(("/", "~")) or path.endswith((".yaml", ".yml"))
    return UNKNOWN not in path and is_allowed and os.path.isfile(path)


def _with_models(deployment: Deployment, download: bool) -> Deployment:
    found: dict[str, Checkpoint | None] = {}
    findings = list(deployment._findings)
    for name in dict.fromkeys(server.get("model") for server in deployment._servers):
        try:
            found[name] = find_checkpoint(name, download=download) if name and UNKNOWN not in name else None
        except PlanError as error:
            if download or error.field != "model":
                findings.append(Finding("note", "unresolved", "", f"{brief(error.cause)}; {brief(error.cure)}"))
    servers = (attrs.evolve(server, checkpoint=found.get(server.get("model"))) for server in deployment._servers)
    return attrs.evolve(deployment, servers=tuple(servers), findings=tuple(findings))


def read_deployment(
    paths: Sequence[str | os.PathLike[str]],
    *,
    variables: Mapping[str, str] | None = None,
    each: Mapping[str, Sequence[str]] | None = None,
    roles: Sequence[str] | None = None,
    device: str | None = None,
    versions: Mapping[str, str] | None = None,
    download: bool = False,
) -> Deployment:
    """Read shell scripts, YAML and Markdown for `eeplan.deployment.check`. Nothing in them is run.

    "-" is standard input. Each server's model is looked for as by `find_checkpoint`. The other options are
    `read_scripts`'s.
    """
    names = [
        os.fspath(p) if isinstance(p, os.PathLike) else instance("path", p, str)
        for p in items("paths", paths, MAX_SERVERS)
    ]
    options = _read.ReadOptions(variables, each, roles, device, versions)
    sources: list[Source] = []
    seen: set[str] = set()
    size = 0
    waiting = [name for name in names if file_name(name) != DP_LAUNCHER]  # What that does is known.
    for _ in range(_MAX_ROUNDS):
        for name in waiting:
            if os.path.realpath(name) not in seen:
                seen.add(os.path.realpath(name))
                text = _text(name)
                size += len(text)
                if size > MAX_FILES:
                    raise PlanError(
                        f"the files are past the limit of {MAX_FILES // 1024} KiB", "pass fewer", field="paths"
                    )
                sources += _sources(name, text)
        gathering = _read.gather(sources, options)
        by_name = {file_name(path): path for path in sorted(gathering.wanted, reverse=True) if _is_beside(path)}
        waiting = [path for path in by_name.values() if os.path.realpath(path) not in seen]
        if not waiting:
            break
    return _with_models(_read.deployment_of(gathering, names, options), instance("download", download, bool))
