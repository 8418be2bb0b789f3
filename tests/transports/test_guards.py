"""Bad arguments, missing libraries, and peers that send what they should not."""

import json
import os
import socket
import struct
import sys
from contextlib import suppress

import pytest

from eeexec import ExecError
from eeexec.kv import Cache, Receiver, Sender
from eeplan import PlanError, _wire, serialize
from eeplan._wire import MAX_BYTES, VERSION, Wire
from eeplan.kv.exchange._protocol import Bye, Hello
from tests.transports.harness import GQA, LONG, fails, on_processes, request_on, routes_of

ROUTES = routes_of()


def _frame(body=b"", version=VERSION, length=None):
    return struct.pack("!4sHI", b"EEKV", version, len(body) if length is None else length) + body


def _hello(transport, profile=(), holding=(), **changes):
    cache = Cache.zeros(GQA, ROUTES.decode, 0, 1)
    values = {"model": GQA, "layout": cache.layout, "memory": cache.memory}
    holding = {"rank": 0} | {key: serialize.dumps(value) for key, value in values.items()} | dict(holding)
    fields = {"transport": transport, "model_id": "", "slot_bytes": 4096, "min_piece": 0, "push": True}
    profile = fields | {"holding": holding} | dict(profile)
    return {"kind": "Hello", "profile": profile, "card": "", "staging": 0} | changes


UNFRAMED = [
    (b"GET / HTTP", "does not speak eeplan's protocol"),
    (_frame(b'{"kind": "hello"}', version=1), "format version 1 met version 2; run one eeplan release"),
    (_frame(version=VERSION + 1), f"format version {VERSION + 1} met version {VERSION}"),
    (_frame(length=100_000), "past the limit of 2,048"),
    (_frame(b"{}"), "did not open with a nonce"),
]


def _malformed(transport):
    newer = serialize.dumps(GQA).replace(f'"version": {serialize.VERSION}', '"version": 99')
    return [
        (b"\x80\x04K\x01.", "not JSON"),  # a pickle
        (b"[" * 50_000, "not JSON"),
        ([], "of a known kind"),
        ({"kind": ["Hello"]}, "of a known kind"),
        ({"kind": "Done", "job": 0}, "should not say Done now"),
        ({"kind": "Hello"}, "wrong fields"),
        ({"kind": "Bye", "reason": "x" * 1001}, "wrong fields: reason"),
        (_hello(transport, extra=1), "wrong fields"),
        (_hello(transport, holding={"rank": "0"}), "wrong fields: rank"),
        (_hello(transport, holding={"rank": 1}), "rank=1 is past the limit"),
        (_hello(transport, profile={"slot_bytes": 0}), "slot_bytes=0 is too small"),
        (_hello(transport, profile={"min_piece": -1}), "min_piece=-1 is too small"),
        (_hello(transport, holding={"memory": "{"}), "not JSON"),
        (_hello(transport, holding={"memory": serialize.dumps(GQA)}), "wrong fields: memory"),
        (_hello(transport, holding={"model": newer}), "newer release"),
    ]


def _converse(connection, body, *, sending):
    """Open as an end without a secret does, say `body`, and return what the peer says until it hangs up."""
    wire, heard = Wire(b"", os.urandom(16), sending=sending), []
    wire._sign(body if isinstance(body, bytes) else json.dumps(body).encode())
    connection.settimeout(LONG)
    with suppress(ConnectionError):
        while True:
            connection.sendall(wire.outgoing)
            wire.outgoing.clear()
            if not (data := connection.recv(2**16)):
                break
            heard += wire.feed(data)
    return heard


def _drain(connection):
    with suppress(ConnectionError):
        return b"".join(iter(lambda: connection.recv(2**16), b""))


