"""What prefill and decode must agree on, and what each says about the other."""

from collections.abc import Iterator, Sequence

from eeplan.deployment._finding import Finding, Severity
from eeplan.deployment._flags import ASCEND_CONNECTORS, KNOWN_CONNECTORS, NIXL_CONNECTORS, OWN_CONNECTOR
from eeplan.deployment._gaps import UNKNOWN, brief
from eeplan.deployment._launch import SIDES, file_name
from eeplan.deployment._machines import is_literal
from eeplan.deployment._rules import sure_of_blocks
from eeplan.deployment._server import Server
from eeplan.deployment._slips import meant_connector

_FULL_WIDTH = ("auto", "float16", "bfloat16", "float32")


def _differ(p: Server, d: Server, name: str, severity: Severity = "error", why: str = "") -> Finding:
    message = f"the sides disagree: prefill ({p.source}:{p.line}) has {p.flag(name)} and decode {d.flag(name)}{why}"
    source, target = (p, d) if p.gives(name) else (d, p)
    return d.finding(severity, "mismatch", f"{message}; use {target.flag(name, source[name])} on both")


def both_present(servers: Sequence[Server]) -> Iterator[Finding]:
    present = {server.role for server in servers} - {""}
    if len(present) == 1:
        (side,) = set(SIDES) - present
        flag = next(server for server in servers if server.role).role_flag(side)
        message = f"no server is {side}, so no pair was checked; pass its script too, and give it {flag}"
        message += ", or use --each if one script has both"
        yield Finding("warning", "mismatch", "", message)
    elif not present:
        yield Finding("note", "mismatch", "", "no server is prefill or decode, so each was checked on its own")


def has_rules(server: Server) -> Iterator[Finding]:
    if server.framework == "sglang" or server.connector is None:
        return
    finds_ours = server["module"] or "kv" in (server.get("eeplan") or "")
    if server["connector"] == OWN_CONNECTOR and not finds_ours:
        message = (
            f"{server.framework} does not find {OWN_CONNECTOR} by its name alone; use {server.flag('eeplan', 'kv')}"
        )
        yield server.finding("warning", "refused", message)
    elif not server["module"] and (meant := meant_connector(server["connector"])):
        message = f"{server.framework} has no connector {server.connector}, so it does not start; "
        yield server.finding("error", "script", message + f"use {server.flag('connector', meant)}")
    elif server.connector not in KNOWN_CONNECTORS:
        yield server.finding("note", "refused", f"what {server.connector} refuses, and its ports, are not checked")


def same_connector(p: Server, d: Server) -> Iterator[Finding]:
    if p.framework != d.framework:
        message = f"the sides disagree: prefill runs {p.framework} and decode {d.framework}; use one on both"
        yield d.finding("error", "mismatch", message)
    elif p.connector != d.connector:
        name = next(name for name in ("connector", "module", "eeplan", "role") if p.get(name) != d.get(name))
        names = {p.connector, d.connector}
        if p.framework == "sglang" and names in ({"mooncake", "mooncake_tcp"}, {p.connector, "fake"}):
            return
        is_sure = p.framework == "sglang" or (names & {*KNOWN_CONNECTORS} and "MultiConnector" not in names)
        yield _differ(p, d, name, "error" if is_sure else "warning")


def same_model(p: Server, d: Server) -> Iterator[Finding]:
    names = p["model"], d["model"]
    if not all(is_literal(name or "") for name in names) or p["model"] == d["model"]:
        return
    if p.connector in NIXL_CONNECTORS and d.connector == p.connector and d["nixl_hash"]:
        yield _differ(p, d, "model", why=", and NIXL's handshake compares them as text")
    elif len({file_name(name).lower() for name in names}) > 1:
        yield _differ(p, d, "model", "warning")


def _may_pick_fp8(server: Server) -> bool:
    """SGLang's "auto" follows a ModelOpt checkpoint's settings, and for sparse attention, the device."""
    is_sparse = server.given_model is not None and any(group.name == "indexer" for group in server.model.groups)
    return server.framework == "sglang" and (is_sparse or "modelopt" in (server.get("quantization") or ""))


