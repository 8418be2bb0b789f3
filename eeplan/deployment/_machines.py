"""Whether two servers run on one machine. Names are compared, never resolved."""

import re

from eeplan.deployment._gaps import PLACEHOLDER, UNKNOWN
from eeplan.deployment._server import Server

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVERY_ADDRESS = (None, "", "0.0.0.0", "::")


def is_literal(name: str) -> bool:
    """Whether a name means the same wherever it is written."""
    return bool(name) and UNKNOWN not in name and not PLACEHOLDER.search(name)


def _name(server: Server) -> str:
    """What the launch calls its machine, if it names one."""
    names = [server.get(setting) for setting in ("host", "nixl_host", "address")]
    names = [name.lower() for name in names if name not in _EVERY_ADDRESS]
    return next((name for name in names if name not in LOOPBACK), LOOPBACK[0] if names else "")


def are_apart(a: Server, b: Server) -> bool:
    """Whether the files say that they are on two machines."""
    if a.place.machine and b.place.machine:
        return a.place.machine != b.place.machine and UNKNOWN not in a.place.machine + b.place.machine
    names = {_name(a), _name(b)}
    is_vague = any(UNKNOWN in name or not re.search(r"[^x._-]", name) for name in names)
    return len(names) == 2 and LOOPBACK[0] not in names and not is_vague


def run_together(a: Server, b: Server) -> bool | None:
    """Whether both are up at once on one machine. None if they may be; False also if nothing suggests it."""
    if a is b:
        return True
    first, second = sorted((a.place, b.place), key=lambda place: place.number)
    is_one_run = first.run == second.run
    if a.deployment != b.deployment or first.machine != second.machine or are_apart(a, b):
        return False
    if is_one_run and not first.is_with(second):
        return False
    if not is_one_run and first.machine:
        return UNKNOWN not in first.machine or None
    if not is_one_run and first.is_excerpt:  # Two blocks for one side are alternatives, or for other machines.
        return None if a.role and b.role and a.role != b.role else False
    if not is_one_run and a.source == b.source and a.role == b.role:  # Two readings of one script.
        return False
    names = {_name(a), _name(b)}
    if len(names) == 1 and is_literal(_name(a)):
        return True
    if a.role == b.role and any(a.get(name) != b.get(name) for name in ("node", "dp_start", "headless")):
        return False
    if len(names - {"", LOOPBACK[0]}) == 2:
        return None
    return True if is_one_run and first.is_background else None
