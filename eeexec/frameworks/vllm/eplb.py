"""Expert placement as vLLM's EPLB policy: `--worker-extension-cls eeexec.frameworks.vllm.eplb.UseEeplan`."""

import inspect

import torch

from eeexec.frameworks._interface import need, unknown
from eeplan import PlanError, experts
from eeplan._values import instance, whole

__all__ = ["DefaultEplbPolicy", "register"]

_PACKAGE = "vllm.distributed.eplb.policy"


class DefaultEplbPolicy:
    """Stands in for vLLM's class of this name, and keeps experts on their ranks where it can."""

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
        """`[layer, physical slot]` -> expert, for the loads `weight[layer, expert]`.

        The old map is wider than the new one when vLLM shrinks, and holds -1 for joiners when it grows.
        """
        loads = instance("weight", weight, torch.Tensor).detach().cpu().double().numpy()
        slots, rest = divmod(whole("num_replicas", num_replicas, 1), whole("num_ranks", num_ranks, 1))
        if rest:
            raise PlanError(f"num_replicas={num_replicas} does not fill {num_ranks} ranks; use a multiple")
        previous = None
        if old_global_expert_indices is not None:
            old = instance("old_global_expert_indices", old_global_expert_indices, torch.Tensor).cpu()
            if old.ndim != 2 or not old.numel() or old.shape[1] % slots:
                raise PlanError(
                    f"old_global_expert_indices has shape {tuple(old.shape)}; pass [layers, ranks x {slots}]"
                )
            previous = experts.Placement(old.reshape(len(old), -1, slots).numpy())
        placement = experts.place(loads, num_ranks, slots, previous=previous, nodes=num_nodes, groups=num_groups)
        return torch.tensor(placement.slots).flatten(1)


def register() -> None:
    """Make this the policy that vLLM calls "default". Every worker must call it before its model loads.

    vLLM's configuration accepts no other name, and its asynchronous mode insists on this one.
    """
    abstract, table = (
        need("vllm", f"{_PACKAGE}:AbstractEplbPolicy"),
        need("vllm", f"{_PACKAGE}:EPLB_POLICIES"),
    )
    if others := sorted(abstract.__abstractmethods__ - {"rebalance_experts"}):
        raise unknown("vllm", f"AbstractEplbPolicy also requires {', '.join(others)}")
    theirs = list(inspect.signature(need("vllm", f"{_PACKAGE}:AbstractEplbPolicy.rebalance_experts")).parameters)
    if theirs != list(inspect.signature(DefaultEplbPolicy.rebalance_experts).parameters):
        raise unknown("vllm", f"AbstractEplbPolicy.rebalance_experts takes {', '.join(theirs)}")
    if "default" not in table:
        raise unknown("vllm", "EPLB_POLICIES has no 'default'")
    table["default"] = abstract.register(DefaultEplbPolicy)


class _Extension:
    """Adds nothing to a worker. Looking it up as `UseEeplan`, as each worker does at start, registers."""


def __getattr__(name: str) -> type:
    if name != "UseEeplan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    register()
    return _Extension
