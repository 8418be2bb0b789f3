"""Moving a scattered cache, beside the same library's one contiguous write and its write for each piece.

    python -m benchmarks.kv_move [torch] [mooncake] [nixl]

Two prefill processes and one decode process talk over loopback. A "block" is one page of one layer's keys on
a prefill rank. Our time runs from block tables to verified-complete handles; the library's covers only its
call. All are interleaved, and each figure is the median of its repeats. A contiguous write is much
faster when its two ends get a core each, so "best/best" compares the best repeats instead. "ceiling" is what that
ratio would be if our cheapest repeat kept every core busy: above it, only less processor time helps.
"""

import argparse
import contextlib
import json
import os
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from eeexec.kv import Cache, Receiver, Sender
from eeexec.transports import TRANSPORTS, Setup
from eeplan import CacheGroup, Layout, Model, Part, kv
from eeplan.views import Table
from tests.transports import isolated

BYTES, LAYERS, HEAD = 128 * 2**20, 16, 128
PIECES = 1024  # Pieces are slow, so only this many are timed.
DECODE = 2  # the process; the others are prefill ranks
SHAPES = {65_536: (64, 4), 4096: (16, 1)}  # block bytes: tokens, and heads on a prefill rank
CASES = [(size, tp, order) for size in SHAPES for tp, order in ((1, "NHD"), (2, "NHD"), (2, "HND"))]


def make_cache(model, layout, rank, blocks, order):
    heads = model.groups[0].heads // layout.tp

    def tensor():
        shape = (blocks, layout.block_size, heads) if order == "NHD" else (blocks, heads, layout.block_size)
        pages = torch.randint(2**15, (*shape, 1), dtype=torch.int16).repeat(1, 1, 1, HEAD).view(torch.bfloat16)
        return pages if order == "NHD" else pages.transpose(1, 2)

    return Cache(model, layout, rank, {layer: (tensor(), tensor()) for layer in range(LAYERS)})


def swap(group, value):
    """Every process's `value`."""
    text = torch.zeros(3, 2**16, dtype=torch.uint8)
    encoded = json.dumps(value).encode().ljust(2**16)
    dist.all_gather(list(text), torch.frombuffer(bytearray(encoded), dtype=torch.uint8), group=group.process_group)
    return [json.loads(row.numpy().tobytes()) for row in text]


