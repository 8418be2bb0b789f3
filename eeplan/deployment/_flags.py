"""The settings that matter, and each framework's spellings of them. Any other flag is ignored, unless it
is a slip for one of these.

A spelling is a flag, a dotted path into a flag's JSON, or an environment variable. The first one that a launch
gives wins, and the first of all is the one that cures name.
"""

import json
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from eeplan.kv.rooms._settings import REFUSES

ASCEND_CONNECTORS = ("MooncakeConnectorV1", "MooncakeLayerwiseConnector", "MooncakeHybridConnector")
ASCEND_V2_CONNECTORS = ("MooncakeConnectorV2", "MooncakePullConnector", "MooncakePushConnector")
NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
MOONCAKE_CONNECTOR = "MooncakeConnector"
OWN_CONNECTOR = "EeplanConnector"
# Those that have rules.
KNOWN_CONNECTORS = (*ASCEND_CONNECTORS, *ASCEND_V2_CONNECTORS, *NIXL_CONNECTORS, MOONCAKE_CONNECTOR, OWN_CONNECTOR)
# Those that keep a server's own cache, and need no other side.
STORES = (
    "AscendStoreConnector", "FlexKVConnectorV1", "HF3FSKVConnector", "HiSparseConnector", "LMCacheAscendConnector",
    "LMCacheConnectorV1", "LMCacheMPConnector", "MooncakeConnectorStoreV1", "MooncakeStoreConnector",
    "OffloadingConnector", "PreemptOffloadConnector", "RecomputeCPUOffloadConnector", "SimpleCPUOffloadConnector",
    "UCMConnector", "UMBPStoreConnector", "DecodeBenchConnector", "ExampleHiddenStatesConnector",
)  # fmt: skip
CONNECTORS = (
    *KNOWN_CONNECTORS, *STORES, "ExampleConnector", "LayerwisePoolConnector", "MoRIIOConnector",
    "MooncakeD2RHConnectorV1", "MultiConnector", "P2pNcclConnector", "SfaRemoteD2HConnector",
)  # fmt: skip
SGLANG_BACKENDS = ("mooncake", "nixl", "ascend", "fake", "mori", "mooncake_tcp")
KV = "--kv-transfer-config"
EXTRA = f"{KV}.kv_connector_extra_config"
MAX_SIZE = 4096

_NUMBER = re.compile(r"(?P<digits>\+?\d{1,18}|\d{1,9}\.\d{1,9}(?=[km]))(?P<suffix>[kKmM]?)", re.ASCII)
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def _number(low: int, high: int, *, quoted: bool = True) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        text = str(value).strip() if quoted or not isinstance(value, str) else ""
        if found := _NUMBER.fullmatch(text):
            number = int(float(found["digits"]) * _MULTIPLES[found["suffix"]])
            if low <= number <= high:
                return number
        wanted = f"a whole number from {low} to {high}"
        raise ValueError(wanted if quoted else f"{wanted}, without quotes")

    return read


def _numbers(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(_TOKENS, value if isinstance(value, list) else re.split(r"\s*,\s*|\s+", str(value).strip())))
    except ValueError:
        raise ValueError("positive whole numbers, such as 31,30") from None


