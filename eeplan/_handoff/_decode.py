"""What decode does with the offers that it is given: which to refuse, what to fetch, when to renew and to release."""

import math
from typing import NamedTuple

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan._handoff._instance import Instance
from eeplan._handoff._offer import Offer, Tables
from eeplan._handoff._orders import Fetch, HoldNotice, Orders
from eeplan._handoff._prompt import Prompt, fit

RENEWALS_PER_LEASE = 6
LINGER_SECONDS = 0.5  # for which an offer waits for another sample
_REMEMBERED = 2**15  # spent names, at least


class Refusal(NamedTuple):
    cause: str  # one word, to count by
    message: str


class OfferClaim(NamedTuple):
    """A request's part in an offer, from its arrival until its fetch has ended."""

    offer: Offer
    tokens: int
    refusal: str = ""
    start: int = 0  # where its prefix hit ends
    fetching: bool = False


class Lease(NamedTuple):
    """An offer that prefill still holds for this instance."""

    offer: Offer
    shared: bool  # by the samples of one request
    claimants: frozenset[str]
    due: float  # when to renew it, or with no claimant, to release it
    first_reader: str | None = None
    consumed: bool = False  # Its fetch ends the hold.


@attrs.frozen(kw_only=True)
class Decode:
    """Times are seconds on any one clock."""

    me: Instance
    tables: int
    caches_prefixes: bool
    sees_all_samples: bool  # Otherwise some may queue on another engine, and only the lease can end their hold.
    claims: FrozenMap[str, OfferClaim] = EMPTY  # by request id
    leases: FrozenMap[str, Lease] = EMPTY  # by name
    spent: FrozenMap[str, None] = EMPTY
    spent_earlier: FrozenMap[str, None] = EMPTY
    next_due: float = math.inf
    fetches: tuple[Fetch, ...] = ()  # for the next step
    notices: tuple[HoldNotice, ...] = ()

    def take(
        self, request_id: str, offer: Offer, prompt: Prompt, now: float, *, is_sample: bool
    ) -> tuple["Decode", Refusal | None]:
        """A request arrives. Raises `PlanError` for an offer that no prefill instance made."""
        if disagreement := self.me.disagreement(offer):
            return self._decline(request_id, offer, prompt, disagreement), Refusal("identity", disagreement)
        tokens, reason = fit(offer, prompt, rewinds=self.me.rewinds)
        self.me.bind(offer, range(tokens), [range(tokens)] * self.tables)  # only to check it
        lease = self.leases.get(offer.name)
        if lease is not None and not tokens:  # The later prompts of a batch come with the first one's offer.
            return self, Refusal("prompt", reason)
        is_taken = lease is not None and not (lease.shared and is_sample and lease.offer == offer)
        if is_taken or offer.name in self.spent or offer.name in self.spent_earlier:
            message = f"eeplan.name={offer.name!r} was used before; ask prefill once for each request"
            return self, Refusal("reused", message)
        refusal = Refusal("prompt", reason) if reason else None
        if not tokens:
            return self._with(Lease(offer, is_sample, frozenset(), now)), refusal
        if lease is None:
            lease = Lease(offer, is_sample, frozenset(), now)  # Its time may be nearly over, so renew at once.
        after = self._with(lease._replace(claimants=lease.claimants | {request_id}))
        return attrs.evolve(after, claims=self.claims.set(request_id, OfferClaim(offer, tokens))), refusal

    def _decline(self, request_id: str, offer: Offer, prompt: Prompt, reason: str) -> "Decode":
        """Prefill hears at once. The request's load fails, since no later offer of that instance will fit either."""
        claim = OfferClaim(offer, min(offer.tokens, len(prompt.token_ids) - 1), reason)
        notices = (*self.notices, HoldNotice(offer.name, offer.senders, reason))
        return attrs.evolve(self, claims=self.claims.set(request_id, claim), notices=notices)

    def will_fetch(self, request_id: str) -> bool:
        return request_id in self.claims and not self.claims[request_id].fetching

    def match(self, request_id: str, cached: int) -> tuple["Decode", int | None]:
        """How many tokens it fetches after its `cached` ones. None while it had better wait for another sample's."""
        if not self.will_fetch(request_id):
            return self, 0
        claim = self.claims[request_id]
        if claim.tokens <= cached:
            return self, 0
        lease = self._lease_of(request_id)
        is_another_reading = lease is not None and lease.first_reader in lease.claimants
        can_reuse_its_blocks = self.caches_prefixes and self.me.rewinds
        if is_another_reading and can_reuse_its_blocks:
            return self, None
        claims = self.claims.set(request_id, claim._replace(start=cached))
        return attrs.evolve(self, claims=claims), claim.tokens - cached

    def allocated(self, request_id: str, count: int, blocks: Tables, now: float) -> tuple["Decode", Fetch | None]:
        """The engine has made room for `count` tokens, which may be fewer than matched."""
        if not self.will_fetch(request_id):
            return self, None
        if not count:
            return self.leave(request_id, now), None
        claim = self.claims[request_id]
        lease = self._lease_of(request_id)
        tokens = range(claim.start, claim.start + count)
        keep = lease is not None and lease.shared
        fetch = Fetch(request_id, claim.offer, tokens, blocks, keep=keep, refusal=claim.refusal)
        claims = self.claims.set(request_id, claim._replace(fetching=True))
        after = attrs.evolve(self, claims=claims, fetches=(*self.fetches, fetch))
        if lease is None:
            return after, fetch
        due = max(lease.due, _next_renewal(lease.offer, now))  # The fetch renews it too.
        reader = lease.first_reader or request_id
        return after._with(lease._replace(first_reader=reader, consumed=not keep, due=due)), fetch

    def finished(self, request_id: str, now: float) -> "Decode":
        """The request is over. A fetch in progress keeps its claim until the workers report it."""
        return self.leave(request_id, now) if self.will_fetch(request_id) else self

    def leave(self, request_id: str, now: float) -> "Decode":
        """The request needs its offer no more."""
        if request_id not in self.claims:
            return self
        lease = self._lease_of(request_id)
        after = attrs.evolve(self, claims=self.claims.without(request_id))
        if lease is None:
            return after
        lease = lease._replace(claimants=lease.claimants - {request_id})
        if lease.claimants:
            return after._with(lease)
        if lease.consumed:
            return after._spend(lease.offer.name)
        return after._with(lease._replace(due=now + LINGER_SECONDS if lease.shared else now))

    @property
    def is_busy(self) -> bool:
        """Whether it needs more steps for a release. Renewals ask for none: a paused engine must come to rest."""
        return bool(self.notices) or any(not lease.claimants for lease in self.leases.values())

    def step(self, now: float) -> tuple["Decode", Orders]:
        if now < self.next_due and not self.fetches and not self.notices:
            return self, Orders()
        after = attrs.evolve(self, fetches=(), notices=())
        if now < self.next_due:
            return after, Orders(fetches=self.fetches, notices=self.notices)
        releases = []
        renewals = []
        for name, lease in sorted((name, lease) for name, lease in self.leases.items() if lease.due <= now):
            if lease.claimants:
                renewals.append(HoldNotice(name, lease.offer.senders))
                after = after._with(lease._replace(due=_next_renewal(lease.offer, now)))
            elif lease.shared and not self.sees_all_samples:
                after = attrs.evolve(after, leases=after.leases.without(name))
            else:
                releases.append(lease.offer)
                after = after._spend(name)
        next_due = min((lease.due for lease in after.leases.values()), default=math.inf)
        orders = Orders(fetches=self.fetches, releases=tuple(releases), notices=(*self.notices, *renewals))
        return attrs.evolve(after, next_due=next_due), orders

    def _lease_of(self, request_id: str) -> Lease | None:
        """None for a claim that was declined."""
        lease = self.leases.get(self.claims[request_id].offer.name)
        return lease if lease is not None and request_id in lease.claimants else None

    def _with(self, lease: Lease) -> "Decode":
        leases = self.leases.set(lease.offer.name, lease)
        return attrs.evolve(self, leases=leases, next_due=min(self.next_due, lease.due))

    def _spend(self, name: str) -> "Decode":
        after = attrs.evolve(self, leases=self.leases.without(name), spent=self.spent.set(name, None))
        if len(after.spent) < _REMEMBERED:
            return after
        return attrs.evolve(after, spent=EMPTY, spent_earlier=after.spent)


def _next_renewal(offer: Offer, now: float) -> float:
    """On a grid, so that the offers of one prefill instance come due together."""
    interval = offer.lease / RENEWALS_PER_LEASE
    return (now // interval + 1) * interval
