"""A seeded soak: kills, freezes, sleeps and cancels in the middle of transfers, and every byte checked everywhere.

    python -m tests.transports.soak [torch] [mooncake] [nixl] [--seed N] [--rounds N]

Two prefill ranks serve three decode instances. All are forked from one process, so their addresses coincide, and
Mooncake has few ports to choose from. A sender spoils its blocks the moment that its handle ends. A receiver blanks
its blocks the moment that it may reuse them, so any later write shows.
"""

import argparse
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from typing import NamedTuple

import torch

from eeexec import ExecError
from eeexec.kv import Cache, Receiver, Sender
from eeexec.transports import TRANSPORTS
from eeplan import CacheGroup, Layout, Model, Part, kv
from tests.transports import isolated

MODEL = Model(4, [CacheGroup("kv", range(4), 2, [Part(name, 256, "float32") for name in ("key", "value")])])
ROUTES = kv.plan_routes(MODEL, Layout(pp=2, block_size=8), Layout(block_size=8))
SENDERS, RECEIVERS = range(2), range(2, 5)
BLOCKS, BLOCKS_EACH = 64, 8
BLANK, SPOILT = 0.0, -1.0
SILENCE, SHORT, LONG = 5.0, 2.0, 90.0  # seconds: the ends' timeout, and the deadlines of hit and of spared requests
FAULTS = ("kill", "freeze", "sleep", "cancel")
WAYS = {
    "torch": [{}] * 3,
    "mooncake": [{"push": True, "min_piece": 0}, {"push": True}, {"push": False, "min_piece": 0}, {}],
    "nixl": [{"min_piece": 0}, {"min_piece": 2**30}],  # Over TCP, UCX may abort a process whose reader has gone.
}


