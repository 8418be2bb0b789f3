"""What a framework refuses although the layout is valid: one row for each refusal in its source.

A row applies to some connectors of one framework, at the version in `VERSIONS`. `holds` takes one server, or
prefill and decode. `blames` lists the settings that could change; the value to use is searched for, so a row
needs no cure of its own. `evidence` is text that a test finds in `file` of the framework's wheel.
"""

from collections.abc import Callable
from typing import NamedTuple

from eeplan.deployment._finding import Unknown
from eeplan.deployment._flags import ASCEND_CONNECTORS, NIXL_CONNECTORS, OWN_CONNECTOR
from eeplan.deployment._server import Server


class Source(NamedTuple):
    """`connectors` is None if the refusal does not depend on having one, and empty if any will do."""

    framework: str
    connectors: tuple[str, ...] | None
    file: str
    replaced_by_ours: bool = False


class Rule(NamedTuple):
    source: Source
    blames: str
    holds: Callable[..., object]
    needs: str
    evidence: str

    @property
    def is_for_pairs(self) -> bool:
        return "." in self.blames


def _cp(server: Server) -> int:
    return int(server["pcp"] * server["dcp"])


def _copies(server: Server) -> int:
    return max(1, server.tp // server.kv_heads // int(server["dcp"]))


def _nested(a: int, b: int) -> bool:
    return a % b == 0 or b % a == 0


def sure_of_blocks(p: Server, d: Server) -> bool:
    """Back ends for MLA and hybrid models pick their own block size where the flag is left out."""
    if p.framework == "vllm-ascend" or p.gives("block_size") == d.gives("block_size"):
        return True
    return p.given_model is not None and not p.mla and "state" not in p.kinds


def _has_opaque_state(server: Server) -> bool:
    """Those that move head by head are the ones with key heads."""
    return "state" in server.kinds and all(group.name != "state_keys" for group in server.model.groups)


def _ratio(p: Server, d: Server) -> float:
    """Decode's block size over prefill's."""
    if not sure_of_blocks(p, d):
        raise Unknown
    return d.block_size / p.block_size


def _drafts(server: Server) -> bool:
    return any(word in (server["speculation"] or "") for word in ("eagle", "mtp"))


_TRANSFER = "vllm_ascend/distributed/kv_transfer"
_P2P = f"{_TRANSFER}/kv_p2p"
_PULL = Source("vllm-ascend", ("MooncakeConnectorV1",), f"{_P2P}/mooncake_connector.py")
_LAYERWISE = Source("vllm-ascend", ("MooncakeLayerwiseConnector",), f"{_P2P}/mooncake_layerwise_connector.py")
_HYBRID = Source("vllm-ascend", ("MooncakeHybridConnector",), f"{_P2P}/mooncake_hybrid_connector.py")
_ASCEND_CONFIG = Source("vllm-ascend", ASCEND_CONNECTORS, "vllm_ascend/ascend_config.py")
_ASCEND_PLATFORM = Source("vllm-ascend", (), "vllm_ascend/platform.py")

_KV = "vllm/distributed/kv_transfer/kv_connector"
_NIXL = Source("vllm", NIXL_CONNECTORS, f"{_KV}/v1/nixl/base_worker.py")
_NIXL_PULL = _NIXL._replace(connectors=("NixlConnector",))
_NIXL_START = _NIXL._replace(file=f"{_KV}/v1/nixl/connector.py")
_NIXL_HASH = _NIXL._replace(file=f"{_KV}/v1/nixl/metadata.py")
_NIXL_RATIOS = _NIXL._replace(file=f"{_KV}/utils.py")
_NIXL_CONFIG = _NIXL_PULL._replace(file="vllm/config/vllm.py")
_VLLM_PARALLEL = Source("vllm", None, "vllm/config/parallel.py")
_VLLM_KV = Source("vllm", (), "vllm/config/kv_transfer.py")
_OWN = Source("vllm", (OWN_CONNECTOR,), "eeexec/frameworks/vllm/_states.py")

_SGLANG = Source("sglang", (), "sglang/srt/disaggregation/common/conn.py", replaced_by_ours=True)
_SGLANG_START = Source("sglang", None, "sglang/srt/arg_groups/validation_hook.py")

# fmt: off
RULES = (
    *(rule for source in (_PULL, _HYBRID) for rule in (
        Rule(source, "decode.tp prefill.tp", lambda p, d: p.tp >= d.tp,
             "prefill's tp to be at least decode's", "if self._prefill_tp_size < self._decode_tp_size:"),
        Rule(source, "pp", lambda s: s.role != "decode" or s["pp"] == 1,
             "decode to have no pipeline stages", "decode pp size must be 1"),
    )),
    Rule(_ASCEND_CONFIG, "decode.tp prefill.tp", lambda p, d: p.tp % d.tp == 0 or p.mla,
         "prefill's tp to be a multiple of decode's", "Prefill TP size must be divisible by Decode TP size."),
    Rule(_ASCEND_PLATFORM, "interleave", lambda s: _cp(s) == 1 or s["interleave"] == s.block_size,
         "context parallelism to deal out whole blocks", "needs to be equal if use pcp or dcp > 1"),
    Rule(_ASCEND_PLATFORM._replace(connectors=None), "dcp",
         lambda s: s["dcp"] in (1, s.tp) or s["pcp"] > 1 or all(g.name != "indexer" for g in s.model.groups),
         "dcp to equal tp under sparse attention", "DCP for SFA is only supported when dcp_size"),
    Rule(_PULL, "pp pcp", lambda s: s["pp"] == 1 or s["pcp"] == 1,
         "pp or pcp to be 1", "pp and pcp cannot open in same time"),
    Rule(_PULL, "decode.dcp decode.pcp prefill.dcp", lambda p, d: _cp(p) % _cp(d) == 0,
         "prefill's pcp x dcp to be a multiple of decode's",
         "(meta.remote_pcp_size * meta.remote_dcp_size) % (self.pcp_size * self.dcp_size) == 0"),
    Rule(_PULL, "decode.block_size", lambda p, d: _nested(p.block_size, d.block_size),
         "one block size to divide the other", "must be divisible by each other"),
    Rule(_PULL, "decode.block_size decode.dcp",
         lambda p, d: _cp(d) == 1 or (_ratio(p, d).is_integer() and _cp(p) // _cp(d) % _ratio(p, d) == 0),
         "each prefill block to fall on one context-parallel decode rank", "must be an integer multiple of"),
    Rule(_LAYERWISE, "pcp", lambda s: s.role != "decode" or s["pcp"] == 1,
         "decode to have no pcp", "Prefill context parallel is not support on decoder nodes"),
    Rule(_LAYERWISE, "decode.tp prefill.tp", lambda p, d: _copies(p) >= _copies(d),
         "prefill to hold as many copies of the cache as decode",
         "assert len(selected_p_cp_groups) == len(selected_d_cp_groups)"),
    Rule(_LAYERWISE._replace(file=f"{_TRANSFER}/utils/utils.py"), "decode.dcp prefill.dcp",
         lambda p, d: _cp(p) % d["dcp"] == 0, "prefill's pcp x dcp to be a multiple of decode's dcp",
         "p_parallel_info.dcp_size) % (remote_pcp_size * remote_dcp_size) == 0"),
    Rule(_LAYERWISE, "decode.block_size",
         lambda p, d: _ratio(p, d) == 1 or (_ratio(p, d).is_integer() and _cp(p) * _cp(d) == 1),
         "decode's block size to be a multiple of prefill's, and equal under context parallelism",
         "Context parallel does not support different P/D block size now."),
    Rule(_HYBRID, "dcp pcp", lambda s: _cp(s) == 1,
         "no context parallelism", "Mooncake Hybrid Connector only support cp_world_size == 1"),
    Rule(_HYBRID, "decode.tp", lambda p, d: p.tp == d.tp or "state" not in p.kinds,
         "equal tp for a recurrent state", "does not support different TP size with Mamba"),

    Rule(_VLLM_KV, "role", lambda s: s["role"],
         "a kv_role: kv_producer on prefill and kv_consumer on decode",
         "if self.kv_connector is not None and self.kv_role is None:"),
    Rule(_NIXL_RATIOS, "decode.tp prefill.tp", lambda p, d: _nested(p.tp, d.tp),
         "one tp to divide the other", "assert remote_tp_size % self.tp_size == 0"),
    Rule(_NIXL_RATIOS._replace(connectors=("NixlConnector",)), "decode.block_size",
         lambda p, d: _ratio(p, d).is_integer(),
         "decode's block size to be a multiple of prefill's", "assert self.block_size % remote_block_size == 0"),
    Rule(_NIXL_PULL, "decode.block_size", lambda p, d: p.tp <= d.tp or _ratio(p, d) == 1 or p.mla or p.tp > p.kv_heads,
         "equal block sizes if prefill's tp is the larger", "Different local/remote block sizes are not supported"),
    Rule(_NIXL_PULL, "prefill.tp decode.tp", lambda p, d: p.tp <= max(d.tp, p.kv_heads) or p.mla or "state" in p.kinds,
         "prefill's tp to be at most decode's, or at most the number of KV heads",
         "tp_ratio < 0 and self.transfer_topo.is_kv_replicated(remote_engine_id)"),
    Rule(_NIXL, "pp", lambda s: s["pp"] == 1 or s["role"] != "kv_consumer",
         "decode to have no pipeline stages", "consumer (decode) does not support"),
    Rule(_NIXL, "pp", lambda s: s["pp"] == 1 or "state" not in s.kinds,
         "no pipeline stages with a recurrent state", "with Mamba/SSM hybrid KV cache layouts yet"),
    Rule(_NIXL, "decode.dcp prefill.dcp", lambda p, d: _nested(p["dcp"], d["dcp"]),
         "one dcp to divide the other", "DCP sizes must divide one another"),
    Rule(_NIXL, "decode.dcp prefill.pcp", lambda p, d: p["pcp"] == 1 or p["dcp"] > 1 or d["dcp"] == 1,
         "no dcp on decode if prefill's pcp replicates the cache", "Replicated PCP cannot be paired with a DCP"),
    Rule(_NIXL_START, "pcp", lambda s: s["pcp"] == 1 or s["role"] == "kv_producer",
         "kv_role=kv_producer for pcp", "NixlConnector PCP currently supports kv_producer only"),
    Rule(_NIXL_START, "dcp tp", lambda s: 1 in (s["pcp"], s["dcp"]) or (s.tp, s["dcp"]) == (1, s["pcp"]),
         "tp 1 and dcp equal to pcp, to use both", "NixlConnector PCP+DCP requires TP1"),
    Rule(_NIXL_CONFIG, "dcp", lambda s: s["dcp"] == 1 or s.mla,
         "an MLA model for dcp", "assert self.model_config.use_mla or dcp_size == 1"),
    Rule(_NIXL_CONFIG, "dcp", lambda s: s["dcp"] in (1, max(s.tp, s["pcp"])),
         "dcp to be 1 or to span all ranks", "assert dcp_size in (1, transfer_tp_size)"),
    Rule(_NIXL_HASH, "decode.speculation",
         lambda p, d: _drafts(p) == _drafts(d) or (p["draft_tokens"] and d["draft_tokens"]) or not d["nixl_hash"],
         "the same EAGLE or MTP draft on both sides", '"speculative_config": _get_speculative_compatibility_factors'),
    Rule(_OWN, "decode.tp", lambda p, d: p.tp == d.tp or not _has_opaque_state(p),
         "equal tp for a recurrent state other than Mamba 2's or a gated delta net's", "both sides need the same tp"),
    Rule(_VLLM_PARALLEL, "dp_rank", lambda s: (s["dp_rank"] or 0) < s["dp"],
         "a rank below --data-parallel-size", "if not (0 <= self.data_parallel_rank < self.data_parallel_size):"),
    Rule(_VLLM_PARALLEL, "eplb", lambda s: s["eplb"] or not s["redundant"],
         "EPLB for redundant experts", "but EPLB is not "),
    Rule(_VLLM_PARALLEL, "expert_parallel", lambda s: not s["eplb"] or s["expert_parallel"],
         "expert parallelism for EPLB", "enable_expert_parallel must be True to use EPLB."),
    Rule(_VLLM_PARALLEL, "eplb", lambda s: not s["elastic"] or s["eplb"],
         "EPLB for --enable-elastic-ep", "Elastic EP is only supported with enable_eplb=True."),
    Rule(_VLLM_PARALLEL, "pp", lambda s: not s["elastic"] or s["pp"] == 1,
         "no pipeline stages with --enable-elastic-ep", "Elastic EP is not supported with pipeline parallelism"),

    Rule(_SGLANG, "decode.block_size", lambda p, d: _ratio(p, d) == 1,
         "equal page sizes", "Both servers must use the same --page-size value."),
    Rule(_SGLANG, "decode.tp prefill.tp", lambda p, d: _nested(p.tp, d.tp),
         "one attention tp to divide the other, as it pairs ranks by floor division",
         "required_dst_info_num = self.attn_tp_size // info.attn_tp_size"),
    Rule(_SGLANG, "decode.pp", lambda p, d: d["pp"] in (1, p["pp"]),
         "decode's pp to be 1 or prefill's", "assert self.pp_size == info.pp_size or self.pp_size == 1"),
    Rule(_SGLANG, "pcp", lambda s: s.role != "decode" or s["pcp"] == 1,
         "decode to have no attention cp", "assert self.attn_cp_size == 1"),
    Rule(_SGLANG, "dcp", lambda s: s.role != "decode" or s["dcp"] == 1 or s.mla,
         "an MLA model for dcp on decode", "PD decode DCP requires an MLA or hybrid-MLA KV pool."),
    Rule(_SGLANG, "decode.dcp prefill.pcp", lambda p, d: d["dcp"] == 1 or p["pcp"] == 1,
         "no attention cp on prefill if decode has dcp", "PD decode DCP currently requires prefill attention CP=1"),
    Rule(_SGLANG, "prefill.dcp decode.dcp", lambda p, d: p["dcp"] in (1, d["dcp"]),
         "prefill's dcp to be 1 or decode's", "Unsupported PD DCP topology"),
    Rule(_SGLANG_START, "nodes", lambda s: s["tp"] * s["pp"] % s["nodes"] == 0,
         "each node to have as many ranks", "tp_size must be divisible by number of nodes"),
)
# fmt: on
