"""The parts of a cell under each cache type, as vLLM and SGLang store them."""

import math
from typing import Any, NamedTuple

from eeplan._values import instance
from eeplan.errors import PlanError
from eeplan.model._dtypes import ITEM_BYTES, known_dtype
from eeplan.model._model import Part

_FP8 = "float8_e4m3fn"
_E8M0 = "float8_e8m0fnu"


class _Scaled(NamedTuple):
    """A type with a scale beside every `block` elements, or beside each head's if that is 0."""

    element: str
    scale: str
    block: int
    per_byte: int = 1


_PLAIN = ("float32", "float16", "bfloat16", _FP8, "float8_e5m2", "int8", "uint8")
_SCALED = {
    "fp8_per_token_head": _Scaled(_FP8, "float32", 0),
    "int8_per_token_head": _Scaled("int8", "float32", 0),
    "mxfp8": _Scaled(_FP8, _E8M0, 32),
    "mxfp4": _Scaled("uint8", _E8M0, 32, per_byte=2),
    "nvfp4": _Scaled("uint8", _FP8, 16, per_byte=2),
    "fp4_mx_block16": _Scaled("uint8", _E8M0, 16, per_byte=2),
}
_MLA_ONLY = ("fp8_ds_mla", "nvfp4_ds_mla", "mxfp4_mla")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": _FP8,
    "fp8_e4m3": _FP8,
    "fp8_e5m2": "float8_e5m2",
    "nvfp4_4over6": "nvfp4",
    "fp4_e4m3_block16": "nvfp4",
}


def plain_dtype(field: str, value: Any, *others: str) -> str:
    """The torch name of a type without scales, or else one of `others`."""
    names = [*_PLAIN, *others]
    names += [alias for alias, name in _ALIASES.items() if name in names]
    name = known_dtype(field, instance(field, value, str).removeprefix("torch."), names)
    return _ALIASES.get(name, name)


class CellTypes(NamedTuple):
    """The cells of one model. `compute` is the type of what quantising leaves alone."""

    dtype: str
    indexer_dtype: str
    compute: str

    @classmethod
    def of(cls, configured: Any, dtype: str | None, indexer_dtype: str | None) -> "CellTypes":
        compute = plain_dtype("torch_dtype", configured or "bfloat16")
        dtype = compute if dtype is None else plain_dtype("dtype", dtype, *_SCALED, *_MLA_ONLY)
        if ITEM_BYTES.get(dtype, 1) > 1:
            compute = dtype
        if indexer_dtype is None or instance("indexer_dtype", indexer_dtype, str) == "":
            indexer_dtype = _FP8 if dtype in _MLA_ONLY else compute
        return cls(dtype, plain_dtype("indexer_dtype", indexer_dtype, "mxfp4", "nvfp4"), compute)

    def keys_and_values(self, key_size: int, value_size: int) -> list[Part]:
        if self.dtype in _MLA_ONLY:
            raise PlanError(
                f"dtype={self.dtype!r} needs a config with kv_lora_rank",
                f"use a type for keys and values: {', '.join(_SCALED)}, or a plain one",
                field="dtype",
            )
        if self.dtype not in _SCALED:
            return [Part("key", key_size, self.dtype), Part("value", value_size, self.dtype)]
        key, key_scale = _scaled("dtype", self.dtype, "key", key_size, "key_scale")
        value, value_scale = _scaled("dtype", self.dtype, "value", value_size, "value_scale")
        return [key, value, key_scale, value_scale]

    def latent(self, size: int, rope: int) -> list[Part]:
        """MLA's cell. Some models have no `rope`."""
        if self.dtype == "fp8_ds_mla":
            scales = Part("scale", math.ceil(size / 128), "float32")
            return [Part("latent", size, _FP8), scales, *_rope(rope, self.compute)]
        if self.dtype == "nvfp4_ds_mla":
            latent, scales = _scaled("dtype", "nvfp4", "latent", size, "scale")
            return [latent, *_rope(rope, _FP8), scales]
        if self.dtype in ("nvfp4", "fp4_mx_block16"):  # SGLang quantises the two as one row.
            return _scaled("dtype", self.dtype, "latent", size + rope, "scale")
        if self.dtype in ("mxfp4", "mxfp4_mla") and not rope:
            return _scaled("dtype", "mxfp4", "latent", size, "scale")
        if self.dtype not in _PLAIN:
            raise PlanError(
                f"dtype={self.dtype!r} is not a type that vLLM or SGLang gives this MLA cache",
                "use 'fp8_ds_mla', 'nvfp4_ds_mla', 'nvfp4' or a plain type",
                field="dtype",
            )
        return [Part("latent", size, self.dtype), *_rope(rope, self.dtype)]

    def shared_key_and_value(self, size: int, rope: int) -> list[Part]:
        """DeepSeek-V4's cell: one vector of `size` that ends in its `rope`."""
        if self.dtype == "fp8_ds_mla" and rope < size:
            scales = Part("scale", math.ceil((size - rope) / 64) + 1, _E8M0)  # The last byte is padding.
            return [Part("latent", size - rope, _FP8), *_rope(rope, self.compute), scales]
        if self.dtype not in _PLAIN:
            raise PlanError(
                f"dtype={self.dtype!r} is not a type that vLLM or SGLang gives DeepSeek-V4's cache",
                "use 'fp8_ds_mla' or a plain type; for an FP4 indexer, use indexer_dtype='mxfp4'",
                field="dtype",
            )
        return [Part("latent", size, self.dtype)]

    def indexer_key(self, size: int, *, scales_8_bits: bool) -> list[Part]:
        """DeepSeek's indexer gives 8-bit keys a scale. Others store them bare."""
        if self.indexer_dtype in _SCALED:
            return _scaled("indexer_dtype", self.indexer_dtype, "key", size, "scale")
        key = Part("key", size, self.indexer_dtype)
        if scales_8_bits and ITEM_BYTES[key.dtype] == 1:
            return [key, Part("scale", math.ceil(size / 128), "float32")]
        return [key]


def _rope(size: int, dtype: str) -> list[Part]:
    return [Part("rope", size, dtype)] if size else []


def _scaled(field: str, dtype: str, name: str, size: int, scale_name: str) -> list[Part]:
    """`size` elements, and their scales."""
    scaled = _SCALED[dtype]
    block = scaled.block or size
    if size % block:
        raise PlanError(
            f"{field}={dtype!r} scales blocks of {block} elements, but this model's {name} has {size}",
            "use a type without block scales",
            field=field,
        )
    return [Part(name, size // scaled.per_byte, scaled.element), Part(scale_name, size // block, scaled.scale)]
