"""SGLang's settings and batches, read as ours."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist

from eeexec.frameworks._interface import need, reading, unknown
from eeplan import step
from eeplan.step import Mode
from eeplan.step._row import DECODE, MODES, PREFILLS, RESTING, Row

_DP_ATTN = "sglang.srt.managers.scheduler_components.dp_attn"
_NARROW = (
    "num_tokens",
    "num_tokens_for_logprob",
    "can_run_decode_cuda_graph",
    "is_extend_in_batch",
    "local_can_run_tbo",
    "local_forward_mode",
    "can_run_prefill_cuda_graph",
    "prefill_cuda_graph_max_prefix_len",
)
_WIDE = (*_NARROW, "can_run_draft_cuda_graph", "is_health_check", "attention_pairs")


class Host:
    """SGLang's modules, once they are known to speak a wire format of ours: any other could hang the group."""

    def __init__(self, attn: Any) -> None:
        self.attn = attn
        self.tbo = need("sglang", "sglang.srt.batch_overlap.two_batch_overlap")
        if (modes := {m.name: m.value for m in attn.ForwardMode}) != {m.name: m.value for m in Mode}:
            raise unknown("sglang", f"its forward modes are {modes}")
        self.modes: dict[Mode | None, Any] = {None: None, **{mode: attn.ForwardMode(mode) for mode in Mode}}
        fields = [field.name for field in dataclasses.fields(attn.MLPSyncBatchInfo)]
        probe = attn.MLPSyncBatchInfo(**{name: index for index, name in enumerate(fields)})
        sent = tuple(fields[index] for index in probe._get_local_tensor("cpu").tolist())
        self.wide = hasattr(attn, "exchange_sync_rows")
        if sent != (_WIDE if self.wide else _NARROW):
            raise unknown("sglang", f"its sync row is {', '.join(sent)}")

    def coordinates_drafts(self) -> bool:
        return self.wide and self.attn.envs.SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION.get()


_checked = functools.lru_cache(2)(reading("sglang")(lambda attn: Host(attn)))


def find_host() -> Host:
    return _checked(sys.modules.get(_DP_ATTN) or need("sglang", _DP_ATTN))


def vote_settings(host: Host, runner: Any) -> dict[str, Any]:
    attn, settings = host.attn, {"two_batch_overlap": host.tbo.is_tbo_enabled()}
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
        "dp": (getattr(layers, "dp_gather_width", None) or layers.get_attention_dp_size)(),
        "elastic_ep": elastic.get_effective_ep_size(),
        "elastic_world": dist.get_world_size(),
        "device": torch.device(host.attn.get_parallel().world_group.device).type,
    }


def row_of(host: Host, config: step.SyncConfig, batch: Any, runner: Any) -> Row:
    if batch is None:
        return step.sync_row(config, None)
    attn, mode = host.attn, MODES[batch.forward_mode]
    facts: dict[str, Any] = {}
    if mode is DECODE:
        facts["requests"] = batch.batch_size()
        if config.prefill_graphs:
            beams = any(request.beam_group is not None for request in batch.reqs)
            facts["decode_only"] = bool(batch.return_logprob or batch.has_grammar or beams)
        if host.wide:
            facts["context_tokens"] = attn._decode_total_seq_lens(batch)
    elif mode not in RESTING:
        facts = {
            "tokens": batch.extend_num_tokens,
            "extend_lens": batch.extend_lens,
            "prefix_lens": batch.prefix_lens,
            "logprob_starts": batch.extend_logprob_start_lens if batch.return_logprob else (),
        }
        if host.wide and batch.encoder_swa_reset is not None and runner.attn_backend.folds_encoder_swa_replay:
            facts["tokens"] += attn.folded_replay_rows(batch)
    if host.wide:
        if mode not in RESTING and batch.spec_info is not None:
            facts["draft_replayable"] = bool(batch.spec_info.cuda_graph_compatible)
        facts["health_check"] = bool(batch.reqs) and all(map(attn.is_health_check_generate_req, batch.reqs))
    row = step.sync_row(config, step.Batch(mode, **facts))
    # The graph runner is asked last, and only about a batch that would otherwise vote for its graph.
    if row[6] and mode not in RESTING and not _replayable(host, runner.prefill_cuda_graph_runner, batch, row[0]):
        row = step.sync_row(config, step.Batch(mode, replayable=False, **facts))
    return row


@functools.lru_cache(8)
def _parameters(runner: Any) -> frozenset[str]:
    return frozenset(inspect.signature(runner.can_replay_locally).parameters)


def _replayable(host: Host, graphs: Any, batch: Any, tokens: int) -> bool:
    """The prefill graph runner's verdict. It sees a decode batch as plain one-token extends."""
    extends = batch.forward_mode in PREFILLS
    if not isinstance(graphs, host.attn.PrefillCudaGraphRunner):
        if graphs is None or host.wide or not extends:
            return graphs is None and extends
    elif host.wide and extends and (vote := graphs._backend_vote_prefill_cuda_graph) and not vote(batch):
        return False
    view = {
        name: getattr(batch, name) if extends else None for name in ("input_embeds", "replace_embeds", "prefix_lens")
    }
    taken = _parameters(graphs.__class__)
    if "is_mixed" in taken:
        view["is_mixed"] = batch.forward_mode == Mode.MIXED
    if "contains_mm_inputs" in taken:
        view["contains_mm_inputs"] = any(i is not None and i.contains_mm_input() for i in batch.multimodal_inputs or ())
    if "batch_max_context_len" in taken:
        bounded = graphs.max_context_size is not None or getattr(graphs, "max_seq_len", None) is not None
        lens = batch.seq_lens_cpu
        view["batch_max_context_len"] = int(lens.max()) if bounded and lens is not None and len(lens) else None
    verdict = graphs.can_replay_locally(
        batch_size=batch.batch_size(),
        num_tokens=tokens,
        is_target_verify=False,
        capture_hidden_mode=None,
        return_logprob=extends and batch.return_logprob,
        lora_ineligible=graphs.enable_lora,
        **view,
    )
    return bool(verdict)
