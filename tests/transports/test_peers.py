"""Many peers, frozen peers, idle peers and leases, and what the counters say of them."""

import logging
import os
import resource
import signal
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from eeexec import PeerError
from eeexec.kv import Cache, Receiver, Sender, Stats
from eeexec.kv._generation import Generation
from eeplan import CacheGroup, Layout, Model, PlanError, kv
from tests.transports.harness import (
    GQA,
    KEY_VALUE,
    LONG,
    STAGED,
    before_stages,
    eventually,
    fails,
    on_processes,
    request_on,
    routes_of,
)

CROWD = 12  # more than there are slots, and more than there are workers
WIDE = Model(2, [CacheGroup("kv", range(2), CROWD, KEY_VALUE)])


def _ours():
    return sum(thread.name.startswith("eeplan-kv") for thread in threading.enumerate())


def _descriptors():
    return len(os.listdir("/proc/self/fd"))


def _has_offered(sender):
    with sender._driver._lock:
        return any(pack.stage != "packing" for pack in sender._driver.machine.packs.values())


def _plan(prefill, decode):
    return kv.plan_routes(WIDE, Layout(tp=prefill), Layout(tp=decode)).bind(range(64), range(4), range(4))


def _ends(kind, ranks, me, **options):
    caches = [Cache.zeros(WIDE, Layout(tp=ranks), rank, 4) for rank in range(ranks)]
    return [kind(cache, transport=me.transport, timeout=LONG, **options) for cache in caches]


@on_processes(2, cases=[("decode",), ("prefill",)], may_die=[1])
def test_a_frozen_crowd_starves_nobody_and_loses_nothing(me, crowd):
    """Process 1 has a whole instance, and freezes with a pack in flight on each rank and a far deadline."""
    plan = _plan(1, CROWD) if crowd == "decode" else _plan(CROWD, 1)
    if me.process == 1:
        me.tell("pid", os.getpid())
        ends = _ends(Receiver, CROWD, me, **STAGED) if crowd == "decode" else _ends(Sender, CROWD, me)
        me.tell("senders", [end.address for end in ends] if crowd == "prefill" else None)
        senders = me.hear("sender") if crowd == "decode" else None
        for name in ("warm", "frozen"):
            handles = [end.receive(name, plan, senders) if senders else end.send(name, plan) for end in ends]
            if name == "frozen":
                me.tell("posted")
            if (name, crowd) == ("frozen", "prefill"):
                eventually(lambda: all(_has_offered(end) for end in ends))
                me.tell("offered")
            for handle in handles:
                handle.wait()
        me.hear("over")
        os.kill(os.getpid(), signal.SIGKILL)  # Closing so many engines takes long.
    (sender,), (receiver,) = _ends(Sender, 1, me), _ends(Receiver, 1, me, **STAGED)
    me.tell("sender", [sender.address])
    pid, senders = me.hear("pid"), me.hear("senders")
    post = (lambda name: sender.send(name, plan)) if crowd == "decode" else lambda n: receiver.receive(n, plan, senders)
    post("warm").wait()
    me.hear("posted")
    driver = (sender if crowd == "decode" else receiver)._driver
    if crowd == "decode":
        eventually(lambda: len(driver.machine.wants) == CROWD)
        os.kill(pid, signal.SIGSTOP)
        frozen = post("frozen")
    else:
        with driver._lock:  # The senders answer Ready, and freeze before the receiver has read that.
            frozen = post("frozen")
            me.hear("offered")
            os.kill(pid, signal.SIGSTOP)
    try:
        if (me.transport, crowd) != ("torch", "prefill"):  # gloo might have finished some sends by itself.
            eventually(lambda: len(driver.machine.packs) >= 8)
        healthy = sender.send("healthy", _plan(1, 1)), receiver.receive("healthy", _plan(1, 1), [sender.address])
        for handle in healthy:
            handle.wait(LONG / 4)
        assert not frozen.done()
    finally:
        os.kill(pid, signal.SIGCONT)
    frozen.wait()
    me.tell("over")


@on_processes(2, transports=["torch", "nixl"])
def test_threads_do_not_grow_with_peers_and_idle_links_are_evicted(me):
    plan = _plan(1, CROWD)
    if me.process == 1:
        ends, senders = _ends(Receiver, CROWD, me), me.hear("sender")
        for name in ("first", "again"):
            for handle in [end.receive(name, plan, senders) for end in ends]:
                handle.wait()
            me.hear(f"evicted after {name}")
        return
    (sender,) = _ends(Sender, 1, me, idle_timeout=4)
    before = _descriptors()
    me.tell("sender", [sender.address])
    for name in ("first", "again"):
        sender.send(name, plan).wait()
        assert _descriptors() >= before + sender.stats.peers > before
        eventually(lambda: _ours() <= 4)
        kept = CROWD if me.transport == "nixl" else 0  # UCX closes its sockets only when the peer ends.
        eventually(lambda: sender.stats.peers == 0 and _descriptors() <= before + kept + 4)  # noqa: B023
        me.tell(f"evicted after {name}")


