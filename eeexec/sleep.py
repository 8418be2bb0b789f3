"""Applies `eeplan.sleep`'s plans to a worker's groups, graphs, regions and memory."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, Protocol

import attrs

from eeexec import devices
from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group
from eeplan import PlanError
from eeplan import sleep as plans
from eeplan._values import MAX_SECONDS, instance, one_of
from eeplan.sleep._keep import check_aliases
from eeplan.views import Record, Shown, format_bytes

__all__ = ["MemoryHooks", "RegionHooks", "Report", "Sleeper"]

# For the actions that are one plain call on the thing that they name.
_METHODS: Mapping[type[plans.Action], str] = {
    plans.Unregister: "unregister",
    plans.DropGraphs: "drop",
    plans.SuspendGroup: "suspend",
    plans.RestoreGroup: "restore",
    plans.ResumeGroup: "resume",
    plans.RefreshDispatcher: "__call__",
    plans.RestoreMemory: "restore",
    plans.RebuildDerived: "__call__",
    plans.Register: "register",
}


class MemoryHooks(Protocol):
    """The engine's hooks for the memory under one tag. One that raises must leave things as they were."""

    def release(self, offload: bool, /) -> None:
        """Free the memory, first copying it to the host if `offload`."""

    def restore(self) -> None:
        """Allocate the memory again, and copy back what was offloaded."""


class RegionHooks(Protocol):
    """Memory that is registered with a transport. A KV `Sender` or `Receiver` is one."""

    def register(self) -> None: ...

    def unregister(self) -> None: ...


@attrs.frozen
class Report(Shown):
    """What one call did: each action, its time, and the device memory that it freed (negative if it took)."""

    actions: tuple[plans.Action, ...]
    times: tuple[float, ...]
    freed: tuple[int, ...]
    reasons: tuple[tuple[str, str], ...] = ()
    """Each set of graphs that was dropped, with why it could not be kept."""

    @property
    def seconds(self) -> float:
        return sum(self.times)

    @property
    def freed_bytes(self) -> int:
        return sum(self.freed)

    def records(self) -> list[Record]:
        return [
            {"action": type(action).__name__, "name": action.name, "seconds": seconds, "freed_bytes": freed}
            for action, seconds, freed in zip(self.actions, self.times, self.freed, strict=True)
        ]

    def _headline(self) -> str:
        change = f"{'freed' if self.freed_bytes >= 0 else 'took'} {format_bytes(abs(self.freed_bytes))}"
        return f"{len(self.actions)} actions {change} in {self.seconds:.3f} s"


def _having(field: str, things: Mapping[str, Any] | None, *methods: str) -> dict[str, Any]:
    checked: dict[str, Any] = {} if things is None else dict(instance(field, things, Mapping))  # type: ignore[type-abstract]
    for name, thing in checked.items():
        if not all(callable(getattr(thing, method, None)) for method in methods):
            needs = " and ".join(methods)
            raise PlanError(f"{field}[{name!r}] is a {type(thing).__name__}", f"pass an object that has {needs}")
    return checked


class Sleeper:
    """Puts one worker to sleep and wakes it. Everything that it is given, by name, must be in place.

    `dispatchers` and `derived` are functions: the first are called once groups are back, the second once all
    memory is. Append pending pipeline sends to `sends`. Call it between steps, from the thread that steps.

    A failed action raises `ExecError` (`PeerError` if another rank is the cause). `state` then says what is
    held, and the same call finishes the job.
    """

    def __init__(
        self,
        device: str = "cpu",
        *,
        groups: Mapping[str, Group] | None = None,
        graphs: Mapping[str, devices.Graphs] | None = None,
        memory: Mapping[str, MemoryHooks] | None = None,
        regions: Mapping[str, RegionHooks] | None = None,
        dispatchers: Mapping[str, Callable[[], object]] | None = None,
        derived: Mapping[str, Callable[[], object]] | None = None,
        anchor: str | None = None,
        keep: plans.Keep | None = None,
    ) -> None:
        self._device = devices.get(device)
        self._things: dict[str, Any] = {
            "groups": _having("groups", groups, "destroy", "restore"),
            "graphs": _having("graphs", graphs, "capture", "drop", "drop_workspaces"),
            "memory": _having("memory", memory, "release", "restore"),
            "regions": _having("regions", regions, "register", "unregister"),
            "dispatchers": _having("dispatchers", dispatchers, "__call__"),
            "derived": _having("derived", derived, "__call__"),
        }
        names: dict[str, Any] = {kind: tuple(things) for kind, things in self._things.items()}
        self._state = plans.Worker(**names, anchor=anchor, keep=plans.Keep() if keep is None else keep)
        self._check_kept_groups(self._things["groups"])
        self.sends: list[Any] = []

    @property
    def state(self) -> plans.Worker:
        """What is held now. Run no forward unless `state.can_run`."""
        if self._state.pending_sends != len(self.sends):
            self._state = attrs.evolve(self._state, pending_sends=len(self.sends))
        return self._state

    def sleep(self, level: int = 1, *, tags: Iterable[str] | None = None) -> Report:
        """Apply `plan_sleep`."""
        return self._apply(plans.plan_sleep(self.state, level=level, tags=tags))

    def wake(self, tags: Iterable[str] | None = None) -> Report:
        """Apply `plan_wake`. The other ranks must wake within each group's timeout."""
        return self._apply(plans.plan_wake(self.state, tags=tags))

    def weights_loaded(self) -> None:
        """Say that the weights are loaded again, after a level 2 sleep. That clears `state.weights_empty`."""
        self._state = self._state.weights_loaded()

    def lose_groups(self, names: Iterable[str]) -> None:
        """Say that these groups have lost a rank and are destroyed. A wake then leaves them to `recapture`."""
        self._state = self._state.lose_groups(names)

    def begin_resize(self) -> None:
        """Refuse to sleep until `end_resize`. Raises `PlanError` unless the worker is fully awake."""
        self._state = self._state.begin_resize()

    def end_resize(self) -> None:
        self._state = self._state.end_resize()

    def recapture(self, *, groups: Mapping[str, Group] | None = None) -> Report:
        """Apply `plan_recapture`, with `groups` in place of those of the same names.

        Destroy the replaced groups afterwards, once no graph refers to them.
        """
        new = _having("groups", groups, "destroy", "restore")
        for name in new:
            one_of("groups", name, self._state.groups)
        plan = plans.plan_recapture(self.state, replaced=list(new))
        self._check_kept_groups(self._things["groups"] | new)
        self._things["groups"].update(new)
        return self._apply(plan)

    def _check_kept_groups(self, groups: Mapping[str, Any]) -> None:
        keep = self._state.keep
        _having("groups", {name: groups[name] for name in keep.suspend}, "suspend", "resume")
        check_aliases(keep, self._state.anchor, {name: id(group) for name, group in groups.items()})

    def _apply(self, plan: plans.SleepPlan) -> Report:
        times: list[float] = []
        used = [self._device.used_bytes()]
        try:
            for action in plan.actions:
                start = time.perf_counter()
                self._do(action)
                times.append(time.perf_counter() - start)
                if plan._empties_cache_after(action):
                    self._device.empty_cache()
                used.append(self._device.used_bytes())
        except Exception as error:
            message = f"{action} failed: {error}. Call again to finish the job"
            if isinstance(error, PeerError) or isinstance(action, plans.FinishSends):
                raise PeerError(message, getattr(error, "rank", None)) from error
            raise ExecError(message) from error
        finally:
            self._state = plan.after if len(times) == len(plan.actions) else plan.after_failure(len(times))
        freed = tuple(before - after for before, after in pairwise(used))
        return Report(plan.actions, tuple(times), freed, plan.reasons)

    @contextmanager
    def _guarded(self, passes: int = 1) -> Iterator[None]:
        """For what waits on the device, where a dead peer's collective would never end."""
        with ExitStack() as guards:
            for group in self._things["groups"].values():
                if isinstance(group, Group) and group.alive:
                    guards.enter_context(group.guard(min(passes * group.timeout, MAX_SECONDS)))
            yield

    def _do(self, action: plans.Action) -> None:
        things = self._things
        name = action.name
        match action:
            case plans.FinishSends():
                with self._guarded():
                    while self.sends:
                        self.sends.pop(0).wait()  # A send that failed is over too: a retry must not wait for it.
            case plans.Synchronize():
                with self._guarded():
                    self._device.synchronize()
            case plans.CaptureGraphs():
                graphs = things["graphs"][name]
                with self._guarded(passes=1 + len(getattr(graphs, "buckets", ()))):
                    graphs.capture()
            case plans.DropWorkspaces():
                things["graphs"][name].drop_workspaces()
            case plans.DestroyGroup():
                is_the_anchors_alias = things["groups"][name] is things["groups"].get(self._state.anchor)
                if not is_the_anchors_alias:
                    things["groups"][name].destroy()
            case plans.ReleaseMemory():
                things["memory"][name].release(action.offload)
            case _:
                getattr(things[action.kind][name], _METHODS[type(action)])()
