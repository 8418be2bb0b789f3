"""Starts vllm-ascend engines and passes a request from one to the other. It runs in the CPU environment.

Importing takes half a minute, so one process does that, and forks for each case that it reads from standard input.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.vllm_ascend import no_npu, toy

DEADLINE = 400
MODEL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 1024,
    "torch_dtype": "bfloat16",
}
FLAGS = {
    "skip_tokenizer_init": True,
    "load_format": "dummy",
    "enforce_eager": True,
    "async_scheduling": False,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 4,
}
fork = multiprocessing.get_context("fork")


def cells(runner, tables, start, stop):
    """What a forward from `start` reads if `stop` is None, or else what it writes."""
    from vllm.distributed import get_tp_group

    tp = get_tp_group()
    rank = toy.Rank(tp.world_size, tp.rank_in_group, runner.dcp_size, runner.dcp_rank, runner.cp_interleave)
    for group, table in zip(runner.kv_cache_config.kv_cache_groups, tables, strict=True):
        for name in group.layer_names:
            layer = runner.compilation_config.static_forward_context[name]
            if group.manager_cls.__name__ == "MambaManager":
                channels = [layer.key_dim, layer.key_dim, layer.value_dim]
                yield from toy.gated_delta_net(name, layer.kv_cache, channels, rank, table[-1], stop or start)
                continue
            window = getattr(group.manager_config.params, "sliding_window", None) or start + 1
            tokens = range(max(0, start + 1 - window), start) if stop is None else range(start, stop)
            heads = runner.model_config.get_total_num_kv_heads() if not runner.model_config.use_mla else 1
            heads_first = getattr(getattr(layer, "impl", None), "use_bnsd_kv_cache", False)
            yield from toy.attention(name, layer.kv_cache, heads, heads_first, rank, table, group.block_size, tokens)


def execute_model(worker, step):
    """A prompt runs in one step. Its token is the number of tokens that were not in the cache."""
    from vllm.v1.outputs import ModelRunnerOutput

    runner = worker.model_runner
    computed = {}
    for request in step.scheduled_new_reqs:
        start = request.num_computed_tokens
        computed[request.req_id] = count = step.num_scheduled_tokens[request.req_id]
        assert not start or toy.holds(cells(runner, request.block_ids, start, None)), "the cache is wrong"
        toy.write(cells(runner, request.block_ids, start, start + count))
    output = ModelRunnerOutput(
        req_ids=list(computed),
        sampled_token_ids=[[count] for count in computed.values()],
        kv_connector_output=runner.kv_connector.no_forward(step).kv_connector_output,
    )
    worker.sampled = output
    return None if computed else output


def replaced(worker):
    """The modules that a worker's replaceable things come from."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm_ascend import ascend_forward_context, platform
    from vllm_ascend.worker.v2 import eplb

    things = {
        "kv": type(get_kv_transfer_group()),
        "experts": type(eplb.create_eplb_policy("stair", None)),
        "selection": ascend_forward_context.select_moe_comm_method,
        "context": platform.NPUPlatform.set_additional_forward_context,
        "sleep": type(worker.sleep_wakeup_manager),
    }
    return {name: thing.__module__ for name, thing in things.items()}


def start_core(folder, role, flags):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    transfer = KVTransferConfig(kv_connector="EeplanConnector", kv_role=role)
    config = EngineArgs(model=folder, kv_transfer_config=transfer, **FLAGS | flags).create_engine_config()
    return EngineCore(config, Executor.get_class(config), collect_stats=False)


def serve(core, tokens, params):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    core.add_request(Request("request", [7] * tokens, sampling, None, block_hasher=core.request_block_hasher))
    return step_until(core, lambda outputs: outputs)[0]


def step_until(core, is_done):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        by_client, _ = core.step_fn()
        outputs = [output for each in (by_client or {}).values() for output in each.outputs]
        if is_done(outputs):
            return outputs
        time.sleep(0.005)
    raise TimeoutError(f"the engine still has {core.scheduler.requests}")


def engine(folder, role, side, tokens, pipe):
    os.environ.update(side.pop("environment", {}))
    core = None
    try:
        core = start_core(folder, role, side)
        pipe.send({"replaced": core.collective_rpc("replaced")})
        assert pipe.poll(DEADLINE)
        output = serve(core, tokens, pipe.recv())
        pipe.send({"computed": output.new_token_ids, "params": output.kv_transfer_params})
        step_until(core, lambda _: not core.scheduler.has_requests())
        pipe.send({"usage": core.scheduler.kv_cache_manager.usage})
    except Exception:
        pipe.send({"error": traceback.format_exc()})
    finally:
        if core is not None:
            core.shutdown()


def answer(pipe):
    found = pipe.recv() if pipe.poll(DEADLINE) else {"error": "no answer"}
    if "error" in found:
        raise RuntimeError(found["error"])
    return found


def hand_over(model, prefill, decode, tokens):
    """The prompt goes to prefill, and then with prefill's answer to decode."""
    processes = []
    pipes = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | model))
        try:
            started = []
            for role, side in (("kv_producer", prefill), ("kv_consumer", decode)):
                ours, theirs = fork.Pipe()
                processes.append(fork.Process(target=engine, args=(folder, role, side, tokens, theirs)))
                processes[-1].start()
                pipes.append(ours)
                started += answer(ours)["replaced"]
            to_prefill, to_decode = pipes
            to_prefill.send({"do_remote_decode": True})
            to_decode.send(json.loads(json.dumps(answer(to_prefill)["params"])))
            computed = answer(to_decode)["computed"]
            return {"replaced": started, "computed": computed, "usage": [answer(pipe)["usage"] for pipe in pipes]}
        except RuntimeError as error:
            return {"error": str(error)}
        finally:
            for process in processes:
                process.join(10)
                process.kill()


def main(answers):
    no_npu.fake_torch_npu()
    import vllm.plugins

    vllm.plugins.load_general_plugins()
    no_npu.run_workers_on_cpu()
    from vllm_ascend.worker.worker import NPUWorker

    NPUWorker.execute_model = execute_model
    NPUWorker.sample_tokens = lambda worker, grammar: worker.sampled
    NPUWorker.replaced = replaced
    with open(int(answers), "w") as file:
        for line in sys.stdin:
            print(json.dumps(hand_over(**json.loads(line))), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
