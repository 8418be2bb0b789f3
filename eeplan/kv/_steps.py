"""What a sender and a receiver each work out alone, so that neither has to instruct the other."""

import hashlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from eeplan._values import of_type, whole, within
from eeplan.errors import PlanError
from eeplan.kv._descriptors import Descriptors, Staged, plan_copy
from eeplan.kv._leg import Leg
from eeplan.kv._memory import Memory
from eeplan.kv._routes import Routes
from eeplan.kv._runs import spread
from eeplan.kv._transfer import Transfer
from eeplan.layout import Layout
from eeplan.model import Model


class Step(NamedTuple):
    """One use of a transport: a leg copied in place by `descriptors` or, with None, through staging."""

    leg: Leg
    descriptors: Descriptors | None


@attrs.frozen(kw_only=True)
class Hello:
    """What a rank tells a peer of itself. `min_piece=None` is for a transport that cannot copy by address."""

    transport: str
    model_id: str
    model: Model = attrs.field(validator=of_type(Model))
    layout: Layout = attrs.field(validator=of_type(Layout))
    memory: Memory = attrs.field(validator=of_type(Memory))
    rank: int
    pack_bytes: int = attrs.field(validator=within(1))
    min_piece: int | None = attrs.field(validator=attrs.validators.optional(within()))
    push: bool

    def __attrs_post_init__(self) -> None:
        whole("rank", self.rank, 0, self.layout.ranks - 1)


@attrs.frozen
class Terms:
    """How two ranks that have shaken hands copy. Decode chooses, within what both can do."""

    prefill: Hello
    decode: Hello

    def __attrs_post_init__(self) -> None:
        for name in ("transport", "model_id", "model"):
            _same(name, getattr(self.prefill, name), getattr(self.decode, name))

    @property
    def two_sided(self) -> bool:
        """Whether both ranks take part in each copy, so that neither is told that it has landed."""
        return self.prefill.min_piece is None or self.decode.min_piece is None

    @property
    def push(self) -> bool:
        return self.two_sided or self.decode.push

    def steps(self, routes: Routes, legs: Iterable[Leg]) -> list[Step]:
        """The steps of the legs between these two ranks."""
        prefill, decode, steps = self.prefill, self.decode, []
        _same("prefill", prefill.layout, routes.prefill)
        _same("decode", routes.decode, decode.layout)
        room = min(prefill.pack_bytes, decode.pack_bytes)
        for leg in legs:
            copy: Descriptors | Staged
            if self.two_sided:
                copy = Staged(leg.split(room))
            else:
                copy = plan_copy(
                    leg, prefill.memory, decode.memory, min_piece=decode.min_piece or 0, staging_bytes=room
                )
            steps += [Step(pack, None) for pack in copy.packs] if isinstance(copy, Staged) else [Step(leg, copy)]
        return steps


def _same(name: str, prefill: Any, decode: Any) -> None:
    if found := difference(name, prefill, decode):
        raise PlanError("the two sides disagree on {}: prefill has {} and decode has {}".format(*found))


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