def _word(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        is_a_word = isinstance(value, str) and value.strip()
        if is_a_word and (value in choices or not choices):
            return str(value)
        raise ValueError(f"one of {', '.join(choices)}" if choices else "a name")

    return read


def switch(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "", "no", "n")


def _share(value: Any) -> float:
    if re.fullmatch(r"[01]?\.\d{1,20}|[01]\.?", str(value)) and float(value) <= 1:
        return float(value)
    raise ValueError("a number from 0 to 1")


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _any_value(value: Any) -> Any:
    """A number, a truth value or text, by its look."""
    text = str(value).lower()
    if re.fullmatch(r"-?\d{1,9}(\.\d{0,9})?", text):
        return float(text)
    return {"true": True, "false": False}.get(text, str(value))


def _small(value: Any) -> int:
    return _number(0, 3)(int(value) if isinstance(value, bool) else value)


_SIZE = _number(1, MAX_SIZE)
_INDEX = _number(0, MAX_SIZE)
_PORT = _number(0, 65535)
_TOKENS = _number(1, 2**20)
_COUNT = _number(0, 2**31)
_TEXT = _word()


class Option(NamedTuple):
    """`read` raises a ValueError that says what it takes.

    A value that is not known gets a warning, or a note if it is of minor `weight`. A mere name is compared and never
    computed with, so it may keep its gaps.
    """

    read: Callable[[Any], Any]
    default: Any
    spellings: str
    weight: Literal["major", "minor", "name"] = "major"


def _switch(spellings: str, default: bool = False) -> Option:
    return Option(switch, default, spellings)


def _name(spellings: str, default: str = "") -> Option:
    return Option(str, default, spellings, "name")


def _minor(read: Callable[[Any], Any], default: Any, spellings: str) -> Option:
    return Option(read, default, spellings, "minor")


_VISIBLE = "CUDA_VISIBLE_DEVICES ASCEND_RT_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES"
_COMMON = {
    "host": _name("--host"),
    "dtype": Option(_TEXT, "auto", "--dtype"),
    "cache_dtype": Option(_TEXT, "auto", "--kv-cache-dtype"),
    "visible": _minor(str, None, _VISIBLE),
    "offload": _minor(str, None, "--cpu-offload-gb --offload-group-size"),
    "eeplan": Option(str, "", "EEPLAN"),
}

_VLLM = _COMMON | {
    "model": Option(_TEXT, None, "--model", "name"),
    "overrides": _name("--hf-overrides"),
    "quantization": _minor(_TEXT, None, "--quantization -q"),
    "memory_share": _minor(_share, 0.9, "--gpu-memory-utilization"),
    "address": _name("VLLM_HOST_IP HCCL_IF_IP"),
    "port": Option(_PORT, 8000, "--port"),
    "headless": _switch("--headless"),
    "nodes": Option(_SIZE, 1, "--nnodes -n"),
    "node": Option(_INDEX, 0, "--node-rank -r"),
    "leader": _name("--master-addr"),
    "leader_port": _name("--master-port"),
    "executor": _minor(_TEXT, None, "--distributed-executor-backend"),
    "tp": Option(_SIZE, 1, "--tensor-parallel-size -tp"),
    "pp": Option(_SIZE, 1, "--pipeline-parallel-size -pp"),
    "pcp": Option(_SIZE, 1, "--prefill-context-parallel-size -pcp"),
    "dcp": Option(_SIZE, 1, "--decode-context-parallel-size -dcp"),
    "dp": Option(_SIZE, 1, "--data-parallel-size -dp"),
    "dp_rank": Option(_INDEX, None, "--data-parallel-rank -dpn"),
    "dp_start": Option(_INDEX, 0, "--data-parallel-start-rank -dpr"),
    "dp_local": Option(_INDEX, None, "--data-parallel-size-local -dpl"),
    "dp_leader": _name("--data-parallel-address -dpa"),
    "dp_leader_port": _name("--data-parallel-rpc-port -dpp"),
    "dp_backend": _minor(_TEXT, "mp", "--data-parallel-backend -dpb"),
    "external_lb": _switch("--data-parallel-external-lb -dpe"),
    "hybrid_lb": _switch("--data-parallel-hybrid-lb -dph"),
    "multi_port_lb": _switch("--data-parallel-multi-port-external-lb -dpm"),
    "api_servers": _minor(_INDEX, None, "--api-server-count -asc"),
    "fault_tolerance": _switch("--enable-fault-tolerance"),
    "block_size": Option(_TOKENS, 16, "--block-size"),
    "interleave": Option(_TOKENS, 1, "--cp-kv-cache-interleave-size --dcp-kv-cache-interleave-size"),
    "layer_split": Option(_numbers, None, "VLLM_PP_LAYER_PARTITION"),
    "attention": _minor(_TEXT, None, "--attention-backend --attention-config.backend"),
    "one_manager": _switch("--disable-hybrid-kv-cache-manager"),
    "cache_layout": _minor(str, None, "VLLM_KV_CACHE_LAYOUT"),
    "permutes": _switch(f"{KV}.enable_permute_local_kv"),
    "state_layout": _minor(str, None, "VLLM_SSM_CONV_STATE_LAYOUT"),
    "allocator": _name("PYTORCH_CUDA_ALLOC_CONF"),
    "own_allocator": _switch("--enable-cumem-allocator"),
    "sleeps": _switch("--enable-sleep-mode"),
    "speculation": Option(_TEXT, None, "--speculative-config.method"),
    "draft_model": Option(_TEXT, None, "--speculative-config.model", "name"),
    "draft_dtype": _minor(_TEXT, None, "--speculative-config.kv_cache_dtype"),
    "draft_tokens": Option(_INDEX, 0, "--speculative-config.num_speculative_tokens"),
    "expert_parallel": _switch("--enable-expert-parallel -ep"),
    "all_to_all": _minor(_TEXT, None, "--all2all-backend"),
    "eplb": _switch("--enable-eplb"),
    "redundant": Option(_INDEX, 0, "--eplb-config.num_redundant_experts --num-redundant-experts"),
    "async_eplb": _switch("--eplb-config.use_async", default=True),
    "eplb_transport": _minor(_TEXT, None, "--eplb-config.communicator"),
    "elastic": _switch("--enable-elastic-ep"),
    "joins": _switch("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH"),
    "largest_dp": _minor(_SIZE, None, "--elastic-ep-max-dp-size"),
    "connector": Option(_TEXT, None, f"{KV}.kv_connector"),
    "module": Option(_TEXT, "", f"{KV}.kv_connector_module_path"),
    "role": Option(_word("kv_producer", "kv_consumer", "kv_both"), None, f"{KV}.kv_role"),
    "engine_id": _name(f"{KV}.engine_id"),
    "buffer": _minor(_TEXT, None, f"{KV}.kv_buffer_device"),
    "extra": Option(_as_json, "{}", EXTRA, "name"),
    "own_port": Option(_PORT, 0, f"{EXTRA}.port"),
    "own_secret": _name(f"{EXTRA}.secret EEPLAN_SECRET"),
    "nixl_host": _name("VLLM_NIXL_SIDE_CHANNEL_HOST"),
    "nixl_port": Option(_PORT, 5600, "VLLM_NIXL_SIDE_CHANNEL_PORT"),
    "nixl_hash": _switch(f"{EXTRA}.enforce_handshake_compat", default=True),
    "nixl_mode": _minor(_TEXT, "pull", f"{EXTRA}.transfer_mode"),
    "two_way": _switch(f"{EXTRA}.bidirectional_kv_xfer"),
    "mooncake_port": _minor(_PORT, 8998, "VLLM_MOONCAKE_BOOTSTRAP_PORT"),
    "mooncake_protocol": _minor(_TEXT, "rdma", f"{EXTRA}.mooncake_protocol"),
}

# What Dynamo's launcher of vLLM takes besides.
DYNAMO = {
    "worker": Option(_TEXT, None, "--disaggregation-mode"),
    "prefill_worker": _switch("--is-prefill-worker"),
    "decode_worker": _switch("--is-decode-worker"),
    "worker_connector": Option(_TEXT, None, "--connector"),
}

_MORE = "--additional-config"
_ASCEND = _VLLM | {
    "block_size": Option(_TOKENS, 128, "--block-size"),
    "prefix_caching": _switch("--enable-prefix-caching", default=True),
    "chunked_prefill": _switch("--enable-chunked-prefill", default=True),
    "kv_port": Option(_PORT, 14579, f"{KV}.kv_port"),
    "on_failure": _minor(_TEXT, "fail", f"{KV}.kv_load_failure_policy"),
    "lease": _minor(_COUNT, 30, f"{EXTRA}.kv_lease_duration"),
    "batch_tokens": Option(_COUNT, None, "--max-num-batched-tokens"),
    "requests": Option(_TOKENS, None, "--max-num-seqs"),
    "eager": _switch("--enforce-eager"),
    "graphs": Option(_numbers, (), "--compilation-config.cudagraph_capture_sizes --cudagraph-capture-sizes"),
    "largest_graph": Option(
        _COUNT, None, "--compilation-config.max_cudagraph_capture_size --max-cudagraph-capture-size"
    ),
    "hccl_buffer": _minor(_TOKENS, None, "HCCL_BUFFSIZE"),
    "fused_mc2": Option(_small, 0, f"{_MORE}.enable_fused_mc2 VLLM_ASCEND_ENABLE_FUSED_MC2"),
    "prefill_mc2": _switch(f"{_MORE}.enable_prefill_mc2"),
    "packed_latent": _switch(f"{_MORE}.enable_sparse_sfa_c8"),
    "nz_cache": _switch(f"{_MORE}.enable_kv_nz"),
    "recomputes": _switch(f"{_MORE}.recompute_scheduler_enable {_MORE}.scheduler_config.recompute_scheduler_enable"),
    "balances": _switch(f"{_MORE}.enable_balance_scheduling {_MORE}.scheduler_config.enable_balance_scheduling"),
    "flash_comm": _switch(f"{_MORE}.enable_flashcomm1 VLLM_ASCEND_ENABLE_FLASHCOMM1"),
    "shards_layers": _name(f"{_MORE}.layer_sharding"),
    "reduces_samples": _switch(f"{_MORE}.enable_reduce_sample"),
    "oproj_tp": _minor(_INDEX, 0, f"{_MORE}.finegrained_tp_config.oproj_tensor_parallel_size"),
    "lmhead_tp": _minor(_INDEX, 0, f"{_MORE}.finegrained_tp_config.lmhead_tensor_parallel_size"),
    "eplb": _switch(f"--enable-eplb {_MORE}.eplb_config.dynamic_eplb {_MORE}.dynamic_eplb"),
    "dynamic_eplb": _switch(f"{_MORE}.eplb_config.dynamic_eplb"),
    "eplb_variable": _switch("DYNAMIC_EPLB EXPERT_MAP_RECORD"),
    "eplb_mode": _minor(_TEXT, "dynamic", f"{_MORE}.eplb_config.mode"),
    "eplb_policy": _minor(_TEXT, "default", "--eplb-config.policy"),
    "placement": _name(f"{_MORE}.eplb_config.expert_placement_path"),
    "expert_map": _name(f"{_MORE}.eplb_config.expert_map_path {_MORE}.expert_map_path"),
    "redundant": Option(_INDEX, 0, f"{_VLLM['redundant'].spellings} {_MORE}.eplb_config.num_redundant_experts"),
    "prefill.layer_split": Option(_numbers, None, f"{EXTRA}.prefill.pp_layer_partition"),
    **{
        f"{side}.{size}": Option(_number(1, MAX_SIZE, quoted=False), None, f"{EXTRA}.{side}.{size}_size")
        for side in ("prefill", "decode")
        for size in ("tp", "dp", "pp")
    },
}

_PD = "--disaggregation"
_SGLANG = _COMMON | {
    "model": Option(_TEXT, None, "--model-path --model", "name"),
    "overrides": _name("--json-model-override-args"),
    "quantization": _minor(_TEXT, None, "--quantization"),
    "memory_share": _minor(_share, None, "--mem-fraction-static"),
    "device": _name("--device"),
    "first_device": _minor(_INDEX, 0, "--base-gpu-id"),
    "device_step": _minor(_SIZE, 1, "--gpu-id-step"),
    "address": _name("SGLANG_HOST_IP"),
    "port": Option(_PORT, 30000, "--port"),
    "nodes": Option(_SIZE, 1, "--nnodes"),
    "node": Option(_INDEX, 0, "--node-rank"),
    "leader": _name("--dist-init-addr --nccl-init-addr"),
    "ray": _switch("--use-ray"),
    "tp": Option(_SIZE, 1, "--tp-size --tensor-parallel-size"),
    "pp": Option(_SIZE, 1, "--pp-size --pipeline-parallel-size"),
    "pcp": Option(_SIZE, 1, "--attn-cp-size --attention-context-parallel-size"),
    "prefill_cp": _switch("--enable-prefill-cp"),
    "cp_strategy": _minor(_TEXT, None, "--cp-strategy"),
    "dcp": Option(_SIZE, 1, "--dcp-size --decode-context-parallel-size"),
    "dp": Option(_SIZE, 1, "--dp-size --data-parallel-size"),
    "dp_attention": _switch("--enable-dp-attention"),
    "attention_dp": Option(_SIZE, 1, "--attn-dp-size --attention-data-parallel-size"),
    "block_size": Option(_TOKENS, 1, "--page-size"),
    "chunk": _name("--chunked-prefill-size"),
    "attention": _minor(_TEXT, None, "--attention-backend"),
    "layer_split": Option(_numbers, None, "SGLANG_PP_LAYER_PARTITION"),
    "requests": _minor(_COUNT, None, "--max-running-requests"),
    "speculation": Option(_TEXT, None, "--speculative-algorithm"),
    "verified_tokens": _minor(_INDEX, None, "--speculative-num-draft-tokens"),
    "ep": Option(_SIZE, 1, "--ep-size --expert-parallel-size --ep"),
    "moe_dp": _minor(_SIZE, 1, "--moe-dp-size --moe-data-parallel-size"),
    "all_to_all": Option(_TEXT, "none", "--moe-a2a-backend"),
    "deepep_mode": _minor(_TEXT, "auto", "--deepep-mode"),
    "deepep_tokens": _minor(_COUNT, 128, "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"),
    "redundant": Option(_INDEX, 0, "--ep-num-redundant-experts"),
    "eplb": _switch("--enable-eplb"),
    "eplb_algorithm": _minor(_TEXT, "auto", "--eplb-algorithm"),
    "recorder": _minor(_TEXT, None, "--expert-distribution-recorder-mode"),
    "dispatch": _minor(_TEXT, None, "--ep-dispatch-algorithm"),
    "elastic": _minor(_TEXT, None, "--elastic-ep-backend"),
    "largest_ep": _minor(_SIZE, None, "--max-ep-size"),
    "joins": _minor(_TEXT, None, "--elastic-ep-join-mode"),
    "join_offset": _minor(_INDEX, 0, "--elastic-ep-join-rank-offset"),
    "first_ep": _minor(_SIZE, None, "--elastic-ep-initial-size"),
    "backs_up_experts": _switch("--enable-elastic-expert-backup"),
    "balancer": _minor(_TEXT, "auto", "--load-balance-method"),
    "dense_tp": _minor(_SIZE, None, "--moe-dense-tp-size"),
    "dwdp": _minor(_SIZE, 1, "--dwdp-size"),
    "stores_responses": _switch("--enable-response-store"),
    "watermarks": _switch("--enable-watermark"),
    "dp_lm_head": _switch("--enable-dp-lm-head"),
    "tokenizers": _minor(_SIZE, 1, "--tokenizer-worker-num"),
    "connector": Option(_word(*SGLANG_BACKENDS), "mooncake", f"{_PD}-transfer-backend"),
    "role": Option(_word("prefill", "decode", "null"), "null", f"{_PD}-mode"),
    "bootstrap_port": Option(_PORT, 8998, f"{_PD}-bootstrap-port"),
    "allocation": _minor(_TEXT, "early", f"{_PD}-decode-allocation-policy"),
    "decode_radix": _switch(f"{_PD}-decode-enable-radix-cache"),
    "switches_role": _switch("--enable-pd-role-switch"),
    "shards_cache": _switch("--enable-kv-cache-sharding"),
    "hisparse": _switch("--enable-hisparse"),
    "staging": _switch("SGLANG_DISAGG_STAGING_BUFFER"),
    "encoder": _switch("--encoder-only"),
}
# Whatever else eeplan's own back end looks at goes by its spelling.
_SPELLINGS = {spelling for option in _SGLANG.values() for spelling in option.spellings.split()}
_SGLANG |= {
    spelling: _switch(spelling) if "-enable-" in spelling else Option(_any_value, None, spelling, "name")
    for spelling in REFUSES
    if spelling not in _SPELLINGS
}

OPTIONS = {"vllm": _VLLM, "vllm-ascend": _ASCEND, "sglang": _SGLANG}