@on_processes(2, transports=["torch"])
def test_a_receiver_evicts_too(me):
    me.join(routes_of(), **({"idle_timeout": 0.2} if me.process else {}))
    for cycle in range(3):
        me.move(f"a{cycle}", request_on(me.routes, salt=cycle))
        eventually(lambda: me.end.stats.peers == 0)
        me.meet(f"evicted {cycle}")
    assert me.end.stats.failures == {}


@on_processes(2, cases=[(0,), (10,), (34,)])
def test_with_too_few_descriptors_a_newcomer_is_refused_and_nobody_is_harmed(me, spare):
    me.join(routes_of())
    me.move("before", request := request_on(me.routes))
    if me.sending:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_descriptors() - 1 + spare, limits[1]))
    me.meet("limited")
    if not me.sending:
        newcomer = Receiver(me.cache, transport=me.transport)
        fails(newcomer.receive("refused", request.bind(), me.senders), "too few file descriptors.*ulimit -n", rank=0)
    me.move("meanwhile", request_on(me.routes, salt=1))
    if me.sending:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    me.meet("raised")
    if not me.sending:
        me.end = newcomer
    me.move("after", request_on(me.routes, salt=2))


@on_processes(2, cases=[("push",), ("pull",)])
def test_a_small_request_waits_for_one_pack_of_a_large_one_at_most(me, direction):
    """It is posted while the large one's first pack is being copied."""
    sizes, posted = [], threading.Event()
    is_copier = me.process == (0 if direction == "push" or me.transport == "torch" else 1)
    if is_copier:
        me.before_copies(lambda: (me.tell("copying"), posted.wait(LONG)))
    if me.process == 1:
        before_stages(lambda step: sizes.append(step.size))
    me.join(routes_of(), staging_bytes=8 * 256, push=direction == "push", **STAGED)
    handles = [me.post("large", request_on(me.routes, range(40), part=slice(10)).bind())]
    me.hear("copying")
    handles.append(me.post("small", request_on(me.routes, range(1), part=slice(10, 11)).bind()))
    if me.sending:
        packs = lambda: me.end._driver.machine.packs.values()  # noqa: E731
        eventually(lambda: any(pack.queue.small and pack.stage == "queued" for pack in packs()))
    me.meet("queued")
    posted.set()
    for handle in handles:
        handle.wait()
    assert me.sending or (sizes[1], len(sizes)) == (128, 21)


@pytest.fixture
def pair():
    routes = routes_of()
    with ExitStack() as stack:
        ends = [stack.enter_context(end(Cache.zeros(GQA, routes.prefill, 0, 24))) for end in (Sender, Receiver)]
        yield *ends, request_on(routes)


def test_a_lease_lasts_while_it_is_renewed_and_no_longer(pair):
    sender, receiver, request = pair
    kept, forgotten = sender.hold("kept", lease=3), sender.hold("forgotten", lease=3)
    capped = sender.hold("capped", lease=3, timeout=4)
    while not (forgotten.done() and capped.done()):
        for name in ("kept", "capped"):
            receiver.renew(name, [sender.address])
        time.sleep(0.1)
    fails(forgotten, "no decode rank renewed its lease of 3 s")
    fails(capped, "expired after 4 s")
    fails(receiver.fetch("forgotten", request.bind(), [sender.address]), "renewed its lease", rank=0)
    receiver.fetch("kept", request.bind(), [sender.address]).wait()
    kept.wait()
    assert sender.stats.failures == {"lease": 1, "deadline": 1}


def test_bad_leases(pair):
    sender, receiver, _ = pair
    with pytest.raises(PlanError, match="lease=0 is not a deadline"):
        sender.hold("a", lease=0)
    for senders in (None, "host:80", sender.address, {"first": sender.address}):
        with pytest.raises(PlanError, match="senders"):
            receiver.renew("a", senders)
    assert sender.stats == receiver.stats == Stats()


