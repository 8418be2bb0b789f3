"""Strategies for sequences of events. They shrink toward one engine, one resize, no fault and no call."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs
from hypothesis import strategies as st

from eeplan import elastic
from eeplan._values import whole
from eeplan.elastic import protocol as p
from eeplan.elastic._advance import Advance, checked_advance
from eeplan.elastic._cluster import COORDINATOR, Cluster, ResizeMove, SilentStep
from eeplan.elastic._model import ClusterModel
from eeplan.elastic._properties import Broken, ResizeProperties
from eeplan.elastic._trace import Entry

_MAX_MOVES = 20_000


@attrs.frozen
class History:
    """One run of a cluster that starts as `world`, is asked for each of `sizes[1:]`, and has `faults` faults.

    `events` pairs each event with the member that met it, or with None for the coordinator. Give them in order
    to `advance`, beginning from `Engine(member)` and `Coordinator()`, and the run repeats. `violations` holds
    the first of `explore`'s properties that the run broke, if it broke any.
    """

    world: elastic.World = attrs.field(repr=False)
    sizes: tuple[int, ...]
    faults: int
    events: tuple[tuple[int | None, p.Event], ...] = attrs.field(repr=False)
    trace: elastic.Trace = attrs.field(repr=False)
    violations: tuple[elastic.Violation, ...] = attrs.field(repr=False)

    def __str__(self) -> str:
        return str(self.trace)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What hypothesis prints for a failing example."""
        printer.text(str(self))


class _PlannedFault(NamedTuple):
    delay: int  # moves after the fault before it
    choice: int  # among the faults that can happen then


@st.composite
def histories(
    draw: st.DrawFn, *, max_size: int = 6, max_resizes: int = 3, max_faults: int = 2, advance: Advance = elastic.advance
) -> History:
    """Random runs with the faults that `elastic.explore` injects, at sizes too large to search."""
    max_size = whole("max_size", max_size, 1, 12)
    max_resizes = whole("max_resizes", max_resizes, 1, 16)
    minimum = draw(st.integers(1, min(max_size, 2)))
    sizes = tuple(draw(st.lists(st.integers(minimum, max_size), min_size=2, max_size=max_resizes + 1)))
    options = {"warm_in_pause": draw(st.booleans()), "spare": draw(st.sampled_from([None, 1]))}
    world = elastic.World.of(sizes[0], hosts=None, experts=minimum, slots_per_rank=1, **options)
    fault = st.builds(_PlannedFault, st.integers(0, 15 * max(sizes)), st.integers(0, 999))
    faults = draw(st.lists(fault, max_size=whole("max_faults", max_faults, 0, 16)))
    order = draw(st.lists(st.integers(0, 15), min_size=1, max_size=20))

    model = ClusterModel(checked_advance(advance))
    properties = ResizeProperties(world, sizes, len(faults), model.conditions)
    first = model.start(world, sizes[1:], len(faults))
    met = 0
    events: list[tuple[int, p.Event]] = [(key, p.Observed(p.Ledger.of(world))) for key in (*world.ids, COORDINATOR)]
    entries: list[Entry] = []
    broken: Broken | None = "endless", "the run returns to an earlier state, or does not end"
    for step, (cluster, at_rest, move) in enumerate(_walk(model, first, faults, order), 1):
        if (found := properties.broken(cluster, at_rest)) or move is None:
            broken = found
            break
        events += [(key, event) for key, event in move.events if not isinstance(event, SilentStep)]
        entries += model.entries(cluster, move, step)
        if move.fault:
            met += 1
    trace = elastic.Trace(": ".join(broken) if broken else " -> ".join(map(str, sizes)), tuple(entries))
    return History(world, sizes, met, _started(events), trace, (elastic.Violation(*broken, trace),) if broken else ())


def _walk(
    model: ClusterModel, cluster: Cluster, faults: list[_PlannedFault], order: list[int]
) -> Iterator[tuple[Cluster, bool, ResizeMove | None]]:
    """Each state, whether it is at rest, and the move from it: None at the end."""
    seen: set[Cluster] = set()
    turns = itertools.cycle(order)
    waited = 0
    while cluster not in seen and len(seen) < _MAX_MOVES:
        seen.add(cluster)
        moves = model.moves(cluster._replace(faults=0))
        at_rest = not any(move.certain for move in moves)
        move = None if at_rest else moves[next(turns) % len(moves)]
        next_fault = faults[-cluster.faults] if cluster.faults else None
        if next_fault and (at_rest or waited >= next_fault.delay):
            move = _fault(model.moves(cluster), next_fault.choice) or move
            waited = 0
        else:
            waited += 1
        yield cluster, at_rest, move
        if move:
            cluster = model.apply(cluster, move)


def _fault(moves: Iterable[ResizeMove], choice: int) -> ResizeMove | None:
    """A kind first, then one of that kind: a collective has so many ways to tear that they would drown the rest."""
    kinds: dict[object, list[ResizeMove]] = {}
    for move in (move for move in moves if move.fault):
        kinds.setdefault((move.store_dies, frozenset(type(event) for _, event in move.events)), []).append(move)
    if not kinds:
        return None
    kind = list(kinds.values())[choice % len(kinds)]
    return kind[choice // len(kinds) % len(kind)]


def _started(events: list[tuple[int, p.Event]]) -> tuple[tuple[int | None, p.Event], ...]:
    starts = [(key, p.Started()) for key in dict.fromkeys(key for key, _ in events)]
    return tuple((None if key == COORDINATOR else key, event) for key, event in (*starts, *events))


def sleep_calls(*, max_calls: int = 12) -> st.SearchStrategy[list[tuple[str, dict[str, Any]]]]:
    """Calls to a `Sleeper` as (method, keywords): sleeps, partial wakes, and the beginnings and ends of resizes.

    They come in any order, so some are to be refused.
    """
    tags = st.none() | st.lists(st.sampled_from(["weights", "kv_cache"]), unique=True).map(tuple)
    calls: list[tuple[str, dict[str, st.SearchStrategy[Any]]]] = [
        ("sleep", {"level": st.integers(0, 2), "tags": tags}),
        ("wake", {"tags": tags}),
        ("begin_resize", {}),
        ("end_resize", {}),
    ]
    call = st.one_of([st.tuples(st.just(name), st.fixed_dictionaries(keywords)) for name, keywords in calls])
    return st.lists(call, max_size=whole("max_calls", max_calls))
