"""Strategies for step configs and batches. They shrink toward one rank, no options and no batch."""

from typing import Any

import attrs
from hypothesis import strategies as st

from eeplan import step
from eeplan._values import one_of, whole
from eeplan.step import Batch, Mode
from eeplan.step._row_format import FORMATS

_FLAGS = st.booleans()
_SELDOM = st.sampled_from([False, False, False, False, True])
_QUANTIZATIONS = st.sampled_from([(), ("w4a8mxfp",), ("w8a8mxfp",), ("none", "w8a8mxfp"), ("w4a8mxfp", "w8a8mxfp")])
_EXTENDS = [mode for mode in Mode if mode not in (Mode.DECODE, Mode.IDLE, Mode.PREBUILT)]


def _builds(kind: Any, drawn: dict[str, Any], given: dict[str, Any]) -> Any:
    for name in given:
        one_of("field", name, attrs.fields_dict(kind))
    fixed = {name: v if isinstance(v, st.SearchStrategy) else st.just(v) for name, v in given.items()}
    return st.builds(kind, **drawn | fixed)


def step_configs(**fields: Any) -> st.SearchStrategy[step.Config]:
    """Small `step.Config`s on every device. Fix any of its fields by a value or a strategy: `device="a3"`."""
    fixed = {name: value for name, value in fields.items() if isinstance(value, int)}
    dense = 0
    experts = st.sampled_from([*(max(count, fixed.get("top_k", 1)) for count in (8, 64, 512)), dense])
    top_k = st.integers(1, min(fixed["experts"], 8) if fixed.get("experts", dense) > 0 else 8)
    drawn = {
        "device": st.sampled_from([*step.DEVICES, *step.PROFILES.values()]),
        "tp": st.sampled_from([1, 2, 3, 8, 16]),
        "dp": st.integers(1, 5),
        "pp": st.integers(1, 2),
        "pcp": st.integers(1, 2),
        "experts": experts,
        "top_k": top_k,
        "expert_parallel": _SELDOM.map(lambda off: not off),
        "quantization": st.sampled_from([None, "w8a8_dynamic"]),
        "draft": st.none()
        | st.builds(step.Draft, experts=experts, top_k=top_k, fuses=_FLAGS, quantizations=_QUANTIZATIONS),
        "max_batched_tokens": st.integers(1, 200),
        "max_requests": st.integers(1, 100),
        "decode_tokens": st.integers(1, 3),
        "graph_sizes": st.lists(st.integers(1, 220), max_size=4),
        "fused_mc2": st.integers(0, 2),
        "fixed_mc2_capacity": st.none() | st.integers(0, 200),
        **dict.fromkeys(("prefill_mc2", "flashcomm1", "flashcomm2"), _FLAGS),
        **dict.fromkeys(("mega_moe", "deepgemm", "lora"), _SELDOM),
    }
    return _builds(step.Config, drawn, fields)  # type: ignore[no-any-return]


def sync_configs(**fields: Any) -> st.SearchStrategy[step.SyncConfig]:
    """Small `step.SyncConfig`s with any votes, on the CPU. Fix fields as for `step_configs`.

    Rows hold 8 or 11 integers. With `row_width=16`, ask `batches` for the same.
    """
    seldom = "skip", "dwdp", "two_batch_overlap", "speculative", "recurrent", "hisparse", "context_parallel"
    drawn = {
        "dp": st.integers(1, 5),
        "tp": st.integers(1, 2),
        "cp": st.integers(1, 2),
        "decode_graphs": _FLAGS,
        "prefill_graphs": st.sampled_from([None, "breakable", "breakable", "full"]),
        "all_to_all": st.sampled_from([None, None, None, "normal", "low_latency"]),
        "row_width": st.sampled_from([8, 11]),
        **dict.fromkeys(seldom, _SELDOM),
    }
    if fields.get("draft_veto", False) is not False:  # a veto needs the sync
        drawn["skip"] = st.just(False)
    return _builds(step.SyncConfig, drawn, fields)  # type: ignore[no-any-return]


@st.composite
def batches(draw: st.DrawFn, *, max_tokens: int = 100, row_width: int = 8) -> Batch | None:
    """A rank's batch of at most `max_tokens` tokens, in any mode that a row of `row_width` has; or None."""
    room = whole("max_tokens", max_tokens, 1)
    modes = FORMATS[one_of("row_width", row_width, FORMATS)].codes
    mode = draw(st.sampled_from([None, *[Mode.DECODE, Mode.EXTEND] * 4, *modes]))
    if mode is None:
        return None
    facts: dict[str, Any] = {"requests": draw(st.integers(0, min(room, 4)))}
    if mode is Mode.DECODE:
        facts |= {"decode_only": draw(_SELDOM), "context_tokens": facts["requests"] * draw(st.integers(1, 50))}
    elif mode in _EXTENDS:
        lens = [draw(st.integers(1, room // facts["requests"])) for _ in range(facts["requests"])]
        facts |= {"extend_lens": lens, "prefix_lens": [draw(st.integers(0, 50)) for _ in lens]}
        if draw(_SELDOM):
            facts["logprob_starts"] = [draw(st.integers(0, new)) for new in lens]
    return Batch(mode, replayable=not draw(_SELDOM), draft_replayable=not draw(_SELDOM), **facts)
