"""The SGLang drop-ins against the wheels' own code, in real gloo groups."""

import inspect
import itertools
import random
import subprocess
import sys
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from eeexec import local
from eeexec.frameworks import InterfaceError
from eeexec.frameworks import sglang as ours
from eeplan import PlanError
from tests.peers import wheel
from tests.peers.sglang import NARROW, WIDE, sglang

SHAPES = {4: [(4, 1, 1), (4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 4, 1)], 2: [(2, 1, 1)]}  # dp, tp, cp by ranks
RARE_MODES = ["MIXED", "IDLE", "PREBUILT", "TARGET_VERIFY", "DRAFT_EXTEND_V2", "SPLIT_PREFILL", "DLLM_EXTEND", None]


def settings(shared, ranks):
    """An engine drawn from every setting; half are plain enough to convert decode batches."""
    dp, tp, cp = shared.choice(SHAPES[ranks])
    odds = shared.choice([0.04, 0.3])
    names = "overlap speculative ssm hisparse cp_strategy skip dwdp on_device offload coordinate"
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
    }


def work(shared, own, overlap):
    """A batch's arguments, and its graph runner's."""
    rare = [mode for mode in RARE_MODES if not overlap or mode not in RARE_MODES[4:7]]  # SGLang would raise
    modes = shared.choice(
        [["EXTEND", "DECODE"]] * 3 + [["DECODE"], ["EXTEND", "DECODE", *rare], shared.sample(rare, 2)]
    )
    odds, mode = shared.choice([0.02, 0.3]), own.choice(modes)
    flags = {name: own.random() < odds for name in ("logprobs", "grammar", "beam", "probe", "folded")}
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
            batch, kind, runner = work(shared, own, engine["overlap"])
            outcomes = []
            for code in (rank.attn, ours if (index + me.rank) % 2 else rank.attn):
                graphs = kind and getattr(rank, kind)(**runner)
                rank.configure(**engine, **groups, graphs=graphs)
                result = rank.step(code, rank.batch(**batch))
                carry = rank.arguments.get("sync_wait_carry")
                outcomes.append((result and result.state(), graphs and graphs.asked, carry and carry.seconds > 0))
            assert outcomes[1] == outcomes[0], f"{engine}\n{batch}\n{outcomes[0]}\n{outcomes[1]}"
            if code is ours:
                state = outcomes[0][0] or {"no batch": True}
                seen.update(name for name, value in state.items() if value)
                seen["made idle"] += batch["mode"] is None and result is not None
    return seen


@pytest.mark.parametrize(("version", "ranks"), [(NARROW, 4), (WIDE, 4), (WIDE, 2)])
def test_ranks_on_our_code_and_theirs_sync_in_one_group_with_the_same_outcome(version, ranks):
    wheel("sglang", version)
    seen = sum(local.run(mixed_group, ranks, version, 400, timeout=280), Counter())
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
    if version == WIDE:
        expected |= {"dp_balance_stats", "draft_global_num_tokens", "dp_spec_prefill_coordination_metadata"}
    assert expected <= set(seen)


@pytest.mark.parametrize("version", [NARROW, WIDE])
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
    assert converted == (8 if version == NARROW else 4)


def test_the_documented_lines_put_ours_behind_sglangs_scheduler():
    page = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text()
    with sglang() as rank:
        exec(page.split("```py\n")[1].split("```")[0], vars(rank.attn))
        rank.configure(dp=1, prefill="breakable")
        assert rank.attn.prepare_mlp_sync_batch_raw is ours.prepare_mlp_sync_batch_raw
        assert rank.attn.SchedulerDPAttnAdapter.maybe_convert_decode_to_extend is ours.maybe_convert_decode_to_extend
        assert rank.step(rank.attn, rank.batch("DECODE", [4, 4])).global_num_tokens == [2]


def test_it_takes_the_arguments_of_the_original_in_order():
    with sglang() as rank:
        theirs = inspect.signature(rank.attn.prepare_mlp_sync_batch_raw).parameters.values()
    taken = inspect.signature(ours.prepare_mlp_sync_batch_raw).parameters.values()
    assert [(p.name, p.default) for p in taken][: len(theirs)] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("mode", ["SPLIT_PREFILL", "DRAFT_EXTEND_V2", "DLLM_EXTEND"])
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
        with pytest.raises(InterfaceError, match=r"was given novelty.*0\.5\.20 and 0\.5\.23"):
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
