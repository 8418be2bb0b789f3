"""The rest of the DP sync: all rows give one decision, and the decision gives each rank its action."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from eeplan._values import brief, instance
from eeplan.errors import PlanError
from eeplan.step._fields import boolean, wholes
from eeplan.step._row import Row, checked_row
from eeplan.step._row_format import (
    DECODE,
    EXTENDS,
    FORMATS,
    GC_DUE,
    LOGPROB_TOKENS,
    MODE,
    MODES,
    PREBUILT,
    RESTING,
    TOKENS,
    VERIFY,
    Mode,
)
from eeplan.step._sync_config import SyncConfig
from eeplan.views import Record, Shown

_MOST_PLAUSIBLE_TOKENS = 2**30  # SGLang's bound; a larger count in an elastic world's slot is garbage
_SHORTEST_ROW = min(FORMATS)
# By row width: an empty column for each integer that only longer rows have.
_NO_COLUMNS = {width: [()] * (max(FORMATS) - width) for width in FORMATS}


@attrs.frozen
class Decision(Shown):
    """What every rank concludes from the same rows. A graph or overlap is used only if all vote for it.

    The tuples have an item for each dp rank; `attention_pairs` is empty with rows of eight. `overlap_mode`
    is the mode that two-batch overlap runs in, or None. `receive_mode` is the bucket that SGLang's receive
    skipper weighs this step by. `signal` is the highest that a live rank sent, and `draft_vetoes` are the dp
    ranks in which a live rank vetoed the drafter.

    Rows of 16 also settle what the processes do together. All leave after this step if `shutting_down`, and all
    collect garbage now if `collect_garbage`. `step_id` numbers a step that all launch; send it as the next
    `last_step`. `departure_cleared` says that every dp rank is ready for ranks to retire.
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
    draft_vetoes: tuple[int, ...] = ()
    shutting_down: bool = False
    drain_states: tuple[int, ...] = ()
    step_id: int | None = None
    collect_garbage: bool = False
    departure_cleared: bool = False

    @property
    def run_drafter(self) -> bool:
        """Whether the drafter may run in this step. It has collectives of its own, so all run it or none."""
        return not self.draft_vetoes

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
        headline = f"{sum(self.tokens):,} tokens on {len(self.tokens)} dp ranks; agreed on: {votes}"
        if self.draft_vetoes:
            headline += f"; drafter vetoed by dp rank {', '.join(map(str, self.draft_vetoes))}"
        return headline


