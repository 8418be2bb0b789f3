"""How a room stands, and what it asks its caller to do."""

import enum
from typing import NamedTuple

from eeplan.kv._endpoints import Endpoint
from eeplan.kv._transfer import Transfer
from eeplan.kv.rooms._messages import Message


class RoomStatus(enum.IntEnum):
    """In order of progress, so that several ranks stand at the least of theirs."""

    FAILED = 0
    BOOTSTRAPPING = 1  # The other side has not been heard of.
    WAITING = 2  # for this side's own pages
    TRANSFERRING = 3
    SUCCESS = 4


class RoomFailure(NamedTuple):
    reason: str
    requested: bool = False  # A client asked for it, so it is no fault.


class Tell(NamedTuple):
    peer: Endpoint
    message: Message


class PostSend(NamedTuple):
    """Report `moved` when it has succeeded."""

    name: str
    transfer: Transfer


class PostReceive(NamedTuple):
    """Report `moved` when it has succeeded."""

    name: str
    transfer: Transfer
    senders: dict[int, Endpoint]


class WriteAux(NamedTuple):
    row: bytes


class Cancel(NamedTuple):
    """End the room's sends or receives, before its pages are freed."""


Effects = tuple[Tell | PostSend | PostReceive | WriteAux | Cancel, ...]
