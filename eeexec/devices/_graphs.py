"""One function, captured once for each bucket."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from eeexec.devices._backends import Call, get
from eeexec.errors import ExecError
from eeplan import PlanError
from eeplan._values import instance, one_of, whole


class Graphs:
    """Graphs of `forward(*tensors) -> tensor`, one for each bucket (a number of rows).

    `inputs(bucket)` makes the static tensors that a graph reads, each with `bucket` rows. On an accelerator,
    capturing calls `forward` on them, so ranks whose forward has collectives capture together.
    """

    def __init__(
        self,
        forward: Callable[..., torch.Tensor],
        inputs: Callable[[int], Sequence[torch.Tensor]],
        buckets: Iterable[int],
        *,
        device: str = "cpu",
    ) -> None:
        if not (callable(forward) and callable(inputs) and isinstance(buckets, Iterable)):
            raise PlanError("Graphs takes two functions, forward and inputs, then a collection of buckets")
        self.buckets = tuple(sorted({whole("buckets", bucket, 1) for bucket in buckets}))
        self._forward = forward
        self._inputs = inputs
        self._device = get(device)
        self._workspaces: dict[int, Sequence[torch.Tensor]] = {}
        self._replays: dict[int, Call] = {}

    @property
    def captured(self) -> bool:
        return len(self._workspaces) == len(self._replays) == len(self.buckets)

    @torch.inference_mode()
    def capture(self) -> None:
        """Replace all the graphs. If it fails, none is held."""
        self.drop()
        # Largest first, so that the smaller ones fit in its memory.
        workspaces = {bucket: self._inputs(bucket) for bucket in reversed(self.buckets)}
        for bucket, tensors in workspaces.items():
            if not (isinstance(tensors, Sequence) and all(_rows(t) == bucket for t in tensors)):
                raise PlanError(
                    f"inputs({bucket}) must return a tuple of tensors, each with {bucket} rows", field="inputs"
                )
        replays = self._device.capture([partial(self._forward, *tensors) for tensors in workspaces.values()])
        self._workspaces = workspaces
        self._replays = dict(zip(workspaces, replays, strict=True))

    @torch.inference_mode()
    def replay(self, bucket: int, *tensors: torch.Tensor) -> torch.Tensor:
        """Run a bucket's graph on `tensors`, padded with zeros, and give the rows that are not padding.

        The next replay, of any bucket, may overwrite the result.
        """
        if not self.captured:
            raise ExecError("the graphs are not captured; wake the worker, or call capture()")
        statics = self._workspaces[one_of("bucket", whole("bucket", bucket), self.buckets)]
        shapes = [tuple(instance("tensors", tensor, torch.Tensor).shape) for tensor in tensors]
        rows = min(_rows(tensors[0]), bucket) if tensors else bucket
        wanted = [(rows, *static.shape[1:]) for static in statics]
        if shapes != wanted:
            raise PlanError(
                f"tensors of shapes {shapes} do not fit bucket {bucket}", f"{wanted} would", field="tensors"
            )
        for static, tensor in zip(statics, tensors, strict=True):
            static[:rows].copy_(tensor)
            if rows < bucket:
                static[rows:].zero_()
        return self._replays[bucket]()[:rows]

    def drop_workspaces(self) -> None:
        """Let go of the static inputs, after which no graph replays."""
        self._workspaces = {}

    def drop(self) -> None:
        """Let go of the graphs, their memory and their static inputs."""
        self._workspaces = {}
        self._replays = {}


def _rows(tensor: object) -> int:
    return len(tensor) if isinstance(tensor, torch.Tensor) and tensor.dim() else 0
