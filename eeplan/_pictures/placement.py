"""Pictures of placements and of the moves between them."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import whole
from eeplan.experts import MovePlan, Placement
from eeplan.views._panels import Axis, Cell, Grid, Lanes, Row, Span, Tone, bars
from eeplan.views._shown import draw, headline
from eeplan.views._text import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _by_layer(values: NDArray[Any], across: str, scale: Axis, title: str = "") -> Grid:
    cells = {(layer, column): float(value) for (layer, column), value in np.ndenumerate(values) if value}
    return Grid(cells, Axis(across, values.shape[1]), Axis("layer", len(values)), scale, title)


def _over_the_mean(loads: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each layer. An idle one is all 0."""
    top = loads.max(axis=1, keepdims=True)
    scaled = np.divide(loads, top, out=np.zeros_like(loads), where=top > 0)  # So that no sum overflows.
    return np.asarray(np.divide(scaled, scaled.mean(axis=1, keepdims=True), out=scaled, where=top > 0))


def _expert_ratios(placement: Placement, loads: ArrayLike) -> NDArray[np.float64]:
    """A window is drawn as its sum."""
    return _over_the_mean(placement.expert_loads(loads).sum(axis=0))


def _rank_loads(placements: dict[str, Placement], loads: NDArray[np.float64]) -> Row:
    """Placements side by side, on one scale."""
    ratios = [_over_the_mean(placement.rank_loads(loads)) for placement in placements.values()]
    reach = max(0.1, *(float(np.abs(ratio[ratio > 0] - 1).max(initial=0)) for ratio in ratios))
    scale = Axis("load over the mean", 1 + reach, max(0, 1 - reach), "ratio")
    panels = [
        _by_layer(ratio, "rank", scale, f"{name}hottest rank at {placement.balance(loads):.2f} times the mean")
        for (name, placement), ratio in zip(placements.items(), ratios, strict=True)
    ]
    return Row("Load on each rank", panels)


def of_placement(placement: Placement, loads: ArrayLike | None, layer: int) -> "Figure":
    layer = whole("layer", layer, 0, placement.layers - 1)
    replicas = placement.replicas
    spans = [
        Span(rank, expert, expert + 1, "accent" if replicas[layer, expert] > 1 else "main")
        for (rank, _), expert in np.ndenumerate(placement.slots[layer])
        if expert >= 0
    ]
    held = Lanes(spans, Axis("expert", placement.experts), Axis("rank", placement.ranks))
    key: list[tuple[Tone, str]] = [("main", "the only copy"), ("accent", "one of several replicas")]
    counts = _by_layer(replicas, "expert", Axis("replicas", max(2, int(replicas.max())), 1, "number"))
    rows = [Row(f"Who holds which expert in layer {layer}", [held], key), Row("Replicas of each expert", [counts])]
    if loads is not None:
        ratio = _expert_ratios(placement, loads)
        scale = Axis("load over the mean", max(2.0, float(ratio.max())), 0.25, "log")
        rows += [Row("Load on each expert", [_by_layer(ratio, "expert", scale)]), _rank_loads({"": placement}, ratio)]
    return draw(f"Expert placement\n{headline(placement)}", rows)


def of_moves(plan: MovePlan, loads: ArrayLike | None) -> "Figure":
    balance = []
    if loads is not None:
        balance.append(_rank_loads({"before: ": plan.old, "after: ": plan.new}, _expert_ratios(plan.old, loads)))
    ranks = max(plan.old.ranks, max(plan.members) + 1)
    links: dict[Cell, float] = dict(Counter((m.src, m.dst) for m in plan.moves if m.src not in (None, m.dst)))
    sent = [0.0] * plan.old.ranks
    received = [0.0] * ranks
    for (src, dst), count in links.items():
        sent[src] += count
        received[dst] += count
    reloads = Counter(move.dst for move in plan.moves if move.src is None)
    senders = Axis("old rank", len(sent))
    receivers = Axis("rank (joiners last)", ranks)
    most = Axis(
        "experts", int(max(1, *sent, *(size + reloads[rank] for rank, size in enumerate(received)))), 0, "number"
    )
    arriving = bars(received, most, receivers, "receives", "right")
    reloaded = [Span(rank, received[rank], received[rank] + count, "accent") for rank, count in reloads.items()]
    counts = Axis("experts", int(max(links.values(), default=1)), 0, "number")
    panels: list[Lanes | Grid] = [
        bars(sent, most, senders, "sends", "left"),
        Grid(links, receivers, senders, counts, title="who sends to whom", ticks="none", weight=3, flow=True),
        arriving._replace(spans=[*arriving.spans, *reloaded]),
    ]
    key: list[tuple[Tone, str]] = [("soft", "from another rank"), ("accent", "from the checkpoint")]
    heading = f"Experts that move, over {plural(plan.old.layers, 'layer')}"
    return draw(f"Expert moves\n{headline(plan)}", [Row(heading, panels, key if reloads else ()), *balance])
