"""A framework's tensors, whatever their shapes and strides, as `[block, token, head, byte]` views."""

import math
from collections.abc import Iterator, Sequence

import torch

from eeplan import CacheGroup, PlanError
from eeplan._values import whole
from eeplan.layout import Shard


def _as_bytes(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """`[block, token, head, byte]` views. A cell that is not contiguous gives one for each of its rows."""
    if tensor[0, 0, 0].is_contiguous():
        item = tensor.element_size()
        shape = *tensor.shape[:3], math.prod(tensor.shape[3:]) * item
        strides = [*(n * item for n in tensor.stride()[:3]), 1]
        for axis in (2, 1, 0):  # An axis of length 1 may have any stride; give it the one that lets pieces join.
            if shape[axis] == 1:
                strides[axis] = shape[axis + 1] * strides[axis + 1]
        view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        yield view.set_(tensor.untyped_storage(), tensor.storage_offset() * item, shape, strides)
    else:
        for row in tensor.unbind(3):
            yield from _as_bytes(row)


def byte_views(where: str, group: CacheGroup, shard: Shard, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One layer's tensors, checked against the model, in the order of its cell."""
    heads = len(shard.heads)
    block_size = shard.share.block_size
    views: list[torch.Tensor] = []
    for given in tensors:
        tensor = given.unsqueeze(2) if given.dim() == 3 and heads == 1 else given
        has_blocks_of_tokens = tensor.dim() >= 3 and tensor.numel() > 0 and block_size % tensor.shape[1] == 0
        if not has_blocks_of_tokens or tensor.shape[2] != heads:
            raise PlanError(
                f"{where} has shape {tuple(given.shape)}",
                f"view it as [blocks, {block_size} tokens or a divisor of that, {heads} heads, ...], for instance "
                "with .transpose(1, 2)",
            )
        dtypes = {part.dtype for part in group.parts}
        if tensor.dtype != torch.uint8 and str(tensor.dtype).removeprefix("torch.") not in dtypes:
            raise PlanError(
                f"{where} is {tensor.dtype}, but the model caches {' and '.join(sorted(dtypes))}",
                "pass dtype= to the Model",
            )
        views += _as_bytes(tensor)
    if (found := sum(view.shape[3] for view in views)) != group.cell_bytes:
        parts = ", ".join(f"{part.name} ({part.size} x {part.dtype})" for part in group.parts)
        raise PlanError(
            f"{where} has {found} bytes for each token and head, not {group.cell_bytes}", f"pass tensors for {parts}"
        )
    return views


def split_conv(conv: torch.Tensor, channels: Sequence[int], heads: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """Views of a rank's convolution state `[block, channel, past]`, one for each part, shaped for `Cache`.

    `channels` and `heads` count each part on this rank, in the tensor's order: query, key and value for a
    gated delta net; x, B and C for Mamba 2. Pass a `[block, past, channel]` tensor transposed. The views keep
    the order of memory, so both sides must store the same way round.
    """
    pairs = [(whole("channels", c, 1), whole("heads", h, 1)) for c, h in zip(channels, heads, strict=False)]
    fills_the_tensor = conv.dim() == 3 and sum(channels) == conv.shape[1]
    has_whole_heads = len(channels) == len(heads) and all(c % h == 0 for c, h in pairs)
    if not (fills_the_tensor and has_whole_heads):
        raise PlanError(
            f"channels={channels} and heads={heads} do not split a tensor of shape {tuple(conv.shape)}",
            "give counts that add up to its axis 1, each a multiple of its heads",
            field="channels",
        )
    views = [
        torch.unflatten(part, 1, (h, -1)).unsqueeze(1)
        for part, h in zip(torch.split(conv, list(channels), 1), heads, strict=True)
    ]
    return tuple(view.transpose(3, 4) if conv.stride(1) < conv.stride(2) else view for view in views)
