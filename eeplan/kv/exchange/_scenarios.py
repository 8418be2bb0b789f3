"""The small cases that the search explores. Each has real layouts, transfers and memories.

The model has one head and one layer for each prefill rank. A block holds one token, and a slot one cell, so a job
takes a step for each token, or in place for two. Every use of a name has blocks of its own.
"""

from typing import NamedTuple

from eeplan.kv._holding import Holding
from eeplan.kv._memory import Memory
from eeplan.kv._routes import plan_routes
from eeplan.kv._transfer import Transfer
from eeplan.kv.exchange._settings import Settings
from eeplan.kv.exchange._terms import Profile
from eeplan.layout import Layout
from eeplan.model import CacheGroup, Model, Part

CELL_BYTES = 64
TIMEOUT = 60.0
_BLOCKS = 16


class Copy(NamedTuple):
    min_piece: int | None
    push: bool


_STAGED = 2**30
_COPIES = {
    "two-sided": Copy(None, push=True),
    "write": Copy(_STAGED, push=True),
    "write-in-place": Copy(0, push=True),
    "read": Copy(_STAGED, push=False),
    "read-in-place": Copy(0, push=False),
}
COPIES = tuple(_COPIES)


class PlannedCall(NamedTuple):
    """A rank's caller posts `tokens` of a request of `length`, once its earlier calls with this name have ended."""

    name: str
    first_block: int
    length: int = 1
    tokens: range | None = None
    layer: int | None = None  # only this one, and so only that prefill rank
    held: bool = False
    lease: float | None = None
    keep: bool = False
    in_vain: bool = False  # The other side never posts it.

    @property
    def chunk(self) -> range:
        return range(self.length) if self.tokens is None else self.tokens


class Scenario(NamedTuple):
    about: str
    senders: tuple[tuple[PlannedCall, ...], ...]  # the calls of each pipeline stage
    receivers: tuple[tuple[PlannedCall, ...], ...]  # the calls of each decode rank
    one_instance: bool = False  # Decode's ranks are replicas that read every request, not instances of their own.
    slots: int = 2
    keep_peers: int = 4

    @property
    def model(self) -> Model:
        layers = len(self.senders)
        return Model(
            layers, [CacheGroup("kv", range(layers), 1, [Part(name, CELL_BYTES // 4) for name in ("key", "value")])]
        )

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        replicas = len(self.receivers) if self.one_instance else 1
        return Layout(pp=len(self.senders), block_size=1), Layout(tp=replicas, block_size=1)

    def transfer(self, call: PlannedCall) -> Transfer:
        blocks = range(call.first_block, call.first_block + call.length)
        layers = None if call.layer is None else [call.layer]
        routes = plan_routes(self.model, *self.layouts)
        return routes.bind(call.chunk, blocks, blocks, request=range(call.length), layers=layers)

    def end(self, copy: str, *, sending: bool, number: int) -> tuple[Settings, Profile]:
        prefill, decode = self.layouts
        layout = prefill if sending else decode
        rank = number if sending or self.one_instance else 0
        profile = Profile(
            transport=copy,
            model_id="",
            holding=Holding(self.model, layout, rank, Memory.dense(self.model, layout, rank, _BLOCKS)),
            slot_bytes=CELL_BYTES,
            min_piece=_COPIES[copy].min_piece,
            push=_COPIES[copy].push,
        )
        return Settings(TIMEOUT, 10 * TIMEOUT, self.keep_peers, self.slots), profile


def _scenarios() -> dict[str, Scenario]:
    long = PlannedCall("a", 0, length=3)
    one = PlannedCall("a", 0)
    other = PlannedCall("b", 4)
    again = PlannedCall("a", 4)
    hold = PlannedCall("a", 0, length=2, held=True, lease=5.0)
    first_half = hold._replace(tokens=range(1))
    second_half = hold._replace(tokens=range(1, 2))
    from_first = one._replace(layer=0)
    from_second = other._replace(layer=1)
    return {
        "packs": Scenario("a request of several packs, two in flight", ((long,),), ((long,),)),
        "sizes": Scenario(
            "a large and a small request share a link and a slot", ((long, other),), ((long, other),), slots=1
        ),
        "names": Scenario(
            "one of two ranks uses a name again before the other has used it once",
            ((one,),),
            ((one, again._replace(in_vain=True)), (one,)),
            one_instance=True,
        ),
        "reuse": Scenario("both ends use a name twice", ((one, again),), ((one, again),)),
        "chunks": Scenario(
            "a leased hold is fetched in halves, the first of them twice",
            ((hold,),),
            ((first_half, first_half, second_half),),
        ),
        "samples": Scenario(
            "a leased hold is read and kept, then read to its end",
            ((hold,),),
            ((hold._replace(keep=True), hold),),
        ),
        "fan-out": Scenario(
            "two decode instances share a sender's one slot", ((one, other),), ((one,), (other,)), slots=1
        ),
        "fan-in": Scenario(
            "two senders share a receiver's one slot",
            ((from_first,), (from_second,)),
            ((from_first, from_second),),
            slots=1,
        ),
        "eviction": Scenario("a peer is evicted between requests", ((one, other),), ((one, other),), keep_peers=0),
    }


CASES = _scenarios()
SCENARIOS = tuple(CASES)
