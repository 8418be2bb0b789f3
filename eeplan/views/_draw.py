"""Panels as matplotlib axes. Sizes are in inches, so it is known beforehand which labels fit."""

import math
import textwrap

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import ArrayLike

from eeplan.views._panels import Axis, Grid, Lanes, Tone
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
FONT = 8
LETTER = 0.062  # a usual letter's width at that size
LINE = 0.135  # and a line's height


def ticks(axis: Axis, inches: float, room: float) -> dict[float, str]:
    """Labels by position, for an axis `inches` long on which each needs `room`."""
    fit, length = max(1.0, inches / room), axis.stop - axis.start
    if axis.names:
        return {n + 0.5: printable(axis.names[n], 60) for n in range(0, len(axis.names), math.ceil(length / fit))}
    if axis.unit == "log":
        powers = range(math.ceil(math.log2(axis.start or 1)), math.floor(math.log2(axis.stop)) + 1)
        places = [2.0**n for n in powers if n % math.ceil(len(powers) / fit) == 0] + [0] * (not axis.start)
        return {n: f"1/{1 / n:,.0f}" if 0 < n < 1 else f"{n:,.0f}" for n in places}
    if axis.unit == "item":
        step = 2 ** max(0, math.ceil(math.log2(length / min(fit, 32))))
        return {n + 0.5: f"{n:,}" for n in range(0, int(axis.stop), step)}
    if axis.unit == "bytes":
        step = 2 ** max(0, math.ceil(math.log2(length / min(fit, 8))))
        sizes = range(0, int(axis.stop) + 1, step) if fit >= 3 else [int(axis.stop)] * (axis.stop > 1)
        return {n: format_bytes(n).replace(".0 ", " ") for n in sizes}
    locator = ticker.MaxNLocator(int(min(fit, 8)), steps=[1, 2, 5, 10], integer=axis.unit == "number")
    return {n: f"{n:,.9g}" for n in locator.tick_values(axis.start, axis.stop) if axis.start <= n <= axis.stop}


def _size(axes: Axes) -> tuple[float, float]:
    dpi = axes.figure.dpi
    return axes.bbox.width / dpi, axes.bbox.height / dpi


def _boxes(left: ArrayLike, right: ArrayLike, top: ArrayLike, bottom: ArrayLike) -> PolyCollection:
    """Rectangles, with an outline that keeps the thinnest visible."""
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float).transpose(2, 0, 1)
    return PolyCollection(list(corners), linewidths=0.5, edgecolors="face", rasterized=len(corners) > 2000)


def frame(axes: Axes, panel: Lanes | Grid) -> None:
    (width, height), x, y = _size(axes), panel.x, panel.y
    axes.set_title(printable(panel.title, 80), fontsize=FONT + 1, pad=4)
    if isinstance(panel, Grid) and panel.banded:
        axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], frame_on=False)
    else:
        if x.unit == "log":
            axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
        axes.set(xlim=(x.start, x.stop), ylim=(y.stop, y.start))
        room = LETTER * (2 + max(map(len, x.names or ["1,024 MiB" if x.unit == "bytes" else f"{x.stop:,.0f}"])))
        across = ticks(x, width, room)
        down = ticks(y, height, LINE) if panel.ticks != "none" else {}
        axes.set_xticks(list(across), across.values(), ha="right" if x.unit == "bytes" and width < 2 else "center")
        axes.set_yticks(list(down), down.values())
        axes.tick_params(labeltop=bool(x.names) and height > 4)
        if panel.ticks != "none":
            axes.yaxis.set_ticks_position(panel.ticks)
            axes.yaxis.set_label_position(panel.ticks)
            axes.set_ylabel(y.label, fontsize=FONT + 1)
    axes.set_xlabel(x.label if isinstance(panel, Lanes) or not panel.banded else "", fontsize=FONT + 1, labelpad=2)
    axes.tick_params(labelsize=FONT, length=2, pad=2, color="#999999")
    axes.spines[:].set_color("#bbbbbb")
    axes.minorticks_off()
    axes.grid(False)


