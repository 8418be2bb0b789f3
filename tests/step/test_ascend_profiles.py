"""Plans and the drop-ins against the wheels of vllm-ascend over random engines, and the plugin's part `step`."""

import dataclasses
import random
from collections import Counter
from types import SimpleNamespace as NS

import attrs
import pytest
import torch

from eeexec.frameworks import InterfaceError, _plugin
from eeexec.frameworks.vllm_ascend import _step_profile
from eeexec.frameworks.vllm_ascend import forward_context as ours
from eeexec.frameworks.vllm_ascend._step_part import PATCHES
from eeplan import step
from tests.peers import versions
from tests.peers.ascend_forward import ascend
from tests.peers.source import installed, module

pytestmark = pytest.mark.interface
each_version = pytest.mark.parametrize("version", versions("vllm-ascend"))

QUANTIZATIONS = ["none", "w8a8", "w4a8mxfp", "w4a8mxfp", "w8a8mxfp", "w4a4mxfp", "w4a16mxfp"]


@pytest.fixture
def engine():
    """The newest release, which selects by hardware profile."""
    with ascend(versions("vllm-ascend")[-1]) as engine:
        yield engine


def draw_settings(draw, profiles):
    """The fields of a `step.Config`, near the edges of every rule."""
    tp = draw.choice([1, 1, 1, 2, 8, 16])
    experts, top_k = draw.choice([0, 64, 399, 400, 400, 1700]), draw.choice([2, 8])
    settings = {
        "device": draw.choice(["a2", "a3", "a5", "310p"]),
        "tp": tp,
        "dp": max(draw.choice([1, 2, 4, 8, 9, 15, 16, 17, 32, 33, 64, 65, 128]) // tp, 1),
        "pp": draw.choice([1, 1, 2]),
        "experts": experts,
        "top_k": top_k,
        "expert_parallel": draw.random() < 0.93,
        "max_batched_tokens": draw.choice([300, 8192, 20_000]),
        "max_requests": draw.choice([7, 256, 5000]),
        "decode_tokens": draw.choice([1, 3]),
        "graph_sizes": draw.choice([(), (), (1, 257)]),
        "prefill_mc2": draw.random() < 0.2,
    }
    if not profiles:
        draft = draw.choice([None, step.Draft(experts=experts, top_k=top_k, fuses=draw.random() < 0.5)])
        quantization = draw.choice([None, "w8a8_dynamic"])
        return settings | {"fused_mc2": draw.randint(0, 2), "quantization": quantization, "draft": draft}
    layers = [draw.choice(QUANTIZATIONS) for _ in range(draw.randint(0, 3))]
    moe_draft = step.Draft(experts=draw.choice([64, 400]), top_k=draw.choice([2, 8]), quantizations=layers)
    fused = draw.random() < 0.5
    return settings | {
        "device": draw.choice(["a2", "a3", "a5", "a5", "a6", "310p"]),
        "draft": draw.choice([None, step.Draft(), moe_draft, moe_draft, moe_draft]),
        "fused_mc2": int(fused),
        "mega_moe": fused and draw.random() < 0.6,
        "deepgemm": draw.random() < 0.2,
        "lora": draw.random() < 0.1,
    }


def name_of(comm):
    return comm and comm.name


def disagreements(engine, devices, seen):
    """Each case where a plan on `devices` is not what the wheel selects. `seen` counts what the wheel did select."""
    draw, host = random.Random(0), engine.host
    for _ in range(1500):
        settings = draw_settings(draw, engine.profiles)
        vllm_config = engine.configure(**settings)
        config = step.Config(**settings | {"device": devices[settings["device"]]})
        if config.fused_capacity != host.get_mc2_tokens_capacity():
            yield settings, "capacity"
        edge = min(host.get_mc2_tokens_capacity(), 512 * config.tp)
        for tokens in {min(count, config.max_tokens) for count in (1, edge, edge + 1)}:
            counts = [tokens] * config.dp
            theirs = name_of(host.select_moe_comm_method(tokens, vllm_config))
            seen[settings["device"], theirs] += 1
            if name_of(step.plan_forward(config, tokens, counts, eager=True).moe_comm) != theirs:
                yield settings, tokens
            if engine.profiles and config.draft:
                whole, layers = host.select_draft_moe_comm_routes(tokens, engine.draft_config)
                plan = step.plan_forward(config, tokens, counts, eager=True, draft=True)
                if list(map(name_of, [plan.moe_comm, *plan.layer_comms])) != list(
                    map(name_of, [whole, *layers.values()])
                ):
                    yield settings, tokens, "draft"
                seen["layers differ"] += len(set(layers.values())) > 1


@each_version
def test_plans_equal_their_selection_on_random_engines(version):
    counts = Counter()
    with ascend(version) as engine:
        assert list(disagreements(engine, step.PROFILES if engine.profiles else step.DEVICES, counts)) == []
    seen = +counts
    assert {("a3", "FUSED_MC2"), ("a2", "MC2"), ("a5", "ALLTOALL"), ("a5", "ALLGATHER"), ("310p", None)} <= set(seen)
    if engine.profiles:
        assert {("a6", "FUSED_MC2"), ("a6", "MC2"), ("a2", "ALLTOALL"), "layers differ"} <= set(seen)


def with_kernel(name, index, **change):
    kernels = list(step.PROFILES[name].kernels)
    kernels[index] = attrs.evolve(kernels[index], **change)
    return attrs.evolve(step.PROFILES[name], kernels=kernels)


WRONG_RULES = {
    "A2 as in 0.23": step.DEVICES["a2"],
    "A5 as in 0.23": step.DEVICES["a5"],
    "A6 with MegaMoE": attrs.evolve(step.PROFILES["a2"], name="a6"),
    "A6 with 25 experts a rank": attrs.evolve(step.PROFILES["a6"], mc2_max_experts_per_rank=25),
    "fused on 33 ranks": with_kernel("a6", 0, max_ranks=33),
    "MegaMoE on 65 ranks": with_kernel("a3", 0, max_ranks=65),
    "smaller MegaMoE buffers": with_kernel("a2", 0, tokens_per_rank=16_383),
    "DeepGEMM for any MXFP draft": with_kernel("a5", 0, draft_quantizations=["w4a8mxfp", "w8a8mxfp"]),
    "MegaMoE for any draft": with_kernel("a5", 1, draft_quantizations=[]),
}


@pytest.mark.parametrize("device", WRONG_RULES.values(), ids=WRONG_RULES)
def test_the_comparison_catches_a_wrong_rule(engine, device):
    assert any(disagreements(engine, step.PROFILES | {device.name: device}, Counter()))


def test_the_comparison_catches_a_wrong_rule_for_0_23():
    with ascend("0.23.0") as engine:
        assert any(disagreements(engine, step.DEVICES | {"a5": step.PROFILES["a5"]}, Counter()))


def answers(engine, vllm_config, settings, counts):
    """All that the runner gets from whichever code is in place."""
    host, found = engine.host, {}
    host._mc2_tokens_capacity = None
    host.set_mc2_tokens_capacity(vllm_config, settings["max_requests"], settings["decode_tokens"])
    found["capacity"] = host.get_mc2_tokens_capacity()
    found["unknown count"] = host.select_moe_comm_method(None, vllm_config)
    for kind in (host.QuantType.NONE, host.QuantType.W8A8MXFP):
        found[kind] = host.select_moe_comm_method(max(counts), vllm_config, True, kind)
    found["routes"] = host.select_draft_moe_comm_routes(max(counts), vllm_config)

    engine.platform_hook = engine.platform.NPUPlatform.set_additional_forward_context
    metadata = {"layer": NS(num_actual_tokens=counts[0])}
    for routed, layers, tokens in [(0, None, counts[0]), (1, None, counts[0]), (0, metadata, None), (0, None, None)]:
        if (mask := host.get_mc2_mask()) is not None:
            mask.logical_not_()  # each must write every cell itself
        with (
            host.mrv2_draft_routing_context(engine.draft_config if routed else None),
            host.override_mrv2_in_profile_run(bool(routed)),
            engine.set_forward_context(layers, vllm_config, tokens, torch.tensor(counts)),
        ):
            extras = engine.context.additional_kwargs
        if extras["mc2_mask"] is not None:
            extras["mc2_mask"] = extras["mc2_mask"].numpy().tobytes()
        extras["mmrs_fusion"] &= settings["tp"] <= 8  # a documented difference
        found[routed, layers is None, tokens] = extras
    return found


def vary_beyond_the_plan(draw, engine, vllm_config):
    """Settings that the drop-ins read, and that `step.Config` has no field for."""
    compilation = vllm_config.compilation_config
    if draw.random() < 0.5:
        compilation.decode_cudagraph_capture_request_sizes = [1, 4, 100]
        compilation.max_decode_cudagraph_capture_tokens = draw.choice([None, 2, 90])
        compilation.max_prefill_cudagraph_capture_tokens = draw.choice([None, 128])
    if draw.random() < 0.2:
        vllm_config.parallel_config.world_size_across_dp = draw.choice([2, 16, 64])
    if draw.random() < 0.2:
        vllm_config.kv_transfer_config = NS(kv_role="kv_consumer")
    if draw.random() < 0.2:
        text = vllm_config.model_config.hf_text_config
        vars(text)[draw.choice(["num_experts_per_token", "top_k_experts"])] = vars(text).pop("num_experts_per_tok")
    if engine.draft_config and draw.random() < 0.5:
        engine.draft_config.model_config.draft_moe_quant_type = engine.host.QuantType.W4A8MXFP
    engine.scheduler_config = NS(recompute_scheduler_enable=draw.random() < 0.5)
    engine.ep_group._deepgemm_supported = draw.random() < 0.8
    engine.mega_moe |= draw.random() < 0.2  # installed, whether asked for or not


@pytest.fixture
def load_plugin(monkeypatch):
    monkeypatch.setenv("EEPLAN", "step")
    monkeypatch.setattr(_plugin, "parts_of", lambda framework: {"step": PATCHES} if framework == "vllm-ascend" else {})
    monkeypatch.setattr(_plugin, "_waiting_or_applied", set())
    return _plugin.vllm


def answers_on_random_engines(engine, count):
    draw = random.Random(1)
    for _ in range(count):
        settings = draw_settings(draw, engine.profiles) | {"pcp": draw.choice([1, 1, 2])}
        vllm_config = engine.configure(**settings)
        vary_beyond_the_plan(draw, engine, vllm_config)
        counts = [draw.choice([0, 5, 250, 280]) for _ in range(settings["dp"])]
        yield settings, answers(engine, vllm_config, settings, counts)


@pytest.mark.parametrize(("way", "count"), [("plugin", 800), ("lines", 200)])
def test_the_drop_ins_give_the_runner_what_the_originals_give(engine, load_plugin, way, count):
    theirs = list(answers_on_random_engines(engine, count))
    if way == "plugin":
        load_plugin()
    else:
        engine.adopt()
    masks_added = 0
    for (settings, expected), (_, found) in zip(theirs, answers_on_random_engines(engine, count), strict=True):
        if not settings["experts"]:  # the MoE draft of a dense model gets a mask, a documented difference
            for key, extras in found.items():
                if (
                    isinstance(extras, dict)
                    and extras["moe_comm_type"]
                    and expected[key]["padded_num_tokens"] is not None
                ):
                    assert len(extras["mc2_mask"]) == extras["padded_num_tokens"]
                    extras["mc2_mask"] = None
                    masks_added += 1
        assert found == expected, settings
    assert masks_added


def test_a_layer_reads_its_own_route(engine, load_plugin):
    load_plugin()
    draft = step.Draft(experts=64, top_k=2, quantizations=["w8a8mxfp", "none"])
    vllm_config = engine.configure(device="a5", tp=4, fused_mc2=1, mega_moe=True, draft=draft)
    host, engine.platform_hook = engine.host, engine.platform.NPUPlatform().set_additional_forward_context
    with host.mrv2_draft_routing_context(engine.draft_config), engine.set_forward_context(None, vllm_config, 5):
        for layer, comm in (("layer0", "FUSED_MC2"), ("layer1", "MC2")):
            with host.bind_draft_moe_layer(layer):
                assert host._EXTRA_CTX.moe_comm_type.name == comm


def test_our_mask_covers_the_padding_where_theirs_falls_short(engine):
    vllm_config = engine.configure(tp=8, max_batched_tokens=100)
    for hook, length in ((engine.their_hook, 100), (ours.set_additional_forward_context, 104)):
        assert len(hook(None, vllm_config, None, 100)["mc2_mask"]) == length


def test_without_process_groups_the_hook_gives_what_theirs_does(engine):
    def uninitialized():
        raise AssertionError("no tp group")

    vllm_config = engine.configure()
    engine.host.get_tensor_model_parallel_world_size = uninitialized
    with installed([module("vllm.distributed", **vars(engine.host) | {"__name__": "vllm.distributed"})]):
        assert ours.set_additional_forward_context(None, vllm_config, None) == engine.their_hook(
            None, vllm_config, None
        )


def test_runner_v1s_context_is_refused_by_name(engine):
    with pytest.raises(InterfaceError, match="no model runner v1"), ours.set_ascend_forward_context(None, None):
        pass


@each_version
@pytest.mark.parametrize("order", ["plugin first", "host first", "lines first"])
def test_the_plugin_reaches_every_importer_in_any_order(version, order, load_plugin, capsys):
    runner = module("vllm_ascend.worker.model_runner")
    names = "select_moe_comm_method, set_mc2_mask, set_mc2_tokens_capacity"
    with ascend(version, import_host=False) as engine, installed([runner]):
        if order == "plugin first":
            load_plugin()
        engine.import_host()
        if order == "lines first":
            engine.adopt()
        exec(f"from vllm_ascend.ascend_forward_context import {names}", vars(runner))
        load_plugin()

        for name in names.split(", "):
            assert getattr(runner, name) is getattr(engine.host, name) is getattr(ours, name)
        by_release = "select_draft_moe_comm_routes" if engine.profiles else "set_ascend_forward_context"
        assert getattr(engine.host, by_release) is getattr(ours, by_release)
        vllm_config = engine.configure(tp=8, max_batched_tokens=100, v2=True)
        hook = engine.platform.NPUPlatform().set_additional_forward_context
        extras = hook(attn_metadata=None, vllm_config=vllm_config, dp_metadata=None, num_tokens=100)
    assert (extras["moe_comm_type"].name, len(extras["mc2_mask"])) == ("MC2", 104)
    assert capsys.readouterr().err.count("step replaces") == 2


def with_profile(engine, **change):
    profile = engine.profiles._CURRENT_HARDWARE_PROFILE
    engine.profiles._CURRENT_HARDWARE_PROFILE = dataclasses.replace(profile, **change)


@pytest.mark.parametrize(
    ("drift", "named"),
    [
        (lambda engine: with_profile(engine, moe_comm_policy=NS(_name_="NOVEL")), "policy NOVEL with CANN_MEGAMOE"),
        (lambda engine: with_profile(engine, capabilities=frozenset()), "FUSED_OR_CAPACITY with no MegaMoE"),
        (lambda engine: setattr(engine.host, "_MC2_TOKENS_PER_RANK_LIMIT", 1024), "is 1024, not 512"),
        (lambda engine: setattr(engine.host, "A5_SUPPORT_MEGA_MOE_QUANT_TYPES", [NS(name="FP8")]), "drafts in fp8"),
        (lambda engine: setattr(engine.host, "MoECommType", NS(__members__={"NOVEL": 4})), "differs in .*NOVEL"),
        (lambda engine: setattr(engine.host._ExtraForwardContextProxy, "extra_attrs", ["novel"]), "also has novel"),
        (lambda engine: setattr(engine.host, "set_mc2_mask", lambda novel: None), "set_mc2_mask takes novel"),
        (lambda engine: delattr(engine.host, "select_draft_moe_comm_routes"), "select_draft_moe_comm_routes"),
    ],
)
def test_the_plugin_stops_at_rules_that_have_drifted_and_changes_nothing(engine, load_plugin, drift, named):
    drift(engine)
    before = dict(vars(engine.host))
    with pytest.raises(SystemExit, match=named):
        load_plugin()
    assert vars(engine.host) == before


def test_each_of_their_profiles_is_read_as_ours_of_that_name(engine):
    for kind in engine.profiles.AscendDeviceType:
        engine.profiles._CURRENT_HARDWARE_PROFILE = engine.profiles.get_hardware_profile(kind)
        assert _step_profile.profile_of(engine.host) == kind.name.strip("_").lower()
