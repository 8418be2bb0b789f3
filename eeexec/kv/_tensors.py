"""The addresses behind tensors."""

from collections.abc import Mapping

import torch

from eeplan import PlanError, kv


def extents_of(caches: object) -> list[kv.Extent]:
    """The span of each tensor in nested dicts, lists and tuples, for `kv.plan_regions`. Other values are skipped."""
    if isinstance(caches, torch.Tensor):
        storage = caches.untyped_storage().data_ptr()
        return [kv.Extent.of_view(storage, caches.data_ptr(), caches.shape, caches.stride(), caches.element_size())]
    if isinstance(caches, Mapping):
        caches = list(caches.values())
    return [extent for item in caches for extent in extents_of(item)] if isinstance(caches, list | tuple) else []


def align(tensor: torch.Tensor, alignment: int) -> torch.Tensor:
    """The tail of a flat `tensor` that starts on a multiple of `alignment` bytes. Allocate that many to spare."""
    skip, odd = divmod(kv.align_up(tensor.data_ptr(), alignment) - tensor.data_ptr(), tensor.element_size())
    if tensor.stride() != (1,) or odd or skip > len(tensor):
        raise PlanError(
            f"no element of a {tensor.dtype} tensor of shape {tuple(tensor.shape)} starts at alignment={alignment}",
            f"pass a flat, contiguous tensor with {alignment} bytes to spare",
        )
    return tensor[skip:]
