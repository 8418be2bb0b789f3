"""One server's limits: registered regions, the MC2 mask and capacity, all-to-all buffers, and expert slots."""

from collections.abc import Iterator

import attrs

from eeplan import experts, step
from eeplan._values import ceil_div
from eeplan.deployment._finding import Finding
from eeplan.deployment._layouts import nearest_flags
from eeplan.deployment._server import Server
from eeplan.kv._regions import HCCL_REGIONS, align_up

_LARGEST_DEFAULT_GRAPH = 512
_LARGEST_DEEPEP_BATCH = 1024
_MC2 = (step.MoEComm.MC2, step.MoEComm.FUSED_MC2)


def _region_count(server: Server) -> int:
    """vllm-ascend allocates each layer's K, V and indexer apart, so each is a region. Scales lie with their values."""
    model = server.model
    is_packed = server["packed_latent"] and any(group.name == "indexer" for group in model.groups)
    counts = []
    first = 0
    for layers in server.split():
        stop = first + layers
        if stop == model.layers and server.speculates:
            stop += model.draft_layers
        count = 0
        for group in model.groups:
            tensors = 1 if is_packed or group.name == "indexer" else 2
            count += tensors * len([layer for layer in group.layers if first <= layer < stop])
        counts.append(count)
        first = stop
    return max(counts)


def regions(server: Server) -> Iterator[Finding]:
    if server.connector not in ("MooncakeConnectorV1", "MooncakeLayerwiseConnector") or server.kinds != {"full"}:
        return
    count = _region_count(server)
    if count <= HCCL_REGIONS:
        yield server.finding("note", "regions", f"a rank registers {count} memory regions; the limit is {HCCL_REGIONS}")
        return
    even = server.replace("layer_split", None)
    cure = nearest_flags(even, "pp", lambda s: s["pp"] <= s.model.layers and _region_count(s) <= HCCL_REGIONS)
    cures = ["a build that allocates K and V together"]
    if cure and server.role != "decode":
        cures.insert(0, f"{cure}, split evenly")
    message = f"a rank registers {count} memory regions, and vllm-ascend stops at HCCL's limit of {HCCL_REGIONS}; "
    yield server.finding("error", "regions", message + f"use {', or '.join(cures)}")


def _graph_sizes(server: Server, decode_tokens: int) -> tuple[int, ...]:
    """Those that the flags give, or else the largest. None is larger than a batch."""
    if server["eager"]:
        return ()
    sizes: tuple[int, ...] = server["graphs"]
    if not sizes and server["largest_graph"]:
        sizes = (server["largest_graph"],)
    if not sizes and server["requests"]:
        sizes = (min(server["requests"] * decode_tokens, _LARGEST_DEFAULT_GRAPH),)
    batch = server["batch_tokens"]
    if not sizes or not batch:
        return sizes
    return tuple(size for size in sizes if size <= batch) or (batch,)


def _step_config(server: Server, device: str) -> step.Config | None:
    """None if the flags leave the MC2 capacity to defaults that depend on the machine."""
    decode_tokens = 1 + server["draft_tokens"]
    graphs = _graph_sizes(server, decode_tokens)
    is_settled = server["batch_tokens"] if server["prefill_mc2"] else graphs or server["requests"]
    if not is_settled:
        return None
    requests = server["requests"] or 1
    return step.Config(
        device=device,
        tp=server.tp,
        dp=server["dp"],
        pp=server["pp"],
        pcp=server["pcp"],
        experts=server.model.experts,
        top_k=server.model.top_k or 1,
        max_batched_tokens=server["batch_tokens"] or max((*graphs, requests * decode_tokens)),
        max_requests=requests,
        decode_tokens=decode_tokens,
        graph_sizes=graphs,
        prefill_mc2=server["prefill_mc2"],
        fused_mc2=min(server["fused_mc2"], 2),  # 3 is 2 with the shared experts fused too.
    )


