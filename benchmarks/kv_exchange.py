"""What a serving process feels of the exchange: a busy main thread, waiting requests, many peers, Mooncake's checks.

    python -m benchmarks.kv_exchange [busy] [waiting] [peers] [mooncake]

Each part measures both sides of its ratio in one run, over loopback.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import threading
import time

import numpy as np
import torch

from eeexec.kv import Cache, Receiver, Sender
from eeexec.transports import TRANSPORTS, Setup
from eeplan import CacheGroup, Layout, Model, Part, kv
from tests.transports import isolated

SMALL = Model(1, [CacheGroup("kv", [0], 1, [Part("key", 32), Part("value", 32)])])
PEERS = {"torch": 64, "mooncake": 64, "nixl": 256}


def gpu_pages():
    return (torch.rand(4, 3, 128, 128).transpose(1, 2),)


def cpu_pages():
    """vLLM's CPU back end keeps a head's keys as columns, then its values as rows."""
    keys, values = torch.rand(4, 3, 128, 128).flatten(2).chunk(2, 2)
    return keys.unflatten(2, (-1, 128)).permute(0, 3, 1, 2), values.unflatten(2, (128, -1)).transpose(1, 2)


def busy(_, transport):
    """Both ends are in this process, whose main thread runs Python until the fetch is done."""
    rows = []
    for layers, pages, tokens in [(n, p, t) for n in (30, 94) for p in (gpu_pages, cpu_pages) for t in (256, 200)]:
        model = Model(layers, [CacheGroup("kv", range(layers), 3, [Part("cell", 128, "float32")])])
        layout = Layout(block_size=128)
        source, target = (Cache(model, layout, 0, {n: pages() for n in range(layers)}) for _ in range(2))
        transfer = kv.plan_routes(model, layout, layout).bind(range(tokens), [0, 2], [1, 3])
        seconds = {False: [], True: []}
        with Sender(source, transport=transport) as sender, Receiver(target, transport=transport) as receiver:
            for number in range(16):
                is_busy = number % 2 == 1
                sender.hold(str(number))
                start = time.perf_counter()
                handle = receiver.fetch(str(number), transfer, [sender.address])
                while is_busy and not handle.done():
                    for _ in range(2000):
                        pass
                handle.wait()
                seconds[is_busy].append(time.perf_counter() - start)
        if not torch.equal(target.tensors["kv", layers - 1][0][1], source.tensors["kv", layers - 1][0][0]):
            raise RuntimeError("the cache did not arrive")
        quiet, loaded = (statistics.median(seconds[is_busy][1:]) for is_busy in (False, True))
        rows.append(
            f"{layers} layers, {pages.__name__}, {tokens} tokens: {quiet * 1e3:.0f} ms when quiet, "
            f"{loaded / sys.getswitchinterval():.0f} switch intervals when busy"
        )
    return rows


def waiting(_, transport):
    """A 2 KiB request on a pair with nothing else to do, and on one where 10,000 requests wait on each side."""
    transfer = kv.plan_routes(SMALL, Layout(), Layout()).bind(range(16), [1], [2])
    pairs = [
        [end(Cache.zeros(SMALL, Layout(), 0, 4), transport=transport, timeout=600) for end in (Sender, Receiver)]
        for _ in range(2)
    ]
    sender, receiver = pairs[1]
    for number in range(10_000):
        sender.send(f"unwanted {number}", transfer)
        receiver.receive(f"unsent {number}", transfer, [sender.address])
    seconds = [[], []]
    for _ in range(21):
        for (sender, receiver), times in zip(pairs, seconds, strict=True):
            start = time.perf_counter()
            for _ in range(20):
                sent = sender.send("request", transfer)
                receiver.receive("request", transfer, [sender.address]).wait()
                sent.wait()
            times.append((time.perf_counter() - start) / 20)
    for end in (*pairs[0], *pairs[1]):
        end.close()
    alone, crowded = (statistics.median(times[1:]) for times in seconds)
    return [f"{alone * 1e3:.2f} ms alone, {crowded * 1e3:.2f} ms beside them: {crowded / alone:.2f}x"]


def _footprint():
    return np.array([len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), threading.active_count()])


def peers(me, transport):
    """One sender, in process 0, serves an MLA request to every rank of a large instance, all in process 1."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    count, store = PEERS[transport], me.store(600)
    layout = Layout(tp=count)
    transfer = kv.plan_routes(SMALL, Layout(), layout).bind(range(16), [1], [2])
    if me.rank == 1:
        caches = [Cache.zeros(SMALL, layout, rank, 4) for rank in range(count)]
        ends = [Receiver(cache, transport=transport, staging_bytes=2**16, timeout=300) for cache in caches]
        senders = [json.loads(store.get("address"))]
        store.set("started", "")
        for name in ("first", "second"):
            store.get(name)
            for handle in [end.receive(name, transfer, senders) for end in ends]:
                handle.wait()
        store.set("arrived", str(all((cache.tensors["kv", 0][0][2] == 7).all() for cache in caches)))
        store.get("measured")
        os._exit(0)  # Closing so many engines takes minutes.
    cache = Cache.zeros(SMALL, Layout(), 0, 4)
    cache.tensors["kv", 0][0].fill_(7)
    with Sender(cache, transport=transport, timeout=300) as sender:
        store.set("address", json.dumps(sender.address))
        store.get("started")
        before, seconds = _footprint(), []
        for name in ("first", "second"):
            store.set(name, "")
            start = time.perf_counter()
            sender.send(name, transfer).wait()
            seconds.append(time.perf_counter() - start)
        if store.get("arrived") != b"True":
            raise RuntimeError("the cache did not arrive")
        time.sleep(2)
        descriptors, threads, ours = _footprint() - before
        store.set("measured", "")
    return [
        f"{count} peers: {seconds[0]:.2f} s with the handshakes, then {seconds[1]:.2f} s; for each peer "
        f"{descriptors / count:.1f} descriptors and {(threads - ours) / count:.1f} of the library's threads; "
        f"{ours} more threads of ours in all"
    ]


