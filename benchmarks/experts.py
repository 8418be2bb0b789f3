"""Expert placement beside vLLM's `DefaultEplbPolicy`: `python -m benchmarks.experts [SEEDS]`.

Each policy starts from its own placement of the same loads. Every figure is the worst over the seeds;
a time is CPU time, the best of three interleaved runs. The exit status is 1 if a goal is missed.
"""

import sys
import time

import numpy as np
import torch

from eeplan import experts
from eeplan.views import Table
from tests import peers
from tests.peers import vllm_eplb

LAYERS, EXPERTS, SLOTS, BALANCE = 58, 256, 9, 1.02
# Ranks before and after, drift, and the goals: slots that cross ranks, and time over vLLM's.
CASES = [(32, 36, 0.0, 0.20, 3), (32, 48, 0.0, 0.38, 3), (36, 32, 0.0, 0.18, 3), (32, 32, 0.2, 0.12, 1)]
WIDE = (256, 1024, 0.0, 0.85, 3)  # With 2 slots a rank, which may not allow BALANCE: vLLM's is the mark.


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


def vllm_policy():
    """The newest vLLM's, from loads and an old placement, or None, to a placement."""
    with vllm_eplb.policies(peers.versions("vllm")[-1]) as package:
        policy, stats = package.DefaultEplbPolicy(), package.EplbStats

    def plan(loads, ranks, slots, old):
        if old is not None:  # vLLM takes an old map of the new width: cut for a shrink, padded with -1 for a growth.
            old = torch.nn.functional.pad(
                torch.tensor(old.slots).flatten(1), (0, (ranks - old.ranks) * slots), value=-1
            )
        flat = policy.rebalance_experts(stats(torch.tensor(loads), ranks * slots, 1, 1, ranks), old)
        return experts.Placement(flat.numpy().reshape(len(flat), ranks, slots))

    return plan


def measure(vllm, before, after, slots, loads, later):
    old, their_old = experts.place(loads, before, slots), vllm(loads, before, slots, None)
    results, times = {}, {}
    calls = {
        "ours": lambda: experts.place(later, after, slots, previous=old),
        "vllm": lambda: vllm(later, after, slots, their_old),
        "moves": lambda: experts.plan_moves(old, results["ours"]),
    }
    for _ in range(3):
        for name, call in calls.items():
            start = time.process_time()
            results[name] = call()
            times[name] = min(times.get(name, np.inf), time.process_time() - start)
    ours, theirs = results["ours"], results["vllm"]
    return {
        "crossing": crossing(old, ours),
        "balance": ours.balance(later),
        "ms": times["ours"] * 1e3,
        "vllm crossing": crossing(their_old, theirs),
        "vllm balance": theirs.balance(later),
        "vllm ms": times["vllm"] * 1e3,
        "time ratio": times["ours"] / times["vllm"],
        "plan_moves ms": times["moves"] * 1e3,
    }


def main(seeds=5):
    vllm, rows = vllm_policy(), []
    for case in (*CASES, WIDE):
        before, after, drift, most, slowest = case
        slots = 2 if case is WIDE else SLOTS
        for exponent in (0.5, 1.0):
            runs = [measure(vllm, before, after, slots, *zipf_loads(exponent, drift, s)) for s in range(seeds)]
            row = {key: max(run[key] for run in runs) for key in runs[0]}
            balance = BALANCE * row["vllm balance"] if case is WIDE else BALANCE
            met = row["crossing"] <= most and row["balance"] <= balance and row["time ratio"] < slowest
            name = f"drift {drift}" if drift else f"{before} -> {after}"
            rows.append({"case": name, "slots": slots, "zipf": exponent, **row, "goals": "met" if met else "MISSED"})
    print(Table.of(rows, f"{LAYERS} layers x {EXPERTS} experts, {seeds} seeds"))
    return any(row["goals"] != "met" for row in rows)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
