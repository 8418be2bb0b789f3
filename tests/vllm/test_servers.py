"""SmolLM2 on real vLLM servers. `make test-vllm` runs these.

Prefill has three tensor-parallel ranks. Decode has two pipeline stages and a quarter of prefill's block size,
which vLLM's NIXL connector refuses.
"""

import os
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.vllm.servers import DECODE_BLOCK, PREFILL_BLOCK, REAL_SERVERS, TO_PREFILL, Server, connector, until

pytestmark = REAL_SERVERS
HOLD_SECONDS = 120  # Longer than `wait_until_empty` waits, so an expiry cannot pass for a release.
WORKER = "--worker-cls=tests.vllm.worker.Worker"
FILLER = "The river runs past the mill, and the miller grinds the corn. "


def story(word, sentences=10):
    """The answer is in the first block, more than a block of prefill's away from the question."""
    return f"The secret word is {word}. Remember it. {FILLER * sentences}As I said, the secret word is"


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    return lambda name, *flags: Server(logs / f"{name}.log", os.environ["EEPLAN_VLLM_MODEL"], *flags)


@pytest.fixture(scope="module")
def single(launch):
    with launch("single") as server:
        yield server


@pytest.fixture(scope="module")
def prefill(launch):
    flags = f"--block-size={PREFILL_BLOCK}", "--tensor-parallel-size=3", WORKER
    with launch("prefill", *flags, *connector("kv_producer", hold_timeout=HOLD_SECONDS)) as server:
        yield server
    assert "Traceback" not in server.log_since_start()


@pytest.fixture(scope="module")
def decode(launch):
    flags = f"--block-size={DECODE_BLOCK}", "--pipeline-parallel-size=2", WORKER
    with launch("decode", *flags, *connector("kv_consumer")) as server:
        yield server
    assert "Traceback" not in server.log_since_start()


def test_decode_says_what_a_single_server_does_and_computes_no_prompt(single, prefill, decode):
    prompt = story("apple")
    expected = single.text(prompt)
    with decode.counting() as tokens:
        offer = prefill.offer(prompt)
        assert decode.text(prompt, offer) == expected
    assert "apple" in expected
    assert offer["remote_num_tokens"] > PREFILL_BLOCK
    assert tokens == {"fetched": offer["remote_num_tokens"], "cached": 0, "computed": 0}
    prefill.wait_until_empty()


def test_the_answer_comes_from_the_fetched_blocks_not_from_the_prompt(single, prefill, decode):
    ours, other = prefill.offer(story("horse")), prefill.offer(story("green"))
    assert ours["remote_num_tokens"] == other["remote_num_tokens"]
    swapped = ours | {"remote_block_ids": other["remote_block_ids"]}
    assert decode.text(story("horse"), swapped) == single.text(story("green")) != single.text(story("horse"))
    assert decode.text(story("green"), other) == single.text(story("green"))


def test_a_prefix_hit_fetches_only_the_rest(single, prefill, decode):
    decode.text(story("stone", 5))
    prompt = story("stone", 12)
    with decode.counting() as tokens:
        offer = prefill.offer(prompt)
        assert decode.text(prompt, offer) == single.text(prompt)
    assert tokens == {"cached": 64, "fetched": offer["remote_num_tokens"] - 64, "computed": 0}
    prefill.wait_until_empty()


