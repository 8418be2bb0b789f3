"""The part `step`: our MoE comm selection and forward context in the place of vllm-ascend's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import need
from eeexec.frameworks._plugin import Patch, replace_everywhere


def _replace_selection(host: ModuleType) -> None:
    from eeexec.frameworks.vllm_ascend import _step_config, _step_host, _step_profile, forward_context

    replacements: list[Callable[..., Any]] = [
        forward_context.select_moe_comm_method,
        forward_context.set_mc2_tokens_capacity,
        forward_context.set_mc2_mask,
    ]
    _step_host.check_vocabulary(host)
    if _step_host.has_profiles(host):
        _step_profile.check_limits(host)
        replacements.append(forward_context.select_draft_moe_comm_routes)
    else:
        _step_config.device_of(host)
        replacements.append(forward_context.set_ascend_forward_context)
    for ours in replacements:
        _step_host.check_arguments(host, ours)
    for ours in replacements:
        replace_everywhere(host, ours.__name__, ours)


def _replace_platform_hook(platform: ModuleType) -> None:
    """This must not import the host: vLLM loads its platform while its own config module is half imported."""
    from eeexec.frameworks.vllm_ascend import _step_host, forward_context

    npu = need("vllm-ascend", f"{platform.__name__}:NPUPlatform")
    _step_host.check_arguments(npu, forward_context.set_additional_forward_context)
    npu.set_additional_forward_context = staticmethod(forward_context.set_additional_forward_context)


PATCHES: tuple[Patch, ...] = (
    Patch(
        "vllm_ascend.ascend_forward_context", "vllm-ascend's MoE comm selection, capacity and mask", _replace_selection
    ),
    Patch("vllm_ascend.platform", "NPUPlatform.set_additional_forward_context", _replace_platform_hook),
)
