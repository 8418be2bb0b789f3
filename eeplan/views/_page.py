"""Rows of panels, laid out down one figure."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text

from eeplan.views import _draw
from eeplan.views._draw import COLOURS, FONT, LETTER, LINE
from eeplan.views._panels import Grid, Lanes, Row
from eeplan.views._text import printable

WIDTH, MARGIN, GAP = 11.0, 0.15, 0.14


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


def _height(row: Row) -> float:
    first = row.panels[0]
    lanes = max(panel.y.stop for panel in row.panels)
    if isinstance(first, Grid):
        return min(max(0.05 * lanes, 1.1), 2.0)
    if first.y.names:
        return lanes * (0.12 + 0.11 * first.lines)
    matrix = any(isinstance(panel, Grid) and not panel.banded for panel in row.panels)
    return min(max(0.26 * lanes, 1.1), 3.8 if matrix else 3.2)


def _margins(panel: Lanes | Grid) -> tuple[float, float]:
    """The room that a panel's labels need to its left and right."""
    letters = min(60, max(map(len, panel.y.names or [f"{panel.y.stop:,.0f}"])))
    labels = LETTER * 1.1 * letters + 0.08 + 0.2 * bool(panel.y.label)
    scale = 0.85 if isinstance(panel, Grid) and not panel.banded else 0
    return labels * (panel.ticks == "left"), labels * (panel.ticks == "right") + scale


def _panels(page: Page, row: Row, top: float) -> None:
    margins, tall, height = [_margins(panel) for panel in row.panels], page.get_figheight(), _height(row)
    free = WIDTH - 2 * MARGIN - sum(map(sum, margins)) - GAP * len(margins)
    left = MARGIN
    for panel, (before, after) in zip(row.panels, margins, strict=True):
        width = free * panel.weight / sum(each.weight for each in row.panels)
        axes = page.add_axes(((left + before) / WIDTH, 1 - (top + height) / tall, width / WIDTH, height / tall))
        _draw.frame(axes, panel)
        if isinstance(panel, Lanes):
            _draw.lanes(axes, panel)
        else:
            (_draw.bands if panel.banded else _draw.grid)(axes, panel)
        left += before + width + after + GAP


def draw(title: str, rows: Sequence[Row]) -> Figure:
    """The picture. The first line of `title` is its heading. Places are in inches down from the top."""
    first, _, rest = title.partition("\n")
    texts: list[tuple[float, str, dict[str, Any]]] = []
    top = MARGIN

    def write(text: str, size: float, **style: Any) -> None:
        nonlocal top
        if lines := _lines(text, int((WIDTH - 2 * MARGIN) / LETTER * FONT / size / (1.15 if style else 1))):
            texts.append((top, "\n".join(lines), {"fontsize": size, **style}))
            top += len(lines) * LINE * size / FONT + 0.04

    write(first, 12, weight="bold")
    write(rest, 10)
    tops, keys = [], []
    for row in rows:
        top += 0.14 * bool(row.heading or row.panels)
        write(row.heading, 9.5, weight="bold")
        if row.panels:
            top += 0.05 + 0.2 * any(panel.title or panel.x.names for panel in row.panels)
            tops.append((row, top))
            top += (
                _height(row)
                + 0.32
                + 0.18 * any(panel.x.label for panel in row.panels if isinstance(panel, Lanes) or not panel.banded)
            )
        if row.key:
            keys.append((row.key, top))
            top += 0.23
        write("\n".join(row.notes), 9)

    tall = top + MARGIN
    page = _blank(WIDTH, tall)
    for top, text, style in texts:
        page.text(MARGIN / WIDTH, 1 - top / tall, text, va="top", **style)
    for row, top in tops:
        _panels(page, row, top)
    for key, top in keys:
        handles = [Patch(color=COLOURS[tone], label=label) for tone, label in key]
        corner = MARGIN / WIDTH, 1 - top / tall
        flush = {"frameon": False, "borderaxespad": 0, "borderpad": 0, "handlelength": 1}
        page.legend(handles=handles, loc="upper left", bbox_to_anchor=corner, ncols=len(key), fontsize=9, **flush)
    return _literal(page)


def draw_text(text: str) -> Figure:
    """Lines of text as they stand: the picture of a table."""
    lines = [printable(line, 200) for line in text.split("\n")[:200]]
    width, height = 2 * MARGIN + 0.082 * max(map(len, lines)), 2 * MARGIN + 0.17 * len(lines)
    page = _blank(width, height)
    page.text(MARGIN / width, 0.5, "\n".join(lines), family="monospace", fontsize=9, va="center", linespacing=1.3)
    return _literal(page)


def _literal(page: Page) -> Page:
    """A name with `$` or `_` in it is not a formula."""
    for text in page.findobj(Text):
        text.set(parse_math=False, usetex=False)
    return page
