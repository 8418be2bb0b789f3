"""SGLang's DP sync, run from its wheel: its own sync, overlap, skipper, metrics and environment code, with
stand-ins for the runtime's settings, the batch and the graph runner."""

import ast
import dataclasses
import enum
import inspect
import os
from contextlib import contextmanager
from types import SimpleNamespace as NS

import torch
import torch.distributed as dist

from tests.peers import wheel
from tests.peers.source import definitions, installed, module, run_file

DP_ATTN = "sglang.srt.managers.scheduler_components.dp_attn"
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"  # its old name


class Struct:
    """Stands in for msgspec's."""

    def __init_subclass__(cls, frozen):
        dataclasses.dataclass(cls, frozen=frozen)


class GraphRunner:
    """A prefill graph runner that gives a set verdict and notes what it was asked."""

    enable_lora = False

    def __init__(self, verdict=True, backend_vote=None, max_context_size=None):
        self.verdict, self.max_context_size, self.max_seq_len, self.asked = verdict, max_context_size, None, []
        self._backend_vote_prefill_cuda_graph = None if backend_vote is None else lambda batch: backend_vote


class Batch:
    """The parts of a ScheduleBatch that the sync reads. `lens` are new tokens, or a decode batch's lengths."""

    def __init__(
        self,
        mode,
        lens=(),
        prefix=0,
        logprobs=False,
        grammar=False,
        beam=False,
        probe=False,
        draft_graph=None,
        folded=False,
        bidirectional=False,
    ):
        self.forward_mode, self.return_logprob, self.has_grammar = mode, logprobs, grammar
        self.reqs = [NS(rid="HEALTH_CHECK" if probe else "r", beam_group=beam or None) for _ in lens]
        self.extend_lens, self.extend_num_tokens = list(lens), sum(lens)
        self.prefix_lens = [prefix * (index + 1) for index in range(len(lens))]
        self.extend_logprob_start_lens = [min(n, 3) if logprobs else n for n in lens]
        self.seq_lens_cpu = torch.tensor(lens, dtype=torch.int64)
        self.input_embeds, self.replace_embeds, self.multimodal_inputs = "input", "replace", [None]
        self.encoder_swa_reset = [True] * len(lens) if folded else None
        self.has_bidir_reqs, self.decoding_reqs = bidirectional, None
        verifies = mode.is_target_verify()
        self.spec_info = None
        if verifies or draft_graph is not None:
            self.spec_info = NS(cuda_graph_compatible=bool(draft_graph), draft_token_num=4)
        self.converted = False

    def batch_size(self):
        return len(self.reqs)

    def convert_decode_to_extend(self):
        self.converted = True

    def state(self):
        """Everything on the batch, in a form that compares."""

        def plain(value):
            if isinstance(value, Batch):
                return value.state()
            if isinstance(value, torch.Tensor):
                return "tensor", value.tolist()
            if isinstance(value, enum.Enum):
                return type(value).__module__, value.name
            if isinstance(value, tuple):
                return tuple(map(plain, value))
            if dataclasses.is_dataclass(value):
                return {k: v for k, v in vars(value).items() if k != "sync_wait_seconds"}
            return value

        return {name: plain(value) for name, value in vars(self).items()}


