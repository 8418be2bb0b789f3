"""What the surroundings of the machines may do next: groups, an operator, timers and faults.

A collective completes for all its parties in one move, and a rank enters a step only in that move. Nothing is
lost by this: a rank inside a collective tells nobody anything, so its entry can be put off until the last.
"""

import itertools
from collections.abc import Callable, Iterator

import attrs

from eeplan.elastic import protocol as p
from eeplan.elastic._cluster import (
    COORDINATOR,
    Cluster,
    Conditions,
    Process,
    Processes,
    ResizeMove,
    SilentStep,
    parties,
    stepping,
)
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._world import plan_resize
from eeplan.elastic.protocol import Task

_SECONDS = attrs.asdict(p.Deadlines())


def _tell(key: int, event: p.Event, *, certain: bool = False, fault: bool = False) -> ResizeMove:
    return ResizeMove(((key, event),), certain=certain, fault=fault)


def _collective(party: tuple[int, ...], good: p.Event | SilentStep, bad: p.Event) -> Iterator[ResizeMove]:
    """It completes; or it tears, with or without a death, and only some of the party see it complete."""
    yield ResizeMove(tuple((key, good) for key in party), certain=True)
    for victim in (None, *party):
        rest = [key for key in party if key != victim]
        for results in itertools.product((good, bad), repeat=len(rest)):
            if good in results and bad in results:
                yield ResizeMove(tuple(zip(rest, results, strict=True)), fault=True, dies=victim)


def steps(engines: Processes, changes: Callable[[Process, p.Event], bool]) -> Iterator[ResizeMove]:
    """Only those steps that lead to a vote that changes something."""
    for world, ranks in stepping(engines).items():
        peers = parties(engines, world.ids)
        cut = any(not peer.engine or world not in (peer.group, peer.spare) for peer in peers)
        for key in ranks:
            yield _tell(key, p.StepFailed(), certain=cut, fault=not cut)
        if len(ranks) < world.size:
            continue
        voted = p.Stepped(max(peer.engine.vote for peer in peers if peer.engine))
        if any(changes(peer, voted) for peer in peers):
            yield from _collective(world.ids, SilentStep() if peers[0].steps else voted, p.StepFailed())


def tasks(engines: Processes, conditions: Conditions) -> Iterator[ResizeMove]:
    for key, process in enumerate(engines):
        if process is None or (job := process.job) is None:
            continue
        if process.asleep:
            yield _tell(key, p.Failed(), certain=True)
            continue
        party = job.task.party(job.resize)
        peers = parties(engines, party)
        if not party:
            yield _tell(key, p.Finished(), certain=True)
        elif conditions.own_groups and not job.paused:
            # Workers report one by one, and an engine may have nothing to do for a task that is hard work for another.
            yield _tell(key, p.Finished(), certain=all(_has_reached(peer, job) for peer in peers))
            has_lost_a_peer = any(_has_given_up(engines, member, job) for member in party)
            yield _tell(key, p.Failed(), fault=not has_lost_a_peer)
            continue
        elif key == party[0] and all(peer.job == job for peer in peers):
            yield from _collective(party, p.Finished(), p.Failed())
        # A task may notice that a peer has gone, or may hang. One in the pause has its group's deadline.
        cut = job.task is not Task.CONNECT and any(job.resize.after not in (peer.group, peer.spare) for peer in peers)
        yield _tell(key, p.Failed(), certain=cut and job.paused, fault=not cut)


def _has_given_up(engines: Processes, member: int, job: p.Run) -> bool:
    process = engines[member] if member < len(engines) else None
    if process is None:
        return False  # It is yet to start.
    return process.engine is None or process.engine.closed >= job.resize.epoch


def _has_reached(process: Process, job: p.Run) -> bool:
    """Whether the process runs this background task, or is past it."""
    engine = process.engine
    if engine is None or engine.resize != job.resize:
        return False
    return job.task not in engine.tasks[1:]


def operator(cluster: Cluster, conditions: Conditions) -> Iterator[ResizeMove]:
    if conditions.replace and cluster.store is None:
        yield ResizeMove(certain=True, new_store=True)
    if conditions.replace and cluster.coordinator is None:
        yield ResizeMove(certain=True, new_coordinator=True)
    if conditions.sleep:
        yield from _sleeps(cluster)
    if coordinator := cluster.coordinator:
        yield from _requests(cluster, coordinator, conditions)
        yield from _reports_of_ends(cluster, coordinator)


def _sleeps(cluster: Cluster) -> Iterator[ResizeMove]:
    """All fall asleep after one step, between resizes. Each wakes in its own time."""
    for key, process in enumerate(cluster.engines):
        if process and process.asleep and process.engine:
            yield _tell(key, p.Woke(), certain=True)
    if not (cluster.may_sleep and cluster.coordinator and cluster.coordinator.idle):
        return
    for world, ranks in stepping(cluster.engines).items():
        at_ease = all(peer.engine and peer.engine.resize is None for peer in parties(cluster.engines, ranks))
        if len(ranks) == world.size and at_ease:
            yield ResizeMove(tuple((key, p.Slept()) for key in ranks))


def _requests(cluster: Cluster, coordinator: Coordinator, conditions: Conditions) -> Iterator[ResizeMove]:
    """Ask for the next size, with the highest or the lowest ranks leaving; commit what is held; perhaps cancel."""
    if cluster.sizes and coordinator.idle and coordinator.ledger:
        world = coordinator.ledger.world
        size = cluster.sizes[0]
        awake = not any(process and process.asleep for process in cluster.engines)
        for leave in dict.fromkeys((world.ids[size:], world.ids[:-size])):
            request = p.Requested(plan_resize(world, size, leave=leave), conditions.hold)
            yield _tell(COORDINATOR, request, certain=awake, fault=not awake)
    if coordinator.resize and coordinator.hold:
        yield _tell(COORDINATOR, p.Decided(commit=True), certain=coordinator.status is p.Status.PREPARED)
    if coordinator.resize and not coordinator.cancel:
        yield _tell(COORDINATOR, p.Decided(commit=False), fault=True)


def _reports_of_ends(cluster: Cluster, coordinator: Coordinator) -> Iterator[ResizeMove]:
    """Nothing relies on the report of a death, but a census: it needs one of each process that has ended."""
    in_census = isinstance(cluster.store, p.Census)
    members = sorted(coordinator.running - coordinator.lost)
    for key, process in zip(members, parties(cluster.engines, members), strict=True):
        if process.machine is None or (in_census and process.engine is None):
            yield _tell(COORDINATOR, p.Lost(key), certain=in_census)


def timeouts(alive: list[tuple[int, Process]], *, all_else_is_done: bool) -> Iterator[ResizeMove]:
    """The shortest deadline passes once all else is done. Any other timing of a deadline is a fault."""
    armed = {key: _SECONDS[process.deadline] for key, process in alive if process.deadline}
    for key, seconds in armed.items():
        is_due = all_else_is_done and seconds == min(armed.values())
        yield _tell(key, p.TimedOut(), certain=is_due, fault=not is_due)


def deaths(cluster: Cluster, alive: list[tuple[int, Process]]) -> Iterator[ResizeMove]:
    for key, process in alive:
        if process.engine or key == COORDINATOR:
            yield ResizeMove(fault=True, dies=key)
    if cluster.store:
        yield ResizeMove(fault=True, store_dies=True)
        yield ResizeMove(fault=True, store_dies=True, dies=COORDINATOR)
