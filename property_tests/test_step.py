"""Ranks agree whatever their batches, and the mask always covers the padded tokens."""

import attrs
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from eeplan import PlanError, step
from eeplan.step import Batch, Do, Mode
from eeplan.testing import batches, step_configs, sync_configs

flags = st.booleans()
converting = st.builds(step.SyncConfig, dp=st.integers(2, 3), prefill_graphs=st.just("breakable"))
synced = converting | sync_configs(dp=st.integers(2, 4), skip=False, row_width=st.sampled_from([8, 11, 16]))


@st.composite
def steps(draw):
    """A sync's config, each dp rank's batch, their decision and each one's action."""
    config = draw(synced)
    local = [draw(batches(max_tokens=40, row_width=config.row_width)) for _ in range(config.dp)]
    rows = [step.sync_row(config, batch) for batch in local]
    decision = step.decide(config, [row for row in rows for _ in range(config.tp * config.cp)])
    return config, local, decision, [step.plan_action(config, decision, row) for row in rows]


@given(step_configs(), flags, flags, st.data())
def test_ranks_plan_the_same_collective_and_mask_only_their_own_tokens(config, eager, draft, data):
    draft &= config.draft is not None
    counts = [data.draw(st.integers(0, config.max_tokens)) for _ in range(config.dp)]
    plans = [step.plan_forward(config, tokens, counts, eager=eager, draft=draft) for tokens in counts]
    assert len({attrs.evolve(plan, tokens=0, real_tokens=0) for plan in plans}) == 1
    for tokens, plan in zip(counts, plans, strict=True):
        assert tokens <= plan.tokens <= plan.busiest <= plan.padded_tokens
        assert plan.padded_tokens % config.tp == 0
        assert step.MoEComm.MC2 not in (plan.moe_comm, *plan.layer_comms) or plan.busiest <= config.mc2_capacity
        if (config.draft if draft else config).experts:
            assert plan.mc2_mask.tolist() == [row < tokens for row in range(plan.padded_tokens)]
            assert plan.padded_tokens <= config.mask_size


@given(step_configs(), flags)
def test_the_ranges_are_what_every_count_plans(config, eager):
    told = [(n, r.moe_comm, r.reason) for r in step.comm_ranges(config, eager=eager).ranges for n in r.tokens]
    plans = [step.plan_forward(config, n, [n] * config.dp, eager=eager) for n in range(config.max_tokens + 1)]
    assert told == [(n, plan.moe_comm, plan.reason) for n, plan in enumerate(plans)]


@given(step_configs(dp=st.integers(2, 5)).filter(step.can_skip_sync), flags)
def test_ranks_that_may_skip_the_sync_cannot_disagree(config, eager):
    assert len({step.plan_forward(config, n, eager=eager).moe_comm for n in range(config.max_tokens + 1)}) == 1


mixed_drafts = st.builds(
    step.Draft, experts=st.just(64), quantizations=st.permutations(["none", "w4a8mxfp", "w8a8mxfp"])
)


@given(step_configs(device="a5", dp=st.integers(2, 5), draft=mixed_drafts, mega_moe=flags, deepgemm=flags), st.data())
def test_a_layer_is_routed_as_a_draft_of_its_quantization_alone_would_be(config, data):
    tokens = data.draw(st.integers(0, config.max_tokens))
    plan = step.plan_forward(config, tokens, [tokens] * config.dp, draft=True, eager=True)
    alone = [attrs.evolve(config.draft, quantizations=[each]) for each in config.draft.quantizations]
    alone = [attrs.evolve(config, draft=draft) for draft in alone]
    assert plan.layer_comms == tuple(step.choose_moe_comm(each, tokens, draft=True)[0] for each in alone)
    assert step.can_skip_sync(config, draft=True) == all(step.can_skip_sync(each, draft=True) for each in alone)


