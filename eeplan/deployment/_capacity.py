"""One server's limits: registered regions, the MC2 mask and capacity, and expert slots."""

from collections.abc import Iterator

import attrs

from eeplan import experts, step
from eeplan.deployment._finding import Finding
from eeplan.deployment._flags import VERSIONS
from eeplan.deployment._layouts import nearest_flags
from eeplan.deployment._server import Server
from eeplan.kv._regions import HCCL_REGIONS

_LARGEST_DEFAULT_GRAPH = 512
_MC2 = (step.MoEComm.MC2, step.MoEComm.FUSED_MC2)
_ASCEND = f"vllm-ascend {VERSIONS['vllm-ascend']}"


def _region_count(server: Server) -> int:
    """vllm-ascend allocates each layer's K, V and indexer apart, so each is a region. Scales lie with their values."""
    model, most, first = server.model, 0, 0
    packed = server["packed_latent"] and any(group.name == "indexer" for group in model.groups)
    for layers in server.split():
        stop = first + layers + model.draft_layers * (first + layers == model.layers and server.speculates)
        tensors = sum(
            (1 if packed or group.name == "indexer" else 2) * sum(first <= n < stop for n in group.layers)
            for group in model.groups
        )
        most, first = max(most, tensors), stop
    return most


def regions(server: Server) -> Iterator[Finding]:
    if server.connector not in ("MooncakeConnectorV1", "MooncakeLayerwiseConnector") or server.kinds != {"full"}:
        return
    count = _region_count(server)
    if count <= HCCL_REGIONS:
        yield server.finding("note", "regions", f"a rank registers {count} memory regions; the limit is {HCCL_REGIONS}")
        return
    even = server.replace("layer_split", None)
    cure = nearest_flags(even, "pp", lambda s: s["pp"] <= s.model.layers and _region_count(s) <= HCCL_REGIONS)
    cures = [f"{cure}, split evenly"] * bool(cure and server.role != "decode") + [
        "a build that allocates K and V together"
    ]
    message = f"a rank registers {count} memory regions, and {_ASCEND} stops at HCCL's limit of {HCCL_REGIONS}; "
    yield server.finding("error", "regions", message + f"use {', or '.join(cures)}")


def _step_config(server: Server, device: str) -> step.Config | None:
    """None if the flags leave the MC2 capacity to defaults that depend on the machine."""
    batch, requests, each = server["batch_tokens"], server["requests"], 1 + server["draft_tokens"]
    usual = requests and min(requests * each, _LARGEST_DEFAULT_GRAPH)
    graphs = () if server["eager"] else server["graphs"] or tuple(filter(None, [server["largest_graph"] or usual]))
    graphs = tuple(size for size in graphs if size <= (batch or size)) or (batch,) * bool(graphs)
    if not (batch if server["prefill_mc2"] else graphs or requests):
        return None
    return step.Config(
        device=device, tp=server.tp, dp=server["dp"], pp=server["pp"], pcp=server["pcp"],
        experts=server.model.experts, top_k=server.model.top_k or 1,
        max_batched_tokens=batch or max((*graphs, (requests or 1) * each)), max_requests=requests or 1,
        decode_tokens=each, graph_sizes=graphs,
        prefill_mc2=server["prefill_mc2"], fused_mc2=server["fused_mc2"],
    )  # fmt: skip


def _step_configs(server: Server, device: str | None) -> list[step.Config]:
    """One for each device that the server may run on."""
    return list(filter(None, (_step_config(server, name) for name in ([device] if device else ["a2", "a3"]))))


def _has_mc2(server: Server) -> bool:
    return bool(server.framework == "vllm-ascend" and server["expert_parallel"] and server.model.experts)


