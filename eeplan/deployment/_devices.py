"""The devices of a launch: whether it sees enough of them, has them to itself, and can hold the weights."""

import itertools
from collections.abc import Iterator, Sequence

from eeplan import weights
from eeplan._values import ceil_div
from eeplan.deployment._finding import Finding, Unknown
from eeplan.deployment._gaps import brief
from eeplan.deployment._layouts import fault, nearest_flags
from eeplan.deployment._machines import run_together
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.views import format_bytes

_GIB = 2**30
_USUAL_SHARE = 0.9  # of a device, for weights and cache


def _used(server: Server) -> range:
    """Which of the devices that it sees it takes on its node. Ray finds devices all over its cluster."""
    if server.place.has_scheduler or "ray" in (server.get("executor"), server.get("dp_backend")) or server.get("ray"):
        raise Unknown
    if server.framework == "sglang":
        replicas = 1 if server["dp_attention"] else server["dp"]
        count = ceil_div(server["tp"] * server["pp"] * replicas, server["nodes"])
        first = server["first_device"]
        stride = server["device_step"]
        return range(first, first + count * stride, stride)
    engine = server["tp"] * server["pp"] * server["pcp"]
    if server["nodes"] > 1:
        return range(ceil_div(engine * server["dp"], server["nodes"]))
    return range(engine * len(server.dp_ranks))


def _visible(server: Server) -> list[str] | None:
    """An empty list in a script is more often a slip in the reading than a wish to hide every device."""
    names = [name.strip() for name in (server["visible"] or "").split(",") if name.strip()]
    return names if names and all(name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names) else None


def enough(server: Server) -> Iterator[Finding]:
    used = _used(server)
    visible = _visible(server)
    needed = used[-1] + 1 if used else 0
    what = f"{len(used)} ranks on its node"
    if used and used.start:
        what += f", from device {used.start} on"
    if visible is not None and len(visible) < needed:
        spare = (str(n) for n in itertools.count() if str(n) not in visible)
        wider = ",".join([*visible, *itertools.islice(spare, needed - len(visible))])
        message = f"it has {what}, but {server.flag('visible')} shows it {len(visible)}; "
        yield server.finding("error", "devices", message + f"use {server.flag('visible', wider)}, or fewer ranks")
    elif server.place.devices is not None and server.place.devices < needed:
        message = f"it has {what}, but its container asks for {server.place.devices}; ask for {needed} devices"
        yield server.finding("warning", "devices", message)


def _taken(server: Server) -> set[str]:
    """Empty unless the launch picks its devices."""
    try:
        visible = _visible(server)
        used = _used(server)
    except Unknown:
        return set()
    if visible is not None:
        return {visible[n] for n in used if n < len(visible)}
    return set(map(str, used)) if server.framework == "sglang" and server.gives("first_device") else set()


def shared(servers: Sequence[Server]) -> Iterator[Finding]:
    taken = [(server, devices) for server in servers if (devices := _taken(server))]
    for number, (server, devices) in enumerate(taken):
        for other, others in itertools.islice(taken, number):
            if not devices & others or server.place.container != other.place.container:
                continue
            shares = [each.get("memory_share") or 1 for each in (server, other)]
            if sum(shares) > 1 and run_together(other, server):
                message = (
                    f"it shares device {brief(','.join(sorted(devices & others)))} with {other.where}, and the two ask "
                    "for more than all its memory; give each its own, or use "
                    f"{server.flag('memory_share', 0.45)} on both"
                )
                yield server.finding("warning", "devices", message)
                break


def _bytes(server: Server) -> tuple[int, int]:
    """The least that its fullest rank can hold of the weights, and the estimate."""
    assert server.checkpoint is not None
    dp = server.attention_dp if server.framework == "sglang" else server["dp"]
    dtype = None if server["dtype"] == "auto" else server["dtype"]
    flags = {"dp": dp, "dtype": dtype, "quantization": server["quantization"]}
    layout = server.paged_layout()
    least = weights.least_rank_bytes(server.checkpoint, layout, **flags)
    try:
        ep = server.expert_ranks if server.model.experts else 1
        return least, weights.rank_bytes(server.checkpoint, layout, ep=ep, redundant=server["redundant"], **flags)
    except PlanError:  # The flags leave the size open, or cut an MLP unevenly.
        return least, least


def fit(server: Server, memory_gib: float | None) -> Iterator[Finding]:
    if memory_gib is None or server["offload"] not in (None, "0") or server.given_model is None:
        return
    unchecked = "so whether it fits was not checked; pass --model with the checkpoint's folder"
    if server.checkpoint is None:
        yield server.finding("warning", "unresolved", f"the size of its weights is not known, {unchecked}")
        return
    try:
        least, likely = _bytes(server)
    except PlanError as error:
        if error.field == "checkpoint_gib":
            yield server.finding("warning", "unresolved", f"{error.cause}, {unchecked}")
        return
    share = server.get("memory_share") or 1
    budget = int(memory_gib * _GIB * share)
    if max(least, likely) < budget:
        yield server.finding("note", "memory", f"the weights take about {format_bytes(likely)} of a rank's memory")
        return

    def fits(changed: Server) -> bool:
        try:
            return not fault(changed) and max(_bytes(changed)) < min(budget, memory_gib * _GIB * _USUAL_SHARE)
        except PlanError:
            return False

    even = server.replace("layer_split", None)
    sizes = ("tp",) if server.role == "decode" else ("tp", "pp")
    cures = [nearest_flags(even, name, fits) for name in sizes]
    cure = ", or ".join(filter(None, cures)) or "more devices; `eeplan fit` lists the layouts"
    has = f"{memory_gib:g} GiB, of which it may use {share:g}" if share < 1 else f"{memory_gib:g} GiB"
    if least >= budget:
        message = f"the model cannot fit: a rank holds at least {format_bytes(least)} of weights, and has {has}"
    else:
        message = f"the model is unlikely to fit: a rank holds about {format_bytes(likely)} of weights, and has {has}"
    yield server.finding("error" if least >= budget else "warning", "memory", f"{message}; use {cure}")
