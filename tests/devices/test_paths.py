"""The KV exchange, DP sync, expert moves, resizing and sleep on the simulated accelerator, with dead peers too."""

import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.distributed as dist

from eeexec import PeerError
from eeexec.cli import _device_checks as checks
from eeexec.elastic import CoordinatorDriver, EngineDriver, Experts
from eeexec.experts import stage
from eeexec.kv import Cache, gather_heads
from eeplan import PlanError, elastic, experts
from tests.devices import work
from tests.devices.harness import LONG, SHORT, eventually, in_thread, simulated
from tests.devices.simulator import communicators, tensors
from tests.sleep.worker import Worker, cycle_every_way


@simulated(2, may_die=[1])
def test_the_doctors_checks(me):
    seat = checks.CheckRank(me.rank, 2, me.device, "127.0.0.1", (me.local.host, me.local.port), LONG, blocks=1)
    assert "every byte is right" in checks.pack(seat)
    assert "every byte is right" in checks.transfer("torch", seat)
    assert "DP sync" in checks.sync(seat)
    assert "replays alike" in checks.sleep(seat)
    assert "2 to 1 ranks" in checks.resize(seat)
    checks._DEAD_PEER_SECONDS = SHORT
    assert "regrouped" in checks.killed_peer(seat)


@simulated(2, kinds=["cuda"], needs="mooncake")
def test_an_engine_moves_a_cache_with_no_communicator(me):
    work.move_a_cache(me, transport="mooncake")
    assert not communicators.alive


@simulated(3, may_die=[2])
def test_a_sender_waits_for_its_stream_and_outlives_a_receiver(me):
    end, address = work.move_a_cache(me)
    me.meet("moved")
    if me.rank == 2:
        communicators.Library.recv = lambda *_: me.die()  # with the sender's kernel waiting for it
    if me.rank:
        end.receive(f"again for {me.rank}", work.TRANSFER, [address]).wait()
        assert work.blocks_of(end._driver._cache) == [0, 9, 0, 9]
        return
    computing = me.api.current_stream().hold()
    for (tensor,) in end._driver._cache.tensors.values():
        tensor.fill_(9)
    doomed = end.send("again for 2", work.TRANSFER)
    handle = end.send("again for 1", work.TRANSFER)
    time.sleep(0.1)
    assert not handle.done()
    computing.set()
    handle.wait()
    with pytest.raises(PeerError):
        doomed.wait()
    eventually(lambda: len(communicators.alive) == 1, "the dead peer's communicator stays")


@simulated(2)
def test_work_that_another_thread_aborts_is_not_taken_for_a_result(me):
    jobs = [
        lambda group: work.sync(me, group),
        lambda group: gather_heads(torch.ones(2, 1, 4, device=me.device), group, timeout=LONG),
        lambda group: stage(work.SWAP, work.weights_of(me, work.SWAP.old), group, timeout=LONG),
    ]
    for number, job in enumerate(jobs):
        group = me.group(f"group {number}")
        if me.rank == 0:
            launched = len(communicators.launches)
            outcome = in_thread(lambda: (me.api.set_device(me.index), job(group)))  # noqa: B023
            eventually(lambda: len(communicators.launches) > launched, "it never started")  # noqa: B023
            group.destroy()
            assert isinstance(outcome.exception(), PeerError) and "destroyed" in str(outcome.exception())
        me.meet(f"aborted {number}")


@simulated(2, may_die=[1])
def test_experts_move_in_rounds_and_stay_when_a_peer_dies(me):
    in_rounds = experts.plan_moves(work.SWAP.old, work.SWAP.new, spare=1)
    back = experts.plan_moves(work.SWAP.new, work.SWAP.old)
    group = me.group()
    weights = work.weights_of(me, in_rounds.old)
    assert in_rounds.rounds > 1
    stage(in_rounds, weights, group, in_place=True, timeout=LONG).switch()
    assert work.experts_in(weights) == in_rounds.new.slots[:, me.rank].tolist()

    stage(back, weights, group, timeout=LONG).switch()
    for up, _ in weights[0]:  # They were allocated on another stream.
        assert len(up.untyped_storage().streams) == 2 and me.api.current_stream() in up.untyped_storage().streams

    me.lose_the_last_rank()
    with pytest.raises(PeerError):
        stage(work.SWAP, weights, group, timeout=LONG)
    assert not group.alive
    eventually(lambda: not communicators.alive, "the communicator stays")
    assert work.experts_in(weights) == work.SWAP.old.slots[:, me.rank].tolist()


