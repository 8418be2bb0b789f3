"""A connector's two schedulers, in any order of arrivals, allocations, aborts and steps."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from eeplan import CacheGroup, Layout, Model, Part
from eeplan._handoff._decode import LINGER_SECONDS, RENEWALS_PER_LEASE, Decode
from eeplan._handoff._instance import GroupTable, Instance
from eeplan._handoff._offer import Offer
from eeplan._handoff._prefill import Prefill
from eeplan._handoff._prompt import Prompt

LEASE, TOKENS, BLOCKS = 6.0, 40, [[1, 2, 3]]
PROMPT, OTHER_PROMPT = Prompt(range(TOKENS)), Prompt(range(1, TOKENS + 1))
ME = Instance(Model(1, [CacheGroup("kv", [0], 1, [Part("cell", 4)])]), Layout(), (GroupTable(0),), (("weights", "a"),))
OFFERS = [
    Offer(name, PROMPT.digest(TOKENS), (), TOKENS, BLOCKS, ME.layout, (("prefill", 1),), (("weights", weights),), LEASE)
    for name, weights in (("0", "a"), ("1", "a"), ("2", "b"))
]
picks = st.integers(0, 5)


def pick(requests, number):
    return sorted(requests)[number % len(requests)]


class DecodeRun(RuleBasedStateMachine):
    """Prefill is modelled only by what it hears of each name."""

    @initialize(caches_prefixes=st.booleans())
    def start(self, caches_prefixes):
        self.decode = Decode(me=ME, tables=1, caches_prefixes=caches_prefixes, sees_all_samples=True)
        self.now, self.arrived = 0.0, 0
        self.queued, self.loading = {}, {}  # each request's offer
        self.ordered = set()  # of the loading ones
        self.heard, self.ended = {}, set()  # by name: when prefill last heard of it; those that it has freed

    @rule(offer=st.sampled_from(OFFERS), is_sample=st.booleans(), prompt=st.sampled_from([PROMPT, OTHER_PROMPT]))
    def arrive(self, offer, is_sample, prompt):
        self.arrived += 1
        request_id = f"r{self.arrived}"
        self.decode, refusal = self.decode.take(request_id, offer, prompt, self.now, is_sample=is_sample)
        assert refusal is not None or (prompt is PROMPT and offer.identity == ME.identity)
        self.heard.setdefault(offer.name, self.now)
        if self.decode.will_fetch(request_id):
            self.queued[request_id] = offer

    @rule(number=picks, cached=st.sampled_from([0, 16, TOKENS]))
    def schedule(self, number, cached):
        if not self.queued:
            return
        request_id = pick(self.queued, number)
        self.decode, count = self.decode.match(request_id, cached)
        if count is None:
            assert self.queued[request_id] in self.loading.values(), "it waits for a fetch that is not there"
            return
        self.decode, _ = self.decode.allocated(request_id, count, BLOCKS, self.now)
        offer = self.queued.pop(request_id)
        if count:
            self.loading[request_id] = offer

    @rule(number=picks)
    def abort(self, number):
        if self.queued or self.loading:
            request_id = pick(self.queued | self.loading, number)
            self.decode = self.decode.finished(request_id, self.now)
            self.queued.pop(request_id, None)

    @rule(number=picks)
    def land(self, number):
        if self.ordered:
            self.ordered.remove(request_id := pick(self.ordered, number))
            self.decode = self.decode.leave(request_id, self.now)
            del self.loading[request_id]

    @rule(seconds=st.sampled_from([0, LINGER_SECONDS, LEASE / RENEWALS_PER_LEASE]))
    def step(self, seconds):
        self.now += seconds
        self.decode, orders = self.decode.step(self.now)
        for notice in orders.notices:
            self.heard[notice.name] = self.now
            if notice.refusal:
                self.ended.add(notice.name)
        for fetch in orders.fetches:
            name = fetch.offer.name
            assert fetch.refusal or (name not in self.ended and fetch.offer.identity == ME.identity)
            self.ordered.add(fetch.request_id)
            self.heard[name] = self.now
            if not fetch.keep:
                self.ended.add(name)
        for offer in orders.releases:
            assert offer.name not in self.ended and offer not in (self.queued | self.loading).values()
            self.ended.add(offer.name)
        for offer in self.queued.values():
            assert offer.name in self.ended or self.now - self.heard[offer.name] <= LEASE / 2, "the lease is neglected"

    def teardown(self):
        if not hasattr(self, "decode"):
            return
        while self.queued:
            self.abort(sorted(self.queued | self.loading).index(min(self.queued)))
        self.step(0)
        while self.ordered:
            self.land(0)
        self.step(LEASE)
        assert self.ended == set(self.heard), "prefill still holds"
        assert not self.decode.is_busy and not self.decode.claims and not self.decode.leases


class PrefillRun(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.prefill, self.arrived = Prefill(), 0
        self.running, self.held = {}, {}  # each request's family

    @rule(family=st.sampled_from("ab"))
    def arrive(self, family):
        self.arrived += 1
        self.running[f"r{self.arrived}"] = family
        self.prefill = self.prefill.arrive(f"r{self.arrived}", family)

    @rule(number=picks, completes=st.booleans())
    def finish(self, number, completes):
        if not self.running:
            return
        request_id = pick(self.running, number)
        family = self.running.pop(request_id)
        assert self.prefill.offers(request_id) == (family not in self.running.values())
        holds = completes and self.prefill.offers(request_id)
        self.prefill = self.prefill.finish(request_id, "name" if holds else None)
        if holds:
            self.held[request_id] = family

    @rule(number=picks)
    def free(self, number):
        if self.held:
            del self.held[request_id := pick(self.held, number)]
            self.prefill = self.prefill.freed(request_id)

    @invariant()
    def a_family_holds_once_and_only_when_it_needs_no_blocks(self):
        standing = [family for request_id, family in self.held.items() if request_id not in self.prefill.withdrawals]
        assert len(standing) == len(set(standing)) and not set(standing) & set(self.running.values())
        assert set(self.prefill.families) == {*self.running, *self.held}


TestDecode = DecodeRun.TestCase
TestPrefill = PrefillRun.TestCase


@pytest.mark.parametrize(
    ("method", "bug"),
    [
        ("_spend", lambda self, name: self),  # An offer is released twice.
        ("finished", lambda self, request_id, now: self),  # An abort keeps its claim.
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, method, bug):
    monkeypatch.setattr(Decode, method, bug)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(DecodeRun, settings=settings(phases=["generate"], report_multiple_bugs=False))
