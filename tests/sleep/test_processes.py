"""Sleep and wake on real processes and real groups."""

import gc
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

from eeexec import PeerError, devices, local
from eeplan import sleep
from tests.sleep.worker import WIDTH, Worker, cycle_every_way

CACHE_BYTES = 64 * 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
EVERY_DEVICE = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("npu", marks=pytest.mark.npu),
]


def _ranks(device):
    return 2 if device == "cpu" else min(2, getattr(torch, device).device_count())


def _worker(me, kind, **options):
    if kind == "cpu":
        return Worker(me, **options)
    getattr(torch, kind).set_device(me.rank)
    return Worker(me, f"{kind}:{me.rank}", **options)


def _cycle(me, device):
    return cycle_every_way(me, _worker(me, device))


@pytest.mark.parametrize("device", EVERY_DEVICE)
def test_the_output_is_the_same_after_every_kind_of_wake(device):
    outputs = local.run(_cycle, _ranks(device), device, timeout=280)
    assert outputs[0] == outputs[-1]


def _report(me, device):
    sleeper = _worker(me, device, cache_rows=CACHE_BYTES // (4 * WIDTH)).sleeper
    return sleeper.sleep(), sleeper.sleep(), sleeper.wake()


@linux
@pytest.mark.parametrize("device", EVERY_DEVICE)
def test_reports_give_actions_times_and_bytes(device):
    ((asleep, again, awake),) = local.run(_report, 1, device)
    freed = dict(zip(asleep.actions, asleep.freed, strict=True))
    assert freed[sleep.ReleaseMemory("kv_cache")] == pytest.approx(CACHE_BYTES, rel=0.1)
    assert asleep.freed_bytes > 0.9 * CACHE_BYTES and awake.freed_bytes < -0.9 * CACHE_BYTES
    assert len(asleep.times) == len(asleep.actions) and asleep.seconds > 0
    assert again.actions == ()
    assert "MiB" in str(asleep) and "RestoreGroup" in awake._repr_html_()


def _two_hundred_cycles(me, device):
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch's ring of recent collectives grows until it is full
    worker, store = _worker(me, device, cache_rows=2**20 // (4 * WIDTH)), me.store()
    first, backend = worker.step(), devices.get(device)

    def census(cycles):
        for cycle in range(cycles):
            worker.sleeper.sleep(1 + cycle % 2)
            worker.sleeper.wake(["weights"])
            worker.sleeper.wake(["kv_cache"])
            assert worker.step() == first
        keys = store.num_keys()
        worker.step()  # No rank goes on before all have counted.
        time.sleep(0.2)  # A joined thread takes a moment to leave /proc.
        backend.empty_cache()
        counts = [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
        return *counts, keys, len(gc.get_objects()), backend.used_bytes()

    gc.disable()  # What only the collector would free counts as a leak.
    return census(10), census(200)


@linux
@pytest.mark.parametrize("device", EVERY_DEVICE)
@pytest.mark.timeout(3600)
def test_200_cycles_leak_no_descriptors_threads_keys_or_memory(device):
    limit = 280 if device == "cpu" else 3500
    for before, after in local.run(_two_hundred_cycles, _ranks(device), device, timeout=limit):
        descriptors, threads, keys, objects, memory = (a - b for a, b in zip(after, before, strict=True))
        assert descriptors == 0 and threads <= 0 and keys == 0
        assert objects < 200  # under one a cycle
        assert memory < 2 * 2**20  # one cache a cycle would be 200 MiB


def _peer_oversleeps(me):
    worker, store = Worker(me), me.store()
    first = worker.step()
    worker.sleeper.sleep()
    if me.rank == 0:
        worker.groups["ep"].timeout = 0.3
        with pytest.raises(PeerError, match=r"RestoreGroup.*ranks \[1\] of 2 did not join within 0.3 s") as caught:
            worker.sleeper.wake()
        assert caught.value.rank == 1
        assert worker.sleeper.state.held == set() and not worker.sleeper.state.can_run
        worker.groups["ep"].timeout = 60
        store.set("gave up", "")
    store.wait(["gave up"])
    worker.sleeper.wake()
    return worker.step() == first


def test_a_peer_that_does_not_wake_gives_an_error_and_a_retry_finishes():
    assert local.run(_peer_oversleeps, 2) == [True, True]


def _peer_dies_asleep(me):
    worker = Worker(me)
    worker.step()
    worker.sleeper.sleep()
    if me.rank == 1:
        os._exit(1)
    worker.groups["ep"].timeout = 0.3
    with pytest.raises(PeerError) as caught:
        worker.sleeper.wake()
    return caught.value.rank


def test_a_peer_that_never_wakes_is_named():
    assert local.run(_peer_dies_asleep, 2, may_die=[1], timeout=50) == [1, None]


def _one_rank_fails_to_sleep(me):
    worker = Worker(me)
    first = worker.step()
    if me.rank == 0:
        unregister, worker.region.unregister = worker.region.unregister, lambda: 1 / 0
        with pytest.raises(RuntimeError, match="Unregister"):
            worker.sleeper.sleep()
        worker.region.unregister = unregister
    else:
        worker.sleeper.sleep()
    worker.sleeper.wake()
    return worker.step() == first


def test_ranks_wake_together_though_one_never_got_to_destroy_its_groups():
    assert local.run(_one_rank_fails_to_sleep, 2) == [True, True]


def _send_then_sleep(me):
    worker, store = Worker(me, anchor="ep"), me.store()
    tensor, anchor = torch.full((2**20,), float(me.rank + 7)), worker.communicator
    if me.rank == 0:
        worker.sleeper.sends.append(worker.groups["tp"].process_group.send([tensor], 1, 0))
        store.set("sent", "")
    else:
        store.wait(["sent"])
        time.sleep(0.2)
        worker.groups["tp"].process_group.recv([tensor], 0, 0).wait()
    first = worker.sleeper.sleep().actions[0]
    dist.all_reduce(tensor, group=worker.groups["ep"].process_group)
    worker.sleeper.wake()
    assert worker.communicator == anchor and worker.sleeper.state.pending_sends == 0
    return first, tensor[-1].item()


def test_a_pending_send_arrives_and_the_anchor_works_while_asleep():
    assert local.run(_send_then_sleep, 2) == [(sleep.FinishSends(), 14.0), (sleep.Synchronize(), 14.0)]
