"""vLLM's own `EplbState.rearrange`, from its wheel, with our part applied."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Literal
from unittest import mock

import numpy as np
import pytest
import torch

from eeexec.frameworks.vllm import _experts_part
from eeplan.experts import Placement
from tests import peers
from tests.peers.partly import Importer

pytestmark = pytest.mark.interface

STATE = "vllm.distributed.eplb.eplb_state"
POLICY = "vllm.distributed.eplb.policy"
FAKES = {"vllm.config.parallel": {"EPLBPolicyOption": Literal["default"]}}
WORKLOADS = np.random.default_rng(0).lognormal(6, 0.6, (2, 3, 32)).astype(int) * 2
START = (torch.arange(40) % 32).repeat(3, 1)


def model_state(workloads):
    by_slot = (workloads // np.bincount(START[0]))[..., START[0]]
    return SimpleNamespace(
        expert_load_window=torch.tensor(by_slot.repeat(64, axis=0), dtype=torch.int32),
        physical_to_logical_map=START,
        last_expert_load=torch.tensor(workloads[0].copy()),
        model=mock.Mock(num_moe_layers=3, num_logical_experts=32, num_physical_experts=40, num_expert_groups=1),
        expert_buffer=None,
        communicator=None,
        _commit_eplb_maps=mock.Mock(),
    )


@pytest.fixture(params=peers.versions("vllm")[-2:])
def state(request, monkeypatch):
    """Of one rank in four, which all count the same, with a model and a draft model."""
    monkeypatch.setattr(torch, "Event", lambda enable_timing: mock.Mock(elapsed_time=lambda end: 0))
    with Importer({"vllm": peers.wheel("vllm", request.param)}, [STATE, POLICY], FAKES).installed():
        module = importlib.import_module(STATE)
        module.get_ep_group = lambda: SimpleNamespace(device_group=mock.Mock(rank=lambda: 0, size=lambda: 4))
        module.get_node_count = lambda: 1
        module.gpu_sync_allowed = nullcontext
        module.all_reduce = lambda tensor, group: tensor.mul_(4)
        module.current_platform = SimpleNamespace(is_rocm=lambda: True)
        for patch in _experts_part.PATCHES:
            patch.apply(importlib.import_module(patch.module))
        if not hasattr(module.EplbModelState, "_commit_eplb_maps"):  # Before 0.35 it is a function.
            module._commit_eplb_maps = lambda model, **maps: model._commit_eplb_maps(**maps)
        state = object.__new__(module.EplbState)
        policy = module.EPLB_POLICIES["default"]
        vars(state).update(
            policy=policy() if hasattr(state, "create_policy") else policy,
            model_states={"model": model_state(WORKLOADS), "draft": model_state(WORKLOADS[:, :, ::-1])},
            expert_load_window_size=128,
            is_async=False,
            rearrange_event=mock.Mock(),
        )
        yield state


def committed(model):
    return Placement(model._commit_eplb_maps.call_args.kwargs["new_physical_to_logical_map"].view(3, 4, 10).numpy())


def test_each_models_steps_are_balanced_and_vllm_keeps_its_sums(state):
    policy = state.policy
    state.rearrange()
    assert state.policy is policy
    for model, workloads in zip(state.model_states.values(), (WORKLOADS, WORKLOADS[:, :, ::-1]), strict=True):
        assert max(map(committed(model).balance, workloads)) < 1.04
        assert model.last_expert_load.tolist() == (workloads.sum(axis=0) * 64 * 4).tolist()


def test_the_background_planner_gets_all_ranks_window(state):
    state.is_async = True
    state.rearrange()
    window = state.model_states["model"].eplb_stats.global_expert_load_window
    assert window.tolist() == (WORKLOADS.repeat(32, axis=0) * 2 * 4).tolist()


def test_a_resize_plans_from_the_last_sum(state):
    state.is_async = True
    state.rearrange(use_last_expert_load=True)
    assert state.model_states["model"].eplb_stats.global_expert_load_window.shape == (3, 32)