def same_dtype(p: Server, d: Server) -> Iterator[Finding]:
    types = {p.cache_dtype, d.cache_dtype}
    name = "cache_dtype" if p["cache_dtype"] != d["cache_dtype"] else "dtype"
    compares_text = p.connector == d.connector == OWN_CONNECTOR or (p.connector in NIXL_CONNECTORS and d["nixl_hash"])
    if name == "cache_dtype" and p.framework != "sglang" and compares_text:
        yield _differ(p, d, name, why=", and the handshake compares them as text")
    elif len(types) > 1:
        might_agree = "auto" in types and (types.issubset(_FULL_WIDTH) or _may_pick_fp8(p))
        yield _differ(p, d, name, "warning" if might_agree else "error")


def known_blocks(p: Server, d: Server) -> Iterator[Finding]:
    known = (p.framework == "sglang" and p.connector != OWN_CONNECTOR) or p.connector in NIXL_CONNECTORS
    if known and not sure_of_blocks(p, d):
        given, silent = (p, d) if p.gives("block_size") else (d, p)
        message = f"{given.role} has {given.flag('block_size')}, and this side leaves it to its attention back end, "
        cure = f"so the two were not compared; use {given.flag('block_size')} here too"
        yield silent.finding("warning", "mismatch", message + cure)


def kept_block_size(server: Server) -> Iterator[Finding]:
    if server.framework == "vllm-ascend" and server.block_size != server["block_size"]:
        message = (
            f"vllm-ascend replaces {server.flag('block_size')} by {server.block_size} for this model and these flags; "
        )
        yield server.finding("warning", "refused", message + f"use {server.flag('block_size', server.block_size)}")


def declared_size(server: Server, servers: Sequence[Server], side: str, size: str) -> Iterator[Finding]:
    """vllm-ascend's connectors take both sides' sizes from their JSON, not from the flags."""
    described = [server] if server.role == side else [s for s in servers if s.role == side]
    described = [s for s in described if s.framework == server.framework and s.deployment == server.deployment]
    name = f"{side}.{size}"
    if server.framework != "vllm-ascend" or server.connector not in ASCEND_CONNECTORS:
        return
    said = server[name]
    required = server.connector != "MooncakeLayerwiseConnector"
    defaults_to_one = required and name == "prefill.pp" and server.role == "decode"
    if said is None and required and size != "pp":
        cure = server.flag(name, described[0][size] if described else "N")
        yield server.finding("error", "mismatch", f"{server.connector} needs both sides' sizes in its JSON; add {cure}")
    elif said is None and not defaults_to_one:
        return
    elif described and all(s[size] != (said or 1) for s in described):
        # The other side's dp is not used, and releases before the known ones did not compare their own.
        is_doubtful = size == "dp" and (server.role != side or server.releases.older)
        is_doubtful = is_doubtful or (server.role != side and server.place.is_excerpt and len(described) > 1)
        message = f"the sides disagree: {server.flag(name)}, but {side} has {described[0].flag(size)}; "
        cure = f"use {size}_size={described[0][size]} in the JSON of both sides"
        yield server.finding("warning" if is_doubtful else "error", "mismatch", message + cure)


def declared_split(p: Server, d: Server) -> Iterator[Finding]:
    """Decode works out for itself which prefill stage has which layer."""
    if d.framework != "vllm-ascend" or d.connector not in ("MooncakeConnectorV1", "MooncakeHybridConnector"):
        return
    said = d["prefill.layer_split"]
    if p["pp"] == 1:
        return
    real = p.split()
    assumed = said or p.replace("layer_split", None).split()
    if real != assumed:
        counts = [brief(",".join(map(str, split))) for split in (real, assumed)]
        message = f"the sides disagree: prefill splits its layers {counts[0]}, and decode pulls them as {counts[1]}; "
        cure = f"use {d.flag('prefill.layer_split', real)}, as a string"
        yield d.finding("error" if said else "warning", "mismatch", message + cure)


def engine_ids(p: Server, d: Server) -> Iterator[Finding]:
    """vLLM adds the data-parallel rank to an id. vllm-ascend adds a random part, so its ids never clash."""
    if p.framework == "vllm" and p.connector in NIXL_CONNECTORS and p["engine_id"] == d["engine_id"]:
        is_same = (p["dp"] > 1) == (d["dp"] > 1) and set(p.dp_ranks) & set(d.dp_ranks)
        if p["engine_id"] and UNKNOWN not in p["engine_id"] and is_same:
            message = f"both sides have {p.flag('engine_id')}, so decode takes prefill for itself; leave it out"
            yield d.finding("error", "instance", message)
