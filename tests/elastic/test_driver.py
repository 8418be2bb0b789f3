"""The drivers on real groups and a real store, with the least engine that can be: one thread each."""

import multiprocessing
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from eeexec.devices import Graphs
from eeexec.elastic import CoordinatorDriver, EngineDriver, Experts
from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group, connect_store, serve_store
from eeexec.sleep import Sleeper
from eeplan import PlanError, experts
from eeplan.elastic import Deadlines, Phase, Status, World, plan_resize
from examples.engine.launch import Processes

HOST = "127.0.0.1"


class Engine(threading.Thread):
    def __init__(self, port, member, deadlines, hooks):
        super().__init__(daemon=True)
        self.port, self.member, self.deadlines = port, member, deadlines
        self.counters, self.sleeper = (member % 2, 10 - member, 100 + member), None
        self.steps, self.captures, self.memory = 0, [], None
        self.driver = self.error = None
        self.silent = self.quit = False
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
                    if not self.silent and driver.progress(wait=0.01):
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
        return driver.stepped(int(vote))


class Cluster:
    def __init__(self, size, port=None, **deadlines):
        self.store = None if port else serve_store()
        self.port, self.deadlines = port or self.store.port, Deadlines(**deadlines)
        world = World.of(size, experts=4, slots_per_rank=4)
        self.coordinator = CoordinatorDriver(HOST, self.port, world)
        self.engines, self.notices, self.hooks = {}, [], {}
        self.start(world.ids)
        self.serves(*world.ids)

    def start(self, members):
        self.engines |= {member: Engine(self.port, member, self.deadlines, self.hooks) for member in members}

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


def test_a_joiner_gets_the_least_memory_and_the_greatest_counters_and_all_recapture():
    with Cluster(2) as cluster:
        assert str(cluster.resize(3, ports=[7001])) == "serving at size 3"
        cluster.serves(0, 1, 2)
        engines = cluster.engines.values()
        assert [it.memory for it in engines] == [None, None, 500]
        assert {it.counters for it in engines} == {(1, 10, 102)}
        assert [it.captures for it in engines] == [[2, 3], [2, 3], [3, 3]]
        assert {it.driver.world.ports for it in engines} == {(7001,)}
        states = [row["state"] for row in cluster.engines[2].driver.trace.records()]
        assert list(dict.fromkeys(states)) == ["joining", "preparing", "ready", "switching", "serving"]


def test_rank_0_may_leave_and_nothing_is_left_behind():
    with Cluster(3) as cluster:
        retired = cluster.engines[1].group
        assert cluster.resize(2, leave=[0]).end == (0,)
        cluster.serves(1, 2)
        cluster.until(lambda: not (cluster.engines[0].is_alive() or retired.alive))
        assert (cluster.engines[0].error, cluster.engines[1].group.rank) == (None, 0)
    cluster.until(lambda: not [it for it in threading.enumerate() if it.name in ("eeplan-elastic", "eeplan-store")])


def test_steps_go_on_while_weights_move():
    with Cluster(2) as cluster:
        moving, moved = threading.Event(), threading.Event()
        cluster.engines[0].stage = lambda *_: (moving.set(), moved.wait(120), lambda: None)[-1]
        cluster.coordinator.resize(1)
        cluster.until(moving.is_set)
        cluster.serves(0, 1)
        assert cluster.engines[0].driver.state.phase is Phase.PREPARING
        moved.set()
        cluster.serves(0)


def _raise(*_):
    raise MemoryError("no room")


@pytest.mark.parametrize(
    ("hooks", "reason"),
    [
        ({"stage": _raise}, "move failed on member"),
        ({"stage": lambda *_: None}, "return a function"),
        ({"kv_memory": lambda: -1}, "kv_memory=-1"),
        ({"warm_up": _raise}, "warm_up failed on member 2: no room"),
    ],
)
def test_a_hook_that_fails_aborts_and_the_next_resize_works(hooks, reason):
    with Cluster(2) as cluster:
        cluster.hooks = hooks
        notice = cluster.resize(3)
        assert (notice.status, notice.world.size, notice.end) == (Status.SERVING, 2, (2,))
        assert reason in notice.reason + str(cluster.engines[2].driver.state.reason)
        cluster.hooks = {}
        assert cluster.resize(3).world.ids == (0, 1, 3)
        cluster.serves(0, 1, 3)


def test_a_joiner_that_never_starts_misses_the_deadline():
    with Cluster(2) as cluster:
        cluster.start, cluster.coordinator.deadlines = lambda _: None, Deadlines(prepare=0.5)
        assert "2] were not ready in time" in cluster.resize(3).reason
        cluster.serves(0, 1)


def test_a_silent_member_is_left_out_and_stops_when_it_finds_out():
    with Cluster(3, step=4, roll_call=5) as cluster:
        cluster.engines[0].silent = True
        cluster.serves(1, 2)
        cluster.until(lambda: cluster.coordinator.state.status is Status.DEGRADED)
        cluster.engines[0].silent = False
        cluster.until(lambda: cluster.engines[0].error)
        assert "left out at epoch" in cluster.engines[0].error


