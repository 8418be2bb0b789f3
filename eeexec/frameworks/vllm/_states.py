"""What a recurrent state's page holds, head by head where its layer is of a known kind."""

import math
from typing import Any, NamedTuple

import torch

from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._pages import Cells, dtype_name, one_tensor
from eeexec.frameworks.vllm._versions import LayerCache
from eeexec.kv import split_conv
from eeplan import Part


class _Projection(NamedTuple):
    """A run of a convolution state's channels."""

    name: str
    heads: int  # on all ranks together
    head_size: int


class _StateShape(NamedTuple):
    projections: tuple[_Projection, ...]  # in the order of the convolution's channels
    temporal: str | None  # the projection whose heads the temporal state has; None if there is no such state


_DELTA_ATTENTION = {
    "KimiGatedDeltaNetAttention", "KimiK3DeltaAttention", "Glm5NextLinearAttention", "BailingMoeV3KimiDeltaAttention",
}  # fmt: skip


def _state_shape(module: Any) -> _StateShape | None:
    """None for a layer of an unknown kind."""
    classes = {each.__name__ for each in type(module).__mro__}
    if "MambaMixer2" in classes:
        groups = module.norm.n_groups  # The layer's own count includes replicas.
        size = module.ssm_state_size
        x = _Projection("x", module.num_heads, module.head_dim)
        return _StateShape((x, _Projection("B", groups, size), _Projection("C", groups, size)), temporal="x")
    if "QwenGatedDeltaNetAttention" in classes:
        query = _Projection("query", module.num_k_heads, module.head_k_dim)
        value = _Projection("value", module.num_v_heads, module.head_v_dim)
        return _StateShape((query, query._replace(name="key"), value), temporal="value")
    if classes & _DELTA_ATTENTION:
        alike = tuple(_Projection(name, module.num_heads, module.head_dim) for name in ("query", "key", "value"))
        return _StateShape(alike, temporal="value")
    if "ShortConv" in classes:
        return _StateShape((_Projection("x", module.conv_dim, 1),), temporal=None)
    return None


def state_cells(config: Any, cache: LayerCache, given: Any) -> list[Cells]:
    spec = cache.spec
    tp = config.parallel_config.tensor_parallel_size
    is_apart = isinstance(given, tuple | list)  # vllm-ascend gives a tensor for each state.
    if is_apart:
        pages = tuple(state.view(len(state), 1, 1, -1).view(torch.uint8) for state in given)
    else:
        pages = (one_tensor(cache.name, given).view(torch.uint8),)
    is_replicated = getattr(spec, "tp_replicated", False)
    known = _state_shape(cache.module)
    if known is not None and not is_replicated:
        projections, owner = known
        states = given if is_apart else _states(pages[0], spec)
        if len(states) == (1 if owner is None else 2):
            return cells_by_head(states[0], states[-1], projections, owner, tp)
    # Each rank's state is one opaque head, so unless it is replicated both sides need the same tp.
    part = Part(f"{spec.shapes} {spec.dtypes}", sum(page.shape[3] for page in pages), "uint8")
    return [Cells(1 if is_replicated else tp, (part,), pages)]


def _states(page: torch.Tensor, spec: Any) -> list[torch.Tensor]:
    """A page is each state in turn."""
    alignment = getattr(spec, "state_alignment", 1)
    states = []
    offset = 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        states.append(page[:, 0, 0, offset : offset + size].view(dtype).view(-1, *shape))
        offset += math.ceil(size / alignment) * alignment
    return states


def cells_by_head(
    conv: torch.Tensor, temporal: torch.Tensor, projections: tuple[_Projection, ...], owner: str | None, tp: int
) -> list[Cells]:
    channels_first = need("vllm", "vllm.model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first")()
    local_heads = [max(1, projection.heads // tp) for projection in projections]
    channels = [heads * projection.head_size for heads, projection in zip(local_heads, projections, strict=True)]
    views = split_conv(conv if channels_first else conv.transpose(1, 2), channels, local_heads)
    order = "DS" if channels_first else "SD"  # The two sides must agree, and a part's name is compared.
    named = [(each.heads, f"{order} conv {each.name}", view) for each, view in zip(projections, views, strict=True)]
    named += [(each.heads, "temporal", temporal.unsqueeze(1)) for each in projections if each.name == owner]

    by_heads: dict[int, Cells] = {}
    for heads, name, view in named:
        part = Part(name, view[0, 0, 0].numel(), dtype_name(view.dtype))
        cells = by_heads.get(heads, Cells(heads, (), ()))
        by_heads[heads] = Cells(heads, (*cells.parts, part), (*cells.views, view))
    return list(by_heads.values())
