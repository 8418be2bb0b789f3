"""Reads a Hugging Face `config.json` into a `Model`.

A misread cache gives garbage tokens, so the reader notes each key that it understands. A key that looks as
if it shapes the cache, and that nothing read, marks the model `unmodelled` instead of being ignored.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from eeplan._values import instance, items, one_of, whole
from eeplan.errors import PlanError
from eeplan.model._model import ITEM_BYTES, MAX_LAYERS, CacheGroup, Model, Part

_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention", "deepseek_sparse_attention", "indexed_attention", "*", 1), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "none"),
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
}
# Families that leave their pattern out of the config: every nth layer has full attention.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4, "olmo3": 4, "exaone4": 4}
_ALL_SLIDING = ("mistral", "mixtral", "ministral", "phi3", "phimoe", "starcoder2", "qwen3_moe")
_SHAPES_THE_CACHE = re.compile(
    r"^(compress_rat|index_|indexer_types|linear_att|linear_num|mamba_d_|ssm_|state_size|conv_|lru_|rwkv|swa_"
    r"|sparse_att|hybrid_|block_(configs|types)|layers?_.*types?$|attention_(layers|types|other|window|hidden)"
    r"|local_att|global_(head|attn)|num_global_|num_kv_shared|kv_shar|use_cla|(add_)?cross_att|is_encoder_dec"
    r"|num_key_value_heads_per|per_layer_config|window_size|dense_attention|mem_len|num_loops|total_ut_steps"
    r"|n_recurrent_|kv_source)"
)
# Families whose code shapes the cache in a way that no key shows.
_HIDDEN = {
    "cpmant": "a learned prompt in its cache",
    "longcat_flash": "two attention caches in each layer",
    "mimo_v2_flash": "more KV heads in its sliding layers",
    "xlstm": "an xLSTM state",
}
_ALIASES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_SCALED = {
    "fp8_per_token_head": "float8_e4m3fn",
    "int8_per_token_head": "int8",
    "fp8_ds_mla": "float8_e4m3fn",
}


class _Unmodelled(Exception):
    """The config describes a cache that no `CacheGroup` fits."""


class _Config:
    """A config's text model, which remembers the keys that were asked for."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.values = dict(config)
        for key in ("text_config", "llm_config", "language_config"):
            if isinstance(inner := config.get(key), Mapping):
                self.values = {k: config.get(k) for k in ("dtype", "torch_dtype")}
                self.values.update((k, v) for k, v in inner.items() if v is not None)
        for key in ("attn_config", "ffn_config"):
            if isinstance(inner := self.values.get(key), Mapping):
                self.values = {**inner, **self.values}
        self.unread = {key for key, value in self.values.items() if value}
        self.family = str(self.get("model_type") or ("longcat_flash" if self.get("zero_expert_num") else "model"))

    def get(self, *keys: str) -> Any:
        self.unread.difference_update(keys)
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def number(self, *keys: str, default: int | None = None) -> int:
        self.get(*keys)
        for key in keys:
            if self.values.get(key) is not None:
                return whole(key, self.values[key], 0 if default == 0 else 1)
        if default is None:
            others = f" (or {', '.join(keys[1:])})" if keys[1:] else ""
            raise PlanError(f"the config has no {keys[0]}{others}", "add it, or pass the model's whole config.json")
        return default

    def per_layer(self, layers: int, *keys: str) -> tuple[Any, ...] | None:
        if (values := self.get(*keys)) is None:
            return None
        key = next(key for key in keys if self.values.get(key) is values)
        entries = tuple(values) if isinstance(values, str) else items(key, values, MAX_LAYERS)
        if len(entries) < layers or not all(isinstance(entry, str | int) for entry in entries):
            raise PlanError(
                f"{key}={reprlib.repr(values)} does not name {layers} layers", "give an entry for each", field=key
            )
        return entries[:layers]

    def hidden_size(self) -> int:
        return self.number("hidden_size", "n_embd", "n_embed", "d_model")

    def query_heads(self, default: int | None = None) -> int:
        return self.number("num_attention_heads", "n_head", "n_heads", "num_heads", default=default)


