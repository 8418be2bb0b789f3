"""A cluster of the least engines that can be, one thread each."""

import queue
import threading
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist

from eeexec.devices import Graphs
from eeexec.elastic import CoordinatorDriver, EngineDriver
from eeexec.errors import ExecError
from eeexec.groups import serve_store
from eeexec.sleep import Sleeper
from eeplan.elastic import Deadlines, Status, World

HOST = "127.0.0.1"


class Engine(threading.Thread):
    def __init__(self, port, member, deadlines, hooks):
        super().__init__(daemon=True)
        self.port, self.member, self.deadlines = port, member, deadlines
        self.counters, self.sleeper = (member % 2, 10 - member, 100 + member), None
        self.steps, self.captures, self.memory = 0, [], None
        self.driver = self.error = self.sleep_at = None
        self.silent = self.quit = False
        self.orders = queue.SimpleQueue()
        vars(self).update(hooks)
        self.start()

    def stage(self, resize, bridge):
        return lambda: None

    def kv_memory(self):
        return {0: 700, 1: 500}.get(self.member)

    def warm_up(self, kv_memory):
        self.memory = kv_memory

    def switch(self, world, groups):
        self.group = groups["ep"]
        if self.sleeper is None:
            graphs = Graphs(torch.neg, self.inputs, [1])
            graphs.capture()
            self.sleeper = Sleeper(groups=groups, graphs={"main": graphs})

    def inputs(self, rows):
        self.captures.append(self.group.size)
        return (torch.zeros(rows),)

    def run(self):
        try:
            with EngineDriver(HOST, self.port, self.member, self, deadlines=self.deadlines) as driver:
                if driver.world:
                    self.switch(driver.world, driver.groups)
                self.driver = driver
                while driver.active and not self.quit:
                    time.sleep(0.005)
                    if not self.orders.empty():
                        self.orders.get()()
                    if not self.silent and driver.progress(wait=0.01) and self.sleeper.state.can_run:
                        self.step(driver)
        except ExecError as error:
            self.error = str(error)

    def step(self, driver):
        vote = torch.tensor([driver.vote])
        try:
            dist.all_reduce(vote, dist.ReduceOp.MAX, self.group.process_group)
        except RuntimeError as error:
            return driver.step_failed(error)
        self.steps += 1
        driver.stepped(int(vote))
        if self.steps == self.sleep_at:
            self.sleeper.sleep()
        return None

    def do(self, call):
        """A future of `call()`, made between two steps."""
        outcome = Future()

        def order():
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        self.orders.put(order)
        return outcome


class Cluster:
    def __init__(self, size, port=None, world=None, kind=Engine, **deadlines):
        self.store = None if port else serve_store()
        self.port, self.deadlines = port or self.store.port, Deadlines(**deadlines)
        self.kind = kind
        world = World.of(size, **{"experts": 4, "slots_per_rank": 4, **(world or {})})
        self.coordinator = CoordinatorDriver(HOST, self.port, world)
        self.engines, self.notices, self.hooks = {}, [], {}
        self.start(world.ids)
        self.serves(*world.ids)

    def start(self, members):
        self.engines |= {member: self.kind(self.port, member, self.deadlines, self.hooks) for member in members}

    def until(self, done):
        due = time.monotonic() + 120
        while not done():
            assert time.monotonic() < due, self.notices
            for notice in self.coordinator.progress(wait=0.01):
                self.notices.append(notice)
                self.start(notice.start)

    def resize(self, size, **options):
        self.coordinator.resize(size, **options)
        self.until(lambda: self.coordinator.state.idle or self.coordinator.state.status is Status.PREPARED)
        return self.notices[-1]

    def serves(self, *members):
        """Wait until these are the whole world, and have stepped in it."""
        engines = [self.engines[member] for member in members]
        self.until(lambda: all(it.driver and it.driver.world and it.driver.world.ids == members for it in engines))
        steps = engines[0].steps
        self.until(lambda: engines[0].steps > steps + 2)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for engine in self.engines.values():
            engine.quit = True
        for engine in self.engines.values():
            engine.join(60)
        self.coordinator.close()
