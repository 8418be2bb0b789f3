"""Balance on a load that was not planned for, beside STAIR and vLLM's policy.

    python -m benchmarks.experts_unseen [FIRST WORKLOAD WORKLOAD WORKLOAD...]

The files are any that `eeplan place` reads; without them, the loads are synthetic. Every policy starts from our
placement for FIRST, plans on all workloads but one, and is scored on that one. Figures are means over layers and
folds. STAIR is slow, so it gets a few layers, and ours runs on those too. The exit status is 1 if a goal is missed.
"""

import importlib
import statistics
import sys
import time

import numpy as np

from benchmarks.experts import crossing, vllm_policy
from eeexec.expert_files import read_loads
from eeplan import experts
from eeplan.views import Table
from tests import peers
from tests.peers import source
from tests.vllm_ascend import wheels

RANKS, SLOTS, NODES, STAIR_LAYERS = 32, 9, 4, 3
BALANCE, MOVED, SHARE_OF_STAIRS_TIME, BALANCE_TO_SURVIVE = 1.045, 0.30, 1 / 50, 1.05


def mixed_workloads(layers, count, seed):
    """A first load, and four others. Each of those mixes two kinds of traffic in its own ratio, with some noise."""
    rng = np.random.default_rng(seed)
    first, one, other = rng.lognormal(0, 0.6, (layers, count)) * rng.lognormal(0, 0.4, (3, layers, count))
    ratios = np.array([0.6, 0.1, 0.35, 0.9])[:, None, None]
    return first, (ratios * one + (1 - ratios) * other) * rng.lognormal(0, 0.02, (4, layers, count))


def folds(samples):
    """Each sample as the unseen one, with the others as the window. Every layer is scaled to one total."""
    scaled = samples / samples.sum(axis=2, keepdims=True) * 1e6
    for unseen in range(len(scaled)):
        yield np.delete(scaled, unseen, axis=0), scaled[unseen]


def mean_balance(placement, loads):
    """Computed apart from the library."""
    ratios = []
    for slots, load in zip(placement.slots, loads, strict=True):
        by_rank = (load / np.bincount(slots.ravel()))[slots].sum(axis=1)
        ratios.append(by_rank.max() / by_rank.mean())
    return float(np.mean(ratios))


def stair_policy():
    """vllm-ascend's planner with its default settings, from its wheel."""
    version = peers.versions("vllm-ascend")[-1]
    scope = {"ConfigDict": dict, "NormalDist": statistics.NormalDist}
    scope |= dict.fromkeys(("config", "field_validator", "model_validator"), lambda *_, **__: lambda same: same)
    path = peers.wheel("vllm-ascend", version) / "vllm_ascend/ascend_config.py"
    config = source.definitions(path, ["StairConfig"], scope)["StairConfig"]()
    with wheels.importer(version, ["vllm.distributed.eplb.policy", "vllm_ascend.distributed.eplb.policy"]).installed():
        stair = importlib.import_module("vllm_ascend.distributed.eplb.policy.stair").StairEplbPolicy

    def plan(window, old):
        never_planned = np.full(old.layers, np.nan)
        planned = stair.plan_rebalance(window, old.slots, never_planned, np.zeros(RANKS, int), config)
        return experts.Placement(planned.rank_expert_ids)

    return plan


def measure(policy, old, samples, layers):
    old = experts.Placement(old.slots[layers])
    results = []
    for window, unseen in folds(samples[:, layers]):
        start = time.process_time()
        new = policy(window, old)
        seconds = time.process_time() - start
        results.append((mean_balance(new, unseen), crossing(old, new), seconds / old.layers * 1e3))
    return {
        "layers": old.layers,
        **dict(zip(("balance", "moved", "ms a layer"), np.mean(results, axis=0), strict=True)),
    }


def main(*paths):
    if paths:
        totals = np.array([read_loads(path).sum(axis=0) for path in paths])
        totals = totals[:, totals.any(axis=2).all(axis=0)]
        first, samples = totals[0], totals[1:]
    else:
        first, samples = mixed_workloads(58, 256, seed=0)
    old, vllm = experts.place(first, RANKS, SLOTS), vllm_policy()
    every = slice(None)
    few = np.linspace(0, old.layers - 1, STAIR_LAYERS).astype(int)

    def ours(**options):
        return lambda window, old: experts.place(window, RANKS, SLOTS, previous=old, **options)

    policies = {
        "ours": (ours(), every),
        "ours, max_moved=0.1": (ours(max_moved=0.1), every),
        "ours on the sum": (lambda window, old: ours()(window.sum(axis=0), old), every),
        "vLLM": (lambda window, old: vllm(window.sum(axis=0), RANKS, SLOTS, old), every),
        "ours on STAIR's layers": (ours(), few),
        "STAIR": (stair_policy(), few),
    }
    rows = {name: measure(policy, old, samples, layers) for name, (policy, layers) in policies.items()}
    print(Table.of([{"policy": name, **row} for name, row in rows.items()], f"{RANKS} ranks x {SLOTS} slots"))

    share = rows["ours"]["ms a layer"] / rows["STAIR"]["ms a layer"]
    print(f"Ours takes 1/{1 / share:.0f} of STAIR's time.")
    safe = [experts.place(loads, RANKS, 16, nodes=NODES, survive="node").balance_by_layer(loads) for loads in samples]
    print(f'survive="node", 16 slots a rank: balance {np.mean(safe):.3f}, and {np.max(safe):.3f} in the worst layer.')
    wide = experts.place(first[few], 1024, 2)
    start = time.process_time()
    experts.place(samples[:, few], 1024, 2, previous=wide)
    print(f"The window on 1,024 ranks of 2 slots: {(time.process_time() - start) / len(few) * 1e3:.0f} ms a layer.")
    met = rows["ours"]["balance"] <= BALANCE and rows["ours"]["moved"] <= MOVED and share < SHARE_OF_STAIRS_TIME
    return not (met and np.mean(safe) <= BALANCE_TO_SURVIVE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