def read(config: Mapping[str, Any], dtype: str | None, indexer_dtype: str | None) -> Model:
    if not isinstance(config, Mapping):
        raise PlanError(
            f"config={reprlib.repr(config)} is not a parsed config.json",
            "pass json.load(file) or config.to_dict(), or give the path to eeexec.load_model",
            field="config",
        )
    c = _Config(config)
    listed = len(blocks) if isinstance(blocks := c.values.get("layers_block_type"), list) else None
    layers = c.number("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=listed)
    layers = whole("num_hidden_layers", layers, 1, MAX_LAYERS)
    drafts = c.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0)
    drafts = whole("draft layers", drafts * c.number("mtp_transformer_layers", default=1), 0, 64)
    try:
        groups, unmodelled = list(_groups(c, layers, drafts, dtype, indexer_dtype)), ""
    except _Unmodelled as reason:
        groups, unmodelled = [], str(reason)
    except PlanError:
        if not any(key.startswith(("compress_rat", "block_configs")) for key in map(str, c.unread)):
            raise
        groups, unmodelled = [], "a cache that differs from layer to layer"
    if strange := sorted(key for key in map(str, c.unread) if _SHAPES_THE_CACHE.match(key)):
        groups, unmodelled = [], unmodelled or f"a cache shaped by {', '.join(strange)}"
    return Model(
        layers,
        groups,
        draft_layers=drafts,
        query_heads=c.query_heads(default=0),
        experts=c.number("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", default=0),
        top_k=c.number("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", default=0),
        unmodelled=unmodelled,
        name=c.family,
    )


def _dtype(name: str, value: Any, *others: str) -> str:
    text = instance(name, value, str).removeprefix("torch.")
    return _ALIASES.get(one_of(name, text, [*ITEM_BYTES, *_ALIASES, *others]), text)


def _groups(c: _Config, layers: int, drafts: int, dtype: str | None, indexer: str | None) -> Iterator[CacheGroup]:
    if c.get("compress_ratios", "compress_rates"):
        raise _Unmodelled("a cache that is compressed layer by layer (compress_ratios)")
    if c.family in _HIDDEN:
        raise _Unmodelled(_HIDDEN[c.family])
    plain = _dtype("torch_dtype", c.get("dtype", "torch_dtype") or "bfloat16")
    dtype = plain if dtype is None else _dtype("dtype", dtype, *_SCALED)
    if ITEM_BYTES.get(dtype, 1) > 1:
        plain = dtype  # What quantising leaves alone follows the compute type.
    kinds = _layer_kinds(c, layers) + ["full"] * drafts
    window = c.get("sliding_window"), c.get("attention_chunk_size")
    for name, kind in (
        ("attention", "full"),
        ("sliding", "sliding"),
        ("chunked", "chunked"),
        ("state", "state"),
    ):
        members = [layer for layer, found in enumerate(kinds) if found == kind]
        if not members:
            continue
        if kind == "state":
            yield from _states(c, members, plain)
        elif kind == "full":
            yield CacheGroup(name, members, *_attention(c, dtype, plain))
        elif kind == "sliding":
            size = whole("sliding_window", window[0], 1)
            yield CacheGroup(name, members, *_attention(c, dtype, plain), kind="sliding", window=size)
        else:
            size = whole("attention_chunk_size", window[1], 1)
            yield CacheGroup(name, members, *_attention(c, dtype, plain), kind="chunked", window=size)
    if c.get("index_head_dim", "index_topk"):
        if not c.get("kv_lora_rank") or set(kinds) != {"full"}:
            raise _Unmodelled("a sparse-attention indexer over layers that are not all MLA")
        yield _indexer(c, layers, drafts, indexer or ("fp8" if dtype == "fp8_ds_mla" else plain))


def _layer_kinds(c: _Config, layers: int) -> list[str]:
    def every(period: int, other: str, offset: int = -1) -> list[str]:
        return ["full" if layer % period == offset % period else other for layer in range(layers)]

    if named := c.per_layer(layers, "layer_types", "layers_block_type", "hybrid_override_pattern", "attn_type_list"):
        if unknown := sorted({repr(name) for name in named if name not in _LAYER_TYPES}):
            raise _Unmodelled(f"layers of type {', '.join(unknown)}")
        if "indexed_attention" in named and not c.get("index_head_dim"):
            raise _Unmodelled("indexed_attention layers with no index_head_dim")
        c.get("global_attn_every_n_layers")  # It only repeats the list.
        return [_LAYER_TYPES[name] for name in named]
    if period := c.number("full_attention_interval", default=0):
        return every(period, "state")
    if period := c.number("attn_layer_period", default=0):
        return every(period, "state", c.number("attn_layer_offset", default=0))
    if c.family in ("mamba", "mamba2", "falcon_mamba", "bamba"):
        full = items("attn_layer_indices", c.get("attn_layer_indices") or (), MAX_LAYERS)
        return ["full" if layer in full else "state" for layer in range(layers)]
    if c.get("attention_chunk_size"):
        if c.get("no_rope_layers"):
            return ["chunked" if rope else "full" for rope in c.per_layer(layers, "no_rope_layers") or ()]
        return every(c.number("no_rope_layer_interval", default=4), "chunked")
    if not c.get("sliding_window") or c.get("use_sliding_window") is False:
        return ["full"] * layers
    if isinstance(pattern := c.get("sliding_window_pattern"), str) and pattern:
        return ["sliding" if pattern[layer % len(pattern)] == "L" else "full" for layer in range(layers)]
    if period := c.number("sliding_window_pattern", default=0) or _FULL_EVERY.get(c.family, 0):
        return every(period, "sliding")
    if c.family in ("qwen2", "qwen3"):
        first = c.number("max_window_layers", default=0) if c.get("use_sliding_window") else layers
        return ["sliding" if layer >= first else "full" for layer in range(layers)]
    if c.family in _ALL_SLIDING:
        return ["sliding"] * layers
    raise _Unmodelled("a sliding_window with no layer_types to say which layers use it")