@simulated(1, kinds=["npu"])
def test_tiled_formats_and_suspending_are_refused_on_an_npu(me):
    group = me.group()
    with pytest.raises(RuntimeError, match="cannot be suspended"):
        group.suspend()
    pages = torch.zeros(4, 4, 2, 8, device=me.device)
    pages.untyped_storage().format = tensors.FRACTAL_NZ
    with pytest.raises(PlanError, match=r"tensors\[0\] has the tiled NPU format 29"):
        Cache(work.MODEL, work.LAYOUT, 0, {0: pages})
    plan = experts.plan_moves(experts.Placement([[[0]]]), experts.Placement([[[0]]]))
    with pytest.raises(PlanError, match="tiled NPU format"):
        stage(plan, [[(pages,)]], group)


class _Engine:
    sleeper = None
    counters = (0, 0, 0)

    def __init__(self, me, world):
        self.me = me
        self.loads = np.ones((1, world.experts))
        self.streams = set()
        placement = experts.place(self.loads, world.size, world.slots_per_rank) if me.rank < world.size else None
        weights = work.weights_of(me, placement) if placement else [[work.expert(-1, me.device)]]
        self.experts = Experts(weights, placement, reload=lambda layer, number: work.expert(number), timeout=LONG)

    def stage(self, resize, bridge):
        self.streams.add(self.me.api.current_stream())
        return self.experts.stage(resize, bridge, self.loads)

    def kv_memory(self):
        return 1000 + self.me.rank

    def warm_up(self, kv_memory):
        assert kv_memory == 1000

    def switch(self, world, groups):
        pass

    def serve_until(self, driver, size, meanwhile):
        deadline = time.monotonic() + LONG
        while not (driver.progress(wait=0.01) and driver.world.size == size):
            assert time.monotonic() < deadline
            meanwhile()
            if driver.state.can_step:
                self._step(driver)
        group = driver.groups["ep"]
        assert work.launch_a_step(group).item() == size
        assert work.experts_in(self.experts.weights) == self.experts.placement.slots[:, group.rank].tolist()

    def _step(self, driver):
        group = driver.groups["ep"]
        try:
            with group.guard():
                vote = torch.tensor([driver.vote], device=group.indexed_device)
                dist.all_reduce(vote, dist.ReduceOp.MAX, group.process_group)
        except PeerError as error:
            driver.step_failed(error)
        else:
            driver.stepped(int(vote))


@simulated(3, may_die=[2])
def test_engines_grow_while_they_serve_and_regroup_after_a_death(me):
    first = elastic.World.of(2, experts=4, slots_per_rank=2)
    deadlines = elastic.Deadlines(prepare=LONG, step=LONG, roll_call=2 * LONG)
    address = me.local.host, me.local.port
    engine = _Engine(me, first)
    with ExitStack() as opened:
        coordinator = (
            opened.enter_context(CoordinatorDriver(*address, first, deadlines=deadlines)) if me.rank == 0 else None
        )
        coordinate = coordinator.progress if coordinator else lambda: None
        if coordinator:
            coordinator.resize(3)
            while not coordinator.state.ledger.pending:
                coordinator.progress(wait=0.01)
        me.meet("proposed")
        driver = opened.enter_context(
            EngineDriver(*address, me.rank, engine, groups={"ep": me.kind}, deadlines=deadlines)
        )
        engine.serve_until(driver, 3, coordinate)
        me.lose_the_last_rank()
        if coordinator:
            coordinator.lost(2)
        driver.groups["ep"].timeout = SHORT
        engine.serve_until(driver, 2, coordinate)
        (stream,) = engine.streams
        assert stream.index == me.index and stream is not me.api.current_stream()
        eventually(lambda: len(communicators.alive) == 1, "a retired group stays")


@simulated(2, may_die=[1])
def test_sleep_frees_communicators_and_a_dead_peer_cannot_hang_it(me):
    worker = Worker(me.local, me.device, reduce=communicators.mc2_all_reduce if me.kind == "npu" else None)
    assert len(set(map(str, me.meet("outputs", cycle_every_way(me.local, worker))))) == 1
    assert worker.sleeper.sleep().freed_bytes >= 2 * communicators.COLLECTIVE_BYTES
    worker.sleeper.wake()
    me.lose_the_last_rank()
    for group in worker.groups.values():
        group.timeout = SHORT
    work.launch_a_step(worker.groups["tp"])
    with pytest.raises(PeerError, match="Synchronize"):
        worker.sleeper.sleep()
    for group in worker.groups.values():
        group.timeout = LONG
    worker.sleeper.sleep()
    eventually(lambda: not communicators.alive, "a communicator stays")
