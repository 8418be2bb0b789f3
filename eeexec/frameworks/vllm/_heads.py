"""How many heads an attention cache has on all ranks together. vLLM's spec gives only a rank's own."""

import re
from typing import Any

from eeexec.frameworks._interface import unknown
from eeexec.frameworks.vllm._versions import LayerCache, is_draft
from eeplan import Model, PlanError

_ATTENTION_GROUPS = ("attention", "sliding", "chunked")


def total_heads(config: Any, cache: LayerCache) -> int:
    spec = cache.spec
    tp = config.parallel_config.tensor_parallel_size
    check_dealing(config, cache)
    if spec.num_kv_heads > 1 or tp == 1:
        return int(spec.num_kv_heads * tp)
    # Some ranks may be replicas. Where that cannot be told none is taken for one, so both sides need the same tp.
    return int(min(tp, spec.max_tp_shards or _configured_heads(config, cache.name) or tp))


def check_dealing(config: Any, cache: LayerCache) -> None:
    """Decode context parallelism must deal out whole cells, and leave a ring whole on every rank."""
    parallel = config.parallel_config
    spec = cache.spec
    if parallel.decode_context_parallel_size == 1:
        return
    if cache.kind == "ring" and spec.dcp_sharded:
        raise unknown("vllm", f"{cache.name} is a ring that decode context parallelism shards")
    if cache.kind != "ring" and not spec.dcp_sharded:
        raise unknown("vllm", f"{cache.name} is left out of decode context parallelism")
    if parallel.cp_kv_cache_interleave_size % cache.tokens_per_cell:
        raise PlanError(
            f"{cache.name} has a cell for every {cache.tokens_per_cell} tokens, which the interleave of "
            f"{parallel.cp_kv_cache_interleave_size} would split among ranks",
            f"use a --cp-kv-cache-interleave-size that is a multiple of {cache.tokens_per_cell}",
        )


def _configured_heads(config: Any, name: str) -> int | None:
    """The KV heads of that layer. vLLM's own count is one for a whole model, whose layers may differ."""
    drafter = getattr(config.speculative_config, "draft_model_config", None) if is_draft(config, name) else None
    model_config = drafter or config.model_config
    to_dict = getattr(model_config.hf_text_config, "to_dict", None) or dict
    try:
        model = Model.from_hf_config(to_dict())
    except PlanError:  # It has no keys that eeplan knows, and so none that set layers apart.
        return int(model_config.get_total_num_kv_heads())
    groups = [group for group in model.groups if group.name.startswith(_ATTENTION_GROUPS)]
    if drafter is None and (number := re.search(r"\.(\d+)\.", name)):
        groups = [group for group in groups if int(number[1]) in group.layers] or groups
    counts = {group.heads for group in groups}
    return counts.pop() if len(counts) == 1 else None
