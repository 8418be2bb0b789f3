"""What SGLang's pools hold, by their exact class. A subclass has another format, and a misread one gives garbage.

Where a page has an inner order of its own, such as scales after keys or a swizzle, it is one cell that stands for all
its tokens. It then moves whole, as in SGLang's own back ends, and both sides need the same page size.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeplan.kv.rooms._pair import PAGES
from eeplan.model._model import Kind

# Tables other than a request's own go by the values of SGLang's `StateType`.
WINDOW = "swa"


class Buffers(NamedTuple):
    """One cache of one layer. `parts` are `[block, position, head, ...]` views, by a name that both sides compare."""

    layer: int
    heads: int  # on all ranks together
    parts: dict[str, torch.Tensor]
    table: str = PAGES
    kind: Kind = "full"
    tokens_per_cell: int = 1
    values_per_element: int = 1  # SGLang's own description of a buffer may count each value as an element.


class PoolSettings(NamedTuple):
    model_config: Any
    tp: int
    page_size: int


Found = Iterator[Buffers]


def refuse(what: str) -> ExecError:
    return ExecError(f"eeplan's KV back end does not support {what}; do without it, or take kv out of EEPLAN")


def read_pool(server: PoolSettings, pool: Any, layers: Sequence[int] | None = None, table: str = PAGES) -> Found:
    """`layers` are the model's numbers for the pool's own, and `table` names the one that leads to its pages."""
    module, reader = _READERS.get(type(pool).__name__, ("", None))
    if reader is None or type(pool) is not need("sglang", f"sglang.srt.mem_cache.{module}:{type(pool).__name__}"):
        raise refuse(f"a cache in a {type(pool).__name__}")
    if layers is None:  # A pool that wraps others may have no such list. Its reader finds their layers.
        layers = getattr(pool, "model_layer_ids", ())
    return reader(server, pool, layers, table)


def _pages(pool: Any) -> int:
    return int(pool.size // pool.page_size + 1)  # Page 0 is padding. Rows past these may have no memory behind them.


def _paged(pool: Any, slots: torch.Tensor) -> torch.Tensor:
    """A `[slot, head, size]` tensor, page by page."""
    return torch.unflatten(slots[: _pages(pool) * pool.page_size], 0, (_pages(pool), pool.page_size))


def as_cells(rows: torch.Tensor, rows_per_cell: int = 1) -> torch.Tensor:
    """Each run of rows as a block that is one cell, of one head."""
    cells = len(rows) // rows_per_cell
    return rows[: cells * rows_per_cell].view(cells, 1, 1, -1)


def _total_heads(server: PoolSettings, local: int, table: str) -> int:
    config = server.model_config
    total = config.get_swa_num_kv_heads(1) if table == WINDOW else config.get_total_num_kv_heads()
    if max(1, total // server.tp) == local:
        return int(total)
    return local * server.tp  # No rank is taken for a replica, so both sides need the same tp.


def _keys_and_values(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    if pool.kv_cache_layout != "nhd":
        raise refuse(f"the cache layout {pool.kv_cache_layout}")
    for index, layer in enumerate(layers):
        parts = {"key": _paged(pool, pool.k_buffer[index]), "value": _paged(pool, pool.v_buffer[index])}
        local_heads = parts["key"].shape[2]
        heads = _total_heads(server, local_heads, table)
        page_scales = {}
        for name, scales, is_by_page in _scales(pool, index):
            if is_by_page:
                page_scales[name] = scales.unsqueeze(1)
            else:
                parts[name] = _paged(pool, scales.view(len(scales), local_heads, -1))
        yield Buffers(layer, heads, parts, table)
        if page_scales:
            yield Buffers(layer, heads, page_scales, table, tokens_per_cell=server.page_size)


def _scales(pool: Any, index: int) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """A layer's block scales, and whether they are `[page, head, ...]` in a kernel's own order, and not by slot."""
    for name in ("k_scale_buffer", "v_scale_buffer", "native_k_scale_buffer", "native_v_scale_buffer"):
        if (by_layer := getattr(pool, name, None)) is not None:
            recipe = type(pool.quant_method).__name__  # Several have scales of one size.
            is_by_page = name.startswith("native") or getattr(pool, "mxfp8_sf_interleaved", False)
            yield f"{name} of {recipe}", by_layer[index], is_by_page


def _latent(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    for index, layer in enumerate(layers):
        if len(slots := pool.kv_buffer[index]):  # It has none if the layer reads another's.
            parts = {"latent": _paged(pool, slots)}
            if pool.kv_scale_buffer is not None:
                parts["scale"] = _paged(pool, pool.kv_scale_buffer[index].unsqueeze(1))
            yield Buffers(layer, 1, parts, table, values_per_element=pool.kv_cache_dim // slots.shape[-1])


def _sparse_latent(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    """MLA with DeepSeek's indexer. One that pools its keys has a ring for each request too."""
    if pool.index_k_fp4:
        raise refuse("the FP4 indexer of ROCm")
    yield from _latent(server, pool, layers, table)
    name = f"{_platform()} indexer page"
    for index, layer in enumerate(layers):
        if len(pages := pool.index_k_with_scale_buffer[index]):  # It has none if the layer reuses another's choice.
            yield Buffers(layer, 1, {name: as_cells(pages[: _pages(pool)])}, table, tokens_per_cell=server.page_size)
            if pool.kpool_use_compress:
                rings = {"keys": pool._compress_tail_k[index], "gates": pool._compress_tail_score[index]}
                yield Buffers(layer, 1, {n: as_cells(ring) for n, ring in rings.items()}, "dsa_tail", "state")


