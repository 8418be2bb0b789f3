"""What a key means when a config leaves it out, in the families where that is not the usual.

transformers saves a text model inside a multimodal config without the keys that have their default. Gemma 3 12B has
no `head_dim`, for one, and its heads are 256 wide, not `hidden_size / num_attention_heads` = 240.
"""

from typing import Any

# By key and value, the families.
_DEFAULTS: dict[str, dict[Any, str]] = {
    "head_dim": {
        64: "gpt_oss mamba2 muse_spark param2moe sarvam_moe",
        128: (
            "afmoe beam cohere2_moe cosmos3_edge cwm ernie4_5 flint glm glm4 helium hrm hy_v3 inkling inkling2 "
            "inkling2_loop internlm3 iquestcoder kolibri1 kolibri1_1 laguna lara_mini lfm3 llama4 mellum "
            "minicpm5_moe minimax_m2 minimax_m3_vl ministral3 molmo2 molmo3 muse_glimmer nemotron_h paddleocr_vl "
            "qwen3 qwen3_vl seed_oss solar_open step3p5 zaya"
        ),
        192: "mimo_v2_flash",
        256: (
            "diffusion_gemma dory gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified qwen3_5 qwen3_5_moe "
            "qwen3_next qwen4 qwen4_exp qwen4_moe vaultgemma"
        ),
        512: "deepseek_v4",
    },
    "sliding_window": {
        128: "deepseek_v4 gpt_oss granite_swa granitemoe_swa",
        129: "mimo_v2_flash",
        512: "beam diffusion_gemma ergo gemma3n gemma4 lara_mini",
        513: "flint kolibri1 kolibri1_1",
        1024: "afmoe gemma4_unified",
        2048: "muse_glimmer muse_spark",
        3000: "moshi",
        4096: (
            "cohere2 cohere2_moe exaone4 exaone_moe gemma2 gemma3 ministral mistral olmo3 vaultgemma voxtral_realtime"
        ),
        8192: "cwm",
    },
    "kv_lora_rank": {
        128: "axk2",
        256: "minicpm3 mistral4",
        512: (
            "axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note glm4_moe_lite glm5_next "
            "glm_moe_dsa hy_v4 hy_v4_vl kimi_linear longcat_flash mistral_large4 sarvam_mla youtu"
        ),
    },
    "qk_rope_head_dim": {
        0: "glm5_next",
        32: "axk2 minicpm3",
        64: (
            "axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note glm4_moe_lite glm_moe_dsa hy_v4 "
            "hy_v4_vl kimi_linear longcat_flash mistral4 mistral_large4 sarvam_mla youtu"
        ),
    },
    "index_head_dim": {
        128: (
            "axk2 deepseek_v32 deepseek_v4 dots3_note glm5_next glm_moe_dsa hy_v4 hy_v4_vl minimax_m3_vl mistral_large4"
        ),
    },
    "num_key_value_heads": {
        1: "deepseek_v4",
        2: (
            "ernie4_5 gemma3n glm glm4 glm4v glm_image internlm3 minicpm5_moe muse_glimmer paddleocr_vl "
            "qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe starcoder2 zaya"
        ),
        4: (
            "diffusion_gemma dory ernie4_5_moe ernie4_5_vl_moe flint gemma2 gemma3 gemma4 gemma4_unified "
            "granite_docling granite_swa kolibri1 kolibri1_1 lara_mini lfm3 mellum mimo_v2_flash minimax_m3_vl "
            "qwen2_5_omni qwen3_5 qwen3_moe qwen3_omni_moe sarvam_moe smollm3 vaultgemma"
        ),
        5: "bitnet",
        8: (
            "bamba beam cosmos3_edge cwm emu3_text_model ergo evolla exaone falcon_h1 glm4_moe glm4v_moe glm_ocr "
            "gpt_oss hy_v3 inkling inkling2 inkling2_loop iquestcoder jamba laguna lfm2 lfm2_moe llama4 minimax "
            "minimax_m2 ministral ministral3 mistral mixtral molmo2 molmo3 nemotron_h param2moe phi4_multimodal "
            "phimoe qwen2_5_vl qwen2_vl seed_oss solar_open step3p5 voxtral_realtime"
        ),
        16: "jetmoe muse_spark",
    },
    "attention_chunk_size": {8192: "llama4"},
    "attention_k_eq_v": {True: "diffusion_gemma"},
    "attn_layer_offset": {4: "jamba"},
    "attn_layer_period": {8: "jamba"},
    "full_attention_interval": {4: "olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next"},
    "kv_channels": {128: "jetmoe"},
    "mamba_d_ssm": {1024: "falcon_h1"},
    "mamba_head_dim": {64: "nemotron_h"},
    "mamba_ssm_cache_dtype": {"float32": "nemotron_h"},
    "multi_query": {True: "falcon gpt_bigcode"},
    "num_kv_shared_layers": {15: "gemma3n"},
    "swa_num_key_value_heads": {8: "inkling2 inkling2_loop", 16: "inkling"},
    "v_head_dim": {128: "mimo_v2_flash"},
}


def defaults(family: str) -> dict[str, Any]:
    return {
        key: value
        for key, by_value in _DEFAULTS.items()
        for value, families in by_value.items()
        if family in families.split()
    }
