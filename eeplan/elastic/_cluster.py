"""The real machines in a model of their surroundings: a store, groups, timers and faults.

A collective completes for all its parties in one move, and a rank enters a step only in that move. Nothing is
lost by this: a rank inside a collective tells nobody anything, so its entry can be put off until the last.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from eeplan.elastic import protocol as p
from eeplan.elastic._advance import Advance
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._engine import Engine, Phase
from eeplan.elastic._trace import Entry, describe
from eeplan.elastic._world import World, plan_resize
from eeplan.elastic.protocol import Task

COORDINATOR = -1  # Its key among the processes; an engine's key is its member id.


@attrs.frozen(eq=False)
class Process:
    """A machine, and what its driver holds for it. A process that has died has no machine.

    A `Model` makes one object for each value, so that processes can compare by identity, which is quick.
    """

    machine: Engine | Coordinator | None
    outbox: tuple[p.Swap | p.Post, ...] = ()
    job: p.Run | None = None
    deadline: str | None = None
    group: World | None = None
    spare: World | None = None  # The standby group, and after the switch the retired one.
    staged: bool = False  # Has fetched its experts for the standby group.

    @property
    def engine(self) -> Engine | None:
        running = isinstance(self.machine, Engine) and self.machine.phase not in (Phase.LEFT, Phase.STOPPED)
        return self.machine if running and isinstance(self.machine, Engine) else None


Processes = tuple[Process | None, ...]  # By member id, None until started.


class Cluster(NamedTuple):
    processes: Processes  # The coordinator is last.
    store: p.Observed | None  # None once the store has died.
    sizes: tuple[int, ...]  # Resizes not asked for yet.
    faults: int  # How many more may happen.

    @property
    def engines(self) -> Processes:
        return self.processes[:COORDINATOR]


class Move(NamedTuple):
    """One thing that can happen. If not `certain` it may also never happen, so nothing may rely on it."""

    events: tuple[tuple[int, p.Event], ...] = ()
    certain: bool = False
    fault: bool = False
    dies: int | None = None
    store_dies: bool = False
    writes: int | None = None


_DEAD = Process(None)
_FINISHED, _FAILED, _STEP_FAILED, _TIMED_OUT = p.Finished(), p.Failed(), p.StepFailed(), p.TimedOut()
_SECONDS = attrs.asdict(p.Deadlines())


class Model:
    """The moves of a cluster, and their results. Whatever depends on a part of the cluster is computed once."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance
        self._process, self._store = functools.cache(Process), functools.cache(p.Observed)
        for name in ("deliver", "_write", "_skip", "_store_moves", "_group_moves"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def start(self, world: World, sizes: tuple[int, ...], faults: int) -> Cluster:
        store = self._store(p.Ledger.of(world), frozenset())
        started = [Process(Engine(member), group=world) for member in world.ids] + [Process(Coordinator())]
        settled = (self.deliver(self.deliver(process, p.Started())[0], store)[0] for process in started)
        return Cluster(tuple(settled), store, sizes, faults)

    def deliver(self, process: Process, event: p.Event) -> tuple[Process, tuple[p.Effect, ...]]:
        machine, effects = self.advance(process.machine, event)
        _, outbox, job, deadline, group, spare, staged = attrs.astuple(process, recurse=False)
        if event == _FINISHED and job:
            group, spare = (spare, group) if job.task is Task.SWITCH else (group, spare)
            staged = staged or job.task is Task.MOVE
        job = None if event in (_FINISHED, _FAILED) else job
        deadline = None if event == _TIMED_OUT else deadline
        for effect in effects:
            match effect:
                case p.Swap() | p.Post():
                    outbox += (effect,)
                case p.Run(task, resize):
                    job, spare = effect, resize.after if task is Task.CONNECT else spare
                case p.Arm():
                    deadline = effect.deadline
                case p.Drop():
                    group = None
                case p.Release():
                    job, spare, staged = None, None, False
        return self._process(machine, outbox, job, deadline, group, spare, staged), effects

    def apply(self, cluster: Cluster, move: Move) -> Cluster:
        processes, store, sizes = list(cluster.processes), cluster.store, cluster.sizes
        for key, event in move.events:
            processes[key], effects = self.deliver(processes[key] or _DEAD, event)
            if key == COORDINATOR:
                sizes = sizes[1:] if isinstance(event, p.Requested) else sizes
                for member in (m for e in effects if isinstance(e, p.Notice) for m in e.start):
                    processes[-1:-1] = [None] * (member + 2 - len(processes))
                    processes[member] = self.deliver(self._process(Engine(member)), p.Started())[0]
        if move.writes is not None and store and (writer := processes[move.writes]):
            store = self._write(store, writer.outbox[0])
        if move.dies is not None:
            processes[move.dies] = _DEAD
        store = None if move.store_dies else store
        settled = [self._skip(process, store) if process and process.outbox else process for process in processes]
        return Cluster(tuple(settled), store, sizes, cluster.faults - move.fault)

    def _write(self, store: p.Observed, effect: p.Swap | p.Post) -> p.Observed:
        if isinstance(effect, p.Swap):
            return self._store(effect.new, frozenset()) if effect.expected == store.ledger else store
        current = effect.mark.version == store.ledger.version
        return self._store(store.ledger, store.marks | {effect.mark}) if current else store

    def _skip(self, process: Process, store: p.Observed | None) -> Process:
        """Forget writes that are done or can no longer take effect: no version of the ledger ever returns."""
        machine, outbox, *rest = attrs.astuple(process, recurse=False)
        return self._process(
            machine, tuple(it for it in outbox if store and self._write(store, it) is not store), *rest
        )

    def moves(self, cluster: Cluster) -> list[Move]:
        alive = [(key, process) for key, process in keyed(cluster) if process.machine]
        moves = [move for key, process in alive for move in self._store_moves(key, process, cluster.store)]
        moves += self._group_moves(cluster.engines, cluster.faults > 0)
        moves += _operator(cluster)
        armed = [(key, _SECONDS[process.deadline]) for key, process in alive if process.deadline]
        # The shortest deadline passes once all else is done. Any other timing of a deadline is a fault.
        due = None if any(move.certain for move in moves) else min((s for _, s in armed), default=None)
        moves += [Move(((key, _TIMED_OUT),), s == due, s != due) for key, s in armed if s == due or cluster.faults]
        if cluster.faults:
            moves += [Move(fault=True, dies=key) for key, it in alive if it.engine or key == COORDINATOR]
            moves += [Move(fault=True, store_dies=True, dies=key) for key in (None, COORDINATOR) if cluster.store]
        return moves

    def entries(self, cluster: Cluster, move: Move, step: int) -> Iterator[Entry]:
        """A move as the rows of a trace."""
        processes = dict(keyed(cluster))
        for key, event in move.events:
            yield Entry.of(step, event, *self.advance(processes[key].machine, event))
        if move.writes is not None:
            yield Entry(step, "store", f"takes: {describe(processes[move.writes].outbox[0])}")
        if move.dies is not None:
            yield Entry(step, "coordinator" if move.dies == COORDINATOR else f"member {move.dies}", "dies", "dead")
        if move.store_dies:
            yield Entry(step, "store", "dies", "dead")

    def _changes(self, process: Process, event: p.Event) -> bool:
        after, effects = self.deliver(process, event)
        return after is not process or bool(effects)

    def _store_moves(self, key: int, process: Process, store: p.Observed | None) -> list[Move]:
        if store and process.outbox:
            return [Move(certain=True, writes=key)]
        return [Move(((key, store),), certain=True)] if store and self._changes(process, store) else []

    def _group_moves(self, engines: Processes, faults: bool) -> list[Move]:
        return [move for move in (*self._steps(engines, faults), *_tasks(engines, faults)) if faults or not move.fault]

    def _steps(self, engines: Processes, faults: bool) -> Iterator[Move]:
        for world, ranks in stepping(engines).items():
            peers = parties(engines, world.ids)
            cut = any(not peer.engine or world not in (peer.group, peer.spare) for peer in peers)
            yield from (Move(((key, _STEP_FAILED),), cut, not cut) for key in ranks)
            if len(ranks) == world.size:
                stepped = p.Stepped(max(peer.engine.vote for peer in peers if peer.engine))
                if any(self._changes(peer, stepped) for peer in peers):
                    yield from _collective(world.ids, stepped, _STEP_FAILED, faults)


def keyed(cluster: Cluster) -> list[tuple[int, Process]]:
    engines = [(key, process) for key, process in enumerate(cluster.engines) if process]
    return [*engines, (COORDINATOR, cluster.processes[COORDINATOR] or _DEAD)]


def parties(engines: Processes, members: Iterable[int]) -> list[Process]:
    """The processes of `members`. One that has not started looks like one that has died."""
    return [(engines[member] if member < len(engines) else None) or _DEAD for member in members]


def stepping(engines: Processes) -> dict[World, list[int]]:
    """Who is free to step, by the world it would step in."""
    worlds: dict[World, list[int]] = {}
    for process in engines:
        if process and (engine := process.engine) and engine.can_step and engine.world:
            worlds.setdefault(engine.world, []).append(engine.member)
    return worlds


def _collective(party: tuple[int, ...], good: p.Event, bad: p.Event, faults: bool) -> Iterator[Move]:
    """It completes; or it tears, with or without a death, and only some of the party see it complete."""
    yield Move(tuple((key, good) for key in party), certain=True)
    for victim in (None, *party) if faults else ():
        rest = [key for key in party if key != victim]
        for results in itertools.product((good, bad), repeat=len(rest)):
            if good in results and bad in results:
                yield Move(tuple(zip(rest, results, strict=True)), fault=True, dies=victim)


def _tasks(engines: Processes, faults: bool) -> Iterator[Move]:
    for key, process in enumerate(engines):
        if process is None or (job := process.job) is None:
            continue
        party = job.task.party(job.resize)
        peers = parties(engines, party)
        if not party:
            yield Move(((key, _FINISHED),), certain=True)
        elif key == party[0] and all(peer.job == job for peer in peers):
            yield from _collective(party, _FINISHED, _FAILED, faults)
        # A task may notice that a peer has gone, or may hang. One in the pause has its group's deadline.
        cut = job.task is not Task.CONNECT and any(job.resize.after not in (o.group, o.spare) for o in peers)
        yield Move(((key, _FAILED),), cut and job.paused, not cut)


def _operator(cluster: Cluster) -> Iterator[Move]:
    """Ask for the next size, with the highest or the lowest ranks leaving; perhaps cancel, or report a death."""
    coordinator = (cluster.processes[COORDINATOR] or _DEAD).machine
    if not isinstance(coordinator, Coordinator) or coordinator.ledger is None:
        return
    if cluster.sizes and coordinator.idle:
        world, size = coordinator.ledger.world, cluster.sizes[0]
        for leave in dict.fromkeys((world.ids[size:], world.ids[:-size])):
            yield Move(((COORDINATOR, p.Requested(plan_resize(world, size, leave=leave))),), certain=True)
    if cluster.faults and coordinator.resize and not coordinator.cancel:
        yield Move(((COORDINATOR, p.Decided(commit=False)),), fault=True)
    for key, process in enumerate(cluster.engines):
        if process is _DEAD and key in coordinator.running - coordinator.lost:
            yield Move(((COORDINATOR, p.Lost(key)),))
