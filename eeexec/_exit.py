"""Closes what a program leaves open, while the interpreter can still run threads.

Later, a thread that comes back from torch or a transfer engine and asks for the GIL aborts the whole process.
"""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_open: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def at_exit(owner: T, close: Callable[[T], object]) -> None:
    """Call `close(owner)` at exit if `owner` still exists, newest first. It must be bounded, and safe to repeat."""
    _open[owner] = close


@atexit.register
def _close_all() -> None:
    while _open:
        with suppress(Exception):
            owner, close = _open.popitem()
            close(owner)


os.register_at_fork(after_in_child=_open.clear)  # A child has none of the threads, and shares the sockets.
