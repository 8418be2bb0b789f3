"""A panel's frame: its scales, ticks and labels. Sizes are in inches, so it is known beforehand which labels fit."""

import math

from matplotlib import ticker
from matplotlib.axes import Axes

from eeplan.views._panels import Axis, Grid, Lanes
from eeplan.views._text import format_bytes, printable

FONT = 8
LETTER = 0.062  # a usual letter's width at that size
LINE = 0.135  # and a line's height


def size_of(axes: Axes) -> tuple[float, float]:
    dpi = axes.figure.dpi
    return axes.bbox.width / dpi, axes.bbox.height / dpi


def ticks(axis: Axis, inches: float, room: float) -> dict[float, str]:
    """Labels by position, for an axis `inches` long on which each needs `room`."""
    most = max(1.0, inches / room)
    length = axis.stop - axis.start
    if axis.names:
        step = math.ceil(length / most)
        return {item + 0.5: printable(axis.names[item], 60) for item in range(0, len(axis.names), step)}
    if axis.unit == "log":
        return _log_ticks(axis, most)
    if axis.unit == "item":
        step = _power_of_two_above(length / min(most, 32))
        return {item + 0.5: f"{item:,}" for item in range(0, int(axis.stop), step)}
    if axis.unit == "bytes":
        return {size: format_bytes(size).replace(".0 ", " ") for size in _byte_ticks(axis, most)}
    locator = ticker.MaxNLocator(int(min(most, 8)), steps=[1, 2, 5, 10], integer=axis.unit == "number")
    values = locator.tick_values(axis.start, axis.stop)
    return {value: f"{value:,.9g}" for value in values if axis.start <= value <= axis.stop}


def _power_of_two_above(number: float) -> int:
    return 1 << max(0, math.ceil(math.log2(number)))


def _log_ticks(axis: Axis, most: float) -> dict[float, str]:
    powers = range(math.ceil(math.log2(axis.start or 1)), math.floor(math.log2(axis.stop)) + 1)
    values = [2.0**power for power in powers if power % math.ceil(len(powers) / most) == 0]
    if axis.start == 0:
        values.append(0)
    return {value: f"1/{1 / value:,.0f}" if 0 < value < 1 else f"{value:,.0f}" for value in values}


def _byte_ticks(axis: Axis, most: float) -> list[int]:
    if axis.stop <= 1:  # Nothing moves.
        return []
    if most < 3:
        return [int(axis.stop)]
    return list(range(0, int(axis.stop) + 1, _power_of_two_above((axis.stop - axis.start) / min(most, 8))))


def frame(axes: Axes, panel: Lanes | Grid) -> None:
    axes.set_title(printable(panel.title, 80), fontsize=FONT + 1, pad=4)
    if isinstance(panel, Grid) and panel.banded:
        axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], frame_on=False)
    else:
        _horizontal(axes, panel.x)
        _vertical(axes, panel)
    axes.tick_params(labelsize=FONT, length=2, pad=2, color="#999999")
    axes.spines[:].set_color("#bbbbbb")
    axes.minorticks_off()
    axes.grid(False)


def _horizontal(axes: Axes, x: Axis) -> None:
    width, height = size_of(axes)
    if x.unit == "log":
        axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.set_xlim(x.start, x.stop)
    widest_number = "1,024 MiB" if x.unit == "bytes" else f"{x.stop:,.0f}"
    letters = max(map(len, x.names or [widest_number]))
    labels = ticks(x, width, LETTER * (letters + 2))
    is_cramped = x.unit == "bytes" and width < 2
    axes.set_xticks(list(labels), labels.values(), ha="right" if is_cramped else "center")
    axes.tick_params(labeltop=bool(x.names) and height > 4)
    axes.set_xlabel(x.label, fontsize=FONT + 1, labelpad=2)


def _vertical(axes: Axes, panel: Lanes | Grid) -> None:
    axes.set_ylim(panel.y.stop, panel.y.start)
    if panel.ticks == "none":
        axes.set_yticks([])
        return
    _, height = size_of(axes)
    labels = ticks(panel.y, height, LINE)
    axes.set_yticks(list(labels), labels.values())
    axes.yaxis.set_ticks_position(panel.ticks)
    axes.yaxis.set_label_position(panel.ticks)
    axes.set_ylabel(panel.y.label, fontsize=FONT + 1)
