import os

import pytest
import torch
import torch.distributed as dist

from eeexec import ExecError, PeerError, local


def _sum_twice(me):
    group, sums = me.group(), []
    for _ in range(2):
        group.restore()
        value = torch.tensor([me.rank + 1])
        dist.all_reduce(value, group=group.process_group)
        sums.append(value.item())
        group.destroy()
    with pytest.raises(ExecError, match="destroyed"):
        _ = group.process_group
    return sums


def test_a_group_works_again_after_destroy_and_restore():
    assert local.run(_sum_twice, 3) == [[6, 6]] * 3


def _rank_one_dies(me):
    if me.rank == 1:
        os._exit(1)
    return "done"


def test_a_dead_rank_is_named_unless_it_may_die():
    with pytest.raises(PeerError, match="rank 1 died"):
        local.run(_rank_one_dies, 2)
    assert local.run(_rank_one_dies, 2, may_die=[1]) == ["done", None]
