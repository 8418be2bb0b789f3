"""A breadth-first search of everything that can happen to a cluster."""

import reprlib
from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

import attrs

from eeplan._values import instance, items, whole
from eeplan.elastic._advance import Advance, checked_advance
from eeplan.elastic._advance import advance as real_advance
from eeplan.elastic._cluster import Cluster, Model, Move
from eeplan.elastic._properties import Properties
from eeplan.elastic._trace import Entry, Trace
from eeplan.elastic._world import World
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record
from eeplan.views._text import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SIZE = 4


@attrs.frozen
class Violation:
    """A broken property, with a shortest run that breaks it."""

    kind: str
    message: str
    trace: Trace


@attrs.frozen
class Exploration(Drawn):
    """What a search found. It stops at the first violation. `example` is a shortest run without a fault."""

    sizes: tuple[int, ...]
    faults: int
    states: int
    transitions: int
    violations: tuple[Violation, ...]
    example: Trace = attrs.field(repr=False)

    def records(self) -> list[Record]:
        return [record for violation in self.violations for record in violation.trace.records()]

    def figure(self) -> "Figure":
        """A timeline of the counterexample, or of `example` if there is none."""
        from eeplan.elastic._picture import of_trace

        if self.violations:
            return of_trace(self.violations[0].trace, f"A shortest counterexample\n{self._headline()}")
        return of_trace(self.example, f"A shortest run without a fault\n{self._headline()}")

    def _headline(self) -> str:
        found = "; ".join(f"{v.kind}: {v.message}" for v in self.violations) or "no violation"
        return (
            f"{' -> '.join(map(str, self.sizes))} with up to {plural(self.faults, 'fault')}: "
            f"{self.states:,} states, {self.transitions:,} transitions, {found}"
        )

    def __str__(self) -> str:
        return "\n\n".join([self._headline(), *(str(violation.trace) for violation in self.violations)])


class _Search:
    def __init__(self, model: Model, first: Cluster) -> None:
        self.model = model
        self.numbers = {first: 0}
        self.clusters = [first]
        self.parents = [0]
        self.edges: list[list[int]] = []

    def expand(self, number: int, moves: Iterable[Move]) -> None:
        targets = []
        for move in moves:
            cluster = self.model.apply(self.clusters[number], move)
            targets.append(self.numbers.setdefault(cluster, len(self.clusters)))
            if targets[-1] == len(self.clusters):
                self.clusters.append(cluster)
                self.parents.append(number)
        self.edges.append(targets)

    def cycle(self) -> list[int]:
        """A path from the start that ends by revisiting a state, or nothing."""
        sources: list[list[int]] = [[] for _ in self.edges]
        for number, targets in enumerate(self.edges):
            for target in targets:
                sources[target].append(number)
        open_ends = [len(targets) for targets in self.edges]
        ended = deque(number for number, count in enumerate(open_ends) if not count)
        while ended:
            for source in sources[ended.popleft()]:
                open_ends[source] -= 1
                if not open_ends[source]:
                    ended.append(source)
        seen, number = set(), 0
        while open_ends[number] and number not in seen:
            seen.add(number)
            number = self._onward(number, open_ends)
        if not seen:
            return []
        loop = [self._onward(number, open_ends)]
        while loop[-1] != number:
            loop.append(self._onward(loop[-1], open_ends))
        return self.path(number) + loop

    def _onward(self, number: int, open_ends: list[int]) -> int:
        return min(target for target in self.edges[number] if open_ends[target])

    def path(self, number: int) -> list[int]:
        path = [number]
        while path[-1]:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def trace(self, title: str, path: list[int]) -> Trace:
        entries: list[Entry] = []
        for step, (source, target) in enumerate(pairwise(path), 1):
            cluster = self.clusters[source]
            move = self.model.moves(cluster)[self.edges[source].index(target)]
            entries += self.model.entries(cluster, move, step)
        return Trace(title, tuple(entries))


def explore(
    sizes: Iterable[int],
    *,
    faults: int = 1,
    minimum: int = 1,
    warm_in_pause: bool = False,
    move_in_pause: bool = False,
    max_states: int = 3_000_000,
    advance: Advance = real_advance,
) -> Exploration:
    """Search every run of back-to-back resizes through `sizes`, such as (2, 4, 3), with up to `faults` faults.

    `minimum` is the fewest engines that hold every expert. Pass `advance` to check a changed protocol.
    A search that outgrows `max_states` proves nothing, and raises `PlanError`.
    """
    minimum, faults = whole("minimum", minimum, 1, MAX_SIZE), whole("faults", faults, 0, 4)
    chain = tuple(whole("size", size, minimum, MAX_SIZE) for size in items("sizes", sizes, 5))
    if len(chain) < 2:
        raise PlanError(f"sizes={reprlib.repr(chain)} has {len(chain)}; give a first size and 1 to 4 more")
    whole("max_states", max_states, 1)
    spare = 1 if instance("move_in_pause", move_in_pause, bool) else None
    world = World.of(chain[0], experts=minimum, slots_per_rank=1, warm_in_pause=warm_in_pause, spare=spare)
    model = Model(checked_advance(advance))
    search = _Search(model, model.start(world, chain[1:], faults))
    properties = Properties(world, chain, faults)
    example, broken, path = 0, None, []
    for number, cluster in enumerate(search.clusters):  # The list grows as it is read.
        if number >= max_states:
            raise PlanError(f"max_states={max_states:,} was passed; raise it, or use fewer faults or resizes")
        moves = model.moves(cluster)
        at_rest = not any(move.certain for move in moves)
        if at_rest and not example and cluster.faults == faults:
            example = number
        if broken := properties.broken(cluster, at_rest):
            path = search.path(number)
            break
        search.expand(number, moves)
    if not broken and (path := search.cycle()):
        broken = "endless", "the run returns to an earlier state, and can do so for ever"
    violations = (Violation(*broken, search.trace(f"{broken[0]}: {broken[1]}", path)),) if broken else ()
    shown = search.trace(" -> ".join(map(str, chain)), search.path(example))
    return Exploration(chain, faults, len(search.clusters), sum(map(len, search.edges)), violations, shown)
