"""The vocabulary of the exchange: messages between the two ends, and each end's events and effects.

A *use* is one call of send, hold, receive or fetch. A *peer* is one connection. A *job* is a use's legs between one
pair of ranks, and takes one or more *steps*. A *pack* is one try at a step. A *link* is the transport's way to a
peer, within one *generation*: one life of the transport, with its own staging.
"""

import enum
from typing import NamedTuple

import attrs

from eeplan.kv._endpoints import Endpoint
from eeplan.kv._leg import Leg
from eeplan.kv._transfer import Transfer
from eeplan.kv.exchange._requests import Assignment
from eeplan.kv.exchange._terms import Profile, Step

MAX_NAME = 1024
MAX_REQUESTS = 65_536


class LinkId(NamedTuple):
    peer: int
    generation: int
    number: int = 0  # A sender makes a new link for each generation of its peer.


class PackId(NamedTuple):
    link: LinkId
    number: int  # The sender counts its packs to each peer.


class Clock(enum.StrEnum):
    DEADLINE = "deadline"  # of a use
    LEASE = "lease"  # of a hold
    WATCH = "watch"  # on a peer


class Timer(NamedTuple):
    clock: Clock
    number: int  # the use or the peer


class Cause(enum.StrEnum):
    """Why a request failed."""

    CANCELLED = "cancelled"  # here
    ASLEEP = "asleep"  # This side was unregistered or closed.
    DEVICE = "device"  # This side could not pack or unpack.
    DEADLINE = "deadline"
    LEASE = "lease"
    MISMATCH = "mismatch"  # The two sides planned differently.
    STOPPED = "stopped"  # It failed on the peer, which said so.
    CONNECTION = "connection"  # The peer died, slept, fell silent, refused us or broke the protocol.


class Failure(NamedTuple):
    cause: Cause
    message: str
    rank: int | None = None  # of the peer at fault

    @property
    def is_local(self) -> bool:
        return self.cause in (Cause.CANCELLED, Cause.ASLEEP, Cause.DEVICE)


# Messages. A job's number is that of the receiver's use.


@attrs.frozen
class Hello:
    """Who I am, what my transport needs for a link, and my staging's address. The receiver speaks first.

    A later hello from the receiver asks for a link of its new generation, and withdraws all its jobs.
    """

    profile: Profile
    card: str
    staging: int


@attrs.frozen
class Want:
    """The receiver asks for a job. A fetch brings its `transfer`; one with `keep` cannot end the hold."""

    job: int
    name: str
    digest: str
    transfer: Transfer | None
    keep: bool = False


@attrs.frozen
class Decline:
    """The receiver's use of `name` failed before it could ask. It needs no handshake, and so may precede Hello."""

    name: str
    reason: str


@attrs.frozen
class Renew:
    """The receiver still means to fetch `name`."""

    name: str


@attrs.frozen
class Ready:
    """The sender has packed `size` bytes in `slot` as the job's step number `step`."""

    job: int
    pack: int
    step: int
    size: int
    slot: int


@attrs.frozen
class Go:
    """The receiver has room in `slot` for a write, or has finished reading."""

    pack: int
    slot: int


@attrs.frozen
class Landed:
    """The sender's part in the copy is over. It is `sound` if its source was the request's throughout."""

    pack: int
    sound: bool


@attrs.frozen
class Done:
    """From the receiver: every cell of the job is in place. From the sender: the job has none."""

    job: int


@attrs.frozen
class Stop:
    """The job's request has failed on my side."""

    job: int
    reason: str


@attrs.frozen
class Bye:
    """I am hanging up. No reason means idleness: a sender agrees, and a receiver with jobs dials again."""

    reason: str


Message = Hello | Want | Decline | Renew | Ready | Go | Landed | Done | Stop | Bye


# Events


@attrs.frozen
class Offered:
    """The sender's caller posts a use: a send, or with no `assignment` a hold."""

    use: int
    name: str
    timeout: float
    assignment: Assignment | None
    lease: float | None = None


