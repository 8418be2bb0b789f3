"""Step planning beside vllm-ascend's and SGLang's own code: `python -m benchmarks.step`.

Both sides run on the same stand-ins. In the sync, a copy of canned rows takes the collective's place on both
sides, so what is timed is the work around it. Counts change from step to step.
"""

import itertools
import time
from unittest import mock

import torch
import torch.distributed as dist

from eeexec.frameworks import sglang as sglang_drop_in
from eeexec.frameworks.vllm_ascend import forward_context as ascend_drop_in
from eeexec.step import DPSync, ForwardContext, MaskBuffer
from eeplan import step
from eeplan.views import Table
from tests.peers.ascend_forward import ascend
from tests.peers.sglang import sglang

NARROW, WIDE = "0.5.20", "0.5.23"


def race(case, inputs, theirs, library, drop_in, rounds=60):
    """CPU microseconds a call (neither side ever waits): the best of interleaved rounds over all `inputs`."""
    best = [float("inf")] * 3
    for _, (index, function) in itertools.product(range(rounds), enumerate((theirs, library, drop_in))):
        start = time.thread_time()
        for arguments in inputs:
            function(*arguments)
        best[index] = min(best[index], (time.thread_time() - start) / len(inputs) * 1e6)
    return {
        "case": case,
        "theirs_us": round(best[0], 1),
        "library_us": round(best[1], 1),
        "library_speedup": round(best[0] / best[1], 2),
        "drop_in_us": round(best[2], 1),
        "drop_in_speedup": round(best[0] / best[2], 2),
    }


def forward(dp):
    settings = {"device": "a3", "tp": 8, "dp": dp, "experts": 256, "top_k": 8, "max_requests": 128}
    config = step.Config(**settings)
    buffer = MaskBuffer(torch.zeros(config.mask_size, dtype=torch.bool))
    counts = [tuple((7 * i + 13 * rank) % 200 for rank in range(dp)) for i in range(200)]
    inputs = [(across, torch.tensor(across) if dp > 1 else None) for across in counts]

    def library(across, _):
        with ForwardContext(step.plan_forward(config, across[0], across), buffer):
            pass

    def through(code):
        def run(across, tensor):
            with code.set_ascend_forward_context(None, vllm_config, across[0], tensor):
                pass

        return run

    with ascend() as engine:
        vllm_config = engine.configure(**settings)
        case = f"plan and context, vllm-ascend, dp {dp}"
        return race(case, inputs, through(engine.host), library, through(ascend_drop_in))


def sync(version, dp, mode):
    config = step.SyncConfig(dp=dp, decode_graphs=True, row_width=8 if version == NARROW else 11)
    peers = [step.Batch(step.Mode.DECODE, requests=1 + rank % 60) if rank % 5 else None for rank in range(dp)]
    canned = torch.tensor([step.sync_row(config, batch) for batch in peers]).flatten()
    group, exchange = dist.ProcessGroup(dist.HashStore(), 0, dp), DPSync(config)
    live = torch.ones(dp, dtype=torch.int32)

    def library(batch):
        if mode == "DECODE":
            ours = step.Batch(step.Mode.DECODE, requests=len(batch.reqs))
        else:
            ours = step.Batch(step.Mode.EXTEND, extend_lens=batch.extend_lens, prefix_lens=batch.prefix_lens)
        row = step.sync_row(config, ours)
        step.plan_action(config, exchange.exchange(group, row, live=live), row)

    def deliver(rows, *_, **__):
        rows.copy_(canned)

    with (
        sglang(version) as rank,
        mock.patch.object(dist, "all_gather_into_tensor", deliver),
        mock.patch.object(DPSync, "_collect", lambda self, *_: deliver(self._rows)),
    ):
        if version == WIDE:
            rank.attn.exchange_sync_rows = deliver
        rank.configure(dp=dp, group=group)
        inputs = [(rank.batch(mode, [100 + i] * (32 if mode == "DECODE" else 4)),) for i in range(30)]
        return race(
            f"{mode.lower()} sync, SGLang {version}, dp {dp}",
            inputs,
            lambda batch: rank.attn.prepare_mlp_sync_batch_raw(batch, **rank.arguments),
            library,
            lambda batch: sglang_drop_in.prepare_mlp_sync_batch_raw(batch, **rank.arguments),
        )


def main():
    torch.set_num_threads(1)
    syncs = itertools.product((WIDE, NARROW), (8, 256), ("DECODE", "EXTEND"))
    print(Table.of([forward(1), forward(4), *itertools.starmap(sync, syncs)]))


if __name__ == "__main__":
    main()
