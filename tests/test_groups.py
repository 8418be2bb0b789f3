import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from eeexec import ExecError, PeerError, groups, local
from eeexec.groups import Group, connect_store, serve_store
from eeplan import PlanError


def _sum(group):
    value = torch.tensor([group.rank + 1])
    dist.all_reduce(value, group=group.process_group)
    return value.item()


def _barrier(me, name):
    store = me.store()
    store.set(f"{name}/{me.rank}", "")
    store.wait([f"{name}/{rank}" for rank in range(me.size)])


def _sum_twice(me):
    group, sums = me.group(), []
    for _ in range(2):
        group.restore()
        sums.append(_sum(group))
        group.destroy()
    with pytest.raises(ExecError, match="destroyed"):
        _ = group.process_group
    return sums


def test_a_group_works_again_after_destroy_and_restore():
    assert local.run(_sum_twice, 3) == [[6, 6]] * 3


def _rank_one_dies(me):
    if me.rank == 1:
        os._exit(1)
    return "done"


def test_a_dead_rank_is_named_unless_it_may_die():
    with pytest.raises(PeerError, match="rank 1 died"):
        local.run(_rank_one_dies, 2)
    assert local.run(_rank_one_dies, 2, may_die=[1]) == ["done", None]


def _fail_unevenly(me):
    group = me.group()
    group.destroy()
    group.timeout = 0.1
    for _ in range(2 * me.rank):  # Rank 0 never tries, rank 1 twice, rank 2 four times.
        with pytest.raises(PeerError, match="did not join") as caught:
            group.restore()
        assert caught.value.rank == 0
    _barrier(me, "failed")
    group.timeout = 60
    group.restore()
    total = _sum(group)
    group.destroy()
    _barrier(me, "destroyed")
    return total, [key for key in me.store().list_keys() if "eeplan" in key]


def test_ranks_agree_after_different_numbers_of_failed_restores_and_leave_one_key():
    assert local.run(_fail_unevenly, 3) == [(6, ["eeplan/group/world/3/attempt"])] * 3


def test_a_rank_that_came_and_gave_up_first_is_not_blamed():
    store = serve_store()
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(Group, connect_store("127.0.0.1", store.port), "g", 1, 3, timeout=3)
        store.wait(["eeplan/group/g/3/0/joined/1"])
        hasty = pool.submit(Group, store, "g", 0, 3, timeout=0.01)
    assert [hasty.exception().rank, patient.exception().rank] == [2, 2]


def _fail_after_connecting(me):
    group = me.group()
    group.destroy()
    connect = group._backend.connect

    def connect_then_fail(*args):
        connected = connect(*args)
        _barrier(me, "connected")
        if me.rank == 1:
            raise RuntimeError("out of memory")
        return connected

    group._backend.connect = connect_then_fail
    with pytest.raises(PeerError, match="out of memory" if me.rank == 1 else "did not connect"):
        group.restore()
    alive, group._backend.connect = group.alive, connect
    group.restore()
    return alive, _sum(group)


def test_no_rank_keeps_a_group_that_one_rank_failed_to_build():
    assert local.run(_fail_after_connecting, 3) == [(False, 6)] * 3


def _new_handles(me):
    sums = []
    for _ in range(3):
        old = me.group()
        sums.append(_sum(old))
    return sums


def test_a_name_can_be_used_again_by_new_handles():
    assert local.run(_new_handles, 2) == [[3, 3, 3]] * 2


def _destroy_with_work_unanswered(me, peer_dies):
    group = me.group(timeout=3600)
    if me.rank == 1:
        if peer_dies:
            os._exit(1)
        return _barrier(me, "destroyed")
    dist.all_reduce(torch.ones(1), group=group.process_group, async_op=True)
    groups._group._GRACE = 0.5
    group.destroy()
    me.store().set("destroyed/0", "")
    return group.alive


@pytest.mark.parametrize("peer_dies", [True, False])
def test_destroy_returns_though_a_peer_is_dead_or_silent(peer_dies):
    assert local.run(_destroy_with_work_unanswered, 2, peer_dies, may_die=[1], timeout=50) == [False, None]


def test_without_its_store_a_group_is_destroyed_but_not_restored():
    server = serve_store()
    group = Group(connect_store("127.0.0.1", server.port), "alone", 0, 1, timeout=5)
    del server
    group.destroy()
    with pytest.raises(PeerError, match="could not be built"):
        group.restore()


def test_names_that_nest_keep_their_keys_apart():
    store = dist.HashStore()
    outer, inner = Group(store, "a", 0, 1), Group(store, "a/1/0", 0, 1)
    keys = {key for key in store.list_keys() if not key.startswith("eeplan/group/a/")}
    outer.destroy()
    assert keys and keys < set(store.list_keys())
    assert _sum(inner) == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"store": None},
        {"name": 3},
        {"rank": 1},
        {"size": 0},
        {"size": 2.0},
        {"device": "gpu"},
        {"device": None},
        *({"timeout": value} for value in (0, -1, None, float("nan"), float("inf"), True, "5")),
    ],
    ids=str,
)
def test_bad_input_is_refused_by_name(bad):
    store = dist.HashStore()
    with pytest.raises(PlanError, match=f"^{next(iter(bad))}="):
        Group(**{"store": store, "name": "g", "rank": 0, "size": 1, **bad})
    assert store.num_keys() == 0
