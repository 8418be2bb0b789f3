"""The rest of the DP sync: all rows give one decision, and the decision gives each rank its action."""

import enum
import reprlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import Ints, Value, array_field, instance
from eeplan.errors import PlanError
from eeplan.step._fields import boolean, wholes
from eeplan.step._row import (
    DECODE,
    EXTENDS,
    IDLE,
    MODE,
    MODES,
    PREBUILT,
    RESTING,
    ROW_FIELDS,
    VERIFY,
    Mode,
    Row,
    checked_row,
)
from eeplan.step._sync_config import SyncConfig
from eeplan.views import Record, Shown

# A rank that is not there has no tokens and blocks only the prefill graph, which needs every rank.
_ABSENT = np.array((0, 0, 1, 0, 1, IDLE, 0, 0, 1, 0, 0))[:, None]


@attrs.frozen
class Decision(Value, Shown):
    """What every rank concludes from the same rows. A graph or overlap is used only if all vote for it.

    `columns[field, dp_rank]` holds the rows that counted, in the order of `ROW_FIELDS`. `overlap_mode` is
    the mode that two-batch overlap runs in, or None. `receive_mode` is the bucket that SGLang's receive
    skipper weighs this step by, and `prefill_ranks` counts the ranks that extend.
    """

    columns: Ints = array_field()
    tokens: tuple[int, ...]
    logprob_tokens: tuple[int, ...]
    any_tokens: bool
    any_extend: bool
    decode_graph: bool
    prefill_graph: bool
    draft_graph: bool
    health_check: bool
    max_prefix: int
    overlap_mode: Mode | None
    receive_mode: Mode | None
    prefill_ranks: int

    def records(self) -> list[Record]:
        rows = [dict(zip(ROW_FIELDS, row, strict=False)) for row in self.columns.T.tolist()]
        return [{"dp_rank": rank, **row, "mode": Mode(row["mode"]).name} for rank, row in enumerate(rows)]

    def _headline(self) -> str:
        agreed = {
            "decode graph": self.decode_graph,
            "prefill graph": self.prefill_graph,
            "two-batch overlap": self.overlap_mode,
        }
        votes = ", ".join(name for name, vote in agreed.items() if vote) or "nothing"
        return f"{sum(self.tokens):,} tokens on {len(self.tokens)} dp ranks; agreed on: {votes}"


