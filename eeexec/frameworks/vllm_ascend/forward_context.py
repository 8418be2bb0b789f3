"""Drop-ins for the MoE comm selection and forward context of vllm-ascend 0.23 and 0.35.

`EEPLAN=step` puts them in place; or import any of them at the end of `vllm_ascend/ascend_forward_context.py`. They
read settings and keep state through that module, so each works beside the originals of the others. Its names that
decide nothing (`MoECommType`, `_EXTRA_CTX`, the getters) stay its own, and can be imported from here too.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm_ascend import _step_config, _step_profile
from eeexec.frameworks.vllm_ascend._step_config import cached_config, device_of, graph_sizes_of, moe_settings
from eeexec.frameworks.vllm_ascend._step_host import HOST, has_profiles, module, their_comm
from eeexec.step import ForwardContext, MaskBuffer
from eeplan import step
from eeplan._values import whole
from eeplan.step._forward import plan_of

__all__ = [
    "select_moe_comm_method",
    "set_additional_forward_context",
    "set_ascend_forward_context",
    "set_mc2_mask",
    "set_mc2_tokens_capacity",
]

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
        return need("vllm-ascend", f"{HOST}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def select_moe_comm_method(
    num_tokens: int, vllm_config: Any, is_draft_model: bool = False, draft_moe_quant_type: Any = None
) -> Any:
    """vllm-ascend's `MoECommType` for a step of `num_tokens` tokens, or None for a dense model."""
    host = module()
    draft = bool(is_draft_model)
    try:
        if has_profiles(host):
            return _step_profile.select(host, num_tokens, vllm_config, draft, draft_moe_quant_type)
        config = cached_config(**moe_settings(host, vllm_config, draft))
        comm, _ = step.choose_moe_comm(config, num_tokens, draft=draft)
        return their_comm(host, comm)
    except AttributeError as error:
        raise unknown("vllm-ascend", str(error)) from error


def select_draft_moe_comm_routes(num_tokens: int, vllm_config: Any) -> tuple[Any, dict[str, Any]]:
    """The draft model's `MoECommType`, and each layer's by name if it is routed layer by layer. Since 0.35."""
    try:
        return _step_profile.draft_routes(module(), num_tokens, vllm_config)
    except AttributeError as error:
        raise unknown("vllm-ascend", str(error)) from error


@reading("vllm-ascend")
def set_mc2_tokens_capacity(vllm_config: Any, max_num_reqs: int, uniform_decode_query_len: int) -> None:
    """Size MC2 for this configuration. The last call holds."""
    host = module()
    capacity_of = _step_profile.capacity_of if has_profiles(host) else _step_config.capacity_of
    host._mc2_tokens_capacity = capacity_of(host, vllm_config, max_num_reqs, uniform_decode_query_len)


@reading("vllm-ascend")
def set_mc2_mask(vllm_config: Any, device: Any) -> None:
    """Reserve the mask buffer if the model or its draft has experts. One that is large enough is kept."""
    host = module()
    speculative = getattr(vllm_config, "speculative_config", None)
    has_draft = speculative is not None and speculative.draft_model_config is not None
    size = step.Config(
        experts=int(host.is_moe_model(vllm_config) or (has_draft and host.is_drafter_moe_model(vllm_config))),
        tp=vllm_config.parallel_config.tensor_parallel_size,
        max_batched_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        graph_sizes=graph_sizes_of(vllm_config),
    ).mask_size
    old = host.get_mc2_mask()
    new = torch.zeros(size, dtype=torch.bool, device=device)
    old_will_do = old is not None and old.device == new.device and len(old) >= size
    if size and not old_will_do:
        host._reserved_mc2_mask = new


_buffer_over = functools.lru_cache(1)(MaskBuffer)


@functools.cache
def _spare(device: torch.device, size: int) -> MaskBuffer:
    """Kept for good, as a captured graph may read it."""
    with torch.inference_mode(False):
        return MaskBuffer(torch.zeros(size, dtype=torch.bool, device=device))


