"""What an attention cache's pages hold. That is up to the back end, whatever the tensor's shape says.

A misread page gives garbage tokens, so only known formats are accepted.
"""

from typing import Any, NamedTuple

import torch

from eeexec.frameworks._interface import unknown
from eeexec.frameworks.vllm._versions import LayerCache
from eeplan import Part

# Back ends whose pages are what they seem: [block, head, token, cell].
PLAIN = (
    "FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV",
    "ROCM_AITER_UNIFIED_ATTN", "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA",
    "FLASHINFER_MLA_SPARSE", "FLASHMLA", "FLASHMLA_SPARSE", "TRITON_MLA",
)  # fmt: skip
_FP8_MLA_CELL = 656  # The one packed cell that keeps a token's values and scales together.


class Cells(NamedTuple):
    """A cache, or the share of one that has the same heads: the `parts` of a cell, and the tensors that hold them."""

    heads: int  # on all ranks together
    parts: tuple[Part, ...]
    views: tuple[torch.Tensor, ...]  # each [block, token, head, ...]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def one_tensor(name: str, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4:
        raise unknown("vllm", f"the cache of {name} is not one [block, head, token, cell] tensor")
    return tensor


def total_heads(config: Any, cache: LayerCache) -> int:
    """An attention cache's heads on all ranks together."""
    spec, parallel = cache.spec, config.parallel_config
    if parallel.decode_context_parallel_size > 1 and not spec.dcp_sharded:
        raise unknown("vllm", f"{cache.name} is left out of decode context parallelism")
    shards = parallel.tensor_parallel_size
    if spec.num_kv_heads == 1:  # Some ranks may be replicas.
        shards = min(shards, spec.max_tp_shards or config.model_config.get_total_num_kv_heads())
    return int(spec.num_kv_heads * shards)


def attention_cells(config: Any, cache: LayerCache, given: Any) -> list[Cells]:
    heads = total_heads(config, cache)
    tensor = one_tensor(cache.name, given)
    views = page_views(cache.name, cache.spec, cache.module, tensor)
    return [Cells(heads, (Part("cell", tensor.shape[3], dtype_name(tensor.dtype)),), views)]


def page_views(name: str, spec: Any, module: Any, tensor: Any) -> tuple[torch.Tensor, ...]:
    backend, tokens = module.get_attn_backend().get_name(), tensor.shape[2]
    packed = spec.state_content_bytes not in (None, _FP8_MLA_CELL if backend == "FLASHMLA_SPARSE" else None)
    if packed or spec.num_head_slots is not None or spec.tokens_per_state != 1:
        raise unknown("vllm", f"{name} has packed or compressed {backend} pages; try another --kv-cache-dtype")
    if backend in PLAIN:
        return (tensor.transpose(1, 2),)
    if backend == "CPU_ATTN":  # A head's page is its keys as columns, then its values as rows.
        isa = getattr(module, "isa", None)
        if isa not in ("vec", "vec16") or tensor.element_size() == 1:
            raise unknown("vllm", f"{name} has {tensor.dtype} pages for {isa} kernels; on x86, use --dtype float32")
        keys, values = tensor.flatten(2).chunk(2, 2)
        return keys.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2), values.unflatten(2, (tokens, -1)).transpose(1, 2)
    if backend == "DEEPSEEK_V32_INDEXER" and tensor.shape[3] == 132 and not torch.version.hip:
        pages = tensor.view(len(tensor), -1).split([tokens * 128, tokens * 4], 1)  # All keys, then all scales.
        return tuple(part.unflatten(1, (tokens, 1, -1)) for part in pages)
    raise unknown("vllm", f"{name} has {backend} pages; use an --attention-backend such as FLASH_ATTN or TRITON_ATTN")
