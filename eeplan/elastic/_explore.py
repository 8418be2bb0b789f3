"""A search of everything that can happen to a cluster that resizes."""

from collections.abc import Iterable, Sequence

import attrs

from eeplan._search import Search, outcome
from eeplan._values import brief, instance, items, whole
from eeplan.elastic._advance import Advance, checked_advance
from eeplan.elastic._advance import advance as real_advance
from eeplan.elastic._cluster import Cluster, Conditions, ResizeMove
from eeplan.elastic._model import ClusterModel
from eeplan.elastic._properties import ResizeProperties
from eeplan.elastic._trace import Trace
from eeplan.elastic._world import World
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record
from eeplan.views._text import plural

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

    def _headline(self) -> str:
        found = outcome(self.states, self.transitions, ((v.kind, v.message) for v in self.violations))
        return f"{' -> '.join(map(str, self.sizes))} with up to {plural(self.faults, 'fault')}: {found}"

    def __str__(self) -> str:
        return "\n\n".join([self._headline(), *(str(violation.trace) for violation in self.violations)])


def explore(
    sizes: Iterable[int],
    *,
    faults: int = 1,
    minimum: int = 1,
    warm_in_pause: bool = False,
    move_in_pause: bool = False,
    hold: bool = False,
    replace: bool = False,
    sleep: bool = False,
    own_groups: bool = False,
    vote_every: int = 1,
    max_states: int = 3_000_000,
    advance: Advance = real_advance,
) -> Exploration:
    """Search every run of back-to-back resizes through `sizes`, such as (2, 4, 3), with up to `faults` faults.

    `minimum` is the fewest engines that hold every expert. Pass `advance` to check a changed protocol.
    A search that outgrows `max_states` proves nothing, and raises `PlanError`.

    hold: each resize is held until the operator commits it.
    replace: a store or a coordinator that dies is replaced.
    sleep: the engines may sleep once.
    own_groups: engines, like vLLM's, have their groups in workers that report one by one, move experts only in the
        pause, and cannot regroup.
    vote_every: only one step in this many carries a vote.
    """
    minimum = whole("minimum", minimum, 1, MAX_SIZE)
    faults = whole("faults", faults, 0, 4)
    chain = tuple(whole("size", size, minimum, MAX_SIZE) for size in items("sizes", sizes, 5))
    if len(chain) < 2:
        raise PlanError(f"sizes={brief(chain)} has {len(chain)}", "give a first size and 1 to 4 more", field="sizes")
    whole("max_states", max_states, 1)
    conditions = Conditions(
        hold=instance("hold", hold, bool),
        replace=instance("replace", replace, bool),
        sleep=instance("sleep", sleep, bool),
        own_groups=instance("own_groups", own_groups, bool),
        vote_every=whole("vote_every", vote_every, 1, 64),
    )
    spare = 1 if instance("move_in_pause", move_in_pause, bool) or own_groups else None
    world = World.of(
        chain[0], experts=minimum, slots_per_rank=1, warm_in_pause=warm_in_pause, spare=spare, regroups=not own_groups
    )
    model = ClusterModel(checked_advance(advance), conditions)
    search = Search(model, model.start(world, chain[1:], faults))
    properties = ResizeProperties(world, chain, faults, conditions)
    faultless_ends = []

    def judge(cluster: Cluster, moves: Sequence[ResizeMove]) -> tuple[str, str] | None:
        at_rest = not any(move.certain for move in moves)
        if at_rest and cluster.faults == faults:
            faultless_ends.append(search.numbers[cluster])
        return properties.broken(cluster, at_rest)

    def trace(title: str, path: list[int]) -> Trace:
        steps = enumerate(search.steps(path), 1)
        return Trace(title, tuple(entry for n, (cluster, move) in steps for entry in model.entries(cluster, move, n)))

    violations: tuple[Violation, ...] = ()
    if broken := search.run(judge, max_states):
        violations = (Violation(broken.kind, broken.message, trace(f"{broken.kind}: {broken.message}", broken.path)),)
    example = trace(" -> ".join(map(str, chain)), search.path(min(faultless_ends, default=0)))
    return Exploration(chain, faults, len(search.states), search.transitions, violations, example)
