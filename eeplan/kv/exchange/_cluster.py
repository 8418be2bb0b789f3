"""A cluster as one value: real machines, and all that lies between them."""

from typing import NamedTuple

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan.kv.exchange import _protocol as p

Cell = tuple[int, int]  # (layer, block). A sender's cell holds its own name until its request ends.
Contents = tuple[Cell | None, ...]  # None is anything else.
Task = p.StagePack | p.MovePack | p.CloseLink


class Use(NamedTuple):
    """What has become of one call."""

    ended: bool = False
    quarantined: frozenset[Cell] = frozenset()


class LinkEnd(NamedTuple):
    """The other end of a link."""

    node: int
    life: int
    link: p.LinkId


class Node(NamedTuple):
    machine: int  # its number among all that the search has met
    life: int = 0  # restarts so far
    frozen: bool = False
    uses: FrozenMap[int, Use] = EMPTY  # A use's number is its call's.
    timers: FrozenMap[p.Timer, float] = EMPTY
    tasks: tuple[Task, ...] = ()
    links: FrozenMap[p.LinkId, LinkEnd | None] = EMPTY
    retired: frozenset[int] = frozenset()  # generations that are not yet destroyed
    staging: FrozenMap[tuple[int, int], Contents] = EMPTY  # by generation and slot
    cache: FrozenMap[Cell, Cell | None] = EMPTY  # a receiver's
    accepted: int = 0


class SocketEnd(NamedTuple):
    node: int
    life: int
    peer: int


class Stream(NamedTuple):
    """What is on its way to one end of a connection. None is the end of the stream."""

    source: SocketEnd
    messages: tuple[p.Message | p.Accepted | None, ...] = ()


class LateWrite(NamedTuple):
    """A copy that was given up, and may land for as long as its target's generation lives."""

    node: int
    link: p.LinkId
    slot: int
    cells: tuple[Cell, ...] | None  # if it is in place
    two_sided: bool  # Then it also goes with its link.


class ExchangeCluster(NamedTuple):
    nodes: tuple[Node, ...]  # the senders, then the receivers
    faults: int  # that may still come
    streams: FrozenMap[SocketEnd, Stream] = EMPTY
    late_writes: frozenset[LateWrite] = frozenset()
    hit_nodes: frozenset[int] = frozenset()  # by a freeze, a restart, a sleep or a failed copy
    hit_calls: frozenset[tuple[str, int]] = frozenset()  # (name, first block), by a cancel or an early deadline
    broken: tuple[str, str] | None = None