def lanes(axes: Axes, panel: Lanes) -> None:
    if not panel.spans:
        axes.text(0.5, 0.5, "none", fontsize=FONT, color="#777777", ha="center", va="center", transform=axes.transAxes)
        return
    width, height = _size(axes)
    pitch = height / panel.y.stop
    lane, start, stop = np.array([span[:3] for span in panel.spans], float).T
    margin = (0.12 if panel.lines == 1 else 0.04) * (pitch > 0.06)
    boxes = _boxes(start, stop, lane + margin, lane + 1 - margin)
    boxes.set_facecolor([COLOURS[span.tone] for span in panel.spans])
    axes.add_collection(boxes)
    to_axes = axes.transData + axes.transAxes.inverted()
    for span in (span for span in panel.spans if span.text and pitch >= LINE):
        left, right = to_axes.transform([(span.start, 0), (span.stop, 0)])[:, 0]
        letters, text = int((right - left) * width / LETTER), printable(span.text, 200)
        if letters * panel.lines >= min(len(text) + 1, 16):
            lines = textwrap.wrap(text, letters, max_lines=panel.lines, placeholder="\N{HORIZONTAL ELLIPSIS}")
            middle = (left + right) / 2, 1 - (span.lane + 0.52) / panel.y.stop
            label = axes.text(*middle, "\n".join(lines), ha="center", va="center", transform=axes.transAxes)
            label.set(fontsize=FONT - 0.5, linespacing=1, color="white" if span.tone in ("main", "bad") else "black")


def bands(axes: Axes, panel: Grid) -> None:
    """A band for each cell, as thick as its value, stacked beside its row on the left and its column on the right."""
    counts = int(panel.y.stop), int(panel.x.stop)
    totals = [np.zeros(count) for count in counts]
    for cell, value in panel.cells.items():
        for side in (0, 1):
            totals[side][cell[side]] += value
    scale = 0.76 / (max(total.max() * len(total) for total in totals) or 1)
    tops = [(np.arange(len(total)) + 0.5) / len(total) - total * scale / 2 for total in totals]
    along = np.linspace(0, 1, 30)
    for (row, column), value in sorted(panel.cells.items()):
        top = tops[0][row] + (tops[1][column] - tops[0][row]) * along**2 * (3 - 2 * along)
        axes.fill_between(along, top, top + value * scale, color=COLOURS["main"], alpha=0.4, linewidth=0.3)
        if (row, column) in panel.marked:
            axes.plot(along, top + value * scale / 2, color=COLOURS["accent"], linewidth=1.1)
        tops[0][row] += value * scale
        tops[1][column] += value * scale
    show = format_bytes if panel.value.unit == "bytes" else "{:,.9g}".format
    ends = dict.fromkeys(show(pick(panel.cells.values(), default=0)) for pick in (min, max))
    caption = f"{panel.value.label} in a band: {' to '.join(ends)}" if panel.cells else "nothing moves"
    axes.set_xlabel(caption, fontsize=FONT + 1, labelpad=6)


def grid(axes: Axes, panel: Grid) -> None:
    value, (width, height) = panel.value, _size(axes)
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
    if 0 < len(panel.marked) <= 64:  # More would hide the cells.
        down, across = np.array(list(panel.marked)).T + 0.5
        axes.plot(across, down, "o", markersize=5, markerfacecolor="none", color=COLOURS["accent"], clip_on=False)
    scale = axes.inset_axes((1 + 0.08 / width, 0, 0.09 / width, 1))
    labels = ticks(value, height, 2 * LINE)
    axes.figure.colorbar(boxes, cax=scale).set_ticks(list(labels), labels=list(labels.values()))
    scale.set_ylabel(value.label, fontsize=FONT + 1, labelpad=2)
    scale.tick_params(labelsize=FONT, length=2, pad=2)
    scale.minorticks_off()
