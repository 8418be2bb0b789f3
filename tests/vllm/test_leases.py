"""How long prefill holds: for a queue on decode, and for the samples of a request with `n` above 1."""

import time

import pytest

from tests.vllm.engine import vllm
from tests.vllm.servers import TO_PREFILL

pytestmark = pytest.mark.interface
PROMPT = list(range(100, 171))
FULL, STATE = ("full",) * 4, ("full", "state") * 2
FOR_EVER = {"hold_timeout": 600}  # An expiry cannot pass for a release.


def offer_of_samples(prefill, n, *, one_by_one=False):
    """The response carries the parameters of the sample that ends last."""
    samples = []
    for index in range(n):
        samples.append(prefill.add(PROMPT, TO_PREFILL, 1, request_id=f"{index}_parent"))
        if one_by_one:
            prefill.run(samples[-1].is_finished)
    prefill.run(lambda: all(sample.is_finished() for sample in samples))
    prefill.step()
    return prefill.params[samples[-1].request_id]


def test_a_queue_on_decode_outlasts_the_lease(pair):
    prefill, decode = pair(FULL, {"tp": 2, "hold_timeout": 2}, {"pp": 2})
    decode.scheduler.max_num_running_reqs = decode.scheduler.max_num_active_reqs = 0
    request, forgotten = decode.add(PROMPT, prefill.offer(PROMPT)), prefill.offer(range(50))
    decode.run(lambda: prefill.step() or forgotten["remote_request_id"] not in prefill.scheduler.requests)
    end = time.monotonic() + 1
    decode.run(lambda: prefill.step() or time.monotonic() > end)
    assert request.status.name == "WAITING" and prefill.used
    decode.scheduler.max_num_running_reqs = decode.scheduler.max_num_active_reqs = 16
    decode.run()
    prefill.run()
    assert decode.computed[request] == 1
    assert prefill.stats.reduce()["Failed holds (lease)"] == 2  # the forgotten one, on each rank


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(("kinds", "caching"), [(FULL, True), (FULL, False), (STATE, True)])
def test_every_sample_uses_the_one_offer_and_nothing_stays_held(pair, caplog, kinds, caching, one_by_one):
    prefill, decode = pair(kinds, {"pp": 2, "prefix_caching": False, **FOR_EVER}, {"pp": 2, "prefix_caching": caching})
    offer = offer_of_samples(prefill, 12, one_by_one=one_by_one)
    assert len(prefill.scheduler.requests) == 1
    samples = decode.add_samples(12, PROMPT, offer)
    decode.run()
    prefill.run()
    assert [decode.computed[sample] for sample in samples] == [1] * 12
    assert not caplog.records


def test_with_a_prefix_cache_the_later_samples_fetch_only_the_last_block(pair):
    prefill, decode = pair(FULL, FOR_EVER)
    decode.add_samples(4, PROMPT, prefill.offer(PROMPT))
    decode.run()
    token = 4 * 4 * 16  # layers, heads, bytes
    assert decode.stats.data["fetch_bytes"] == [71 * token, *[7 * token] * 3]


def test_a_sample_that_comes_after_the_first_has_finished_still_fetches(pair, monkeypatch):
    monkeypatch.setattr("eeplan._handoff._decode.LINGER_SECONDS", 2)
    prefill, decode = pair(FULL, FOR_EVER, {"prefix_caching": False})
    offer = prefill.offer(PROMPT)
    first = decode.add(PROMPT, offer, request_id="0_parent")
    decode.run(first.is_finished)
    assert decode.serve(PROMPT, offer, request_id="1_parent") == 1
    prefill.run()


def test_an_aborted_sample_fails_no_other(pair):
    prefill, decode = pair(FULL, FOR_EVER, {"prefix_caching": False, "policy": "fail"})
    request = prefill.add(PROMPT, TO_PREFILL, 1)
    prefill.run(request.is_finished)  # Its ranks hold nothing until its next step, so the fetches must wait.
    aborted, *others = decode.add_samples(3, PROMPT, prefill.params[request.request_id])
    decode.step()
    decode.abort(aborted)
    decode.run(lambda: aborted.request_id not in decode.scheduler.requests)
    prefill.step()
    decode.run()
    prefill.run()
    assert [(other.status.name, decode.computed[other]) for other in others] == [("FINISHED_LENGTH_CAPPED", 1)] * 2


def test_samples_on_several_engines_leave_the_end_to_the_lease(start):
    prefill = start("kv_producer", **FOR_EVER)
    offer = prefill.offer(PROMPT)
    for index in range(2):
        assert start("kv_consumer", dp=2, policy="fail").serve(PROMPT, offer, request_id=f"{index}_parent") == 1


def test_the_second_prompt_of_a_batch_does_not_release_the_firsts_offer(pair):
    prefill, decode = pair(FULL, FOR_EVER)
    offer = prefill.offer(PROMPT)
    first, second = decode.add(PROMPT, offer), decode.add(range(40), offer)
    decode.run()
    prefill.run()
    assert (decode.computed[first], decode.computed[second]) == (1, 40)


def test_a_paused_decode_comes_to_rest_with_an_offer_in_its_queue(pair):
    prefill, decode = pair(FULL, FOR_EVER)
    request = decode.add(PROMPT, prefill.offer(PROMPT))
    states = vllm("v1.core.sched.interface").PauseState
    decode.scheduler.set_pause_state(states.PAUSED_ALL)
    assert not decode.scheduler.has_requests()
    decode.scheduler.set_pause_state(states.UNPAUSED)
    decode.run()
    assert decode.computed[request] == 1
