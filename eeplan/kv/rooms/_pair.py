"""Whether two servers can work together, which of their ranks talk, and the transfer of one chunk."""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from eeplan._values import Ints, ceil_div
from eeplan.errors import PlanError
from eeplan.kv._routes import MAX_TOKENS, Routes, plan_routes
from eeplan.kv._tables import Table
from eeplan.kv._transfer import Transfer
from eeplan.kv.rooms._messages import Chunk, Open, States
from eeplan.layout import Layout
from eeplan.model import CacheGroup, Model

VERSION = 2  # of the messages, and of what both sides work out from them

PAGES = "pages"  # the name of a request's own table

_UNUSED = (range(MAX_TOKENS), range(MAX_TOKENS))  # the tables of a group that a transfer leaves out


class _Selection(NamedTuple):
    tokens: range
    tables: Mapping[str, tuple[Table, Table]]  # prefill's and decode's, for each group that moves


@attrs.frozen(kw_only=True)
class ServerInstance:
    """One data-parallel rank of a server. `terms` is all that its peers must share with it, by name.

    `tables` names the table of each group that does not use the request's own. No layer is in two groups. A window
    is a "full" group, since its table says how far back it reaches.
    """

    model: Model
    layout: Layout
    terms: Mapping[str, str] = attrs.field(hash=False)
    tables: Mapping[str, str] = attrs.field(factory=dict, hash=False)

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
def plan_pair(me: ServerInstance, prefill: str, decode: str) -> "ServerPair":
    """The pair of two instances, one of which is `me`, from their descriptions. Refuses those that differ in a term."""
    prefill_layout, prefill_terms = _read(prefill)
    decode_layout, decode_terms = _read(decode)
    for name in prefill_terms | decode_terms:
        if prefill_terms.get(name) != decode_terms.get(name):
            raise PlanError(
                f"the two servers differ in their {name}: prefill has {prefill_terms.get(name)} and decode has "
                f"{decode_terms.get(name)}",
                "start both with the same",
            )
    has_windows = any(me.model.group(name).kind != "state" for name in me.tables)
    if has_windows and page_size(prefill_layout) % page_size(decode_layout):
        raise PlanError(
            f"prefill's pages of {page_size(prefill_layout)} tokens cannot fill the first of decode's pages of "
            f"{page_size(decode_layout)} in a sliding window",
            "give prefill a --page-size that is a multiple of decode's",
        )
    return ServerPair(plan_routes(me.model, prefill_layout, decode_layout), me.tables)


