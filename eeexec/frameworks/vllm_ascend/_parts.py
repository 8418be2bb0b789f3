"""What `EEPLAN` can name in vllm-ascend. Its KV connector is vLLM's kind, so that part is vLLM's."""

from eeexec.frameworks._plugin import Parts
from eeexec.frameworks.vllm import _parts as vllm
from eeexec.frameworks.vllm_ascend import _experts_part, _sleep_part, _step_part

PARTS: Parts = {
    "kv": vllm.PARTS["kv"],
    "experts": _experts_part.PATCHES,
    "step": _step_part.PATCHES,
    "sleep": _sleep_part.PATCHES,
}
