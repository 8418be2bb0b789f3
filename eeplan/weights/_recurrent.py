"""The weights of recurrent blocks, and of the layers that are either such a block or attention."""

from collections.abc import Iterator

import attrs

from eeplan.weights._attention import Attention, latent_attention, shared_index_attention
from eeplan.weights._keys import ConfigKeys
from eeplan.weights._tensor import Tensor, column_parallel, row_parallel, vectors

_IS_LINEAR = {"linear_attention": True, "full_attention": False, "indexed_attention": False}


def _is_linear(keys: ConfigKeys, layer: int) -> bool:
    """Kimi's published config counts layers from 1. A draft layer is attention."""
    if layer >= keys.layers:
        return False
    if keys.get("layer_types"):
        return bool(keys.of_layer("layer_types", layer, _IS_LINEAR))
    if listed := keys.section("linear_attn_config").numbers("kda_layers"):
        return layer + 1 in listed
    return (layer + 1) % keys.size("full_attention_interval") != 0


@attrs.frozen(kw_only=True)
class DeltaNetOrAttention:
    """Qwen's gated delta net, with gated attention in some layers. Its input projections are `fused` or apart."""

    fused: bool = False
    indexed: bool = False

    def __call__(self, keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
        if _is_linear(keys, layer):
            yield from self._delta_net(keys)
            return
        yield from Attention(qk_norm="head", gated=True)(keys, layer)
        if self.indexed:
            heads = keys.size("indexer_n_heads") + keys.size("indexer_kv_heads")
            yield Tensor("self_attn.indexer.index_qk_proj", heads * keys.size("indexer_head_dim"), keys.hidden)

    def _delta_net(self, keys: ConfigKeys) -> Iterator[Tensor]:
        heads = keys.size("linear_num_value_heads")
        size = keys.size("linear_value_head_dim")
        qkv = 2 * keys.size("linear_num_key_heads") * keys.size("linear_key_head_dim") + heads * size
        if self.fused:
            yield column_parallel("linear_attn.in_proj_qkvz", qkv + heads * size, keys.hidden)
        else:
            yield column_parallel("linear_attn.in_proj_qkv", qkv, keys.hidden)
            yield column_parallel("linear_attn.in_proj_z", heads * size, keys.hidden)
        yield column_parallel("linear_attn.in_proj_ba", 2 * heads, keys.hidden, quantisable=False)
        yield column_parallel("linear_attn.conv1d", qkv, keys.size("linear_conv_kernel_dim"), quantisable=False)
        yield row_parallel("linear_attn.out_proj", keys.hidden, heads * size)
        yield vectors(2 * heads + size)


def kimi_delta_or_latent(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    return _delta_attention(keys) if _is_linear(keys, layer) else latent_attention(keys, layer)


def kimi_gated(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Kimi K3's: both blocks have a full gate on their output."""
    if _is_linear(keys, layer):
        has_gate = keys.section("linear_attn_config").flag("use_full_rank_gate")
        yield from _delta_attention(keys, full_gate=has_gate)
        return
    yield from latent_attention(keys, layer)
    if keys.flag("mla_use_output_gate"):
        yield column_parallel("self_attn.g_proj", keys.heads * keys.size("v_head_dim"), keys.hidden)


def kimi_delta_or_indexed(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """GLM5-Next's. Its indexer pools keys through a gate."""
    if _is_linear(keys, layer):
        yield from _delta_attention(keys)
        return
    for tensor in shared_index_attention(keys, layer):
        yield tensor
        if tensor.name.endswith("indexer.wk"):
            yield vectors(tensor.parameters)


def _delta_attention(keys: ConfigKeys, full_gate: bool = False) -> Iterator[Tensor]:
    """Kimi's. The published config has a section for it."""
    flat = {
        "num_heads": keys.get("linear_num_heads"),
        "head_dim": keys.get("linear_head_dim"),
        "short_conv_kernel_size": keys.get("linear_conv_kernel_dim"),
    }
    linear = keys.section("linear_attn_config", flat)
    heads = linear.size("num_heads")
    size = linear.size("head_dim")
    for name in ("q_proj", "k_proj", "v_proj"):
        yield column_parallel(f"self_attn.{name}", heads * size, keys.hidden)
    if full_gate:
        yield column_parallel("self_attn.g_proj", heads * size, keys.hidden)
    for gate in ("f",) if full_gate else ("f", "g"):
        yield Tensor(f"self_attn.{gate}_a_proj", size, keys.hidden)
        yield column_parallel(f"self_attn.{gate}_b_proj", heads * size, size)
    yield column_parallel("self_attn.b_proj", heads, keys.hidden, quantisable=False)
    yield row_parallel("self_attn.o_proj", keys.hidden, heads * size)
    yield vectors(heads * size * (3 * linear.size("short_conv_kernel_size") + 1) + heads + size)


def mamba2(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Nemotron-H's. Ranks beyond the number of groups hold copies of B and C."""
    heads = keys.size("mamba_num_heads")
    inner = heads * keys.size("mamba_head_dim")
    groups = keys.size("n_groups", "mamba_n_groups")
    states = 2 * groups * keys.size("ssm_state_size")
    yield column_parallel("mixer.in_proj", 2 * inner + heads, keys.hidden)
    yield column_parallel("mixer.in_proj", states, keys.hidden, groups)
    yield row_parallel("mixer.out_proj", keys.hidden, inner)
    yield vectors((inner + states) * (keys.size("conv_kernel", "mamba_d_conv") + 1) + 3 * heads + inner)
