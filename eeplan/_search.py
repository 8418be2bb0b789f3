"""A breadth-first search of everything that can happen to a system of machines."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, Protocol, TypeVar

from eeplan.errors import PlanError

State = TypeVar("State", bound=Hashable)
Move = TypeVar("Move")


class System(Protocol[State, Move]):
    def moves(self, state: State, /) -> Sequence[Move]:
        """All that can happen next, in an order that depends on `state` alone."""

    def apply(self, state: State, move: Move, /) -> State: ...


class Broken(NamedTuple):
    """A property that fails at the end of `path`, a shortest list of state numbers that shows it."""

    kind: str
    message: str
    path: list[int]


def outcome(states: int, transitions: int, violations: Iterable[tuple[str, str]]) -> str:
    """What a search found, in one line. A violation is a (kind, message)."""
    found = "; ".join(f"{kind}: {message}" for kind, message in violations) or "no violation"
    return f"{states:,} states, {transitions:,} transitions, {found}"


class Search(Generic[State, Move]):
    def __init__(self, system: System[State, Move], first: State) -> None:
        self._system = system
        self.numbers = {first: 0}
        self.states = [first]
        self._parents = [0]
        self._edges: list[list[int]] = []

    @property
    def transitions(self) -> int:
        return sum(map(len, self._edges))

    def run(self, judge: Callable[[State, Sequence[Move]], tuple[str, str] | None], max_states: int) -> Broken | None:
        """Stop at the first state of which `judge` returns a (kind, message). A run that never ends is broken too."""
        for number, state in enumerate(self.states):  # The list grows as it is read.
            if number >= max_states:
                raise PlanError(
                    f"max_states={max_states:,} was passed",
                    "raise it, or use fewer faults or a smaller case",
                    field="max_states",
                )
            moves = self._system.moves(state)
            if found := judge(state, moves):
                return Broken(*found, self.path(number))
            self._edges.append([self._number(self._system.apply(state, move), number) for move in moves])
        if cycle := self._cycle():
            return Broken("endless", "the run returns to an earlier state, and can do so for ever", cycle)
        return None

    def path(self, number: int) -> list[int]:
        path = [number]
        while path[-1]:
            path.append(self._parents[path[-1]])
        return path[::-1]

    def steps(self, path: list[int]) -> Iterator[tuple[State, Move]]:
        """Each state on `path`, with the move that leaves it."""
        for source, target in pairwise(path):
            state = self.states[source]
            yield state, self._system.moves(state)[self._edges[source].index(target)]

    def _number(self, state: State, parent: int) -> int:
        number = self.numbers.setdefault(state, len(self.states))
        if number == len(self.states):
            self.states.append(state)
            self._parents.append(parent)
        return number

    def _cycle(self) -> list[int]:
        """A path from the start that ends by revisiting a state, or nothing."""
        sources: list[list[int]] = [[] for _ in self._edges]
        for number, targets in enumerate(self._edges):
            for target in targets:
                sources[target].append(number)
        open_ends = [len(targets) for targets in self._edges]
        ended = deque(number for number, count in enumerate(open_ends) if not count)
        while ended:
            for source in sources[ended.popleft()]:
                open_ends[source] -= 1
                if not open_ends[source]:
                    ended.append(source)
        if not open_ends[0]:
            return []
        seen = set()
        number = 0
        while number not in seen:
            seen.add(number)
            number = self._onward(number, open_ends)
        loop = [self._onward(number, open_ends)]
        while loop[-1] != number:
            loop.append(self._onward(loop[-1], open_ends))
        return self.path(number) + loop

    def _onward(self, number: int, open_ends: list[int]) -> int:
        return min(target for target in self._edges[number] if open_ends[target])
