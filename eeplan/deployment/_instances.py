"""An instance that spans several launches: whether they agree, and have each rank once."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from eeplan.deployment._finding import Finding, Severity, Unknown
from eeplan.deployment._flags import NIXL_CONNECTORS
from eeplan.deployment._gaps import UNKNOWN
from eeplan.deployment._machines import LOOPBACK, is_literal
from eeplan.deployment._server import Server
from eeplan.views import format_ranges

_SHARED = (
    "tp",
    "pp",
    "dp",
    "pcp",
    "dcp",
    "nodes",
    "attention_dp",
    "ep",
    "expert_parallel",
    "block_size",
    "cache_dtype",
)


class _RankKind(NamedTuple):
    """One way in which launches make up an instance. They meet at the `leader` settings."""

    noun: str
    size: str
    leader: tuple[str, str]
    ranks: Callable[[Server], range]
    rank_settings: tuple[str, ...]


_NODES = _RankKind(
    noun="node rank",
    size="nodes",
    leader=("leader", "leader_port"),
    ranks=lambda server: range(server["node"], server["node"] + 1),
    rank_settings=("node",),
)
_DP = _RankKind(
    noun="dp rank",
    size="dp",
    leader=("dp_leader", "dp_leader_port"),
    ranks=lambda server: server.dp_ranks,
    rank_settings=("dp_rank", "dp_start"),
)


def _axis(server: Server) -> _RankKind | None:
    if server.get("joins"):  # It comes later, with the size that it leads to.
        return None
    if (server.get("nodes") or 1) > 1:
        return _NODES
    if server.framework == "sglang" or server.get("dp_backend") != "mp":
        return None
    try:
        return _DP if len(server.dp_ranks) < server["dp"] else None
    except Unknown:
        return None


def _instances(servers: Sequence[Server]) -> dict[tuple[object, ...], list[Server]]:
    """Without a leader that is named the same everywhere, one side's launches are taken together."""
    found: dict[tuple[object, ...], list[Server]] = {}
    for server in servers:
        if axis := _axis(server):
            leader = tuple(server.get(name) or "" for name in axis.leader)
            page = server.deployment if server.place.is_excerpt else ()
            found.setdefault((axis, page, server.framework, server.role, *leader), []).append(server)
    return found


def _is_one_instance(axis: _RankKind, members: Sequence[Server]) -> bool:
    """Whether they surely belong together: they name one machine as their leader, and are no alternatives."""
    leader = members[0].get(axis.leader[0]) or ""
    if not is_literal(leader) or leader.startswith(LOOPBACK):
        return False
    if any(server.place.rank is not None for server in members):
        return False
    runs = Counter(server.place.run for server in members)
    if members[0].place.is_excerpt and len(runs) > 1:
        return False
    return all(a.place.run != b.place.run or a.place.is_with(b.place) for a, b in itertools.pairwise(members))


def _disagreements(axis: _RankKind, members: Sequence[Server], severity: Severity) -> Iterator[Finding]:
    first, *others = members
    for name in _SHARED:
        for other in others:
            if None not in (first.get(name), other.get(name)) and first[name] != other[name]:
                message = (
                    f"the nodes of one instance disagree: {other.flag(name)} here, and {first.flag(name)} at "
                    f"{first.where}; use {first.flag(name)} on each"
                )
                yield other.finding(severity, "instance", message)
                break


def _ranks(axis: _RankKind, members: Sequence[Server], is_sure: bool) -> Iterator[Finding]:
    size = members[0][axis.size]
    counts = Counter(rank for server in members for rank in axis.ranks(server))
    missing = [rank for rank in range(size) if rank not in counts]
    repeated = [rank for rank in sorted(counts) if counts[rank] > 1]
    if repeated and (is_sure or missing):
        first, second = [server for server in members if repeated[0] in axis.ranks(server)][:2]
        name = next((name for name in axis.rank_settings if second.gives(name)), axis.rank_settings[-1])
        cure = f"use {second.flag(name, missing[0])}" if missing else "give each instance its own leader or port"
        message = f"{axis.noun} {repeated[0]} of {size} is started twice, here and at {first.where}; {cure}"
        yield second.finding("error" if is_sure else "warning", "instance", message)
    elif missing:
        message = (
            f"{axis.noun} {format_ranges(missing)} of {size} is not among the launches, and the others wait for it"
        )
        are_several_commands = len({(server.source, server.line) for server in members}) > 1
        is_a_hole = are_several_commands and missing[0] < max(counts, default=0)
        yield members[0].finding("warning" if is_a_hole else "note", "instance", f"{message}; start it too")


def _check(axis: _RankKind, members: Sequence[Server]) -> Iterator[Finding]:
    is_sure = _is_one_instance(axis, members)
    is_tried = any(server.place.rank is not None for server in members)
    starts = [axis.ranks(server).start for server in members]
    if is_sure or len(set(starts)) == len(starts):
        yield from _disagreements(axis, members, "error" if is_sure else "warning")
    if not is_tried and len({server[axis.size] for server in members}) == 1:
        yield from _ranks(axis, members, is_sure)


def checks(servers: Sequence[Server]) -> Iterator[Iterator[Finding]]:
    for (axis, *_), members in _instances(servers).items():
        assert isinstance(axis, _RankKind)
        yield _check(axis, members)
    yield _engine_ids(servers)


def node_rank(server: Server) -> Iterator[Finding]:
    """vLLM has a rule for it. SGLang waits."""
    if server.framework != "sglang":
        return
    may_get_a_leader = server.harness or server.may_have_more_flags
    if server["node"] >= server["nodes"] and not server["joins"]:
        message = f"{server.flag('node')} is not one of {server['nodes']} nodes; use {server.flag('node', 0)}, or "
        yield server.finding("error", "instance", message + server.flag("nodes", server["node"] + 1))
    elif server["nodes"] > 1 and not server["leader"] and not may_get_a_leader:
        message = f"its {server['nodes']} nodes have nowhere to meet; use {server.flag('leader', 'HOST:PORT')}"
        yield server.finding("warning", "instance", message + ", with node 0's address")


def _engine_ids(servers: Sequence[Server]) -> Iterator[Finding]:
    """Decode remembers a prefill engine by its id."""
    seen: dict[tuple[object, ...], Server] = {}
    for server in servers:
        name = server.get("engine_id")
        is_whole = server.framework == "vllm" and server.role == "prefill" and _axis(server) is None
        is_named = name and UNKNOWN not in name
        if not is_whole or not is_named or server.get("connector") not in NIXL_CONNECTORS:
            continue
        first = seen.setdefault((server.deployment, name), server)
        if first is not server:
            message = f"{server.flag('engine_id')} is also that of {first.where}, so decode confuses them; leave it out"
            yield server.finding("warning", "instance", message)
