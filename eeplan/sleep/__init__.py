"""Sleep and wake: the ordered release and restore of regions, graphs, groups and memory.

A `Worker` names what a rank owns and records which of those things are released. There is one order of
release (users before what they use) and one order of restore. A plan is whatever part of an order is asked
for and not yet done, so partial wakes, repeated calls and retries are not special cases.

    sleep:  FinishSends, Synchronize, Unregister, DropWorkspaces, DropGraphs, DestroyGroup, ReleaseMemory
    wake:   RestoreGroup, RefreshDispatcher, RestoreMemory
            and, once all memory is back: RebuildDerived, Register, CaptureGraphs

A worker's `Keep` takes groups and graphs out of both orders, or has a group suspended and resumed instead.

`eeexec.sleep` applies the plans.
"""

from eeplan.sleep._actions import (
    Action,
    CaptureGraphs,
    DestroyGroup,
    DropGraphs,
    DropWorkspaces,
    FinishSends,
    RebuildDerived,
    RefreshDispatcher,
    Register,
    ReleaseMemory,
    RestoreGroup,
    RestoreMemory,
    ResumeGroup,
    SuspendGroup,
    Synchronize,
    Unregister,
)
from eeplan.sleep._keep import Keep
from eeplan.sleep._plan import SleepPlan, plan_recapture, plan_sleep, plan_wake
from eeplan.sleep._worker import Worker

__all__ = [
    "Action",
    "CaptureGraphs",
    "DestroyGroup",
    "DropGraphs",
    "DropWorkspaces",
    "FinishSends",
    "Keep",
    "RebuildDerived",
    "RefreshDispatcher",
    "Register",
    "ReleaseMemory",
    "RestoreGroup",
    "RestoreMemory",
    "ResumeGroup",
    "SleepPlan",
    "SuspendGroup",
    "Synchronize",
    "Unregister",
    "Worker",
    "plan_recapture",
    "plan_sleep",
    "plan_wake",
]
