import pickle

import pytest

from eeplan import PlanError, sleep
from eeplan.sleep import Worker, plan_recapture, plan_sleep, plan_wake

GRAPHS = ("main", "draft", "draft_prefill")
FULL = Worker(
    groups=("tp", "ep", "tp"),
    graphs=GRAPHS,
    regions=("kv",),
    dispatchers=("mc2",),
    derived=("block_tables",),
    pending_sends=2,
)
ASLEEP = plan_sleep(FULL).after
ONCE_MEMORY_IS_BACK = (
    sleep.RebuildDerived("block_tables"),
    sleep.Register("kv"),
    *map(sleep.CaptureGraphs, GRAPHS),
)


def test_sleep_drains_then_releases_users_before_what_they_use_and_each_group_once():
    assert plan_sleep(FULL).actions == (
        sleep.FinishSends(),
        sleep.Synchronize(),
        sleep.Unregister("kv"),
        *map(sleep.DropWorkspaces, GRAPHS),
        *map(sleep.DropGraphs, GRAPHS),
        sleep.DestroyGroup("tp"),
        sleep.DestroyGroup("ep"),
        sleep.ReleaseMemory("weights", offload=True),
        sleep.ReleaseMemory("kv_cache", offload=False),
    )
    assert ASLEEP.held == set() and not ASLEEP.can_run


@pytest.mark.parametrize(("first", "last"), [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_no_forward_registration_or_capture_until_all_memory_is_back(first, last):
    partly = plan_wake(ASLEEP, tags=[first])
    groups = (sleep.RestoreGroup("ep"), sleep.RestoreGroup("tp"), sleep.RefreshDispatcher("mc2"))
    assert partly.actions == (*groups, sleep.RestoreMemory(first))
    assert not partly.after.can_run and plan_wake(partly.after, tags=[first]).actions == ()
    fully = plan_wake(partly.after, tags=[last])
    assert fully.actions == (sleep.RestoreMemory(last), *ONCE_MEMORY_IS_BACK)
    assert fully.after.can_run and fully.after == plan_wake(ASLEEP).after


def test_the_anchor_outlives_the_sleep():
    asleep = plan_sleep(Worker(groups=("tp", "ep"), anchor="tp")).after
    assert asleep.held == {("groups", "tp")}
    assert sleep.RestoreGroup("tp") not in plan_wake(asleep).actions


def test_level_0_only_stops_forwards_and_level_2_offloads_nothing():
    paused = plan_sleep(FULL, level=0)
    assert paused.actions == (sleep.FinishSends(), sleep.Synchronize())
    assert paused.after.held == FULL.held and not paused.after.can_run
    assert plan_wake(paused.after, tags=["scheduling"]).after.can_run
    assert plan_sleep(paused.after, level=2).actions[-2] == sleep.ReleaseMemory("weights", offload=False)


@pytest.mark.parametrize("tags", [(), ("scheduling",), ("cuda_graph",)])
def test_tags_that_name_no_memory_do_not_let_a_worker_without_memory_run(tags):
    assert not plan_wake(ASLEEP, tags=tags).after.can_run


def test_a_sleep_can_keep_the_weights():
    asleep = plan_sleep(FULL, tags=["kv_cache"]).after
    assert asleep.held == {("memory", "weights")}
    assert plan_wake(asleep, tags=["kv_cache"]).after.can_run


def test_a_retry_starts_at_the_action_that_failed():
    plan = plan_wake(ASLEEP)
    for index in range(len(plan.actions)):
        retry = plan_wake(plan.after_failure(index))
        assert (retry.actions, retry.after) == (plan.actions[index:], plan.after)


def test_sleep_and_resize_exclude_each_other():
    with pytest.raises(PlanError, match="asleep without its kv_cache; wake it"):
        plan_wake(ASLEEP, tags=["weights"]).after.begin_resize()
    resizing = FULL.begin_resize()
    with pytest.raises(PlanError, match="resizing; wait for the resize"):
        plan_sleep(resizing)
    assert resizing.can_run and plan_recapture(resizing).after.resizing and resizing.end_resize() == FULL


def test_plans_are_values_that_show_themselves():
    plan = plan_sleep(FULL)
    assert {plan, pickle.loads(pickle.dumps(plan))} == {plan_sleep(FULL)}
    assert "DestroyGroup" in str(plan) and "asleep" in plan.after._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan_wake(ASLEEP, tags=["kv"]), "tags='kv' is not known.*kv_cache"),
        (lambda: plan_wake(FULL, tags=["weight"]), "did you mean 'weights'"),
        (lambda: plan_wake(ASLEEP, tags="weights"), "tags='weights' is not a list"),
        (lambda: plan_sleep(FULL, tags=[None]), r"tags\[0\]=None"),
        (lambda: plan_sleep(FULL, level=3), "level=3"),
        (lambda: plan_sleep(FULL, level=1.0), "level=1.0"),
        (lambda: plan_wake(plan_sleep(FULL)), "pass a Worker"),
        (lambda: plan_recapture(None), "worker=None"),
        (lambda: plan_sleep(FULL).after_failure(99), "index=99"),
        (lambda: plan_wake(FULL).after_failure(0), "no action"),
        (lambda: Worker(groups="tp"), "groups='tp'"),
        (lambda: Worker(graphs=None), "graphs=None"),
        (lambda: Worker(groups=("tp",), anchor="ep"), "anchor='ep'.*tp"),
        (lambda: Worker(memory=("cache",)), "memory='cache'"),
        (lambda: Worker(pending_sends=-1), "pending_sends=-1"),
        (lambda: Worker(released=frozenset({("groups", "tp")})), "released="),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(PlanError, match=message):
        call()
