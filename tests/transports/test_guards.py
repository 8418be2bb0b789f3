"""Bad arguments, missing libraries, and peers that send what they should not."""

import json
import socket
import struct
import sys

import pytest

from eeexec import ExecError
from eeexec.kv import Cache, Receiver, Sender
from eeexec.kv._wire import MAX_BYTES, VERSION, Farewell, Wire
from eeplan import PlanError, serialize
from tests.transports.harness import GQA, LONG, fails, on_processes, request_on, routes_of

ROUTES = routes_of()


def _frame(body, version=VERSION, length=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return struct.pack("!4sHI", b"EEKV", version, len(body) if length is None else length) + body


def _hello(transport, **changes):
    cache = Cache.zeros(GQA, ROUTES.decode, 0, 1)
    values = {"model": GQA, "layout": cache.layout, "memory": cache.memory}
    fields = {"transport": transport, "model_id": "", "card": "", "rank": 0, "pack_bytes": 4096, "min_piece": 0}
    return {"kind": "hello", "push": True, **fields, **{k: serialize.dumps(v) for k, v in values.items()}} | changes


def _malformed(transport):
    newer = serialize.dumps(GQA).replace('"version": 1', '"version": 2')
    return [
        (b"GET / HTTP", "does not speak eeplan's protocol"),
        (_frame(b"", version=VERSION + 1), f"format version {VERSION + 1} met version {VERSION}"),
        (_frame(b"", length=MAX_BYTES + 1), "past the limit"),
        (_frame(b"\x80\x04K\x01."), "not JSON"),  # a pickle
        (_frame(b"[" * 50_000), "not JSON"),
        (_frame([]), "not the expected hello"),
        (_frame({"kind": ["hello"]}), "not the expected hello"),
        (_frame({"kind": "landed"}), "not the expected hello"),
        (_frame({"kind": "hello"}), "wrong fields"),
        (_frame({"kind": "bye", "reason": "x" * 1001}), "past the limit"),
        (_frame(_hello(transport, extra=1)), "wrong fields"),
        (_frame(_hello(transport, rank="0")), "wrong fields"),
        (_frame(_hello(transport, rank=1)), "rank=1 is past the limit"),
        (_frame(_hello(transport, pack_bytes=0)), "pack_bytes=0 is too small"),
        (_frame(_hello(transport, min_piece=-1)), "min_piece=-1 is too small"),
        (_frame(_hello(transport, memory="{")), "not JSON"),
        (_frame(_hello(transport, memory=serialize.dumps(GQA))), "pass a Memory"),
        (_frame(_hello(transport, model=newer)), "newer release"),
    ]


@on_processes(2)
def test_a_sender_refuses_malformed_hellos_and_serves_on(me):
    me.join(ROUTES)
    for data, words in [] if me.sending else _malformed(me.transport):
        with socket.create_connection(tuple(me.senders[0]), LONG) as connection:
            connection.sendall(data)
            with pytest.raises(Farewell, match=words):
                Wire(connection, LONG).receive()
    with socket.create_connection(tuple(me.senders[0]), LONG) as silent:
        silent.sendall(_frame(b"{", length=100))
        me.move("sound", request_on(ROUTES))


@on_processes(2)
def test_a_receiver_refuses_malformed_hellos(me):
    me.take_place(ROUTES)
    cases = _malformed(me.transport)
    if me.sending:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            me.tell("address", listener.getsockname())
            for data, _ in cases:
                with listener.accept()[0] as connection:
                    Wire(connection, LONG).receive("hello")
                    connection.sendall(data)
        return
    me.open()
    me.senders = [me.hear("address")]
    for _, words in cases:
        fails(me.post("a", request_on(ROUTES).bind()), words, rank=0)
    me.verify()


@on_processes(2)
def test_a_message_spoilt_after_the_handshake_fails_one_request(me):
    me.join(ROUTES, push=True)
    request, send, spoil = request_on(ROUTES), Wire.send, {}
    Wire.send = lambda wire, kind, **fields: send(wire, kind, **fields | spoil.pop(kind, {}))
    for number, (kind, changes, words) in enumerate(
        [
            ("want", {"name": "x" * 2000}, "malformed"),
            ("want", {"digest": 7}, "wrong fields"),
            ("want", {"transfer": "[]"}, "has no .format."),
            ("want", {"transfer": serialize.dumps(GQA)}, "pass a Transfer"),
            ("go", {"job": -1}, "for another job"),
            ("ready", {"slot": None}, "wrong fields"),
        ]
    ):
        if me.sending == (kind == "ready"):
            spoil[kind] = changes
        me.meet(f"armed {number}")
        handle = me.post(str(number), request.bind(), held=True)
        if not me.sending:
            fails(handle, f"{words}|Connection|connection", rank=0)
        me.meet(f"failed {number}")
        me.move(f"sound {number}", request)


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