def _array(name: str, values: Any, shape: tuple[int, ...], wanted: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind not in "biu" or array.shape != shape:
        raise PlanError(f"{name}={brief(values)} is not {wanted}", f"pass whole numbers of shape {shape}", field=name)
    return array


def _without_garbage(config: SyncConfig, table: NDArray[Any]) -> NDArray[Any]:
    """An elastic world's slots, with what a retiring rank may leave in its own cleared."""
    cleared = table.copy()
    counts = cleared[:, TOKENS : LOGPROB_TOKENS + 1]
    counts[(counts < 0) | (counts > _MOST_PLAUSIBLE_TOKENS)] = 0
    modes = cleared[:, MODE]
    has_no_mode = (modes < 1) | (modes > len(config._format.modes))
    cleared[has_no_mode | (cleared < 0).any(axis=1)] = 0
    return cleared


@functools.lru_cache(8)
def _all_set(dtype: Any, count: int) -> bytes:
    return np.ones(count, dtype).tobytes()


def _present(config: SyncConfig, live: ArrayLike) -> NDArray[np.bool_] | None:
    """Which ranks are live; None if all are."""
    flags = _array("live", live, (config.ranks,), "a flag for each rank")
    if flags.tobytes() == _all_set(flags.dtype, len(flags)):
        return None
    if not set(flags.tolist()) <= {0, 1}:
        raise PlanError(f"live={brief(live)} is not a flag for each rank", "pass booleans", field="live")
    return flags.astype(bool)


def _counted(config: SyncConfig, rows: ArrayLike, live: ArrayLike | None) -> NDArray[Any]:
    """The rows, with absent ranks made idle."""
    if config.carrier is None:
        own = _array("rows", rows, (1, config.width), "this rank's row alone, as the sync is skipped")
        return own.astype(np.int64, copy=False)
    table = _array("rows", rows, (config.ranks, config.width), "a row for each rank").astype(np.int64, copy=False)
    present = None if live is None else _present(config, live)
    if config.elastic_world is not None:
        if config._format.outlives_faults:
            table = _without_garbage(config, table)
        if np.count_nonzero(table[:, MODE]) < config.ranks:
            filled: Any = table.any(1)
            present = filled if present is None else present & filled
    if present is None:
        return table
    return np.where(present[:, None], table, config._absent_row)


def _bad_rows(config: SyncConfig, leaders: NDArray[Any]) -> PlanError:
    rows = leaders.tolist()
    rank = next(rank for rank, row in enumerate(rows) if min(row) < 0 or row[MODE] not in config._format.modes)
    return PlanError(f"rows holds {rows[rank]} for dp rank {rank}", "pass what sync_row gave", field="rows")


class _Modes(NamedTuple):
    """What follows from the set of modes in a step. `shared` is that of the ranks that work, if they have one."""

    shared: Mode | None
    receive: Mode | None
    renumbered: bool


@functools.cache
def _read_modes(row_width: int, codes: frozenset[int]) -> _Modes:
    mode_of = FORMATS[row_width].modes
    working = {mode_of[code] for code in codes} - RESTING
    if not working:
        receive = None
    elif working <= {DECODE, VERIFY}:
        receive = DECODE if DECODE in working else VERIFY
    else:
        receive = Mode.EXTEND
    shared = min(working) if len(working) == 1 else None
    return _Modes(shared, receive, renumbered=any(mode_of[code] != code for code in codes))


def _draft_vetoes(config: SyncConfig, table: NDArray[Any]) -> tuple[int, ...]:
    vetoes = table[:, config.fields.index("draft_veto")]
    dp_ranks = vetoes.nonzero()[0] // (config.tp * config.cp)
    return tuple(sorted(set(dp_ranks.tolist())))


def decide(config: SyncConfig, rows: ArrayLike, *, live: ArrayLike | None = None) -> Decision:
    """One decision from every rank's row, in rank order; from `[row]` alone where the sync is skipped.

    A dp rank's first member speaks for it, but any member can veto the drafter, signal or be due to collect
    garbage. `live` has a flag for each rank, and must be the same on all. A rank that is not live counts as
    idle whatever its row holds, as does an elastic world's empty slot.
    """
    table = _counted(instance("config", config, SyncConfig), rows, live)
    leaders = table[:: config.tp * config.cp]
    tokens, scored, decode_graph, extend, overlap, codes, prefill_graph, prefix, *later = leaders.T.tolist()
    if leaders.item(leaders.argmin()) < 0:  # quicker than min()
        raise _bad_rows(config, leaders)
    try:
        modes = _read_modes(config.row_width, frozenset(codes))
    except KeyError:
        raise _bad_rows(config, leaders) from None
    if modes.renumbered:
        codes = [int(config._format.modes[code]) for code in codes]

    columns = later[: config.row_width - _SHORTEST_ROW] + _NO_COLUMNS[config.row_width]
    draft_graph, health_check, pairs, shutting_down, drain_states, last_steps, _, departure_pending = columns
    has_process_state = config.row_width >= 16
    step_id = None
    if has_process_state and config._numbers_steps and any(tokens):
        step_id = max(last_steps) + 1  # so a rank that has rejoined catches up

    return Decision(
        tokens=tuple(tokens),
        logprob_tokens=tuple(scored),
        modes=tuple(codes),
        attention_pairs=tuple(pairs),
        any_extend=any(extend),
        decode_graph=all(decode_graph),
        prefill_graph=all(prefill_graph),
        draft_graph=all(draft_graph),
        health_check=any(health_check),
        max_prefix=max(prefix) if any(prefix) else 0,
        overlap_mode=modes.shared if config.two_batch_overlap and all(overlap) else None,
        receive_mode=modes.receive,
        signal=int(table[:, -1].max()) if config.signal else 0,
        draft_vetoes=_draft_vetoes(config, table) if config.draft_veto else (),
        shutting_down=any(shutting_down),
        drain_states=tuple(drain_states),
        step_id=step_id,
        collect_garbage=has_process_state and bool(np.count_nonzero(table[:, GC_DUE])),
        departure_cleared=has_process_state and (config.dp == 1 or not any(departure_pending)),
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
    if len(decision.tokens) != (1 if config.carrier is None else config.dp):
        raise PlanError(
            f"decision has {len(decision.tokens)} dp ranks", "pass what decide gave for this config", field="decision"
        )
    return action_of(config, decision, row, boolean("global_tokens", global_tokens))


def action_of(config: SyncConfig, decision: Decision, row: Row, global_tokens: bool) -> Action:
    """`plan_action`, for a caller that has just made `row` and `decision` from this config."""
    mode = config._format.modes[row[MODE]]
    synced = config.carrier is not None
    tokens: tuple[int, ...] | None
    logprob_tokens: tuple[int, ...] | None
    if not global_tokens:
        tokens = (row[TOKENS],)
        logprob_tokens = (row[LOGPROB_TOKENS],)
    elif synced or config.dp == 1:
        tokens = decision.tokens
        logprob_tokens = decision.logprob_tokens
    else:
        tokens = None
        logprob_tokens = None

    if synced and not decision.any_tokens:
        do = Do.NOTHING  # even with an empty batch in hand: nobody would join its collectives
    elif mode in RESTING:
        peers_run = synced or (config.dp > 1 and not config.dwdp)
        idle = Do.INNER_IDLE if mode is PREBUILT else Do.IDLE
        do = idle if peers_run else Do.NOTHING
    elif decision.any_extend and converts_to_extend(
        mode, any_extend=decision.any_extend, prefill_graph=decision.prefill_graph, tokens=tokens
    ):
        do = Do.EXTEND
    else:
        do = Do.RUN
    return Action(do, tokens, logprob_tokens)
