"""The state of the forward pass in progress: its frozen plan, its mask and the little that changes."""

import asyncio
import threading
from contextvars import ContextVar, Token

import torch

from eeexec.errors import ExecError
from eeplan import PlanError
from eeplan._values import instance
from eeplan.step import ForwardPlan

_CURRENT: ContextVar["ForwardContext"] = ContextVar("eeexec.step.context")


class MaskBuffer:
    """A boolean tensor that masks are written into, so that captured graphs always find them at one address.

    Allocate it once: `MaskBuffer(torch.zeros(config.mask_size, dtype=torch.bool, device=...))`.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        if instance("tensor", tensor, torch.Tensor).dtype != torch.bool or tensor.ndim != 1:
            raise PlanError(
                f"tensor is {tensor.dtype} of shape {tuple(tensor.shape)}", "pass a 1-D torch.bool one", field="tensor"
            )
        self.tensor = tensor
        self.size = len(tensor)
        self._array = tensor.numpy() if tensor.is_cpu else None  # numpy writes faster
        self._views: dict[int, torch.Tensor] = {}
        self._lock = threading.Lock()
        self._holder: ForwardContext | None = None

    def write(self, plan: ForwardPlan) -> torch.Tensor:
        """Write the plan's mask and return it, as a view. A `ForwardContext` does so, and guards it too."""
        real = instance("plan", plan, ForwardPlan).real_tokens
        padded = plan.padded_tokens
        if padded > self.size:
            raise PlanError(
                f"padded_tokens={padded} overflows a buffer of {self.size}",
                "allocate config.mask_size",
                field="padded_tokens",
            )
        mask = self._first(padded)
        if self._array is not None:
            self._array[:real] = True
            self._array[real:padded] = False
            return mask
        if real < padded:
            mask.zero_()
        self._first(real).fill_(True)
        return mask

    def _first(self, rows: int) -> torch.Tensor:
        """A view of the first `rows` cells. It is kept, as making one costs more than filling it."""
        view = self._views.get(rows)
        if view is None:
            view = self.tensor[:rows]
            self._views[rows] = view
        return view


class ForwardContext:
    """`with ForwardContext(plan, buffer):` spans one pass; its layers find it with `current_context()`.

    Each thread and task has its own current context. A nested pass borrows the buffer and puts the outer
    mask back. A pass that finds another thread or task holding the buffer gets a mask of its own; if it runs
    a graph, which would read the wrong mask, it raises instead. A dense model needs no buffer.
    """

    __slots__ = (
        "_buffer",
        "_outer",
        "_runner",
        "_token",
        "capturing",
        "is_first_layer",
        "layer",
        "mc2_mask",
        "plan",
        "prefetch_down",
        "prefetch_gate_up",
    )

    def __init__(self, plan: ForwardPlan, buffer: MaskBuffer | None = None, *, layer: int | None = None) -> None:
        self.plan = instance("plan", plan, ForwardPlan)
        self.mc2_mask: torch.Tensor | None = None
        self.layer = layer
        self.is_first_layer = True
        self.capturing = False
        self.prefetch_gate_up = False
        self.prefetch_down = False
        self._buffer = None if plan.moe_comm is None else instance("buffer", buffer, MaskBuffer)
        self._token: Token[ForwardContext] | None = None

    def __enter__(self) -> "ForwardContext":
        if self._token is not None:
            raise ExecError("this ForwardContext is already entered; make one for each pass")
        if (buffer := self._buffer) is not None:
            loop = asyncio._get_running_loop()
            task = None if loop is None else asyncio.current_task(loop)
            self._runner: object = task or threading.get_ident()
            with buffer._lock:
                outer = buffer._holder
                self._outer = outer
                if outer is None or outer._runner == self._runner:
                    self.mc2_mask = buffer.write(self.plan)
                    buffer._holder = self
                elif self.plan.graph is None:
                    self.mc2_mask = torch.tensor(self.plan.mc2_mask, device=buffer.tensor.device)
                else:
                    raise ExecError(
                        "another thread or task holds the mask buffer that this graph reads; "
                        "give each its own MaskBuffer and graphs, or take turns"
                    )
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        buffer = self._buffer
        token = self._token
        self._token = None
        if buffer is not None and buffer._holder is self:
            if self._outer is not None:
                buffer.write(self._outer.plan)
            buffer._holder = self._outer
        if token is not None:
            _CURRENT.reset(token)


def current_context() -> ForwardContext:
    """The innermost pass of this thread or task."""
    context = _CURRENT.get(None)
    if context is None:
        raise ExecError("no forward pass is in progress here; run it inside `with ForwardContext(plan, buffer):`")
    return context
