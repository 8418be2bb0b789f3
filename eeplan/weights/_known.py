"""Well-known checkpoints, as the keys of their published configs that sizes depend on.

Checkpoints that share a row have the same shape and were published at the same precision.
"""

from typing import Any

from eeplan.model._presets import PRESETS

Config = dict[str, Any]


def _decoder(family: str, layers: int, hidden: int, heads: int, vocabulary: int, **keys: Any) -> Config:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": family, **sizes, "vocab_size": vocabulary, **keys}


def _gqa(kv_heads: int, size: int = 128) -> Config:
    return {"num_key_value_heads": kv_heads, "head_dim": size}


def _dense(
    family: str, vocabulary: int, *, layers: int, hidden: int, heads: int, kv: int, mlp: int, size: int = 128
) -> Config:
    return _decoder(family, layers, hidden, heads, vocabulary, intermediate_size=mlp, **_gqa(kv, size))


def _experts(count: int, top_k: int, width: int) -> Config:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


def _wide_experts(count: int, top_k: int) -> Config:
    """Those that are as wide as `intermediate_size`."""
    return {"num_local_experts": count, "num_experts_per_tok": top_k}


def _shared_experts(count: int, top_k: int, width: int, *, dense_layers: int, shared: int = 1) -> Config:
    sizes = {"n_routed_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return {**sizes, "n_shared_experts": shared, "first_k_dense_replace": dense_layers}


def _mla(query_latent: int | None, nope: int = 128, value: int = 128) -> Config:
    latents = {"q_lora_rank": query_latent, "kv_lora_rank": 512}
    return {**latents, "qk_rope_head_dim": 64, "qk_nope_head_dim": nope, "v_head_dim": value}


def _delta_net(value_heads: int) -> Config:
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    return {"full_attention_interval": 4, **heads, **sizes}


_TIED = {"tie_word_embeddings": True}
_DRAFT = {"num_nextn_predict_layers": 1}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_VIT = {"hidden_size": 1152, "intermediate_size": 4304}


def _qwen_vl(family: str, text: Config, **vision: Any) -> Config:
    tower = {**_VIT, "depth": 27, "patch_size": 16, "num_position_embeddings": 2304, **vision}
    tower["out_hidden_size"] = text["hidden_size"]
    return {"model_type": family, "text_config": text | {"model_type": f"{family}_text"}, "vision_config": tower}


def _qwen3_5(family: str, layers: int, hidden: int, heads: int, *, kv: int, value_heads: int, **keys: Any) -> Config:
    hybrid = {**_gqa(kv, 256), **_delta_net(value_heads), "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    return _qwen_vl(family, _decoder(family, layers, hidden, heads, 248_320, **hybrid, **keys))


def _qwen_shared(count: int, top_k: int, width: int) -> Config:
    return {**_experts(count, top_k, width), "shared_expert_intermediate_size": width}


def _deepseek_v4(hidden: int, heads: int, ratios: list[int], **keys: Any) -> Config:
    attention = {**_gqa(1, 512), "qk_rope_head_dim": 64, "o_lora_rank": 1024, "o_groups": heads // 8, "hc_mult": 4}
    compression = {"compress_ratios": [*ratios, 0], "sliding_window": 128, "index_head_dim": 128, "index_n_heads": 64}
    sizes = _decoder("deepseek_v4", len(ratios), hidden, heads, 129_280, **keys)
    return sizes | attention | compression | _DRAFT | _FP8 | {"expert_dtype": "fp4"}


def _llama4(experts: int, step: int) -> Config:
    text = _dense("llama4_text", 202_048, layers=48, hidden=5120, heads=40, kv=8, mlp=8192) | _wide_experts(experts, 1)
    text |= {"intermediate_size_mlp": 16_384, "interleave_moe_layer_step": step, "attention_chunk_size": 8192}
    return {"model_type": "llama4", "text_config": text}


def _gpt_oss(layers: int, experts: int) -> Config:
    sizes = _dense("gpt_oss", 201_088, layers=layers, hidden=2880, heads=64, kv=8, mlp=2880, size=64)
    window = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    return sizes | _wide_experts(experts, 4) | window | {"quantization_config": {"quant_method": "mxfp4"}}


_DEEPSEEK_V3 = _decoder("deepseek_v3", 61, 7168, 128, 129_280, intermediate_size=18_432, **_mla(1536))
_DEEPSEEK_V3 |= _shared_experts(256, 8, 2048, dense_layers=3) | _DRAFT | _FP8
_KIMI_K2 = _decoder("kimi_k2", 61, 7168, 64, 163_840, intermediate_size=18_432, **_mla(1536))
_KIMI_K2 |= _shared_experts(384, 8, 2048, dense_layers=1)
_KIMI_INT4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"experts": {"targets": ["experts"], "weights": {"num_bits": 4, "group_size": 32}}},
    }
}
_KIMI_VISION = {**_VIT, "num_hidden_layers": 27, "patch_size": 14, "pos_emb_height": 64, "pos_emb_width": 64}
_GLM_5 = _decoder("glm_moe_dsa", 78, 6144, 64, 154_880, intermediate_size=12_288, **_mla(2048, nope=192, value=256))
_GLM_5 |= _shared_experts(256, 8, 2048, dense_layers=3) | _DRAFT
_GLM_5 |= {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
_GLM_5_2 = _GLM_5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
_LLAMA_8B = _dense("llama", 128_256, layers=32, hidden=4096, heads=32, kv=8, mlp=14_336)
_QWEN2_7B = _dense("qwen2", 152_064, layers=28, hidden=3584, heads=28, kv=4, mlp=18_944)
_QWEN2_1_5B = _dense("qwen2", 151_936, layers=28, hidden=1536, heads=12, kv=2, mlp=8960)
_QWEN3_8B = _dense("qwen3", 151_936, layers=36, hidden=4096, heads=32, kv=8, mlp=12_288)
_QWEN3_32B = _dense("qwen3", 151_936, layers=64, hidden=5120, heads=64, kv=8, mlp=25_600)
_QWEN3_30B = _decoder("qwen3_moe", 48, 2048, 32, 151_936, **_gqa(4), **_experts(128, 8, 768))
_QWEN3_235B = _decoder("qwen3_moe", 94, 4096, 64, 151_936, **_gqa(4), **_experts(128, 8, 1536))

# These complete the presets of `Model`, which have the keys of the caches.
_GEMMA_4_TEXT = PRESETS["gemma-4-26b-a4b"] | {"hidden_size": 2816, "vocab_size": 262_144, "intermediate_size": 2112}
_GEMMA_4_TEXT |= {"layer_types": [*["sliding_attention"] * 5, "full_attention"] * 5, "hidden_size_per_layer_input": 0}
_GEMMA_4_TEXT |= {"enable_moe_block": True, "moe_intermediate_size": 704}
_GEMMA_4_VISION = {**_VIT, **_gqa(16, 72), "num_attention_heads": 16, "num_hidden_layers": 27}
_GEMMA_4_VISION |= {"patch_size": 16, "position_embedding_size": 10_240}
_GLM5_NEXT = PRESETS["glm5-next"] | _decoder("glm5_next_text", 45, 4096, 64, 154_880, intermediate_size=12_288)
_GLM5_NEXT |= _shared_experts(288, 8, 2048, dense_layers=3) | {"hc_mult": 4, "index_n_heads": 32}
_GLM5_NEXT |= {"q_lora_rank": 1536, "qk_nope_head_dim": 256, "v_head_dim": 256}
_KIMI_K3 = PRESETS["kimi-k3"] | {"hidden_size": 7168, "vocab_size": 163_840, "intermediate_size": 33_792, **_mla(1536)}
_KIMI_K3 |= {"moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584, "num_shared_experts": 2}
_KIMI_K3 |= {
    "first_k_dense_replace": 1,
    "mla_use_output_gate": True,
    "linear_attn_config": {"use_full_rank_gate": True},
}
_KIMI_K3 |= {"quantization_config": {"quant_method": "mxfp4"}}
_KIMI_K3_VISION = _KIMI_VISION | {"hidden_size": 1024, "intermediate_size": 4096}
_LONGCAT = PRESETS["longcat-flash"] | {"hidden_size": 6144, "vocab_size": 131_072, **_mla(1536)}
_LONGCAT |= {"ffn_hidden_size": 12_288, "expert_ffn_hidden_size": 2048, "zero_expert_num": 256}
_MIMO = PRESETS["mimo-v2-flash"] | {"hidden_size": 4096, "vocab_size": 152_576, "intermediate_size": 16_384} | _FP8
_MIMO |= {"hybrid_layer_pattern": [0, 1, 1, 1, 1, 0, *[1, 1, 1, 1, 1, 0] * 7]}
_MIMO |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 1}
_MINIMAX_M3 = PRESETS["minimax-m3"] | {"hidden_size": 6144, "vocab_size": 200_064, "intermediate_size": 3072}
_MINIMAX_M3 |= {"dense_intermediate_size": 12_288, "shared_intermediate_size": 3072}
_MINIMAX_M3 |= {"first_k_dense_replace": 3, "index_n_heads": 4}

# fmt: off
_ROWS = {
    "deepseek-v2-lite":
        _decoder("deepseek_v2", 27, 2048, 16, 102_400, intermediate_size=10_944, **_mla(None))
        | _shared_experts(64, 6, 1408, dense_layers=1, shared=2),
    "deepseek-v3 deepseek-v3.1 deepseek-r1": _DEEPSEEK_V3,
    "deepseek-v3.2":
        _DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048},
    "deepseek-v4-flash":
        _deepseek_v4(4096, 64, [0, 0, *[4, 128] * 20, 4], q_lora_rank=1024, index_topk=512, **_experts(256, 6, 2048)),
    "deepseek-v4-pro":
        _deepseek_v4(7168, 128, [128, *[128, 4] * 30], q_lora_rank=1536, index_topk=1024, **_experts(384, 6, 3072)),
    "gemma-4-26b-a4b": {"model_type": "gemma4", "text_config": _GEMMA_4_TEXT, "vision_config": _GEMMA_4_VISION},
    "glm-4.5 glm-4.6 glm-4.7":
        _dense("glm4_moe", 151_552, layers=92, hidden=5120, heads=96, kv=8, mlp=12_288)
        | _shared_experts(160, 8, 1536, dense_layers=3) | _DRAFT | {"attention_bias": True},
    "glm-5 glm-5.1": _GLM_5,
    "glm-5.2": _GLM_5_2,
    "glm-5.3": _GLM_5_2 | _FP8,
    "glm5-next": _GLM5_NEXT,
    "gpt-oss-20b": _gpt_oss(24, 32),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "kimi-k2": _KIMI_K2 | _FP8,
    "kimi-k2-thinking": _KIMI_K2 | _KIMI_INT4,
    "kimi-k2.5 kimi-k2.6 kimi-k2.7-code":
        {"model_type": "kimi_k25", "text_config": _KIMI_K2, "vision_config": _KIMI_VISION, "tie_word_embeddings": False}
        | _KIMI_INT4,
    "kimi-k3": {"model_type": "kimi_k3", "text_config": _KIMI_K3, "vision_config": _KIMI_K3_VISION},
    "llama-3.1-8b llama-3-8b deepseek-r1-distill-llama-8b": _LLAMA_8B,
    "llama-3.1-70b llama-3-70b llama-3.3-70b deepseek-r1-distill-llama-70b":
        _dense("llama", 128_256, layers=80, hidden=8192, heads=64, kv=8, mlp=28_672),
    "llama-3.1-405b": _dense("llama", 128_256, layers=126, hidden=16_384, heads=128, kv=8, mlp=53_248),
    "llama-3.2-1b": _dense("llama", 128_256, layers=16, hidden=2048, heads=32, kv=8, mlp=8192, size=64) | _TIED,
    "llama-3.2-3b": _dense("llama", 128_256, layers=28, hidden=3072, heads=24, kv=8, mlp=8192) | _TIED,
    "llama-4-scout llama-4-scout-17b-16e": _llama4(16, step=1),
    "llama-4-maverick llama-4-maverick-17b-128e": _llama4(128, step=2),
    "longcat-flash": _LONGCAT,
    "mimo-v2-flash": _MIMO,
    "minimax-m2 minimax-m2.1 minimax-m2.5 minimax-m2.7":
        _dense("minimax_m2", 200_064, layers=62, hidden=3072, heads=48, kv=8, mlp=1536)
        | _wide_experts(256, 8) | _FP8 | {"num_mtp_modules": 3},
    "minimax-m3": _MINIMAX_M3,
    "mixtral-8x7b": _dense("mixtral", 32_000, layers=32, hidden=4096, heads=32, kv=8, mlp=14_336) | _wide_experts(8, 2),
    "mixtral-8x22b":
        _dense("mixtral", 32_000, layers=56, hidden=6144, heads=48, kv=8, mlp=16_384) | _wide_experts(8, 2),
    "qwen2.5-0.5b qwen2-0.5b":
        _dense("qwen2", 151_936, layers=24, hidden=896, heads=14, kv=2, mlp=4864, size=64) | _TIED,
    "qwen2.5-1.5b qwen2-1.5b": _QWEN2_1_5B | _TIED,
    "deepseek-r1-distill-qwen-1.5b": _QWEN2_1_5B,
    "qwen2.5-3b": _dense("qwen2", 151_936, layers=36, hidden=2048, heads=16, kv=2, mlp=11_008) | _TIED,
    "qwen2.5-7b qwen2-7b deepseek-r1-distill-qwen-7b": _QWEN2_7B,
    "qwen2.5-14b deepseek-r1-distill-qwen-14b":
        _dense("qwen2", 152_064, layers=48, hidden=5120, heads=40, kv=8, mlp=13_824),
    "qwen2.5-32b qwq-32b deepseek-r1-distill-qwen-32b":
        _dense("qwen2", 152_064, layers=64, hidden=5120, heads=40, kv=8, mlp=27_648),
    "qwen2.5-72b qwen2-72b": _dense("qwen2", 152_064, layers=80, hidden=8192, heads=64, kv=8, mlp=29_568),
    "qwen2.5-vl-7b":
        _qwen_vl("qwen2_5_vl", _QWEN2_7B, depth=32, hidden_size=1280, intermediate_size=3420, patch_size=14),
    "qwen3-0.6b": _dense("qwen3", 151_936, layers=28, hidden=1024, heads=16, kv=8, mlp=3072) | _TIED,
    "qwen3-1.7b": _dense("qwen3", 151_936, layers=28, hidden=2048, heads=16, kv=8, mlp=6144) | _TIED,
    "qwen3-4b": _dense("qwen3", 151_936, layers=36, hidden=2560, heads=32, kv=8, mlp=9728) | _TIED,
    "qwen3-8b deepseek-r1-0528-qwen3-8b": _QWEN3_8B,
    "qwen3-14b": _dense("qwen3", 151_936, layers=40, hidden=5120, heads=40, kv=8, mlp=17_408),
    "qwen3-32b": _QWEN3_32B,
    "qwen3-30b-a3b qwen3-coder-30b-a3b": _QWEN3_30B,
    "qwen3-235b-a22b": _QWEN3_235B,
    "qwen3-coder-480b-a35b": _decoder("qwen3_moe", 62, 6144, 96, 151_936, **_gqa(8), **_experts(160, 8, 2560)),
    "qwen3-next-80b-a3b":
        _decoder("qwen3_next", 48, 2048, 16, 151_936, **_gqa(2, 256), **_delta_net(32), **_qwen_shared(512, 10, 512)),
    "qwen3-vl-8b": _qwen_vl("qwen3_vl", _QWEN3_8B),
    "qwen3-vl-32b": _qwen_vl("qwen3_vl", _QWEN3_32B),
    "qwen3-vl-30b-a3b": _qwen_vl("qwen3_vl_moe", _QWEN3_30B),
    "qwen3-vl-235b-a22b": _qwen_vl("qwen3_vl_moe", _QWEN3_235B),
    "qwen3.5-27b qwen3.6-27b": _qwen3_5("qwen3_5", 64, 5120, 24, kv=4, value_heads=48, intermediate_size=17_408),
    "qwen3.5-35b-a3b qwen3.6-35b-a3b":
        _qwen3_5("qwen3_5_moe", 40, 2048, 16, kv=2, value_heads=32, **_qwen_shared(256, 8, 512)),
    "qwen3.5-122b-a10b": _qwen3_5("qwen3_5_moe", 48, 3072, 32, kv=2, value_heads=64, **_qwen_shared(256, 8, 1024)),
    "qwen3.5-397b-a17b": _qwen3_5("qwen3_5_moe", 60, 4096, 32, kv=2, value_heads=64, **_qwen_shared(512, 10, 1024)),
    "smollm2-135m": _dense("llama", 49_152, layers=30, hidden=576, heads=9, kv=3, mlp=1536, size=64) | _TIED,
}
# fmt: on

# A preset of `Model` that has no row here still gives its caches.
_ROWS |= {name: config for name, config in PRESETS.items() if not any(name in names.split() for names in _ROWS)}

KNOWN = {name: config for names, config in _ROWS.items() for name in names.split()}
# The name by which each row goes.
SHAPES = {name: names.split()[0] for names in _ROWS for name in names.split()}
