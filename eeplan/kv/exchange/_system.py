"""All that can happen next to a cluster.

What is *certain* happens sooner or later: a call, a message, a pack, a copy. Time passes only when nothing certain
is left, and the shortest timers run out first. So a healthy request that meets its deadline was starved. A *fault*
may come at any point: a cancel, an early timer, a failed copy, a freeze, a restart or a sleep.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from eeplan.kv._endpoints import Endpoint
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._cluster import ExchangeCluster, Node, Use
from eeplan.kv.exchange._machine import Watch
from eeplan.kv.exchange._properties import Broken, ExchangeProperties
from eeplan.kv.exchange._receiver import ReceiverState
from eeplan.kv.exchange._requests import assign
from eeplan.kv.exchange._scenarios import TIMEOUT, PlannedCall, Scenario
from eeplan.kv.exchange._sender import SenderState
from eeplan.kv.exchange._turn import Effects, Machines, MoveInPlay

_LONG = TIMEOUT / 2  # Timers from this to TIMEOUT may run out in any order.


class Kind(enum.Enum):
    CERTAIN = "certain"
    TIME = "time"
    OPTIONAL = "optional"
    FAULT = "fault"


class ExchangeMove(NamedTuple):
    kind: Kind
    node: int
    verb: str
    what: Any = None
    seconds: float = 0.0


class ExchangeSystem:
    def __init__(self, scenario: Scenario, copy: str, advance: Callable[[Any, p.Event], tuple[Any, Effects]]) -> None:
        self.properties = ExchangeProperties(scenario)
        self._machines = Machines(advance)
        self._two_sided = copy == "two-sided"
        self._first: list[SenderState | ReceiverState] = []
        for number in range(len(scenario.senders)):
            self._first.append(SenderState(*scenario.end(copy, sending=True, number=number)))
        for number in range(len(scenario.receivers)):
            self._first.append(ReceiverState(*scenario.end(copy, sending=False, number=number)))
        self._posts = [
            [self._post(scenario, node, use, call) for use, call in enumerate(calls)]
            for node, calls in enumerate(self.properties.calls)
        ]

    def _post(self, scenario: Scenario, node: int, use: int, call: PlannedCall) -> p.Offered | p.Asked:
        transfer = scenario.transfer(call)
        holding = self._first[node].profile.holding
        if node < self.properties.senders:
            assignment = None if call.held else assign(transfer, holding, "src")
            return p.Offered(use, call.name, TIMEOUT, assignment, call.lease)
        assignment = assign(transfer, holding, "dst")
        senders = tuple((rank, Endpoint("P", rank)) for rank in assignment.legs)
        return p.Asked(use, call.name, TIMEOUT, assignment, senders, fetch=call.held, keep=call.keep)

    def start(self, faults: int) -> ExchangeCluster:
        return ExchangeCluster(tuple(Node(self._machines.number(machine)) for machine in self._first), faults)

    def judge(self, cluster: ExchangeCluster, moves: Any) -> Broken:
        if cluster.broken or any(move.kind in (Kind.CERTAIN, Kind.TIME) for move in moves):
            return cluster.broken
        for number, node in enumerate(cluster.nodes):
            if not node.frozen and (broken := self.properties.at_the_end(cluster, number, self._machine(node))):
                return broken
        return None

    def _machine(self, node: Node) -> Any:
        return self._machines.states[node.machine]

    def _turn(self, cluster: ExchangeCluster) -> MoveInPlay:
        return MoveInPlay(cluster, self._machines, self.properties, two_sided=self._two_sided)

    def moves(self, cluster: ExchangeCluster) -> list[ExchangeMove]:
        found = [move for number in range(len(cluster.nodes)) for move in self._of_node(cluster, number)]
        for write in sorted(cluster.late_writes, key=str):
            found.append(ExchangeMove(Kind.OPTIONAL, write.node, "gets a late write", write))
        at_rest = not any(move.kind is Kind.CERTAIN for move in found)
        soonest = min((move.seconds for move in found if move.kind is Kind.TIME), default=0.0)
        is_over = self._is_over(cluster)
        may_fail = cluster.faults > 0 and not is_over
        moves = []
        for move in found:
            if move.kind is Kind.TIME and not (at_rest and move.seconds == soonest):
                if may_fail and self._may_be_early(cluster, move):
                    moves.append(move._replace(kind=Kind.FAULT))
            elif move.kind is not Kind.FAULT or may_fail:
                moves.append(move)
        if is_over or (at_rest and soonest > TIMEOUT):  # Idle peers go in any order alike, so one order will do.
            necessary = [move for move in moves if move.kind in (Kind.CERTAIN, Kind.TIME)]
            return necessary[:1] + [move for move in moves if move not in necessary]
        return moves

    def _is_over(self, cluster: ExchangeCluster) -> bool:
        """Whether every call has been made and has ended, so that only idle connections are left."""
        return all(
            len(node.uses) == len(calls) and all(use == Use(ended=True) for use in node.uses.values())
            for node, calls in zip(cluster.nodes, self.properties.calls, strict=True)
        )

    def _may_be_early(self, cluster: ExchangeCluster, move: ExchangeMove) -> bool:
        """Giving up on a peer early would only repeat what its freeze shows."""
        if move.verb != "times out":
            return False
        if move.what.clock is not p.Clock.WATCH:
            return True
        machine = self._machine(cluster.nodes[move.node])
        watch = machine.connections[move.what.number].watch
        would_be_evicted = watch is Watch.RESTING and len(machine.connections) > machine.settings.keep_peers
        return watch is Watch.AWAITED or would_be_evicted

    def _of_node(self, cluster: ExchangeCluster, number: int) -> Iterator[ExchangeMove]:
        node = cluster.nodes[number]
        if node.frozen:
            yield ExchangeMove(Kind.OPTIONAL, number, "thaws")
            return
        if self._machine(node).awake:
            yield from self._of_caller(node, number)
        elif not node.retired:
            yield ExchangeMove(Kind.CERTAIN, number, "wakes")
        for end, stream in sorted(cluster.streams.items(), key=lambda item: item[0]):
            if end.node == number and stream.messages:
                yield ExchangeMove(Kind.CERTAIN, number, "hears", end)
        if stage := next((task for task in node.tasks if isinstance(task, p.StagePack)), None):
            yield ExchangeMove(Kind.CERTAIN, number, "stages", stage)
        for task in _next_copies(node):
            yield from self._of_copy(cluster, number, task)
        for timer, seconds in sorted(node.timers.items()):
            yield ExchangeMove(Kind.TIME, number, "times out", timer, _LONG if _LONG < seconds <= TIMEOUT else seconds)
        if any(not use.ended for use in node.uses.values()) or node.links:
            for verb in ("freezes", "restarts", "sleeps"):
                yield ExchangeMove(Kind.FAULT, number, verb)

    def _of_caller(self, node: Node, number: int) -> Iterator[ExchangeMove]:
        calls = self.properties.calls[number]
        posted = len(node.uses)
        in_progress = [use for use in range(posted) if not node.uses[use].ended]
        unsettled = [use for use in range(posted) if use in in_progress or node.uses[use].quarantined]
        if posted < len(calls) and all(calls[use].name != calls[posted].name for use in unsettled):
            yield ExchangeMove(Kind.CERTAIN, number, "posts", posted)
        for use in in_progress:
            yield ExchangeMove(Kind.FAULT, number, "cancels", use)

    def _of_copy(self, cluster: ExchangeCluster, number: int, task: p.MovePack) -> Iterator[ExchangeMove]:
        remote = cluster.nodes[number].links[task.pack.link]
        if remote is None or not self._turn(cluster).reaches(remote):
            yield ExchangeMove(Kind.CERTAIN, number, "gives a copy up", task)
            return
        other = cluster.nodes[remote.node]
        partner = next((each for each in _next_copies(other) if each.pack.link == remote.link), None)
        if other.frozen or (self._two_sided and partner is None):
            yield ExchangeMove(Kind.TIME, number, "gives a copy up", task, _LONG)
            return
        if not self._two_sided or number < self.properties.senders:
            yield ExchangeMove(Kind.CERTAIN, number, "copies", (task, partner))
        yield ExchangeMove(Kind.FAULT, number, "gives a copy up", task)

    def apply(self, cluster: ExchangeCluster, move: ExchangeMove) -> ExchangeCluster:
        return self.play(cluster, move).cluster

    def play(self, cluster: ExchangeCluster, move: ExchangeMove) -> MoveInPlay:
        turn = self._turn(self._blamed(cluster, move) if move.kind is Kind.FAULT else cluster)
        number = move.node
        what = move.what
        node = cluster.nodes[number]
        match move.verb:
            case "posts":
                turn.change(number, uses=node.uses.set(what, Use()))
                turn.report(number, self._posts[number][what])
                turn.report(number, p.Computed(what))
            case "hears":
                turn.deliver(what)
            case "stages":
                turn.stage(number, what)
            case "copies":
                turn.copy(number, *what)
            case "gives a copy up":
                turn.give_up(number, what)
                turn.report(number, p.PackMoved(what.pack, "the copy failed"))
            case "gets a late write":
                turn.land(what)
            case "times out":
                turn.change(number, timers=node.timers.without(what))
                turn.report(number, p.Expired(what))
            case "cancels":
                turn.report(number, p.Cancelled(what))
            case "freezes" | "thaws":
                turn.change(number, frozen=not node.frozen)
            case "restarts":
                turn.restart(number, self._machines.number(self._first[number]))
            case "sleeps":
                turn.report(number, p.Unregistered())
            case "wakes":
                turn.report(number, p.Registered(self._first[number].profile))
        return turn

    def _blamed(self, cluster: ExchangeCluster, move: ExchangeMove) -> ExchangeCluster:
        """Note what a fault may excuse. Taking a peer for stalled or idle too early excuses nothing."""
        cluster = cluster._replace(faults=cluster.faults - 1)
        if move.verb == "times out" and move.what.clock is p.Clock.WATCH:
            return cluster
        if move.verb in ("cancels", "times out"):
            call = self.properties.calls[move.node][move.what if move.verb == "cancels" else move.what.number]
            return cluster._replace(hit_calls=cluster.hit_calls | {(call.name, call.first_block)})
        node = move.node
        if move.verb == "gives a copy up":  # Blame the end that has only this peer, so that the other's are spared.
            remote = cluster.nodes[node].links[move.what.pack.link]
            assert remote is not None
            sender, receiver = sorted((node, remote.node))
            node = sender if self.properties.senders > 1 else receiver
        return cluster._replace(hit_nodes=cluster.hit_nodes | {node})


def _next_copies(node: Node) -> list[p.MovePack]:
    """The first copy on each link."""
    first: dict[p.LinkId, p.MovePack] = {}
    for task in node.tasks:
        if isinstance(task, p.MovePack):
            first.setdefault(task.pack.link, task)
    return list(first.values())
