"""The work of one resize on one engine: its tasks, and the groups and weights that they leave behind."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch
import torch.distributed as dist

from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group, connect_store
from eeexec.sleep import Sleeper
from eeplan import elastic
from eeplan._values import MAX_INT, whole


class Hooks(Protocol):
    """What an engine supplies. A hook that raises fails its task, and the machine decides what follows."""

    counters: tuple[int, int, int]
    """(running, wave, step). In the pause it is read, then set to the greatest of each over the new world."""

    @property
    def sleeper(self) -> Sleeper | None:
        """If there is one, it recaptures the graphs in the pause, and keeps sleeps and resizes apart."""

    def stage(self, resize: elastic.Resize, bridge: Group) -> Callable[[], None]:
        """In the background, with all of `resize.bridge`: fetch weights, touching none that serve.

        The result adopts them in the pause; an abort just drops it. `Experts.stage` does this for experts.
        On an accelerator, background hooks run on a stream of their own, which has ended its work before the pause.
        """

    def kv_memory(self) -> int | None:
        """In the background: the bytes that this engine has for its KV cache, or None if it cannot tell."""

    def warm_up(self, kv_memory: int | None) -> None:
        """In the background, on a joiner alone: allocate the least `kv_memory` of all, and warm the kernels."""

    def switch(self, world: elastic.World, groups: Mapping[str, Group]) -> None:
        """In the pause, without collectives: take up the new rank, groups and step configuration."""


def meet(store: dist.Store, epoch: int, size: int, give_up: Callable[[], bool]) -> None:
    """Wait for all to arrive. A process may take minutes to start, longer than any group should wait."""
    key = f"eeplan/elastic/arrived/{epoch}"
    arrived = store.add(key, 1)
    while arrived < size:
        if give_up():
            raise PeerError(f"only {arrived} of {size} members arrived for epoch {epoch}")
        time.sleep(0.02)
        arrived = store.add(key, 0)


def connect(
    store: dist.Store, world: elastic.World, member: int, devices: Mapping[str, str], timeout: float
) -> dict[str, Group]:
    """One group of `world` for each name in `devices`."""
    groups: dict[str, Group] = {}
    try:
        for name, device in devices.items():
            key = f"elastic/{world.epoch}/groups/{name}"
            groups[name] = Group(store, key, world.rank(member), world.size, device=device, timeout=timeout)
    except BaseException:
        destroy(groups.values())
        raise
    return groups


def destroy(groups: Iterable[Group]) -> None:
    for group in groups:
        group.destroy()


def _reduce(group: Group, values: Iterable[int], op: dist.ReduceOp.RedOpType) -> list[int]:
    with group.guard():
        tensor = torch.tensor(list(values), dtype=torch.int64, device=group.indexed_device)
        dist.all_reduce(tensor, op, group.process_group)
    return tensor.tolist()


class Attempt:
    """Has one method for each `protocol.Task`, under the task's name."""

    def __init__(
        self,
        resize: elastic.Resize,
        member: int,
        hooks: Hooks,
        serving: dict[str, Group],
        devices: Mapping[str, str],
        address: tuple[str, int],
        timeout: float,
    ) -> None:
        self.resize = resize
        self.member = member
        self.hooks = hooks
        self.serving = serving
        self.devices = devices
        self.address = address
        self.timeout = timeout
        self.over = threading.Event()
        self._spare: dict[str, Group] = {}  # The standby groups, and after the switch the retired ones.
        self._bridges: list[Group] = []
        self._adopt: Callable[[], None] | None = None
        self._kv_memory: int | None = None

    def release(self) -> None:
        """Free what does not serve. A task that is still running must call this again when it ends."""
        self._adopt = None
        destroy([*self._bridges, *self._spare.values()])

    def connect(self) -> None:
        store = connect_store(*self.address, self.timeout)
        members = self.resize.bridge
        key = f"elastic/{self.resize.epoch}/bridge"
        meet(store, self.resize.epoch, len(members), self.over.is_set)
        rank = members.index(self.member)
        device = next(iter(self.devices.values()))
        self._bridges.append(Group(store, key, rank, len(members), device=device, timeout=self.timeout))
        if self.member in self.resize.after.ids:
            self._spare = connect(store, self.resize.after, self.member, self.devices, self.timeout)

    def warm_group(self) -> None:
        for group in (self.serving if self.resize.after.warm_in_pause else self._spare).values():
            _reduce(group, [0], dist.ReduceOp.SUM)

    def move(self) -> None:
        self._adopt = self.hooks.stage(self.resize, self._bridges[0])
        if not callable(self._adopt):
            raise ExecError(f"hooks.stage returned {self._adopt!r}; return a function that adopts the weights")

    def min_kv_memory(self) -> None:
        mine = self.hooks.kv_memory() if self.member in self.resize.after.ids else None
        offer = MAX_INT if mine is None else whole("kv_memory", mine, 1)
        (least,) = _reduce(self._bridges[0], [offer], dist.ReduceOp.MIN)
        self._kv_memory = None if least == MAX_INT else least

    def warm_up(self) -> None:
        self.hooks.warm_up(self._kv_memory)

    def finish_move(self) -> None:
        if self._adopt:
            self._adopt()
            self._adopt = None

    def switch(self) -> None:
        self.finish_move()
        retired = dict(self.serving)
        self.serving.update(self._spare)
        self._spare = retired
        self.hooks.switch(self.resize.after, dict(self.serving))

    def max_counters(self) -> None:
        running, wave, step = _reduce(next(iter(self.serving.values())), self.hooks.counters, dist.ReduceOp.MAX)
        self.hooks.counters = running, wave, step

    def capture(self) -> None:
        if sleeper := self.hooks.sleeper:
            sleeper.recapture(groups={k: g for k, g in self.serving.items() if k in sleeper.state.groups})
