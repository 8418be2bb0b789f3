"""One forward pass: its collective, graph, padding and mask, all from the busiest rank's token count."""

from bisect import bisect_left
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from eeplan._values import brief, instance, whole
from eeplan.errors import PlanError
from eeplan.step._config import Config, round_up
from eeplan.step._fields import boolean, wholes
from eeplan.step._moe_comm import Choices, MoEComm
from eeplan.views import Drawn, Record, Shown, Table


@attrs.frozen
class ForwardPlan(Shown):
    """What one rank does in one pass. Of its counts, real_tokens <= tokens <= busiest <= padded_tokens.

    `tokens` is how many rows the model runs (the graph's size, if there is one) and `busiest` the most on
    any dp rank. The MoE layers pad to `padded_tokens`; flashcomm adds `pad_size` rows to the whole pass.
    `layer_comms` has a collective for each MoE layer of a draft that is routed layer by layer, and is otherwise
    empty.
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
    layer_comms: tuple[MoEComm | None, ...] = ()

    @property
    def pad_size(self) -> int:
        return self.padded_tokens - self.tokens if self.flashcomm1 or self.flashcomm2 else 0

    @property
    def mc2_mask(self) -> NDArray[np.bool_] | None:
        """Which of the padded rows are real, and so may reach an expert. None for a dense model."""
        if self.moe_comm is None:
            return None
        cells = b"\1" * self.real_tokens + b"\0" * (self.padded_tokens - self.real_tokens)
        return np.ndarray(self.padded_tokens, bool, cells)  # over bytes, so it stays read-only

    def records(self) -> list[Record]:
        record = {**attrs.asdict(self), "moe_comm": _name(self.moe_comm), "pad_size": self.pad_size}
        del record["layer_comms"]
        if self.layer_comms:
            record["layer_comms"] = ", ".join(str(_name(comm)) for comm in self.layer_comms)
        return [record]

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


def _choices(config: Config, draft: bool, layer: int | None = None) -> Choices:
    instance("config", config, Config)
    choices = config._draft if boolean("draft", draft) else config._main
    if layer is None:
        return choices
    if not draft or config.draft is None or not config.draft.quantizations:
        raise PlanError(
            f"layer={brief(layer)} needs draft=True, and a Draft that lists its quantizations", field="layer"
        )
    layer = whole("layer", layer, 0, len(config.draft.quantizations) - 1)
    return config._draft_layers[layer] if config._draft_layers else choices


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
    instance("config", config, Config)
    draft = boolean("draft", draft)
    tokens = whole("tokens", tokens, 0, config.max_tokens)
    real_tokens = tokens if real_tokens is None else whole("real_tokens", real_tokens, 0, tokens)
    busiest = tokens
    if tokens_across_dp is not None:
        counts = wholes("tokens_across_dp", tokens_across_dp)
        if len(counts) != config.dp or tokens not in counts:
            raise PlanError(
                f"tokens_across_dp={brief(counts)} does not fit",
                f"give one count for each of dp={config.dp} ranks, with tokens={tokens} among them",
                field="tokens_across_dp",
            )
        busiest = whole("max(tokens_across_dp)", max(counts), 0, config.max_tokens)
    elif not can_skip_sync(config, draft=draft):
        raise PlanError(
            f"tokens_across_dp=None would let the dp={config.dp} ranks plan differently and hang",
            f"pass every rank's count, such as ({tokens},) * {config.dp}",
            field="tokens_across_dp",
        )

    profile = boolean("profile", profile)
    graph = None if boolean("eager", eager) or profile else _graph(config, busiest)
    if graph is not None:
        tokens = graph
        busiest = graph
    return plan_of(config, real_tokens, tokens, busiest, draft=draft, graph=graph, profile=profile)


def plan_of(
    config: Config,
    real_tokens: int,
    tokens: int,
    busiest: int,
    draft: bool = False,
    graph: int | None = None,
    profile: bool = False,
) -> ForwardPlan:
    """`plan_forward`, for a caller whose counts are checked and already padded to any graph."""
    layer_comms: tuple[MoEComm | None, ...] = ()
    if draft:
        comm, reason = config._draft.at(busiest)
        layer_choices = [layer.at(busiest) for layer in config._draft_layers]
        layer_comms = tuple(layer_comm for layer_comm, _ in layer_choices)
    else:
        comm, reason = config._main.at(busiest)

    if comm is not None:
        flashcomm1 = config.flashcomm1
    else:  # a dense model has no collective across dp ranks, so its own count may decide
        flashcomm1 = config.flashcomm1 and not draft and tokens > config.device.flashcomm1_above
    return ForwardPlan(
        moe_comm=comm,
        reason=reason,
        graph=graph,
        real_tokens=real_tokens,
        tokens=tokens,
        busiest=busiest,
        padded_tokens=round_up(busiest, config.tp),
        flashcomm1=flashcomm1,
        flashcomm2=config.flashcomm2 and config.tp > 1,
        mmrs_fusion=comm is None and config.tp <= config.device.mmrs_max_tp,
        draft=draft,
        profile=profile,
        layer_comms=layer_comms,
    )


def choose_moe_comm(
    config: Config, tokens: int, *, draft: bool = False, layer: int | None = None
) -> tuple[MoEComm | None, str]:
    """The collective, and why, for a pass whose busiest rank runs exactly `tokens` rows.

    `layer` asks for one MoE layer of the draft model, by its index in `Draft.quantizations`.
    """
    return _choices(config, draft, layer).at(whole("tokens", tokens))


def can_skip_sync(config: Config, *, draft: bool = False) -> bool:
    """Whether ranks may plan from their own counts alone.

    They may if every reachable count gives the same collective, and that one takes uneven batches, which
    all-gather does not. In a draft that is routed layer by layer, that must hold for each layer.
    """
    whole_model = _choices(config, draft)
    if config.dp == 1:
        return True
    for choices in (whole_model, *config._draft_layers) if draft else (whole_model,):
        smallest, _ = choices.at(0)
        largest, _ = choices.at(config.max_tokens)
        if smallest is not largest or smallest is MoEComm.ALLGATHER:
            return False
    return True


def profile_runs(config: Config) -> tuple[int, ...]:
    """The token counts to profile memory with: a full batch, after a run that claims MC2's buffers."""
    comm, _ = _choices(config, draft=False).within
    capacity = config.fused_capacity
    full = config.max_batched_tokens
    if comm in (MoEComm.MC2, MoEComm.FUSED_MC2) and 0 < capacity < full:
        return (capacity, full)
    return (full,)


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

    def _headline(self) -> str:
        return f"MoE collective by the busiest rank's tokens: {self.config.device.name}, ep={self.config.ep}"


def comm_ranges(config: Config, *, draft: bool = False, eager: bool = False, layer: int | None = None) -> CommRanges:
    """The token counts over which each collective holds, as `plan_forward` would choose."""
    choices = _choices(config, draft, layer)
    eager = boolean("eager", eager)
    counts = range(config.max_tokens + 1)

    def exceeds(tokens: int) -> bool:
        graph = None if eager else _graph(config, tokens)
        return (tokens if graph is None else graph) > choices.capacity

    if choices.within == choices.beyond:
        return CommRanges(config, (CommRange(counts, *choices.within),))
    first_beyond = bisect_left(counts, True, key=exceeds)
    within = CommRange(counts[:first_beyond], *choices.within)
    beyond = CommRange(counts[first_beyond:], *choices.beyond)
    return CommRanges(config, tuple(each for each in (within, beyond) if each.tokens))
