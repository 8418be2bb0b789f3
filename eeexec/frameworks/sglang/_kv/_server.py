"""What a scheduler process knows of itself: its settings, its pool as a `Cache`, and its aux rows."""

import ctypes
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sglang.srt import runtime_context as settings
from sglang.srt.environ import envs

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks._weights import fingerprint
from eeexec.kv import Cache
from eeplan import CacheGroup, Layout, Model, Part
from eeplan.kv.rooms._messages import Prompt
from eeplan.kv.rooms._pair import Instance

WEIGHTS_VARIABLE = "EEPLAN_WEIGHTS_ID"
TRANSPORTS = {"mooncake": "mooncake", "nixl": "nixl"}  # by SGLang's back end; it renames mooncake_tcp to mooncake


class Rank(NamedTuple):
    instance: Instance
    cache: Cache
    transport: str
    host: str


def _refuse(what: str) -> ExecError:
    return ExecError(f"eeplan's KV back end does not support {what}; do without it, or take kv out of EEPLAN")


def _check_settings(queue: Any) -> None:
    disagg = settings.get_disagg()
    parallel = settings.get_parallel()
    memory = settings.get_memory()
    in_use = {
        f"the {disagg.disaggregation_transfer_backend} engine": disagg.disaggregation_transfer_backend
        not in TRANSPORTS,
        "--disaggregation-ib-device": disagg.disaggregation_ib_device,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
        "--disaggregation-decode-allocation-policy": disagg.disaggregation_decode_allocation_policy != "early",
        "--disaggregation-decode-host-receive-threshold": disagg.disaggregation_decode_host_receive_threshold < 1,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--dcp-size": parallel.attn_dcp_size > 1,
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-unified-memory": memory.enable_unified_memory,
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
        "a draft model's cache (--speculative-algorithm)": queue.draft_token_to_kv_pool is not None,
        "aux rows on a device (SGLANG_MOONCAKE_CUSTOM_MEM_POOL)": not queue.metadata_buffers.output_ids.is_cpu,
    }
    for name, is_used in in_use.items():
        if is_used:
            raise _refuse(name)


def _buffers(pool: Any) -> dict[str, list[torch.Tensor]]:
    """For each part of a cell, a `[slot, head, size]` tensor for each layer. Subclasses have other formats."""
    if type(pool) is need("sglang", "sglang.srt.mem_cache.memory_pool:MLATokenToKVPool"):
        return {"latent": pool.kv_buffer}
    if type(pool) is not need("sglang", "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool"):
        raise _refuse(f"a cache in a {type(pool).__name__}")
    if pool.kv_cache_layout != "nhd":
        raise _refuse(f"the cache layout {pool.kv_cache_layout}")
    if pool.k_scale_buffer is not None:
        raise _refuse("a cache with scales for each token (--kv-cache-dtype)")
    return {"key": pool.k_buffer, "value": pool.v_buffer}


def _read_cache(queue: Any, kv_args: Any) -> Cache:
    parallel = settings.get_parallel()
    pool = queue.token_to_kv_pool
    buffers = _buffers(pool)
    if kv_args.state_types:
        raise _refuse(f"a model with {kv_args.state_types[0].value} state")
    stages = parallel.pp_group.all_gather_object(pool.layer_num) if parallel.pp_size > 1 else [pool.layer_num]
    heads = 1 if "latent" in buffers else queue.scheduler.model_config.get_total_num_kv_heads()
    parts = [Part(name, layers[0].shape[-1], _name(layers[0].dtype)) for name, layers in buffers.items()]
    model = Model(sum(stages), (CacheGroup("attention", range(sum(stages)), heads, parts),))
    layout = Layout(
        tp=parallel.attn_tp_size, pp=len(stages), layer_split=stages, block_size=pool.page_size, convention="sglang"
    )
    pages = pool.size // pool.page_size + 1  # Page 0 is padding. Rows past these may have no memory behind them.
    tensors = {}
    for index, layer in enumerate(layout.stages(model)[parallel.pp_rank]):
        rows = [layers[index][: pages * pool.page_size] for layers in buffers.values()]
        tensors[layer] = [torch.unflatten(each, 0, (pages, pool.page_size)) for each in rows]
    return Cache(model, layout, parallel.pp_rank * layout.tp + parallel.attn_tp_rank, tensors)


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


def read_rank(queue: Any, kv_args: Any) -> Rank:
    """`queue` is the scheduler's first queue. Refuses what the back end cannot carry."""
    _check_settings(queue)
    cache = _read_cache(queue, kv_args)
    group = cache.model.group("attention")
    cell = " + ".join(f"{part.name} of {part.size}" for part in group.parts)
    model = settings.get_model()
    scales = model.quantization_param_path
    terms = {
        "cache shape": f"{cache.model.layers} layers x {group.heads} heads x ({cell})",
        "cache type": _name(queue.token_to_kv_pool.dtype),
        f"weights (to pair them all the same, set {WEIGHTS_VARIABLE})": _weights(),
        "--json-model-override-args": json.dumps(json.loads(model.json_model_override_args), sort_keys=True),
        "--quantization-param-path": hashlib.sha256(Path(scales).read_bytes()).hexdigest()[:16] if scales else "none",
        "aux rows (top logprobs, sampling mask, customized info)": f"{list(kv_args.aux_item_lens)} bytes",
    }
    return Rank(
        instance=Instance(model=cache.model, layout=cache.layout, terms=terms),
        cache=cache,
        transport=TRANSPORTS[settings.get_disagg().disaggregation_transfer_backend],
        host=need("sglang", "sglang.srt.utils.network:get_local_ip_auto")(),
    )


def read_prompt(tokens: Any) -> Prompt:
    return Prompt.of(tokens, first_placeholder=need("sglang", "sglang.srt.managers.req_types:MM_PAD_SHIFT_VALUE"))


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
