"""What a forward pass would leave in vllm-ascend's caches, written and checked where its kernels would look.

Every byte depends on the layer, the part, the head and the token, and on no layout.
"""

import zlib
from typing import NamedTuple

import torch


class Rank(NamedTuple):
    tp: int
    tp_rank: int
    dcp: int = 1
    dcp_rank: int = 0
    interleave: int = 1


def truth(name, *shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator)


def attention(name, tensors, heads, heads_first, rank, table, block_size, tokens):
    """For each part: a view of bytes, the index of this rank's share of `tokens` in it, and what belongs there."""
    at = torch.tensor(tokens, dtype=torch.int64)
    at = at[at // rank.interleave % rank.dcp == rank.dcp_rank]
    local = at // (rank.interleave * rank.dcp) * rank.interleave + at % rank.interleave
    slots = torch.tensor(table)[local // block_size] * block_size + local % block_size
    for number, tensor in enumerate(tensors):
        view = (tensor.transpose(1, 2) if heads_first else tensor).view(torch.uint8)
        _, kernel_block, own_heads, size = view.shape
        first = rank.tp_rank * heads // rank.tp
        values = truth(f"{name} {number}", 1024, heads, size)[at, first : first + own_heads]
        yield view, (slots // kernel_block, slots % kernel_block), values


def gated_delta_net(name, tensors, channels, rank, block, tokens):
    """The same for the state after `tokens` tokens. `channels` counts the query's, key's and value's on all ranks."""
    conv, temporal = tensors
    whole = truth(f"{name} conv {tokens}", conv.shape[1], sum(channels), conv.element_size())
    mine = torch.cat([part.chunk(rank.tp, 1)[rank.tp_rank] for part in whole.split(channels, 1)], 1)
    yield conv.view(torch.uint8), block, mine.flatten(1)
    view = temporal.view(torch.uint8)
    whole = truth(f"{name} temporal {tokens}", view.shape[1] * rank.tp, *view.shape[2:])
    yield view, block, whole.chunk(rank.tp)[rank.tp_rank]


def write(cells):
    for view, index, values in cells:
        view[index] = values


def holds(cells):
    return all(torch.equal(view[index], values) for view, index, values in cells)
