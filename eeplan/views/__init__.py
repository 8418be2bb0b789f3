"""Tables and pictures of plain records, returned as values. Views know no planner."""

from eeplan.views._table import Record, Shown, Table, format_bytes, format_ranges

__all__ = ["Record", "Shown", "Table", "format_bytes", "format_ranges"]
