"""Hypothesis strategies for eeplan's inputs, and a check for other people's KV mappings.

Needs the `testing` extra. Everything shrinks toward the smallest case that still fails.
"""

try:
    import hypothesis as _  # noqa: F401
except ImportError as error:
    raise ImportError("eeplan.testing needs hypothesis: pip install hypothesis") from error

from eeplan.testing._events import History, histories, sleep_calls
from eeplan.testing._kv import Request, layouts, models, requests, routes
from eeplan.testing._mapping import MappingError, check_mapping
from eeplan.testing._step import batches, step_configs, sync_configs

__all__ = [
    "History",
    "MappingError",
    "Request",
    "batches",
    "check_mapping",
    "histories",
    "layouts",
    "models",
    "requests",
    "routes",
    "sleep_calls",
    "step_configs",
    "sync_configs",
]
