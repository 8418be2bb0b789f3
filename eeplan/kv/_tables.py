"""Block tables: only the entries that a chunk needs are read, checked and kept."""

import contextlib
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eeplan._values import brief, whole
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
    """The start and stop of the table entries that any rank needs for `tokens`.

    In a cycle, every rank's stripe has the same local positions. So if the tokens reach a second stripe of their
    first cycle, they need that cycle's positions from the start, and likewise at their end.
    """
    _, ways, stripe, block_size = share
    cycle = ways * stripe
    first = tokens.start
    last = tokens.stop - 1
    in_one_stripe = first // stripe == last // stripe
    lowest = first // cycle * stripe
    if in_one_stripe or first % cycle >= cycle - stripe:
        lowest += first % stripe
    highest = last // cycle * stripe
    if in_one_stripe or last % cycle < stripe:
        highest += last % stripe
    else:
        highest += stripe - 1
    return lowest // block_size, highest // block_size + 1


@functools.lru_cache(maxsize=1024)
def _packer(count: int) -> Callable[..., bytes]:
    """Packing converts a list, and checks that it holds ints in range, faster than numpy converts it."""
    return struct.Struct(f"{count}I").pack


def read(name: str, tables: Any, group: CacheGroup, share: Share, tokens: range) -> Blocks:
    """The part of `group`'s table that `tokens` use. A list, as frameworks pass, takes the shortest way through."""
    if not tokens:
        return Blocks(0, b"")
    table = tables
    if type(tables) is not list and isinstance(tables, Mapping):
        key = _key_of(name, tables, group)
        name = f"{name}[{key!r}]"
        table = tables[key]
    if group.kind == "ring":
        first = 0
        stop = table_length(group, share, tokens.stop)
    else:
        first, stop = _needed(share, tokens)
    ids = table[first:stop] if type(table) is list else _entries(name, table, first, stop)
    if len(ids) < stop - first:
        ratio = group.tokens_per_cell
        raise PlanError(
            f"{name} has {len(table)} blocks, but tokens {tokens.start * ratio} to {tokens.stop * ratio - 1} need "
            f"{stop} ({share.block_size * ratio} tokens a block, dealt to {share.ways})",
            "pass the table from the request's first block",
            field=name,
        )
    if type(ids) is not list:
        if (array := _as_valid_array(ids)) is not None:
            return Blocks(first, array.astype(np.uint32).tobytes())
        if hasattr(ids, "tolist"):  # A tensor, or an array with a fault to be named.
            ids = ids.tolist()
    try:
        return Blocks(first, _packer(stop - first)(*ids))
    except (struct.error, TypeError):
        for index, block in enumerate(ids, first):
            whole(f"{name}[{index}]", block, 0, MAX_BLOCK_ID)
        raise


def _key_of(name: str, tables: Mapping[Any, Any], group: CacheGroup) -> str | None:
    key = group.name if group.name in tables else group.follows
    if key not in tables:
        raise PlanError(
            f"{name} has no table for cache group {group.name!r}, only for {list(tables)}", "add one", field=name
        )
    return key


def _entries(name: str, table: Any, first: int, stop: int) -> Any:
    if type(table) is Blocks:
        if table.first != first or len(table.ids) != stop - first:
            raise PlanError(
                f"the stored {name} does not hold entries {first} to {stop - 1}", "pass what dumps returned", field=name
            )
        return table.ids
    if not isinstance(table, str | bytes):
        with contextlib.suppress(TypeError, IndexError, KeyError):
            return table[first:stop]
    raise PlanError(f"{name}={brief(table)} is not a block table", "pass a list of block ids", field=name)


def _as_valid_array(ids: Any) -> NDArray[Any] | None:
    """`ids` if they are a range or an array, and all are block ids."""
    if type(ids) is range and len(ids) > 1:
        lowest, highest = sorted((ids[0], ids[-1]))
        return np.arange(ids.start, ids.stop, ids.step) if lowest >= 0 and highest <= MAX_BLOCK_ID else None
    are_whole_numbers = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu"
    if are_whole_numbers and 0 <= ids.min() <= ids.max() <= MAX_BLOCK_ID:
        return np.asarray(ids)
    return None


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
