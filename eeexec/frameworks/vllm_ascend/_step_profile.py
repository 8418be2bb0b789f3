"""The settings of a vllm-ascend that selects by hardware profile (0.35), read as a `step.Config`.

`host` is its `ascend_forward_context` module. Settings are read on every call, and configs are cached by value.
"""

import functools
from typing import Any, NamedTuple

import attrs

from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm_ascend._step_host import their_comm
from eeplan import step
from eeplan.step._fields import MAX_TOKENS

# Our profile, by theirs: its policy, whether it has MegaMoE, and whether that is the one for MXFP weights.
_PROFILES = {
    ("CAPACITY_AND_EXPERT_DENSITY", True, False): "a2",
    ("FUSED_OR_CAPACITY", True, False): "a3",
    ("CAPACITY_AND_WORLD_SIZE", True, True): "a5",
    ("CAPACITY_AND_EXPERT_DENSITY", False, False): "a6",
    ("ALLGATHER", False, False): "310p",
}
_FUSED_MC2 = step.MoEComm.FUSED_MC2


def profile_of(host: Any) -> str:
    """The name, in `step.PROFILES`, of the hardware that this vllm-ascend was built for."""
    profile = host.get_current_hardware_profile()
    return _named(profile.moe_comm_policy._name_, profile.capabilities)


@functools.lru_cache(8)
def _named(policy: str, capabilities: frozenset[Any]) -> str:
    has = {capability.name for capability in capabilities}
    name = _PROFILES.get((policy, "CANN_MEGAMOE" in has, "CANN_MEGAMOE_MXFP" in has))
    if name is None:
        kernels = ", ".join(sorted(each for each in has if "MEGAMOE" in each)) or "no MegaMoE"
        raise unknown("vllm-ascend", f"its hardware profile has the policy {policy} with {kernels}")
    return name


@reading("vllm-ascend")
def check_limits(host: Any) -> None:
    """Refuses a profile that we lack, and limits that are not those of `step.PROFILES`."""
    profile_of(host)
    device = step.PROFILES["a5"]
    mega_moe = next(kernel for kernel in device.kernels if kernel.setting == "mega_moe")
    limits = {
        "_MC2_TOKENS_PER_RANK_LIMIT": device.mc2_tokens_per_rank,
        "_DISPATCH_FFN_COMBINE_TOKENS_PER_RANK_LIMIT": device.mc2_tokens_per_rank,
        "_MEGA_MOE_TOKENS_PER_RANK_LIMIT": mega_moe.tokens_per_rank,
    }
    for name, ours in limits.items():
        if getattr(host, name) != ours:
            raise unknown("vllm-ascend", f"its {name} is {getattr(host, name)}, not {ours}")
    taken = {each.name.lower() for each in host.A5_SUPPORT_MEGA_MOE_QUANT_TYPES}
    if taken != set(mega_moe.draft_quantizations):
        raise unknown("vllm-ascend", f"its MegaMoE takes drafts in {', '.join(sorted(taken))}")


class _Selector(NamedTuple):
    """The original sizes its fused kernels by the live expert group, and on most hardware the rest by the settings.

    `unfused` is there only if those two sizes differ, as they can for a draft's settings.
    """

    config: step.Config
    unfused: step.Config | None

    def choose(self, tokens: int | None, *, draft: bool, layer: int | None = None) -> step.MoEComm | None:
        comm, _ = step.choose_moe_comm(self.config, tokens or 0, draft=draft, layer=layer)
        if self.unfused is not None and comm is not _FUSED_MC2:
            comm, _ = step.choose_moe_comm(self.unfused, tokens or 0, draft=draft, layer=layer)
        return comm


@functools.lru_cache(32)
def _selector(
    profile: str,
    main_is_moe: bool,
    experts: int,
    top_k: int,
    quantizations: tuple[str, ...],
    ranks: int = 1,
    configured_ranks: int = 1,
    capacity: int = 0,
    fused: bool = False,
    mega_moe: bool = False,
    deepgemm: bool = False,
    lora: bool = False,
) -> _Selector:
    config = step.Config(
        device=step.PROFILES[profile],
        dp=ranks,
        experts=experts if main_is_moe else 0,
        top_k=top_k,
        draft=step.Draft(experts=experts, top_k=top_k, quantizations=quantizations),
        max_batched_tokens=MAX_TOKENS,  # the scheduler has bounded the batch already
        fixed_mc2_capacity=capacity,
        fused_mc2=int(fused),
        mega_moe=mega_moe,
        deepgemm=deepgemm,
        lora=lora,
    )
    if configured_ranks == ranks or lora or config.device.all_to_all == "always":
        return _Selector(config, None)
    return _Selector(config, attrs.evolve(config, dp=configured_ranks, fused_mc2=0, mega_moe=False, deepgemm=False))


def _top_k(model: Any) -> int:
    text = model.hf_text_config
    for name in ("num_experts_per_tok", "num_experts_per_token", "top_k_experts"):
        if top_k := getattr(text, name, None):
            return int(top_k)
    return 1