def test_another_coordinator_takes_over_a_resize_in_progress():
    with Cluster(2) as cluster:
        assert cluster.resize(3, hold=True).status is Status.PREPARED
        with pytest.raises(PlanError, match="status=prepared allows no resize"):
            cluster.coordinator.resize(4)
        cluster.coordinator.close()
        cluster.serves(0, 1)
        cluster.coordinator = CoordinatorDriver(HOST, cluster.port)
        cluster.coordinator.cancel()
        cluster.until(lambda: cluster.coordinator.state.idle)
        assert cluster.notices[-1].end == (2,)
        assert cluster.resize(1).world.ids == (0,)


def _store(pipe):
    store = serve_store()
    pipe.send(store.port)
    pipe.poll(None)


@pytest.fixture
def doomed_store():
    ours, theirs = multiprocessing.Pipe()
    end = Processes().start(_store, theirs)
    theirs.close()
    yield SimpleNamespace(port=ours.recv(), kill=lambda: (end(), ours.poll(60)))  # Its death closes the pipe.
    end()


def _shorten(driver):
    driver.deadlines, driver._due = Deadlines(prepare=0.2, store=0.2), min(driver._due, time.monotonic() + 0.2)


def test_without_the_store_serving_goes_on_and_the_coordinator_says_it_cannot_tell(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        doomed_store.kill()
        cluster.coordinator.deadlines = Deadlines(prepare=0.2, store=0.2)
        cluster.coordinator.resize(3)
        cluster.until(lambda: cluster.coordinator.state.status is Status.UNKNOWN)
        cluster.serves(0, 1)


def test_without_the_store_a_ready_member_stops_rather_than_guess(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        cluster.resize(3, hold=True)
        doomed_store.kill()
        for engine in cluster.engines.values():
            _shorten(engine.driver)
        cluster.until(lambda: all(it.error for it in cluster.engines.values()))
        assert all("could not learn from the store whether epoch 1" in it.error for it in cluster.engines.values())


def test_experts_follow_the_workers_of_engines_with_tp():
    resize = plan_resize(World.of(2, experts=8, slots_per_rank=4, tp=2), 1, leave=[0])
    loads, store, held = np.ones((1, 8)), serve_store(), {}
    placement = experts.place(loads, 4, 4)

    def worker(rank):
        weights = [[(torch.tensor([expert]),) for expert in placement.slots[0, rank].tolist()]]
        mine = Experts(weights, placement, reload=_raise)
        mine.stage(resize, Group(connect_store(HOST, store.port), "workers", rank, 4), loads)()
        held[rank] = [int(tensor) for (tensor,) in weights[0]], mine.placement

    threads = [threading.Thread(target=worker, args=(rank,)) for rank in range(4)]
    for call in (*(thread.start for thread in threads), *(thread.join for thread in threads)):
        call()
    assert [held[2][0], held[3][0]] == held[2][1].slots[0].tolist()
    assert sorted(held[2][0] + held[3][0]) == list(range(8))


def test_bad_input_changes_nothing():
    with Cluster(1) as cluster:
        port, coordinator, hooks = cluster.port, cluster.coordinator, cluster.engines[0]
        partial = SimpleNamespace(stage=id, kv_memory=id, warm_up=id, switch=id)
        for field, call in [
            ("hooks", lambda: EngineDriver(HOST, port, 0, object())),
            ("hooks.*counters", lambda: EngineDriver(HOST, port, 0, partial)),
            ("groups", lambda: EngineDriver(HOST, port, 0, hooks, groups={})),
            ("device", lambda: EngineDriver(HOST, port, 0, hooks, groups={"ep": "tpu"})),
            ("member", lambda: EngineDriver(HOST, port, -1, hooks)),
            ("port", lambda: CoordinatorDriver(HOST, 0)),
            ("deadlines", lambda: CoordinatorDriver(HOST, port, deadlines=5)),
            ("world differs", lambda: CoordinatorDriver(HOST, port, World.of(2, experts=4, slots_per_rank=4))),
            ("size", lambda: coordinator.resize(0)),
            ("hold", lambda: coordinator.resize(2, hold="yes")),
            ("wait", lambda: coordinator.progress(wait=float("nan"))),
            ("status", coordinator.commit),
            ("status", coordinator.cancel),
        ]:
            with pytest.raises(PlanError, match=f"^{field}"):
                call()
        with pytest.raises(ExecError, match="member 7 stopped: no resize has named it"):
            EngineDriver(HOST, port, 7, hooks)
        assert coordinator.state.ledger.epoch == 0
        cluster.serves(0)


def test_a_store_without_a_cluster_is_reported():
    store = serve_store()
    with pytest.raises(PeerError, match="found no cluster"):
        CoordinatorDriver(HOST, store.port, deadlines=Deadlines(store=0.3))
    hooks = SimpleNamespace(stage=id, kv_memory=id, warm_up=id, switch=id, counters=(0, 0, 0), sleeper=None)
    with pytest.raises(ExecError, match="could not learn from the store who serves"):
        EngineDriver(HOST, store.port, 0, hooks, deadlines=Deadlines(store=0.3))
