"""Who holds what, and what must move, worked out for the checker from the fields of a model and a layout alone.

It repeats the rules of `Layout.shards` and `CacheGroup.positions` on purpose, in another form. Never share code
between the two: a fault in shared code would pass its own check.
"""

import math

import numpy as np

from eeplan._values import Ints
from eeplan.layout import Layout, Shard, Share
from eeplan.model import CacheGroup, Model


def moving(group: CacheGroup, tokens: range, request: range) -> Ints:
    """The positions of `group` that move with `tokens`: those that the request's last token looks at."""
    last = request.stop - 1
    if group.kind == "state":
        return np.array([0] if last in tokens else [], np.int64)
    if group.kind == "ring":
        kept = np.array(range(request.stop)[-group.window :], np.int64)
        return kept if last in tokens else kept[:0]
    chunk: Ints = np.arange(tokens.start, tokens.stop)
    if group.tokens_per_cell > 1:  # A cell moves with the token that completes it.
        completing = chunk[(chunk + 1) % group.tokens_per_cell == 0]
        chunk = completing // group.tokens_per_cell
    if group.kind == "sliding":
        chunk = chunk[last - chunk < group.window]
    if group.kind == "chunked":
        chunk = chunk[chunk // group.window == last // group.window]
    return chunk


def holders(model: Model, layout: Layout, group: CacheGroup) -> list[Shard]:
    """What each rank holds of `group`."""
    stage_of = _stage_of_each_layer(model, layout)
    shards = []
    for stage in range(layout.pp):
        layers = tuple(layer for layer in group.layers if stage_of[layer] == stage)
        for pcp_rank in range(layout.pcp):
            for tp_rank in range(layout.tp):
                shards.append(Shard(layers, _heads(layout, group, tp_rank), _share(layout, group, pcp_rank, tp_rank)))
    return shards


def _stage_of_each_layer(model: Model, layout: Layout) -> list[int]:
    counts = list(layout.layer_split or [model.layers // layout.pp] * layout.pp)
    stage = layout.pp - 1 if layout.convention == "sglang" else layout.pp - 2
    while sum(counts) < model.layers:
        counts[stage] += 1
        stage -= 1
    counts[-1] += model.draft_layers
    return [stage for stage, count in enumerate(counts) for _ in range(count)]


def _heads(layout: Layout, group: CacheGroup, tp_rank: int) -> range:
    ranks = layout.tp
    if layout.convention == "sglang" and group.kind not in ("state", "ring"):  # Consecutive ranks hold the same heads.
        ranks //= layout.dcp
        tp_rank //= layout.dcp
    if ranks >= group.heads:
        head = tp_rank // (ranks // group.heads)
        return range(head, head + 1)
    each = group.heads // ranks
    return range(tp_rank * each, (tp_rank + 1) * each)


def _share(layout: Layout, group: CacheGroup, pcp_rank: int, tp_rank: int) -> Share:
    if group.kind == "state":
        return Share(0, 1, 1, 1)
    if isinstance(layout.block_size, int):
        block_size = layout.block_size
    else:
        sizes = dict(layout.block_size)
        block_size = sizes[group.name if group.name in sizes else str(group.follows)]
    if group.kind == "ring":
        return Share(0, 1, block_size, block_size)
    stripe = math.ceil((layout.interleave or block_size) / group.tokens_per_cell)
    block_size = math.ceil(block_size / group.tokens_per_cell)
    if layout.convention == "vllm-ascend":
        return Share(pcp_rank * layout.dcp + tp_rank % layout.dcp, layout.pcp * layout.dcp, stripe, block_size)
    if layout.convention == "vllm":
        return Share((tp_rank * layout.pcp + pcp_rank) % layout.dcp, layout.dcp, stripe, block_size)
    return Share(tp_rank % layout.dcp, layout.dcp, stripe, block_size)