def _buffer(host: Any, plan: step.ForwardPlan) -> MaskBuffer | None:
    """The reserved mask if there is one, or a spare one where that is too short."""
    mask = host.get_mc2_mask()
    if mask is None:
        return None
    buffer = _buffer_over(mask)
    return buffer if plan.padded_tokens <= buffer.size else _spare(mask.device, plan.padded_tokens)


def _counts(attn_metadata: Any, num_tokens: int | None, across_dp: Any) -> tuple[int, list[int]]:
    """This rank's token count, and every dp rank's."""
    if num_tokens is None:
        layer = next(iter(attn_metadata.values()), None) if isinstance(attn_metadata, dict) else attn_metadata
        num_tokens = 0 if layer is None else layer.num_actual_tokens
    num_tokens = whole("num_tokens", num_tokens)
    counts = [num_tokens] if across_dp is None else across_dp.tolist()
    if num_tokens not in counts:  # it is the count before padding
        counts[counts.index(min(counts))] = num_tokens
    return num_tokens, counts


def _attributes(plan: step.ForwardPlan, comm: Any, dp: int) -> dict[str, Any]:
    """What both model runners of 0.23 take from a plan."""
    return {
        "moe_comm_type": comm,
        "moe_comm_method": module(_METHODS).get_moe_comm_method(comm),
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
    """vLLM's forward context with the extra attributes of model runner v1, which 0.35 no longer has."""
    if others:
        raise unknown("vllm-ascend", f"set_ascend_forward_context was given {', '.join(others)}")
    host = module()
    if has_profiles(host):
        raise unknown("vllm-ascend", "it has no model runner v1, so keep its own set_ascend_forward_context")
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
            context = host.get_forward_context()
            draft = bool(is_draft_model)
            dp_metadata = context.dp_metadata
            tp = host.get_tensor_model_parallel_world_size()
            across_dp = num_tokens_across_dp if dp_metadata is None else dp_metadata.num_tokens_across_dp_cpu
            tokens, counts = _counts(attn_metadata, num_tokens, across_dp)
            settings = moe_settings(host, vllm_config, draft, tp * len(counts))
            if dp_metadata is None and "experts" not in settings:  # a dense engine's ranks pad alone
                counts = [tokens]
            if num_tokens is not None:
                settings["flashcomm1"] = host.enable_sp(vllm_config)
                settings["flashcomm2"] = host.flashcomm2_enable()
            config = cached_config(tp=tp, dp=len(counts), **settings)
            real = tokens if num_actual_tokens is None else min(whole("num_actual_tokens", num_actual_tokens), tokens)
            plan = plan_of(config, real, tokens, max(counts), draft)
            vars(context).update(_attributes(plan, their_comm(host, plan.moe_comm), config.dp))
            context.layer_idx = model_instance.model.start_layer if host.has_layer_idx(model_instance) else None
            buffer = None if plan.moe_comm is None else _buffer(host, plan)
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
        context.prefetch_mlp_gate_up_proj = False
        context.prefetch_mlp_down_proj = False
        if buffer is None:
            yield
            return
        with ForwardContext(plan, buffer) as ours:
            context.mc2_mask = ours.mc2_mask
            yield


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

    As the original does, it leaves the collective to whichever `select_moe_comm_method` is in place, which the
    runner also asks when it profiles and captures.
    """
    if others:
        raise unknown("vllm-ascend", f"set_additional_forward_context was given {', '.join(others)}")
    host = module()
    extras_of = _extras_by_profile if has_profiles(host) else _extras_by_device
    try:
        return extras_of(host, attn_metadata, vllm_config, dp_metadata, num_tokens)
    except AttributeError as error:
        raise unknown("vllm-ascend", str(error)) from error


def _extras_by_device(
    host: Any, attn_metadata: Any, vllm_config: Any, dp_metadata: Any, num_tokens: int | None
) -> dict[str, Any]:
    """Runner v2's attributes in 0.23."""
    if not vllm_config.use_v2_model_runner:
        return {}
    platform = module("vllm_ascend.platform")
    tokens, counts = _counts(attn_metadata, num_tokens, dp_metadata and dp_metadata.num_tokens_across_dp_cpu)
    config = cached_config(
        device=device_of(host),
        experts=int(platform.is_moe_model(vllm_config)),
        tp=module("vllm.distributed").get_tensor_model_parallel_world_size(),
        dp=len(counts),
        flashcomm1=num_tokens is not None and platform.enable_sp(vllm_config),
        flashcomm2=num_tokens is not None and platform.flashcomm2_enable(),
    )
    plan = plan_of(config, tokens, tokens, max(counts))
    attributes = _attributes(plan, host.select_moe_comm_method(plan.busiest, vllm_config), config.dp)
    if plan.moe_comm is not None and (buffer := _buffer(host, plan)):
        attributes["mc2_mask"] = buffer.write(plan)
    return {**attributes, "in_profile_run": host.get_mrv2_in_profile_run(), "sinks": False}


def _extras_by_profile(
    host: Any, attn_metadata: Any, vllm_config: Any, dp_metadata: Any, num_tokens: int | None
) -> dict[str, Any]:
    """The attributes in 0.35."""
    scale_alg = module("vllm_ascend.quantization.utils").get_dynamic_mx_quant_scale_alg(vllm_config)
    try:
        tp = host.get_tensor_model_parallel_world_size()
    except AssertionError:  # a kernel's test, with no process groups
        return {"dynamic_mx_quant_scale_alg": scale_alg}

    synced = dp_metadata is not None and host.get_dp_group().world_size > 1
    tokens, counts = _counts(attn_metadata, num_tokens, dp_metadata.num_tokens_across_dp_cpu if synced else None)
    main_is_moe = host.is_moe_model(vllm_config)
    config = cached_config(int(main_is_moe), device=_step_profile.profile_of(host), tp=tp)
    plan = plan_of(config, tokens, tokens, max(counts))

    draft_config = host.get_mrv2_draft_routing_config()
    layer_comms = None
    if draft_config is None:
        comm = host.select_moe_comm_method(plan.busiest, vllm_config)
    else:
        comm, layer_comms = host.select_draft_moe_comm_routes(plan.busiest, draft_config)

    counted = num_tokens is not None or attn_metadata is not None  # a context without either runs no model
    mask = None
    runs_experts = counted and (main_is_moe or comm is not None)
    if runs_experts and (buffer := _buffer(host, plan)):
        mask = buffer.write(plan)
    own_tokens = plan.tokens if counted else None
    extras = {
        "moe_comm_type": comm,
        "moe_comm_method": module(_METHODS).get_moe_comm_method(comm),
        "use_mega_moe": host.use_cann_megamoe(vllm_config),
        "is_decode_only_node": host._is_decode_only_node(vllm_config),
        "capturing": False,
        "mmrs_fusion": plan.mmrs_fusion,
        "num_tokens": own_tokens,
        "padded_length": plan.padded_tokens if synced else None,
        "max_tokens_across_dp": plan.busiest if counted or synced else None,
        "max_tokens_across_pcp": own_tokens if vllm_config.parallel_config.prefill_context_parallel_size > 1 else 0,
        "mc2_mask": mask,
        "is_draft_model": False,
        "is_draft_model_prefill": False,
        "in_profile_run": host.get_mrv2_in_profile_run(),
        "padded_num_tokens": plan.padded_tokens if counted else None,
        "dynamic_mx_quant_scale_alg": scale_alg,
    }
    if layer_comms:
        extras["draft_moe_comm_types"] = layer_comms
    return extras
