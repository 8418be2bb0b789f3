"""SGLang's refusals."""

import re
from collections.abc import Callable
from typing import Any

from eeplan.deployment._flags import OWN_CONNECTOR
from eeplan.deployment._releases import RELEASES
from eeplan.deployment._rules._rule import Rule, Source, block_ratio, nested, sure_of_blocks
from eeplan.deployment._server import Server

OLD, NEW = RELEASES["sglang"]

_HOOKS = "sglang/srt/arg_groups"
_HANDSHAKE = Source("sglang", (), "sglang/srt/disaggregation/common/conn.py", replaced_by_ours=True)
_SIDE = Source("sglang", (), f"{_HOOKS}/pd_disaggregation_hook.py")
_START = Source("sglang", None, f"{_HOOKS}/validation_hook.py")
_PARALLEL = Source("sglang", None, f"{_HOOKS}/parallel_hook.py")
_DEEPEP = Source("sglang", None, "sglang/srt/layers/moe/token_dispatcher/deepep.py")
_OWN = Source("sglang", (OWN_CONNECTOR,), "eeplan/kv/rooms/_pair.py")

_ENGINES = ("mooncake", "nixl")
_SCALED_CACHES = ("mxfp8", "fp4_e2m1", "nvfp4")


def _replicas(server: Server) -> int:
    return 1 if server["dp_attention"] else int(server["dp"])


def _chunks_fill_pages(server: Server) -> bool:
    chunk = server["chunk"]
    if not re.fullmatch("[0-9]{1,9}", chunk) or not server.gives("block_size"):
        return True
    return server["role"] == "decode" or int(chunk) // server.attention_dp % server.block_size == 0


def _can_switch_role(server: Server) -> bool:
    sizes = (server.expert_ranks, server["pp"], server["dcp"])
    return sizes == (1, 1, 1) and server["all_to_all"] == "none" and not server["speculation"]


def _can_allocate_late(server: Server) -> bool:
    stages = server["pp"] == 1 or (server["role"] == "prefill" and server["connector"] != "nixl")
    features = ("switches_role", "hisparse", "staging", "decode_radix")
    return server["connector"] in _ENGINES and server["pcp"] == 1 and stages and not any(server[f] for f in features)


def _has_whole_pages(server: Server) -> bool:
    """Pages in a kernel's own order: DeepSeek-V4's, and those of the indexer beside a latent cache."""
    names = {group.name for group in server.model.groups}
    return "compressor" in names or (server.mla and "indexer" in names)


def _grows(server: Server) -> bool:
    """Whether ranks may join it."""
    return bool(server["elastic"] and (server["largest_ep"] or 0) > server["tp"])


def _to_grow(blames: str, holds: Callable[[Server], object], needs: str, evidence: str, **more: Any) -> Rule:
    return Rule(_PARALLEL, blames, lambda s: not _grows(s) or holds(s), f"{needs} to grow", evidence, **more)


def _can_gather_experts(server: Server) -> bool:
    is_plain = not server["eplb"] and not server["speculation"] and server["pp"] == 1
    return is_plain and server["dwdp"] == server["tp"] and server["role"] != "decode"


