"""The one exception that planning raises."""


class PlanError(ValueError):
    """A refused input. Its text is the cause, then the cure; a program reads the attributes instead.

    `cause` says what is wrong, `cure` what would work, and `field` which input to change. The last two are empty where
    there is no single answer. `details` follow the text in `args`, as in any exception.
    """

    def __init__(self, cause: object = "", cure: str = "", *details: object, field: str = "") -> None:
        super().__init__(f"{cause}; {cure}" if cure else cause, *details)
        self.cause = str(cause)
        self.cure = cure
        self.field = field

    def within(self, place: object) -> "PlanError":
        """The same refusal, saying where the input came from: a side, a flag or a file."""
        return PlanError(f"{place}: {self.cause}", self.cure, field=self.field)
