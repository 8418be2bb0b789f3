"""Standard output is for a command's result, which a program may parse."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_STDOUT = 1
_STDERR = 2


@contextmanager
def libraries_on_stderr() -> Iterator[None]:
    """Send to standard error what libraries and child processes print. torch 2.10's gloo announces each group."""
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)
