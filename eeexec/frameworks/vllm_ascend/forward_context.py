"""Drop-ins for the MoE comm selection and forward context of vllm-ascend 0.23.0.

Import any of them at the end of `vllm_ascend/ascend_forward_context.py`. They read settings and keep state
through that module, so each works beside the originals of the others. Its names that decide nothing
(`MoECommType`, `_EXTRA_CTX`, the getters) stay its own, and can be imported from here too.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm_ascend._step_config import cached_config, device_of, graph_sizes_of, moe_settings
from eeexec.step import ForwardContext, MaskBuffer
from eeplan import step

__all__ = [
    "select_moe_comm_method",
    "set_additional_forward_context",
    "set_ascend_forward_context",
    "set_mc2_mask",
    "set_mc2_tokens_capacity",
]

_HOST = "vllm_ascend.ascend_forward_context"
_METHODS = "vllm_ascend.ops.fused_moe.moe_comm_method"
_THEIRS = (
    "MoECommType",
    "_EXTRA_CTX",
    "get_mc2_mask",
    "get_mc2_tokens_capacity",
    "get_mrv2_in_profile_run",
    "override_mrv2_in_profile_run",
)


def __getattr__(name: str) -> Any:
    if name in _THEIRS:
        return need("vllm-ascend", f"{_HOST}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _module(name: str = _HOST) -> Any:
    return sys.modules.get(name) or need("vllm-ascend", name)


def _their(host: Any, comm: step.MoEComm | None) -> Any:
    return None if comm is None else getattr(host.MoECommType, comm._name_)


@reading("vllm-ascend")
def select_moe_comm_method(num_tokens: int, vllm_config: Any, is_draft_model: bool = False) -> Any:
    """vllm-ascend's `MoECommType` for a step of `num_tokens` tokens, or None for a dense model."""
    host, draft = _module(), bool(is_draft_model)
    comm, _ = step.choose_moe_comm(cached_config(**moe_settings(host, vllm_config, draft)), num_tokens, draft=draft)
    return _their(host, comm)


@reading("vllm-ascend")
def set_mc2_tokens_capacity(vllm_config: Any, max_num_reqs: int, uniform_decode_query_len: int) -> None:
    """Size MC2 for this configuration. The last call holds."""
    host = _module()
    host._mc2_tokens_capacity = step.Config(
        device=device_of(host),
        tp=vllm_config.parallel_config.tensor_parallel_size,
        max_batched_tokens=vllm_config.scheduler_config.max_num_batched_tokens or 1,
        max_requests=max_num_reqs,
        decode_tokens=uniform_decode_query_len,
        graph_sizes=graph_sizes_of(vllm_config),
        prefill_mc2=bool(host.get_ascend_config().enable_prefill_mc2),
    ).mc2_capacity


@reading("vllm-ascend")
def set_mc2_mask(vllm_config: Any, device: Any) -> None:
    """Reserve the mask buffer if the model or its draft has experts. One that is large enough is kept."""
    host, speculative = _module(), getattr(vllm_config, "speculative_config", None)
    has_draft = speculative is not None and speculative.draft_model_config is not None
    size = step.Config(
        experts=int(host.is_moe_model(vllm_config) or (has_draft and host.is_drafter_moe_model(vllm_config))),
        tp=vllm_config.parallel_config.tensor_parallel_size,
        max_batched_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        graph_sizes=graph_sizes_of(vllm_config),
    ).mask_size
    old, new = host.get_mc2_mask(), torch.zeros(size, dtype=torch.bool, device=device)
    if size and (old is None or old.device != new.device or len(old) < size):
        host._reserved_mc2_mask = new


_buffer_over = functools.lru_cache(1)(MaskBuffer)


@functools.cache
def _spare(device: torch.device, size: int) -> MaskBuffer:
    """Kept for good, as a captured graph may read it."""
    with torch.inference_mode(False):
        return MaskBuffer(torch.zeros(size, dtype=torch.bool, device=device))


def _buffer(host: Any, plan: step.ForwardPlan) -> MaskBuffer | None:
    """The reserved mask if this pass has experts, or a spare one where the reserved one is too short."""
    mask = None if plan.moe_comm is None else host.get_mc2_mask()
    if mask is None:
        return None
    buffer = _buffer_over(mask)
    return buffer if plan.padded_tokens <= buffer.size else _spare(mask.device, plan.padded_tokens)


def _counts(attn_metadata: Any, num_tokens: int | None, across_dp: Any) -> tuple[int, list[int]]:
    """This rank's token count, and every dp rank's."""
    if num_tokens is None:
        layer = next(iter(attn_metadata.values()), None) if isinstance(attn_metadata, dict) else attn_metadata
        num_tokens = 0 if layer is None else layer.num_actual_tokens
    counts = [num_tokens] if across_dp is None else across_dp.tolist()
    if num_tokens not in counts:  # it is the count before padding
        counts[counts.index(min(counts))] = num_tokens
    return num_tokens, counts


