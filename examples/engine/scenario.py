"""Traffic, and the run that the example, its tests and its benchmark share: 2 -> 4 -> 3."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from examples.engine.cluster import Cluster, Request

QUESTIONS = (
    "What is the capital of Australia?",
    "Why is the sky blue?",
    "Name three prime numbers.",
    "How does a compiler work?",
)


def tokenizer(model: str) -> Tokenizer | None:
    path = Path(model, "tokenizer.json")
    return Tokenizer.from_file(str(path)) if path.exists() else None


def prompts(model: str) -> list[list[int]]:
    """The questions as the model's tokens, or fixed numbers for a model without a tokenizer."""
    if (words := tokenizer(model)) is None:
        return [[(7 * row + 3 * at * at) % 64 for at in range(3 + 2 * row)] for row in range(4)]
    turn = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    return [words.encode(turn.format(question)).ids for question in QUESTIONS]


class Traffic:
    """Keeps one request for each prompt in flight."""

    def __init__(self, cluster: Cluster, prompts: list[list[int]], max_tokens: int) -> None:
        self.cluster = cluster
        self.flying = [cluster.submit(prompt, max_tokens) for prompt in prompts]

    def run_until(self, done: Callable[[], object], timeout: float = 600.0) -> None:
        def refill() -> object:
            self.flying = [self.cluster.submit(it.prompt, it.max_tokens) if it.done else it for it in self.flying]
            return done()

        self.cluster.run_until(refill, timeout)

    def run_for(self, rounds: int) -> None:
        """Until about `rounds` more tokens have come for each prompt."""
        target = self._tokens() + rounds * len(self.flying)
        self.run_until(lambda: self._tokens() >= target)

    def settle(self) -> None:
        self.run_until(lambda: self.cluster.coordinator.state.idle)

    def finish(self) -> list[Request]:
        self.cluster.run_until(lambda: all(request.done for request in self.flying))
        return self.cluster.requests

    def _tokens(self) -> int:
        return sum(len(request.tokens) for request in self.cluster.requests)


def resize_under_traffic(traffic: Traffic, *, kill: bool = False, rounds: int = 3) -> list[Request]:
    """Go to 4 engines and then to 3. With `kill`, rank 0 is killed once there are 4, and then replaced."""
    cluster = traffic.cluster

    def resize(size: int) -> None:
        traffic.run_for(rounds)
        cluster.coordinator.resize(size)
        traffic.settle()

    resize(4)
    if kill:
        traffic.run_for(rounds)
        cluster.kill(cluster.coordinator.world.ids[0])
        traffic.run_until(lambda: cluster.coordinator.world.lost)
        traffic.settle()
        resize(4)
    resize(3)
    traffic.run_for(rounds)
    return traffic.finish()


class Agreement(NamedTuple):
    same_requests: int
    tokens_before_a_difference: int
    tokens: int


def _shared_start(ours: list[int], theirs: list[int]) -> int:
    length = min(len(ours), len(theirs))
    return next((at for at in range(length) if ours[at] != theirs[at]), length)


def agreement(requests: list[Request], fixed: list[Request]) -> Agreement:
    """Compares each request with the one in `fixed` that has its prompt."""
    twins = {tuple(request.prompt): request.tokens for request in fixed}
    pairs = [(request.tokens, twins[tuple(request.prompt)]) for request in requests]
    return Agreement(
        same_requests=sum(ours == theirs for ours, theirs in pairs),
        tokens_before_a_difference=sum(_shared_start(ours, theirs) for ours, theirs in pairs),
        tokens=sum(len(ours) for ours, _ in pairs),
    )