def bare_library(me, group, name, stack):
    """A function that writes pieces of a flat buffer from process 0 to decode, with nothing in between."""
    flat = torch.ones(BYTES, dtype=torch.uint8)
    regions = (kv.Region(flat.data_ptr(), BYTES),)
    transport = TRANSPORTS[name](Setup(me.rank != DECODE, "127.0.0.1", flat, regions, 60.0))
    stack.callback(transport.close)
    cards = swap(group, [transport.card(), flat.data_ptr()])
    if me.rank == 1:
        return lambda offsets, size: None
    link = transport.link(cards[me.rank][0], cards[DECODE - me.rank][0])
    stack.callback(link.close)

    def write(offsets, size):
        if name == "torch":  # All are posted before any is awaited.
            post = dist.isend if me.rank == 0 else dist.irecv
            pieces = [flat[offset : offset + size] for offset in offsets.tolist()]
            for work in [post(piece, group=group.process_group, **peer) for piece in pieces]:
                work.wait()
        elif name == "mooncake" and me.rank == 0 and len(offsets) > 1:  # Our link would write them one by one.
            host, port, *_ = json.loads(cards[DECODE][0])
            for batch in np.array_split(offsets, -(-len(offsets) // 256)):
                ends = [(cards[rank][1] + batch).tolist() for rank in (0, DECODE)]
                if transport.engine.batch_transfer_sync_write(f"{host}:{port}", *ends, [size] * len(batch)):
                    raise RuntimeError("Mooncake could not write")
        elif me.rank == 0:
            link.move(kv.Descriptors(cards[0][1] + offsets, cards[DECODE][1] + offsets, np.full(len(offsets), size)))

    peer = {"group_dst": DECODE} if me.rank == 0 else {"group_src": 0}
    return write


def bare_loop(me, group, size):
    """The most that staging can reach on gloo: gather, send and scatter in 4 MiB packs, with no plan and no message."""
    if me.rank == 1:
        return lambda: None
    blocks, pack = torch.ones(2 * BYTES // size, size, dtype=torch.uint8), torch.ones(2**22 // size, size).byte()
    indices = torch.randperm(len(blocks))[: BYTES // size].split(len(pack))
    items = [tensor.numpy().view(f"V{size}")[:, 0] for tensor in (blocks, pack)]

    def loop():
        for index in indices:
            if me.rank == 0:
                group.process_group.send([torch.index_select(blocks, 0, index, out=pack)], DECODE, 0).wait()
            else:
                group.process_group.recv([pack], 0, 0).wait()
                items[0][index.numpy()] = items[1]

    return loop


class Timing(NamedTuple):
    seconds: float
    processor_seconds: float  # of all three processes


def timed(group, call):
    dist.barrier(group=group.process_group)
    processor_start = time.process_time()
    start = time.perf_counter()
    call()
    seconds = max(swap(group, time.perf_counter() - start))
    return Timing(seconds, sum(swap(group, time.process_time() - processor_start)))


def summary(timings, size):
    """A row of the table, from each contender's repeats."""
    median = {who: statistics.median(each.seconds for each in repeats) for who, repeats in timings.items()}
    best = {who: min(each.seconds for each in repeats) for who, repeats in timings.items()}
    processor = {who: min(each.processor_seconds for each in repeats) for who, repeats in timings.items()}
    all_by_piece = median["by piece"] * BYTES / (PIECES * size)
    cores = len(os.sched_getaffinity(0))
    return {
        "GB/s": round(BYTES / median["ours"] / 1e9, 2),
        "over contiguous": round(median["contiguous"] / median["ours"], 2),
        "over by piece": round(all_by_piece / median["ours"], 1),
        "best/best": round(best["contiguous"] / best["ours"], 2),
        "bare loop's": round(best["contiguous"] / best["bare loop"], 2) if "bare loop" in best else "",
        "CPU ms": round(processor["ours"] * 1e3),
        "contiguous CPU ms": round(processor["contiguous"] * 1e3),
        "ceiling": round(best["contiguous"] / (processor["ours"] / cores), 2),
    }


def measure(me, group, name, write, case, repeats, options):
    size, tp, order = case
    block_size, heads = SHAPES[size]
    model = Model(LAYERS, [CacheGroup("kv", range(LAYERS), heads * tp, [Part("key", HEAD), Part("value", HEAD)])])
    routes = kv.plan_routes(model, Layout(tp=tp, block_size=block_size), Layout(block_size=block_size))
    used = BYTES // (2 * LAYERS * size * tp)
    random = np.random.default_rng(0)
    tables = [random.permutation(2 * used)[:used].tolist() for _ in range(2)]
    offsets = [random.permutation(BYTES // size)[:PIECES] * size for _ in range(repeats + 1)]
    if me.rank == DECODE:
        cache = make_cache(model, routes.decode, 0, 2 * used, order)
        end = Receiver(cache, transport=name, **options)
    else:
        cache = make_cache(model, routes.prefill, me.rank, 2 * used, order) if me.rank < tp else None
        end = cache and Sender(cache, transport=name)
    senders = swap(group, getattr(end, "address", None))

    def ours():
        transfer = routes.bind(range(used * block_size), *tables)
        if me.rank == DECODE:
            end.receive("request", transfer, senders).wait()
        elif end:
            end.send("request", transfer).wait()

    calls = {
        "ours": ours,
        "contiguous": lambda: write(np.zeros(1, int), BYTES),
        "by piece": lambda: write(offsets.pop(), size),
    }
    if name == "torch":
        calls["bare loop"] = bare_loop(me, group, size)
    with end or contextlib.nullcontext():
        _warm_up, *rounds = [{who: timed(group, call) for who, call in calls.items()} for _ in range(repeats + 1)]
    keys = cache and cache.tensors["kv", LAYERS - 1][0][tables[me.rank == DECODE]].view(torch.int16)
    sums = swap(group, cache and keys.sum((0, 1, 3)).tolist())
    if [n for rank in range(tp) for n in sums[rank]] != sums[DECODE]:
        raise RuntimeError("the cache did not arrive")
    timings = {who: [each[who] for each in rounds] for who in calls}
    return {"block": f"{size // 1024} KB", "tp": f"{tp} -> 1", "order": order, **summary(timings, size)}


def process(me, name, cases, repeats, options):
    group = me.group(timeout=300)
    with contextlib.ExitStack() as stack:
        write = bare_library(me, group, name, stack)
        return [measure(me, group, name, write, case, repeats, options) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("transports", nargs="*", default=list(TRANSPORTS))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--receiver", type=json.loads, default={}, help="Receiver's options, as JSON")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="rows to run, from 0")
    args = parser.parse_args()
    cases = [CASES[n] for n in args.cases]
    from benchmarks.kv_move import process  # under a name that other processes can import

    for name in args.transports:
        if reason := isolated.obstacle(name):
            print(f"{name}: skipped: {reason}")
            continue
        rows = isolated.run(name, process, 3, name, cases, args.repeats, args.receiver, timeout=900)[0]
        print(Table.of(rows, name))


if __name__ == "__main__":
    main()
