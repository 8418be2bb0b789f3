"""Each refusal is in its framework's source, fires on a small case, and names a cure that works."""

import re
from pathlib import Path

import pytest

from eeplan import Model
from eeplan.deployment._flags import OPTIONS, VERSIONS
from eeplan.deployment._rules import RULES
from tests import peers
from tests.deployment.scripts import NIXL, PULL, only, pair, said

GQA, MLA, STATE = "qwen3-30b-a3b", "deepseek-v3", "qwen3-next-80b-a3b"
LAYERWISE, HYBRID = "MooncakeLayerwiseConnector", "MooncakeHybridConnector"
OWN = {"connector": "EeplanConnector", "kv_connector_module_path": "eeexec.frameworks.vllm.connector"}
BLOCKS = "--cp-kv-cache-interleave-size 128"
PLAIN = "--no-enable-prefix-caching --no-enable-chunked-prefill"


def source(framework, file):
    return ((Path(__file__).parents[2] if file.startswith("eeexec") else peers.wheel(framework)) / file).read_text()


def test_rules_are_for_the_versions_that_tests_read():
    assert VERSIONS == peers.VERSIONS


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.evidence[:40])
def test_evidence_is_in_the_source(rule):
    assert rule.evidence in source(rule.source.framework, rule.source.file)


@pytest.mark.parametrize(
    ("framework", "file", "evidence"),
    [
        ("vllm", "vllm/envs.py", f"VLLM_NIXL_SIDE_CHANNEL_PORT: int = {OPTIONS['vllm']['nixl_port'].default}"),
        ("vllm", "vllm/config/kv_transfer.py", f"kv_port: int = {OPTIONS['vllm-ascend']['kv_port'].default}"),
        ("vllm", "vllm/config/cache.py", "DEFAULT_BLOCK_SIZE: ClassVar[int] = 16"),
        ("vllm", "vllm/config/model.py", "if total_num_attention_heads % tensor_parallel_size != 0"),
        ("vllm", "vllm/utils/argparse_utils.py", "processed_args.append(json.dumps(dict_value))"),
        ("vllm", "vllm/model_executor/layers/fused_moe/layer.py", "global_num_experts % ep_size != 0"),
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/nixl/metadata.py", '"model": model_config.model'),
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/nixl/connector.py", 'return "LBHNC"'),
        ("vllm-ascend", "vllm_ascend/utils.py", "Block size is set to 128 if prefix cache or chunked prefill"),
        ("vllm-ascend", "vllm_ascend/utils.py", "config has a conflicting tensor parallel size"),
        ("vllm-ascend", "vllm_ascend/distributed/kv_transfer/utils/utils.py", "MAX_HCCL_REGISTER_REGIONS = 256"),
        ("vllm-ascend", "vllm_ascend/ascend_forward_context.py", "max_num_batched_tokens, dtype=torch.bool"),
        ("vllm-ascend", "vllm_ascend/platform.py", "min(max_num_seqs * decode_query_len, 512)"),
        ("vllm-ascend", "vllm_ascend/eplb/core/eplb_utils.py", "(n_expert + n_redundant) % ep_size must be 0"),
        ("vllm-ascend", RULES[0].source.file, 'assert "dp_size" in decode_parallel_config'),
        ("vllm-ascend", RULES[0].source.file, 'prefill_parallel_config.get("pp_layer_partition")'),
        ("sglang", "sglang/srt/distributed/utils.py", "SGLANG_PP_LAYER_PARTITION"),
        ("sglang", "sglang/srt/layers/moe/fused_moe_triton/layer.py", "_num_global_routed % storage_ep_size == 0"),
    ],
)
def test_other_facts_are_in_the_source(framework, file, evidence):
    assert evidence in source(framework, file)


