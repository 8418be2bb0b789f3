"""The rooms of all ranks of a request, with their messages delivered in any order that connections allow."""

import random
from collections import Counter, defaultdict, deque

import attrs
import numpy as np
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.kv.rooms import _messages
from eeplan.kv.rooms._decode import DecodeRoom
from eeplan.kv.rooms._effects import Cancel, Failure, Receive, Send, Status, Tell, WriteAux
from eeplan.kv.rooms._messages import Abort, Open, Prompt
from eeplan.kv.rooms._pair import Instance
from eeplan.kv.rooms._prefill import PrefillRoom


def instance(heads=4, *, tp=1, pp=1, page=4, weights="a"):
    model = Model(3, [CacheGroup("attention", range(3), heads, [Part("key", 8)])])
    layout = Layout(tp=tp, pp=pp, block_size=page, convention="sglang")
    return Instance(model=model, layout=layout, terms={"weights": weights})


def prompt(length, token=1):
    return Prompt.of([token] * length, first_placeholder=1000)


class Request:
    """Each pipeline stage has its own pages."""

    def __init__(self, prefill, decode, length, *, cached=0, number=7, seed=0):
        self.rng = random.Random(seed)
        self.length, self.cached = length, cached
        self.rooms = {}
        self.tables = {}
        for side, each in (("prefill", prefill), ("decode", decode)):
            tables = [np.array(self.rng.sample(range(1, 500), 200), np.int32) for _ in range(each.layout.pp)]
            for rank in range(each.layout.ranks):
                shared = {"number": number, "instance": each, "rank": rank}
                room = PrefillRoom(port=rank + 1, **shared)
                if side == "decode":
                    room = DecodeRoom(ticket="t", prompt=prompt(length), **shared)
                self.rooms[kv.Endpoint(side, rank)] = room
                self.tables[kv.Endpoint(side, rank)] = tables[rank // each.layout.tp]
        self.prefills = tuple(peer for peer in self.rooms if peer.host == "prefill")
        self.decodes = tuple(peer for peer in self.rooms if peer.host == "decode")
        self.wires = defaultdict(deque)
        self.effects = defaultdict(list)

    def event(self, who, name, *arguments):
        self.rooms[who], effects = getattr(self.rooms[who], name)(*arguments)
        for effect in effects:
            if isinstance(effect, Tell):
                self.wires[who, effect.peer].append(_messages.dumps(effect.message))
            else:
                self.effects[type(effect)].append((who, effect))

    def deliver(self):
        while busy := [ends for ends, wire in self.wires.items() if wire]:
            source, target = self.rng.choice(busy)
            message = _messages.loads(self.wires[source, target].popleft())
            if target.host == "decode":
                self.event(target, "heard", source, message)
            elif isinstance(message, Open):
                self.event(target, "opened", source, message)
            else:
                self.event(target, "aborted", message)

    def pages(self, who, tokens):
        size = self.rooms[who].instance.layout.block_size
        return self.tables[who][tokens.start // size : -(-tokens.stop // size)].tobytes()

    def arrive(self, token=1):
        for who in self.prefills:
            self.event(who, "arrived", prompt(self.length, token))

    def open(self):
        for who in self.decodes:
            self.event(who, "found", self.rooms[self.prefills[0]].instance.description, self.prefills)
            self.event(who, "allocated", self.cached, self.pages(who, range(self.cached, self.length)))
        self.deliver()

    def compute(self, tokens):
        for who in self.prefills:
            self.event(who, "computed", len(tokens), self.pages(who, tokens), bytes([who.port]))

    def statuses(self):
        return {room.status for room in self.rooms.values()}

    def reasons(self):
        return {room.failure.reason for room in self.rooms.values() if room.failure}


def _slot(request, who, token):
    size = request.rooms[who].instance.layout.block_size
    return int(request.tables[who][token // size]) * size + token % size


@pytest.mark.parametrize("seed", range(60))
def test_every_cell_that_decode_lacks_arrives_once_from_its_own_slot(seed):
    rng = random.Random(seed)
    heads = rng.choice([1, 2, 4])
    prefill, decode = (
        instance(heads, tp=rng.choice([1, 2, 4, 8]), pp=rng.choice([1, 2, 3]), page=rng.choice([1, 3, 4, 16]))
        for _ in range(2)
    )
    page, decode_page = prefill.layout.block_size, decode.layout.block_size
    length = rng.randint(1, 60)
    cached = rng.choice([0, rng.randint(0, length), length]) // decode_page * decode_page
    request = Request(prefill, decode, length, cached=cached, number=seed + 1, seed=seed)
    for step in rng.sample([request.arrive, request.open], 2):
        step()
    assert {request.rooms[who].status for who in request.prefills} == {Status.WAITING}
    (start,) = {request.rooms[who].first_token for who in request.prefills}
    assert start % page == 0 and cached - page < start <= cached
    for stop in [*range(start + 2 * page, length, 2 * page), length]:
        assert Status.SUCCESS not in request.statuses()
        request.compute(range(start, stop))
        start = stop
        if rng.random() < 0.5:
            request.deliver()
    request.deliver()

    if page == decode_page and cached < length:  # The last page moves whole.
        length += -length % page
    sends = {(who.port, send.name): send.transfer for who, send in request.effects[Send]}
    arrived = Counter()
    unread = {(rank, name, leg.dst) for (rank, name), transfer in sends.items() for leg in transfer.sends(rank)}
    for who, (name, transfer, senders) in request.effects[Receive]:
        for leg in transfer.receives(who.port):
            assert sends[leg.src, name] == transfer
            assert senders[leg.src] == ("prefill", leg.src + 1)
            unread.remove((leg.src, name, who.port))
            token_at = {_slot(request, request.prefills[leg.src], token): token for token in range(length)}
            for source, target, count in zip(leg.src_slots, leg.dst_slots, leg.lengths, strict=True):
                for offset in range(count):
                    token = token_at[source + offset]
                    assert target + offset == _slot(request, who, token)
                    arrived.update((who.port, layer, head, token) for layer in leg.layers for head in leg.heads)
    shards = enumerate(decode.layout.shards(decode.model)["attention"])
    tokens = range(cached, length)
    assert not unread
    assert arrived == {
        (r, n, h, t): 1 for r, shard in shards for n in shard.layers for h in shard.heads for t in tokens
    }

    rows = {who.port: effect.row[0] for who, effect in request.effects[WriteAux]}
    assert len(rows) == len(request.effects[WriteAux]) == decode.layout.ranks
    assert min(rows.values()) == rows[0] == prefill.layout.ranks - prefill.layout.tp
    for who, _ in request.effects[Send] + request.effects[Receive]:
        assert request.rooms[who].status is Status.TRANSFERRING
        request.event(who, "moved")
    assert request.statuses() == {Status.SUCCESS}


def test_servers_that_differ_in_a_term_fail_on_both_sides():
    request = Request(instance(weights="a"), instance(tp=2, weights="b"), 10)
    request.arrive()
    request.open()
    assert request.statuses() == {Status.FAILED}
    assert request.reasons() == {
        "the two servers differ in their weights: prefill has a and decode has b; start both with the same"
    }


def test_another_prompt_fails_but_another_hash_of_an_image_does_not():
    assert Prompt.of([5, 1234], first_placeholder=1000) == Prompt.of([5, 4321], first_placeholder=1000)
    request = Request(instance(), instance(tp=2), 10)
    request.open()
    request.arrive(token=2)
    request.deliver()
    assert request.statuses() == {Status.FAILED}
    assert "different prompts" in request.reasons().pop()


def test_room_0_is_refused_because_sglang_would_wait_for_ever():
    request = Request(instance(), instance(), 10, number=0)
    request.open()
    assert "bootstrap_room=0" in request.reasons().pop()


def test_a_second_request_in_a_room_is_turned_away_and_cannot_end_the_first():
    request = Request(instance(), instance(), 10)
    request.arrive()
    request.open()
    room = request.rooms[request.prefills[0]]
    stranger = kv.Endpoint("stranger", 1)
    after, (answer,) = room.opened(stranger, attrs.evolve(room.openers[0].message, ticket="other"))
    assert (after, answer.peer, answer.message.ticket) == (room, stranger, "other")
    assert room.aborted(answer.message) == (room, ())


def test_nothing_is_written_after_a_failure():
    request = Request(instance(), instance(), 10)
    request.arrive()
    request.open()
    request.compute(range(10))
    request.event(request.decodes[0], "failed", Failure("the client left", requested=True))
    request.deliver()
    assert not request.effects[Receive] and not request.effects[WriteAux]
    assert {who for who, _ in request.effects[Cancel]} == set(request.rooms)
    assert {room.failure for room in request.rooms.values()} == {Failure("the client left", requested=True)}


def test_only_a_clients_abort_undoes_decodes_success():
    request = Request(instance(), instance(), 8, cached=8)
    request.arrive()
    request.open()
    request.compute(range(8, 8))
    request.deliver()
    room = request.rooms[request.decodes[0]]
    assert room.lost(request.prefills[0], "it died")[0].status is Status.SUCCESS
    assert room.failed(Failure("the client left", requested=True))[0].status is Status.FAILED


def test_a_stage_whose_ranks_disagree_on_their_pages_fails():
    request = Request(instance(tp=2), instance(), 10)
    request.arrive()
    request.open()
    request.tables[request.prefills[1]] = request.tables[request.prefills[1]][::-1]
    request.compute(range(10))
    request.deliver()
    assert request.reasons() == {"prefill ranks [0, 1] disagree on the chunk from token 0"}


@pytest.mark.parametrize("description", ["", "[]", '{"version": 1}', '{"version": 2}', None])
def test_an_unknown_description_fails_the_request(description):
    request = Request(instance(), instance(), 10)
    request.event(request.decodes[0], "found", description, request.prefills)
    assert "eeplan" in request.reasons().pop()


ABORT = _messages.dumps(Abort(room=1, ticket="t", reason="", requested=False))


@pytest.mark.parametrize("line", [b"GET / HTTP/1.1", b"[]", b'{"kind": "Abort"}', ABORT.replace(b"1", b'"1"'), b"\xff"])
def test_a_line_that_is_no_message_is_refused(line):
    with pytest.raises(PlanError, match="not one of eeplan's"):
        _messages.loads(line)
