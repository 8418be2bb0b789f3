"""Graphs and groups that a worker may keep, lost groups, and empty weights."""

from unittest.mock import Mock

import pytest
import torch

from eeexec.devices import Graphs
from eeexec.groups import Group, serve_store
from eeexec.sleep import Sleeper
from eeplan import PlanError, sleep
from eeplan.sleep import Keep, Worker, plan_recapture, plan_sleep, plan_wake

ALL_STAYS = {
    "graphs": {"main": ["tp", "ep"], "draft": ["tp"]},
    "groups": ["tp"],
    "suspend": ["ep"],
    "addresses": ["weights", "kv_cache", "tables"],
    "through_resize": ["tp", "ep", "weights"],
}


def worker(**changes):
    return Worker(groups=["tp", "ep"], graphs=["main", "draft"], derived=["tables"], keep=Keep(**ALL_STAYS | changes))


def test_nothing_is_recaptured_when_all_stays_in_place():
    asleep = plan_sleep(worker())
    assert asleep.actions == (
        sleep.Synchronize(),
        sleep.SuspendGroup("ep"),
        sleep.ReleaseMemory("weights", offload=True),
        sleep.ReleaseMemory("kv_cache", offload=False),
    )
    assert asleep.reasons == ()
    assert not asleep.after.can_run
    awake = plan_wake(asleep.after)
    assert awake.actions == (
        sleep.ResumeGroup("ep"),
        sleep.RestoreMemory("weights"),
        sleep.RestoreMemory("kv_cache"),
        sleep.RebuildDerived("tables"),
    )
    assert awake.after == worker()
    assert not any(isinstance(action, sleep.CaptureGraphs) for action in plan_recapture(worker()).actions)


@pytest.mark.parametrize(
    ("changes", "dropped", "reason"),
    [
        ({"suspend": []}, ["main"], "its group 'ep' is destroyed"),
        ({"graphs": {"draft": ["tp"]}}, ["main"], "keep.graphs does not name it"),
        ({"addresses": ["weights", "tables"]}, ["main", "draft"], "'kv_cache' may come back at other addresses"),
        ({"addresses": ["weights", "kv_cache"]}, ["main", "draft"], "'tables' may come back at other addresses"),
    ],
)
def test_a_sleep_says_why_it_drops_a_graph(changes, dropped, reason):
    plan = plan_sleep(worker(**changes))
    assert [graph for graph, why in plan.reasons if reason in why] == dropped
    assert reason in str(plan)
    captured = [action.name for action in plan_wake(plan.after).actions if isinstance(action, sleep.CaptureGraphs)]
    assert captured == dropped


@pytest.mark.parametrize(
    ("changes", "replaced", "dropped", "reason"),
    [
        ({}, ["ep"], ["main"], "its group 'ep' is replaced"),
        ({"through_resize": ["tp", "weights"]}, [], ["main"], "'ep' may have changed"),
        ({"through_resize": ["tp", "ep"]}, [], ["main", "draft"], "'weights' may have changed"),
    ],
)
def test_a_resize_says_why_it_drops_a_graph(changes, replaced, dropped, reason):
    plan = plan_recapture(worker(**changes), replaced=replaced)
    assert [graph for graph, why in plan.reasons if reason in why] == dropped
    assert [action.name for action in plan.actions if isinstance(action, sleep.CaptureGraphs)] == dropped


@pytest.mark.parametrize(
    "keep",
    [
        {"graphs": {"other": []}},
        {"graphs": {"main": ["pp"]}},
        {"graphs": ["main"]},
        {"groups": ["pp"]},
        {"groups": ["tp"], "suspend": ["tp"]},
        {"addresses": ["activations"]},
        {"through_resize": ["kv"]},
    ],
)
def test_a_promise_about_what_the_worker_lacks_is_refused(keep):
    with pytest.raises(PlanError):
        Worker(groups=["tp"], graphs=["main"], keep=Keep(**keep))


def test_a_sleeper_refuses_a_group_that_it_could_not_suspend():
    with pytest.raises(PlanError, match="suspend"):
        Sleeper(groups={"ep": Mock(spec=["destroy", "restore"])}, keep=Keep(suspend=["ep"]))
    both = Mock()
    with pytest.raises(PlanError, match="one object"):
        Sleeper(groups={"ep": both, "dp": both}, keep=Keep(groups=["ep"]))


def test_a_kept_graph_replays_on_its_suspended_group_after_the_wake():
    group = Group(serve_store(), "ep", rank=0, size=1)

    def forward(hidden):
        torch.distributed.all_reduce(hidden, group=group.process_group)
        return hidden + 1

    inputs = Mock(side_effect=lambda rows: (torch.zeros(rows),))
    graphs = Graphs(forward, inputs, [2])
    graphs.capture()
    communicator = group.process_group
    keep = Keep(graphs={"main": ["ep"]}, suspend=["ep"], addresses=["weights"])
    sleeper = Sleeper(groups={"ep": group}, graphs={"main": graphs}, memory={"weights": Mock()}, keep=keep)
    assert sleeper.sleep().reasons == ()
    sleeper.wake()
    assert graphs.replay(2, torch.ones(2)).tolist() == [2, 2]
    assert (inputs.call_count, group.process_group) == (1, communicator)
    assert sleeper.recapture(groups={"ep": Mock()}).reasons == (("main", "its group 'ep' is replaced"),)


def test_the_state_shows_that_the_weights_are_empty_after_level_2():
    asleep = plan_sleep(Worker(), level=2).after
    with pytest.raises(PlanError, match="wake 'weights'"):
        asleep.weights_loaded()
    awake = plan_wake(asleep).after
    assert awake.weights_empty
    assert "its weights are empty" in str(awake)
    assert plan_wake(plan_sleep(awake, level=1).after).after.weights_empty
    assert not awake.weights_loaded().weights_empty
    assert not plan_wake(plan_sleep(Worker(), level=1).after).after.weights_empty
    assert not plan_sleep(Worker(), level=2, tags=["kv_cache"]).after.weights_empty


def test_a_wake_leaves_a_lost_group_and_the_graphs_to_the_regroup():
    asleep = plan_sleep(Worker(groups=["ep", "tp"], graphs=["main"], dispatchers=["mc2"])).after.lose_groups(["ep"])
    wake = plan_wake(asleep)
    assert wake.actions == (sleep.RestoreGroup("tp"), sleep.RestoreMemory("weights"), sleep.RestoreMemory("kv_cache"))
    assert not wake.after.can_run
    with pytest.raises(PlanError, match="give a new group"):
        plan_recapture(wake.after)
    regroup = plan_recapture(wake.after.begin_resize(), replaced=["ep"])
    assert regroup.actions == (sleep.RefreshDispatcher("mc2"), sleep.CaptureGraphs("main"))
    assert regroup.after.can_run
