"""The rooms of all ranks of a request, with their messages delivered in any order that connections allow."""

import random
from collections import Counter, defaultdict, deque

import attrs
import numpy as np
import pytest

from eeplan import CacheGroup, Layout, Model, Part, PlanError, kv
from eeplan.kv.rooms import _messages
from eeplan.kv.rooms._decode import DecodeRoom
from eeplan.kv.rooms._effects import Cancel, PostReceive, PostSend, RoomFailure, RoomStatus, Tell, WriteAux
from eeplan.kv.rooms._messages import Abort, Open, PromptDigest
from eeplan.kv.rooms._pair import PAGES, ServerInstance
from eeplan.kv.rooms._prefill import PrefillRoom

KINDS = {PAGES: "full", "swa": "full", "mamba": "state", "ring": "state"}
WINDOW = 10


def instance(heads=4, *, tp=1, pp=1, page=4, weights="a"):
    model = Model(3, [CacheGroup("attention", range(3), heads, [Part("key", 8)])])
    layout = Layout(tp=tp, pp=pp, block_size=page, convention="sglang")
    return ServerInstance(model=model, layout=layout, terms={"weights": weights})


def hybrid(tables, *, tp=1, pp=1, page=4):
    """A layer for each of `tables`. Only "ring" is replicated, and it has an entry only for an odd length."""
    groups = [
        CacheGroup(table, [n], 1 if table == "ring" else 2, [Part("key", 8)], kind=KINDS[table])
        for n, table in enumerate(tables)
    ]
    layout = Layout(tp=tp, pp=pp, block_size=page, convention="sglang")
    others = {table: table for table in tables if table != PAGES}
    return ServerInstance(model=Model(len(groups), groups), layout=layout, terms={}, tables=others)


def prompt(length, token=1):
    return PromptDigest.of([token] * length, first_placeholder=1000)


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

    def states(self, who):
        """As in SGLang, a stage has only the tables of its own layers. A window's pages are 500 past its tokens'."""
        each = self.rooms[who].instance
        start = self.cached if who.host == "decode" else self.rooms[who].first_token
        window = np.frombuffer(self.pages(who, range(max(start, self.length - WINDOW), self.length)), np.int32)
        row = int(self.tables[who][-1])
        tables = {"swa": (window + 500).tolist(), "mamba": [row], "ring": [row] * (self.length % 2), "unused": [1]}
        held = {name for name, shards in each.layout.shards(each.model).items() if shards[who.port].layers}
        return {name: table for name, table in tables.items() if name in held or name == "unused"}

    def arrive(self, token=1):
        for who in self.prefills:
            self.event(who, "arrived", prompt(self.length, token))

    def open(self):
        for who in self.decodes:
            self.event(who, "found", self.rooms[self.prefills[0]].instance.description, self.prefills)
            pages = self.pages(who, range(self.cached, self.length))
            self.event(who, "allocated", self.cached, pages, self.states(who))
        self.deliver()

    def compute(self, tokens):
        for who in self.prefills:
            states = self.states(who) if tokens.stop == self.length else None
            self.event(who, "computed", len(tokens), self.pages(who, tokens), bytes([who.port]), states)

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
    assert {request.rooms[who].status for who in request.prefills} == {RoomStatus.WAITING}
    (start,) = {request.rooms[who].first_token for who in request.prefills}
    assert start % page == 0 and cached - page < start <= cached
    for stop in [*range(start + 2 * page, length, 2 * page), length]:
        assert RoomStatus.SUCCESS not in request.statuses()
        request.compute(range(start, stop))
        start = stop
        if rng.random() < 0.5:
            request.deliver()
    request.deliver()

    if page == decode_page and cached < length:  # The last page moves whole.
        length += -length % page
    sends = {(who.port, send.name): send.transfer for who, send in request.effects[PostSend]}
    arrived = Counter()
    unread = {(rank, name, leg.dst) for (rank, name), transfer in sends.items() for leg in transfer.sends(rank)}
    for who, (name, transfer, senders) in request.effects[PostReceive]:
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
    for who, _ in request.effects[PostSend] + request.effects[PostReceive]:
        assert request.rooms[who].status is RoomStatus.TRANSFERRING
        request.event(who, "moved")
    assert request.statuses() == {RoomStatus.SUCCESS}


