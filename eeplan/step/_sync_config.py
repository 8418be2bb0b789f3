"""The settings that shape the DP sync, and how its rows travel."""

import attrs

from eeplan._values import MAX_RANKS, one_of, whole
from eeplan.errors import PlanError
from eeplan.step._fields import ConfigBase, derived, flag, number, text, word
from eeplan.step._row_format import ABSENT, FORMATS, RowFormat


@attrs.frozen
class Carrier:
    """How rows travel. `group` is "cpu" or "device" (the engine's ranks, by that library) or "world".

    `collective` is "all_gather", "gather_broadcast" (through rank 0) or "all_reduce" (of fixed slots).
    """

    group: str
    device: str
    collective: str


@attrs.frozen(kw_only=True)
class SyncConfig(ConfigBase):
    """One engine's DP sync, the same on all its ranks. `tp` and `cp` are those of attention."""

    dp: int = number(1, 1, MAX_RANKS)
    tp: int = number(1, 1, MAX_RANKS)
    cp: int = number(1, 1, MAX_RANKS)
    pp: int = number(1, 1, MAX_RANKS)  # each stage has a sync of its own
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

    # What a row holds. SGLang's ranks cannot read a row with `draft_veto` or `signal`.
    row_width: int = number(8, 8, 16)  # as SGLang 0.5.20 sends, 11 as 0.5.23 does, or 16 as 1.0.1 does
    draft_veto: bool = flag()  # one more integer, by which any rank can keep the drafter from running
    signal: bool = flag()  # one more integer, the last, which is the caller's

    def __attrs_post_init__(self) -> None:
        whole("dp * tp * cp", self.ranks, 1, MAX_RANKS)
        one_of("row_width", self.row_width, FORMATS)
        share_collectives = self.dp > 1 and not self.dwdp
        if self.draft_veto and self.skip and share_collectives:
            raise PlanError(
                f"draft_veto=True cannot work with skip=True: a veto would not reach the dp={self.dp} ranks, which "
                "would wait for each other in the drafter",
                "use skip=False",
                field="draft_veto",
            )
        ep = self.elastic_ep
        world = self.elastic_world
        if ep is None and world is None:
            return
        if ep != self.ranks:
            raise PlanError(
                f"elastic_ep={ep} is out of step with dp={self.dp}, tp={self.tp}, cp={self.cp}",
                f"use {self.ranks}, or change dp with it",
                field="elastic_ep",
            )
        if world is None or world < self.ranks:
            raise PlanError(
                f"elastic_world={world} cannot hold elastic_ep={ep}", f"use {ep} or more", field="elastic_world"
            )

    @derived
    def ranks(self) -> int:
        """How many ranks have a row."""
        return self.dp * self.tp * self.cp

    @derived
    def fields(self) -> tuple[str, ...]:
        """The names of a row's integers, in order."""
        ours = {"draft_veto": self.draft_veto, "signal": self.signal}
        return (*self._format.fields, *(name for name, wanted in ours.items() if wanted))

    @derived
    def width(self) -> int:
        """How many integers a rank sends."""
        return len(self.fields)

    @derived
    def carrier(self) -> Carrier | None:
        """How rows travel; None if the sync is skipped, as it is when there is one dp rank."""
        if self.dp == 1 or self.skip:
            return None
        if self.elastic_world is not None:
            return Carrier("world", self.device, "all_reduce")
        group = "device" if self.prefer_device and not self.offloaded else "cpu"
        device = self.device if group == "device" else "cpu"
        through_root = self._format.through_root and device == "cpu" and self.ranks > 2
        return Carrier(group, device, "gather_broadcast" if through_root else "all_gather")

    def _collective_in(self, size: int, *, has_live_flags: bool) -> str:
        """The collective that carries the rows in a group that counts `size` ranks."""
        assert self.carrier is not None
        expected = self.elastic_world or self.ranks
        if size == expected:
            return self.carrier.collective
        may_lose_ranks = has_live_flags and self._format.outlives_faults and self.elastic_world is None
        if size < expected and may_lose_ranks:
            return "all_gather"  # the slots of the ranks that it lost keep the absent row
        raise PlanError(
            f"group has {size} ranks and the config {expected}", "build both for the same ranks", field="group"
        )

    @derived
    def _format(self) -> RowFormat:
        return FORMATS[self.row_width]

    @derived
    def _absent_row(self) -> tuple[int, ...]:
        return tuple(ABSENT[name] for name in self.fields)

    @derived
    def _numbers_steps(self) -> bool:
        """Whether all ranks are sure to read the same rows, and so can give a step the same id."""
        return self.carrier is not None and self.elastic_world is None and self.pp == 1

    @derived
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
