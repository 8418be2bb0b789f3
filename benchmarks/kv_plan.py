"""KV planning beside vllm-ascend's: one rank, block 16, from Python lists to finished results."""

import random
import time
import timeit
import tracemalloc
from types import SimpleNamespace

from eeplan import Layout, Model, kv
from eeplan.views import Table
from tests.peers import ascend_kv
from tests.peers.ascend_kv import Side

BLOCK = 16
GQA, MLA = Model.preset("llama-3.1-70b"), Model.preset("deepseek-v3")
CASES = {
    "GQA tp8 -> tp2": (GQA, Side(8), Side(2)),
    "MLA tp8 pcp2 dcp8 -> tp4 dcp4": (MLA, Side(8, 2, 8), Side(4, 1, 4)),
}


def best(*functions, rounds=60):
    """Each function's best time a call, in microseconds, from interleaved rounds of about 2 ms."""
    counts = [max(1, int(0.002 / timeit.timeit(function, number=1))) for function in functions]
    times = [[timeit.timeit(f, number=n) / n for f, n in zip(functions, counts, strict=True)] for _ in range(rounds)]
    return [min(column) * 1e6 for column in zip(*times, strict=True)]


def table(tokens, side):
    blocks = -(-tokens // (BLOCK * side.pcp * side.dcp))
    return random.sample(range(4 * blocks), blocks)


def plan(model, *sides):
    return kv.plan_routes(model, *(Layout(**side._asdict(), block_size=BLOCK) for side in sides))


def split(theirs, name, tokens):
    model, p, d = CASES[name]
    routes, src, dst = plan(model, p, d), table(tokens, p), table(tokens, d)
    worker, meta = ascend_kv.worker(model.groups[0].heads, p, d, 0, BLOCK), ascend_kv.step(d, src, dst, tokens)
    calls = (
        lambda: routes.bind(range(tokens), src, dst).sends(0),
        lambda: theirs._get_kv_split_metadata(worker, meta, 0, "r", 0),
    )
    (leg,), (task,) = calls[0](), calls[1]().values()
    assert (leg.dst_slots // BLOCK).tolist() == task["remote_block_ids"]
    return row(f"{name}, {tokens // 1024}k tokens", *best(*calls))


def descriptors(theirs, tokens=128 * 1024):
    """Equal tp, so that both sides give a descriptor for each block of each tensor of each layer."""
    side = Side(8)
    routes, src, dst = plan(GQA, side, side), table(tokens, side), table(tokens, side)
    memory = kv.Memory.dense(GQA, routes.prefill, 0, 4 * len(src))
    layers = {
        key.layer: SimpleNamespace(kv_caches_base_addr=[key.address, value.address], block_len=[key.block_stride] * 2)
        for key, value in zip(memory.buffers[::2], memory.buffers[1::2], strict=True)
    }
    worker = SimpleNamespace(
        kv_cache_specs=[None], layer_metadata=layers, pd_head_ratio=1, enable_kv_quant=False, enable_c8_quant=False
    )
    meta = SimpleNamespace(local_block_ids=[src], remote_block_ids=[dst], remote_layer_metadata=layers)

    def ours():
        return kv.plan_descriptors(*routes.bind(range(tokens), src, dst).sends(0), memory, memory)

    def loop():
        return [theirs.get_transfer_meta(worker, SimpleNamespace(layer_name=layer), "r", meta, 0) for layer in layers]

    assert ours().total_bytes == sum(sum(lengths) for _, _, lengths in loop())
    return row(f"{len(ours()):,} descriptors, 128k tokens", *best(ours, loop, rounds=3))


def row(case, ours, theirs):
    return {
        "case": case,
        "eeplan (us)": round(ours),
        "vllm-ascend (us)": round(theirs),
        "ratio": round(theirs / ours, 1),
    }


def scaling():
    routes, tokens = plan(GQA, Side(8), Side(2)), 2**20
    src, dst = table(tokens, Side(1)), table(tokens, Side(1))
    chunks = [range(start, start + 8192) for start in (0, tokens - 8192)]
    first, last = best(*(lambda c=c: routes.bind(c, src, dst, request=range(tokens)).sends(0) for c in chunks))
    print(f"8k chunk of a 1M prompt: first {first:.0f} us, last {last:.0f} us")
    tracemalloc.start()
    (leg,) = routes.bind(range(tokens), src, dst).sends(0)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"1M tokens: {3 * leg.lengths.nbytes:,} bytes of output, {kept:,} kept, {peak:,} at the peak")
    for prefill, decode in (
        (Layout(tp=16, pp=8, pcp=8, dcp=4), Layout(tp=64, pp=4, pcp=4, dcp=8)),
        (Layout(tp=32, pcp=32, dcp=32, interleave=1), Layout(tp=1024)),
    ):
        start = time.perf_counter()
        routes = kv.plan_routes(MLA, prefill, decode)
        planned = time.perf_counter()
        legs = routes.bind(range(2**17), src, dst).receives(1023)
        print(
            f"routes, 1,024 ranks a side: {(planned - start) * 1e3:.0f} ms; "
            f"a rank's first {len(legs)} legs: {(time.perf_counter() - planned) * 1e3:.0f} ms"
        )


def main():
    random.seed(0)
    theirs = ascend_kv.load()
    print(Table.of([*(split(theirs, name, n * 1024) for name in CASES for n in (4, 128)), descriptors(theirs)]))
    scaling()


if __name__ == "__main__":
    main()
