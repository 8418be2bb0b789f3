"""Timelines: of the tasks that a resize plans, and of the events of a run."""

import itertools
from typing import TYPE_CHECKING

from eeplan.elastic._engine import _PREPARE, _SWITCH, Engine, Phase, _begin
from eeplan.elastic._trace import Trace
from eeplan.elastic._world import Resize, Role
from eeplan.views import format_ranges
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone
from eeplan.views._shown import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_STEPS = 80
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("serving", "degraded"), "good"),
    **dict.fromkeys(("preparing", "ready", "gate", "scaling", "prepared"), "soft"),
    **dict.fromkeys(("switching", "roll_call", "recovering"), "accent"),
    **dict.fromkeys(("dead", "stopped", "failed", "unknown"), "bad"),
}
_KEY: dict[Tone, str] = {
    "good": "serves",
    "soft": "prepares; an old member serves meanwhile",
    "accent": "paused",
    "bad": "failed",
    "muted": "outside the world",
}


def _key(spans: list[Span]) -> list[tuple[Tone, str]]:
    return [(tone, meaning) for tone, meaning in _KEY.items() if any(span.tone == tone for span in spans)]


def of_resize(resize: Resize) -> "Figure":
    """A lane for each role, with the tasks that the engine's own machine lists for it."""
    roles: dict[Role, list[int]] = {}
    for member in resize.bridge:
        roles.setdefault(resize.role(member), []).append(member)
    order = {Phase.PREPARING: _PREPARE[Role.NEW], Phase.SWITCHING: _SWITCH}
    work = [
        [(phase, task) for phase in order for task in _begin(Engine(members[0]), resize, phase)[0].tasks]
        for members in roles.values()
    ]
    before, after = ([(p, t) for t in tasks if any((p, t) in each for each in work)] for p, tasks in order.items())
    steps = [*before, None, *after]
    preparing: Tone = "accent" if resize.regroup else "soft"
    spans = []
    for lane, (role, tasks) in enumerate(zip(roles, work, strict=True)):
        first: Tone = "muted" if role is Role.NEW else "accent" if resize.regroup else "good"
        cells: list[tuple[Tone, str]] = [(first, "")]
        for number, step in enumerate(steps):
            paused: Tone = "muted" if role is Role.REMOVING and step not in tasks else "accent"
            name = "ready" if step is None else step[1].value if step in tasks else ""
            cells.append((preparing if number <= len(before) else paused, name))
        cells.append(("muted" if role is Role.REMOVING else "good", ""))
        spans += [Span(lane, at + 0.02, at + 0.98, *cell) for at, cell in enumerate(cells)]
    names = [f"{role.value} {format_ranges(sorted(members))}" for role, members in roles.items()] or [""]
    marks = ["before", *("commit" * (step is None) for step in steps), "after"]
    lanes = Lanes(spans, Axis("order, not duration", len(marks), names=marks), Axis("", len(names), names=names))
    return draw(resize._headline().capitalize(), [Row("What each member does", [lanes], _key(spans))])


def of_trace(trace: Trace, title: str) -> "Figure":
    """Time runs down, with a column for each actor. A cell has the event, in the colour of the state after it."""
    actors = sorted({entry.actor for entry in trace.entries}, key=lambda name: (name != "coordinator", len(name), name))
    steps = [list(entries) for _, entries in itertools.groupby(trace.entries, lambda e: (e.step, e.seconds))]
    hidden, states = max(0, len(steps) - _MAX_STEPS), dict.fromkeys(actors, "")
    spans, names = [], []
    for lane, entries in enumerate(steps, -hidden):
        events = {
            e.actor: e.event + f" \N{RIGHTWARDS ARROW} {e.state}" * (e.state not in ("", states[e.actor]))
            for e in entries
        }
        states |= {entry.actor: entry.state for entry in entries if entry.state}
        if lane < 0:
            continue
        for at, actor in enumerate(actors):
            if states[actor] or actor in events:
                spans.append(
                    Span(lane, at + 0.01, at + 0.99, _TONES.get(states[actor], "muted"), events.get(actor, ""))
                )
        now, start = entries[0].seconds, steps[0][0].seconds
        names.append(str(entries[0].step) if now is None or start is None else f"{now - start:.3f} s")
    x = Axis("", len(actors) or 1, names=actors or [""])
    lanes = Lanes(spans, x, Axis("step", len(names) or 1, names=names or [""]))
    return draw(title, [Row(f"The last {_MAX_STEPS} of {len(steps):,} steps" * bool(hidden), [lanes], _key(spans))])
