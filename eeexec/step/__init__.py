"""Runs what `eeplan.step` plans: `DPSync` exchanges the rows, and a `ForwardContext` spans one pass."""

from eeexec.step._context import ForwardContext, MaskBuffer, current_context
from eeexec.step._sync import DPSync

__all__ = ["DPSync", "ForwardContext", "MaskBuffer", "current_context"]
