"""Reads a `quantization_config` into a scheme: which format each module is stored in."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eeplan._values import brief
from eeplan.weights._formats import FP8, FP8_BLOCKS, INT8, MXFP4, MXFP8, NVFP4, Format, grouped
from eeplan.weights._keys import ConfigKeys, UnknownSize, unknown_size
from eeplan.weights._modules import Modules
from eeplan.weights._network import text_config
from eeplan.weights._tensor import Tensor

_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "exclude",
    "llm_int8_skip_modules",
)
_MODELOPT = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": INT8,
    "FP8_PB_WO": FP8_BLOCKS,
    "FP8_BLOCK_SCALES": FP8_BLOCKS,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_QUARK = {"fp4": MXFP4, "fp8_e4m3": FP8, "fp8_e5m2": FP8, "int8": INT8}


class Scheme(NamedTuple):
    """Routed `experts` have one format and the `others` another, but for the modules that are `listed` or `skipped`."""

    experts: Format | None
    others: Format | None
    listed: Modules[Format | None] = Modules(())
    skipped: Modules[bool] = Modules(())

    def format(self, module: str, tensor: Tensor) -> Format | None:
        """None if it is not quantised."""
        if not tensor.quantisable or self.skipped.get(module, False):
            return None
        if tensor.role == "head":
            return self.listed.get(module, None)
        return self.listed.get(module, self.experts if tensor.role == "routed" else self.others)


def _unknown(what: str, value: object) -> UnknownSize:
    return unknown_size(f"eeplan does not know the size of weights quantised with {what} {brief(value)}")


def _names(keys: ConfigKeys, name: str) -> list[str]:
    names = keys.get(name) or []
    if not isinstance(names, list) or not all(isinstance(entry, str) for entry in names):
        raise _unknown(name, names)
    return names


def _blocks(keys: ConfigKeys, name: str) -> Format:
    sizes = keys.numbers(name)
    if len(sizes) != 2 or 0 in sizes:
        raise _unknown(name, sizes)
    block_rows, block_columns = sizes
    return MXFP8 if sizes == [1, 32] else FP8._replace(block_rows=block_rows, block_columns=block_columns)


def _fp8(keys: ConfigKeys) -> Scheme:
    """DeepSeek-V4 says `fp8` and keeps its experts in 4 bits."""
    linear = _blocks(keys, "weight_block_size") if keys.get("weight_block_size") else FP8
    if keys.get("moe_quant_algo") == "NVFP4":
        return Scheme(NVFP4, linear)
    return Scheme(MXFP4 if keys.get("expert_dtype") == "fp4" else linear, linear)


def _integers(keys: ConfigKeys) -> Scheme:
    """AWQ, GPTQ and AutoRound. GPTQ's `dynamic` leaves out the modules whose pattern starts with "-:"."""
    group = max(0, keys.size("group_size", "q_group_size", low=-1))  # -1 is a whole channel.
    linear = grouped(keys.size("bits", "w_bit"), group, zero_point=True)
    patterns = list(keys.section("dynamic").values)
    if keys.get("extra_config") or not all(pattern.startswith("-:") for pattern in patterns):
        raise unknown_size("the quantisation config gives some modules settings of their own")
    return Scheme(linear, linear, Modules((f"re:{pattern.removeprefix('-:')}", None) for pattern in patterns))


def _group_format(weights: ConfigKeys) -> Format:
    bits = weights.size("num_bits")
    group = max(0, weights.size("group_size", low=-1)) if weights.get("group_size") else 0
    if weights.get("block_structure"):
        return _blocks(weights, "block_structure")._replace(bits=bits)
    if weights.get("type") == "float" and group:
        return Format(bits, scale_bytes=1, block_rows=1, block_columns=group)
    return grouped(bits, group, zero_point=weights.get("symmetric") is False)


def _compressed_tensors(keys: ConfigKeys) -> Scheme:
    groups = keys.section("config_groups")
    if not groups.values or keys.section("sparsity_config").get("format") not in (None, "dense"):
        raise _unknown("format", keys.get("format"))
    linear = None
    listed = []
    for group in map(groups.section, groups.values):
        form = _group_format(group.section("weights")) if group.get("weights") else None
        for target in _names(group, "targets") or ["Linear"]:
            if target == "Linear":
                linear = form
            else:
                listed.append((target, form))
    return Scheme(linear, linear, Modules(listed))


