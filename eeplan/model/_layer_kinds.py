"""Which kind of cache each layer has, from the many ways in which configs say so."""

from collections.abc import Iterable, Sequence
from typing import Any

from eeplan._values import items
from eeplan.model._config import TextConfig, Unmodelled
from eeplan.model._model import MAX_LAYERS

# The kinds of a layer's caches, by the name of its type.
_LAYER_TYPES: dict[str | int, tuple[str, ...]] = {
    **dict.fromkeys(("full_attention", "attention", "*", 1), ("full",)),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"), ("full", "indexed")),
    **dict.fromkeys(("linear_attention", "mamba", "M", "conv", 0), ("state",)),
    **dict.fromkeys(("mlp", "moe", "-", "E"), ()),
    **dict.fromkeys(("minimax_m3_sparse", "sparse_attention"), ("full", "indexed")),
    "reference_sliding_attention": ("full",),  # Its window never leaves the prompt behind.
    "sliding_attention": ("sliding",),
    "chunked_attention": ("chunked",),
    "hybrid": ("full", "state"),
    "hybrid_sliding": ("sliding", "state"),
}
# Families that leave their pattern out of the config: every nth layer has full attention.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "olmo3": 4, "exaone4": 4}
_ALL_SLIDING = (
    "mistral", "mixtral", "ministral", "ministral3", "phi3", "phi4_multimodal", "phimoe", "starcoder2", "qwen3_moe",
    "moshi", "voxtral_realtime",
)  # fmt: skip


class LayerKinds:
    """`kinds["sliding"]` lists the config's layers that have such a cache."""

    def __init__(self, config: TextConfig, *, drafts: str = "full_attention") -> None:
        types = list(_layer_types(config))
        if len(types) < config.depth + config.drafts:
            listed = items("mtp_layer_types", config.get("mtp_layer_types") or (), MAX_LAYERS)
            types += listed if len(listed) == config.drafts else [drafts] * config.drafts
        if unknown := sorted(
            {repr(name) for name in types if not isinstance(name, str | int) or name not in _LAYER_TYPES}
        ):
            raise Unmodelled(f"layers of type {', '.join(unknown)}")
        self._kinds = {layer: _LAYER_TYPES[types[layer]] for layer in config.layers}

    def __getitem__(self, kind: str) -> list[int]:
        return [layer for layer, kinds in self._kinds.items() if kind in kinds]


def pattern(config: TextConfig, chosen: Iterable[int], their_type: str, other_type: str) -> list[str]:
    """Layer types in which the `chosen` layers have one type, and all the rest another."""
    members = set(chosen)
    return [their_type if layer in members else other_type for layer in range(config.depth)]


def full_every(config: TextConfig, period: int, other_type: str, offset: int = -1) -> list[str]:
    """Layer types with full attention in one layer of each `period`: by default the last."""
    return pattern(config, range(offset % period, config.depth, period), "full_attention", other_type)


def _layer_types(config: TextConfig) -> Sequence[Any]:
    if named := config.per_layer("layer_types", "layers_block_type", "hybrid_override_pattern", "attn_type_list"):
        config.ignore("global_attn_every_n_layers")  # It only repeats the list.
        return named
    if period := config.number("full_attention_interval", default=0):
        return full_every(config, period, "linear_attention")
    if period := config.number("attn_layer_period", default=0):
        return full_every(config, period, "linear_attention", config.number("attn_layer_offset", default=0))
    if config.family in ("mamba", "mamba2", "falcon_mamba", "bamba", "granitemoehybrid"):
        return pattern(config, config.numbers("attn_layer_indices"), "full_attention", "linear_attention")
    if config.get("attention_chunk_size"):
        if config.get("no_rope_layers"):
            has_rope = config.per_layer("no_rope_layers") or ()
            return ["chunked_attention" if rope else "full_attention" for rope in has_rope]
        return full_every(config, config.number("no_rope_layer_interval", default=4), "chunked_attention")
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return ["full_attention"] * config.depth
    return _window_pattern(config)


def _window_pattern(config: TextConfig) -> list[str]:
    layers = range(config.depth)
    if isinstance(letters := config.get("sliding_window_pattern"), str) and letters:
        local = [layer for layer in layers if letters[layer % len(letters)] == "L"]
        return pattern(config, local, "sliding_attention", "full_attention")
    if period := config.number("sliding_window_pattern", default=0) or _FULL_EVERY.get(config.family, 0):
        return full_every(config, period, "sliding_attention")
    if config.family in ("qwen2", "qwen3"):
        first = config.number("max_window_layers", default=0) if config.get("use_sliding_window") else config.depth
        return pattern(config, layers[first:], "sliding_attention", "full_attention")
    if config.family in _ALL_SLIDING:
        return ["sliding_attention"] * config.depth
    raise Unmodelled("a sliding_window with no layer_types to say which layers use it")
