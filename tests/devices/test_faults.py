"""Faults that only an accelerator has. The first release has each of them, as `test_release.py` shows."""

import sys
import time

import pytest
import torch

from eeexec import PeerError
from eeexec.experts import stage
from eeexec.groups import Group
from eeplan.experts import Placement, plan_moves
from tests.devices import work
from tests.devices.harness import LONG, SHORT, eventually, in_thread, simulated
from tests.devices.simulator import communicators, streams


@simulated(2)
def test_steps_go_on_while_experts_move(me):
    """Rank 0 starts the move before its step, and rank 1 after it. On one stream, each would wait for the other."""
    serving = me.group("serving", timeout=2 * LONG)
    bridge = me.group("bridge", timeout=2 * LONG)
    weights = work.weights_of(me, work.SWAP.old)

    def move():
        me.api.set_device(me.index)
        return stage(work.SWAP, weights, bridge, timeout=2 * LONG)

    if me.rank == 0:
        launched = len(communicators.launches)
        moving = in_thread(move)
        eventually(lambda: len(communicators.launches) > launched, "the move never started")
        time.sleep(0.05)
    total = work.launch_a_step(serving)
    eventually(me.api.current_stream().record_event().query, "deadlock: the step waits behind the move")
    assert total.item() == 2
    if me.rank == 1:
        moving = in_thread(move)
    moving.result().switch()
    assert work.experts_in(weights) == work.SWAP.new.slots[:, me.rank].tolist()


@simulated(3, may_die=[2])
def test_survivors_outlive_a_dead_peer_and_regroup(me):
    group = me.group()
    assert work.sync(me, group) == (1, 2, 3)
    me.lose_the_last_rank()
    with pytest.raises(PeerError):
        work.sync(me, group)
    time.sleep(0.1)  # for a watchdog to act
    group.destroy()
    survivors = Group(me.local.store(), "survivors", me.rank, 2, device=me.device, timeout=LONG)
    assert work.sync(me, survivors) == (1, 2)
    eventually(lambda: len(communicators.alive) == 1, "the old communicator stays")


@simulated(2, kinds=["npu"])
def test_connecting_lets_other_threads_run(me):
    assert me.group().communicator_name in communicators.alive
    work.move_a_cache(me)
    assert not communicators.kept_the_gil, "a call kept the GIL while it waited for a peer"


@simulated(2)
def test_a_new_thread_moves_experts_on_the_groups_device(me):
    group = me.group()
    weights = work.weights_of(me, work.SWAP.old)
    in_thread(lambda: stage(work.SWAP, weights, group, timeout=LONG)).result().switch()
    assert {communicator.index for communicator in communicators.alive.values()} == {me.index}
    assert work.experts_in(weights) == work.SWAP.new.slots[:, me.rank].tolist()


@simulated(2)
def test_a_kv_pair_has_one_small_communicator_until_it_closes(me):
    end, _ = work.move_a_cache(me)
    held = communicators.used_bytes()
    assert held == communicators.PAIR_BYTES, f"a pair holds {held >> 20} MiB"
    me.meet("counted")
    end.close()
    eventually(lambda: not communicators.alive, "the pair stays open")


@simulated(3)
def test_moving_experts_builds_no_communicator(me):
    plan = plan_moves(Placement([[[0, 1], [2, 3], [4, 5]]]), Placement([[[2, 4], [0, 5], [1, 3]]]))
    group = me.group()
    weights = work.weights_of(me, plan.old)
    stage(plan, weights, group, timeout=LONG).switch()
    assert work.experts_in(weights) == plan.new.slots[:, me.rank].tolist()
    assert len(communicators.alive) == 1, f"the move left {len(communicators.alive)} communicators"


@simulated(2)
def test_pairs_launch_in_one_order(me):
    """Each rank sends to the other, and is slow to launch its receive: unordered, both would launch the send first."""
    if turns := sys.modules.get("eeexec.transports._turns"):
        turns._LEASE_SECONDS = LONG  # A slow machine is not a silent peer.
    receive = communicators.Library.recv
    communicators.Library.recv = lambda *arguments: (time.sleep(0.1), receive(*arguments))[1]
    target = work.cache_of(me, 0)
    sender = work.open_end(work.cache_of(me, 7), sending=True)
    receiver = work.open_end(target, sending=False)
    theirs = me.meet("address", sender.address)[1 - me.rank]
    for name in ("first", "second"):
        me.meet(name)
        for handle in [sender.send(name, work.TRANSFER), receiver.receive(name, work.TRANSFER, [theirs])]:
            handle.wait()
    assert work.blocks_of(target) == [0, 7, 0, 7]
    assert communicators.have_one_order(me.meet("launches", communicators.launches)), "launches in opposite orders"


@simulated(1, kinds=["cuda"])
def test_nothing_of_ours_lands_on_the_models_stream(me):
    """HCCL's communicators draw on the model's pool of streams, so there this cannot hold."""
    model = me.api.Stream()
    group = me.group()
    for _ in range(streams.POOL + 1):
        (communicator,) = communicators.alive.values()
        assert communicator.stream is not model and not model.has_run, "the model's stream was dealt out again"
        group.destroy()
        group.restore()


@simulated(2)
def test_a_silent_peer_costs_our_deadline_and_no_more(me):
    group = me.group()
    if me.rank == 0:
        syncing = in_thread(lambda: (me.api.set_device(me.index), work.sync(me, group, SHORT)))
        eventually(syncing.done, "the sync does not keep its deadline")
        assert isinstance(syncing.exception(), PeerError)
        group.destroy()
        eventually(lambda: not communicators.alive, "the communicator waits for the silent peer")
        assert torch.ones(1, device=me.device).item() == 1
        me.local.store().set("silence over", "")
    me.local.store(2 * LONG).get("silence over")


@simulated(2)
def test_a_slow_reload_may_outlast_the_groups_timeout(me):
    plan = plan_moves(Placement([[[0, 1], [0, 1], [2, 3]]]), Placement([[[0, 1], [2, 3]]]), dead=[2])
    group = me.group()
    group.timeout = SHORT
    group.process_group._get_backend(torch.device(me.kind)).timeout = SHORT
    weights = work.weights_of(me, plan.old)

    def reload(layer, number):
        time.sleep(SHORT)
        return work.expert(number)

    stage(plan, weights, group, reload=reload, timeout=LONG).switch()
    assert work.experts_in(weights) == plan.new.slots[:, me.rank].tolist()
