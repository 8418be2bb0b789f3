"""The settings that shape the DP sync, and how its rows travel."""

from functools import cached_property

import attrs

from eeplan._values import MAX_RANKS, one_of, whole
from eeplan.errors import PlanError
from eeplan.step._fields import flag, number, text, word


@attrs.frozen
class Carrier:
    """How rows travel. `group` is "cpu" or "device" (the engine's ranks, by that library) or "world".

    `collective` is "all_gather", "gather_broadcast" (through rank 0) or "all_reduce" (of fixed slots).
    """

    group: str
    device: str
    collective: str


@attrs.frozen(kw_only=True)
class SyncConfig:
    """One engine's DP sync, the same on all its ranks. `tp` and `cp` are those of attention."""

    dp: int = number(1, 1, MAX_RANKS)
    tp: int = number(1, 1, MAX_RANKS)
    cp: int = number(1, 1, MAX_RANKS)
    skip: bool = flag()  # the deployment vouches that ranks need no sync
    dwdp: bool = flag()  # ranks fetch weights, not tokens, so with `skip` they need no idle batches

    # What the votes depend on.
    decode_graphs: bool = flag()
    prefill_graphs: str | None = word(None, "breakable", "full")
    two_batch_overlap: bool = flag()
    all_to_all: str | None = word(None, "normal", "low_latency")  # the MoE dispatcher's mode in a prefill
    speculative: bool = flag()
    recurrent: bool = flag()  # the model has state-space layers
    hisparse: bool = flag()
    context_parallel: bool = flag()  # prefill has a context-parallel strategy

    # What the carrier depends on.
    device: str = text("cpu")  # torch's name for the model's device type
    prefer_device: bool = flag()  # scheduling does not overlap the pass, or may wait for it
    offloaded: bool = flag()  # device memory is released
    elastic_ep: int | None = number(None, 1, MAX_RANKS)  # ranks that serve, once the world has grown
    elastic_world: int | None = number(None, 1, MAX_RANKS)  # ranks of that world, joining ones included
    row_width: int = number(8, 8, 11)  # as SGLang 0.5.20 sends, or 11 as 0.5.23 does
    signal: bool = flag()  # rows end in one more integer, of the caller's; SGLang's ranks cannot read them

    def __attrs_post_init__(self) -> None:
        whole("dp * tp * cp", self.ranks, 1, MAX_RANKS)
        one_of("row_width", self.row_width, (8, 11))
        ep, world = self.elastic_ep, self.elastic_world
        if ep is None and world is None:
            return
        if ep != self.ranks:
            raise PlanError(
                f"elastic_ep={ep} is out of step with dp={self.dp}, tp={self.tp}, cp={self.cp}; "
                f"use {self.ranks}, or change dp with it"
            )
        if world is None or world < self.ranks:
            raise PlanError(f"elastic_world={world} cannot hold elastic_ep={ep}; use {ep} or more")

    @cached_property
    def ranks(self) -> int:
        """How many ranks have a row."""
        return self.dp * self.tp * self.cp

    @cached_property
    def width(self) -> int:
        """How many integers a rank sends."""
        return self.row_width + self.signal

    @cached_property
    def carrier(self) -> Carrier | None:
        """How rows travel; None if the sync is skipped, as it is when there is one dp rank."""
        if self.dp == 1 or self.skip:
            return None
        if self.elastic_world is not None:
            return Carrier("world", self.device, "all_reduce")
        group, device = ("device", self.device) if self.prefer_device and not self.offloaded else ("cpu", "cpu")
        through_root = self.row_width == 11 and device == "cpu" and self.ranks > 2
        return Carrier(group, device, "gather_broadcast" if through_root else "all_gather")

    @cached_property
    def _decode_can_extend(self) -> bool:
        """Whether this engine can replay a decode batch as one-token extends."""
        return self.prefill_graphs == "breakable" and not (
            self.speculative
            or self.all_to_all
            or self.recurrent
            or self.hisparse
            or self.two_batch_overlap
            or self.context_parallel
        )
