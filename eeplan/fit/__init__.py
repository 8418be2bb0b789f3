"""Which layouts hold a model on so many devices, and how much cache each leaves.

    fit = plan_fit(Checkpoint.preset("deepseek-v3"), devices=64, memory_gib=80)

Every way to factor the devices is tried (`_search`). Three parts judge it, and none is repeated here: `weights` gives
what a rank holds, `Layout.cache_bytes` what a request costs it, and `deployment` whether the framework starts and which
connectors take it. So `fit` lists no layout that `eeplan check` refuses. It says nothing of speed.
"""

from eeplan.fit._candidate import Candidate
from eeplan.fit._plan import Fit, plan_fit

__all__ = ["Candidate", "Fit", "plan_fit"]
