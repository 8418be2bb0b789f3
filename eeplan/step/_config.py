"""The settings of an engine that shape its forward passes, and what follows from them alone."""

from typing import Any

import attrs

from eeplan._values import MAX_RANKS, ceil_div, instance, whole
from eeplan.errors import PlanError
from eeplan.step._devices import DEVICES, Device, as_device
from eeplan.step._fields import MAX_TOKENS, ConfigBase, derived, flag, number, text, texts, wholes
from eeplan.step._moe_comm import Choices, buffered_kernel, plan_choices


def round_up(tokens: int, multiple: int) -> int:
    return ceil_div(tokens, multiple) * multiple


def _graph_sizes(sizes: Any) -> tuple[int, ...]:
    return tuple(sorted({whole("graph_sizes", s, 1, MAX_TOKENS) for s in wholes("graph_sizes", sizes, 1)}))


def _check_top_k(experts: int, top_k: int) -> None:
    if experts and not 1 <= top_k <= experts:
        raise PlanError(f"top_k={top_k} does not fit experts={experts}", f"use 1 to {experts}", field="top_k")


@attrs.frozen(kw_only=True)
class Draft:
    """A speculative draft model; dense if it has no `experts`.

    `fuses` says that it can run beside the fused decode kernel, as a dense EAGLE or a w8a8_dynamic one can.
    `quantizations` has the format of each MoE layer's experts, such as "w4a8mxfp", or "none". Where they differ
    and the device's kernels tell them apart, each layer gets a collective of its own.
    """

    experts: int = number(0, 0, MAX_TOKENS)
    top_k: int = number(1, 0, MAX_TOKENS)
    fuses: bool = flag()
    quantizations: tuple[str, ...] = texts()

    def __attrs_post_init__(self) -> None:
        _check_top_k(self.experts, self.top_k)


@attrs.frozen(kw_only=True)
class Config(ConfigBase):
    """One engine, the same on all its ranks. After a resize, use `attrs.evolve(config, dp=...)`.

    The model is dense if it has no `experts`. `decode_tokens` is a request's tokens in a decode step.
    `graph_sizes` are the captured batch sizes. `prefill_mc2` sizes MC2 for prefill batches too, and
    `fixed_mc2_capacity` sizes it outright. `fused_mc2` is 0 (off), 1 (the kernel for any batch) or 2 (the
    kernel for w8a8_dynamic decode). `mega_moe` and `deepgemm` ask for the device's `Kernel` of that name. `lora`
    says that the engine serves LoRA adapters.
    """

    device: Device = attrs.field(default=DEVICES["cpu"], converter=as_device)
    tp: int = number(1, 1, MAX_RANKS)
    dp: int = number(1, 1, MAX_RANKS)
    pp: int = number(1, 1, MAX_RANKS)
    pcp: int = number(1, 1, MAX_RANKS)
    experts: int = number(0, 0, MAX_TOKENS)
    top_k: int = number(1, 0, MAX_TOKENS)
    expert_parallel: bool = flag(True)
    quantization: str | None = text(None)
    draft: Draft | None = None
    max_batched_tokens: int = number(8192, 1, MAX_TOKENS)
    max_requests: int = number(256, 1, MAX_TOKENS)
    decode_tokens: int = number(1, 1, MAX_TOKENS)
    graph_sizes: tuple[int, ...] = attrs.field(default=(), converter=_graph_sizes)
    prefill_mc2: bool = flag()
    fused_mc2: int = number(0, 0, 2)
    fixed_mc2_capacity: int | None = number(None, 0, MAX_TOKENS)
    flashcomm1: bool = flag()
    flashcomm2: bool = flag()
    mega_moe: bool = flag()
    deepgemm: bool = flag()
    lora: bool = flag()

    def __attrs_post_init__(self) -> None:
        _check_top_k(self.experts, self.top_k)
        whole("tp * dp * pp * pcp", self.tp * self.dp * self.pp * self.pcp, 1, MAX_RANKS)
        if self.draft is not None:
            instance("draft", self.draft, Draft)

    @property
    def ep(self) -> int:
        """How many ranks share one layer's experts."""
        return self.tp * self.dp * self.pcp if self.expert_parallel else 1

    @derived
    def max_tokens(self) -> int:
        """The most tokens that one rank runs in a step: a full batch, or the largest graph."""
        return max((self.max_batched_tokens, *self.graph_sizes))

    @property
    def mc2_capacity(self) -> int:
        """The most tokens that MC2's buffers take from one dp rank, on a device that has MC2."""
        if self.fixed_mc2_capacity is not None:
            return self.fixed_mc2_capacity
        if self.prefill_mc2 or buffered_kernel(self):
            wanted = self.max_batched_tokens
        elif self.graph_sizes:
            wanted = self.graph_sizes[-1]
        else:
            wanted = self.max_requests * self.decode_tokens
        return min(round_up(wanted, self.tp), self.device.mc2_tokens_per_rank * self.tp)

    @property
    def fused_capacity(self) -> int:
        """The same for the fused kernel's buffers. They are MC2's, unless MegaMoE has its own."""
        kernel = buffered_kernel(self)
        if kernel is None or kernel.tokens_per_rank is None:
            return self.mc2_capacity
        return min(round_up(self.max_batched_tokens, self.tp), kernel.tokens_per_rank * self.tp)

    @property
    def mask_size(self) -> int:
        """The length of a buffer that holds any step's mask; 0 if neither model has experts."""
        return round_up(self.max_tokens, self.tp) if self.experts or (self.draft and self.draft.experts) else 0

    @derived
    def _main(self) -> Choices:
        return plan_choices(self, self.experts, self.top_k, draft_quantization=None)

    @derived
    def _draft(self) -> Choices:
        """For the draft model as a whole. With mixed layers, that is as if it were not quantized."""
        if self.draft is None:
            raise PlanError(
                "draft=True, but the config has no draft model", "build it with draft=Draft(...)", field="draft"
            )
        kinds = set(self.draft.quantizations)
        common = kinds.pop() if len(kinds) == 1 else "none"
        return plan_choices(self, self.draft.experts, self.draft.top_k, draft_quantization=common)

    @derived
    def _draft_layers(self) -> tuple[Choices, ...]:
        """For each layer of a draft model that is routed layer by layer; otherwise empty."""
        draft = self.draft
        if draft is None or len(set(draft.quantizations)) < 2:
            return ()
        if not any(kernel.draft_quantizations for kernel in self.device.kernels):
            return ()
        return tuple(
            plan_choices(self, draft.experts, draft.top_k, draft_quantization=each) for each in draft.quantizations
        )
