"""vLLM's refusals."""

import attrs

from eeplan import _parts
from eeplan.deployment._finding import Unknown
from eeplan.deployment._flags import MOONCAKE_CONNECTOR, NIXL_CONNECTORS, OWN_CONNECTOR
from eeplan.deployment._gaps import UNKNOWN
from eeplan.deployment._releases import RELEASES
from eeplan.deployment._rules._rule import Rule, Source, block_ratio, has_state, nested
from eeplan.deployment._server import Server

OLD, NEW = RELEASES["vllm"]

_KV = "vllm/distributed/kv_transfer/kv_connector"
_NIXL = Source("vllm", NIXL_CONNECTORS, f"{_KV}/v1/nixl/base_worker.py")
_NIXL_PULL = _NIXL._replace(connectors=("NixlConnector",))
_NIXL_START = _NIXL._replace(file=f"{_KV}/v1/nixl/connector.py")
_NIXL_PUSH = _NIXL_START._replace(connectors=("NixlPushConnector",))
_NIXL_HASH = _NIXL._replace(file=f"{_KV}/v1/nixl/metadata.py")
_NIXL_RATIOS = _NIXL._replace(file=f"{_KV}/utils.py")
_NIXL_CONFIG = _NIXL_PULL._replace(file="vllm/config/vllm.py")
_MOONCAKE = Source("vllm", (MOONCAKE_CONNECTOR,), f"{_KV}/v1/mooncake/mooncake_connector.py")
_PARALLEL = Source("vllm", None, "vllm/config/parallel.py")
_ARGUMENTS = Source("vllm", None, "vllm/engine/arg_utils.py")
_SERVE = Source("vllm", None, "vllm/entrypoints/cli/serve.py")
_CONFIG = Source("vllm", None, "vllm/config/vllm.py")
_OWN = Source("vllm", (OWN_CONNECTOR,), "eeexec/frameworks/vllm/_states.py")
_OWN_RESIZE = Source("vllm", None, "eeexec/frameworks/vllm/_elastic/_config.py")

_READS_HIDDEN_STATES = ("eagle", "eagle3", "mtp", "dflash", "dspark")


def hidden_state_method(server: Server) -> str | None:
    """The server's method of speculation, if its draft has a cache that is computed from the model's hidden states."""
    method = server["speculation"]
    if method is None and server["draft_model"] not in (None, "ngram", "[ngram]"):
        raise Unknown  # vLLM tells the method from the draft's config.
    if "mtp" in (method or ""):
        return "mtp"
    return method if method in _READS_HIDDEN_STATES else None


def _same_draft(p: Server, d: Server) -> bool:
    models = [server["draft_model"] or server["model"] or UNKNOWN for server in (p, d)]
    if not hidden_state_method(p) or hidden_state_method(p) != hidden_state_method(d) or UNKNOWN in "".join(models):
        return True
    return bool(models[0] == models[1] or p["draft_model"] == d["draft_model"])


def _same_draft_dtype(p: Server, d: Server) -> bool:
    types = {server["draft_dtype"] or p["cache_dtype"] for server in (p, d)}
    return len(types) == 1 or not hidden_state_method(p) or not hidden_state_method(d)


def _same_attention(p: Server, d: Server) -> bool:
    return not p["attention"] or not d["attention"] or p["attention"].upper() == d["attention"].upper()


def _same_cache_layout(p: Server, d: Server) -> bool:
    names = {server["cache_layout"] for server in (p, d)}
    is_comparable = None not in names and len({len(name) for name in names}) == 1  # HND is an older name of LBHNC.
    return len(names) == 1 or not is_comparable or d["permutes"] or p.mla


def _has_opaque_state(server: Server) -> bool:
    """Mamba 1's kind. A state that has key heads moves head by head, and so does a convolution alone."""
    if not has_state(server) or any(group.name == "state_keys" for group in server.model.groups):
        return False
    return any(part.name == "state" for group in server.model.groups for part in group.parts)


def _is_external(server: Server) -> bool:
    """Whether something else balances the requests over its data-parallel ranks."""
    return bool(server["external_lb"] or server["dp_rank"] is not None)


def _has_one_balancer(server: Server) -> bool:
    """A first rank alone asks for the hybrid one."""
    if server["multi_port_lb"]:
        return not server["hybrid_lb"] and not _is_external(server)
    return bool(server.harness) or not (server.gives("dp_start") and _is_external(server))


