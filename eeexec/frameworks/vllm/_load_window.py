"""vLLM keeps a window of steps, and gives its policy only their sum. This gives the policy the window.

During a rearrangement, the window takes the sum's place in each `EplbStats`. Before 0.35, a synchronous rearrangement
makes none and calls the policy with the sum, so there it takes the sum's place in that call.

All else still sees the sum: the loads that a resize starts from, and ROCm's test of whether a rearrangement pays.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from eeexec.frameworks._interface import need, reading
from eeexec.frameworks._placing import binned
from eeexec.frameworks.vllm.eplb import DefaultEplbPolicy, StatsPolicy

# A rearrangement with any of these is a trial or a resize, and plans from the sum.
_SPECIAL = ("is_profile", "rank_mapping", "use_last_expert_load")


def install(module: ModuleType) -> None:
    theirs = need("vllm", f"{module.__name__}:EplbState.rearrange", *_SPECIAL)
    stats_class = need("vllm", f"{module.__name__}:EplbStats")
    sync_allowed = need("vllm", f"{module.__name__}:gpu_sync_allowed")
    need("vllm", f"{module.__name__}:EplbState._allreduce_list")

    @functools.wraps(theirs)
    def rearrange(state: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(state, *args, **kwargs).arguments
        takes_tensor = state.policy is DefaultEplbPolicy
        is_ours = takes_tensor or isinstance(state.policy, StatsPolicy)
        if not is_ours or any(given.get(name) for name in _SPECIAL):
            return theirs(state, *args, **kwargs)

        # vLLM plans for each model once, in this order.
        windows = [_over_all_ranks(state, model) for model in state.model_states.values()]
        if not state.is_async:
            with sync_allowed():
                windows = [window.cpu() for window in windows]

        def stats_with_window(**fields: Any) -> Any:
            return stats_class(**fields | {"global_expert_load_window": windows.pop(0)})

        def rebalance_window(total: torch.Tensor, *rest: Any) -> torch.Tensor:
            return DefaultEplbPolicy.rebalance_experts(windows.pop(0), *rest)

        if takes_tensor and not state.is_async:
            with_window = _replaced(state, "policy", SimpleNamespace(rebalance_experts=rebalance_window))
        else:
            with_window = _replaced(module, "EplbStats", stats_with_window)
        with with_window:
            return theirs(state, *args, **kwargs)

    module.EplbState.rearrange = rearrange


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@reading("vllm")
def _over_all_ranks(state: Any, model: Any) -> torch.Tensor:
    """A model's loads as [bin, layer, expert]. Each rank counts its own, by slot, and an empty slot's expert is -1."""
    by_slot, _ = binned(model.expert_load_window)
    expert_of = model.physical_to_logical_map.long().expand_as(by_slot)
    loads = by_slot.new_zeros(*by_slot.shape[:2], model.model.num_logical_experts)
    loads.scatter_add_(2, expert_of.clamp(min=0), by_slot.masked_fill(expert_of < 0, 0))
    summed: torch.Tensor = state._allreduce_list([loads])[0]
    return summed
