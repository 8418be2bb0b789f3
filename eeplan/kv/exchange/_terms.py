"""The terms of a pair of ranks: what each works out alone from the two hellos, so that neither instructs the other."""

import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np

from eeplan._values import within
from eeplan.errors import PlanError
from eeplan.kv._descriptors import Descriptors
from eeplan.kv._holding import Holding, Side, difference
from eeplan.kv._leg import Leg
from eeplan.kv._routes import Routes
from eeplan.kv._rows import Rows
from eeplan.kv._sections import Section, plan_sections

_SLOTS_IN_PLACE = 2  # A step in place never passes through its slot, so it may be this many slots long.


class CopyMode(enum.Enum):
    WRITE = "write"  # The sender copies.
    READ = "read"  # The receiver copies.
    TWO_SIDED = "two-sided"  # The sender sends, and the receiver receives.


@attrs.frozen(kw_only=True, cache_hash=True)
class Profile:
    """What a rank tells its peers of itself. `min_piece=None` is for a transport that cannot copy by address."""

    transport: str
    model_id: str
    holding: Holding
    slot_bytes: int = attrs.field(validator=within(1))
    min_piece: int | None = attrs.field(validator=attrs.validators.optional(within()))
    push: bool


class Step(NamedTuple):
    """The `size` bytes of one pack, copied `in_place` or else through a staging slot on each side."""

    sections: tuple[Section, ...]
    size: int
    in_place: bool

    def rows(self, side: Side) -> list[Rows]:
        """The copies between one side's cache and the pack, in which the sections follow each other."""
        copies = []
        offset = 0
        for section in self.sections:
            copies += [Rows(cache, pack.shifted(offset)) for cache, pack in section.rows(side)]
            offset += section.leg.total_bytes
        return copies

    def descriptors(self) -> Descriptors:
        each = [section.descriptors() for section in self.sections]
        return Descriptors(*np.hstack([(found.src, found.dst, found.lengths) for found in each]))


@attrs.frozen(cache_hash=True)
class Steps:
    """The steps of one job. Between one pair of ranks, the `digest` of its legs decides them."""

    digest: str
    steps: tuple[Step, ...] = attrs.field(eq=False, repr=False)


@attrs.frozen(cache_hash=True)
class Terms:
    """How two ranks that have shaken hands copy. Decode chooses, within what both can do."""

    prefill: Profile
    decode: Profile

    def __attrs_post_init__(self) -> None:
        _same("transport", self.prefill.transport, self.decode.transport)
        _same("model_id", self.prefill.model_id, self.decode.model_id)
        _same("model", self.prefill.holding.model, self.decode.holding.model)

    @functools.cached_property
    def mode(self) -> CopyMode:
        if self.prefill.min_piece is None or self.decode.min_piece is None:
            return CopyMode.TWO_SIDED
        return CopyMode.WRITE if self.decode.push else CopyMode.READ

    @property
    def slot_bytes(self) -> int:
        return min(self.prefill.slot_bytes, self.decode.slot_bytes)

    def check(self, routes: Routes) -> None:
        """Refuse routes that are not between these two layouts."""
        _same("prefill", self.prefill.holding.layout, routes.prefill)
        _same("decode", routes.decode, self.decode.holding.layout)

    def steps(self, legs: Iterable[Leg], digest: str) -> Steps:
        """The steps of the legs between these two ranks."""
        in_place = []
        staged = []
        for leg in legs:
            parts = tuple(part.nbytes for part in self.prefill.holding.model.group(leg.group).parts)
            memories = self.prefill.holding.memory, self.decode.holding.memory
            for section in plan_sections(leg, *memories, parts, self.slot_bytes):
                if self.mode is not CopyMode.TWO_SIDED and section.has_pieces_of(self.decode.min_piece or 0):
                    in_place.append(section)
                else:
                    staged.append(section)
        steps = _fill(in_place, _SLOTS_IN_PLACE * self.slot_bytes, in_place=True)
        steps += _fill(staged, self.slot_bytes, in_place=False)
        return Steps(digest, tuple(steps))


def _fill(sections: list[Section], room: int, *, in_place: bool) -> list[Step]:
    """`sections` in order, in steps of at most `room` bytes."""
    steps: list[Step] = []
    for section in sections:
        for piece in section.split(room):
            size = piece.leg.total_bytes
            if steps and steps[-1].size + size <= room:
                steps[-1] = Step((*steps[-1].sections, piece), steps[-1].size + size, in_place)
            else:
                steps.append(Step((piece,), size, in_place))
    return steps


def _same(name: str, prefill: Any, decode: Any) -> None:
    if found := difference(name, prefill, decode):
        raise PlanError("the two sides disagree on {}: prefill has {} and decode has {}".format(*found))