def _modelopt(keys: ConfigKeys) -> Scheme:
    def form(entry: ConfigKeys) -> Format:
        algorithm = str(entry.get("quant_algo"))
        if algorithm not in _MODELOPT:
            raise _unknown("quant_algo", algorithm)
        return _MODELOPT[algorithm]

    layers = keys.section("quantized_layers")
    if layers.values:
        return Scheme(None, None, Modules((name, form(layers.section(name))) for name in layers.values))
    return Scheme(form(keys), form(keys))


def _quark(keys: ConfigKeys) -> Scheme:
    def form(entry: ConfigKeys) -> Format:
        dtype = str(entry.section("weight").get("dtype"))
        if dtype not in _QUARK:
            raise _unknown("Quark's dtype", dtype)
        return _QUARK[dtype]

    linear = form(keys.section("global_quant_config"))
    layers = keys.section("layer_quant_config")
    return Scheme(linear, linear, Modules((name, form(layers.section(name))) for name in layers.values))


def _bitsandbytes(keys: ConfigKeys) -> Scheme:
    linear = INT8
    if keys.flag("load_in_4bit"):
        scale_bytes = 1 if keys.flag("bnb_4bit_use_double_quant") else 4
        linear = Format(4, scale_bytes, block_rows=1, block_columns=64)
    return Scheme(linear, linear)


def _modelslim(keys: ConfigKeys) -> Scheme:
    """vllm-ascend's description gives each weight a type, such as FLOAT, W8A8_DYNAMIC or W4A4_MXFP4."""
    group = keys.size("group_size", low=0) if keys.get("group_size") else 0

    def form(kind: object) -> Format | None:
        if kind == "FLOAT":
            return None
        found = re.fullmatch(r"W([48])A\d+(FP8|_\w+)*", str(kind))
        if not found:
            raise _unknown("the type", kind)
        bits = int(found[1])
        if "MXFP" in str(kind):
            return MXFP8._replace(bits=bits)
        return INT8 if bits == 8 else Format(4, scale_bytes=4, block_rows=1, block_columns=group)

    weights = {name.removesuffix(".weight"): kind for name, kind in keys.values.items() if name.endswith(".weight")}
    if not weights:
        raise unknown_size("the checkpoint's quant_model_description.json lists no weights")
    return Scheme(None, None, Modules((name, form(kind)) for name, kind in weights.items()))


_METHODS: dict[str, Callable[[ConfigKeys], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda keys: Scheme(INT8, INT8),
    "mxfp8": lambda keys: Scheme(MXFP8, MXFP8),
    "mxfp4": lambda keys: Scheme(MXFP4, None),
    "w4afp8": lambda keys: Scheme(grouped(4, 128), FP8_BLOCKS),
    **dict.fromkeys(("awq", "gptq", "auto-round"), _integers),
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "bitsandbytes": _bitsandbytes,
    "ascend": _modelslim,
}


def settings(config: Mapping[str, Any]) -> Any:
    """The quantisation config, wherever it is kept; None if there is none."""
    for name in ("quantization_config", "compression_config", "quantization", "quantize"):
        if found := config.get(name) or text_config(config).get(name):
            return found
    return None


def read(config: Mapping[str, Any]) -> Scheme:
    """Raises `UnknownSize` for a method that it does not know."""
    given = settings(config)
    if given is None:
        return Scheme(None, None)
    if not isinstance(given, Mapping):
        raise _unknown("the method", given)
    keys = ConfigKeys({"expert_dtype": config.get("expert_dtype"), **given})
    method = str(keys.get("quant_method") or ("modelopt" if keys.get("quant_algo") else "")).lower()
    if method not in _METHODS:
        raise _unknown("the method", method)
    scheme = _METHODS[method](keys)
    if method == "fp8" and keys.get("moe_quant_algo"):  # Its list says what stays fp8.
        return scheme
    return scheme._replace(skipped=Modules((name, True) for key in _SKIP_LISTS for name in _names(keys, key)))
