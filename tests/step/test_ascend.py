"""Plans and the vllm-ascend drop-ins against the forward context of 0.23, which selects by device type."""

import inspect
import itertools
from types import SimpleNamespace as NS

import pytest
import torch

from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm_ascend import forward_context as ours
from eeplan import step
from tests.peers.ascend_forward import ascend

DENSE_DRAFT, MOE_DRAFT = step.Draft(fuses=True), step.Draft(experts=256, top_k=8)


@pytest.fixture
def engine():
    with ascend("0.23.0") as engine:
        yield engine


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def plain(attributes):
    """What is set, in a form that compares."""
    kept = {name: value for name, value in attributes.items() if value is not None and name != "dp_metadata"}
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in kept.items()}


def attributes(engine, code, vllm_config, tokens, counts=None, metadata=None, **options):
    across = None if counts is None else torch.tensor(counts)
    with code.set_ascend_forward_context(metadata, vllm_config, tokens, across, **options):
        return plain(vars(engine.context))


def test_selection_equals_theirs_on_both_sides_of_every_guard(engine):
    seen = set()
    for settings in grid(
        device=["a2", "a3", "a5", "310p"],
        dp=[1, 2, 4, 5, 8, 9, 15, 16, 32, 33],
        pp=[1, 2],
        experts=[0, 399, 400],
        expert_parallel=[True, False],
        fused_mc2=[0, 1, 2],
        quantization=[None, "w8a8_dynamic"],
        draft=[None, MOE_DRAFT],
    ):
        config, vllm_config = step.Config(**settings, top_k=8), engine.configure(**settings)
        for tokens in (256, 257):
            theirs = engine.host.select_moe_comm_method(tokens, vllm_config)
            assert ours.select_moe_comm_method(tokens, vllm_config) is theirs, settings
            planned = step.plan_forward(config, tokens, [tokens] * config.dp)
            assert getattr(planned.moe_comm, "name", None) == getattr(theirs, "name", None), settings
            seen.add((settings["device"], theirs and theirs.name))
    assert len(seen) == 4 + 2 + 4 + 3 + 1  # dense on each, then every type of A2, A3, A5 and 310P


def test_capacity_equals_theirs(engine):
    for settings in grid(
        tp=[1, 6, 8],
        max_requests=[7, 5000],
        decode_tokens=[1, 3],
        graph_sizes=[(), (1, 257)],
        prefill_mc2=[False, True],
        max_batched_tokens=[513, 8192],
    ):
        vllm_config = engine.configure(**settings)
        theirs = engine.host.get_mc2_tokens_capacity()
        engine.host._mc2_tokens_capacity = None
        ours.set_mc2_tokens_capacity(vllm_config, settings["max_requests"], settings["decode_tokens"])
        assert ours.get_mc2_tokens_capacity() == step.Config(device="a3", **settings).mc2_capacity == theirs


ENGINES = grid(tp=[1, 8, 16], dp=[1, 2], experts=[0, 256], flashcomm1=[False, True], flashcomm2=[False, True])
STEPS = [(0, 0), (13, 250), (13, 300), (1000, 5), (1001, 5)]


def test_the_v1_context_and_the_plan_equal_theirs(engine):
    model = NS(model=NS(start_layer=3))
    passed_on = {
        "in_profile_run": True,
        "has_sinks": True,
        "model_instance": model,
        "input_ids": "ids",
        "max_tokens_across_pcp": 9,
        "draft_attn_metadatas": "draft",
        "eplb_heat_collection_status": True,
    }
    for settings, counts, draft, padded in itertools.product(ENGINES, STEPS, [False, True], [False, True]):
        settings = settings | {"draft": MOE_DRAFT if settings["experts"] else DENSE_DRAFT}
        vllm_config, counts, tokens = engine.configure(**settings), counts[: settings["dp"]], counts[0]
        real = tokens // 2 if padded else None
        options = {"is_draft_model": draft, "num_actual_tokens": real, **(passed_on if padded else {})}
        theirs = attributes(engine, engine.host, vllm_config, tokens, counts, **options)
        if settings["experts"]:
            engine.host.get_mc2_mask().logical_not_()  # ours must write every cell itself
        assert attributes(engine, ours, vllm_config, tokens, counts, **options) == theirs, settings

        config = step.Config(device="a3", top_k=8, **settings)
        plan = step.plan_forward(config, tokens, counts if settings["experts"] else None, real_tokens=real, draft=draft)
        names = "padded_num_tokens pad_size flash_comm_v1_enabled flashcomm_v2_enabled mmrs_fusion"
        assert [plan.padded_tokens, plan.pad_size, plan.flashcomm1, plan.flashcomm2, plan.mmrs_fusion] == [
            theirs[name] for name in names.split()
        ]
        assert (None if plan.mc2_mask is None else plan.mc2_mask.tolist()) == theirs.get("mc2_mask")