class Scheduler:
    """One rank: `attn` is SGLang's dp_attn module, and `configure` sets what its stand-ins answer."""

    departing = False

    def configure(
        self,
        dp=2,
        tp=1,
        cp=1,
        group=None,
        live=None,
        prefill="disabled",
        overlap=False,
        a2a=None,
        speculative=False,
        ssm=False,
        hisparse=False,
        cp_strategy=False,
        elastic=None,
        metrics=False,
        skip=False,
        on_device=False,
        coordinate=False,
        graphs=None,
        decode_graphs=True,
        gather=True,
        draft_gather=None,
        overlap_schedule=True,
        offload=False,
        dwdp=False,
        device_group=None,
        carry=True,
        pp=1,
        replicas=False,
        votes=None,
        departing=False,
    ):
        """`votes` holds the local values of those of SGLang 1.0's votes that the caller passes, by argument."""
        self.prefill, self.overlap, self.ssm, self.elastic = prefill, overlap, ssm, elastic
        self.a2a, self.deepep = NS(is_none=lambda: a2a is None), self.DeepEPMode(a2a or "auto")
        self.memory, self.exec = NS(enable_hisparse=hisparse), NS(overlap=NS(enable_two_batch_overlap=overlap))
        self.cp_strategy = cp_strategy or None
        flags = torch.tensor(live or [1] * (dp * tp * cp), dtype=torch.int32)
        tp_group = NS(
            cpu_group=group,
            device_group=device_group or group,
            device=torch.device("cpu"),
            active_ranks=flags,
            active_ranks_cpu=flags,
        )
        self.parallel = NS(num_dp_ranks=dp, attn_tp_size=tp, attn_cp_size=cp, tp_group=tp_group, world_group=tp_group)
        vars(self.parallel).update(pp_size=pp, attn_dp_size=1 if replicas else dp)
        self.schedule = NS(
            disable_overlap_schedule=not overlap_schedule, runs_ahead_of_forwards=overlap_schedule or pp > 1
        )
        self.departing, self.departure_cleared, self.fences = departing, None, 0
        self.attn._ENABLE_METRICS_DP_ATTENTION = metrics
        for name, value in zip(ENVIRONMENT, (skip, on_device, coordinate), strict=True):
            os.environ.pop(name, None)
            os.environ.update({name: "1"} if value else {})
        self.runner = NS(
            prefill_cuda_graph_runner=graphs,
            spec_algorithm=NS(is_none=lambda: not speculative),
            model_config=None,
            attn_backend=NS(folds_encoder_swa_replay=True),
        )
        self.arguments = {
            "model_runner": self.runner,
            "get_idle_batch": lambda: self.batch("IDLE"),
            "disable_cuda_graph": not decode_graphs,
            "require_mlp_tp_gather": gather,
            "offload_tags": {"weights"} if offload else set(),
            "dwdp": dwdp,
        }
        by_release = {
            "disable_overlap_schedule": not overlap_schedule,
            "dp_size": dp,
            "attn_tp_size": tp,
            "attn_cp_size": cp,
            "tp_group": tp_group,
            "draft_require_mlp_tp_gather": draft_gather,
            "sync_wait_carry": NS(seconds=0.0) if carry else None,
        }
        self.arguments |= {name: value for name, value in by_release.items() if name in self.parameters}
        for name, value in (votes or {}).items():
            if name in self.parameters:
                self.arguments[name] = self._vote(name, value)

    def _vote(self, name, value):
        if name != "step_counter":
            return getattr(self.attn, VOTES[name])(value)
        counter = self.attn.DPStepCounter()
        counter.last = value
        return counter

    def state(self):
        """What a sync leaves beside the batch."""
        votes = {name: self.arguments[name] for name in VOTES if name in self.arguments}
        state = {f"{name}.{slot}": getattr(vote, slot) for name, vote in votes.items() for slot in vote.__slots__}
        carry = self.arguments.get("sync_wait_carry")
        return state | {"cleared": self.departure_cleared, "fences": self.fences, "wait": carry and carry.seconds > 0}

    def batch(self, mode, *args, **kwargs):
        return None if mode is None else Batch(self.attn.ForwardMode[mode], *args, **kwargs)

    def step(self, code, batch):
        """Sync and convert, by `code`: SGLang's module or ours."""
        batch = code.prepare_mlp_sync_batch_raw(batch, **self.arguments)
        owner = getattr(code, "SchedulerDPAttnAdapter", code)
        return owner.maybe_convert_decode_to_extend(None, batch)


VOTES = {
    "shutdown_vote": "DPShutdownVote",
    "drain_column": "DPDrainColumn",
    "step_counter": "DPStepCounter",
    "full_gc_vote": "DPFullGCVote",
}
ENVIRONMENT = (
    "SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "SGLANG_NCCL_ALL_GATHER_IN_OVERLAP_SCHEDULER_SYNC_BATCH",
    "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION",
)


