"""What a worker owns, and how much of it is held now."""

from collections.abc import Iterable

import attrs

from eeplan._values import instance, of_type, one_of, within
from eeplan.errors import PlanError
from eeplan.sleep._actions import Releasing
from eeplan.sleep._keep import Keep
from eeplan.sleep._names import names, names_field
from eeplan.views import Record, Shown

MEMORY = ("weights", "kv_cache")

Thing = tuple[str, str]  # kind, name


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
    keep: what stays in place, so that graphs need not be captured again.

    Plans set the rest. `asleep` holds from the start of a sleep to the end of the wake that completes it;
    `released` has a (kind, name) for each thing that is gone or stale; `unfinished` is what a failed plan
    still had to release, which the next plan does first. `lost` names groups that have lost a rank, which only a
    resize can replace. `weights_empty` holds from a level 2 sleep until `weights_loaded`; no plan depends on it, so
    equality ignores it.
    """

    groups: tuple[str, ...] = names_field(sort=True)
    graphs: tuple[str, ...] = names_field()
    regions: tuple[str, ...] = names_field()
    dispatchers: tuple[str, ...] = names_field()
    derived: tuple[str, ...] = names_field()
    memory: tuple[str, ...] = names_field(MEMORY)
    anchor: str | None = None
    pending_sends: int = attrs.field(default=0, validator=within())
    asleep: bool = False
    resizing: bool = False
    released: frozenset[Thing] = frozenset()
    unfinished: frozenset[Releasing] = frozenset()
    keep: Keep = attrs.field(default=Keep(), validator=of_type(Keep))
    lost: tuple[str, ...] = names_field(sort=True)
    weights_empty: bool = attrs.field(default=False, eq=False, validator=of_type(bool))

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
            instance("unfinished", action, Releasing)
        for name in self.lost:
            one_of("lost", name, self.groups)
        self._check_keep()

    def _check_keep(self) -> None:
        keep = self.keep
        declared = [
            ("keep.graphs", [graph for graph, _ in keep.graphs], self.graphs),
            *((f"keep.graphs[{graph!r}]", used, self.groups) for graph, used in keep.graphs),
            ("keep.groups", keep.groups, self.groups),
            ("keep.suspend", keep.suspend, [name for name in self.groups if name != self.anchor]),
            ("keep.addresses", keep.addresses, (*MEMORY, *self.derived)),
            ("keep.through_resize", keep.through_resize, ("weights", *self.groups)),
        ]
        for field, given, owned in declared:
            for name in given:
                one_of(field, name, owned)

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
        """The state during a resize, in which a sleep is refused. A worker that is not fully awake refuses."""
        awaits_new_groups = bool(self.lost) and not self.asleep
        if not (self.can_run or awaits_new_groups):
            raise PlanError(f"cannot resize: {self._headline()}", "wake it fully, then resize")
        return attrs.evolve(self, resizing=True)

    def end_resize(self) -> "Worker":
        """The state once a resize has committed or been abandoned."""
        return attrs.evolve(self, resizing=False)

    def lose_groups(self, groups: Iterable[str]) -> "Worker":
        """The state once these groups are gone for good. A wake leaves them, and the graphs, to `plan_recapture`."""
        lost = names("groups", groups)
        if not lost:
            return self
        gone = {("groups", one_of("groups", name, self.groups)) for name in lost}
        gone |= {("dispatchers", name) for name in self.dispatchers}
        return attrs.evolve(self, lost=(*self.lost, *lost), released=self.released | gone)

    def weights_loaded(self) -> "Worker":
        """The state once the weights that a level 2 sleep discarded have been loaded again."""
        if ("memory", "weights") in self.released:
            raise PlanError(f"cannot have loaded weights: {self._headline()}", "wake 'weights', then load them")
        return attrs.evolve(self, weights_empty=False)

    def records(self) -> list[Record]:
        return [{"kind": k, "name": name, "held": (k, name) not in self.released} for k, name in self._things()]

    def _headline(self) -> str:
        if self.can_run and self.weights_empty:
            return "the worker can run, but its weights are empty until they are loaded"
        if self.can_run:
            return "the worker is resizing and can run" if self.resizing else "the worker can run"
        missing = " and ".join(tag for tag in self.memory if ("memory", tag) in self.released)
        if self.asleep:
            return "the worker is asleep" + (f" without its {missing}" if missing else "")
        if self.lost:
            return f"the worker waits for a regroup to replace {' and '.join(self.lost)}"
        return "the worker's graphs are not recaptured"
