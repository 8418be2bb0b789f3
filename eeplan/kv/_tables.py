"""Block tables: only the entries that a chunk needs are read, checked and kept."""

import functools
import reprlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eeplan._values import whole
from eeplan.errors import PlanError
from eeplan.layout import Share, table_length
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


@functools.lru_cache(maxsize=1024)
def _packer(count: int) -> Callable[..., bytes]:
    """Packing converts a list, and checks that it holds ints in range, faster than numpy converts it."""
    return struct.Struct(f"{count}I").pack


def read(name: str, tables: Any, group: CacheGroup, share: Share, tokens: range) -> Blocks:
    """The part of `group`'s table that `tokens` use."""
    if not tokens:
        return Blocks(0, b"")
    table = tables
    if type(tables) is not list and isinstance(tables, Mapping):
        key = group.name if group.name in tables else group.follows
        if key not in tables:
            raise PlanError(
                f"{name} has no table for cache group {group.name!r}, only for {list(tables)}", "add one", field=name
            )
        name, table = f"{name}[{key!r}]", tables[key]
    first, stop = (0, table_length(group, share, tokens.stop)) if group.kind == "ring" else _needed(share, tokens)
    ids: Any
    try:
        if type(table) is not Blocks:
            ids = table[first:stop]
        elif table.first != first or len(ids := table.ids) != stop - first:
            raise PlanError(
                f"the stored {name} does not hold entries {first} to {stop - 1}", "pass what dumps returned", field=name
            )
        if type(ids) is not list and isinstance(ids, str | bytes):
            raise TypeError
    except (TypeError, IndexError, KeyError):
        raise PlanError(
            f"{name}={reprlib.repr(table)} is not a block table", "pass a list of block ids", field=name
        ) from None
    if len(ids) < stop - first:
        ratio = group.tokens_per_cell
        raise PlanError(
            f"{name} has {len(table)} blocks, but tokens {tokens.start * ratio} to {tokens.stop * ratio - 1} need "
            f"{stop} ({share.block_size * ratio} tokens a block, dealt to {share.ways})",
            "pass the table from the request's first block",
            field=name,
        )
    if type(ids) is not list:
        if type(ids) is range and 0 <= min(ids[0], ids[-1]) <= max(ids[0], ids[-1]) <= MAX_BLOCK_ID and len(ids) > 1:
            ids = np.arange(ids.start, ids.stop, ids.step)
        whole_numbers = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu"
        if whole_numbers and 0 <= ids.min() <= ids.max() <= MAX_BLOCK_ID:
            return Blocks(first, ids.astype(np.uint32).tobytes())
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        return Blocks(first, _packer(stop - first)(*ids))
    except (struct.error, TypeError):
        for index, block in enumerate(ids, first):
            whole(f"{name}[{index}]", block, 0, MAX_BLOCK_ID)
        raise


def unrolled(ring: Blocks, share: Share, tokens: range) -> Blocks:
    """A ring's blocks as an ordinary table for `tokens`, in which they come round again."""
    first, stop = _needed(share, tokens)
    return Blocks(first, ring.ids.take(np.arange(first, stop) % len(ring.ids)).tobytes())


def refuse_repeats(name: str, blocks: Blocks) -> None:
    """Two tokens must never land in one slot."""
    ids = memoryview(blocks.packed).cast("I")
    if len(ids) <= 128 and len(set(ids)) == len(ids):  # Sorting is the quicker way only for long tables.
        return
    ordered = blocks.ids.copy()
    ordered.sort()
    repeats = ordered[1:] == ordered[:-1]
    if np.count_nonzero(repeats):
        raise PlanError(
            f"{name} lists block {ordered[1:][repeats][0]} twice, so tokens would overwrite each other",
            "give each position its own block, or start the token range after placeholder blocks",
            field=name,
        )