def mc2_mask(server: Server, device: str | None) -> Iterator[Finding]:
    """vllm-ascend sizes the mask by the batch limit, and pads a batch to a multiple of tp."""
    if not _has_mc2(server) or not (batch := server["batch_tokens"]):
        return
    size = step.Config(tp=server.tp, experts=1, max_batched_tokens=batch).mask_size
    if size > batch:
        uses = [step.choose_moe_comm(config, batch)[0] in _MC2 for config in _step_configs(server, device)]
        message = (
            f"{server.flag('batch_tokens')} is not a multiple of tp={server.tp}: a full batch is padded to {size} "
            f"tokens, but {_ASCEND}'s mc2 mask has {batch}, so such a step fails under MC2; "
            f"use {server.flag('batch_tokens', size)}"
        )
        yield server.finding("error" if uses and all(uses) else "warning", "mc2", message)


def _comms(config: step.Config) -> str:
    first, *rest = step.comm_ranges(config).records()
    beyond = [f" up to {first['last']} tokens, then {record['moe_comm']}" for record in rest]
    return f"on {config.device.name}, {first['moe_comm']}{''.join(beyond)}"


def mc2_capacity(server: Server, device: str | None) -> Iterator[Finding]:
    if not _has_mc2(server) or not (configs := [c for c in _step_configs(server, device) if c.device.mc2 and c.ep > 1]):
        return
    capacity, each = configs[0].mc2_capacity, configs[0].decode_tokens
    message = f"the mc2 capacity is {capacity} tokens; the MoE collective is, {'; '.join(map(_comms, configs))}"
    yield server.finding("note", "mc2", message)
    full = min((server["requests"] or 0) * each, configs[0].max_batched_tokens)
    slow = [
        c for c in configs if step.choose_moe_comm(c, 1)[0] in _MC2 and step.choose_moe_comm(c, full)[0] not in _MC2
    ]
    if slow and server.role != "prefill":
        cure = server.flag("requests", max(capacity // each, 1))
        if attrs.evolve(slow[0], graph_sizes=[full]).mc2_capacity >= full:
            cure += f", or capture a graph of {full} tokens"
        message = (
            f"{server.flag('requests')} makes decode batches of {full} tokens, past the mc2 capacity of {capacity}"
        )
        yield server.finding("warning", "mc2", f"{message}, so they take a slower collective; use {cure}")


def _expert_ranks(server: Server) -> int:
    if server.framework == "sglang":
        return int(server["ep"] if server["all_to_all"] == "none" else server["tp"])
    return int(server["tp"] * server["dp"] * server["pcp"]) if server["expert_parallel"] else 1


def expert_slots(server: Server) -> Iterator[Finding]:
    count, ranks, sglang = server.model.experts, _expert_ranks(server), server.framework == "sglang"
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
    balanced, slots = sglang or server["eplb"], count + server["redundant"]
    if server["redundant"] and not balanced and server.framework == "vllm-ascend":
        yield server.finding(
            "warning", "experts", f"{server.flag('redundant')} is ignored; use {server.flag('eplb', True)}"
        )
    if slots % ranks:
        cure = server.flag("redundant", slots + -slots % ranks - count)
        cure += f" and {server.flag('eplb', True)}" if not balanced else ""
        fault = "too few expert slots" if slots - slots % ranks < count else "uneven expert slots"
        message = (
            f"{fault}: {count} experts and {slots - count} redundant ones do not fill {ranks} ranks evenly; use {cure}"
        )
        yield server.finding("error" if balanced or slots < ranks else "warning", "experts", message)
    elif not sglang and (server["dp"] > 1 or server["elastic"]):
        yield _smallest(server, slots // ranks)


def _smallest(server: Server, slots: int) -> Finding:
    count, dp, engine = server.model.experts, server["dp"], server["tp"] * server["pcp"]
    least = experts.min_ranks(count, slots, multiple_of=engine) // engine
    message = (
        f"with {slots} expert slots a rank, the smallest size it can shrink to is {server.flag('dp', least)} "
        f"({least * engine} ranks)"
    )
    if least == dp > 1 and not server["eplb"]:
        message += ", its present size, as it has no redundant experts"
    elif least == dp > 1:
        spare = -(-count // ((dp - 1) * engine)) * dp * engine - count
        message += f", its present size; to reach {dp - 1}, use {server.flag('redundant', spare)}"
    return server.finding("warning" if least == dp > 1 and server["elastic"] else "note", "experts", message)
