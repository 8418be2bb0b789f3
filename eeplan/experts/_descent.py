"""Balance a window step by step, and keep every step, so that the caller can stop where moves no longer pay.

A load is a vector with an entry a sample. Each step lowers the sum of the ranks' squared loads, which is least where
every rank carries the mean in every sample. It takes an expert of one of the hottest ranks, and either swaps it with
any other or gives it the slot of a spare replica. A move has a price, which halves whenever no step pays it, down
to the lowest at which a move is worth making.

Loads are rounded to whole numbers, whose sums of products are exact. So no BLAS can make two ranks disagree.
"""

from typing import NamedTuple

import numpy as np

from eeplan._values import Ints
from eeplan.experts._holdings import FREE, Holdings
from eeplan.experts._loads import Window
from eeplan.experts._slots import Floats, lookup, lowest, totals

WORTH = 0.1  # The balance for which it is just worth moving every slot of a layer. It sets the lowest price.
FOCUS = 24  # A step starts from one of about this many slots, on the hottest ranks.
PATIENCE = 3  # A row is done when so many sets of ranks had no step that pays the lowest price.
UNIT = 2.0**22  # The load of a whole layer.
PROHIBITIVE = 4 * UNIT**2  # A price above any gain.


class Step(NamedTuple):
    """In each of `rows`, two slots and the experts that they then hold. All but `rows` are [2, row]."""

    rows: Ints
    ranks: Ints
    slots: Ints
    experts: Ints


class Path(NamedTuple):
    """The placements that a descent went through. Point 0 is `start`, and point n follows step n - 1."""

    start: Ints
    steps: list[Step]
    moved: Ints  # [point, row]: the slots whose rank did not hold their expert before
    balance: Floats  # [point, row]

    def at(self, points: Ints) -> Ints:
        """Each row's slots at its own point."""
        slots = self.start.copy()
        for number, step in enumerate(self.steps):
            taken = points[step.rows] > number
            slots[step.rows[taken], step.ranks[:, taken], step.slots[:, taken]] = step.experts[:, taken]
        return slots


