"""What goes wrong while a plan runs. Bad input, caught before anything changes, is an `eeplan.PlanError`."""


class ExecError(RuntimeError):
    """A plan could not be carried out."""


class PeerError(ExecError):
    """Another rank died, missed a deadline or planned differently. `rank` names it, where known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
