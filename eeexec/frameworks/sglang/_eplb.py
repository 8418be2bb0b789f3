"""Expert placement as SGLang's EPLB algorithm. It starts from the placement in use, so few experts change rank."""

import inspect
import logging
from types import ModuleType
from typing import Any

import numpy as np
import torch

from eeexec.frameworks import _placing
from eeexec.frameworks._interface import need, unknown
from eeexec.frameworks._plugin import replace_everywhere
from eeplan import experts

log = logging.getLogger("eeexec.sglang")

# Whether each of SGLang's algorithms keeps a group of experts on one node.
_KEEPS_GROUPS = {
    "deepseek": False,
    "deepseek_vec": False,
    "deepseek_hierarchical": True,
    "deepseek_vec_hierarchical": True,
}


def install(expert_location: ModuleType) -> None:
    module = need("sglang", "sglang.srt.eplb.eplb_algorithms")
    theirs = need("sglang", f"{module.__name__}:rebalance_experts")
    if missing := sorted(_KEEPS_GROUPS.keys() - need("sglang", f"{module.__name__}:EplbAlgorithm").__members__.keys()):
        raise unknown("sglang", f"EplbAlgorithm has no {', '.join(missing)}")
    get_metadata = need("sglang", f"{expert_location.__name__}:get_global_expert_location_metadata")

    def rebalance_experts(
        tokens_per_expert: torch.Tensor,
        num_physical_experts: int,
        num_local_physical_experts: int,
        num_groups: int | None,
        num_nodes: int,
        algorithm: Any,
    ) -> Any:
        # Under elastic EP, ranks may be dead or differ on the placement in use.
        if algorithm.name not in _KEEPS_GROUPS:
            log.warning("eeplan leaves the EPLB algorithm %s to SGLang", algorithm.name)
            sizes = (num_physical_experts, num_local_physical_experts, num_groups, num_nodes)
            return theirs(tokens_per_expert, *sizes, algorithm)
        loads = tokens_per_expert.cpu().double().numpy()  # [step, layer, expert]
        ranks = num_physical_experts // num_local_physical_experts
        previous = None
        if (metadata := get_metadata()) is not None:  # There is none yet with --init-expert-location.
            in_use = metadata.physical_to_logical_map_cpu.numpy()
            previous = experts.Placement(in_use.reshape(len(in_use), -1, num_local_physical_experts))
        nodes = num_nodes if ranks % num_nodes == 0 else 1
        groups = num_groups if num_groups and _KEEPS_GROUPS[algorithm.name] else 1
        placement = _placing.place(loads, ranks, num_local_physical_experts, previous, nodes, groups)
        balance = placement.balance(loads.sum(axis=0))
        log.info("eeplan placed the experts; the busiest rank gets %.3f times the mean load", balance)
        return _maps(placement)

    arguments = list(inspect.signature(theirs).parameters)
    if arguments != list(inspect.signature(rebalance_experts).parameters):
        raise unknown("sglang", f"rebalance_experts takes {', '.join(arguments)}")
    _placing.limits()
    replace_everywhere(module, "rebalance_experts", rebalance_experts)


def _maps(placement: experts.Placement) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """By layer: the expert in each slot; the slots of each expert, padded with -1; and how many those are."""
    expert_of = placement.slots.reshape(placement.layers, -1)
    counts = placement.replicas
    slots_of = np.full((*counts.shape, counts.max()), -1)
    # A mask is filled in the order of layer, expert and replica, which is the order of slots sorted by expert.
    slots_of[np.arange(counts.max()) < counts[..., None]] = np.argsort(expert_of, kind="stable").ravel()
    return torch.tensor(expert_of), torch.tensor(slots_of), torch.tensor(counts)
