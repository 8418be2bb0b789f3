"""Balance a window step by step, and keep every step, so that the caller can stop where moves no longer pay.

Each step lowers the unevenness: the sum, over samples and ranks, of the squared distance from the mean load. It takes
an expert of one of the hottest ranks, and either swaps it with any other or gives it the slot of a spare replica. A
move has a price, which halves whenever no step pays it, down to the lowest at which a move is worth making.

Loads are rounded to whole numbers, whose sums of products are exact. So ranks with different BLAS libraries agree.
"""

from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.experts._holdings import FREE, Costs, Holdings
from eeplan.experts._loads import Window
from eeplan.experts._slots import Flags, Floats, lookup, lowest, totals

WORTH = 0.06  # The gain in balance for which it is just worth moving every slot of a layer. It sets the lowest price.
FOCUS = 24  # A step starts from one of about this many slots, on the hottest ranks.
PATIENCE = 3  # A row is done when so many sets of ranks had no step that pays the lowest price.
UNIT = 2.0**22  # The load of a whole layer.
PROHIBITIVE = 4 * UNIT**2  # A price above any gain.


class Change(NamedTuple):
    """In each of `rows`, two slots and the experts that they then hold. All but `rows` are [2, row]."""

    rows: Ints
    ranks: Ints
    slots: Ints
    experts: Ints

    def only(self, wanted: Flags) -> "Change":
        return Change(*(part[..., wanted] for part in self))


class Descent(NamedTuple):
    """The placements that a descent went through. Point 0 is `start`, and point n follows step n - 1."""

    start: Ints
    steps: list[Change]
    moved: Ints  # [point, row]: the slots whose rank did not hold their expert before
    balance: Floats  # [point, row]

    def at(self, points: Ints) -> Ints:
        """Each row's slots at its own point."""
        slots = self.start.copy()
        for number, step in enumerate(self.steps):
            taken = step.only(points[step.rows] > number)
            slots[taken.rows, taken.ranks, taken.slots] = taken.experts
        return slots


