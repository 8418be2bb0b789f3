"""Well-known models, as the few keys of their published configs that plans depend on."""

from typing import Any


def _model(layers: int, heads: int, experts: int = 0, top_k: int = 0, **keys: Any) -> dict[str, Any]:
    sizes = {"num_attention_heads": heads, "num_experts": experts, "num_experts_per_tok": top_k}
    return {"num_hidden_layers": layers, **sizes, **keys}


def _gqa(heads: int, size: int = 128) -> dict[str, Any]:
    return {"num_key_value_heads": heads, "head_dim": size}


def _delta_net(value_heads: int) -> dict[str, Any]:
    return {
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": 128,
    }


def _deepseek_v4(first: list[int], layers: int) -> dict[str, Any]:
    ratios = [*first, *[4, 128] * layers][:layers]
    return {
        "model_type": "deepseek_v4",
        "head_dim": 512,
        "sliding_window": 128,
        "index_head_dim": 128,
        "compress_ratios": ratios,
    }


def _delta_attention(family: str, heads: int, layers: int, full: list[int]) -> dict[str, Any]:
    return {
        "model_type": family,
        "layer_types": ["full_attention" if layer in full else "linear_attention" for layer in range(layers)],
        "linear_num_heads": heads,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


_MLA: dict[str, Any] = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_DRAFT: dict[str, Any] = {"num_nextn_predict_layers": 1}
_SHARED_INDEXER: dict[str, Any] = {"index_head_dim": 128, "index_topk_freq": 4, "index_skip_topk_offset": 3}
_GEMMA_4: dict[str, Any] = {
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
}
_GLM5_NEXT: dict[str, Any] = {"kv_lora_rank": 512, "qk_rope_head_dim": 0, "index_head_dim": 128, "index_kpool": 16}
_MIMO: dict[str, Any] = {"model_type": "mimo_v2_flash", "v_head_dim": 128, "sliding_window_size": 128}
_MINIMAX_M3: dict[str, Any] = {
    "model_type": "minimax_m3",
    "layer_types": ["full_attention"] * 3 + ["indexed_attention"] * 57,
    "index_head_dim": 128,
}

PRESETS = {
    "deepseek-v3": _model(61, 128, 256, 8, **_MLA, **_DRAFT),
    "deepseek-v3.2": _model(61, 128, 256, 8, **_MLA, **_DRAFT, index_head_dim=128),
    "deepseek-v4-flash": _model(43, 64, 256, 6, **_deepseek_v4([0, 0], 43), **_DRAFT),
    "deepseek-v4-pro": _model(61, 128, 384, 6, **_deepseek_v4([128, 128], 61), **_DRAFT),
    "gemma-4-26b-a4b": _model(30, 16, 128, 8, **_gqa(8, 256), **_GEMMA_4),
    "glm5-next": _model(45, 64, 288, 8, **_GLM5_NEXT, **_delta_attention("glm5_next", 64, 45, [*range(3, 45, 4)])),
    "glm-5.2": _model(78, 64, 256, 8, **_MLA, **_DRAFT, **_SHARED_INDEXER),
    "gpt-oss-120b": _model(36, 64, 128, 4, **_gqa(8, 64), sliding_window=128, sliding_window_pattern=2),
    "kimi-k2": _model(61, 64, 384, 8, **_MLA),
    "kimi-k3": _model(93, 96, 896, 16, **_MLA, **_delta_attention("kimi_linear", 96, 93, [*range(3, 93, 4), 92])),
    "llama-3.1-70b": _model(80, 64, **_gqa(8)),
    "llama-4-scout": _model(48, 40, 16, 1, **_gqa(8), attention_chunk_size=8192),
    "longcat-flash": _model(28, 64, 512, 12, **_MLA, model_type="longcat_flash", num_layers=28),
    "mimo-v2-flash": _model(48, 64, 256, 8, **_gqa(4, 192), **_MIMO),
    "minimax-m2": _model(62, 48, 256, 8, **_gqa(8), num_mtp_modules=3),
    "minimax-m3": _model(60, 64, 128, 4, **_gqa(4), **_MINIMAX_M3, **_DRAFT),
    "mixtral-8x7b": _model(32, 32, 8, 2, **_gqa(8)),
    "qwen3-235b-a22b": _model(94, 64, 128, 8, **_gqa(4)),
    "qwen3-30b-a3b": _model(48, 32, 128, 8, **_gqa(4)),
    "qwen3-next-80b-a3b": _model(48, 16, 512, 10, **_gqa(2, 256), **_delta_net(32)),
    "qwen3.5-397b-a17b": _model(60, 32, 512, 10, **_gqa(2, 256), **_delta_net(64), **_DRAFT, mamba_ssm_dtype="float32"),
    "smollm2-135m": _model(30, 9, **_gqa(3, 64)),
}