@given(sync_configs(dp=st.integers(2, 4), draft_veto=True, signal=True, row_width=16), st.data())
def test_any_live_rank_vetoes_the_drafter_and_changes_nothing_else(config, data):
    def for_each_rank(strategy):
        return data.draw(st.lists(strategy, min_size=config.ranks, max_size=config.ranks))

    local, vetoes, live = for_each_rank(batches(row_width=16)), for_each_rank(flags), for_each_rank(flags)
    rows = [step.sync_row(config, batch, draft_veto=veto, signal=3) for batch, veto in zip(local, vetoes, strict=True)]
    decision = step.decide(config, rows, live=live)
    assert decision.run_drafter == (not any(map(min, vetoes, live)))

    without = attrs.evolve(config, draft_veto=False)
    rows = [step.sync_row(without, batch, signal=3) for batch in local]
    assert attrs.evolve(decision, draft_vetoes=()) == step.decide(without, rows, live=live)


@given(sync_configs(dp=2, tp=1, cp=1, skip=False, row_width=11), batches(row_width=16), batches(row_width=16))
def test_rows_of_sixteen_decide_the_step_as_rows_of_eleven_do(config, first, second):
    narrow, wide = (
        step.decide(each, [step.sync_row(each, first), step.sync_row(each, second)])
        for each in (config, attrs.evolve(config, row_width=16))
    )
    assert attrs.evolve(wide, drain_states=(), step_id=None) == narrow


@settings(max_examples=max(400, settings().max_examples))
@given(steps())
def test_all_ranks_run_or_none_does_and_in_a_way_that_each_can(drawn):
    config, local, decision, actions = drawn
    tokens = tuple(batch.tokens if batch else 0 for batch in local)
    working = [batch for batch in local if batch and batch.mode not in (Mode.IDLE, Mode.PREBUILT)]
    assert {action.do is Do.NOTHING for action in actions} == {not any(tokens)}
    assert {action.tokens for action in actions} == {tokens}
    assert decision.decode_graph == (config.decode_graphs and all(batch.mode is Mode.DECODE for batch in working))
    if decision.overlap_mode:
        assert {batch.mode for batch in working} == {decision.overlap_mode}
    if any(action.do is Do.EXTEND for action in actions):
        for batch, action in zip(local, actions, strict=True):
            assert batch.replayable and not batch.decode_only
            assert (action.do is Do.EXTEND) == (batch.mode is Mode.DECODE)


@given(batches(), batches(), st.lists(st.integers(-5, 99), min_size=8, max_size=8))
def test_what_an_inactive_rank_sends_changes_nothing(first, second, noise):
    config = step.SyncConfig(dp=2, decode_graphs=True, prefill_graphs="full")
    mine, other = step.sync_row(config, first), step.sync_row(config, second)
    assert step.decide(config, [mine, other], live=[1, 0]) == step.decide(config, [mine, noise], live=[1, 0])


@pytest.mark.parametrize("do", Do)
def test_the_strategies_reach_every_action(do):
    unshrunk = settings(max_examples=1000, phases=["generate"])
    *_, actions = find(steps(), lambda drawn: do in [action.do for action in drawn[3]], settings=unshrunk)
    assert do in [action.do for action in actions]


@given(step_configs(top_k=16), step_configs(experts=2))
def test_a_fixed_field_is_kept_and_the_others_fit_it(first, second):
    assert (first.top_k, second.experts) == (16, 2)
    with pytest.raises(PlanError, match="did you mean 'tp'"):
        step_configs(tpp=1)


def test_the_strategies_shrink_to_small_cases():
    config = find(step_configs(device="a3"), lambda config: not step.can_skip_sync(config))
    assert (config.tp, config.dp, config.graph_sizes, config.draft) == (1, 2, (), None)
    assert find(sync_configs(), lambda config: config.carrier) == step.SyncConfig(dp=2)
    smallest = find(batches(), lambda batch: batch and batch.extend_lens)
    assert smallest == Batch(Mode.EXTEND, extend_lens=[1], prefix_lens=[0])
