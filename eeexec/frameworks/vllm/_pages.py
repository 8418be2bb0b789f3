"""What an attention cache's pages hold. That is up to the back end, whatever the tensor's shape says.

A misread page gives garbage tokens, so only known formats are accepted. Each is a function from vLLM's
`[block, head, position, cell]` tensor to `[block, position, head, ...]` views of the parts of a cell.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eeexec.frameworks._interface import unknown
from eeexec.frameworks.vllm._heads import check_dealing, total_heads
from eeexec.frameworks.vllm._versions import LayerCache
from eeplan import Part

Views = tuple[torch.Tensor, ...]

# Back ends whose pages are what they seem, unless their spec says that they are packed.
PLAIN = (
    # Keys and values
    "FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLASHINFER_TS", "FLEX_ATTENTION", "ROCM_AITER_UNIFIED_ATTN",
    "TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER",
    # MLA
    "AITER_TRITON_MLA", "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA",
    "KIMI_K3_KV_BALANCED_MLA", "ROCM_AITER_MLA", "TOKENSPEED_MLA", "TRITON_MLA",
    # Sparse MLA
    "DOTS3_NOTE_PADDED_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4", "FLASHINFER_MLA_SPARSE",
    "FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_MLA_SPARSE_SM120", "FLASHMLA_SPARSE",
    # One family's own
    "CompressorBackend", "HYV4_FLASH_INDEXPOOL_TAIL", "INKLING_SCONV_SWA", "QWEN4_EXP_QSA_INDEXER",
    "QWEN4_EXP_QSA_TRITON",
)  # fmt: skip
# The bytes of packed cells that keep a token's scales beside its values: 656 for fp8_ds_mla, or 528 without rope, and
# 352 for nvfp4_ds_mla.
_INLINE_SCALES = {
    "FLASHMLA_SPARSE": (656, 352),
    "FLASHINFER_MLA_SPARSE": (352,),
    "FLASHINFER_MLA_SPARSE_SM120": (656, 528),
}
# One head that every rank holds, though the spec does not say so.
_REPLICATED = ("HYV4_FLASH_INDEXPOOL_TAIL", "KPOOL_TAIL", "MINIMAX_M3_SPARSE_INDEXER", "QWEN4_EXP_QSA_INDEXER")


class Cells(NamedTuple):
    """A cache, or the share of one that has the same heads: the `parts` of a cell, and the tensors that hold them."""

    heads: int  # on all ranks together
    parts: tuple[Part, ...]
    views: Views  # each [block, token, head, ...]


class _BackendPages(NamedTuple):
    name: str
    backend: str
    spec: Any
    module: Any
    tensor: torch.Tensor

    @property
    def is_packed(self) -> bool:
        return self.spec.state_content_bytes is not None or self.spec.num_head_slots is not None

    def unreadable(self) -> Exception:
        cell = f"{self.tensor.shape[3]} x {self.tensor.dtype}"
        return unknown("vllm", f"{self.name} has packed {self.backend} pages of {cell}; try another --kv-cache-dtype")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def one_tensor(name: str, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4:
        raise unknown("vllm", f"the cache of {name} is not one [block, head, token, cell] tensor")
    return tensor


def attention_cells(config: Any, cache: LayerCache, given: Any) -> list[Cells]:
    tensor = one_tensor(cache.name, given)
    views = page_views(cache.name, cache.spec, cache.module, tensor)
    if cache.module.get_attn_backend().get_name() in _REPLICATED:
        check_dealing(config, cache)
        heads = 1
    else:
        heads = total_heads(config, cache)
    # The two sides must agree on what a cell holds, and a part's name is compared. Inkling pads its cells to a
    # power of two, and Inkling 2 fills them by tp.
    streams = getattr(cache.module, "stream_ranges", None)
    name = f"cell of {streams}" if streams else "cell"
    size = sum(view[0, 0, 0].numel() for view in views)
    return [Cells(heads, (Part(name, size, dtype_name(tensor.dtype)),), views)]


def page_views(name: str, spec: Any, module: Any, tensor: Any) -> Views:
    backend = module.get_attn_backend().get_name()
    read = FORMATS.get(backend)
    if read is None or (torch.version.hip and backend not in PLAIN):  # ROCm's kernels shuffle many of the others.
        raise unknown(
            "vllm", f"{name} has {backend} pages; use an --attention-backend such as FLASH_ATTN or TRITON_ATTN"
        )
    return read(_BackendPages(name, backend, spec, module, tensor))


def _plain(pages: _BackendPages) -> Views:
    if pages.is_packed and not _has_inline_scales(pages):
        raise pages.unreadable()
    return (pages.tensor.transpose(1, 2),)


def _has_inline_scales(pages: _BackendPages) -> bool:
    if pages.spec.num_head_slots is not None:
        return False
    if pages.backend == "TRITON_ATTN":
        return bool(pages.spec.kv_quant_mode.is_per_token_head)
    return pages.spec.state_content_bytes in _INLINE_SCALES.get(pages.backend, ())


def _cpu(pages: _BackendPages) -> Views:
    """A head's page is its keys as columns, then its values as rows."""
    tensor = pages.tensor
    isa = getattr(pages.module, "isa", None)
    if pages.is_packed:
        raise pages.unreadable()
    if isa not in ("vec", "vec16") or tensor.element_size() == 1:
        raise unknown("vllm", f"{pages.name} has {tensor.dtype} pages for {isa} kernels; on x86, use --dtype float32")
    tokens = tensor.shape[2]
    keys, values = tensor.flatten(2).chunk(2, 2)
    columns = torch.unflatten(keys, 2, (-1, tokens))
    rows = torch.unflatten(values, 2, (tokens, -1))
    return columns.permute(0, 3, 1, 2), rows.transpose(1, 2)


