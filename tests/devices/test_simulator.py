"""The simulated accelerator is strict: code that breaks one of its rules gets a wrong result or an error."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.devices.harness import LONG, in_thread, simulated
from tests.devices.simulator import communicators, streams
from tests.sleep.worker import Worker


@simulated(1)
def test_threads_streams_and_graphs(me):
    assert in_thread(lambda: torch.zeros(1, device=me.kind).device.index).result() == 0
    dealt = [me.api.Stream() for _ in range(streams.POOL + 1)]
    assert dealt[0] is dealt[-1] and len(set(dealt)) == streams.POOL

    tensor = torch.zeros(1, device=me.device)
    me.api.synchronize()
    busy = me.api.current_stream().hold()
    tensor.fill_(5)
    with me.api.stream(dealt[0]):
        assert tensor.item() == 0  # Another stream does not wait.
    busy.set()
    assert tensor.item() == 5

    worker = Worker(me.local, me.device, reduce=communicators.mc2_all_reduce if me.kind == "npu" else None)
    for behind_its_back, fault in [
        (worker.groups["ep"].destroy, "is destroyed"),
        (lambda: worker.weights.release(False), "memory was released"),
    ]:
        behind_its_back()
        with pytest.raises(RuntimeError, match=fault):
            worker.graphs.replay(4, worker.input).tolist()


@simulated(2, kinds=["cuda"], may_die=[0, 1])
def test_a_watchdog_ends_the_survivor_of_a_plain_group(me):
    options = dist.ProcessGroupNCCL.Options()
    options.group_name = "plain"
    options._timeout = timedelta(seconds=LONG)
    group = dist.ProcessGroupNCCL(me.local.store(), me.rank, 2, options)
    tensor = torch.ones(1, device=me.device)
    group.allreduce([tensor], dist.AllreduceOptions()).wait()
    assert tensor.item() == 2
    me.lose_the_last_rank()
    group.allreduce([tensor], dist.AllreduceOptions()).wait()
    tensor.item()


def test_one_order_of_launches_is_told_from_a_ring():
    a, b, c = ("a", 0), ("b", 0), ("c", 0)
    assert communicators.have_one_order([[a, b], [b, c], [a, c]])
    assert not communicators.have_one_order([[a, b], [b, c], [c, a]])
