"""Tiny random checkpoints with the kinds of cache that SmolLM2 lacks."""

import base64
import io
import os

from tests.sglang.models import VOCABULARY, _save

_ATTENTION = {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64}


def gpt_oss(folder):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return _save(folder, "gpt_oss", 0, _ATTENTION | experts | {"sliding_window": 128})


def mamba2(folder):
    """Granite's hybrid. With one group, B and C are replicated over tp."""
    state = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_n_groups": 1, "mamba_chunk_size": 512}
    layers = {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 128}
    return _save(folder, "granitemoehybrid", 0, {"num_hidden_layers": 4, "num_key_value_heads": 2} | state | layers)


def delta_net(folder):
    state = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    state |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_experts": 4, "num_experts_per_tok": 2}
    layers |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    return _save(folder, "qwen3_next", 0, _ATTENTION | state | layers)


def gemma4(folder):
    """Its full layers have one wide head, its windows two narrow ones, and its last two layers own no cache."""
    full = {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    inputs = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16, "sliding_window": 32}
    return _save(folder, "gemma4_text", 0, _ATTENTION | full | layers | inputs)


def falcon_h1(folder):
    """Attention and Mamba 2 in each layer."""
    state = {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_n_groups": 2}
    return _save(folder, "falcon_h1", 0, _ATTENTION | state | {"num_hidden_layers": 2, "mamba_chunk_size": 512})


def lfm2(folder):
    """Layers with a convolution alone."""
    layers = {"num_hidden_layers": 4, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"] * 2}
    return _save(folder, "lfm2", 0, layers | {"tie_word_embeddings": True, "conv_dim": 128, "block_dim": 128})


def llava(folder):
    """An image takes 16 tokens."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["EEPLAN_VLLM_MODEL"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=8),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=len(tokenizer), initializer_range=0.1),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    path = folder / "model.safetensors"  # vLLM wants the names that published checkpoints have.
    save_file(
        {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in load_file(path).items()}, path
    )
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    template = "{% for c in messages[0]['content'] %}{{ c['text'] if c['type'] == 'text' else '<image>' }}{% endfor %}"
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, tokenizer, chat_template=template, **options).save_pretrained(folder)
    return folder


def picture(colour):
    from PIL import Image

    Image.new("RGB", (32, 32), colour).save(png := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }
