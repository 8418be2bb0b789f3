"""The state of a modelled cluster: its processes, its store, and what may still happen to it."""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from eeplan.elastic import protocol as p
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._engine import Engine, Phase
from eeplan.elastic._holdings import HeldExperts
from eeplan.elastic._world import World

COORDINATOR = -1  # Its key among the processes; an engine's key is its member id.


@attrs.frozen
class Conditions:
    """The kind of deployment that is modelled. `explore` explains each."""

    hold: bool = False
    replace: bool = False
    sleep: bool = False
    own_groups: bool = False
    vote_every: int = 1


@attrs.frozen(eq=False)
class Process:
    """A machine, and what its driver holds for it. A process that has died has no machine.

    A `ClusterModel` makes one object for each value, so that processes can compare by identity, which is quick.
    """

    machine: Engine | Coordinator | None
    outbox: tuple[p.Write, ...] = ()
    job: p.Run | None = None
    deadline: str | None = None
    group: World | None = None
    spare: World | None = None  # The standby group, and after the switch the retired one.
    experts: HeldExperts | None = None
    staged: HeldExperts | None = None  # The experts that it has fetched for the standby group.
    steps: int = 0  # Its count of steps, modulo `vote_every`. It votes in the step that it begins at 0.
    asleep: bool = False

    @property
    def engine(self) -> Engine | None:
        """Its machine, if that is an engine's and has not ended."""
        if isinstance(self.machine, Engine) and self.machine.phase not in (Phase.LEFT, Phase.STOPPED):
            return self.machine
        return None


DEAD = Process(None)
Processes = tuple[Process | None, ...]  # By member id, None until started.
Store = p.Observed | p.Census


class Cluster(NamedTuple):
    processes: Processes  # The coordinator is last.
    store: Store | None  # None while the store is dead.
    sizes: tuple[int, ...]  # Resizes not asked for yet.
    faults: int  # How many more may happen.
    may_sleep: bool = False
    harmed: bool = False  # A fault has hit a world that cannot regroup, where that may end it.

    @property
    def engines(self) -> Processes:
        return self.processes[:COORDINATOR]

    @property
    def coordinator(self) -> Coordinator | None:
        machine = (self.processes[COORDINATOR] or DEAD).machine
        return machine if isinstance(machine, Coordinator) else None

    @property
    def ledger(self) -> p.Ledger | None:
        return self.store.ledger if isinstance(self.store, p.Observed) else None


@attrs.frozen
class SilentStep:
    """A step that carries no vote. The machine hears nothing of it."""


class ResizeMove(NamedTuple):
    """One thing that can happen. If not `certain` it may also never happen, so nothing may rely on it."""

    events: tuple[tuple[int, p.Event | SilentStep], ...] = ()
    certain: bool = False
    fault: bool = False
    dies: int | None = None
    store_dies: bool = False
    writes: int | None = None
    new_store: bool = False
    new_coordinator: bool = False


def keyed(cluster: Cluster) -> list[tuple[int, Process]]:
    engines = [(key, process) for key, process in enumerate(cluster.engines) if process]
    return [*engines, (COORDINATOR, cluster.processes[COORDINATOR] or DEAD)]


def parties(engines: Processes, members: Iterable[int]) -> list[Process]:
    """The processes of `members`. One that has not started looks like one that has died."""
    return [(engines[member] if member < len(engines) else None) or DEAD for member in members]


def stepping(engines: Processes) -> dict[World, list[int]]:
    """Who is free to step, by the world it would step in."""
    worlds: dict[World, list[int]] = {}
    for process in engines:
        engine = process.engine if process and not process.asleep else None
        if engine and engine.can_step and engine.world:
            worlds.setdefault(engine.world, []).append(engine.member)
    return worlds
