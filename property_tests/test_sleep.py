"""Any sequence of sleeps, wakes, resizes and failures, applied to a world that knows what may not happen."""

from types import SimpleNamespace

import attrs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from eeexec import ExecError
from eeexec.sleep import Sleeper
from eeplan import PlanError, sleep


def some(*names):
    return st.lists(st.sampled_from(names), unique=True)


TAGS = st.none() | some("weights", "kv_cache", "scheduling", "cuda_graph")
FAILURES = st.none() | st.integers(0, 12)
OWNED = st.fixed_dictionaries(
    {
        "groups": some("tp", "ep", "pp"),
        "graphs": some("main", "draft", "draft_prefill"),
        "memory": some("weights", "kv_cache"),
        "regions": some("kv"),
        "dispatchers": some("mc2", "all_to_all"),
        "derived": some("block_tables"),
    }
)


class InjectedError(Exception):
    pass


class World:
    """The hooks of a worker. `held` is the truth, kept without the planner's help."""

    def __init__(self, owned, anchor):
        self.owned = {**owned, "workspaces": owned["graphs"]}
        self.everything = {(kind, name) for kind, names in self.owned.items() for name in names}
        self.held, self.anchor = set(self.everything), anchor
        self.in_flight, self.busy, self.fuse, self.restored = 0, False, None, []

    def all_of(self, *kinds):
        return {(kind, name) for kind in kinds for name in self.owned[kind]}

    def tick(self):
        fuse, self.fuse = self.fuse, self.fuse - 1 if self.fuse else None
        if fuse == 0:
            raise InjectedError

    def wait(self):
        self.in_flight -= 1
        self.tick()

    def synchronize(self):
        assert not self.in_flight, "synchronised before the sends finished"
        self.tick()
        self.busy = False

    def release(self, kind, name, users=(), spoils=()):
        def hook(*offload):
            assert (kind, name) in self.held, "released twice"
            assert (kind, name) != ("groups", self.anchor), "destroyed the anchor"
            assert not (self.busy or self.in_flight), "released under running work"
            assert not self.all_of(*users) & self.held, "released while in use"
            self.tick()
            self.held -= {(kind, name), *self.all_of(*spoils)}

        return hook

    def restore(self, kind, name, needs=()):
        def hook():
            assert (kind, name) not in self.held or kind == "dispatchers", "restored twice"
            assert self.all_of(*needs) <= self.held, "restored before what it needs"
            self.tick()
            self.held |= {(kind, name), *([("workspaces", name)] if kind == "graphs" else [])}
            self.restored.append((kind, name))
            self.busy = True

        return hook

    def hooks(self, kind, name):
        if kind in ("dispatchers", "derived"):
            return self.restore(kind, name, ["groups" if kind == "dispatchers" else "memory"])
        return SimpleNamespace(
            destroy=self.release(kind, name, ["graphs", "regions"], ["dispatchers"]),
            release=self.release(kind, name, ["graphs", "regions"], ["derived"]),
            unregister=self.release(kind, name),
            drop=self.release(kind, name),
            drop_workspaces=self.release("workspaces", name),
            restore=self.restore(kind, name),
            register=self.restore(kind, name, ["memory", "groups"]),
            capture=self.restore(kind, name, ["memory", "groups", "dispatchers", "derived"]),
        )


