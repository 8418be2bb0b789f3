"""Expert placement as a policy of vllm-ascend 0.35, which hands a window to any policy that prepares one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eeexec.frameworks._interface import need
from eeexec.frameworks._placing import binned
from eeexec.frameworks.vllm.eplb import rebalance

PREPARED = "vllm_ascend.distributed.eplb.policy:PreparedLoadStats"


class WindowPolicy:
    """vLLM pickles it into a process that loads no plugin, so it imports vllm-ascend only to prepare a window."""

    def __init__(self, keeps_groups: bool) -> None:
        self._keeps_groups = keeps_groups

    def prepare_local_load_stats(self, load_samples: torch.Tensor) -> Any:
        sums, steps = binned(load_samples)
        return need("vllm-ascend", PREPARED)(sums, np.array(steps))

    def rebalance_experts(
        self,
        stats: Any,
        num_replicas: Any = None,
        num_groups: Any = None,
        num_nodes: Any = None,
        num_ranks: Any = None,
        old_global_expert_indices: torch.Tensor | None = None,
        *,
        last_committed_mean_ratios: NDArray[np.float64] | None = None,
        rank_node_ids: NDArray[np.int64] | None = None,
    ) -> torch.Tensor:
        """vllm-ascend passes the prepared window and every argument. vLLM passes an `EplbStats` and the old map."""
        if num_ranks is None:
            second_argument = num_replicas
            old = second_argument if old_global_expert_indices is None else old_global_expert_indices
            groups = stats.num_groups if self._keeps_groups else 1
            loads = stats.global_expert_load_window
            return rebalance(loads, stats.num_replicas, groups, stats.num_nodes, stats.num_gpus, old)
        groups = num_groups if self._keeps_groups else 1
        nodes = num_nodes if rank_node_ids is None else rank_node_ids
        return rebalance(stats.values, num_replicas, groups, nodes, num_ranks, old_global_expert_indices)