def _platform() -> str:
    return "ROCm" if torch.version.hip else "CUDA"  # ROCm's kernels shuffle their pages.


def _windows(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    for inner, is_window in ((pool.full_kv_pool, False), (pool.swa_kv_pool, True)):
        members = [layer for layer, (_, in_window) in pool.layers_mapping.items() if in_window == is_window]
        members.sort(key=pool.layers_mapping.get)
        yield from read_pool(server, inner, members, WINDOW if is_window else table)


def _beside_states(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    """The attention layers of a hybrid model. Its states are in a pool of their own."""
    return read_pool(server, pool.full_kv_pool, list(pool.full_attention_layer_id_mapping), table)


def _qwen_sparse(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    yield from _beside_states(server, pool, layers, table)
    ratio = pool.qsa_compress_ratio
    positions = as_cells(pool.qsa_rope_position_buffer, pool.qsa_ring_size)  # A stage has one for all its layers.
    for index, layer in enumerate(pool.full_attention_layer_id_mapping):
        keys = pool.qsa_compressed_k_buffer_pool[index]
        pages = len(keys) // pool.qsa_compressed_page_size
        keys = keys[: pages * pool.qsa_compressed_page_size].view(pages, pool.qsa_compressed_page_size, 1, -1)
        yield Buffers(layer, 1, {"pooled key": keys}, table, tokens_per_cell=ratio)
        ring = {"keys": as_cells(pool.qsa_key_state_buffer_pool[index], pool.qsa_ring_size), "positions": positions}
        yield Buffers(layer, 1, ring, "qsa_pending", "state")


def _minimax_sparse(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    if pool.dense_pool is not None or pool.index_kv_pool is not None:
        raise refuse("a MiniMax indexer that keeps values, or its dense layers apart")
    yield from read_pool(server, pool.main_pool, table=table)
    for layer, index in pool.index_k_layer_id_mapping.items():
        indexer = pool.index_k_pool
        if type(indexer) is not need("sglang", "sglang.srt.mem_cache.memory_pool:MHATokenToKOnlyPool"):
            raise refuse(f"a cache in a {type(indexer).__name__}")
        yield Buffers(layer, 1, {f"{_platform()} indexer key": _paged(indexer, indexer.k_buffer[index])}, table)


def _deepseek_v4(server: PoolSettings, pool: Any, layers: Sequence[int], table: str) -> Found:
    def whole_pages(layer: int, inner: Any, pages: torch.Tensor, where: str, rows: int = 1) -> Buffers:
        name = f"{_platform()} {type(inner).__name__} page of {inner.page_size} {getattr(inner, 'kv_layout', 'keys')}"
        return Buffers(layer, 1, {name: as_cells(pages, rows)}, where, tokens_per_cell=server.page_size)

    window = pool.swa_kv_pool
    if window is None or pool.swa_page_size != server.page_size or not set(pool.compression_ratios) <= {0, 4, 128}:
        raise refuse("DeepSeek-V4.1, or a DeepSeek-V4 whose window is a ring for each request")
    for index, layer in enumerate(pool.stage_layer_ids):
        yield whole_pages(layer, window, window.kv_buffer[index], WINDOW, pool.swa_page_size // window.page_size)
        ratio, number, compressed, *_ = pool.layer_mapping[layer]
        if not ratio:
            continue
        yield whole_pages(layer, compressed, compressed.kv_buffer[number], table)
        if indexer := pool.index_pools.get(ratio):
            if indexer.index_k_with_scale_buffer is None:
                raise refuse("the FP4 indexer of ROCm")
            yield whole_pages(layer, indexer, indexer.index_k_with_scale_buffer[number], table)
        for states in (pool.compress_state_pools[layer], pool.indexer_compress_state_pools[layer]):
            if states is not None:
                yield _compressor(server, layer, states)


def _compressor(server: PoolSettings, layer: int, states: Any) -> Buffers:
    """The last inputs of a compressor: a ring for each request, or one beside each page of the window."""
    rows = states.kv_score_buffer.kv_score
    if states.request_scoped:
        rows_per_request = 1 if states.online else states.ratio
        return Buffers(layer, 1, {"inputs": as_cells(rows, rows_per_request)}, "c128_state", "state")
    return Buffers(layer, 1, {"inputs": as_cells(rows, states.ring_size)}, WINDOW, tokens_per_cell=server.page_size)


_Reader = Callable[[PoolSettings, Any, Sequence[int], str], Found]
# By class name: its module in `mem_cache`, and its reader.
_READERS: dict[str, tuple[str, _Reader | None]] = {
    "MHATokenToKVPool": ("memory_pool", _keys_and_values),
    "MHATokenToKVPoolMXFP8": ("memory_pool", _keys_and_values),
    "MLATokenToKVPool": ("memory_pool", _latent),
    "MLATokenToKVPoolFP4": ("memory_pool", _latent),
    "DSATokenToKVPool": ("memory_pool", _sparse_latent),
    "SWAKVPool": ("swa_memory_pool", _windows),
    "HybridLinearKVPool": ("memory_pool", _beside_states),
    "QSATokenToKVPool": ("qsa_kv_pool", _qwen_sparse),
    "MiniMaxSparseKVPool": ("memory_pool", _minimax_sparse),
    "DeepSeekV4TokenToKVPool": ("deepseek_v4_memory_pool", _deepseek_v4),
}
