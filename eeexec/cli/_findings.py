"""What `eeplan doctor` looks at. A fault is an error if it stops or silently undoes what `EEPLAN` asks for."""

import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from eeexec.cli import _probes
from eeexec.frameworks import TESTED_WITH, _plugin
from eeexec.frameworks._interface import installed_version
from eeexec.frameworks._plugin import VARIABLE

Status = Literal["ok", "absent", "warning", "error"]

_OLDEST_TORCH = (2, 10)
_INSTALL_TORCH = 'run pip install ".[exec]" in a clone of eeplan'


class Diagnosis(NamedTuple):
    status: Status
    subject: str
    found: str
    cure: str = ""


class _Plugins(NamedTuple):
    """How a framework finds its plugins."""

    group: str
    entry_point: str
    allow_list: str


_VLLMS_PLUGINS = _Plugins("vllm.general_plugins", f"{_plugin.__name__}:vllm", "VLLM_PLUGINS")
_PLUGINS = {
    "vllm": _VLLMS_PLUGINS,
    "vllm-ascend": _VLLMS_PLUGINS,
    "sglang": _Plugins("sglang.srt.plugins", f"{_plugin.__name__}:sglang", "SGLANG_PLUGINS"),
}


class _TransferEngine(NamedTuple):
    module: str
    api: str
    install: str


_ENGINES = {
    "mooncake": _TransferEngine(
        "mooncake.engine",
        "TransferEngine",
        "install libibverbs, and mooncake-transfer-engine (for CUDA 12; add -cuda13, -npu or -non-cuda for the others)",
    ),
    "nixl": _TransferEngine(
        "nixl", "nixl_agent", "pip install nixl (without CUDA, pip install --no-deps nixl nixl-cu12)"
    ),
}


def _present(name: str) -> bool:
    """A folder that merely has the name, such as a checkout in the working directory, is not the package."""
    spec = importlib.util.find_spec(name.replace("-", "_"))
    return spec is not None and spec.origin is not None


def _hosts() -> list[str]:
    """The installed frameworks whose parts the plugin would apply. vllm-ascend's take the place of vLLM's."""
    found = [name for name in TESTED_WITH if _present(name)]
    return [name for name in found if not (name == "vllm" and "vllm-ascend" in found)]


def _if_asked(asked: bool) -> Status:
    return "error" if asked else "warning"


def variable() -> Iterator[Diagnosis]:
    asked = _plugin.asked_for()
    hosts = _hosts()
    parts = {name: list(_plugin.parts_of(name)) for name in hosts or TESTED_WITH}
    choices = "; ".join(f"{name} has {','.join(names)}" for name, names in parts.items())
    if not asked:
        yield Diagnosis("absent", VARIABLE, "not set, so the plugin does nothing", f"set it to some parts: {choices}")
        return

    faults = []
    for part in dict.fromkeys(asked):
        lacking = [name for name in parts if part not in parts[name]]
        if len(lacking) == len(parts):
            faults.append(Diagnosis("error", VARIABLE, f"{part!r} is not a part", f"choose from these: {choices}"))
        elif lacking and hosts:
            found = f"{part!r} is not a part of {' or '.join(lacking)}, whose server would stop"
            faults.append(Diagnosis("warning", VARIABLE, found, "leave it out for that server"))
    if not hosts:
        cure = "run this in the environment of your server"
        faults.append(Diagnosis("warning", VARIABLE, "no framework is installed that would read it", cure))
    yield from faults or [Diagnosis("ok", VARIABLE, ",".join(asked))]


def _allowed(allow_list: str) -> bool:
    """Read as each framework does: vLLM takes an empty list as none allowed, and keeps spaces."""
    listed = os.environ.get(allow_list)
    if allow_list == "VLLM_PLUGINS":
        return listed is None or "eeplan" in listed.split(",")
    return not listed or "eeplan" in map(str.strip, listed.split(","))


def _plugin_faults(framework: str) -> Iterator[Diagnosis]:
    """Reasons why the framework would not load the plugin. It would start all the same, and ignore the variable."""
    plugins = _PLUGINS[framework]
    subject = f"{framework} plugin"
    status = _if_asked(bool(_plugin.asked_for()))
    declared = importlib.metadata.entry_points(group=plugins.group, name="eeplan")
    if plugins.entry_point not in [entry.value for entry in declared]:
        found = f"eeplan has no entry point in {plugins.group}, so {VARIABLE} is ignored"
        yield Diagnosis(status, subject, found, "pip install eeplan's clone here; being on PYTHONPATH is not enough")
    if not _allowed(plugins.allow_list):
        found = f"{plugins.allow_list}={os.environ[plugins.allow_list]!r} leaves eeplan out, so {VARIABLE} is ignored"
        yield Diagnosis(status, subject, found, "add eeplan to that list, after a comma and no space, or unset it")
    if not _present("wrapt"):
        yield Diagnosis(status, subject, "wrapt, which the plugin needs, is not installed", "pip install wrapt")


