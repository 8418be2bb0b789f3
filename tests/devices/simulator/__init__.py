"""A strict simulated accelerator, which stands for CUDA or for an NPU. Install it only in a process of its own.

Tensors are the CPU's, but claim a device, and their work runs later, on a thread for each stream. The code under test
is not told. Each rule names its source where it is written, in these words:

- torch: its headers and Python, 2.13; and `ProcessGroupNCCL.cpp` from a fork of late 2026.
- torch_npu: `Ascend/pytorch`, the branch `v2.10.0-26.1.0` and master of August 2026.
- CUDA: NVIDIA's programming guide, on streams and graphs.

It knows nothing of speed, of the allocator's reuse of memory, of how many kernels a device can run at once, or of
what NCCL and HCCL do below torch.
"""

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.devices.simulator import communicators, streams, tensors
from tests.devices.simulator.streams import calls, logged

DEVICES = 64
MEMORY = 2**36
__all__ = ["calls", "communicators", "install", "streams", "tensors"]


def _memory(index=None):
    return MEMORY - communicators.used_bytes() - tensors.used_bytes(), MEMORY


API = {
    "is_available": lambda: True,
    "device_count": lambda: DEVICES,
    "current_device": streams.current_device,
    "set_device": streams.set_device,
    "device": streams.on_device,
    "synchronize": streams.synchronize,
    "empty_cache": lambda: None,
    "mem_get_info": _memory,
    "Stream": streams.from_pool,
    "stream": streams.on_stream,
    "current_stream": streams.current_stream,
    "Event": streams.Event,
    "graph_pool_handle": object,
    "graph": streams.capturing,
}


def install(kind, index=0):
    """Make `kind` ("cuda" or "npu") exist, with `index` current in this thread. It returns torch's module for it."""
    api = {name: logged(name, function) for name, function in API.items()}
    if kind == "cuda":
        vars(torch.cuda).update(api, CUDAGraph=streams.Graph)
        dist.ProcessGroupNCCL = communicators.ProcessGroupNCCL
    else:
        torch.utils.rename_privateuse1_backend("npu")
        torch.npu = SimpleNamespace(**api, NPUGraph=logged("NPUGraph", streams.Graph))
        c10d = SimpleNamespace(ProcessGroupHCCL=communicators.ProcessGroupHCCL)
        compiled = SimpleNamespace(_distributed_c10d=c10d)
        sys.modules["torch_npu"] = SimpleNamespace(npu=torch.npu, _C=compiled, get_npu_format=tensors.npu_format)
    dist.ProcessGroup = communicators.ProcessGroup
    tensors.install(kind)
    streams.set_device(index)
    return getattr(torch, kind)
