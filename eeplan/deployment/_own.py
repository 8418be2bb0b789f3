"""What eeplan's own plugin and connectors would refuse. Each rule is the one that they apply themselves."""

import json
from collections.abc import Iterator, Sequence

from eeplan import _parts
from eeplan._handoff._instance import Instance
from eeplan._handoff._launch import NIXL_NAMES, check_buffer_device
from eeplan._handoff._offer import Identity, Offer
from eeplan._handoff._options import Options
from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._flags import OPTIONS, OWN_CONNECTOR
from eeplan.deployment._gaps import UNKNOWN, brief
from eeplan.deployment._rules._vllm import hidden_state_method
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.kv.rooms._settings import REFUSES
from eeplan.layout import Layout

_REFUSES = f"valid, but eeplan's connector {OWN_CONNECTOR} refuses it"


def parts(server: Server) -> Iterator[Finding]:
    known = _parts.PARTS[server.framework]
    for name in _parts.named(server["eeplan"]):
        if name not in known:
            message = f"{server.flag('eeplan')}: {server.framework} has no part {brief(name)}, so it does not start; "
            yield server.finding("error", "refused", message + f"choose from {','.join(known)}")


def resize_everywhere(servers: Sequence[Server]) -> Iterator[Finding]:
    """The ranks of a deployment, and those that join it, resize by one protocol."""
    deployments: dict[object, list[Server]] = {}
    for server in servers:
        if server.framework == "vllm" and server.get("elastic") and server.is_known("eeplan"):
            key = (server.deployment, server.role, server["dp_leader"], server["dp_leader_port"])
            deployments.setdefault(key, []).append(server)
    for ranks in deployments.values():
        ours = [rank for rank in ranks if "elastic" in _parts.named(rank["eeplan"])]
        for rank in ranks:
            if ours and rank not in ours and not rank.place.has_unread_environment:
                message = f"{ours[0].where} has EEPLAN=elastic and this rank has not, so they cannot resize together; "
                yield rank.finding("warning", "instance", message + f"use {ours[0].flag('eeplan')} on every rank")


def _options(server: Server) -> Options:
    if UNKNOWN in server["extra"]:
        raise Unknown
    return Options.read(json.loads(server["extra"]))


def settings(server: Server) -> Iterator[Finding]:
    if server.connector != OWN_CONNECTOR:
        return
    if server.framework == "sglang":
        yield from _sglang_settings(server)
        return
    try:
        _options(server)
    except PlanError as error:
        yield server.finding("error", "refused", f"{_REFUSES}: {brief(error.cause)}; {error.cure}")
    try:
        check_buffer_device(server["buffer"], "npu" if server.is_on_npu else "cuda")
    except PlanError as error:
        yield server.finding("warning", "refused", f"{_REFUSES}, except on a CPU: {error.cause}; {error.cure}")


def _sglang_settings(server: Server) -> Iterator[Finding]:
    for name, option in OPTIONS["sglang"].items():
        refuses = next((REFUSES[spelling] for spelling in option.spellings.split() if spelling in REFUSES), None)
        value = server.get(name)
        if refuses is None or value is None or not server.gives(name):
            continue
        try:
            is_refused = refuses(value)
        except TypeError:  # It is not the number that it should be, which SGLang itself says.
            continue
        if is_refused:
            what = server.flag(name, f"{value:g}" if isinstance(value, float) else value)
            yield server.finding("error", "refused", f"{_REFUSES} ({what}); leave that out, or kv out of EEPLAN")


def _identity(server: Server) -> Identity:
    """Those of the handshake's factors that a launch states. The cache's type has a check of its own."""
    options = _options(server)
    transport = options.transport or ("nixl" if server["connector"] in NIXL_NAMES else None)
    has_draft = options.draft and hidden_state_method(server) is not None
    factors = {"weights": options.weights_id, "transport": transport, "draft layers": "some" if has_draft else "0"}
    return tuple((factor, value) for factor, value in factors.items() if value is not None)


def handshake(p: Server, d: Server) -> Iterator[Finding]:
    if p.framework == "sglang" or not p.connector == d.connector == OWN_CONNECTOR:
        return
    secrets = p["own_secret"], d["own_secret"]
    if p["own_secret"] != d["own_secret"] and UNKNOWN not in "".join(secrets):
        message = "the sides disagree on their secret, so each refuses the other; give both the same"
        yield d.finding("error" if all(secrets) else "warning", "mismatch", message)
    theirs = _identity(p)
    ours = tuple((factor, value) for factor, value in _identity(d) if factor in dict(theirs))
    offer = Offer(
        name="", prompt="", media=(), tokens=0, blocks=(), layout=Layout(), senders=(), identity=theirs, lease=0
    )
    if disagreement := Instance(d.model, Layout(), (), ours).disagreement(offer):
        yield d.finding("error", "mismatch", brief(disagreement))
