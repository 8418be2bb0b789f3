"""vllm-ascend's settings, read as a `step.Config`. `host` is its `ascend_forward_context` module."""

import functools
from typing import Any

from eeexec.frameworks._interface import unknown
from eeplan import step
from eeplan.step._fields import MAX_TOKENS

_DEVICES = {"A2": "a2", "A3": "a3", "A5": "a5", "_310P": "310p"}


def device_of(host: Any) -> str:
    kind = host.get_ascend_device_type()
    if kind._name_ not in _DEVICES:
        raise unknown("vllm-ascend", f"the device type is {kind}")
    return _DEVICES[kind._name_]


def has_experts(host: Any, vllm_config: Any, draft: bool) -> Any:
    return host.is_drafter_moe_model(vllm_config) if draft else host.is_moe_model(vllm_config)


def _experts(model_config: Any) -> tuple[int, int]:
    text = model_config.hf_text_config
    top_k = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    return max(model_config.get_num_experts(), top_k), top_k  # vLLM finds no count in some MoE configs


@functools.lru_cache(32)
def _built(
    device: str,
    tp: int,
    dp: int,
    pp: int,
    ep: int,
    shape: tuple[int, int],
    draft: bool,
    capacity: int,
    fused: int,
    quantization: str | None,
    fuses: bool,
    flashcomm1: bool,
    flashcomm2: bool,
) -> step.Config:
    """Configs are cached by their values, so none can go stale."""
    experts, top_k = shape
    return step.Config(
        device=device,
        tp=tp,
        dp=dp,
        pp=pp,
        pcp=max(ep // (tp * dp), 1),
        expert_parallel=ep > 1,
        experts=0 if draft else experts,
        top_k=top_k,
        draft=step.Draft(experts=experts, top_k=top_k, fuses=fuses),
        max_batched_tokens=MAX_TOKENS,  # the scheduler has bounded the batch already
        fixed_mc2_capacity=capacity,
        fused_mc2=fused,
        quantization=quantization,
        flashcomm1=flashcomm1,
        flashcomm2=flashcomm2,
    )


def config_of(
    host: Any,
    vllm_config: Any,
    draft: bool,
    tp: int = 1,
    dp: int = 1,
    flashcomm: tuple[bool, bool] = (False, False),
) -> step.Config:
    """The plan's view of the model that is about to run."""
    device, parallel = device_of(host), vllm_config.parallel_config
    shape, ep, capacity, fused, quantization, fuses = (0, 1), 1, 0, 0, None, True
    pp = parallel.pipeline_parallel_size
    if has_experts(host, vllm_config, draft):
        own = draft and not host.is_moe_model(vllm_config)  # otherwise it shares the target's dispatchers
        shape = _experts(vllm_config.speculative_config.draft_model_config if own else vllm_config.model_config)
        if parallel.enable_expert_parallel and (ep := host.get_ep_group().world_size) > 1:
            capacity = host.get_mc2_tokens_capacity() or 0
            if device == "a5":  # there the original goes by the configured size, not the group's
                ep = parallel.world_size_across_dp // pp
            fused = int(host.get_ascend_config().enable_fused_mc2)
        if fused == 2:
            text = vllm_config.model_config.hf_text_config
            name = getattr(text, "moe_quantize", getattr(text, "quantize", None))
            quantization = name if isinstance(name, str) else None
            fuses = bool(host.speculative_enable_dispatch_gmm_combine_decode(vllm_config))
    return _built(device, tp, dp, pp, ep, shape, draft, capacity, fused, quantization, fuses, *flashcomm)
