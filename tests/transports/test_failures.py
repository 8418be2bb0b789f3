"""Conformance: whatever goes wrong, a handle ends, names the rank, and tells the truth about its blocks."""

import os
import signal
import socket
import threading
from pathlib import Path

import attrs

from eeplan import CacheGroup, Layout, Part, kv
from eeplan._wire import Wire
from eeplan.kv.exchange._protocol import Ready
from tests.transports.harness import (
    DIRECT,
    GQA,
    ONE_SIDED,
    STAGED,
    before_stages,
    eventually,
    fails,
    on_processes,
    request_on,
    routes_of,
)

SHORT = 3.0  # seconds of silence, for a peer that is meant to be given up on
MODES = {"push-direct": {"push": True, **DIRECT}, "pull-staged": {"push": False, **STAGED}}


def _blocks(request):
    return frozenset(request.dst_blocks["kv"][: -(-request.tokens.stop // 4)])


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@on_processes(2)
def test_the_handshake_refuses_another_model_dtype_or_checkpoint(me):
    half = attrs.evolve(GQA, groups=[CacheGroup("kv", range(2), 2, [Part(n, 8, "float16") for n in ("key", "value")])])
    if me.process == 0:
        me.join(routes_of(), model_id="a")
        me.move("sound", request_on(me.routes))
        return
    for model, model_id, words in [
        (attrs.evolve(GQA, layers=3), "a", "model.layers: prefill has 2 and decode has 3"),
        (half, "a", "dtype: prefill has 'bfloat16' and decode has 'float16'"),
        (GQA, "b", "model_id: prefill has 'a' and decode has 'b'"),
    ]:
        with me.join(routes_of(model=model), model_id=model_id):
            handle = me.post("sound", (request := request_on(me.routes)).bind())
            fails(handle, words, rank=0)
            assert handle.invalid == {"kv": _blocks(request)} and handle.quarantined == {}
            me.verify()
    me.join(routes_of(), model_id="a")
    me.move("sound", request_on(me.routes))


@on_processes(2, transports=ONE_SIDED)
def test_the_handshake_refuses_another_transport(me):
    me.join(routes_of(), transport=me.transport if me.process == 0 else "torch")
    if not me.sending:
        fails(me.post("a", request_on(me.routes).bind()), "disagree on transport", rank=0)
    me.meet("refused")
    if me.sending:  # It cannot know which requests the stranger wanted, but its deadline says what happened.
        fails(me.post("a", request_on(me.routes).bind(), timeout=0.05), "expired.*disagree on transport", rank=0)


@on_processes(2)
def test_sides_that_planned_differently_move_nothing(me):
    me.join(routes_of())
    request = request_on(me.routes)
    other_layout = kv.plan_routes(GQA, Layout(block_size=8), me.routes.decode)
    for name, theirs, held, words in [
        ("tokens", request.bind(tokens=range(17)), False, "planned differently"),
        ("table", request.bind(src_blocks=request.dst_blocks), False, "planned differently"),
        ("layers", request.bind(layers=[0]), False, "planned differently"),
        ("layout", request_on(other_layout).bind(), False, "disagree on prefill.block_size"),
        ("call", request.bind(), True, r"send\(\) pairs with receive\(\)"),
    ]:
        me.prepare(request)
        fails(me.post(name, request.bind()) if me.sending else me.post(name, theirs, held=held), words, rank=0)
        me.verify(*[request] * me.sending)
    handle = me.post("block", request.bind(src_blocks=range(22, 27)), held=True)
    fails(handle, "block 26.* has 24", rank=0)
    me.move("sound", request)


@on_processes(3, transports=["torch"])
def test_senders_in_the_wrong_order_are_noticed(me):
    me.join(routes_of(2, 1))
    if not me.sending:
        me.senders.reverse()
        fails(me.post("a", request_on(me.routes).bind()), "list `senders` in rank order")
        me.verify()
    me.meet("refused")


@on_processes(3, cases=[(mode,) for mode in MODES], may_die=[1])
def test_a_sender_dies_in_the_middle(me, mode):
    """Rank 1 dies at its first copy or its second pack. The survivor's requests go on."""
    routes = kv.plan_routes(GQA, Layout(pcp=2, block_size=4), Layout(block_size=4))
    if me.process == 1:
        packs = iter([False, True])
        before_stages(lambda step: next(packs) and _die())
        me.before_copies(_die)
    me.join(routes, staging_bytes=8 * 256, **MODES[mode])
    me.prepare(request := request_on(routes))
    handle = me.post("a", request.bind())
    if me.sending:
        eventually(handle.done)
    else:
        fails(handle, "'a' failed with prefill rank 1", rank=1)
        assert set(request.dst_blocks["kv"][1:5:2]) <= handle.invalid["kv"] <= _blocks(request)
        eventually(lambda: not handle.quarantined)
        fails(me.post("b", request.bind(tokens=range(4, 8)), timeout=0.3), "'b'", rank=1)
    me.move("only rank 0 has the first block", request_on(routes, range(4), salt=1))


@on_processes(3, cases=[(mode,) for mode in MODES], may_die=[2])
def test_a_receiver_dies_in_the_middle(me, mode):
    if me.process == 2:
        me.before_copies(_die)
    me.join(routes_of(1, 2), **MODES[mode])
    request = request_on(me.routes)
    if me.process == 2:
        feed = Wire.feed
        Wire.feed = lambda *args: (_die() if isinstance(message, Ready) else message for message in feed(*args))
    handle = me.post("a", request.bind())
    if me.sending:
        fails(handle, "'a' failed with decode rank 1", rank=1)
        me.prepare(request := request_on(routes_of(), salt=1))
        me.end.hold("b").wait()
    else:
        eventually(handle.done)
        me.end.close()
        me.join(routes_of(), **MODES[mode])
        me.move("b", request_on(me.routes, salt=1), held=True)


@on_processes(3)
def test_a_peer_that_never_posts_is_named_at_the_deadline(me):
    """Prefill rank 0 delivers its blocks, so only rank 1's are invalid."""
    me.join(kv.plan_routes(GQA, Layout(pcp=2, block_size=4), Layout(block_size=4)))
    me.move("connect", request := request_on(me.routes))
    if me.process == 0:
        handle = me.post("a", request.bind())
        me.tell("offered")
        handle.wait()
        fails(me.post("b", request.bind(), timeout=0.1), "expired after 0.1 s, waiting for decode", rank=0)
        fails(me.post("c", None, held=True, timeout=0.1), "no decode rank fetched it")
    elif not me.sending:
        me.hear("offered")
        fails(handle := me.post("a", request.bind(), timeout=SHORT), "expired after 3 s", rank=1)
        assert handle.invalid == {"kv": set(request.dst_blocks["kv"][1:5:2])} and handle.quarantined == {}
    me.meet("expired")
    if me.process == 1:  # The side that comes second does not wait out a deadline of its own.
        fails(me.post("a", request.bind()), "expired after 3 s", rank=0)
        fails(me.post("a", request.bind()), "to retry, use a new name", rank=0)
    me.move("again", request_on(me.routes, salt=1))


@on_processes(2, transports=["torch"])
def test_a_sender_may_start_after_its_receiver(me):
    me.take_place(routes_of())
    me.prepare(request := request_on(me.routes))
    if me.sending:
        with socket.socket() as reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            me.tell("port", port := reserved.getsockname()[1])
            me.hear("dialling")
            me.open(port=port)
        handle = me.post("b", request.bind())
    else:
        me.open()
        me.senders = [("127.0.0.1", me.hear("port"))]
        handle = me.post("b", request.bind())
        fails(me.post("a", request.bind(), timeout=1), "nothing answers at 127.0.0.1", rank=0)
        fails(me.post("held", request.bind(), held=True), "failed with .* nothing answers", rank=0)
        me.tell("dialling")
    handle.wait()
    me.verify(request)


@on_processes(2)
def test_either_side_may_cancel_before_the_other_posts(me):
    me.join(routes_of())
    me.move("connect", request := request_on(me.routes))
    me.prepare(request)
    for name, cancels in (("by the sender", me.sending), ("by the receiver", not me.sending)):
        if cancels:
            (handle := me.post(name, request.bind())).cancel()
            assert handle.done()
        me.meet(name)
        if not cancels:
            handle = me.post(name, request.bind())
        fails(handle, f"'{name}' was cancelled", rank=None if cancels else 0)
        assert handle.invalid == ({} if me.sending else {"kv": _blocks(request)}) and handle.quarantined == {}
    me.verify(*[request] * me.sending)
    (handle := me.post("sound", request.bind())).wait()
    handle.cancel()
    assert handle.error is None


def _stall_first_copy(me):
    """This process's first copy waits for the cue "resume". The event says that it has."""
    resumed = threading.Event()

    def stall():
        if not resumed.is_set():
            me.tell("stalled")
            me.hear("resume")
            resumed.set()

    me.before_copies(stall)
    return resumed


@on_processes(2, cases=[("direct",), ("staged",)])
def test_a_cancel_quarantines_exactly_the_blocks_that_a_write_may_reach(me, how):
    resumed = _stall_first_copy(me) if me.process == 0 else None
    me.join(routes_of(), push=True, **(DIRECT if how == "direct" else STAGED))
    me.prepare(request := request_on(me.routes))
    handle = me.post("a", request.bind())
    if me.sending:
        assert resumed.wait(100)
        fails(handle, "cancelled", rank=0)
    else:
        me.hear("stalled")
        handle.cancel()
        fails(handle, "cancelled")
        exposed = {"kv": _blocks(request)} if how == "direct" and me.transport != "torch" else {}
        assert handle.invalid == {"kv": _blocks(request)} and handle.quarantined == exposed
        me.verify()
        me.tell("resume")
        eventually(lambda: not handle.quarantined)
    me.post("a fence", request.bind(tokens=range(1))).wait()
    if not me.sending:  # The late write did land, and only where it was said that it might.
        assert me.changed_blocks() == exposed.get("kv", {request.dst_blocks["kv"][0]})


@on_processes(2, transports=ONE_SIDED)
def test_blocks_freed_under_a_read_never_count_as_delivered(me):
    """The sender cancels and reuses its blocks, while the receiver is about to read them."""
    if me.process:
        _stall_first_copy(me)
    me.join(routes_of(), push=False, **DIRECT)
    me.prepare(request := request_on(me.routes))
    handle = me.post("a", request.bind())
    if me.sending:
        me.hear("stalled")
        handle.cancel()
        me.prepare(request_on(me.routes, salt=1))
        me.tell("resume")
        me.hear("failed")
    else:
        eventually(handle.done)
        fails(handle, "cancelled", rank=0)
        assert handle.invalid == {"kv": _blocks(request)}
        eventually(lambda: not handle.quarantined)
        me.tell("failed")


@on_processes(3)
def test_nothing_lands_once_the_quarantine_of_a_silent_sender_is_over(me):
    """Rank 1 is told to write, falls silent, and writes after the receiver has given its blocks out again."""
    resumed = _stall_first_copy(me) if me.process == 1 else None
    routes = kv.plan_routes(GQA, Layout(pcp=2, block_size=4), Layout(block_size=4))
    me.join(routes, push=True, **DIRECT, **({} if me.process < 2 else {"timeout": 2 * SHORT}))
    me.prepare(request := request_on(routes))
    handle = me.post("a", request.bind(), timeout=100)
    if me.process == 1:
        assert resumed.wait(100)
        fails(handle, "decode rank 0", rank=0)
        me.tell("written")
    elif me.sending:
        handle.wait()
    else:
        fails(handle, "prefill rank 1", rank=1)
        assert handle.invalid == {"kv": set(request.dst_blocks["kv"][1:5:2])}
        eventually(lambda: not handle.quarantined)
        me.wipe()
        me.tell("resume")
        me.hear("written")
        me.verify()
    me.move("both senders serve again", request_on(routes, salt=1), timeout=100)


def _in_state(pid, state):
    """Whether all of a process's threads are "stopped" or "zombie". A process that is gone is both."""
    try:
        return all(f"({state})" in (task / "status").read_text() for task in Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return not Path(f"/proc/{pid}").exists()


def _freeze_peer_at_second_copy(me):
    os.environ["MC_TRANSFER_TIMEOUT"] = "5"
    me.tell(f"pid {me.process}", os.getpid())
    peer, copies = me.hear(f"pid {1 - me.process}"), iter([False, True])

    def freeze():
        if next(copies, False):
            os.kill(peer, signal.SIGSTOP)
            eventually(lambda: _in_state(peer, "stopped"))

    me.before_copies(freeze)
    return peer


def _until_threads_end():
    eventually(lambda: not any(thread.name.startswith("eeplan-kv") for thread in threading.enumerate()))


@on_processes(2, transports=ONE_SIDED, may_die=[0])
def test_a_read_from_a_frozen_sender_is_given_up_for_good(me):
    """The read is inside the library when the deadline passes, and is answered after the quarantine."""
    peer = _freeze_peer_at_second_copy(me)
    me.join(routes_of(), push=False, **DIRECT, **({"timeout": 2 * SHORT} if me.process else {}))
    me.move("connect", request := request_on(me.routes), timeout=100)
    me.prepare(request)
    me.meet("prepared")
    handle = me.post("a", request.bind(), timeout=100 if me.sending else SHORT)
    fails(handle, "'a'", rank=0)
    if me.sending:
        _die()  # if UCX has not already ended the process for answering a reader that is gone
    assert handle.quarantined == {"kv": _blocks(request)}
    eventually(lambda: not handle.quarantined)
    os.kill(peer, signal.SIGCONT)
    eventually(lambda: _in_state(peer, "zombie"))
    me.verify()


@on_processes(2, transports=ONE_SIDED)
def test_a_receiver_that_was_frozen_under_a_write_lives_on(me):
    """The sender gives the write up and destroys its library. Only then does the receiver see the bytes."""
    peer = _freeze_peer_at_second_copy(me)
    me.join(routes_of(), push=True, **({} if me.process else {"timeout": 2 * SHORT}))
    me.move("connect", request := request_on(me.routes), timeout=100)
    fails(handle := me.post("a", request.bind(), timeout=100), "'a' failed with", rank=0)
    if me.sending:
        me.end.close()
        _until_threads_end()
        os.kill(peer, signal.SIGCONT)
        me.open()
    eventually(lambda: not handle.quarantined)
    me.introduce("second")
    me.move("b", request_on(me.routes, salt=1))
