"""The settings of a vllm-ascend that selects by device type (0.23), read as a `step.Config`.

`host` is its `ascend_forward_context` module.
"""

import functools
from typing import Any

from eeexec.frameworks._interface import unknown
from eeplan import step
from eeplan.step._fields import MAX_TOKENS

_DEVICES = {"A2": "a2", "A3": "a3", "A5": "a5", "_310P": "310p"}


@functools.lru_cache(32)
def cached_config(experts: int = 0, top_k: int = 1, fuses: bool = True, **settings: Any) -> step.Config:
    """A config whose model, main or draft, has this shape. It is cached by value, so it cannot go stale."""
    draft = step.Draft(experts=experts, top_k=top_k, fuses=fuses)
    # The scheduler has bounded the batch already.
    return step.Config(experts=experts, top_k=top_k, draft=draft, max_batched_tokens=MAX_TOKENS, **settings)


def device_of(host: Any) -> str:
    kind = host.get_ascend_device_type()
    if kind._name_ not in _DEVICES:
        raise unknown("vllm-ascend", f"the device type is {kind}")
    return _DEVICES[kind._name_]


def graph_sizes_of(vllm_config: Any) -> tuple[int, ...]:
    compilation = vllm_config.compilation_config
    return (compilation.max_cudagraph_capture_size,) if compilation.cudagraph_capture_sizes else ()


def capacity_of(host: Any, vllm_config: Any, max_requests: int, decode_tokens: int) -> int:
    """The tokens that MC2's buffers take from one dp rank."""
    return step.Config(
        device=device_of(host),
        tp=vllm_config.parallel_config.tensor_parallel_size,
        max_batched_tokens=vllm_config.scheduler_config.max_num_batched_tokens or 1,
        max_requests=max_requests,
        decode_tokens=decode_tokens,
        graph_sizes=graph_sizes_of(vllm_config),
        prefill_mc2=bool(host.get_ascend_config().enable_prefill_mc2),
    ).mc2_capacity


def moe_settings(host: Any, vllm_config: Any, draft: bool, ranks: int = 1) -> dict[str, Any]:
    """What picks the collective of the model that is about to run; only the device if it is dense.

    `ranks` is tp * dp as the caller sets them. The other expert ranks are put down to pcp.
    """
    device = device_of(host)
    target_is_moe = host.is_moe_model(vllm_config)
    runs_experts = host.is_drafter_moe_model(vllm_config) if draft else target_is_moe
    if not runs_experts:
        return {"device": device}
    # The draft of a MoE target shares the target's dispatchers, so it goes by the target's shape.
    model = vllm_config.model_config if target_is_moe else vllm_config.speculative_config.draft_model_config
    text = model.hf_text_config
    parallel = vllm_config.parallel_config
    top_k = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    experts = max(model.get_num_experts(), top_k)  # vLLM finds no count in some MoE configs
    settings = {"device": device, "experts": experts, "top_k": top_k}
    if not parallel.enable_expert_parallel or (ep := host.get_ep_group().world_size) == 1:
        settings["expert_parallel"] = False
        return settings

    if device == "a5":  # there the original goes by the configured size, not the group's
        settings["pp"] = parallel.pipeline_parallel_size
        ep = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    settings["pcp"] = ep // ranks or 1
    settings["fixed_mc2_capacity"] = host.get_mc2_tokens_capacity() or 0
    if fused := int(host.get_ascend_config().enable_fused_mc2):
        settings["fused_mc2"] = fused
    if fused == 2:
        name = getattr(text, "moe_quantize", getattr(text, "quantize", None))
        settings["quantization"] = name if isinstance(name, str) else None
        settings["fuses"] = bool(host.speculative_enable_dispatch_gmm_combine_decode(vllm_config))
    return settings
