"""Where the kernels of each kind of pool put a token's cells."""

import json
import os
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel


class Cache(NamedTuple):
    """`tensor[index(positions)]` is `[position, head, ...]`, for the tokens at `positions`."""

    name: str
    tensor: torch.Tensor
    index: Callable
    reach: Callable = lambda length: length  # how many of its last tokens a request still needs
    ratio: int = 1  # Only the last of each `ratio` tokens has a cell.
    heads: tuple = (0,)  # their numbers on all ranks together
    is_state: bool = False

    def cells(self, token, positions):
        """The bytes that belong at `positions`."""
        size = self.tensor[self.index(positions[:0])].shape[2:].numel() * self.tensor.element_size()
        key = zlib.crc32(f"{self.name} {token}".encode())
        mixed = key + 7919 * positions[:, None, None] + 104_729 * torch.tensor(self.heads)[:, None] + torch.arange(size)
        return (mixed % 65_521 * 40_503 // 256).to(torch.uint8)

    def positions(self, start, stop):
        positions = torch.arange(max(start, 0), stop)
        return positions[-1:] if self.is_state else positions[(positions + 1) % self.ratio == 0]

    def holds(self, token, length):
        positions = self.positions(length - self.reach(length), length)
        found = self._as_integers()[self.index(positions)].flatten(2).clone(memory_format=torch.contiguous_format)
        return torch.equal(found.view(torch.uint8), self.cells(token, positions))

    def write(self, token, start, stop):
        positions = self.positions(start, stop)
        tensor, index = self._as_integers(), self.index(positions)
        tensor[index] = self.cells(token, positions).view(tensor.dtype).view(tensor[index].shape)

    def _as_integers(self):
        return self.tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.tensor.itemsize])


