"""Applies `eeplan`'s plans on CPU, GPU and NPU. It decides nothing.

Importing this package imports neither torch nor numpy, because the frameworks load its plugin in every process. Its
appliers (`eeexec.kv`, `eeexec.step`, ...) import both.
"""

from typing import TYPE_CHECKING

from eeexec.errors import ExecError, PeerError

__all__ = ["ExecError", "PeerError", "find_checkpoint", "load_model", "read_deployment"]

if TYPE_CHECKING:
    from eeexec._deployment import read_deployment
    from eeexec._files import find_checkpoint, load_model
else:

    def __getattr__(name: str) -> object:
        if name == "read_deployment":
            from eeexec._deployment import read_deployment

            return read_deployment
        if name not in ("find_checkpoint", "load_model"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from eeexec import _files

        return getattr(_files, name)
