"""What vllm-ascend's caches hold, for the vLLM connector.

Its runner gives a layer a tuple of tensors, one for each part of a cell, in the kernels' blocks of 128 tokens. Their
shapes do not tell the format: an NZ page has the shape of a plain one, and most back ends are named "CUSTOM". So a
format is known by the class that writes it, and by that class's flags.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from eeexec.frameworks._interface import reading, unknown
from eeexec.frameworks.vllm._heads import total_heads
from eeexec.frameworks.vllm._pages import Cells, dtype_name
from eeexec.frameworks.vllm._states import state_cells
from eeexec.frameworks.vllm._versions import LayerCache
from eeplan import Part, PlanError

_ASCEND = "vllm-ascend"


class _AscendPageFormat(NamedTuple):
    parts: tuple[str, ...]  # The last may be absent.
    heads_first_flag: str = ""  # the writer's flag for [block, head, token, size]
    refused_flags: tuple[str, ...] = ()  # of the writer
    refused_spec_flags: tuple[str, ...] = ()


_KEYS_AND_VALUES = _AscendPageFormat(("key", "value"), heads_first_flag="use_bnsd_kv_cache")
_MLA = _AscendPageFormat(("latent", "rope"), refused_flags=("enable_kv_nz", "fa_quant_layer", "use_flashmla"))
# With C8, a token's latent, rope and scales are one packed row, and so one part.
_SPARSE_MLA = _AscendPageFormat(
    ("latent", "rope"), refused_spec_flags=("cache_sparse_sfa_turboquant", "cache_sparse_sfa_hif8", "store_on_host")
)
_INDEXER = _AscendPageFormat(("key", "scale"), refused_spec_flags=("cache_sparse_li_c4",))

# By the writer's exact class, below `vllm_ascend.attention`. Subclasses such as C8's write NZ pages.
_FORMATS: Mapping[str, _AscendPageFormat] = {
    "attention_v1.AscendAttentionBackendImpl": _KEYS_AND_VALUES,
    "fa_v1.AscendFlashAttentionImpl": _KEYS_AND_VALUES,
    "fa3_v1.AscendFAImpl": _KEYS_AND_VALUES,
    "flash_attention_v3.AscendFlashAttentionImpl": _AscendPageFormat(
        ("key", "value"), heads_first_flag="use_hnd_kv_cache"
    ),
    "mla_v1.AscendMLAImpl": _MLA,
    "context_parallel.mla_cp.AscendMlaDCPImpl": _MLA,
    "sfa_v1.AscendSFAImpl": _SPARSE_MLA,
    "context_parallel.sfa_cp.AscendSFADCPImpl": _SPARSE_MLA,
    "indexer.AscendSFAIndexerBackend": _INDEXER,
}


def is_ascends(cache: LayerCache, given: Any) -> bool:
    """Its states may keep vLLM's back end, but never come as one tensor."""
    if cache.kind == "state":
        return isinstance(given, tuple | list)
    return str(getattr(cache.module.get_attn_backend(), "__module__", "")).startswith("vllm_ascend.")


@reading(_ASCEND)
def cells(config: Any, cache: LayerCache, given: Any) -> list[Cells]:
    if cache.kind != "state":
        return [_attention_cells(config, cache, given)]
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise PlanError(
            f"{cache.name} has a recurrent state, which vllm-ascend may split among pcp ranks in a way that eeplan "
            "does not know",
            "use --prefill-context-parallel-size 1",
        )
    return state_cells(config, cache, given)


def _attention_cells(config: Any, cache: LayerCache, given: Any) -> Cells:
    impl = getattr(cache.module, "impl", None)
    writer = cache.module.get_attn_backend() if impl is None else type(impl)  # An indexer's back end writes.
    page_format = _FORMATS.get(f"{writer.__module__}.{writer.__name__}".removeprefix("vllm_ascend.attention."))
    if page_format is None:
        raise unknown(_ASCEND, f"{cache.name} has the pages of {writer.__name__}, which may be NZ, packed or offloaded")
    _check_plain(cache, impl, page_format)
    if page_format is _INDEXER:
        _check_indexer_is_sharded_alike(cache)

    tensors = given if isinstance(given, tuple | list) else ()
    is_paged = all(isinstance(tensor, torch.Tensor) and tensor.dim() == 4 for tensor in tensors)
    if not (is_paged and 0 < len(tensors) <= len(page_format.parts)):
        wanted = " and ".join(page_format.parts)
        raise unknown(_ASCEND, f"the cache of {cache.name} is not a tuple of 4-dimensional tensors for {wanted}")
    if page_format.heads_first_flag and getattr(impl, page_format.heads_first_flag):
        tensors = [tensor.transpose(1, 2) for tensor in tensors]
    views = {name: tensor for name, tensor in zip(page_format.parts, tensors, strict=False) if tensor.shape[3]}
    parts = tuple(Part(name, view.shape[3], dtype_name(view.dtype)) for name, view in views.items())
    return Cells(total_heads(config, cache), parts, tuple(views.values()))


def _check_plain(cache: LayerCache, impl: Any, page_format: _AscendPageFormat) -> None:
    """A flag that is gone raises too: its pages could not be told from plain ones."""
    spec = cache.spec
    flags = [flag for flag in page_format.refused_flags if getattr(impl, flag)]
    flags += [flag for flag in page_format.refused_spec_flags if getattr(spec, flag)]
    if spec.tokens_per_state != 1:
        flags.append(f"tokens_per_state={spec.tokens_per_state}")
    if flags:
        raise PlanError(
            f"{cache.name} has {', '.join(flags)}, whose pages eeplan cannot read",
            "turn that off, or use one of vllm-ascend's own connectors",
        )


def _check_indexer_is_sharded_alike(cache: LayerCache) -> None:
    if cache.spec.sfa_dcp_replicated_indexer_size != 1 or cache.spec.indexer_cp_size != 1:
        raise PlanError(
            f"{cache.name} is an indexer that deals out its tokens unlike the attention cache beside it",
            "use --decode-context-parallel-size 1, or one of vllm-ascend's own connectors",
        )
