"""The connector under vLLM's own scheduler, with real senders and receivers. `engine.py` checks every cell."""

import copy
import socket
from contextlib import closing

import pytest

from eeplan import PlanError
from tests.transports import isolated
from tests.vllm import official
from tests.vllm.engine import Engine
from tests.vllm.servers import TO_PREFILL

pytestmark = pytest.mark.interface
PROMPT = list(range(100, 171))
FULL, MLA = ("full",) * 4, ("mla",) * 4
SLIDING, STATE = ("full", "sliding") * 2, ("full", "state") * 2
UNCACHED = {"prefix_caching": False}


def fetching(request):
    return request.status.name == "WAITING_FOR_REMOTE_KVS"


@pytest.mark.parametrize(
    ("kinds", "prefill", "decode"),
    [
        (FULL, {"block_size": 32}, {"block_size": 8}),
        (FULL, {"tp": 2}, {"pp": 3, "block_size": 24}),
        (FULL, {"tp": 3, "heads": 6, "order": "LBHNC"}, {"tp": 2, "heads": 6, "order": "BLNHC"}),
        (FULL, {"pp": 2, "tp": 2, "heads": 2}, {"tp": 4, "heads": 2}),
        (FULL, {"tp": 4, "dcp": 2, "heads": 2}, {"pp": 2, "heads": 2}),
        (MLA, {"tp": 3}, {"tp": 2, "dcp": 2, "interleave": 4, "block_size": 8}),
        (SLIDING, {"tp": 2, "block_size": 8}, {"pp": 2}),
        (STATE, {"tp": 2}, {"tp": 2, "pp": 2, "block_size": 8}),
        (STATE, UNCACHED, {}),
        (("full", "mamba2") * 2, {}, {"tp": 2, "block_size": 32}),
        (("full", "delta") * 2, {"tp": 2}, {"pp": 2}),
        (("mla", "sliding mla") * 2, {"tp": 2}, {"block_size": 8}),
    ],
    ids=str,
)
def test_decode_computes_only_the_last_prompt_token_and_prefill_frees_its_blocks(pair, kinds, prefill, decode):
    prefill, decode = pair(kinds, prefill, decode)
    for prompt in (PROMPT, range(200), range(300, 364), [5, 6]):
        offer = prefill.offer(prompt)
        assert prefill.used
        assert decode.serve(prompt, offer) == 1
        prefill.run()


def test_decode_does_not_wait_for_prefills_next_forward(pair):
    prefill, decode = pair()
    request = prefill.add(PROMPT, TO_PREFILL, 1)
    prefill.run(request.is_finished)
    prefill.ranks[0].connector.bind_connector_metadata(prefill.scheduler.schedule().kv_connector_metadata)
    assert decode.serve(PROMPT, prefill.params[request.request_id]) == 1


def test_a_hybrid_models_last_block_keeps_no_bytes_of_its_past(pair):
    prefill, decode = pair(STATE)
    for rank in decode.ranks:
        rank.memory.fill_(-1)  # Bytes of all ones are NaN in every float type
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == 1


def test_the_toy_notices_a_wrong_cell(pair):
    prefill, decode = pair()
    offer = prefill.offer(PROMPT)
    prefill.ranks[0].tensors["model.layers.2.attn"][offer["remote_block_ids"][0][1], 3, 5, 0] += 1
    with pytest.raises(AssertionError, match=r"layers\.2\.attn, head 3"):
        decode.serve(PROMPT, offer)


@pytest.mark.parametrize(("kinds", "left"), [(FULL, 2), (STATE, 34)])
def test_a_prefix_hit_leaves_its_blocks_unread(pair, kinds, left):
    prefill, decode = pair(kinds, {"block_size": 8})
    decode.serve(PROMPT[:40])
    offer = prefill.offer(PROMPT)
    first = prefill.ranks[0].tensors["model.layers.0.attn"]
    first[offer["remote_block_ids"][prefill.ranks[0].places["model.layers.0.attn"][0]][:4]] = -1
    assert decode.serve(PROMPT, offer) == 1
    prefill.run()
    assert decode.serve(PROMPT[:66]) == left  # Fetched blocks are cached too, but for a state.


def test_a_request_that_needs_nothing_releases_prefill(pair, caplog):
    prefill, decode = pair(FULL, {"tp": 2, "pp": 2}, {"tp": 2})
    assert decode.serve(PROMPT, prefill.offer(PROMPT), logprobs=True) == len(PROMPT)
    prefill.run()
    assert not caplog.records


def test_a_drafters_lookahead_is_left_to_decode(pair):
    prefill, decode = pair(FULL, {"lookahead": 4}, {"lookahead": 4})
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == 3


