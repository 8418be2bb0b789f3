import json
import subprocess
import sys
from types import SimpleNamespace

import attrs
import pytest

from eeexec.cli import main
from eeplan import PlanError, elastic
from eeplan.elastic import Coordinator, Engine, Phase, _model, advance, explore
from eeplan.elastic import protocol as p


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 4, 3), {"faults": 0}),
        ((2, 3), {"minimum": 2}),
        ((3, 2), {"warm_in_pause": True, "move_in_pause": True}),
        ((2, 1, 2), {}),
        ((1, 2), {"faults": 2}),
        ((2, 1), {"hold": True}),
        ((2, 1), {"replace": True}),
        ((2, 1), {"sleep": True}),
        ((1, 2, 1), {"own_groups": True, "vote_every": 3, "hold": True}),
    ],
)
def test_the_protocol_holds(sizes, options):
    found = explore(sizes, **options)
    assert not found.violations, str(found)
    assert f"report serving at {sizes[-1]}" in found.example.records()[-1]["effects"]


@pytest.mark.opt_in
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("sizes", "faults"), [((2, 4, 3), 1), ((4, 2), 1), ((3, 4), 1), ((2, 3), 2)])
def test_the_protocol_holds_in_larger_searches(sizes, faults):
    found = explore(sizes, faults=faults, max_states=10_000_000)
    assert not found.violations, str(found)


@pytest.mark.opt_in
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 3, 2), {"own_groups": True, "vote_every": 3, "hold": True}),
        ((2, 3), {"replace": True, "hold": True}),
        ((3, 2), {"sleep": True}),
        ((2, 3), {"replace": True, "faults": 2}),
        ((1, 2), {"replace": True, "faults": 3}),
    ],
)
def test_the_protocol_holds_in_larger_searches_of_other_conditions(sizes, options):
    found = explore(sizes, max_states=10_000_000, **options)
    assert not found.violations, str(found)


def test_the_command_proves_2_to_4_without_torch():
    code = "import sys; from eeexec.cli import main; s = main(sys.argv[1:]); sys.exit(s or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "explore", "--from", "2", "--to", "4", "--faults", "1", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["violations"] == []
    assert found["states"] > 100_000


def then(result, event):
    state, more = advance(result[0], event)
    return state, result[1] + more


def switch_without_the_gate(state, event):
    result = advance(state, event)
    at_gate = isinstance(state, Engine) and result[0].phase is Phase.GATE
    return then(result, p.Stepped(result[0].vote)) if at_gate else result


def guess_a_commit(state, event):
    if isinstance(state, Engine) and state.phase is Phase.READY and event == p.TimedOut():
        event = p.Observed(p.Ledger.of(state.resize.after))
    return advance(state, event)


def let_joiners_regroup_alone(state, event):
    return advance(attrs.evolve(state, witness=True) if isinstance(state, Engine) and state.world else state, event)


def wait_without_deadlines(state, event):
    state, effects = advance(state, event)
    return state, tuple(effect for effect in effects if not isinstance(effect, p.Arm))


def never_stop_asking(state, event):
    if isinstance(state, Engine) and state.overdue and event == p.TimedOut():
        return state, (p.Arm("store"),)
    return advance(state, event)


def sync_memory_early_on_joiners(state, event):
    if isinstance(state, Engine) and state.world is None and state.tasks[:2] == (p.Task.WARM_GROUP, p.Task.MOVE):
        state = attrs.evolve(state, tasks=(p.Task.WARM_GROUP, p.Task.MIN_KV_MEMORY, p.Task.MOVE))
    return advance(state, event)


def warm_while_serving(state, event):
    if isinstance(state, Engine) and state.tasks[:2] == (p.Task.CONNECT, p.Task.MOVE) and event == p.Finished():
        state = attrs.evolve(state, tasks=(p.Task.CONNECT, p.Task.WARM_GROUP, *state.tasks[1:]))
    return advance(state, event)


def commit_before_all_are_ready(state, event):
    if isinstance(state, Coordinator) and isinstance(event, p.Observed) and (pending := event.ledger.pending):
        marks = {p.Mark(event.ledger.version, member, p.Sign.READY) for member in pending.bridge}
        event = p.Observed(event.ledger, event.marks | marks)
    return advance(state, event)


def stop_when_a_step_fails(state, event):
    if isinstance(event, p.StepFailed):
        return Engine(state.member, Phase.STOPPED), (p.Drop(), p.Release(), p.Arm(None))
    return advance(state, event)


def commit_what_is_held(state, event):
    if isinstance(state, Coordinator) and isinstance(event, p.Observed):
        after, effects = advance(attrs.evolve(state, hold=False), event)
        return attrs.evolve(after, hold=state.hold and after.resize is not None), effects
    return advance(state, event)


def rewrite_the_ledger_without_a_census(state, event):
    if isinstance(state, Coordinator) and isinstance(event, p.Census) and state.ledger:
        all_heard = {p.Testimony(member, None, 0, event.ended) for member in state.running}
        event = p.Census(frozenset(all_heard), event.marks)
    return advance(state, event)


