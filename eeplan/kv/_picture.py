"""Pictures of routes, transfers and regions."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from eeplan._values import whole
from eeplan.errors import PlanError
from eeplan.kv._check import deal
from eeplan.kv._flow import Flow
from eeplan.kv._regions import Regions
from eeplan.kv._routes import Routes
from eeplan.kv._transfer import Transfer
from eeplan.layout import Shard
from eeplan.model import CacheGroup
from eeplan.views import format_bytes, format_ranges
from eeplan.views._panels import Axis, Cell, Grid, Lanes, Row, Span, Tone, bars
from eeplan.views._shown import draw
from eeplan.views._text import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_GROUPS = 6
_SAMPLE = range(8192)


def of_routes(routes: Routes) -> "Figure":
    flow = routes._flow(_SAMPLE, _SAMPLE, 0, None)
    return _figure(routes, flow, f"A prompt of {len(_SAMPLE):,} tokens", {})


def of_transfer(transfer: Transfer, token: int | None) -> "Figure":
    tokens, flow = transfer.tokens, transfer._flow
    if token is not None and whole("token", token) not in tokens:
        cure = f"use {tokens[0]} to {tokens[-1]}" if tokens else "leave it out"
        raise PlanError(f"token={token} is not among this transfer's tokens={tokens}", cure, field="token")
    token = tokens.stop - 1 if token is None else int(token)
    paths = {number: _path(transfer, number, token) for number in range(len(flow.groups))[:_MAX_GROUPS] if tokens}
    what = f"Tokens {tokens[0]:,} to {tokens[-1]:,}" if tokens else "No tokens"
    return _figure(transfer.routes, flow, what, paths)


@attrs.frozen
class _Path:
    """Where one token goes in one cache group."""

    token: int
    links: frozenset[Cell]
    note: str


def _links(flow: Flow, number: int) -> dict[Cell, float]:
    """Bytes by (prefill rank, decode rank), in one cache group."""
    alone = attrs.evolve(flow, groups=[flow.groups[number]])
    return {(src, dst): size for src in alone.every_sender() for dst, size in alone.receivers_of(src).items()}


def _why_not(group: CacheGroup, positions: range) -> str:
    if group.is_private and not positions:
        return f"the {group.kind} moves with the last chunk"
    if group.tokens_per_cell > 1:
        return f"its cell of {group.tokens_per_cell} tokens is not complete"
    return "it is outside the window"


def _path(transfer: Transfer, number: int, token: int) -> _Path:
    wiring, positions = transfer._flow.groups[number]
    group = wiring.group
    state = group.kind == "state"
    position = 0 if state else token // group.tokens_per_cell
    if position not in positions:
        return _Path(token, frozenset(), f"Token {token:,} does not move here: {_why_not(group, positions)}.")
    links = _links(attrs.evolve(transfer._flow, groups=[(wiring, range(position, position + 1))]), 0)
    places = []
    for side, (name, shards) in enumerate((("prefill", wiring.sources), ("decode", wiring.targets))):
        ranks, share = sorted({link[side] for link in links}), shards[0].share
        _, (slot,) = deal(group, np.array([position]), share, transfer._tables[number][side])
        block, offset = divmod(slot, share.block_size)
        brief = format_ranges(ranks)
        who = f"{name} rank{'s' * (len(ranks) > 1)} {brief}" if len(brief) < 30 else plural(len(ranks), f"{name} rank")
        places.append(f"{who} (block {block}{f', offset {offset}' * (not state)})")
    what = f"Token {token:,}{' is part of the state, which' * state}"
    return _Path(token, frozenset(links), f"{what} goes from {places[0]} to {places[1]}." if links else "")


def _figure(routes: Routes, flow: Flow, what: str, paths: dict[int, _Path]) -> "Figure":
    links = [_links(flow, number) for number in range(len(flow.groups))]
    rows = [_group(routes, flow, n, links[n], paths.get(n)) for n in range(len(links))[:_MAX_GROUPS]]
    key: dict[Tone, str] = {"main": "what a rank holds", "muted": "the same, on an idle rank", "soft": "bytes moved"}
    if paths:
        key["accent"] = f"token {paths[0].token:,}"
    used = {span.tone for row in rows for panel in row.panels if isinstance(panel, Lanes) for span in panel.spans}
    rows.append(Row("", key=[(tone, meaning) for tone, meaning in key.items() if tone in used]))
    if len(links) > _MAX_GROUPS:
        rows.append(Row(f"Not drawn: {plural(len(links) - _MAX_GROUPS, 'more cache group')}"))
    if flow.tokens and any(positions != range(flow.request.stop) for _, positions in flow.groups):
        rows.insert(0, _moving(flow))
    title = f"KV transfer of {routes.model.name}{' with draft layers' * routes.draft}"
    sides = f"Prefill {routes.prefill} \N{RIGHTWARDS ARROW} decode {routes.decode}"
    summary = "; ".join([f"{what}: {format_bytes(flow.total_bytes())}", *_busiest(links)])
    return draw(f"{title}\n{sides}\n{summary}", rows)


def _busiest(links: list[dict[Cell, float]]) -> Iterator[str]:
    for side, role in enumerate(("sender", "receiver")):
        totals: dict[int, float] = defaultdict(float)
        for group in links:
            for cell, size in group.items():
                totals[cell[side]] += size
        if totals:
            yield f"busiest {role} {format_bytes(max(totals.values()))}"


def _moving(flow: Flow) -> Row:
    """The part of the prompt that each cache group moves."""
    spans, groups, end = [], flow.groups[:_MAX_GROUPS], flow.request.stop
    for lane, (wiring, positions) in enumerate(groups):
        spans.append(Span(lane, 0, end, "muted"))
        if positions and wiring.group.kind == "state":
            spans.append(Span(lane, 0, end, "main", "one state stands for them all"))
        elif positions:
            ratio = wiring.group.tokens_per_cell
            label = plural(len(positions), "token" if ratio == 1 else "cell")
            spans.append(Span(lane, positions.start * ratio, positions.stop * ratio, "main", label))
    names = Axis("", len(groups), names=[wiring.group.name for wiring, _ in groups])
    lanes = Lanes(spans, Axis("token", end, unit="number"), names)
    return Row("Which of the prompt's tokens move", [lanes], [("main", "moves"), ("muted", "does not")])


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


def _group(routes: Routes, flow: Flow, number: int, links: dict[Cell, float], path: _Path | None) -> Row:
    wiring, _ = flow.groups[number]
    group, sides = wiring.group, (wiring.sources, wiring.targets)
    depth = routes.model.layers + routes.model.draft_layers * routes.draft
    ranks = Axis("prefill rank", len(wiring.sources)), Axis("decode rank", len(wiring.targets))
    marked = path.links if path else frozenset()
    totals, holdings = [[0.0] * len(shards) for shards in sides], []
    for side, shards in enumerate(sides):
        for cell, size in links.items():
            totals[side][cell[side]] += size
        carriers = dict.fromkeys((cell[side] for cell in marked), path.token) if path else {}
        holdings.append(_holdings(group, depth, shards, ranks[side], totals[side], carriers))
    most = [Axis("", max(1, *total), unit="bytes") for total in totals]
    sizes = Axis("bytes", max(links.values(), default=1), unit="bytes")
    grid = Grid(links, ranks[1], ranks[0], sizes, "who sends to whom", "none", 4, flow=True, marked=marked)
    panels: list[Lanes | Grid] = [
        holdings[0][0]._replace(ticks="left"),
        *holdings[0][1:],
        bars(totals[0], most[0], ranks[0], "sends", "none"),
        grid if grid.banded else grid._replace(weight=6),
        bars(totals[1], most[1], ranks[1], "receives", "none"),
        *holdings[1][:-1],
        holdings[1][-1]._replace(ticks="right"),
    ]
    layers = plural(sum(layer < depth for layer in group.layers), "layer")
    heading = f"{group.name}: {layers}, {plural(group.heads, 'head')}, {_kind(group)}"
    return Row(f"{heading}; moves {format_bytes(sum(totals[0]))}", panels, notes=[path.note] if path else [])


def _runs(numbers: Collection[int]) -> Iterator[tuple[int, int]]:
    present = set(numbers)
    starts, stops = (n for n in numbers if n - 1 not in present), (n + 1 for n in numbers if n + 1 not in present)
    return zip(starts, stops, strict=True)


def _holdings(
    group: CacheGroup, depth: int, shards: Sequence[Shard], ranks: Axis, busy: Sequence[float], tokens: dict[int, int]
) -> list[Lanes]:
    """Each rank's layers, heads and share of tokens, with a mark on the ranks that carry one of `tokens`."""
    _, ways, stripe, _ = shards[0].share
    spans: tuple[list[Span], ...] = [], [], []
    for rank, (layers, heads, share) in enumerate(shards):
        tone: Tone = "main" if busy[rank] else "muted"
        if layers:
            spans[0].extend(Span(rank, start, stop, tone) for start, stop in _runs(layers))
            spans[1].append(Span(rank, heads.start, heads.stop, tone))
            spans[2].append(Span(rank, share.turn / ways, (share.turn + 1) / ways, tone))
    cycle, mark = ways * stripe, min(1 / ways, 1 / 8)
    for rank, token in tokens.items():
        start = min(token % cycle / cycle if ways > 1 else 1, (shards[rank].share.turn + 1) / ways - mark)
        spans[2].append(Span(rank, start, start + mark, "accent"))
    return [
        Lanes(spans[0], Axis("", depth), ranks, "layers", "none"),
        Lanes(spans[1], Axis("", group.heads), ranks, "heads", "none"),
        Lanes(spans[2], Axis("", 1, names=[f"per {cycle:,}" if ways > 1 else "all"]), ranks, "tokens", "none"),
    ]


def of_regions(plan: Regions) -> "Figure":
    """An address line, wrapped like a hex dump. A gap longer than the mean region is drawn at half that length."""
    regions = plan.regions
    each, mean = max(32, math.ceil(len(regions) / 32)), plan.total_bytes / max(len(regions), 1)
    spans, at = [], 0.0
    for number, region in enumerate(regions):
        lane, place = divmod(number, each)
        gap = region.start - regions[number - 1].start - regions[number - 1].size if place else 0
        at = at if place else 0
        if gap > mean:
            spans.append(Span(lane, at, at + mean / 2, "muted", format_bytes(gap)))
        at += mean / 2 if gap > mean else gap
        spans.append(Span(lane, at, at + region.size, "soft" if number % 2 else "main", format_bytes(region.size)))
        at += region.size
    names = [f"{region.start:#x}" for region in regions[::each]] or [""]
    x = Axis("bytes, with long gaps shortened", max((span.stop for span in spans), default=1), unit="bytes")
    key: list[tuple[Tone, str]] = [("main", "a region"), ("soft", "the next"), ("muted", "a long gap")]
    lanes = Lanes(spans, x, Axis("", len(names), names=names))
    return draw(f"Regions to register\n{plan._headline()}", [Row("", [lanes], key)])
