"""The HCCL group that vllm-ascend keeps only while it sleeps.

HCCL loses state that the ranks share when a process destroys its last communicator, so one small communicator over all
ranks must exist from before the model's groups go until their graphs are captured again.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import need

_PARALLEL_STATE = "vllm.distributed.parallel_state"


def anchor_name() -> str | None:
    """The name under which vllm-ascend gives a group the smallest buffer. None in versions that have no anchor."""
    return getattr(sys.modules.get("vllm_ascend.utils"), "SLEEP_LIFECYCLE_ANCHOR_GROUP_NAME", None)


class TemporaryAnchor:
    """Every method is collective."""

    def __init__(self) -> None:
        self._group: Any = None  # vLLM's registry holds it only weakly. One coordinator serves every sleep.

    @property
    def held(self) -> bool:
        return self._group is not None and self._group.device_group is not None

    def hold(self) -> None:
        if self._group is None:
            self._group = need("vllm", f"{_PARALLEL_STATE}:init_model_parallel_group")(
                [list(range(dist.get_world_size()))],
                need("vllm", f"{_PARALLEL_STATE}:get_world_group")().local_rank,
                "hccl",
                use_device_communicator=False,
                group_name=anchor_name(),
            )
        elif not self.held:
            self._group.restore_hccl()
        self._barrier()  # HCCL builds a communicator at its first collective.

    def on_every_rank(self, true_here: bool) -> bool:
        vote = torch.tensor([int(true_here)], device="cpu")
        dist.all_reduce(vote, op=dist.ReduceOp.MIN, group=self._group.cpu_group)
        return bool(vote)

    def release(self) -> bool:
        """Waits until every rank has come this far. False if the anchor was not held."""
        if not self.held:
            return False
        self._barrier()
        return bool(self._group.destroy_hccl())

    def _barrier(self) -> None:
        device = need("vllm-ascend", "torch:npu").current_device()
        dist.barrier(group=self._group.device_group, device_ids=[device])
