"""The drop-ins: exchange the rows, then write the outcome on SGLang's batch."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import reading, unknown
from eeexec.frameworks.sglang._read import Host, find_host, row_of, vote_settings, world_settings
from eeexec.step import DPSync
from eeplan import step
from eeplan.step import Do
from eeplan.step._row import DECODE, EXTENDS, Row


@functools.lru_cache(8)
def _sync(**settings: Any) -> DPSync:
    return DPSync(step.SyncConfig(**settings), timeout=None)  # the deadline is that of SGLang's group


def _listed(counts: tuple[int, ...] | None) -> list[int] | None:
    return None if counts is None else list(counts)


def _tell(host: Host, batch: Any, decision: step.Decision, action: step.Action, complete: bool) -> None:
    """Write the outcome where SGLang's model runner reads it."""
    batch.global_num_tokens = _listed(action.tokens)
    batch.global_num_tokens_for_logprob = _listed(action.logprob_tokens)
    batch.can_run_decode_cuda_graph = decision.decode_graph
    batch.can_run_dp_prefill_cuda_graph = decision.prefill_graph
    batch.dp_prefill_cuda_graph_max_prefix_len = decision.max_prefix
    if host.wide:
        batch.can_run_dp_draft_cuda_graph = decision.draft_graph
    if not complete:
        return
    batch.is_extend_in_batch = decision.any_extend
    batch.global_forward_mode = host.modes[decision.overlap_mode]
    batch.tbo_split_seq_index = None
    if host.coordinates_drafts():
        batch.dp_spec_prefill_coordination_applied = False
        extends = torch.tensor([int(mode in EXTENDS) for mode in decision.modes])
        counts = list(decision.tokens), list(decision.logprob_tokens), extends
        batch.dp_spec_prefill_coordination_metadata = counts


def _split(host: Host, batch: Any) -> Any:
    """Where SGLang's two-batch overlap cuts this rank's batch."""
    preparer = host.tbo.TboDPAttentionPreparer()
    preparer.prepare_all_gather(batch)
    return preparer.local_tbo_split_seq_index


def _record(host: Host, batch: Any, row: Row, decision: step.Decision, synced: bool, wait: float, carry: Any) -> None:
    """SGLang's balance metrics. A sync that yields no batch hands its wait on to the next."""
    if batch is not None:
        batch.dp_balance_stats = None
    if not synced:
        return
    if carry is not None:
        wait += carry.seconds
        carry.seconds = wait if batch is None else 0.0
    if decision.any_tokens and not decision.health_check:
        batch.dp_balance_stats = host.attn.DPBalanceStats.create(
            local_tokens=row[0],
            global_num_tokens=list(decision.tokens),
            local_attention_pairs=row[10],
            global_attention_pairs=list(decision.attention_pairs),
            sync_wait_seconds=wait,
        )


def prepare_mlp_sync_batch_raw(
    local_batch: Any,
    model_runner: Any,
    get_idle_batch: Callable[[], Any],
    disable_cuda_graph: bool,
    require_mlp_tp_gather: bool,
    disable_overlap_schedule: bool,
    offload_tags: set[str],
    draft_require_mlp_tp_gather: bool | None = None,
    dwdp: bool = False,
    sync_wait_carry: Any = None,
    *,
    dp_size: int | None = None,
    attn_tp_size: int | None = None,
    attn_cp_size: int | None = None,
    tp_group: Any = None,
    **others: Any,
) -> Any:
    """Sync with the other dp ranks, and return the batch to run: `local_batch`, an idle one or None.

    The last four named arguments are those that SGLang 0.5.20 passes.
    """
    if others:
        raise unknown("sglang", f"prepare_mlp_sync_batch_raw was given {', '.join(others)}")
    host, batch = find_host(), local_batch
    attn = host.attn
    try:
        parallel = attn.get_parallel()
        tp_group = tp_group or parallel.tp_group
        settings = vote_settings(host, model_runner)
        if attn.world_dp_gather_enabled():
            settings.update(world_settings(host))
        else:
            settings["dp"] = dp_size or parallel.num_dp_ranks
            if disable_overlap_schedule or attn.envs.SGLANG_NCCL_ALL_GATHER_IN_OVERLAP_SCHEDULER_SYNC_BATCH.get():
                settings.update(prefer_device=True, device=torch.device(tp_group.device).type)
        sync = _sync(
            tp=attn_tp_size or parallel.attn_tp_size,
            cp=attn_cp_size or parallel.attn_cp_size,
            skip=attn.envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get(),
            dwdp=dwdp,
            decode_graphs=not disable_cuda_graph,
            offloaded=bool(offload_tags),
            row_width=11 if host.wide else 8,
            **settings,
        )
        config, carrier = sync.config, sync.config.carrier
        row = row_of(host, config, batch, model_runner)

        group = live = None
        if carrier is not None:
            group = dist.group.WORLD if carrier.group == "world" else getattr(tp_group, f"{carrier.group}_group")
            flags = tp_group.active_ranks_cpu if carrier.group == "cpu" else tp_group.active_ranks
            if (known := flags.shape[0]) >= config.ranks:  # flags from before the world grew are not used
                live = flags if known == config.ranks else flags[: config.ranks]
        start = time.perf_counter()
        decision = sync.exchange(group, row, live=live)
        wait = time.perf_counter() - start
        action = step.plan_action(config, decision, row, global_tokens=bool(require_mlp_tp_gather))

        if batch is not None:
            batch.is_extend_in_batch = row[3] > 0
        complete, running = carrier is not None or config.dp == 1, batch
        if action.do is Do.INNER_IDLE:
            running = batch.inner_idle_batch = get_idle_batch()
        elif action.do is Do.IDLE and batch is None:
            running = batch = get_idle_batch()
        if running is not None:
            _tell(host, running, decision, action, complete)
            if complete and decision.overlap_mode is not None:
                running.tbo_split_seq_index = _split(host, local_batch)
            if draft_require_mlp_tp_gather is not None:
                draft = step.plan_action(config, decision, row, global_tokens=bool(draft_require_mlp_tp_gather))
                running.draft_global_num_tokens = _listed(draft.tokens)
                running.draft_global_num_tokens_for_logprob = _listed(draft.logprob_tokens)
            if complete:
                batch.recv_skipper_forward_mode = host.modes[decision.receive_mode]
        if attn._ENABLE_METRICS_DP_ATTENTION:
            if batch is not None:
                batch.dp_cooperation_info = attn.DPCooperationInfo(decision.prefill_ranks) if complete else None
            if host.wide:
                _record(host, batch, row, decision, carrier is not None, wait, sync_wait_carry)
    except AttributeError as error:
        raise unknown("sglang", str(error)) from error
    return batch


@reading("sglang")
def maybe_convert_decode_to_extend(self: Any, batch: Any) -> Any:
    """For `SchedulerDPAttnAdapter`, after the sync: view a decode batch as extends if the plan says so."""
    if batch is None or batch.forward_mode != DECODE or find_host().coordinates_drafts():
        return batch
    if step.converts_to_extend(
        DECODE,
        any_extend=batch.is_extend_in_batch,
        prefill_graph=batch.can_run_dp_prefill_cuda_graph,
        tokens=batch.global_num_tokens,
    ):
        batch.convert_decode_to_extend()
    return batch
