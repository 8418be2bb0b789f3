"""The first part of the DP sync: a rank's batch as one row of integers."""

from collections.abc import Sequence
from operator import mul

import attrs

from eeplan._values import brief, instance, whole
from eeplan.errors import PlanError
from eeplan.step._fields import MAX_TOKENS, boolean, wholes
from eeplan.step._row_format import DECODE, EXTENDS, IDLE, MODE, PREFILLS, RESTING, VERIFY, Mode
from eeplan.step._sync_config import SyncConfig

Row = tuple[int, ...]


class _MadeRow(tuple[int, ...]):
    """Marks a row that `sync_row` made, whose integers need no second check in the same step."""

    __slots__ = ()


_SPLITTABLE = RESTING | {DECODE, VERIFY}


@attrs.frozen(init=False)
class Batch:
    """A rank's batch: `Batch(Mode.DECODE, requests=8)` or `Batch(Mode.EXTEND, extend_lens=(100, 20))`.

    A batch that is not DECODE, IDLE or PREBUILT lists, for each request, its new tokens (`extend_lens`),
    its cached ones (`prefix_lens`, none by default) and the first new token to score (`logprob_starts`, the
    last by default). `tokens` overrides their sum. `context_tokens` is a decode batch's total length.
    `decode_only` says that a request needs the decode path, for logprobs, a grammar or a beam search.
    `replayable` and `draft_replayable` are the verdicts of the prefill and draft graph runners.
    """

    mode: Mode
    requests: int
    _tokens: int | None  # only an override is stored, so that `attrs.evolve` leaves no stale sum
    extend_lens: tuple[int, ...]
    prefix_lens: tuple[int, ...]
    logprob_starts: tuple[int, ...]
    context_tokens: int
    decode_only: bool
    replayable: bool
    draft_replayable: bool
    health_check: bool

    def __init__(
        self,
        mode: Mode,
        *,
        requests: int | None = None,
        tokens: int | None = None,
        extend_lens: Sequence[int] = (),
        prefix_lens: Sequence[int] = (),
        logprob_starts: Sequence[int] = (),
        context_tokens: int = 0,
        decode_only: bool = False,
        replayable: bool = True,
        draft_replayable: bool = True,
        health_check: bool = False,
    ) -> None:
        instance("mode", mode, Mode)
        lens = wholes("extend_lens", extend_lens)
        prefixes = wholes("prefix_lens", prefix_lens)
        starts = wholes("logprob_starts", logprob_starts)
        requests = len(lens) if requests is None else whole("requests", requests, 0, MAX_TOKENS)
        listed = 0 if mode is DECODE or mode in RESTING else requests
        if len(lens) != listed or len(prefixes) not in (0, listed) or len(starts) not in (0, listed):
            raise PlanError(
                f"extend_lens, prefix_lens and logprob_starts have {len(lens)}, {len(prefixes)} and {len(starts)} "
                "items",
                f"with mode={mode.name} and requests={requests}, give {listed} each (the last two may be left out)",
            )
        total = whole("sum(extend_lens)", sum(lens), 0, MAX_TOKENS) if lens else 0
        if prefixes:
            whole("max(prefix_lens)", max(prefixes), 0, 2**32)
        if tokens is not None:
            tokens = whole("tokens", tokens, 0, 0 if mode in RESTING else MAX_TOKENS)
        usual_tokens = requests if mode is DECODE else total
        self.__attrs_init__(
            mode=mode,
            requests=requests,
            tokens=None if tokens == usual_tokens else tokens,
            extend_lens=lens,
            prefix_lens=prefixes,
            logprob_starts=starts,
            context_tokens=whole("context_tokens", context_tokens),
            decode_only=boolean("decode_only", decode_only),
            replayable=boolean("replayable", replayable),
            draft_replayable=boolean("draft_replayable", draft_replayable),
            health_check=boolean("health_check", health_check),
        )

    @property
    def tokens(self) -> int:
        """How many rows the batch runs."""
        if self._tokens is not None:
            return self._tokens
        return self.requests if self.mode is DECODE else sum(self.extend_lens)


_NO_BATCH = Batch(IDLE)
_NO_PROCESS_STATE = (0, 0, 0, 0, 1)  # what the defaults of `sync_row` give