# connector, model, prefill, decode, what it needs, and the first cure
CASES = [
    (PULL, MLA, "-tp 2", "-tp 4", "at least decode's", "--tensor-parallel-size 2 on decode"),
    (HYBRID, MLA, "-tp 2", "-tp 4", "at least decode's", "--tensor-parallel-size 2 on decode"),
    (PULL, GQA, "", "-pp 2", "no pipeline stages", "--pipeline-parallel-size 1"),
    (HYBRID, GQA, "", "-pp 2", "no pipeline stages", "--pipeline-parallel-size 1"),
    (LAYERWISE, GQA, "-tp 2", "-tp 4", "a multiple of decode's", "--tensor-parallel-size 2 on decode"),
    (PULL, MLA, "-tp 2 -dcp 2", "", "whole blocks", BLOCKS),
    (PULL, "deepseek-v3.2", f"-tp 4 -dcp 2 {BLOCKS}", "", "sparse", "--decode-context-parallel-size 1 or 4"),
    (PULL, MLA, f"-pp 2 -pcp 2 {BLOCKS}", "", "pp or pcp", "--pipeline-parallel-size 1"),
    (PULL, MLA, "-tp 2", f"-tp 2 -dcp 2 {BLOCKS}", "pcp x dcp", "--decode-context-parallel-size 1 on decode"),
    (PULL, MLA, "", f"--block-size 48 {PLAIN}", "divide the other", "--block-size 32 or 64 on decode"),
    (PULL, MLA, f"-tp 2 -dcp 2 --block-size 64 --cp-kv-cache-interleave-size 64 {PLAIN}", f"-tp 2 -dcp 2 {BLOCKS}",
     "each prefill block", "--decode-context-parallel-size 1 on decode"),
    (LAYERWISE, MLA, "", f"-pcp 2 {BLOCKS}", "no pcp", "--prefill-context-parallel-size 1"),
    (LAYERWISE, MLA, "", "-tp 2", "as many copies", "--tensor-parallel-size 1 on decode"),
    (LAYERWISE, MLA, "-tp 2", f"-tp 2 -dcp 2 {BLOCKS}", "decode's dcp", "--decode-context-parallel-size 1 on decode"),
    (LAYERWISE, MLA, "", f"--block-size 64 {PLAIN}", "a multiple of prefill's", "--block-size 128 on decode"),
    (HYBRID, MLA, f"-tp 2 -dcp 2 {BLOCKS}", "", "no context", "--decode-context-parallel-size 1"),
    (HYBRID, STATE, "-tp 2", "", "equal tp", "--tensor-parallel-size 2 on decode"),
    (NIXL, "minimax-m2", "-tp 16", "-tp 24", "one tp to divide", "--tensor-parallel-size 16 or 48 on decode"),
    (NIXL, GQA, "--block-size 32", "", "a multiple of prefill's", "--block-size 32 on decode"),
    (NIXL, GQA, "-tp 2", "--block-size 32", "equal block sizes", "--block-size 16 on decode"),
    (NIXL, GQA, "-tp 8", "-tp 2", "number of KV heads", "--tensor-parallel-size 4 on prefill"),
    (NIXL, GQA, "", "-pp 2", "no pipeline stages", "--pipeline-parallel-size 1"),
    (NIXL, STATE, "-pp 2", "", "recurrent state", "--pipeline-parallel-size 1"),
    (NIXL, MLA, "-pcp 3 -dcp 3", "-tp 2 -dcp 2", "one dcp to divide", "--decode-context-parallel-size 1 on decode"),
    (NIXL, MLA, "-pcp 2", "-tp 2 -dcp 2", "replicates", "--decode-context-parallel-size 1 on decode"),
    (NIXL, MLA, "", "-pcp 2", "kv_producer for pcp", "--prefill-context-parallel-size 1"),
    (NIXL, MLA, "-tp 2 -pcp 2 -dcp 2", "", "to use both", "--decode-context-parallel-size 1"),
    (NIXL, GQA, "", "-tp 8 -dcp 2", "an MLA model", "--decode-context-parallel-size 1"),
    (NIXL, MLA, "", "-tp 8 -dcp 2", "span all ranks", "--decode-context-parallel-size 1 or 8"),
    (NIXL, MLA, "-sc '{\"method\": \"mtp\"}'", "", "EAGLE or MTP", "method=mtp in --speculative-config on decode"),
    (NIXL, GQA, "", "-dp 2 --data-parallel-rank 2", "a rank below", "--data-parallel-rank 1"),
    (NIXL, GQA, "", "-tp 2 -ep --eplb-config.num_redundant_experts 2", "EPLB for redundant", "--enable-eplb"),
    (NIXL, GQA, "", "-tp 2 --enable-eplb", "expert parallelism", "--enable-expert-parallel"),
    (NIXL, GQA, "", "-tp 2 -ep --enable-elastic-ep", "EPLB for --enable-elastic-ep", "--enable-eplb"),
    (NIXL, GQA, "-tp 2 -pp 2 -ep --enable-eplb --enable-elastic-ep", "", "with --enable-elastic-ep", "--pipeline"),
    ("sglang", GQA, "--page-size 64", "", "equal page sizes", "--page-size 64 on decode"),
    ("sglang", "minimax-m2", "--tp 16", "--tp 24", "floor division", "--tp-size 16 or 48 on decode"),
    ("sglang", GQA, "--pp-size 4", "--pp-size 2", "1 or prefill's", "--pp-size 1 or 4 on decode"),
    ("sglang", GQA, "", "--tp 2 --attn-cp-size 2", "no attention cp", "--attn-cp-size 1"),
    ("sglang", GQA, "", "--tp 8 --dcp-size 2", "an MLA model", "--dcp-size 1"),
    ("sglang", MLA, "--tp 2 --attn-cp-size 2", "--tp 2 --dcp-size 2", "on prefill if", "--dcp-size 1 on decode"),
    ("sglang", MLA, "--tp 2 --dcp-size 2", "--tp 2", "1 or decode's", "--dcp-size 1 on prefill"),
    ("sglang", GQA, "--tp 8 --nnodes 3", "--tp 8", "each node", "--nnodes 2 or 4"),
]  # fmt: skip