@on_processes(2)
def test_a_sender_refuses_malformed_hellos_and_serves_on(me):
    me.join(ROUTES)
    for body, words in [] if me.sending else _malformed(me.transport):
        with socket.create_connection(tuple(me.senders[0]), LONG) as connection:
            (bye,) = _converse(connection, body, sending=False)
            assert isinstance(bye, Bye) and words in bye.reason
    for data, _ in [] if me.sending else UNFRAMED:
        with socket.create_connection(tuple(me.senders[0]), LONG) as connection:
            connection.sendall(data)
            assert _drain(connection).startswith(_frame(length=17))  # An older peer reads our version here.
    with socket.create_connection(tuple(me.senders[0]), LONG) as silent:
        silent.sendall(_frame(b"N", length=17))
        me.move("sound", request_on(ROUTES))


@on_processes(2)
def test_a_receiver_refuses_malformed_hellos(me):
    me.take_place(ROUTES)
    cases = _malformed(me.transport)
    if me.sending:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            me.tell("address", listener.getsockname())
            for body, _ in cases:
                with listener.accept()[0] as connection:
                    assert all(isinstance(each, Hello | Bye) for each in _converse(connection, body, sending=True))
            for data, _ in UNFRAMED:
                with listener.accept()[0] as connection:
                    connection.sendall(data)
                    _drain(connection)
        return
    me.open()
    me.senders = [me.hear("address")]
    for _, words in cases + UNFRAMED:
        fails(me.post("a", request_on(ROUTES).bind()), words, rank=0)
    me.verify()


@on_processes(2)
def test_a_message_spoilt_after_the_handshake_fails_one_request(me):
    me.join(ROUTES, push=True)
    request, plain, spoil = request_on(ROUTES), _wire._plain, {}
    _wire._plain = lambda message: plain(message) | spoil.pop(type(message).__name__, {})
    cases = [
        ("Want", {"name": "x" * 2000}, "malformed"),
        ("Want", {"digest": 7}, "wrong fields"),
        ("Want", {"transfer": "[]"}, "has no .format."),
        ("Want", {"transfer": serialize.dumps(GQA)}, "pass a Transfer"),
        ("Ready", {"slot": None}, "wrong fields"),
        ("Ready", {"slot": 8}, "has no slot 8"),
        ("Ready", {"step": 1}, "a pack that the job does not have"),
        ("Ready", {"size": 2**40}, "a pack that the job does not have"),
        *([("Go", {"slot": -1}, "has no slot -1")] if me.transport != "torch" else []),
    ]
    for number, (kind, changes, words) in enumerate(cases):
        if me.sending == (kind == "Ready"):
            spoil[kind] = changes
        me.meet(f"armed {number}")
        handle = me.post(str(number), request.bind(), held=True)
        if not me.sending:
            fails(handle, words, rank=0)
        me.meet(f"failed {number}")
        me.move(f"sound {number}", request)


def _pair():
    """A sender's and a receiver's wire, which have opened."""
    ends = Wire(b"s", os.urandom(16), sending=True), Wire(b"s", os.urandom(16), sending=False)
    for source, target in (ends, ends[::-1], ends):
        assert not list(target.feed(_take(source)))
    return ends


def _take(wire):
    data = bytes(wire.outgoing)
    wire.outgoing.clear()
    return data


@pytest.mark.parametrize("fault", ["altered", "replayed", "reordered", "reflected", "from another connection"])
def test_only_the_next_frame_of_this_connection_is_accepted(fault):
    (sender, receiver), (_, stranger) = _pair(), _pair()
    frames = []
    for wire in (receiver, receiver, sender, stranger):
        wire.send(Bye("so long"))
        frames.append(_take(wire))
    if fault == "replayed":
        assert list(sender.feed(frames[0])) == [Bye("so long")]
    wrong = {"altered": frames[0].replace(b"long", b"lang"), "replayed": frames[0], "reordered": frames[1]}
    wrong |= {"reflected": frames[2], "from another connection": frames[3]}
    with pytest.raises(PlanError, match="does not have our secret"):
        list(sender.feed(wrong[fault]))


def test_a_frame_has_a_limit_after_the_secret_is_shown_too():
    with pytest.raises(PlanError, match="past the limit of 67,108,864"):
        list(_pair()[0].feed(_frame(length=MAX_BYTES + 1)))


