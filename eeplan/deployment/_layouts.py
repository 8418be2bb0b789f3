"""Layouts that are impossible, and the search for values that are not.

Each cure is found by trying values against the same checks, so the value that a finding names passes them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._server import Server
from eeplan.errors import PlanError

_SIZES = (*range(1, 33), 40, 48, 64, 96, 128, 256)
_BLOCKS = (16, 32, 64, 128, 256)
_RANKS = (0, *_SIZES)
_USUAL = {"block_size": _BLOCKS, "interleave": _BLOCKS, "node": _RANKS, "dp_rank": _RANKS, "dp_start": _RANKS}


def fault(server: Server) -> PlanError | None:
    """Why the server's sizes are impossible; None if they are not, or are not known."""
    try:
        server.layout()
    except PlanError as error:
        return error
    except Unknown:
        pass
    return None


def nearest_flags(server: Server, name: str, works: Callable[[Server], bool], *hints: Any) -> str:
    """The setting with the closest numbers that work, below and above, or else with the first hint that does."""
    now = server[name]

    def first(values: Iterable[Any]) -> list[Any]:
        return next(([value] for value in values if value != now and works(server.replace(name, value))), [])

    if isinstance(now, bool):
        return "".join(server.flag(name, value) for value in first([not now]))
    if isinstance(now, int):
        values = sorted({*_USUAL.get(name, _SIZES), *(hint for hint in hints if type(hint) is int)})
        below = first(value for value in reversed(values) if value < now)
        above = first(value for value in values if value > now)
        if below or above:
            return server.flag(name, " or ".join(map(str, below + above)))
    return "".join(server.flag(name, value) for value in first(hints))


def _setting_at_fault(error: PlanError) -> str:
    return error.field if error.field in ("pp", "dp", "dcp", "pcp") else "tp"


def sizes(server: Server) -> Iterator[Finding]:
    if not (error := fault(server)):
        return
    name = _setting_at_fault(error)

    def is_mended(changed: Server) -> bool:
        other = fault(changed)
        return other is None or _setting_at_fault(other) != name

    cures = [nearest_flags(server, each, lambda s: not fault(s)) for each in dict.fromkeys((name, "tp"))]
    cure = ", or ".join(filter(None, cures)) or nearest_flags(server, name, is_mended) or "fewer ranks"
    what = server.flag(name)
    if name == "tp" and server.framework == "sglang":
        groups = server.attention_dp * server["pcp"]
        if groups > 1 and server["tp"] % groups == 0:
            what += f", which leaves an attention tp of {server['tp'] // groups}"
    yield server.finding("error", "impossible", f"impossible: with {what}, {error.cause}; use {cure}")


def layer_split(server: Server) -> Iterator[Finding]:
    try:
        server.split()
    except PlanError as error:
        if error.field == "layer_split":
            message = f"impossible: with {server.flag('layer_split')}, {error.cause}; use {_whole_split(server)}"
            yield server.finding("error", "impossible", message)


def _whole_split(server: Server) -> str:
    """The user's own with the last stage mended, or else an even one."""
    if server.given_model is None or server["pp"] > server.model.layers:
        return f"{server['pp']} layer counts"
    *first, _ = server["layer_split"]
    last = server.model.layers - sum(first)
    if len(first) + 1 == server["pp"] and last > 0:
        return server.flag("layer_split", (*first, last))
    return server.flag("layer_split", server.replace("layer_split", None).split())
