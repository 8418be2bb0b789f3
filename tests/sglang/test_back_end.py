"""The back end driven as SGLang's schedulers drive it, over real sockets and a real exchange."""

import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from eeexec.errors import ExecError
from eeexec.frameworks import TESTED_WITH
from tests.sglang import wheel
from tests.sglang.ranks import Rank, Registry
from tests.sglang.servers import until

FAILED, BOOTSTRAPPING, WAITING, TRANSFERRING, SUCCESS = range(5)


@pytest.fixture(scope="module")
def ours():
    with wheel.importable(TESTED_WITH["sglang"][-1]):
        from eeexec.frameworks.sglang._kv._channel import Channel
        from eeexec.frameworks.sglang._kv._decode import DecodeManager, DecodeReceiver
        from eeexec.frameworks.sglang._kv._prefill import PrefillManager, PrefillSender
        from eeexec.frameworks.sglang._kv._server import TRANSPORTS

        TRANSPORTS["mooncake"] = "torch"  # Mooncake listens on every interface.
        yield SimpleNamespace(
            prefill=PrefillManager, decode=DecodeManager, sender=PrefillSender, receiver=DecodeReceiver, channel=Channel
        )


class Servers:
    def __init__(self, ours, stack):
        self.ours, self.stack = ours, stack
        self.registry = stack.enter_context(Registry())
        stack.callback(self.registry.shutdown)

    def start(self, role, prepared=None, **options):
        rank = (prepared or Rank(self.registry, **options)).start(getattr(self.ours, role))
        self.stack.callback(rank.manager.teardown)
        return rank

    def sender(self, rank, room=1, length=10):
        sender = self.ours.sender(rank.manager, self.registry.address, room)
        sender.start(SimpleNamespace(rid="p", origin_input_ids=range(length)))
        return sender

    def receiver(self, rank, room=1, length=10):
        receiver = self.ours.receiver(rank.manager, self.registry.address, room)
        receiver.start(SimpleNamespace(rid="d", origin_input_ids=range(length), output_ids=[]))
        until(lambda: rank.manager.try_ensure_parallel_info(self.registry.address), 10)
        receiver.init(0)
        return receiver

    def opened(self, prefill, decode, room=1):
        """A sender and a receiver that have met, for 10 tokens in pages of 4."""
        sender, receiver = self.sender(prefill, room), self.receiver(decode, room)
        receiver.send_metadata([5, 6, 7], 0)
        reach(WAITING, sender)
        return sender, receiver


@pytest.fixture
def servers(ours, monkeypatch):
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    with ExitStack() as stack:
        yield Servers(ours, stack)


def reach(poll, *ends):
    until(lambda: all(end.poll() == poll for end in ends), 20)


def reason(end):
    reach(FAILED, end)
    with pytest.raises(Exception, match="KVTransferError") as raised:
        end.failure_exception()
    return raised.value.failure_reason


@pytest.mark.parametrize("mla", [False, True])
def test_chunks_cross_unequal_pages_and_ranks_and_spare_decodes_prefix(servers, mla):
    prefills = [servers.start("prefill", tp=2, rank=rank, page=8, mla=mla) for rank in range(2)]
    decode = servers.start("decode", page=3, mla=mla)
    if mla:
        prefills[1].cells.copy_(prefills[0].cells)
    before = decode.cells.clone()
    sources, targets = [9, 2, 30, 4], [1, 2, 3, 40, 7, 20, 21, 5, 9, 60]
    senders = [servers.sender(rank, length=29) for rank in prefills]
    receiver = servers.receiver(decode, length=29)
    assert [end.poll() for end in (*senders, receiver)] == [BOOTSTRAPPING, BOOTSTRAPPING, WAITING]
    receiver.send_metadata(targets[4:], 2, [], decode_prefix_len=12)
    reach(WAITING, *senders)
    for sender in senders:
        assert sender.pop_decode_prefix_len() == 8
        sender.init(3, 1)
        sender.send(sources[1:3], None, num_kv_tokens=16)
    assert receiver.poll() == TRANSFERRING
    for sender in senders:
        sender.send(sources[3:], [], num_kv_tokens=5)
    reach(SUCCESS, receiver, *senders)

    expected = torch.cat([rank.at(sources, range(12, 29)) for rank in prefills[: 1 if mla else 2]], dim=3)
    assert torch.equal(decode.at(targets, range(12, 29)), expected)
    assert (decode.cells != before).any(dim=(0, 1, 3, 4)).sum() == 17
    assert all(torch.equal(got[2], sent[1]) for got, sent in zip(decode.aux, prefills[0].aux, strict=True))
    assert sum(sender.get_transfer_metric().transfer_total_bytes for sender in senders) == expected.nbytes
    for end in (receiver, *senders):
        end.clear()
    assert not decode.manager.requests and not any(rank.manager.requests or rank.manager._rooms for rank in prefills)


