"""SGLang's `dp_attn` module, and which of its releases' DP syncs it has.

The row that the module builds tells the releases apart. All else that differs between them follows from its width.
"""

import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from eeexec.frameworks._interface import need, reading, unknown
from eeplan.step import Mode
from eeplan.step._row_format import ABSENT, FORMATS

DP_ATTN = "sglang.srt.managers.scheduler_components.dp_attn"

# SGLang's names for the integers of a row, in order. A release sends the first 8, the first 11, or all.
_THEIR_FIELDS = (
    "num_tokens",
    "num_tokens_for_logprob",
    "can_run_decode_cuda_graph",
    "is_extend_in_batch",
    "local_can_run_tbo",
    "local_forward_mode",
    "can_run_prefill_cuda_graph",
    "prefill_cuda_graph_max_prefix_len",
    "can_run_draft_cuda_graph",
    "is_health_check",
    "attention_pairs",
    "is_shutting_down",
    "drain_state",
    "last_step_id",
    "full_gc_vote",
    "a flag from elsewhere",  # elastic_ep.departure_pending()
)

# All that the releases tell the prefill graph runner about a batch.
_REPLAY_FACTS = {
    "self",
    "batch_size",
    "num_tokens",
    "input_embeds",
    "replace_embeds",
    "prefix_lens",
    "is_target_verify",
    "capture_hidden_mode",
    "return_logprob",
    "lora_ineligible",
    "is_mixed",
    "batch_max_context_len",
    "contains_mm_inputs",
    "has_bidir_blocks",
}

# All that their syncs set, on the batch, on the scheduler's votes and on their own scratch record.
_OUTCOMES = {
    "any",
    "can_run_decode_cuda_graph",
    "can_run_dp_draft_cuda_graph",
    "can_run_dp_prefill_cuda_graph",
    "dp_balance_stats",
    "dp_cooperation_info",
    "dp_prefill_cuda_graph_max_prefix_len",
    "dp_spec_prefill_coordination_applied",
    "dp_spec_prefill_coordination_metadata",
    "dp_spec_prefill_coordination_prefills",
    "dp_step_id",
    "draft_global_num_tokens",
    "draft_global_num_tokens_for_logprob",
    "global_forward_mode",
    "global_num_tokens",
    "global_num_tokens_for_logprob",
    "inner_idle_batch",
    "is_extend_in_batch",
    "last",
    "recv_skipper_forward_mode",
    "rows",
    "seconds",
    "tbo_split_seq_index",
}


class Host:
    """SGLang's modules, once they are known to speak a wire format of ours: any other could hang the group.

    `since_0_5_23` adds draft graphs, health checks and balance metrics. `since_1_0` adds the votes on the
    processes' state, and reads from its settings whether scheduling overlaps the pass.
    """

    def __init__(self, attn: Any) -> None:
        self.attn = attn
        self.row_width = _row_width(attn)
        self.since_0_5_23 = self.row_width >= 11
        self.since_1_0 = self.row_width >= 16
        if hasattr(attn, "exchange_sync_rows") != FORMATS[self.row_width].through_root:
            raise unknown("sglang", f"its rows of {self.row_width} travel by another collective")

        self.our_modes = FORMATS[self.row_width].modes
        numbered = {mode.value: mode.name for mode in attn.ForwardMode}
        if numbered != {code: mode.name for code, mode in self.our_modes.items()}:
            raise unknown("sglang", f"its forward modes are {numbered}")
        self.their_modes: dict[Mode | None, Any] = {None: None}
        self.their_modes.update({mode: attn.ForwardMode(code) for code, mode in self.our_modes.items()})

        self.tbo = need("sglang", "sglang.srt.batch_overlap.two_batch_overlap")
        self.elastic: Any = need("sglang", "sglang.srt.elastic_ep.elastic_ep") if self.since_1_0 else None

    def coordinates_drafts(self) -> bool:
        return self.since_0_5_23 and self.attn.envs.SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION.get()


def _row_width(attn: Any) -> int:
    """Give each field of SGLang's row a number of its own, and see where in the row the numbers land."""
    fields = dataclasses.fields(attn.MLPSyncBatchInfo)
    names = {number: field.name for number, field in enumerate(fields, start=2)}  # 0 and 1 could be flags
    probe = attn.MLPSyncBatchInfo(**{name: number for number, name in names.items()})
    sent = tuple(names.get(number, _THEIR_FIELDS[-1]) for number in probe._get_local_tensor("cpu").tolist())
    width = len(sent)
    if width not in FORMATS or sent != _THEIR_FIELDS[:width]:
        raise unknown("sglang", f"its sync row is {', '.join(sent)}")
    absent = probe._get_fallback_tensor("cpu").tolist()
    if absent != [ABSENT[name] for name in FORMATS[width].fields]:
        raise unknown("sglang", f"its sync row for an absent rank is {absent}")
    return width


@functools.lru_cache(8)
def replay_facts(runner: Any) -> frozenset[str]:
    """What this class of graph runner asks about a batch. To leave a fact out would be to guess its verdict."""
    asked = frozenset(inspect.signature(runner.can_replay_locally).parameters)
    if not asked <= _REPLAY_FACTS:
        raise unknown("sglang", f"can_replay_locally takes {', '.join(sorted(asked - _REPLAY_FACTS))}")
    return asked


@functools.lru_cache(2)
@reading("sglang")
def host_of(attn: Any) -> Host:
    return Host(attn)


@reading("sglang")
def check_replaceable(attn: Any, ours: Callable[..., Any]) -> None:
    """Refuses a sync that takes, asks or sets anything that `ours` does not."""
    host_of(attn)
    replay_facts(attn.PrefillCudaGraphRunner)
    need("sglang", f"{DP_ATTN}:SchedulerDPAttnAdapter.maybe_convert_decode_to_extend", "batch")
    theirs = inspect.unwrap(attn.prepare_mlp_sync_batch_raw)
    if new := inspect.signature(theirs).parameters.keys() - inspect.signature(ours).parameters.keys():
        raise unknown("sglang", f"prepare_mlp_sync_batch_raw takes {', '.join(sorted(new))}")
    instructions = [*dis.get_instructions(theirs), *dis.get_instructions(attn._update_gather_batch)]
    if new := {each.argval for each in instructions if each.opname == "STORE_ATTR"} - _OUTCOMES:
        raise unknown("sglang", f"its DP sync sets {', '.join(sorted(new))}")


def find_host() -> Host:
    return host_of(sys.modules.get(DP_ATTN) or need("sglang", DP_ATTN))
