"""`Sleeper` and `Graphs` in one process."""

from unittest.mock import Mock

import pytest
import torch

from eeexec import ExecError, PeerError, devices
from eeexec.sleep import Sleeper
from eeplan import PlanError


def _graphs(forward=lambda rows: rows + rows.sum(), inputs=lambda size: (torch.zeros(size, 2),)):
    graphs = devices.Graphs(forward, inputs, (2, 4))
    graphs.capture()
    return graphs


def test_a_replay_pads_with_zeros_whatever_ran_before():
    graphs = _graphs()
    assert graphs.replay(4, torch.ones(4, 2)).tolist() == [[9, 9]] * 4
    assert graphs.replay(4, torch.ones(1, 2)).tolist() == [[3, 3]]
    assert graphs.replay(2, torch.ones(0, 2)).shape == (0, 2)


@pytest.mark.parametrize("drop", ["drop", "drop_workspaces"])
def test_dropped_graphs_refuse_until_captured(drop):
    graphs = _graphs()
    getattr(graphs, drop)()
    with pytest.raises(ExecError, match="not captured"):
        graphs.replay(2, torch.ones(1, 2))
    graphs.capture()
    assert graphs.replay(2, torch.ones(1, 2)).tolist() == [[3, 3]]


def test_a_failed_capture_leaves_no_graph():
    inputs = Mock(side_effect=[(torch.zeros(size, 2),) for size in (4, 2, 4)] + [MemoryError()])
    graphs = _graphs(inputs=inputs)
    with pytest.raises(MemoryError):
        graphs.capture()
    assert not graphs.captured


@pytest.mark.parametrize(("level", "offload"), [(1, True), (2, False)])
def test_the_level_reaches_the_memory_hooks(level, offload):
    weights, cache = Mock(), Mock()
    Sleeper(memory={"weights": weights, "kv_cache": cache}).sleep(level)
    weights.release.assert_called_once_with(offload)
    cache.release.assert_called_once_with(False)


def test_the_anchor_survives_under_a_second_name():
    shared = Mock()
    Sleeper(groups={"tp": shared, "ep": shared}, anchor="tp").sleep()
    shared.destroy.assert_not_called()


def test_a_send_to_a_dead_peer_fails_one_sleep_only():
    sleeper = Sleeper()
    sleeper.sends += [Mock(wait=Mock(side_effect=RuntimeError("connection reset"))), Mock()]
    with pytest.raises(PeerError, match="connection reset"):
        sleeper.sleep()
    assert sleeper.state.pending_sends == 1
    sleeper.sleep()
    assert sleeper.sends == []


def test_the_state_is_exact_after_an_interrupt():
    sleeper = Sleeper(memory={"weights": Mock(), "kv_cache": Mock(release=Mock(side_effect=KeyboardInterrupt))})
    with pytest.raises(KeyboardInterrupt):
        sleeper.sleep()
    assert sleeper.state.held == {("memory", "kv_cache")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: devices.get("gpu"), "device='gpu'"),
        (lambda: devices.get("cuda:999"), "device='cuda:999'"),
        (lambda: devices.get(0), "device=0"),
        (lambda: devices.Graphs(None, None, [1]), "two functions"),
        (lambda: devices.Graphs(abs, abs, [0]), "buckets=0"),
        (lambda: _graphs(inputs=lambda size: torch.zeros(size)), "tuple of tensors"),
        (lambda: _graphs().replay(3, torch.ones(1, 2)), "bucket=3.*2, 4"),
        (lambda: _graphs().replay(2, torch.ones(3, 2)), "do not fit bucket 2"),
        (lambda: _graphs().replay(2, torch.ones(2, 1)), "do not fit bucket 2"),
        (lambda: _graphs().replay(2), "do not fit bucket 2"),
        (lambda: _graphs().replay(2, [1.0]), "pass a Tensor"),
        (lambda: Sleeper(groups=["tp"]), "groups=.*Mapping"),
        (lambda: Sleeper(memory={"weights": torch.ones(1)}), "release and restore"),
        (lambda: Sleeper(memory={"cache": Mock()}), "memory='cache'"),
        (lambda: Sleeper(dispatchers={"moe": None}), r"dispatchers\['moe'\]"),
        (lambda: Sleeper(groups={"ep": Mock()}).recapture(groups={"tp": Mock()}), "groups='tp'"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(PlanError, match=message):
        call()