@on_processes(2)
def test_a_peer_without_the_secret_can_neither_read_nor_fail_a_request(me):
    me.take_place(ROUTES)
    me.prepare(request := request_on(ROUTES))
    me.open(secret="open sesame")
    me.introduce("first")
    if me.sending:
        hold = me.post("a", None, held=True)
    else:
        me.end.close()
        for secret in (None, "open barley", b"open sesam"):
            with me.open(secret=secret):
                fails(me.post("a", request.bind(), held=True), "give both ends the same secret", rank=0)
                me.post("a", request.bind(), held=True).cancel()
        me.verify()
    me.meet("refused")
    if me.sending:
        assert not hold.done() and me.end.stats.failures == {}
        fails(me.post("b", request.bind(), timeout=0.05), "failed to shake hands: .*(secret|closed)")
    me.meet("looked")
    if me.sending:
        hold.wait()
    else:
        me.open(secret=b"open sesame")
        me.post("a", request.bind(), held=True).wait()
        me.verify(request)


@pytest.mark.parametrize("end", [Sender, Receiver])
@pytest.mark.parametrize(
    ("transport", "module", "command"),
    [("mooncake", "mooncake.engine", "pip install mooncake-transfer-engine"), ("nixl", "nixl", "pip install nixl")],
)
def test_a_missing_library_gives_the_install_command(monkeypatch, end, transport, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ExecError, match=command):
        end(Cache.zeros(GQA, ROUTES.prefill, 0, 1), transport=transport)


@pytest.mark.parametrize(
    ("end", "options", "words"),
    [
        (Sender, {"cache": {}}, "pass a Cache"),
        (Sender, {"transport": "gloo"}, "one of: torch, mooncake, nixl"),
        (Sender, {"host": "0.0.0.0"}, "not one host"),
        (Sender, {"port": 70_000}, "65,535 or less"),
        (Sender, {"timeout": float("inf")}, "not a deadline"),
        (Sender, {"staging_bytes": 100}, "use 512 or more"),
        (Sender, {"secret": ""}, "secret is empty"),
        (Receiver, {"secret": 1234}, "secret is empty or not text"),
        (Receiver, {"idle_timeout": 0}, "not a deadline"),
        (Receiver, {"model_id": 7}, "pass a str"),
        (Receiver, {"push": "yes"}, "pass a bool"),
        (Receiver, {"min_piece": -1}, "use 0 or more"),
    ],
)
def test_bad_options(end, options, words):
    with pytest.raises(PlanError, match=words):
        end(**{"cache": Cache.zeros(GQA, ROUTES.prefill, 0, 1)} | options)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ExecError, match="use a free port"):
        Sender(Cache.zeros(GQA, ROUTES.prefill, 0, 1), port=taken.getsockname()[1])


@on_processes(2, transports=["torch"])
def test_bad_requests_are_refused_before_anything_is_posted(me):
    me.join(ROUTES)
    request = request_on(ROUTES)
    outside = request.bind(src_blocks=range(20, 25), dst_blocks=range(20, 25))
    for name, transfer, options, words in [
        (7, request.bind(), {}, "cannot name a request"),
        ("", request.bind(), {}, "cannot name a request"),
        ("a", ROUTES, {}, "pass a Transfer"),
        ("a", request.bind(), {"timeout": 0}, "not a deadline"),
        ("a", outside, {}, "names block 24, but rank 0 has 24"),
        ("a", request_on(routes_of(2, 2)).bind(), {}, r"\.tp=2, but the cache has 1"),
    ]:
        with pytest.raises(PlanError, match=words):
            me.post(name, transfer, **options)
    for senders in [] if me.sending else [[], None, "host:80", me.senders[0], [("", 80)], [("host", "80")]]:
        with pytest.raises(PlanError, match="senders"):
            me.end.receive("a", request.bind(), senders)
    me.post(f"alone {me.process}", request.bind())
    with pytest.raises(PlanError, match="already in progress"):
        me.post(f"alone {me.process}", request.bind())
    me.move("a", request)
