"""A strict stand-in for `torch_npu` over CPU tensors and gloo. Install it only in a process of its own.

A graph replays the very operations and tensors that it captured, and refuses if their memory or their
communicator is gone. Every call is logged, so that it can be checked against the published wheel.
"""

import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICES = 8
calls = set()  # (name, positional arguments, keywords)
communicators = {}
_names_used = set()
_thread = threading.local()


def _logged(name, function):
    def call(*args, **kwargs):
        calls.add((name, len(args), tuple(kwargs)))
        return function(*args, **kwargs)

    return call


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    class Options:
        def __setattr__(self, name, value):
            calls.add((f"Options.{name}", 0, ()))
            super().__setattr__(name, value)

    def __init__(self, *args):
        calls.add(("ProcessGroupHCCL", len(args), ()))
        store, rank, size, options = args
        super().__init__(store, rank, size, options._timeout)
        self.comm_name, self.device = f"group_name_{options.group_id}", _current_device()
        if len(options.global_ranks_in_group) != size:
            raise RuntimeError("a group without global ranks replaces the default group")
        if self.comm_name in _names_used or len(self.comm_name) >= 128:
            raise RuntimeError(f"communicator name {self.comm_name} is taken or too long")
        _names_used.add(self.comm_name)
        self.probed = False
        communicators[self.comm_name] = self

    def _check(self):
        if self.comm_name not in communicators or _current_device() != self.device:
            raise RuntimeError("the group is destroyed, or belongs to another device")

    def get_hccl_comm_name(self, rank, init_comm=True):
        calls.add(("get_hccl_comm_name", 1, ("init_comm",)))
        self._check()
        if init_comm:
            raise RuntimeError("this call would wait for the peers, and keep the GIL meanwhile")
        return self.comm_name if self.probed else ""

    def shutdown(self):
        self._check()
        del communicators[self.comm_name]


def mc2_all_reduce(tensor, name):
    """Like MC2's kernels, it knows its communicator only by name."""
    if name not in communicators:
        raise RuntimeError(f"communicator {name} is destroyed")
    if graph := getattr(_thread, "capturing", None):
        graph.operations.append((mc2_all_reduce, (tensor, name), {}, None))
    else:
        communicators[name].allreduce([tensor]).wait()


class NPUGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        self.operations.append((function, args, kwargs or {}, output))
        return output

    def replay(self):
        calls.add(("NPUGraph.replay", 0, ()))
        for function, args, kwargs, output in self.operations:
            if any(torch.is_tensor(a) and not a.untyped_storage().nbytes() for a in tree_leaves(args)):
                raise RuntimeError("stale graph: its memory was released")
            result = function(*args, **kwargs)
            if output is not None:
                output.copy_(result)


@contextmanager
def _graph(graph, **options):
    _thread.capturing = graph
    try:
        with graph:
            yield
    finally:
        _thread.capturing = None


def _current_device():
    return getattr(_thread, "device", 0)  # As on hardware, a new thread starts on device 0.


def _set_device(index):
    _thread.device = index


@contextmanager
def _device(index):
    before = _current_device()
    _set_device(index)
    try:
        yield
    finally:
        _set_device(before)


NPU = {
    "is_available": lambda: True,
    "device_count": lambda: DEVICES,
    "current_device": _current_device,
    "set_device": _set_device,
    "device": _device,
    "synchronize": lambda index: None,
    "empty_cache": lambda: None,
    "mem_get_info": lambda index: (2**30 - 2**20 * len(communicators), 2**30),
    "Stream": object,
    "stream": nullcontext,
    "graph_pool_handle": object,
    "NPUGraph": NPUGraph,
    "graph": _graph,
}


def _probe(tensor, group):
    """The collective that builds a communicator."""
    backend = communicators[f"group_name_{group.group_name}"]
    backend.allreduce([tensor]).wait()
    backend.probed = True


def install():
    backends = sys.modules["eeexec.devices._backends"]  # No tensor can lie on this device, so its probe is the CPU's.
    backends.torch = SimpleNamespace(**vars(torch) | {"zeros": lambda size, device: torch.zeros(size)})
    backends.dist = SimpleNamespace(ProcessGroup=dist.ProcessGroup, all_reduce=_probe)
    torch.utils.rename_privateuse1_backend("npu")
    npu = SimpleNamespace(**{name: _logged(name, function) for name, function in NPU.items()})
    c10d = SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL)
    sys.modules["torch_npu"] = SimpleNamespace(npu=npu, _C=SimpleNamespace(_distributed_c10d=c10d))
    return npu
