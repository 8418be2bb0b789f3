"""Drop-ins for the DP sync of SGLang 0.5.23 (rows of eleven integers) and 0.5.20 (eight).

They put the same bytes on the wire by the same collectives, so ranks can switch one at a time. SGLang's
settings are read through its own `dp_attn` module on every step, as the originals read them.
"""

from eeexec.frameworks.sglang._dp_attn import maybe_convert_decode_to_extend, prepare_mlp_sync_batch_raw

__all__ = ["maybe_convert_decode_to_extend", "prepare_mlp_sync_batch_raw"]
