"""The SGLang drop-ins against the wheels' own code, in real gloo groups."""

import enum
import itertools
import random
import subprocess
import sys
import warnings
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from eeexec import local
from eeexec.frameworks import InterfaceError, _plugin
from eeexec.frameworks import sglang as ours
from eeexec.frameworks.sglang._step_part import PATCHES
from eeexec.step import DPSync
from eeplan import PlanError
from tests.peers import versions, wheel
from tests.peers.sglang import sglang
from tests.peers.source import installed, module

EACH_VERSION = [pytest.param(version, marks=pytest.mark.interface) for version in versions("sglang")]
each_version = pytest.mark.parametrize("version", EACH_VERSION)

SHAPES = {4: [(4, 1, 1), (4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 4, 1)], 2: [(2, 1, 1)]}  # dp, tp, cp by ranks
RARE_MODES = ["MIXED", "IDLE", "PREBUILT", "TARGET_VERIFY", None]
UNSPLITTABLE = ["DRAFT_EXTEND_V2", "SPLIT_PREFILL", "DLLM_EXTEND"]  # with two-batch overlap, SGLang raises


def settings(shared, ranks):
    """An engine drawn from every setting; half are plain enough to convert decode batches."""
    dp, tp, cp = shared.choice(SHAPES[ranks])
    odds = shared.choice([0.04, 0.3])
    names = "overlap speculative ssm hisparse cp_strategy skip dwdp on_device offload coordinate replicas"
    drawn = {name: shared.random() < odds for name in names.split()}
    drawn |= {name: shared.random() < 0.7 for name in ("decode_graphs", "gather", "overlap_schedule", "metrics")}
    drawn["coordinate"] &= not drawn["skip"]  # SGLang raises a TypeError
    if shared.random() < 0.25:  # an elastic world, which may hold a rank that is still joining
        dp, tp, cp = shared.choice([ranks, ranks - 1]), 1, 1
        drawn["elastic"] = dp
    if shared.random() < odds:
        drawn["live"] = [int(shared.random() < 0.7) for _ in range(shared.choice([2, 4, 4, 6]))]
    return drawn | {
        "dp": dp,
        "tp": tp,
        "cp": cp,
        "prefill": shared.choice(["disabled", "full", "breakable", "breakable", "breakable"]),
        "a2a": shared.choice(["normal", "low_latency", "auto"]) if shared.random() < odds else None,
        "draft_gather": shared.choice([None, True, False]),
        "carry": shared.random() < 0.7,
        "pp": shared.choice([1, 1, 1, 2]),
    }


def process(shared, own):
    """The state of one rank's process, for the releases that vote on it."""
    votes = {
        "shutdown_vote": own.random() < 0.1,
        "drain_column": own.choice([0, 1, 3, 8]),
        "step_counter": own.randint(0, 9),
        "full_gc_vote": own.random() < 0.1,
    }
    departing = own.random() < shared.choice([0.1, 0.9])
    return {"votes": {name: vote for name, vote in votes.items() if own.random() < 0.9}, "departing": departing}


def work(shared, own, overlap, known_modes):
    """A batch's arguments, and its graph runner's."""
    rare = RARE_MODES + [mode for mode in UNSPLITTABLE if mode in known_modes and not overlap]
    modes = shared.choice(
        [["EXTEND", "DECODE"]] * 3 + [["DECODE"], ["EXTEND", "DECODE", *rare], shared.sample(rare, 2)]
    )
    odds, mode = shared.choice([0.02, 0.3]), own.choice(modes)
    flags = {name: own.random() < odds for name in ("logprobs", "grammar", "beam", "probe", "folded", "bidirectional")}
    lens = [] if mode == "IDLE" else [own.randint(1, 50) for _ in range(own.randint(1, 4))]
    batch = {
        "mode": mode,
        "lens": lens,
        "prefix": own.choice([0, 7]),
        "draft_graph": own.choice([None, None, True, False]),
    }
    runner = {"verdict": own.random() > odds, "max_context_size": own.choice([None, 99])}
    runner["backend_vote"] = own.choice([None, own.random() > odds])
    return batch | flags, own.choice([None, "EagerRunner"]) if own.random() < odds else "GraphRunner", runner


