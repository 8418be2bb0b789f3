"""A weight, with what decides how ranks share it."""

from typing import Literal, NamedTuple

Role = Literal["replicated", "attention", "mlp", "shared", "routed", "embedding", "head", "vision"]
Axis = Literal["rows", "columns"]


class Tensor(NamedTuple):
    """A matrix of `rows` outputs and `columns` inputs, or one for each of a layer's routed `experts`.

    `name` is the module's in a checkpoint, by which a quantisation config picks it. `role` says over which ranks it is
    cut, along `axis`. With `heads`, it is cut in at most that many pieces, and further ranks hold copies.
    """

    name: str
    rows: int
    columns: int
    role: Role = "replicated"
    axis: Axis | None = None
    heads: int = 0
    experts: int = 1
    quantisable: bool = True

    @property
    def parameters(self) -> int:
        return self.experts * self.rows * self.columns


def vectors(size: int) -> Tensor:
    """Norms, biases and the like, of `size` elements in all. They are small enough to count whole on every rank."""
    return Tensor("vectors", 1, size, quantisable=False)


def column_parallel(name: str, rows: int, columns: int, heads: int = 0, quantisable: bool = True) -> Tensor:
    """An attention block's projection whose outputs belong to heads."""
    return Tensor(name, rows, columns, "attention", "rows", heads, quantisable=quantisable)


def row_parallel(name: str, rows: int, columns: int) -> Tensor:
    """An attention block's projection whose inputs belong to heads."""
    return Tensor(name, rows, columns, "attention", "columns")