def _step_configs(server: Server, device: str | None) -> list[step.Config]:
    """One for each device that the server may run on."""
    devices = [device] if device else ["a2", "a3"]
    return list(filter(None, (_step_config(server, name) for name in devices)))


def _takes_mc2(config: step.Config, tokens: int) -> bool:
    comm, _ = step.choose_moe_comm(config, tokens)
    return comm in _MC2


def _has_mc2(server: Server) -> bool:
    return bool(server.framework == "vllm-ascend" and server["expert_parallel"] and server.model.experts)


def mc2_mask(server: Server, device: str | None) -> Iterator[Finding]:
    """vllm-ascend sizes the mask by the batch limit, and pads a batch to a multiple of tp."""
    if not _has_mc2(server) or not (batch := server["batch_tokens"]):
        return
    size = step.Config(tp=server.tp, experts=1, max_batched_tokens=batch).mask_size
    if size > batch:
        uses = [_takes_mc2(config, batch) for config in _step_configs(server, device)]
        message = (
            f"{server.flag('batch_tokens')} is not a multiple of tp={server.tp}: a full batch is padded to {size} "
            f"tokens, but vllm-ascend's mc2 mask has {batch}, so such a step fails under MC2; "
            f"use {server.flag('batch_tokens', size)}"
        )
        is_sure = uses and all(uses) and server["eager"]  # With graphs, published deployments run so.
        yield server.finding("error" if is_sure else "warning", "mc2", message)


def _comms(config: step.Config) -> str:
    first, *rest = step.comm_ranges(config).records()
    beyond = [f" up to {first['last']} tokens, then {record['moe_comm']}" for record in rest]
    return f"on {config.device.name}, {first['moe_comm']}{''.join(beyond)}"


