"""Pictures of routes and transfers: for each cache group, who holds what and who sends how much to whom."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from eeplan.kv import Leg, Routes, Transfer
from eeplan.layout import Shard
from eeplan.model import CacheGroup
from eeplan.views import format_bytes, format_ranges
from eeplan.views._panels import Axis, Cell, Grid, Lanes, Row, Span, Tone, bars, key_of
from eeplan.views._shown import draw
from eeplan.views._text import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_GROUPS = 6
_SAMPLE_PROMPT = range(8192)
_ANY_TABLE = range(2**32)


class _Side(NamedTuple):
    """Prefill or decode, in one cache group."""

    name: str
    shards: Sequence[Shard]
    moved: Mapping[int, float]  # bytes, by rank
    carriers: Collection[int]  # the ranks that the followed token passes

    @property
    def ranks(self) -> Axis:
        return Axis(f"{self.name} rank", len(self.shards))

    def bars(self, title: str) -> Lanes:
        sizes = [self.moved.get(rank, 0) for rank in range(len(self.shards))]
        return bars(sizes, Axis("", max(1, *sizes), unit="bytes"), self.ranks, title, "none")


def of_routes(routes: Routes) -> "Figure":
    sample = routes.bind(_SAMPLE_PROMPT, _ANY_TABLE, _ANY_TABLE)
    return _figure(sample, f"A prompt of {len(_SAMPLE_PROMPT):,} tokens", token=None)


def of_transfer(transfer: Transfer, token: int | None) -> "Figure":
    tokens = transfer.tokens
    if not tokens:
        return _figure(transfer, "No tokens", token)
    return _figure(transfer, f"Tokens {tokens[0]:,} to {tokens[-1]:,}", tokens[-1] if token is None else token)


def _figure(transfer: Transfer, what_moves: str, token: int | None) -> "Figure":
    routes = transfer.routes
    token_legs = () if token is None else transfer.legs_of(token)
    groups = [group for group in routes.model.groups if group.layers[0] < _layer_count(routes)]
    drawn = groups[:_MAX_GROUPS]
    links: dict[str, dict[Cell, float]] = defaultdict(dict)
    records: list[dict[str, Any]] = transfer.records()
    for record in records:
        links[record["group"]][record["src"], record["dst"]] = record["bytes"]

    rows = []
    for group in drawn:
        legs = [leg for leg in token_legs if leg.group == group.name]
        rows.append(_group_row(transfer, group, links[group.name], token, legs))
    key: dict[Tone, str] = {"main": "what a rank holds", "muted": "the same, on an idle rank", "soft": "bytes moved"}
    if token is not None:
        key["accent"] = f"token {token:,}"
    spans = [span for row in rows for panel in row.panels if isinstance(panel, Lanes) for span in panel.spans]
    rows.append(Row("", key=key_of(spans, key)))
    if len(groups) > len(drawn):
        rows.append(Row(f"Not drawn: {plural(len(groups) - len(drawn), 'more cache group')}"))
    whole_prompt = range(transfer.request.stop)
    if transfer.tokens and any(_positions(transfer, group) != whole_prompt for group in groups):
        rows.insert(0, _moving_tokens_row(transfer, drawn))

    title = f"KV transfer of {routes.model.name}"
    if routes.draft:
        title += " with draft layers"
    sides = f"Prefill {routes.prefill} \N{RIGHTWARDS ARROW} decode {routes.decode}"
    summary = f"{what_moves}: {format_bytes(transfer.total_bytes)}{_busiest(list(links.values()))}"
    return draw(f"{title}\n{sides}\n{summary}", rows)


def _layer_count(routes: Routes) -> int:
    return routes.model.layers + routes.model.draft_layers if routes.draft else routes.model.layers


def _positions(transfer: Transfer, group: CacheGroup) -> range:
    return group.positions(transfer.tokens, transfer.request)


def _sent_and_received(links: Sequence[Mapping[Cell, float]]) -> tuple[dict[int, float], dict[int, float]]:
    sent: dict[int, float] = defaultdict(float)
    received: dict[int, float] = defaultdict(float)
    for of_group in links:
        for (src, dst), size in of_group.items():
            sent[src] += size
            received[dst] += size
    return sent, received


def _busiest(links: Sequence[Mapping[Cell, float]]) -> str:
    sent, received = _sent_and_received(links)
    if not sent:
        return ""
    most_sent = format_bytes(max(sent.values()))
    most_received = format_bytes(max(received.values()))
    return f"; busiest sender {most_sent}; busiest receiver {most_received}"


def _moving_tokens_row(transfer: Transfer, groups: Sequence[CacheGroup]) -> Row:
    """The part of the prompt that each cache group moves."""
    prompt = transfer.request.stop
    spans = []
    for lane, group in enumerate(groups):
        positions = _positions(transfer, group)
        spans.append(Span(lane, 0, prompt, "muted"))
        if positions and group.kind == "state":
            spans.append(Span(lane, 0, prompt, "main", "one state stands for them all"))
        elif positions:
            ratio = group.tokens_per_cell
            label = plural(len(positions), "token" if ratio == 1 else "cell")
            spans.append(Span(lane, positions.start * ratio, positions.stop * ratio, "main", label))
    names = Axis("", len(groups), names=[group.name for group in groups])
    lanes = Lanes(spans, Axis("token", prompt, unit="number"), names)
    return Row("Which of the prompt's tokens move", [lanes], [("main", "moves"), ("muted", "does not")])


def _group_row(
    transfer: Transfer, group: CacheGroup, links: dict[Cell, float], token: int | None, token_legs: list[Leg]
) -> Row:
    routes = transfer.routes
    depth = _layer_count(routes)
    marked = {(leg.src, leg.dst) for leg in token_legs}
    if len(marked) == len(links):  # Marks on every band would say nothing.
        marked = set()
    sent, received = _sent_and_received([links])
    prefill = _Side("prefill", routes.prefill.shards(routes.model)[group.name], sent, {src for src, _ in marked})
    decode = _Side("decode", routes.decode.shards(routes.model)[group.name], received, {dst for _, dst in marked})

    sizes = Axis("bytes", max(links.values(), default=1), unit="bytes")
    grid = Grid(links, decode.ranks, prefill.ranks, sizes, "who sends to whom", ticks="none", flow=True, marked=marked)
    prefill_layers, prefill_heads, prefill_tokens = _holdings(prefill, group, depth, token)
    decode_layers, decode_heads, decode_tokens = _holdings(decode, group, depth, token)
    panels: list[Lanes | Grid] = [
        prefill_layers._replace(ticks="left"),
        prefill_heads,
        prefill_tokens,
        prefill.bars("sends"),
        grid._replace(weight=4 if grid.banded else 6),
        decode.bars("receives"),
        decode_layers,
        decode_heads,
        decode_tokens._replace(ticks="right"),
    ]
    layers = plural(len([layer for layer in group.layers if layer < depth]), "layer")
    heading = f"{group.name}: {layers}, {plural(group.heads, 'head')}, {_kind(group)}"
    notes = []
    if token is not None and token_legs:
        notes.append(_where_the_token_goes(token, group, token_legs, prefill, decode))
    elif token is not None:
        notes.append(f"Token {token:,} does not move here: {_why_it_stays(transfer, group)}.")
    return Row(f"{heading}; moves {format_bytes(sum(sent.values()))}", panels, notes=notes)


def _kind(group: CacheGroup) -> str:
    window = f"{group.window:,} tokens"
    kinds = {
        "full": "all tokens" if group.tokens_per_cell == 1 else f"a cell for every {group.tokens_per_cell} tokens",
        "sliding": f"a window of {window}",
        "chunked": f"chunks of {window}",
        "state": "a recurrent state",
        "ring": f"a ring of {window}",
    }
    return kinds[group.kind]


def _why_it_stays(transfer: Transfer, group: CacheGroup) -> str:
    if transfer.layers is not None and not set(transfer.layers) & set(group.layers):
        return "none of these layers was asked for"
    if group.is_private and not _positions(transfer, group):
        return f"the {group.kind} moves with the last chunk"
    if group.tokens_per_cell > 1:
        return f"its cell of {group.tokens_per_cell} tokens is not complete"
    return "it is outside the window"


def _where_the_token_goes(token: int, group: CacheGroup, legs: list[Leg], prefill: _Side, decode: _Side) -> str:
    """All the legs of one token have the same slots, since an instance's ranks share one block table."""
    origin = _place(prefill, group, {leg.src for leg in legs}, int(legs[0].src_slots[0]))
    goal = _place(decode, group, {leg.dst for leg in legs}, int(legs[0].dst_slots[0]))
    if group.kind == "state":
        return f"Token {token:,} is part of the state, which goes from {origin} to {goal}."
    return f"Token {token:,} goes from {origin} to {goal}."