def test_counters_and_logs(pair, caplog):
    sender, receiver, request = pair
    caplog.set_level(logging.DEBUG, "eeexec.kv")
    holds = [sender.hold(name) for name in ("read", "cancelled", "100%s")]
    assert sender.stats == Stats(in_progress=3, held=3)
    start = time.monotonic()
    receiver.fetch("read", request.bind(), [sender.address]).wait()
    elapsed = time.monotonic() - start
    holds[1].cancel()
    fails(receiver.fetch("cancelled", request.bind(), [sender.address]), "was cancelled", rank=0)
    fails(receiver.receive("100%s", request.bind(), [sender.address]), "pairs with", rank=0)
    eventually(lambda: all(hold.done() for hold in holds))
    size = request.bind().total_bytes
    ours, theirs = receiver.stats, sender.stats
    assert ours == Stats(requests=1, bytes=size, seconds=ours.seconds, failures={"stopped": 2}, peers=1)
    assert (theirs.requests, theirs.bytes, theirs.failures) == (1, size, {"cancelled": 1, "mismatch": 1})
    assert 0 < ours.seconds <= elapsed and (theirs.held, theirs.in_progress) == (0, 0)
    logged = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert ("INFO", "'cancelled' was cancelled") in logged
    assert any(level == "WARNING" and "'100%s' failed with decode rank 0" in text for level, text in logged)
    assert any(level == "DEBUG" and f"'read' moved {size} bytes" in text for level, text in logged)


@pytest.mark.parametrize("side", [Sender, Receiver])
def test_a_pack_that_raises_fails_its_request_alone(pair, monkeypatch, side):
    sender, receiver, request = pair
    with monkeypatch.context() as patch:
        patch.setattr("eeexec.kv._packing.Arenas." + ("gather" if side is Sender else "scatter"), lambda *_: 1 / 0)
        for handle in (sender.send("a", request.bind()), receiver.receive("a", request.bind(), [sender.address])):
            fails(handle, "could not be .*packed: division by zero")
    for handle in (sender.send("b", request.bind()), receiver.receive("b", request.bind(), [sender.address])):
        handle.wait()


@pytest.mark.parametrize("state", ["dialling", "waiting"])
def test_thousands_of_requests_end_together(pair, state):
    """Enough to take every table of the machines past its small form and back."""
    sender, receiver, request = pair
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = unheard.getsockname() if state == "dialling" else sender.address
        handles = [receiver.receive(str(number), request.bind(), [address]) for number in range(3000)]
        if state == "waiting":
            eventually(lambda: len(sender._driver.machine.wants) == 3000)
            for number in range(0, 3000, 10):
                sender.send(str(number), request.bind()).wait()
        receiver.unregister()
    succeeded = 300 if state == "waiting" else 0
    assert all(handle.done() for handle in handles)
    assert (receiver.stats.requests, receiver.stats.failures) == (succeeded, {"asleep": 3000 - succeeded})
    eventually(lambda: not sender._driver.machine.wants)


def test_fetches_that_keep_leave_the_hold_to_a_later_one(pair):
    sender, receiver, request = pair
    doomed = receiver.fetch("a", request.bind(), [sender.address], keep=True)
    doomed.cancel()
    hold = sender.hold("a")
    for fetch in [receiver.fetch("a", request.bind(), [sender.address], keep=True) for _ in range(3)]:
        fetch.wait()
    assert not hold.done()
    receiver.fetch("a", request.bind(tokens=range(0), request=range(0)), [sender.address]).wait()
    hold.wait()
    assert (doomed.cause, hold.cause) == ("cancelled", None)


def test_a_peer_of_another_model_can_decline(pair):
    sender, receiver, _ = pair
    holds = [sender.hold(name, timeout=LONG) for name in "ab"]
    with Receiver(receiver._driver._cache, model_id="another") as stranger:
        for hold in holds:
            stranger.decline(hold.name, [sender.address], "we differ")
            fails(hold, "we differ")
            eventually(lambda: not stranger.stats.peers)


def test_unregister_names_the_ranks_whose_copies_are_stuck(pair, monkeypatch):
    sender, receiver, request = pair
    entered, go_on = threading.Event(), threading.Event()
    move = Generation.move

    def stuck_on_decode(engine, effect):
        if not engine._sending:
            entered.set()
            go_on.wait(LONG)
        move(engine, effect)

    monkeypatch.setattr(Generation, "move", stuck_on_decode)
    sender.hold("a")
    receiver.fetch("a", request.bind(), [sender.address])
    assert entered.wait(LONG)
    try:
        with pytest.raises(PeerError, match=r"prefill ranks \[0\] are still in progress") as raised:
            receiver._driver.unregister(0.1)
    finally:
        go_on.set()
    assert raised.value.rank == 0
