"""Layouts that are impossible, and valid ones that a framework refuses.

Each cure is found by trying values against the same checks, so the value that a finding names passes them.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._flags import OWN_CONNECTOR, VERSIONS
from eeplan.deployment._rules import RULES, Rule
from eeplan.deployment._server import Server
from eeplan.errors import PlanError

_SIZES = (*range(1, 33), 40, 48, 64, 96, 128, 256)
_BLOCKS = (16, 32, 64, 128, 256)


def fault(server: Server) -> str:
    """Why the server's sizes are impossible, in the planner's words; empty if they are not, or are not known."""
    try:
        server.layout()
    except PlanError as error:
        return str(error).partition("; ")[0]
    except Unknown:
        pass
    return ""


def nearest_flags(server: Server, name: str, works: Callable[[Server], bool], *hints: Any) -> str:
    """The setting with the closest values that work, below and above; empty if none does."""
    now = server[name]
    if type(now) is int:
        values = sorted({*(_BLOCKS if name in ("block_size", "interleave") else _SIZES), *filter(None, hints)})
        runs = [[v for v in reversed(values) if v < now], [v for v in values if v > now]]
    else:
        runs = [[not now] if isinstance(now, bool) else list(hints)]
    found = [v for run in runs for v in next(([v] for v in run if works(server.replace(name, v))), [])]
    return " or ".join([server.flag(name, v) for v in found[:1]] + [str(v) for v in found[1:]])


def _impossible(server: Server, cause: str, cure: str) -> Finding:
    def flag(found: re.Match[str]) -> str:
        if found[1] == "tp" and found[2] != str(server["tp"]):
            return f"the attention tp of {found[2]} that {server.flag('tp')} leaves"
        return server.flag(found[1])

    cause = re.sub(r"\b(tp|dp|pp|dcp|layer_split)=(\d+|\([\d, ]*\))", flag, cause)
    return server.finding("error", "impossible", f"impossible: {cause}; use {cure}")


def sizes(server: Server) -> Iterator[Finding]:
    if cause := fault(server):
        name = re.split(r"\W", cause)[0]
        cures = [nearest_flags(server, n, lambda s: not fault(s)) for n in dict.fromkeys((name, "tp"))]
        partial = nearest_flags(server, name, lambda s: not fault(s).startswith(name)) if not any(cures) else ""
        yield _impossible(server, cause, ", or ".join(filter(None, cures)) or partial or "fewer ranks")


def layer_split(server: Server) -> Iterator[Finding]:
    try:
        server.split()
    except PlanError as error:
        cause, _, cure = str(error).partition("; ")
        if not cause.startswith("layer_split"):
            return
        if cure.startswith("use ("):
            cure = server.flag("layer_split", tuple(map(int, re.findall(r"\d+", cure))))
        elif server.given_model and server["pp"] <= server.model.layers:
            cure = server.flag("layer_split", server.replace("layer_split", None).split())
        else:
            cure = f"{server['pp']} layer counts"
        yield _impossible(server, cause, cure)


def _broken(*servers: Server) -> list[Rule]:
    broken = []
    for rule in RULES:
        framework, connectors = rule.source.framework, rule.source.connectors
        if rule.is_for_pairs != (len(servers) == 2) or any(s.framework != framework for s in servers):
            continue
        try:
            if rule.source.replaced_by_ours and all(s.connector == OWN_CONNECTOR for s in servers):
                continue
            used = connectors is None or all(
                s.connector and s.connector in (connectors or [s.connector]) for s in servers
            )
            if used and not rule.holds(*servers):
                broken.append(rule)
        except Unknown:
            continue
    return broken


def _cures(rule: Rule, servers: Sequence[Server]) -> Iterator[str]:
    """For each setting that the rule blames, the values that satisfy it and break nothing new."""
    before = {*_broken(*servers), *(other for server in servers for other in _broken(server))}
    tolerated = {other for other in before if other.blames != rule.blames}

    def works(at: int, changed: Server) -> bool:
        together = [*servers[:at], changed, *servers[at + 1 :]]
        return tolerated.issuperset(_broken(*together) + _broken(changed)) and not fault(changed)

    for blame in rule.blames.split():
        side, _, name = blame.rpartition(".")
        at = int(side == "decode")
        hint = servers[at - 1].get("block_size" if name == "interleave" else name)
        if cure := nearest_flags(servers[at], name, functools.partial(works, at), hint):
            yield f"{cure} on {side}" if side else cure


def _refuser(rule: Rule, connector: str | None) -> str:
    framework, connectors = rule.source.framework, rule.source.connectors
    if connectors is None:
        return f"{framework} {VERSIONS[framework]}"
    if connector == OWN_CONNECTOR:
        return f"eeplan's connector {connector}"
    return f"{framework} {VERSIONS[framework]}'s connector {connector}"


def refused(*servers: Server) -> Iterator[Finding]:
    """The rules that one server, or a prefill and a decode server, break: one for each set of settings."""
    if any(map(fault, servers)):
        return
    for rule in {rule.blames: rule for rule in reversed(_broken(*servers))}.values():
        side, _, name = rule.blames.split()[0].rpartition(".")
        server = servers[side == "decode"]
        what = ", ".join(s.flag(name) + f" on {s.role}" * bool(side) for s in servers)
        cure = ", or ".join(_cures(rule, servers))
        message = f"valid, but {_refuser(rule, server.connector)} refuses it ({what}): it needs {rule.needs}"
        yield server.finding("error", "refused", message + f"; use {cure}" * bool(cure))
