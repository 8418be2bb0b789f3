"""Tries every layout of a number of devices."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from eeplan.deployment._connectors import accepting
from eeplan.errors import PlanError
from eeplan.fit._candidate import Candidate
from eeplan.layout import Convention, Layout
from eeplan.model import Model
from eeplan.weights._ranks import Held, cuts, stage_bytes
from eeplan.weights._sized import Sized

MAX_PCP = 16  # unless it is pinned


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


@attrs.frozen(kw_only=True)
class LayoutSearch:
    """All that is asked but the number of devices. `pinned` has the parallel sizes that the user has chosen."""

    weights: Sized
    model: Model
    framework: Convention
    usable_bytes: int
    tokens: int
    draft: bool
    redundant: int
    pinned: Mapping[str, int]

    def fits(self, candidate: Candidate) -> bool:
        """Whether the weights leave room for one request."""
        if candidate.kv_tokens is None:
            return candidate.kv_bytes > 0
        return candidate.kv_tokens >= self.tokens

    def outcomes(self, devices: int) -> Iterator[Candidate | PlanError]:
        """Each layout of exactly `devices`, or why it is impossible."""
        for pcp, pp, tp in self._factors(devices):
            dp = devices // (pcp * pp * tp)
            for dcp, ep in itertools.product(self._sizes("dcp", tp * pcp), self._expert_ranks(devices // pp)):
                try:
                    layout = Layout(tp=tp, pp=pp, pcp=pcp, dcp=dcp, convention=self.framework)
                    yield self._candidate(layout, dp, ep)
                except PlanError as refusal:
                    yield refusal

    def _sizes(self, name: str, ranks: int) -> list[int]:
        if name in self.pinned:
            return [size for size in _divisors(ranks) if size == self.pinned[name]]
        return [size for size in _divisors(ranks) if name != "pcp" or size <= MAX_PCP]

    def _factors(self, devices: int) -> Iterator[tuple[int, int, int]]:
        for pcp in self._sizes("pcp", devices):
            for pp in self._sizes("pp", devices // pcp):
                for dp in self._sizes("dp", devices // (pcp * pp)):
                    tp = devices // (pcp * pp * dp)
                    if self.pinned.get("tp", tp) == tp:
                        yield pcp, pp, tp

    def _expert_ranks(self, stage: int) -> list[int]:
        """vLLM deals experts over all of a stage's ranks or none. Of what SGLang takes, the two ends are tried."""
        if not self.model.experts:
            sizes = [1]
        elif self.framework == "sglang":
            sizes = _divisors(math.gcd(stage, self.model.experts + self.redundant))
        else:
            sizes = [1, stage]
        if "ep" in self.pinned:
            return [self.pinned["ep"]] if self.pinned["ep"] in sizes else []
        return sorted({1, sizes[-1]})

    def _check_slots(self, ep: int) -> None:
        slots = self.model.experts + self.redundant
        if self.redundant and ep == 1:
            raise PlanError("redundant experts need expert parallelism")
        if ep > max(1, slots) or (self.redundant and slots % ep):
            raise PlanError(f"{slots} experts cannot be dealt evenly over ep={ep} ranks")

    def _candidate(self, layout: Layout, dp: int, ep: int) -> Candidate:
        self._check_slots(ep)
        prefill = accepting(self.model, layout, "prefill", dp=dp, ep=ep)
        decode = accepting(self.model, layout, "decode", dp=dp, ep=ep)
        stages = stage_bytes(self.weights, layout, cuts(self.model, layout, dp, ep, self.redundant), self.draft)
        fullest = max(stages)
        return Candidate(
            layout=layout,
            dp=dp,
            ep=ep,
            weight_bytes=fullest.total,
            expert_bytes=fullest.experts,
            kv_bytes=max(0, self.usable_bytes - fullest.total),
            kv_tokens=None if self.model.unmodelled else self._kv_tokens(layout, stages),
            prefill=prefill,
            decode=decode,
        )

    def _kv_tokens(self, layout: Layout, stages: Sequence[Held]) -> int:
        """All ranks use one block table, so the rank that has room for the fewest requests decides."""
        if max(stages).total >= self.usable_bytes:
            return 0
        request = layout.cache_bytes(self.model, self.tokens, draft=self.draft)
        width = layout.ranks // layout.pp
        return min(
            (self.usable_bytes - stages[rank // width].total) * self.tokens // size
            for rank, size in enumerate(request)
            if size
        )
