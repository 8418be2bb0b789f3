"""Plans of a forward pass: known cases, reasons, ranges and refusals."""

import copy
import pickle

import attrs
import numpy as np
import pytest

from eeplan import PlanError, step
from eeplan.step import MoEComm

MOE = {"experts": 256, "top_k": 8}


def spans(config, **options):
    return [(r["first"], r["last"], r["moe_comm"]) for r in step.comm_ranges(config, **options).records()]


def test_a_plan_is_a_value_that_shows_itself():
    config = step.Config(device="a3", tp=8, dp=4, **MOE, max_batched_tokens=100, max_requests=100)
    plan = step.plan_forward(config, tokens=90, tokens_across_dp=(90, 0, 100, 7))
    assert (plan.moe_comm.name, plan.padded_tokens, plan.graph) == ("MC2", 104, None)
    assert plan.mc2_mask.tolist() == [True] * 90 + [False] * 14
    with pytest.raises(ValueError, match="WRITEABLE"):
        plan.mc2_mask.flags.writeable = True
    again = step.plan_forward(pickle.loads(pickle.dumps(config)), np.int32(90), np.array([90, 0, 100, 7]))
    assert len({plan, again, copy.deepcopy(plan)}) == 1
    assert str(plan).startswith("MC2: the step fits the MC2 capacity of 104")
    assert "<td>padded_tokens</td><td>104</td>" in plan._repr_html_()


def test_the_mask_covers_padding_past_the_batch_limit():
    config = step.Config(device="a3", tp=8, **MOE, max_batched_tokens=100)
    assert config.mask_size == 104
    assert step.plan_forward(config, 100).mc2_mask.tolist() == [True] * 100 + [False] * 4


def test_a_moe_draft_of_a_dense_target_has_a_collective_and_a_mask():
    config = step.Config(device="a3", tp=4, draft=step.Draft(experts=64, top_k=2))
    main, draft = step.plan_forward(config, 5), step.plan_forward(config, 5, draft=True)
    assert (main.moe_comm, main.mc2_mask) == (None, None)
    assert (draft.moe_comm, draft.mc2_mask.sum(), config.mask_size) == (MoEComm.MC2, 5, 8192)


def test_a_changed_config_keeps_nothing_of_the_old():
    small = step.Config(device="a2", dp=8, **MOE, max_requests=8)
    assert spans(small) == [(0, 8192, "ALLGATHER")]
    assert spans(attrs.evolve(small, dp=16, max_requests=64)) == [(0, 64, "MC2"), (65, 8192, "ALLGATHER")]


def test_the_cap_on_each_rank_is_a_setting_of_the_device():
    config = step.Config(device="a2", dp=16, **MOE, max_requests=1000)
    capped = attrs.evolve(config, device=attrs.evolve(config.device, mc2_tokens_per_rank=256))
    assert (config.mc2_capacity, capped.mc2_capacity) == (512, 256)
    assert step.plan_forward(config, 300, [300] * 16).moe_comm is MoEComm.MC2
    assert step.plan_forward(capped, 300, [300] * 16).moe_comm is MoEComm.ALLGATHER


def test_ranks_choose_from_the_busiest_and_cannot_skip_the_sync_if_counts_matter():
    config = step.Config(device="a3", dp=2, **MOE, max_requests=256)
    assert {step.plan_forward(config, n, (8, 300)).moe_comm for n in (8, 300)} == {MoEComm.ALLTOALL}
    assert not step.can_skip_sync(config)
    with pytest.raises(PlanError, match="tokens_across_dp=None"):
        step.plan_forward(config, 8)
    bounded = attrs.evolve(config, max_batched_tokens=256)
    assert step.can_skip_sync(bounded)
    assert step.plan_forward(bounded, 8).moe_comm is MoEComm.MC2
    assert not step.can_skip_sync(attrs.evolve(bounded, device="310p"))  # all-gather needs equal shapes


