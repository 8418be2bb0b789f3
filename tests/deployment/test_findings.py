"""Findings other than a framework's refusals, and the cost of a request."""

import pickle

import attrs
import pytest

from eeplan import Model, PlanError, deployment
from tests.deployment.scripts import NIXL, PULL, only, pair, report, said

MLA = "deepseek-v3"


@pytest.mark.parametrize(
    ("launch", "model", "cause", "cure"),
    [
        ("vllm serve m -tp 12", MLA, "the model's 128 attention heads", "--tensor-parallel-size 8 or 16"),
        ("vllm serve m -tp 6", "minimax-m2", "8 KV heads", "--tensor-parallel-size 4 or 8"),
        ("vllm serve m -tp 4 -dcp 3", MLA, "does not divide", "--decode-context-parallel-size 2 or 4"),
        ("vllm serve m -tp 4 -dcp 2", "qwen3-30b-a3b", "copies", "--decode-context-parallel-size 1, or --tensor"),
        ("vllm serve m -tp 3 -dcp 2", MLA, "does not divide", "--tensor-parallel-size 2 or 4"),
        ("vllm serve m -pp 64", MLA, "61 layers", "--pipeline-parallel-size 48"),
        ("vllm serve m -tp 128 -dp 4096", MLA, "16,384 ranks", "--data-parallel-size 128"),
        ("vllm serve m -ep", "llama-3.1-70b", "without experts", "leave it out"),
        ("VLLM_PP_LAYER_PARTITION=33,29 vllm serve m -pp 2", MLA, "adds up to 62", "VLLM_PP_LAYER_PARTITION=33,28"),
        ("VLLM_PP_LAYER_PARTITION=33,28 vllm serve m -pp 4", MLA, "2 stages", "PARTITION=15,15,16,15"),
        ("SGLANG_PP_LAYER_PARTITION=61 sglang serve --pp-size 4", MLA, "1 stages", "PARTITION=15,15,15,16"),
        ("sglang serve --tp 8 --dp 3 --enable-dp-attention", MLA, "3 attention groups", "--tp-size 6 or 12"),
        ("sglang serve --tp 6 --attn-dp-size 2", MLA, "attention tp of 3", "--tp-size 4 or 8"),
        ("sglang serve --tp 8 --ep 3", MLA, "does not divide", "--ep-size 2 or 4"),
    ],
)
def test_impossible(launch, model, cause, cure):
    message = only(launch, model)
    assert message.startswith("impossible: ") and cause in message and cure in message.partition("; ")[2]


def test_what_needs_no_model_is_checked_without_one():
    text = pair("VLLM_PP_LAYER_PARTITION=1,2,3 : -pp 2", "-tp 4 -dcp 3")
    assert len(said(text, None)) == 2
    assert "pass --model" in only(text, None, "warning")


@pytest.mark.parametrize(
    ("name", "known"),
    [("/w/DeepSeek-V3-w8a8/", True), ("meta-llama/Meta-Llama-3.1-70B-Instruct", True), ("DeepSeek-V3-Lite", False)],
)
def test_a_preset_is_used_only_if_the_name_is_its(name, known):
    assert bool(said(f"vllm serve {name} -tp 3", None)) == known


def test_an_unmodelled_cache_is_named_and_the_rest_checked():
    model = attrs.evolve(Model.preset(MLA), groups=(), unmodelled="a strange cache")
    assert "a strange cache" in only(pair("-tp 3"), model, "warning")
    assert "128 attention heads" in only(pair("-tp 3"), model)


def sizes(prefill=None, decode=None):
    one = {"tp_size": 1, "dp_size": 1}
    return {"prefill": one | (prefill or {}), "decode": one | (decode or {})}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (pair("--kv-cache-dtype fp8"), "use --kv-cache-dtype fp8 on both"),
        (pair("--dtype half", "--dtype bfloat16"), "use --dtype half on both"),
        (pair().replace(NIXL, "LMCacheConnectorV1", 1), "use kv_connector=LMCacheConnectorV1"),
        (pair("--disaggregation-transfer-backend nixl", "", "sglang"), "backend nixl on both"),
        (pair().splitlines()[0] + pair(connector="sglang").splitlines()[1], "prefill runs vllm and decode sglang"),
        (pair().replace("serve m", "serve /m", 1), "compares them as text"),
        (pair("-tp 2", "", PULL, sizes()), "use tp_size=2"),
        (pair("", "-dp 2", PULL, sizes()), "use dp_size=2"),
        (pair("-pp 2", "", PULL, sizes()), "use pp_size=2"),
        (pair("", "", PULL, sizes(decode={"tp_size": None})), "add kv_connector_extra_config.decode.tp_size=1"),
        (pair("", "", PULL, sizes({"tp_size": "1"})), "without quotes"),
        (pair("-pp 2", "", PULL, sizes({"pp_size": 2, "pp_layer_partition": "20,28"})), "pp_layer_partition=24,24"),
        ("# prefill\n" + pair().replace("consumer", "producer").replace("\n", "\n# decode\n", 1), "=kv_consumer"),
    ],
)
def test_sides_that_disagree(text, words):
    assert words in only(text)