def _place(side: _Side, group: CacheGroup, ranks: set[int], slot: int) -> str:
    numbers = format_ranges(sorted(ranks))
    if len(ranks) == 1:
        who = f"{side.name} rank {numbers}"
    elif len(numbers) < 30:
        who = f"{side.name} ranks {numbers}"
    else:
        who = plural(len(ranks), f"{side.name} rank")
    block, offset = divmod(slot, side.shards[0].share.block_size)
    if group.kind == "state":
        return f"{who} (block {block})"
    return f"{who} (block {block}, offset {offset})"


def _holdings(side: _Side, group: CacheGroup, depth: int, token: int | None) -> tuple[Lanes, Lanes, Lanes]:
    """Each rank's layers, heads and share of a cycle of tokens, with a mark on the ranks that carry `token`."""
    layer_spans: list[Span] = []
    head_spans = []
    token_spans = []
    for rank, (layers, heads, share) in enumerate(side.shards):
        tone: Tone = "main" if side.moved.get(rank) else "muted"
        if held := [layer for layer in layers if layer < depth]:
            layer_spans += [Span(rank, start, stop, tone) for start, stop in _runs(held)]
            head_spans.append(Span(rank, heads.start, heads.stop, tone))
            token_spans.append(Span(rank, share.turn / share.ways, (share.turn + 1) / share.ways, tone))
    if token is not None:
        token_spans += [_token_mark(rank, side.shards[rank], token // group.tokens_per_cell) for rank in side.carriers]

    share = side.shards[0].share
    cycle = share.ways * share.interleave * group.tokens_per_cell
    cycle_axis = Axis("", 1, names=[f"per {cycle:,}" if share.ways > 1 else "all"])
    return (
        Lanes(layer_spans, Axis("", depth), side.ranks, "layers", "none"),
        Lanes(head_spans, Axis("", group.heads), side.ranks, "heads", "none"),
        Lanes(token_spans, cycle_axis, side.ranks, "tokens", "none"),
    )


def _token_mark(rank: int, shard: Shard, position: int) -> Span:
    """At the position's place in the cycle, and inside the rank's share of it."""
    share = shard.share
    cycle = share.ways * share.interleave
    width = min(1 / share.ways, 1 / 8)
    start = (share.turn + 1) / share.ways - width
    if share.ways > 1:
        start = min(start, position % cycle / cycle)
    return Span(rank, start, start + width, "accent")


def _runs(numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of consecutive numbers."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    stops = [number + 1 for number in numbers if number + 1 not in present]
    return zip(starts, stops, strict=True)