def test_the_v2_attributes_equal_theirs_but_for_two_corrections(engine):
    corrected = set()
    for settings, counts, profile in itertools.product(ENGINES, STEPS, [False, True]):
        vllm_config, counts = engine.configure(**settings, v2=True), counts[: settings["dp"]]
        results = []
        for hook in (engine.their_hook, ours.set_additional_forward_context):
            engine.platform_hook = hook
            with (
                ours.override_mrv2_in_profile_run(profile),
                engine.set_forward_context(None, vllm_config, counts[0], torch.tensor(counts)),
            ):
                results.append(plain(engine.context.additional_kwargs))
                assert ours._EXTRA_CTX.in_profile_run is profile
        theirs, mine = results
        comm = engine.host.select_moe_comm_method(max(counts), vllm_config)  # theirs goes by this rank's count
        right = plain({**theirs, "moe_comm_type": comm, "moe_comm_method": ("method", comm)})
        right["mmrs_fusion"] &= settings["tp"] <= 8  # as in v1
        assert mine == right, settings
        corrected |= {name for name in right if right[name] != theirs[name]}
    assert corrected == {"moe_comm_type", "moe_comm_method", "mmrs_fusion"}
    assert ours.set_additional_forward_context(None, engine.configure(v2=False), None) == {}


def test_our_mask_covers_the_padding_where_theirs_falls_short(engine):
    for code, length in ((engine.host, 100), (ours, 104)):
        vllm_config = engine.configure(tp=8, max_batched_tokens=100)
        code.set_mc2_mask(vllm_config, "cpu")
        mask = attributes(engine, code, vllm_config, 100)["mc2_mask"]
        assert (len(mask), sum(mask)) == (length, 100)


def test_an_unknown_token_count_comes_from_the_attention_metadata(engine):
    vllm_config, layer = engine.configure(tp=8, dp=2, flashcomm1=True), NS(num_actual_tokens=11)
    with pytest.raises(TypeError):
        attributes(engine, engine.host, vllm_config, None, metadata=layer)
    for metadata, tokens in ((layer, 11), ({"layer": layer}, 11), (None, 0)):
        got = attributes(engine, ours, vllm_config, None, metadata=metadata)
        assert (got["moe_comm_type"].name, got["num_tokens"], sum(got["mc2_mask"])) == ("MC2", tokens, tokens)
    theirs = attributes(engine, engine.host, vllm_config, None, [16, 40], layer)
    assert attributes(engine, ours, vllm_config, None, [16, 40], layer) == theirs | {"num_tokens": 11}
    theirs, mine = (attributes(engine, code, vllm_config, None, [16, 40]) for code in (engine.host, ours))
    assert mine == theirs | {"num_tokens": 0, "padded_num_tokens": 40, "mc2_mask": [False] * 40}


def test_configuring_twice_leaves_nothing_stale_and_keeps_a_mask_that_fits(engine):
    vllm_config = engine.configure(tp=2, max_requests=8, max_batched_tokens=64)
    engine.host.set_mc2_tokens_capacity(vllm_config, 32, 1)
    assert engine.host.get_mc2_tokens_capacity() == 8  # theirs keeps the first
    engine.adopt()
    address = ours.get_mc2_mask().data_ptr()
    assert ours.select_moe_comm_method(16, vllm_config).name == "ALLTOALL"
    ours.set_mc2_tokens_capacity(vllm_config, 32, 1)
    ours.set_mc2_mask(vllm_config, "cpu")
    assert ours.select_moe_comm_method(16, vllm_config).name == "MC2"
    assert ours.get_mc2_mask().data_ptr() == address
    vllm_config.scheduler_config.max_num_batched_tokens = 128
    ours.set_mc2_mask(vllm_config, "cpu")
    assert len(ours.get_mc2_mask()) == 128


