"""What a picture shows, as plain values. A picture is a title over rows of panels; `_draw` renders it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Tone = Literal["main", "soft", "accent", "good", "bad", "muted"]
Cell = tuple[int, int]  # row, column


class Axis(NamedTuple):
    """A scale from `start` to `stop`. Item `i` covers `i` to `i + 1`, and is called `names[i]` or by its number."""

    label: str
    stop: float
    start: float = 0
    unit: Literal["item", "number", "bytes", "log", "ratio"] = "item"
    names: Sequence[str] = ()


class Span(NamedTuple):
    """A stretch of one lane. Its `text` is shown if there is room."""

    lane: int
    start: float
    stop: float
    tone: Tone = "main"
    text: str = ""


class Lanes(NamedTuple):
    """Spans along `x`, in one lane for each item of `y`: bars, holdings, address ranges or a timeline.

    Named lanes are tall enough for `lines` of text.
    """

    spans: Sequence[Span]
    x: Axis
    y: Axis
    title: str = ""
    ticks: Literal["left", "right", "none"] = "left"
    weight: float = 1
    lines: int = 1


class Grid(NamedTuple):
    """Cells coloured on the scale of `value`; the others stay blank.

    Cells that are a `flow` from their row to their column are drawn as bands, if there are few enough.
    """

    cells: Mapping[Cell, float]
    x: Axis
    y: Axis
    value: Axis
    title: str = ""
    ticks: Literal["left", "right", "none"] = "left"
    weight: float = 1
    flow: bool = False
    marked: Collection[Cell] = ()

    @property
    def banded(self) -> bool:
        return self.flow and max(self.x.stop, self.y.stop) <= 32 and len(self.cells) <= 64


class Row(NamedTuple):
    """Panels side by side, as wide as their weights, between a heading and notes. `key` explains the tones."""

    heading: str
    panels: Sequence[Lanes | Grid] = ()
    key: Sequence[tuple[Tone, str]] = ()
    notes: Sequence[str] = ()


def key_of(spans: Iterable[Span], meanings: Mapping[Tone, str]) -> list[tuple[Tone, str]]:
    """The key of the tones that are in use."""
    used = {span.tone for span in spans}
    return [(tone, meaning) for tone, meaning in meanings.items() if tone in used]


def bars(values: Sequence[float], x: Axis, y: Axis, title: str, ticks: Literal["left", "right", "none"]) -> Lanes:
    """A bar for each item of `y`."""
    return Lanes([Span(lane, 0, value, "soft") for lane, value in enumerate(values) if value], x, y, title, ticks)