@pytest.mark.parametrize(
    ("text", "model", "words"),
    [
        (pair("VLLM_PP_LAYER_PARTITION=33,28 : -pp 2", "", PULL), MLA, "pp_layer_partition=33,28"),
        (pair("--block-size 64", "", PULL), MLA, "replaces --block-size 64 by 128"),
        (pair("--page-size 64", "", "sglang"), MLA, "use --page-size 64 here too"),
        (pair("--kv-cache-dtype bf16", "", "sglang"), MLA, "--kv-cache-dtype bf16 on both"),
        (pair(connector="sglang").replace("path m", "path n", 1), MLA, "--model-path n on both"),
        (pair().splitlines()[0], MLA, "no server is decode"),
    ],
)
def test_doubts_are_warnings(text, model, words):
    assert words in only(text, model, "warning")
    assert not said(text, model)


def on_hosts(text, first, second):
    return text.replace("--host 192.0.2.1", first).replace("--host 192.0.2.2", second)


@pytest.mark.parametrize(
    ("first", "second", "in_one_script", "in_two"),
    [
        ("--host a", "--host A", "error", "error"),
        ("--host a", "--host b", None, None),
        ("--host localhost", "--host 127.0.0.1", "error", "error"),
        ("--host 0.0.0.0", "", "error", "warning"),
        ("--host 0.0.0.0", "--host b", "error", "warning"),
        ("--host $H", "--host $H", "error", "warning"),
        ("--host $A", "--host $B", "warning", "warning"),
    ],
)
def test_ports_clash_only_on_one_machine(first, second, in_one_script, in_two):
    text = on_hosts(pair(connector="sglang"), first, second)
    for scripts, severity in ((text, in_one_script), (dict(zip("ab", text.splitlines(), strict=True)), in_two)):
        found = [f for f in report(scripts).findings if f.kind == "ports"]
        assert [f.severity for f in found] == [severity] * bool(severity)
        assert all(f.message.endswith("use --port 30001") for f in found)


def test_each_rank_has_a_kv_port():
    text = on_hosts(pair("-tp 4 -dp 2 --port 1", "-tp 2", PULL, kv_port=100), "", "")
    assert "ports 100-107; use kv_port=108" in only(text)
    assert not said("108".join(text.rsplit("100", 1)))
    assert "ports end at 65535" in only(pair("-tp 8", "", PULL, kv_port=65530))
    assert "--port 101 takes port 101" in only(pair("-tp 2 --port 101", "", PULL, kv_port=100))


def test_ranks_of_one_instance_do_not_clash():
    launch = pair("-tp 2 -dp 4 --data-parallel-rank $r --port 800$r", "", PULL).splitlines()[0]
    assert not said(f"for r in 0 1 2 3; do {launch} done")
    assert len(said(f"for r in 0 0; do {launch} done")) == 2
    nodes = "sglang serve --tp 16 --nnodes 2 --disaggregation-mode prefill --node-rank"
    assert not said(f"{nodes} 0\n{nodes} 1")
    assert "--disaggregation-bootstrap-port 8999" in only(f"{nodes} 0 &\n{nodes} 0 --port 1")


def test_the_region_limit():
    def deep(layers):
        keys = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
        return Model.from_hf_config({"num_hidden_layers": layers, **keys})

    assert not said(pair(connector=PULL), deep(85))
    prefill, decode = said(pair(connector=PULL), deep(86))
    assert "258 memory regions" in prefill and "use --pipeline-parallel-size 2" in prefill
    assert "pipeline" not in decode
    packed = "--additional-config.enable_sparse_sfa_c8 true"
    assert not said(pair(packed, packed, PULL), deep(86))


ASCEND = "vllm serve m --quantization ascend -ep -tp 8 -dp 4"


