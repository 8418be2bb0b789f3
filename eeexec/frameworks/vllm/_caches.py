"""vLLM's caches as a `Model`, a `Layout` and a `Cache`.

The model is read from the caches that vLLM really made, not from a config: each is one of our layers, so
draft layers and indexers need no case of their own.
"""

import hashlib
import itertools
import re
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import need, unknown
from eeexec.frameworks.vllm._pages import Cells, attention_cells
from eeexec.frameworks.vllm._states import state_cells
from eeexec.frameworks.vllm._versions import LayerCache, is_draft, layer_cache
from eeexec.frameworks.vllm_ascend import _pages as ascend
from eeexec.kv import Cache
from eeplan import CacheGroup, Layout, Model, Part, PlanError
from eeplan._handoff._instance import GroupTable, Instance
from eeplan.layout import Convention
from eeplan.model._model import Kind


class _Shape(NamedTuple):
    """What caches must share to be one `CacheGroup`."""

    place: GroupTable
    kind: Kind
    window: int
    tokens_per_cell: int
    block_size: int
    heads: int
    parts: tuple[Part, ...]


class _Layer(NamedTuple):
    """What a pipeline stage tells the others of one cache. They sort in the model's order."""

    is_draft: bool
    numbers: tuple[int, ...]  # in its name
    name: str
    shapes: tuple[_Shape, ...]


def _process_group(axis: str) -> Any:
    return need("vllm", f"vllm.distributed.parallel_state:get_{axis}_group")()


def gather(value: Any, *axes: str) -> list[Any]:
    """Every rank's `value` along vLLM's process groups, innermost axis first."""
    values = [value]
    for group in map(_process_group, axes):
        if group.world_size > 1:
            lists: list[Any] = [None] * group.world_size
            dist.all_gather_object(lists, values, group=group.cpu_group)
            values = [value for each in lists for value in each]
    return values


def _rank() -> int:
    rank = 0
    for axis in map(_process_group, ("pp", "pcp", "tp")):
        rank = rank * axis.world_size + axis.rank_in_group
    return rank


def _cells(config: Any, cache: LayerCache, given: Any) -> list[Cells]:
    if ascend.is_ascends(cache, given):
        return ascend.cells(config, cache, given)
    if cache.kind == "state":
        return state_cells(config, cache, given)
    return attention_cells(config, cache, given)


def _shape(cache: LayerCache, cells: Cells) -> _Shape:
    return _Shape(
        place=GroupTable(cache.table, cache.scratch),
        kind=cache.kind,
        window=cache.window,
        tokens_per_cell=cache.tokens_per_cell,
        block_size=1 if cache.kind == "state" else cache.spec.block_size,
        heads=cells.heads,
        parts=cells.parts,
    )


def _cache_group(name: str, layers: list[int], shape: _Shape) -> CacheGroup:
    return CacheGroup(
        name,
        layers,
        shape.heads,
        shape.parts,
        kind=shape.kind,
        window=shape.window,
        tokens_per_cell=shape.tokens_per_cell,
    )


def _reads_anothers_cache(config: Any, name: str) -> bool:
    return bool(getattr(config.compilation_config.static_forward_context[name], "kv_sharing_target_layer_name", None))


def _deals_in_rank_order(parallel: Any) -> bool:
    """Whether a dcp group that spans pcp and tp counts pcp outermost, as since vLLM 0.35. Before, it counted tp."""
    if not 1 < parallel.prefill_context_parallel_size < parallel.decode_context_parallel_size:
        return False
    ranks = list(_process_group("dcp").ranks)
    return ranks == sorted(ranks)


def _layout(parallel: Any, block_sizes: dict[str, int], layer_split: tuple[int, ...]) -> Layout:
    dcp = parallel.decode_context_parallel_size
    convention: Convention = "vllm"
    if _deals_in_rank_order(parallel):  # The convention of that order takes pcp times dcp as the number of holders.
        dcp = parallel.tensor_parallel_size
        convention = "vllm-ascend"
    return Layout(
        tp=parallel.tensor_parallel_size,
        pp=parallel.pipeline_parallel_size,
        pcp=parallel.prefill_context_parallel_size,
        dcp=dcp,
        block_size=block_sizes if len(block_sizes) > 1 else next(iter(block_sizes.values())),
        interleave=parallel.cp_kv_cache_interleave_size if parallel.decode_context_parallel_size > 1 else None,
        layer_split=layer_split,
        convention=convention,
    )


def _check_own_memory(views: dict[str, dict[_Shape, tuple[torch.Tensor, ...]]]) -> None:
    """Layers with one block table may not take turns in one buffer, as under layerwise offloading."""
    owners: dict[tuple[int, int], str] = {}
    for name, by_shape in views.items():
        for shape, tensors in by_shape.items():
            owner = owners.setdefault((shape.place.table, tensors[0].data_ptr()), name)
            if owner != name:
                raise PlanError(
                    f"{owner} and {name} take turns in one buffer, so neither keeps its cache on the device",
                    "turn off layerwise reuse of the cache",
                )


def translate(config: Any, cache_config: Any, tensors: dict[str, Any], *, draft: bool) -> tuple[Instance, Cache]:
    """This engine and this rank's cache, with or without the `draft` layers. A collective."""
    mine: list[_Layer] = []
    views = {}
    for table, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            if _reads_anothers_cache(config, name):
                continue
            if is_draft(config, name) and not draft:
                continue
            if group.host_resident or not group.enable_kv_transfer:
                raise unknown("vllm", f"cache group {table} is on the host or closed to transfers")
            cache = layer_cache(config, table, group, name)
            by_shape = {_shape(cache, cells): cells.views for cells in _cells(config, cache, tensors.get(name))}
            views[name] = by_shape
            numbers = tuple(map(int, re.findall(r"\d+", name)))
            mine.append(_Layer(is_draft(config, name), numbers, name, tuple(by_shape)))
    _check_own_memory(views)
    stages = gather(sorted(mine), "pp")
    layers = list(itertools.chain(*stages))

    members: dict[_Shape, list[int]] = {}
    for number, layer in enumerate(layers):
        for shape in layer.shapes:
            members.setdefault(shape, []).append(number)
    names = {shape: f"{shape.kind} {number}" for number, shape in enumerate(members)}
    groups = [_cache_group(names[shape], its_layers, shape) for shape, its_layers in members.items()]
    model = Model(len(layers), groups, name=config.model_config.served_model_name)
    block_sizes = {name: shape.block_size for shape, name in names.items()}
    layout = _layout(config.parallel_config, block_sizes, tuple(map(len, stages)))
    held = {
        (names[shape], number): each
        for number, layer in enumerate(layers)
        for shape, each in views.get(layer.name, {}).items()
    }
    identity = (
        ("draft layers", str(sum(layer.is_draft for layer in layers))),
        ("caches", _describe(model, layers, [shape.place.table for shape in members])),
    )
    places = tuple(shape.place for shape in members)
    return Instance(model, layout, places, identity), Cache(model, layout, _rank(), held)


def _describe(model: Model, layers: list[_Layer], tables: list[int]) -> str:
    """A few words for people, and a digest of all the rest."""
    kinds = sorted({f"{group.kind} with {group.heads} heads of {group.cell_bytes} bytes" for group in model.groups})
    whole = repr(([layer.name for layer in layers], model.groups, tables))
    return f"{model.layers} layers, {', '.join(kinds[:8])} ({hashlib.sha256(whole.encode()).hexdigest()[:8]})"