def descend(
    window: Window, holdings: Holdings, goal: Floats | float, *, thrifty: bool = False, free_only: bool = False
) -> Path:
    """Improve each row until it reaches `goal` or no step pays the lowest price.

    With `thrifty` the price starts high, so that each point of the path is good for its moves. With `free_only`, no
    step adds a move.
    """
    start = holdings.slots.copy()
    layers, ranks, width = start.shape
    moved = holdings.is_new(np.arange(layers)[:, None, None], start, np.arange(ranks)[:, None]).sum(axis=(1, 2))
    balance = np.ones(layers)
    price = np.full(layers, np.inf if thrifty else 0.0)
    resting = np.zeros((layers, ranks), bool)
    focus = min(ranks, max(1, FOCUS // width))
    steps: list[Step] = []
    points = []

    rows = np.arange(layers)
    while True:
        loads = _Loads(window, holdings, rows)
        balance[rows] = np.maximum(loads.balance, 1)
        points.append((moved.copy(), balance.copy()))
        going = (balance > goal)[rows] & (resting[rows].sum(axis=1) < min(ranks, PATIENCE * focus))
        if not going.any() or len(steps) > 2 * ranks * width + 64:
            return Path(start, steps, *map(np.array, zip(*points, strict=True)))

        # The excess over a balance of 1 goes with the square root of the unevenness.
        least = WORTH / (ranks * width) * 2 * loads.unevenness / np.maximum(loads.balance - 1, 1e-4)
        asked = np.maximum(np.minimum(price[rows], loads.unevenness / 8), least) + 1
        hot = lowest(resting[rows] - loads.heat, focus)
        step, gain, cost = loads.best_step(hot, np.full_like(asked, PROHIBITIVE) if free_only else np.rint(asked))
        pays = going & (gain > asked * (cost + FREE))
        if free_only:
            pays &= cost <= 0

        price[rows] = np.where(pays, asked, asked / 2)
        spent = ~pays & (asked <= least + 1)
        resting[rows[spent, None], hot[spent]] = True
        step = Step(*(part[..., pays] for part in step))
        holdings.put(*step)
        moved[step.rows] += cost[pays].astype(np.int64)
        steps.append(step)
        rows = rows[going]


def _dot(a: Floats, b: Floats) -> Floats:
    """Over the samples, which are axis 1."""
    return np.asarray(np.einsum("rs...,rs...->r...", a, b))


class _Loads:
    """The loads in some rows of `holdings`. Arrays are [row, sample, slot, rank], or lack the samples."""

    def __init__(self, window: Window, holdings: Holdings, rows: Ints) -> None:
        self.holdings = holdings
        self.rows = rows
        self.experts = np.ascontiguousarray(holdings.slots[rows].transpose(0, 2, 1))
        self.counts = lookup(holdings.counts[rows], self.experts)[:, None]
        scale = np.sqrt(window.weights[rows])
        _, samples, experts = window.shares.shape
        first = (rows[:, None] * samples + np.arange(samples)) * experts
        self.whole = (
            window.shares.take(first[..., None, None] + self.experts[:, None]) * (scale * UNIT)[..., None, None]
        )
        self.weight = np.rint(self.whole / self.counts)
        self.load = self.weight.sum(axis=2, keepdims=True)

        load = self.load[:, :, 0]
        self.balance = (load.max(axis=2) * scale).sum(axis=1) * load.shape[2] / UNIT
        excess = load - np.rint(load.mean(axis=2, keepdims=True))
        self.unevenness = _dot(excess, excess).sum(axis=1)
        heat = _dot(excess, np.maximum(excess, 0))
        self.heat = heat / (heat.max(axis=1, keepdims=True) + 1)

    def best_step(self, hot: Ints, price: Floats) -> tuple[Step, Floats, Floats]:
        """Each row's step that gains the most after paying `price` a move; with its gain, and its moves."""
        holdings = self.holdings
        rows, width, ranks = self.experts.shape
        each = np.arange(rows)
        # Axes: row, hot rank, its slot, the other slot, the other rank.
        row = self.rows[:, None, None, None, None]
        here, there = hot[:, :, None, None, None], np.arange(ranks)
        ours = self.experts[each[:, None], :, hot][..., None, None]
        theirs = self.experts[:, None, None]
        rest = self.load - self.weight  # What each slot's rank carries beside it.
        kinds = (
            (
                self._swap_gains(hot, rest),
                holdings.cost_to_move(row, ours, here, there),
                holdings.cost_to_move(row, theirs, there, here),
            ),
            (
                self._replica_gains(hot, rest),
                holdings.cost_to_add(row, ours, there),
                np.where(holdings.is_spare(self.rows).transpose(0, 2, 1)[:, None, None], 0, np.inf)
                - holdings.is_new(row, theirs, there),
            ),
        )
        found = []
        for profit, *costs in kinds:
            for cost in costs:
                profit -= cost * price[:, None, None, None, None]
            best = profit.reshape(rows, -1).argmax(axis=1)
            at = (each, *np.unravel_index(best, profit.shape[1:]))
            found.append((best, profit[at], sum(np.broadcast_to(cost, profit.shape)[at] for cost in costs)))
        swaps = found[0][1] >= found[1][1]
        best, profit, moves = np.where(swaps, np.array(found[0]), np.array(found[1]))
        best = best.astype(np.int64)

        which, slot, other_slot, other = np.unravel_index(best, (hot.shape[1], width, width, ranks))
        rank = hot[each, which]
        giving, taking = self.experts[each, slot, rank], self.experts[each, other_slot, other]
        experts = np.array([np.where(swaps, taking, giving), giving])
        step = Step(self.rows, np.array([rank, other]), np.array([slot, other_slot]), experts)
        return step, profit + np.where(np.isfinite(moves), moves, 0) * price, moves

    def _swap_gains(self, hot: Ints, rest: Floats) -> Floats:
        own = 2 * _dot(self.weight, rest)
        ours = np.concatenate([self.weight, rest], axis=1)
        theirs = np.concatenate([rest, self.weight], axis=1)
        return _pairs(hot, own, own, ours, theirs)

    def _replica_gains(self, hot: Ints, rest: Floats) -> Floats:
        """A little too low where a rank holds both experts, since their changes then cancel in part."""
        lighter = np.rint(self.whole / (self.counts + 1))
        growth = np.rint(self.whole / np.maximum(self.counts - 1, 1)) - self.weight
        grown = self.load + growth
        adding = self._on_holders(lighter - self.weight) + _dot(lighter, lighter)
        dropping = self._on_holders(growth) + _dot(rest, rest) - _dot(grown, grown)
        return _pairs(hot, -adding, -dropping, lighter, rest)

    def _on_holders(self, change: Floats) -> Floats:
        """The rise in squared loads if every replica of a slot's expert changes by so much."""
        rise = _dot(change, 2 * self.load + change)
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
