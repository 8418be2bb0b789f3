"""What must hold of a cluster: in every state, and once it has come to rest."""

import functools
from collections.abc import Iterator

from eeplan.elastic._cluster import Cluster, Conditions, Processes, keyed, parties, stepping
from eeplan.elastic._engine import Phase
from eeplan.elastic._world import World
from eeplan.elastic.protocol import Task

Broken = tuple[str, str]  # A kind of violation, and a message.


class ResizeProperties:
    """The judge of runs that start from `world`, are asked for `sizes[1:]`, and may have `faults` faults."""

    def __init__(self, world: World, sizes: tuple[int, ...], faults: int, conditions: Conditions) -> None:
        self._world = world
        self._sizes = sizes
        self._faults = faults
        self._conditions = conditions
        self._unsafe = functools.cache(lambda engines: next(self._among_engines(engines), None))

    def broken(self, cluster: Cluster, at_rest: bool) -> Broken | None:
        """The first property that fails. A cluster is `at_rest` if nothing more is certain to happen."""
        broken: Broken | None = self._unsafe(cluster.engines) or next(self._off_the_ledger(cluster), None)
        if at_rest and not broken:
            return next(_stuck(cluster), None) or next(self._wrong_outcome(cluster), None)
        return broken

    def _among_engines(self, engines: Processes) -> Iterator[Broken]:
        yield from _in_steps(engines)
        yield from _in_tasks(engines, self._conditions)
        yield from _misplaced_experts(engines)

    def _off_the_ledger(self, cluster: Cluster) -> Iterator[Broken]:
        ledger = cluster.ledger
        if ledger is None:
            return
        for member, process in enumerate(cluster.engines):
            job = process.job if process else None
            if job and job.paused and job.resize.epoch > ledger.world.epoch:
                yield "split", f"member {member} switches to epoch {job.resize.epoch}, which has not committed"
        coordinator = cluster.coordinator
        held = coordinator.resize if coordinator and coordinator.hold else None
        if held and held.after == ledger.world:
            yield "outcome", f"epoch {ledger.epoch} committed while it was held"
        if ledger.epoch > len(self._sizes) + 3 * self._faults:
            yield "endless", f"epoch {ledger.epoch} is more than the faults can explain"

    def _wrong_outcome(self, cluster: Cluster) -> Iterator[Broken]:
        faults = self._faults - cluster.faults
        serving = [world.size for world in stepping(cluster.engines)]
        ledger = cluster.ledger
        went_straight = serving == [self._sizes[-1]] and ledger is not None and ledger.epoch < len(self._sizes)
        if not faults and not went_straight:
            yield "outcome", f"nothing failed, yet the run did not go straight to size {self._sizes[-1]}"
        if faults != 1 or cluster.store is None or cluster.harmed:
            return
        has_a_rank_to_spare = min(self._sizes) > self._world.minimum
        if (has_a_rank_to_spare or self._conditions.own_groups) and not serving:
            yield "outcome", "one fault left enough ranks, yet none serves"
        if self._conditions.replace and serving and cluster.sizes:
            yield "outcome", f"one fault was mended, yet size {cluster.sizes[0]} could not be asked for"


def _stuck(cluster: Cluster) -> Iterator[Broken]:
    for key, process in keyed(cluster):
        if process.engine and process.engine.phase is not Phase.SERVING:
            yield "deadlock", f"member {key} waits for ever while {process.engine.phase.name}"
    if cluster.coordinator and cluster.coordinator.busy:
        yield "deadlock", f"the coordinator waits for ever while {cluster.coordinator.status.name}"
    if any(len(ranks) < world.size for world, ranks in stepping(cluster.engines).items()):
        yield "deadlock", "a rank waits for ever in a step"


def _in_steps(engines: Processes) -> Iterator[Broken]:
    worlds = stepping(engines)
    for world, ranks in worlds.items():
        peers = parties(engines, world.ids)
        if len(ranks) == world.size:
            for other in worlds:
                if other != world and other.epoch >= world.epoch:
                    yield "split", f"{ranks} serve as {list(world.ids)}, and {worlds[other]} as {list(other.ids)}"
            if len({peer.steps for peer in peers}) > 1:
                yield "order", f"members {ranks} would vote in different steps"
        for peer in peers:
            has_paused = peer.job and peer.job.paused and peer.job.resize.before == world == peer.group
            if peer.engine and has_paused:
                yield "order", f"member {ranks[0]} enters a step that member {peer.engine.member} will skip"


def _in_tasks(engines: Processes, conditions: Conditions) -> Iterator[Broken]:
    for key, process in enumerate(engines):
        if process is None or (job := process.job) is None:
            continue
        if job.task is Task.SWITCH and not process.staged:
            yield "experts", f"member {key} switches without its experts"
        if job.task is Task.WARM_GROUP and not job.paused and job.resize.after.warm_in_pause:
            yield "order", f"member {key} warms the standby group while steps may be running"
        party = job.task.party(job.resize)
        for member, peer in zip(party, parties(engines, party), strict=True):
            theirs = peer.job
            if not theirs or theirs.task is job.task:
                continue
            if Task.FINISH_MOVE in (job.task, theirs.task):
                continue  # One that fails to finish a move has closed the bridge, and goes on.
            if conditions.own_groups and not (job.paused or theirs.paused):
                continue  # Such engines hear from their workers at different times.
            if theirs.resize == job.resize and key in theirs.task.party(job.resize):
                yield "order", f"member {key} runs {job.task.value} while {member} runs {theirs.task.value}"


def _misplaced_experts(engines: Processes) -> Iterator[Broken]:
    """In a world that serves, all route by one placement, which has every expert and is what their slots hold."""
    for world, ranks in stepping(engines).items():
        if len(ranks) < world.size:
            continue
        holdings = [peer.experts for peer in parties(engines, world.ids)]
        held = tuple(holding.held if holding else () for holding in holdings)
        if missing := set(range(world.experts)).difference(*held):
            yield "experts", f"members {ranks} serve without expert {min(missing)}"
        for member, holding in zip(world.ids, holdings, strict=True):
            if holding is None or holding.placement != held:
                yield "experts", f"member {member} routes by a placement that the slots do not hold"
