"""vllm-ascend's refusals. Those of the vLLM under it are in `_vllm`."""

from eeplan.deployment._flags import ASCEND_CONNECTORS, ASCEND_V2_CONNECTORS
from eeplan.deployment._releases import RELEASES
from eeplan.deployment._rules._rule import Rule, Source, block_ratio, cp, has_state, nested
from eeplan.deployment._server import Server

OLD, NEW = RELEASES["vllm-ascend"]

_TRANSFER = "vllm_ascend/distributed/kv_transfer"
_P2P = f"{_TRANSFER}/kv_p2p"
_PULL = Source("vllm-ascend", ("MooncakeConnectorV1",), f"{_P2P}/mooncake_connector.py")
_LAYERWISE = Source("vllm-ascend", ("MooncakeLayerwiseConnector",), f"{_P2P}/mooncake_layerwise_connector.py")
_HYBRID = Source("vllm-ascend", ("MooncakeHybridConnector",), f"{_P2P}/mooncake_hybrid_connector.py")
_V2 = Source("vllm-ascend", ASCEND_V2_CONNECTORS, f"{_P2P}/mooncake/base_scheduler.py")
_V2_PULL = _V2._replace(connectors=ASCEND_V2_CONNECTORS[:2], file=f"{_P2P}/mooncake/pull_worker.py")
_CONFIG = Source("vllm-ascend", None, "vllm_ascend/ascend_config.py")
_PLATFORM = Source("vllm-ascend", None, "vllm_ascend/platform.py")
_WITH_CONNECTOR = _PLATFORM._replace(connectors=())


