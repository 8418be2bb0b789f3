"""The picture of collectives against token counts."""

from typing import TYPE_CHECKING

from eeplan.step import CommRanges
from eeplan.views._panels import Axis, Lanes, Row, Span
from eeplan.views._shown import draw, headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def of_ranges(plan: CommRanges) -> "Figure":
    names = []
    spans = []
    notes = []
    for lane, comm_range in enumerate(plan.ranges):
        name = comm_range.moe_comm.name if comm_range.moe_comm else "no collective"
        first = comm_range.tokens[0]
        last = comm_range.tokens[-1]
        label = f"{first:,} to {last:,}"
        names.append(name)
        spans.append(Span(lane, first, last, "main", label))
        notes.append(f"{name}, {label} tokens: {comm_range.reason}.")
    x = Axis("tokens on the busiest dp rank (log scale)", plan.config.max_tokens, unit="log")
    lanes = Lanes(spans, x, Axis("", len(names), names=names), lines=2)
    return draw(headline(plan), [Row("", [lanes], notes=notes)])
