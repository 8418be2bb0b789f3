"""Whole instances: their nodes, ranks, devices and memory; and slips in names."""

import pytest

from eeplan import deployment
from eeplan.weights import Checkpoint
from tests.deployment.scripts import PULL, only, pair, report, said

MLA = "deepseek-v3"
NODE = "sglang serve --model-path m --tp 16 --nnodes 2 --dist-init-addr 192.0.2.1:1"


def nodes(*flags):
    return "".join(f"ssh n{number} {NODE} {each} &\n" for number, each in enumerate(flags))


def test_the_nodes_of_an_instance():
    assert not said(nodes("", "--node-rank 1")) and not said(nodes("", "--node-rank 1"), severity="warning")
    assert only(nodes("", "--node-rank 1 --tp 8")).endswith("use --tp-size 16 on each")
    assert only(nodes("", "")).endswith("use --node-rank 1")
    assert "is not one of 2 nodes" in only(nodes("", "--node-rank 2"))
    assert any("node rank 1 of 2 is not among the launches" in note for note in said(nodes(""), severity="note"))
    assert "nowhere to meet" in only(NODE.partition(" --dist")[0], severity="warning")


def test_a_hole_in_the_data_parallel_ranks():
    text = "".join(f"vllm serve m -dp 4 -dpn {n} -dpa 192.0.2.1 --port 800{n} &\n" for n in (0, 1, 3))
    assert "dp rank 2 of 4 is not among the launches" in only(text, severity="warning")


def test_engine_ids():
    assert "decode takes prefill for itself" in only(pair(engine_id="a"))
    prefill, decode = pair().splitlines()
    named = pair(engine_id="a").splitlines()[0]
    text = f"{named}\n{named.replace('192.0.2.1', '192.0.2.3')}\n{decode}"
    assert "so decode confuses them" in only(text, severity="warning")
    assert not said(text.replace(named, prefill), severity="warning")


def test_a_script_that_branches_is_read_for_each_side_and_rank():
    launch = "sglang serve --model-path m --disaggregation-mode"
    by_rank = f"if (( NODE_RANK < 2 )); then {launch} prefill --page-size 64; else {launch} decode --page-size 16; fi"
    by_side = f'P=16; [ "$ROLE" = prefill ] && P=64\n{launch} $ROLE --page-size $P'
    assert "equal page sizes" in only(by_rank) and "equal page sizes" in only(by_side)
    fixed = f"ROLE=prefill\n{by_side}"
    assert not said(fixed) and "equal page sizes" in only(fixed, each={"ROLE": ["prefill", "decode"]})


def test_visible_devices():
    assert only("CUDA_VISIBLE_DEVICES=3 vllm serve m -tp 2").endswith("use CUDA_VISIBLE_DEVICES=3,0, or fewer ranks")
    assert "from device 2 on" in only("CUDA_VISIBLE_DEVICES=0,1,2 sglang serve --tp 2 --base-gpu-id 2")
    assert not said("CUDA_VISIBLE_DEVICES=0,1 vllm serve m -tp 2 -dp 4 -dpl 1")
    assert not said("CUDA_VISIBLE_DEVICES=0 vllm serve m -tp 2 --distributed-executor-backend ray")


def test_two_servers_on_one_device():
    text = "".join(f"CUDA_VISIBLE_DEVICES=0 vllm serve m --port {port} &\n" for port in (1, 2))
    assert only(text, severity="warning").endswith("use --gpu-memory-utilization 0.45 on both")
    assert not said(text.replace("&", "--gpu-memory-utilization 0.45 &"), severity="warning")


def test_nixls_side_channel_must_be_reachable():
    text = pair().replace("VLLM_NIXL_SIDE_CHANNEL_HOST=192.0.2.1", "")
    assert "defaults to localhost" in only(text, severity="warning")
    assert not said(pair(), severity="warning")


def about_memory(text, model=None):
    found = deployment.check(deployment.read_scripts({"a": text}), model, memory_gib=80).findings
    (finding,) = (finding for finding in found if finding.kind == "memory" or "whether it fits" in finding.message)
    return finding


def test_a_model_that_cannot_fit():
    finding = about_memory("vllm serve deepseek-ai/DeepSeek-R1 -tp 8")
    assert (
        finding.severity == "error"
        and "use --tensor-parallel-size 16, or --pipeline-parallel-size 2" in finding.message
    )
    assert "use --tp-size 16" in about_memory("sglang serve --model-path DeepSeek-R1 --tp 2").message
    assert about_memory("vllm serve deepseek-ai/DeepSeek-R1 -tp 16").severity == "note"
    assert about_memory("vllm serve nvidia/DeepSeek-R1-NVFP4 -tp 8").severity == "note"
    assert about_memory("vllm serve m -tp 8", Checkpoint.preset(MLA)).severity == "error"
    assert about_memory("vllm serve m -tp 8", Checkpoint.preset(MLA).model()).severity == "warning"


def test_all_to_all_buffers():
    deepep = "sglang serve --tp 8 --attn-dp-size 8 --moe-a2a-backend deepep --max-running-requests 4096"
    assert "PER_RANK=512, or --max-running-requests 1024" in only(deepep, MLA, "warning")
    assert not said(deepep.replace("4096", "1024"), MLA, "warning")
    mc2 = "vllm serve Qwen3-30B-A3B -tp 4 -ep --max-num-seqs 512 --max-num-batched-tokens 4096"
    assert only(f"HCCL_BUFFSIZE=32 {mc2}", None, "warning", device="a3").endswith("use HCCL_BUFFSIZE=192")
    assert not said(f"HCCL_BUFFSIZE=192 {mc2}", None, "warning", device="a3")


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("vllm serve m --tensor-paralel-size 4", "--tensor-parallel-size"),
        ("vllm serve m --tp-size 4", "--tensor-parallel-size"),
        ("sglang serve --block-size 16", "--page-size"),
        ("sglang serve --page_size 16", "--page-size"),
        (pair(connector="NIXLConnector"), "kv_connector=NixlConnector in --kv-transfer-config"),
    ],
)
def test_a_slip_is_named_with_what_was_meant(text, cure):
    assert only(text).endswith(f"use {cure}")


def test_an_unknown_flag_or_connector_may_be_real():
    assert not said("vllm serve m --some-new-flag 4 --cp-size 2") and not said(pair(connector="TheirConnector"))


def test_page_sizes_on_an_npu():
    assert report("sglang serve --device npu").deployment.records()[0]["block_size"] == 128
    small = pair("--block-size 32", "--block-size 32", PULL)
    assert not said(small, "deepseek-v4-flash", "warning")
    assert "by 128" in only(small, MLA, "warning")
