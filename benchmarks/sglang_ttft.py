"""Time to first token through real SGLang servers on a CPU: our back end beside its own, both on Mooncake over TCP.

    tests/sglang/within .venv/bin/python -m benchmarks.sglang_ttft [--rounds 1.0] [--backend nixl]

Two pairs of servers run at once, and take turns with the same fresh prompts. "After prefill" is the part of the time
that follows prefill's last forward pass: what is left of the transfer, and decode's first step.
"""

import argparse
import itertools
import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.sglang import models
from tests.sglang.servers import Decode, Prefill, background

FLAGS = ("--page-size=16", "--max-total-tokens=36000", "--chunked-prefill-size=4096")
FLAGS += ("--disaggregation-decode-retraction-backup=cpu_tensor",)  # no second pool in host memory


class Case(NamedTuple):
    tokens: int
    at_once: int
    rounds: int


class Answer(NamedTuple):
    room: int
    token: int
    start: float
    end: float


class Timing(NamedTuple):
    first_token: float
    after_prefill: float


CASES = (Case(257, 1, 50), Case(2049, 1, 12), Case(257, 16, 6))


def request(prefill, decode, prompt):
    room = prefill.new_room()
    start = time.time()
    first = background.submit(prefill.generate, prompt, 1, **room)
    (token,) = decode.generate(prompt, 1, **room)["output_ids"]
    end = time.time()
    first.result()
    return Answer(room["bootstrap_room"], token, start, end)


def mean_timing(prefill, answers):
    computed = {
        int(room): float(at) for room, at in re.findall(r"room (\d+) computed at (\S+)", prefill.log.read_text())
    }
    return Timing(
        first_token=statistics.mean(answer.end - answer.start for answer in answers),
        after_prefill=statistics.mean(answer.end - computed[answer.room] for answer in answers),
    )


def measure(pairs, case, rounds, seeds):
    """For each pair, the mean timing of each round. Which pair goes first alternates."""
    timings = {name: [] for name in pairs}
    for number in range(rounds):
        prompts = [models.prompt(case.tokens, next(seeds)) for _ in range(case.at_once)]
        tokens = set()
        for name in sorted(pairs, reverse=number % 2 == 1):
            prefill, decode = pairs[name]
            requests = [background.submit(request, prefill, decode, prompt) for prompt in prompts]
            answers = [future.result() for future in requests]
            tokens.add(tuple(answer.token for answer in answers))
            timings[name].append(mean_timing(prefill, answers))
        assert len(tokens) == 1, "the two back ends gave different tokens"
    return timings


def cell(timings, field):
    ours, theirs = ([getattr(timing, field) for timing in timings[name]] for name in ("eeplan", "sglang"))
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], method="inclusive")
    medians = f"{statistics.median(ours) * 1e3:,.0f} ms | {statistics.median(theirs) * 1e3:,.0f} ms"
    return f"{medians} | {ratio:.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=float, default=1.0, help="a factor on the number of rounds")
    parser.add_argument("--backend", default="mooncake_tcp", choices=["mooncake_tcp", "nixl"], help="under ours")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model = models.wide(Path(scratch, "model"))
        pairs = {}
        for name, parts, backend in (("eeplan", "kv", arguments.backend), ("sglang", "", "mooncake_tcp")):
            logs = {kind: Path(scratch, f"{name}-{kind.__name__}.log") for kind in (Prefill, Decode)}
            options = {"parts": parts, "backend": backend, "environment": {"SGLANG_PROBE": "clock"}}
            servers = [kind(log, model, *FLAGS, **options) for kind, log in logs.items()]
            pairs[name] = [stack.enter_context(server) for server in servers]
        for server in itertools.chain(*pairs.values()):
            server.wait()
        seeds = itertools.count()
        measure(pairs, CASES[1], 2, seeds)  # for the handshakes
        print("| Tokens | At once | First token: eeplan | SGLang | Ratio | After prefill: eeplan | SGLang | Ratio |")
        print("|---" * 8 + "|")
        for case in CASES:
            timings = measure(pairs, case, max(2, round(case.rounds * arguments.rounds)), seeds)
            cells = " | ".join(cell(timings, field) for field in Timing._fields)
            print(f"| {case.tokens:,} | {case.at_once} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
