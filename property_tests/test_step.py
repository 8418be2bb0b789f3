"""Ranks agree whatever their batches, and the mask always covers the padded tokens."""

import attrs
from hypothesis import given
from hypothesis import strategies as st

from eeplan import step
from eeplan.step import Batch, Do, Mode

flags = st.booleans()
configs = st.builds(
    step.Config,
    device=st.sampled_from(sorted(step.DEVICES)),
    tp=st.sampled_from([1, 2, 3, 8, 16]),
    dp=st.integers(1, 5),
    pp=st.integers(1, 2),
    experts=st.sampled_from([8, 64, 512]),
    top_k=st.integers(1, 8),
    expert_parallel=st.sampled_from([True, True, True, False]),
    quantization=st.sampled_from([None, "w8a8_dynamic"]),
    max_batched_tokens=st.integers(1, 200),
    max_requests=st.integers(1, 100),
    graph_sizes=st.lists(st.integers(1, 220), max_size=4),
    prefill_mc2=flags,
    fused_mc2=st.integers(0, 2),
    fixed_mc2_capacity=st.none() | st.integers(0, 200),
    flashcomm1=flags,
    flashcomm2=flags,
)
decodes = st.builds(Batch, st.just(Mode.DECODE), requests=st.integers(1, 9), decode_only=flags, replayable=flags)
extends = st.builds(
    Batch,
    st.sampled_from([Mode.EXTEND, Mode.MIXED, Mode.TARGET_VERIFY, Mode.SPLIT_PREFILL]),
    extend_lens=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    replayable=flags,
)
batches = st.none() | st.just(Batch(Mode.PREBUILT)) | decodes | extends


@given(configs, flags, st.data())
def test_ranks_plan_the_same_collective_and_mask_only_their_own_tokens(config, eager, data):
    counts = [data.draw(st.integers(0, config.max_tokens)) for _ in range(config.dp)]
    plans = [step.plan_forward(config, tokens, counts, eager=eager) for tokens in counts]
    assert len({attrs.evolve(plan, tokens=0, real_tokens=0) for plan in plans}) == 1
    for tokens, plan in zip(counts, plans, strict=True):
        assert tokens <= plan.tokens <= plan.busiest <= plan.padded_tokens <= config.mask_size
        assert plan.padded_tokens % config.tp == 0
        assert plan.mc2_mask.tolist() == [row < tokens for row in range(plan.padded_tokens)]
        assert plan.moe_comm is not step.MoEComm.MC2 or plan.busiest <= config.mc2_capacity


@given(configs, flags)
def test_the_ranges_are_what_every_count_plans(config, eager):
    told = [(n, r.moe_comm, r.reason) for r in step.comm_ranges(config, eager=eager).ranges for n in r.tokens]
    plans = [step.plan_forward(config, n, [n] * config.dp, eager=eager) for n in range(config.max_tokens + 1)]
    assert told == [(n, plan.moe_comm, plan.reason) for n, plan in enumerate(plans)]


@given(configs, flags)
def test_ranks_that_may_skip_the_sync_cannot_disagree(config, eager):
    if config.dp > 1 and step.can_skip_sync(config):
        assert len({step.plan_forward(config, n, eager=eager).moe_comm for n in range(config.max_tokens + 1)}) == 1


@given(
    st.lists(batches, min_size=2, max_size=5),
    st.sampled_from([None, "full", "breakable"]),
    flags,
    st.sampled_from([8, 11]),
)
def test_all_ranks_run_or_none_does_and_in_a_way_that_each_can(local, prefill_graphs, overlap, width):
    config = step.SyncConfig(
        dp=len(local), decode_graphs=True, prefill_graphs=prefill_graphs, two_batch_overlap=overlap, row_width=width
    )
    rows = [step.sync_row(config, batch) for batch in local]
    decision = step.decide(config, rows)
    actions = [step.plan_action(config, decision, row) for row in rows]
    working = [batch for batch in local if batch and batch.tokens]
    assert {action.do is Do.NOTHING for action in actions} == {not working}
    assert {action.tokens for action in actions} == {tuple(batch.tokens if batch else 0 for batch in local)}
    assert decision.decode_graph == all(batch.mode is Mode.DECODE for batch in working)
    if decision.overlap_mode:
        assert {batch.mode for batch in working} == {decision.overlap_mode}
    if any(action.do is Do.EXTEND for action in actions):
        for batch, action in zip(local, actions, strict=True):
            assert batch.replayable and not batch.decode_only
            assert (action.do is Do.EXTEND) == (batch.mode is Mode.DECODE)


@given(batches, batches, st.lists(st.integers(-5, 99), min_size=8, max_size=8))
def test_what_an_inactive_rank_sends_changes_nothing(first, second, noise):
    config = step.SyncConfig(dp=2, decode_graphs=True, prefill_graphs="full")
    mine, other = step.sync_row(config, first), step.sync_row(config, second)
    assert step.decide(config, [mine, other], live=[1, 0]) == step.decide(config, [mine, noise], live=[1, 0])
