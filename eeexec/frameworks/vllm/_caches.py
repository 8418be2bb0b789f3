"""vLLM's cache specs and tensors as a `Model`, a `Layout` and a `Cache`.

The model is read from the caches that vLLM really made, not from a config: each is one of our layers, so
draft layers and indexers need no case of their own. What a page holds is up to the attention back end,
whatever the tensor's shape says, and a misread page gives garbage tokens. So only known ones are accepted.
"""

import hashlib
import itertools
import re
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import need, unknown
from eeexec.frameworks.vllm._messages import Instance
from eeexec.kv import Cache
from eeplan import CacheGroup, Layout, Model, Part, PlanError
from eeplan.model._model import Kind

_KINDS: dict[str, Kind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowSpec": "sliding",
    "MambaSpec": "state",
}
# Back ends whose pages are what they seem: [block, head, token, cell].
_PLAIN = (
    "FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_ATTN_DIFFKV",
    "ROCM_AITER_UNIFIED_ATTN", "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA",
    "FLASHINFER_MLA_SPARSE", "FLASHMLA", "FLASHMLA_SPARSE", "TRITON_MLA",
)  # fmt: skip
_FP8_MLA_CELL = 656  # The one packed cell that keeps a token's values and scales together.


class _Shape(NamedTuple):
    """What caches must share to be one `CacheGroup`."""

    table: int
    scratch: int
    kind: Kind
    window: int
    block_size: int
    heads: int
    part: Part


def _group(axis: str) -> Any:
    return need("vllm", f"vllm.distributed.parallel_state:get_{axis}_group")()


def gather(value: Any, *axes: str) -> list[Any]:
    """Every rank's `value` along vLLM's process groups, innermost axis first."""
    values = [value]
    for group in map(_group, axes):
        if group.world_size > 1:
            lists: list[Any] = [None] * group.world_size
            dist.all_gather_object(lists, values, group=group.cpu_group)
            values = [value for each in lists for value in each]
    return values


def _pages(name: str, spec: Any, layer: Any, tensor: Any) -> tuple[torch.Tensor, ...]:
    """Views `[block, token, head, ...]` that make up an attention layer's cell."""
    backend, tokens = layer.get_attn_backend().get_name(), tensor.shape[2]
    packed = spec.state_content_bytes not in (None, _FP8_MLA_CELL if backend == "FLASHMLA_SPARSE" else None)
    if packed or spec.num_head_slots is not None or spec.tokens_per_state != 1:
        raise unknown("vllm", f"{name} has packed or compressed {backend} pages; try another --kv-cache-dtype")
    if backend in _PLAIN:
        return (tensor.transpose(1, 2),)
    if backend == "CPU_ATTN":  # A head's page is its keys as columns, then its values as rows.
        isa = getattr(layer, "isa", None)
        if isa not in ("vec", "vec16") or tensor.element_size() == 1:
            raise unknown("vllm", f"{name} has {tensor.dtype} pages for {isa} kernels; on x86, use --dtype float32")
        keys, values = tensor.flatten(2).chunk(2, 2)
        return keys.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2), values.unflatten(2, (tokens, -1)).transpose(1, 2)
    if backend == "DEEPSEEK_V32_INDEXER" and tensor.shape[3] == 132 and not torch.version.hip:
        pages = tensor.view(len(tensor), -1).split([tokens * 128, tokens * 4], 1)  # All keys, then all scales.
        return tuple(part.unflatten(1, (tokens, 1, -1)) for part in pages)
    raise unknown("vllm", f"{name} has {backend} pages; use an --attention-backend such as FLASH_ATTN or TRITON_ATTN")


