"""From two placements to copies: who reads which expert from whom, and in which round."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from eeplan._values import Ints, instance, whole
from eeplan.errors import PlanError
from eeplan.experts._placement import Placement, read_real, roster
from eeplan.experts._slots import EMPTY
from eeplan.views import Drawn, Record
from eeplan.views._shown import picture_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Slot = tuple[int, int, int]  # layer, rank, slot


class _SlotCopy(NamedTuple):
    expert: int
    src: Slot | None
    dst: Slot


@attrs.frozen
class Move:
    """One expert's weights, read from a slot of the old placement, or from the checkpoint if `src` is None.

    They travel in round `round`. They land in spare memory and take their slot after round `held_until`;
    if that is None, they land in the slot itself.
    """

    layer: int
    expert: int
    src: int | None
    src_slot: int | None
    dst: int
    dst_slot: int
    round: int
    held_until: int | None


@attrs.frozen(repr=False)
class MovePlan(Drawn):
    """The moves from `old` to `new`. Old ranks keep their numbers here, and joiners follow them.

    `members` take part, in the order of their process group; `new_ranks[i]` is the member that becomes
    rank `i`. No rank holds more than `spare` experts outside its slots, if that is not None.
    """

    old: Placement
    new: Placement
    members: tuple[int, ...]
    new_ranks: tuple[int, ...]
    spare: int | None
    moves: tuple[Move, ...]

    @property
    def rounds(self) -> int:
        """1 if every weight can move while the old placement serves."""
        return 1 + max((move.round for move in self.moves), default=0)

    @property
    def reloads(self) -> tuple[tuple[int, int], ...]:
        """Each (layer, expert) that no live rank holds."""
        return tuple(sorted({(move.layer, move.expert) for move in self.moves if move.src is None}))

    @property
    def moved(self) -> int:
        """How many of the new slots are filled from another rank or from the checkpoint."""
        return len([move for move in self.moves if move.src != move.dst])

    @property
    def crossing(self) -> float:
        """`moved`, as a share of the new slots."""
        return self.moved / self.new.slots.size

    @property
    def spare_needed(self) -> int:
        """The most experts that any rank holds outside its slots at once."""
        held = Counter(
            (move.dst, number)
            for move in self.moves
            if move.held_until is not None
            for number in range(move.round, move.held_until + 1)
        )
        return max(held.values(), default=0)

    def seconds(self, expert_bytes: int, link_gbps: float) -> float:
        """A lower bound: the time that the busiest rank's link needs for what it sends, or for what it receives."""
        bits = 8 * whole("expert_bytes", expert_bytes)
        rate = 1e9 * read_real("link_gbps", link_gbps, 0.001, 10**6, "Gbit/s, like 200")
        sent = Counter(move.src for move in self.moves if move.src not in (None, move.dst))
        received = Counter(move.dst for move in self.moves if move.src != move.dst)
        return max([*sent.values(), *received.values()], default=0) * bits / rate

    def records(self) -> list[Record]:
        """One row a move."""
        return [attrs.asdict(move) for move in self.moves]

    def figure(self, loads: ArrayLike | None = None) -> "Figure":
        """Who sends how many experts to whom. Given `loads`, also each rank's load before and after."""
        return picture_of(self, loads)

    def _slots_after(self, member: int) -> int | None:
        """None for a member that leaves."""
        return self.new.slots_per_rank if member in self.new_ranks else None

    def _slots_before(self, member: int, *, in_place: bool) -> int:
        """The fewest that `member` must bring. A joiner's one gives the shapes; in place, no slot can be added."""
        serving = self.old.slots_per_rank if member < self.old.ranks else 1
        return max(serving, self._slots_after(member) or 0) if in_place else serving

    def _headline(self) -> str:
        return (
            f"{self.old.ranks} -> {self.new.ranks} ranks, {self.crossing:.1%} of slots cross ranks; "
            f"moves {len(self.moves):,}, rounds {self.rounds}, spare needed {self.spare_needed:,}, "
            f"reloads {len(self.reloads):,}"
        )

    def __repr__(self) -> str:
        return f"<MovePlan: {self._headline()}>"