def test_concurrent_requests_from_prefills_of_two_layouts(start):
    prefills = start("kv_producer", tp=2), start("kv_producer", pp=2, block_size=32)
    decode = start("kv_consumer", tp=4, block_size=8)
    prompts = [range(n, 30 + 9 * n) for n in range(10)]
    offers = [prefills[n % 2].offer(prompt) for n, prompt in enumerate(prompts)]
    requests = list(map(decode.add, prompts, offers))
    for engine in (decode, *prefills):
        engine.run()
    assert [decode.computed[request] for request in requests] == [1] * 10


@pytest.mark.parametrize("kinds", [FULL, STATE])
def test_one_engine_can_take_an_offer_and_make_one(start, kinds):
    first, second, third = (start("kv_both", kinds) for _ in range(3))
    request = second.add(PROMPT, first.offer(PROMPT) | {"do_remote_decode": True}, 1)
    second.run(request.is_finished)
    second.step()
    assert third.serve(PROMPT, second.params[request.request_id]) == 1


@pytest.mark.parametrize(
    ("kinds", "options", "computed"),
    [
        (FULL, {}, 71 - 32),
        (MLA, {"tp": 2, "dcp": 2}, 71 - 32),
        (STATE, {}, 71 - 32),
        (("state",) * 2, {}, 71 - 32),
        (("sliding",) * 2, UNCACHED, 71),
    ],
    ids=str,
)
def test_what_a_dead_rank_owed_is_recomputed_after_the_prefix_hit(pair, caplog, kinds, options, computed):
    prefill, decode = pair(kinds, {"pp": 2}, {"pp": 2, **options})
    decode.serve(PROMPT[:40])
    offer = prefill.offer(PROMPT)
    prefill.ranks[1].connector.shutdown()
    with socket.socket() as dead:  # It keeps the port from anyone else, and refuses connections.
        dead.bind(("127.0.0.1", 0))
        offer["eeplan"]["senders"][1] = dead.getsockname()
        assert decode.serve(PROMPT, offer) == computed
    assert "did not get its KV cache" in caplog.text


def test_the_fail_policy_ends_the_request_and_frees_its_blocks(pair, caplog):
    prefill, decode = pair(FULL, {"weights_id": "other"}, {"tp": 2, "policy": "fail"})
    request = decode.add(PROMPT, prefill.offer(PROMPT))
    decode.run()
    assert request.status.name == "FINISHED_ERROR"
    assert "disagree on weights: prefill has other, decode dummy" in caplog.text
    prefill.run()


def test_an_offer_expires_and_a_late_decode_recomputes(pair, caplog):
    prefill, decode = pair(FULL, {"tp": 2, "hold_timeout": 0.1})
    offer = prefill.offer(PROMPT)
    prefill.run()
    assert "no decode rank renewed its lease" in caplog.text
    assert decode.serve(PROMPT, offer) == len(PROMPT)


@pytest.mark.parametrize("when", ["rejected", "queued", "fetching"])
def test_an_abort_on_decode_frees_both_sides(pair, caplog, when):
    prefill, decode = pair(MLA, {"tp": 2, "pp": 2}, {"pp": 2, "timeout": 600})
    request = prefill.add(PROMPT, TO_PREFILL, 1)
    prefill.run(request.is_finished)  # Its ranks hold nothing until its next step, so a fetch must wait.
    offer = prefill.params[request.request_id]
    if when == "rejected":
        decode.add([0], offer, abort_immediately=True)
    else:
        request = decode.add(PROMPT, offer)
        decode.run(lambda: when == "queued" or fetching(request))
        decode.abort(request)
    decode.run()
    prefill.run()
    assert when == "fetching" or not caplog.records


def test_an_abort_on_prefill_makes_no_offer(start):
    prefill = start("kv_producer")
    request = prefill.add(range(200), TO_PREFILL, 1)
    prefill.step()
    assert prefill.used
    prefill.abort(request)
    assert not prefill.used


def serve_sleep_and_serve(_, transport):
    computed = []
    with official.importable():
        prefill = Engine("kv_producer", tp=2, transport=transport)
        decode = Engine("kv_consumer", pp=2, block_size=8, transport=transport)
        with closing(prefill), closing(decode):
            for _ in range(2):
                computed.append(decode.serve(PROMPT, prefill.offer(PROMPT)))
                prefill.run()
                for change in (Engine.sleep, Engine.wake):
                    for engine in (prefill, decode) * 2:  # Twice does no harm.
                        change(engine)
    return computed