def mixed_group(me, version, steps):
    """Run each step twice: all ranks on SGLang's code, then with a changing half of them on ours."""
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=me.store(), rank=me.rank, world_size=me.size, timeout=timedelta(seconds=60))
    groups = {"group": dist.new_group(), "device_group": dist.new_group()}  # the wrong one would stall
    shared, own, seen = random.Random(0), random.Random(me.rank + 1), Counter()
    with sglang(version) as rank:
        for index in range(steps):
            engine = settings(shared, me.size)
            batch, kind, runner = work(shared, own, engine["overlap"], rank.attn.ForwardMode.__members__)
            engine |= process(shared, own)
            outcomes = []
            for code in (rank.attn, ours if (index + me.rank) % 2 else rank.attn):
                graphs = kind and getattr(rank, kind)(**runner)
                rank.configure(**engine, **groups, graphs=graphs)
                result = rank.step(code, rank.batch(**batch))
                outcomes.append((result and result.state(), graphs and graphs.asked, rank.state()))
            assert outcomes[1] == outcomes[0], f"{engine}\n{batch}\n{outcomes[0]}\n{outcomes[1]}"
            if code is ours:
                written, asked, beside = outcomes[0]
                state = (written or {"no batch": True}) | beside | (asked[0] if asked else {})
                seen.update(name for name, value in state.items() if value)
                seen["made idle"] += batch["mode"] is None and result is not None
    return seen, rank.parameters


def in_mixed_group(version, ranks):
    wheel("sglang", version)
    seen, parameters = zip(*local.run(mixed_group, ranks, version, 400, timeout=280), strict=True)
    return set(sum(seen, Counter())), parameters[0]


@pytest.mark.interface
def test_two_ranks_use_the_collective_that_sglang_keeps_for_two():
    seen, _ = in_mixed_group(versions("sglang")[-1], 2)
    assert {"made idle", "dp_balance_stats"} <= seen


@each_version
def test_ranks_on_our_code_and_theirs_sync_in_one_group_with_the_same_outcome(version):
    seen, parameters = in_mixed_group(version, 4)
    expected = {
        "no batch",
        "made idle",
        "converted",
        "inner_idle_batch",
        "tbo_split_seq_index",
        "global_forward_mode",
        "can_run_decode_cuda_graph",
        "can_run_dp_prefill_cuda_graph",
        "dp_prefill_cuda_graph_max_prefix_len",
        "recv_skipper_forward_mode",
        "dp_cooperation_info",
    }
    if "sync_wait_carry" in parameters:
        expected |= {"dp_balance_stats", "draft_global_num_tokens", "dp_spec_prefill_coordination_metadata"}
    if "shutdown_vote" in parameters:
        expected |= {"shutdown_vote.any", "drain_column.rows", "full_gc_vote.any", "dp_step_id", "cleared", "fences"}
        expected |= {"has_bidir_blocks"}
    assert expected <= seen


@each_version
def test_the_conversion_equals_theirs_on_every_branch(version):
    flags, counts, converted = (False, True), (None, [0], [3], [3, 0], [3, 1]), 0
    with sglang(version) as rank:
        for mode, extend, graph, tokens, coordinate in itertools.product(
            ["DECODE", "EXTEND"], flags, flags, counts, flags
        ):
            rank.configure(coordinate=coordinate)
            theirs, mine = rank.batch(mode, [3]), rank.batch(mode, [3])
            for code, batch in ((rank.attn.SchedulerDPAttnAdapter, theirs), (ours, mine)):
                batch.is_extend_in_batch, batch.can_run_dp_prefill_cuda_graph = extend, graph
                batch.global_num_tokens = tokens
                assert code.maybe_convert_decode_to_extend(None, batch) is batch
            assert mine.state() == theirs.state()
            converted += mine.converted
    assert converted == (4 if hasattr(rank.attn.envs, "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION") else 8)


