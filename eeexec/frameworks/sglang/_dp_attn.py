"""Drop-ins for SGLang's DP sync: exchange the rows, then write the outcome on SGLang's objects.

They put the same bytes on the wire by the same collectives as the originals, so ranks can switch one at a time.
SGLang's settings are read through its own `dp_attn` module on every step, as the originals read them.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import reading, unknown
from eeexec.frameworks.sglang._dp_host import Host, find_host
from eeexec.frameworks.sglang._read import process_state, row_of, vote_settings, world_settings
from eeexec.step import DPSync
from eeplan import step
from eeplan.step import Do
from eeplan.step._decision import action_of
from eeplan.step._row import Row
from eeplan.step._row_format import ATTENTION_PAIRS, DECODE, EXTEND, EXTENDS, TOKENS

_OVERLAP_ARGUMENT = 5  # where `disable_overlap_schedule` stands among the positional arguments


@functools.lru_cache(8)
def _sync(**settings: Any) -> DPSync:
    return DPSync(step.SyncConfig(**settings), timeout=None)  # the deadline is that of SGLang's group


def _group_settings(host: Host, parallel: Any, tp_group: Any, dp: int | None, no_overlap: bool) -> dict[str, Any]:
    """Who syncs, and on which device. `no_overlap`: scheduling does not overlap the pass."""
    attn = host.attn
    if attn.world_dp_gather_enabled():
        settings = world_settings(host)
    else:
        settings = {"dp": dp or parallel.num_dp_ranks}
        if no_overlap or attn.envs.SGLANG_NCCL_ALL_GATHER_IN_OVERLAP_SCHEDULER_SYNC_BATCH.get():
            settings.update(prefer_device=True, device=torch.device(tp_group.device).type)
    if host.since_1_0:
        settings["pp"] = parallel.pp_size
    return settings


def _exchange(host: Host, sync: DPSync, row: Row, tp_group: Any, runner: Any) -> step.Decision:
    config = sync.config
    carrier = config.carrier
    if carrier is None:
        return sync.exchange(None, row)
    flags = tp_group.active_ranks_cpu if carrier.group == "cpu" else tp_group.active_ranks
    if carrier.group == "cpu":
        group = tp_group.cpu_group
    elif carrier.group == "device":
        group = tp_group.device_group
    else:
        group = dist.group.WORLD
        if host.since_1_0:
            host.attn._fence_world_gather(runner)
    flagged = flags.shape[0]
    if flagged < config.ranks:  # the flags date from before the world grew
        return sync.exchange(group, row)
    return sync.exchange(group, row, live=flags if flagged == config.ranks else flags[: config.ranks])


def _listed(counts: tuple[int, ...] | None) -> list[int] | None:
    return None if counts is None else list(counts)


def _batches(own: Any, row: Row, action: step.Action, get_idle_batch: Callable[[], Any]) -> tuple[Any, Any]:
    """The batch for the scheduler, and the one that the model runs: the same, or an idle one inside it."""
    batch = own
    if own is not None:
        own.is_extend_in_batch = bool(row[EXTEND])
    elif action.do is Do.IDLE:
        batch = get_idle_batch()
    if action.do is Do.INNER_IDLE:
        batch.inner_idle_batch = get_idle_batch()
        return batch, batch.inner_idle_batch
    return batch, batch


def _tell_runner(host: Host, batch: Any, decision: step.Decision, action: step.Action, complete: bool) -> None:
    """Write the outcome where SGLang's model runner reads it. `complete`: the decision covers every dp rank."""
    batch.global_num_tokens = _listed(action.tokens)
    batch.global_num_tokens_for_logprob = _listed(action.logprob_tokens)
    batch.can_run_decode_cuda_graph = decision.decode_graph
    batch.can_run_dp_prefill_cuda_graph = decision.prefill_graph
    batch.dp_prefill_cuda_graph_max_prefix_len = decision.max_prefix
    if host.since_0_5_23:
        batch.can_run_dp_draft_cuda_graph = decision.draft_graph
    if not complete:
        return
    batch.is_extend_in_batch = decision.any_extend
    batch.global_forward_mode = host.their_modes[decision.overlap_mode]
    batch.tbo_split_seq_index = None
    if host.coordinates_drafts():
        batch.dp_spec_prefill_coordination_applied = False
        if host.since_1_0:
            batch.dp_spec_prefill_coordination_prefills = None
        extends = torch.tensor([int(mode in EXTENDS) for mode in decision.modes])
        counts = list(decision.tokens), list(decision.logprob_tokens), extends
        batch.dp_spec_prefill_coordination_metadata = counts


def _tell_drafter(batch: Any, action: step.Action) -> None:
    batch.draft_global_num_tokens = _listed(action.tokens)
    batch.draft_global_num_tokens_for_logprob = _listed(action.logprob_tokens)


def _tell_scheduler(host: Host, decision: step.Decision, shutdown_vote: Any, drain_column: Any, gc_vote: Any) -> None:
    """Write the votes on the processes' state where SGLang's scheduler reads them."""
    host.elastic.departure_observe(decision.departure_cleared)
    if shutdown_vote is not None:
        shutdown_vote.any = decision.shutting_down
    if drain_column is not None:
        drain_column.rows = list(decision.drain_states)
    if gc_vote is not None:
        gc_vote.any = decision.collect_garbage