class SleepsWakesAndFailures(RuleBasedStateMachine):
    @initialize(owned=OWNED, anchored=st.booleans())
    def start(self, owned, anchored):
        self.world = world = World(owned, owned["groups"][0] if anchored and owned["groups"] else None)
        hooks = {kind: {name: world.hooks(kind, name) for name in names} for kind, names in owned.items()}
        self.sleeper = Sleeper(**hooks, anchor=world.anchor)
        self.sleeper._device = SimpleNamespace(synchronize=world.synchronize, used_bytes=int, empty_cache=int)
        self.stopped = self.resizing = self.peers_destroyed = False

    def attempt(self, call, fail_at, retry):
        """Whether the call succeeded, at once or when retried."""
        self.world.fuse, self.world.restored = fail_at, []
        try:
            call()
        except ExecError as error:
            assert isinstance(error.__cause__, InjectedError), error
            self.the_state_is_the_truth()
            if not retry:
                return False
            call()
        self.world.fuse = None
        return True

    @rule(level=st.integers(0, 2), tags=TAGS, fail_at=FAILURES, retry=st.booleans())
    def fall_asleep(self, level, tags, fail_at, retry):
        if self.resizing:
            with pytest.raises(PlanError, match="resizing"):
                self.sleeper.sleep(level, tags=tags)
            return
        world, self.stopped = self.world, True
        before = set(world.held)
        if self.attempt(lambda: self.sleeper.sleep(level, tags=tags), fail_at, retry):
            assert not world.in_flight and self.sleeper.sleep(level, tags=tags).actions == ()
            kept = {(k, n) for k, n in before if k == "memory" and not (level and (tags is None or n in tags))}
            assert world.held & world.all_of("memory") == kept
            if level:
                gone = world.all_of("groups", "graphs", "workspaces", "regions") - {("groups", world.anchor)}
                assert not gone & world.held
        self.peers_destroyed |= level > 0 and world.all_of("groups") <= before

    @rule(tags=TAGS, fail_at=FAILURES, retry=st.booleans())
    def wake(self, tags, fail_at, retry):
        world = self.world
        expected = {m for m in world.all_of("memory") if m in world.held or tags is None or m[1] in tags}
        succeeded = self.attempt(lambda: self.sleeper.wake(tags), fail_at, retry)
        groups = [name for kind, name in world.restored if kind == "groups"]
        if self.peers_destroyed and (succeeded or groups):
            as_peers_do = sorted(set(world.owned["groups"]) - {world.anchor})
            assert groups == (as_peers_do if succeeded else as_peers_do[: len(groups)])
            self.peers_destroyed = False
        if succeeded:
            assert self.sleeper.wake(tags).actions == ()
            assert world.held & world.all_of("memory") == expected
            self.stopped = expected != world.all_of("memory")
            assert self.sleeper.state.can_run is not self.stopped

    @rule(fail_at=FAILURES, retry=st.booleans())
    def recapture(self, fail_at, retry):
        if self.stopped:
            with pytest.raises(PlanError, match="asleep"):
                self.sleeper.recapture()
            return
        self.world.held -= self.world.all_of("dispatchers")  # A resize replaced their group.
        if self.attempt(self.sleeper.recapture, fail_at, retry):
            assert self.sleeper.state.can_run and self.world.all_of("graphs") <= set(self.world.restored)

    @rule()
    def begin_or_end_a_resize(self):
        if self.resizing:
            self.sleeper.end_resize()
            self.resizing = False
        elif self.sleeper.state.can_run:
            self.sleeper.begin_resize()
            self.resizing = True
        else:
            with pytest.raises(PlanError, match="wake it"):
                self.sleeper.begin_resize()

    @precondition(lambda self: self.sleeper.state.can_run)
    @rule(sends=st.integers(0, 2))
    def forward(self, sends):
        self.world.busy = True
        self.world.in_flight += sends
        self.sleeper.sends += [self.world] * sends

    @invariant()
    def the_state_is_the_truth(self):
        state = self.sleeper.state
        assert state.held == self.world.held and state.pending_sends == self.world.in_flight
        assert not state.can_run or (self.world.held == self.world.everything and not self.stopped)

    def teardown(self):
        if hasattr(self, "sleeper"):
            self.wake(None, None, False)
            assert self.world.held == self.world.everything


TestSleepsWakesAndFailures = SleepsWakesAndFailures.TestCase


def _without(kind):
    return lambda actions: [action for action in actions if not isinstance(action, kind)]


def _first(kind):
    return lambda actions: sorted(actions, key=lambda action: not isinstance(action, kind))


@pytest.mark.parametrize(
    ("planner", "spoil"),
    [
        ("plan_sleep", _without(sleep.Synchronize)),
        ("plan_sleep", _without(sleep.Unregister)),
        ("plan_sleep", _first(sleep.DestroyGroup)),
        ("plan_wake", _first(sleep.CaptureGraphs)),
        ("plan_wake", _without(sleep.RefreshDispatcher)),
    ],
)
def test_the_machine_catches_a_broken_planner(monkeypatch, planner, spoil):
    right = getattr(sleep, planner)

    def wrong(worker, **request):
        plan = right(worker, **request)
        return attrs.evolve(plan, actions=tuple(spoil(plan.actions)))

    monkeypatch.setattr(sleep, planner, wrong)
    quickly = settings(phases=[Phase.generate], report_multiple_bugs=False, database=None)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(SleepsWakesAndFailures, settings=quickly)


@given(some("tp", "ep", "pp", "dp"), some("tp", "ep", "pp", "dp"))
def test_any_two_ranks_restore_the_groups_they_share_in_one_order(mine, yours):
    def order(groups):
        actions = sleep.plan_wake(sleep.plan_sleep(sleep.Worker(groups=groups)).after).actions
        return [a.name for a in actions if isinstance(a, sleep.RestoreGroup) and a.name in set(mine) & set(yours)]

    assert order(mine) == order(yours)