def _their_code(root, rank, scope, origins):
    """Define in `scope` what dp_attn imports and can run here. `origins` has the module of each import."""
    wanted = {
        "layers/moe/utils.py": ["DeepEPMode"],
        "managers/scheduler_components/recv_skipper.py": ["SchedulerRecvSkipper"],
        "observability/metrics_collector.py": ["DPCooperationInfo"],
        "batch_overlap/two_batch_overlap.py": [
            "TboDPAttentionPreparer",
            "get_token_num_per_seq",
            "compute_split_seq_index",
            "_split_extend_seqs",
            "_is_two_chunk_split_enabled",
            "_split_array_by_cum_less_than_half",
            "_split_array_by_balanced_sum",
        ],
    }
    imported = (
        "ForwardMode",
        "DPBalanceStats",
        "is_health_check_generate_req",
        "_decode_total_seq_lens",
        "_prefill_attention_pairs",
    )
    for name in origins.keys() & imported:
        path = origins[name].removeprefix("sglang.srt.").replace(".", "/")
        wanted.setdefault(f"{path}.py", []).append(name)
    for path, names in wanted.items():
        definitions(root / path, names, scope)
    environ = module("environ")
    run_file(environ, root / "environ.py")
    scope["envs"] = environ.envs

    (path,) = (root / "model_executor/runner").glob("prefill_cuda_graph_runner.py")
    signature = inspect.signature(definitions(path, ["can_replay_locally"], {})["can_replay_locally"])

    def can_replay_locally(self, **facts):
        signature.bind(self, **facts)
        self.asked.append(facts)
        return self.verdict

    can_replay_locally.__signature__ = signature
    rank.EagerRunner = type("EagerRunner", (GraphRunner,), {"can_replay_locally": can_replay_locally})
    rank.GraphRunner = scope["PrefillCudaGraphRunner"] = type("Graphs", (rank.EagerRunner,), {})
    rank.DeepEPMode = scope["DeepEPMode"]


@contextmanager
def sglang(version=None):
    """A `Scheduler`, with `sglang.srt...` importable meanwhile."""
    root, rank = wheel("sglang", version) / "sglang" / "srt", Scheduler()
    path = root / "managers/scheduler_components/dp_attn.py"
    imports = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
    imports = [n for n in imports if n.module.startswith("sglang")]
    origins = {alias.name: node.module for node in imports for alias in node.names}
    dp_width = "dp_gather_width" if "dp_gather_width" in origins else "get_attention_dp_size"
    everything = module(
        "sglang",
        Enum=enum.Enum,
        IntEnum=enum.IntEnum,
        auto=enum.auto,
        dataclass=dataclasses.dataclass,
        msgspec=NS(Struct=Struct),
        HEALTH_CHECK_RID_PREFIX="HEALTH_CHECK",
        Phase=NS(PREFILL="prefill"),
        Backend=NS(BREAKABLE="breakable", FULL="full"),
        ElasticEPStateManager=NS(get_effective_ep_size=lambda: rank.elastic),
        all_gather_single=lambda *args, **kwargs: getattr(dist, _ALL_GATHER)(*args, **kwargs),
        attn_replica_size=lambda: rank.parallel.attn_tp_size * rank.parallel.attn_cp_size,
        check_cuda_graph_backend=lambda phase, backend: rank.prefill == backend,
        departure_observe=lambda cleared: setattr(rank, "departure_cleared", cleared),
        departure_pending=lambda: not rank.departing,
        folded_replay_rows=lambda batch: sum(batch.prefix_lens),
        get_cp_strategy=lambda: rank.cp_strategy,
        get_deepep_mode=lambda: rank.deepep,
        get_exec=lambda: rank.exec,
        get_memory=lambda: rank.memory,
        get_moe_a2a_backend=lambda: rank.a2a,
        get_parallel=lambda: rank.parallel,
        get_schedule=lambda: rank.schedule,
        get_tbo_token_distribution_threshold=lambda: 0.48,
        get_tp_group=lambda: rank.parallel.tp_group,
        get_world_group=lambda: rank.parallel.world_group,
        is_tbo_enabled=lambda: rank.overlap,
        uses_ssm_state=lambda model: rank.ssm,
        world_dp_gather_enabled=lambda: rank.elastic is not None,
        **{dp_width: lambda: rank.parallel.num_dp_ranks},
    )
    rank.attn = module(DP_ATTN)
    environment = {name: os.environ.get(name) for name in ENVIRONMENT}
    with installed([everything, rank.attn]):
        _their_code(root, rank, vars(everything), origins)
        unused = dict.fromkeys(origins)
        contents = {name: value for name, value in (unused | vars(everything)).items() if name[:2] != "__"}
        with installed([module(name, **contents) for name in {node.module for node in imports}]):
            run_file(rank.attn, path)
            rank.parameters = list(inspect.signature(rank.attn.prepare_mlp_sync_batch_raw).parameters)
            rank.attn._fence_world_gather = lambda runner: setattr(rank, "fences", rank.fences + 1)
            try:
                yield rank
            finally:
                for name, value in environment.items():
                    os.environ.pop(name, None)
                    os.environ.update({} if value is None else {name: value})