def _slots(request, who, group):
    """position -> slot, for what decode must get of a group."""
    size = request.rooms[who].instance.layout.block_size
    if KINDS[group] == "state":
        return dict(enumerate(request.states(who)[group]))
    prefill_page, page = (
        request.rooms[side[0]].instance.layout.block_size for side in (request.prefills, request.decodes)
    )
    start = request.cached if group == PAGES else max(request.cached, (request.length - WINDOW) // page * page)
    stop = request.length + (-request.length % page if page == prefill_page else 0)
    return {token: _slot(request, who, token) + 500 * size * (group == "swa") for token in range(start, stop)}


@pytest.mark.parametrize("seed", range(80))
def test_windows_and_states_arrive_once_with_the_last_chunk(seed):
    rng = random.Random(seed)
    tables = rng.sample(list(KINDS), rng.randint(1, 4))
    page = rng.choice([1, 2, 4])
    prefill, decode = (
        hybrid(tables, tp=rng.choice([1, 2, 4]), pp=rng.randint(1, len(tables)), page=size)
        for size in (page * rng.choice([1, 3]), page)
    )
    length = rng.randint(1, 40)
    cached = rng.choice([0, rng.randint(0, length), length]) // page * page
    request = Request(prefill, decode, length, cached=cached, number=seed + 1, seed=seed)
    request.arrive()
    request.open()
    start = request.rooms[request.prefills[0]].first_token
    for stop in [*range(start + 12, length, 12), length]:
        assert RoomStatus.SUCCESS not in request.statuses()
        assert not any("states" in send.name for _, send in request.effects[PostSend])
        request.compute(range(start, stop))
        request.deliver()
        start = stop

    sends = {(who.port, send.name): send.transfer for who, send in request.effects[PostSend]}
    arrived = Counter()
    for who, (name, transfer, senders) in request.effects[PostReceive]:
        for leg in transfer.receives(who.port):
            assert sends[leg.src, name] == transfer and leg.src in senders
            position_at = {slot: at for at, slot in _slots(request, request.prefills[leg.src], leg.group).items()}
            targets = _slots(request, who, leg.group)
            for source, target, count in zip(leg.src_slots, leg.dst_slots, leg.lengths, strict=True):
                positions = [position_at[source + offset] for offset in range(count)]
                assert [targets[at] for at in positions] == list(range(target, target + count))
                arrived.update((who.port, leg.group, head, at) for head in leg.heads for at in positions)
    assert arrived == {
        (who.port, group, head, position): 1
        for group, shards in decode.layout.shards(decode.model).items()
        for who, shard in zip(request.decodes, shards, strict=True)
        for head in (shard.heads if shard.layers else ())
        for position in _slots(request, who, group)
    }
    for who, _ in request.effects[PostSend] + request.effects[PostReceive]:
        request.event(who, "moved")
    assert request.statuses() == {RoomStatus.SUCCESS}


def test_a_window_needs_pages_on_prefill_that_fill_decodes():
    request = Request(hybrid([PAGES, "swa"], page=2), hybrid([PAGES, "swa"], page=4), 30)
    request.open()
    assert "give prefill a --page-size that is a multiple of decode's" in request.reasons().pop()


@pytest.mark.parametrize(
    ("states", "reason"),
    [
        ({"swa": [1], "mamba": [1]}, "prefill keeps less of its swa cache"),
        ({"swa": [1, 2, 3], "mamba": []}, "prefill keeps less of its mamba cache"),
        ({"swa": [1, 2, 3]}, "prefill gave no table for its mamba cache"),
        ({"swa": [1] * 9, "mamba": [1]}, "a window has 9 pages"),
    ],
)
def test_tables_that_do_not_cover_decodes_fail_on_both_sides(states, reason):
    request = Request(hybrid([PAGES, "swa", "mamba"]), hybrid([PAGES, "swa", "mamba"]), 30)
    request.arrive()
    request.open()
    (who,) = request.prefills
    request.event(who, "computed", 30, request.pages(who, range(30)), b"", states)
    request.deliver()
    assert request.statuses() == {RoomStatus.FAILED} and not request.effects[PostSend]
    assert reason in request.reasons().pop()


def test_servers_that_differ_in_a_term_fail_on_both_sides():
    request = Request(instance(weights="a"), instance(tp=2, weights="b"), 10)
    request.arrive()
    request.open()
    assert request.statuses() == {RoomStatus.FAILED}
    assert request.reasons() == {
        "the two servers differ in their weights: prefill has a and decode has b; start both with the same"
    }


def test_another_prompt_fails_but_another_hash_of_an_image_does_not():
    assert PromptDigest.of([5, 1234], first_placeholder=1000) == PromptDigest.of([5, 4321], first_placeholder=1000)
    request = Request(instance(), instance(tp=2), 10)
    request.open()
    request.arrive(token=2)
    request.deliver()
    assert request.statuses() == {RoomStatus.FAILED}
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
    request.event(request.decodes[0], "failed", RoomFailure("the client left", requested=True))
    request.deliver()
    assert not request.effects[PostReceive] and not request.effects[WriteAux]
    assert {who for who, _ in request.effects[Cancel]} == set(request.rooms)
    assert {room.failure for room in request.rooms.values()} == {RoomFailure("the client left", requested=True)}


def test_only_a_clients_abort_undoes_decodes_success():
    request = Request(instance(), instance(), 8, cached=8)
    request.arrive()
    request.open()
    request.compute(range(8, 8))
    request.deliver()
    room = request.rooms[request.decodes[0]]
    assert room.lost(request.prefills[0], "it died")[0].status is RoomStatus.SUCCESS
    assert room.failed(RoomFailure("the client left", requested=True))[0].status is RoomStatus.FAILED


def test_a_stage_whose_ranks_disagree_on_their_pages_fails():
    request = Request(instance(tp=2), instance(), 10)
    request.arrive()
    request.open()
    request.tables[request.prefills[1]] = request.tables[request.prefills[1]][::-1]
    request.compute(range(10))
    request.deliver()
    assert request.reasons() == {"prefill ranks [0, 1] disagree on the chunk from token 0"}


@pytest.mark.parametrize("description", ["", "[]", '{"version": 1}', '{"version": 2}', '{"version": 3}', None])
def test_an_unknown_description_fails_the_request(description):
    request = Request(instance(), instance(), 10)
    request.event(request.decodes[0], "found", description, request.prefills)
    assert "eeplan" in request.reasons().pop()


ABORT = _messages.dumps(Abort(room=1, ticket="t", reason="", requested=False))


@pytest.mark.parametrize("line", [b"GET / HTTP/1.1", b"[]", b'{"kind": "Abort"}', ABORT.replace(b"1", b'"1"'), b"\xff"])
def test_a_line_that_is_no_message_is_refused(line):
    with pytest.raises(PlanError, match="not one of eeplan's"):
        _messages.loads(line)
