"""What every EPLB adapter shares: the limits that the environment sets, and a window that is small enough to send."""

import logging
import os
from collections.abc import Iterable

import torch
from numpy.typing import ArrayLike

from eeplan._values import one_of
from eeplan.experts import Placement
from eeplan.experts._serving import Limits, parse_share, place_within
from eeplan.experts._survival import LOSSES

log = logging.getLogger("eeexec.experts")

MAX_MOVED = "EEPLAN_EXPERTS_MAX_MOVED"
SURVIVE = "EEPLAN_EXPERTS_SURVIVE"
BINS = 64


def limits() -> Limits:
    """Each adapter also calls this as it is installed, so that a bad value stops the server before it serves."""
    max_moved = os.environ.get(MAX_MOVED, "").strip()
    survive = os.environ.get(SURVIVE, "").strip().lower() or "nothing"
    return Limits(parse_share(MAX_MOVED, max_moved) if max_moved else None, one_of(SURVIVE, survive, LOSSES))


def place(
    loads: ArrayLike,
    ranks: int,
    width: int,
    previous: Placement | None,
    nodes: int | Iterable[int] = 1,
    groups: int = 1,
) -> Placement:
    placement, unmet = place_within(limits(), loads, ranks, width, previous=previous, nodes=nodes, groups=groups)
    for refusal in unmet:
        log.warning("eeplan placed the experts as near to its limits as it could: %s", refusal)
    return placement


def binned(steps: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The sums of at most `BINS` runs of consecutive steps, and the length of each run."""
    runs = steps.tensor_split(min(BINS, len(steps)))
    return torch.stack([run.sum(dim=0, dtype=steps.dtype) for run in runs]), [len(run) for run in runs]
