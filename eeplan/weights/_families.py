"""The families whose weights can be counted, by `model_type`. A test holds each row against transformers.

Kimi K3, which transformers lacks, is held against the size of its published checkpoint.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from eeplan.weights import _attention as attention
from eeplan.weights import _feed_forward as feed_forward
from eeplan.weights import _recurrent as recurrent
from eeplan.weights._attention import Attention, Block
from eeplan.weights._feed_forward import NUMBERED, UNGATED, ExpertLayer, Mlp
from eeplan.weights._keys import ConfigKeys
from eeplan.weights._recurrent import DeltaNetOrAttention
from eeplan.weights._tensor import Tensor, vectors


@attrs.frozen
class Family:
    """A layer is `blocks` and `norms` vectors of the hidden size.

    `defaults` are transformers' values for the keys that published configs leave out; any other key must be given.
    A config that sets one of the `unsupported` keys is not counted, nor one with a `per_layer_config` unless the
    family `varies_by_layer`.
    """

    blocks: tuple[Block, ...]
    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    norms: int = 2
    unsupported: tuple[str, ...] = ()
    varies_by_layer: bool = False


def _nemotron_h(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """A layer is one block. A draft layer is attention and experts."""
    attend = Attention(qkv_bias=False, out_bias=False, module="mixer")
    mlp = Mlp(names=UNGATED, bias="mlp_bias", module="mixer")
    experts = ExpertLayer(
        shared_width="moe_shared_expert_intermediate_size", latent="moe_latent_size", names=UNGATED, module="mixer"
    )
    blocks: dict[str, Block] = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), recurrent.mamba2),
        **dict.fromkeys(("*", "attention", "full_attention"), attend),
        **dict.fromkeys(("-", "mlp"), mlp),
        **dict.fromkeys(("E", "moe"), experts),
    }
    if layer >= keys.layers:
        yield from attend(keys, layer)
        yield from experts(keys, layer)
    else:
        name = "layers_block_type" if keys.get("layers_block_type") else "hybrid_override_pattern"
        yield from keys.of_layer(name, layer, blocks)(keys, layer)


def _longcat(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Two attention blocks and two MLPs. The router also scores experts that have no weights."""
    for half in range(2):
        for tensor in attention.latent_attention(keys, layer):
            yield tensor._replace(name=tensor.name.replace("self_attn", f"self_attn.{half}"))
        yield from Mlp(width="ffn_hidden_size", module=f"mlps.{half}")(keys, layer)
    yield from ExpertLayer(width="expert_ffn_hidden_size")(keys, layer)
    yield vectors(keys.size_or_zero("zero_expert_num") * keys.hidden)


