"""A search of everything that can happen to a small exchange."""

from collections.abc import Callable
from typing import Any

import attrs

from eeplan._search import Search, outcome
from eeplan._values import one_of, whole
from eeplan.errors import PlanError
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._cluster import ExchangeCluster
from eeplan.kv.exchange._machine import advance as real_advance
from eeplan.kv.exchange._scenarios import CASES, COPIES, SCENARIOS
from eeplan.kv.exchange._system import ExchangeMove, ExchangeSystem, Kind
from eeplan.views import Record, Shown, Table
from eeplan.views._text import plural

Trace = tuple[tuple[int, str, str, str], ...]  # (step, actor, event, effects)

# A trace's word for an event or an effect, where that is not its name.
_WORDS: dict[type, str] = {
    p.Unregistered: "slept",
    p.Registered: "woke",
    p.OpenLink: "link",
    p.LinkOpened: "linked",
    p.CloseLink: "unlink",
    p.LinkClosed: "unlinked",
    p.StagePack: "stage",
    p.PackStaged: "staged",
    p.MovePack: "move",
    p.PackMoved: "moved",
    p.EndQuarantine: "release",
}


@attrs.frozen
class ExchangeViolation:
    """A broken property, with a shortest run that breaks it."""

    kind: str
    message: str
    trace: Trace = attrs.field(repr=False)

    def records(self) -> list[Record]:
        return _records(self.trace)

    def __str__(self) -> str:
        return str(Table.of(self.records(), f"{self.kind}: {self.message}", limit=None))


@attrs.frozen
class ExchangeExploration(Shown):
    """What a search found. It stops at the first violation. `example` is a shortest run without a fault."""

    scenario: str
    copy: str
    faults: int
    states: int
    transitions: int
    violations: tuple[ExchangeViolation, ...]
    example: Trace = attrs.field(repr=False)

    def records(self) -> list[Record]:
        """The counterexample, or `example` if there is none."""
        return self.violations[0].records() if self.violations else _records(self.example)

    def _headline(self) -> str:
        found = outcome(self.states, self.transitions, ((v.kind, v.message) for v in self.violations))
        return f"{self.scenario}, {self.copy}, with up to {plural(self.faults, 'fault')}: {found}"

    def __str__(self) -> str:
        return "\n\n".join([self._headline(), *map(str, self.violations)])


def explore(
    scenario: str,
    copy: str = "write",
    *,
    faults: int = 1,
    max_states: int = 3_000_000,
    advance: Callable[[Any, Any], Any] | None = None,
) -> ExchangeExploration:
    """Search every run of one of `SCENARIOS`, copied in one of the ways in `COPIES`, with up to `faults` faults.

    Pass `advance` to check a changed protocol. A search that outgrows `max_states` proves nothing, and raises
    `PlanError`.
    """
    scenario = one_of("scenario", scenario, SCENARIOS)
    copy = one_of("copy", copy, COPIES)
    faults = whole("faults", faults, 0, 4)
    if advance is not None and not callable(advance):
        raise PlanError(f"advance={advance!r} is not a function", "pass one like exchange.advance", field="advance")
    system = ExchangeSystem(CASES[scenario], copy, advance or real_advance)
    search = Search(system, system.start(faults))
    faultless_ends = []

    def judge(cluster: ExchangeCluster, moves: Any) -> tuple[str, str] | None:
        if cluster.faults == faults and all(move.kind is not Kind.CERTAIN for move in moves):
            faultless_ends.append(search.numbers[cluster])
        return system.judge(cluster, moves)

    def trace(path: list[int]) -> Trace:
        steps = enumerate(search.steps(path), 1)
        return tuple((n, *entry) for n, (cluster, move) in steps for entry in entries(system, cluster, move))

    violations: tuple[ExchangeViolation, ...] = ()
    if broken := search.run(judge, whole("max_states", max_states, 1)):
        violations = (ExchangeViolation(broken.kind, broken.message, trace(broken.path)),)
    example = trace(search.path(min(faultless_ends, default=0)))
    return ExchangeExploration(
        scenario=scenario,
        copy=copy,
        faults=faults,
        states=len(search.states),
        transitions=search.transitions,
        violations=violations,
        example=example,
    )


def entries(system: ExchangeSystem, cluster: ExchangeCluster, move: ExchangeMove) -> list[tuple[str, str, str]]:
    """(actor, event, effects) for a move, and for each event of it that has an effect worth showing."""
    label = system.properties.label
    found = [(label(move.node), move.verb, "")] if move.kind in (Kind.FAULT, Kind.OPTIONAL) else []
    for number, (node, event, effects) in enumerate(system.play(cluster, move).log):
        shown = [describe(effect) for effect in effects if not isinstance(effect, p.SetTimer | p.Progress)]
        if shown or number == 0:
            found.append((label(node), describe(event), ", ".join(shown)))
    return found


def describe(value: p.Event | p.Effect) -> str:
    """An event or an effect in a few words."""
    word = _WORDS.get(type(value), type(value).__name__.lower())
    match value:
        case p.Received(_, message):
            return f"hears {_describe_message(message)}"
        case p.Send(_, message):
            return f"say {_describe_message(message)}"
        case p.Offered() | p.Asked():
            return f"posts {value.name!r} as use {value.use}"
        case p.StagePack() | p.MovePack():
            return f"{word} {value.pack.number} in slot {value.slot}"
        case p.PackStaged() | p.PackMoved():
            return f"{word} {value.pack.number}" + (" in vain" if value.error else "")
        case p.End(use, failure, _, quarantined):
            outcome = f"fail use {use} ({failure.cause})" if failure else f"complete use {use}"
            return f"{outcome} with a quarantine" if quarantined else outcome
        case p.Expired(timer):
            return f"{timer.clock} {timer.number} runs out"
    return word


def _describe_message(message: p.Message) -> str:
    kind = type(message).__name__
    match message:
        case p.Want() | p.Decline() | p.Renew():
            return f"{kind} {message.name!r}"
        case p.Landed(number, sound):
            return f"Landed {number}" if sound else f"Landed {number} spoilt"
        case p.Ready() | p.Go():
            return f"{kind} {message.pack}"
    return kind


def _records(trace: Trace) -> list[Record]:
    return [dict(zip(("step", "actor", "event", "effects"), entry, strict=True)) for entry in trace]
