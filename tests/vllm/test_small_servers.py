"""Tiny random models on real vLLM servers, turned on by `EEPLAN`. `make test-vllm` runs these.

The oracle is the decode server itself, computing the same prompt with no offer and no prefix hit.
"""

import contextlib
import json
import os
import shutil
import urllib.error
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sglang.models import moe, prompt
from tests.vllm import models
from tests.vllm.servers import REAL_SERVERS, TO_PREFILL, Server, nixl_config, until

pytestmark = [*REAL_SERVERS, pytest.mark.skipif(not os.environ.get("EEPLAN_VLLM_PATH"), reason="needs vLLM 0.35")]


def ours(role, **extra):
    return {"kv_connector": "EeplanConnector", "kv_role": role, "kv_connector_extra_config": extra}


def both(role, *children):
    return {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": {"connectors": children}}


@pytest.fixture
def launch(tmp_path):
    def start(model, config, *flags, **variables):
        flags = (f"--tokenizer={os.environ['EEPLAN_VLLM_MODEL']}", *flags)
        if config is not None:
            flags += (f"--kv-transfer-config={json.dumps(config)}",)
        log = tmp_path / f"{uuid.uuid4().hex[:4]}.log"
        return servers.enter_context(Server(log, model, *flags, **{"EEPLAN": "kv"} | variables))

    with contextlib.ExitStack() as servers:
        yield start


def tokens_of(server, ids, params=None, **options):
    return server.complete(ids, params, ignore_eos=True, **options)["choices"][0]["token_ids"]


def alone(server, ids):
    return tokens_of(server, ids, cache_salt=uuid.uuid4().hex)


def assert_moves(prefill, decode, ids):
    expected = alone(decode, ids)
    offer = prefill.offer(ids)
    with decode.counting() as tokens:
        assert tokens_of(decode, ids, offer) == expected
    assert tokens["computed"] <= 1 and tokens["fetched"] > 0


def test_weights_secret_and_lease(launch, tmp_path):
    here = moe(tmp_path / "here")
    there, other = shutil.copytree(here, tmp_path / "there"), moe(tmp_path / "other", seed=1)
    secret = {"EEPLAN_SECRET": "sesame"}
    prefill = launch(
        here, nixl_config("kv_producer") | {"kv_connector_extra_config": {"kv_lease_duration": 4}}, **secret
    )
    stranger = launch(other, ours("kv_producer", hold_timeout=600), **secret)
    decode = launch(there, nixl_config("kv_consumer"), "--max-num-seqs=1", **secret)
    assert_moves(prefill, decode, prompt(300))
    assert decode.log.read_text().count("kv replaces NixlConnector") == 3  # front end, engine core, worker

    with pytest.raises(urllib.error.HTTPError, match="500"):  # vLLM's default policy fails the request.
        tokens_of(decode, prompt(301), stranger.offer(prompt(301)))
    assert "disagree on weights" in decode.log.read_text()
    stranger.wait_until_empty(10)

    offer = prefill.offer(prompt(302))
    offer["eeplan"]["senders"][0][1] += 1
    assert tokens_of(decode, prompt(302), offer) == alone(decode, prompt(302))
    assert "signature is wrong" in decode.log.read_text()
    prefill.wait_until_empty(10)

    expected = alone(decode, prompt(303))
    with ThreadPoolExecutor(1) as pool, decode.counting() as tokens:
        with decode.occupied():
            queued = pool.submit(tokens_of, decode, prompt(303), prefill.offer(prompt(303)))
            prefill.offer(prompt(304))  # Nobody renews this one.
            until(lambda: prefill.metric(r'eeplan_failures_total\S*cause="lease"') == 2)
            assert not queued.done() and prefill.metric("kv_cache_usage_perc") > 0
        assert queued.result() == expected
    assert tokens["fetched"] == 303


@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "NIXL first"])
def test_a_fleet_migrates_through_a_multi_connector(launch, tmp_path, order):
    model = moe(tmp_path / "model")
    producer, consumer = (
        both(role, *[ours(role, hold_timeout=5), nixl_config(role)][::order]) for role in ("kv_producer", "kv_consumer")
    )
    decode = launch(model, consumer)
    old = launch(model, nixl_config("kv_producer"), EEPLAN="")
    prefills = old, launch(model, ours("kv_producer")), launch(model, producer)
    for length, prefill in enumerate(prefills, 300):
        assert_moves(prefill, decode, prompt(length))
        prefill.wait_until_empty(20)
    until(lambda: decode.metric("eeplan_fetch_seconds_count") == (2 if order == 1 else 1), 20)
    for server in (decode, *prefills):
        assert " ERROR " not in server.log_since_start()


