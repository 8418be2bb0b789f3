"""A tiny config of each family that has a reader of its own. To test a new family, add its line."""

import torch
import transformers

COMMON = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MLA |= {"num_key_value_heads": 4}
INDEXER = {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 4}
DELTA = {"linear_num_heads": 4, "linear_head_dim": 8}
GEMMA = {"sliding_window": 8, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMA |= {"tie_word_embeddings": False}
INKLING = ROUTED | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8}
INKLING |= {"sliding_window_size": 8, "layer_types": ["hybrid_sliding", "hybrid"] * 2, "unpadded_vocab_size": 128}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"

FAMILIES = {
    "deepseek_v4": ROUTED | INDEXER | {
        "num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 8,
        "layer_types": ["sliding_attention", SPARSE, HEAVY, SPARSE], "compress_rates": {SPARSE: 4, HEAVY: 16},
        "index_topk": 2, "mlp_layer_types": ["moe"] * 4,
    },
    "bailing_hybrid": MOE | MLA | {"num_local_experts": 4, "n_group": 1, "topk_group": 1, "layer_group_size": 2},
    "dory": {"sliding_window": 8, "n_input_layers": 1, "n_output_layers": 0, "n_recurrent_loops": 3},
    "dots3_note_text": ROUTED | MLA | INDEXER | {
        "sliding_window": 8, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 32, "swa_head_dim": 16, "swa_qk_nope_head_dim": 12, "swa_v_head_dim": 8,
    },
    "falcon_h1": {
        "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8,
    },
    "gemma3n_text": GEMMA | {"laurel_rank": 4},
    "gemma4_text": GEMMA | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "glm5_next_text": ROUTED | MLA | INDEXER | DELTA | {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 8},
    "inkling_text": INKLING,
    "inkling2_loop_text": INKLING | {
        "n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2,
    },
    "kimi_linear": MOE | MLA | DELTA | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": MOE | {
        "num_experts": 4, "sliding_window": 8, "index_num_heads": 2, "kv_source_layers": [0, 1, 2, 1],
        "layer_types": ["sliding_attention", "indexed_attention"] * 2, "index_layers": [1],
    },
    "lfm2": {"full_attn_idxs": [1]},
    "lfm3": {"sliding_window": 8, "layer_types": ["conv", "full_attention", "conv", "sliding_attention"]},
    "longcat_flash": MLA | {
        "num_layers": 2, "head_dim": 8, "ffn_hidden_size": 32, "expert_ffn_hidden_size": 16, "n_routed_experts": 4,
        "zero_expert_num": 2, "moe_topk": 2,
    },
    "mimo_v2_flash": ROUTED | {"head_dim": 24, "v_head_dim": 16, "sliding_window": 8},
    "minimax": {"num_local_experts": 4, "block_size": 8},
    "minimax_m3_vl_text": INDEXER | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "dense_intermediate_size": 32, "shared_intermediate_size": 16,
        "rotary_dim": 8, "index_block_size": 2, "index_topk_blocks": 2,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
    },
    "mistral_large4_text": ROUTED | MLA | INDEXER | {"kv_source_layers": [0, 1, 1, 3]},
    "qwen4_exp_text": MOE | {
        "num_experts": 4, "shared_expert_intermediate_size": 16, "hc_lowrank": 8, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6, "indexer_n_heads": 2,
        "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 4,
        "ple_layer_ids": [2], "ngram_vocab_size_base": 100, "heads_per_ngram": 2, "split_ngram_parts": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 8,
        "use_mamba_kernels": False,
    },
    "zaya": {"num_experts": 4, "moe_intermediate_size": 16, "router_hidden_size": 8},
}  # fmt: skip


def network(family, **changes):
    """A random model whose every weight matters: those that start as 0 or 1 are stirred too."""
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    has_head = family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    torch.manual_seed(0)
    made = (transformers.AutoModelForCausalLM if has_head else transformers.AutoModel).from_config(config)
    with torch.no_grad():
        for weight in made.parameters():
            weight += torch.randn_like(weight) * 0.1
    return made.eval()
