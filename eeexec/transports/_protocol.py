"""What a transport must offer, and what their implementations share."""

import importlib
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from eeexec.errors import ExecError
from eeplan.kv import Descriptors, Region


class Setup(NamedTuple):
    """`regions` cover the cache and `staging`, a byte tensor on its device. `timeout` bounds each call."""

    sending: bool
    host: str
    staging: torch.Tensor
    regions: tuple[Region, ...]
    timeout: float


class Link(Protocol):
    """One side's way to one peer, used by one thread at a time.

    A link may also have a method `connect()`. The side that will copy calls it before the peer is asked for anything,
    so that the peer's answer proves the link to lead there.
    """

    def move(self, descriptors: Descriptors) -> None:
        """Write them if this side sends, or else read them. After an exception, bytes may still land."""

    def close(self) -> None:
        """Forget the peer, which may be dead."""


class Transport(Protocol):
    """A library instance. On a one-sided transport one side calls `move`; on a two-sided one, both do."""

    min_piece: ClassVar[int | None]
    """Pieces that are smaller on average go faster through staging. None: two-sided, and all is staged."""

    push: ClassVar[bool]
    """Whether writing is faster than reading."""

    def __init__(self, setup: Setup) -> None: ...

    def card(self) -> str:
        """What one new peer needs to reach this side."""

    def link(self, ours: str, theirs: str) -> Link:
        """Both sides call this with the cards that they swapped."""

    def close(self) -> None:
        """Unregister the memory and destroy the instance, once its links are closed. Nothing lands afterwards."""


def library(module: str, install: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExecError(f"{module} cannot be imported ({error}); install it with: {install}") from error


def poll(finished: Callable[[], bool], timeout: float) -> None:
    """Wait for `finished()` without spinning: each look costs a context switch, which the copy must pay for."""
    start = time.monotonic()
    while not finished():
        waited = time.monotonic() - start
        if waited > timeout:
            raise ExecError(f"a copy did not finish within {timeout:g} s")
        time.sleep(min(max(waited / 10, 1e-4), 0.01))
