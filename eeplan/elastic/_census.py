"""Writing the ledger again, in a store that replaces a lost one.

No single member can: it may have been left out of a later world without knowing. So the coordinator, which knows
every process that may be alive, waits until each has testified or has ended. After that nobody alive can learn of a
commit that no testimony has. The last world that any knows is the one that serves, and an attempt that none knows to
have committed is aborted, whatever the old store said.
"""

from collections.abc import Iterable

from eeplan.elastic import protocol as p
from eeplan.elastic._world import World


def ended_members(census: p.Census, running: frozenset[int], lost: frozenset[int]) -> frozenset[int]:
    """Those that are reported lost, and those that a testimony counts on but that are not running."""
    named = {member for world in _worlds(census) for member in world.ids}
    return lost | (named - running)


def rewritten_ledger(census: p.Census, remembered: p.Ledger | None, members: Iterable[int]) -> p.Ledger | None:
    """The ledger that a complete census gives, with what the coordinator remembers. None if nobody knows a world."""
    worlds = _worlds(census)
    epochs = [testimony.epoch for testimony in census.testimonies]
    next_ids = [member + 1 for member in members]
    if remembered:
        worlds.append(remembered.world)
        epochs.append(remembered.epoch)
        next_ids.append(remembered.next_id)
    if not worlds:
        return None
    world = max(worlds, key=lambda world: world.epoch)
    next_id = max(p.Ledger.of(world).next_id, *next_ids)
    return p.Ledger(world, max(world.epoch, *epochs), next_id, None, "the store was replaced")


def _worlds(census: p.Census) -> list[World]:
    return [testimony.world for testimony in census.testimonies if testimony.world]
