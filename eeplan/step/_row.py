"""The first part of the DP sync: a rank's batch as one row of integers."""

import enum
import reprlib
from collections.abc import Sequence
from operator import mul

import attrs

from eeplan._values import instance, whole
from eeplan.errors import PlanError
from eeplan.step._fields import MAX_TOKENS, boolean, wholes
from eeplan.step._sync_config import SyncConfig

Row = tuple[int, ...]

ROW_FIELDS = (
    "tokens",
    "logprob_tokens",
    "decode_graph",
    "extend",
    "two_batch_overlap",
    "mode",
    "prefill_graph",
    "max_prefix",
    "draft_graph",  # this and the rest only with row_width=11
    "health_check",
    "attention_pairs",
)


class Mode(enum.IntEnum):
    """What a batch does. Names and values are SGLang's. A PREBUILT batch's cache came from elsewhere."""

    EXTEND = 1
    DECODE = 2
    MIXED = 3
    IDLE = 4
    TARGET_VERIFY = 5
    DRAFT_EXTEND_V2 = 6
    PREBUILT = 7
    SPLIT_PREFILL = 8
    DLLM_EXTEND = 9


# Plain names: reading a member from its enum is slow, and these are read on every step.
DECODE, IDLE, VERIFY, PREBUILT = Mode.DECODE, Mode.IDLE, Mode.TARGET_VERIFY, Mode.PREBUILT
RESTING = frozenset({IDLE, PREBUILT})
PREFILLS = frozenset({Mode.EXTEND, Mode.MIXED})
EXTENDS = PREFILLS | {VERIFY, Mode.SPLIT_PREFILL, Mode.DLLM_EXTEND}
_SPLITTABLE = RESTING | {DECODE, VERIFY}
MODES = {int(mode): mode for mode in Mode}
MODE = ROW_FIELDS.index("mode")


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
        prefixes, starts = wholes("prefix_lens", prefix_lens), wholes("logprob_starts", logprob_starts)
        requests = len(lens) if requests is None else whole("requests", requests, 0, MAX_TOKENS)
        listed = 0 if mode is DECODE or mode in RESTING else requests
        if len(lens) != listed or len(prefixes) not in (0, listed) or len(starts) not in (0, listed):
            raise PlanError(
                f"extend_lens, prefix_lens and logprob_starts have {len(lens)}, {len(prefixes)} and "
                f"{len(starts)} items; with mode={mode.name} and requests={requests}, give {listed} each "
                "(the last two may be left out)"
            )
        total = whole("sum(extend_lens)", sum(lens), 0, MAX_TOKENS) if lens else 0
        if prefixes:
            whole("max(prefix_lens)", max(prefixes), 0, 2**32)
        if tokens is not None:
            tokens = whole("tokens", tokens, 0, 0 if mode in RESTING else MAX_TOKENS)
        self.__attrs_init__(
            mode,
            requests,
            None if tokens == (requests if mode is DECODE else total) else tokens,
            lens,
            prefixes,
            starts,
            whole("context_tokens", context_tokens),
            boolean("decode_only", decode_only),
            boolean("replayable", replayable),
            boolean("draft_replayable", draft_replayable),
            boolean("health_check", health_check),
        )

    @property
    def tokens(self) -> int:
        """How many rows the batch runs."""
        if self._tokens is not None:
            return self._tokens
        return self.requests if self.mode is DECODE else sum(self.extend_lens)


_NO_BATCH = Batch(IDLE)


def sync_row(config: SyncConfig, batch: Batch | None, *, signal: int = 0) -> Row:
    """This rank's counts and votes, in the order of `ROW_FIELDS`. None is a rank with nothing to run.

    `signal` lets the caller agree on something of its own, such as a resize, without another collective.
    """
    instance("config", config, SyncConfig)
    batch = _NO_BATCH if batch is None else instance("batch", batch, Batch)
    mode, lens, prefixes = batch.mode, batch.extend_lens, batch.prefix_lens
    resting = mode in RESTING

    if batch.logprob_starts:
        scored = sum([new - start if new > start else 1 for new, start in zip(lens, batch.logprob_starts, strict=True)])
    else:
        scored = 0 if resting else batch.requests

    if mode in PREFILLS:
        prefill_graph = config.prefill_graphs is not None and batch.replayable
        overlap = config.all_to_all != "low_latency"
    else:
        as_extend = mode is DECODE and config._decode_can_extend and not batch.decode_only
        prefill_graph = mode is IDLE or (as_extend and batch.replayable)
        overlap = mode in _SPLITTABLE

    row: Row = (
        batch.tokens,
        scored,
        1 if config.decode_graphs and (resting or mode is DECODE) else 0,
        1 if mode in EXTENDS else 0,
        1 if config.two_batch_overlap and overlap else 0,
        int(mode),
        1 if prefill_graph else 0,
        max(prefixes) if prefixes and config.prefill_graphs == "full" and mode in PREFILLS else 0,
    )
    if config.row_width > 8:
        if lens:  # each new token attends to its prefix, to the new tokens before it and to itself
            pairs = sum(map(mul, lens, prefixes)) + (sum(map(mul, lens, lens)) + sum(lens)) // 2
        else:
            pairs = batch.context_tokens if mode is DECODE else 0
        row += (1 if resting or batch.draft_replayable else 0, 1 if batch.health_check else 0, pairs)
    if config.signal:
        return (*row, whole("signal", signal))
    if whole("signal", signal):
        raise PlanError(f"signal={signal} has no place in the row; build the SyncConfig with signal=True")
    return row


def checked_row(config: SyncConfig, values: Sequence[int]) -> Row:
    row = wholes("row", values)
    if len(row) != config.width or row[MODE] not in MODES or sum(row) >> 63:
        raise PlanError(f"row={reprlib.repr(row)} is not a row of this config; pass what sync_row gave")
    return row