def test_concurrent_requests(single, prefill, decode):
    prompts = [story(word, size) for size, word in enumerate(("cloud", "tiger", "piano", "lemon", "bread", "chair"), 6)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        expected = list(pool.map(single.text, prompts))
        with decode.counting() as tokens:
            assert list(pool.map(lambda prompt: decode.text(prompt, prefill.offer(prompt)), prompts)) == expected
    assert len(set(expected)) == len(prompts)
    assert tokens["computed"] == tokens["cached"] == 0
    prefill.wait_until_empty()


def test_every_sample_uses_the_offer_and_nothing_stays_held(single, prefill, decode):
    sampling = {"n": 16, "temperature": 1e-4, "max_tokens": 4}  # vLLM refuses several greedy samples.

    def serve(prompt):
        offer = prefill.complete(prompt, TO_PREFILL, **sampling | {"max_tokens": 1})["kv_transfer_params"]
        return [choice["text"] for choice in decode.complete(prompt, offer, **sampling)["choices"]]

    prompts = [story(word) for word in ("candle", "rabbit")]
    with decode.counting() as tokens, ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(serve, prompts))
    for prompt, texts in zip(prompts, answers, strict=True):
        assert texts == [single.complete(prompt, max_tokens=4)["choices"][0]["text"]] * 16
    assert tokens["computed"] == 0
    prefill.wait_until_empty()


def test_fetches_show_in_vllms_metrics_and_log(prefill, decode):
    names = "eeplan_fetch_bytes_sum", "eeplan_fetch_seconds_count"
    before = list(map(decode.metric, names))
    offer = prefill.offer(prompt := "A" + story("metal"))
    decode.text(prompt, offer)
    token = 30 * 3 * 2 * 64 * 4  # layers, heads, key and value, head size, float32
    after = [before[0] + offer["remote_num_tokens"] * token, before[1] + 2]  # Each of two ranks fetches.
    until(lambda: list(map(decode.metric, names)) == after, 20)
    until(lambda: "KV Transfer metrics: Fetches=" in decode.log.read_text(), 30)


def test_a_request_that_decode_rejects_frees_prefills_blocks(prefill, decode):
    offer = prefill.offer(story("night"))
    assert prefill.metric("kv_cache_usage_perc") > 0
    with pytest.raises(urllib.error.HTTPError, match="400"):
        decode.complete(story("night"), offer, max_tokens=5000)
    prefill.wait_until_empty()


def test_params_that_are_not_an_offer_are_computed(single, decode):
    prompt = story("water", 1)
    assert decode.text(prompt, {"do_remote_prefill": True, "eeplan": {"version": []}}) == single.text(prompt)
    assert "eeplan.version=[]" in decode.log.read_text()
    until(lambda: decode.metric(r'eeplan_failures_total\S*cause="invalid"') == 1, 20)


def test_a_client_that_hangs_up_frees_both_sides(prefill, decode):
    prompt = story("snake")
    before = decode.metric("generation_tokens_total")
    decode.hang_up(prompt, prefill.offer(prompt), max_tokens=800)
    prefill.wait_until_empty()
    decode.wait_until_empty()
    assert decode.metric("generation_tokens_total") - before < 800


def test_both_sides_sleep_and_wake(single, prefill, decode):
    for server in (prefill, decode):
        server.call("/sleep?level=1", {})
        assert "true" in server.call("/is_sleeping")
    for server in (decode, prefill):
        server.call("/wake_up", {})
    prompt = story("apple")  # Both had it cached before the sleep.
    with decode.counting() as tokens:
        offer = prefill.offer(prompt)
        assert decode.text(prompt, offer) == single.text(prompt)
    assert tokens == {"fetched": offer["remote_num_tokens"], "cached": 0, "computed": 0}
    prefill.wait_until_empty()


def test_an_offer_expires_and_decode_recomputes(single, prefill, decode):
    prompt = story("paper")
    offer = prefill.offer(prompt)
    assert prefill.metric("kv_cache_usage_perc") > 0
    prefill.wait_until_empty(2 * HOLD_SECONDS)
    with decode.counting() as tokens:
        assert decode.text(prompt, offer) == single.text(prompt)
    assert tokens["computed"] == offer["remote_num_tokens"]


def test_prefill_is_killed_and_decode_recomputes(single, prefill, decode):
    prompt = story("glass")
    offer = prefill.offer(prompt)
    prefill.kill()
    with decode.counting() as tokens:
        assert decode.text(prompt, offer) == single.text(prompt)
    assert tokens["computed"] == offer["remote_num_tokens"]
    decode.wait_until_empty()
