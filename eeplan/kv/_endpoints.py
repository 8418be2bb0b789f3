"""Where each rank listens, and how long a transfer may take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from eeplan._values import MAX_RANKS, brief, instance, items, nearest, whole
from eeplan.errors import PlanError
from eeplan.layout import Layout

_LAST_PORT = 65535


class Endpoint(NamedTuple):
    host: str
    port: int


def _machine(host: str) -> str:
    return "127.0.0.1" if host.lower() == "localhost" else host.lower()


def _first_free_run(start: int, count: int, used_ports: Iterable[int]) -> int:
    """The lowest port, from `start` on, that begins `count` free ones."""
    for used in sorted(used_ports):
        if start <= used < start + count:
            start = used + 1
    return start


def plan_endpoints(
    layout: Layout,
    hosts: str | Sequence[str],
    port: int,
    *,
    dp_rank: int = 0,
    taken: Iterable[tuple[str, int]] = (),
) -> tuple[Endpoint, ...]:
    """The host and port of each rank of one instance.

    Ranks fill `hosts` evenly, in order, and listen on `port + dp_rank * layout.ranks + rank`. A clash with
    `taken`, such as the other side's endpoints, is refused. Hosts are compared by name, never resolved.
    """
    ranks = instance("layout", layout, Layout).ranks
    names = (hosts,) if isinstance(hosts, str) else items("hosts", hosts, MAX_RANKS)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise PlanError(f"hosts={brief(hosts)} lacks a name", "give a name or an address for each host", field="hosts")
    if ranks % len(names):
        fits = nearest(len(names), (n for n in range(1, ranks + 1) if ranks % n == 0))
        raise PlanError(f"{len(names)} hosts cannot share {ranks} ranks evenly", f"use {fits} hosts")
    offset = whole("dp_rank", dp_rank, 0, (_LAST_PORT - ranks) // ranks) * ranks
    port = whole("port", port, 1, _LAST_PORT + 1 - offset - ranks)
    endpoints = tuple(Endpoint(names[rank * len(names) // ranks], port + offset + rank) for rank in range(ranks))
    try:
        busy = {(_machine(host), whole("taken", number)) for host, number in taken}
    except (TypeError, ValueError, AttributeError):
        raise PlanError(
            f"taken={brief(taken)} is not a list of (host, port)", "pass endpoints", field="taken"
        ) from None
    for rank, (host, number) in enumerate(endpoints):
        if (_machine(host), number) in busy:
            machines = set(map(_machine, names))
            free = _first_free_run(port + offset, ranks, [used for machine, used in busy if machine in machines])
            cure = f"use port={free - offset}" if free + ranks - 1 <= _LAST_PORT else "use a lower port"
            raise PlanError(f"port={port} puts rank {rank} on {host}:{number}, which is taken", cure, field="port")
    return endpoints


def transfer_timeout_ms(settings: Mapping[str, str]) -> int:
    """How long an Ascend transfer may take, from settings such as `os.environ`.

    `ASCEND_TRANSFER_TIMEOUT` wins. Otherwise each of `HCCL_RDMA_RETRY_CNT` tries may last
    4.096 us * 2 ** `HCCL_RDMA_TIMEOUT`, and 3 s are added.
    """
    if not isinstance(settings, Mapping):
        raise PlanError(f"settings={brief(settings)} is not a mapping", "pass os.environ or a dict", field="settings")

    def setting(name: str, default: int, high: int) -> int:
        text = str(settings.get(name, "")).strip() or str(default)
        return whole(name, int(text) if text.isdecimal() and len(text) < 20 else text, 0, high)

    if str(settings.get("ASCEND_TRANSFER_TIMEOUT", "")).strip():
        return setting("ASCEND_TRANSFER_TIMEOUT", 0, 2**62)
    one_try_ns = 4096 << setting("HCCL_RDMA_TIMEOUT", 20, 31)  # InfiniBand gives the exponent five bits
    return one_try_ns * setting("HCCL_RDMA_RETRY_CNT", 7, 1000) // 10**6 + 3000
