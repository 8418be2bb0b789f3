"""The device protocol, and its CPU, CUDA and NPU back ends."""

import ctypes
import importlib
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from eeexec._threads import in_thread
from eeexec.devices._streams import side_stream
from eeexec.devices._work import finish
from eeexec.errors import ExecError
from eeplan import PlanError
from eeplan._values import instance, one_of

Call = Callable[[], torch.Tensor]

# Either library's watchdog ends a process whose peer has died, so our groups have none, and we keep the deadlines.
_NO_NCCL_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
_HCCL_WATCHDOG_STOPPED = 2
_HCCL_FLUSH_SECONDS = 1.0
_NPU_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW, whose bytes lie as the strides say
_environment_lock = threading.Lock()


class Backend(Protocol):
    """All that differs between devices. `connect` and `disconnect` may be called from any thread."""

    def connect(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        """A group with its communicator built. `name` is the same on its ranks and is never used twice."""

    def connect_pair(self, store: dist.Store, name: str, rank: int, timeout: float) -> dist.ProcessGroup:
        """A group of two, for sends alone. Its first send builds a small communicator, and it never has another."""

    def disconnect(self, group: dist.ProcessGroup) -> None:
        """Free a group's communicator."""

    def communicator_name(self, group: dist.ProcessGroup) -> str:
        """The name by which fused kernels, such as MC2's, find a group's communicator."""

    def capture(self, calls: Sequence[Call]) -> list[Call]:
        """For each call, a function that replays it. They share memory, so replay one at a time."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def empty_cache(self) -> None:
        """Hand back to the system what the allocator holds but nothing uses."""

    def used_bytes(self) -> int:
        """The memory in use: an accelerator's by all processes, the CPU's by this one."""


def _wrap(store: dist.Store, name: str, backend: Any, kind: Any, device: str) -> dist.ProcessGroup:
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, backend)
    group._set_group_name(name)  # type: ignore[arg-type]
    return group


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """For settings that a group's constructor reads from the environment alone. Other groups keep the user's."""
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


class _Cpu:
    """gloo, and eager replay."""

    def connect(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        return _wrap(store, name, backend, dist.ProcessGroup.BackendType.GLOO, "cpu")

    def connect_pair(self, store: dist.Store, name: str, rank: int, timeout: float) -> dist.ProcessGroup:
        return self.connect(store, name, rank, 2, timeout)

    def disconnect(self, group: dist.ProcessGroup) -> None:
        group.shutdown()  # The sockets close with the last reference.

    def communicator_name(self, group: dist.ProcessGroup) -> str:
        return group.group_name

    def capture(self, calls: Sequence[Call]) -> list[Call]:
        return list(calls)

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
            trim(ctypes.c_size_t(0))  # glibc keeps freed blocks of up to 32 MiB

    def used_bytes(self) -> int:
        statm = Path("/proc/self/statm")  # Linux only; its second figure is the resident pages
        return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0


class _Accelerator:
    """What `torch.cuda` and `torch_npu.npu` spell alike."""

    def __init__(self, kind: str, api: Any, graph: Callable[[], Any], index: int | None) -> None:
        count = api.device_count() if api.is_available() else 0
        if (index or 0) >= count:
            spelled = kind if index is None else f"{kind}:{index}"
            raise PlanError(
                f"device={spelled!r} is not among this host's {count} {kind} devices",
                "'cpu' always works",
                field="device",
            )
        self._api = api
        self._graph = graph
        self._index: int = api.current_device() if index is None else index
        self.device = torch.device(kind, self._index)

    def _new_group(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        """A group with no communicator yet."""
        raise NotImplementedError

    def disconnect(self, group: dist.ProcessGroup) -> None:
        raise NotImplementedError

    def connect(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        """The first collective builds the communicator, and lets other threads run while it waits for the peers.

        NCCL's eager connect makes sends to different peers queue behind each other, and asking HCCL for the
        communicator's name keeps the GIL.
        """
        deadline = time.monotonic() + timeout
        group = self._new_group(store, name, rank, size, timeout)
        try:
            with self._api.stream(side_stream(self.device, "connect")):
                probe = torch.zeros(1, device=self.device)
                finish(dist.all_reduce(probe, group=group, async_op=True), self.device, deadline)
        except BaseException:
            self.disconnect(group)
            raise
        return group

    def connect_pair(self, store: dist.Store, name: str, rank: int, timeout: float) -> dist.ProcessGroup:
        return self._new_group(store, name, rank, 2, timeout)

    def capture(self, calls: Sequence[Call]) -> list[Call]:
        def replay(graph: Any, output: torch.Tensor) -> torch.Tensor:
            graph.replay()
            return output

        replays: list[Call] = []
        with self._api.device(self._index):
            pool = self._api.graph_pool_handle()
            stream = side_stream(self.device, "capture")
            for call in calls:
                self.synchronize()
                with self._api.stream(stream):
                    call()  # What a first call sets up lazily cannot be captured.
                graph = self._graph()
                # "thread_local" lets other threads, such as a group's watchdog, use the device meanwhile.
                with self._api.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    output = call()
                replays.append(partial(replay, graph, output))
        return replays

    def synchronize(self) -> None:
        self._api.synchronize(self._index)

    def empty_cache(self) -> None:
        self._api.empty_cache()

    def used_bytes(self) -> int:
        free, total = self._api.mem_get_info(self._index)
        return int(total - free)


class _Cuda(_Accelerator):
    """NCCL and CUDA graphs."""

    def __init__(self, index: int | None) -> None:
        super().__init__("cuda", torch.cuda, torch.cuda.CUDAGraph, index)

    def _new_group(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        self._api.set_device(self._index)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        options.group_name = name  # type: ignore[assignment]
        options.is_high_priority_stream = True  # Each communicator takes a stream. In this pool, none is the model's.
        with _environment(_NO_NCCL_WATCHDOG):
            backend = dist.ProcessGroupNCCL(store, rank, size, options)
        return _wrap(store, name, backend, dist.ProcessGroup.BackendType.NCCL, "cuda")

    def disconnect(self, group: dist.ProcessGroup) -> None:
        self._api.set_device(self._index)
        group.abort()  # shutdown() would wait for kernels that a dead peer never lets finish.

    def communicator_name(self, group: dist.ProcessGroup) -> str:
        return group.group_name


class _Npu(_Accelerator):
    """HCCL and ACL graphs."""

    def __init__(self, index: int | None) -> None:
        try:
            self._torch_npu = importlib.import_module("torch_npu")
        except ImportError as error:
            raise ExecError(f"device 'npu' needs torch_npu ({error}); install torch-npu and CANN") from error
        super().__init__("npu", self._torch_npu.npu, self._torch_npu.npu.NPUGraph, index)

    def _new_group(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> dist.ProcessGroup:
        self._api.set_device(self._index)
        hccl = self._torch_npu._C._distributed_c10d.ProcessGroupHCCL
        options = hccl.Options()
        options._timeout = timedelta(seconds=timeout)
        options.group_id = name  # HCCL names the communicator after it.
        options.global_ranks_in_group = list(range(size))  # With none, it would replace the default group.
        backend = hccl(store, rank, size, options)
        backend.set_watchdog_status(_HCCL_WATCHDOG_STOPPED)  # Its variables are read once, for the whole process.
        return _wrap(store, name, backend, dist.ProcessGroup.BackendType.CUSTOM, "npu")

    def disconnect(self, group: dist.ProcessGroup) -> None:
        """`shutdown` waits half an hour for a dead peer's kernels. Aborting keeps the GIL, so it comes second."""
        hccl = _hccl(group)

        def shut_down() -> None:
            self._api.set_device(self._index)
            hccl.shutdown()

        outcome = in_thread(shut_down, "eeplan-group")
        wait([outcome], _HCCL_FLUSH_SECONDS)
        if not outcome.done() or outcome.exception():
            self._api.set_device(self._index)
            hccl.abort_hccl_comm("eeplan has given up on a peer")

    def communicator_name(self, group: dist.ProcessGroup) -> str:
        with self._api.device(self._index):
            return str(_hccl(group).get_hccl_comm_name(group.rank(), init_comm=False))


def _hccl(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("npu"))


def check_plain_bytes(name: str, tensor: torch.Tensor, *, field: str) -> None:
    """Refuse an NPU's tiled formats, such as FRACTAL_NZ, of which a view as bytes is not the tensor."""
    if tensor.device.type != "npu":
        return
    npu_format = int(importlib.import_module("torch_npu").get_npu_format(tensor))
    if npu_format not in _NPU_PLAIN_FORMATS:
        raise PlanError(
            f"{name} has the tiled NPU format {npu_format}, so it cannot move as bytes",
            "keep it as ND, with torch_npu.npu_format_cast(tensor, 2)",
            field=field,
        )


def device_of(backend: Backend) -> torch.device:
    """Its device as every thread can name it: an accelerator has its index."""
    return backend.device if isinstance(backend, _Accelerator) else torch.device("cpu")


def get(device: str) -> Backend:
    """The back end for "cpu", "cuda" or "npu". Without an index ("cuda:1"), this thread's current one."""
    spelled = re.fullmatch(r"(?P<kind>\w+):(?P<index>[0-9]{1,4})", instance("device", device, str))
    kind = spelled["kind"] if spelled else device
    index = int(spelled["index"]) if spelled else None
    if one_of("device", kind, ("cpu", "cuda", "npu")) == "cpu":
        return _Cpu()
    return _Cuda(index) if kind == "cuda" else _Npu(index)
