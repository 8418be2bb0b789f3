"""SGLang's settings and batches, read as the DP sync's config and row."""

from typing import Any

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import need
from eeexec.frameworks.sglang._dp_host import Host, replay_facts
from eeplan import step
from eeplan.step._row import Row
from eeplan.step._row_format import DECODE, PREFILL_GRAPH, PREFILLS, RESTING, TOKENS, Mode


def vote_settings(host: Host, runner: Any) -> dict[str, Any]:
    attn = host.attn
    settings = {"two_batch_overlap": host.tbo.is_tbo_enabled()}
    if attn.check_cuda_graph_backend(attn.Phase.PREFILL, attn.Backend.BREAKABLE):
        settings.update(
            prefill_graphs="breakable",
            speculative=not runner.spec_algorithm.is_none(),
            recurrent=attn.uses_ssm_state(runner.model_config),
            hisparse=attn.get_memory().enable_hisparse,
            context_parallel=attn.get_cp_strategy() is not None,
        )
    elif attn.check_cuda_graph_backend(attn.Phase.PREFILL, attn.Backend.FULL):
        settings["prefill_graphs"] = "full"
    if not attn.get_moe_a2a_backend().is_none():
        low_latency = host.tbo.get_deepep_mode().resolve(True).is_low_latency()
        settings["all_to_all"] = "low_latency" if low_latency else "normal"
    return settings


def world_settings(host: Host) -> dict[str, Any]:
    layers = need("sglang", "sglang.srt.layers.dp_attention")
    elastic = need("sglang", "sglang.srt.elastic_ep.elastic_ep:ElasticEPStateManager")
    return {
        "dp": layers.dp_gather_width() if host.since_0_5_23 else layers.get_attention_dp_size(),
        "elastic_ep": elastic.get_effective_ep_size(),
        "elastic_world": dist.get_world_size(),
        "device": torch.device(host.attn.get_parallel().world_group.device).type,
    }


def process_state(host: Host, shutdown_vote: Any, drain_column: Any, step_counter: Any, gc_vote: Any) -> dict[str, Any]:
    """The keywords of `sync_row` that SGLang 1.0 has values for."""
    if not host.since_1_0:
        return {}
    return {
        "shutting_down": shutdown_vote is not None and bool(shutdown_vote.local),
        "drain_state": 0 if drain_column is None else drain_column.local,
        "last_step": 0 if step_counter is None else step_counter.last,
        "gc_due": gc_vote is not None and bool(gc_vote.local),
        "ready_to_depart": not host.elastic.departure_pending(),
    }


def row_of(host: Host, config: step.SyncConfig, batch: Any, runner: Any, state: dict[str, Any]) -> Row:
    if batch is None:
        return step.sync_row(config, None, **state)
    mode = host.our_modes[batch.forward_mode]
    facts = _facts(host, config, mode, batch, runner)
    row = step.sync_row(config, step.Batch(mode, **facts), **state)
    # The graph runner is asked last, and only about a batch that would otherwise vote for its graph.
    if not row[PREFILL_GRAPH] or mode in RESTING:
        return row
    if _replayable(host, runner.prefill_cuda_graph_runner, mode, batch, row[TOKENS]):
        return row
    return step.sync_row(config, step.Batch(mode, replayable=False, **facts), **state)


def _facts(host: Host, config: step.SyncConfig, mode: Mode, batch: Any, runner: Any) -> dict[str, Any]:
    """The keywords of `step.Batch`."""
    attn = host.attn
    facts: dict[str, Any] = {}
    if mode is DECODE:
        facts["requests"] = batch.batch_size()
        if config.prefill_graphs:
            beams = any(request.beam_group is not None for request in batch.reqs)
            facts["decode_only"] = bool(batch.return_logprob or batch.has_grammar or beams)
    elif mode not in RESTING:
        facts["tokens"] = batch.extend_num_tokens
        facts["extend_lens"] = batch.extend_lens
        facts["prefix_lens"] = batch.prefix_lens
        if batch.return_logprob:
            facts["logprob_starts"] = batch.extend_logprob_start_lens
    if not host.since_0_5_23:
        return facts

    facts["health_check"] = bool(batch.reqs) and all(map(attn.is_health_check_generate_req, batch.reqs))
    if mode in RESTING:
        return facts
    if batch.spec_info is not None:
        facts["draft_replayable"] = bool(batch.spec_info.cuda_graph_compatible)
    if mode is DECODE:
        facts["context_tokens"] = attn._decode_total_seq_lens(batch)
    elif batch.encoder_swa_reset is not None and runner.attn_backend.folds_encoder_swa_replay:
        facts["tokens"] += attn.folded_replay_rows(batch)
    return facts


def _replayable(host: Host, graphs: Any, mode: Mode, batch: Any, tokens: int) -> bool:
    """The prefill graph runner's verdict. It sees a decode batch as plain one-token extends."""
    extends = mode in PREFILLS
    if graphs is None:
        return extends
    if not isinstance(graphs, host.attn.PrefillCudaGraphRunner):
        if host.since_0_5_23 or not extends:  # only 0.5.20 asks an eager runner
            return False
    elif host.since_0_5_23 and extends:
        backend_vote = graphs._backend_vote_prefill_cuda_graph
        if backend_vote is not None and not backend_vote(batch):
            return False
    return bool(graphs.can_replay_locally(**_replay_arguments(host, graphs, mode, batch, tokens)))


def _replay_arguments(host: Host, graphs: Any, mode: Mode, batch: Any, tokens: int) -> dict[str, Any]:
    extends = mode in PREFILLS
    asked = replay_facts(graphs.__class__)
    facts = {
        "batch_size": batch.batch_size(),
        "num_tokens": tokens,
        "input_embeds": batch.input_embeds if extends else None,
        "replace_embeds": batch.replace_embeds if extends else None,
        "prefix_lens": batch.prefix_lens if extends else None,
        "is_target_verify": False,
        "capture_hidden_mode": None,
        "return_logprob": extends and batch.return_logprob,
        "lora_ineligible": graphs.enable_lora,
    }
    if "is_mixed" in asked:
        facts["is_mixed"] = mode is Mode.MIXED
    if "contains_mm_inputs" in asked:
        inputs = batch.multimodal_inputs or ()
        facts["contains_mm_inputs"] = any(each is not None and each.contains_mm_input() for each in inputs)
    if "batch_max_context_len" in asked:
        bounded = graphs.max_context_size is not None or getattr(graphs, "max_seq_len", None) is not None
        lens = batch.seq_lens_cpu
        facts["batch_max_context_len"] = int(lens.max()) if bounded and lens is not None and len(lens) else None
    if "has_bidir_blocks" in asked:
        facts["has_bidir_blocks"] = extends and host.attn._has_bidir_prefill_reqs(batch)
    return facts
