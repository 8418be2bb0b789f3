"""What is inside a panel: spans in lanes, bands, or a grid of cells."""

import textwrap

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import ArrayLike

from eeplan.views._axes import FONT, LETTER, LINE, size_of, ticks
from eeplan.views._panels import Grid, Lanes, Span, Tone
from eeplan.views._text import format_bytes, printable

# After Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS: dict[Tone, str] = {
    "main": "#0072b2",
    "soft": "#9bd2f2",
    "accent": "#e69f00",
    "good": "#1aa882",
    "bad": "#b34700",
    "muted": "#dddddd",
}
_DARK: tuple[Tone, ...] = ("main", "bad")
_FULLEST_LANE = 0.76  # The bands of the busiest row or column fill this much of its lane.
_MAX_MARKS = 64  # More would hide the cells.


def _boxes(left: ArrayLike, right: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> PolyCollection:
    """Rectangles, with an outline that keeps the thinnest visible."""
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float).transpose(2, 0, 1)
    return PolyCollection(list(corners), linewidths=0.5, edgecolors="face", rasterized=len(corners) > 2000)


def lanes(axes: Axes, panel: Lanes) -> None:
    if not panel.spans:
        axes.text(0.5, 0.5, "none", fontsize=FONT, color="#777777", ha="center", va="center", transform=axes.transAxes)
        return
    _, height = size_of(axes)
    lane_height = height / panel.y.stop
    margin = 0.12 if panel.lines == 1 else 0.04
    if lane_height <= 0.06:  # Lanes so thin would vanish.
        margin = 0
    lane, start, stop = np.array([(span.lane, span.start, span.stop) for span in panel.spans], float).T
    boxes = _boxes(start, stop, lane + margin, lane + 1 - margin)
    boxes.set_facecolor([COLOURS[span.tone] for span in panel.spans])
    axes.add_collection(boxes)
    for span in panel.spans:
        if span.text and lane_height >= LINE:
            _label(axes, panel, span)


def _label(axes: Axes, panel: Lanes, span: Span) -> None:
    """A text that does not fit is shortened if enough of it remains, and else left out."""
    width, _ = size_of(axes)
    to_axes = axes.transData + axes.transAxes.inverted()
    (left, _), (right, _) = to_axes.transform([(span.start, 0), (span.stop, 0)])
    letters = int((right - left) * width / LETTER)
    text = printable(span.text, 200)
    if letters * panel.lines < min(len(text) + 1, 16):
        return
    lines = textwrap.wrap(text, letters, max_lines=panel.lines, placeholder="\N{HORIZONTAL ELLIPSIS}")
    middle = (left + right) / 2, 1 - (span.lane + 0.52) / panel.y.stop
    label = axes.text(*middle, "\n".join(lines), ha="center", va="center", transform=axes.transAxes)
    label.set(fontsize=FONT - 0.5, linespacing=1, color="white" if span.tone in _DARK else "black")


def bands(axes: Axes, panel: Grid) -> None:
    """A band for each cell, as thick as its value, stacked beside its row on the left and its column on the right."""
    left_totals = np.zeros(int(panel.y.stop))
    right_totals = np.zeros(int(panel.x.stop))
    for (row, column), value in panel.cells.items():
        left_totals[row] += value
        right_totals[column] += value
    fullest = max(totals.max() * len(totals) for totals in (left_totals, right_totals))
    scale = _FULLEST_LANE / (fullest or 1)
    left_tops = (np.arange(len(left_totals)) + 0.5) / len(left_totals) - left_totals * scale / 2
    right_tops = (np.arange(len(right_totals)) + 0.5) / len(right_totals) - right_totals * scale / 2

    along = np.linspace(0, 1, 30)
    s_curve = along**2 * (3 - 2 * along)
    for (row, column), value in sorted(panel.cells.items()):
        thickness = value * scale
        top = left_tops[row] + (right_tops[column] - left_tops[row]) * s_curve
        axes.fill_between(along, top, top + thickness, color=COLOURS["main"], alpha=0.4, linewidth=0.3)
        if (row, column) in panel.marked:
            axes.plot(along, top + thickness / 2, color=COLOURS["accent"], linewidth=1.1)
        left_tops[row] += thickness
        right_tops[column] += thickness
    axes.set_xlabel(_caption(panel), fontsize=FONT + 1, labelpad=6)


def _caption(panel: Grid) -> str:
    if not panel.cells:
        return "nothing moves"
    show = format_bytes if panel.value.unit == "bytes" else "{:,.9g}".format
    least = show(min(panel.cells.values()))
    most = show(max(panel.cells.values()))
    sizes = most if least == most else f"{least} to {most}"
    return f"{panel.value.label} in a band: {sizes}"


def grid(axes: Axes, panel: Grid) -> None:
    value = panel.value
    rows, columns = np.array(list(panel.cells), float).reshape(-1, 2).T
    boxes = _boxes(columns, columns + 1, rows, rows + 1)
    boxes.set_array(list(panel.cells.values()))
    if value.unit == "ratio":
        boxes.set(cmap="RdBu_r", norm=colors.TwoSlopeNorm(1, value.start, value.stop))
    else:
        shades = colormaps["YlGnBu"](np.linspace(0.4 if panel.flow else 0.08, 1, 32))  # Pale would hide a lone cell.
        norm = colors.LogNorm if value.unit == "log" else colors.Normalize
        boxes.set(cmap=colors.ListedColormap(shades), norm=norm(value.start, value.stop, clip=True))
    axes.add_collection(boxes)
    if 0 < len(panel.marked) <= _MAX_MARKS:
        rows, columns = np.array(list(panel.marked)).T
        outlines = _boxes(columns, columns + 1, rows, rows + 1)
        outlines.set(facecolor="none", edgecolor=COLOURS["accent"], linewidth=1.5, clip_on=False)
        axes.add_collection(outlines)
    _colour_bar(axes, panel, boxes)


def _colour_bar(axes: Axes, panel: Grid, boxes: PolyCollection) -> None:
    width, height = size_of(axes)
    bar = axes.inset_axes((1 + 0.08 / width, 0, 0.09 / width, 1))
    labels = ticks(panel.value, height, 2 * LINE)
    axes.figure.colorbar(boxes, cax=bar).set_ticks(list(labels), labels=list(labels.values()))
    bar.set_ylabel(panel.value.label, fontsize=FONT + 1, labelpad=2)
    bar.tick_params(labelsize=FONT, length=2, pad=2)
    bar.minorticks_off()
