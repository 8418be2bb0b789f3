"""Applies the table of `_rules`, and searches for the cures."""

import functools
from collections.abc import Iterator, Sequence

from eeplan.deployment._finding import Finding, Severity, Unknown
from eeplan.deployment._flags import OPTIONS, OWN_CONNECTOR
from eeplan.deployment._layouts import fault, nearest_flags
from eeplan.deployment._rules import RULES, Rule
from eeplan.deployment._server import Server
from eeplan.errors import PlanError


@functools.lru_cache(maxsize=256)
def _rules_for(framework: str, releases: tuple[str, ...], connectors: tuple[str | None, ...]) -> list[Rule]:
    """Those for as many servers as there are `connectors`."""

    def applies(rule: Rule) -> bool:
        source = rule.source
        if source.framework != framework or rule.is_for_pairs != (len(connectors) == 2):
            return False
        if not set(rule.releases) & set(releases) or (source.replaced_by_ours and OWN_CONNECTOR in connectors):
            return False
        if source.connectors is None:  # It holds with any connector or none.
            return True
        if not source.connectors:  # It holds with any.
            return all(connectors)
        return all(name in source.connectors for name in connectors)

    return list(filter(applies, RULES))


def _connector(server: Server) -> str | None:
    try:
        return server.connector
    except Unknown:
        return None


def broken(*servers: Server) -> list[Rule]:
    """The rules that one server breaks, or a prefill and a decode server together."""
    first = servers[0]
    if any(server.framework != first.framework for server in servers):
        return []
    rules = []
    for rule in _rules_for(first.framework, first.releases.names, tuple(map(_connector, servers))):
        try:
            if not rule.holds(*servers):
                rules.append(rule)
        except (Unknown, PlanError):
            continue
    return rules


def _cures(rule: Rule, servers: Sequence[Server], *, strictly: bool) -> Iterator[str]:
    """For each setting that the rule blames, the values that satisfy it. `strictly`, they break nothing new."""
    before = {*broken(*servers), *(other for server in servers for other in broken(server))}
    tolerated = {other for other in before if other.blames != rule.blames}

    def works(at: int, changed: Server) -> bool:
        together = [*servers[:at], changed, *servers[at + 1 :]]
        after = {*broken(*together), *broken(changed)}
        return not fault(changed) and (after <= tolerated if strictly else rule not in after)

    for blame in rule.blames.split():
        side, _, name = blame.rpartition(".")
        at = 1 if side == "decode" else 0
        server = servers[at]
        hints = [*rule.tries, OPTIONS[server.framework][name].default]
        if name == "role":
            hints.insert(0, {"prefill": "kv_producer", "decode": "kv_consumer"}.get(server.role, server["role"]))
        elif side or name == "interleave":
            other_side = servers[at - 1]  # or itself, if it is alone
            hints.insert(0, other_side.get("block_size" if name == "interleave" else name))
        if not server.is_known(name):
            continue
        cure = nearest_flags(server, name, functools.partial(works, at), *(hint for hint in hints if hint != ""))
        if not cure and server.gives(name) and works(at, server.without(name)):
            cure = server.flag(name, None)
        if cure:
            yield f"{cure} on {side}" if side else cure


def _refuser(rule: Rule, server: Server, releases: Sequence[str]) -> str:
    framework = f"{server.framework} {' or '.join(releases)}"
    if rule.source.connectors == (OWN_CONNECTOR,):
        return f"eeplan's connector {OWN_CONNECTOR}"
    if rule.source.file.startswith("eeexec/"):
        return "EEPLAN=elastic"
    if rule.source.connectors is None:
        return framework
    return f"{framework}'s connector {server.connector}"


def refused(*cases: tuple[Server, ...]) -> Iterator[Finding]:
    """One finding for each set of settings at fault, in the first of `cases` that has it: each a server, or a pair."""
    said: set[str] = set()
    for servers in cases:
        if any(map(fault, servers)):
            continue
        by_blames: dict[str, list[Rule]] = {}
        for rule in broken(*servers):
            by_blames.setdefault(rule.blames, []).append(rule)
        yield from (_finding(rules, servers) for blames, rules in by_blames.items() if blames not in said)
        said.update(by_blames)


def _finding(rules: Sequence[Rule], servers: Sequence[Server]) -> Finding:
    rule = min(rules, key=lambda rule: (rule.may_pass, -len(rule.releases)))
    side, _, name = rule.blames.split()[0].rpartition(".")
    server = servers[-1] if side == "decode" else servers[0]
    possible = server.releases
    refusing = [release for release in possible.names if any(release in each.releases for each in rules)]
    what = ", ".join(f"{s.flag(name)} on {s.role}" if side else s.flag(name) for s in servers if s.is_known(name))
    cure = rule.cure or ", or ".join([*_cures(rule, servers, strictly=True)] or _cures(rule, servers, strictly=False))
    message = f"valid, but {_refuser(rule, server, refusing)} refuses it ({what}): it needs {rule.needs}"
    severity: Severity = "warning" if rule.may_pass else "error"
    if others := [release for release in possible.names if release not in refusing]:
        severity = "warning"
        message += f", unlike {' and '.join(others)} (--version says which you run)"
    elif possible.older and not side:
        severity = "warning"
        message += f", though your {possible.older} may not"
    return server.finding(severity, "refused", f"{message}; use {cure}" if cure else message)