@attrs.frozen
class ServerPair:
    routes: Routes
    tables: Mapping[str, str] = attrs.field(hash=False)

    @property
    def _any_tokens(self) -> range:
        """Enough for a cell of each group. Without context parallelism, all cells take the same way."""
        return range(max(group.tokens_per_cell for group in self.routes.model.groups))

    def sources(self, rank: int, room: int) -> frozenset[int]:
        """The prefill ranks from which decode `rank` gets its cache."""
        return frozenset(self.routes.senders_to(rank, self._any_tokens, request_key=str(room)))

    def readers(self, rank: int, room: int) -> frozenset[int]:
        """The decode ranks that get some of their cache from prefill `rank`."""
        return frozenset(self.routes.receivers_of(rank, self._any_tokens, request_key=str(room)))

    def aux_source(self, rank: int) -> int:
        """A rank of the stage that samples. The first rank alone has all of the row, and serves decode's first."""
        prefill = self.routes.prefill
        decode = self.routes.decode
        last_stage = (prefill.pp - 1) * prefill.tp
        tp_rank = rank % decode.tp
        return last_stage + tp_rank * prefill.tp // decode.tp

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

    def used(self, states: States) -> States:
        """Those of a request's tables that a group uses. SGLang also repeats the request's own under other names."""
        return {table: ids for table, ids in states.items() if table in self.tables.values()}

    def prefill_stage(self, rank: int) -> int:
        return rank // self.routes.prefill.tp

    def decode_stage(self, rank: int) -> int:
        return rank // self.routes.decode.tp

    def transfers(self, rank: int, chunk: Chunk, opened: Open) -> list[tuple[str, Transfer]]:
        """The names and the transfers that take prefill `rank`'s chunk to the stage that has `opened`.

        Each pipeline stage allocates its own pages, so each pair of stages has its own transfers.
        """
        routes = self.routes
        source = self.prefill_stage(rank)
        target = self.decode_stage(opened.rank)
        shared = set(routes.prefill.stages(routes.model)[source]) & set(routes.decode.stages(routes.model)[target])
        groups = [group for group in routes.model.groups if not shared.isdisjoint(group.layers)]
        moves = {}
        if chunk.start < chunk.stop:
            paged = [group for group in groups if group.name not in self.tables]
            moves[f"from token {chunk.start}"] = self._pages(paged, chunk, opened)
        if chunk.stop == opened.length:
            others = [group for group in groups if group.name in self.tables]
            moves["windows and states"] = self._windows_and_states(others, chunk, opened)
        name = f"room {opened.room} ({opened.ticket}), stage {source} to {target}"
        return [
            (f"{name}, {what}", self._bind(move, shared, opened.room)) for what, move in moves.items() if move.tables
        ]

    def _pages(self, groups: list[CacheGroup], chunk: Chunk, opened: Open) -> _Selection:
        src = _table(np.frombuffer(chunk.pages, np.int32), chunk.start // page_size(self.routes.prefill))
        dst = _table(np.frombuffer(opened.pages, np.int32), opened.start // page_size(self.routes.decode))
        return _Selection(range(chunk.start, chunk.stop), {group.name: (src, dst) for group in groups})

    def _windows_and_states(self, groups: list[CacheGroup], chunk: Chunk, opened: Open) -> _Selection:
        """All that decode has made room for. Its prefix cache takes a window's first page for a whole one."""
        tokens = range(opened.length - 1, opened.length)  # States alone move with the last token.
        tables: dict[str, tuple[Table, Table]] = {}
        for group in groups:
            table = self.tables[group.name]
            src = chunk.states.get(table)
            dst = opened.states.get(table)
            if src is None or dst is None:
                raise PlanError(f"{'prefill' if src is None else 'decode'} gave no table for its {table} cache")
            if not dst:  # No compressed cell is open, or decode has the window cached.
                continue
            if group.kind == "state":
                prefill_has_it = bool(src)
                tables[group.name] = (src, dst)
            else:
                src_first = _first_page(src, opened.length, self.routes.prefill)
                dst_first = _first_page(dst, opened.length, self.routes.decode)
                tokens = range(dst_first * page_size(self.routes.decode), opened.length)
                prefill_has_it = src_first * page_size(self.routes.prefill) <= tokens.start
                tables[group.name] = (_table(src, src_first), _table(dst, dst_first))
            if not prefill_has_it:
                raise PlanError(f"prefill keeps less of its {table} cache than decode waits for")
        return _Selection(tokens, tables)

    def _bind(self, move: _Selection, layers: set[int], room: int) -> Transfer:
        routes = self.routes
        stop = move.tokens.stop
        if page_size(routes.prefill) == page_size(routes.decode):
            # A ragged end would be a copy of its own, and a page that is one cell moves only when it is complete.
            # The rest of the last page is this request's on both sides.
            stop = ceil_div(stop, page_size(routes.decode)) * page_size(routes.decode)
        src: dict[str, Table] = {}
        dst: dict[str, Table] = {}
        for group in routes.model.groups:
            src[group.name], dst[group.name] = move.tables.get(group.name, _UNUSED)
        moving = {layer for name in move.tables for layer in routes.model.group(name).layers}
        return routes.bind(range(move.tokens.start, stop), src, dst, request_key=str(room), layers=layers & moving)


def page_size(layout: Layout) -> int:
    assert isinstance(layout.block_size, int), "a server has one page size"
    return layout.block_size


def _first_page(table: list[int], length: int, layout: Layout) -> int:
    """The number of the first page in a window's `table`, which ends with that of the prompt's last token."""
    first = ceil_div(length, page_size(layout)) - len(table)
    if first < 0:
        raise PlanError(f"a window has {len(table)} pages, more than its prompt of {length} tokens")
    return first


def _table(pages: ArrayLike, first: int) -> Ints:
    """A table starts at the request's first page, though the entries before `first` are never read."""
    return np.concatenate([np.zeros(first, np.int64), np.asarray(pages, np.int64)])
