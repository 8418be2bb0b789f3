"""The ports that each server opens, and clashes between those that share a machine."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eeplan import kv
from eeplan._values import ceil_div
from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._flags import ASCEND_CONNECTORS, MOONCAKE_CONNECTOR, NIXL_CONNECTORS, OWN_CONNECTOR
from eeplan.deployment._machines import LOOPBACK, are_apart, run_together
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.views import format_ranges

_FIRST_UNPRIVILEGED = 1024
_END = 65536


class _PortClaim(NamedTuple):
    """The ports that the setting `name` of `server` opens."""

    server: Server
    name: str
    ports: range

    def __str__(self) -> str:
        noun = "ports" if len(self.ports) > 1 else "port"
        return f"{self.server.flag(self.name)} takes {noun} {format_ranges(self.ports)}"


def _for_each_rank(server: Server, name: str, layout: Layout) -> range:
    """A rank's port is the setting plus its number, and each node takes an even share of the ranks."""
    ranks = server.dp_ranks
    if not ranks or not server[name]:
        return range(0)
    offsets = [endpoint.port - 1 for endpoint in kv.plan_endpoints(layout, "host", 1, dp_rank=ranks[-1])]
    ports = range(server[name] + ranks[0] * layout.ranks, server[name] + offsets[-1] + 1)
    if server["nodes"] == 1 or len(ranks) < server["dp"]:
        return ports
    share = ceil_div(len(ports), server["nodes"])
    first = server["node"] * share
    return ports[first : first + share]


def _one(port: int) -> range:
    """Port 0 asks for any free one."""
    return range(port, port + 1) if port else range(0)


def _http(server: Server, name: str) -> range:
    is_headless = server.framework != "sglang" and server["headless"]
    return range(0) if is_headless or server.harness == "Dynamo" else _one(server[name])


def _sglang_bootstrap(server: Server, name: str) -> range:
    return _one(server[name]) if server.role == "prefill" and server["node"] == 0 else range(0)


def _mooncake_bootstrap(server: Server, name: str) -> range:
    is_producer = server.connector == MOONCAKE_CONNECTOR and server["role"] == "kv_producer"
    return _one(server[name]) if is_producer and server["node"] == 0 and 0 in server.dp_ranks else range(0)


def _nixl(server: Server, name: str) -> range:
    return _for_each_rank(server, name, Layout()) if server.connector in NIXL_CONNECTORS else range(0)


def _own(server: Server, name: str) -> range:
    if server.connector != OWN_CONNECTOR or server["role"] == "kv_consumer":
        return range(0)
    return _for_each_rank(server, name, Layout(tp=server["tp"], pp=server["pp"], pcp=server["pcp"]))


def _ascend(server: Server, name: str) -> range:
    if server.connector not in ASCEND_CONNECTORS:
        return range(0)
    pp = 1 if server.connector == "MooncakeLayerwiseConnector" else server["pp"]
    return _for_each_rank(server, name, Layout(tp=server["tp"], pp=pp, pcp=server["pcp"]))


_OPENS = {
    "port": _http,
    "bootstrap_port": _sglang_bootstrap,
    "mooncake_port": _mooncake_bootstrap,
    "nixl_port": _nixl,
    "own_port": _own,
    "kv_port": _ascend,
}


def _may_be_set_elsewhere(server: Server, name: str) -> bool:
    if server.gives(name):
        return False
    is_a_variable = name in ("nixl_port", "mooncake_port")
    return server.harness == "Dynamo" or (is_a_variable and server.place.has_unread_environment)


def _claims(server: Server) -> Iterator[_PortClaim]:
    for name, opens in _OPENS.items():
        if server.get(name) is None or _may_be_set_elsewhere(server, name):
            continue
        try:
            if ports := opens(server, name):
                yield _PortClaim(server, name, ports)
        except (Unknown, PlanError):  # Either has a finding of its own.
            continue


def _free(claim: _PortClaim, others: Sequence[_PortClaim]) -> int:
    """The closest value of the claim's setting, upwards if there is room, that clashes with nothing."""
    start = claim.ports.start
    size = len(claim.ports)
    taken = sorted((other.ports.start, other.ports.stop) for other in others if other is not claim)
    offset = start - claim.server[claim.name]  # of its first port from the setting's value
    for first in (start, _FIRST_UNPRIVILEGED + offset):
        for low, high in taken:
            if low < first + size and first < high:
                first = high
        if first + size <= _END:
            break
    return int(first - offset)


def clashes(servers: Sequence[Server]) -> Iterator[Finding]:
    claims = [claim for server in servers for claim in _claims(server)]
    for number, claim in enumerate(claims):
        server = claim.server
        found = [
            (shared, other)
            for other in itertools.islice(claims, number)
            if claim.ports.start < other.ports.stop and other.ports.start < claim.ports.stop
            if (shared := run_together(other.server, server)) is not False
        ]
        if claim.ports.stop > _END:
            cure = server.flag(claim.name, _free(claim, claims))
            yield server.finding("error", "ports", f"{claim}, but ports end at {_END - 1}; use {cure}")
        elif found:
            shared, other = max(found, key=lambda pair: bool(pair[0]))
            message = (
                f"port clash{'' if shared else ', if they share a machine'}: {claim}, and at {other.server.where} "
            )
            cure = server.flag(claim.name, _free(claim, claims))
            yield server.finding("error" if shared else "warning", "ports", f"{message}{other}; use {cure}")


def side_channel(p: Server, d: Server) -> Iterator[Finding]:
    """NIXL's prefill tells decode to connect to this address."""
    if p.connector not in NIXL_CONNECTORS or p.harness == "Dynamo" or not are_apart(p, d):
        return
    cure = p.flag("nixl_host", "ADDRESS")
    if p["nixl_host"] in LOOPBACK:
        cause = f"prefill has {p.flag('nixl_host')}"
    elif not p.gives("nixl_host") and not p.place.has_unread_environment:
        cause = "prefill does not set VLLM_NIXL_SIDE_CHANNEL_HOST, which defaults to localhost"
    else:
        return
    message = f"{cause}, so a decode on another machine cannot reach it; use {cure}, with prefill's own address"
    yield p.finding("warning", "ports", message)