# fmt: off
_TRANSFERS = (
    Rule(_HANDSHAKE, "decode.block_size", lambda p, d: block_ratio(p, d) == 1,
         "equal page sizes", "Both servers must use the same --page-size value."),
    Rule(_HANDSHAKE, "decode.tp prefill.tp", lambda p, d: nested(p.tp, d.tp),
         "one attention tp to divide the other, as it pairs ranks by floor division",
         "required_dst_info_num = self.attn_tp_size // info.attn_tp_size"),
    Rule(_HANDSHAKE, "decode.tp prefill.tp",
         lambda p, d: p.tp == d.tp or p["cache_dtype"] != "mxfp8" or p.mla,
         "equal attention tp for a cache with block scales", "with MXFP8 KV cache", only=OLD),
    Rule(_HANDSHAKE, "decode.tp prefill.tp",
         lambda p, d: p.tp == d.tp or p["cache_dtype"] not in _SCALED_CACHES or p.mla,
         "equal attention tp for a cache with block scales", "block-scaled (MXFP8/FP4)", only=NEW),
    Rule(_HANDSHAKE, "decode.tp prefill.tp", lambda p, d: p.tp == d.tp or not p["shards_cache"] or p["pcp"] > 1,
         "equal attention tp if prefill shards its cache", "KV cache sharding requires equal prefill/decode attn TP"),
    Rule(_HANDSHAKE, "decode.pp", lambda p, d: d["pp"] in (1, p["pp"]),
         "decode's pp to be 1 or prefill's", "assert self.pp_size == info.pp_size or self.pp_size == 1"),
    Rule(_HANDSHAKE, "pcp", lambda s: s.role != "decode" or s["pcp"] == 1,
         "decode to have no attention cp", "assert self.attn_cp_size == 1"),
    Rule(_HANDSHAKE, "dcp", lambda s: s.role != "decode" or s["dcp"] == 1 or s.mla,
         "an MLA model for dcp on decode", "PD decode DCP requires an MLA or hybrid-MLA KV pool."),
    Rule(_HANDSHAKE, "decode.dcp prefill.pcp", lambda p, d: d["dcp"] == 1 or p["pcp"] == 1,
         "no attention cp on prefill if decode has dcp", "PD decode DCP currently requires prefill attention CP=1"),
    Rule(_HANDSHAKE, "decode.dcp prefill.shards_cache", lambda p, d: d["dcp"] == 1 or not p["shards_cache"],
         "no sharded cache on prefill if decode has dcp", "PD decode DCP does not support a prefill with"),
    Rule(_HANDSHAKE, "prefill.dcp decode.dcp", lambda p, d: p["dcp"] in (1, d["dcp"]),
         "prefill's dcp to be 1 or decode's", "Unsupported PD DCP topology"),
    Rule(_OWN, "decode.block_size",
         lambda p, d: "sliding" not in p.kinds or not sure_of_blocks(p, d) or p.block_size % d.block_size == 0,
         "prefill's page size to be a multiple of decode's for a sliding window", "cannot fill the first of decode's"),
    Rule(_OWN, "decode.block_size", lambda p, d: not _has_whole_pages(p) or block_ratio(p, d) == 1,
         "equal page sizes for pages that move whole", "the two servers differ in their {name}"),

    Rule(_SIDE, "connector", lambda s: s.role != "prefill" or s["connector"] != "fake",
         "a real back end on prefill", "Prefill server does not support 'fake' as the transfer backend"),
    Rule(_SIDE, "staging connector", lambda s: not s["staging"] or s["connector"] in (*_ENGINES, "mooncake_tcp"),
         "Mooncake or NIXL for a staging buffer", "SGLANG_DISAGG_STAGING_BUFFER requires"),
    Rule(_SIDE, "decode_radix",
         lambda s: s.role != "decode" or not s["decode_radix"] or not (s["hisparse"] or s["connector"] == "fake"),
         "no radix cache on decode with HiSparse or the fake back end",
         "--disaggregation-decode-enable-radix-cache is incompatible"),
    Rule(_SIDE, "switches_role", lambda s: not s["switches_role"] or _can_switch_role(s),
         "no ep, pp, dcp or speculation to switch roles", "--enable-pd-role-switch does not rebuild role-specific"),
    Rule(_SIDE, "allocation", lambda s: s["allocation"] != "prefill_complete" or _can_allocate_late(s),
         "a plain Mooncake or NIXL server to allocate after prefill", "def _validate_prefill_complete"),
    Rule(_START._replace(connectors=()), "stores_responses", lambda s: not s["stores_responses"],
         "no store of responses", "--enable-response-store is not supported with"),
    Rule(_START._replace(connectors=()), "watermarks", lambda s: not s["watermarks"],
         "no watermark", "--enable-watermark is not supported with PD"),
    Rule(_SIDE, "encoder", lambda s: not s["encoder"],
         "an encoder to be neither prefill nor decode", "Cannot set --encoder-only and --disaggregation-mode"),
)

