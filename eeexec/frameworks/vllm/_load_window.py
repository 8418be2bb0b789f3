"""vLLM keeps a window of steps, and gives its policy only their sum. This puts the window in the policy's `EplbStats`.

All else still sees the sum: the loads that a resize starts from, and ROCm's test of whether a rearrangement pays.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from eeexec.frameworks._interface import need, reading
from eeexec.frameworks._placing import binned
from eeexec.frameworks.vllm.eplb import StatsPolicy, fitting_policy

# A rearrangement with any of these is a trial or a resize, and plans from the sum.
_SPECIAL = ("is_profile", "rank_mapping", "use_last_expert_load")


def install(module: ModuleType) -> None:
    if fitting_policy() is not StatsPolicy:  # Before 0.35, there is nothing to put the window in.
        return
    theirs = need("vllm", f"{module.__name__}:EplbState.rearrange", *_SPECIAL)
    stats_class = need("vllm", f"{module.__name__}:EplbStats")
    sync_allowed = need("vllm", f"{module.__name__}:gpu_sync_allowed")
    need("vllm", f"{module.__name__}:EplbState._allreduce_list")

    @functools.wraps(theirs)
    def rearrange(state: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(state, *args, **kwargs).arguments
        if any(given.get(name) for name in _SPECIAL) or not isinstance(state.policy, StatsPolicy):
            return theirs(state, *args, **kwargs)
        windows = iter(state._allreduce_list([_by_expert(model) for model in state.model_states.values()]))

        def stats_with_window(**fields: Any) -> Any:
            """vLLM makes one for each model, in order, whether it then plans at once or in the background."""
            window = next(windows)
            with sync_allowed():
                window = window if state.is_async else window.cpu()
            return stats_class(**fields | {"global_expert_load_window": window})

        vars(module)["EplbStats"] = stats_with_window
        try:
            return theirs(state, *args, **kwargs)
        finally:
            vars(module)["EplbStats"] = stats_class

    module.EplbState.rearrange = rearrange


@reading("vllm")
def _by_expert(model: Any) -> torch.Tensor:
    """This rank's loads, as [bin, layer, expert]. vLLM counts them by slot, and an empty slot is -1."""
    by_slot, _ = binned(model.expert_load_window)
    expert_of = model.physical_to_logical_map.long().expand_as(by_slot)
    loads = by_slot.new_zeros(*by_slot.shape[:2], model.model.num_logical_experts)
    return loads.scatter_add_(2, expert_of.clamp(min=0), by_slot * (expert_of >= 0))
