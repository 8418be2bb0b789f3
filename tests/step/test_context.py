"""The forward context across nesting, threads and tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eeexec import ExecError
from eeexec.step import ForwardContext, MaskBuffer, current_context
from eeplan import PlanError, step

CONFIG = step.Config(device="a3", tp=8, experts=64, max_batched_tokens=100, graph_sizes=(64,))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]


def buffer(device="cpu"):
    return MaskBuffer(torch.zeros(CONFIG.mask_size, dtype=torch.bool, device=device))


def plan(tokens, eager=True):
    return step.plan_forward(CONFIG, tokens, eager=eager)


def holds(tokens):
    context = current_context()
    return context.plan.real_tokens == tokens and context.mc2_mask.tolist() == context.plan.mc2_mask.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_every_mask_is_written_at_one_address(device):
    masks = buffer(device)
    for tokens in (100, 1, 64, 9, 100):
        with ForwardContext(plan(tokens), masks) as context:
            assert holds(tokens)
            assert context.mc2_mask.data_ptr() == masks.tensor.data_ptr()


def test_a_nested_pass_has_its_own_state_and_puts_the_outer_back_even_if_it_fails():
    masks = buffer()
    with ForwardContext(plan(50), masks, layer=4) as outer:
        outer.capturing = outer.prefetch_down = True
        with pytest.raises(KeyError), ForwardContext(plan(3, eager=False), masks) as inner:
            assert holds(3)
            assert (inner.capturing, inner.prefetch_down, inner.layer) == (False, False, None)
            assert inner.mc2_mask.data_ptr() == outer.mc2_mask.data_ptr()
            raise KeyError
        assert holds(50)
        assert (current_context().capturing, current_context().layer) == (True, 4)
    with pytest.raises(ExecError, match="no forward pass"):
        current_context()


def test_threads_that_share_a_buffer_each_see_their_own_pass():
    masks, all_inside = buffer(), threading.Barrier(4, timeout=60)

    def run(tokens):
        with ForwardContext(plan(tokens), masks):
            all_inside.wait()
            right = holds(tokens)
            all_inside.wait()
        return right

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, (1, 20, 50, 99)))


def test_tasks_started_inside_a_pass_disturb_neither_it_nor_each_other():
    masks = buffer()

    async def run(tokens):
        with ForwardContext(plan(tokens), masks):
            await asyncio.sleep(0)
            return holds(tokens)

    async def main():
        with ForwardContext(plan(70), masks):
            tasks = [asyncio.create_task(run(tokens)) for tokens in (1, 20)]
            await asyncio.sleep(0)
            return holds(70), *await asyncio.gather(*tasks)

    assert asyncio.run(main()) == (True, True, True)


def test_a_graph_never_runs_on_another_threads_mask():
    masks = buffer()
    with ForwardContext(plan(50), masks), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ExecError, match="another thread"):
            pool.submit(ForwardContext(plan(3, eager=False), masks).__enter__).result()
        assert holds(50)


def test_a_dense_model_needs_no_buffer():
    with ForwardContext(step.plan_forward(step.Config(), 5)) as context:
        assert context.mc2_mask is None


def test_misuse_is_refused_and_leaves_the_buffer_free():
    short = MaskBuffer(torch.zeros(100, dtype=torch.bool))
    with pytest.raises(PlanError, match="padded_tokens=104"), ForwardContext(plan(100), short):
        pass
    with ForwardContext(plan(8, eager=False), short) as context, pytest.raises(ExecError, match="already"), context:
        pass
    with pytest.raises(PlanError, match="buffer=None"):
        ForwardContext(plan(1))
    with pytest.raises(PlanError, match=r"torch\.bool"):
        MaskBuffer(torch.zeros(8))
    with pytest.raises(PlanError, match="plan=None"):
        short.write(None)


def test_a_devices_way_of_writing_gives_the_plans_mask_in_and_out_of_inference_mode():
    config = step.Config(tp=8, experts=8, max_batched_tokens=24)
    buffer = MaskBuffer(torch.zeros(config.mask_size, dtype=torch.bool))
    buffer._array = None
    for inference in (True, False):
        for tokens in (24, 3, 0, 16, 17):
            plan = step.plan_forward(config, tokens)
            buffer.tensor.logical_not_()
            with torch.inference_mode(inference):
                assert buffer.write(plan).tolist() == plan.mc2_mask.tolist()
