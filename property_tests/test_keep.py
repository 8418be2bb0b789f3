"""A graph is captured again exactly when something that it uses has moved, by a model of addresses."""

import itertools

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from eeplan import sleep
from eeplan.sleep import _plan

GROUPS, GRAPHS, MEMORY = ("ep", "tp"), ("main", "draft"), ("weights", "kv_cache")


def some(*names):
    return st.lists(st.sampled_from(names), unique=True)


def most(*names):
    return some(*names).map(lambda left_out: [name for name in names if name not in left_out])


@st.composite
def keeps(draw):
    stay = draw(most(*GROUPS))
    suspend = draw(some(*stay)) if stay else []
    return sleep.Keep(
        graphs={graph: draw(some(*GROUPS)) for graph in draw(most(*GRAPHS))},
        groups=[name for name in stay if name not in suspend],
        suspend=suspend,
        addresses=draw(most(*MEMORY, "tables")),
        through_resize=draw(most(*GROUPS, "weights")),
    )


SLEEP = st.tuples(st.just("sleep"), st.integers(1, 2), st.none() | some(*MEMORY))
RESIZE = st.tuples(st.just("resize"), some(*GROUPS))


class Device:
    """Whatever is not promised to stay comes back elsewhere."""

    def __init__(self, keep):
        self.keep, self.fresh = keep, itertools.count(1)
        self.addresses = dict.fromkeys((*GROUPS, *MEMORY, "tables"), 0)
        self.captured = {graph: self.used_by(graph) for graph in GRAPHS}

    def used_by(self, graph):
        uses = dict(self.keep.graphs).get(graph)
        if uses is None:
            return next(self.fresh)  # It may use anything.
        return [self.addresses[name] for name in (*uses, *MEMORY, "tables")]

    def move(self, names):
        for name in names:
            self.addresses[name] = next(self.fresh)

    def apply(self, plan):
        for action in plan.actions:
            match action:
                case sleep.RestoreGroup():
                    self.move([action.name])
                case sleep.RestoreMemory() | sleep.RebuildDerived() if action.name not in self.keep.addresses:
                    self.move([action.name])
                case sleep.CaptureGraphs():
                    assert self.captured[action.name] != self.used_by(action.name), "captured for nothing"
                    self.captured[action.name] = self.used_by(action.name)
        return plan.after


def run(keep, calls):
    worker = sleep.Worker(groups=GROUPS, graphs=GRAPHS, derived=["tables"], keep=keep)
    device = Device(keep)
    for call, *arguments in calls:
        if call == "sleep":
            first = sleep.plan_sleep(worker, level=arguments[0], tags=arguments[1])
            last = sleep.plan_wake(device.apply(first))
        else:
            device.move([*arguments[0], *(name for name in (*GROUPS, "weights") if name not in keep.through_resize)])
            first = last = sleep.plan_recapture(worker, replaced=arguments[0])
        worker = device.apply(last)
        captured = [action.name for action in last.actions if isinstance(action, sleep.CaptureGraphs)]
        assert worker.can_run
        assert [graph for graph, reason in first.reasons if reason] == captured
        for graph in set(GRAPHS) - set(captured):
            assert device.captured[graph] == device.used_by(graph), "a stale graph would replay"


CASES = given(keeps(), st.lists(SLEEP | RESIZE, max_size=4))


@CASES
def test_a_graph_is_kept_exactly_when_that_is_safe(keep, calls):
    run(keep, calls)


@pytest.mark.parametrize("rule", ["why_not_through_sleep", "why_not_through_resize"])
@pytest.mark.parametrize(("verdict", "complaint"), [("", "a stale graph"), ("to be sure", "captured for nothing")])
def test_the_model_catches_a_wrong_rule(monkeypatch, rule, verdict, complaint):
    monkeypatch.setattr(_plan, rule, lambda *_: verdict)
    quickly = settings(phases=[Phase.generate], report_multiple_bugs=False, database=None, derandomize=True)
    with pytest.raises(AssertionError, match=complaint):
        quickly(CASES(run))()
