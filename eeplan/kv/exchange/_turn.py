"""One move of a cluster: events go to the real machines, and their effects act on a model of sockets and memory.

Dialling and linking happen at once. Messages, packs, copies and timers take their time, so they are moves.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from eeplan._frozen_map import EMPTY
from eeplan.kv._leg import Leg
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._cluster import (
    Cell,
    Contents,
    ExchangeCluster,
    LateWrite,
    LinkEnd,
    Node,
    SocketEnd,
    Stream,
    Task,
    Use,
)
from eeplan.kv.exchange._machine import Machine
from eeplan.kv.exchange._properties import Broken, ExchangeProperties
from eeplan.kv.exchange._scenarios import CELL_BYTES
from eeplan.kv.exchange._terms import Step

Effects = tuple[p.Effect, ...]


class _StagingSlot(NamedTuple):
    node: int
    link: p.LinkId
    slot: int


class Machines:
    """Numbers the machines that a search meets, and advances each by each event only once."""

    def __init__(self, advance: Callable[[Any, p.Event], tuple[Any, Effects]]) -> None:
        self._advance = advance
        self.states: list[Machine] = []
        self._numbers: dict[Machine, int] = {}
        self._known: dict[tuple[int, p.Event], tuple[int, Effects]] = {}

    def number(self, machine: Machine) -> int:
        number = self._numbers.setdefault(machine, len(self.states))
        if number == len(self.states):
            self.states.append(machine)
        return number

    def advance(self, number: int, event: p.Event) -> tuple[int, Effects]:
        known = self._known.get((number, event))
        if known is None:
            after, effects = self._advance(self.states[number], event)
            known = self.number(after), effects
            self._known[number, event] = known
        return known


def link_of(task: Task) -> p.LinkId:
    return task.link if isinstance(task, p.CloseLink) else task.pack.link


def cells_of(legs: list[Leg] | tuple[Leg, ...]) -> tuple[Cell, ...]:
    """A block has the same id on both sides."""
    return tuple(
        (layer, first + n)
        for leg in legs
        for layer in leg.layers
        for first, length in zip(leg.dst_slots.tolist(), leg.lengths.tolist(), strict=True)
        for n in range(length)
    )


def _cells(step: Step) -> tuple[Cell, ...]:
    return cells_of([section.leg for section in step.sections])


class MoveInPlay:
    def __init__(
        self, cluster: ExchangeCluster, machines: Machines, properties: ExchangeProperties, *, two_sided: bool
    ) -> None:
        self.cluster = cluster
        self._machines = machines
        self._properties = properties
        self._two_sided = two_sided
        self.log: list[tuple[int, p.Event, Effects]] = []
        self._pending: list[tuple[int, p.Event]] = []

    def node(self, number: int) -> Node:
        return self.cluster.nodes[number]

    def change(self, number: int, **fields: Any) -> None:
        nodes = list(self.cluster.nodes)
        nodes[number] = nodes[number]._replace(**fields)
        self.change_cluster(nodes=tuple(nodes))

    def change_cluster(self, **fields: Any) -> None:
        self.cluster = self.cluster._replace(**fields)

    def _judge(self, broken: Broken) -> None:
        if broken and not self.cluster.broken:
            self.change_cluster(broken=broken)

    def report(self, number: int, event: p.Event) -> None:
        """Advance a node, and then by whatever follows at once."""
        self._pending.append((number, event))
        while self._pending:
            number, event = self._pending.pop(0)
            machine, effects = self._machines.advance(self.node(number).machine, event)
            self.change(number, machine=machine)
            self.log.append((number, event, effects))
            for effect in effects:
                self._apply(number, effect)
            self._tidy(number)

    def _apply(self, number: int, effect: p.Effect) -> None:
        node = self.node(number)
        match effect:
            case p.SetTimer(timer, None):
                self.change(number, timers=node.timers.without(timer))
            case p.SetTimer(timer, seconds) if seconds is not None:
                self.change(number, timers=node.timers.set(timer, seconds))
            case p.Send(peer, message):
                self._send(SocketEnd(number, node.life, peer), message)
            case p.Close(peer):
                self.close(SocketEnd(number, node.life, peer))
            case p.Dial(peer, address):
                self._dial(SocketEnd(number, node.life, peer), address.port)
            case p.Greet(link):
                card = " ".join(map(str, (number, node.life, *link)))
                self.change(number, links=node.links.set(link, None))
                self._send(
                    SocketEnd(number, node.life, link.peer),
                    p.Hello(self._machines.states[node.machine].profile, card, 0),
                )
            case p.OpenLink(link, card):
                other, life, *theirs = map(int, card.split())
                self.change(number, links=node.links.set(link, LinkEnd(other, life, p.LinkId(*theirs))))
                self._pending.append((number, p.LinkOpened(link)))
            case p.StagePack() | p.MovePack() | p.CloseLink():
                self.change(number, tasks=(*node.tasks, effect))
            case p.Retire(generation):
                self.change(number, retired=node.retired | {generation})
            case p.End():
                self._end_use(number, effect)
            case p.EndQuarantine(use):
                self.change(number, uses=node.uses.set(use, Use(ended=True)))

    def _end_use(self, number: int, end: p.End) -> None:
        call = self._properties.calls[number][end.use]
        ended = Use(ended=True, quarantined=frozenset(cells_of(end.quarantined)))
        self.change(number, uses=self.node(number).uses.set(end.use, ended))
        if end.failure is None:
            self._judge(self._properties.of_success(self.cluster, number, call))
        else:
            self._judge(self._properties.of_failure(self.cluster, number, call, end.failure))

    def _tidy(self, number: int) -> None:
        """Close the links that have no copy left, and destroy the retired generations that have no link."""
        node = self.node(number)
        moving = {task.pack.link for task in node.tasks if isinstance(task, p.MovePack)}
        for task in node.tasks:
            if isinstance(task, p.CloseLink) and task.link not in moving:
                self.take(number, task)
                self.change(number, links=self.node(number).links.without(task.link))
                self._forget_writes(w for w in self._writes_to(number) if w.two_sided and w.link == task.link)
                self._pending.append((number, p.LinkClosed(task.link)))
        node = self.node(number)
        in_use = {link.generation for link in (*node.links, *map(link_of, node.tasks))}
        for generation in sorted(node.retired - in_use):
            self.change(number, retired=self.node(number).retired - {generation})
            self._forget_writes(w for w in self._writes_to(number) if w.link.generation == generation)
            self._pending.append((number, p.Destroyed(generation)))

    def _writes_to(self, number: int) -> list[LateWrite]:
        return [write for write in self.cluster.late_writes if write.node == number]

    def _forget_writes(self, writes: Iterable[LateWrite]) -> None:
        self.change_cluster(late_writes=self.cluster.late_writes.difference(writes))

    # Connections

    def _dial(self, ours: SocketEnd, sender: int) -> None:
        node = self.node(sender)
        theirs = SocketEnd(sender, node.life, node.accepted)
        self.change(sender, accepted=node.accepted + 1)
        accepted = p.Accepted(theirs.peer, self._properties.label(ours.node))
        self.change_cluster(
            streams=self.cluster.streams.set(theirs, Stream(ours, (accepted,))).set(ours, Stream(theirs))
        )
        self._pending.append((ours.node, p.Dialled(ours.peer)))

    def _send(self, ours: SocketEnd, message: p.Message | None) -> None:
        streams = self.cluster.streams
        if ours in streams and (theirs := streams[ours].source) in streams:
            self.change_cluster(streams=streams.set(theirs, Stream(ours, (*streams[theirs].messages, message))))

    def close(self, ours: SocketEnd) -> None:
        self._send(ours, None)
        self.change_cluster(streams=self.cluster.streams.without(ours))

    def deliver(self, end: SocketEnd) -> None:
        source, (message, *rest) = self.cluster.streams[end]
        self.change_cluster(streams=self.cluster.streams.set(end, Stream(source, tuple(rest))))
        if message is None:
            self.report(end.node, p.Disconnected(end.peer, "the connection closed"))
        else:
            self.report(end.node, message if isinstance(message, p.Accepted) else p.Received(end.peer, message))

    # Memory

    def take(self, number: int, task: Task) -> None:
        self.change(number, tasks=tuple(other for other in self.node(number).tasks if other != task))

    def _read(self, sender: int, cells: tuple[Cell, ...]) -> Contents:
        calls = self._properties.calls[sender]
        live = [self._properties.cells(sender, calls[n]) for n, use in self.node(sender).uses.items() if not use.ended]
        return tuple(cell if any(cell in held for held in live) else None for cell in cells)

    def _write(self, receiver: int, cells: tuple[Cell, ...], contents: Contents) -> None:
        for cell, content in zip(cells, contents, strict=True):
            self._judge(self._properties.of_write(self.cluster, receiver, cell))
            self.change(receiver, cache=self.node(receiver).cache.set(cell, content))

    def _fill(self, number: int, link: p.LinkId, slot: int, contents: Contents) -> None:
        self.change(number, staging=self.node(number).staging.set((link.generation, slot), contents))

    def _slot(self, number: int, link: p.LinkId, slot: int) -> Contents:
        return self.node(number).staging.get((link.generation, slot), (None,))

    def stage(self, number: int, task: p.StagePack) -> None:
        self.take(number, task)
        if number < self._properties.senders:
            self._fill(number, task.pack.link, task.slot, self._read(number, _cells(task.step)))
        else:
            self._write(number, _cells(task.step), self._slot(number, task.pack.link, task.slot))
        self.report(number, p.PackStaged(task.pack))

    def copy(self, number: int, task: p.MovePack, other: p.MovePack | None) -> None:
        """Carry out a copy. On a two-sided transport `task` is the send, and `other` the receive."""
        remote = self.node(number).links[task.pack.link]
        assert remote is not None
        ours = _StagingSlot(number, task.pack.link, task.slot)
        theirs = _StagingSlot(remote.node, remote.link, other.slot if other else task.remote // CELL_BYTES)
        source, target = (ours, theirs) if number < self._properties.senders else (theirs, ours)
        if task.in_place is None:
            self._fill(*target, self._slot(*source))
        else:
            self._write(target.node, _cells(task.in_place), self._read(source.node, _cells(task.in_place)))
        self.take(number, task)
        self.report(number, p.PackMoved(task.pack))
        if other:
            self.take(remote.node, other)
            self.report(remote.node, p.PackMoved(other.pack))

    def give_up(self, number: int, task: p.MovePack) -> None:
        """Leave a copy's bytes on their way."""
        self.take(number, task)
        cells = task.in_place and _cells(task.in_place)
        remote = self.node(number).links[task.pack.link]
        if number >= self._properties.senders:
            write = LateWrite(number, task.pack.link, task.slot, cells, self._two_sided)
        elif remote and not self._two_sided and self.reaches(remote):
            write = LateWrite(remote.node, remote.link, task.remote // CELL_BYTES, cells, two_sided=False)
        else:
            return
        self.change_cluster(late_writes=self.cluster.late_writes | {write})

    def reaches(self, remote: LinkEnd) -> bool:
        node = self.node(remote.node)
        if self._two_sided:
            return node.life == remote.life and remote.link in node.links
        generation = self._machines.states[node.machine].generation
        return node.life == remote.life and remote.link.generation in (generation, *node.retired)

    def land(self, write: LateWrite) -> None:
        self._forget_writes([write])
        if write.cells is None:
            self._fill(write.node, write.link, write.slot, (None,))
        else:
            self._write(write.node, write.cells, (None,) * len(write.cells))

    def restart(self, number: int, machine: int) -> None:
        """A new process takes the old one's place, and goes on with the calls that were not yet made."""
        node = self.node(number)
        for task in node.tasks:
            if isinstance(task, p.MovePack):
                self.give_up(number, task)
        self._forget_writes(self._writes_to(number))
        for end in sorted(end for end in self.cluster.streams if end.node == number):
            self.close(end)
        uses = EMPTY
        for use in node.uses:
            uses = uses.set(use, Use(ended=True))
        self.change(number, **Node(machine, node.life + 1, uses=uses, cache=node.cache)._asdict())