def plan_moves(
    old: Placement,
    new: Placement,
    *,
    leaving: Iterable[int] = (),
    dead: Iterable[int] = (),
    spare: int | None = None,
) -> MovePlan:
    """The copies that turn `old` into `new`. Pass the `leaving` and `dead` that `place` was given.

    A leaving rank still sends; a dead one does not. `spare` is how many experts, over all layers, a rank
    can hold beside its slots: 1 is always enough, and None sets no bound.
    """
    instance("old", old, Placement)
    instance("new", new, Placement)
    if (old.layers, old.experts) != (new.layers, new.experts):
        raise PlanError(
            f"new has {new.layers} layers x {new.experts} experts",
            f"place it for the same model as old, {old.layers} x {old.experts}",
            field="new",
        )
    spare = None if spare is None else whole("spare", spare, 1)
    alive, staying = roster(old.ranks, new.ranks, leaving, dead)
    joiners = range(old.ranks, old.ranks + new.ranks - len(staying))
    new_ranks = [*staying, *joiners]

    width = max(old.slots_per_rank, new.slots_per_rank)
    before = np.full((old.layers, joiners.stop, width), EMPTY)
    before[:, alive, : old.slots_per_rank] = old.slots[:, alive]
    after = np.full_like(before, EMPTY)
    after[:, new_ranks, : new.slots_per_rank] = new.slots

    held = _filled(before)
    wanted = _filled(np.where(after == before, EMPTY, after))
    copies = _choose_sources(held, wanted, old.nodes + new.nodes[len(staying) :])
    return MovePlan(old, new, (*alive, *joiners), tuple(new_ranks), spare, _schedule(copies, held, spare))


def _filled(slots: Ints) -> dict[Slot, int]:
    where = np.nonzero(slots != EMPTY)
    return dict(zip(zip(*(axis.tolist() for axis in where), strict=True), slots[where].tolist(), strict=True))


def _rank(slot: Slot) -> int:
    _, rank, _ = slot
    return rank


def _choose_sources(held: dict[Slot, int], wanted: dict[Slot, int], nodes: tuple[int, ...]) -> list[_SlotCopy]:
    """Read from the nearest holders, and among them from the one that has sent the least."""
    # (layer, expert) -> rank -> its first slot with that expert
    holders: dict[tuple[int, int], dict[int, Slot]] = {(layer, expert): {} for (layer, _, _), expert in wanted.items()}
    for slot, expert in held.items():
        layer, rank, _ = slot
        if (layer, expert) in holders:
            holders[layer, expert].setdefault(rank, slot)
    sources = {}
    senders = {}
    for dst, expert in wanted.items():
        layer, rank, _ = dst
        anywhere = holders[layer, expert]
        if rank in anywhere:
            sources[dst] = anywhere[rank]
        elif anywhere:
            senders[dst] = [other for other in anywhere if nodes[other] == nodes[rank]] or list(anywhere)
    sent = [0] * len(nodes)
    for dst in sorted(senders, key=lambda dst: len(senders[dst])):  # Those with no choice go first.
        layer, _, _ = dst
        sender = min(senders[dst], key=sent.__getitem__)
        sent[sender] += 1
        sources[dst] = holders[layer, wanted[dst]][sender]
    return [_SlotCopy(expert, sources.get(dst), dst) for dst, expert in wanted.items()]


def _schedule(copies: list[_SlotCopy], held: dict[Slot, int], spare: int | None) -> tuple[Move, ...]:
    """Start each copy in the first round in which its slot is free or its rank has spare memory.

    A copy has one source and a slot has one writer, so copies that wait on each other form simple
    cycles. One copy into spare memory opens a cycle, and the rest of it then needs none.
    """
    readers = Counter(copy.src for copy in copies)
    started: list[tuple[_SlotCopy, int]] = []
    parked: list[Slot] = []
    settled: dict[Slot, int] = {}
    number = 0
    while copies:
        used = Counter(map(_rank, parked))
        now = []
        later = []
        for copy in copies:
            nobody_needs_it = number > 0 and not readers[copy.dst]  # In round 0 every full slot serves.
            if copy.dst not in held or nobody_needs_it:
                now.append(copy)
            elif spare is None or used[_rank(copy.dst)] < spare:
                used[_rank(copy.dst)] += 1
                parked.append(copy.dst)
                now.append(copy)
            else:
                later.append(copy)
        readers.subtract(copy.src for copy in now)
        settled.update((dst, number) for dst in parked if not readers[dst])
        parked = [dst for dst in parked if readers[dst]]
        started += [(copy, number) for copy in now]
        copies = later
        number += 1
    return tuple(_move(copy, number, settled.get(copy.dst)) for copy, number in started)


def _move(copy: _SlotCopy, number: int, held_until: int | None) -> Move:
    _, src, src_slot = copy.src or (None, None, None)
    layer, dst, dst_slot = copy.dst
    return Move(
        layer, copy.expert, src=src, src_slot=src_slot, dst=dst, dst_slot=dst_slot, round=number, held_until=held_until
    )
