"""Reads a Hugging Face `config.json` into a `Model`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from eeplan._values import brief, whole
from eeplan.errors import PlanError
from eeplan.model._config import MissingKey, TextConfig, Unmodelled
from eeplan.model._families import READERS, REFUSED, usual
from eeplan.model._model import CacheGroup, Model

_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k", "moe_topk",
    "moe_k", "moe_router_topk",
)  # fmt: skip
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers", "decoder_layers")
_FIXED_TOP_K = {"switch_transformers": 1, "nllb-moe": 2}


def read(values: Mapping[str, Any], dtype: str | None, indexer_dtype: str | None) -> Model:
    if not isinstance(values, Mapping):
        raise PlanError(
            f"config={brief(values)} is not a parsed config.json",
            "pass json.load(file) or config.to_dict(), or give the path to eeexec.load_model",
            field="config",
        )
    config = TextConfig(values, dtype, indexer_dtype)
    groups = []
    unmodelled = ""
    try:
        groups = _groups(config)
    except Unmodelled as reason:
        unmodelled = str(reason)
    experts = 0
    top_k = 0
    if config.get("enable_moe_block", "is_moe") is not False:
        experts = _count(config, _EXPERTS)
        top_k = _count(config, _TOP_K) or _FIXED_TOP_K.get(config.family, 0)
    return Model(
        config.depth,
        groups,
        draft_layers=config.drafts,
        query_heads=config.query_heads(default=0),
        experts=experts,
        top_k=top_k,
        unmodelled=unmodelled,
        name=config.name,
    )


def _count(config: TextConfig, keys: tuple[str, ...]) -> int:
    """Some configs repeat a count for each layer, or for each modality."""
    counts = config.get(*keys)
    if not isinstance(counts, list | tuple) or not counts:
        return config.number(*keys, default=0)
    key = next(key for key in keys if config.values.get(key) is counts)
    if len({whole(key, count) for count in counts}) > 1:
        raise PlanError(f"{key}={brief(counts)} differs from layer to layer", "give one count", field=key)
    return int(counts[0])


def _groups(config: TextConfig) -> list[CacheGroup]:
    if config.family in REFUSED:
        raise Unmodelled(REFUSED[config.family])
    if any(config.get(key) for key in _CROSS_ATTENTION):
        raise Unmodelled("cross-attention")
    reader = READERS.get(config.family, usual)
    uneven = [key for key in config.strange_keys() if key.startswith(("compress_", "block_conf"))]
    if uneven and reader is usual:  # Such a config may lack the usual sizes, which is no fault of its own.
        raise Unmodelled(f"a cache shaped by {', '.join(uneven)}")
    try:
        groups = _joined(group for view in config.by_layer() for group in reader(view))
    except MissingKey as error:
        if reader is usual:
            raise
        raise Unmodelled(f"a cache that depends on the missing key {error.field}") from None  # Steps still plan.
    if strange := config.strange_keys():
        raise Unmodelled(f"a cache shaped by {', '.join(strange)}")
    if not groups:
        raise Unmodelled("no cache of its own")
    return list(_numbered(groups))


def _joined(groups: Iterable[CacheGroup]) -> list[CacheGroup]:
    """Groups that differ in nothing but their layers, and share none, become one."""
    joined: list[CacheGroup] = []
    for group in groups:
        for number, earlier in enumerate(joined):
            is_apart = set(earlier.layers).isdisjoint(group.layers)
            if is_apart and attrs.evolve(earlier, layers=group.layers) == group:
                joined[number] = attrs.evolve(earlier, layers=earlier.layers + group.layers)
                break
        else:
            joined.append(group)
    return joined


def _numbered(groups: list[CacheGroup]) -> Iterator[CacheGroup]:
    """The second group named "attention" becomes "attention_2", and uses the first one's table unless given its own."""
    names = {group.name for group in groups}
    seen: Counter[str] = Counter()
    for group in groups:
        seen[group.name] += 1
        follows = group.follows if group.follows in names else None
        if seen[group.name] > 1:
            yield attrs.evolve(group, name=f"{group.name}_{seen[group.name]}", follows=follows or group.name)
        else:
            yield attrs.evolve(group, follows=follows)
