"""The part `experts`: our placement as vllm-ascend's EPLB policy, whichever policy is configured.

0.35 builds on vLLM's EPLB. 0.23 has an EPLB of its own.
"""

from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import need
from eeexec.frameworks._plugin import Patch, _exists, replace_everywhere

_ASCEND = "vllm-ascend"


def _replace_factory_function(factory: ModuleType) -> None:
    from eeexec.frameworks import _placing
    from eeexec.frameworks.vllm.eplb import fitting_policy
    from eeexec.frameworks.vllm_ascend._window_policy import PREPARED, WindowPolicy

    need(_ASCEND, f"{factory.__name__}:create_eplb_policy", "policy")
    need(_ASCEND, PREPARED, "values", "sample_counts")
    fitting_policy()  # vLLM calls the policy too, and this refuses an interface of its that we do not know.
    _placing.limits()

    def create_eplb_policy(policy: str, *args: Any, **kwargs: Any) -> WindowPolicy:
        return WindowPolicy(keeps_groups=policy != "stair")  # As the policy that it replaces.

    replace_everywhere(factory, "create_eplb_policy", create_eplb_policy)


def _replace_factory_method(factory: ModuleType) -> None:
    from eeexec.frameworks import _placing
    from eeexec.frameworks.vllm_ascend._table_policy import TablePolicy

    need(_ASCEND, f"{factory.__name__}:PolicyFactory.generate_policy", "policy_type")
    need(_ASCEND, f"{factory.__name__}:EplbPolicy.rebalance_experts", "current_expert_table", "expert_workload")
    _placing.limits()
    factory.PolicyFactory.generate_policy = staticmethod(lambda policy_type: TablePolicy())


_ON_VLLMS_EPLB = Patch(
    "vllm_ascend.distributed.eplb.policy.factory", "vllm-ascend's create_eplb_policy", _replace_factory_function
)
_ON_ITS_OWN_EPLB = Patch(
    "vllm_ascend.eplb.core.policy.policy_factory",
    "vllm-ascend's PolicyFactory.generate_policy",
    _replace_factory_method,
)

# With neither module, the plugin refuses the part and names the newer one.
PATCHES = tuple(patch for patch in (_ON_VLLMS_EPLB, _ON_ITS_OWN_EPLB) if _exists(patch.module)) or (_ON_VLLMS_EPLB,)
