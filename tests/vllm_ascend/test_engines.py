"""The plugin and the connector in vllm-ascend's own engine, on a CPU. `tests/vllm_ascend/run` runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.opt_in,
    pytest.mark.timeout(900),
    pytest.mark.skipif("EEPLAN_ASCEND_PATH" not in os.environ, reason="run tests/vllm_ascend/run"),
]

GQA = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 64}
SLIDING = GQA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "sliding_window": 200,
    "layer_types": ["sliding_attention", "full_attention"],
}
HYBRID = GQA | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
MLA = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "num_nextn_predict_layers": 0,
}
SPARSE = MLA | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_topk": 64,
    "index_n_heads": 4,
    "index_head_dim": 128,
}
TP2 = {"tensor_parallel_size": 2}
UNCACHED = {"enable_prefix_caching": False}
PAIRS = {
    "tp 2 to pp 2, heads first": (
        GQA,
        TP2,
        {"pipeline_parallel_size": 2, "environment": {"VLLM_KV_CACHE_LAYOUT": "HND"}},
    ),
    "sliding, tp 1 to 2": (SLIDING, {}, TP2),
    "gated delta net, tp 1 to 2": (HYBRID, UNCACHED, UNCACHED | TP2),
    "MLA, dcp 2 to 1": (MLA, TP2 | {"decode_context_parallel_size": 2}, {}),
    "MLA, pcp 2 with dcp 4 to 1": (
        MLA,
        TP2 | {"prefill_context_parallel_size": 2, "decode_context_parallel_size": 4},
        {},
    ),
    "sparse, tp 1 to 2": (SPARSE, {}, TP2),
    "sparse in one pool, pp 2 to 1": (
        SPARSE | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"},
        {"pipeline_parallel_size": 2},
        {},
    ),
}


@pytest.fixture(scope="module")
def hand_over(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")  # vllm-ascend writes into it, and into its working directory.
    environment = os.environ | {
        "EEPLAN": "kv,experts,step,sleep",
        "HOME": str(home),
        "PYTHONPATH": f"{os.environ['EEPLAN_ASCEND_PATH']}:{Path(__file__).parents[2]}",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    reader, writer = os.pipe()
    command = [os.environ["EEPLAN_ASCEND_PYTHON"], "-m", "tests.vllm_ascend.engines", str(writer)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writer], cwd=home, env=environment, text=True)
    os.close(writer)

    def hand_over(model, prefill, decode):
        case = {"model": model, "prefill": prefill, "decode": decode, "tokens": 700}
        print(json.dumps(case), file=process.stdin, flush=True)
        return json.loads(answers.readline())

    with process, open(reader) as answers:
        yield hand_over
        process.kill()


@pytest.mark.parametrize("pair", PAIRS)
def test_decode_finds_every_cell_and_computes_one_token(hand_over, pair):
    found = hand_over(*PAIRS[pair])
    assert "error" not in found, found["error"]
    assert (found["computed"], found["usage"]) == ([1], [0, 0])
    for worker in found["replaced"]:
        assert all(module.startswith("eeexec.") for module in worker.values()), worker


def test_nz_pages_stop_decode_at_its_start(hand_over):
    found = hand_over(MLA, {}, {"additional_config": {"enable_kv_nz": True}})
    assert "enable_kv_nz, whose pages eeplan cannot read" in found["error"]
