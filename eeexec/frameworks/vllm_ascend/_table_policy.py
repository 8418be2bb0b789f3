"""Expert placement as a policy of vllm-ascend 0.23's own EPLB, which counts loads by slot."""

import numpy as np
import torch

from eeexec.frameworks import _placing
from eeplan import PlanError, experts
from eeplan.experts._loads import sum_by_expert


class TablePolicy:
    """Keeps the two rules that its worker checks: no expert twice on a rank, and none changes slot within one."""

    def rebalance_experts(
        self, current_expert_table: torch.Tensor, expert_workload: torch.Tensor
    ) -> tuple[int, list[int], torch.Tensor]:
        """Whether anything moves, the order in which to update the layers, and the new table.

        Both tables are `[layer, rank, slot]`. With policy type 3, the workload has a leading axis of samples.
        """
        old = experts.Placement(np.asarray(current_expert_table))
        by_slot = np.asarray(expert_workload, dtype=np.float64)
        if by_slot.shape[-3:] != old.slots.shape:
            raise PlanError(
                f"expert_workload has shape {by_slot.shape}",
                f"pass one load a slot, {old.slots.shape}",
                field="expert_workload",
            )
        window = sum_by_expert(by_slot.reshape(-1, old.layers, old.slots[0].size), old.slots)
        new = _placing.place(window, old.ranks, old.slots_per_rank, old)
        return int(new != old), list(range(old.layers)), torch.tensor(new.slots)
