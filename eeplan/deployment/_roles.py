"""Which side each server is, and which servers make up one deployment."""

from collections.abc import Iterator, Sequence

import attrs

from eeplan._values import items, one_of
from eeplan.deployment._finding import Finding, Severity, Unknown
from eeplan.deployment._flags import STORES
from eeplan.deployment._launch import MAX_SERVERS, SIDES
from eeplan.deployment._server import Server
from eeplan.errors import PlanError

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "prefill": "prefill", "decode": "decode"}


def _stated(server: Server) -> str:
    """The side that its flags name."""
    if server.get("prefill_worker") or server.get("decode_worker"):
        return "prefill" if server.get("prefill_worker") else "decode"
    return _ROLES.get(server.get("worker")) or _ROLES.get(server.get("role"), "")


def _needs_a_side(server: Server, hint: str) -> bool:
    try:
        return server.connector is not None and (server.connector not in STORES or bool(hint))
    except Unknown:
        return server.gives("role") or server.gives("connector") or not server.place.is_excerpt


def _under_dynamo(server: Server, role: str) -> Server:
    """Its launcher gives a side NIXL, unless a flag says otherwise."""
    is_dynamos_vllm = server.harness == "Dynamo" and server.framework != "sglang"
    if not is_dynamos_vllm or not role or server.gives("connector"):
        return server
    if not server.is_known("connector") or server.get("worker_connector") not in (None, "nixl"):
        return server
    return server.replace("connector", "NixlConnector").replace("role", "kv_both")


def as_given(servers: Sequence[Server], roles: Sequence[str]) -> list[Server]:
    sides = [one_of("roles", role, SIDES) for role in items("roles", roles, MAX_SERVERS)]
    if len(sides) != len(servers):
        cause = f"roles names {len(sides)} sides for {len(servers)} launches"
        raise PlanError(cause, "give one for each, in order", field="roles")
    for server, side in zip(servers, sides, strict=True):
        if _ROLES.get(server.get("role"), side) != side:
            cause = f"roles contradicts {server.flag('role')} at {attrs.evolve(server, role=side).where}"
            raise PlanError(cause, "change one of them", field="roles")
    return [attrs.evolve(_under_dynamo(server, side), role=side) for server, side in zip(servers, sides, strict=True)]


def inferred(servers: Sequence[Server], hints: Sequence[str]) -> tuple[list[Server], list[Finding]]:
    """The flags decide; where they cannot, the name or comment of each launch does, and then their order."""
    roles = [_stated(server) for server in servers]
    dynamo = [n for n, server in enumerate(servers) if server.harness == "Dynamo" and server.framework != "sglang"]
    if any(roles[n] == "prefill" for n in dynamo):  # Its other workers decode.
        for n in dynamo:
            if not roles[n] and not servers[n].gives("worker"):
                roles[n] = "decode"
    sideless = [n for n, server in enumerate(servers) if not roles[n] and _needs_a_side(server, hints[n])]
    hinted = {n: hints[n] for n in sideless if hints[n]}
    missing = [side for side in SIDES if side not in (*roles, *hinted.values())]
    if len(sideless) > 1 and len(hinted) == len(sideless) and missing:  # All hints name one side, so they are idle.
        hinted = {}
        missing = [side for side in SIDES if side not in roles]
    rest = [n for n in sideless if n not in hinted]
    ordered = dict(zip(rest, missing, strict=True)) if len(rest) == len(missing) else {}
    roles = [role or hinted.get(n) or ordered.get(n, "") for n, role in enumerate(roles)]
    servers = [
        attrs.evolve(_under_dynamo(server, role), role=role) for server, role in zip(servers, roles, strict=True)
    ]

    findings = list(_contradictions(servers, hints))
    if len(servers) == 1:
        return servers, findings
    for n in sideless:
        if servers[n].role:
            how = "its name or comment" if n in hinted else "the order of the launches"
            message = f"its flags name no side, so it is taken as {roles[n]} from {how}; --roles says otherwise"
            findings.append(servers[n].finding("note", "script", message))
        else:
            message = "nothing says which side it is, so no pair with it was checked; pass --roles"
            findings.append(servers[n].finding("warning", "unresolved", message))
    return servers, findings


def _contradictions(servers: Sequence[Server], hints: Sequence[str]) -> Iterator[Finding]:
    present = {server.role for server in servers}
    are_all_known = all(server.is_known("role") for server in servers)
    for server, hint in zip(servers, hints, strict=True):
        is_named_as_the_missing_side = hint in SIDES and hint not in present
        if {*hints} >= {*SIDES} and server.get("role") in _ROLES and is_named_as_the_missing_side:
            message = f"it is called {hint}, but has {server.flag('role')}, so no server is {hint}; "
            severity: Severity = "error" if are_all_known and not server.place.is_excerpt else "warning"
            yield server.finding(severity, "mismatch", message + f"use {server.role_flag(hint)}")


def with_deployments(servers: Sequence[Server]) -> list[Server]:
    """A deployment is the smallest section that has both sides. A side that is left over joins the one before it."""
    deployments: dict[int, tuple[str, ...]] = {}
    sections = {server.place.section[:depth] for server in servers for depth in range(len(server.place.section) + 1)}
    for section in sorted(sections, key=len, reverse=True):
        inside = [
            n for n, s in enumerate(servers) if n not in deployments and s.place.section[: len(section)] == section
        ]
        if {servers[n].role for n in inside} >= {*SIDES}:
            deployments |= {n: section for n in inside if servers[n].role or not servers[n].place.is_excerpt}
    last = deployments[min(deployments)] if deployments else ()
    result = []
    for n, server in enumerate(servers):
        last = deployments.get(n, last)
        is_alone = n not in deployments and server.place.is_excerpt and not server.role
        result.append(attrs.evolve(server, deployment=(*server.place.section, "alone") if is_alone else last))
    return result
