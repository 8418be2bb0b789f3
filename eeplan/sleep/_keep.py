"""What a worker can keep. A graph replays against addresses, so it stays good while all that it uses keeps its own."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from eeplan._values import brief, instance
from eeplan.errors import PlanError
from eeplan.sleep._names import names, names_field

_UNDECLARED = "keep.graphs does not name it"


def _graphs(given: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    try:
        uses = dict(given.items() if isinstance(given, Mapping) else given)
    except (TypeError, ValueError):
        cure = "map each set of graphs to the groups that it uses, as in {'main': ['tp', 'ep']}"
        raise PlanError(f"graphs={brief(given)} is not a mapping", cure, field="graphs") from None
    return tuple((instance("graphs", graph, str), names(f"graphs[{graph!r}]", used)) for graph, used in uses.items())


@attrs.frozen(kw_only=True)
class Keep:
    """A worker's promises of what stays in place, by the names that its `Worker` gives them.

    graphs: each set of graphs that may be kept, with all the groups that it uses. It is taken to use all memory and
        all derived state.
    groups: groups that a sleep leaves alone.
    suspend: groups that a sleep suspends: they give up their buffers, and resume as the same communicator.
    addresses: memory tags, and derived state, that a wake brings back at the same addresses.
    through_resize: what a resize leaves at its address, and fit for the new size: groups, and "weights" if experts
        move in place.
    """

    graphs: tuple[tuple[str, tuple[str, ...]], ...] = attrs.field(default=(), converter=_graphs)
    groups: tuple[str, ...] = names_field(sort=True)
    suspend: tuple[str, ...] = names_field(sort=True)
    addresses: tuple[str, ...] = names_field(sort=True)
    through_resize: tuple[str, ...] = names_field(sort=True)

    def __attrs_post_init__(self) -> None:
        for name in self.suspend:
            if name in self.groups:
                raise PlanError(f"suspend names {name!r}, as does groups", "name it in one of them", field="suspend")


def check_aliases(keep: Keep, anchor: str | None, identities: Mapping[str, object]) -> None:
    """Refuse a group that has two names, unless a sleep leaves it alone under both."""
    for name in (*keep.groups, *keep.suspend):
        for other, identity in identities.items():
            both_stay = name in keep.groups and other in (*keep.groups, anchor)
            if identity == identities[name] and other != name and not both_stay:
                cause = f"groups {name!r} and {other!r} are one object, which keep would treat in two ways"
                raise PlanError(cause, "give it one name", field="keep")


def why_not_through_sleep(keep: Keep, graph: str, destroyed: Collection[str], freed: Collection[str]) -> str:
    """Why `graph` cannot outlive those groups, and that memory and derived state. Empty if it can."""
    uses = dict(keep.graphs)
    if graph not in uses:
        return _UNDECLARED
    for group in uses[graph]:
        if group in destroyed:
            return f"its group {group!r} is destroyed: neither keep.groups nor keep.suspend names it"
    for name in freed:
        if name not in keep.addresses:
            return f"{name!r} may come back at other addresses: keep.addresses does not name it"
    return ""


def why_not_through_resize(keep: Keep, graph: str, replaced: Collection[str]) -> str:
    """Why `graph` cannot outlive a resize that has replaced those groups. Empty if it can."""
    uses = dict(keep.graphs)
    if graph not in uses:
        return _UNDECLARED
    for group in uses[graph]:
        if group in replaced:
            return f"its group {group!r} is replaced"
    for name in (*uses[graph], "weights"):
        if name not in keep.through_resize:
            return f"{name!r} may have changed in the resize: keep.through_resize does not name it"
    return ""
