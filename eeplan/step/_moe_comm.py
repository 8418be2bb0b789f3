"""Which collective carries tokens to their experts: one rule for every device, read from its limits."""

import enum
from typing import TYPE_CHECKING, NamedTuple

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


def plan_choices(config: "Config", experts: int, top_k: int) -> Choices:
    device, ep, capacity = config.device, config.ep, config.mc2_capacity

    def always(comm: MoEComm | None, reason: str) -> Choices:
        return Choices(capacity, (comm, reason), (comm, reason))

    if not experts:
        return always(None, "the model has no experts")
    if ep == 1:
        return always(MoEComm.ALLGATHER, "experts are not spread over ranks")
    if obstacle := _against_mc2(config, experts):
        return always(*_without_mc2(config, top_k, obstacle))

    unfused = _against_fusing(config)
    if config.fused_mc2 == 1 and not unfused:
        return always(MoEComm.FUSED_MC2, f"fused_mc2=1 and ep={ep} is at most {device.fused_max_ranks}")
    fits = f"the step fits the MC2 capacity of {capacity}"
    if not config.fused_mc2:
        within = MoEComm.MC2, fits
    elif unfused:
        within = MoEComm.MC2, f"{fits}; not fused, as {unfused}"
    else:
        within = MoEComm.FUSED_MC2, f"{fits}, and fused_mc2=2"
    return Choices(capacity, within, _without_mc2(config, top_k, f"the step exceeds the MC2 capacity of {capacity}"))


def _against_mc2(config: "Config", experts: int) -> str | None:
    device, each = config.device, experts // config.ep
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
    name, rule = config.device.name, config.device.all_to_all
    if rule == "always":
        return MoEComm.ALLTOALL, f"{why}; {name} falls back to all-to-all"
    if rule == "never":
        return MoEComm.ALLGATHER, f"{why}; {name} falls back to all-gather"
    ranks = config.ep * config.pp if rule == "world>top_k" else config.ep
    if ranks > top_k:
        return MoEComm.ALLTOALL, f"{why}; {ranks} ranks are more than top_k={top_k}"
    return MoEComm.ALLGATHER, f"{why}; {ranks} ranks are no more than top_k={top_k}"
