"""What a scheduler process knows of itself: its settings, its pool as a `Cache`, and its aux rows."""

import ctypes
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt import runtime_context as settings
from sglang.srt.environ import envs

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks._weights import fingerprint
from eeexec.frameworks.sglang._kv._pools import WINDOW, Buffers, PoolSettings, read_pool, refuse
from eeexec.frameworks.sglang._kv._states import read_states
from eeexec.kv import Cache
from eeplan import CacheGroup, Layout, Model, Part
from eeplan.kv.rooms._messages import PromptDigest, States
from eeplan.kv.rooms._pair import PAGES, ServerInstance
from eeplan.kv.rooms._settings import REFUSES
from eeplan.model._model import Kind

WEIGHTS_VARIABLE = "EEPLAN_WEIGHTS_ID"
TRANSPORTS = {"mooncake": "mooncake", "nixl": "nixl"}  # by SGLang's back end; it renames mooncake_tcp to mooncake
# Types of state whose indices repeat another table.
_SAME_TABLE = {
    **dict.fromkeys(("dsa", "qsa_compressed", "minimax_index_k", "minimax_dense_kv", "block_scale"), PAGES),
    "block_scale_swa": WINDOW,
}


class ServerRank(NamedTuple):
    instance: ServerInstance
    cache: Cache
    transport: str
    host: str


def _check_settings(queue: Any) -> None:
    disagg = settings.get_disagg()
    parallel = settings.get_parallel()
    memory = settings.get_memory()
    values = {
        "--disaggregation-ib-device": disagg.disaggregation_ib_device,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
        "--disaggregation-decode-allocation-policy": disagg.disaggregation_decode_allocation_policy,
        "--disaggregation-decode-host-receive-threshold": disagg.disaggregation_decode_host_receive_threshold,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--dcp-size": parallel.attn_dcp_size,
        "--attn-cp-size": parallel.attn_cp_size,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-unified-memory": memory.enable_unified_memory,
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
    engine = disagg.disaggregation_transfer_backend
    in_use = {
        f"the {engine} engine": REFUSES["--disaggregation-transfer-backend"](engine),
        **{name: REFUSES[name](value) for name, value in values.items()},
        "a draft model's cache (--speculative-algorithm)": queue.draft_token_to_kv_pool is not None,
        "aux rows on a device (SGLANG_MOONCAKE_CUSTOM_MEM_POOL)": not queue.metadata_buffers.output_ids.is_cpu,
    }
    for name, is_used in in_use.items():
        if is_used:
            raise refuse(name)


class _BufferShape(NamedTuple):
    """What caches must share to be one `CacheGroup`."""

    table: str
    kind: Kind
    tokens_per_cell: int
    heads: int
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, buffers: Buffers) -> "_BufferShape":
        parts = tuple(_part(name, view) for name, view in buffers.parts.items())
        return cls(buffers.table, buffers.kind, buffers.tokens_per_cell, buffers.heads, parts)

    def group(self, name: str, layers: list[int]) -> CacheGroup:
        return CacheGroup(name, layers, self.heads, self.parts, kind=self.kind, tokens_per_cell=self.tokens_per_cell)


def _part(name: str, view: torch.Tensor) -> Part:
    return Part(name, view[0, 0, 0].numel(), _name(view.dtype))


def _read_pools(queue: Any) -> list[Buffers]:
    """This rank's caches, in the order of the model's layers."""
    pool = queue.token_to_kv_pool
    # Only the runner's config has the KV heads that a CPU pads up to tp. They are not replicas of the real ones.
    model_config = queue.scheduler.tp_worker.model_runner.model_config
    server = PoolSettings(model_config, settings.get_parallel().attn_tp_size, pool.page_size)
    found = list(read_pool(server, pool))
    states = getattr(getattr(queue.scheduler, "req_to_token_pool", None), "mamba_pool", None)
    if states is not None:
        found += read_states(server, states)
    return sorted(found, key=lambda buffers: buffers.layer)


def _check_against_theirs(kv_args: Any, found: list[Buffers]) -> None:
    """We must have read each buffer that SGLang's own back ends would send, with its table and its bytes to a page."""
    ours = set()
    for buffers in found:
        for view in buffers.parts.values():
            page_bytes = view.stride(0) * view.element_size()
            ours.add((buffers.table, view.data_ptr(), page_bytes))
            ours.add((buffers.table, view.data_ptr(), page_bytes * buffers.values_per_element))
    names = [PAGES, *(state.value for state in kv_args.state_types)]
    addresses = [kv_args.kv_data_ptrs, *kv_args.state_data_ptrs]
    sizes = [kv_args.kv_data_lens, *kv_args.state_data_lens]
    page_sizes = [kv_args.kv_item_lens, *kv_args.state_item_lens]
    for name, *theirs in zip(names, addresses, sizes, page_sizes, strict=True):
        for address, size, page_bytes in zip(*theirs, strict=True):
            if size and (_SAME_TABLE.get(name, name), address, page_bytes) not in ours:
                raise refuse(f"this model's {name} buffers of {page_bytes} bytes to a page")