def my_heads(total):
    parallel = get_parallel()
    first = parallel.attn_tp_rank * total // parallel.attn_tp_size
    return tuple(range(first, first + max(1, total // parallel.attn_tp_size)))


def by_page(pages, per_page, size, slot):
    """(tensor, index) for a page that starts with `per_page` cells of `size` bytes."""
    tensor = pages.view(torch.uint8)[:, : per_page * size].unflatten(1, (per_page, 1, size))
    return tensor, lambda positions: (slot(positions) // per_page, slot(positions) % per_page)


def attention(config, pool, layers, slot, **options):
    """`layers` maps the model's number of a layer to the pool's."""
    for layer, number in layers.items():
        if hasattr(pool, "index_key_cache"):
            yield from indexer(pool, layer, number, slot)
        if hasattr(pool, "kv_lora_rank"):
            yield Cache(f"latent {layer}", pool.kv_buffer[number], slot, **options)
            if pool.kv_scale_buffer is not None:
                yield Cache(f"scale {layer}", pool.kv_scale_buffer[number].unsqueeze(1), slot, **options)
            continue
        total = getattr(config, "swa_num_key_value_heads", None) if options else None
        heads = my_heads(total or config.num_key_value_heads)
        for name in ("k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"):
            if getattr(pool, name) is None:
                continue
            tensor, index = getattr(pool, name)[number], slot
            if tensor.dim() == 2:
                tensor = tensor.unflatten(1, (len(heads), -1))
            if tensor.dim() == 5:  # MXFP8's scales, in pages of 128
                tensor = tensor.permute(0, 3, 2, 1, 4)
                index = lambda at: (slot(at) // 128, slot(at) % 128 // 32, slot(at) % 32)  # noqa: E731
            yield Cache(f"{name} {layer}", tensor, index, heads=heads, **options)


def indexer(pool, layer, number, slot):
    if not pool.skip_topk_layers[number]:
        ratio = pool.index_kpool
        pages = by_page(pool.index_key_cache.buffer[number], 64, 132, lambda at: slot(at) // ratio)
        yield Cache(f"indexer {layer}", *pages, ratio=ratio)


def indexer_tails(pool, layers, row):
    for layer, number in layers.items() if getattr(pool, "kpool_use_compress", False) else ():
        for name in ("_compress_tail_k", "_compress_tail_score"):
            ring = getattr(pool, name)[number][row].unsqueeze(1)
            size = len(ring)
            yield Cache(f"{name} {layer}", ring, lambda at, size=size: at % size, lambda n: n % pool.index_kpool)


def qwen_indexer(pool, layers, slot, row):
    ratio, size = pool.qsa_compress_ratio, pool.qsa_ring_size
    in_ring = (lambda at: row * size + at % size, lambda length: length % ratio)
    for layer, number in layers.items():
        keys = pool.qsa_compressed_k_buffer_pool[number]
        yield Cache(f"pooled key {layer}", keys, lambda at: slot(at) // ratio, ratio=ratio)
        yield Cache(f"open keys {layer}", pool.qsa_key_state_buffer_pool[number], *in_ring)
    if layers:
        yield Cache("open positions", pool.qsa_rope_position_buffer.unsqueeze(1), *in_ring)


def deepseek_v4(pool, layers, slot, row):
    def window_slot(at):
        return pool.translate_loc_from_full_to_swa(slot(at))

    def compressor(name, states):
        rows = states.kv_score_buffer.kv_score.unsqueeze(1)
        if states.ratio == 4:
            index = lambda at: states.translate_from_swa_loc_to_state_loc(window_slot(at))  # noqa: E731
            return Cache(name, rows, index, lambda length: 4 + length % 4)
        return Cache(name, rows, lambda at: states.translate_from_req_position_to_state_loc(row, at), lambda n: n % 128)

    for layer, number in layers.items():
        pages = by_page(pool.swa_kv_pool.kv_buffer[number], 256, 584, window_slot)
        yield Cache(f"window {layer}", *pages, lambda _: 127)
        ratio, number, compressed = pool.layer_mapping[layer]
        cell = lambda at, ratio=ratio: slot(at) // ratio  # noqa: E731
        if ratio:
            pages = by_page(compressed.kv_buffer[number], 256 // ratio, 584, cell)
            yield Cache(f"compressed {layer}", *pages, ratio=ratio)
            yield compressor(f"compressor {layer}", pool.get_attention_compress_states(layer))
        if ratio == 4:
            pages = by_page(pool.c4_indexer_kv_pool.index_k_with_scale_buffer[number], 64, 132, cell)
            yield Cache(f"indexer {layer}", *pages, ratio=4)
            yield compressor(f"indexer's compressor {layer}", pool.get_indexer_compress_states(layer))


def states(requests, row):
    projections = json.loads(os.environ["TOY_CONV"])
    slot = int(requests.req_index_to_mamba_index_mapping[row])
    pool = requests.mamba_pool

    def state(name, tensor, heads=(0,)):
        return Cache(name, tensor, lambda at: torch.full_like(at, slot), heads=heads, is_state=True)

    for number, layer in enumerate(pool.mamba_layer_ids):
        temporal = pool.mamba_cache.temporal[number]
        if temporal.numel():
            yield state(f"temporal {layer}", temporal, my_heads(temporal.shape[1] * get_parallel().attn_tp_size))
        for nth, conv in enumerate(pool.mamba_cache.conv):
            if not projections:
                yield state(f"conv {nth} {layer}", conv[number].unsqueeze(1), (get_parallel().attn_tp_rank,))
                continue
            channels = tuple(
                10_000 * run + head * size + channel
                for run, (heads, size) in enumerate(projections)
                for head in my_heads(heads)
                for channel in range(size)
            )
            yield state(f"conv {layer}", conv[number].transpose(1, 1 + pool.conv_slice_axis), channels)
    for layer, number in requests.short_conv_pool.layer_map.items():
        yield state(f"n-gram conv {layer}", requests.short_conv_pool.conv_state[number].unsqueeze(1))
        yield state("n-gram tokens", requests.ngram_pool.context.unsqueeze(1))


def caches(runner, stage, row):
    """Those of the request in `row`, in the layers of `stage`."""
    config = runner.model_config.hf_text_config
    pool, requests = runner.token_to_kv_pool, runner.req_to_token_pool
    layers = {layer: number for number, layer in enumerate(stage)}

    def slot(at):
        return requests.req_to_token[row, at].long()

    if hasattr(pool, "compression_ratios"):
        yield from deepseek_v4(pool, layers, slot, row)
    elif hasattr(pool, "layers_mapping"):
        full, window = ({n: at for n, (at, it) in pool.layers_mapping.items() if it == way} for way in (0, 1))
        yield from attention(config, pool.full_kv_pool, full, slot)
        window_slot = lambda at: pool.translate_loc_from_full_to_swa(slot(at)).long()  # noqa: E731
        reach = lambda _: runner.sliding_window_size  # noqa: E731
        yield from attention(config, pool.swa_kv_pool, window, window_slot, reach=reach)
    elif hasattr(pool, "full_attention_layer_id_mapping"):
        layers = pool.full_attention_layer_id_mapping
        yield from attention(config, pool.full_kv_pool, layers, slot)
        yield from indexer_tails(pool.full_kv_pool, layers, row)
        if hasattr(pool, "qsa_ring_size"):
            yield from qwen_indexer(pool, layers, slot, row)
    elif hasattr(pool, "main_pool"):
        yield from attention(config, pool.main_pool, layers, slot)
        for layer in pool.sparse_layer_id_mapping:
            yield Cache(f"indexer {layer}", pool.get_index_k_buffer(layer), slot)
    else:
        yield from attention(config, pool, layers, slot)
    if requests.mamba_pool is not None:
        yield from states(requests, row)