def _scales_after_values(pages: _BackendPages, scale_bytes: int) -> Views:
    """A page of one head that is all its positions' values, then all their scales."""
    blocks, _, positions, cell_bytes = pages.tensor.shape
    values = positions * (cell_bytes - scale_bytes)
    page = pages.tensor.view(blocks, -1)
    return tuple(torch.unflatten(part, 1, (positions, 1, -1)) for part in (page[:, :values], page[:, values:]))


def _deepseek_indexer(pages: _BackendPages) -> Views:
    """128 elements of FP8 or, in DeepSeek-V4, of MXFP4. Either way their scales take 4 bytes."""
    cells = (132, 68) if pages.backend == "DEEPSEEK_V4_INDEXER" else (132,)
    if pages.is_packed or pages.tensor.shape[3] not in cells:
        raise pages.unreadable()
    return _scales_after_values(pages, 4)


def _deepseek_v4(pages: _BackendPages) -> Views:
    if pages.tensor.dtype != torch.uint8:
        return _plain(pages)
    if pages.tensor.shape[3] != 584:
        raise pages.unreadable()
    return _scales_after_values(pages, 8)


def _flashinfer(pages: _BackendPages) -> Views:
    """An NVFP4 page is all its keys, their scales, all its values and theirs."""
    tensor = pages.tensor
    heads = pages.spec.num_kv_heads
    if pages.spec.num_head_slots is None:
        return _plain(pages)
    if not pages.spec.kv_quant_mode.is_nvfp4 or pages.spec.num_head_slots != 2 * heads:
        raise pages.unreadable()
    if getattr(pages.module.impl, "nvfp4_trtllm", True):
        raise unknown(
            "vllm",
            f"{pages.name} has NVFP4 pages for TensorRT-LLM's kernels, which mix the scales of neighbouring tokens; "
            "use --kv-cache-dtype fp8",
        )
    blocks, _, tokens, cell_bytes = tensor.shape
    is_heads_first = tensor.stride(1) > tensor.stride(2)
    page = (tensor if is_heads_first else tensor.transpose(1, 2)).view(blocks, -1)
    scale_bytes = cell_bytes // 9  # one for 16 elements, which take 8 bytes
    parts = torch.split(page, [heads * tokens * size for size in (cell_bytes - scale_bytes, scale_bytes) * 2], 1)
    if is_heads_first:
        return tuple(torch.unflatten(part, 1, (heads, tokens, -1)).transpose(1, 2) for part in parts)
    return tuple(torch.unflatten(part, 1, (tokens, heads, -1)) for part in parts)


def _key_and_gate(pages: _BackendPages) -> Views:
    """GLM5-Next's ring stores the two as if they were heads."""
    if pages.is_packed or pages.tensor.shape[1] != 2:
        raise pages.unreadable()
    return tuple(torch.split(pages.tensor.transpose(1, 2), 1, dim=2))


def _minimax_indexer(pages: _BackendPages) -> Views:
    if pages.tensor.dtype == torch.uint8:  # NVFP4
        raise pages.unreadable()
    return _plain(pages)


def _minimax_attention(pages: _BackendPages) -> Views:
    if pages.spec.kv_quant_mode.is_nvfp4:
        raise pages.unreadable()
    return _plain(pages)


FORMATS: dict[str, Callable[[_BackendPages], Views]] = {
    **dict.fromkeys(PLAIN, _plain),
    "CPU_ATTN": _cpu,
    "FLASHINFER": _flashinfer,
    **dict.fromkeys(("DEEPSEEK_V32_INDEXER", "DEEPSEEK_V4_INDEXER", "HYV4_FLASH_INDEXPOOL"), _deepseek_indexer),
    **dict.fromkeys(("DEEPSEEK_SPARSE_SWA", "FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4"), _deepseek_v4),
    "KPOOL_TAIL": _key_and_gate,
    **dict.fromkeys(("MINIMAX_M3_SPARSE", "CUTLASS_MSA", "TRITON_MSA"), _minimax_attention),
    "MINIMAX_M3_SPARSE_INDEXER": _minimax_indexer,
}
