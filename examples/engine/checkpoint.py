"""A Granite MoE checkpoint, read one tensor or one expert at a time."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from eeplan import PlanError

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_EXPERT_PARTS = ("input_linear", "output_linear")


class Checkpoint:
    def __init__(self, folder: str) -> None:
        self.config = SimpleNamespace(**json.loads(Path(folder, "config.json").read_text()))
        if (kind := getattr(self.config, "model_type", None)) != "granitemoe":
            raise PlanError(f"model={folder!r} is of type {kind!r}; use a 'granitemoe', such as {GRANITE}")
        self._file = safe_open(Path(folder, "model.safetensors"), "pt")

    def dense(self) -> dict[str, torch.Tensor]:
        """All but the experts. Every rank holds these."""
        names = [name for name in self._file.offset_keys() if not any(part in name for part in _EXPERT_PARTS)]
        return {name.removeprefix("model."): self._file.get_tensor(name).clone() for name in names}

    def expert(self, layer: int, expert: int) -> tuple[torch.Tensor, ...]:
        names = (f"model.layers.{layer}.block_sparse_moe.{part}.weight" for part in _EXPERT_PARTS)
        return tuple(self._file.get_slice(name)[expert].clone() for name in names)


def write_tiny(folder: str) -> str:
    """Write a random float32 model of the same architecture: 2 layers of 8 experts, top 2."""
    config = {
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_size": 32,
        "intermediate_size": 16,
        "vocab_size": 64,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    }
    layer = {
        "self_attn.q_proj": (32, 32),
        "self_attn.k_proj": (16, 32),
        "self_attn.v_proj": (16, 32),
        "self_attn.o_proj": (32, 32),
        "input_layernorm": (32,),
        "post_attention_layernorm": (32,),
        "block_sparse_moe.router.layer": (8, 32),
        "block_sparse_moe.input_linear": (8, 32, 32),
        "block_sparse_moe.output_linear": (8, 32, 16),
    }
    shapes = {"embed_tokens": (64, 32), "norm": (32,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    random = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        mean = 1.0 if name.endswith("norm") else 0.0
        weights[f"model.{name}.weight"] = torch.randn(shape, generator=random) * 0.25 + mean
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    return folder
