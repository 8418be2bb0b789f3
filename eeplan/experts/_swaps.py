"""Level the ranks on one load, by trading experts off the hottest."""

import numpy as np

from eeplan._values import Ints
from eeplan.experts._holdings import FREE, Holdings
from eeplan.experts._slots import Floats, lookup, lowest

PARTNERS = 8  # The hottest rank looks for a swap among this many of the coolest, and then among all.
RANKS_A_LANE = 64  # Many ranks are dealt into lanes of this many, and each lane's hottest swaps in the same pass.


def swap(holdings: Holdings, each: Floats, goal: Floats) -> None:
    """Swap until no rank of a row is above its `goal`, taking the most relief for each weight moved.

    `each[row, expert]` is the load of one replica, as a share of the mean rank load.
    """
    layers, ranks, width = holdings.slots.shape
    if ranks == 1:
        return
    search = _SwapSearch(holdings, each, goal)
    few = PARTNERS + min(int(search.fresh.sum(axis=1).max()), 2 * PARTNERS)
    many = max(1, ranks // RANKS_A_LANE)
    # The search widens: a few partners in each lane, then all of the lane, then all ranks.
    stages = [(many, min(few, ranks // many - 1)), (many, ranks // many - 1), (1, ranks - 1)]
    for lanes, partners in dict.fromkeys(stages):
        rows = np.arange(layers)
        for _ in range(4 * ranks * width):
            rows = rows[search.load[rows].max(axis=1) > search.limit[rows]]
            if not rows.size:
                break
            rows = search.improve(rows, lanes, partners)


class _SwapSearch:
    def __init__(self, holdings: Holdings, each: Floats, goal: Floats) -> None:
        self.holdings = holdings
        self.weights = lookup(each, holdings.slots).astype(np.float32)
        self.load = self.weights.sum(axis=2)
        self.limit = (goal - 1e-5).astype(np.float32)  # The margin covers float32's error.
        settled = np.asarray(holdings.had.any(axis=1))
        self.fresh = ~settled & settled.any(axis=1, keepdims=True)  # Swaps among joiners are free: try them first.

    def improve(self, rows: Ints, lanes: int, partners: int) -> Ints:
        """Make each lane's best swap. Returns the rows whose hottest rank had one."""
        holdings = self.holdings
        slots = holdings.slots
        _, ranks, width = slots.shape
        hottest, others = self._deal(rows, lanes, partners)
        rows = np.repeat(rows, lanes)
        over = np.flatnonzero(self.load[rows, hottest] > self.limit[rows])
        rows = rows[over]
        hottest = hottest[over]
        others = others[over]

        # Axes: lane, the hot rank's slot, the partner's slot, partner.
        row = rows[:, None, None, None]
        hot = hottest[:, None, None, None]
        cool = others[:, None, None, :]
        ours = (row * ranks + hot) * width + np.arange(width)[:, None, None]
        theirs = (row * ranks + cool) * width + np.arange(width)[:, None]
        excess = self.load[row, hot] - self.limit[row]
        room = self.limit[row] - self.load.take(row * ranks + cool)
        shift = self.weights.take(ours) - self.weights.take(theirs)
        relief = np.minimum(shift, excess + room - shift)  # How far the higher of the two loads falls.
        gain = np.clip(relief, 0, np.maximum(np.minimum(excess, room), 0)) + relief * np.float32(0.01)
        giving = holdings.cost_to_move(row, slots.take(ours), hot, cool)
        taking = holdings.cost_to_move(row, slots.take(theirs), cool, hot)
        score = (gain / np.maximum(FREE + giving + taking, FREE)).reshape(len(rows), -1)

        best = score.argmax(axis=1)
        found = np.flatnonzero(score[np.arange(len(rows)), best] > 1e-6)
        slot, other, partner = np.unravel_index(best[found], (width, width, partners))
        self._trade(rows[found], np.array([hottest[found], others[found, partner]]), np.array([slot, other]))
        return np.asarray(rows[found][over[found] % lanes == 0])

    def _deal(self, rows: Ints, lanes: int, partners: int) -> tuple[Ints, Ints]:
        """The hottest ranks, one a lane, and each one's partners, which no two lanes share."""
        load = self.load[rows]
        hottest = lowest(-load, lanes)
        preference = np.where(self.fresh[rows], load - 1, load)
        preference[np.arange(len(rows))[:, None], hottest] = 2**16
        others = lowest(preference, partners * lanes).reshape(len(rows), partners, lanes)
        return hottest.ravel(), others.transpose(0, 2, 1).reshape(-1, partners)

    def _trade(self, row: Ints, rank: Ints, slot: Ints) -> None:
        """`rank` and `slot` are [side, swap]."""
        self.holdings.put(row, rank, slot, self.holdings.slots[row, rank, slot][::-1])
        self.weights[row, rank, slot] = self.weights[row, rank, slot][::-1]
        self.load[row, rank] = self.weights[row, rank].sum(axis=2)