def _split(host: Host, batch: Any) -> Any:
    """Where SGLang's two-batch overlap cuts this rank's batch."""
    preparer = host.tbo.TboDPAttentionPreparer()
    preparer.prepare_all_gather(batch)
    return preparer.local_tbo_split_seq_index


def _number_the_step(batch: Any, decision: step.Decision, step_counter: Any, parallel: Any) -> None:
    step_id = None
    if decision.step_id is not None and step_counter is not None and parallel.attn_dp_size > 1:
        step_id = decision.step_id
        step_counter.last = step_id
    if batch is not None:
        batch.dp_step_id = step_id


def _reset_metrics(host: Host, batch: Any, decision: step.Decision, complete: bool) -> None:
    batch.dp_cooperation_info = host.attn.DPCooperationInfo(decision.prefill_ranks) if complete else None
    if host.since_0_5_23:
        batch.dp_balance_stats = None


def _record_balance(host: Host, batch: Any, row: Row, decision: step.Decision, wait: float, carry: Any) -> None:
    """SGLang's balance metrics. A sync that yields no batch hands its wait on to the next."""
    if carry is not None:
        wait += carry.seconds
        carry.seconds = wait if batch is None else 0.0
    if decision.any_tokens and not decision.health_check:
        batch.dp_balance_stats = host.attn.DPBalanceStats.create(
            local_tokens=row[TOKENS],
            global_num_tokens=list(decision.tokens),
            local_attention_pairs=row[ATTENTION_PAIRS],
            global_attention_pairs=list(decision.attention_pairs),
            sync_wait_seconds=wait,
        )


def _supplying_overlap(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """SGLang 1.0 no longer passes `disable_overlap_schedule`. Put it in, from the settings."""

    @functools.wraps(prepare)
    def call(*args: Any, **kwargs: Any) -> Any:
        host = find_host()
        if not host.since_1_0 or "disable_overlap_schedule" in kwargs:
            return prepare(*args, **kwargs)
        try:
            schedule = host.attn.get_schedule()
            no_overlap = schedule.disable_overlap_schedule and not schedule.runs_ahead_of_forwards
        except AttributeError as error:
            raise unknown("sglang", str(error)) from error
        if len(args) <= _OVERLAP_ARGUMENT:
            return prepare(*args, disable_overlap_schedule=no_overlap, **kwargs)
        return prepare(*args[:_OVERLAP_ARGUMENT], no_overlap, *args[_OVERLAP_ARGUMENT:], **kwargs)

    return call


@_supplying_overlap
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
    shutdown_vote: Any = None,
    drain_column: Any = None,
    step_counter: Any = None,
    full_gc_vote: Any = None,
    *,
    dp_size: int | None = None,
    attn_tp_size: int | None = None,
    attn_cp_size: int | None = None,
    tp_group: Any = None,
    **others: Any,
) -> Any:
    """Sync with the other dp ranks, and return the batch to run: `local_batch`, an idle one or None.

    Under SGLang 1.0, leave out `disable_overlap_schedule`, as its callers do. The keyword-only arguments are
    those that SGLang 0.5.20 passes.
    """
    if others:
        raise unknown("sglang", f"prepare_mlp_sync_batch_raw was given {', '.join(others)}")
    host = find_host()
    attn = host.attn
    try:
        parallel = attn.get_parallel()
        tp_group = tp_group or parallel.tp_group
        settings = vote_settings(host, model_runner)
        settings.update(_group_settings(host, parallel, tp_group, dp_size, disable_overlap_schedule))
        sync = _sync(
            tp=attn_tp_size or parallel.attn_tp_size,
            cp=attn_cp_size or parallel.attn_cp_size,
            skip=attn.envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get(),
            dwdp=dwdp,
            decode_graphs=not disable_cuda_graph,
            offloaded=bool(offload_tags),
            row_width=host.row_width,
            **settings,
        )
        config = sync.config
        synced = config.carrier is not None
        complete = synced or config.dp == 1
        state = process_state(host, shutdown_vote, drain_column, step_counter, full_gc_vote)
        row = row_of(host, config, local_batch, model_runner, state)

        start = time.perf_counter()
        decision = _exchange(host, sync, row, tp_group, model_runner)
        wait = time.perf_counter() - start
        action = action_of(config, decision, row, bool(require_mlp_tp_gather))

        batch, running = _batches(local_batch, row, action, get_idle_batch)
        if running is not None:
            _tell_runner(host, running, decision, action, complete)
            if draft_require_mlp_tp_gather is not None:
                _tell_drafter(running, action_of(config, decision, row, bool(draft_require_mlp_tp_gather)))
        if running is not None and complete:
            batch.recv_skipper_forward_mode = host.their_modes[decision.receive_mode]
            if decision.overlap_mode is not None:
                running.tbo_split_seq_index = _split(host, local_batch)

        if host.since_1_0:
            if complete:
                _tell_scheduler(host, decision, shutdown_vote, drain_column, full_gc_vote)
            _number_the_step(batch, decision, step_counter, parallel)
        if attn._ENABLE_METRICS_DP_ATTENTION:
            if batch is not None:
                _reset_metrics(host, batch, decision, complete)
            if host.since_0_5_23 and synced:
                _record_balance(host, batch, row, decision, wait, sync_wait_carry)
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
