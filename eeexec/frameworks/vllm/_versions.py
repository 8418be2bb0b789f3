"""All that the connector meets differently in vLLM 0.32, 0.33 and 0.35, chosen by looking at the interface."""

from typing import Any, NamedTuple

from eeexec.frameworks._interface import need, unknown
from eeplan.model._model import Kind

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
BASE = f"{CONNECTORS}.v1.base"

SLEEP_HOOKS = ("unregister_kv_caches", "restore_kv_caches")  # since 0.33
NEWER_HOOKS = (*SLEEP_HOOKS, "may_load_async", "supports_transfer_polling", "kv_cache_access")

# Until 0.33 the class of a cache's spec says which tokens it keeps.
_KIND_BY_SPEC: dict[str, Kind] = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowSpec": "sliding",
    "SlidingWindowMLASpec": "sliding",
    "CircularBufferSpec": "ring",
    "MambaSpec": "state",
}
# Since then its manager does, and a windowed MLA cache has the spec of a full one.
_KIND_BY_MANAGER: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "sliding",
    "CircularBufferManager": "ring",
    "MambaManager": "state",
}
_ASCENDS_SPECS = ("FullAttentionSpec", "SlidingWindowSpec", "AscendMLAAttentionSpec", "AscendSFAIndexerCacheSpec")
_SPECS_WITH_MANAGERS = ("AttentionSpec", "MLAAttentionSpec", "MambaSpec", *_ASCENDS_SPECS)


class LayerCache(NamedTuple):
    """One of vLLM's caches: its spec, the module that uses it, and the rule for its blocks."""

    name: str
    spec: Any
    module: Any
    table: int
    kind: Kind
    window: int  # the tokens that a sliding window or a ring keeps
    scratch: int  # the blocks that follow a recurrent state's own
    tokens_per_cell: int


def is_draft(config: Any, name: str) -> bool:
    return bool(getattr(config.compilation_config.static_forward_context[name], "is_draft_layer", False))


def layer_cache(config: Any, table: int, group: Any, name: str) -> LayerCache:
    if hasattr(group, "manager_config"):
        spec = group.kv_cache_specs[name]
        rule = group.manager_config.params
        _known(name, type(spec).__name__, _SPECS_WITH_MANAGERS)
        kind = _KIND_BY_MANAGER[_known(name, group.manager_config.manager_cls.__name__, _KIND_BY_MANAGER)]
    else:
        spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
        rule = spec
        kind = _KIND_BY_SPEC[_known(name, type(spec).__name__, _KIND_BY_SPEC)]
    return LayerCache(
        name=name,
        spec=spec,
        module=config.compilation_config.static_forward_context[name],
        table=table,
        kind=kind,
        window=_window(name, kind, spec, rule),
        scratch=rule.num_speculative_blocks if kind == "state" else 0,
        tokens_per_cell=_tokens_per_cell(name, kind, spec),
    )


def _window(name: str, kind: Kind, spec: Any, rule: Any) -> int:
    if kind == "ring":  # It is one block.
        return int(spec.block_size)
    if kind != "sliding":
        return 0
    if getattr(rule, "bounded_replay", False) or getattr(rule, "rebuilt_by_replay", False):
        raise unknown("vllm", f"{name} has a window that a prefix hit does not restore; use --no-swa-bounded-replay")
    return int(rule.sliding_window - 1 + rule.extra_retained_tokens)


def _tokens_per_cell(name: str, kind: Kind, spec: Any) -> int:
    ratio = 1 if kind == "state" else spec.tokens_per_state
    if ratio == 1:
        return 1
    has_whole_cells = isinstance(ratio, int) and spec.block_size % ratio == 0
    if kind != "full" or not has_whole_cells:
        raise unknown("vllm", f"{name} has {ratio} tokens to a cell, in {kind} blocks of {spec.block_size}")
    return int(ratio)


def _known(layer: str, found: str, known: Any) -> str:
    if found not in known:
        hint = "; try --disable-hybrid-kv-cache-manager" if found.startswith("ChunkedLocalAttention") else ""
        raise unknown("vllm", f"{layer} has a {found}, not one of {', '.join(known)}{hint}")
    return found


def needs_whole_prompt(request: Any) -> bool:
    """Prompt logprobs do, on both sides."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def drop_stale_hashes(request: Any, config: Any, cache_config: Any) -> None:
    """After a prompt was shortened."""
    if hasattr(request, "truncate_block_hashes"):
        request.truncate_block_hashes(cache_config.hash_block_size, config.num_hash_lookahead_tokens)
    else:
        request.block_hashes.clear()
        request.update_block_hashes()


def multi_connector_keeps_handshakes_apart() -> bool:
    return hasattr(need("vllm", f"{CONNECTORS}.v1.multi_connector"), "MultiKVConnectorHandshakeMetadata")
