"""The DP sync: its pure parts, and the exchange between real processes."""

import os
import random
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist

from eeexec import PeerError, local
from eeexec.step import DPSync, ForwardContext, MaskBuffer
from eeplan import PlanError, step
from eeplan.step import Batch, Do, Mode, SyncConfig

DECODE, PREFILL = Batch(Mode.DECODE, requests=3), Batch(Mode.EXTEND, extend_lens=(10, 5), prefix_lens=(4, 0))
GRAPHS = {"decode_graphs": True, "prefill_graphs": "breakable"}


def actions(config, *batches, live=None):
    rows = [step.sync_row(config, batch) for batch in batches]
    decision = step.decide(config, rows, live=live)
    return [step.plan_action(config, decision, row).do for row in rows]


def test_rows_are_eight_integers_in_sglangs_order():
    config = SyncConfig(decode_graphs=True, prefill_graphs="full")
    assert step.sync_row(config, None) == (0, 0, 1, 0, 0, 4, 1, 0)
    assert step.sync_row(config, DECODE) == (3, 3, 1, 0, 0, 2, 0, 0)
    assert step.sync_row(config, attrs.evolve(PREFILL, logprob_starts=(2, 5))) == (15, 9, 0, 1, 0, 1, 1, 4)


def test_a_changed_batch_is_counted_afresh_unless_its_count_was_overridden():
    assert attrs.evolve(DECODE, requests=5).tokens == 5
    assert attrs.evolve(PREFILL, extend_lens=(1, 2)).tokens == 3
    assert attrs.evolve(attrs.evolve(PREFILL, tokens=20), replayable=False).tokens == 20
    assert attrs.evolve(PREFILL, tokens=15) == PREFILL


def test_rows_of_any_integer_type_give_plain_counts():
    assert repr(step.decide(PAIR, np.array([ROW, ROW], np.uint64), live=[1, 0]).tokens) == "(3, 0)"


def test_each_action():
    config, prebuilt = SyncConfig(dp=3, **GRAPHS), Batch(Mode.PREBUILT, requests=2)
    assert actions(config, None, prebuilt, None) == [Do.NOTHING] * 3
    assert actions(config, None, prebuilt, DECODE) == [Do.IDLE, Do.INNER_IDLE, Do.RUN]
    assert actions(config, PREFILL, DECODE, DECODE) == [Do.RUN, Do.EXTEND, Do.EXTEND]
    assert actions(config, PREFILL, DECODE, None) == [Do.RUN, Do.RUN, Do.IDLE]
    assert actions(config, PREFILL, DECODE, DECODE, live=(True, True, False))[:2] == [Do.RUN, Do.RUN]
    assert actions(config, Batch(Mode.DECODE), None, None) == [Do.NOTHING] * 3  # alone, it would hang
    assert actions(attrs.evolve(config, skip=True), None) == [Do.IDLE]
    assert actions(attrs.evolve(config, skip=True, dwdp=True), None) == [Do.NOTHING]


@pytest.mark.parametrize(
    ("settings", "carrier"),
    [
        ({"dp": 1, "tp": 4}, None),
        ({"skip": True}, None),
        ({}, ("cpu", "cpu", "all_gather")),
        ({"row_width": 11}, ("cpu", "cpu", "gather_broadcast")),
        ({"row_width": 11, "dp": 2}, ("cpu", "cpu", "all_gather")),
        ({"row_width": 11, "prefer_device": True}, ("device", "cuda", "all_gather")),
        ({"prefer_device": True, "offloaded": True}, ("cpu", "cpu", "all_gather")),
        ({"elastic_ep": 4, "elastic_world": 6}, ("world", "cuda", "all_reduce")),
    ],
)
def test_carriers(settings, carrier):
    assert SyncConfig(**{"dp": 4, "device": "cuda"} | settings).carrier == (carrier and step.Carrier(*carrier))


def test_an_empty_elastic_slot_is_idle_and_a_decision_shows_itself():
    config = SyncConfig(dp=2, elastic_ep=2, elastic_world=2, decode_graphs=True)
    decision = step.decide(config, [step.sync_row(config, DECODE), [0] * 8])
    assert str(decision).startswith("3 tokens on 2 dp ranks; agreed on: decode graph")
    assert [record["mode"] for record in decision.records()] == ["DECODE", "IDLE"]


def test_the_signal_is_the_highest_of_every_live_rank():
    config = SyncConfig(dp=2, tp=2, signal=True)
    rows = [step.sync_row(config, None, signal=signal) for signal in (1, 7, 9, 2)]
    assert step.decide(config, rows).signal == 9
    assert step.decide(config, rows, live=[1, 1, 0, 1]).signal == 7


