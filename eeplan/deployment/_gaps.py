"""A value that is not known stays in its word as a mark, so it spoils only its own flag and a finding can name it."""

import functools
import json
import re
from typing import NamedTuple

UNKNOWN = "\ue000"
END = "\ue001"
RESERVED = re.compile(f"[{UNKNOWN}{END}]")
MARK = re.compile(f"{UNKNOWN}([0-9a-f]*){END}")
ANY_FLAG = "*"
# What a runbook writes where its reader is to put a value.
PLACEHOLDER = re.compile(r"\b(?:xx[x.:_-]*+(?!\w)|your[ _-][\w -]*+)|<[\w :./-]{1,60}>|\{\{[^{}]{1,60}\}\}", re.I)
# As a whole value where a number should be, also x, N, NODE_RANK and [port].
_UNFILLED = re.compile(
    rf"(?i:{PLACEHOLDER.pattern})|\.\.\.|(?<![\w\"]:)\{{\w+\}}|\A(?:x|[A-Z][A-Z_0-9]*|\[[a-z_-]+\])\Z"
)


class Gap(NamedTuple):
    """`label` is how a message names it. Setting `variable` settles it; if none would, `cure` may say what does.

    It stands for one word, or for any number if it `is_many`. If those are flags, `flags` has the ones that they may
    be. `is_launch` says that they may start a server.
    """

    label: str
    variable: str = ""
    is_many: bool = False
    flags: tuple[str, ...] = ()
    is_launch: bool = False
    cure: str = ""

    @property
    def mark(self) -> str:
        short = self._replace(label=" ".join(readable(self.label)[:120].split()))
        return UNKNOWN + json.dumps(short, separators=(",", ":")).encode().hex() + END


@functools.lru_cache(maxsize=1024)
def _decoded(digits: str) -> Gap:
    gap = Gap(*json.loads(bytes.fromhex(digits)))
    return gap._replace(flags=tuple(gap.flags))


def gaps(text: str) -> list[Gap]:
    return [_decoded(digits) for digits in MARK.findall(text)]


def only_gap(text: str) -> Gap | None:
    """The gap, if `text` is nothing else."""
    return gaps(text)[0] if MARK.fullmatch(text) else None


def from_outside(name: str) -> Gap:
    return Gap(f"${name}", name)


def with_gaps(text: str) -> str:
    """For text that cannot be read as it is: what a runbook leaves for its reader to fill in is not a mistake."""
    return _UNFILLED.sub(lambda found: Gap(f"the placeholder {found[0]}").mark, text)


def readable(text: str) -> str:
    """`text` with its marks spelled as in the script."""
    return MARK.sub(lambda found: _decoded(found[1]).label, text)


def brief(text: str) -> str:
    """A user's text, on one short line that a terminal will only print."""
    text = " ".join("".join(c if c.isprintable() else " " for c in readable(text)).split())
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-95:]}"