def test_an_empty_rank_replays_the_same_graph():
    config = step.Config(device="cuda", dp=2, **MOE, graph_sizes=[64, 1, 8, 16, 32])
    plans = [step.plan_forward(config, n, (37, 0)) for n in (37, 0)]
    assert [(p.graph, p.tokens, p.real_tokens) for p in plans] == [(64, 64, 37), (64, 64, 0)]
    assert step.plan_forward(config, 65, (65, 0)).graph is None
    assert step.plan_forward(config, 37, (37, 0), eager=True).graph is None
    assert step.plan_forward(config, 37, (37, 0), profile=True).graph is None


def test_filler_rows_reach_no_expert():
    config = step.Config(device="cuda", dp=4, **MOE)
    plan = step.plan_forward(config, 0, (2048, 0, 0, 0))
    assert (plan.real_tokens, plan.padded_tokens, plan.mc2_mask.any()) == (0, 2048, False)
    assert step.plan_forward(config, 2048, [2048] * 4, real_tokens=3).mc2_mask.sum() == 3


def test_a_graph_past_the_capacity_moves_the_edge_down_to_the_graph_before():
    config = step.Config(device="a3", dp=2, **MOE, graph_sizes=(400, 600))
    assert spans(config) == [(0, 400, "MC2"), (401, 8192, "ALLTOALL")]
    assert spans(config, eager=True) == [(0, 512, "MC2"), (513, 8192, "ALLTOALL")]


@pytest.mark.parametrize(
    ("settings", "comm", "reason"),
    [
        ({"device": "cuda", "dp": 8}, "ALLGATHER", "8 ranks are no more than top_k=8"),
        ({"device": "cuda", "dp": 8, "pp": 2}, "ALLGATHER", "8 ranks are no more than top_k=8"),
        ({"device": "cpu", "dp": 9}, "ALLTOALL", "9 ranks are more than top_k=8"),
        ({"device": "a3", "dp": 8, "expert_parallel": False}, "ALLGATHER", "not spread"),
        ({"device": "310P", "dp": 16}, "ALLGATHER", "310p has no MC2"),
        ({"device": "a2", "dp": 8}, "ALLGATHER", "16 ranks or more"),
        ({"device": "a2", "dp": 16, "experts": 400}, "ALLGATHER", "24 experts a rank, not 25"),
        ({"device": "a3", "dp": 33, "fused_mc2": 1}, "MC2", "ep=33 is above 32"),
        ({"device": "a3", "dp": 2, "fused_mc2": 2}, "MC2", "not w8a8_dynamic"),
        ({"device": "a5", "dp": 2, "fused_mc2": 1}, "MC2", "a5 has no fused kernel"),
        ({"device": "a2", "dp": 8, "fused_mc2": 1}, "ALLGATHER", "16 ranks or more"),
        ({"device": step.PROFILES["a2"], "dp": 8, "fused_mc2": 1}, "FUSED_MC2", "fused_mc2 kernel serves every step"),
        ({"device": "a6", "dp": 33, "fused_mc2": 1}, "MC2", "no fused_mc2, as ep=33 is above 32"),
        ({"device": "a6", "dp": 16, "mega_moe": True}, "MC2", "no mega_moe, as a6 has no such kernel"),
        ({"device": "a3", "dp": 64, "mega_moe": True}, "FUSED_MC2", "mega_moe kernel"),
        ({"device": "a3", "dp": 65, "mega_moe": True}, "MC2", "no mega_moe, as ep=65 is above 64"),
        ({"device": "a5", "dp": 2, "deepgemm": True}, "FUSED_MC2", "deepgemm kernel"),
        ({"device": "a3", "dp": 2, "mega_moe": True, "lora": True}, "ALLTOALL", "LoRA"),
    ],
)
def test_each_choice_says_why(settings, comm, reason):
    choice, why = step.choose_moe_comm(step.Config(**MOE | settings), 10)
    assert choice.name == comm
    assert reason in why


