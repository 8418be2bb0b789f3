"""How a plan shows itself: as text, in Jupyter and as a figure."""

import base64
import html
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from eeplan.errors import PlanError
from eeplan.views._table import Record, Table
from eeplan.views._text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from eeplan.views._panels import Row

_MISSING = "pictures need matplotlib: pip install matplotlib"


def draw(title: str, rows: "Sequence[Row] | None" = None) -> "Figure":
    """`rows` under `title`, or the text of `title` alone. This is the only way to matplotlib."""
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise ImportError(_MISSING, name="matplotlib") from error
    from eeplan.views import _page

    return _page.draw_text(title) if rows is None else _page.draw(title, rows)


def picture_of(plan: "Shown", *options: object) -> "Figure":
    """Pictures sit above the planners, so they are found by name when one is wanted."""
    figure: Figure = importlib.import_module("eeplan._pictures").figure(plan, *options)
    return figure


def headline(plan: "Shown") -> str:
    """What `print(plan)` shows above the table."""
    return plan._headline()


class Shown:
    """Base of plans: a headline and plain records give `print(plan)` and the Jupyter display."""

    __slots__ = ()

    def records(self) -> list[Record]:
        """The plan as plain rows, ready for `pandas.DataFrame` or JSON."""
        raise NotImplementedError

    def figure(self) -> "Figure":
        """What Jupyter shows, as a matplotlib figure: keep it with `savefig`."""
        return picture_of(self)

    def _headline(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        return str(Table.of(self.records(), self._headline()))

    def _repr_html_(self) -> str:
        return Table.of(self.records(), self._headline())._repr_html_()


class Drawn(Shown):
    """Base of plans whose `figure` is more than their table. Jupyter shows it, with the table folded below."""

    __slots__ = ()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            png = base64.b64encode(self.figure()._repr_png_()).decode()  # type: ignore[attr-defined]
        except ImportError:
            return {"text/html": f"{self._repr_html_()}<p><small>{_MISSING}</small></p>"}
        except PlanError as error:  # too large to draw
            return {"text/html": Table.of([], f"{self._headline()}\n{error}")._repr_html_()}
        caption = html.escape(printable(self._headline().replace("\n", "; "), 300))
        image = f'<img alt="{caption}" src="data:image/png;base64,{png}">'
        table = f"<details><summary>table</summary>{self._repr_html_()}</details>"
        return {"image/png": png, "text/html": image + table}
