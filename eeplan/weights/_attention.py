"""The weights of a layer's attention.

A block is a function from a config and a layer's number to tensors. Layers past the config's last are draft layers.
"""

from collections.abc import Callable, Iterator
from typing import Literal

import attrs

from eeplan.weights._keys import ConfigKeys, unknown_size
from eeplan.weights._tensor import Tensor, column_parallel, row_parallel, vectors

Block = Callable[[ConfigKeys, int], Iterator[Tensor]]

_IS_SLIDING = {"sliding_attention": True, "full_attention": False}
_HAS_INDEXER = {"full": True, "F": True, "shared": False, "S": False}


@attrs.frozen(kw_only=True)
class Attention:
    """Grouped-query attention. A bias is there always, never, or if the key of that name says so."""

    qkv_bias: str | bool = "attention_bias"
    out_bias: str | bool = "attention_bias"
    qk_norm: Literal["head", "all"] | None = None
    gated: bool = False
    module: str = "self_attn"

    def __call__(self, keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
        kv_heads = keys.size_or_zero("num_key_value_heads") or keys.heads
        size = keys.size_or_zero("head_dim", low=1) or keys.hidden // keys.heads
        return self.tensors(keys, kv_heads, size, size)

    def tensors(self, keys: ConfigKeys, kv_heads: int, key_size: int, value_size: int) -> Iterator[Tensor]:
        queries = keys.heads * key_size * (2 if self.gated else 1)
        yield column_parallel(f"{self.module}.q_proj", queries, keys.hidden)
        yield column_parallel(f"{self.module}.k_proj", kv_heads * key_size, keys.hidden, kv_heads)
        yield column_parallel(f"{self.module}.v_proj", kv_heads * value_size, keys.hidden, kv_heads)
        yield row_parallel(f"{self.module}.o_proj", keys.hidden, keys.heads * value_size)
        if keys.flag(self.qkv_bias):
            yield vectors(queries + kv_heads * (key_size + value_size))
        if keys.flag(self.out_bias):
            yield vectors(keys.hidden)
        if self.qk_norm == "head":
            yield vectors(2 * key_size)
        elif self.qk_norm == "all":
            yield vectors((keys.heads + kv_heads) * key_size)


def latent_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """MLA. Every rank has the whole of the projections down to the latents."""
    latent = keys.size("kv_lora_rank")
    rope = keys.size("qk_rope_head_dim", low=0)
    nope = keys.size("qk_nope_head_dim")
    value = keys.size("v_head_dim")
    query_latent = keys.size_or_zero("q_lora_rank", low=1)
    if query_latent:
        yield Tensor("self_attn.q_a_proj", query_latent, keys.hidden)
        yield column_parallel("self_attn.q_b_proj", keys.heads * (nope + rope), query_latent)
    else:
        yield column_parallel("self_attn.q_proj", keys.heads * (nope + rope), keys.hidden)
    yield Tensor("self_attn.kv_a_proj_with_mqa", latent + rope, keys.hidden)
    yield column_parallel("self_attn.kv_b_proj", keys.heads * (nope + value), latent)
    yield row_parallel("self_attn.o_proj", keys.hidden, keys.heads * value)
    yield vectors(query_latent + latent)
    if keys.flag("attention_bias"):
        yield vectors(query_latent + latent + rope + keys.hidden)


def indexed_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """MLA with a sparse-attention indexer, which is not cut."""
    yield from latent_attention(keys, layer)
    heads = keys.size("index_n_heads")
    size = keys.size("index_head_dim")
    yield Tensor("self_attn.indexer.wq_b", heads * size, keys.size("q_lora_rank"))
    yield Tensor("self_attn.indexer.wk", size, keys.hidden)
    yield Tensor("self_attn.indexer.weights_proj", heads, keys.hidden, quantisable=False)
    yield vectors(2 * size)


def shared_index_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """GLM's: some layers reuse the choice of an earlier layer's indexer."""
    if layer >= keys.layers:
        has_indexer = True
    elif keys.get("indexer_types"):
        has_indexer = keys.of_layer("indexer_types", layer, _HAS_INDEXER)
    elif keys.get("index_topk_pattern"):
        has_indexer = keys.of_layer("index_topk_pattern", layer, _HAS_INDEXER)
    else:
        past_offset = max(layer - keys.size("index_skip_topk_offset", low=0) + 1, 0)
        has_indexer = past_offset % keys.size("index_topk_freq") == 0
    return indexed_attention(keys, layer) if has_indexer else latent_attention(keys, layer)


def gated_index_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Hunyuan 4's: GLM's, with a gate on the output."""
    yield from shared_index_attention(keys, layer)
    yield column_parallel("self_attn.gate_proj", keys.heads * keys.size("v_head_dim"), keys.hidden)


def block_sparse_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """MiniMax-M3's. The published config has a section for the indexer."""
    yield from Attention(qkv_bias=False, out_bias=False, qk_norm="head")(keys, layer)
    flat = {"sparse_num_index_heads": keys.get("index_n_heads"), "sparse_index_dim": keys.get("index_head_dim")}
    sparse = keys.section("sparse_attention_config", flat)
    last = min(layer, keys.layers - 1)
    if keys.get("layer_types"):
        has_indexer = keys.of_layer("layer_types", last, {"indexed_attention": True, "full_attention": False})
    else:
        has_indexer = sparse.of_layer("sparse_attention_freq", last, {1: True, 0: False})
    if has_indexer:
        heads = sparse.size("sparse_num_index_heads")
        size = sparse.size("sparse_index_dim")
        yield column_parallel("self_attn.index_q_proj", heads * size, keys.hidden, heads)
        yield Tensor("self_attn.index_k_proj", size, keys.hidden)


def compressed_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """DeepSeek-V4's."""
    size = keys.size("head_dim")
    query_latent = keys.size("q_lora_rank")
    groups = keys.size("o_groups")
    out_latent = groups * keys.size("o_lora_rank")
    yield Tensor("attn.wq_a", query_latent, keys.hidden)
    yield column_parallel("attn.wq_b", keys.heads * size, query_latent)
    yield Tensor("attn.wkv", size, keys.hidden)
    yield column_parallel("attn.wo_a", out_latent, keys.heads * size // groups, groups)
    yield row_parallel("attn.wo_b", keys.hidden, out_latent)
    yield vectors(keys.heads + query_latent + size)

    kind, ratio = _compression(keys, layer)
    if kind == "heavily_compressed_attention":
        yield vectors(size * (2 * keys.hidden + ratio + 1))
    elif kind == "compressed_sparse_attention":  # Its windows overlap, so its compressors are twice as wide.
        index_heads = keys.size("index_n_heads")
        index_size = keys.size("index_head_dim")
        yield vectors((size + index_size) * (2 * (2 * keys.hidden + ratio) + 1) + index_heads * keys.hidden)
        yield Tensor("attn.indexer.wq_b", index_heads * index_size, query_latent)


def _compression(keys: ConfigKeys, layer: int) -> tuple[str, int]:
    """The layer's type, and how many tokens it makes one entry of."""
    ratios = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    if layer >= keys.layers:
        return "sliding_attention", 0
    if keys.get("layer_types"):
        kind = keys.of_layer("layer_types", layer, {kind: kind for kind in ratios})
    else:
        kind = keys.of_layer("compress_ratios", layer, {ratio: kind for kind, ratio in ratios.items()})
    return kind, keys.section("compress_rates", ratios).size(kind, low=0)


def mimo_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """MiMo-V2-Flash's: window layers have twice the KV heads, and a sink for each head."""
    if layer >= keys.layers:
        is_sliding = True
    elif keys.get("layer_types"):
        is_sliding = keys.of_layer("layer_types", layer, _IS_SLIDING)
    else:
        is_sliding = keys.of_layer("hybrid_layer_pattern", layer, {1: True, 0: False})
    kv_heads = keys.size("num_key_value_heads")
    if is_sliding:
        kv_heads *= 2
        if keys.get("swa_num_key_value_heads") not in (None, kv_heads):
            raise unknown_size("the config's swa_num_key_value_heads is not twice its num_key_value_heads")
        yield vectors(keys.heads)
    yield from Attention(out_bias=False).tensors(keys, kv_heads, keys.size("head_dim"), keys.size("v_head_dim"))


def gemma4_attention(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Layers of full attention have heads of their own, and may use their keys as values."""
    is_sliding = layer < keys.layers - 1 and keys.of_layer("layer_types", layer, _IS_SLIDING)
    keys_are_values = keys.flag("attention_k_eq_v") and not is_sliding
    own = {"head_dim": keys.size("head_dim"), "num_key_value_heads": keys.size("num_key_value_heads")}
    if "per_layer_config" in keys.values:
        by_layer = keys.section("per_layer_config")
        for number in by_layer.values:
            if number.lstrip("0") == str(layer).lstrip("0"):
                own |= by_layer.section(number).values
    elif not is_sliding:
        own["head_dim"] = keys.size("global_head_dim")
        if keys_are_values and keys.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = keys.size("num_global_key_value_heads")
    if others := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise unknown_size(f"the weights of a layer with its own {min(others)} cannot be counted")
    for tensor in Attention(qk_norm="head")(ConfigKeys({**keys.values, **own}), layer):
        if not (keys_are_values and tensor.name.endswith("v_proj")):
            yield tensor