class Request(NamedTuple):
    number: int
    receiver: int
    tokens: int
    src: list[int]
    dst: list[int]
    held: bool
    spared: bool

    def contents(self, layer, part):
        """[token, head, 1]. No two cells of a run are alike, within what a float32 can count."""
        first = ((self.number % 10_000 * 4 + layer) * 2 + part) * 128 + 1
        return torch.arange(first, first + 2 * self.tokens, dtype=torch.float32).view(-1, 2, 1)

    def slots(self, table):
        return [table[token // 8] * 8 + token % 8 for token in range(self.tokens)]


def _retrying(start):
    """In so narrow a range, Mooncake may find no free port at first."""
    for _ in range(50):
        try:
            return start()
        except (ExecError, RuntimeError):
            time.sleep(0.1)
    return start()


class Rank:
    def __init__(self, number, transport, options):
        self.sending = number in SENDERS
        layout, rank = (ROUTES.prefill, number) if self.sending else (ROUTES.decode, 0)
        cache = Cache.zeros(MODEL, layout, rank, BLOCKS)
        self.tensors = {
            (layer, part): tensor.flatten(0, 1)
            for (_, layer), parts in cache.tensors.items()
            for part, tensor in enumerate(parts)
        }
        self.expected = {key: tensor.clone() for key, tensor in self.tensors.items()}
        options |= {"transport": transport, "timeout": SILENCE, "staging_bytes": 8 * 2**15, "secret": "soak"}
        self.end = _retrying(lambda: (Sender if self.sending else Receiver)(cache, **options))

    def address(self):
        return self.end.address

    def fill(self, slots, value):
        for key in self.tensors:
            for tensors in (self.tensors, self.expected):
                tensors[key][slots] = value(*key) if callable(value) else value

    def post(self, request, senders):
        name, timeout = f"r{request.number}", LONG if request.spared else SHORT
        transfer = ROUTES.bind(range(request.tokens), request.src, request.dst)
        if not self.sending:
            return (self.end.fetch if request.held else self.end.receive)(name, transfer, senders, timeout=timeout)
        self.fill(request.slots(request.src), request.contents)
        return self.end.hold(name, timeout=timeout) if request.held else self.end.send(name, transfer, timeout=timeout)

    def run(self, requests, senders, fault, delay):
        """Post, commit `fault` after `delay`, and return each request's error once all are settled."""
        pending = {request.number: (request, self.post(request, senders)) for request in requests}
        start, errors = time.monotonic(), {}
        while pending or fault:
            assert time.monotonic() < start + LONG + 30, f"these never settled: {pending}"
            if fault and time.monotonic() > start + delay:
                self.commit(fault, [handle for request, handle in pending.values() if not request.spared])
                fault = None
            for number, (_, handle) in list(pending.items()):
                if handle.done() and not handle.quarantined:
                    errors[number] = handle.error and str(handle.error)
                    self.settle(*pending.pop(number))
            time.sleep(0.001)
        return errors

    def commit(self, fault, handles):
        if fault == "cancel":
            for handle in handles:
                handle.cancel()
        elif fault == "sleep":
            self.end.unregister()
            _retrying(self.end.register)
        else:
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    def settle(self, request, handle):
        if self.sending:
            self.fill(request.slots(request.src), SPOILT)
            return
        slots = request.slots(request.dst)
        whole = [token for token, slot in enumerate(slots) if slot // 8 not in handle.invalid.get("kv", ())]
        assert handle.error or len(whole) == len(slots)
        for key, tensor in self.tensors.items():
            assert (tensor[slots][whole] == request.contents(*key)[whole]).all(), f"{request} has wrong bytes in {key}"
        self.fill(slots, BLANK)

    def verify(self):
        for key, tensor in self.tensors.items():
            assert torch.equal(tensor, self.expected[key]), f"a stray write has changed {key}"


def _serve(pipe, *arguments):
    rank = Rank(*arguments)
    while pipe.poll(2 * LONG):
        method, *values = pipe.recv()
        pipe.send(getattr(rank, method)(*values))


class Process:
    def __init__(self, *arguments):
        self.pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                _serve(theirs, *arguments)
            except BaseException as error:
                theirs.send(AssertionError(f"rank {arguments[0]}: {error!r}"))
            os._exit(1)
        theirs.close()

    def answer(self):
        assert self.pipe.poll(LONG + 60), "a rank hangs"
        if isinstance(answer := self.pipe.recv(), AssertionError):
            raise answer
        return answer

    def call(self, *message):
        self.pipe.send(message)
        return self.answer()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _requests(draw, first_number, victim):
    src = draw.sample(range(BLOCKS), BLOCKS)
    requests = []
    for receiver in RECEIVERS:
        dst = draw.sample(range(BLOCKS), BLOCKS)
        for _ in range(2):
            tables = ([table.pop() for _ in range(BLOCKS_EACH)] for table in (src, dst))
            spared = victim not in (*SENDERS, receiver)
            tokens, held = draw.randint(1, 8 * BLOCKS_EACH), draw.random() < 0.5
            requests.append(Request(first_number + len(requests), receiver, tokens, *tables, held, spared))
    return requests


def soak(_, transport, seed, rounds):
    """Returns counts of the faults and of the outcomes."""
    if transport == "mooncake":  # This is a network namespace of our own.
        isolated.crowd_ports(24)
    draw, counts = random.Random(seed), Counter()

    def start(number, port=0):
        options = {"port": port} if number in SENDERS else dict(draw.choice(WAYS[transport]))
        return Process(number, transport, options)

    ranks = [start(number) for number in (*SENDERS, *RECEIVERS)]
    try:
        senders = [ranks[number].call("address") for number in SENDERS]
        for turn in range(rounds):
            # Every other round is clean, and shows that all have recovered.
            fault = FAULTS[turn // 2 % len(FAULTS)] if turn % 2 else None
            victim = draw.choice([*SENDERS, *RECEIVERS]) if fault else None
            requests, delay = _requests(draw, 6 * turn, victim), draw.uniform(0, 0.08)
            for number, rank in enumerate(ranks):
                mine = [request for request in requests if number in (*SENDERS, request.receiver)]
                rank.pipe.send(("run", mine, senders, fault if number == victim else None, delay))
            if fault == "freeze":
                os.waitpid(ranks[victim].pid, os.WUNTRACED)
                time.sleep(draw.choice([0.4, 1.5, 1.5, SILENCE + 1]))
                os.kill(ranks[victim].pid, signal.SIGCONT)
            errors = [{} if (fault, n) == ("kill", victim) else rank.answer() for n, rank in enumerate(ranks)]
            if fault == "kill":
                os.waitpid(ranks[victim].pid, 0)
                ranks[victim] = start(victim, senders[victim].port if victim in SENDERS else 0)
            for request in requests:
                failures = [found[request.number] for found in errors if found.get(request.number)]
                assert not (request.spared and failures), f"round {turn}, {fault} of {victim}: {failures}"
                counts["failed" if failures else "succeeded"] += 1
            for rank in ranks:
                rank.call("verify")
            if fault == "freeze":  # What the victim's peers gave up on, it must learn before the next clean round.
                time.sleep(0.3)
            counts[fault or "clean"] += 1
    finally:
        for rank in ranks:
            rank.kill()
    return dict(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("transports", nargs="*", default=list(TRANSPORTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    from tests.transports.soak import soak  # under a name that other processes can import

    for name in args.transports:
        reason = isolated.obstacle(name)
        print(name, reason or isolated.run(name, soak, 1, name, args.seed, args.rounds, timeout=30 * args.rounds)[0])


if __name__ == "__main__":
    main()
