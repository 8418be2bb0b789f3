"""The two orders, of release and of restore, and the plans that pick from them."""

from collections.abc import Callable, Iterable

import attrs

from eeplan._values import instance, one_of, whole
from eeplan.errors import PlanError
from eeplan.sleep import _actions as do
from eeplan.sleep._keep import why_not_through_resize, why_not_through_sleep
from eeplan.sleep._names import names
from eeplan.sleep._worker import MEMORY, Worker
from eeplan.views import Record, Shown

# vLLM's "scheduling" and SGLang's "cuda_graph" name no memory: both come back once all memory has.
TAGS = (*MEMORY, "scheduling", "cuda_graph")
_GRAPH_KINDS = ("workspaces", "graphs")
_LEFT_OVER = "a plan that failed had begun to drop it"


@attrs.frozen
class SleepPlan(Shown):
    """Ordered `actions`, and the worker's state `after` them. `reasons` pairs each graph that it drops with why."""

    actions: tuple[do.Action, ...]
    after: Worker
    _start: Worker = attrs.field(repr=False)
    reasons: tuple[tuple[str, str], ...] = attrs.field(default=(), repr=False, eq=False)

    def after_failure(self, index: int) -> Worker:
        """The state if `actions[index]` failed and changed nothing. Plan from it to finish the job."""
        if whole("index", index) >= len(self.actions):
            raise PlanError(
                f"index={index} names no action", f"use one below {len(self.actions)}, the plan's length", field="index"
            )
        # Peers went on to destroy their side of each group, so even a wake must first do the same.
        rest = [a for a in self.actions[index:] if isinstance(a, do.Releasing) and a.kind != "memory"]
        return attrs.evolve(_after(self._start, self.actions[:index]), unfinished=frozenset(rest))

    def records(self) -> list[Record]:
        return [{"action": type(action).__name__, **attrs.asdict(action)} for action in self.actions]

    def _empties_cache_after(self, action: do.Action) -> bool:
        """While the worker sleeps, what an action leaves in the allocator's cache goes back to the device."""
        return self.after.asleep and action.kind in ("graphs", "groups", "memory")

    def _headline(self) -> str:
        headline = f"{len(self.actions)} actions, after which {self.after._headline()}"
        if self.after.keep.graphs:  # Otherwise nobody expects to keep one.
            headline += "".join(f"; {graph!r} is dropped because {reason}" for graph, reason in self.reasons)
        return headline


def _after(worker: Worker, actions: Iterable[do.Action]) -> Worker:
    released = set(worker.released)
    sends = worker.pending_sends
    weights_empty = worker.weights_empty
    for action in actions:
        if isinstance(action, do.Releasing):
            released.add((action.kind, action.name))
        else:
            released.discard((action.kind, action.name))
        match action:
            case do.FinishSends():
                sends = 0
            case do.DestroyGroup():
                released.update(("dispatchers", name) for name in worker.dispatchers)
            case do.ReleaseMemory():
                released.update(("derived", name) for name in worker.derived)
                if action.name == "weights" and not action.offload:
                    weights_empty = True
            case do.CaptureGraphs():
                released.discard(("workspaces", action.name))
    return attrs.evolve(
        worker, released=frozenset(released), pending_sends=sends, unfinished=frozenset(), weights_empty=weights_empty
    )


def _releases(worker: Worker, wanted: Callable[[do.Action], bool], level: int = 1) -> list[do.Action]:
    """What is wanted or unfinished, and still held. Users go before what they use."""
    order = [
        *map(do.Unregister, worker.regions),
        *map(do.DropWorkspaces, worker.graphs),
        *map(do.DropGraphs, worker.graphs),
        *reversed(_group_releases(worker)),
        *(do.ReleaseMemory(tag, offload=level == 1 and tag == "weights") for tag in worker.memory),
    ]
    due = [a for a in order if (wanted(a) or a in worker.unfinished) and (a.kind, a.name) not in worker.released]
    return [*_drain(worker), *due] if due else []


def _group_releases(worker: Worker) -> list[do.Action]:
    return [
        do.SuspendGroup(name) if name in worker.keep.suspend else do.DestroyGroup(name)
        for name in worker.groups
        if name != worker.anchor and name not in worker.keep.groups
    ]


def _drain(worker: Worker) -> list[do.Action]:
    return [do.FinishSends(), do.Synchronize()] if worker.pending_sends else [do.Synchronize()]


