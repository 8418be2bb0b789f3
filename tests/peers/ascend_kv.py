"""vllm-ascend's KV transfer code, run on a CPU with stand-ins for vLLM and the NPU."""

import ast
import logging
import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.peers import wheel

_FOLDER = "vllm_ascend/distributed/kv_transfer"
_METHODS = (
    "_get_kv_split_metadata",
    "_get_kv_split_metadata_for_mamba",
    "get_transfer_meta",
    "group_concurrent_contiguous",
)
PORT = 20000


class Side(NamedTuple):
    tp: int
    pcp: int = 1
    dcp: int = 1


def load(group=None, version=None):
    """Its utils module, with the connector's planning methods added. `group` is the prefill all-to-all's."""
    root, utils = wheel("vllm-ascend", version) / _FOLDER, ModuleType("ascend_kv_utils")
    stand_ins = {
        "vllm": ModuleType("vllm"),
        "vllm.logger": SimpleNamespace(logger=logging.Logger("ascend", logging.ERROR)),
        "vllm_ascend.distributed.parallel_state": SimpleNamespace(
            get_p_tp_group=lambda: SimpleNamespace(device_group=group)
        ),
        utils.__name__: utils,
    }
    __import__("torch.distributed")  # Before the patch, which forgets what was imported under it.
    with mock.patch.dict(sys.modules, stand_ins):
        exec(compile((root / "utils/utils.py").read_bytes(), "utils.py", "exec"), vars(utils))
    tree = ast.parse((root / "kv_p2p/mooncake_layerwise_connector.py").read_bytes())
    methods = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name in _METHODS]
    vars(utils).update(np=np, npt=np.typing, ReqMeta=object, SendTask=object, MambaSpec=type("MambaSpec", (), {}))
    exec(compile(ast.Module(methods, []), "connector.py", "exec"), vars(utils))
    return utils


def worker(heads, prefill, decode, rank, block_size):
    """What the split reads from the worker of one prefill rank. One head means MLA."""
    pcp_rank, tp_rank = divmod(rank, prefill.tp)
    return SimpleNamespace(
        tp_size=prefill.tp, pcp_size=prefill.pcp, dcp_size=prefill.dcp,
        tp_rank=tp_rank, pcp_rank=pcp_rank, dcp_rank=tp_rank % prefill.dcp,
        use_mla=heads == 1, total_num_kv_heads=heads, block_size=[block_size],
        pd_head_ratio=min(prefill.tp, heads) // min(decode.tp, heads),
    )  # fmt: skip


def step(decode, src_blocks, dst_blocks, prompt, *, cached=0, chunk=None, host="decode"):
    """What the scheduler gives a worker for one `chunk` of a prompt."""
    chunk = range(prompt) if chunk is None else chunk
    return SimpleNamespace(
        remote_tp_size=decode.tp, remote_pcp_size=decode.pcp, remote_dcp_size=decode.dcp,
        remote_host=host, remote_port=PORT, local_block_ids=[src_blocks], remote_block_ids=[dst_blocks],
        prompt_len=prompt, remote_cache_tokens=cached, local_transed_tokens=chunk.start,
        local_computed_tokens=chunk.stop, chunk_finish=chunk.stop >= prompt,
    )  # fmt: skip
