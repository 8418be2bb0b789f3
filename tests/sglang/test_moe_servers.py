"""The `experts` and `step` parts in real servers, and the plugin's promises there. Run with `make test-sglang`."""

import re

import pytest

from tests.sglang.models import prompt
from tests.sglang.servers import Server, background

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(1500)]

EPLB = ("--ep-size=2", "--enable-eplb", "--ep-num-redundant-experts=4", "--eplb-rebalance-num-iterations=20")
PROMPTS = [prompt(length) for length in (3, 7, 16, 33, 64, 100, 250, 400)]


def assert_same_tokens(single, server):
    expected = [single.generate(each, 16)["output_ids"] for each in PROMPTS]
    assert [server.generate(each, 16)["output_ids"] for each in PROMPTS] == expected
    answers = [background.submit(server.generate, each, 16) for each in PROMPTS]
    assert [each.result()["output_ids"] for each in answers] == expected


def test_experts_move_under_eplb(single, start):
    logging = {"SGLANG_LOG_EXPERT_LOCATION_METADATA": "1"}
    server = start(Server, "--tp=2", *EPLB, parts="experts", ranks=2, environment=logging)
    assert_same_tokens(single, server)
    log = server.log.read_text()
    changed = [int(count) for count in re.findall(r"changed_physical_slots=(\d+)/36", log)]
    assert log.count("eeplan placed the experts") >= 2 * len(changed) >= 10
    assert 0 < sum(changed) < 36 * len(changed) / 3


def test_the_dp_sync_runs_on_every_rank(single, start):
    probe = {"SGLANG_PROBE": "sync"}
    server = start(Server, "--tp=2", "--attn-dp-size=2", *EPLB, parts="step,experts", ranks=2, environment=probe)
    assert_same_tokens(single, server)
    log = server.log.read_text()
    syncs = set(re.findall(r"probe\[(\d+)\]: synced in (\S+?\.py)", log))
    schedulers = {pid for pid, _ in syncs}
    assert len(schedulers) == 2
    assert all("/eeexec/" in path for _, path in syncs)
    for part in ("step", "experts"):
        assert schedulers < set(re.findall(rf"eeplan\[(\d+)\]: {part} replaces", log))


def test_without_the_variable_nothing_is_replaced(single):
    assert "eeplan[" not in single.wait().log.read_text()


def test_an_unknown_part_stops_the_server(start):
    server = start(Server, parts="sleep")
    assert server.process.wait(900) != 0
    assert "sglang has no part 'sleep'; choose from kv, experts, step" in server.log.read_text()


def test_a_part_that_does_not_fit_one_rank_stops_the_server(start):
    server = start(Server, "--tp=2", *EPLB, parts="experts", ranks=2, environment={"SGLANG_PROBE": "drift"})
    assert server.process.wait(900) != 0
    log = server.log.read_text()
    assert log.count("eeplan cannot apply 'experts'") == 1
    assert "rebalance_experts takes statistics" in log