_SERVERS = (
    Rule(_START, "nodes", lambda s: s["tp"] * s["pp"] % s["nodes"] == 0 or s["joins"],
         "each node to have as many ranks", "tp_size must be divisible by number of nodes"),
    Rule(_START, "dp", lambda s: _replicas(s) == 1 or s["nodes"] == 1,
         "attention dp, not replicas, across nodes", "multi-node data-parallel replicas are not supported"),
    Rule(_START, "chunk", _chunks_fill_pages,
         "each dp rank's chunk to be a whole number of pages", "chunked_prefill_size must be divisible by page_size",
         tries=("8192", "16384", "32768", "12288", "24576")),
    Rule(_START, "pp", lambda s: s["pp"] == 1 or not s["speculation"] or s.role != "decode",
         "no pipeline stages with speculation on decode", "is only supported on prefill nodes"),
    Rule(_PARALLEL, "moe_dp", lambda s: s["moe_dp"] == 1 or (s["tp"] % s["moe_dp"] == 0 and s["ep"] == 1)
         or s["ep"] * s["moe_dp"] == s["tp"], "ep x moe dp to be tp", "ep_size * moe_dp_size must be equal to tp_size"),
    Rule(_PARALLEL, "moe_dp pp", lambda s: s["moe_dp"] == 1 or s["pp"] == 1,
         "no pipeline stages with moe dp", "PP is not supported with context parallelism"),
    Rule(_PARALLEL, "dp", lambda s: s["dp"] == 1 or s["attention_dp"] == 1 or s["dp_attention"],
         "replicas or attention dp, not both", "data-parallel replicas combined with"),
    Rule(_PARALLEL, "cp_strategy", lambda s: s["cp_strategy"] or not s["prefill_cp"],
         "a strategy for prefill cp", "--cp-strategy must be set when", tries=("interleave",)),
    Rule(_PARALLEL, "dcp", lambda s: s["dcp"] == 1 or not s["prefill_cp"],
         "no dcp with prefill cp", "--dcp-size > 1 does not support --enable-prefill-cp"),
    Rule(_DEEPEP, "deepep_tokens", lambda s: s["all_to_all"] != "deepep" or s["deepep_tokens"] <= 1024,
         "at most 1024 tokens a rank", "assert self.num_max_dispatch_tokens_per_rank <= 1024", tries=(1024,)),
)

