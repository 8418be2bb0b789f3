"""`--plot`: a plan's picture, in a file."""

import os
from pathlib import Path

from eeplan import PlanError
from eeplan.views import Shown


def save(plan: Shown, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PlanError(
            f"--plot {path} names no picture format", "end the file's name in .png, .svg or .pdf", field="--plot"
        )
    try:
        plan.figure().savefig(os.path.expanduser(path), dpi=150)
    except ImportError as error:
        raise PlanError(f"--plot: {error}") from None
    except OSError as error:
        raise PlanError(
            f"--plot: cannot write {path} ({error.strerror})", "name a file in a writable folder", field="--plot"
        ) from None