def mooncake(me, transport):
    """Our link, which checks whom it reaches, beside the library's own call for the same entries."""
    store, buffer = me.store(600), torch.ones(2**24, dtype=torch.uint8)
    regions = (kv.Region(buffer.data_ptr(), len(buffer)),)
    engines = [TRANSPORTS[transport](Setup(sending, "127.0.0.1", buffer, regions, 60)) for sending in (True, False)]
    store.set(f"card {me.rank}", json.dumps([engines[0].card(), buffer.data_ptr()]))
    rows = []
    card, remote = json.loads(store.get(f"card {1 - me.rank}"))
    for engine in engines if me.rank == 0 else ():
        verb, link = "write" if engine.sending else "read", engine.link(engine.card(), card)
        start = time.perf_counter()
        link.connect()
        rows.append(f"connecting to {verb}: {(time.perf_counter() - start) * 1e3:.1f} ms")
        for size in (2**24, 2**18):
            offsets = np.arange(0, 2**24, size)
            entries = [buffer.data_ptr() + offsets, remote + offsets, np.full(len(offsets), size)]
            descriptors = kv.Descriptors(*(entries if engine.sending else (entries[1], entries[0], entries[2])))
            bare = getattr(engine.engine, f"batch_transfer_sync_{verb}")
            seconds = [[], []]
            for _ in range(41):
                start = time.perf_counter()
                link.move(descriptors)
                middle = time.perf_counter()
                if bare("{}:{}".format(*json.loads(card)), *(column.tolist() for column in entries)):
                    raise RuntimeError(f"Mooncake could not {verb}")
                seconds[0].append(middle - start)
                seconds[1].append(time.perf_counter() - middle)
            ours, theirs = (statistics.median(times[1:]) * 1e3 for times in seconds)
            rows.append(
                f"{verb} 16 MiB in {len(offsets)}: {ours:.1f} ms, the bare call {theirs:.1f} ms: {ours / theirs:.2f}x"
            )
    store.set(f"done {me.rank}", "")
    store.get(f"done {1 - me.rank}")
    for engine in engines:
        engine.close()
    return rows


def main():
    parts = {"busy": 1, "waiting": 1, "peers": 2, "mooncake": 2}  # their processes
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--transports", nargs="+", default=list(TRANSPORTS))
    args = parser.parse_args()
    from benchmarks import kv_exchange  # under a name that other processes can import

    for part in args.parts:
        for transport in ["mooncake"] if part == "mooncake" else args.transports:
            rows = [f"skipped: {reason}"] if (reason := isolated.obstacle(transport)) else None
            options = {"timeout": 900, "may_die": [1] if part == "peers" else []}
            for row in (
                rows or isolated.run(transport, getattr(kv_exchange, part), parts[part], transport, **options)[0]
            ):
                print(f"{part:8} {transport:8} {row}", flush=True)


if __name__ == "__main__":
    main()
