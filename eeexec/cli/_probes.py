"""Tries things in a child process, since importing a framework or a driver may crash, hang or start a device.

A probe is a function of this module with its arguments. It returns a line that says what it found, or raises. A child
runs probes in order and stops at the first that fails, so that a half-done import misleads no later one.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from eeexec.frameworks import _plugin

Probe = tuple[str, ...]

# The child sees our import path, and runs this file without its package, which would load numpy before a framework.
_CHILD = f"""
import json, runpy, sys
sys.path[:] = json.loads(sys.argv[1])
runpy.run_path({__file__!r}, run_name="__main__")
"""
_VLLMS_LOADER = ("vllm.plugins", "load_general_plugins")
_LOADERS = {"vllm": _VLLMS_LOADER, "vllm-ascend": _VLLMS_LOADER, "sglang": ("sglang.srt.plugins", "load_plugins")}


class ProbeOutcome(NamedTuple):
    worked: bool
    text: str


def framework(name: str) -> str:
    """Start as its server does. Other plugins may change what ours replaces."""
    module, function = _LOADERS[name]
    getattr(importlib.import_module(module), function)()
    importlib.import_module(name.replace("-", "_"))
    return ""


def part(framework_name: str, name: str) -> str:
    framework(framework_name)
    patches = _plugin.patches_of(framework_name, name)
    for patch in patches:
        patch.apply(importlib.import_module(patch.module))
    return "replaces " + "; ".join(patch.replaces for patch in patches)


def torch_backends() -> str:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(f"torch {torch.__version__} was built without torch.distributed")
    backends = [name for name in ("gloo", "nccl", "hccl") if dist.is_backend_available(name)]
    return f"{torch.__version__} with {', '.join(backends) or 'no back end'}"


def engine(module: str, name: str) -> str:
    """Imports it and no more: a started engine listens on the network."""
    getattr(importlib.import_module(module), name)
    return "loads"


def devices(kind: str) -> str:
    """The count and name of each model of device, or nothing."""
    import torch

    api = importlib.import_module("torch_npu").npu if kind == "npu" else torch.cuda
    count = api.device_count() if api.is_available() else 0
    names = [api.get_device_name(index) for index in range(count)]
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _serve(answers: str, probes: str) -> None:
    """The child. It answers in a file of its own, since frameworks print as they like."""
    for function, *arguments in json.loads(probes):
        try:
            outcome = ProbeOutcome(True, globals()[function](*arguments))
        except BaseException as error:
            outcome = ProbeOutcome(False, _said(error))
        with open(answers, "a") as file:
            print(json.dumps(outcome), file=file)
        if not outcome.worked:
            break
    os._exit(0)  # A framework's threads and exit handlers could keep it alive.


def _said(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if type(error).__module__.startswith(("eeexec", "eeplan")) else f"{type(error).__name__}: {text}"


def _ending(status: int | None, output: str, timeout: float) -> str:
    """Why a child gave no answer."""
    if status is None:
        return f"no answer within {timeout:g} s (--timeout allows more)"
    how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    lines = output.strip().splitlines()
    return f"the process {how}" + (f" after: {lines[-1][:300]}" if lines else "")


def _run_child(probes: Sequence[Probe], timeout: float) -> list[ProbeOutcome]:
    """The outcomes up to the first failure."""
    environment = {name: value for name, value in os.environ.items() if name != _plugin.VARIABLE}
    with tempfile.TemporaryDirectory(prefix="eeplan-doctor-") as folder:
        answers = Path(folder, "answers")
        answers.touch()
        log = Path(folder, "log")
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, json.dumps(sys.path), str(answers), json.dumps(probes)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver outlives a kill.
                child.wait(5)
        outcomes = [ProbeOutcome(*json.loads(line)) for line in answers.read_text().splitlines()]
        if len(outcomes) < len(probes) and all(outcome.worked for outcome in outcomes):
            outcomes.append(ProbeOutcome(False, _ending(status, log.read_text(errors="replace"), timeout)))
    return outcomes


def run(probes: Sequence[Probe], timeout: float) -> Iterator[ProbeOutcome]:
    """The outcome of each probe, in order. After a failure, the rest get a new child when they are asked for."""
    while probes:
        outcomes = _run_child(probes, timeout)
        yield from outcomes
        probes = probes[len(outcomes) :]


if __name__ == "__main__":
    _serve(*sys.argv[2:])
