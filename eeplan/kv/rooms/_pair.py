"""Whether two servers can work together, which of their ranks talk, and the transfer of one chunk."""

import functools
import hashlib
import json
from collections.abc import Mapping

import attrs
import numpy as np

from eeplan._values import Ints
from eeplan.errors import PlanError
from eeplan.kv._routes import Routes, plan_routes
from eeplan.kv._transfer import Transfer
from eeplan.kv.rooms._messages import Chunk, Open
from eeplan.layout import Layout
from eeplan.model import Model

VERSION = 1  # of the messages, and of what both sides work out from them

_ANY_TOKEN = range(1)  # Without context parallelism, every token takes the same way.


@attrs.frozen(kw_only=True)
class Instance:
    """One data-parallel rank of a server. `terms` is all that its peers must share with it, by name."""

    model: Model
    layout: Layout
    terms: Mapping[str, str] = attrs.field(hash=False)

    @functools.cached_property
    def description(self) -> str:
        """For its peers."""
        sizes = {"tp": self.layout.tp, "page_size": self.layout.block_size}
        stages = [len(layers) for layers in self.layout.stages(self.model)]
        return json.dumps({"version": VERSION, **sizes, "stages": stages, "terms": dict(self.terms)})

    @property
    def model_id(self) -> str:
        """For the exchange, which so proves that the rank it has reached shares the terms too."""
        return hashlib.sha256(json.dumps(dict(self.terms), sort_keys=True).encode()).hexdigest()[:16]


def _read(description: str) -> tuple[Layout, dict[str, str]]:
    try:
        fields = json.loads(description)
        if fields["version"] != VERSION:
            raise PlanError(f"format {fields['version']} met format {VERSION}", "run one eeplan release on both sides")
        stages = fields["stages"]
        layout = Layout(
            tp=fields["tp"], pp=len(stages), layer_split=stages, block_size=fields["page_size"], convention="sglang"
        )
        return layout, dict(fields["terms"])
    except (json.JSONDecodeError, RecursionError, LookupError, TypeError) as error:
        raise PlanError(f"the peer's description is not one of eeplan's ({error!r})") from None


@functools.lru_cache(maxsize=256)
def plan_pair(model: Model, prefill: str, decode: str) -> "Pair":
    """The pair of two instances, from their descriptions. Refuses those that differ in a term."""
    prefill_layout, prefill_terms = _read(prefill)
    decode_layout, decode_terms = _read(decode)
    for name in prefill_terms | decode_terms:
        if prefill_terms.get(name) != decode_terms.get(name):
            raise PlanError(
                f"the two servers differ in their {name}: prefill has {prefill_terms.get(name)} and decode has "
                f"{decode_terms.get(name)}",
                "start both with the same",
            )
    return Pair(plan_routes(model, prefill_layout, decode_layout))


@attrs.frozen
class Pair:
    routes: Routes

    def sources(self, rank: int, room: int) -> frozenset[int]:
        """The prefill ranks from which decode `rank` gets its cache."""
        return frozenset(self.routes.senders_to(rank, _ANY_TOKEN, request_key=str(room)))

    def readers(self, rank: int, room: int) -> frozenset[int]:
        """The decode ranks that get some of their cache from prefill `rank`."""
        return frozenset(self.routes.receivers_of(rank, _ANY_TOKEN, request_key=str(room)))

    def aux_source(self, rank: int) -> int:
        """A rank of the stage that samples. The first rank alone has all of the row, and serves decode's first."""
        prefill = self.routes.prefill
        decode = self.routes.decode
        return (prefill.pp - 1) * prefill.tp + rank % decode.tp * prefill.tp // decode.tp

    def contacts(self, rank: int, room: int) -> frozenset[int]:
        """The prefill ranks on which decode `rank` opens a room. A replica that nobody reads must hear of it too."""
        in_its_care = range(rank, self.routes.prefill.ranks, self.routes.decode.ranks)
        unread = {other for other in in_its_care if not self.readers(other, room)}
        return self.sources(rank, room) | unread | {self.aux_source(rank)}

    def openers(self, rank: int, room: int) -> frozenset[int]:
        """The decode ranks that have prefill `rank` among their contacts."""
        decode_ranks = self.routes.decode.ranks
        readers = self.readers(rank, room) or frozenset({rank % decode_ranks})
        return readers | {other for other in range(decode_ranks) if self.aux_source(other) == rank}

    def prefill_stage(self, rank: int) -> int:
        return rank // self.routes.prefill.tp

    def decode_stage(self, rank: int) -> int:
        return rank // self.routes.decode.tp

    def transfer(self, rank: int, chunk: Chunk, opened: Open) -> tuple[str, Transfer]:
        """The name and the transfer that take prefill `rank`'s chunk to the stage that has `opened`.

        Each pipeline stage allocates its own pages, so each pair of stages has its own transfer.
        """
        routes = self.routes
        source = self.prefill_stage(rank)
        target = self.decode_stage(opened.rank)
        layers = set(routes.prefill.stages(routes.model)[source]) & set(routes.decode.stages(routes.model)[target])
        stop = chunk.stop
        if page_size(routes.prefill) == page_size(routes.decode):
            # A ragged end would be a copy of its own. The rest of the last page is this request's on both sides.
            stop += -stop % page_size(routes.decode)
        transfer = routes.bind(
            range(chunk.start, stop),
            _table(chunk.pages, chunk.start // page_size(routes.prefill)),
            _table(opened.pages, opened.start // page_size(routes.decode)),
            request_key=str(opened.room),
            layers=sorted(layers),
        )
        return f"room {opened.room} ({opened.ticket}), stage {source} to {target}, from token {chunk.start}", transfer


def page_size(layout: Layout) -> int:
    assert isinstance(layout.block_size, int), "a server has one page size"
    return layout.block_size


def _table(pages: bytes, first: int) -> Ints:
    """A table starts at the request's first page, though the entries before `first` are never read."""
    return np.concatenate([np.zeros(first, np.int64), np.frombuffer(pages, np.int32)])
