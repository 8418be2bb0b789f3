"""The one exception that planning raises."""


class PlanError(ValueError):
    """A refused input. The message names the field, its value and what would work."""