_EXPERTS = (
    Rule(_PARALLEL, "ep eplb", lambda s: not s["eplb"] or s["joins"] or s.expert_ranks > 1,
         "expert parallelism for EPLB", "assert resolved_view(server_args).ep_size > 1"),
    Rule(_PARALLEL, "recorder", lambda s: not s["eplb"] or s["recorder"] not in ("per_pass", "per_token"),
         "the recorder stat or stat_approx for EPLB", "--enable-eplb needs --expert-distribution-recorder-mode",
         tries=("stat",), only=NEW),
    Rule(_PARALLEL, "dispatch", lambda s: s["all_to_all"] != "none" or s["dispatch"] not in ("static", "lp"),
         "an all-to-all back end for that choice of replicas", "different physical replica per rank",
         tries=("dynamic",), may_pass=True),
    Rule(_PARALLEL, "eplb_algorithm",
         lambda s: not (s["elastic"] and s["eplb"]) or s["eplb_algorithm"].startswith(("auto", "elasticity_aware")),
         "an elasticity-aware EPLB algorithm", "Elastic EP requires eplb_algorithm to be set to"),
    Rule(_PARALLEL, "pp", lambda s: not s["elastic"] or s["pp"] == 1,
         "no pipeline stages under elastic EP", "PP size should be set to 1 under elastic EP"),
    Rule(_PARALLEL, "elastic", lambda s: s["elastic"] or not (s["largest_ep"] or s["joins"]),
         "an elastic back end to grow or to join", "--max-ep-size requires --elastic-ep-backend", tries=("mooncake",)),
    Rule(_PARALLEL, "node", lambda s: s["joins"] != "scale" or s["node"] == 1,
         "the ranks that join to be node 1", "requires one joining TP group at"),
    Rule(_PARALLEL, "join_offset", lambda s: s["joins"] != "scale" or s["join_offset"],
         "the present number of ranks, for those that join", "Elastic EP scale joiners require",
         cure="--elastic-ep-join-rank-offset RANKS"),
    Rule(_PARALLEL, "first_ep", lambda s: not s["first_ep"] or _grows(s),
         "a --max-ep-size above tp for a first size", "--elastic-ep-initial-size is only valid for"),
    Rule(_PARALLEL, "dwdp", lambda s: s["dwdp"] == 1 or _can_gather_experts(s),
         "dwdp to be tp, without decode, EPLB, speculation or pipeline stages", "EPLB dynamic migration conflicts"),

    _to_grow("elastic", lambda s: s["elastic"] == "mooncake",
             "the back end mooncake", "scale-up requires --elastic-ep-backend", tries=("mooncake",)),
    _to_grow("largest_ep", lambda s: s["role"] == "null",
             "no disaggregation", "Elastic EP does not support disaggregation", only=NEW),
    _to_grow("attention_dp", lambda s: s.attention_dp > 1 or s["joins"],
             "attention dp", "scale-up requires attention DP"),
    _to_grow("dp_lm_head", lambda s: s["dp_lm_head"], "a head on each dp rank", "requires --enable-dp-lm-head"),
    _to_grow("dense_tp", lambda s: s["dense_tp"] == 1 or s.tp == 1 or s.attention_dp == 1,
             "whole dense layers on each rank", "attention TP greater than one requires", tries=(1,)),
    _to_grow("pcp", lambda s: s["pcp"] == 1, "no attention cp", "scale-up requires --attn-cp-size 1"),
    _to_grow("moe_dp", lambda s: s["moe_dp"] == 1, "no moe dp", "scale-up requires --moe-dp-size 1"),
    _to_grow("tokenizers", lambda s: s["tokenizers"] == 1, "one tokenizer worker", "--tokenizer-worker-num 1."),
    _to_grow("ray", lambda s: not s["ray"], "no Ray", "scale-up does not support --use-ray"),
    _to_grow("backs_up_experts", lambda s: not s["backs_up_experts"],
             "no backup of experts", "--enable-elastic-expert-backup."),
    _to_grow("balancer", lambda s: s["balancer"] in ("auto", "round_robin"),
             "requests dealt in turn", "scale-up requires --load-balance-method"),
    _to_grow("all_to_all", lambda s: s["all_to_all"] == "nixl",
             "NIXL's all-to-all", 'resolved.moe_a2a_backend == "nixl", (', tries=("nixl",), only=OLD),
    _to_grow("all_to_all", lambda s: s["all_to_all"] in _ENGINES,
             "NIXL's or Mooncake's all-to-all", "--moe-a2a-backend nixl or mooncake", tries=("nixl",), only=NEW),
    _to_grow("first_ep", lambda s: s["joins"] or s["first_ep"] in (None, s["tp"]),
             "its first size to be its tp", "The primary --elastic-ep-initial-size must equal"),
    _to_grow("first_ep", lambda s: s["joins"] != "scale" or s["first_ep"],
             "the first size of the deployment that it joins", "joiners require --elastic-ep-initial-size",
             cure="--elastic-ep-initial-size RANKS"),
    _to_grow("largest_ep", lambda s: s["joins"] != "scale" or s["join_offset"] + s["tp"] <= s["largest_ep"],
             "room for the ranks that join", "joining group exceeds --max-ep-size"),
)
# fmt: on

RULES = (*_TRANSFERS, *_SERVERS, *_EXPERTS)
