"""CPU tensors that claim a device. Their operations become kernels on the calling thread's current stream."""

import threading
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.devices.simulator import streams

FRACTAL_NZ, ND = 29, 2  # torch_npu, `npu/_format.py`

_READ_BY_THE_HOST = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__", "__repr__"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_WRITES_NO_BYTES = {"set_", "requires_grad_"}
_storages = weakref.WeakSet()


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", None)


def _claim(storage, place):
    storage.place = place
    storage.streams = {streams.current_stream(place)}
    _storages.add(storage)


def _record_stream(tensor, stream):
    """torch, `Tensor.record_stream`: the allocator waits only for these streams before it reuses a freed tensor."""
    tensor.untyped_storage().streams.add(stream)


def used_bytes():
    return sum(storage.nbytes() for storage in list(_storages))


def npu_format(tensor):
    return getattr(tensor.untyped_storage(), "format", ND)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _new(result, inputs):
    """The tensors in `result` that are no views."""
    known = {tensor.untyped_storage()._cdata for tensor in inputs}
    return [tensor for tensor in _tensors(result) if tensor.untyped_storage()._cdata not in known]


def _check_memory(inputs):
    if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in inputs):
        raise RuntimeError("illegal address: the memory was released")


class _Simulation(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def _named(self, device):
        """The accelerator that `device` names. torch: without an index, it is the calling thread's current one."""
        if not isinstance(device, str | torch.device) or torch.device(device).type != self.kind:
            return None
        index = torch.device(device).index
        return torch.device(self.kind, streams.current_device() if index is None else index)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if function is torch.device or (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if name in ("to", "cpu"):
            return self._to(function, name, args, kwargs)
        if place := self._named(kwargs.get("device")):
            return _made_on(place, name, function(*args, **kwargs | {"device": "cpu"}))
        inputs = _tensors(args, kwargs)
        places = {place_of(tensor) for tensor in inputs if tensor.dim() or place_of(tensor)}
        if not any(places):
            return function(*args, **kwargs)
        if len(places) > 1 and name not in ("copy_", "__getitem__", "__setitem__"):
            raise RuntimeError(f"{name} expected all tensors on one device, but found {sorted(map(str, places))}")
        return _operate(next(filter(None, places)), name, function, args, kwargs, inputs)

    def _to(self, function, name, args, kwargs):
        source = args[0]
        devices = [value for value in (*args[1:], kwargs.get("device")) if isinstance(value, str | torch.device)]
        if name == "to" and not devices:  # It changes the type alone.
            here = place_of(source)
            return _operate(here, name, function, args, kwargs, [source]) if here else function(*args, **kwargs)
        there = self._named(devices[0]) if devices else None
        if there == place_of(source) and not kwargs.get("copy"):
            return source
        if place := there or place_of(source):  # torch, `Copy.cu`: a blocking copy synchronises the current stream.
            streams.current_stream(place).synchronize()
        copy = source.clone()
        if there:
            _claim(copy.untyped_storage(), there)
        return copy


def _made_on(place, name, tensor):
    _claim(tensor.untyped_storage(), place)
    stream = streams.current_stream(place)
    if name == "tensor":  # a blocking copy from the host
        stream.synchronize()
    elif not name.startswith("empty"):
        values = tensor.clone()
        _spoil(tensor)
        stream.launch(lambda: tensor.copy_(values))
    return tensor


def _spoil(tensor):
    """What a kernel has yet to write must not look right. Integers stay, as they may be indices."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)


def _operate(place, name, function, args, kwargs, inputs):
    stream = streams.current_stream(place)

    def run():
        _check_memory(inputs)
        return function(*args, **kwargs)

    if name in ("device", "is_cpu", "is_cuda"):
        return {"device": place, "is_cpu": False, "is_cuda": place.type == "cuda"}[name]
    if name == "numpy":
        raise TypeError(f"can't convert {place} device type tensor to numpy")
    if name in _READ_BY_THE_HOST:
        stream.synchronize()
        return run()
    if name in _WRITES_NO_BYTES:
        return function(*args, **kwargs)
    if "out" in kwargs or name in _WRITES or (name.endswith("_") and not name.endswith("__")):
        stream.launch(run)
        if name == "copy_" and not all(map(place_of, inputs)) and not kwargs.get("non_blocking"):
            stream.synchronize()
        return kwargs.get("out", args[0])
    if not all(tensor.untyped_storage().nbytes() or not tensor.numel() for tensor in inputs):
        raise RuntimeError(f"illegal address: {name} of memory that was released")
    result = function(*args, **kwargs)  # for the shapes alone
    outputs = _new(result, inputs)
    for output in outputs:
        _claim(output.untyped_storage(), place)
        _spoil(output)

    def compute():
        for output, values in zip(outputs, _new(run(), inputs), strict=True):
            output.copy_(values)

    if outputs and not name.startswith(("empty", "new_empty")):
        stream.launch(compute)
    return result


def install(kind):
    """A mode belongs to one thread, so every thread that starts from now on enters its own."""
    start, from_pointer = threading.Thread._bootstrap_inner, torch._C._construct_storage_from_data_pointer

    def start_simulated(thread):
        if isinstance(thread, streams.Hardware):
            return start(thread)
        with _Simulation(kind):
            return start(thread)

    def storage_at(address, device, size):
        storage = from_pointer(address, torch.device("cpu"), size)
        if device.type == kind:
            storage.place = device
        return storage

    threading.Thread._bootstrap_inner = start_simulated
    torch._C._construct_storage_from_data_pointer = storage_at
    torch.Tensor.record_stream = _record_stream
    _Simulation(kind).__enter__()
