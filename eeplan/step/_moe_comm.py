"""Which collective carries tokens to their experts: one rule for every device, read from its limits."""

import enum
from typing import TYPE_CHECKING, NamedTuple

from eeplan.step._devices import Kernel

if TYPE_CHECKING:
    from eeplan.step._config import Config


class MoEComm(enum.Enum):
    """The collective of a MoE layer. Names and values are vllm-ascend's."""

    ALLGATHER = 0
    MC2 = 1
    ALLTOALL = 2
    FUSED_MC2 = 3


Choice = tuple[MoEComm | None, str]


class Choices(NamedTuple):
    """A model's collective, with its reason, for steps up to the MC2 capacity and for larger ones."""

    capacity: int
    within: Choice
    beyond: Choice

    def at(self, tokens: int) -> Choice:
        return self.within if tokens <= self.capacity else self.beyond


def plan_choices(config: "Config", experts: int, top_k: int, *, draft_quantization: str | None) -> Choices:
    """`draft_quantization` is None for the main model."""
    if not experts:
        return _always(config, None, "the model has no experts")
    if config.ep == 1:
        return _always(config, MoEComm.ALLGATHER, "experts are not spread over ranks")
    if config.lora:
        return _always(config, MoEComm.ALLTOALL, "LoRA on experts that are spread over ranks needs all-to-all")

    refusals = {}
    for setting in _asked_for(config):
        if setting != "fused_mc2":  # without such a kernel, MC2's own fused form may serve
            refusals[setting] = f"{config.device.name} has no such kernel"
    for kernel in _kernels_asked_for(config):
        obstacle = _against_kernel(config, kernel, draft_quantization)
        if obstacle is None:
            return _always(config, MoEComm.FUSED_MC2, f"the {kernel.setting} kernel serves every step")
        refusals[kernel.setting] = obstacle

    capacity, (within, why_within), (beyond, why_beyond) = _by_size(config, experts, top_k, "fused_mc2" in refusals)
    notes = "".join(f"; no {setting}, as {obstacle}" for setting, obstacle in refusals.items())
    return Choices(capacity, (within, why_within + notes), (beyond, why_beyond + notes))


def buffered_kernel(config: "Config") -> Kernel | None:
    """The kernel with buffers of its own that this engine allocates, if there is one."""
    if config.ep == 1 or config.lora:
        return None
    for kernel in _kernels_asked_for(config):
        if kernel.tokens_per_rank is not None and _against_kernel(config, kernel, None) is None:
            return kernel
    return None


def _always(config: "Config", comm: MoEComm | None, reason: str) -> Choices:
    return Choices(config.mc2_capacity, (comm, reason), (comm, reason))


def _asked_for(config: "Config") -> list[str]:
    settings = {"deepgemm": config.deepgemm, "mega_moe": config.mega_moe, "fused_mc2": config.fused_mc2 == 1}
    return [setting for setting, on in settings.items() if on]


def _kernels_asked_for(config: "Config") -> list[Kernel]:
    return [kernel for kernel in config.device.kernels if kernel.setting in _asked_for(config)]


def _against_kernel(config: "Config", kernel: Kernel, draft_quantization: str | None) -> str | None:
    if kernel.max_ranks is not None and config.ep > kernel.max_ranks:
        return f"ep={config.ep} is above {kernel.max_ranks}"
    if kernel.tokens_per_rank is not None and not config.experts:
        return "the main model has no experts"
    taken = kernel.draft_quantizations
    if taken and draft_quantization is not None and draft_quantization not in taken:
        return f"the draft's experts are not {' or '.join(taken)}"
    return None


def _by_size(config: "Config", experts: int, top_k: int, fusing_refused: bool) -> Choices:
    """MC2 while a step fits its buffers, and the device's other collective beyond."""
    capacity = config.mc2_capacity
    if obstacle := _against_mc2(config, experts):
        return _always(config, *_without_mc2(config, top_k, obstacle))

    fits = f"the step fits the MC2 capacity of {capacity}"
    if not config.fused_mc2 or fusing_refused:
        within = MoEComm.MC2, fits
    elif unfused := _against_fusing(config):
        within = MoEComm.MC2, f"{fits}; not fused, as {unfused}"
    elif config.fused_mc2 == 1:
        reason = f"fused_mc2=1 and ep={config.ep} is at most {config.device.fused_max_ranks}"
        return _always(config, MoEComm.FUSED_MC2, reason)
    else:
        within = MoEComm.FUSED_MC2, f"{fits}, and fused_mc2=2"
    return Choices(capacity, within, _without_mc2(config, top_k, f"the step exceeds the MC2 capacity of {capacity}"))


def _against_mc2(config: "Config", experts: int) -> str | None:
    device = config.device
    each = experts // config.ep
    if not device.mc2:
        return f"{device.name} has no MC2"
    if config.ep < device.mc2_min_ranks:
        return f"MC2 needs {device.mc2_min_ranks} ranks or more, and ep={config.ep}"
    if device.mc2_max_experts_per_rank is not None and each > device.mc2_max_experts_per_rank:
        return f"MC2 takes at most {device.mc2_max_experts_per_rank} experts a rank, not {each}"
    return None


def _against_fusing(config: "Config") -> str | None:
    device = config.device
    if not device.fused_mc2:
        return f"{device.name} has no fused kernel"
    if config.fused_mc2 == 1:
        return f"ep={config.ep} is above {device.fused_max_ranks}" if config.ep > device.fused_max_ranks else None
    if config.quantization != "w8a8_dynamic":
        return "the weights are not w8a8_dynamic"
    if config.draft is not None and not config.draft.fuses:
        return "the draft model cannot be"
    return None


def _without_mc2(config: "Config", top_k: int, why: str) -> Choice:
    """All-gather copies a token to every rank, all-to-all to `top_k` at most: the fewer copies win."""
    name = config.device.name
    rule = config.device.all_to_all
    if rule == "always":
        return MoEComm.ALLTOALL, f"{why}; {name} falls back to all-to-all"
    if rule == "never":
        return MoEComm.ALLGATHER, f"{why}; {name} falls back to all-gather"
    ranks = config.ep * config.pp if rule == "world>top_k" else config.ep
    if ranks > top_k:
        return MoEComm.ALLTOALL, f"{why}; {ranks} ranks are more than top_k={top_k}"
    return MoEComm.ALLGATHER, f"{why}; {ranks} ranks are no more than top_k={top_k}"