def _knows_its_rank(server: Server) -> bool:
    """Across nodes, an external rank is worked out from the node's."""
    is_implied = server["nodes"] > 1 or bool(server.harness)
    return not server["external_lb"] or server["dp_rank"] is not None or is_implied


def _has_local_ranks(server: Server) -> bool:
    is_implied = server["nodes"] > 1 or _is_external(server) or server.place.has_scheduler
    return not server["hybrid_lb"] or server["dp_local"] is not None or is_implied


def _starts_ranks_that_exist(server: Server) -> bool:
    local = server["dp_local"] or 1
    return bool(server["dp"] == 1 or local > server["dp"] or server["dp_start"] + local <= server["dp"])


def _has_our_resize(server: Server) -> bool:
    return bool(server["elastic"]) and "elastic" in _parts.named(server["eeplan"])


def _ranks(server: Server) -> int:
    return int(server["tp"] * server["pp"] * server["pcp"] * server["dp"])


def _pins_its_memory(server: Server) -> bool:
    return "expandable_segments:True" not in server["allocator"] or bool(server["own_allocator"] or server["sleeps"])


# fmt: off
_CONNECTORS = (
    Rule(_CONFIG._replace(connectors=()), "own_allocator allocator", _pins_its_memory,
         "no expandable_segments:True in PYTORCH_CUDA_ALLOC_CONF, or vLLM's own allocator",
         "incompatible with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),

    Rule(_NIXL_RATIOS, "decode.tp prefill.tp", lambda p, d: nested(p.tp, d.tp),
         "one tp to divide the other", "assert remote_tp_size % self.tp_size == 0"),
    Rule(_NIXL_RATIOS._replace(connectors=("NixlConnector",)), "decode.block_size",
         lambda p, d: block_ratio(p, d).is_integer(),
         "decode's block size to be a multiple of prefill's", "assert self.block_size % remote_block_size == 0"),
    Rule(_NIXL_PULL, "decode.block_size",
         lambda p, d: p.tp <= d.tp or block_ratio(p, d) == 1 or p.mla or p.tp > p.kv_heads,
         "equal block sizes if prefill's tp is the larger", "Different local/remote block sizes are not supported"),
    Rule(_NIXL_PULL, "decode.block_size", lambda p, d: d["buffer"] != "cpu" or block_ratio(p, d) == 1,
         "equal block sizes with a buffer in host memory", "Heterogeneous block sizes are not supported with host"),
    Rule(_NIXL_PULL, "decode.block_size", lambda p, d: p["dcp"] == d["dcp"] == 1 or block_ratio(p, d) == 1,
         "equal block sizes under dcp", "DCP requires matching P/D logical block sizes", only=NEW),
    Rule(_NIXL_PULL, "prefill.tp decode.tp", lambda p, d: p.tp <= max(d.tp, p.kv_heads) or p.mla or has_state(p),
         "prefill's tp to be at most decode's, or at most the number of KV heads",
         "tp_ratio < 0 and self.transfer_topo.is_kv_replicated(remote_engine_id)"),
    Rule(_NIXL, "decode.tp",
         lambda p, d: p["cache_dtype"] != "nvfp4" or min(p.tp, p.kv_heads) == min(d.tp, d.kv_heads) or p.mla,
         "as many KV heads on a rank of each side with an nvfp4 cache", "not supported for NVFP4 KV cache"),
    Rule(_NIXL, "pp", lambda s: s["pp"] == 1 or s["role"] != "kv_consumer",
         "decode to have no pipeline stages", "consumer (decode) does not support", only=OLD),
    Rule(_NIXL_START, "pp", lambda s: s["pp"] == 1 or s["role"] != "kv_consumer",
         "decode to have no pipeline stages", "support pipeline_parallel_size > 1 only for", only=NEW),
    Rule(_NIXL_START, "role pp", lambda s: s["pp"] == 1 or s["role"] != "kv_both",
         "kv_role=kv_producer for pipeline stages", "support pipeline_parallel_size > 1 only for", only=NEW),
    Rule(_NIXL, "pp", lambda s: s["pp"] == 1 or not has_state(s),
         "no pipeline stages with a recurrent state", "with Mamba/SSM hybrid KV cache layouts yet"),
    Rule(_NIXL_PULL, "prefill.pp decode.dcp", lambda p, d: p["pp"] == 1 or p["dcp"] == d["dcp"] == 1,
         "no dcp if prefill has pipeline stages", "Pulling KV from a pipeline-parallel producer requires a PP=1",
         only=NEW),
    Rule(_NIXL_PULL, "pp one_manager", lambda s: s["pp"] == 1 or s["one_manager"] or "sliding" not in s.kinds,
         "no pipeline stages with sliding windows in a cache of their own",
         "NixlConnector (pull) does not support pipeline_parallel_size", only=OLD),
    Rule(_NIXL, "decode.cache_layout prefill.cache_layout", _same_cache_layout,
         "the same layout of the cache", "Heterogeneous TP expects same kv_cache_layout"),
    Rule(Source("vllm", ("NixlConnector",), f"{_KV}/factory.py"), "nixl_mode",
         lambda s: s["nixl_mode"] in ("pull", "push"), "the mode pull or push", "Invalid NixlConnector transfer_mode",
         only=NEW),
    Rule(_NIXL, "state_layout", lambda s: s["state_layout"] == "DS" or not has_state(s),
         "the layout DS for a recurrent state", "Set VLLM_SSM_CONV_STATE_LAYOUT=DS", tries=("DS",), may_pass=True),
    Rule(_NIXL, "decode.dcp prefill.dcp", lambda p, d: nested(p["dcp"], d["dcp"]),
         "one dcp to divide the other", "DCP sizes must divide one another"),
    Rule(_NIXL, "decode.dcp prefill.dcp", lambda p, d: p["dcp"] == d["dcp"] or not has_state(p),
         "equal dcp with a recurrent state", "Hybrid MLA+Mamba NIXL transfers require matching DCP sizes"),
    Rule(_NIXL, "decode.dcp prefill.pcp", lambda p, d: p["pcp"] == 1 or p["dcp"] > 1 or d["dcp"] == 1,
         "no dcp on decode if prefill's pcp replicates the cache", "Replicated PCP cannot be paired with a DCP"),
    Rule(_NIXL_START, "pcp", lambda s: s["pcp"] == 1 or s["role"] == "kv_producer",
         "kv_role=kv_producer for pcp", "NixlConnector PCP currently supports kv_producer only"),
    Rule(_NIXL_START, "dcp tp", lambda s: 1 in (s["pcp"], s["dcp"]) or (s.tp, s["dcp"]) == (1, s["pcp"]),
         "tp 1 and dcp equal to pcp, to use both", "NixlConnector PCP+DCP requires TP1"),
    Rule(_NIXL_START, "two_way pcp", lambda s: s["pcp"] == 1 or not s["two_way"],
         "transfers in one direction with pcp", "PCP producers do not support bidirectional"),
    Rule(_NIXL_START, "two_way pp", lambda s: s["pp"] == 1 or not s["two_way"],
         "transfers in one direction with pipeline stages", "do not support bidirectional KV transfer with", only=NEW),
    Rule(_NIXL_CONFIG, "dcp", lambda s: s["dcp"] == 1 or s.mla,
         "an MLA model for dcp", "assert self.model_config.use_mla or dcp_size == 1"),
    Rule(_NIXL_CONFIG, "dcp", lambda s: s["dcp"] in (1, max(s.tp, s["pcp"])),
         "dcp to be 1 or to span all ranks", "assert dcp_size in (1, transfer_tp_size)"),

    Rule(_NIXL_PUSH, "dcp", lambda s: s["dcp"] == 1,
         "no dcp", "NixlPushConnector does not support decode_context_parallel_size > 1"),
    Rule(_NIXL_PUSH, "sleeps", lambda s: not s["sleeps"],
         "no sleep mode", "Push producers keep the decoder's KV cache registration"),
    Rule(_NIXL_PUSH._replace(file=f"{_KV}/v1/nixl/push_scheduler.py"), "two_way", lambda s: not s["two_way"],
         "transfers in one direction", "Bidirectional KV transfer is not supported for NIXL push"),
    Rule(_NIXL_PUSH._replace(file=f"{_KV}/v1/nixl/push_worker.py"), "decode.block_size",
         lambda p, d: block_ratio(p, d) == 1, "equal block sizes", "requires identical P/D block sizes", only=NEW),

    *(Rule(_NIXL_HASH, f"decode.{name} prefill.{name}", lambda p, d, agree=agree: not d["nixl_hash"] or agree(p, d),
           needs, evidence)
      for name, agree, needs, evidence in (
        ("speculation", lambda p, d: hidden_state_method(p) == hidden_state_method(d),
         "the same EAGLE, MTP, DFlash or DSpark method on both sides", '"method": speculative_config.method'),
        ("draft_model", _same_draft, "the same draft model, as text", '"model": draft_model_config.model'),
        ("draft_dtype", _same_draft_dtype, "the same type of draft cache", '"kv_cache_dtype": str(kv_cache_dtype)'),
        ("attention", _same_attention, "the same attention back end", '"attn_backend_name": attn_backend_name'),
        ("one_manager", lambda p, d: p["one_manager"] == d["one_manager"],
         "the hybrid KV cache manager on both sides or on neither", '"is_hma_enabled": is_hma_enabled'),
    )),

    Rule(_MOONCAKE, "decode.tp prefill.tp", lambda p, d: nested(p.tp, d.tp),
         "one tp to divide the other", "assert remote_tp_size % local_tp_size == 0"),
    Rule(_MOONCAKE, "sleeps", lambda s: not s["sleeps"] or s["mooncake_protocol"] == "rdma",
         "RDMA for sleep mode", "Sleep mode is only validated over RDMA"),

    Rule(_OWN, "decode.tp", lambda p, d: p.tp == d.tp or not _has_opaque_state(p),
         "equal tp for a recurrent state such as Mamba 1's", "both sides need the same tp"),
)

# These hold under vllm-ascend too.
_RANKS = (
    Rule(Source("vllm", (), "vllm/config/kv_transfer.py"), "role", lambda s: s["role"],
         "a kv_role: kv_producer on prefill and kv_consumer on decode",
         "if self.kv_connector is not None and self.kv_role is None:", tries=("kv_both",)),
    Rule(_PARALLEL, "dp_rank dp", lambda s: (s["dp_rank"] or 0) < s["dp"],
         "a rank below --data-parallel-size", "must be in the range [0, {self.data_parallel_size})"),
    Rule(_PARALLEL, "dp_start dp", _starts_ranks_that_exist,
         "its ranks to be below --data-parallel-size", "must be in the range [0, {self.data_parallel_size})"),
    Rule(_PARALLEL, "dp_local dp", lambda s: (s["dp_local"] or 0) <= s["dp"],
         "no more local ranks than --data-parallel-size", "if self.data_parallel_size_local > self.data_parallel"),
    Rule(_PARALLEL, "dp_rank external_lb", lambda s: s["dp"] > 1 or not _is_external(s),
         "more than one data-parallel rank for an external balancer", "can only be set when data_parallel_size > 1",
         tries=(None,)),
    Rule(_ARGUMENTS, "dp_local", lambda s: not _is_external(s) or s["dp_local"] in (None, 1),
         "one local rank under an external balancer", ("size_local not in (1, None)", "size_local in (1, None), (")),
    Rule(_ARGUMENTS, "dp_rank external_lb", _knows_its_rank,
         "a rank for an external balancer", ("external-lb` requires a data-parallel", "or node_rank must be specified"),
         cure="--data-parallel-rank RANK, another on each server"),
    Rule(_SERVE, "dp_start multi_port_lb", _has_one_balancer,
         "one kind of balancer: a rank, or a first rank, or a port for each", "Cannot use more than one data parallel",
         may_pass=True),
    Rule(_SERVE, "api_servers", lambda s: not s["headless"] or not s["api_servers"] or s.harness,
         "no API servers on a headless node", "used with --headless (no API servers"),
    Rule(_SERVE, "dp_local", lambda s: not s["headless"] or s["dp_local"] != 0,
         "a rank on a headless node", "data_parallel_size_local must be > 0 in headless mode"),
    Rule(_ARGUMENTS, "hybrid_lb", lambda s: not s["hybrid_lb"] or not (s["headless"] or s["external_lb"]),
         "no hybrid balancer on a headless node or beside an external one",
         "data_parallel_hybrid_lb is not applicable in headless mode"),
    Rule(_ARGUMENTS, "dp_local", _has_local_ranks,
         "the number of local ranks for a hybrid balancer",
         ("`--data-parallel-hybrid-lb` requires", "must be set to use data_parallel_hybrid_lb"), tries=(1,)),
    Rule(_ARGUMENTS, "nodes", lambda s: _ranks(s) % s["nodes"] == 0,
         "each node to have as many ranks", "world_size % self.nnodes"),
    Rule(_ARGUMENTS, "node nodes", lambda s: s["nodes"] == 1 or s["node"] < s["nodes"],
         "a rank below --nnodes", "self.node_rank < self.nnodes"),
    Rule(_ARGUMENTS, "dp_backend", lambda s: s["nodes"] == 1 or s["dp_backend"] == "mp",
         "the back end mp for --nnodes",
         ('self.nnodes > 1 and self.data_parallel_backend != "mp"', "only supported with data_parallel_backend=mp")),
    Rule(_PARALLEL, "executor", lambda s: s["nodes"] == 1 or s["executor"] != "ray",
         "no Ray with --nnodes", "nnodes > 1 can only be set when distributed executor", tries=("mp",)),
    Rule(_ARGUMENTS, "dp_rank external_lb", lambda s: s["dp"] == 1 or not _is_external(s) or s.model.experts,
         "experts for external data parallelism; a dense model runs as separate servers",
         "Non-MoE models do not support external data parallel mode.", may_pass=True,
         cure="--data-parallel-size 1 on each, and no rank"),
)

_EXPERTS = (
    Rule(_PARALLEL, "eplb", lambda s: s["eplb"] or not s["redundant"],
         "EPLB for redundant experts", "but EPLB is not "),
    Rule(_PARALLEL, "expert_parallel", lambda s: not s["eplb"] or s["expert_parallel"],
         "expert parallelism for EPLB", "enable_expert_parallel must be True to use EPLB."),
    Rule(_PARALLEL, "dp tp", lambda s: not s["eplb"] or s["tp"] * s["pcp"] * s["dp"] > 1,
         "more than one rank for EPLB", "EPLB requires tensor"),
    Rule(_CONFIG, "eplb", lambda s: not s["eplb"] or s["all_to_all"] != "moonep",
         "no EPLB with the back end moonep", "The moonep all2all backend does not support EPLB"),
    Rule(_PARALLEL, "eplb", lambda s: not s["elastic"] or s["eplb"],
         "EPLB for --enable-elastic-ep", "Elastic EP is only supported with enable_eplb=True."),
    Rule(_PARALLEL, "pp", lambda s: not s["elastic"] or s["pp"] == 1,
         "no pipeline stages with --enable-elastic-ep", "Elastic EP is not supported with pipeline parallelism"),
    Rule(_PARALLEL, "hybrid_lb", lambda s: not s["elastic"] or not s["hybrid_lb"],
         "no hybrid balancer with --enable-elastic-ep", "Elastic EP is not compatible with data_parallel_"),
    Rule(_PARALLEL, "largest_dp", lambda s: (s["largest_dp"] or s["dp"]) >= s["dp"],
         "a largest size that is at least --data-parallel-size", "--elastic-ep-max-dp-size must be greater than"),
    Rule(Source("vllm", None, "vllm/v1/engine/core_client.py"), "dp_backend",
         lambda s: not s["elastic"] or _is_external(s) or s["dp_backend"] == "ray" or _has_our_resize(s),
         "Ray to resize under its own balancer", "Only ray DP backend supports scaling elastic EP",
         tries=("ray",), may_pass=True),
    Rule(_ARGUMENTS, "fault_tolerance", lambda s: not s["fault_tolerance"] or _is_external(s),
         "an external balancer for fault tolerance", "Fault tolerance requires external load balancer mode"),
    Rule(_PARALLEL, "api_servers", lambda s: not s["fault_tolerance"] or (s["api_servers"] or 1) == 1,
         "one API server for fault tolerance", "Fault tolerance requires a single API server"),
    Rule(_PARALLEL, "async_eplb eplb_transport",
         lambda s: not s["async_eplb"] or s["eplb_transport"] not in ("torch_nccl", "pynccl"),
         "another communicator than NCCL for asynchronous EPLB", "communicator is incompatible with", only=OLD),

    Rule(_OWN_RESIZE, "dp_rank", lambda s: not _has_our_resize(s) or _is_external(s),
         "a server for each data-parallel rank, without Ray", "resizes servers that have one data-parallel rank each",
         cure="--data-parallel-rank RANK, another on each server"),
    Rule(_OWN_RESIZE, "fault_tolerance", lambda s: not _has_our_resize(s) or not s["fault_tolerance"],
         "no fault tolerance beside it", "--enable-fault-tolerance removes ranks without telling"),
)
# fmt: on

_UNDER_ASCEND = tuple(attrs.evolve(rule, source=rule.source._replace(framework="vllm-ascend")) for rule in _RANKS)
RULES = (*_CONNECTORS, *_RANKS, *_EXPERTS, *_UNDER_ASCEND)
