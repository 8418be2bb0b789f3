"""Resizing real vLLM servers, with `EEPLAN=elastic` and without: the gaps and slots of 2 -> 3 -> 2, then each fault.

Run it as `tests/vllm/run --benchmark-resize [speed|faults]`. Both get the same requests, sent to every rank at once as
vLLM needs. Each fault meets a new deployment.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from tests.vllm.deployment import EXPERTS, LAYERS, PROMPTS, REDUNDANT, Deployment, Reply, Traffic, model, stream

SIDES = {"vLLM": "", "eeplan": "elastic"}
PATIENCE = 330  # vLLM waits 300 s for its ranks to prepare.
_folders = itertools.count()


@contextlib.contextmanager
def serving(root: Path, parts: str) -> Iterator[tuple[Deployment, list[list[int]]]]:
    folder = root / str(next(_folders))
    folder.mkdir()
    with Deployment(folder, root / "model", parts=parts) as deployment:
        deployment.ranks[1].wait_until_up()
        yield deployment, deployment.answers()


def grow(deployment: Deployment) -> list[Future[Reply]]:
    asked = deployment.ask(3, (0, 1), prepare_timeout=300)  # vLLM ignores the key, and waits as long.
    deployment.start_joiner(2, 3)
    return asked


def outcome(asked: list[Future[Reply]]) -> str:
    """What rank 0's caller gets, and when."""
    began = time.monotonic()
    if not wait(asked[:1], PATIENCE).done or asked[0].exception():
        return f"no reply in {time.monotonic() - began:.0f} s"
    reply = asked[0].result()
    return f"{reply.code} after {time.monotonic() - began:.0f} s: {reply.text}"


def succeed(asked: list[Future[Reply]]) -> None:
    if any(future.result().code != 200 for future in asked):
        raise RuntimeError(outcome(asked))


# Speed


def speed(root: Path, rounds: int) -> None:
    rows: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
    for side, parts in SIDES.items():
        with serving(root, parts) as (deployment, expected):
            for _ in range(rounds):
                for change in ("none", "2 -> 3", "3 -> 2"):
                    rows[change, side].append(_measure(deployment, expected, change))
    print(f"{LAYERS * (EXPERTS + REDUNDANT) // 2} expert slots on a rank. Median (least-most) of {rounds} rounds.")
    print("| Resize | | Longest gap, s | Within one completion, s | 503s | Slots moved | Tokens a second |")
    print("|---|---|---|---|---|---|---|")
    for (change, side), measured in sorted(rows.items(), key=lambda row: row[0][0]):
        columns = [_spread(values) for values in zip(*measured, strict=True)]
        print(f"| {change} | {side} | {' | '.join(columns)} |")


def _measure(deployment: Deployment, expected: list[list[int]], change: str) -> tuple[float, ...]:
    with Traffic([deployment.ranks[0], deployment.ranks[1]], expected) as traffic:
        traffic.go_on()
        deployment.take_moved()
        began = time.monotonic()
        if change == "2 -> 3":
            succeed(grow(deployment))
        elif change == "3 -> 2":
            succeed(deployment.ask(2, (0, 1, 2)))
            deployment.ranks[2].kill()
        else:
            time.sleep(10)
        if not traffic.go_on():
            raise RuntimeError(f"requests were lost or wrong: {traffic.wrong}")
    tokens = sum(when > began for client in traffic.clients for times in client.times for when in times)
    rate = round(tokens / (time.monotonic() - began))
    return *traffic.longest_gaps(began), traffic.turned_away, deployment.take_moved(), rate


def _spread(values: tuple[float, ...]) -> str:
    median, least, most = (f"{round(value, 2):g}" for value in (statistics.median(values), min(values), max(values)))
    return f"{median} ({least}-{most})"


# Faults


def joiner_never_comes(deployment: Deployment) -> str:
    return outcome(deployment.ask(3, (0, 1), prepare_timeout=300))


def joiner_dies_while_preparing(deployment: Deployment) -> str:
    with deployment.fault(2, "prepare_new_worker", "die"):
        return outcome(grow(deployment))


def prepare_hook_raises(deployment: Deployment) -> str:
    with deployment.fault(1, "prepare_reconfiguration", "raise"):
        return outcome(grow(deployment))


def impossible_and_repeated_requests(deployment: Deployment) -> str:
    return "; ".join(outcome(deployment.ask(size, (0, 1))) for size in (1, 5, 2))


def leaver_has_a_request(deployment: Deployment) -> str:
    succeed(grow(deployment))
    tokens = stream(deployment.ranks[2], PROMPTS[0], 900)
    received = [next(tokens)]
    asked = deployment.ask(2, (0, 1, 2), drain_timeout=600)
    with contextlib.suppress(OSError, KeyError):
        received.extend(tokens)
    return f"{len(received)} of its 900 tokens; {outcome(asked)}"


FAULTS: list[Callable[[Deployment], str]] = [
    joiner_never_comes,
    joiner_dies_while_preparing,
    prepare_hook_raises,
    impossible_and_repeated_requests,
    leaver_has_a_request,
]


def faults(root: Path) -> None:
    print("| Fault | | The caller gets | Size 2 serves on | The next 2 -> 3 |\n|---|---|---|---|---|")
    for fault in FAULTS:
        for side, parts in SIDES.items():
            with serving(root, parts) as (deployment, expected):
                reply = fault(deployment)
                if 2 in deployment.ranks:
                    deployment.ranks[2].kill()
                with Traffic([deployment.ranks[0], deployment.ranks[1]], expected) as traffic:
                    serves_on = "yes" if traffic.go_on(60) else "no"
                name = fault.__name__.replace("_", " ")
                print(f"| {name} | {side} | {reply} | {serves_on} | {outcome(grow(deployment))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=["speed", "faults"], help="default: both")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        model(root / "model")
        if args.table != "faults":
            speed(root, args.rounds)
        if args.table != "speed":
            faults(root)


if __name__ == "__main__":
    main()