@pytest.mark.parametrize(("connector", "model", "prefill", "decode", "needs", "cure"), CASES)
def test_a_refusal_names_its_version_and_a_cure(connector, model, prefill, decode, needs, cure):
    message = only(pair(prefill, decode, connector), model)
    assert re.match(r"valid, but (vllm 0.33.0|vllm-ascend 0.23.0|sglang 0.5.23)", message)
    assert needs in message and f"; use {cure}" in message


@pytest.mark.parametrize(("connector", "model", "prefill", "decode", "needs", "cure"), CASES)
def test_our_own_connector_takes_what_the_others_refuse(connector, model, prefill, decode, needs, cure):
    if connector == NIXL and not re.search("eplb|elastic|rank", prefill + decode):
        assert not said(pair(prefill, decode, **OWN), model)
    else:
        assert not said(pair(connector=connector), model)


def test_the_remaining_rules():
    mamba = {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 64, "expand": 2, "state_size": 16}
    mamba_1 = Model.from_hf_config(mamba | {"conv_kernel": 4})
    assert "equal tp for a recurrent state" in only(pair("-tp 2", "", **OWN), mamba_1)
    assert not said(pair("-tp 2", "", **OWN), STATE)
    assert "a kv_role" in only("vllm serve m --kv-transfer-config.kv_connector NixlConnector")


@pytest.mark.parametrize(
    ("connector", "prefill", "decode"),
    [(NIXL, "--block-size 128", "--block-size 32"), ("sglang", "--page-size 16", "--page-size 64")],
)
def test_the_kv_part_lifts_the_refusals_of_what_it_replaces(connector, prefill, decode):
    assert said(pair(prefill, decode, connector))
    assert not said(pair(f"EEPLAN=experts,kv : {prefill}", f"EEPLAN=kv : {decode}", connector))
    assert any("EEPLAN" in message for message in said(pair(f"EEPLAN=kv : {prefill}", prefill, connector)))


def test_a_connector_of_another_module_is_not_judged():
    text = pair("", "-pp 2", kv_connector_module_path="mine")
    assert not said(text)
    assert "what mine.NixlConnector refuses, and its ports, are not checked" in said(text, severity="note")
