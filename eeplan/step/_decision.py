"""The rest of the DP sync: all rows give one decision, and the decision gives each rank its action."""

import enum
import reprlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import instance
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
    VERIFY,
    Mode,
    Row,
    checked_row,
)
from eeplan.step._sync_config import SyncConfig
from eeplan.views import Record, Shown

# A rank that is not there has no tokens and blocks only the prefill graph, which needs every rank.
_ABSENT = (0, 0, 1, 0, 1, int(IDLE), 0, 0, 1, 0, 0)
_KNOWN_MODES = frozenset(MODES)


@attrs.frozen
class Decision(Shown):
    """What every rank concludes from the same rows. A graph or overlap is used only if all vote for it.

    The tuples have an item for each dp rank; `attention_pairs` is empty with rows of eight. `overlap_mode`
    is the mode that two-batch overlap runs in, or None. `receive_mode` is the bucket that SGLang's receive
    skipper weighs this step by. `signal` is the highest that a live rank sent.
    """

    tokens: tuple[int, ...]
    logprob_tokens: tuple[int, ...]
    modes: tuple[int, ...]
    attention_pairs: tuple[int, ...]
    any_extend: bool
    decode_graph: bool
    prefill_graph: bool
    draft_graph: bool
    health_check: bool
    max_prefix: int
    overlap_mode: Mode | None
    receive_mode: Mode | None
    signal: int

    @property
    def any_tokens(self) -> bool:
        return any(self.tokens)

    @property
    def prefill_ranks(self) -> int:
        """How many dp ranks extend: SGLang's cooperation figure."""
        return sum(map(EXTENDS.__contains__, self.modes))

    def records(self) -> list[Record]:
        return [
            {"dp_rank": rank, "mode": MODES[mode].name, "tokens": tokens, "logprob_tokens": scored}
            for rank, (mode, tokens, scored) in enumerate(
                zip(self.modes, self.tokens, self.logprob_tokens, strict=True)
            )
        ]

    def _headline(self) -> str:
        agreed = {
            "decode graph": self.decode_graph,
            "prefill graph": self.prefill_graph,
            "two-batch overlap": self.overlap_mode,
        }
        votes = ", ".join(name for name, vote in agreed.items() if vote) or "nothing"
        return f"{sum(self.tokens):,} tokens on {len(self.tokens)} dp ranks; agreed on: {votes}"


def _array(name: str, values: Any, shape: tuple[int, ...], wanted: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind not in "biu" or array.shape != shape:
        raise PlanError(f"{name}={reprlib.repr(values)} is not {wanted}; pass whole numbers of shape {shape}")
    return array.astype(np.int64, copy=False)


def _counted(config: SyncConfig, rows: ArrayLike, live: ArrayLike | None) -> NDArray[Any]:
    """The rows, with absent ranks made idle."""
    if config.carrier is None:
        return _array("rows", rows, (1, config.width), "this rank's row alone, as the sync is skipped")
    table = _array("rows", rows, (config.ranks, config.width), "a row for each rank")
    present = None
    if live is not None:
        flags = _array("live", live, (config.ranks,), "a flag for each rank")
        if (values := set(flags.tolist())) - {0, 1}:
            raise PlanError(f"live={reprlib.repr(live)} is not a flag for each rank; pass booleans")
        if 0 in values:
            present = flags != 0
    if config.elastic_world is not None and np.count_nonzero(table[:, MODE]) < config.ranks:
        present = table.any(1) if present is None else present & table.any(1)
    if present is None:
        return table
    return np.where(present[:, None], table, _ABSENT[: config.row_width] + (0,) * config.signal)


def decide(config: SyncConfig, rows: ArrayLike, *, live: ArrayLike | None = None) -> Decision:
    """One decision from every rank's row, in rank order; from `[row]` alone where the sync is skipped.

    A dp rank's first member speaks for it. `live` has a flag for each rank, and must be the same on all. A
    rank that is not live counts as idle whatever its row holds, as does an elastic world's empty slot.
    """
    table = _counted(instance("config", config, SyncConfig), rows, live)
    leaders = table[:: config.tp * config.cp]
    tokens, scored, decode_graph, extend, overlap, modes, prefill_graph, prefix, *wide = leaders.T.tolist()
    seen = set(modes)
    if not seen <= _KNOWN_MODES or leaders.item(leaders.argmin()) < 0:
        rank, row = next((r, row) for r, row in enumerate(leaders.tolist()) if min(row) < 0 or row[MODE] not in MODES)
        raise PlanError(f"rows holds {row} for dp rank {rank}; pass what sync_row gave")
    draft_graph, health_check, pairs = wide[:3] if config.row_width > 8 else ((), (), ())

    working = seen - RESTING
    only = MODES[min(working)] if len(working) == 1 else None
    if not working or only is VERIFY or only is DECODE:
        receive_mode = only
    else:
        receive_mode = DECODE if working == {DECODE, VERIFY} else Mode.EXTEND
    return Decision(
        tuple(tokens),
        tuple(scored),
        tuple(modes),
        tuple(pairs),
        any(extend),
        all(decode_graph),
        all(prefill_graph),
        all(draft_graph),
        any(health_check),
        max(prefix) if any(prefix) else 0,
        only if config.two_batch_overlap and all(overlap) else None,
        receive_mode,
        int(table[:, -1].max()) if config.signal else 0,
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


def converts_to_extend(mode: Mode, *, any_extend: bool, prefill_graph: bool, tokens: Sequence[int] | None) -> bool:
    """Whether a decode batch runs as extends: a peer extends, all can replay, and none is seen empty."""
    if instance("mode", mode, Mode) is not DECODE:
        return False
    if not (boolean("any_extend", any_extend) and boolean("prefill_graph", prefill_graph)):
        return False
    counts = () if tokens is None else wholes("tokens", tokens)
    return len(counts) < 2 or 0 not in counts


def plan_action(config: SyncConfig, decision: Decision, row: Row, *, global_tokens: bool = True) -> Action:
    """What the rank that sent `row` does. `global_tokens`: its batch needs every rank's count."""
    instance("config", config, SyncConfig)
    instance("decision", decision, Decision)
    row = checked_row(config, row)
    mode, synced = MODES[row[MODE]], config.carrier is not None
    if len(decision.tokens) != (config.dp if synced else 1):
        raise PlanError(f"decision has {len(decision.tokens)} dp ranks; pass what decide gave for this config")

    tokens: tuple[int, ...] | None
    logprob_tokens: tuple[int, ...] | None
    if not boolean("global_tokens", global_tokens):
        tokens, logprob_tokens = row[:1], row[1:2]
    elif synced or config.dp == 1:
        tokens, logprob_tokens = decision.tokens, decision.logprob_tokens
    else:
        tokens = logprob_tokens = None

    if synced and not decision.any_tokens:
        do = Do.NOTHING  # even with an empty batch in hand: nobody would join its collectives
    elif mode in RESTING:
        peers_run = synced or (config.dp > 1 and not config.dwdp)
        do = (Do.INNER_IDLE if mode is PREBUILT else Do.IDLE) if peers_run else Do.NOTHING
    elif decision.any_extend and converts_to_extend(
        mode, any_extend=decision.any_extend, prefill_graph=decision.prefill_graph, tokens=tokens
    ):
        do = Do.EXTEND
    else:
        do = Do.RUN
    return Action(do, tokens, logprob_tokens)