def _attributes(plan: step.ForwardPlan, comm: Any, dp: int) -> dict[str, Any]:
    """What both model runners take from a plan."""
    return {
        "moe_comm_type": comm,
        "moe_comm_method": _module(_METHODS).get_moe_comm_method(comm),
        "num_tokens": plan.tokens,
        "max_tokens_across_dp": plan.busiest,
        "padded_num_tokens": plan.padded_tokens,
        "padded_length": plan.padded_tokens if dp > 1 and (plan.flashcomm1 or plan.flashcomm2) else None,
        "pad_size": plan.pad_size,
        "flash_comm_v1_enabled": plan.flashcomm1,
        "flashcomm_v2_enabled": plan.flashcomm2,
        "mmrs_fusion": plan.mmrs_fusion,
        "is_draft_model": plan.draft,
        "is_draft_model_prefill": False,
        "capturing": False,
        "mc2_mask": None,
    }


@contextmanager
def set_ascend_forward_context(
    attn_metadata: Any,
    vllm_config: Any,
    num_tokens: int | None = 0,
    num_tokens_across_dp: Any = None,
    in_profile_run: bool = False,
    num_actual_tokens: int | None = None,
    aclgraph_runtime_mode: Any = None,
    batch_descriptor: Any = None,
    model_instance: Any = None,
    is_draft_model: bool = False,
    skip_compiled: bool = False,
    max_tokens_across_pcp: int = 0,
    draft_attn_metadatas: Any = None,
    has_sinks: bool = False,
    input_ids: Any = None,
    eplb_heat_collection_status: bool = False,
    **others: Any,
) -> Iterator[None]:
    """vLLM's forward context with the extra attributes of model runner v1."""
    if others:
        raise unknown("vllm-ascend", f"set_ascend_forward_context was given {', '.join(others)}")
    host = _module()
    with host.set_forward_context(
        attn_metadata=attn_metadata,
        vllm_config=vllm_config,
        num_tokens=num_tokens,
        num_tokens_across_dp=num_tokens_across_dp,
        cudagraph_runtime_mode=host.CUDAGraphMode.NONE if aclgraph_runtime_mode is None else aclgraph_runtime_mode,
        batch_descriptor=batch_descriptor,
        skip_compiled=skip_compiled,
    ):
        try:
            context, draft = host.get_forward_context(), bool(is_draft_model)
            dp_metadata, tp = context.dp_metadata, host.get_tensor_model_parallel_world_size()
            across_dp = num_tokens_across_dp if dp_metadata is None else dp_metadata.num_tokens_across_dp_cpu
            tokens, counts = _counts(attn_metadata, num_tokens, across_dp)
            settings = moe_settings(host, vllm_config, draft, tp * len(counts))
            if dp_metadata is None and "experts" not in settings:  # a dense engine's ranks pad alone
                counts = [tokens]
            if num_tokens is not None:
                settings["flashcomm1"], settings["flashcomm2"] = host.enable_sp(vllm_config), host.flashcomm2_enable()
            config = cached_config(tp=tp, dp=len(counts), **settings)
            real = None if num_actual_tokens is None else min(num_actual_tokens, tokens)
            plan = step.plan_forward(config, tokens, counts, real_tokens=real, draft=draft)
            vars(context).update(_attributes(plan, _their(host, plan.moe_comm), config.dp))
            context.layer_idx = model_instance.model.start_layer if host.has_layer_idx(model_instance) else None
            buffer = _buffer(host, plan)
        except AttributeError as error:
            raise unknown("vllm-ascend", str(error)) from error
        context.in_profile_run = in_profile_run
        context.sinks = has_sinks
        context.input_ids = input_ids
        context.model_instance = model_instance
        context.draft_attn_metadatas = draft_attn_metadatas
        context.max_tokens_across_pcp = max_tokens_across_pcp
        context.eplb_heat_collection_status = eplb_heat_collection_status
        context.is_first_layer = True
        context.prefetch_mlp_gate_up_proj = context.prefetch_mlp_down_proj = False
        if buffer is None:
            yield
            return
        with ForwardContext(plan, buffer) as ours:
            context.mc2_mask = ours.mc2_mask
            yield


@reading("vllm-ascend")
def set_additional_forward_context(
    attn_metadata: Any,
    vllm_config: Any,
    dp_metadata: Any,
    num_tokens: int | None = 0,
    num_tokens_across_dp: Any = None,
    cudagraph_runtime_mode: Any = None,
    batch_descriptor: Any = None,
    ubatch_slices: Any = None,
    **others: Any,
) -> dict[str, Any]:
    """For `NPUPlatform`, as a static method: the extra attributes of model runner v2.

    As the original does, it leaves the collective to whichever `select_moe_comm_method` is in place.
    """
    if others:
        raise unknown("vllm-ascend", f"set_additional_forward_context was given {', '.join(others)}")
    if not vllm_config.use_v2_model_runner:
        return {}
    host, platform, known = _module(), _module("vllm_ascend.platform"), num_tokens is not None
    tokens, counts = _counts(attn_metadata, num_tokens, dp_metadata and dp_metadata.num_tokens_across_dp_cpu)
    config = cached_config(
        device=device_of(host),
        experts=int(platform.is_moe_model(vllm_config)),
        tp=_module("vllm.distributed").get_tensor_model_parallel_world_size(),
        dp=len(counts),
        flashcomm1=known and platform.enable_sp(vllm_config),
        flashcomm2=known and platform.flashcomm2_enable(),
    )
    plan = step.plan_forward(config, tokens, counts)
    attributes = _attributes(plan, host.select_moe_comm_method(plan.busiest, vllm_config), config.dp)
    if buffer := _buffer(host, plan):
        attributes["mc2_mask"] = buffer.write(plan)
    return {**attributes, "in_profile_run": host.get_mrv2_in_profile_run(), "sinks": False}
