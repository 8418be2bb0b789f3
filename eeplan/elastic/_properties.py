"""What must hold of a cluster: in every state, and once it has come to rest."""

import functools
from collections.abc import Iterator

from eeplan.elastic._cluster import Cluster, Processes, keyed, parties, stepping
from eeplan.elastic._coordinator import Coordinator
from eeplan.elastic._engine import Phase
from eeplan.elastic._world import World
from eeplan.elastic.protocol import Status, Task

Broken = tuple[str, str]  # A kind of violation, and a message.

_GIVEN_UP = (Status.FAILED, Status.UNKNOWN)


class Properties:
    """The judge of runs that start from `world`, are asked for `sizes[1:]`, and may have `faults` faults."""

    def __init__(self, world: World, sizes: tuple[int, ...], faults: int) -> None:
        self._world, self._sizes, self._faults = world, sizes, faults
        self._unsafe = functools.cache(lambda engines: next(_unsafe(engines), None))

    def broken(self, cluster: Cluster, at_rest: bool) -> Broken | None:
        """The first property that fails. A cluster is `at_rest` if nothing more is certain to happen."""
        broken = self._unsafe(cluster.engines) or next(self._off_the_ledger(cluster), None)
        return broken or (next(self._unfinished(cluster), None) if at_rest else None)

    def _off_the_ledger(self, cluster: Cluster) -> Iterator[Broken]:
        if cluster.store is None:
            return
        ledger = cluster.store.ledger
        for member, process in enumerate(cluster.engines):
            if process and (job := process.job) and job.paused and job.resize.epoch > ledger.world.epoch:
                yield "split", f"member {member} switches to epoch {job.resize.epoch}, which has not committed"
        if ledger.epoch > len(self._sizes) + 3 * self._faults:
            yield "endless", f"epoch {ledger.epoch} is more than the faults can explain"

    def _unfinished(self, cluster: Cluster) -> Iterator[Broken]:
        for key, process in keyed(cluster):
            if process.engine and process.engine.phase is not Phase.SERVING:
                yield "deadlock", f"member {key} waits for ever while {process.engine.phase.name}"
            if isinstance(it := process.machine, Coordinator) and not it.idle and it.status not in _GIVEN_UP:
                yield "deadlock", f"the coordinator waits for ever while {it.status.name}"
        worlds, sizes, faults = stepping(cluster.engines), self._sizes, self._faults - cluster.faults
        serving = [world.size for world, ranks in worlds.items() if len(ranks) == world.size]
        if len(serving) < len(worlds):
            yield "deadlock", "a rank waits for ever in a step"
        if not faults and (serving != [sizes[-1]] or not cluster.store or cluster.store.ledger.epoch >= len(sizes)):
            yield "outcome", f"nothing failed, yet the run did not go straight to size {sizes[-1]}"
        if faults == 1 and cluster.store and min(sizes) > self._world.minimum and not serving:
            yield "outcome", "one fault left enough ranks, yet none serves"


def _unsafe(engines: Processes) -> Iterator[Broken]:
    worlds = stepping(engines)
    for world, ranks in worlds.items():
        for other in worlds if len(ranks) == world.size else ():
            if other != world and other.epoch >= world.epoch:
                yield "split", f"{ranks} serve as {list(world.ids)}, and {worlds[other]} as {list(other.ids)}"
        for peer in parties(engines, world.ids):
            if peer.engine and peer.job and peer.job.paused and peer.job.resize.before == world == peer.group:
                yield "order", f"member {ranks[0]} enters a step that member {peer.engine.member} will skip"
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
            if not theirs or theirs.task is job.task or Task.FINISH_MOVE in (job.task, theirs.task):
                continue  # One that fails to finish a move has closed the bridge, and goes on.
            if theirs.resize == job.resize and key in theirs.task.party(job.resize):
                yield "order", f"member {key} runs {job.task.value} while {member} runs {theirs.task.value}"