def test_mega_moe_has_buffers_for_a_full_batch_and_mc2_keeps_its_cap():
    config = step.Config(device="a3", tp=2, **MOE, mega_moe=True)
    assert (config.fused_capacity, config.mc2_capacity, step.profile_runs(config)) == (8192, 1024, (8192,))
    with_lora = attrs.evolve(config, lora=True)
    assert with_lora.fused_capacity == with_lora.mc2_capacity == 256


def test_a_draft_with_mixed_layers_is_routed_layer_by_layer_where_the_kernels_tell_them_apart():
    draft = step.Draft(**MOE, quantizations=["W8A8MXFP", "none"])
    config = step.Config(device="a5", dp=16, **MOE, mega_moe=True, draft=draft)
    plan = step.plan_forward(config, 600, [600] * 16, draft=True)
    assert (plan.moe_comm, plan.layer_comms) == (MoEComm.ALLTOALL, (MoEComm.FUSED_MC2, MoEComm.ALLTOALL))
    assert "FUSED_MC2, ALLTOALL" in str(plan)
    assert "the draft's experts are not" in step.choose_moe_comm(config, 600, draft=True, layer=1)[1]
    assert spans(config, draft=True, layer=0) == [(0, 8192, "FUSED_MC2")]
    assert step.can_skip_sync(config) and not step.can_skip_sync(config, draft=True)

    plan = step.plan_forward(attrs.evolve(config, device="a3"), 600, [600] * 16, draft=True)
    assert (plan.moe_comm, plan.layer_comms) == (MoEComm.FUSED_MC2, ())
    assert "layer_comms" not in plan.records()[0]
    for bad in ({"layer": 0}, {"draft": True, "layer": 2}, {"draft": True, "layer": "0"}):
        with pytest.raises(PlanError, match="layer="):
            step.choose_moe_comm(config, 1, **bad)


def test_profiling_claims_mc2_buffers_first_only_where_a_full_batch_would_not():
    config = step.Config(device="a3", tp=8, **MOE)
    assert step.profile_runs(config) == (256, 8192)
    assert step.profile_runs(attrs.evolve(config, max_batched_tokens=256)) == (256,)
    assert step.profile_runs(attrs.evolve(config, device="cuda")) == (8192,)


@pytest.mark.parametrize("bad", [-1, 1.0, float("nan"), 10**30, object(), [0], b"x"])
@pytest.mark.parametrize("kind", [step.Config, step.Draft, step.Device, step.Kernel, step.SyncConfig])
def test_every_setting_is_checked_when_it_is_built(kind, bad):
    for field in attrs.fields(kind):
        with pytest.raises(PlanError, match=field.name):
            kind(**{field.name: bad})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "a4"}, "one of: a2, a3"),
        ({"tp": None}, "tp=None"),
        ({"experts": 4, "top_k": 8}, "top_k=8 does not fit experts=4"),
        ({"tp": 4096, "dp": 4096}, "tp \\* dp"),
        ({"graph_sizes": range(1, 10**20)}, "graph_sizes"),
    ],
)
def test_bad_configs(settings, message):
    with pytest.raises(PlanError, match=message):
        step.Config(**settings)


@pytest.mark.parametrize(
    "change",
    [
        {"config": None},
        {"tokens": None},
        {"tokens": 101},
        {"tokens": True},
        {"tokens_across_dp": (5,)},
        {"tokens_across_dp": (6, 7)},
        {"tokens_across_dp": (5, -1)},
        {"tokens_across_dp": (5, 1.0)},
        {"tokens_across_dp": (5, 101)},
        {"tokens_across_dp": 5},
        {"real_tokens": 6},
        {"draft": True},
        {"eager": "no"},
        {"profile": None},
    ],
)
def test_bad_steps(change):
    config = step.Config(dp=2, **MOE, max_batched_tokens=100)
    with pytest.raises(PlanError, match=next(iter(change))):
        step.plan_forward(**{"config": config, "tokens": 5, "tokens_across_dp": (5, 0)} | change)
