"""What a scheduler tells all its workers in one step."""

from typing import NamedTuple

from eeplan._handoff._offer import Address, Offer, Tables


class Hold(NamedTuple):
    request_id: str
    name: str


class Fetch(NamedTuple):
    """Read `tokens` of an offer into `blocks`, and report the request when that has ended."""

    request_id: str
    offer: Offer
    tokens: range
    blocks: Tables
    keep: bool = False  # Other samples read the offer too.
    refusal: str = ""  # Read nothing, and report this failure, for the engine's policy to act on.


class HoldNotice(NamedTuple):
    """A word to the ranks that hold `name`: a renewal, or with a `refusal`, that nobody will read it."""

    name: str
    senders: tuple[Address, ...]
    refusal: str = ""

    def senders_for(self, rank: int, ranks: int) -> dict[int, Address]:
        """Those that it falls to one of decode's `ranks` to tell."""
        return {sender: self.senders[sender] for sender in range(rank, len(self.senders), ranks)}


class Orders(NamedTuple):
    holds: tuple[Hold, ...] = ()
    withdrawals: tuple[str, ...] = ()  # the request ids of holds
    fetches: tuple[Fetch, ...] = ()
    releases: tuple[Offer, ...] = ()
    notices: tuple[HoldNotice, ...] = ()
