"""Which prefill and decode servers are meant to work together."""

import itertools
from collections.abc import Callable, Sequence

from eeplan.deployment._launch import SIDES, file_name
from eeplan.deployment._server import Server
from eeplan.errors import PlanError

MAX_PAIRS = 64

_PLACE = (
    "host", "address", "port", "headless", "node", "dp_rank", "dp_start", "dp_local", "leader", "dp_leader",
    "nixl_host", "visible", "first_device", "engine_id",
)  # fmt: skip


def _says_where(setting: str) -> bool:
    return setting in _PLACE or setting.endswith("_port")


def alike(servers: Sequence[Server]) -> list[list[Server]]:
    """The sets of launches that differ only in where they run, such as the ranks of one instance."""
    sets: dict[object, list[Server]] = {}
    for server in servers:
        settings = tuple((name, setting) for name, setting in server.settings if not _says_where(name))
        sets.setdefault((server.framework, server.deployment, server.role, settings), []).append(server)
    return list(sets.values())


def _are_started_together(p: Sequence[Server], d: Sequence[Server]) -> bool:
    return any(a.place.is_with(b.place) for a in p for b in d)


def _serve_one_model(p: Sequence[Server], d: Sequence[Server]) -> bool:
    return len({file_name(side[0].get("model") or "").lower() for side in (p, d)}) == 1


def _have_one_connector(p: Sequence[Server], d: Sequence[Server]) -> bool:
    return len({(side[0].framework, side[0].get("connector")) for side in (p, d)}) == 1


_TIES: tuple[Callable[[Sequence[Server], Sequence[Server]], bool], ...] = (
    _are_started_together,
    _serve_one_model,
    _have_one_connector,
)


def pairs(servers: Sequence[Server]) -> list[tuple[Server, Server]]:
    """Each prefill with each decode of its deployment, unless both have closer ties elsewhere."""
    sets = alike(servers)
    sides = [[n for n, members in enumerate(sets) if members[0].role == side] for side in SIDES]
    found = [(p, d) for p, d in itertools.product(*sides) if sets[p][0].deployment == sets[d][0].deployment]
    for are_tied in _TIES:
        tied = {(p, d) for p, d in found if are_tied(sets[p], sets[d])}
        taken = {n for pair in tied for n in pair}
        found = [pair for pair in found if pair in tied or not taken.issuperset(pair)]
    if len(found) > MAX_PAIRS:
        raise PlanError(f"the files make {len(found)} different pairs of sides", f"pass at most {MAX_PAIRS} at a time")
    return [(sets[p][0], sets[d][0]) for p, d in found]
