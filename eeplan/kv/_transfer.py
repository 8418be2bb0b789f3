"""A transfer: routes bound to the tokens and block tables of one request or chunk."""

from typing import TYPE_CHECKING

import attrs

from eeplan._values import Ints, whole
from eeplan.errors import PlanError
from eeplan.kv._flow import Flow, GroupEdge
from eeplan.kv._leg import Leg
from eeplan.kv._runs import DST, LENGTH, SRC, common
from eeplan.kv._tables import Blocks, unrolled
from eeplan.layout import Share
from eeplan.views import Drawn, Record, format_bytes, format_ranges
from eeplan.views._shown import picture_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from eeplan.kv._routes import Routes


@attrs.frozen(repr=False)
class Transfer(Drawn):
    """Made by `Routes.bind`. Legs are computed for the rank that asks, and both ends get equal ones."""

    routes: "Routes"
    _flow: Flow
    _tables: tuple[tuple[Blocks, Blocks], ...]

    @property
    def tokens(self) -> range:
        return self._flow.tokens

    @property
    def request(self) -> range:
        return self._flow.request

    @property
    def request_key(self) -> int:
        return self._flow.key

    @property
    def layers(self) -> tuple[int, ...] | None:
        """The layers that were asked for, or None for all."""
        return None if self._flow.layers is None else tuple(sorted(self._flow.layers))

    @property
    def total_bytes(self) -> int:
        """The bytes that all decode ranks receive together."""
        return self._flow.total_bytes()

    def sends(self, rank: int) -> tuple[Leg, ...]:
        """The legs that leave prefill `rank`, by cache group and then by receiver."""
        return self._legs(self._flow.out_of(rank))

    def receives(self, rank: int) -> tuple[Leg, ...]:
        """The legs that reach decode `rank`, by cache group. With none, the rank is done at once."""
        return self._legs(self._flow.into(rank))

    def senders_to(self, rank: int) -> dict[int, int]:
        """The prefill ranks that decode `rank` waits for in this transfer, and the bytes due from each."""
        return self._flow.senders_to(rank)

    def receivers_of(self, rank: int) -> dict[int, int]:
        """The decode ranks that prefill `rank` serves in this transfer, and their bytes."""
        return self._flow.receivers_of(rank)

    def legs_of(self, token: int) -> tuple[Leg, ...]:
        """Where one token goes: all ranks' legs, each cut down to the one slot that holds it.

        A cache group has none if that slot does not move in this transfer, as outside a window.
        """
        if whole("token", token) not in self.tokens:
            cure = f"use {self.tokens[0]} to {self.tokens[-1]}" if self.tokens else "leave it out"
            raise PlanError(f"token={token} is not among this transfer's tokens={self.tokens}", cure, field="token")
        narrowed = attrs.evolve(self, flow=self._flow.of_token(int(token)))
        return tuple(leg for rank in self._flow.every_sender() for leg in narrowed.sends(rank))

    def _legs(self, edges: list[GroupEdge]) -> tuple[Leg, ...]:
        legs = []
        known: dict[tuple[int, Share, Share], tuple[Ints, Ints, Ints]] = {}  # Equal runs share their arrays.
        for number, edge in edges:
            wiring, positions = self._flow.groups[number]
            src_share = edge.src_share
            dst_share = edge.dst_share
            group = wiring.group
            key = number, src_share, dst_share
            if (arrays := known.get(key)) is None:
                src_table, dst_table = self._tables[number]
                if group.kind == "ring" and positions:
                    src_table = unrolled(src_table, src_share, positions)
                    dst_table = unrolled(dst_table, dst_share, positions)
                if (runs := common(src_share, dst_share, positions, src_table, dst_table)) is None:
                    continue
                arrays = runs[SRC], runs[DST], runs[LENGTH]
            src = edge.source(self._flow.key)
            leg = Leg(src, edge.dst, group.name, edge.layers, edge.heads, group.cell_bytes, *arrays)
            known[key] = leg.src_slots, leg.dst_slots, leg.lengths
            legs.append(leg)
        return tuple(legs)

    def records(self) -> list[Record]:
        """Who sends what to whom: a row for each leg."""
        return [
            {
                "src": rank,
                "dst": edge.dst,
                "group": group,
                "layers": format_ranges(edge.layers),
                "heads": format_ranges(edge.heads),
                "tokens": tokens,
                "bytes": size,
            }
            for rank in self._flow.every_sender()
            for group, edge, tokens, size in self._flow.sizes(self._flow.out_of(rank))
        ]

    def figure(self, token: int | None = None) -> "Figure":
        """Who holds what, who sends how much to whom, and where `token` (by default the last) goes."""
        return picture_of(self, token)

    def _summary(self) -> str:
        return f"tokens {format_ranges(self.tokens)}, {format_bytes(self.total_bytes)}"

    def _headline(self) -> str:
        return f"{self.routes._headline()}\n{self._summary()}"

    def __repr__(self) -> str:
        return f"<Transfer of {self.routes._headline()}, {self._summary()}>"
