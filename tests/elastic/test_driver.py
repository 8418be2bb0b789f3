"""The drivers on real groups and a real store, with the least engine that can be."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eeexec.elastic import CoordinatorDriver, EngineDriver, Experts, MemberDriver
from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group, connect_store, serve_store
from eeplan import PlanError, experts
from eeplan.elastic import Deadlines, Phase, Status, World, plan_resize
from tests.elastic.threads import HOST, Cluster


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


def test_a_notice_names_the_death_and_not_an_earlier_cancel():
    with Cluster(3) as cluster:
        cluster.resize(2, hold=True)
        cluster.coordinator.cancel()
        cluster.until(lambda: cluster.coordinator.state.idle)
        cluster.engines[2].quit = True
        cluster.coordinator.lost(2)
        cluster.until(lambda: cluster.coordinator.state.status is Status.DEGRADED)
        recovering = next(notice for notice in cluster.notices if notice.status is Status.RECOVERING)
        assert "member 2 is gone" in recovering.reason


def test_a_joiner_that_dies_before_it_connects_is_noticed_and_nobody_else_is_blamed():
    with Cluster(2) as cluster:
        cluster.start = lambda _: None
        cluster.coordinator.resize(3)
        cluster.until(lambda: cluster.coordinator.state.status is Status.SCALING)
        stuck = SimpleNamespace(run=lambda *_: Future(), release=lambda: None, drop=lambda: None)
        MemberDriver(HOST, cluster.port, 2, stuck).close()  # As a death would, this says nothing to the store.
        cluster.until(lambda: cluster.coordinator.state.idle)  # Far short of the prepare deadline.
        assert cluster.notices[-1].reason == "aborted: member 2 is gone"
        cluster.serves(0, 1)


def test_a_repeat_does_nothing_and_the_processes_to_delete_are_listed():
    with Cluster(3) as cluster:
        coordinator = cluster.coordinator
        assert coordinator.ensure(3) is None
        first = coordinator.ensure(2, leave=[0], hold=True)
        assert coordinator.ensure(2, leave=[0]) is None
        assert coordinator.resize(2, leave=[0], hold=True) == first
        cluster.until(lambda: coordinator.state.status is Status.PREPARED)
        assert coordinator.removable == ()
        with pytest.raises(PlanError, match="allows no resize"):
            coordinator.ensure(2, leave=[1])
        coordinator.commit()
        cluster.until(lambda: coordinator.state.idle)
        assert coordinator.ensure(2, leave=[0]) is None
        assert (coordinator.removable, coordinator.world.epoch) == ((0,), 1)


@pytest.mark.parametrize("reported", [True, False])
def test_a_rank_that_dies_while_the_others_sleep_is_left_out_at_their_wake(reported):
    with Cluster(3, step=3, roll_call=4) as cluster:
        engines = cluster.engines
        last_step = max(engine.steps for engine in engines.values()) + 20
        for engine in engines.values():
            engine.sleep_at = last_step
        cluster.until(lambda: all(engine.sleeper.state.asleep for engine in engines.values()))
        engines[2].quit = True
        engines[2].join()
        if reported:
            cluster.coordinator.lost(2)
            cluster.until(lambda: all(engines[member].driver.state.phase is Phase.ROLL_CALL for member in (0, 1)))
        for woken in [engines[member].do(engines[member].driver.wake) for member in (0, 1)]:
            woken.result(60)
        cluster.serves(0, 1)
        assert engines[0].captures == [3, 2]


def test_a_runner_without_its_methods_is_refused():
    with pytest.raises(PlanError, match=r"^runner is a object without run"):
        MemberDriver(HOST, 1, 0, object())
