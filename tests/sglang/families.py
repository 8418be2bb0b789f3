"""For each kind of pool, a family's config with few layers and real cell sizes, and two layouts to move it between."""

from typing import NamedTuple

COMMON = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "eos_token_id": 1,
    "language_model_only": True,
}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 64}
INDEXER = {"index_head_dim": 128, "index_n_heads": 8, "index_topk": 512}
GQA = {"num_key_value_heads": 2, "head_dim": 64}
NO_PREFIX_CACHE = "--disable-radix-cache"  # It would need the toy to take snapshots of its states.
DECODE_PREFIX_CACHE = "--disaggregation-decode-enable-radix-cache"


class Family(NamedTuple):
    architecture: str
    config: dict
    prefill: tuple
    decode: tuple
    conv: tuple = ()  # the heads and the head size of each projection in a convolution's channels


FAMILIES = {
    "deepseek_v4": Family(
        "DeepseekV4ForCausalLM",
        INDEXER | {
            "head_dim": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 1, "sliding_window": 128,
            "compress_ratios": [0, 4, 128, 4], "rope_scaling": {"type": "yarn", "factor": 16},
        },
        ("--pp-size=2", "--swa-full-tokens-ratio=1"),
        ("--tp=2", "--swa-full-tokens-ratio=1"),
    ),
    "glm5_next": Family(
        "Glm5NextForConditionalGeneration",
        MLA | INDEXER | {
            "qk_rope_head_dim": 0, "index_kpool": 4, "index_kpool_compress": True, "linear_num_heads": 4,
            "num_key_value_heads": 8,
        },
        ("--tp=2", "--page-size=256", NO_PREFIX_CACHE),
        ("--page-size=256",),
        ((4, 128),) * 3,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        MLA | {"num_key_value_heads": 8},
        ("--page-size=32", "--kv-cache-dtype=fp4_mx_block16"),
        ("--page-size=8", "--kv-cache-dtype=fp4_mx_block16"),
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        MLA | INDEXER | {"num_key_value_heads": 8, "indexer_types": ["full", "shared"] * 2},
        ("--page-size=64", "--kv-cache-dtype=fp8_e4m3"),
        ("--page-size=64", "--kv-cache-dtype=fp8_e4m3", DECODE_PREFIX_CACHE),
    ),
    "mimo_v2_flash": Family(
        "MiMoV2FlashForCausalLM",
        {
            "hybrid_layer_pattern": [0, 1, 0, 1], "sliding_window": 128, "sliding_window_size": 128,
            "num_key_value_heads": 1, "head_dim": 192, "v_head_dim": 128,
            "swa_num_key_value_heads": 2, "swa_head_dim": 192, "swa_v_head_dim": 128,
        },
        ("--tp=2", "--page-size=32"),
        ("--pp-size=2", "--page-size=1"),
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        GQA,
        ("--page-size=8", "--kv-cache-dtype=fp4_mx_block16"),
        ("--tp=2", "--page-size=32", "--kv-cache-dtype=fp4_mx_block16"),
    ),
    "qwen4_exp_text": Family(
        "Qwen4ExpForConditionalGeneration",
        GQA | {
            "layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2,
            "linear_num_value_heads": 4, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128,
            "indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [1, 3],
        },
        ("--page-size=64", NO_PREFIX_CACHE),
        ("--tp=2", "--page-size=16"),
        ((2, 128), (2, 128), (4, 128)),
    ),
    "minimax_m3": Family(
        "MiniMaxM3SparseForCausalLM",
        GQA | {
            "model_type": "minimax_m2",
            "sparse_attention_config": {
                "sparse_attention_freq": [0, 1, 1, 1], "sparse_disable_index_value": [0, 1, 1, 1],
                "sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 16,
            },
        },
        ("--tp=2", "--page-size=128"),
        ("--pp-size=2", "--page-size=128"),
    ),
    "falcon_h1": Family(
        "FalconH1ForCausalLM",
        GQA | {
            "mamba_d_ssm": 256, "mamba_n_heads": 4, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 16,
        },
        ("--tp=2", NO_PREFIX_CACHE),
        ("--page-size=16",),
        ((4, 64), (1, 16), (1, 16)),
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        GQA | {"layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3},
        (NO_PREFIX_CACHE,),
        ("--tp=2",),
        ((256, 1),),
    ),
    "inkling_model": Family(
        "InklingForConditionalGeneration",
        GQA | {"local_layer_ids": [0, 2], "sliding_window_size": 128, "swa_num_key_value_heads": 4, "use_sconv": True},
        ("--page-size=128", "--kv-cache-dtype=mxfp8", NO_PREFIX_CACHE),
        ("--page-size=128", "--kv-cache-dtype=mxfp8"),
    ),
}  # fmt: skip
