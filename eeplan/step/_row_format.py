"""The rows that SGLang's releases send in a DP sync: their integers, and how they number the modes."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Mode(enum.IntEnum):
    """What a batch does. Names and values are SGLang 0.5's. A PREBUILT batch's cache came from elsewhere."""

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
DECODE = Mode.DECODE
IDLE = Mode.IDLE
VERIFY = Mode.TARGET_VERIFY
PREBUILT = Mode.PREBUILT
RESTING = frozenset({IDLE, PREBUILT})
PREFILLS = frozenset({Mode.EXTEND, Mode.MIXED})
EXTENDS = PREFILLS | {VERIFY, Mode.SPLIT_PREFILL, Mode.DLLM_EXTEND}
MODES = {int(mode): mode for mode in Mode}

NO_LISTENER = 8  # the drain state of a rank that accepts no requests

# Every integer in the order sent, with the value that stands in for a rank that is not there. Such a rank has no
# tokens and blocks only the prefill graph, which needs every rank.
ABSENT = {
    "tokens": 0,
    "logprob_tokens": 0,
    "decode_graph": 1,
    "extend": 0,
    "two_batch_overlap": 1,
    "mode": int(IDLE),
    "prefill_graph": 0,
    "max_prefix": 0,
    # From here on, with row_width=11 or more.
    "draft_graph": 1,
    "health_check": 0,
    "attention_pairs": 0,
    # From here on, with row_width=16.
    "shutting_down": 0,
    "drain_state": NO_LISTENER,
    "last_step": 0,
    "gc_due": 0,
    "departure_pending": 0,
    # Ours, each only if the config asks for it.
    "draft_veto": 0,
    "signal": 0,
}
_FIELDS = tuple(ABSENT)
ROW_FIELDS = _FIELDS[:11]

TOKENS = _FIELDS.index("tokens")
LOGPROB_TOKENS = _FIELDS.index("logprob_tokens")
EXTEND = _FIELDS.index("extend")
MODE = _FIELDS.index("mode")
PREFILL_GRAPH = _FIELDS.index("prefill_graph")
ATTENTION_PAIRS = _FIELDS.index("attention_pairs")
GC_DUE = _FIELDS.index("gc_due")


class RowFormat(NamedTuple):
    """`modes` reads the mode integer, and `codes` writes it.

    `through_root`: more than two ranks on the CPU gather and broadcast. `outlives_faults`: the sync goes on in a
    group that has lost ranks, and past garbage in the slot of a rank that is retiring.
    """

    fields: tuple[str, ...]
    modes: Mapping[int, Mode]
    codes: Mapping[Mode, int]
    through_root: bool
    outlives_faults: bool


def _format(width: int, modes: list[Mode], *, through_root: bool, outlives_faults: bool) -> RowFormat:
    numbered = dict(enumerate(modes, start=1))
    codes = {mode: code for code, mode in numbered.items()}
    return RowFormat(_FIELDS[:width], numbered, codes, through_root, outlives_faults)


# SGLang 1.0 dropped SPLIT_PREFILL, and so DLLM_EXTEND took its number.
_MODES_SINCE_1_0: list[Mode] = [mode for mode in Mode if mode is not Mode.SPLIT_PREFILL]

FORMATS = {
    8: _format(8, list(Mode), through_root=False, outlives_faults=False),  # SGLang 0.5.20
    11: _format(11, list(Mode), through_root=True, outlives_faults=False),  # 0.5.23
    16: _format(16, _MODES_SINCE_1_0, through_root=True, outlives_faults=True),  # 1.0.1
}