def test_the_mc2_mask():
    text = f"{ASCEND} --max-num-batched-tokens 100 --max-num-seqs 100 --enforce-eager"
    assert only(text, MLA).endswith("use --max-num-batched-tokens 104")
    assert not said(text.replace("tokens 100", "tokens 104"), MLA)
    assert not said(text.replace("--quantization ascend", ""), MLA)
    assert said(text.replace("--quantization ascend", ""), MLA, device="a3")
    assert "mc2 mask" in only(text.replace("seqs 100", "seqs 8"), MLA, "warning")  # A full batch is past MC2.


def test_the_mc2_capacity():
    text = f"{ASCEND} --max-num-seqs 64 -sc.num_speculative_tokens 1 -cc.cudagraph_capture_sizes [8,96]"
    message = only(text, MLA, "warning")
    assert "128 tokens, past the mc2 capacity of 96" in message and "use --max-num-seqs 48, or capture" in message
    assert not said(text.replace("seqs 64", "seqs 48"), MLA, "warning")
    assert any("on a3, MC2 up to 96 tokens, then ALLTOALL" in note for note in said(text, MLA, "note"))
    assert not said(f"VLLM_ASCEND_ENABLE_FUSED_MC2=1 {text}", MLA, "warning", device="a3")


def test_expert_slots():
    assert "use num_redundant_experts=32" in only("vllm serve m -ep --enable-eplb -dp 36", MLA)
    assert "too few expert slots" in only("vllm serve m -ep -dp 16", "mixtral-8x7b")
    assert "do not fill 36 ranks" in only("vllm serve m -ep -dp 36", MLA, "warning")
    text = "sglang serve --tp 72 --dp 72 --enable-dp-attention --moe-a2a-backend deepep"
    assert "use --ep-num-redundant-experts 32" in only(text, MLA)
    assert not said(f"{text} --ep-num-redundant-experts 32", MLA)


def test_the_smallest_size():
    text = "vllm serve m -ep --enable-eplb --enable-elastic-ep -tp 4 -dp 2 --data-parallel-backend ray"
    assert only(text, severity="warning").endswith("to reach 1, use num_redundant_experts=128 in --eplb-config")
    notes = said(f"{text} --eplb-config.num_redundant_experts 128", severity="note")
    assert any("shrink to is --data-parallel-size 1 (4 ranks)" in note for note in notes)


def test_the_cost_of_a_request():
    text = pair("-tp 4 -dcp 4 --cp-kv-cache-interleave-size 128", "-tp 2", PULL)
    (cost,) = deployment.check(deployment.read_scripts({"a": text}), Model.preset(MLA), tokens=1024, link_gbps=8).costs
    one_copy = 61 * 1024 * 576 * 2
    assert (cost.total_bytes, cost.sender_bytes, cost.receiver_bytes) == (2 * one_copy, one_copy // 2, one_copy)
    assert cost.descriptors == 2 * 61 * 8 * 2  # ranks, layers, blocks, and latent and rope
    assert cost.seconds == pytest.approx(one_copy / 1e9)
    assert (cost.prefill_hit_tokens, cost.decode_hit_tokens) == (512, 128)


def test_vllm_moves_a_block_of_heads_at_once():
    (cost,) = report(pair("-tp 2", "-tp 4")).costs
    assert cost.descriptors == 4 * 48 * 4096 // 16


def test_draft_layers_move_if_both_sides_speculate():
    mtp = "-sc.method mtp"
    totals = [report(pair(*sides, PULL), MLA).costs[0].total_bytes for sides in ((mtp, mtp), ("", mtp))]
    assert totals[0] * 61 == totals[1] * 62


def test_a_cache_type_that_the_model_lacks_is_stated():
    text = pair("--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3")
    note = "sizes are for a cache of bfloat16, not fp8"
    assert note in said(text, severity="note")
    assert note not in said(text, Model.preset(MLA, dtype="fp8"), "note")


def test_a_report_is_a_value_that_shows_itself():
    one, other = (report({"<b>.sh": pair("-tp '<script=1>\x1b'")}) for _ in range(2))
    assert one == other == pickle.loads(pickle.dumps(one)) and hash(one) == hash(other)
    assert not one.ok and one.records()[0]["severity"] == "error"
    assert "&lt;script=1&gt;" in one._repr_html_() and "<b>" not in one._repr_html_() + one.deployment._repr_html_()
    assert "\x1b" not in str(one)


@pytest.mark.parametrize("options", [{"tokens": 0}, {"link_gbps": float("nan")}, {"link_gbps": 0}, {"model": MLA}])
def test_bad_options(options):
    with pytest.raises(PlanError, match=next(iter(options))):
        deployment.check(deployment.read_scripts({"a": pair()}), **options)
