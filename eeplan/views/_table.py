"""Records as text and as HTML."""

import html
from collections.abc import Iterable, Mapping

import attrs

from eeplan.views._text import format_bytes, printable

Record = dict[str, str | int | float | bool | None]


def _cell(column: str, value: object) -> str:
    if value is None:
        return "-"
    if column.endswith("bytes") and isinstance(value, int):
        return format_bytes(value)
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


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
        return cls("\n".join(map(printable, title.split("\n"))), columns, rows, len(every) - len(shown))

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
        table = f"<p>{title}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>{self._footer()}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}</div>'  # Or Jupyter typesets text between two $.
