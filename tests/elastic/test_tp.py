"""The drivers with engines of two workers each, which own their groups and vote in every third step."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from eeexec.elastic import Experts, MemberDriver
from eeexec.errors import ExecError
from eeexec.groups import Group, connect_store
from eeplan import experts
from eeplan.elastic.protocol import Task
from tests.elastic.threads import HOST, Cluster

TP, EXPERTS, SLOTS, VOTE_EVERY = 2, 8, 2, 3
LOADS = np.ones((1, EXPERTS))


class Worker:
    """An expert's weight is its number. It keeps the groups that the tasks build."""

    def __init__(self, port, member, index):
        self.port, self.member, self.index = port, member, index
        self.groups = {}
        weights = [[(torch.tensor([-1]),) for _ in range(SLOTS)]]
        self.experts = Experts(weights, None, reload=lambda layer, expert: (torch.tensor([expert]),))

    def build(self, name, epoch, members):
        rank = members.index(self.member) * TP + self.index
        store = connect_store(HOST, self.port)
        self.groups[name] = Group(store, f"workers/{epoch}/{name}", rank, len(members) * TP, timeout=30)

    def found(self, world):
        self.build("serving", 0, world.ids)
        self.experts.placement = experts.place(LOADS, world.size * TP, SLOTS)
        row = self.experts.placement.slots[0, self.groups["serving"].rank]
        self.experts.weights[0][:] = [(torch.tensor([expert]),) for expert in row]

    def run(self, task, resize):
        if task is Task.CONNECT:
            self.build("bridge", resize.epoch, resize.bridge)
            if self.member in resize.after.ids:
                self.build("standby", resize.epoch, resize.after.ids)
        elif task is Task.MOVE:
            self.adopt = self.experts.stage(resize, self.groups["bridge"], LOADS)
        elif task is Task.SWITCH:
            self.adopt()
            self.groups["retired"], self.groups["serving"] = self.groups.get("serving"), self.groups.pop("standby")

    def reduce(self, values):
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.groups["serving"].process_group)
        return tensor.tolist()

    def step(self, vote):
        """The greatest vote, and whether some worker has each expert."""
        held = [int(weight) for (weight,) in self.experts.weights[0]]
        return self.reduce([vote, *(int(expert in held) for expert in range(EXPERTS))])

    def destroy(self, *names):
        for name in names:
            if group := self.groups.pop(name, None):
                group.destroy()


class Engine(threading.Thread):
    def __init__(self, port, member, deadlines, hooks):
        super().__init__(daemon=True)
        self.port, self.member, self.deadlines = port, member, deadlines
        self.workers = [Worker(port, member, index) for index in range(TP)]
        self.pool = ThreadPoolExecutor(2 * TP + 1)
        self.steps, self.missed_an_expert = 0, False
        self.driver, self.quit = None, False
        self.start()

    def on_workers(self, call):
        futures = [self.pool.submit(call, worker) for worker in self.workers]
        for future in as_completed(futures):
            if error := future.exception():
                raise ExecError(str(error))
        return futures[0].result()

    def run_task(self, task, resize, paused):
        if task is Task.MAX_COUNTERS:
            (self.steps,) = self.on_workers(lambda worker: worker.reduce([self.steps]))
        elif paused:
            self.on_workers(lambda worker: worker.run(task, resize))
        else:
            return self.pool.submit(self.on_workers, lambda worker: worker.run(task, resize))
        return None

    def run(self):
        runner = SimpleNamespace(
            run=self.run_task,
            release=lambda: self.on_workers(lambda worker: worker.destroy("bridge", "standby", "retired")),
            drop=lambda: self.on_workers(lambda worker: worker.destroy("serving")),
        )
        with self.pool, MemberDriver(HOST, self.port, self.member, runner, deadlines=self.deadlines) as driver:
            if driver.world:
                self.on_workers(lambda worker: worker.found(driver.world))
            self.driver = driver
            while driver.active and not self.quit:
                time.sleep(0.002)
                if driver.progress(wait=0.01):
                    self.step(driver)

    def step(self, driver):
        try:
            vote, *present = self.on_workers(lambda worker: worker.step(driver.vote))
        except ExecError as error:
            driver.step_failed(error)
            return
        self.missed_an_expert |= not all(present)
        self.steps += 1
        if self.steps % VOTE_EVERY == 0:
            driver.stepped(vote)


@pytest.fixture
def cluster():
    with Cluster(2, world={"experts": EXPERTS, "slots_per_rank": SLOTS, "tp": TP}, kind=Engine) as cluster:
        yield cluster


def test_growing_losing_an_engine_and_replacing_rank_0(cluster):
    cluster.resize(3)
    cluster.serves(0, 1, 2)
    cluster.engines[1].quit = True
    cluster.coordinator.lost(1)
    cluster.serves(0, 2)
    cluster.until(lambda: cluster.coordinator.state.idle)
    cluster.resize(2, leave=[0])
    cluster.serves(2, 3)
    assert not any(engine.missed_an_expert for engine in cluster.engines.values())
    assert [worker.groups["serving"].rank for member in (2, 3) for worker in cluster.engines[member].workers] == [
        0,
        1,
        2,
        3,
    ]
