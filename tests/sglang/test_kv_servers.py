"""The `kv` part between real prefill and decode servers. Run with `make test-sglang`."""

import re
import signal
import time

import pytest

from tests.sglang import models
from tests.sglang.models import prompt
from tests.sglang.servers import Decode, Prefill, RequestError, Server, background, generate, until

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(1500)]

PREFILL = ("--page-size=32", "--chunked-prefill-size=64")
DECODE = ("--page-size=16", "--disaggregation-decode-enable-radix-cache")
LENGTHS = (1, 15, 16, 17, 32, 33, 64, 100, 401)


def assert_same_tokens(single, prefill, decode, prompts):
    """All at once."""
    answers = [background.submit(generate, prefill, decode, each) for each in prompts]
    expected = [background.submit(single.generate, each) for each in prompts]
    assert [each.result()["output_ids"] for each in answers] == [each.result()["output_ids"] for each in expected]


def assert_nothing_is_held(*servers):
    """A server flushes its cache only when it has no request in any queue."""

    def flushes(server):
        try:
            return server.call("/flush_cache", {})
        except RequestError:
            return False

    for server in servers:
        until(lambda server=server: flushes(server), 30)


def failure_of(call, *arguments, **fields):
    """The reason that a request gets, which SGLang gives as an HTTP error or in the answer."""
    try:
        reason = call(*arguments, **fields)["meta_info"]["finish_reason"]
    except RequestError as error:
        return str(error)
    assert reason["type"] == "abort"
    return str(reason)


@pytest.fixture(scope="class")
def pair(launcher):
    with launcher() as start:
        servers = start(Prefill, *PREFILL, parts="kv"), start(Decode, *DECODE, parts="kv")
        yield [server.wait() for server in servers]


class TestUnequalPages:
    def test_tokens_one_at_a_time_and_in_chunks(self, single, pair):
        for length in LENGTHS:
            assert_same_tokens(single, *pair, [prompt(length)])
        assert "#new-token: 64" in pair[0].log.read_text()

    def test_tokens_of_concurrent_requests(self, single, pair):
        assert_same_tokens(single, *pair, [prompt(20 + 13 * n, seed=1) for n in range(24)])
        assert_nothing_is_held(*pair)

    def test_the_tokens_depend_on_the_cache(self, single):
        """Otherwise the other tests could not see a wrong one."""
        tokens = prompt(100)
        changed = [*tokens[:40], *prompt(16, seed=9), *tokens[56:]]
        assert single.generate(tokens)["output_ids"] != single.generate(changed)["output_ids"]

    def test_prefix_hits_that_end_inside_a_prefill_page(self, single, pair):
        shared = prompt(48, seed=2)
        for tokens in (shared + prompt(9), shared + prompt(70), shared, shared + prompt(70)):
            answer = generate(*pair, tokens)
            assert answer["output_ids"] == single.generate(tokens)["output_ids"]
        assert answer["meta_info"]["cached_tokens"] >= 96

    def test_the_first_tokens_logprobs(self, single, pair):
        fields = {"return_logprob": True, "top_logprobs_num": 3}
        ours = generate(*pair, prompt(50), **fields)["meta_info"]["output_top_logprobs"][0]
        theirs = single.generate(prompt(50), **fields)["meta_info"]["output_top_logprobs"][0]
        assert [token for _, token, _ in ours] == [token for _, token, _ in theirs]
        assert [value for value, _, _ in ours] == pytest.approx([value for value, _, _ in theirs], abs=1e-3)

    def test_two_prompts_in_one_room_are_refused(self, pair):
        prefill, decode = pair
        room = prefill.new_room()
        first = background.submit(failure_of, prefill.generate, prompt(40, seed=1), **room)
        assert "different prompts" in failure_of(decode.generate, prompt(40, seed=2), **room)
        assert "different prompts" in first.result()

    def test_an_abort_on_decode_frees_both_sides(self, single, pair):
        prefill, decode = pair
        room = prefill.new_room()
        answer = background.submit(failure_of, decode.generate, prompt(300), rid="leaves", **room)
        time.sleep(2)
        decode.call("/abort_request", {"rid": "leaves"})
        assert "Abort" in answer.result(30)
        assert "Abort" in background.submit(failure_of, prefill.generate, prompt(300), **room).result(30)
        assert_nothing_is_held(*pair)
        assert_same_tokens(single, *pair, [prompt(300)])

    def test_an_abort_on_prefill_between_chunks_frees_both_sides(self, single, pair):
        prefill, decode = pair
        room = prefill.new_room()
        chunks = prefill.log.read_text().count("Prefill batch")
        first = background.submit(failure_of, prefill.generate, prompt(3500), rid="leaves", **room)
        answer = background.submit(failure_of, decode.generate, prompt(3500), **room)
        until(lambda: prefill.log.read_text().count("Prefill batch") >= chunks + 2)
        prefill.call("/abort_request", {"rid": "leaves"})
        assert "Abort" in answer.result(30)
        first.result(30)
        assert_nothing_is_held(*pair)
        assert_same_tokens(single, *pair, [prompt(3500)])

    def test_a_retracted_request_is_recomputed(self, single, pair):
        prefill, decode = pair
        steps = decode.log.read_text().count("Decode batch")
        answer = background.submit(generate, prefill, decode, prompt(70), 300)
        until(lambda: decode.log.read_text().count("Decode batch") > steps)
        decode.call("/pause_generation", {"mode": "retract"})
        decode.call("/continue_generation", {})
        assert answer.result()["meta_info"]["num_retractions"] == 1
        assert answer.result()["output_ids"] == single.generate(prompt(70), 300)["output_ids"]

    def test_other_weights_are_refused_on_both_sides(self, folder, start, pair):
        other = start(Prefill, parts="kv", model=models.moe(folder / "other", seed=1)).wait()
        room = other.new_room()
        first = background.submit(failure_of, other.generate, prompt(40), **room)
        assert "differ in their weights" in failure_of(pair[1].generate, prompt(40), **room)
        assert "differ in their weights" in first.result(30)

    def test_sglangs_own_back_end_refuses_this_pair_and_either_of_ours(self, start, pair):
        prefill, decode = start(Prefill, *PREFILL), start(Decode, *DECODE)
        ours = background.submit(failure_of, pair[1].generate, prompt(40), **prefill.wait().new_room())
        failure_of(decode.generate, prompt(40), **pair[0].new_room())
        assert re.search("Transfer backend mismatch: prefill server .* uses eeplan", decode.log.read_text())
        assert "start it with EEPLAN=kv too" in ours.result()
        background.submit(decode.generate, prompt(40), **prefill.new_room())
        until(lambda: "Page size mismatch" in decode.log.read_text())
        assert decode.process.wait(120) != 0

    def test_a_killed_prefill_fails_its_requests_and_its_successor_serves(self, single, start, pair):
        prefill, decode = pair
        assert_nothing_is_held(*pair)
        chunks = prefill.log.read_text().count("Prefill batch")
        room = prefill.new_room()
        background.submit(prefill.generate, prompt(3500), **room)
        answer = background.submit(failure_of, decode.generate, prompt(3500), **room)
        until(lambda: prefill.log.read_text().count("Prefill batch") >= chunks + 2)
        prefill.signal(signal.SIGKILL)
        assert re.search("is lost|connection", answer.result(20))
        assert_nothing_is_held(decode)
        successor = start(Prefill, "--page-size=8", parts="kv", bootstrap_port=prefill.bootstrap_port)
        assert_same_tokens(single, successor, decode, [prompt(3500)])


