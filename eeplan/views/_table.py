"""Records as text and as HTML."""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

Record = dict[str, str | int | float | bool | None]


def format_bytes(size: float) -> str:
    """A byte count for people: '1.5 MiB'."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers in brief: '0-30', '0-2,6', '3,7..47' for a regular step."""
    if not numbers:
        return "none"
    first, last = numbers[0], numbers[-1]
    if last - first == len(numbers) - 1:
        return f"{first}-{last}" if last > first else str(first)
    if len(numbers) > 3 and list(numbers) == list(range(first, last + 1, numbers[1] - first)):
        return f"{first},{numbers[1]}..{last}"
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return ",".join(format_ranges([number for _, number in run]) for _, run in runs)


def _cell(column: str, value: object) -> str:
    if value is None:
        return "-"
    if column.endswith("bytes") and isinstance(value, int):
        return format_bytes(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


@attrs.frozen
class Table:
    """Rows of text under a title. `str` gives aligned columns and Jupyter gets escaped HTML."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    hidden: int = 0

    @classmethod
    def of(cls, records: Iterable[Mapping[str, object]], title: str = "", limit: int | None = 40) -> "Table":
        """The first `limit` records. Columns whose name ends in 'bytes' are shown with units."""
        every = list(records)
        shown = every[:limit]
        columns = tuple(dict.fromkeys(key for record in shown for key in record))
        rows = tuple(tuple(_cell(key, record.get(key)) for key in columns) for record in shown)
        return cls(title, columns, rows, len(every) - len(shown))

    def __str__(self) -> str:
        grid = [self.columns, *self.rows]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
        return "\n".join(filter(None, [self.title, *lines, self._footer()]))

    def _footer(self) -> str:
        return f"... and {self.hidden:,} more rows" if self.hidden else ""

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        title = html.escape(self.title).replace("\n", "<br>")
        body = "".join(row("td", cells) for cells in self.rows)
        head = row("th", self.columns)
        return f"<p>{title}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>{self._footer()}"


class Shown:
    """Base of plans: a headline and plain records give `print(plan)` and the Jupyter display."""

    __slots__ = ()

    def records(self) -> list[Record]:
        """The plan as plain rows, ready for `pandas.DataFrame` or JSON."""
        raise NotImplementedError

    def _headline(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return str(Table.of(self.records(), self._headline()))

    def _repr_html_(self) -> str:
        return Table.of(self.records(), self._headline())._repr_html_()
