"""What one request's KV transfer costs between a prefill and a decode server."""

import functools
from collections import defaultdict

import attrs

from eeplan import kv
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import CacheGroup, Model
from eeplan.views import format_bytes

_MAX_RANK_PAIRS = 2**16
_MAX_SHARE_PAIRS = 2**10


@attrs.frozen
class Cost:
    """One request of `tokens` tokens, from the server at `prefill` to one instance of that at `decode`.

    `seconds` is what the busier of the two busiest ranks needs on a link of its own. `descriptors` counts byte
    ranges if no two blocks are adjacent. A prefix hit on a side is a multiple of its `hit_tokens`.
    """

    prefill: str
    decode: str
    tokens: int
    total_bytes: int
    descriptors: int
    busiest_sender: int
    sender_bytes: int
    busiest_receiver: int
    receiver_bytes: int
    link_gbps: float
    seconds: float
    prefill_hit_tokens: int
    decode_hit_tokens: int

    def __str__(self) -> str:
        return (
            f"a request of {self.tokens:,} tokens, {self.prefill} -> {self.decode}\n"
            f"  moves          {format_bytes(self.total_bytes)} in {self.descriptors:,} descriptors\n"
            f"  busiest ranks  prefill {self.busiest_sender} sends {format_bytes(self.sender_bytes)}, "
            f"decode {self.busiest_receiver} receives {format_bytes(self.receiver_bytes)}\n"
            f"  transfer time  {self.seconds * 1000:,.1f} ms at {self.link_gbps:g} Gbit/s a rank\n"
            f"  prefix hits    in units of {self.prefill_hit_tokens} tokens on prefill, "
            f"{self.decode_hit_tokens} on decode"
        )


def _memory(model: Model, layout: Layout, rank: int, blocks: int) -> kv.Memory:
    """vLLM keeps K and V in one cell, and for transfers a block's heads apart. The others keep K and V apart."""
    memory = kv.Memory.dense(model, layout, rank, blocks)
    if layout.convention != "vllm":
        return memory
    first = memory.buffers[0]
    cell = model.groups[0].cell_bytes
    head = first.block_size * cell
    return kv.Memory(
        [attrs.evolve(first, size=cell, token_stride=cell, head_stride=head, block_stride=first.heads * head)]
    )


def _descriptors(group: CacheGroup, layouts: tuple[Layout, ...], request: range) -> int:
    """For one layer. Decode ranks whose tokens and heads meet prefill's alike need as many, so one stands for all."""
    model = Model(1, [attrs.evolve(group, layers=[0], follows=None)])
    sides = [attrs.evolve(layout, pp=1, layer_split=None) for layout in layouts]
    sources, targets = (side.shards(model)[group.name] for side in sides)
    alike = defaultdict(list)
    for rank, (_, heads, share) in enumerate(targets):
        alike[share, heads.start % len(sources[0].heads)].append(rank)
    table = range(0, 2 * len(request), 2)
    transfer = kv.plan_routes(model, *sides).bind(request, table, table)
    memory = functools.cache(lambda side, rank: _memory(model, sides[side], rank, table.stop))
    return sum(
        len(ranks) * kv.count_descriptors(leg, memory(0, leg.src), memory(1, leg.dst))
        for ranks in alike.values()
        for leg in transfer.receives(ranks[0])
    )


def cost(p: Server, d: Server, tokens: int, link_gbps: float) -> Cost:
    model = p.model
    request = range(tokens)
    prefill = p.paged_layout()
    decode = d.paged_layout()
    layouts = (prefill, decode)
    if prefill.ranks * decode.ranks > _MAX_RANK_PAIRS or prefill._ways * decode._ways > _MAX_SHARE_PAIRS:
        raise PlanError("the two sides have too many ranks for a quick estimate", "use `eeplan transfer`")
    outside_dcp = any(layout.convention == "sglang" and layout.dcp > 1 for layout in layouts)
    draft = bool(model.draft_layers) and p.speculates and d.speculates and not outside_dcp
    routes = kv.plan_routes(model, prefill, decode, draft=draft)
    sent = [0] * prefill.ranks
    received = [0] * decode.ranks
    for rank in range(decode.ranks):
        for sender, size in routes.senders_to(rank, request).items():
            sent[sender] += size
            received[rank] += size
    layers = model._layer_count(draft=draft)
    descriptors = 0
    for group in model.groups:
        moving = [layer for layer in group.layers if layer < layers]
        descriptors += _descriptors(group, layouts, request) * len(moving)
    return Cost(
        prefill=p.where,
        decode=d.where,
        tokens=tokens,
        total_bytes=sum(sent),
        descriptors=descriptors,
        busiest_sender=sent.index(max(sent)),
        sender_bytes=max(sent),
        busiest_receiver=received.index(max(received)),
        receiver_bytes=max(received),
        link_gbps=link_gbps,
        seconds=max(*sent, *received) * 8 / (link_gbps * 1e9),
        prefill_hit_tokens=p.block_size * prefill._ways,
        decode_hit_tokens=d.block_size * decode._ways,
    )
