"""Applies `eeplan`'s plans on CPU, GPU and NPU. It decides nothing.

Importing this package does not import torch; its appliers (`eeexec.kv`, `eeexec.step`, ...) do.
"""

from eeexec._files import load_model
from eeexec.errors import ExecError, PeerError

__all__ = ["ExecError", "PeerError", "load_model"]
