"""The search proves the real machines, and catches each kind of bug that is planted in them."""

import json

import attrs
import pytest

from eeexec.cli import main
from eeplan import PlanError
from eeplan.kv.exchange import COPIES, SCENARIOS, advance, explore
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._inflow import Inflow
from eeplan.kv.exchange._outflow import Outflow
from eeplan.kv.exchange._requests import Coverage
from eeplan.kv.exchange._sender import SenderState

QUICK = [
    *((scenario, copy, 0) for scenario in ("names", "fan-out", "fan-in") for copy in COPIES),
    ("samples", "write", 0),
    ("sizes", "write", 0),
    *(("packs", copy, 1) for copy in COPIES),
    ("packs", "write-in-place", 2),
    *(("reuse", copy, 1) for copy in COPIES),
    ("chunks", "read", 1),
    ("eviction", "two-sided", 1),
]


@pytest.mark.parametrize(("scenario", "copy", "faults"), QUICK)
def test_every_property_holds(scenario, copy, faults):
    found = explore(scenario, copy, faults=faults)
    assert not found.violations, str(found)
    assert any("complete use 0" in row["effects"] for row in found.records())


@pytest.mark.opt_in
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_property_holds_in_every_case(scenario, copy):
    found = explore(scenario, copy, faults=1)
    assert not found.violations, str(found)


def rewriting(rewrite):
    """`advance`, with each effect replaced by what `rewrite` makes of it."""

    def changed(state, event):
        after, effects = advance(state, event)
        return after, tuple(filter(None, map(rewrite, effects)))

    return changed


def no_deadlines(effect):
    return None if isinstance(effect, p.SetTimer) and effect.timer.clock is p.Clock.DEADLINE else effect


def no_quarantine(effect):
    return attrs.evolve(effect, quarantined=()) if isinstance(effect, p.End) else effect


def spoilt_packs_count(effect):
    if isinstance(effect, p.Send) and isinstance(effect.message, p.Landed):
        return p.Send(effect.peer, p.Landed(effect.message.pack, sound=True))
    return effect


def stops_go_unsaid(effect):
    is_stop = isinstance(effect, p.Send) and isinstance(effect.message, p.Stop)
    return None if is_stop else spoilt_packs_count(effect)


def no_release(effect):
    return None if isinstance(effect, p.EndQuarantine) else effect


@pytest.mark.parametrize(
    ("rewrite", "scenario", "copy", "kind"),
    [
        (no_deadlines, "packs", "write", "hang"),
        (no_release, "packs", "write-in-place", "hang"),
        (no_quarantine, "packs", "write-in-place", "late write"),
        (no_quarantine, "packs", "read-in-place", "late write"),
        (spoilt_packs_count, "fan-out", "read-in-place", "false failure"),
        (stops_go_unsaid, "reuse", "read-in-place", "lost cell"),
    ],
)
def test_a_wrong_effect_is_caught(rewrite, scenario, copy, kind):
    (violation,) = explore(scenario, copy, advance=rewriting(rewrite)).violations
    assert violation.kind == kind, str(violation)
    assert violation.message in str(violation) and violation.records()


def counts_bytes(coverage, chunk, reader):
    """Each chunk takes its length off the front, wherever it lies."""
    (box,) = coverage.unread
    rest = box._replace(tokens=box.tokens[len(chunk.tokens) :])
    return attrs.evolve(coverage, unread=(rest,) if rest.tokens else ())


def fails_the_current_use(self, name, use, failure, fail_name=SenderState._fail_name):
    fail_name(self, name, self.names[name] if self._is_live(self.names.get(name)) else None, failure)


def reuses_lost_slots(self, peer, drop_packs=Inflow._drop_packs):
    drop_packs(self, peer)
    for key, pack in self.packs.items():
        if pack.stage == "lost":
            self.packs = self.packs.without(key)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "scenario", "copy", "kind"),
    [
        (Coverage, "after", counts_bytes, "chunks", "write", "lost cell"),
        (SenderState, "_fail_name", fails_the_current_use, "names", "read-in-place", "crossed uses"),
        (Inflow, "_drop_packs", reuses_lost_slots, "fan-in", "write", "lost cell"),
        (Inflow, "_destroyed", lambda *_: None, "packs", "write", "leak"),
        (Outflow, "_gives_way", lambda *_: False, "fan-out", "write-in-place", "starved"),
        (Inflow, "_is_stuck", lambda *_: False, "fan-in", "read-in-place", "starved"),
    ],
)
def test_a_wrong_decision_is_caught(monkeypatch, owner, method, bug, scenario, copy, kind):
    for machine in (owner, *owner.__subclasses__()):  # Tables of handlers hold the functions themselves.
        for event, handler in getattr(machine, "HANDLERS", {}).items():
            if handler is getattr(owner, method):
                monkeypatch.setitem(machine.HANDLERS, event, bug)
    monkeypatch.setattr(owner, method, bug)
    (violation,) = explore(scenario, copy).violations
    assert violation.kind == kind, str(violation)


def test_advancing_never_changes_a_machine():
    def checked(state, event):
        before = hash(state), repr(state)
        after, effects = advance(state, event)
        assert (hash(state), repr(state)) == before and advance(state, event) == (after, effects)
        return after, effects

    assert not explore("packs", "write", advance=checked).violations


def test_the_command(capsys, monkeypatch):
    assert main(["explore", "--kv", "packs", "--copy", "read", "--trace"]) == 0
    assert "no violation" in (out := capsys.readouterr().out) and "say Go 1" in out
    assert main(["explore", "--kv", "all", "--faults", "0", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == len(SCENARIOS) * len(COPIES)
    monkeypatch.setattr(Coverage, "after", counts_bytes)
    assert main(["explore", "--kv", "chunks", "--copy", "write"]) == 1
    assert "lost cell: 'a' succeeded on P0, but D0 lacks layer 0, block 1" in capsys.readouterr().out
    for words in ([], ["--kv", "packs", "--from", "2"], ["--from", "2", "--to", "3", "--copy", "read"]):
        assert main(["explore", *words]) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scenario": "pack"}, "did you mean 'packs'"),
        ({"copy": "push"}, "one of: two-sided"),
        ({"faults": -1}, "use 0 or more"),
        ({"advance": 7}, "not a function"),
        ({"max_states": 10}, "max_states=10 was passed"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(PlanError, match=words):
        explore(**{"scenario": "packs"} | options)
