"""An SGLang plugin through which a test looks into a server, or breaks it. `SGLANG_PROBE` names the probe."""

import multiprocessing
import os
import sys
import time


def sync():
    """Prints the file of the DP sync that runs for a batch."""
    from sglang.srt.managers.scheduler_components.dp_attn import SchedulerDPAttnAdapter

    prepare = SchedulerDPAttnAdapter.prepare_mlp_sync_batch

    def report(frame, event, _):
        if event == "call" and frame.f_code.co_name == "prepare_mlp_sync_batch_raw":
            print(f"probe[{os.getpid()}]: synced in {frame.f_code.co_filename}", flush=True)

    def watched(self, batch, *args, **kwargs):
        sys.setprofile(None if batch is None else report)
        try:
            return prepare(self, batch, *args, **kwargs)
        finally:
            sys.setprofile(None)

    SchedulerDPAttnAdapter.prepare_mlp_sync_batch = watched


def clock():
    """Prints when prefill has computed all of a request."""
    from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin as Scheduler

    process = Scheduler.process_batch_result_disagg_prefill

    def timed(self, batch, result):
        now = time.time()
        rooms = [request.bootstrap_room for request in batch.reqs if request is not batch.chunked_req]
        print("".join(f"probe: room {room} computed at {now}\n" for room in rooms), end="", flush=True)
        process(self, batch, result)

    Scheduler.process_batch_result_disagg_prefill = timed


def drift():
    """Gives the second scheduler, and no other process, an EPLB interface that eeplan does not know."""
    if multiprocessing.current_process().name == "Process-2":
        from sglang.srt.eplb import eplb_algorithms

        eplb_algorithms.rebalance_experts = lambda statistics: None


def toy():
    """Lets a server with the toy network start where the real one needs a GPU, or a chat renderer."""
    import torch
    from sglang.srt.arg_groups import kv_cache_hook
    from sglang.srt.entrypoints.openai import serving_inkling

    def handle_mxfp8_kv_cache_compatibility(server_args):
        pass

    def handle_kv4_compatibility(server_args):
        pass

    kv_cache_hook.handle_mxfp8_kv_cache_compatibility = handle_mxfp8_kv_cache_compatibility
    kv_cache_hook.handle_kv4_compatibility = handle_kv4_compatibility
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    serving_inkling.InklingChatEncodingAdapter.__init__ = lambda *_, **__: None


def register():
    if name := os.environ.get("SGLANG_PROBE"):
        {"sync": sync, "clock": clock, "drift": drift, "toy": toy}[name]()
