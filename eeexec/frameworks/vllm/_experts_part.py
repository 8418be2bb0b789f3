"""The part `experts`: our placement as the EPLB policy that vLLM calls "default"."""

from types import ModuleType

from eeexec.frameworks._plugin import Patch


def _register(policies: ModuleType) -> None:
    from eeexec.frameworks.vllm.eplb import register

    register()


PATCHES = (Patch("vllm.distributed.eplb.policy", "vLLM's default EPLB policy", _register),)