def _framework(name: str, timeout: float) -> Iterator[Diagnosis]:
    version = installed_version(name) or "of unknown version"
    tested = ", ".join(TESTED_WITH[name])
    parts = list(_plugin.parts_of(name))
    asked = _plugin.asked_for()
    outcomes = _probes.run([("framework", name), *(("part", name, part) for part in parts)], timeout)

    start = next(outcomes)
    if not start.worked:
        yield Diagnosis("error", name, f"{version} does not load: {start.text}", f"repair it; {tested} are tested")
        return
    if version.partition("+")[0] in TESTED_WITH[name]:
        yield Diagnosis("ok", name, version)
    else:
        yield Diagnosis("ok", name, f"{version}, not among the tested {tested}")
    yield from _plugin_faults(name)

    tried = dict(zip(parts, outcomes, strict=True))
    none_fits = not any(outcome.worked for outcome in tried.values())
    for part, outcome in tried.items():
        if outcome.worked:
            yield Diagnosis("ok", f"{name} {part}", outcome.text)
        else:
            cure = f"leave {part} out of {VARIABLE}, or use a complete install of a tested version"
            yield Diagnosis(_if_asked(part in asked or none_fits), f"{name} {part}", outcome.text, cure)


def frameworks(timeout: float) -> Iterator[Diagnosis]:
    hosts = _hosts()
    for name in TESTED_WITH:
        if name in hosts:
            yield from _framework(name, timeout)
        elif _present(name):
            version = installed_version(name) or "of unknown version"
            yield Diagnosis("ok", name, f"{version}; under vllm-ascend, the plugin applies vllm-ascend's parts")
        else:
            yield Diagnosis("absent", name, "not installed")


def _torch(outcome: _probes.ProbeOutcome) -> Diagnosis:
    if not outcome.worked:
        return Diagnosis("error", "torch", f"does not load: {outcome.text}", "reinstall torch")
    major_minor = tuple(map(int, re.findall(r"\d+", outcome.text)[:2]))
    if major_minor < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        return Diagnosis("warning", "torch", outcome.text, f"eeplan is tested from torch {oldest} on; upgrade it")
    return Diagnosis("ok", "torch", outcome.text)


def _devices(kind: str, outcome: _probes.ProbeOutcome) -> Diagnosis:
    if not outcome.worked:
        return Diagnosis("warning", kind, f"cannot be listed: {outcome.text}", "check its driver and its toolkit")
    if not outcome.text:
        return Diagnosis("absent", kind, "torch sees no device")
    return Diagnosis("ok", kind, outcome.text)


def torch_and_devices(timeout: float) -> Iterator[Diagnosis]:
    if not _present("torch"):
        cure = f"to run plans and to look for devices, {_INSTALL_TORCH}"
        yield Diagnosis("absent", "torch", "not installed; planning works without it", cure)
        return
    kinds = ["cuda", "npu"] if _present("torch_npu") else ["cuda"]
    outcomes = _probes.run([("torch_backends",), *(("devices", kind) for kind in kinds)], timeout)
    torch = _torch(next(outcomes))
    yield torch
    if torch.status == "error":
        return
    yield Diagnosis("ok", "cpu", f"{os.cpu_count()} cores")
    yield from map(_devices, kinds, outcomes)
    if "npu" not in kinds:
        yield Diagnosis("absent", "npu", "torch_npu is not installed")


def engines(timeout: float) -> Iterator[Diagnosis]:
    for name, engine in _ENGINES.items():
        if importlib.util.find_spec(name) is None:
            yield Diagnosis("absent", name, "not installed", f"for one-sided transfers, {engine.install}")
            continue
        (outcome,) = _probes.run([("engine", engine.module, engine.api)], timeout)
        if outcome.worked:
            yield Diagnosis("ok", name, outcome.text)
        else:
            yield Diagnosis("warning", name, f"does not load: {outcome.text}", engine.install)