def _attention(c: _Config, dtype: str, plain: str) -> tuple[int, list[Part]]:
    """The heads and parts of an attention layer."""
    element = _SCALED.get(dtype, dtype)
    if latent := c.number("kv_lora_rank", default=0):  # MLA: head counts and head_dim do not describe its cache.
        rope = c.number("qk_rope_head_dim")
        if dtype == "fp8_ds_mla":
            scales = Part("scale", -(-latent // 128), "float32")
            return 1, [Part("latent", latent, element), scales, Part("rope", rope, plain)]
        if dtype in _SCALED:
            raise PlanError(
                f"dtype={dtype!r} has a scale for each head, and MLA has none", "use 'fp8_ds_mla'", field="dtype"
            )
        return 1, [Part("latent", latent, element), Part("rope", rope, element)]
    if dtype == "fp8_ds_mla":
        raise PlanError(
            "dtype='fp8_ds_mla' needs a config with kv_lora_rank", "use 'fp8_per_token_head'", field="dtype"
        )
    keys = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
    if (c.get("multi_query") and not c.get("new_decoder_architecture")) or c.get("attn_type") == "multiquery_attention":
        heads = 1
    elif c.get("multi_query_attention") is False or c.get(*keys, "num_attention_groups") is None:
        heads = c.query_heads()
    else:
        heads = c.number(*keys, "num_attention_groups")
    size = c.number("head_dim", "kv_channels", "attention_head_dim", default=0) or c.hidden_size() // c.query_heads()
    parts = [Part("key", size, element), Part("value", c.number("v_head_dim", default=size), element)]
    scales_ = [Part("key_scale", 1, "float32"), Part("value_scale", 1, "float32")] if dtype in _SCALED else []
    return heads, parts + scales_


def _indexer(c: _Config, layers: int, drafts: int, dtype: str) -> CacheGroup:
    """A sparse-attention indexer keeps one key a token, in the layers that do not reuse another's choice."""
    every, skip = c.number("index_topk_freq", default=1), c.number("index_skip_topk_offset", default=2)
    owns = c.per_layer(layers, "indexer_types", "index_topk_pattern") or [
        "shared" if max(layer - skip + 1, 0) % every else "full" for layer in range(layers)
    ]
    members = [n for n in range(layers + drafts) if n >= layers or owns[n] not in ("shared", "S")]
    c.get("index_n_heads", "index_share_for_mtp_iteration")  # These shape the query, not the cache.
    key = Part("key", c.number("index_head_dim"), _dtype("indexer_dtype", dtype))
    scales = [Part("scale", -(-key.size // 128), "float32")] if ITEM_BYTES[key.dtype] == 1 else []
    return CacheGroup("indexer", members, 1, [key, *scales], follows="attention")


def _states(c: _Config, layers: list[int], plain: str) -> Iterator[CacheGroup]:
    """A convolution's last inputs and a recurrent state. Their key side has fewer heads, so it is a group too."""
    if c.get("linear_num_value_heads"):  # gated delta net
        heads, size = c.number("linear_num_value_heads"), c.number("linear_value_head_dim")
        key_heads, key_size = c.number("linear_num_key_heads"), c.number("linear_key_head_dim")
    elif key_size := c.number("mamba_d_state", "ssm_state_size", "state_size", default=0):
        if key_heads := c.number("mamba_n_groups", "n_groups", default=0):  # Mamba 2
            heads = c.number("mamba_n_heads", "mamba_num_heads", "num_heads")
            size = c.number("mamba_d_head", "mamba_head_dim", "head_dim")
        elif c.family in ("mamba", "falcon_mamba", "jamba"):  # Mamba 1 shards by channel.
            heads, size = c.hidden_size() * c.number("mamba_expand", "expand"), 1
        else:
            raise _Unmodelled(f"the state-space layers of {c.family}")
    else:
        raise _Unmodelled(f"the recurrent state of {c.family}")
    past = c.number("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel") - 1
    state_dtype = _dtype("mamba_ssm_dtype", c.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") or plain)
    parts = [Part("conv", size * past, plain), Part("state", size * key_size, state_dtype)]
    yield CacheGroup("state", layers, heads, parts, kind="state")
    if key_heads:
        parts = [Part(name, key_size * past, plain) for name in ("conv_first", "conv_second")]
        yield CacheGroup("state_keys", layers, key_heads, parts, kind="state", follows="state")
