"""Drop-ins for vllm-ascend's KV transfer helpers, with its names, arguments and result shapes.

The two `_get_kv_split_metadata` functions replace the methods of `MooncakeLayerwiseConnectorWorker`; the rest
replace those of `vllm_ascend.distributed.kv_transfer.utils.utils`.
"""

import functools
import os
from typing import Any

import attrs
import torch

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need, reading
from eeexec.kv._alltoall import gather_heads
from eeexec.kv._tensors import align, extents_of
from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.kv._regions import HCCL_REGIONS
from eeplan.layout import Share
from eeplan.views import format_bytes

__all__ = [
    "RegisterRegions",
    "align_memory",
    "collect_storage_merged_register_regions",
    "get_kv_split_metadata",
    "get_kv_split_metadata_for_mamba",
    "get_transfer_timeout_value",
    "kv_alltoall_and_rearrange",
    "validate_register_region_count",
]

_FRAMEWORK = "vllm-ascend"

Tasks = dict[tuple[str, int], dict[str, Any]]


@functools.lru_cache(maxsize=256)
def _routes(heads: int, prefill: tuple[int, int, int], decode: tuple[int, int, int], block_size: int) -> kv.Routes:
    """The connector moves whole blocks of one layer at a time, so one layer of one-byte cells describes it.

    Each side is (tp, pcp, dcp).
    """
    model = Model(1, [CacheGroup("attention", [0], heads, [Part("cell", 1, "uint8")])])
    sides = (Layout(tp=tp, pcp=pcp, dcp=dcp, block_size=block_size) for tp, pcp, dcp in (prefill, decode))
    return kv.plan_routes(model, *sides)


@functools.lru_cache(maxsize=256)
def _share(routes: kv.Routes, rank: int) -> Share:
    return routes.prefill.shards(routes.model)["attention"][rank].share


@reading(_FRAMEWORK)
def get_kv_split_metadata(self: Any, req_meta: Any, req_idx: int, req_id: str, group_idx: int) -> Tasks:
    """The blocks that this prefill rank sends in this step, by decode (host, port).

    Sets `req_meta.chunk_finish` once the rank's last block is computed. `remote_host` may be a list of hosts.
    """
    size = self.block_size[group_idx]
    rank = self.pcp_rank * self.tp_size + self.tp_rank
    routes = _routes(
        1 if self.use_mla else self.total_num_kv_heads,
        (self.tp_size, self.pcp_size, self.dcp_size),
        (req_meta.remote_tp_size, req_meta.remote_pcp_size, req_meta.remote_dcp_size),
        size,
    )

    def whole_blocks(tokens: int) -> int:
        return int(tokens // size * size)

    computed = req_meta.local_computed_tokens
    end = kv.align_up(max(req_meta.prompt_len, computed), size)
    request = range(min(whole_blocks(req_meta.remote_cache_tokens), end), end)  # what decode lacks
    reached = kv.align_up(computed, size) if req_meta.chunk_finish else whole_blocks(computed)
    stop = max(request.start, reached)
    start = min(max(request.start, whole_blocks(req_meta.local_transed_tokens)), stop)
    tables = req_meta.local_block_ids[group_idx], req_meta.remote_block_ids[group_idx]
    legs = routes.bind(range(start, stop), *tables, request=request, request_key=req_id).sends(rank)
    share = _share(routes, rank)
    if share.before(reached) == share.before(end):
        req_meta.chunk_finish = True
    endpoints = _endpoints(routes.decode, req_meta)
    return {
        endpoints[leg.dst]: {
            "local_block_ids": (leg.src_slots // size).tolist(),
            "remote_block_ids": (leg.dst_slots // size).tolist(),
            "trans_count": len(routes.senders_to(leg.dst, request, request_key=req_id)),
        }
        for leg in legs
    }


@reading(_FRAMEWORK)
def get_kv_split_metadata_for_mamba(self: Any, req_meta: Any, req_idx: int, req_id: str, group_idx: int) -> Tasks:
    """The same for a recurrent state, which moves with the last chunk. The connector picks its block itself."""
    if self.tp_size % req_meta.remote_tp_size:
        raise PlanError(
            f"prefill tp={self.tp_size} is not a multiple of decode tp={req_meta.remote_tp_size}, and the connector "
            "cannot split a state otherwise",
            "use such a multiple",
        )
    routes = _routes(self.tp_size, (self.tp_size, 1, 1), (req_meta.remote_tp_size, 1, 1), block_size=1)
    state = range(1)  # It moves as one token would, with a head for each prefill rank.
    endpoints = _endpoints(routes.decode, req_meta)
    receivers = routes.receivers_of(self.tp_rank, state) if req_meta.chunk_finish else ()
    return {
        endpoints[dst]: {
            "local_block_ids": req_meta.local_block_ids[group_idx],
            "remote_block_ids": req_meta.remote_block_ids[group_idx],
            "trans_count": len(routes.senders_to(dst, state)),
        }
        for dst in receivers
    }


def _endpoints(decode: Layout, req_meta: Any) -> tuple[kv.Endpoint, ...]:
    return kv.plan_endpoints(decode, req_meta.remote_host, req_meta.remote_port)


@attrs.define
class RegisterRegions:
    """The addresses and lengths to register, and what the tensors in them come to."""

    ptrs: list[int]
    lengths: list[int]
    logical_tensor_count: int | None = None
    logical_total_bytes: int | None = None

    @property
    def registered_bytes(self) -> int:
        return sum(self.lengths)


def collect_storage_merged_register_regions(kv_caches: dict[str, Any]) -> RegisterRegions:
    """The regions that cover `kv_caches`, within HCCL's limit wherever merging can meet it."""
    extents = extents_of(kv_caches)
    try:
        plan = kv.plan_regions(extents, max_regions=HCCL_REGIONS)
    except PlanError:  # Refusing is the job of validate_register_region_count, which callers run next.
        plan = kv.plan_regions(extents, max_regions=None)
    starts = [region.start for region in plan.regions]
    sizes = [region.size for region in plan.regions]
    return RegisterRegions(starts, sizes, plan.logical_count, plan.logical_bytes)


def validate_register_region_count(regions: RegisterRegions) -> None:
    """Raise a `RuntimeError` if HCCL cannot register that many regions."""
    if len(regions.ptrs) > HCCL_REGIONS:
        raise ExecError(
            f"{len(regions.ptrs)} regions ({format_bytes(regions.registered_bytes)}) are more than the {HCCL_REGIONS} "
            "that HCCL can register; allocate several tensors, such as a layer's K and V, as views of one storage"
        )


def align_memory(tensor: torch.Tensor, alignment: int) -> torch.Tensor:
    """`tensor` from its first address that is a multiple of `alignment`."""
    return align(tensor, alignment)


def get_transfer_timeout_value() -> int:
    """Milliseconds for a transfer, by `eeplan.kv.transfer_timeout_ms`."""
    return kv.transfer_timeout_ms(os.environ)


def kv_alltoall_and_rearrange(
    pd_tp_ratio: int, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """Keys and values regrouped among the prefill ranks that feed one decode rank, in their original shape."""
    if pd_tp_ratio <= 1:
        return None, None
    if key is None or value is None:
        raise PlanError(
            f"pd_tp_ratio={pd_tp_ratio} regroups keys and values, but one is None", "pass both", field="pd_tp_ratio"
        )
    group = need(_FRAMEWORK, "vllm_ascend.distributed.parallel_state:get_p_tp_group")().device_group
    keys, values = (gather_heads(t, group).view(len(t), t.shape[1], -1) for t in (key, value))
    return keys, values
