"""The frameworks' plugin entry points, which apply the parts that `EEPLAN` names, as in `EEPLAN=kv,experts`.

A framework calls every installed plugin in each of its processes, so until the variable is set this module does
nothing and imports nothing heavy. Each adapter package lists its parts in its `_parts.PARTS`. A part is some patches,
and a patch waits until the framework imports its module: the order of plugins is not promised, and some of those
modules start a device when they load.

A patch that fails raises `SystemExit`. SGLang logs a plugin's `Exception` and goes on, as does many an importer,
which would leave one rank on other code than its peers.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

from eeexec.errors import ExecError
from eeexec.frameworks._interface import unknown

VARIABLE = "EEPLAN"


class Patch(NamedTuple):
    """`apply(module)` puts eeplan in the place of `replaces`, or raises `InterfaceError` and changes nothing."""

    module: str
    replaces: str
    apply: Callable[[ModuleType], None]


Parts = Mapping[str, tuple[Patch, ...]]

_waiting_or_applied: set[Patch] = set()


def parts_of(framework: str) -> Parts:
    parts: Parts = importlib.import_module(f"eeexec.frameworks.{framework.replace('-', '_')}._parts").PARTS
    return parts


def asked_for() -> list[str]:
    """The names in the variable."""
    return os.environ.get(VARIABLE, "").lower().replace(",", " ").split()


def patches_of(framework: str, part: str) -> tuple[Patch, ...]:
    """Refuses a part that the framework lacks, and a patch that would wait for ever."""
    parts = parts_of(framework)
    if part not in parts:
        raise ExecError(f"{framework} has no part {part!r}; choose from {', '.join(parts)}")
    for patch in parts[part]:
        if not _exists(patch.module):
            raise unknown(framework, f"it has no module {patch.module}")
    return parts[part]


def _exists(module: str) -> bool:
    """Whether the module could be imported. Unlike `importlib.util.find_spec`, this imports no package above it."""
    if module in sys.modules:
        return True
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in below:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations))
    return spec is not None


def replace_everywhere(module: ModuleType, name: str, ours: object) -> None:
    """Set `module.name`, and the from-imports of it that the framework's other modules have already made."""
    theirs = getattr(module, name)
    package = module.__name__.partition(".")[0]
    for other_name, other in list(sys.modules.items()):
        if other_name.partition(".")[0] == package and getattr(other, "__dict__", {}).get(name) is theirs:
            setattr(other, name, ours)


def _stop(part: str, error: Exception) -> SystemExit:
    return SystemExit(f"eeplan cannot apply {part!r} of {VARIABLE}={os.environ.get(VARIABLE)}: {error}")


def _apply(part: str, patch: Patch, module: ModuleType) -> None:
    try:
        patch.apply(module)
    except Exception as error:
        raise _stop(part, error) from error
    # Not through `logging`: SGLang loads its plugins before it sets that up.
    print(f"eeplan[{os.getpid()}]: {part} replaces {patch.replaces}", file=sys.stderr, flush=True)


def _load(framework: str) -> None:
    for part in asked_for():
        try:
            from wrapt import register_post_import_hook

            patches = patches_of(framework, part)
        except Exception as error:
            raise _stop(part, error) from error
        for patch in patches:
            if patch not in _waiting_or_applied:
                _waiting_or_applied.add(patch)
                register_post_import_hook(functools.partial(_apply, part, patch), patch.module)


def vllm() -> None:
    """For `vllm.general_plugins`. Where vllm-ascend is installed, it is vLLM's platform."""
    if asked_for():
        _load("vllm-ascend" if importlib.util.find_spec("vllm_ascend") else "vllm")


def sglang() -> None:
    """For `sglang.srt.plugins`."""
    _load("sglang")
