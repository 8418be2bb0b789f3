"""The picture of collectives against token counts."""

from typing import TYPE_CHECKING

from eeplan.views._panels import Axis, Lanes, Row, Span
from eeplan.views._shown import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from eeplan.step._forward import CommRanges


def of_ranges(plan: "CommRanges") -> "Figure":
    names = [each.moe_comm.name if each.moe_comm else "no collective" for each in plan.ranges]
    spans = [
        Span(lane, each.tokens[0], each.tokens[-1], "main", f"{each.tokens[0]:,} to {each.tokens[-1]:,} tokens")
        for lane, each in enumerate(plan.ranges)
    ]
    notes = [f"{name}, {span.text}: {each.reason}." for name, span, each in zip(names, spans, plan.ranges, strict=True)]
    x = Axis("tokens on the busiest dp rank (log scale)", plan.config.max_tokens, unit="log")
    return draw(plan._headline(), [Row("", [Lanes(spans, x, Axis("", len(names), names=names), lines=2)], notes=notes)])
