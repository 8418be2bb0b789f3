"""The few streams that eeplan keeps on each accelerator, and the hand-over of work to one of them."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

Purpose = Literal["connect", "background", "kv", "capture"]


@functools.cache
def side_stream(device: torch.device, purpose: Purpose) -> Any:
    """torch deals out 32 streams in turn, so whoever keeps asking for new ones soon gets the model's.

    There is such a pool for each priority. HCCL's communicators draw on the normal one, and ours of NCCL on the other.
    """
    return torch.get_device_module(device).Stream(device, priority=-1 if device.type == "npu" else 0)


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def background(device: torch.device) -> AbstractContextManager[None]:
    """A block, for any thread, whose work runs beside the serving stream's.

    That work starts after all that the caller of this function has queued so far, and has ended when the block does.
    On the serving stream, its collectives would queue among the steps' in another order on each rank, and deadlock.
    """
    if device.type == "cpu":
        return nullcontext()
    return _in_background(device, current_stream(device).record_event())


@contextmanager
def _in_background(device: torch.device, queued: Any) -> Iterator[None]:
    api = torch.get_device_module(device)
    stream = side_stream(device, "background")
    stream.wait_event(queued)
    with api.device(device.index), api.stream(stream):
        yield
    stream.synchronize()


def take_over(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Keep the allocator from reusing another stream's tensors, once freed, while this stream still needs them."""
    if device.type != "cpu":
        for tensor in tensors:
            tensor.record_stream(current_stream(device))
