"""Tables and pictures of plain records, returned as values. Views know no planner.

`eeplan._pictures` describes each picture with the few values of `_panels`, and matplotlib loads only to draw one.
"""

from eeplan.views._shown import Drawn, Shown
from eeplan.views._table import Record, Table
from eeplan.views._text import format_bytes, format_ranges

__all__ = ["Drawn", "Record", "Shown", "Table", "format_bytes", "format_ranges"]
