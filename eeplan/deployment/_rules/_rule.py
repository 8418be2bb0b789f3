"""A row of the table, and the terms that rows share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from eeplan.deployment._finding import Unknown
from eeplan.deployment._releases import RELEASES
from eeplan.deployment._server import Server


class Source(NamedTuple):
    """`connectors` is None if the refusal does not depend on having one, and empty if any will do."""

    framework: str
    connectors: tuple[str, ...] | None
    file: str
    replaced_by_ours: bool = False


@attrs.frozen(eq=False)
class Rule:
    """It is for `only` one release, or for all.

    `tries` has values for a cure, where the usual ones would not do. A `cure` is written out if no search finds it.

    A rule that `may_pass` gives only a warning: it turns on a variable that could be set outside the script, or on what
    is done with the server later, or published deployments break it and have run.
    """

    source: Source
    blames: str
    holds: Callable[..., object]
    needs: str
    evidence: str | tuple[str, ...]
    only: str = attrs.field(default="", kw_only=True)
    tries: tuple[Any, ...] = attrs.field(default=(), kw_only=True)
    cure: str = attrs.field(default="", kw_only=True)
    may_pass: bool = attrs.field(default=False, kw_only=True)

    @property
    def is_for_pairs(self) -> bool:
        return "." in self.blames

    @property
    def releases(self) -> tuple[str, ...]:
        return (self.only,) if self.only else RELEASES[self.source.framework]


def cp(server: Server) -> int:
    return int(server["pcp"] * server["dcp"])


def nested(a: int, b: int) -> bool:
    return a % b == 0 or b % a == 0


def has_state(server: Server) -> bool:
    return "state" in server.kinds


def sure_of_blocks(p: Server, d: Server) -> bool:
    """Back ends for MLA and hybrid models pick their own block size where the flag is left out."""
    if p.is_on_npu or p.gives("block_size") == d.gives("block_size"):
        return True
    picks_a_back_end = p.get("attention") or d.get("attention")
    if p.given_model is None or p.model.unmodelled or picks_a_back_end:
        return False
    return not p.mla and not has_state(p)


def block_ratio(p: Server, d: Server) -> float:
    """Decode's block size over prefill's."""
    if not sure_of_blocks(p, d):
        raise Unknown
    return d.block_size / p.block_size