def descend(
    window: Window, holdings: Holdings, goal: Floats | float, *, thrifty: bool = False, free_only: bool = False
) -> Descent:
    """Improve each row until it reaches `goal` or no step pays the lowest price.

    With `thrifty` the price starts high, so that each point is good for its moves. With `free_only`, no step adds a
    move.
    """
    start = holdings.slots.copy()
    layers, ranks, width = start.shape
    focus = min(ranks, max(1, FOCUS // width))
    rows = np.arange(layers)
    moved = holdings.is_new(rows[:, None, None], start, np.arange(ranks)[:, None]).sum(axis=(1, 2))
    balance = np.ones(layers)
    price = np.full(layers, np.inf if thrifty else 0.0)
    exhausted = np.zeros((layers, ranks), bool)  # The ranks that had no step at the lowest price.
    steps: list[Change] = []
    moved_at = []
    balance_at = []
    while True:
        loads = _RankLoads(window, holdings, rows)
        balance[rows] = np.maximum(loads.balance, 1)
        moved_at.append(moved.copy())
        balance_at.append(balance.copy())
        going = (balance > goal)[rows] & (exhausted[rows].sum(axis=1) < min(ranks, PATIENCE * focus))
        if not going.any() or len(steps) > 2 * ranks * width + 64:
            return Descent(start, steps, np.array(moved_at), np.array(balance_at))

        # `WORTH` is in balance and a price in unevenness. The excess over a balance of 1 goes with its square root.
        lowest_price = WORTH / (ranks * width) * 2 * loads.unevenness / np.maximum(loads.balance - 1, 1e-4)
        asked = np.maximum(np.minimum(price[rows], loads.unevenness / 8), lowest_price) + 1
        hot = lowest(np.where(exhausted[rows], 1, 0) - loads.heat, focus)
        step, gain, moves = loads.best_step(hot, np.full_like(asked, PROHIBITIVE) if free_only else np.rint(asked))
        pays = going & (gain > asked * (moves + FREE))
        if free_only:
            pays &= moves <= 0

        price[rows] = np.where(pays, asked, asked / 2)
        gave_up = ~pays & (asked <= lowest_price + 1)
        exhausted[rows[gave_up, None], hot[gave_up]] = True
        step = step.only(pays)
        holdings.put(*step)
        moved[step.rows] += moves[pays].astype(np.int64)
        steps.append(step)
        rows = rows[going]


def _dot(a: Floats, b: Floats) -> Floats:
    """Over the samples, which are axis 1."""
    return np.asarray(np.einsum("rs...,rs...->r...", a, b))


class _Best(NamedTuple):
    """Each row's best step of one kind."""

    where: Ints  # Into the flattened [hot rank, its slot, the other slot, the other rank]
    profit: Floats  # The fall in unevenness, less the price of the moves
    moves: Floats

    @classmethod
    def of(cls, gains: Floats, costs: tuple[Costs, Costs], price: Floats) -> "_Best":
        profit = gains
        for cost in costs:
            profit -= cost * price[:, None, None, None, None]
        index = profit.reshape(len(profit), -1).argmax(axis=1)
        at = (np.arange(len(profit)), *np.unravel_index(index, profit.shape[1:]))
        moves = np.sum([np.broadcast_to(cost, profit.shape)[at] for cost in costs], axis=0)
        return cls(index, profit[at], moves)


class _RankLoads:
    """The loads in some rows of `holdings`. Arrays are [row, sample, slot, rank], or lack the samples."""

    def __init__(self, window: Window, holdings: Holdings, rows: Ints) -> None:
        self.holdings = holdings
        self.rows = rows
        self.experts = np.ascontiguousarray(holdings.slots[rows].transpose(0, 2, 1))
        self.counts = lookup(holdings.counts[rows], self.experts)[:, None]

        _, samples, experts = window.shares.shape
        scale = np.sqrt(window.weights[rows])  # So that a sample's squares count by its weight.
        first = (rows[:, None] * samples + np.arange(samples)) * experts
        shares = window.shares.take(first[..., None, None] + self.experts[:, None])
        self.of_expert = shares * (scale * UNIT)[..., None, None]
        self.of_slot = np.rint(self.of_expert / self.counts)
        self.of_rank = self.of_slot.sum(axis=2, keepdims=True)
        self.beside_slot = self.of_rank - self.of_slot

        by_rank = self.of_rank.squeeze(axis=2)
        self.balance = (by_rank.max(axis=2) * scale).sum(axis=1) * by_rank.shape[2] / UNIT
        excess = by_rank - np.rint(by_rank.mean(axis=2, keepdims=True))
        self.unevenness = _dot(excess, excess).sum(axis=1)
        heat = _dot(excess, np.maximum(excess, 0))
        self.heat = heat / (heat.max(axis=1, keepdims=True) + 1)

    def best_step(self, hot: Ints, price: Floats) -> tuple[Change, Floats, Floats]:
        """Each row's step that gains the most after paying `price` a move; with its gain, and its moves."""
        holdings = self.holdings
        rows, width, ranks = self.experts.shape
        every_row = np.arange(rows)

        # Axes: row, hot rank, its slot, the other slot, the other rank.
        row = self.rows[:, None, None, None, None]
        here = hot[:, :, None, None, None]
        there = np.arange(ranks)
        ours = self.experts[every_row[:, None], :, hot][..., None, None]
        theirs = self.experts[:, None, None]
        to_swap = holdings.cost_to_move(row, ours, here, there), holdings.cost_to_move(row, theirs, there, here)
        swap = _Best.of(self._swap_gains(hot), to_swap, price)
        to_drop = holdings.cost_to_drop(self.rows).transpose(0, 2, 1)[:, None, None]
        replica = _Best.of(self._replica_gains(hot), (holdings.cost_to_add(row, ours, there), to_drop), price)

        is_swap = swap.profit >= replica.profit
        index = np.where(is_swap, swap.where, replica.where)
        which, slot, other_slot, other_rank = np.unravel_index(index, (hot.shape[1], width, width, ranks))
        rank = hot[every_row, which]
        giving = self.experts[every_row, slot, rank]
        taking = np.where(is_swap, self.experts[every_row, other_slot, other_rank], giving)
        step = Change(self.rows, np.array([rank, other_rank]), np.array([slot, other_slot]), np.array([taking, giving]))
        moves = np.where(is_swap, swap.moves, replica.moves)
        gain = np.maximum(swap.profit, replica.profit) + np.where(np.isfinite(moves), moves, 0) * price
        return step, gain, moves

    def _swap_gains(self, hot: Ints) -> Floats:
        """A swap changes only the products of each slot's load with the load beside it."""
        now = 2 * _dot(self.of_slot, self.beside_slot)
        ours = np.concatenate([self.of_slot, self.beside_slot], axis=1)
        theirs = np.concatenate([self.beside_slot, self.of_slot], axis=1)
        return _pairs(hot, now, now, ours, theirs)

    def _replica_gains(self, hot: Ints) -> Floats:
        """Our expert gains a replica, and theirs loses one. A little too low where some rank holds both."""
        with_one_more = np.rint(self.of_expert / (self.counts + 1))
        growth = np.rint(self.of_expert / np.maximum(self.counts - 1, 1)) - self.of_slot
        grown = self.of_rank + growth
        adding = self._on_holders(with_one_more - self.of_slot) + _dot(with_one_more, with_one_more)
        dropping = self._on_holders(growth) + _dot(self.beside_slot, self.beside_slot) - _dot(grown, grown)
        return _pairs(hot, -adding, -dropping, with_one_more, self.beside_slot)

    def _on_holders(self, change: Floats) -> Floats:
        """The rise in squared loads if every replica of a slot's expert changes by so much."""
        rise = _dot(change, 2 * self.of_rank + change)
        return lookup(totals(self.experts, self.holdings.counts.shape[1], rise), self.experts)


def _pairs(hot: Ints, our_term: Floats, their_term: Floats, ours: Floats, theirs: Floats) -> Floats:
    """`our_term + their_term - 2 ours . theirs`, for each slot of a `hot` rank and each slot at all, as one product."""
    rows, size, width, ranks = theirs.shape
    ones = np.ones_like(our_term[:, None])
    left = np.concatenate([ours, our_term[:, None], ones], axis=1)[np.arange(rows)[:, None], :, :, hot]
    left[:, :, :size] *= -2
    right = np.concatenate([theirs, ones, their_term[:, None]], axis=1)
    product = left.transpose(0, 1, 3, 2).reshape(rows, -1, size + 2) @ right.reshape(rows, size + 2, -1)
    return np.asarray(product.reshape(rows, -1, width, width, ranks))
