"""Plans for serving mixture-of-experts models: frozen values in, frozen plans out.

Nothing here touches a tensor, file, clock or socket. `eeexec` applies the plans.
"""

import importlib
from types import ModuleType

from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import CacheGroup, Model, Part

__all__ = ["CacheGroup", "Layout", "Model", "Part", "PlanError"]
__version__ = "0.2.0"

_ON_DEMAND = (
    "deployment",
    "elastic",
    "experts",
    "fit",
    "kv",
    "serialize",
    "sleep",
    "step",
    "testing",
    "views",
    "weights",
)


def __getattr__(name: str) -> ModuleType:
    """`eeplan.kv` and its siblings load on first use, so a command pays only for the planner that it runs."""
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
