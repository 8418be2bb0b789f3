"""Rows of panels, laid out down one figure."""

import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text

from eeplan.views import _draw
from eeplan.views._axes import FONT, LETTER, LINE, frame
from eeplan.views._panels import Grid, Lanes, Row
from eeplan.views._text import printable

# In inches.
WIDTH = 11.0
MARGIN = 0.15
GAP = 0.14
_COLOUR_BAR = 0.85


class Page(Figure):
    """A figure that Jupyter shows without pyplot."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", metadata={"Software": None})
        return file.getvalue()


def _blank(width: float, height: float) -> Page:
    page = Page((width, height), dpi=100)
    page.set_layout_engine("none")  # whatever the user's settings say
    return page


def _lines(text: str, letters: int) -> list[str]:
    lines = (printable(line, 4 * letters) for line in text.split("\n")[:8])
    return [part for line in lines for part in textwrap.wrap(line, letters)]


def _is_matrix(panel: Lanes | Grid) -> bool:
    return isinstance(panel, Grid) and not panel.banded


def _height(row: Row) -> float:
    first = row.panels[0]
    lanes = max(panel.y.stop for panel in row.panels)
    if isinstance(first, Grid):
        return min(max(0.05 * lanes, 1.1), 2.0)
    if first.y.names:
        return lanes * (0.12 + 0.11 * first.lines)
    tallest = 3.8 if any(map(_is_matrix, row.panels)) else 3.2
    return min(max(0.26 * lanes, 1.1), tallest)


def _margins(panel: Lanes | Grid) -> tuple[float, float]:
    """The room that a panel's labels need to its left and right."""
    letters = min(60, max(map(len, panel.y.names or [f"{panel.y.stop:,.0f}"])))
    labels = LETTER * 1.1 * letters + 0.08
    if panel.y.label:
        labels += 0.2
    left = labels if panel.ticks == "left" else 0
    right = labels if panel.ticks == "right" else 0
    if _is_matrix(panel):
        right += _COLOUR_BAR
    return left, right


def _draw_panels(page: Page, row: Row, top: float) -> None:
    margins = [_margins(panel) for panel in row.panels]
    page_height = page.get_figheight()
    height = _height(row)
    bottom = 1 - (top + height) / page_height
    free = WIDTH - 2 * MARGIN - sum(map(sum, margins)) - GAP * len(margins)
    left = MARGIN
    for panel, (before, after) in zip(row.panels, margins, strict=True):
        width = free * panel.weight / sum(each.weight for each in row.panels)
        axes = page.add_axes(((left + before) / WIDTH, bottom, width / WIDTH, height / page_height))
        frame(axes, panel)
        if isinstance(panel, Lanes):
            _draw.lanes(axes, panel)
        elif panel.banded:
            _draw.bands(axes, panel)
        else:
            _draw.grid(axes, panel)
        left += before + width + after + GAP


def _draw_key(page: Page, row: Row, top: float) -> None:
    page.legend(
        handles=[Patch(color=_draw.COLOURS[tone], label=label) for tone, label in row.key],
        loc="upper left",
        bbox_to_anchor=(MARGIN / WIDTH, 1 - top / page.get_figheight()),
        ncols=len(row.key),
        fontsize=9,
        frameon=False,
        borderaxespad=0,
        borderpad=0,
        handlelength=1,
    )


class _Paragraph(NamedTuple):
    text: str
    size: float
    bold: bool


class _PagePlan:
    """Where each thing goes, in inches down from the top. The page's height is known only at the end."""

    def __init__(self) -> None:
        self.top = MARGIN
        self.paragraphs: list[tuple[_Paragraph, float]] = []
        self.panels: list[tuple[Row, float]] = []
        self.keys: list[tuple[Row, float]] = []

    def add_text(self, text: str, size: float, *, bold: bool = False) -> None:
        letter = LETTER * size / FONT * (1.15 if bold else 1)
        if lines := _lines(text, int((WIDTH - 2 * MARGIN) / letter)):
            self.paragraphs.append((_Paragraph("\n".join(lines), size, bold), self.top))
            self.top += len(lines) * LINE * size / FONT + 0.04

    def add_row(self, row: Row) -> None:
        if row.heading or row.panels:
            self.top += GAP
        self.add_text(row.heading, 9.5, bold=True)
        if row.panels:
            self._add_panels(row)
        if row.key:
            self.keys.append((row, self.top))
            self.top += 0.23
        self.add_text("\n".join(row.notes), 9)

    def _add_panels(self, row: Row) -> None:
        has_text_above = any(panel.title or panel.x.names for panel in row.panels)
        has_axis_label = any(panel.x.label for panel in row.panels if isinstance(panel, Lanes) or not panel.banded)
        self.top += 0.25 if has_text_above else 0.05
        self.panels.append((row, self.top))
        self.top += _height(row) + (0.5 if has_axis_label else 0.32)


def draw(title: str, rows: Sequence[Row]) -> Figure:
    """The picture. The first line of `title` is its heading."""
    heading, _, rest = title.partition("\n")
    plan = _PagePlan()
    plan.add_text(heading, 12, bold=True)
    plan.add_text(rest, 10)
    for row in rows:
        plan.add_row(row)

    height = plan.top + MARGIN
    page = _blank(WIDTH, height)
    for (text, size, bold), top in plan.paragraphs:
        page.text(MARGIN / WIDTH, 1 - top / height, text, va="top", fontsize=size, weight="bold" if bold else "normal")
    for row, top in plan.panels:
        _draw_panels(page, row, top)
    for row, top in plan.keys:
        _draw_key(page, row, top)
    return _literal(page)


def draw_text(text: str) -> Figure:
    """Lines of text as they stand: the picture of a table."""
    lines = [printable(line, 200) for line in text.split("\n")[:200]]
    width = 2 * MARGIN + 0.082 * max(map(len, lines))
    height = 2 * MARGIN + 0.17 * len(lines)
    page = _blank(width, height)
    page.text(MARGIN / width, 0.5, "\n".join(lines), family="monospace", fontsize=9, va="center", linespacing=1.3)
    return _literal(page)


def _literal(page: Page) -> Page:
    """A name with `$` or `_` in it is not a formula."""
    for text in page.findobj(Text):
        text.set(parse_math=False, usetex=False)
    return page
