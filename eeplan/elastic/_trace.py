"""A run as a table: one record for each event that a machine handled."""

from collections.abc import Iterable

import attrs

from eeplan.elastic import protocol as p
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._engine import Engine
from eeplan.views import Drawn, Record, Table

_PHRASES = {
    "TimedOut": "times out",
    "StepFailed": "step fails",
    "StoreLost": "loses the store",
    "Slept": "sleeps",
    "Woke": "wakes",
}


def _ledger(ledger: p.Ledger) -> str:
    pending = f" -> {list(ledger.pending.after.ids)}?" if ledger.pending else ""
    return f"epoch {ledger.epoch} {list(ledger.world.ids)}{pending}"


def _swap(old: p.Ledger, new: p.Ledger) -> str:
    if new.pending:
        return f"propose epoch {new.epoch} {list(new.pending.after.ids)}"
    verb = "abort" if new.world == old.world else "commit"
    return f"{verb} epoch {new.epoch} {list(new.world.ids)}"


def _event(event: p.Event) -> str:
    match event:
        case p.Observed(ledger):
            signed = [(sign.value, sorted(event.signed(sign))) for sign in p.Sign]
            return " ".join([f"sees {_ledger(ledger)}", *(f"{sign}={ids}" for sign, ids in signed if ids)])
        case p.Census(testimonies):
            heard = sorted({testimony.member for testimony in testimonies})
            return f"sees no ledger, testimony={heard} ended={sorted(event.ended)}"
        case p.Requested(resize):
            return f"asked for {resize.after.size}"
        case p.Stepped(vote):
            return f"steps with vote {vote}"
        case p.Decided(commit):
            return "told to commit" if commit else "told to cancel"
        case p.Lost(member):
            return f"hears {member} is lost"
    name = type(event).__name__
    return _PHRASES.get(name, name.lower())


def _effect(effect: p.Effect) -> str:
    match effect:
        case p.Testimony(_, world, epoch):
            return f"testify to epoch {epoch} {list(world.ids) if world else []}"
        case p.Swap(None, new):
            return f"rewrite {_ledger(new)}"
        case p.Swap(p.Ledger() as old, new):
            return _swap(old, new)
        case p.Post(mark):
            return f"mark {mark.member} {mark.sign.value}"
        case p.Run(task):
            return f"run {task.value}"
        case p.Arm(deadline):
            return f"arm {deadline}" if deadline else "disarm"
        case p.Notice(status, world, start, end):
            extra = [f"{name}={list(ids)}" for name, ids in (("start", start), ("end", end)) if ids]
            return " ".join([f"report {status.value} at {world.size}", *extra])
    return type(effect).__name__.lower()


def describe(message: p.Event | p.Effect) -> str:
    """An event or an effect in a few words."""
    return _event(message) if isinstance(message, p.Event) else _effect(message)


@attrs.frozen
class Entry:
    """`actor` met `event`, did `effects` and is now in `state`. Parties to one collective share a `step`."""

    step: int
    actor: str
    event: str
    state: str = ""
    effects: str = ""
    seconds: float | None = None

    @classmethod
    def of(
        cls,
        step: int,
        event: p.Event,
        after: Engine | Coordinator,
        effects: Iterable[p.Effect],
        seconds: float | None = None,
    ) -> "Entry":
        actor = f"member {after.member}" if isinstance(after, Engine) else "coordinator"
        state = after.phase if isinstance(after, Engine) else after.status
        return cls(step, actor, describe(event), state.value, ", ".join(map(describe, effects)), seconds)


@attrs.frozen
class Trace(Drawn):
    """What happened, in order. A real run's records also have `seconds`, on the wall clock."""

    title: str
    entries: tuple[Entry, ...]

    def records(self) -> list[Record]:
        return [attrs.asdict(entry, filter=lambda _, value: value is not None) for entry in self.entries]

    def _headline(self) -> str:
        return self.title

    def __str__(self) -> str:
        return str(Table.of(self.records(), self.title, limit=None))  # The end is the part that matters.
