"""What a worker owns, and how much of it is held now."""

from typing import Any

import attrs

from eeplan._values import instance, items, one_of, within
from eeplan.errors import PlanError
from eeplan.sleep._actions import Release
from eeplan.views import Record, Shown

MEMORY = ("weights", "kv_cache")

Thing = tuple[str, str]  # kind, name


def names(field: str, values: Any) -> tuple[str, ...]:
    """`values` as a tuple of names, each once, in the order given."""
    given = items(field, values, 1024)
    return tuple(dict.fromkeys(instance(f"{field}[{i}]", name, str) for i, name in enumerate(given)))


def _names(default: tuple[str, ...] = (), *, sort: bool = False) -> Any:
    def convert(values: Any, field: Any) -> tuple[str, ...]:
        given = names(field.name, values)
        return tuple(sorted(given)) if sort else given

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))


@attrs.frozen(kw_only=True)
class Worker(Shown):
    """One rank's belongings, by name. A new worker holds them all; plans give its later states.

    groups: process groups. They are kept sorted, so that every rank restores them in one order.
    graphs: sets of graphs, each with its workspaces, in capture order: "main", "draft", "draft_prefill".
    regions: transports that have registered memory.
    dispatchers: MoE dispatchers, which remember a communicator.
    derived: state that must be rebuilt once memory is back.
    memory: the tags whose memory can be released.
    anchor: a group that outlives every sleep, for runtimes that lose shared state with their last group.
    pending_sends: how many pipeline sends are in flight.

    Plans set the rest. `asleep` holds from the start of a sleep to the end of the wake that completes it;
    `released` has a (kind, name) for each thing that is gone or stale; `unfinished` is what a failed plan
    still had to release, which the next plan does first.
    """

    groups: tuple[str, ...] = _names(sort=True)
    graphs: tuple[str, ...] = _names()
    regions: tuple[str, ...] = _names()
    dispatchers: tuple[str, ...] = _names()
    derived: tuple[str, ...] = _names()
    memory: tuple[str, ...] = _names(MEMORY)
    anchor: str | None = None
    pending_sends: int = attrs.field(default=0, validator=within())
    asleep: bool = False
    resizing: bool = False
    released: frozenset[Thing] = frozenset()
    unfinished: frozenset[Release] = frozenset()

    def __attrs_post_init__(self) -> None:
        for tag in self.memory:
            one_of("memory", tag, MEMORY)
        if self.anchor is not None:
            one_of("anchor", instance("anchor", self.anchor, str), (*self.groups, None))
        instance("asleep", self.asleep, bool)
        instance("resizing", self.resizing, bool)
        things = self._things()
        for thing in instance("released", self.released, frozenset):
            one_of("released", thing, things)
        for action in instance("unfinished", self.unfinished, frozenset):
            instance("unfinished", action, Release)

    def _things(self) -> list[Thing]:
        kinds = ("groups", "dispatchers", "memory", "derived", "regions", "graphs")
        owned = [(kind, name) for kind in kinds for name in getattr(self, kind)]
        return owned + [("workspaces", name) for name in self.graphs]

    @property
    def held(self) -> frozenset[Thing]:
        """A (kind, name) for each thing that is in place, such as ("groups", "tp")."""
        return frozenset(self._things()) - self.released

    @property
    def can_run(self) -> bool:
        """Whether a forward may run. That includes the idle forward of a rank with no requests."""
        return not (self.asleep or self.released or self.unfinished)

    def begin_resize(self) -> "Worker":
        """The state during a resize, in which a sleep is refused. A worker that cannot run refuses."""
        if not self.can_run:
            raise PlanError(f"cannot resize: {self._headline()}", "wake it fully, then resize")
        return attrs.evolve(self, resizing=True)

    def end_resize(self) -> "Worker":
        """The state once a resize has committed or been abandoned."""
        return attrs.evolve(self, resizing=False)

    def records(self) -> list[Record]:
        return [{"kind": k, "name": name, "held": (k, name) not in self.released} for k, name in self._things()]

    def _headline(self) -> str:
        if self.can_run:
            return "the worker is resizing and can run" if self.resizing else "the worker can run"
        missing = " and ".join(tag for tag in self.memory if ("memory", tag) in self.released)
        if self.asleep:
            return "the worker is asleep" + (f" without its {missing}" if missing else "")
        return "the worker's graphs are not recaptured"