def test_gpt_oss_with_default_flags(launch, tmp_path):
    model = models.gpt_oss(tmp_path / "model")
    prefill, decode = launch(model, ours("kv_producer"), "--block-size=32"), launch(model, ours("kv_consumer"))
    ids = prompt(300)
    assert_moves(prefill, decode, ids)
    assert tokens_of(decode, ids[:270]) == alone(decode, ids[:270])  # It must not hit the part-filled block.


@pytest.mark.parametrize(
    ("make", "dtype", "rounding"),
    [
        (models.mamba2, "float32", 0.001),
        (models.delta_net, "bfloat16", 0.1),
        (models.gemma4, "float32", 0.001),
        (models.falcon_h1, "float32", 0.001),
        (models.lfm2, "float32", 0.001),
    ],
)
def test_a_hybrid_cache_moves_from_one_rank_to_two(launch, tmp_path, make, dtype, rounding):
    """The CPU has the delta net only in bfloat16, where tp changes the rounding, and Mamba 2 only for short prompts."""
    model = make(tmp_path / "model")
    flags = [f"--dtype={dtype}"]
    if make is models.lfm2:  # With the CPU's rotary kernel, even one server disagrees with transformers on it.
        flags.append('--compilation-config={"custom_ops": ["all", "-rotary_embedding"]}')
    prefill = launch(model, ours("kv_producer"), *flags)
    decode = launch(model, ours("kv_consumer"), *flags, "--tensor-parallel-size=2")

    def logprobs(ids, offer=None):
        options = {"max_tokens": 1, "logprobs": 10, "return_tokens_as_token_ids": True, "cache_salt": uuid.uuid4().hex}
        return sorted(decode.complete(ids, offer, **options)["choices"][0]["logprobs"]["top_logprobs"][0].values())

    for length in (5, 33, 60):
        ids = prompt(length)
        expected = pytest.approx(logprobs(ids), abs=rounding)
        with decode.counting() as tokens:
            assert logprobs(ids, prefill.offer(ids)) == expected
        assert tokens["fetched"] == length - 1
    offer, other = prefill.offer(ids), prefill.offer(prompt(length, seed=1))
    offer["remote_block_ids"][0] = other["remote_block_ids"][0]  # the table of the first layer
    assert logprobs(ids, offer) != expected


def test_the_same_tokens_with_another_image(launch, tmp_path):
    model = models.llava(tmp_path / "model")
    prefill, decode = (launch(model, ours(role), f"--tokenizer={model}") for role in ("kv_producer", "kv_consumer"))

    def chat(server, colour, params=None, **options):
        content = [{"type": "text", "text": "Look at this:"}, models.picture(colour), {"type": "text", "text": "?"}]
        body = {"model": "model", "messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
        body |= {"kv_transfer_params": params, "cache_salt": uuid.uuid4().hex, "return_token_ids": True}
        return json.loads(server.call("/v1/chat/completions", body | options))

    expected = {colour: chat(decode, colour)["choices"][0]["token_ids"] for colour in ("red", "blue")}
    assert expected["red"] != expected["blue"]
    fetched = {}
    for colour in expected:
        offer = chat(prefill, "red", TO_PREFILL, max_tokens=1)["kv_transfer_params"]
        with decode.counting() as tokens:
            assert chat(decode, colour, offer)["choices"][0]["token_ids"] == expected[colour]
        fetched[colour] = tokens["fetched"]
    assert fetched == {"red": offer["remote_num_tokens"], "blue": offer["eeplan"]["media"][0][0]}
    prefill.wait_until_empty(10)


def test_experts_are_rebalanced_by_our_policy(launch, tmp_path):
    model = moe(tmp_path / "model")
    eplb = {"num_redundant_experts": 4, "step_interval": 10, "window_size": 10}
    eplb |= {"use_async": False, "communicator": "torch_gloo"}
    flags = "--data-parallel-size=2", "--api-server-count=1", "--enable-expert-parallel", "--enable-eplb"
    spy = "--worker-extension-cls=tests.vllm.worker.ExpertMap"
    balanced = launch(model, None, *flags, f"--eplb-config={json.dumps(eplb)}", spy, EEPLAN="experts")
    single = launch(model, None, EEPLAN="")

    def placement():
        return json.loads(balanced.call("/collective_rpc", {"method": "expert_map"}))["results"][0]

    first = placement()
    for length in range(20, 28):
        assert tokens_of(balanced, prompt(length)) == tokens_of(single, prompt(length))
    assert placement()["policy"] == "eeexec.frameworks.vllm.eplb" and placement()["slots"] != first["slots"]


def test_a_part_that_cannot_be_applied_stops_the_server(launch):
    with pytest.raises(RuntimeError, match="vllm has no part 'sleep'; choose from kv, experts, elastic"):
        launch(os.environ["EEPLAN_VLLM_MODEL"], None, EEPLAN="kv,sleep").wait_until_up()
