"""Where expert replicas live, and how weights get from one placement to the next.

`place` starts from the previous placement and changes as little as it can. `_arrange` takes a layer through:

    _balance    the mean load: recount replicas with a bias towards those that exist, fill the holes (`_replicas`),
                then swap experts off the hottest rank (`_swaps`). `_groups` does the same for groups on nodes.
    _descent    a window's samples: single steps, the best value for each move first, each one kept
    _cap        if that moves too much: a descent from the fewest moves, and each layer's point on it

Both searches ask `_holdings` where an expert may go. `_survival` is the rule that it be on two ranks or nodes.

`_recordings` and `_documents` are the frameworks' forms of loads and placements, and `_layers` says which rows of
those are dense layers. `_serving` places for a running server, which must not be refused.

`plan_moves` turns two placements into copies. Round 0 writes only spare memory and empty slots, so it
runs while the old placement serves, and dropping it costs nothing. If everything fits in round 0, the
switch moves no weight. Otherwise later rounds overwrite slots whose experts nobody still has to read.
`check` replays a plan slot by slot, and shares no logic with the planner.
"""

from eeplan.experts._check import check
from eeplan.experts._moves import Move, MovePlan, plan_moves
from eeplan.experts._place import min_ranks, place
from eeplan.experts._placement import Placement

__all__ = ["Move", "MovePlan", "Placement", "check", "min_ranks", "place", "plan_moves"]