def _read_cache(queue: Any, kv_args: Any) -> tuple[Cache, dict[str, str]]:
    """Each cache of a layer is one of our layers, so that a transfer can name those of one table alone."""
    parallel = settings.get_parallel()
    found = _read_pools(queue)
    _check_against_theirs(kv_args, found)
    shapes = [_BufferShape.of(buffers) for buffers in found]
    stages = parallel.pp_group.all_gather_object(shapes) if parallel.pp_size > 1 else [shapes]
    members: dict[_BufferShape, list[int]] = {}
    for number, shape in enumerate(itertools.chain(*stages)):
        members.setdefault(shape, []).append(number)
    names = {shape: f"{shape.table} {number}" for number, shape in enumerate(members)}
    model = Model(sum(map(len, stages)), [shape.group(names[shape], layers) for shape, layers in members.items()])
    layout = Layout(
        tp=parallel.attn_tp_size,
        pp=len(stages),
        layer_split=map(len, stages),
        block_size=queue.token_to_kv_pool.page_size,
        convention="sglang",
    )
    layers = layout.stages(model)[parallel.pp_rank]
    tensors = {layer: list(buffers.parts.values()) for layer, buffers in zip(layers, found, strict=True)}
    cache = Cache(model, layout, parallel.pp_rank * layout.tp + parallel.attn_tp_rank, tensors)
    return cache, {name: shape.table for shape, name in names.items() if shape.table != PAGES}


def _describe(group: CacheGroup) -> str:
    cell = " + ".join(f"{part.name} of {part.size} {part.dtype}" for part in group.parts)
    tokens = f" for every {group.tokens_per_cell} tokens" if group.tokens_per_cell > 1 else ""
    return f"{group.name}: {len(group.layers)} layers x {group.heads} heads x ({cell}){tokens}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _weights() -> str:
    model = settings.get_model()
    if name := os.environ.get(WEIGHTS_VARIABLE):
        return name
    if model.load_format == "dummy":
        return "dummy"
    try:
        return fingerprint(model.model_path, model.revision)
    except ExecError as error:
        raise ExecError(f"{error}; give prefill and decode one name for them in {WEIGHTS_VARIABLE}") from error


def read_rank(queue: Any, kv_args: Any) -> ServerRank:
    """`queue` is the scheduler's first queue. Refuses what the back end cannot carry."""
    _check_settings(queue)
    cache, tables = _read_cache(queue, kv_args)
    model = settings.get_model()
    scales = model.quantization_param_path
    terms = {
        "cache type": _name(queue.token_to_kv_pool.dtype),
        "cache shape": ", ".join(map(_describe, cache.model.groups)),
        f"weights (to pair them all the same, set {WEIGHTS_VARIABLE})": _weights(),
        "--json-model-override-args": json.dumps(json.loads(model.json_model_override_args), sort_keys=True),
        "--quantization-param-path": hashlib.sha256(Path(scales).read_bytes()).hexdigest()[:16] if scales else "none",
        "aux rows (top logprobs, sampling mask, customized info)": f"{list(kv_args.aux_item_lens)} bytes",
    }
    return ServerRank(
        instance=ServerInstance(model=cache.model, layout=cache.layout, terms=terms, tables=tables),
        cache=cache,
        transport=TRANSPORTS[settings.get_disagg().disaggregation_transfer_backend],
        host=need("sglang", "sglang.srt.utils.network:get_local_ip_auto")(),
    )


def read_prompt(tokens: Any) -> PromptDigest:
    return PromptDigest.of(tokens, first_placeholder=need("sglang", "sglang.srt.managers.req_types:MM_PAD_SHIFT_VALUE"))


def read_state_tables(kv_args: Any, state_indices: Any) -> States:
    """SGLang's indices of a request's windows and states, by the name of their type."""
    tables = {}
    for state, indices in zip(kv_args.state_types, state_indices or (), strict=False):
        if indices is not None:
            ids = np.asarray(indices, np.int64).ravel().tolist()
            tables[state.value] = ids[:1] if state.value == "dsa_tail" else ids  # The rest are places in that ring.
    return tables


class AuxRows:
    """A request's first token and its logprobs: one row in each of several host buffers."""

    def __init__(self, kv_args: Any) -> None:
        self._buffers: list[tuple[int, int]] = list(zip(kv_args.aux_data_ptrs, kv_args.aux_item_lens, strict=True))

    def read(self, index: int) -> bytes:
        return b"".join(ctypes.string_at(address + index * size, size) for address, size in self._buffers)

    def write(self, index: int, row: bytes) -> None:
        if len(row) != sum(size for _, size in self._buffers):
            raise ExecError(f"prefill sent an aux row of {len(row)} bytes, which is not the size of decode's")
        offset = 0
        for address, size in self._buffers:
            ctypes.memmove(address + index * size, row[offset : offset + size], size)
            offset += size