def _copies(server: Server) -> int:
    return max(1, server.tp // server.kv_heads // int(server["dcp"]))


def _is_sparse(server: Server) -> bool:
    return server.kinds == {"full"} and any(group.name == "indexer" for group in server.model.groups)


def _may_decode(server: Server) -> bool:
    return server["role"] in ("kv_consumer", "kv_both")


# fmt: off
_CONNECTORS = (
    *(rule for source in (_PULL, _HYBRID) for rule in (
        Rule(source, "decode.tp prefill.tp", lambda p, d: p.tp >= d.tp,
             "prefill's tp to be at least decode's", "if self._prefill_tp_size < self._decode_tp_size:"),
        Rule(source, "pp", lambda s: s.role != "decode" or s["pp"] == 1,
             "decode to have no pipeline stages", "decode pp size must be 1"),
    )),
    Rule(_CONFIG._replace(connectors=ASCEND_CONNECTORS), "decode.tp prefill.tp",
         lambda p, d: p.tp % d.tp == 0 or p.mla or not (p["prefill.tp"] or d["prefill.tp"]),
         "prefill's tp to be a multiple of decode's", "Prefill TP size must be divisible by Decode TP size."),
    Rule(_WITH_CONNECTOR, "interleave", lambda s: cp(s) == 1 or s["interleave"] == s.block_size or has_state(s),
         "context parallelism to deal out whole blocks", "needs to be equal if use pcp or dcp > 1", only=OLD),
    Rule(_WITH_CONNECTOR._replace(connectors=ASCEND_CONNECTORS), "interleave",
         lambda s: s["dcp"] == 1 or not s.gives("interleave") or s["interleave"] == s.block_size or has_state(s),
         "context parallelism to deal out whole blocks", "to match the KV cache block size.", only=NEW),
    Rule(_WITH_CONNECTOR, "on_failure", lambda s: s["on_failure"] != "recompute" or not has_state(s),
         "no recomputing after a failed load with a recurrent state", "Hybrid models do not support recompute mode"),

    Rule(_PULL, "pp pcp", lambda s: s["pp"] == 1 or s["pcp"] == 1,
         "pp or pcp to be 1", "pp and pcp cannot open in same time"),
    Rule(_PULL._replace(file=_PLATFORM.file), "role", lambda s: s["role"] != "kv_both",
         "kv_producer on prefill and kv_consumer on decode", "does not support kv_role='kv_both'", only=NEW),
    Rule(_PULL, "decode.dcp decode.pcp prefill.dcp", lambda p, d: cp(p) % cp(d) == 0,
         "prefill's pcp x dcp to be a multiple of decode's",
         "(meta.remote_pcp_size * meta.remote_dcp_size) % (self.pcp_size * self.dcp_size) == 0", only=OLD),
    Rule(_PULL, "decode.dcp prefill.dcp", lambda p, d: nested(p["dcp"], d["dcp"]) or nested(cp(p), cp(d)),
         "one side's cp to divide the other's", "P/D CP sizes must be divisible in either direction", only=NEW),
    Rule(_PULL, "decode.tp prefill.tp", lambda p, d: p.tp % d.tp == 0 or not has_state(p),
         "prefill's tp to be a multiple of decode's for a recurrent state", "Hybrid Mamba prefill tp size"),
    Rule(_PULL, "decode.block_size", lambda p, d: nested(p.block_size, d.block_size),
         "one block size to divide the other", "must be divisible by each other"),
    Rule(_PULL, "decode.block_size decode.dcp",
         lambda p, d: cp(d) == 1 or (block_ratio(p, d).is_integer() and cp(p) // cp(d) % block_ratio(p, d) == 0),
         "each prefill block to fall on one context-parallel decode rank", "must be an integer multiple of"),
    Rule(_PULL, "decode.block_size prefill.block_size",
         lambda p, d: cp(p) > 1 or d["dcp"] == 1 or block_ratio(p, d) == 1,
         "equal block sizes if only decode has dcp", "Decode-only DCP requires equal P/D block sizes.", only=NEW),
    *(Rule(source, "pcp", lambda s: s["role"] != "kv_consumer" or s["pcp"] == 1,
           "decode to have no pcp", "Mooncake supports PCP only on the prefill", only=NEW)
      for source in (_PULL, _HYBRID)),

    Rule(_LAYERWISE, "pcp", lambda s: s.role != "decode" or s["pcp"] == 1,
         "decode to have no pcp", "Prefill context parallel is not support on decoder nodes"),
    Rule(_LAYERWISE, "decode.tp prefill.tp", lambda p, d: _copies(p) >= _copies(d),
         "prefill to hold as many copies of the cache as decode",
         "assert len(selected_p_cp_groups) == len(selected_d_cp_groups)"),
    Rule(_LAYERWISE, "decode.tp prefill.tp", lambda p, d: p.tp >= d.tp or not has_state(p),
         "prefill's tp to be at least decode's for a recurrent state", "Mamba group prefill TP_size must equal or"),
    Rule(_LAYERWISE._replace(file=f"{_TRANSFER}/utils/utils.py"), "decode.dcp prefill.dcp",
         lambda p, d: cp(p) % d["dcp"] == 0, "prefill's pcp x dcp to be a multiple of decode's dcp",
         "p_parallel_info.dcp_size) % (remote_pcp_size * remote_dcp_size) == 0"),
    Rule(_LAYERWISE, "decode.block_size",
         lambda p, d: block_ratio(p, d) == 1 or (block_ratio(p, d).is_integer() and cp(p) * cp(d) == 1),
         "decode's block size to be a multiple of prefill's, and equal under context parallelism",
         "Context parallel does not support different P/D block size now."),

    Rule(_HYBRID, "dcp", lambda s: s["dcp"] == 1,
         "no dcp", ("only support cp_world_size == 1", "requires decode_context_parallel_size=1")),
    Rule(_HYBRID, "pcp", lambda s: s["pcp"] == 1,
         "no pcp", "Mooncake Hybrid Connector only support cp_world_size == 1", only=OLD),
    Rule(_HYBRID, "pp pcp", lambda s: s["pp"] == 1 or s["pcp"] == 1,
         "pp or pcp to be 1", "pp and pcp cannot open in same time", only=NEW),
    Rule(_HYBRID, "decode.tp", lambda p, d: p.tp == d.tp or not has_state(p),
         "equal tp for a recurrent state", "does not support different TP size with Mamba"),

    Rule(_V2, "role", lambda s: s["role"] != "kv_both",
         "kv_producer on prefill and kv_consumer on decode", "requires exactly one KV transfer role", only=NEW),
    Rule(_V2_PULL, "decode.tp prefill.tp", lambda p, d: nested(p.tp, d.tp) or p.mla,
         "one tp to divide the other", "% min(self.tp_size, remote_tp_size) == 0", only=NEW),
    Rule(_V2_PULL._replace(file=f"{_P2P}/mooncake/pull_scheduler.py"), "lease", lambda s: s["lease"] >= 6,
         "a lease of at least 6 seconds", "must be an integer of at least 6 seconds", only=NEW),
)

_SERVERS = (
    Rule(_PLATFORM, "dcp", lambda s: s["dcp"] in (1, s["pcp"], s.tp, s.tp * s["pcp"]) or not _is_sparse(s),
         "dcp to span pcp or all ranks under sparse attention", "DCP for SFA is only supported when"),
    Rule(_PLATFORM, "pp", lambda s: s["pp"] == 1 or "mtp" not in (s["speculation"] or "") or s["role"] == "kv_producer",
         "pipeline stages with MTP to be on prefill only", "PP+MTP is only supported on PD-disaggregated P", only=OLD),
    Rule(_PLATFORM, "recomputes", lambda s: not s["recomputes"] or s["role"] in ("kv_producer", "kv_consumer"),
         "the recompute scheduler to be on a kv_consumer", "recompute_scheduler_enable can only be enabled on PD"),
    Rule(_PLATFORM, "balances", lambda s: not s["balances"] or s["role"] in (None, "kv_both"),
         "no balance scheduling on prefill or decode", "enable_balance_scheduling only supports PD-mixed mode"),
    Rule(_PLATFORM, "flash_comm tp", lambda s: not s["flash_comm"] or s["tp"] > 1,
         "more than one tp rank for FlashComm", "Flash Comm v1 is only supported when tp_size > 1.", only=OLD),
    Rule(_PLATFORM, "expert_parallel flash_comm",
         lambda s: not s["flash_comm"] or s["expert_parallel"] or not s.model.experts,
         "expert parallelism for FlashComm", "Flash Comm v1 requires enable_expert_parallel=True", only=OLD),
    Rule(_PLATFORM, "shards_layers", lambda s: s["shards_layers"] in ("", "[]") or s["role"] == "kv_producer",
         "sharded layers to be on prefill", "layer_sharding can only be enabled in PD-disaggregated's P", only=OLD),
    Rule(_CONFIG, "reduces_samples", lambda s: not s["reduces_samples"] or s["role"] != "kv_producer",
         "no reduced sampling on prefill", "enable_reduce_sample is not supported on PD-disaggregated", only=OLD),
    Rule(_CONFIG, "nz_cache", lambda s: not s["nz_cache"] or (_may_decode(s) and s.mla and not _is_sparse(s)),
         "the NZ cache to be on decode, with dense MLA", "enable_kv_nz is only supported in pd scenario"),
    Rule(_CONFIG, "oproj_tp", lambda s: s["oproj_tp"] <= 1 or _may_decode(s), "o_proj's own tp to be on decode only",
         ("oproj_tensor_parallel_size is only supported in pd", "fine-grained TP settings require a PD decode node"),
         tries=(0,)),
    *(Rule(_CONFIG, name, lambda s, name=name: s[name] <= 1 or s["dp"] % s[name] == 0,
           f"{part}'s own tp to divide dp", "finegrained tp sizes must divide by data_parallel_size.")
      for name, part in (("oproj_tp", "o_proj"), ("lmhead_tp", "the head"))),

    Rule(_CONFIG, "eplb_variable", lambda s: not s["dynamic_eplb"] or s["eplb_variable"],
         "the variable as well as dynamic_eplb", "The environment variable DYNAMIC_EPLB or EXPERT_MAP_RECORD",
         only=OLD, may_pass=True),
    Rule(_CONFIG, "eplb", lambda s: s["eplb"] or (s["eplb_mode"] != "static" and not s["placement"]),
         "--enable-eplb for a static placement", "mode='static' requires --enable-eplb.", only=NEW),
    Rule(_CONFIG, "eplb_mode", lambda s: s["eplb_mode"] != "static" or s["placement"],
         "an expert_placement_path for static EPLB", "Static EPLB requires additional_config", only=NEW),
    Rule(_PLATFORM, "eplb_policy", lambda s: not s["eplb"] or s["eplb_policy"] in ("default", "stair"),
         "the policy default or stair", "Unknown Ascend EPLB policy", only=NEW),
    Rule(_PLATFORM, "eplb_transport", lambda s: not s["eplb"] or s["eplb_transport"] in (None, "torch_gloo", "hixl"),
         "the communicator torch_gloo or hixl", "requires the torch_gloo or hixl communicator", tries=("hixl",),
         only=NEW),
    Rule(_PLATFORM, "offload", lambda s: not s["eplb"] or s["offload"] in (None, "0"),
         "no offloaded weights with EPLB", "EPLB is incompatible with weight offload", only=NEW),
    Rule(_PLATFORM, "elastic", lambda s: not s["elastic"],
         "no elastic expert parallelism", "EPLB is not supported with elastic EP on Ascend.", only=NEW),
)
# fmt: on

RULES = (*_CONNECTORS, *_SERVERS)
