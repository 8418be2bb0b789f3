"""Step planning beside vllm-ascend's and SGLang's own code: `python -m benchmarks.step`.

Both sides run on the same stand-ins. In the sync, a copy of canned rows takes the collective's place on both
sides, so what is timed is the work around it. The drop-in writes its mask through torch, as it must on an NPU.
Counts change from step to step.
"""

import itertools
import sys
import time
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist

from eeexec.frameworks import sglang as sglang_drop_in
from eeexec.frameworks.sglang._dp_host import find_host
from eeexec.frameworks.vllm_ascend import forward_context as ascend_drop_in
from eeexec.frameworks.vllm_ascend._step_part import PATCHES
from eeexec.step import DPSync, ForwardContext, MaskBuffer
from eeplan import step
from eeplan.views import Table
from tests.peers import versions
from tests.peers.ascend_forward import ascend
from tests.peers.sglang import sglang


def race(case, inputs, theirs, library, drop_in, rounds=60, before=lambda function: None):
    """CPU microseconds a call (neither side ever waits): the best of interleaved rounds over all `inputs`."""
    best = [float("inf")] * 3
    for _, (index, function) in itertools.product(range(rounds), enumerate((theirs, library, drop_in))):
        before(function)
        start = time.thread_time()
        for arguments in inputs:
            function(*arguments)
        best[index] = min(best[index], (time.thread_time() - start) / len(inputs) * 1e6)
    return {
        "case": case,
        "theirs_us": round(best[0], 1),
        "drop_in_us": round(best[2], 1),
        "drop_in_speedup": round(best[0] / best[2], 2),
        "library_us": round(best[1], 1),
        "library_speedup": round(best[0] / best[1], 2),
    }


def forward(version, dp, draft=None):
    """One pass's context: by the platform's hook in 0.35, and by runner v1's context manager in 0.23."""
    settings = {"device": "a3", "tp": 8, "dp": dp, "experts": 256, "top_k": 8, "max_requests": 128}
    if draft:
        settings |= {"device": "a5", "fused_mc2": 1, "mega_moe": True, "draft": draft}
    config = step.Config(**settings)
    buffer = MaskBuffer(torch.zeros(config.mask_size, dtype=torch.bool))
    counts = [tuple((7 * i + 13 * rank) % 200 for rank in range(dp)) for i in range(200)]
    inputs = [(across, torch.tensor(across) if dp > 1 else None) for across in counts]

    def library(across, _):
        with ForwardContext(step.plan_forward(config, across[0], across, draft=bool(draft)), buffer):
            pass

    with ascend(version) as engine:
        host, vllm_config = engine.host, engine.configure(**settings)
        originals = dict(vars(host))
        for patch in PATCHES:
            patch.apply(sys.modules[patch.module])
        patched = dict(vars(host))
        ascend_drop_in._buffer_over(host.get_mc2_mask())._array = None

        def through_the_host():
            def run(across, tensor):
                context = engine.set_forward_context if engine.profiles else host.set_ascend_forward_context
                with context(None, vllm_config, across[0], tensor):
                    pass

            return run

        theirs, drop_in = through_the_host(), through_the_host()

        def put_in_place(function):
            vars(host).update(originals if function is theirs else patched)
            if engine.profiles:
                ours = ascend_drop_in.set_additional_forward_context
                engine.platform_hook = engine.their_hook if function is theirs else ours

        case = f"{'mixed draft' if draft else 'forward'} context, vllm-ascend {version}, dp {dp}"
        with host.mrv2_draft_routing_context(engine.draft_config) if draft else nullcontext():
            return race(case, inputs, theirs, library, drop_in, before=put_in_place)


def sync(version, dp, mode):
    with sglang(version) as rank:
        config = step.SyncConfig(dp=dp, decode_graphs=True, row_width=find_host().row_width)
        peers = [step.Batch(step.Mode.DECODE, requests=1 + index % 60) if index % 5 else None for index in range(dp)]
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

        if hasattr(rank.attn, "exchange_sync_rows"):
            rank.attn.exchange_sync_rows = deliver
        votes = {"shutdown_vote": False, "drain_column": 0, "step_counter": 0, "full_gc_vote": False}
        rank.configure(dp=dp, group=group, votes=votes)
        inputs = [(rank.batch(mode, [100 + i] * (32 if mode == "DECODE" else 4)),) for i in range(30)]
        theirs, drop_in = rank.attn.prepare_mlp_sync_batch_raw, sglang_drop_in.prepare_mlp_sync_batch_raw
        with (
            mock.patch.object(dist, "all_gather_into_tensor", deliver),
            mock.patch.object(DPSync, "_collect", lambda self, *_: deliver(self._rows)),
        ):
            return race(
                f"{mode.lower()} sync, SGLang {version}, dp {dp}",
                inputs,
                lambda batch: theirs(batch, **rank.arguments),
                library,
                lambda batch: drop_in(batch, **rank.arguments),
            )


def main():
    torch.set_num_threads(1)
    newest, *older = reversed(versions("vllm-ascend"))
    mixed = step.Draft(experts=256, top_k=8, quantizations=["w8a8mxfp", "none"])
    forwards = [(newest, 1), (newest, 4), (newest, 4, mixed), *itertools.product(older, (1, 4))]
    syncs = itertools.product(reversed(versions("sglang")), (8, 256), ("DECODE", "EXTEND"))
    print(Table.of([*itertools.starmap(forward, forwards), *itertools.starmap(sync, syncs)]))


if __name__ == "__main__":
    main()
