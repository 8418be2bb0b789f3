"""Flags and names that are not what their writer meant."""

import functools
from collections.abc import Iterable

from eeplan.deployment._flags import CONNECTORS, OPTIONS

# Real flags, of some release, that look like slips.
_LOOK_ALIKES = ("--detokenizer-worker-num", "--served-model-name", "--modal", "--post", "--sort", "--models")


def distance(a: str, b: str) -> int:
    """How many letters must be added, dropped, changed or swapped with a neighbour."""
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b, 1):
            changed = rows[-1][j - 1] if x == y else rows[-1][j - 1] + 1
            best = min(rows[-1][j] + 1, row[-1] + 1, changed)
            is_swap = i > 1 and j > 1 and (x, a[i - 2]) == (b[j - 2], y)
            row.append(min(best, rows[-2][j - 2] + 1) if is_swap else best)
        rows.append(row)
    return rows[-1][-1]


def _flags(framework: str) -> dict[str, str]:
    """Each flag, and the name of its setting."""
    options = OPTIONS[framework].items()
    return {s: name for name, option in options for s in option.spellings.split() if s[0] == "-" and "." not in s}


def _is_misspelt(written: str, meant: str) -> bool:
    """Hyphens, case, or a letter or two in one long word. `--cp-size` is no slip for `--tp-size`."""
    if written.lower().replace("-", "").replace("_", "") == meant.replace("-", ""):
        return True
    written_words = written.lstrip("-").split("-")
    meant_words = meant.lstrip("-").split("-")
    if len(written_words) != len(meant_words) or len(meant_words) < 2:
        return False
    differing = [(a, b) for a, b in zip(written_words, meant_words, strict=True) if a != b]
    if len(differing) != 1:
        return False
    a, b = differing[0]
    return len(b) >= 4 and distance(a, b) <= (2 if len(b) >= 8 else 1)


@functools.lru_cache(maxsize=4096)
def meant_flag(framework: str, flag: str) -> str | None:
    """The flag of `framework` that `flag`, which is none of them, is a slip for."""
    if flag in _LOOK_ALIKES or len(flag) > 64:
        return None
    options = OPTIONS[framework]
    ours = {spelling.partition(".")[0] for option in options.values() for spelling in option.spellings.split()}
    if meant := _closest(flag, (each for each in sorted(ours) if each[0] == "-" and _is_misspelt(flag, each))):
        return meant
    theirs = _flags("vllm" if framework == "sglang" else "sglang")
    name = theirs.get(flag) or theirs.get(f"{flag}-size")
    if name in ("tp", "pp", "dp", "block_size", "model"):
        return options[name].spellings.split()[0]
    return None


def meant_connector(name: str) -> str | None:
    """A name that is far from every known one may be a plugin's."""
    if name in CONNECTORS or len(name) > 64:
        return None
    near = (
        each
        for each in CONNECTORS
        if distance(name.lower(), each.lower()) <= 1 or f"{name.lower()}connector" == each.lower()
    )
    return _closest(name, near)


def _closest(written: str, candidates: Iterable[str]) -> str | None:
    return min(candidates, key=lambda each: distance(written, each), default=None)