RELEASED_LINES = """
from eeexec.frameworks.sglang import maybe_convert_decode_to_extend, prepare_mlp_sync_batch_raw

SchedulerDPAttnAdapter.maybe_convert_decode_to_extend = maybe_convert_decode_to_extend
"""


@pytest.fixture
def load_plugin(monkeypatch):
    monkeypatch.setenv("EEPLAN", "step")
    monkeypatch.setattr(_plugin, "parts_of", lambda framework: {"step": PATCHES})
    monkeypatch.setattr(_plugin, "_waiting_or_applied", set())
    return _plugin.sglang


@each_version
@pytest.mark.parametrize("ways", [["lines"], ["plugin"], ["lines", "plugin"]], ids="+".join)
def test_the_plugin_and_the_released_lines_put_ours_behind_sglangs_scheduler(version, ways, load_plugin):
    with sglang(version) as rank:
        if "lines" in ways:
            exec(RELEASED_LINES, vars(rank.attn))
        importer = module("sglang.benchmark", prepare_mlp_sync_batch_raw=rank.attn.prepare_mlp_sync_batch_raw)
        if "plugin" in ways:
            with installed([importer]):
                load_plugin()
        rank.configure(dp=1, prefill="breakable")
        assert importer.prepare_mlp_sync_batch_raw is ours.prepare_mlp_sync_batch_raw
        assert rank.attn.prepare_mlp_sync_batch_raw is ours.prepare_mlp_sync_batch_raw
        assert rank.attn.SchedulerDPAttnAdapter.maybe_convert_decode_to_extend is ours.maybe_convert_decode_to_extend
        assert rank.step(rank.attn, rank.batch("DECODE", [4, 4])).global_num_tokens == [2]


def sets_more(batch):
    batch.novelty = 1


def renumber_modes(attn):
    attn.ForwardMode = enum.IntEnum("ForwardMode", ["DECODE", "EXTEND", "MIXED", "IDLE"])


def swap_columns(attn):
    row = attn.MLPSyncBatchInfo._get_local_tensor
    attn.MLPSyncBatchInfo._get_local_tensor = lambda self, device: row(self, device).flip(0)


def zero_absent_row(attn):
    row = attn.MLPSyncBatchInfo._get_fallback_tensor
    attn.MLPSyncBatchInfo._get_fallback_tensor = lambda self, device: row(self, device) * 0


@pytest.mark.parametrize(
    ("drift", "named"),
    [
        (renumber_modes, "its forward modes are"),
        (swap_columns, "its sync row is"),
        (zero_absent_row, "for an absent rank"),
        (lambda attn: delattr(attn, "exchange_sync_rows"), "another collective"),
        (lambda attn: setattr(attn, "_update_gather_batch", sets_more), "sets novelty"),
        (lambda attn: setattr(attn, "prepare_mlp_sync_batch_raw", lambda novelty: None), "takes novelty"),
        (lambda attn: setattr(attn.PrefillCudaGraphRunner, "can_replay_locally", lambda news: True), "takes news"),
        (lambda attn: delattr(attn, "SchedulerDPAttnAdapter"), "SchedulerDPAttnAdapter"),
    ],
)
def test_the_plugin_stops_at_a_sync_that_has_drifted_and_changes_nothing(drift, named, load_plugin):
    with sglang("1.0.1") as rank:
        drift(rank.attn)
        before = dict(vars(rank.attn))
        with pytest.raises(SystemExit, match=named):
            load_plugin()
        assert vars(rank.attn) == before


@pytest.mark.parametrize("version", ["0.5.23", "1.0.1"])
def test_it_takes_the_arguments_of_the_original_in_order(version):
    outcomes = []
    with sglang(version) as rank:
        for code in (rank.attn, ours):
            votes = {"shutdown_vote": True, "drain_column": 3, "step_counter": 5, "full_gc_vote": False}
            rank.configure(dp=1, draft_gather=True, votes=votes)
            arguments = [rank.arguments[name] for name in rank.parameters[1:]]
            batch = code.prepare_mlp_sync_batch_raw(rank.batch("DECODE", [4]), *arguments)
            outcomes.append((batch.state(), rank.state()))
    assert outcomes[0] == outcomes[1]