def commit_a_predecessors_resize_unprepared(state, event):
    is_successor = isinstance(state, Coordinator) and state.resize is None
    if is_successor and isinstance(event, p.Observed) and (pending := event.ledger.pending) and not pending.regroup:
        return state, (event.ledger.commit(pending.after),)
    return advance(state, event)


def forget_a_sleep(state, event):
    return (state, ()) if isinstance(event, p.Slept) else advance(state, event)


def keep_the_step_counters(state, event):
    if isinstance(state, Engine) and state.tasks[:2] == (p.Task.SWITCH, p.Task.MAX_COUNTERS):
        state = attrs.evolve(state, tasks=(p.Task.SWITCH, *state.tasks[2:]))
    return advance(state, event)


@pytest.mark.parametrize(
    ("bug", "sizes", "options", "kind"),
    [
        (switch_without_the_gate, (2, 3), {"faults": 0}, "order"),
        (guess_a_commit, (2, 1), {}, "split"),
        (let_joiners_regroup_alone, (1, 2), {"faults": 2}, "split"),
        (wait_without_deadlines, (1, 2), {}, "deadlock"),
        (never_stop_asking, (1, 2), {}, "endless"),
        (sync_memory_early_on_joiners, (2, 3), {"faults": 0}, "order"),
        (warm_while_serving, (2, 3), {"faults": 0, "warm_in_pause": True}, "order"),
        (commit_before_all_are_ready, (1, 2), {"faults": 0}, "experts"),
        (stop_when_a_step_fails, (2, 2), {}, "outcome"),
        (commit_what_is_held, (1, 2), {"faults": 0, "hold": True}, "outcome"),
        (rewrite_the_ledger_without_a_census, (1, 2), {"replace": True}, "split"),
        (commit_a_predecessors_resize_unprepared, (1, 2), {"replace": True}, "experts"),
        (forget_a_sleep, (2, 2), {"sleep": True}, "endless"),
        (keep_the_step_counters, (1, 2), {"faults": 0, "own_groups": True, "vote_every": 3}, "order"),
        (switch_without_the_gate, (2, 1), {"faults": 0, "own_groups": True, "vote_every": 3}, "order"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(bug, sizes, options, kind):
    (violation,) = explore(sizes, advance=bug, **options).violations
    assert violation.kind == kind, str(violation.trace)
    assert violation.message in str(violation.trace)


def test_a_regroup_that_reloads_no_lost_expert_is_caught(monkeypatch):
    plan_moves = elastic.Resize.plan_moves

    def without_reloads(resize, *args):
        plan = plan_moves(resize, *args)
        moves = [move for move in plan.moves if move.src is not None]
        return SimpleNamespace(moves=moves, members=plan.members, new_ranks=plan.new_ranks, new=plan.new)

    monkeypatch.setattr(elastic.Resize, "plan_moves", without_reloads)
    monkeypatch.setattr(_model, "after_moving", _model.after_moving.__wrapped__)  # Without its cache.
    (violation,) = explore((3, 3), minimum=2).violations
    assert violation.kind == "experts"


def test_the_trace_is_a_shortest_one():
    """Ask, write, 2 reads, 3 tasks, 2 marks, the coordinator's read and write, and one read of the commit."""
    (violation,) = explore((2, 2), faults=0, advance=switch_without_the_gate).violations
    assert violation.trace.records()[-1]["step"] == 12
    assert violation.trace.records()[-1]["state"] == "switching"


def test_the_command_prints_a_violation_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(elastic, "explore", lambda sizes, **kw: explore(sizes, advance=wait_without_deadlines, **kw))
    assert main(["explore", "--from", "1", "--to", "2"]) == 1
    assert "dies" in capsys.readouterr().out
    assert main(["explore", "--from", "1", "--to", "2", "--json"]) == 1
    (violation,) = json.loads(capsys.readouterr().out)["violations"]
    assert violation["kind"] == "deadlock"
    assert violation["trace"][0]["event"] == "asked for 2"


def test_the_command_passes_its_conditions_on(capsys):
    flags = "--hold --replace --sleep --own-groups --vote-every 2"
    assert main(["explore", "--from", "1", "--to", "1", "--json", *flags.split()]) == 0
    expected = explore((1, 1), hold=True, replace=True, sleep=True, own_groups=True, vote_every=2)
    assert json.loads(capsys.readouterr().out)["states"] == expected.states


@pytest.mark.parametrize("words", ["--from 0 --to 2", "--from 2 --to 5", "--from 2 --to 3 --faults -1"])
def test_the_command_refuses_bad_input(words, capsys):
    assert main(["explore", *words.split()]) == 2
    assert "use " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "options"),
    [(2, {}), ((2,), {}), ((2, 1), {"minimum": 2}), ((2, 3), {"advance": 1}), ((2, 3), {"max_states": 10})],
)
def test_bad_input_and_an_unfinished_search_are_refused(sizes, options):
    with pytest.raises(PlanError):
        explore(sizes, **options)
