"""From a caller's options to what one end keeps to itself, and what it tells its peers."""

from typing import NamedTuple

from eeplan._values import instance, seconds, whole
from eeplan.kv._holding import Holding
from eeplan.kv._regions import align_up
from eeplan.kv.exchange._terms import Profile

SLOTS = 8
MAX_PEERS = 4096
_MAX_COMMUNICATORS = 16  # Each takes memory on the device, and one of torch's 32 streams.


class Settings(NamedTuple):
    timeout: float  # the longest silence of a peer that owes an answer
    idle_timeout: float
    keep_peers: int  # Past this many, a peer is evicted as soon as it has rested.
    slots: int = SLOTS


def plan_end(
    holding: Holding,
    *,
    on_cpu: bool,
    transport: str,
    model_id: str,
    timeout: float,
    idle_timeout: float,
    staging_bytes: int,
    min_piece: int | None,
    push: bool,
) -> tuple[Settings, Profile]:
    cell = align_up(max(group.cell_bytes for group in holding.model.groups), 64)
    slot_bytes = whole("staging_bytes", staging_bytes, SLOTS * cell, 2**34) // SLOTS // 64 * 64
    has_communicators = min_piece is None and not on_cpu
    settings = Settings(
        timeout=seconds("timeout", timeout),
        idle_timeout=seconds("idle_timeout", idle_timeout),
        keep_peers=_MAX_COMMUNICATORS if has_communicators else MAX_PEERS,
    )
    profile = Profile(
        transport=transport,
        model_id=instance("model_id", model_id, str),
        holding=holding,
        slot_bytes=slot_bytes,
        min_piece=min_piece,
        push=instance("push", push, bool),
    )
    return settings, profile