def mc2_capacity(server: Server, device: str | None) -> Iterator[Finding]:
    if not _has_mc2(server):
        return
    configs = [config for config in _step_configs(server, device) if config.device.mc2 and config.ep > 1]
    if not configs:
        return
    capacity = configs[0].mc2_capacity
    per_request = configs[0].decode_tokens
    message = f"the mc2 capacity is {capacity} tokens; the MoE collective is, {'; '.join(map(_comms, configs))}"
    yield server.finding("note", "mc2", message)
    full = min((server["requests"] or 0) * per_request, configs[0].max_batched_tokens)
    slow = [config for config in configs if _takes_mc2(config, 1) and not _takes_mc2(config, full)]
    if slow and server.role != "prefill":
        cure = server.flag("requests", max(capacity // per_request, 1))
        if attrs.evolve(slow[0], graph_sizes=[full]).mc2_capacity >= full:
            cure += f", or capture a graph of {full} tokens"
        message = (
            f"{server.flag('requests')} makes decode batches of {full} tokens, past the mc2 capacity of {capacity}"
        )
        yield server.finding("warning", "mc2", f"{message}, so they take a slower collective; use {cure}")


def hccl_buffer(server: Server, device: str | None) -> Iterator[Finding]:
    """By the formula in the message of A3's dispatch operator. Fused kernels have other needs."""
    if not _has_mc2(server) or device not in (None, "a3"):
        return
    if not server["hccl_buffer"] or server["fused_mc2"]:
        return
    config = _step_config(server, "a3")
    if config is None or server.checkpoint is None or not _takes_mc2(config, 1):
        return
    described = server.checkpoint.config
    if not isinstance(hidden := (described.get("text_config") or described).get("hidden_size"), int):
        return
    tokens = ceil_div(config.mc2_capacity, config.tp)
    dispatched = align_up(align_up(2 * hidden, 32) + 64, 512) * (config.experts + server["redundant"])
    combined = align_up(2 * hidden, 512) * config.top_k
    needed = ceil_div(2 * tokens * (dispatched + combined), 2**20)
    if needed > server["hccl_buffer"]:
        message = (
            f"{server.flag('hccl_buffer')} is too small on a3: MC2 needs about {needed} MiB for {tokens} tokens a "
            f"rank; use {server.flag('hccl_buffer', align_up(needed + needed // 16, 32))}"
        )
        yield server.finding("warning", "mc2", message)


def deepep_buffer(server: Server) -> Iterator[Finding]:
    """SGLang passes the limit on to DeepEP's low-latency dispatch, which asserts on a larger batch."""
    if server.framework != "sglang" or server["all_to_all"] != "deepep" or not server["requests"]:
        return
    if server["deepep_mode"] == "normal" or (server.role == "prefill" and server["deepep_mode"] == "auto"):
        return
    per_request = (server["verified_tokens"] or 1) if server["speculation"] else 1
    tokens = ceil_div(server["requests"] // server.attention_dp * per_request, server.tp)
    limit = server["deepep_tokens"]
    if 0 < limit < tokens:
        cures = [server.flag("deepep_tokens", tokens)] if tokens <= _LARGEST_DEEPEP_BATCH else []
        cures.append(server.flag("requests", max(limit * server.tp // per_request, 1) * server.attention_dp))
        message = (
            f"{server.flag('requests')} makes batches of {tokens} tokens a rank, and DeepEP's low-latency buffer takes "
            f"{limit}; use {', or '.join(cures)}"
        )
        yield server.finding("warning", "experts", message)


def _eplb_flag(server: Server) -> str:
    """vllm-ascend had a switch of its own, beside its own count of redundant experts."""
    has_own = server.framework == "vllm-ascend" and "--additional-config" in server.flag("redundant")
    return server.flag("dynamic_eplb" if has_own else "eplb", True)


def expert_slots(server: Server) -> Iterator[Finding]:
    count = server.model.experts
    ranks = server.expert_ranks
    sglang = server.framework == "sglang"
    if not count and not sglang and server["expert_parallel"]:
        message = f"impossible: {server.flag('expert_parallel')} on a model without experts; leave it out"
        yield server.finding("error", "impossible", message)
    if not count or ranks == 1 or server.get("expert_map"):
        return
    if sglang and server["tp"] % ranks:
        cure = nearest_flags(server, "ep", lambda s: s["tp"] % s["ep"] == 0 and count % s["ep"] == 0)
        message = f"impossible: {server.flag('ep')} does not divide {server.flag('tp')}; use {cure}"
        yield server.finding("error", "impossible", message)
        return
    balanced = sglang or server["eplb"]
    slots = count + server["redundant"]
    if server["redundant"] and not balanced and server.framework == "vllm-ascend":
        yield server.finding("warning", "experts", f"{server.flag('redundant')} is ignored; use {_eplb_flag(server)}")
    if slots % ranks:
        cure = server.flag("redundant", align_up(slots, ranks) - count)
        if not balanced:
            cure += f" and {_eplb_flag(server)}"
        fault = "too few expert slots" if slots - slots % ranks < count else "uneven expert slots"
        message = (
            f"{fault}: {count} experts and {slots - count} redundant ones do not fill {ranks} ranks evenly; use {cure}"
        )
        yield server.finding("error" if balanced or slots < ranks else "warning", "experts", message)
    elif not sglang and (server["dp"] > 1 or server["elastic"]):
        yield _smallest(server, slots // ranks)


def _smallest(server: Server, slots: int) -> Finding:
    count = server.model.experts
    dp = server["dp"]
    engine = server["tp"] * server["pcp"]
    least = experts.min_ranks(count, slots, multiple_of=engine) // engine
    message = (
        f"with {slots} expert slots a rank, the smallest size it can shrink to is {server.flag('dp', least)} "
        f"({least * engine} ranks)"
    )
    if least == dp > 1 and not server["eplb"]:
        message += ", its present size, as it has no redundant experts"
    elif least == dp > 1:
        spare = ceil_div(count, (dp - 1) * engine) * dp * engine - count
        message += f", its present size; to reach {dp - 1}, use {server.flag('redundant', spare)}"
    return server.finding("warning" if least == dp > 1 and server["elastic"] else "note", "experts", message)