def test_one_rank_vetoes_the_drafter_for_all_and_leaves_the_signal_free():
    config = SyncConfig(dp=2, tp=2, draft_veto=True, signal=True)
    rows = [step.sync_row(config, DECODE, signal=5), *[step.sync_row(config, DECODE)] * 3]
    assert config.fields[-2:] == ("draft_veto", "signal")
    assert step.decide(config, rows).run_drafter

    rows[3] = step.sync_row(config, None, draft_veto=True)  # an idle rank, and not its dp rank's first
    decision = step.decide(config, rows)
    assert (decision.run_drafter, decision.draft_vetoes, decision.signal) == (False, (1,), 5)
    assert "drafter vetoed by dp rank 1" in str(decision)
    assert step.decide(config, rows, live=[1, 1, 1, 0]).run_drafter


def test_a_rank_that_runs_alone_vetoes_only_its_own_drafter():
    for config in (SyncConfig(draft_veto=True), SyncConfig(dp=2, skip=True, dwdp=True, draft_veto=True)):
        assert not step.decide(config, [step.sync_row(config, DECODE, draft_veto=True)]).run_drafter


def test_rows_of_sixteen_settle_what_the_processes_do_together():
    config = SyncConfig(dp=2, tp=2, row_width=16)
    ready = step.sync_row(config, DECODE, drain_state=1, last_step=7, ready_to_depart=True)
    rejoined = step.sync_row(config, None, shutting_down=True)
    due = step.sync_row(config, None, gc_due=True)
    assert ready[11:] == (0, 1, 7, 0, 0)

    decision = step.decide(config, [ready, ready, rejoined, due])
    assert (decision.shutting_down, decision.collect_garbage, decision.departure_cleared) == (True, True, False)
    assert (decision.step_id, decision.drain_states) == (8, (1, 0))
    decision = step.decide(config, [ready, ready, rejoined, due], live=[1, 1, 0, 0])
    assert (decision.shutting_down, decision.collect_garbage, decision.departure_cleared) == (False, False, True)
    assert decision.drain_states == (1, 8)
    assert step.decide(config, [due] * 4).step_id is None  # no step is launched


def test_rows_of_sixteen_number_the_modes_as_sglang_1_does():
    config = SyncConfig(row_width=16)
    row = step.sync_row(config, attrs.evolve(PREFILL, mode=Mode.DLLM_EXTEND))
    assert row[config.fields.index("mode")] == 8
    assert step.decide(config, [row]).modes == (Mode.DLLM_EXTEND,)


@pytest.mark.parametrize("garbage", [[-1] * 16, [2**50] * 16, [0] * 5 + [9] + [0] * 10])
def test_a_retiring_ranks_slot_that_holds_no_row_is_idle(garbage):
    config = SyncConfig(dp=2, elastic_ep=2, elastic_world=2, row_width=16)
    row = step.sync_row(config, DECODE)
    assert step.decide(config, [row, garbage]) == step.decide(config, [row, row], live=[1, 0])


def test_a_group_that_has_lost_a_rank_goes_on_and_shows_no_row_of_an_earlier_step():
    """As Mooncake's does: it counts fewer ranks, and writes only their slots."""
    config, collectives = SyncConfig(dp=3, row_width=16), []
    sync, row = DPSync(config), step.sync_row(config, DECODE)

    def collect(peers, collective, device_timeout):
        collectives.append(collective)
        for slot in sync._each_row[: peers.size()]:
            slot.copy_(sync._row)

    whole, narrowed = (dist.ProcessGroup(dist.HashStore(), 0, size) for size in (3, 2))
    with mock.patch.object(sync, "_collect", collect):
        assert sync.exchange(whole, row, live=[1, 1, 1]).tokens == (3, 3, 3)
        assert sync.exchange(narrowed, row, live=[1, 1, 1]).tokens == (3, 3, 0)
        with pytest.raises(PlanError, match="group has 2 ranks"):
            sync.exchange(narrowed, row)
    assert collectives == ["gather_broadcast", "all_gather"]


def test_live_flags_are_read_afresh_whether_they_change_in_place_or_move():
    config = SyncConfig(dp=2)
    sync, row, live = DPSync(config), step.sync_row(config, DECODE), torch.tensor([1, 1])
    group = dist.ProcessGroup(dist.HashStore(), 0, 2)
    with mock.patch.object(sync, "_collect", lambda *_: sync._rows.copy_(sync._row.repeat(2))):
        assert sync.exchange(group, row, live=live).tokens == (3, 3)
        live[1] = 0
        assert sync.exchange(group, row, live=live).tokens == (3, 0)
        live.set_(torch.tensor([0, 1]))
        assert sync.exchange(group, row, live=live).tokens == (0, 3)


