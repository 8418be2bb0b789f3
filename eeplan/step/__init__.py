"""What one forward step needs, planned so that all ranks agree and no collective hangs.

Ranks agree because whatever shapes a collective is a function of values that they all hold: the
configuration, and the rows that they have exchanged. A step has two halves.

The DP sync, under a `SyncConfig`:

    sync_row(config, batch)             this rank's counts and votes, as integers
    decide(config, rows, live=...)      all rows -> one `Decision`, equal on every rank
    plan_action(config, decision, row)  run, idle, or convert a decode batch to extends

The pass, under a `Config`:

    plan_forward(config, tokens, decision.tokens)   collective, graph, padding and mask

The busiest rank's count picks the graph; the graph's size, or else that count, picks the collective and
the padding. Each device's limits and kernels are data (`DEVICES`, `PROFILES`) that one rule reads.
`eeexec.step` exchanges the rows and holds the forward context.
"""

from eeplan.step._config import Config, Draft
from eeplan.step._decision import Action, Decision, Do, converts_to_extend, decide, plan_action
from eeplan.step._devices import DEVICES, PROFILES, Device, Kernel
from eeplan.step._forward import (
    CommRange,
    CommRanges,
    ForwardPlan,
    can_skip_sync,
    choose_moe_comm,
    comm_ranges,
    plan_forward,
    profile_runs,
)
from eeplan.step._moe_comm import MoEComm
from eeplan.step._row import Batch, sync_row
from eeplan.step._row_format import ROW_FIELDS, Mode
from eeplan.step._sync_config import Carrier, SyncConfig

__all__ = [
    "DEVICES",
    "PROFILES",
    "ROW_FIELDS",
    "Action",
    "Batch",
    "Carrier",
    "CommRange",
    "CommRanges",
    "Config",
    "Decision",
    "Device",
    "Do",
    "Draft",
    "ForwardPlan",
    "Kernel",
    "MoEComm",
    "Mode",
    "SyncConfig",
    "can_skip_sync",
    "choose_moe_comm",
    "comm_ranges",
    "converts_to_extend",
    "decide",
    "plan_action",
    "plan_forward",
    "profile_runs",
    "sync_row",
]
