"""Granite's forward pass over a batch of sequences, with greedy sampling."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from examples.engine.checkpoint import Checkpoint


@dataclass
class Sequence:
    """A request inside an engine. Its first `cached` tokens are in row `row` of the KV cache."""

    request: int
    tokens: list[int]
    limit: int
    row: int = -1
    cached: int = 0


class Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.config
        self.weights = checkpoint.dense()
        self.head_size = self.config.hidden_size // self.config.num_attention_heads

    def cache(self, rows: int, length: int, device: str = "cpu") -> torch.Tensor:
        """[row, layer, K or V, head, position, dim]"""
        shape = rows, self.config.num_hidden_layers, 2, self.config.num_key_value_heads, length, self.head_size
        return torch.zeros(shape, dtype=self.weights["norm.weight"].dtype, device=device)

    def forward(self, batch: list[Sequence], cache: torch.Tensor, moe: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Each sequence's last hidden state. A pass that fails can be run again: it rewrites the same cache."""
        config = self.config
        weights = self.weights
        tokens = torch.tensor([token for it in batch for token in it.tokens[it.cached :]], dtype=torch.long)
        positions = torch.tensor([at for it in batch for at in range(it.cached, len(it.tokens))])
        angles = positions[:, None, None] / config.rope_theta ** (torch.arange(0, self.head_size, 2) / self.head_size)
        x = weights["embed_tokens.weight"][tokens] * config.embedding_multiplier
        lengths = [len(it.tokens) - it.cached for it in batch]
        for layer in range(config.num_hidden_layers):
            name = f"layers.{layer}"
            normed = self._norm(x, f"{name}.input_layernorm")
            q, k, v = (
                F.linear(normed, weights[f"{name}.self_attn.{part}_proj.weight"]).unflatten(1, (-1, self.head_size))
                for part in "qkv"
            )
            parts = (tensor.split(lengths) for tensor in (_rotate(q, angles), _rotate(k, angles), v))
            mixed = [
                self._attend(cache[it.row, layer], it.cached, *qkv) for it, *qkv in zip(batch, *parts, strict=True)
            ]
            update = F.linear(torch.cat([x[:0], *mixed]), weights[f"{name}.self_attn.o_proj.weight"])
            x = x + update * config.residual_multiplier
            router = weights[f"{name}.block_sparse_moe.router.layer.weight"]
            x = x + moe(layer, self._norm(x, f"{name}.post_attention_layernorm"), router) * config.residual_multiplier
        return x[torch.tensor(lengths, dtype=torch.long).cumsum(0) - 1]

    def sample(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(self._norm(hidden, "norm"), self.weights["embed_tokens.weight"]).argmax(1)

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        normed = F.rms_norm(x.float(), x.shape[1:], eps=self.config.rms_norm_eps)
        return normed.to(x.dtype) * self.weights[f"{name}.weight"]

    def _attend(
        self, cache: torch.Tensor, start: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        end = start + len(q)
        cache[:, :, start:end] = torch.stack([k, v]).transpose(1, 2)
        keys, values = cache[:, None, :, :end].float()
        causal = torch.ones(len(q), end, dtype=torch.bool).tril(start)
        mixed = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None].float(),
            keys,
            values,
            causal,
            scale=self.config.attention_multiplier,
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1).flatten(1).to(q.dtype)


def _rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    low, high = x.float().chunk(2, -1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
