"""Expert placement beside vLLM's `DefaultEplbPolicy`: `python -m benchmarks.experts [SEEDS]`.

Each policy starts from its own placement of the same loads. Every figure is the worst over the seeds;
a time is the best of three interleaved runs. The exit status is 1 if a goal is missed.
"""

import sys
import time

import numpy as np
import torch

from eeplan import experts
from eeplan.views import Table
from tests.peers import vllm_eplb

LAYERS, EXPERTS, SLOTS, BALANCE = 58, 256, 9, 1.02
# Ranks before and after, drift, and the goals: slots that cross ranks, and time over vLLM's.
CASES = [(32, 36, 0.0, 0.20, 3), (32, 48, 0.0, 0.38, 3), (36, 32, 0.0, 0.18, 3), (32, 32, 0.2, 0.12, 1)]


def zipf_loads(exponent, drift, seed):
    """Token counts before and after a lognormal drift. Each layer ranks its experts in its own order."""
    rng = np.random.default_rng(seed)
    odds = rng.permuted(np.tile(np.arange(1.0, EXPERTS + 1) ** -exponent, (LAYERS, 1)), axis=1)
    loads = rng.multinomial(1_000_000, odds / odds.sum(axis=1, keepdims=True))
    return loads, loads * rng.lognormal(0, drift, loads.shape)


def crossing(old, new):
    """The share of new slots whose expert their rank did not hold."""
    both = min(old.ranks, new.ranks)
    kept = (new.slots[:, :both, :, None] == old.slots[:, :both, None, :]).any(axis=3)
    return float(1 - kept.sum() / new.slots.size)


def measure(policy, before, after, loads, later):
    def placement(flat):
        return experts.Placement(flat.numpy().reshape(LAYERS, -1, SLOTS))

    old = experts.place(loads, ranks=before, slots_per_rank=SLOTS)
    flat = policy.rebalance_experts(torch.tensor(loads), before * SLOTS, 1, 1, before)
    # vLLM takes an old map of the new width: cut for a shrink, padded with -1 for a growth.
    fitted = torch.nn.functional.pad(flat, (0, (after - before) * SLOTS), value=-1)
    weight, results, times = torch.tensor(later), {}, {}
    calls = {
        "ours": lambda: experts.place(later, ranks=after, slots_per_rank=SLOTS, previous=old),
        "vllm": lambda: policy.rebalance_experts(weight, after * SLOTS, 1, 1, after, fitted),
        "moves": lambda: experts.plan_moves(old, results["ours"]),
    }
    for _ in range(3):
        for name, call in calls.items():
            start = time.perf_counter()
            results[name] = call()
            times[name] = min(times.get(name, np.inf), time.perf_counter() - start)
    ours, theirs = results["ours"], placement(results["vllm"])
    return {
        "crossing": crossing(old, ours),
        "balance": ours.balance(later),
        "ms": times["ours"] * 1e3,
        "vllm crossing": crossing(placement(flat), theirs),
        "vllm balance": theirs.balance(later),
        "vllm ms": times["vllm"] * 1e3,
        "time ratio": times["ours"] / times["vllm"],
        "plan_moves ms": times["moves"] * 1e3,
    }


def main(seeds=5):
    with vllm_eplb.policies() as package:
        policy = package.DefaultEplbPolicy
    rows = []
    for before, after, drift, most, slowest in CASES:
        for exponent in (0.5, 1.0):
            runs = [measure(policy, before, after, *zipf_loads(exponent, drift, s)) for s in range(seeds)]
            row = {key: max(run[key] for run in runs) for key in runs[0]}
            met = row["crossing"] <= most and row["balance"] <= BALANCE and row["time ratio"] < slowest
            case = f"drift {drift}" if drift else f"{before} -> {after}"
            rows.append({"case": case, "zipf": exponent, **row, "goals": "met" if met else "MISSED"})
    print(Table.of(rows, f"{LAYERS} layers x {EXPERTS} experts, {SLOTS} slots a rank, {seeds} seeds"))
    return any(row["goals"] != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