def _gemma4_experts(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """They come beside the MLP, with norms and scales of their own."""
    if keys.flag("enable_moe_block"):
        yield from ExpertLayer(module="moe")(keys, layer)
        yield vectors(4 * keys.hidden + keys.size("num_experts"))


def _mixed_streams(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Hyper-connections around both halves of a layer: weights into it, out of it, and between the streams."""
    streams = keys.size("hc_mult")
    yield vectors(2 * (2 + streams) * streams * (streams * keys.hidden + 1))


def _parallel_streams(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """The same without weights between the streams."""
    streams = keys.size("hc_mult")
    yield vectors(2 * 2 * streams * (streams * keys.hidden + 1))


def _gated_streams(keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
    """Qwen4's have low-rank gates. One more joins the streams after the last layer."""
    streams = keys.size("hc_count")
    gates = 3 if layer == keys.layers - 1 else 2
    yield vectors(gates * streams * keys.hidden * (2 * keys.size("hc_lowrank") + streams + 1))


_PLAIN = Attention(qkv_bias=False, out_bias=False)
_QKV_BIAS = Attention(qkv_bias=True, out_bias=False)
_NO_OUT_BIAS = Attention(out_bias=False)
_HEAD_NORM = Attention(qk_norm="head")
_BIASED_MLP = Mlp(bias="mlp_bias")
_FUSED_MLP = Mlp(names=("gate_up_proj", "gate_up_proj", "down_proj"))
_NUMBERED_EXPERTS = ExpertLayer(width="intermediate_size", names=NUMBERED, module="block_sparse_moe")
_DEEPSEEK_EXPERTS = ExpertLayer(sparse=feed_forward.after_first_k, shared_count="n_shared_experts")
_LISTED_EXPERTS = ExpertLayer(sparse=feed_forward.as_listed, shared_count="n_shared_experts")
_NUM_SHARED_EXPERTS = attrs.evolve(_LISTED_EXPERTS, shared_count="num_shared_experts")
_KIMI_EXPERTS = attrs.evolve(_NUM_SHARED_EXPERTS, module="block_sparse_moe")
_QWEN_EXPERTS = ExpertLayer(sparse=feed_forward.by_sparse_step)
_QWEN_SHARED = attrs.evolve(
    _QWEN_EXPERTS, shared_width="shared_expert_intermediate_size", shared_module="shared_expert"
)
_QWEN_EVERY_LAYER = attrs.evolve(_QWEN_SHARED, sparse=feed_forward.every_layer)

_EVEN_HEADS = {"head_dim": None}  # A head is the hidden size over the heads.
_MULTI_HEAD = {"head_dim": None, "num_key_value_heads": None}
_TIED = {"tie_word_embeddings": True}
_EVERY_STEP = {"decoder_sparse_step": 1}
_EVERY_FOURTH = {"full_attention_interval": 4}
_EVERY_INDEXER = {"index_topk_freq": 1, "index_skip_topk_offset": 2}
_GEMMA = {**_TIED, "head_dim": 256}

_LLAMA = Family((Attention(), _BIASED_MLP), _MULTI_HEAD)
_MISTRAL = Family((_PLAIN, Mlp()), _EVEN_HEADS)
_GLM = Family((_NO_OUT_BIAS, _FUSED_MLP), {"attention_bias": True})
_GLM_MOE = Family((_NO_OUT_BIAS, _DEEPSEEK_EXPERTS), _EVEN_HEADS)
_OLMO = Family((Attention(qk_norm="all"), Mlp()), _MULTI_HEAD)
_QWEN2 = Family((_QKV_BIAS, Mlp()), _EVEN_HEADS)
_QWEN3 = Family((_HEAD_NORM, Mlp()), {"head_dim": 128})
_QWEN3_MOE = Family((_HEAD_NORM, _QWEN_EXPERTS), {**_EVEN_HEADS, **_EVERY_STEP})
_DEEPSEEK_V3 = Family((attention.latent_attention, _DEEPSEEK_EXPERTS))
_MINIMAX_M3 = Family(
    (
        attention.block_sparse_attention,
        attrs.evolve(
            _NUMBERED_EXPERTS,
            sparse=feed_forward.as_listed,
            dense=Mlp(width="dense_intermediate_size"),
            shared_width="shared_intermediate_size",
        ),
    ),
    unsupported=("tie_word_embeddings",),
)

FAMILIES = {
    "apertus": Family((_HEAD_NORM, Mlp(names=UNGATED)), _MULTI_HEAD),
    "arcee": Family((Attention(), Mlp(names=UNGATED, bias="mlp_bias")), _MULTI_HEAD),
    "cohere": Family((Attention(), Mlp()), {**_MULTI_HEAD, **_TIED}, norms=1),
    "cohere2": Family((Attention(), Mlp()), {**_MULTI_HEAD, **_TIED}, norms=1),
    "deepseek_v2": _DEEPSEEK_V3,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": Family((attention.indexed_attention, _LISTED_EXPERTS)),
    "deepseek_v4": Family(
        (
            attention.compressed_attention,
            _mixed_streams,
            ExpertLayer(shared_width="moe_intermediate_size", names=NUMBERED, module="ffn"),
        )
    ),
    "dots1": Family((_HEAD_NORM, _DEEPSEEK_EXPERTS), _EVEN_HEADS),
    "ernie4_5": Family((Attention(qkv_bias="use_bias", out_bias="use_bias"), Mlp(bias="use_bias")), _TIED),
    "ernie4_5_moe": Family(
        (_PLAIN, ExpertLayer(sparse=feed_forward.within_range, shared_count="moe_num_shared_experts")),
        {**_EVEN_HEADS, **_TIED, "moe_layer_end_index": -1},
    ),
    "exaone4": Family((attrs.evolve(_PLAIN, qk_norm="head"), Mlp()), _EVEN_HEADS),
    "exaone_moe": Family((attrs.evolve(_PLAIN, qk_norm="head"), _NUM_SHARED_EXPERTS), _EVEN_HEADS),
    "gemma": Family((Attention(), Mlp()), _GEMMA),
    "gemma2": Family((Attention(), Mlp()), _GEMMA, norms=4),
    "gemma3_text": Family(
        (_HEAD_NORM, Mlp()),
        {**_GEMMA, "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4},
        norms=4,
    ),
    "gemma4_text": Family(
        (attention.gemma4_attention, Mlp(), _gemma4_experts),
        {**_GEMMA, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
        norms=4,
        unsupported=("hidden_size_per_layer_input", "num_kv_shared_layers"),
        varies_by_layer=True,
    ),
    "glm": _GLM,
    "glm4": attrs.evolve(_GLM, norms=4),
    "glm4_moe": _GLM_MOE,
    "glm4_moe_lite": Family((attention.latent_attention, _LISTED_EXPERTS), {"first_k_dense_replace": 1}),
    "glm5_next_text": Family(
        (recurrent.kimi_delta_or_indexed, _mixed_streams, _LISTED_EXPERTS),
        {**_EVERY_INDEXER, **_EVERY_FOURTH, "first_k_dense_replace": 3},
    ),
    "glm_moe_dsa": Family((attention.shared_index_attention, _LISTED_EXPERTS), _EVERY_INDEXER),
    "gpt_oss": Family((Attention(), ExpertLayer(width="intermediate_size", bias=True)), {"attention_bias": True}),
    "granite": _LLAMA,
    "granitemoe": Family((Attention(), _NUMBERED_EXPERTS), _MULTI_HEAD),
    "hy_v3": Family((_HEAD_NORM, _NUM_SHARED_EXPERTS), {"first_k_dense_replace": 1}),
    "hy_v4": Family(
        (attention.gated_index_attention, _parallel_streams, _LISTED_EXPERTS),
        {**_EVERY_INDEXER, "index_topk_freq": 4, "first_k_dense_replace": 1},
    ),
    "internlm3": attrs.evolve(_LLAMA, defaults=_EVEN_HEADS),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_k3_text": Family(
        (recurrent.kimi_gated, attrs.evolve(_KIMI_EXPERTS, latent="routed_expert_hidden_size", quantises_latent=False)),
        norms=6,
    ),
    "kimi_linear": Family(
        (recurrent.kimi_delta_or_latent, _KIMI_EXPERTS),
        {"q_lora_rank": None},
        unsupported=("tie_word_embeddings", "routed_expert_hidden_size", "attn_res_block_size"),
    ),
    "llama": _LLAMA,
    "llama4_text": Family(
        (
            Attention(),
            ExpertLayer(
                sparse=feed_forward.interleaved,
                dense=Mlp(width="intermediate_size_mlp", module="feed_forward"),
                width="intermediate_size",
                shared_width="intermediate_size",
                module="feed_forward",
                shared_module="shared_expert",
            ),
        )
    ),
    "longcat_flash": Family((_longcat,), norms=4),
    "mimo_v2_flash": Family((attention.mimo_attention, ExpertLayer(sparse=feed_forward.as_listed))),
    "minicpm3": Family((attention.latent_attention, _BIASED_MLP), _TIED),
    "minimax_m2": Family((attrs.evolve(_PLAIN, qk_norm="all"), _NUMBERED_EXPERTS)),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "ministral": _MISTRAL,
    "ministral3": Family((_PLAIN, Mlp())),
    "mistral": _MISTRAL,
    "mistral4": _DEEPSEEK_V3,
    "mixtral": Family((_PLAIN, _NUMBERED_EXPERTS), _EVEN_HEADS),
    "nemotron_h": Family((_nemotron_h,), {"head_dim": 128}, norms=1, unsupported=("tie_word_embeddings",)),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "olmoe": Family((Attention(qk_norm="all"), ExpertLayer(width="intermediate_size")), _MULTI_HEAD),
    "phi3": Family((_PLAIN, _FUSED_MLP), _MULTI_HEAD),
    "phimoe": Family((Attention(), _NUMBERED_EXPERTS), _EVEN_HEADS, norms=4),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen2_moe": Family((_QKV_BIAS, _QWEN_SHARED), {**_EVEN_HEADS, **_EVERY_STEP}),
    "qwen2_vl_text": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_5_moe_text": Family((DeltaNetOrAttention(), _QWEN_EVERY_LAYER), _EVERY_FOURTH),
    "qwen3_5_text": Family((DeltaNetOrAttention(), Mlp()), _EVERY_FOURTH),
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": Family((DeltaNetOrAttention(fused=True), _QWEN_SHARED), {**_EVERY_FOURTH, **_EVERY_STEP}),
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "qwen4_moe_text": Family(
        (DeltaNetOrAttention(indexed=True), _gated_streams, _QWEN_EVERY_LAYER),
        _EVERY_FOURTH,
        norms=0,
        unsupported=("ple_layer_ids",),
    ),
    "qwen4_text": Family((DeltaNetOrAttention(indexed=True), _gated_streams, Mlp()), _EVERY_FOURTH, norms=0),
    "sarvam_mla": _DEEPSEEK_V3,
    "seed_oss": Family((Attention(out_bias="attention_out_bias"), _BIASED_MLP), {"attention_bias": True}),
    "smollm3": attrs.evolve(_LLAMA, defaults={**_EVEN_HEADS, **_TIED}),
    "solar_open": Family((_NO_OUT_BIAS, ExpertLayer(shared_count="n_shared_experts"))),
    "starcoder2": Family(
        (Attention(qkv_bias="use_bias", out_bias="use_bias"), Mlp(names=("c_fc", "c_proj"), bias="use_bias")),
        {**_EVEN_HEADS, **_TIED, "use_bias": True},
        norms=4,
    ),
}
