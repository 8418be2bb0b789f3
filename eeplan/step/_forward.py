"""One forward pass: its collective, graph, padding and mask, all from the busiest rank's token count."""

import reprlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np
from numpy.typing import NDArray

from eeplan._values import instance, whole
from eeplan.errors import PlanError
from eeplan.step._config import Config
from eeplan.step._fields import boolean, wholes
from eeplan.step._moe_comm import Choices, MoEComm
from eeplan.views import Drawn, Record, Shown, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@attrs.frozen
class ForwardPlan(Shown):
    """What one rank does in one pass. Of its counts, real_tokens <= tokens <= busiest <= padded_tokens.

    `tokens` is how many rows the model runs (the graph's size, if there is one) and `busiest` the most on
    any dp rank. The MoE layers pad to `padded_tokens`; flashcomm adds `pad_size` rows to the whole pass.
    """

    moe_comm: MoEComm | None
    reason: str
    graph: int | None
    real_tokens: int
    tokens: int
    busiest: int
    padded_tokens: int
    flashcomm1: bool
    flashcomm2: bool
    mmrs_fusion: bool
    draft: bool
    profile: bool

    @property
    def pad_size(self) -> int:
        return self.padded_tokens - self.tokens if self.flashcomm1 or self.flashcomm2 else 0

    @property
    def mc2_mask(self) -> NDArray[np.bool_] | None:
        """Which of the padded rows are real, and so may reach an expert. None for a dense model."""
        if self.moe_comm is None:
            return None
        return np.ndarray(self.padded_tokens, bool, (b"\1" * self.real_tokens).ljust(self.padded_tokens, b"\0"))

    def records(self) -> list[Record]:
        return [{**attrs.asdict(self), "moe_comm": _name(self.moe_comm), "pad_size": self.pad_size}]

    def _headline(self) -> str:
        return f"{_name(self.moe_comm) or 'No MoE collective'}: {self.reason}"

    def _settings(self) -> Table:
        (record,) = self.records()
        rows = [{"field": k, "value": v} for k, v in record.items() if k not in ("moe_comm", "reason")]
        return Table.of(rows, self._headline())

    def __str__(self) -> str:
        return str(self._settings())

    def _repr_html_(self) -> str:
        return self._settings()._repr_html_()


def _name(comm: MoEComm | None) -> str | None:
    return comm.name if comm else None


def _choices(config: Config, draft: bool) -> Choices:
    instance("config", config, Config)
    return config._draft if boolean("draft", draft) else config._main


def _graph(config: Config, tokens: int) -> int | None:
    sizes = config.graph_sizes
    return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else None


def plan_forward(
    config: Config,
    tokens: int,
    tokens_across_dp: Sequence[int] | None = None,
    *,
    real_tokens: int | None = None,
    draft: bool = False,
    eager: bool = False,
    profile: bool = False,
) -> ForwardPlan:
    """Plan this rank's pass over `tokens` tokens, given every dp rank's count, this one's included.

    `tokens_across_dp` may be left out only where `can_skip_sync`. If the batch is already padded, say how
    many of its rows are real. `draft`, `eager` (no graph this step) and `profile` (a memory-profiling run,
    which is eager) must be the same on all ranks.
    """
    capacity, within, beyond = _choices(config, draft)
    busiest = tokens = whole("tokens", tokens, 0, config.max_tokens)
    real = tokens if real_tokens is None else whole("real_tokens", real_tokens, 0, tokens)
    if tokens_across_dp is not None:
        counts = wholes("tokens_across_dp", tokens_across_dp)
        if len(counts) != config.dp or tokens not in counts:
            raise PlanError(
                f"tokens_across_dp={reprlib.repr(counts)} does not fit; "
                f"give one count for each of dp={config.dp} ranks, with tokens={tokens} among them"
            )
        busiest = whole("max(tokens_across_dp)", max(counts), 0, config.max_tokens)
    elif not can_skip_sync(config, draft=draft):
        raise PlanError(
            f"tokens_across_dp=None would let the dp={config.dp} ranks plan differently and hang; "
            f"pass every rank's count, such as ({tokens},) * {config.dp}"
        )

    eager, profile = boolean("eager", eager), boolean("profile", profile)
    graph = None if eager or profile else _graph(config, busiest)
    if graph is not None:
        busiest = tokens = graph
    comm, reason = within if busiest <= capacity else beyond
    tp, device = config.tp, config.device
    return ForwardPlan(
        comm,
        reason,
        graph,
        real,
        tokens,
        busiest,
        -(-busiest // tp) * tp,
        # A dense model has no collective across dp ranks, so its own count may decide.
        config.flashcomm1 and (comm is not None or (not draft and tokens > device.flashcomm1_above)),
        config.flashcomm2 and tp > 1,
        comm is None and tp <= device.mmrs_max_tp,
        bool(draft),
        profile,
    )


def choose_moe_comm(config: Config, tokens: int, *, draft: bool = False) -> tuple[MoEComm | None, str]:
    """The collective, and why, for a pass whose busiest rank runs exactly `tokens` rows."""
    capacity, within, beyond = _choices(config, draft)
    return within if whole("tokens", tokens) <= capacity else beyond


def can_skip_sync(config: Config, *, draft: bool = False) -> bool:
    """Whether ranks may plan from their own counts alone.

    They may if every reachable count gives the same collective, and that one takes uneven batches, which
    all-gather does not.
    """
    capacity, (within, _), (beyond, _) = _choices(config, draft)
    if config.dp == 1:
        return True
    return within is not MoEComm.ALLGATHER and (within is beyond or config.max_tokens <= capacity)


def profile_runs(config: Config) -> tuple[int, ...]:
    """The token counts to profile memory with: a full batch, after a run that claims MC2's buffers."""
    capacity, (within, _), _ = _choices(config, False)
    full = config.max_batched_tokens
    return (capacity, full) if 0 < capacity < full and within in (MoEComm.MC2, MoEComm.FUSED_MC2) else (full,)


@attrs.frozen
class CommRange:
    """One collective holds while the busiest rank's count is in `tokens`."""

    tokens: range
    moe_comm: MoEComm | None
    reason: str


@attrs.frozen
class CommRanges(Drawn):
    """The `ranges` of one configuration, in order, from 0 tokens to its most."""

    config: Config
    ranges: tuple[CommRange, ...]

    def records(self) -> list[Record]:
        return [
            {"first": r.tokens[0], "last": r.tokens[-1], "moe_comm": _name(r.moe_comm), "reason": r.reason}
            for r in self.ranges
        ]

    def figure(self) -> "Figure":
        """Each collective against the token count, with its reason."""
        from eeplan.step._picture import of_ranges

        return of_ranges(self)

    def _headline(self) -> str:
        return f"MoE collective by the busiest rank's tokens: {self.config.device.name}, ep={self.config.ep}"


def comm_ranges(config: Config, *, draft: bool = False, eager: bool = False) -> CommRanges:
    """The token counts over which each collective holds, as `plan_forward` would choose."""
    capacity, within, beyond = _choices(config, draft)
    end = config.max_tokens + 1

    def exceeds(tokens: int) -> bool:
        return ((None if eager else _graph(config, tokens)) or tokens) > capacity

    eager = boolean("eager", eager)
    edge = end if within == beyond else bisect_left(range(end), True, key=exceeds)
    ranges = CommRange(range(edge), *within), CommRange(range(edge, end), *beyond)
    return CommRanges(config, tuple(r for r in ranges if r.tokens))
