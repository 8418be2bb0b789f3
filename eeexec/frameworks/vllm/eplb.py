"""Expert placement as vLLM's EPLB policy.

`EEPLAN=experts` registers it, as does `--worker-extension-cls eeexec.frameworks.vllm.eplb.UseEeplan`.
"""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import torch

from eeexec.frameworks import _placing
from eeexec.frameworks._interface import need, unknown
from eeplan import PlanError, experts
from eeplan._values import instance, whole

__all__ = ["DefaultEplbPolicy", "register"]

_PACKAGE = "vllm.distributed.eplb.policy"
_STATS_FIELDS = ("global_expert_load_window", "num_replicas", "num_groups", "num_nodes", "num_gpus")


class DefaultEplbPolicy:
    """Stands in for vLLM 0.33's class of this name, and keeps experts on their ranks where it can."""

    @classmethod
    def rebalance_experts(
        cls,
        weight: torch.Tensor,
        num_replicas: int,
        num_groups: int,
        num_nodes: int,
        num_ranks: int,
        old_global_expert_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[layer, physical slot]` -> expert, for the loads `weight[layer, expert]` or a window of them.

        The old map is wider than the new one when vLLM shrinks, and holds -1 for joiners when it grows.
        """
        return rebalance(weight, num_replicas, num_groups, num_nodes, num_ranks, old_global_expert_indices)


def rebalance(
    weight: torch.Tensor,
    num_replicas: int,
    num_groups: int,
    nodes: int | Iterable[int],
    num_ranks: int,
    old_map: torch.Tensor | None,
) -> torch.Tensor:
    loads = instance("weight", weight, torch.Tensor).detach().cpu().double().numpy()
    slots, rest = divmod(whole("num_replicas", num_replicas, 1), whole("num_ranks", num_ranks, 1))
    if rest:
        raise PlanError(
            f"num_replicas={num_replicas} does not fill {num_ranks} ranks", "use a multiple", field="num_replicas"
        )
    previous = None
    if old_map is not None:
        old = instance("old_global_expert_indices", old_map, torch.Tensor).cpu()
        if old.ndim != 2 or not old.numel() or old.shape[1] % slots:
            raise PlanError(
                f"old_global_expert_indices has shape {tuple(old.shape)}",
                f"pass [layers, ranks x {slots}]",
                field="old_global_expert_indices",
            )
        previous = experts.Placement(old.reshape(len(old), -1, slots).numpy())
    return torch.tensor(_placing.place(loads, num_ranks, slots, previous, nodes, num_groups).slots).flatten(1)


class StatsPolicy:
    """The same policy for vLLM 0.35, which gathers the arguments in an `EplbStats`.

    Asynchronous planning pickles it into a process that loads no plugin, so it holds no state.
    """

    def rebalance_experts(self, stats: Any, old_global_expert_indices: torch.Tensor | None = None) -> torch.Tensor:
        return DefaultEplbPolicy.rebalance_experts(
            weight=stats.global_expert_load_window,  # By expert: the sum, or what `_load_window` put there.
            num_replicas=stats.num_replicas,
            num_groups=stats.num_groups,
            num_nodes=stats.num_nodes,
            num_ranks=stats.num_gpus,
            old_global_expert_indices=old_global_expert_indices,
        )


def _arguments(policy: Any) -> list[str]:
    return [name for name in inspect.signature(policy.rebalance_experts).parameters if name != "self"]


def fitting_policy() -> type:
    """Our class for the installed vLLM, made a virtual subclass of its `AbstractEplbPolicy`."""
    abstract = need("vllm", f"{_PACKAGE}:AbstractEplbPolicy")
    need("vllm", f"{_PACKAGE}:AbstractEplbPolicy.rebalance_experts")
    if others := sorted(abstract.__abstractmethods__ - {"rebalance_experts"}):
        raise unknown("vllm", f"AbstractEplbPolicy also requires {', '.join(others)}")

    theirs = _arguments(abstract)
    policy: type
    if theirs == _arguments(DefaultEplbPolicy):
        policy = DefaultEplbPolicy
    elif theirs == _arguments(StatsPolicy):
        _check_stats(need("vllm", f"{_PACKAGE}:EplbStats"))
        policy = StatsPolicy
    else:
        raise unknown("vllm", f"AbstractEplbPolicy.rebalance_experts takes {', '.join(theirs)}")
    abstract.register(policy)
    return policy


def _check_stats(stats: type) -> None:
    """A further field could be a constraint on the placement, which we would break without a word."""
    fields = [field.name for field in dataclasses.fields(stats)] if dataclasses.is_dataclass(stats) else []
    if set(fields) != set(_STATS_FIELDS):
        raise unknown("vllm", f"EplbStats has the fields [{', '.join(fields)}], not [{', '.join(_STATS_FIELDS)}]")


def register() -> None:
    """Make this the policy that vLLM calls "default". Every worker must call it before its model loads.

    vLLM's configuration accepts no other name.
    """
    table = need("vllm", f"{_PACKAGE}:EPLB_POLICIES")
    if "default" not in table:
        raise unknown("vllm", "EPLB_POLICIES has no 'default'")
    _placing.limits()
    table["default"] = fitting_policy()


class _Extension:
    """Adds nothing to a worker. Looking it up as `UseEeplan`, as each worker does at start, registers."""


def __getattr__(name: str) -> type:
    if name != "UseEeplan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    register()
    return _Extension
