"""What SGLang's pool of recurrent states holds, head by head where the order of its channels is known."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from eeexec.frameworks._interface import need
from eeexec.frameworks.sglang._kv._pools import Buffers, Found, PoolSettings, as_cells, refuse
from eeexec.kv import split_conv

_MAMBA = "mamba"
_SHARED_BY_LAYERS = "ple_ngram"  # Qwen4's last token ids, which its n-gram layers all read


class _ChannelRun(NamedTuple):
    heads: int  # on all ranks together
    head_size: int  # in channels


def read_states(server: PoolSettings, pool: Any) -> Found:
    if type(pool) is not need("sglang", "sglang.srt.mem_cache.memory_pool:MambaPool"):
        raise refuse(f"states in a {type(pool).__name__}")
    by_layer: dict[int, list[tuple[str, torch.Tensor, int | None]]] = defaultdict(list)
    shared = []
    for field, slots, sharded_axis, layer in pool._iter_transfer_state_entries():
        if field == _SHARED_BY_LAYERS:
            shared.append(slots)
        else:
            by_layer[layer].append((field, slots, sharded_axis))
    for layer, states in by_layer.items():
        for field, slots, sharded_axis in states:
            name = f"{field} {tuple(slots.shape[1:])}"
            if sharded_axis is None:
                ids = {f"token ids {n}": as_cells(each) for n, each in enumerate(shared)}
                yield Buffers(layer, 1, {name: as_cells(slots)} | ids, _MAMBA, "state")
            elif field == "temporal":
                yield Buffers(layer, slots.shape[1] * server.tp, {field: slots.unsqueeze(1)}, _MAMBA, "state")
            elif field == "conv" and (projections := _projections(server, pool)):
                yield from _conv(server, layer, slots.transpose(1, 1 + sharded_axis), projections)
            else:  # Each rank's state is one opaque head, so both sides need the same tp.
                yield Buffers(layer, server.tp, {name: slots[:, None, None]}, _MAMBA, "state")


def _projections(server: PoolSettings, pool: Any) -> list[_ChannelRun]:
    """The runs of a convolution's channels, each of which is sharded by itself. Empty if they are not known."""
    convs = pool.mamba_cache.conv  # Each is [layer, slot, ...], like the temporal state.
    if len(convs) != 1 or convs[0].dim() != 4:
        return []
    channels = convs[0].shape[2 + pool.conv_slice_axis]
    local_heads, head_size, state_size = pool.mamba_cache.temporal.shape[2:]
    text = server.model_config.hf_text_config
    groups = getattr(text, "mamba_n_groups", None) or getattr(text, "n_groups", None)
    x = _ChannelRun(local_heads * server.tp, head_size)
    if pool.conv_shard_groups is not None:  # a delta net: query, key and value
        projections = [_ChannelRun(size, 1) for size in pool.conv_shard_groups]
    elif hasattr(text, "conv_L_cache"):  # LFM
        projections = [_ChannelRun(text.hidden_size, 1)]
    elif groups and channels > local_heads * head_size:  # Mamba 2: x, B and C
        projections = [x, _ChannelRun(groups, state_size), _ChannelRun(groups, state_size)]
    else:  # Mamba 1, if it fits
        projections = [x]
    shard_evenly = all(heads % server.tp == 0 or server.tp % heads == 0 for heads, _ in projections)
    fill_it = sum(max(1, heads // server.tp) * size for heads, size in projections) == channels
    return projections if shard_evenly and fill_it else []


def _conv(server: PoolSettings, layer: int, conv: torch.Tensor, projections: list[_ChannelRun]) -> Found:
    """`conv` is `[slot, channel, past]`, stored either way round."""
    local_heads = [max(1, heads // server.tp) for heads, _ in projections]
    channels = [local * size for local, (_, size) in zip(local_heads, projections, strict=True)]
    order = "past first" if conv.stride(1) < conv.stride(2) else "channels first"
    for number, view in enumerate(split_conv(conv, channels, local_heads)):
        yield Buffers(layer, projections[number].heads, {f"conv {number}, {order}": view}, _MAMBA, "state")
