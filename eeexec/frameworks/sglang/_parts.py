"""What each name in `EEPLAN` replaces in SGLang. Every process imports this, so the adapters load only when applied."""

from types import ModuleType

from eeexec.frameworks._plugin import Parts, Patch
from eeexec.frameworks.sglang import _step_part
from eeexec.frameworks.sglang._kv._install import install_decode, install_prefill


def _install_placement(module: ModuleType) -> None:
    from eeexec.frameworks.sglang import _eplb

    _eplb.install(module)


PARTS: Parts = {
    "kv": (
        Patch("sglang.srt.disaggregation.prefill", "prefill's KV transfer back end", install_prefill),
        Patch("sglang.srt.disaggregation.decode", "decode's KV transfer back end", install_decode),
    ),
    # SGLang imports its algorithms only at the first rebalance, which is too late to find that they do not fit.
    "experts": (Patch("sglang.srt.eplb.expert_location", "eplb_algorithms.rebalance_experts", _install_placement),),
    "step": _step_part.PATCHES,
}
