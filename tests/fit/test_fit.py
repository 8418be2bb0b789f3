"""`plan_fit` and `eeplan fit`."""

import json
import pickle
import shlex

import attrs
import pytest

from eeexec.cli import main
from eeplan import PlanError, deployment
from eeplan.fit import plan_fit
from eeplan.weights import Checkpoint, least_rank_bytes, rank_bytes
from tests.vllm.servers import transfer_config

GIB = 2**30
DEEPSEEK = Checkpoint.preset("deepseek-v3")
LLAMA = Checkpoint.preset("llama-3.1-70b")
QWEN = Checkpoint.preset("qwen3-235b-a22b")


@pytest.fixture
def eeplan(capsys):
    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def by_name(fit):
    return {str(candidate): candidate for candidate in fit.layouts}


def refusals(report):
    return [each for each in report.findings if each.severity == "error" and each.kind in ("impossible", "refused")]


def only(checkpoint, **options):
    (candidate,) = plan_fit(checkpoint, **{"memory_gib": 80, "pp": 1, "dp": 1, "pcp": 1, "dcp": 1} | options).layouts
    return candidate


def test_a_dense_model_by_hand():
    fit = plan_fit(LLAMA, devices=4, memory_gib=80, pcp=1)
    assert fit.parameters == 70_553_706_496
    assert list(by_name(fit)) == ["tp=2, dp=2", "tp=4", "tp=1, pp=2, dp=2", "tp=2, pp=2", "tp=1, pp=4"]
    assert list(map(str, fit.too_large)) == ["tp=1, dp=4"]
    half = fit.layouts[0]
    assert half.weight_bytes == pytest.approx(fit.parameters, rel=1e-4)
    assert half.kv_bytes == 72 * GIB - half.weight_bytes
    assert half.total_kv_tokens == 2 * half.kv_tokens == 2 * (half.kv_bytes // (80 * 4 * 2 * 128 * 2))


@pytest.mark.parametrize("framework", ["vllm", "vllm-ascend", "sglang"])
@pytest.mark.parametrize("name", ["deepseek-v4-flash", "gpt-oss-120b", "qwen3-next-80b-a3b"])
def test_every_layout_uses_all_devices_and_overfills_none(name, framework):
    checkpoint = Checkpoint.preset(name)
    fit = plan_fit(checkpoint, devices=12, memory_gib=32, framework=framework, tokens=32_000)
    assert fit.ok and len(by_name(fit)) == len(fit.layouts)
    for each in fit.layouts:
        assert each.layout.ranks * each.dp == 12 and each.layout.convention == framework
        assert each.weight_bytes == rank_bytes(checkpoint, each.layout, dp=each.dp, ep=each.ep)
        assert each.weight_bytes >= least_rank_bytes(checkpoint, each.layout, dp=each.dp)
        if each.layout.pp == 1:
            request = max(each.layout.cache_bytes(checkpoint.model(), 32_000))
            requests = each.kv_tokens // 32_000
            assert requests * request <= fit.usable_bytes - each.weight_bytes < (requests + 1) * request


def test_the_stage_with_the_least_room_for_its_layers_decides():
    """DeepSeek's first stage has one layer more, and its second more experts."""
    split = only(DEEPSEEK, devices=16, pp=2, ep=8)
    assert split.kv_tokens == split.kv_bytes // (30 * 1152)


def test_copies_of_a_head_add_no_tokens_until_dcp_deals_them():
    layouts = by_name(plan_fit(QWEN, devices=16, memory_gib=80, pp=1, pcp=1, ep=16))
    assert layouts["tp=16, ep=16, dcp=4"].kv_tokens // 4 == layouts["tp=16, ep=16"].kv_tokens
    assert layouts["tp=4, dp=4, ep=16"].total_kv_tokens > 3.5 * layouts["tp=16, ep=16"].total_kv_tokens
    assert "tp=4, dp=4, ep=16, dcp=2" not in layouts


def test_each_option_changes_what_it_should():
    def deepseek(**options):
        return only(DEEPSEEK, devices=16, ep=16, **options)

    plain = deepseek()
    assert deepseek(dtype="fp8").kv_tokens // 2 == plain.kv_tokens
    assert deepseek(utilization=1).kv_bytes == plain.kv_bytes + 8 * GIB
    assert deepseek(redundant=16).expert_bytes == plain.expert_bytes // 16 * 17
    drafting = deepseek(draft=True)
    assert drafting.weight_bytes > plain.weight_bytes and drafting.kv_tokens == drafting.kv_bytes // (62 * 1152)


def test_a_float32_checkpoint_is_served_in_half_precision():
    wide = Checkpoint.from_hf_config(LLAMA.config | {"dtype": "float32"})
    assert only(wide, devices=8) == only(LLAMA, devices=8)


def test_experts_are_dealt_only_as_the_framework_can():
    def sizes(checkpoint, **options):
        return {each.ep for each in plan_fit(checkpoint, memory_gib=80, pp=1, pcp=1, **options).layouts}

    mixtral = Checkpoint.preset("mixtral-8x7b")
    assert sizes(mixtral, devices=16) == {1}
    assert sizes(mixtral, devices=16, framework="sglang") == {1, 8}
    assert sizes(QWEN, devices=48, redundant=16) == {48}
    assert sizes(QWEN, devices=48, redundant=8) == set()


@pytest.mark.parametrize("checkpoint", [DEEPSEEK, QWEN], ids=["mla", "gqa"])
def test_check_takes_a_launch_exactly_if_fit_lists_its_connector(checkpoint):
    verdicts = set()
    for each in plan_fit(checkpoint, devices=16, memory_gib=80, pcp=1).layouts[::3]:
        for role, accepted in (("kv_producer", each.prefill), ("kv_consumer", each.decode)):
            transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
            flags = "-tp {tp} -pp {pp} -dp {dp} -dcp {dcp}".format(**each.sizes) + " -ep" * (each.ep > 1)
            script = f"vllm serve model {flags} --kv-transfer-config '{transfer}'"
            report = deployment.check(deployment.read_scripts({"launch.sh": script}), checkpoint.model())
            assert ("NixlConnector" in accepted) == (not refusals(report)), script
            verdicts.add("NixlConnector" in accepted)
    assert verdicts == {True, False}


@pytest.mark.parametrize(("checkpoint", "devices", "needed"), [(DEEPSEEK, 8, 16), (LLAMA, 1, 2), (QWEN, 3, 8)])
def test_where_nothing_fits_the_advice_does(checkpoint, devices, needed):
    fit = plan_fit(checkpoint, devices=devices, memory_gib=80)
    assert not fit.ok and fit.devices_needed == needed and f"fits on {needed} such" in str(fit)
    assert plan_fit(checkpoint, devices=needed, memory_gib=80).ok


def test_weights_that_leave_no_room_for_a_request_do_not_fit():
    fit = plan_fit(LLAMA, devices=2, memory_gib=80, tokens=128_000)
    assert not fit.ok and 30_000 < fit.too_large[0].kv_tokens < 128_000


def test_a_chosen_layout_that_is_impossible_says_why():
    fit = plan_fit(DEEPSEEK, devices=32, memory_gib=80, tp=32, pp=1, dp=1, pcp=1)
    assert not fit.ok and not fit.too_large and "18432, cannot be cut into 32" in str(fit)


def test_a_cache_that_is_not_modelled_claims_no_tokens():
    odd = Checkpoint.from_hf_config(LLAMA.config | {"model_type": "novel", "window_size": 5}, nbytes=100 * GIB)
    fit = plan_fit(odd, devices=2, memory_gib=80)
    assert fit.ok and {each.kv_tokens for each in fit.layouts} == {None} and "only its weights" in str(fit)
    assert fit.figure().axes


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 0},
        {"devices": 8.0},
        {"devices": 10**6},
        {"memory_gib": float("nan")},
        {"memory_gib": 10**400},
        {"memory_gib": "80"},
        {"utilization": 90},
        {"framework": "trtllm"},
        {"tokens": 0},
        {"dtype": "fp3"},
        {"draft": "no"},
        {"redundant": -1},
        {"redundant": 8},
        {"tp": 3},
        {"ep": 8},
        {"checkpoint": "llama-3.1-70b"},
    ],
    ids=lambda options: str(options)[:30],
)
def test_bad_input_is_refused_by_field(options):
    with pytest.raises(PlanError) as refusal:
        plan_fit(**{"checkpoint": LLAMA, "devices": 8, "memory_gib": 80} | options)
    assert [refusal.value.field] == list(options) and refusal.value.cure


