"""The timeline of a run of the resize protocol. Time runs down, with a column for each actor."""

import itertools
import re
from typing import TYPE_CHECKING

import attrs

from eeplan._pictures.resize import TASK_NAMES
from eeplan.elastic import Exploration, Trace
from eeplan.elastic.protocol import Task
from eeplan.views import format_ranges
from eeplan.views._panels import Axis, Lanes, Row, Span, Tone, key_of
from eeplan.views._shown import draw, headline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_STEPS = 60
_GAP = 0.01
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
    "muted": "the store, or not a member",
}
_TASK_BY_VALUE = {task.value: TASK_NAMES[task] for task in Task}
_LIST_OF_IDS = re.compile(r"\[(\d+(?:, \d+)+)\]")


def _in_brief(ids: re.Match[str]) -> str:
    return f"[{format_ranges(sorted(map(int, ids[1].split(', '))))}]"


@attrs.define
class _Column:
    """What is known of one actor so far."""

    state: str = ""
    task: str = ""

    def describe(self, event: str, state: str, effects: str) -> str:
        """Take in the actor's next event, and give the text of its cell."""
        if self.task and event in ("finished", "failed"):
            text = f"{self.task}: {event}"
        else:
            text = _LIST_OF_IDS.sub(_in_brief, event)
        if state and state != self.state:
            text += f" \N{RIGHTWARDS ARROW} {state.replace('_', ' ')}"
            self.state = state
        if started := re.search(r"\brun (\w+)", effects):
            self.task = _TASK_BY_VALUE.get(started[1], started[1])
        return text


def of_exploration(exploration: Exploration) -> "Figure":
    if exploration.violations:
        return _timeline(exploration.violations[0].trace, f"A shortest counterexample\n{headline(exploration)}")
    return _timeline(exploration.example, f"A shortest run without a fault\n{headline(exploration)}")


def of_trace(trace: Trace) -> "Figure":
    return _timeline(trace, trace.title)


def _timeline(trace: Trace, title: str) -> "Figure":
    """A cell has the event, in the colour of the state after it."""
    actors = {entry.actor for entry in trace.entries}
    in_order = sorted(actors, key=lambda name: (name.startswith("member"), len(name), name))
    columns = {actor: _Column() for actor in in_order}
    steps = [
        list(entries) for _, entries in itertools.groupby(trace.entries, lambda entry: (entry.step, entry.seconds))
    ]
    hidden = max(0, len(steps) - _MAX_STEPS)

    spans = []
    names = []
    for lane, entries in enumerate(steps, -hidden):
        texts = {
            entry.actor: columns[entry.actor].describe(entry.event, entry.state, entry.effects) for entry in entries
        }
        if lane < 0:
            continue
        for place, (actor, column) in enumerate(columns.items()):
            if column.state or actor in texts:
                tone = _TONES.get(column.state, "muted")
                spans.append(Span(lane, place + _GAP, place + 1 - _GAP, tone, texts.get(actor, "")))
        began = trace.entries[0].seconds
        now = entries[0].seconds
        names.append(str(entries[0].step) if began is None or now is None else f"{now - began:.3f} s")

    x = Axis("", len(columns) or 1, names=in_order or [""])
    y = Axis("step", len(names) or 1, names=names or [""])
    heading = f"The last {_MAX_STEPS} of {len(steps):,} steps" if hidden else ""
    return draw(title, [Row(heading, [Lanes(spans, x, y, lines=3)], key_of(spans, _KEY))])