PAIR = SyncConfig(dp=2)
ROW = step.sync_row(PAIR, DECODE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SyncConfig(row_width=9), "one of: 8, 11"),
        (lambda: SyncConfig(dp=2, elastic_ep=2), "elastic_world=None"),
        (lambda: SyncConfig(dp=2, elastic_world=2), "elastic_ep=None"),
        (lambda: Batch("decode"), "mode"),
        (lambda: Batch(Mode.DECODE, requests=-1), "requests"),
        (lambda: Batch(Mode.DECODE, extend_lens=[1]), "extend_lens"),
        (lambda: Batch(Mode.EXTEND, requests=2), "extend_lens"),
        (lambda: Batch(Mode.EXTEND, extend_lens=[1, 2], prefix_lens=[1]), "prefix_lens"),
        (lambda: Batch(Mode.EXTEND, extend_lens=[2**70]), "extend_lens"),
        (lambda: Batch(Mode.IDLE, tokens=1), "tokens"),
        (lambda: step.sync_row(PAIR, 5), "batch"),
        (lambda: step.sync_row(PAIR, None, signal=1), "signal=True"),
        (lambda: step.sync_row(PAIR, None, draft_veto=True), "draft_veto=True"),
        (lambda: step.sync_row(PAIR, None, gc_due=True), "row_width=16"),
        (lambda: step.sync_row(PAIR, None, last_step=np.arange(2)), "last_step"),
        (lambda: step.sync_row(SyncConfig(row_width=16), None, last_step=-1), "last_step"),
        (lambda: step.sync_row(SyncConfig(draft_veto=True), None, draft_veto="no"), "draft_veto"),
        (lambda: step.sync_row(SyncConfig(row_width=16), Batch(Mode.SPLIT_PREFILL)), "SPLIT_PREFILL has no number"),
        (lambda: SyncConfig(dp=2, skip=True, draft_veto=True), "use skip=False"),
        (lambda: step.decide(PAIR, [ROW]), "rows"),
        (lambda: step.decide(PAIR, [ROW, ROW[1:]]), "rows"),
        (lambda: step.decide(PAIR, [ROW, [1.0] * 8]), "rows"),
        (lambda: step.decide(PAIR, [ROW, [0] * 8]), "dp rank 1"),
        (lambda: step.decide(PAIR, [(-1, *ROW[1:]), ROW]), "dp rank 0"),
        (lambda: step.decide(PAIR, [ROW, ROW], live=[True]), "live"),
        (lambda: step.decide(PAIR, [ROW, ROW], live=[0, 2]), "live"),
        (lambda: step.plan_action(PAIR, None, ROW), "decision"),
        (lambda: step.plan_action(SyncConfig(dp=3), step.decide(PAIR, [ROW, ROW]), ROW), "decision has 2"),
        (lambda: DPSync(PAIR, timeout=float("nan")), "timeout"),
        (lambda: DPSync(SyncConfig(dp=2, prefer_device=True, device="abacus")), "device='abacus'"),
        (lambda: DPSync(PAIR).exchange(None, ROW), "group"),
        (lambda: DPSync(PAIR).exchange(None, (2**63, *ROW[1:])), "row"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(PlanError, match=message):
        call()


def mixed_steps(me, settings, steps):
    """Each step ends in a collective whose shape comes from the plan, so a disagreement would show."""
    config, group = SyncConfig(**settings, **GRAPHS), me.group()
    forward = step.Config(dp=config.dp, experts=8, top_k=2, graph_sizes=(4, 16), max_batched_tokens=64)
    sync, masks = DPSync(config), MaskBuffer(torch.zeros(forward.mask_size, dtype=torch.bool))
    draw, seen = random.Random(0), set()
    choices = [None, None, Batch(Mode.PREBUILT), PREFILL, *(Batch(Mode.DECODE, requests=n) for n in (1, 5, 30))]
    for _ in range(steps):
        kinds = draw.sample(choices, 2)
        batches = [draw.choice(kinds) for _ in range(me.size)]
        live = torch.ones(config.dp, dtype=torch.int32)
        live[1] = draw.random() > 0.2
        vetoes = [config.draft_veto and draw.random() < 0.1 for _ in batches]
        rows = [step.sync_row(config, batch, draft_veto=veto) for batch, veto in zip(batches, vetoes, strict=True)]
        row = rows[me.rank]
        decision = sync.exchange(group, row, live=live)
        assert decision == step.decide(config, rows[: config.dp], live=live)
        if config.draft_veto and decision.run_drafter:  # the drafter's collective, which a lone rank would wait in
            assert not (live.bool() & torch.tensor(vetoes)).any()
            group.process_group.barrier().wait()
        action = step.plan_action(config, decision, row)
        seen.add(action.do)
        if action.do is not Do.NOTHING and decision.any_tokens:
            mine = decision.tokens[me.rank] if me.rank < config.dp else 0
            plan = step.plan_forward(forward, max(decision.tokens), decision.tokens, eager=not decision.decode_graph)
            with ForwardContext(attrs.evolve(plan, real_tokens=mine), masks) as context:
                reached = context.mc2_mask.to(torch.int64)
                group.process_group.allreduce([reached]).wait()
            assert reached.sum() == sum(decision.tokens)
    return seen


@pytest.mark.parametrize(
    "settings",
    [{"dp": 4}, {"dp": 4, "row_width": 16, "draft_veto": True}, {"dp": 3, "elastic_ep": 3, "elastic_world": 4}],
    ids=["all_gather", "gather_broadcast", "all_reduce"],
)
def test_hundreds_of_mixed_steps(settings):
    assert set().union(*local.run(mixed_steps, 4, settings, 300, timeout=280)) == set(Do)


def with_twin_buffers(me):
    """The device path, with a second CPU tensor in the device's place: what is copied back, and from where."""
    config, group, copy, copies = SyncConfig(dp=2), me.group(), torch.Tensor.copy_, []
    with mock.patch.object(torch.Tensor, "to", lambda tensor, device: tensor.clone()):
        sync = DPSync(config)

    def noting(target, source, **options):
        if target.untyped_storage().data_ptr() == sync._host_cells.data_ptr():
            copies.append(source.data_ptr())
        return copy(target, source, **options)

    with pytest.raises(PlanError, match="live="):
        sync.exchange(group, ROW, live=torch.tensor(1))
    with mock.patch.object(torch.Tensor, "copy_", noting):
        rows = [step.sync_row(config, Batch(Mode.DECODE, requests=n + me.rank)) for n in (1, 5, 9)]
        return [sync.exchange(group, row).tokens for row in rows], len(copies), len(set(copies))


def test_each_exchange_makes_one_copy_to_the_host_from_one_buffer():
    assert local.run(with_twin_buffers, 2) == [([(1, 2), (5, 6), (9, 10)], 3, 1)] * 2


def lose_a_rank(me, settings, dies):
    config, group, store = SyncConfig(dp=3, **settings), me.group(timeout=200), me.store(200)
    row = step.sync_row(config, DECODE)
    with pytest.raises(PlanError, match="group has 3 ranks"):
        DPSync(PAIR).exchange(group, ROW)
    DPSync(config).exchange(group, row)
    store.set(f"ready/{me.rank}", "")
    store.wait([f"ready/{rank}" for rank in range(3)])
    if me.rank == 2 and dies:
        os._exit(0)
    sync = DPSync(config, timeout=0.5)
    if me.rank < 2:
        with pytest.raises(PeerError, match="died or missed the deadline"):
            sync.exchange(group, row)
        store.set(f"failed/{me.rank}", "")
    store.wait(["failed/0", "failed/1"])
    return True


@pytest.mark.parametrize("dies", [False, True], ids=["silent", "dead"])
@pytest.mark.parametrize("settings", [{}, {"row_width": 11}, {"elastic_ep": 3, "elastic_world": 3}], ids=str)
def test_a_lost_rank_ends_the_sync_long_before_the_groups_timeout(settings, dies):
    assert local.run(lose_a_rank, 3, settings, dies, timeout=100, may_die=[2])[:2] == [True, True]


def on_devices(me, device, settings):
    getattr(torch, device).set_device(me.rank)
    config = SyncConfig(dp=2, device=device, **settings)
    live = torch.tensor([1, 0], dtype=torch.int32, device=device)
    return DPSync(config).exchange(me.group(device=device), ROW, live=live).tokens


@pytest.mark.parametrize("settings", [{"prefer_device": True}, {"elastic_ep": 2, "elastic_world": 2}], ids=str)
@pytest.mark.parametrize("device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")])
def test_rows_travel_on_a_device(device, settings):
    if getattr(torch, device).device_count() < 2:
        pytest.skip("needs two devices")
    assert local.run(on_devices, 2, device, settings) == [(3, 0), (3, 0)]
