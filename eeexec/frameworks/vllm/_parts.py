"""What `EEPLAN` can name in vLLM."""

from eeexec.frameworks._plugin import Parts
from eeexec.frameworks.vllm import _elastic_part, _experts_part, _kv_part

PARTS: Parts = {"kv": _kv_part.PATCHES, "experts": _experts_part.PATCHES, "elastic": _elastic_part.PATCHES}
