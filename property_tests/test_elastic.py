"""Resizes of any shape, and random runs of clusters that are too large for the explorer."""

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from eeexec.sleep import Sleeper
from eeplan import PlanError, experts
from eeplan.elastic import Coordinator, Engine, Notice, Phase, Role, Status, World, advance, plan_resize
from eeplan.elastic import protocol as p
from eeplan.testing import histories, sleep_calls

HOSTS = st.sampled_from("abc")


@st.composite
def resizes(draw):
    hosts, tp, slots = draw(st.lists(HOSTS, min_size=1, max_size=6)), draw(st.integers(1, 2)), draw(st.integers(1, 4))
    staying = draw(st.sets(st.integers(0, len(hosts) - 1), min_size=1))
    joining = draw(st.lists(HOSTS, max_size=3))
    size = len(staying) + len(joining)
    count = draw(st.integers(1, min(size, len(hosts)) * tp * slots))
    world = World.of(len(hosts), hosts=hosts, experts=count, slots_per_rank=slots, tp=tp)
    return plan_resize(world, size, leave=set(world.ids) - staying, hosts=joining, renumber_local=draw(st.booleans()))


@given(resizes())
def test_those_that_stay_keep_their_order_and_nobody_shares_a_seat(resize):
    before, after = resize.before, resize.after
    stay = [member for member in before.ids if resize.role(member) is not Role.REMOVING]
    assert list(after.ids) == stay + [member.id for member in resize.joining]
    assert all(member.id > max(before.ids) for member in resize.joining)
    assert len({(member.host, member.local_rank) for member in after.members}) == after.size
    assert after.address == after.members[0].host


@given(resizes(), st.integers(0, 99))
def test_every_expert_reaches_the_new_world_without_the_checkpoint(resize, seed):
    before, after = resize.before, resize.after
    loads = np.random.default_rng(seed).lognormal(size=(2, before.experts))
    plan = resize.plan_moves(experts.place(loads, before.size * before.tp, before.slots_per_rank).slots, loads)
    experts.check(plan)
    assert (plan.reloads, plan.rounds) == ((), 1)
    owners = [resize.bridge[plan.members.index(rank) // before.tp] for rank in plan.new_ranks]
    assert owners == [member for member in after.ids for _ in range(after.tp)]


def replay(history):
    """(who, event, state before, state after, effects) for each event."""
    states = {}
    for who, event in history.events:
        before = states.get(who) or (Coordinator() if who is None else Engine(who))
        states[who], effects = advance(before, event)
        yield who, event, before, states[who], effects


@given(histories(max_size=8, max_faults=3))
def test_any_run_keeps_the_protocol(history):
    assert not history.violations, str(history)
    worlds, epochs, timers, notices, told = {}, {}, {}, [], None
    for who, event, before, after, effects in replay(history):
        arms = [effect.deadline for effect in effects if isinstance(effect, p.Arm)]
        timers[who] = arms[-1] if arms else None if event == p.TimedOut() else timers.get(who)
        told = None if isinstance(event, p.Requested) else told
        for notice in (effect for effect in effects if isinstance(effect, Notice)):
            assert notice != told, "reported twice"
            notices.append(told := notice)
        if who is None:
            continue
        assert timers[who] or after.phase in (Phase.SERVING, Phase.LEFT, Phase.STOPPED), "a wait has no deadline"
        assert after.reason or after.phase is not Phase.STOPPED
        assert not any(isinstance(it, p.Run) and it.task is p.Task.MOVE and it.paused for it in effects)
        if after.can_step:
            assert worlds.setdefault(after.world.epoch, after.world) == after.world
            assert after.world.epoch >= epochs.get(who, 0)
            assert after.world.size >= history.world.minimum
            epochs[who] = after.world.epoch
        if before.can_step and after.phase is Phase.SWITCHING:
            assert isinstance(event, p.Stepped) or p.Drop() in effects, "left a live group without a step"

    started, ended = ([member for it in notices for member in getattr(it, name)] for name in ("start", "end"))
    assert len(set(started) | set(history.world.ids)) == len(started) + history.world.size
    assert len(set(ended)) == len(ended)
    if not history.faults:
        assert [it.world.size for it in notices if it.status is Status.SERVING] == list(history.sizes)


def test_a_failure_shrinks_to_a_small_history():
    def only_engines_have_no_deadlines(state, event):
        state, effects = advance(state, event)
        return state, tuple(it for it in effects if not (isinstance(it, p.Arm) and isinstance(state, Engine)))

    broken = find(histories(advance=only_engines_have_no_deadlines), lambda it: it.violations, settings=settings())
    assert (len(broken.sizes), broken.violations[0].kind) == (2, "deadlock")
    assert max(broken.sizes) <= 2
    assert "waits for ever" in str(broken)


@pytest.mark.parametrize("options", [{"max_size": 0}, {"max_resizes": 0}, {"max_faults": -1}, {"advance": None}])
def test_bad_options_are_refused(options):
    with pytest.raises(PlanError, match=f"^{next(iter(options))}="):
        find(histories(**options), bool)


@given(sleep_calls())
def test_a_worker_is_never_asleep_and_resizing_at_once(calls):
    class Memory:
        release = restore = staticmethod(lambda *_: None)

    sleeper = Sleeper(memory={"weights": Memory(), "kv_cache": Memory()})
    for name, keywords in calls:
        before = sleeper.state
        if (name == "sleep" and before.resizing) or (name == "begin_resize" and not before.can_run):
            with pytest.raises(PlanError, match=r"^cannot (sleep: .* wait for the resize|resize: .* wake it)"):
                getattr(sleeper, name)(**keywords)
            assert sleeper.state == before
        elif name != "begin_resize" or not before.resizing:
            getattr(sleeper, name)(**keywords)
        assert sleeper.state.can_run or not sleeper.state.resizing
