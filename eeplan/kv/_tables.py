"""Block tables: only the entries that a chunk needs are read, checked and kept."""

import reprlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints, whole
from eeplan.errors import PlanError
from eeplan.layout import Share
from eeplan.model import CacheGroup

MAX_BLOCK_ID = 2**32 - 1

Table = Sequence[int] | NDArray[np.integer[Any]]
Tables = Table | Mapping[str, Table]


class Blocks(NamedTuple):
    """The entries of a table from index `first` on, as 32-bit ids."""

    first: int
    packed: bytes

    @property
    def ids(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.packed, np.uint32)

    def slots(self, positions: Ints, block_size: int) -> Ints:
        index = positions // block_size
        ids = self.ids.take(index - self.first if self.first else index)
        return positions + (ids - index) * block_size


def _needed(share: Share, tokens: range) -> tuple[int, int]:
    """The table entries that any rank needs for `tokens`."""
    _, ways, stripe, block_size = share
    start, last, cycle = tokens.start, tokens.stop - 1, ways * stripe
    low = start // cycle * stripe
    high = last // cycle * stripe + stripe - 1
    # The ends are tight unless a neighbouring stripe of the same cycle is in the range too.
    if last // stripe == start // stripe or start % cycle >= cycle - stripe:
        low += start % stripe
    if last // stripe == start // stripe or last % cycle < stripe:
        high -= stripe - 1 - last % stripe
    return low // block_size, high // block_size + 1


def read(name: str, tables: Any, group: CacheGroup, share: Share, tokens: range) -> Blocks:
    """The part of `group`'s table that `tokens` use."""
    if not tokens:
        return Blocks(0, b"")
    table = tables
    if type(tables) is not list and isinstance(tables, Mapping):
        key = group.name if group.name in tables else group.follows
        if key not in tables:
            raise PlanError(f"{name} has no table for cache group {group.name!r}, only for {list(tables)}; add one")
        name, table = f"{name}[{key!r}]", tables[key]
    first, stop = _needed(share, tokens)
    ids: Any
    try:
        if type(table) is Blocks:  # from a stored transfer
            ids = table.ids[: stop - first] if table.first == first else []
        else:
            ids = table[first:stop]
        if type(ids) is not list and isinstance(ids, str | bytes):
            raise TypeError
    except (TypeError, IndexError, KeyError):
        raise PlanError(f"{name}={reprlib.repr(table)} is not a block table; pass a list of block ids") from None
    if len(ids) < stop - first:
        raise PlanError(
            f"{name} has {len(table)} blocks, but tokens {tokens.start} to {tokens.stop - 1} need {stop} "
            f"({share.block_size} tokens a block, dealt to {share.ways}); pass the table from the request's first block"
        )
    if type(ids) is not list and hasattr(ids, "tolist"):
        ids = ids.tolist()
    try:
        return Blocks(first, struct.Struct(f"{stop - first}I").pack(*ids))
    except (struct.error, TypeError):
        for index, block in enumerate(ids, first):
            whole(f"{name}[{index}]", block, 0, MAX_BLOCK_ID)
        raise


def refuse_repeats(name: str, blocks: Blocks) -> None:
    """Two tokens must never land in one slot."""
    ids = blocks.ids.copy()
    ids.sort()
    repeats = ids[1:] == ids[:-1]
    if np.count_nonzero(repeats):
        raise PlanError(
            f"{name} lists block {ids[1:][repeats][0]} twice, so tokens would overwrite each other; "
            "give each position its own block, or start the token range after placeholder blocks"
        )
