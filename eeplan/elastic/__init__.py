"""Resizing expert parallelism while serving, and surviving a failure at any point.

The store holds one ledger: the `World` that serves, and at most one undecided `Resize`. Each attempt has its
own epoch, and ends by one compare-and-set that commits or aborts it.

1. The coordinator proposes. Members prepare in the background while they serve, and each marks itself ready.
   Until then a member may back out alone; from then on it follows the ledger, or stops if it cannot read it.
2. Once all are ready, the coordinator commits.
3. Every step carries a vote. The first step whose vote tells of the commit is the old world's last, on every
   rank alike, so no rank runs a stale plan against the new group.
4. A member whose group fails answers a roll call. Those who answer propose a world of themselves, and take
   it through the same stages without a coordinator.
5. In a store that replaces a lost one, every member testifies, and the coordinator writes the ledger again.

`advance(state, event) -> (state, effects)` is both machines, without I/O; `protocol` has its vocabulary.
`eeexec.elastic` drives it on real processes, and `explore` drives the same function through every
interleaving of a small cluster.
"""

from eeplan.elastic import protocol
from eeplan.elastic._advance import advance
from eeplan.elastic._coordinator import Coordinator, plan_request
from eeplan.elastic._engine import Engine, Phase
from eeplan.elastic._explore import Exploration, Violation, explore
from eeplan.elastic._trace import Trace
from eeplan.elastic._world import Member, Resize, Role, World, plan_resize
from eeplan.elastic.protocol import Deadlines, Notice, Status

__all__ = [
    "Coordinator",
    "Deadlines",
    "Engine",
    "Exploration",
    "Member",
    "Notice",
    "Phase",
    "Resize",
    "Role",
    "Status",
    "Trace",
    "Violation",
    "World",
    "advance",
    "explore",
    "plan_request",
    "plan_resize",
    "protocol",
]
