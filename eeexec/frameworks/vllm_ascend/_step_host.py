"""vllm-ascend's `ascend_forward_context` module, the host of the step drop-ins, and which interface it has.

0.23 selects by device type (`_step_config`), and 0.35 by hardware profile (`_step_profile`).
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from eeexec.frameworks._interface import need, reading, unknown
from eeplan import step

HOST = "vllm_ascend.ascend_forward_context"

# All that the layers of either release can read from the forward context.
_EXTRAS = {
    "capturing",
    "draft_moe_comm_types",
    "draft_moe_quant_type",
    "eplb_heat_collection_status",
    "flash_comm_v1_enabled",
    "flashcomm_v2_enabled",
    "in_profile_run",
    "is_decode_only_node",
    "is_draft_model",
    "is_draft_model_prefill",
    "layer_idx",
    "max_tokens_across_dp",
    "max_tokens_across_pcp",
    "mc2_mask",
    "mmrs_fusion",
    "model_instance",
    "moe_comm_method",
    "moe_comm_type",
    "num_accept_tokens",
    "num_tokens",
    "num_tokens_across_dp",
    "pad_size",
    "padded_length",
    "padded_num_tokens",
    "prefetch_mlp_down_proj",
    "prefetch_mlp_gate_up_proj",
    "sinks",
    "use_mega_moe",
}


def module(name: str = HOST) -> Any:
    return sys.modules.get(name) or need("vllm-ascend", name)


def has_profiles(host: Any) -> bool:
    return "get_current_hardware_profile" in vars(host)


def their_comm(host: Any, comm: step.MoEComm | None) -> Any:
    return None if comm is None else getattr(host.MoECommType, comm._name_)


@reading("vllm-ascend")
def check_vocabulary(host: Any) -> None:
    """Refuses a collective that we would never select, and an attribute that we would never set."""
    if new := host.MoECommType.__members__.keys() ^ step.MoEComm.__members__.keys():
        raise unknown("vllm-ascend", f"its MoECommType differs in {', '.join(sorted(new))}")
    if new := set(host._ExtraForwardContextProxy.extra_attrs) - _EXTRAS:
        raise unknown("vllm-ascend", f"its forward context also has {', '.join(sorted(new))}")


@reading("vllm-ascend")
def check_arguments(owner: Any, ours: Callable[..., Any]) -> None:
    """Refuses a function of `owner`'s whose arguments are not the first of its namesake `ours`."""
    theirs = list(inspect.signature(getattr(owner, ours.__name__)).parameters)
    if theirs != list(inspect.signature(ours).parameters)[: len(theirs)]:
        raise unknown("vllm-ascend", f"{ours.__name__} takes {', '.join(theirs)}")