def _restoring(worker: Worker, releases: list[do.Action], tags: tuple[str, ...]) -> SleepPlan:
    """`releases`, then all that is missing and can come back with the memory under `tags`."""
    missing = _after(worker, releases).released
    order: list[do.Action] = [  # Groups go first, so that no peer waits on a rank that has run out of memory.
        do.ResumeGroup(name) if name in worker.keep.suspend else do.RestoreGroup(name)
        for name in worker.groups
        if name not in worker.lost
    ]
    if not worker.lost:
        order += map(do.RefreshDispatcher, worker.dispatchers)
    order += (do.RestoreMemory(tag) for tag in worker.memory if tag in tags)
    complete = all(tag in tags or ("memory", tag) not in missing for tag in worker.memory)
    if complete:
        order += map(do.RebuildDerived, worker.derived)
        order += map(do.Register, worker.regions)
    if complete and not worker.lost:
        order += map(do.CaptureGraphs, worker.graphs)
    actions = (*releases, *(action for action in order if (action.kind, action.name) in missing))
    return SleepPlan(actions, attrs.evolve(_after(worker, actions), asleep=not complete), worker)


def _tags(tags: Iterable[str] | None) -> tuple[str, ...]:
    return TAGS if tags is None else tuple(one_of("tags", tag, TAGS) for tag in names("tags", tags))


def plan_sleep(worker: Worker, *, level: int = 1, tags: Iterable[str] | None = None) -> SleepPlan:
    """Release what `worker` still holds.

    Level 0 only stops forwards. Level 1 offloads the weights and discards the KV cache; level 2 discards
    both. `tags` limits which memory is released; regions, graphs and groups go whatever it names, unless
    `worker.keep` lets them stay.
    """
    instance("worker", worker, Worker)
    level = whole("level", level, 0, 2)
    chosen = _tags(tags)
    if worker.resizing:
        raise PlanError("cannot sleep: the worker is resizing", "wait for the resize to commit or abort, then sleep")
    destroyed = [action.name for action in _group_releases(worker) if isinstance(action, do.DestroyGroup)]
    freed = [tag for tag in worker.memory if tag in chosen]
    if freed:
        freed += worker.derived
    reasons = {graph: why_not_through_sleep(worker.keep, graph, destroyed, freed) for graph in worker.graphs}

    def wanted(action: do.Action) -> bool:
        if level == 0:
            return False
        if action.kind == "memory":
            return action.name in chosen
        return action.kind not in _GRAPH_KINDS or bool(reasons[action.name])

    actions = _releases(worker, wanted, level)
    if not actions and (worker.pending_sends or not worker.asleep):
        actions = _drain(worker)
    start = attrs.evolve(worker, asleep=True)
    return _explained(SleepPlan(tuple(actions), _after(start, actions), start), reasons)


def plan_wake(worker: Worker, *, tags: Iterable[str] | None = None) -> SleepPlan:
    """Restore the groups and the memory under `tags` (all by default).

    The wake that brings back the last memory also rebuilds derived state, registers and captures.
    """
    instance("worker", worker, Worker)
    return _restoring(worker, _releases(worker, lambda action: False), _tags(tags))


def plan_recapture(worker: Worker, *, replaced: Iterable[str] = ()) -> SleepPlan:
    """After a resize, refresh the dispatchers and replace the graphs, but for those that `worker.keep` lets stay.

    `replaced` names the groups that are now others. Give the same on every rank, as capturing may be collective.
    """
    if instance("worker", worker, Worker).asleep:
        raise PlanError(f"cannot recapture: {worker._headline()}", "wake it, which recaptures")
    new_groups = [one_of("replaced", name, worker.groups) for name in names("replaced", replaced)]
    if set(worker.lost) - set(new_groups):
        raise PlanError(f"cannot recapture: {worker._headline()}", "give a new group for each", field="replaced")
    released = worker.released - {("groups", name) for name in worker.lost}
    released |= {("dispatchers", name) for name in worker.dispatchers}
    start = attrs.evolve(worker, released=released, lost=())
    reasons = {graph: why_not_through_resize(worker.keep, graph, new_groups) for graph in worker.graphs}
    releases = _releases(start, lambda action: action.kind in _GRAPH_KINDS and bool(reasons[action.name]))
    return _explained(_restoring(start, releases, ()), reasons)


def _explained(plan: SleepPlan, reasons: dict[str, str]) -> SleepPlan:
    dropped = [action.name for action in plan.actions if isinstance(action, do.DropGraphs)]
    return attrs.evolve(plan, reasons=tuple((name, reasons[name] or _LEFT_OVER) for name in dropped))
