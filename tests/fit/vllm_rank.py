"""Run by vLLM's interpreter: builds one rank's part of a model on the meta device, and prints its weights' bytes.

Standard input is a JSON list of cases: a model's folder, tp, pp, dp and ep. The process groups are stand-ins that
know only their size and this rank, which is the first of its stage.
"""

import json
import sys
import types

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def group(size, rank=0):
    places = {"rank": rank, "rank_in_group": rank, "is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    device_group = types.SimpleNamespace(size=lambda: size, rank=lambda: rank)
    return types.SimpleNamespace(world_size=size, device_group=device_group, device_communicator=None, **places)


def weight_bytes(folder, tp, pp, dp, ep, stage):
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=1024,
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        data_parallel_size=dp,
        enable_expert_parallel=ep > 1,
    ).create_engine_config()
    sizes = {"_TP": tp, "_DP": dp, "_EP": tp * dp, "_PCP": 1, "_DCP": 1, "_WORLD": tp * pp}
    for name, size in sizes.items():
        setattr(parallel_state, name, group(size))
    parallel_state._PP = group(pp, stage)
    _ROPE_DICT.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        model = initialize_model(config)
    return sum(parameter.nbytes for parameter in model.parameters())


if __name__ == "__main__":
    for case in json.load(sys.stdin):
        print("BYTES", [weight_bytes(*case, stage) for stage in range(case[2])], flush=True)