def _read(host: Any, vllm_config: Any, draft: bool, quantizations: tuple[str, ...]) -> _Selector | None:
    """What picks the collective of the model that is about to run; None if it is dense."""
    speculative = getattr(vllm_config, "speculative_config", None) if draft else None
    draft_model = getattr(speculative, "draft_model_config", None)
    main_is_moe = host.is_moe_model(vllm_config)
    runs_experts = main_is_moe if draft_model is None else host.is_drafter_moe_model(vllm_config)
    if not runs_experts:
        return None

    profile = profile_of(host)
    parallel = vllm_config.parallel_config
    if not parallel.enable_expert_parallel or (group := host.get_ep_group()).world_size == 1:
        return _selector(profile, main_is_moe, experts=1, top_k=1, quantizations=quantizations)
    top_k = _top_k(vllm_config.model_config if draft_model is None else draft_model)
    fused = host.get_ascend_config().enable_fused_mc2 == 1
    has_deepgemm = getattr(group, "_deepgemm_supported", False) is True
    return _selector(
        profile,
        main_is_moe,
        experts=max(_experts(vllm_config.model_config, profile), top_k),
        top_k=top_k,
        quantizations=quantizations,
        ranks=group.world_size,
        configured_ranks=parallel.world_size_across_dp // parallel.pipeline_parallel_size,
        capacity=host.get_standard_mc2_capacity(parallel.tensor_parallel_size) or 0,
        fused=fused,
        mega_moe=fused and bool(host.is_mega_moe_supported()),
        deepgemm=has_deepgemm and bool(host.is_deepgemm_mega_moe_requested(vllm_config)),
        lora=getattr(vllm_config, "lora_config", None) is not None,
    )


def _experts(model: Any, profile: str) -> int:
    """The model's count where the hardware's rule goes by it. vLLM finds none in some MoE configs."""
    if step.PROFILES[profile].mc2_max_experts_per_rank is None:
        return 0
    return int(model.get_num_experts())


def select(host: Any, num_tokens: int | None, vllm_config: Any, draft: bool, quant_type: Any) -> Any:
    quantizations = () if quant_type is None else (quant_type._name_,)
    selector = _read(host, vllm_config, draft, quantizations)
    return None if selector is None else their_comm(host, selector.choose(num_tokens, draft=draft))


def draft_routes(host: Any, num_tokens: int | None, vllm_config: Any) -> tuple[Any, dict[str, Any]]:
    speculative = getattr(vllm_config, "speculative_config", None)
    model = vllm_config.model_config if speculative is None else getattr(speculative, "draft_model_config", None)
    layers = getattr(model, "draft_moe_quant_types", None)  # set once the draft has loaded
    if not layers:
        quant_type = getattr(model, "draft_moe_quant_type", None)
        return select(host, num_tokens, vllm_config, draft=True, quant_type=quant_type), {}

    quantizations = tuple(quant_type._name_ for quant_type in layers.values())
    selector = _read(host, vllm_config, draft=True, quantizations=quantizations)
    if selector is None:
        return None, {}
    routes = {}
    if selector.config._draft_layers:
        for layer, name in enumerate(layers):
            routes[name] = their_comm(host, selector.choose(num_tokens, draft=True, layer=layer))
    return their_comm(host, selector.choose(num_tokens, draft=True)), routes


def capacity_of(host: Any, vllm_config: Any, max_requests: int, decode_tokens: int) -> int:
    """The tokens that the MC2 or MegaMoE buffers take from one dp rank."""
    tp = vllm_config.parallel_config.tensor_parallel_size
    # The weights are laid out by the host's own verdict, so the buffers go by it too.
    mega_moe = bool(host.use_cann_megamoe(vllm_config))
    prefill_mc2 = bool(host.get_ascend_config().enable_prefill_mc2)
    settings: dict[str, Any] = {}
    if mega_moe or prefill_mc2:
        full_batch = vllm_config.scheduler_config.max_num_batched_tokens
        settings["max_batched_tokens"] = host.get_pcp_profile_num_tokens(vllm_config, full_batch, max_requests)
    elif vllm_config.compilation_config.cudagraph_capture_sizes:
        largest = _largest_graph(vllm_config, decode_tokens)
        if largest == 0:
            return 0
        settings["graph_sizes"] = (largest,)
    if mega_moe:
        settings.update(mega_moe=True, experts=1, dp=host.get_ep_group().world_size // tp or 1)
    config = step.Config(
        device=step.PROFILES[profile_of(host)],
        tp=tp,
        max_requests=max_requests,
        decode_tokens=decode_tokens,
        prefill_mc2=prefill_mc2,
        **settings,
    )
    return config.fused_capacity


def _largest_graph(vllm_config: Any, decode_tokens: int) -> int:
    """The main model's. Where decode graphs have a grid of their own, the overall largest may be a draft's."""
    compilation = vllm_config.compilation_config
    requests = compilation.decode_cudagraph_capture_request_sizes
    if requests is None:
        return int(compilation.max_cudagraph_capture_size)
    full_batch = vllm_config.scheduler_config.max_num_batched_tokens
    shapes = need("vllm-ascend", "vllm.config.compilation:decode_cudagraph_capture_shapes")(
        requests,
        vllm_config.get_decode_cudagraph_query_lens(decode_tokens),
        min(full_batch, compilation.max_decode_cudagraph_capture_tokens or full_batch),
    )
    sizes = [count * query_len for count, query_len in shapes]
    return int(max([compilation.max_prefill_cudagraph_capture_tokens or 0, *sizes]))
