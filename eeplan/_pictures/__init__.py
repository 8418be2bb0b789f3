"""The picture of each kind of plan. Pictures sit above the planners, and read only what those make public.

A plan's `figure` method comes here through `picture_of` in `views`, so no planner imports its picture. Each module here
turns plans into the panels of `views`, which draws them.
"""

import functools
from typing import TYPE_CHECKING, Any

from eeplan import elastic, experts, kv, step
from eeplan._pictures import collectives, fit, placement, regions, resize, trace, transfer
from eeplan.fit import Fit
from eeplan.views._shown import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@functools.singledispatch
def figure(plan: object, *options: Any) -> "Figure":
    """A plan that has no picture of its own is drawn as its table."""
    return draw(str(plan))


figure.register(kv.Routes, transfer.of_routes)
figure.register(kv.Transfer, transfer.of_transfer)
figure.register(kv.Regions, regions.of_regions)
figure.register(step.CommRanges, collectives.of_ranges)
figure.register(experts.Placement, placement.of_placement)
figure.register(experts.MovePlan, placement.of_moves)
figure.register(elastic.Resize, resize.of_resize)
figure.register(elastic.Trace, trace.of_trace)
figure.register(elastic.Exploration, trace.of_exploration)
figure.register(Fit, fit.of_fit)
