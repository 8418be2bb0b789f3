"""The settings that matter, and each framework's spellings of them. Any other flag is ignored.

A spelling is a flag, a dotted path into a flag's JSON, or an environment variable. The first one that a launch
gives wins, and the first of all is the one that cures name.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

ASCEND_CONNECTORS = ("MooncakeConnectorV1", "MooncakeLayerwiseConnector", "MooncakeHybridConnector")
NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
OWN_CONNECTOR = "EeplanConnector"
KNOWN_CONNECTORS = (*ASCEND_CONNECTORS, *NIXL_CONNECTORS, OWN_CONNECTOR)
KV = "--kv-transfer-config"
EXTRA = f"{KV}.kv_connector_extra_config"
MAX_SIZE = 4096


def _number(low: int, high: int, *, quoted: bool = True) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        text = str(value).strip() if quoted or not isinstance(value, str) else ""
        if found := re.fullmatch(r"(\+?\d{1,18}|\d{1,9}\.\d{1,9}(?=[km]))([kKmM]?)", text, re.ASCII):
            number = int(float(found[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])
            if low <= number <= high:
                return number
        raise ValueError(f"a whole number from {low} to {high}" + ", without quotes" * (not quoted))

    return read


def _numbers(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(_TOKENS, value if isinstance(value, list) else re.split(r"\s*,\s*|\s+", str(value).strip())))
    except ValueError:
        raise ValueError("positive whole numbers, such as 31,30") from None


def _word(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if isinstance(value, str) and value.strip() and (value in choices or not choices):
            return value
        raise ValueError(f"one of {', '.join(choices)}" if choices else "a name")

    return read


def switch(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "")


def _small(value: Any) -> int:
    return _number(0, 2)(int(value) if isinstance(value, bool) else value)


_SIZE, _INDEX, _PORT, _TOKENS = _number(1, MAX_SIZE), _number(0, MAX_SIZE), _number(0, 65535), _number(1, 2**20)
_TEXT = _word()


class Option(NamedTuple):
    """`read` raises a ValueError that says what it takes."""

    read: Callable[[Any], Any]
    default: Any
    spellings: str


_VLLM = {
    "model": Option(_TEXT, None, "--model"),
    "host": Option(str, "", "--host"),
    "address": Option(str, "", "VLLM_HOST_IP HCCL_IF_IP"),
    "port": Option(_PORT, 8000, "--port"),
    "headless": Option(switch, False, "--headless"),
    "nodes": Option(_SIZE, 1, "--nnodes -n"),
    "node": Option(_INDEX, 0, "--node-rank -r"),
    "tp": Option(_SIZE, 1, "--tensor-parallel-size -tp"),
    "pp": Option(_SIZE, 1, "--pipeline-parallel-size -pp"),
    "pcp": Option(_SIZE, 1, "--prefill-context-parallel-size -pcp"),
    "dcp": Option(_SIZE, 1, "--decode-context-parallel-size -dcp"),
    "dp": Option(_SIZE, 1, "--data-parallel-size -dp"),
    "dp_rank": Option(_INDEX, None, "--data-parallel-rank -dpn"),
    "dp_start": Option(_INDEX, 0, "--data-parallel-start-rank -dpr"),
    "dp_local": Option(_INDEX, None, "--data-parallel-size-local -dpl"),
    "block_size": Option(_TOKENS, 16, "--block-size"),
    "interleave": Option(_TOKENS, 1, "--cp-kv-cache-interleave-size --dcp-kv-cache-interleave-size"),
    "layer_split": Option(_numbers, None, "VLLM_PP_LAYER_PARTITION"),
    "dtype": Option(_TEXT, "auto", "--dtype"),
    "cache_dtype": Option(_TEXT, "auto", "--kv-cache-dtype"),
    "speculation": Option(_TEXT, None, "--speculative-config.method"),
    "draft_tokens": Option(_INDEX, 0, "--speculative-config.num_speculative_tokens"),
    "expert_parallel": Option(switch, False, "--enable-expert-parallel -ep"),
    "eplb": Option(switch, False, "--enable-eplb"),
    "redundant": Option(_number(0, 2**20), 0, "--eplb-config.num_redundant_experts --num-redundant-experts"),
    "elastic": Option(switch, False, "--enable-elastic-ep"),
    "connector": Option(_TEXT, None, f"{KV}.kv_connector"),
    "module": Option(_TEXT, "", f"{KV}.kv_connector_module_path"),
    "role": Option(_word("kv_producer", "kv_consumer", "kv_both"), None, f"{KV}.kv_role"),
    "own_port": Option(_PORT, 0, f"{EXTRA}.port"),
    "eeplan": Option(str, "", "EEPLAN"),
    "nixl_port": Option(_PORT, 5600, "VLLM_NIXL_SIDE_CHANNEL_PORT"),
    "nixl_hash": Option(switch, True, f"{EXTRA}.enforce_handshake_compat"),
}

_MORE = "--additional-config"
_ASCEND = _VLLM | {
    "block_size": Option(_TOKENS, 128, "--block-size"),
    "prefix_caching": Option(switch, True, "--enable-prefix-caching"),
    "chunked_prefill": Option(switch, True, "--enable-chunked-prefill"),
    "kv_port": Option(_PORT, 14579, f"{KV}.kv_port"),
    "batch_tokens": Option(_TOKENS, None, "--max-num-batched-tokens"),
    "requests": Option(_TOKENS, None, "--max-num-seqs"),
    "eager": Option(switch, False, "--enforce-eager"),
    "graphs": Option(_numbers, (), "--compilation-config.cudagraph_capture_sizes --cudagraph-capture-sizes"),
    "largest_graph": Option(
        _number(0, 2**20), None, "--compilation-config.max_cudagraph_capture_size --max-cudagraph-capture-size"
    ),
    "fused_mc2": Option(_small, 0, f"{_MORE}.enable_fused_mc2 VLLM_ASCEND_ENABLE_FUSED_MC2"),
    "prefill_mc2": Option(switch, False, f"{_MORE}.enable_prefill_mc2"),
    "packed_latent": Option(switch, False, f"{_MORE}.enable_sparse_sfa_c8"),
    "eplb": Option(switch, False, f"{_MORE}.eplb_config.dynamic_eplb {_MORE}.dynamic_eplb --enable-eplb"),
    "expert_map": Option(str, "", f"{_MORE}.eplb_config.expert_map_path {_MORE}.expert_map_path"),
    "redundant": Option(
        _number(0, 2**20), 0, f"{_MORE}.eplb_config.num_redundant_experts {_VLLM['redundant'].spellings}"
    ),
    "prefill.layer_split": Option(_numbers, None, f"{EXTRA}.prefill.pp_layer_partition"),
    **{
        f"{side}.{size}": Option(_number(1, MAX_SIZE, quoted=False), None, f"{EXTRA}.{side}.{size}_size")
        for side in ("prefill", "decode")
        for size in ("tp", "dp", "pp")
    },
}

_SGLANG = {
    "model": Option(_TEXT, None, "--model-path --model"),
    "host": Option(str, "", "--host"),
    "address": Option(str, "", "SGLANG_HOST_IP"),
    "port": Option(_PORT, 30000, "--port"),
    "nodes": Option(_SIZE, 1, "--nnodes"),
    "node": Option(_INDEX, 0, "--node-rank"),
    "tp": Option(_SIZE, 1, "--tp-size --tensor-parallel-size"),
    "pp": Option(_SIZE, 1, "--pp-size --pipeline-parallel-size"),
    "pcp": Option(_SIZE, 1, "--attn-cp-size --attention-context-parallel-size"),
    "prefill_cp": Option(switch, False, "--enable-prefill-cp"),
    "dcp": Option(_SIZE, 1, "--dcp-size --decode-context-parallel-size"),
    "dp": Option(_SIZE, 1, "--dp-size --data-parallel-size"),
    "dp_attention": Option(switch, False, "--enable-dp-attention"),
    "attention_dp": Option(_SIZE, 1, "--attn-dp-size --attention-data-parallel-size"),
    "block_size": Option(_TOKENS, 1, "--page-size"),
    "layer_split": Option(_numbers, None, "SGLANG_PP_LAYER_PARTITION"),
    "dtype": Option(_TEXT, "auto", "--dtype"),
    "cache_dtype": Option(_TEXT, "auto", "--kv-cache-dtype"),
    "speculation": Option(_TEXT, None, "--speculative-algorithm"),
    "ep": Option(_SIZE, 1, "--ep-size --expert-parallel-size --ep"),
    "all_to_all": Option(_TEXT, "none", "--moe-a2a-backend"),
    "redundant": Option(_number(0, 2**20), 0, "--ep-num-redundant-experts"),
    "eeplan": Option(str, "", "EEPLAN"),
    "connector": Option(_TEXT, "mooncake", "--disaggregation-transfer-backend"),
    "role": Option(_word("prefill", "decode", "null"), "null", "--disaggregation-mode"),
    "bootstrap_port": Option(_PORT, 8998, "--disaggregation-bootstrap-port"),
}

OPTIONS = {"vllm": _VLLM, "vllm-ascend": _ASCEND, "sglang": _SGLANG}
VERSIONS = {"vllm": "0.33.0", "vllm-ascend": "0.23.0", "sglang": "0.5.23"}
