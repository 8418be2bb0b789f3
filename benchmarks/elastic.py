"""The example engine's pause and gaps in 2 -> 4 -> 3: `python -m benchmarks.elastic [MODEL]`.

Two long requests decode throughout. The pause is the longest that any engine's `progress` blocked, and an
ordinary step is the median step just before the resize. Then the same requests meet a stop and a
restart at the same sizes. MODEL is as for the example. The exit status is 1 if a goal is missed.
"""

import functools
import statistics
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

from eeplan.views import Table
from examples.engine import engine
from examples.engine.__main__ import find_model
from examples.engine.checkpoint import GRANITE
from examples.engine.cluster import Cluster
from examples.engine.scenario import Traffic
from tests.elastic.probe import Metered

SIZES, ROUNDS = (2, 4, 3), 6
PROMPTS, MAX_TOKENS = [[35, 36, 37], [49, 50, 51]], 250


def longest_gap(requests, start, end):
    """The longest wait for a token, among those that overlap the time from `start` to `end`."""
    return max(b - a for request in requests for a, b in pairwise(request.times) if b > start and a < end)


def resized(model):
    with Cluster(model, SIZES[0], target=functools.partial(engine.serve, kind=Metered)) as cluster:
        traffic = Traffic(cluster, PROMPTS, MAX_TOKENS)
        for size in SIZES[1:]:
            traffic.run_for(2)
            cluster.reports.clear()
            traffic.run_for(ROUNDS)
            step, start = statistics.median(cluster.reported("step")), time.monotonic()
            cluster.coordinator.resize(size)
            traffic.settle()
            took = time.monotonic() - start
            traffic.run_for(2)
            if cluster.coordinator.world.size != size:
                sys.exit(f"the resize failed: {cluster.notices[-1]}")
            pause = max(cluster.reported("pause"))
            yield {
                "step ms": step * 1e3,
                "pause ms": pause * 1e3,
                "pause / step": pause / step,
                "tensor operations to adopt": sum(cluster.reported("moved in the pause")),
                "resize s": took,
                "gap s": longest_gap(cluster.requests, start, time.monotonic()),
            }


def restarted(model):
    """The restart is a kind one: torch is imported already, the checkpoint is in the page cache."""
    requests = []
    for size in SIZES:
        start = time.monotonic()
        with Cluster(model, size) as cluster:
            cluster.requests = requests
            for request in requests:
                request.member = None
            traffic = Traffic(cluster, [] if requests else PROMPTS, MAX_TOKENS)
            traffic.flying = [request for request in requests if not request.done]
            traffic.run_for(2)
        if size != SIZES[0]:
            yield longest_gap(requests, start, time.monotonic())


def main(name=GRANITE):
    with ExitStack() as stack:
        model = find_model(name, stack)
        measured, restarts = list(resized(model)), list(restarted(model))
    rows = []
    for (before, after), row, restart in zip(pairwise(SIZES), measured, restarts, strict=True):
        met = row["pause / step"] <= 1 and not row["tensor operations to adopt"]
        rows.append(
            {"case": f"{before} -> {after}", **row, "restart gap s": restart, "goals": "met" if met else "MISSED"}
        )
    print(Table.of(rows, name))
    return any(row["goals"] != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