def test_garbage_counts_in_a_retiring_ranks_slot_are_dropped_as_sglang_drops_them(monkeypatch):
    def all_reduce(slots, **_):
        slots.view(2, 16)[1] = torch.tensor([2**40, -7, 1, 0, 0, 2, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1])

    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=dist.ProcessGroup(dist.HashStore(), 0, 2)))
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: 2)
    monkeypatch.setattr(dist, "get_rank", lambda group=None: 0)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(DPSync, "_collect", lambda sync, *_: all_reduce(sync._rows))
    with sglang("1.0.1") as rank:
        rank.configure(elastic=2)
        theirs, mine = (rank.step(code, rank.batch("DECODE", [4])) for code in (rank.attn, ours))
    assert mine.state() == theirs.state()
    assert mine.global_num_tokens == [1, 0]


@pytest.mark.parametrize("mode", UNSPLITTABLE)
def test_a_batch_that_cannot_be_split_votes_no_where_sglang_raises_on_one_rank(mode):
    with sglang() as rank:
        rank.configure(dp=1, overlap=True)
        with pytest.raises(NotImplementedError):
            rank.step(rank.attn, rank.batch(mode, [4, 4]))
        assert rank.step(ours, rank.batch(mode, [4, 4])).tbo_split_seq_index is None


def test_a_batch_without_logprobs_scores_one_token_a_request_where_sglang_asserts():
    with sglang() as rank:
        rank.configure(dp=1)
        batch = rank.batch("EXTEND", [4, 4])
        batch.extend_logprob_start_lens = [0, 0]
        with pytest.raises(AssertionError):
            rank.step(rank.attn, batch)
        assert rank.step(ours, batch).global_num_tokens_for_logprob == [2]


def test_draft_coordination_without_a_sync_runs_where_sglang_raises():
    with sglang() as rank:
        rank.configure(skip=True, coordinate=True)
        with pytest.raises(TypeError):
            rank.step(rank.attn, rank.batch("DECODE", [4]))
        assert rank.step(ours, rank.batch("DECODE", [4])).can_run_decode_cuda_graph


@pytest.mark.parametrize(("elastic", "world", "field"), [(3, 4, "elastic_ep=3"), (4, 3, "elastic_world=3")])
def test_both_refuse_an_elastic_world_that_is_out_of_step(monkeypatch, elastic, world, field):
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: world)
    monkeypatch.setattr(dist, "get_rank", lambda group=None: 0)
    with sglang() as rank:
        rank.configure(dp=4, elastic=elastic)
        with pytest.raises(RuntimeError, match="Elastic EP"):
            rank.step(rank.attn, None)
        with pytest.raises(PlanError, match=field):
            rank.step(ours, None)


def test_an_unknown_interface_is_explained_before_any_collective():
    with sglang() as rank:
        rank.configure()
        with pytest.raises(InterfaceError, match=r"was given novelty.*0\.5\.20, 0\.5\.23"):
            ours.prepare_mlp_sync_batch_raw(None, **rank.arguments, novelty=1)
        batch = rank.batch("EXTEND", [3])
        del batch.prefix_lens
        with pytest.raises(InterfaceError, match="prefix_lens"):
            rank.step(ours, batch)
    with sglang() as rank:
        rank.configure()
        row = rank.attn.MLPSyncBatchInfo._get_local_tensor
        rank.attn.MLPSyncBatchInfo._get_local_tensor = lambda self, device: row(self, device)[:9]
        with pytest.raises(InterfaceError, match="its sync row is num_tokens"):
            rank.step(ours, None)


def test_adapters_import_no_framework_and_say_when_it_is_absent():
    script = """
import sys
from eeexec.frameworks import sglang
from eeexec.frameworks.vllm_ascend import forward_context
print([name for name in sys.modules if name.startswith(("sglang", "vllm"))])
sys.modules["sglang"] = None
sglang.prepare_mlp_sync_batch_raw(*[None] * 7)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.stdout == "[]\n"
    assert "InterfaceError: eeplan does not know this sglang interface: cannot import" in done.stderr
