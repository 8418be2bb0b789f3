"""Plans for serving mixture-of-experts models: frozen values in, frozen plans out.

Nothing here touches a tensor, file, clock or socket. `eeexec` applies the plans.
"""

from eeplan.errors import PlanError

__all__ = ["PlanError"]
