"""What a sender and a receiver each work out alone, so that neither has to instruct the other."""

import hashlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from eeplan.kv._descriptors import Descriptors, Staged, plan_copy
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Memory
from eeplan.kv._runs import spread
from eeplan.kv._transfer import Transfer


class Step(NamedTuple):
    """One use of a transport: a leg copied in place by `descriptors` or, with None, through staging."""

    leg: Leg
    descriptors: Descriptors | None


def plan_steps(legs: Iterable[Leg], src: Memory, dst: Memory, *, min_piece: int | None, pack_bytes: int) -> list[Step]:
    """The steps of one pair's legs. `min_piece=None` is for a transport that cannot copy by address."""
    steps = []
    for leg in legs:
        copy: Descriptors | Staged
        if min_piece is None:
            copy = Staged(leg.split(pack_bytes))
        else:
            copy = plan_copy(leg, src, dst, min_piece=min_piece, staging_bytes=pack_bytes)
        steps += [Step(pack, None) for pack in copy.packs] if isinstance(copy, Staged) else [Step(leg, copy)]
    return steps


def digest(steps: Iterable[Step]) -> str:
    """Equal on both sides only if they will take the same steps."""
    parts = (leg.digest() + bytes([descriptors is None]) for leg, descriptors in steps)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def written_blocks(legs: Iterable[Leg], block_sizes: Mapping[str, int]) -> dict[str, frozenset[int]]:
    """For each cache group, the blocks in which `legs` write anything."""
    blocks: dict[str, frozenset[int]] = {}
    for leg in legs:
        size = block_sizes[leg.group]
        first = leg.dst_slots // size
        run, nth = spread((leg.dst_slots + leg.lengths - 1) // size - first + 1)
        blocks[leg.group] = blocks.get(leg.group, frozenset()).union((first[run] + nth).tolist())
    return blocks


def unread_senders(transfer: Transfer, rank: int) -> Sequence[int]:
    """The prefill ranks that nobody reads, and that it falls to decode `rank` to tell so.

    Each is told once a request: with the chunk that has its last token and layer 0.
    """
    routes, request = transfer.routes, transfer.request
    if transfer.tokens.stop < request.stop or (transfer.layers is not None and 0 not in transfer.layers):
        return ()
    mine = range(rank, routes.prefill.ranks, routes.decode.ranks)
    return [src for src in mine if not routes.receivers_of(src, request, request_key=transfer.request_key)]


def difference(name: str, left: Any, right: Any) -> tuple[str, str, str] | None:
    """The innermost field in which two values first differ, and what each has there. None if they are equal."""
    if left == right:
        return None
    inner: Iterable[tuple[str, Any, Any]] = ()
    if type(left) is type(right) and attrs.has(type(left)):
        fields = (field.name for field in attrs.fields(type(left)) if field.eq)
        inner = ((f"{name}.{field}", getattr(left, field), getattr(right, field)) for field in fields)
    elif type(left) is type(right) is tuple and len(left) == len(right):
        inner = ((f"{name}[{n}]", *pair) for n, pair in enumerate(zip(left, right, strict=True)))
    found = next(filter(None, (difference(*each) for each in inner)), None)
    return found or (name, reprlib.repr(left), reprlib.repr(right))
