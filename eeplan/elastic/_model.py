"""The real machines in a model of their drivers and their store: the result of each move."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from eeplan.elastic import _moves
from eeplan.elastic import protocol as p
from eeplan.elastic._advance import Advance
from eeplan.elastic._cluster import (
    COORDINATOR,
    DEAD,
    Cluster,
    Conditions,
    Process,
    Processes,
    ResizeMove,
    SilentStep,
    Store,
    keyed,
    parties,
)
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._engine import Engine
from eeplan.elastic._holdings import after_moving, first_holdings
from eeplan.elastic._trace import Entry, describe
from eeplan.elastic._world import World
from eeplan.elastic.protocol import Task

_PLAIN = Conditions()


class ClusterModel:
    """The moves of a cluster, and their results. Whatever depends on a part of the cluster is computed once."""

    def __init__(self, advance: Advance, conditions: Conditions = _PLAIN) -> None:
        self.advance = advance
        self.conditions = conditions
        self._moves_weights = Task.FINISH_MOVE if conditions.own_groups else Task.MOVE
        self._process = functools.cache(Process)
        self._observed = functools.cache(p.Observed)
        self._census = functools.cache(p.Census)
        for name in ("deliver", "_changed", "_write", "_skip", "_store_moves", "_group_moves"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def start(self, world: World, sizes: tuple[int, ...], faults: int) -> Cluster:
        store = self._observed(p.Ledger.of(world), frozenset())
        just_voted = 1 % self.conditions.vote_every  # So the first vote is as far off as it can be.
        founders = [
            Process(Engine(member), group=world, experts=holding, steps=just_voted)
            for member, holding in zip(world.ids, first_holdings(world), strict=True)
        ]
        processes = []
        for process in (*founders, Process(Coordinator())):
            settled, _ = self.deliver(self._started(process), store)
            processes.append(settled)
        return Cluster(tuple(processes), store, sizes, faults, may_sleep=self.conditions.sleep)

    def moves(self, cluster: Cluster) -> list[ResizeMove]:
        alive = [(key, process) for key, process in keyed(cluster) if process.machine]
        moves = [move for key, process in alive for move in self._store_moves(key, process, cluster.store)]
        moves += self._group_moves(cluster.engines, cluster.faults > 0)
        moves += _moves.operator(cluster, self.conditions)
        all_else_is_done = not any(move.certain for move in moves)
        if not cluster.faults and not all_else_is_done:
            return [move for move in moves if not move.fault]
        moves += _moves.timeouts(alive, all_else_is_done=all_else_is_done)
        moves += _moves.deaths(cluster, alive)
        return [move for move in moves if cluster.faults or not move.fault]

    def apply(self, cluster: Cluster, move: ResizeMove) -> Cluster:
        processes = list(cluster.processes)
        store = cluster.store
        sizes = cluster.sizes
        may_sleep = cluster.may_sleep
        for key, event in move.events:
            process = processes[key] or DEAD
            if isinstance(event, p.Finished):
                process = self._with_result(cluster.engines, key, process)
            elif isinstance(event, p.Requested):
                sizes = sizes[1:]
            elif isinstance(event, p.Slept):
                may_sleep = False
            processes[key], effects = self.deliver(process, event)
            if key == COORDINATOR:
                self._start_joiners(processes, effects)
        if move.writes is not None and store and (writer := processes[move.writes]):
            store = self._write(store, writer.outbox[0])
        if move.dies is not None:
            processes[move.dies] = DEAD
        if move.store_dies:
            store = None
        if move.new_store:
            store = self._census(frozenset(), frozenset())
        if move.new_coordinator:
            alive = frozenset(key for key, process in keyed(cluster) if process.engine)
            processes[COORDINATOR] = self._started(Process(Coordinator(running=alive)))
        settled = [self._skip(process, store) if process and process.outbox else process for process in processes]
        faults = cluster.faults - 1 if move.fault else cluster.faults
        harmed = cluster.harmed or (self.conditions.own_groups and move.fault and _harms(cluster, move))
        return Cluster(tuple(settled), store, sizes, faults, may_sleep, harmed)

    def entries(self, cluster: Cluster, move: ResizeMove, step: int) -> Iterator[Entry]:
        """A move as the rows of a trace."""
        processes = dict(keyed(cluster))
        for key, event in move.events:
            if isinstance(event, SilentStep):
                yield Entry(step, f"member {key}", "steps without a vote")
            else:
                yield Entry.of(step, event, *self.advance(processes[key].machine, event))
        if move.writes is not None:
            yield Entry(step, "store", f"takes: {describe(processes[move.writes].outbox[0])}")
        if move.dies is not None:
            yield Entry(step, "coordinator" if move.dies == COORDINATOR else f"member {move.dies}", "dies", "dead")
        if move.store_dies:
            yield Entry(step, "store", "dies", "dead")
        if move.new_store:
            yield Entry(step, "store", "is replaced", "empty")
        if move.new_coordinator:
            yield Entry(step, "coordinator", "is replaced", "unknown")

    # Drivers

    def deliver(self, process: Process, event: p.Event | SilentStep) -> tuple[Process, tuple[p.Effect, ...]]:
        process = self._before(process, event)
        if isinstance(event, SilentStep):
            return process, ()
        machine, effects = self.advance(process.machine, event)
        process = self._changed(process, machine=machine)
        for effect in effects:
            process = self._after(process, effect)
        return process, effects

    def _before(self, process: Process, event: p.Event | SilentStep) -> Process:
        """What has become of the process by the time that its machine hears of `event`."""
        match event:
            case p.Finished() if process.job and process.job.task is Task.SWITCH:
                return self._changed(
                    process, job=None, group=process.spare, spare=process.group, experts=process.staged
                )
            case p.Finished() | p.Failed():
                return self._changed(process, job=None)
            case p.TimedOut():
                return self._changed(process, deadline=None)
            case p.Stepped() | SilentStep():
                return self._changed(process, steps=(process.steps + 1) % self.conditions.vote_every)
            case p.Slept() | p.Woke():
                return self._changed(process, asleep=isinstance(event, p.Slept))
        return process

    def _after(self, process: Process, effect: p.Effect) -> Process:
        match effect:
            case p.Swap() | p.Post() | p.Testimony():
                return self._changed(process, outbox=(*process.outbox, effect))
            case p.Run(Task.CONNECT, resize):
                return self._changed(process, job=effect, spare=resize.after)
            case p.Run():
                return self._changed(process, job=effect)
            case p.Arm(deadline):
                return self._changed(process, deadline=deadline)
            case p.Drop():
                return self._changed(process, group=None)
            case p.Release():
                return self._changed(process, job=None, spare=None, staged=None)
        return process

    def _with_result(self, engines: Processes, key: int, process: Process) -> Process:
        """The process with what its task brought from the others."""
        job = process.job
        if job and job.task is self._moves_weights:
            holdings = tuple(peer.experts for peer in parties(engines, job.resize.bridge))
            return self._changed(process, staged=after_moving(job.resize, holdings).get(key))
        if job and job.task is Task.MAX_COUNTERS:
            return self._changed(process, steps=max(peer.steps for peer in parties(engines, job.resize.after.ids)))
        return process

    def _changed(self, process: Process, **changes: Any) -> Process:
        fields = attrs.asdict(process, recurse=False) | changes
        return self._process(*fields.values())

    def _started(self, process: Process) -> Process:
        started, _ = self.deliver(process, p.Started())
        return started

    def _start_joiners(self, processes: list[Process | None], effects: tuple[p.Effect, ...]) -> None:
        for effect in effects:
            for member in effect.start if isinstance(effect, p.Notice) else ():
                while member >= len(processes) - 1:
                    processes.insert(COORDINATOR, None)
                processes[member] = self._started(self._changed(DEAD, machine=Engine(member)))

    def _changes(self, process: Process, event: p.Event) -> bool:
        machine, effects = self.advance(process.machine, event)
        return machine != process.machine or bool(effects)

    def _group_moves(self, engines: Processes, faults: bool) -> list[ResizeMove]:
        moves = (*_moves.steps(engines, self._changes), *_moves.tasks(engines, self.conditions))
        return [move for move in moves if faults or not move.fault]

    # The store

    def _store_moves(self, key: int, process: Process, store: Store | None) -> list[ResizeMove]:
        if store and process.outbox:
            return [ResizeMove(certain=True, writes=key)]
        if store and self._changes(process, store):
            return [ResizeMove(((key, store),), certain=True)]
        return []

    def _write(self, store: Store, write: p.Write) -> Store:
        match store, write:
            case p.Observed(), p.Swap(expected, new) if expected == store.ledger:
                return self._observed(new, frozenset())
            case p.Observed(), p.Post(mark) if mark.version == store.ledger.version:
                return self._observed(store.ledger, store.marks | {mark})
            case p.Census(), p.Swap(None, new):
                return self._observed(new, frozenset(mark for mark in store.marks if mark.version == new.version))
            case p.Census(), p.Post(mark):
                return self._census(store.testimonies, store.marks | {mark})
            case p.Census(), p.Testimony():
                return self._census(store.testimonies | {write}, store.marks)
        return store

    def _skip(self, process: Process, store: Store | None) -> Process:
        """Forget writes that are done or can no longer take effect: no version of the ledger ever returns."""
        if store is None:
            return process if self.conditions.replace else self._changed(process, outbox=())
        outbox = tuple(write for write in process.outbox if self._write(store, write) is not store)
        return self._changed(process, outbox=outbox)


def _harms(cluster: Cluster, fault: ResizeMove) -> bool:
    """Whether the fault hits a rank that serves, or comes too late for its resize to be aborted."""
    engines = [process.engine for process in cluster.engines if process and process.engine]
    if any(isinstance(event, p.StepFailed) for _, event in fault.events):
        return True
    if any(engine.member == fault.dies and engine.world for engine in engines):
        return True
    resizes = {engine.resize for engine in engines if engine.resize}
    ledger = cluster.ledger
    has_committed = ledger is not None and any(resize.after == ledger.world for resize in resizes)
    # A joiner that dies when it is ready may be thought alive until after the commit.
    dies_when_ready = any(engine.member == fault.dies and engine.resize and not engine.tasks for engine in engines)
    return has_committed or dies_when_ready
