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


_MLA: dict[str, Any] = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_DRAFT: dict[str, Any] = {"num_nextn_predict_layers": 1}
_SHARED_INDEXER: dict[str, Any] = {"index_head_dim": 128, "index_topk_freq": 4, "index_skip_topk_offset": 3}

PRESETS = {
    "deepseek-v3": _model(61, 128, 256, 8, **_MLA, **_DRAFT),
    "deepseek-v3.2": _model(61, 128, 256, 8, **_MLA, **_DRAFT, index_head_dim=128),
    "glm-5.2": _model(78, 64, 256, 8, **_MLA, **_DRAFT, **_SHARED_INDEXER),
    "gpt-oss-120b": _model(36, 64, 128, 4, **_gqa(8, 64), sliding_window=128, sliding_window_pattern=2),
    "kimi-k2": _model(61, 64, 384, 8, **_MLA),
    "llama-3.1-70b": _model(80, 64, **_gqa(8)),
    "llama-4-scout": _model(48, 40, 16, 1, **_gqa(8), attention_chunk_size=8192),
    "minimax-m2": _model(62, 48, 256, 8, **_gqa(8), num_mtp_modules=3),
    "mixtral-8x7b": _model(32, 32, 8, 2, **_gqa(8)),
    "qwen3-235b-a22b": _model(94, 64, 128, 8, **_gqa(4)),
    "qwen3-30b-a3b": _model(48, 32, 128, 8, **_gqa(4)),
    "qwen3-next-80b-a3b": _model(48, 16, 512, 10, **_gqa(2, 256), **_delta_net(32)),
    "qwen3.5-397b-a17b": _model(60, 32, 512, 10, **_gqa(2, 256), **_delta_net(64), **_DRAFT, mamba_ssm_dtype="float32"),
    "smollm2-135m": _model(30, 9, **_gqa(3, 64)),
}
