"""A small worker with one of everything that sleep touches, on any device."""

import torch
import torch.distributed as dist

from eeexec.devices import Graphs
from eeexec.sleep import Sleeper

WIDTH = 16


class Block:
    """Memory hooks for one tensor. Its old storage really goes, so that a stale user cannot work."""

    def __init__(self, load, device):
        self.load, self.device, self.saved = load, device, None
        self.restore()

    def release(self, offload):
        self.saved = self.tensor.to("cpu", copy=True) if offload else None
        self.tensor.untyped_storage().resize_(0)
        self.tensor = None

    def restore(self):
        self.tensor = (self.load() if self.saved is None else self.saved).to(self.device)
        self.saved = None


class Registration:
    def __init__(self, block):
        self.block = block
        self.register()

    def register(self):
        self.address = self.block.tensor.data_ptr()

    def unregister(self):
        assert self.address == self.block.tensor.data_ptr()
        self.address = None


class Worker:
    """`reduce(tensor, communicator_name)` stands for an MC2 kernel."""

    def __init__(self, me, device="cpu", *, reduce=None, cache_rows=8, anchor=None):
        self.reduce = reduce
        self.groups = {name: me.group(name, device=device) for name in ("tp", "ep")}
        seeded = lambda: torch.Generator().manual_seed(me.rank)  # noqa: E731
        self.weights = Block(lambda: torch.randn(WIDTH, WIDTH, generator=seeded()), device)
        self.cache = Block(lambda: torch.full((cache_rows, WIDTH), 0.5), device)
        self.region = Registration(self.cache)
        self.refresh()
        self.rebuild()
        self.input = torch.linspace(-1, 1, 3 * WIDTH, device=device).view(3, WIDTH)
        self.graphs = Graphs(
            self.forward, lambda rows: (torch.zeros(rows, WIDTH, device=device),), (1, 4), device=device
        )
        self.graphs.capture()
        self.sleeper = Sleeper(
            device,
            groups=self.groups,
            graphs={"main": self.graphs},
            memory={"weights": self.weights, "kv_cache": self.cache},
            regions={"kv": self.region},
            dispatchers={"mc2": self.refresh},
            derived={"table": self.rebuild},
            anchor=anchor,
        )

    def refresh(self):
        self.communicator = self.groups["ep"].communicator_name

    def rebuild(self):
        self.table = self.cache.tensor[0]

    def forward(self, hidden):
        hidden = torch.tanh(hidden @ self.weights.tensor) + self.table
        if self.reduce:
            self.reduce(hidden, self.communicator)
        else:
            for group in self.groups.values():
                dist.all_reduce(hidden, group=group.process_group)
        return hidden

    def step(self):
        assert self.sleeper.state.can_run
        assert self.region.address == self.cache.tensor.data_ptr()
        assert self.communicator == self.groups["ep"].communicator_name
        return self.graphs.replay(4, self.input).tolist()


def cycle_every_way(me, worker):
    """Sleep and wake at each level and in each order, then replace a group. The output never changes."""
    first, sleeper = worker.step(), worker.sleeper
    torch.testing.assert_close(torch.tensor(first), worker.forward(worker.input).cpu(), atol=1e-2, rtol=1e-2)
    for level in (0, 1, 2):
        for wakes in ([None], [["weights"], ["kv_cache"]], [["kv_cache"], ["kv_cache"], ["weights"]]):
            sleeper.sleep(level)
            assert [group.alive for group in worker.groups.values()] == [level == 0] * 2
            for tags in wakes:
                assert level == 0 or not (sleeper.state.can_run or worker.graphs.captured)
                sleeper.wake(tags)
            assert worker.step() == first
    old = worker.groups["ep"]
    worker.groups["ep"] = me.group("resized", device=old.device)
    sleeper.recapture(groups={"ep": worker.groups["ep"]})
    old.destroy()
    assert worker.step() == first
    sleeper.sleep()
    assert not worker.groups["ep"].alive
    sleeper.wake()
    assert not old.alive
    return worker.step()
