"""Tiny random checkpoints and prompts."""

import json
import random

VOCABULARY = 2048
# Weights as small as the default would make the next token depend on the last one alone, and not on the cache.
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.1}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 4096, "tie_word_embeddings": False}


def _save(folder, kind, seed, sizes, **spelled_out):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **_SIZES | sizes)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | spelled_out))
    return folder


def moe(folder, seed=0):
    """Three layers of 2 KV heads and 8 experts."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    attention = {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 64}
    return _save(folder, "qwen3_moe", seed, attention | experts, num_experts=8)


def mla(folder):
    """Two dense layers of DeepSeek-V3's attention."""
    latent = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
    # On a CPU, SGLang has this model's rotary embedding only with YaRN.
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 2048}
    attention = {"num_hidden_layers": 2, "num_key_value_heads": 4, "rope_parameters": yarn}
    return _save(folder, "deepseek_v3", 0, attention | latent)


def windows(folder):
    """Gemma 3, with a window of 24 tokens in three of its four layers."""
    attention = {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 24}
    types = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    return _save(folder, "gemma3_text", 0, attention | {"layer_types": types})


def one_head(folder):
    """One KV head. With tp 2 on a CPU, SGLang pads it with a second whose weights are zero."""
    return _save(folder, "qwen3", 0, {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 64})


def wide(folder):
    """48 KiB of cache for each token, and little else to compute, so that a transfer shows beside a CPU's prefill."""
    attention = {"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    return _save(folder, "qwen3", 0, attention)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCABULARY), k=length)
