"""Lets vllm-ascend start on a CPU. Nothing here touches how it plans, allocates or registers its caches."""

import importlib.machinery
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

ABSENT = ("torch_npu", "acl", "fla_npu", "cann_ops_transformer", "torchair", "torchvision", "scipy", "numba")
DEVICE_CALLS = (
    "empty_cache",
    "empty_host_cache",
    "synchronize",
    "reset_peak_memory_stats",
    "max_memory_allocated",
    "memory_allocated",
)
ATLAS_A2 = 220
CACHE_BYTES = 1 << 24


class Mocks:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __spec__=spec, __path__=[], __name__=spec.name, __version__="2.13.0")

    def exec_module(self, module):
        pass


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if "device" in kwargs and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        return args[0] if function is torch.Tensor.pin_memory else function(*args, **kwargs)


def fake_torch_npu():
    """Before vLLM is imported."""
    sys.meta_path.insert(0, Mocks())
    import torch_npu

    torch_npu.npu_format_cast = lambda tensor, *args, **kwargs: tensor
    torch.npu = npu = torch_npu.npu
    npu.Stream = torch.Stream
    npu.is_available.return_value = False
    npu.current_device.return_value = 0
    npu.get_soc_version.return_value = ATLAS_A2
    npu.max_memory_allocated.return_value = 0
    npu.mem_get_info.return_value = (1 << 30, 1 << 31)
    torch.Tensor.npu = lambda tensor: tensor
    torch.distributed.is_hccl_available = lambda: False


def run_workers_on_cpu():
    """After vLLM's plugins have loaded."""
    from vllm.model_executor.models import registry
    from vllm.triton_utils import triton
    from vllm_ascend.patch.worker import patch_distributed
    from vllm_ascend.platform import NPUPlatform
    from vllm_ascend.worker import worker

    def init_device(self):
        OnCpu().__enter__()
        self._init_worker_distributed_environment()
        return torch.device("cpu")

    init_distributed = worker.init_distributed_environment
    worker.init_distributed_environment = lambda *args: init_distributed(*args[:-1], "gloo")
    worker.NPUWorker._init_device = init_device
    worker.NPUWorker.determine_available_memory = lambda self: CACHE_BYTES
    worker.NPUWorker.compile_or_warm_up_model = lambda self: worker.CompilationTimes(0, 0)
    patch_distributed.create_hccl_pg_options = lambda name: None
    NPUPlatform.device_type = "cpu"
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    triton.next_power_of_2 = lambda number: 1 << (number - 1).bit_length()
    for name in DEVICE_CALLS:
        setattr(torch.accelerator, name, lambda *args, **kwargs: 0)