@pytest.mark.parametrize("transport", ["torch", "mooncake", "nixl"])
def test_both_sides_sleep_and_wake(transport):
    if reason := isolated.obstacle(transport):
        pytest.skip(reason)
    assert isolated.run(transport, serve_sleep_and_serve, 1, transport, timeout=240) == [[1, 1]]


@pytest.mark.parametrize("sleeper", [0, 1])
def test_a_cache_that_is_asleep_is_neither_read_nor_written(pair, caplog, sleeper):
    engines = prefill, decode = pair()
    engines[sleeper].sleep()
    assert decode.serve(PROMPT, prefill.offer(PROMPT)) == len(PROMPT)
    assert "unregistered" in caplog.text


def test_an_offer_for_another_prompt_is_released_not_used(pair, caplog):
    prefill, decode = pair()
    for prompt in ([1, *PROMPT[1:]], PROMPT[:10]):
        assert decode.serve(prompt, prefill.offer(PROMPT)) == len(prompt)
        prefill.run()
    assert caplog.text.count("for another prompt") == 2


def test_an_offer_serves_one_request_whose_prompt_may_be_longer(pair, caplog):
    prefill, decode = pair(FULL, {}, UNCACHED)
    offer = prefill.offer(PROMPT[:50])
    assert [decode.serve(PROMPT, offer) for _ in range(2)] == [21, 71]
    assert "used before" in caplog.text


def test_a_request_for_the_other_role_is_computed(pair, caplog):
    prefill, decode = pair()
    assert decode.offer(PROMPT) is None
    assert prefill.serve(PROMPT, {"do_remote_prefill": True}) == len(PROMPT)
    assert "this is a kv_consumer" in caplog.text and "reached a kv_producer" in caplog.text


def test_spoilt_params_never_stop_the_engine(pair, caplog):
    prefill, decode = pair(FULL, {}, UNCACHED)
    good = prefill.offer(PROMPT[:20])
    paths = [("remote_block_ids",), ("remote_block_ids", 0), ("remote_num_tokens",), ("eeplan",)]
    paths += [("eeplan", key) for key in ("version", "name", "prompt", "layout", "senders", "identity", "lease")]
    paths += [("eeplan", "senders", 0), ("eeplan", "senders", 0, 1), ("remote_block_ids", 0, 0)]
    for *parents, key in paths:
        for value in (None, -1, 10**400, 1.5, "", "{}", "[" * 5000, [], [[]], [None], {}, {"a": 1}):
            if (key == "lease" and value == 1.5) or (key == "identity" and not value):
                continue  # One is a lease, and the other is refused as another model.
            params = place = copy.deepcopy(good)
            for parent in parents:
                place = place[parent]
            place[key] = value
            caplog.clear()
            assert decode.serve(PROMPT[:20], params, max_tokens=1) == 20
            assert "cannot use its kv_transfer_params" in caplog.text
    assert decode.serve(PROMPT[:20], good) == 1


def test_a_block_that_prefill_lacks_is_recomputed(pair, caplog):
    prefill, decode = pair()
    offer = prefill.offer(PROMPT)
    offer["remote_block_ids"][0][2] = 10**6
    assert decode.serve(PROMPT, offer) == len(PROMPT)
    assert "names block 1000000" in caplog.text
    prefill.run()


@pytest.mark.parametrize("block_size", [4, 16])
def test_the_part_filled_block_of_a_window_never_serves_a_prefix_hit(pair, block_size):
    prefill, decode = pair(SLIDING, {"block_size": block_size})
    assert decode.serve(PROMPT, prefill.offer(PROMPT), max_tokens=20) == 1
    assert decode.serve([*PROMPT, *[7] * 12]) == 3  # A next turn hits, on whole blocks.
    assert decode.serve(PROMPT[:66]) == 66  # Its window would begin in the part-filled one.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transprot": "nixl"}, "did you mean 'transport'"),
        ({"transport": "rdma"}, "transport='rdma'"),
        ({"timeout": 0}, "timeout=0"),
        ({"hold_timeout": "1"}, "hold_timeout='1'"),
        ({"port": 70_000}, "port=70000"),
        ({"push": "yes"}, "push='yes'"),
        ({"staging_bytes": 1}, "staging_bytes=1"),
        ({"secret": ""}, "secret is empty"),
        ({"draft": "no"}, "draft='no'"),
        ({"kv_lease_duration": -1}, "hold_timeout=-1"),
    ],
)
def test_bad_options_are_refused_at_start(start, options, message):
    with pytest.raises(PlanError, match=message):
        start("kv_consumer", **options)


def test_a_fixed_port_is_in_the_offer(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    assert start("kv_producer", port=port).offer(PROMPT)["remote_port"] == port
