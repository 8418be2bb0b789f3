"""Regions on an address line, wrapped like a hex dump."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from eeplan.kv import Region, Regions
from eeplan.views import format_bytes
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone, key_of
from eeplan.views._shown import draw, headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LANES = 32
_LEAST_IN_A_LANE = 32
_KEY: dict[Tone, str] = {"main": "a region", "soft": "the next", "muted": "a long gap"}


def of_regions(plan: Regions) -> "Figure":
    regions = plan.regions
    in_a_lane = max(_LEAST_IN_A_LANE, math.ceil(len(regions) / _MAX_LANES))
    mean_size = plan.total_bytes / max(len(regions), 1)
    spans: list[Span] = []
    names = []
    for lane, first in enumerate(range(0, len(regions), in_a_lane)):
        spans += _lane(lane, regions[first : first + in_a_lane], mean_size)
        names.append(f"{regions[first].start:#x}")
    x = Axis("bytes, with long gaps shortened", max((span.stop for span in spans), default=1), unit="bytes")
    lanes = Lanes(spans, x, Axis("", len(names) or 1, names=names or [""]))
    return draw(f"Regions to register\n{headline(plan)}", [Row("", [lanes], key_of(spans, _KEY))])


def _lane(lane: int, regions: Sequence[Region], mean_size: float) -> list[Span]:
    """A gap longer than the mean region is drawn at half the mean's length."""
    spans = []
    place = 0.0
    address = regions[0].start
    for number, region in enumerate(regions):
        gap = region.start - address
        if gap > mean_size:
            spans.append(Span(lane, place, place + mean_size / 2, "muted", format_bytes(gap)))
            place += mean_size / 2
        else:
            place += gap
        spans.append(
            Span(lane, place, place + region.size, "soft" if number % 2 else "main", format_bytes(region.size))
        )
        place += region.size
        address = region.start + region.size
    return spans
