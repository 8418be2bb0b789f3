"""The example engine on the tiny float32 model, on real processes."""

import importlib.util
import socket
import subprocess
import sys
import time

import pytest
import torch

from eeexec.errors import ExecError
from eeplan import PlanError
from eeplan.elastic import Status
from examples.engine import launch
from examples.engine.cluster import Cluster
from examples.engine.scenario import Traffic, agreement, prompts, resize_under_traffic
from tests.elastic import probe
from tests.elastic.conftest import TOKENS


def test_the_tokens_are_those_of_transformers(tiny, fixed):
    from transformers import GraniteMoeForCausalLM

    model = GraniteMoeForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    for request in fixed:
        logits = model(torch.tensor([request.prompt + request.tokens[:-1]])).logits[0, -TOKENS:]
        assert logits.argmax(1).tolist() == request.tokens
    assert len({token for request in fixed for token in request.tokens}) > TOKENS  # They tell models apart.


@pytest.mark.parametrize(
    ("kill", "middle"), [(False, []), (True, [("recovering", 4), ("degraded", 3), ("scaling", 3), ("serving", 4)])]
)
def test_2_to_4_to_3_gives_identical_tokens(tiny, fixed, kill, middle):
    with Cluster(tiny, 2, target=probe.serve) as cluster:
        traffic = Traffic(cluster, prompts(tiny), TOKENS)
        resize_under_traffic(traffic, kill=kill)
        probe.check(traffic, fixed)
    reports = [(notice.status.value, notice.world.size) for notice in cluster.notices]
    assert reports == [("serving", 2), ("scaling", 2), ("serving", 4), *middle, ("scaling", 4), ("serving", 3)]
    assert set(cluster.reported("moved in the pause")) == {0}


def test_too_few_survivors_fail_with_the_minimum(tiny):
    with Cluster(tiny, 2) as cluster:
        cluster.kill(0)
        with pytest.raises(ExecError, match=r"failed at size 0: lost members \[0\], and the minimum size is 2"):
            cluster.run_until(lambda: False)


def test_sleep_and_wake_give_the_same_tokens_before_and_after_a_resize(tiny, fixed):
    with Cluster(tiny, 2, target=probe.serve) as cluster:
        traffic = Traffic(cluster, prompts(tiny), TOKENS)
        for size, level in ((3, 1), (2, 2), (3, 2)):
            traffic.run_for(3)
            assert {"DestroyGroup", "ReleaseMemory"} <= {row["action"] for row in cluster.sleep(level)[0].records()}
            steps = len(cluster.reported("step"))
            cluster.wake(("weights",))
            assert len(cluster.reported("step")) == steps
            assert cluster.wake()[0].records()[-1]["action"] == "CaptureGraphs"
            traffic.run_for(3)
            cluster.coordinator.resize(size)
            traffic.settle()
            assert cluster.coordinator.world.size == size
        probe.check(traffic, fixed)


def test_sleeps_and_resizes_refuse_each_other(tiny, fixed):
    with Cluster(tiny, 2) as cluster:
        traffic, coordinator = Traffic(cluster, prompts(tiny), TOKENS), cluster.coordinator
        with pytest.raises(PlanError, match="level=-1"):
            cluster.sleep(-1)
        cluster.sleep()
        assert [report.actions for report in cluster.sleep()] == [(), ()]
        coordinator.resize(3)
        traffic.settle()
        assert coordinator.world.size == 2
        assert "wake it fully, then resize" in cluster.notices[-1].reason
        cluster.wake()

        coordinator.resize(3, hold=True)
        traffic.run_until(lambda: coordinator.state.status is Status.PREPARED)
        with pytest.raises(PlanError, match="resiz"):
            cluster.sleep()
        coordinator.commit()
        traffic.settle()
        assert coordinator.world.size == 3
        assert agreement(traffic.finish(), fixed).same_requests == len(cluster.requests)


def test_after_a_death_during_a_sleep_the_rest_regroup_at_their_wake(tiny, fixed):
    with Cluster(tiny, 3) as cluster:
        traffic = Traffic(cluster, prompts(tiny), TOKENS)
        cluster.sleep()
        cluster.kill(2)
        cluster.run_until(lambda: cluster.coordinator.state.status is Status.RECOVERING, 100)
        heard = time.monotonic() + 1  # The engines read the store too. A wake before they do waits for `step`.
        cluster.run_until(lambda: time.monotonic() > heard)
        cluster.wake()
        traffic.settle()
        assert cluster.coordinator.world.ids == (0, 1)
        traffic.run_for(3)
        assert agreement(traffic.finish(), fixed).same_requests == len(cluster.requests) > 0


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(PlanError, match="granitemoe"):
        Cluster(str(tmp_path), 2)


def test_ray_refuses_to_start_beside_another_network(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # Even without the guard, Ray could not start.
    monkeypatch.setattr(launch.os, "environ", {})
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(launch, "_is_up", lambda _: True)
    with pytest.raises(ExecError, match="loopback"):
        launch.RayActors()


@pytest.mark.opt_in
def test_the_command_runs_on_ray_actors():
    try:
        usable = importlib.util.find_spec("ray") and launch.run_isolated(["-c", ""]) == 0
    except ExecError:
        usable = False
    if not usable:
        pytest.skip("needs Ray, and the right to make a network namespace")
    command = [sys.executable, "-m", "examples.engine", "--model", "tiny", "--ray", "--tokens", "8"]
    lines = subprocess.run(command, cwd=launch.ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    finished, equal = lines[-2].split(), lines[-1].split()
    assert lines[-3] == "serving at size 3"
    assert finished[0] == finished[2] == equal[0]
