"""Recurrent layers for the toy engine, with the attributes and the state shapes of vLLM's classes of these names.

`elements(tp, rank)` numbers each element of a rank's page by its place in the whole model's state.
"""

from types import SimpleNamespace

import torch

PAST = 2


class Opaque:
    def shapes(self, tp):
        return ((8,),)

    def elements(self, tp, rank):
        return torch.full((8,), float(rank))


class ByHead:
    """The convolution state is `[channel, past]`. Every head has one channel, and one element of temporal state."""

    def shapes(self, tp):
        return (sum(max(1, heads // tp) for heads in self.conv_heads), PAST), (self.temporal_heads // tp, 1, 1)

    def elements(self, tp, rank):
        runs, first = [], 0
        for heads, width in (*((heads, PAST) for heads in self.conv_heads), (self.temporal_heads, 1)):
            mine = rank * heads // tp
            runs.append(first + torch.arange(mine * width, (mine + max(1, heads // tp)) * width))
            first += heads * width
        return torch.cat(runs).float()


class MambaMixer2(ByHead):
    num_heads, head_dim, ssm_state_size, norm = 4, 1, 1, SimpleNamespace(n_groups=1)
    conv_heads, temporal_heads = (4, 1, 1), 4


class QwenGatedDeltaNetAttention(ByHead):
    num_k_heads, num_v_heads, head_k_dim, head_v_dim = 2, 4, 1, 1
    conv_heads, temporal_heads = (2, 2, 4), 4


class KimiGatedDeltaNetAttention(ByHead):
    num_heads, head_dim = 4, 1
    conv_heads, temporal_heads = (4, 4, 4), 4


class ShortConv:
    conv_dim = 8

    def shapes(self, tp):
        return ((self.conv_dim // tp, PAST),)

    def elements(self, tp, rank):
        return torch.arange(self.conv_dim * PAST).chunk(tp)[rank].float()


STATES = {
    "state": Opaque(),
    "mamba2": MambaMixer2(),
    "delta": QwenGatedDeltaNetAttention(),
    "delta attention": KimiGatedDeltaNetAttention(),
    "short conv": ShortConv(),
}