def _array(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind not in "biu":
        raise PlanError(f"{name}={reprlib.repr(values)} is not a regular table of whole numbers; pass one")
    return array


def _columns(config: SyncConfig, rows: ArrayLike, live: ArrayLike | None) -> Ints:
    """The row of each dp rank's first member, a column for each, with absent ranks made idle."""
    table, width = _array("rows", rows), config.row_width
    ranks, stride = (config.ranks, config.tp * config.cp) if config.carrier else (1, 1)
    if table.shape != (ranks, width):
        whose = "one for each rank" if config.carrier else "only this rank's, as the sync is skipped"
        raise PlanError(f"rows has shape {table.shape}; pass {ranks} rows of {width} integers: {whose}")
    columns: Ints = table[::stride].T.astype(np.int64, order="C")
    if config.elastic_world is not None and np.count_nonzero(columns[MODE]) < ranks // stride:
        columns[:, ~columns.any(0)] = _ABSENT[:width]
    if live is not None and config.carrier:
        flags = _array("live", live)
        if flags.shape != (ranks,) or (flags.dtype.kind != "b" and not set(flags.tolist()) <= {0, 1}):
            raise PlanError(f"live={reprlib.repr(live)} is not a flag for each rank; pass {ranks} booleans")
        if np.count_nonzero(flags) < ranks:
            columns[:, flags[::stride] == 0] = _ABSENT[:width]
    return columns


def decide(config: SyncConfig, rows: ArrayLike, *, live: ArrayLike | None = None) -> Decision:
    """One decision from every rank's row, in rank order; from `[row]` alone where the sync is skipped.

    `live` has a flag for each rank, and must be the same on all. A rank that is not live counts as idle
    whatever its row holds, as does an elastic world's empty slot.
    """
    columns = _columns(instance("config", config, SyncConfig), rows, live)
    low, high = np.minimum.reduce(columns, 1).tolist(), np.maximum.reduce(columns, 1).tolist()
    if min(low) < 0 or low[MODE] not in MODES or high[MODE] not in MODES:
        bad = (columns < 0).any(0) | ~np.isin(columns[MODE], list(MODES))
        rank = int(bad.argmax())
        raise PlanError(f"rows holds {columns[:, rank].tolist()} for dp rank {rank}; pass what sync_row gave")

    ranks_in = np.bincount(columns[MODE]).tolist()
    working = {mode for mode, ranks in enumerate(ranks_in) if ranks} - RESTING
    only = MODES[min(working)] if len(working) == 1 else None
    if not working or only is VERIFY:
        receive_mode = only
    else:
        receive_mode = DECODE if working <= {DECODE, VERIFY} else Mode.EXTEND
    tokens, logprob_tokens = columns[:2].tolist()
    wide = config.row_width > 8
    return Decision(
        columns,
        tuple(tokens),
        tuple(logprob_tokens),
        high[0] > 0,
        high[3] > 0,
        low[2] > 0,
        low[6] > 0,
        not wide or low[8] > 0,
        wide and high[9] > 0,
        high[7],
        only if config.two_batch_overlap and low[4] else None,
        receive_mode,
        sum([ranks_in[mode] for mode in working & EXTENDS]),
    )


class Do(enum.Enum):
    """What a rank does in a step."""

    NOTHING = "no forward pass is needed"
    RUN = "run the batch"
    IDLE = "run an idle batch, to join the others' collectives"
    INNER_IDLE = "keep the prebuilt batch, and run an idle one inside it"
    EXTEND = "run the decode batch as one-token extends, to replay the same graph as the others"


@attrs.frozen
class Action:
    """A rank's part in a step, and the counts that its batch is told: every rank's, or only its own.

    The counts are None if every rank's are wanted and the sync was skipped.
    """

    do: Do
    tokens: tuple[int, ...] | None
    logprob_tokens: tuple[int, ...] | None


def converts_to_extend(
    mode: Mode, *, any_extend: bool, prefill_graph: bool, tokens: Sequence[int] | None
) -> bool:
    """Whether a decode batch runs as extends: a peer extends, all can replay, and none is seen empty."""
    if instance("mode", mode, Mode) is not DECODE:
        return False
    if not (boolean("any_extend", any_extend) and boolean("prefill_graph", prefill_graph)):
        return False
    counts = () if tokens is None else wholes("tokens", tokens)
    return len(counts) < 2 or 0 not in counts


def plan_action(config: SyncConfig, decision: Decision, row: Row) -> Action:
    """What the rank that sent `row` does."""
    instance("config", config, SyncConfig)
    instance("decision", decision, Decision)
    row = checked_row(config, row)
    mode, synced = MODES[row[MODE]], config.carrier is not None

    tokens: tuple[int, ...] | None
    logprob_tokens: tuple[int, ...] | None
    if not config.global_tokens:
        tokens, logprob_tokens = row[:1], row[1:2]
    elif synced or config.dp == 1:
        tokens, logprob_tokens = decision.tokens, decision.logprob_tokens
    else:
        tokens = logprob_tokens = None

    if mode in RESTING:
        peers_run = decision.any_tokens if synced else config.dp > 1 and not config.dwdp
        do = (Do.INNER_IDLE if mode is PREBUILT else Do.IDLE) if peers_run else Do.NOTHING
    elif converts_to_extend(
        mode, any_extend=decision.any_extend, prefill_graph=decision.prefill_graph, tokens=tokens
    ):
        do = Do.EXTEND
    else:
        do = Do.RUN
    return Action(do, tokens, logprob_tokens)
