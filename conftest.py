"""Settings shared by tests/ and property_tests/."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


def _has(device):
    if device == "npu" and importlib.util.find_spec("torch_npu") is None:
        return False
    import torch

    return getattr(torch, device).is_available()


def pytest_runtest_setup(item):
    for device in ("cuda", "npu"):
        if item.get_closest_marker(device) and not _has(device):
            pytest.skip(f"no {device} device")
    if item.get_closest_marker("opt_in") and "opt_in" not in item.config.getoption("-m"):
        pytest.skip("run with -m opt_in")


@pytest.fixture(scope="session")
def shared():
    """The folder of published configs and launch scripts beside the checkout."""
    path = Path(__file__).resolve().parents[1] / "shared"
    if not path.is_dir():
        pytest.skip("../shared is absent")
    return path
