"""The part `experts`: our placement as the EPLB policy that vLLM calls "default"."""

from types import ModuleType

from eeexec.frameworks._plugin import Patch


def _register(policies: ModuleType) -> None:
    from eeexec.frameworks.vllm.eplb import register

    register()


def _pass_window(state: ModuleType) -> None:
    from eeexec.frameworks.vllm import _load_window

    _load_window.install(state)


PATCHES = (
    Patch("vllm.distributed.eplb.policy", "vLLM's default EPLB policy", _register),
    Patch("vllm.distributed.eplb.eplb_state", "the summed loads that vLLM gives its policy", _pass_window),
)
