"""Where expert replicas live, and how weights get from one placement to the next.

`place` starts from the previous placement and changes as little as it can: it recounts replicas with a
bias towards those that exist, fills the empty slots, then swaps experts off each layer's hottest rank
until the layer is balanced. Expert groups are the same problem one level up: groups are placed on nodes.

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