@attrs.frozen
class Asked:
    """The receiver's caller posts a use. A `notice` only tells a holder that nobody will read it."""

    use: int
    name: str
    timeout: float
    assignment: Assignment
    senders: tuple[tuple[int, Endpoint], ...]  # (rank, address)
    fetch: bool = False
    notice: bool = False
    keep: bool = False

    @property
    def claims_name(self) -> bool:
        """Whether it must be the only use of its name in progress."""
        return not self.notice and not self.keep


@attrs.frozen
class Computed:
    """The device has done the work that was queued when `use` was posted."""

    use: int


@attrs.frozen
class Cancelled:
    use: int


@attrs.frozen
class Renewed:
    name: str
    senders: tuple[tuple[int, Endpoint], ...]


@attrs.frozen
class Declined:
    name: str
    senders: tuple[tuple[int, Endpoint], ...]
    reason: str


@attrs.frozen
class Unregistered:
    pass


@attrs.frozen
class Registered:
    profile: Profile


@attrs.frozen
class Expired:
    timer: Timer


@attrs.frozen
class Accepted:
    peer: int
    host: str


@attrs.frozen
class Dialled:
    peer: int


@attrs.frozen
class DialFailed:
    peer: int
    reason: str
    refused: bool


@attrs.frozen
class Received:
    peer: int
    message: Message


@attrs.frozen
class Disconnected:
    peer: int
    reason: str


@attrs.frozen
class LinkOpened:
    """A `OpenLink` is over, or a `Greet` has failed. As in the next two, an empty `error` means success."""

    link: LinkId
    error: str = ""


@attrs.frozen
class PackStaged:
    """A `StagePack` is over."""

    pack: PackId
    error: str = ""


@attrs.frozen
class PackMoved:
    """A `MovePack` is over. After an error, bytes may still land."""

    pack: PackId
    error: str = ""


@attrs.frozen
class LinkClosed:
    link: LinkId


@attrs.frozen
class Destroyed:
    """Nothing can land through this generation any more."""

    generation: int


Event = (
    Offered | Asked | Computed | Cancelled | Renewed | Declined | Unregistered | Registered | Expired
    | Accepted | Dialled | DialFailed | Received | Disconnected
    | LinkOpened | PackStaged | PackMoved | LinkClosed | Destroyed
)  # fmt: skip


# Effects. Those on one link are applied in order: Greet, OpenLink, each MovePack, CloseLink.


@attrs.frozen
class Dial:
    peer: int
    address: Endpoint


@attrs.frozen
class Send:
    peer: int
    message: Message


@attrs.frozen
class Close:
    """Close the connection. No more comes of it."""

    peer: int
    reason: str


@attrs.frozen
class Greet:
    """Send a `Hello`, starting the link's generation if it is new."""

    link: LinkId


@attrs.frozen
class OpenLink:
    """Make the link from the peer's `card`. `copies` says whether this side will move packs on it."""

    link: LinkId
    card: str
    copies: bool


@attrs.frozen
class StagePack:
    """Pack a step into `slot` on a sender, or unpack it from there on a receiver."""

    pack: PackId
    slot: int
    step: Step = attrs.field(eq=False, repr=False)


@attrs.frozen
class MovePack:
    """Copy a step `in_place`, or else `size` bytes between `slot` and the peer's address `remote`."""

    pack: PackId
    slot: int
    remote: int
    size: int
    in_place: Step | None = attrs.field(eq=False, repr=False)


@attrs.frozen
class CloseLink:
    link: LinkId


@attrs.frozen
class Retire:
    """Destroy a generation once its links are gone and its packs put down."""

    generation: int


@attrs.frozen
class SetTimer:
    """Start or restart a timer. None stops it."""

    timer: Timer
    seconds: float | None


@attrs.frozen
class Progress:
    """`size` more bytes of the use have moved. Negative if a job starts over."""

    use: int
    size: int


@attrs.frozen
class End:
    """The use's handle ends. After a failure on a receiver, a write may still land in `quarantined`."""

    use: int
    failure: Failure | None
    invalid: tuple[Leg, ...] = ()
    quarantined: tuple[Leg, ...] = ()


@attrs.frozen
class EndQuarantine:
    """The use's quarantine is over."""

    use: int


Effect = (
    Dial | Send | Close | Greet | OpenLink | StagePack | MovePack | CloseLink | Retire
    | SetTimer | Progress | End | EndQuarantine
)  # fmt: skip