# That all-to-all needs CUDA, and a host pool for retractions needs 10 GiB to spare.
LEAN_DP_DECODE = ("--no-enable-tp-lm-head-all-to-all", "--disaggregation-decode-retraction-backup=cpu_tensor")
LAYOUTS = {
    "tp 2 to pp 2": (["--tp=2", "--page-size=8"], ["--pp-size=2", "--page-size=1"], "mooncake_tcp"),
    "pp 2 to tp 2, on NIXL": (["--pp-size=2", "--page-size=1"], ["--tp=2", "--page-size=16"], "nixl"),
    "DP attention": (
        ["--tp=2", "--attn-dp-size=2", "--page-size=16", "--load-balance-method=round_robin"],
        ["--tp=2", "--attn-dp-size=2", "--page-size=16", *LEAN_DP_DECODE],
        "mooncake_tcp",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(single, start, name):
    prefill_flags, decode_flags, backend = LAYOUTS[name]
    prefill = start(Prefill, *prefill_flags, "--chunked-prefill-size=128", parts="kv", ranks=2, backend=backend)
    decode = start(Decode, *decode_flags, parts="kv", ranks=2, backend=backend)
    assert_same_tokens(single, prefill, decode, [prompt(length) for length in LENGTHS])
    room = prefill.new_room()
    first = background.submit(failure_of, prefill.generate, prompt(40, seed=1), **room)
    failure_of(decode.generate, prompt(40, seed=2), **room)
    first.result(60)
    assert_same_tokens(single, prefill, decode, [prompt(length) + prompt(5) for length in LENGTHS])
    assert_nothing_is_held(prefill)
    if "--pp-size=2" not in decode_flags:  # There a flush hangs, with SGLang's own back end too.
        assert_nothing_is_held(decode)


def test_mla_from_two_replicas(folder, start):
    model = models.mla(folder / "mla")
    single = start(Server, model=model)
    prefill = start(Prefill, *PREFILL, "--tp=2", parts="kv", ranks=2, model=model)
    decode = start(Decode, "--page-size=8", parts="kv", model=model)
    assert_same_tokens(single, prefill, decode, [prompt(length) for length in LENGTHS])
    assert_nothing_is_held(prefill, decode)


def test_a_padded_head_is_no_replica(folder, start):
    model = models.one_head(folder / "one_head")
    single = start(Server, model=model)
    prefill = start(Prefill, *PREFILL, "--tp=2", parts="kv", ranks=2, model=model)
    decode = start(Decode, *DECODE, "--tp=2", parts="kv", ranks=2, model=model)
    assert_same_tokens(single, prefill, decode, [prompt(length) for length in LENGTHS])


def test_windows_to_smaller_pages_and_a_prefix_cache(folder, start):
    model = models.windows(folder / "windows")
    single = start(Server, model=model)
    prefill = start(Prefill, *PREFILL, "--tp=2", parts="kv", ranks=2, model=model)
    decode = start(Decode, *DECODE, parts="kv", model=model)
    assert_same_tokens(single, prefill, decode, [prompt(length) for length in LENGTHS])
    assert_same_tokens(single, prefill, decode, [prompt(length) + prompt(21) for length in LENGTHS])
    assert "SWAKVPool" in decode.log.read_text()
    assert_nothing_is_held(prefill, decode)


def test_an_unsupported_setting_stops_the_server(start):
    server = start(Decode, parts="kv", environment={"SGLANG_DISAGG_STAGING_BUFFER": "1"})
    assert server.process.wait(900) != 0
    assert "does not support SGLANG_DISAGG_STAGING_BUFFER" in server.log.read_text()