def test_a_reserved_mask_that_is_too_short_gives_way_to_a_spare_at_a_fixed_address(engine):
    vllm_config, addresses = engine.configure(tp=8, max_batched_tokens=100), set()
    for tokens in (100, 97):
        with ours.set_ascend_forward_context(None, vllm_config, tokens):
            assert engine.context.mc2_mask.tolist() == [row < tokens for row in range(104)]
            addresses.add(engine.context.mc2_mask.data_ptr())
    assert len(addresses) == 1


def test_a_draft_is_planned_by_whether_it_has_experts_itself(engine):
    settings = {"tp": 4, "dp": 2, "experts": 0, "draft": MOE_DRAFT}
    assert "moe_comm_type" not in attributes(engine, engine.host, engine.configure(**settings), 5, is_draft_model=True)
    engine.adopt()
    got = attributes(engine, ours, engine.configure(**settings), 5, [5, 9], is_draft_model=True)
    assert (got["moe_comm_type"].name, got["mc2_mask"]) == ("MC2", [True] * 5 + [False] * 7)
    got = attributes(engine, ours, engine.configure(tp=4, draft=DENSE_DRAFT), 5, is_draft_model=True)
    assert not {"moe_comm_type", "mc2_mask"} & set(got)


@pytest.mark.parametrize("v2", [False, True])
def test_with_the_released_lines_layers_read_and_write_the_extras_of_either_runner(engine, v2):
    engine.adopt()
    vllm_config, extras = engine.configure(tp=8, v2=v2), ours._EXTRA_CTX
    engine.platform_hook = engine.platform.NPUPlatform.set_additional_forward_context
    with (engine.set_forward_context if v2 else engine.host.set_ascend_forward_context)(None, vllm_config, 5):
        assert (extras.moe_comm_type.name, extras.padded_num_tokens, extras.mc2_mask.sum()) == ("MC2", 8, 5)
        extras.capturing = True
        assert (engine.context.additional_kwargs if v2 else vars(engine.context))["capturing"] is True
    assert {getattr(engine.host, name, engine.platform_hook) for name in ours.__all__} == {
        getattr(ours, name) for name in ours.__all__
    }


def test_a_nested_context_puts_the_mask_back(engine):
    vllm_config = engine.configure(tp=8)
    with ours.set_ascend_forward_context(None, vllm_config, 7):
        attributes(engine, ours, vllm_config, 2)
        assert ours._EXTRA_CTX.mc2_mask.sum() == 7


def test_the_drop_ins_take_the_arguments_of_the_originals(engine):
    engine.host.set_additional_forward_context = engine.their_hook
    for name in ours.__all__:
        theirs = list(inspect.signature(getattr(engine.host, name)).parameters)
        assert list(inspect.signature(getattr(ours, name)).parameters)[: len(theirs)] == theirs


def test_an_unknown_interface_is_explained(engine):
    vllm_config = engine.configure(tp=2)
    with pytest.raises(InterfaceError, match=r"was given novelty.*0\.23\.0"):
        attributes(engine, ours, vllm_config, 1, novelty=1)
    with pytest.raises(InterfaceError, match="was given novelty"):
        ours.set_additional_forward_context(None, vllm_config, None, novelty=1)
    del vllm_config.parallel_config.enable_expert_parallel
    with pytest.raises(InterfaceError, match="enable_expert_parallel"):
        attributes(engine, ours, vllm_config, 1)
    engine.device = NS(_name_="A9")
    with pytest.raises(InterfaceError, match=r"device type is .*A9"):
        ours.select_moe_comm_method(1, vllm_config)
