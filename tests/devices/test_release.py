"""The simulated accelerator finds each fault of `test_faults.py` in the first release, for the right reason."""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

RELEASE = "78e25b4"
ROOT = Path(__file__).parents[2]
FAULTS = {
    "steps_go_on_while_experts_move[cuda]": "deadlock: the step waits behind the move",
    "steps_go_on_while_experts_move[npu]": "deadlock: the step waits behind the move",
    "survivors_outlive_a_dead_peer_and_regroup[cuda]": "PeerError: rank [01] died",
    "survivors_outlive_a_dead_peer_and_regroup[npu]": "PeerError: rank [01] died",
    "connecting_lets_other_threads_run[npu]": "a call kept the GIL",
    "a_new_thread_moves_experts_on_the_groups_device[cuda]": "Duplicate GPU detected",
    "a_new_thread_moves_experts_on_the_groups_device[npu]": "Duplicate GPU detected",
    "a_kv_pair_has_one_small_communicator_until_it_closes[cuda]": "a pair holds 440 MiB",
    "a_kv_pair_has_one_small_communicator_until_it_closes[npu]": "a pair holds 440 MiB",
    "moving_experts_builds_no_communicator[cuda]": "the move left 3 communicators",
    "moving_experts_builds_no_communicator[npu]": "the move left 3 communicators",
    "pairs_launch_in_one_order[cuda]": "launches in opposite orders",
    "pairs_launch_in_one_order[npu]": "launches in opposite orders",
    "nothing_of_ours_lands_on_the_models_stream[cuda]": "the model's stream was dealt out again",
    "a_silent_peer_costs_our_deadline_and_no_more[npu]": "the sync does not keep its deadline|rank 0 died",
    "a_slow_reload_may_outlast_the_groups_timeout[cuda]": "PeerError: rank 0 died",
    "a_slow_reload_may_outlast_the_groups_timeout[npu]": "PeerError: rank 0 died",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its packages, beside today's simulator and tests."""
    archive = subprocess.run(["git", "archive", RELEASE, "eeplan", "eeexec"], cwd=ROOT, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


@pytest.fixture(scope="module")
def failures(release):
    """What each test that fails there reports."""
    environment = os.environ | {"PYTHONPATH": str(release), "EEPLAN_TEST_PATIENCE": "10", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "pytest", "tests/devices/test_faults.py", "--junitxml=report.xml"]
    subprocess.run(command, cwd=release, env=environment, capture_output=True, timeout=900)
    cases = ElementTree.parse(release / "report.xml").iter("testcase")
    return {case.get("name"): failure.get("message") for case in cases for failure in case.iter("failure")}


@pytest.mark.opt_in
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("test", FAULTS)
def test_the_release_fails(failures, test):
    assert re.search(FAULTS[test], failures.get(f"test_{test}", "it passed"))
