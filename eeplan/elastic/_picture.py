"""Timelines: of the tasks that a resize plans, and of the events of a run."""

import itertools
import re
from typing import TYPE_CHECKING

from eeplan.elastic._tasks import IN_THE_PAUSE, WHILE_SERVING, tasks_of
from eeplan.elastic._trace import Trace
from eeplan.elastic._world import Resize, Role
from eeplan.views import format_ranges
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone
from eeplan.views._shown import draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_STEPS = 60
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("serving", "degraded"), "good"),
    **dict.fromkeys(("preparing", "ready", "gate", "scaling", "prepared"), "soft"),
    **dict.fromkeys(("switching", "roll_call", "recovering"), "accent"),
    **dict.fromkeys(("dead", "stopped", "failed", "unknown"), "bad"),
}
_KEY: dict[Tone, str] = {
    "good": "serves",
    "soft": "prepares (in a planned resize, while serving)",
    "accent": "paused",
    "bad": "failed",
    "muted": "not a member",
}


def _key(spans: list[Span]) -> list[tuple[Tone, str]]:
    return [(tone, meaning) for tone, meaning in _KEY.items() if any(span.tone == tone for span in spans)]


def of_resize(resize: Resize) -> "Figure":
    """A lane for each role, with the tasks that the engine's own machine lists for it."""
    roles: dict[Role, list[int]] = {}
    for member in resize.bridge:
        roles.setdefault(resize.role(member), []).append(member)
    order = {False: WHILE_SERVING[Role.NEW], True: IN_THE_PAUSE[Role.NEW]}
    work = [
        [(in_pause, task) for in_pause in order for task in tasks_of(members[0], resize, paused=in_pause)]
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
            name = "ready" if step is None else step[1].value.replace("_", " ") if step in tasks else ""
            cells.append((preparing if number <= len(before) else paused, name))
        cells.append(("muted" if role is Role.REMOVING else "good", ""))
        spans += [Span(lane, at + 0.02, at + 0.98, *cell) for at, cell in enumerate(cells)]
    names = [f"{role.value} {format_ranges(sorted(members))}" for role, members in roles.items()] or [""]
    marks = ["before", *("commit" * (step is None) for step in steps), "after"]
    x, y = Axis("order, not duration", len(marks), names=marks), Axis("", len(names), names=names)
    row = Row("What each member does", [Lanes(spans, x, y, lines=2)], _key(spans))
    return draw(resize._headline().capitalize(), [row])


def of_trace(trace: Trace, title: str) -> "Figure":
    """Time runs down, with a column for each actor. A cell has the event, in the colour of the state after it."""
    actors = sorted({e.actor for e in trace.entries}, key=lambda name: (name.startswith("member"), len(name), name))
    steps = [list(entries) for _, entries in itertools.groupby(trace.entries, lambda e: (e.step, e.seconds))]
    hidden, states, tasks = max(0, len(steps) - _MAX_STEPS), dict.fromkeys(actors, ""), dict.fromkeys(actors, "")
    spans, names = [], []
    for lane, entries in enumerate(steps, -hidden):
        events = {}
        for entry in entries:
            actor, state = entry.actor, entry.state or states[entry.actor]
            task = tasks[actor] * (entry.event in ("finished", "failed"))
            events[actor] = f"{task} {entry.event}".strip() + f" \N{RIGHTWARDS ARROW} {state}" * (
                state != states[actor]
            )
            started = re.search(r"\brun (\w+)", entry.effects)
            states[actor], tasks[actor] = state, started[1] if started else tasks[actor]
        if lane >= 0:
            spans += [
                Span(lane, at + 0.01, at + 0.99, _TONES.get(states[actor], "muted"), events.get(actor, ""))
                for at, actor in enumerate(actors)
                if states[actor] or actor in events
            ]
            now, start = entries[0].seconds, steps[0][0].seconds
            names.append(str(entries[0].step) if now is None or start is None else f"{now - start:.3f} s")
    x, y = Axis("", len(actors) or 1, names=actors or [""]), Axis("step", len(names) or 1, names=names or [""])
    heading = f"The last {_MAX_STEPS} of {len(steps):,} steps" * bool(hidden)
    return draw(title, [Row(heading, [Lanes(spans, x, y, lines=2)], _key(spans))])
