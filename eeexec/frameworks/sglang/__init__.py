"""Adapters for SGLang. The names here are drop-ins for its DP sync.

Importing this package imports neither torch nor SGLang, because the plugin loads it in every process.
"""

from typing import TYPE_CHECKING

__all__ = ["maybe_convert_decode_to_extend", "prepare_mlp_sync_batch_raw"]

if TYPE_CHECKING:
    from eeexec.frameworks.sglang._dp_attn import maybe_convert_decode_to_extend, prepare_mlp_sync_batch_raw
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from eeexec.frameworks.sglang import _dp_attn

        return getattr(_dp_attn, name)