def test_a_fit_is_a_value():
    fit = plan_fit(LLAMA, devices=4, memory_gib=80)
    assert {fit, pickle.loads(pickle.dumps(fit)), plan_fit(LLAMA, devices=4, memory_gib=80.0)} == {fit}
    assert len(json.loads(json.dumps(fit.records()))) == len(fit.layouts)


def texts(figure):
    return [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


def test_the_picture_has_a_lane_for_each_layout_that_fills_a_device():
    fit = plan_fit(attrs.evolve(LLAMA, name="<b>$x$"), devices=4, memory_gib=80, pcp=1)
    memory = fit.figure().axes[0]
    assert [label.get_text() for label in memory.get_yticklabels()] == list(by_name(fit))
    widths = [path.get_extents().width for path in memory.collections[0].get_paths()]
    assert widths[0] == pytest.approx(fit.layouts[0].weight_bytes / GIB) and sum(widths) == pytest.approx(5 * 80)
    shown = fit._repr_mimebundle_()
    assert shown["image/png"] and "<b>" not in shown["text/html"]


def test_the_picture_of_a_model_that_does_not_fit():
    assert "weights past the limit" in texts(plan_fit(LLAMA, devices=1, memory_gib=80).figure())
    assert "Impossible" in texts(plan_fit(DEEPSEEK, devices=32, memory_gib=80, tp=32, pp=1, dp=1, pcp=1).figure())[0]


def test_the_command_s_json(eeplan):
    status, out, err = eeplan("fit --model deepseek-ai/DeepSeek-R1 --devices 16 --memory-gib 80 --json")
    answer = json.loads(out)
    assert (status, err, answer["parameters"]) == (0, "", 671_026_404_352) and "from its name" in answer["notes"][0]
    assert answer["layouts"][0].keys() >= {"tp", "pp", "dp", "ep", "pcp", "dcp", "weight_bytes", "kv_tokens"}
    assert "NixlConnector" in answer["layouts"][0]["prefill"] and type(answer["layouts"][0]["decode"]) is list


def test_the_status_is_1_if_nothing_fits(eeplan):
    line = "fit --model deepseek-v3 --devices 8 --memory-gib 80"
    status, out, _ = eeplan(f"{line} --json")
    assert status == 1 and json.loads(out)["layouts"] == []
    status, out, _ = eeplan(f"{line} --precision nvfp4")
    assert status == 0 and "counted as nvfp4" in out


def test_long_tables_are_cut_unless_all_is_asked_for(eeplan):
    line = "fit --model deepseek-v3 --devices 16 --memory-gib 80GiB"
    _, short, _ = eeplan(line)
    _, whole, _ = eeplan(f"{line} --all")
    assert "--all" in short and "--all" not in whole and whole.count("\n") > short.count("\n")


def test_a_family_that_is_not_counted_asks_for_its_size(eeplan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN.config | {"model_type": "novel"}))
    line = f"fit --model {tmp_path} --devices 8 --memory-gib 80 --json"
    status, _, err = eeplan(line)
    assert status == 2 and "'novel'" in err and "--checkpoint-gib" in err
    status, out, _ = eeplan(f"{line} --checkpoint-gib 438 --tp 8 --ep 8")
    answer = json.loads(out)
    assert status == 0 and answer["parameters"] is None
    assert answer["layouts"][0]["weight_bytes"] == pytest.approx(only(QWEN, devices=8, ep=8).weight_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("5000", 5000), ("32k", 32_000), ("32K", 32_768), ("1.5k", 1500), ("0.1m", 10**5), ("1_000", 1000)],
)
def test_tokens_are_spelt_as_in_vllm(eeplan, text, tokens):
    _, out, _ = eeplan(f"transfer --model smollm2-135m --prefill tp=1 --decode tp=1 --tokens {text} --json")
    assert json.loads(out)["tokens"] == tokens


@pytest.mark.parametrize(
    "flag", ["--tokens 32x", "--tokens k", "--memory-gib 0", "--memory-gib 80MB", "--memory-gib inf"]
)
def test_a_size_that_cannot_be_read_is_bad_input(eeplan, flag):
    status, _, err = eeplan(f"fit --model llama-3.1-8b --devices 1 --memory-gib 80 {flag}")
    assert status == 2 and "write" in err


@pytest.mark.parametrize("decode", ["-dp 8", "-tp 2 -dp 4", "-tp 4 -dp 2", "-tp 8", "-tp 8 -dcp 2"])
def test_check_takes_each_pair_that_the_notebook_compares(decode):
    script = ""
    for flags, role in (("-tp 4 -pp 2", "kv_producer"), (f"{decode} -ep", "kv_consumer")):
        script += f"vllm serve model {flags} --kv-transfer-config '{json.dumps(transfer_config(role))}' &\n"
    report = deployment.check(deployment.read_scripts({"launch.sh": script}), QWEN.model())
    assert report.costs and not refusals(report)
