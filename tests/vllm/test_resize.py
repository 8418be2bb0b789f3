"""Resizing real vLLM servers with `EEPLAN=elastic`. `make test-vllm` runs these.

Most share one deployment of two ranks, and leave it so. The oracle is its own tokens before any resize.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.vllm.deployment import EXPERTS, LAYERS, PROMPTS, REDUNDANT, Deployment, Traffic, model, post, stream
from tests.vllm.servers import REAL_SERVERS, Server, until

pytestmark = [*REAL_SERVERS, pytest.mark.skipif(not os.environ.get("EEPLAN_VLLM_PATH"), reason="needs vLLM 0.35")]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="class")
def deployment(tmp_path_factory, checkpoint):
    with Deployment(tmp_path_factory.mktemp("ranks"), checkpoint) as deployment:
        deployment.ranks[1].wait_until_up()
        deployment.expected = deployment.answers()
        yield deployment


@pytest.fixture
def traffic(deployment):
    """On the two ranks that stay: none of it is turned away, lost or wrong."""
    with Traffic([deployment.ranks[0], deployment.ranks[1]], deployment.expected) as traffic:
        assert traffic.go_on()
        yield traffic
        assert traffic.go_on(), traffic.wrong
    assert (traffic.wrong, traffic.turned_away) == ([], 0)


def codes(replies):
    return [reply.code for reply in replies]


def grow(deployment, ranks=(0, 1)):
    asked = deployment.ask(3, ranks)
    deployment.start_joiner(2, 3)
    replies = [future.result() for future in asked]
    assert set(codes(replies)) == {200}, replies
    assert deployment.answers(2) == deployment.expected


def shrink(deployment, ranks=(0, 1, 2)):
    replies = deployment.scale(2, ranks)
    assert set(codes(replies)) == {200}, replies
    assert deployment.status(2)["removable_ranks"] == [2]
    deployment.ranks[2].kill()


def ended(server):
    """Its log, once none of its processes is left."""

    def is_gone():
        server._process.poll()
        try:
            os.killpg(server._process.pid, 0)
        except ProcessLookupError:
            return True
        return False

    until(is_gone, 300)
    return server.log.read_text()


class TestOneDeployment:
    def test_2_to_3_to_2_under_traffic(self, deployment, traffic):
        deployment.take_moved()
        grow(deployment)
        slots = LAYERS * (EXPERTS + REDUNDANT) // 2
        assert slots <= deployment.take_moved() < 1.5 * slots  # Little but the joiner's own.
        status = deployment.status(2)
        assert (status["phase"], status["data_parallel_size"], status["removable_ranks"]) == ("completed", 3, [])
        assert traffic.go_on()
        shrink(deployment)

    @pytest.mark.parametrize(
        ("size", "cure"), [(1, "minimum size is 2"), (5, "maximum size is 4"), (0, "1 or more"), ("3", "an int")]
    )
    def test_an_impossible_size_is_refused_with_nothing_changed(self, deployment, size, cure):
        before = deployment.status()
        for reply in deployment.scale(size, (0, 1)):
            assert reply.code == 400
            assert cure in reply.text
        assert deployment.status() == before

    def test_a_repeated_request_does_nothing(self, deployment):
        before = deployment.status()
        assert codes(deployment.scale(2, (0, 1, 0))) == [200] * 3
        assert deployment.status() == before

    def test_a_joiner_that_never_comes(self, deployment, traffic):
        for reply in deployment.scale(3, (0, 1), prepare_timeout=3):
            assert reply.code == 500
            assert "never connected" in reply.text
            assert "size 2 serves on" in reply.text
        assert deployment.status(1)["phase"] == "failed"

    def test_a_resize_can_be_called_off_and_keeps_others_and_sleeps_out(self, deployment, traffic):
        (asked,) = deployment.ask(3, (1,))
        until(lambda: deployment.status()["is_scaling_elastic_ep"])
        assert traffic.go_on()
        assert codes(deployment.scale(4, (0,))) == [409]
        assert post(deployment.ranks[1], "/sleep?level=0", {}).code != 200
        assert codes(deployment.scale(2, (0,))) == [200]
        assert "called it off" in asked.result().text

    def test_a_paused_deployment_does_not_resize(self, deployment):
        def on_both(path):
            with ThreadPoolExecutor() as pool:
                return codes(pool.map(lambda rank: post(deployment.ranks[rank], path, {}), (0, 1)))

        assert on_both("/pause") == [200, 200]
        assert "wake it fully, then resize" in deployment.scale(3, (0,))[0].text
        assert on_both("/resume") == [200, 200]
        assert deployment.answers() == deployment.expected

    @pytest.mark.parametrize(
        ("rank", "method", "what", "reason"),
        [
            (2, "load_model", "die", "is gone"),
            (2, "prepare_new_worker", "die", "is gone"),
            (2, "warmup_new_worker", "raise", "no room for a standby group"),
            (1, "prepare_reconfiguration", "raise", "move failed on member 1: no room for a standby group"),
            (0, "transfer_weights", "raise", "move failed on member 0: no room for a standby group"),
        ],
    )
    def test_a_fault_in_the_preparation(self, deployment, traffic, rank, method, what, reason):
        with deployment.fault(rank, method, what):
            asked = deployment.ask(3, (0, 1))
            joiner = deployment.start_joiner(2, 3)
            for future in asked:
                assert future.result().code == 500
                assert reason in future.result().text
        ended(joiner)
        assert deployment.status()["removable_ranks"] == [2]

    def test_a_preparation_that_wakes_late_does_not_touch_the_next(self, deployment, traffic):
        with deployment.fault(1, "transfer_weights", "hang"):
            (asked,) = deployment.ask(3, (0,))
            joiner = deployment.start_joiner(2, 3)
            until((deployment.folder / "hanging").exists, 600)
            assert codes([*deployment.scale(2, (0,)), asked.result()]) == [200, 500]
            assert "this rank will not join" in ended(joiner)
            (deployment.folder / "1.transfer_weights").write_text("")  # The first still waits, for the file's end.
            (deployment.folder / "hanging").unlink()
            with deployment.fault(0, "transfer_weights", "hang"):
                (asked,) = deployment.ask(3, (0,))
                deployment.start_joiner(2, 3)
                until((deployment.folder / "hanging").exists, 600)
                (deployment.folder / "1.transfer_weights").unlink()
                assert traffic.go_on()
            (deployment.folder / "1.transfer_weights").touch()
        assert asked.result().code == 200
        assert deployment.answers(2) == deployment.expected
        shrink(deployment, (1,))

    def test_the_next_resize_works_while_idle_and_a_leaver_finishes_its_requests(self, deployment):
        grow(deployment, (0,))
        leaver = deployment.ranks[2]
        expected = list(stream(leaver, PROMPTS[0], 900))

        with deployment.fault(1, "prepare_reconfiguration", "raise"):
            assert "no room for a standby group; size 3 serves on" in deployment.scale(2, (2,))[0].text
        with leaver.occupied():
            (reply,) = deployment.scale(2, (0,), drain_timeout=1)
            assert (reply.code, "ranks [2] still had requests" in reply.text) == (408, True)
        until(lambda: post(leaver, "/v1/completions", {"prompt": [5], "max_tokens": 1}).code == 200)
        leaver.wait_until_empty()

        tokens = stream(leaver, PROMPTS[0], 900)
        first = next(tokens)
        (asked,) = deployment.ask(2, (0,))
        until(lambda: post(leaver, "/v1/completions", {"prompt": [5], "max_tokens": 1}).code == 503)
        assert [first, *tokens] == expected
        assert asked.result().code == 200
        assert deployment.answers() == deployment.expected
        leaver.call("/health")
        leaver.kill()


def test_engines_with_tp_and_everyone_draining(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_ELASTIC_EP_DRAIN_REQUESTS", "1")
    with Deployment(tmp_path, checkpoint, "--tensor-parallel-size=2") as deployment:
        deployment.ranks[1].wait_until_up()
        deployment.expected = deployment.answers()
        with Traffic([deployment.ranks[1]], deployment.expected) as traffic:
            grow(deployment)
            assert traffic.go_on()
            shrink(deployment)
            assert traffic.go_on()
        assert traffic.wrong == []


def test_a_rank_without_the_part_is_named(tmp_path, checkpoint):
    with Deployment(tmp_path, checkpoint, size=0) as deployment:
        deployment.start(1, 2, EEPLAN="")
        assert "ranks [1] do not" in ended(deployment.start(0, 2))


def test_the_engines_of_one_server_are_refused(tmp_path, checkpoint):
    eplb = json.dumps({"use_async": False, "communicator": "torch_gloo"})
    flags = ["--data-parallel-size=2", "--enable-expert-parallel", "--enable-eplb", f"--eplb-config={eplb}"]
    flags += ["--enable-elastic-ep", f"--tokenizer={os.environ['EEPLAN_VLLM_MODEL']}"]
    with Server(tmp_path / "log", checkpoint, *flags, EEPLAN="elastic") as server:
        assert "start a server for each rank with --data-parallel-rank" in ended(server)