def sync_row(
    config: SyncConfig,
    batch: Batch | None,
    *,
    signal: int = 0,
    draft_veto: bool = False,
    shutting_down: bool = False,
    drain_state: int = 0,
    last_step: int = 0,
    gc_due: bool = False,
    ready_to_depart: bool = False,
) -> Row:
    """This rank's counts and votes, in the order of `config.fields`. None is a rank with nothing to run.

    `signal` lets the caller agree on something of its own, such as a resize, without another collective.
    `draft_veto` says that this rank cannot run the drafter in this step, so that none does. The rest is the
    state of the rank's process, which only rows of 16 carry; `Decision` says what becomes of each.
    """
    instance("config", config, SyncConfig)
    batch = _NO_BATCH if batch is None else instance("batch", batch, Batch)
    row = _counts_and_votes(config, batch)
    if config.row_width >= 11:
        draft_graph = batch.draft_replayable or batch.mode in RESTING
        row += (1 if draft_graph else 0, 1 if batch.health_check else 0, _attention_pairs(batch))

    process = (
        1 if boolean("shutting_down", shutting_down) else 0,
        whole("drain_state", drain_state),
        whole("last_step", last_step),
        1 if boolean("gc_due", gc_due) else 0,
        0 if boolean("ready_to_depart", ready_to_depart) else 1,
    )
    if config.row_width >= 16:
        row += process
    elif process != _NO_PROCESS_STATE:
        raise PlanError(
            "shutting_down, drain_state, last_step, gc_due and ready_to_depart have no place in a row of "
            f"{config.row_width}",
            "build the SyncConfig with row_width=16",
        )

    if config.draft_veto:
        row += (1 if boolean("draft_veto", draft_veto) else 0,)
    elif boolean("draft_veto", draft_veto):
        raise PlanError(
            "draft_veto=True has no place in the row", "build the SyncConfig with draft_veto=True", field="draft_veto"
        )

    if config.signal:
        row += (whole("signal", signal),)
    elif whole("signal", signal):
        raise PlanError(
            f"signal={signal} has no place in the row", "build the SyncConfig with signal=True", field="signal"
        )
    return _MadeRow(row)


def _counts_and_votes(config: SyncConfig, batch: Batch) -> Row:
    """The eight integers that every row starts with."""
    mode = batch.mode
    code = config._format.codes.get(mode)
    if code is None:
        raise PlanError(
            f"mode={mode.name} has no number in a row of {config.row_width}", "use row_width=8 or 11", field="mode"
        )
    resting = mode in RESTING

    if batch.logprob_starts:
        spans = zip(batch.extend_lens, batch.logprob_starts, strict=True)
        scored = sum([new - start if new > start else 1 for new, start in spans])
    else:
        scored = 0 if resting else batch.requests

    max_prefix = 0
    if mode in PREFILLS:
        prefill_graph = config.prefill_graphs is not None and batch.replayable
        overlap = config.all_to_all != "low_latency"
        if config.prefill_graphs == "full":
            max_prefix = max(batch.prefix_lens, default=0)
    else:
        as_extend = mode is DECODE and config._decode_can_extend and not batch.decode_only
        prefill_graph = mode is IDLE or (as_extend and batch.replayable)
        overlap = mode in _SPLITTABLE

    return (
        batch.tokens,
        scored,
        1 if config.decode_graphs and (resting or mode is DECODE) else 0,
        1 if mode in EXTENDS else 0,
        1 if config.two_batch_overlap and overlap else 0,
        code,
        1 if prefill_graph else 0,
        max_prefix,
    )


def _attention_pairs(batch: Batch) -> int:
    """Each new token attends to its prefix, to the new tokens before it and to itself."""
    lens = batch.extend_lens
    if not lens:
        return batch.context_tokens if batch.mode is DECODE else 0
    return sum(map(mul, lens, batch.prefix_lens)) + (sum(map(mul, lens, lens)) + sum(lens)) // 2


def checked_row(config: SyncConfig, values: Sequence[int]) -> Row:
    row = values if type(values) is _MadeRow else wholes("row", values)
    overflows_int64 = sum(row) >= 2**63
    if len(row) != config.width or row[MODE] not in config._format.modes or overflows_int64:
        raise PlanError(f"row={brief(row)} is not a row of this config", "pass what sync_row gave", field="row")
    return row
