"""What a search knows of the slots that it changes: where an expert may go, and what that costs."""

import numpy as np
from numpy.typing import NDArray

from eeplan._values import Ints
from eeplan.experts._slots import Flags, copies_in, most_copies, tally

Costs = NDArray[np.float32]

FREE = 0.25  # Added to the cost of every change, so that one which moves no weight must gain something too.


class Holdings:
    """Full `slots`, which `put` changes in place, beside the `old` ones. The methods take indices that broadcast.

    An expert may not go to a rank that has it, or where `welcome[row, expert, rank]` is false. With `domains`, its
    copies may not gather in one.
    """

    def __init__(self, slots: Ints, old: Ints, experts: int, domains: Ints | None, welcome: Flags | None = None):
        self.slots = slots
        self.copies = copies_in(slots, experts)
        self.counts = tally(slots, experts)
        self.had = copies_in(old, experts) > 0
        self._most = most_copies(slots.shape[2], experts)
        self._welcome = welcome
        self._domains = domains
        if domains is not None:
            self._in_domain = copies_in(slots, experts, domains)

    def _index(self, row: Ints, expert: Ints, rank: Ints) -> Ints:
        """Into a [row, expert, rank] table. A flat index is several times quicker than three."""
        _, experts, ranks = self.copies.shape
        return np.asarray((row * experts + expert) * ranks + rank)

    def is_new(self, row: Ints, expert: Ints, rank: Ints) -> Flags:
        return ~self.had.take(self._index(row, expert, rank))

    def cost_to_add(self, row: Ints, expert: Ints, dst: Ints) -> Costs:
        """The weights that move for a further copy on `dst`: 0, 1, or infinitely many if it may not go there."""
        index = self._index(row, expert, dst)
        allowed = self.copies.take(index) < self._most
        if self._welcome is not None:
            allowed &= self._welcome.take(index)
        return np.where(allowed, ~self.had.take(index), np.float32(np.inf))

    def cost_to_move(self, row: Ints, expert: Ints, src: Ints, dst: Ints) -> Costs:
        """As `cost_to_add`, less the move that is saved if the copy on `src` was a new one."""
        cost = self.cost_to_add(row, expert, dst) - self._cost_so_far(row, expert, src)
        if self._domains is not None:
            there = self._domains[dst]
            others_are_there = self._in_domain[row, expert, there] + 1 == self.counts[row, expert]
            cost[(self._domains[src] != there) & others_are_there] = np.inf
        return cost

    def cost_to_drop(self, rows: Ints) -> Costs:
        """For each [row, rank, slot]: -1 if its copy is a new one, 0 if not, and infinite if the copy is needed."""
        row = rows[:, None, None]
        slots = self.slots[rows]
        if self._domains is None:
            is_spare = self.counts[row, slots] > 1
        else:
            has_twin = self._in_domain[row, slots, self._domains[:, None]] > 1
            is_spare = has_twin | (np.count_nonzero(self._in_domain, axis=2)[row, slots] > 2)
        saved = self._cost_so_far(row, slots, np.arange(slots.shape[1])[:, None])
        return np.where(is_spare, -saved, np.float32(np.inf))

    def _cost_so_far(self, row: Ints, expert: Ints, rank: Ints) -> Costs:
        return self.is_new(row, expert, rank).astype(np.float32)

    def put(self, row: Ints, rank: Ints, slot: Ints, arriving: Ints) -> None:
        """Each of these slots, which are on different ranks, takes another expert."""
        for expert, change in ((self.slots[row, rank, slot], -1), (arriving, 1)):
            self.copies[row, expert, rank] += change
            np.add.at(self.counts, (row, expert), change)
            if self._domains is not None:
                np.add.at(self._in_domain, (row, expert, self._domains[rank]), change)
        self.slots[row, rank, slot] = arriving