def _read(config: Any, table: int, name: str, spec: Any, tensor: Any) -> tuple[_Shape, tuple[torch.Tensor, ...]]:
    tp, dcp = config.parallel_config.tensor_parallel_size, config.parallel_config.decode_context_parallel_size
    if (kind := _KINDS.get(type(spec).__name__)) is None:
        hint = "; try --disable-hybrid-kv-cache-manager" * (type(spec).__name__ == "ChunkedLocalAttentionSpec")
        raise unknown("vllm", f"{name} has a {type(spec).__name__}, not one of {', '.join(_KINDS)}{hint}")
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4:
        raise unknown("vllm", f"the cache of {name} is not one [block, head, token, cell] tensor")
    if kind == "state":  # Each rank's state is one opaque head, so both sides need the same tp.
        part = Part(f"{spec.shapes} {spec.dtypes}", tensor.shape[3] * tensor.element_size(), "uint8")
        return _Shape(table, spec.num_speculative_blocks, kind, 0, 1, tp, part), (tensor.view(torch.uint8),)
    if dcp > 1 and not spec.dcp_sharded:
        raise unknown("vllm", f"{name} is left out of decode context parallelism")
    if kind == "sliding" and config.kv_transfer_config.is_kv_consumer and config.cache_config.enable_prefix_caching:
        raise PlanError(
            f"{name} fetches only its sliding window, and vLLM would cache the part-filled first block as a whole one; "
            "give decode --no-enable-prefix-caching, or both sides --disable-hybrid-kv-cache-manager"
        )
    pages = _pages(name, spec, config.compilation_config.static_forward_context[name], tensor)
    shards = tp if spec.num_kv_heads > 1 else spec.max_tp_shards or config.model_config.get_total_num_kv_heads()
    window = spec.sliding_window - 1 + spec.extra_retained_tokens if kind == "sliding" else 0
    part = Part("cell", tensor.shape[3], str(tensor.dtype).removeprefix("torch."))
    return _Shape(table, 0, kind, window, spec.block_size, spec.num_kv_heads * min(tp, shards), part), pages


def _layout(parallel: Any, block_sizes: dict[str, int], layer_split: tuple[int, ...]) -> Layout:
    return Layout(
        tp=parallel.tensor_parallel_size,
        pp=parallel.pipeline_parallel_size,
        pcp=parallel.prefill_context_parallel_size,
        dcp=parallel.decode_context_parallel_size,
        block_size=block_sizes if len(block_sizes) > 1 else next(iter(block_sizes.values())),
        interleave=parallel.cp_kv_cache_interleave_size if parallel.decode_context_parallel_size > 1 else None,
        layer_split=layer_split,
        convention="vllm",
    )


def translate(config: Any, cache_config: Any, tensors: dict[str, Any]) -> tuple[Instance, Cache, str]:
    """This engine, this rank's cache, and a name for all else that two engines must agree on. A collective."""
    found, pages = [], {}
    for table, group in enumerate(cache_config.kv_cache_groups):
        if group.host_resident or not group.enable_kv_transfer:
            raise unknown("vllm", f"cache group {table} is on the host or closed to transfers")
        for name in group.layer_names:
            spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
            shape, pages[name] = _read(config, table, name, spec, tensors.get(name))
            order = getattr(spec, "is_draft", False), list(map(int, re.findall(r"\d+", name)))
            found.append((order, name, shape))
    stages = gather([(name, shape) for _, name, shape in sorted(found)], "pp")
    numbers: dict[str, int] = {}
    members: dict[_Shape, list[str]] = {}
    for number, (name, shape) in enumerate(itertools.chain(*stages)):
        numbers[name] = number
        members.setdefault(shape, []).append(name)
    groups = [
        CacheGroup(names[0], map(numbers.get, names), shape.heads, [shape.part], kind=shape.kind, window=shape.window)
        for shape, names in members.items()
    ]
    model = Model(len(numbers), groups, name=config.model_config.served_model_name)
    block_sizes = {names[0]: shape.block_size for shape, names in members.items()}
    layout = _layout(config.parallel_config, block_sizes, tuple(map(len, stages)))
    rank = 0
    for axis in map(_group, ("pp", "pcp", "tp")):
        rank = rank * axis.world_size + axis.rank_in_group
    me = Instance(model, layout, tuple((shape.table, shape.scratch) for shape in members))
    cache = Cache(model, layout, rank, {numbers[name]: views for name, views in pages.items()})
    caches = hashlib.sha256(repr((list(numbers), me.tables)).encode()).hexdigest()[:12]
    return me, cache, f"{model.name}, kv_cache_dtype {config.cache_config.cache_dtype}, caches {caches}"
