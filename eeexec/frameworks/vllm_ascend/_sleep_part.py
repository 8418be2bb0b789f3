"""The part `sleep`: our manager in vllm-ascend's worker.

The worker alone builds a `SleepWakeupManager`. Recovery from faults uses its two helper classes, and keeps its own.
"""

import inspect
from types import ModuleType

from eeexec.frameworks._interface import need, unknown
from eeexec.frameworks._plugin import Patch

_ASCEND = "vllm-ascend"
_MANAGERS = "vllm_ascend.device_allocator.sleep_mem_optimized"


def _public_methods(cls: type) -> set[str]:
    return {name for name, _ in inspect.getmembers(cls, inspect.isroutine) if not name.startswith("_")}


def _positional(cls: type, method: str) -> list[str]:
    parameters = inspect.signature(getattr(cls, method)).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]


def _check_like(ours: type) -> None:
    """A method that we lack is a step of their sleep that ours would leave out."""
    theirs = need(_ASCEND, f"{_MANAGERS}:{ours.__name__}")
    if lacking := sorted(_public_methods(theirs) - _public_methods(ours)):
        raise unknown(_ASCEND, f"{ours.__name__} also has {', '.join(lacking)}")
    for method in ("__init__", "sleep", "wakeup"):
        need(_ASCEND, f"{_MANAGERS}:{ours.__name__}.{method}")
        if _positional(theirs, method) != _positional(ours, method):
            raise unknown(_ASCEND, f"{ours.__name__}.{method} takes {', '.join(_positional(theirs, method))}")


def _replace_manager(worker: ModuleType) -> None:
    from eeexec.frameworks.vllm_ascend import sleep

    need(_ASCEND, f"{worker.__name__}:SleepWakeupManager")
    _check_like(sleep.SleepWakeupManager)
    _check_like(sleep.AclGraphSleepWakeupManager)
    _check_like(sleep.HcclSleepWakeupManager)
    if hasattr(need(_ASCEND, f"{_MANAGERS}:HcclSleepWakeupManager"), "release_lifecycle_anchor"):
        need(_ASCEND, "vllm_ascend.utils:SLEEP_LIFECYCLE_ANCHOR_GROUP_NAME")
    vars(worker)["SleepWakeupManager"] = sleep.SleepWakeupManager


PATCHES = (Patch("vllm_ascend.worker.worker", "vllm-ascend's SleepWakeupManager", _replace_manager),)