def test_a_room_serves_again_before_prefill_has_cleared_it_and_after_a_sleep(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    for _ in range(2):
        sender, receiver = servers.opened(prefill, decode)
        prefill.cells.uniform_()
        sender.send([1, 2, 3], [], num_kv_tokens=10)
        reach(SUCCESS, receiver, sender)
        assert torch.equal(decode.at([5, 6, 7], range(10)), prefill.at([1, 2, 3], range(10)))
        receiver.clear()
        for rank in (prefill, decode):
            rank.manager.deregister_buffer_to_engine()
            rank.manager.register_buffer_to_engine()


def test_an_abort_reaches_the_other_side_whenever_that_comes(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    servers.receiver(decode, room=1).abort()
    late = servers.sender(prefill, room=1)
    assert reason(late) == "Aborted by AbortReq." and late.failed_by_requested_abort()

    early = servers.sender(prefill, room=2)
    early.abort()
    early.clear()
    receiver = servers.receiver(decode, room=2)
    receiver.send_metadata([5, 6, 7], 0)
    assert reason(receiver) == "Aborted by AbortReq."

    sender, receiver = servers.opened(prefill, decode, room=3)
    sender.send([1], None, num_kv_tokens=4)
    receiver.abort()
    reach(FAILED, sender)
    sender.clear()
    assert prefill.manager.exchange.stats.in_progress == 0


def test_a_second_request_in_a_room_fails_alone(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    sender, receiver = servers.opened(prefill, decode)
    assert "give each request its own" in reason(servers.sender(prefill))
    assert "give each request its own" in reason(servers.receiver(decode))
    sender.send([1, 2, 3], [], num_kv_tokens=10)
    reach(SUCCESS, receiver, sender)


def test_a_lost_peer_fails_its_requests_and_is_looked_up_anew(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    _, receiver = servers.opened(prefill, decode)
    prefill.manager.teardown()
    assert "prefill rank 0 at 127.0.0.1 is lost" in reason(receiver)
    sender, _ = servers.opened(servers.start("prefill", page=8), decode, room=2)
    decode.manager.teardown()
    assert "decode at 127.0.0.1 is lost" in reason(sender)


def test_a_silent_prefill_is_lost_and_an_idle_one_is_not(servers, monkeypatch):
    monkeypatch.setitem(servers.ours.channel.start.__globals__, "SILENCE_SECONDS", 1.5)
    prefill, decode = servers.start("prefill"), servers.start("decode")
    _, idle = servers.opened(prefill, decode)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        servers.registry.entries[0]["rank_port"] = frozen.getsockname()[1]
        receiver = servers.receiver(servers.start("decode"))
        receiver.send_metadata([5, 6, 7], 0)
        assert "silent for 1.5 s" in reason(receiver)
    assert idle.poll() == TRANSFERRING


def test_each_side_gives_up_at_sglangs_deadline_and_forgets_the_room(servers, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", "1")
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "1")
    prefill, decode = servers.start("prefill"), servers.start("decode")
    sender, receiver = servers.sender(prefill, room=1), servers.receiver(decode, room=2)
    receiver.send_metadata([5, 6, 7], 0)
    assert reason(sender) == "no decode server asked for it within 1 s"
    assert reason(receiver) == "its cache did not arrive within 1 s"
    until(lambda: not prefill.manager._rooms, 10)


def test_a_failed_requests_pages_are_kept_while_a_write_may_land(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    _, receiver = servers.opened(prefill, decode)
    handle = SimpleNamespace(done=lambda: True, cancel=list, error=ExecError("lost"), quarantined={"attention": {5}})
    receiver.room.handles.append(handle)
    assert reason(receiver) == "lost"
    assert receiver.abort_notified and not decode.manager.is_abort_release_safe(1, 0)
    assert decode.queue.transfer_queue.deferred_kv_release_timeout == float("inf")
    handle.quarantined = {}
    assert decode.manager.is_abort_release_safe(1, 0)


def test_an_aux_row_that_cannot_be_written_is_no_success(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    sender, receiver = servers.sender(prefill, length=8), servers.receiver(decode, length=8)
    receiver.send_metadata([], 0, [], decode_prefix_len=8)
    reach(WAITING, sender)
    prefill.manager.aux.read = lambda index: b"short"
    sender.send([], [], num_kv_tokens=0)
    assert "an aux row of 5 bytes" in reason(receiver)


def test_a_strangers_bytes_end_only_its_connection(servers):
    prefill, decode = servers.start("prefill"), servers.start("decode")
    sender, receiver = servers.opened(prefill, decode)
    with socket.create_connection(("127.0.0.1", servers.registry.entries[0]["rank_port"]), 10) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stranger.recv(1) == b""
    sender.send([1, 2, 3], [], num_kv_tokens=10)
    reach(SUCCESS, receiver, sender)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda rank: setattr(rank.pool, "dtype", torch.float8_e5m2), "cache type"),
        (lambda rank: setattr(rank.settings, "json_model_override_args", '{"rope_theta": 5}'), "--json-model"),
        (lambda rank: rank.kv_args.aux_item_lens.reverse(), "aux rows"),
    ],
)
def test_servers_that_differ_are_refused_on_both_sides(servers, change, name):
    other = Rank(servers.registry)
    change(other)
    sender = servers.sender(servers.start("prefill", other))
    assert f"differ in their {name}" in reason(servers.receiver(servers.start("decode")))
    assert f"differ in their {name}" in reason(sender)


def test_weights_are_known_by_their_content_or_by_a_given_name(servers, tmp_path, monkeypatch):
    def start(role, folder, content=None):
        if content:
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "pytorch_model.bin").write_bytes(content)
        rank = Rank(servers.registry)
        vars(rank.settings).update(load_format="auto", model_path=str(tmp_path / folder), revision=None)
        return servers.start(role, rank)

    start("prefill", "a", b"one")
    assert servers.receiver(start("decode", "b", b"one")).poll() == WAITING
    assert "differ in their weights" in reason(servers.receiver(start("decode", "c", b"two")))
    with pytest.raises(ExecError, match="EEPLAN_WEIGHTS_ID"):
        start("decode", ".")
    monkeypatch.setenv("EEPLAN_WEIGHTS_ID", "mine")
    start("prefill", "a")
    assert servers.receiver(start("decode", "c")).poll() == WAITING


@pytest.mark.parametrize(
    ("where", "field", "value", "name"),
    [
        ("settings", "disaggregation_transfer_backend", "mori", "the mori engine"),
        ("settings", "attn_dcp_size", 2, "--dcp-size"),
        ("settings", "disaggregation_decode_allocation_policy", "prefill_complete", "allocation-policy"),
        ("queue", "draft_token_to_kv_pool", object(), "a draft model's cache"),
        ("kv_args", "kv_item_lens", [128] * 4, "pages buffers of 128 bytes to a page"),
        ("pool", "kv_cache_layout", "vectorized_5d", "the cache layout vectorized_5d"),
    ],
)
def test_what_it_cannot_carry_is_refused_at_start_up(servers, where, field, value, name):
    rank = Rank(servers.registry)
    setattr(getattr(rank, where), field, value)
    with pytest.raises(ExecError, match=f"does not support .*{name}"):
        servers.start("prefill", rank)


@pytest.mark.parametrize(("table", "offset"), [("dsa", 4), ("swa", 0)], ids=["not read", "read with another table"])
def test_a_buffer_that_sglang_would_send_and_we_would_not_is_refused(servers, table, offset):
    rank = Rank(servers.registry)
    theirs = rank.kv_args
    theirs.state_types = [SimpleNamespace(value=table)]
    theirs.state_data_ptrs = [[address + offset for address in theirs.kv_data_ptrs]]
    theirs.state_data_lens, theirs.state_item_lens = [theirs.kv_data_lens], [theirs.kv_item_lens]
    with pytest.raises(ExecError, match=f"does not support this model's {table} buffers"):
        servers.start("prefill", rank)


def test_kv_heads_that_a_cpu_pads_are_not_taken_for_replicas(servers):
    rank = Rank(servers.registry, tp=4)
    rank.runner.model_config = SimpleNamespace(get_total_num_kv_heads=lambda: 4)
    servers.start("prefill", rank)
    assert "x 4 heads x" in str(servers.registry.entries[0])


def test_an_fp4_latent_is_carried_though_sglang_gives_it_pages_of_twice_their_size(servers):
    rank = Rank(servers.registry, mla=True, dtype=torch.uint8)
    pool = rank.pool
    pool.__class__ = sys.modules[type(pool).__module__].MLATokenToKVPoolFP4
    rows, _, stored = pool.kv_buffer[0].shape
    pool.kv_cache_dim = 2 * stored
    pool.kv_scale_buffer = [torch.zeros(rows, 1, dtype=torch.uint8) for _ in pool.kv_buffer]
    rank.kv_args.kv_item_lens = [pool.kv_cache_dim * pool.page_size] * len(pool.kv_buffer)
    servers.start("prefill", rank)
    assert "latent of 8 uint8 + scale of 1 uint8" in str(servers.registry.entries[0])


def test_a_subclass_of_a_known_pool_is_refused(servers):
    rank = Rank(servers.registry, mla=True)
    rank.pool.__class__ = type("DSATokenToKVPool", (type(rank.pool),), {})
    with pytest.raises(ExecError, match="a cache in a DSATokenToKVPool"):
        servers.start("decode", rank)
