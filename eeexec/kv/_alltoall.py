"""Regrouping heads among prefill ranks, for connectors that send whole decode heads from one rank."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from eeexec.devices._work import finish
from eeexec.errors import PeerError
from eeexec.groups import Group
from eeplan import PlanError
from eeplan._values import seconds


def gather_heads(tensor: torch.Tensor, group: Group | dist.ProcessGroup, *, timeout: float = 60.0) -> torch.Tensor:
    """Trade tokens for heads: `[tokens, heads, ...]` on each of n ranks becomes `[tokens / n, n * heads, ...]`.

    Rank r ends with the r-th slice of the tokens, and every rank's heads for them in rank order.
    Call it once for keys and once for values.
    """
    ranks = group.process_group if isinstance(group, Group) else group
    size = ranks.size()
    if tensor.dim() < 2 or len(tensor) % size:
        raise PlanError(
            f"a tensor of shape {tuple(tensor.shape)} cannot be dealt to {size} ranks",
            f"pass [tokens, heads, ...] with the tokens padded to a multiple of {size}",
        )
    if size == 1:
        return tensor
    tensor = tensor.contiguous()
    received = torch.empty_like(tensor)
    options = dist.AllToAllOptions()
    options.timeout = timedelta(seconds=seconds("timeout", timeout))
    try:
        finish(ranks.alltoall_base(received, tensor, [], [], options), tensor.device, time.monotonic() + timeout)
    except RuntimeError as error:
        raise PeerError(f"the all-to-all among {size} prefill ranks failed: {error}") from error
    if isinstance(group, Group) and not group.alive:  # An aborted collective raises nothing, and leaves garbage.
        raise PeerError(f"group {group.name!r} was destroyed during an all-to-all")
    return torch.unflatten(received, 0, (size, len(tensor) // size)).transpose(0, 1).flatten(1, 2).contiguous()
