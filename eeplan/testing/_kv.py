"""Strategies for models, layouts and requests. They shrink toward one layer, one rank and few tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from hypothesis import strategies as st

from eeplan import kv
from eeplan._values import Value, instance, one_of, whole
from eeplan.errors import PlanError
from eeplan.layout import CONVENTIONS, Convention, Layout, Share, table_length
from eeplan.model import CacheGroup, Model, Part
from eeplan.model._model import KINDS, WINDOWED, Kind

_USUAL_KINDS: tuple[Kind, ...] = ("full", "sliding", "chunked", "state")
_HEADS = (1, 2, 4, 3, 8, 12)
_SIZES = (1, 2, 4, 3, 8, 5, 16, 67)


def _tables(tables: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((group, tuple(table)) for group, table in dict(tables).items())


@attrs.frozen
class Request(Value):
    """All the inputs of one transfer. `bind()` gives eeplan's plan for them."""

    routes: kv.Routes
    tokens: range
    request: range
    request_key: int
    _src_blocks: tuple[tuple[str, tuple[int, ...]], ...] = attrs.field(converter=_tables)
    _dst_blocks: tuple[tuple[str, tuple[int, ...]], ...] = attrs.field(converter=_tables)

    @property
    def src_blocks(self) -> Mapping[str, tuple[int, ...]]:
        """Prefill's block table for each cache group."""
        return dict(self._src_blocks)

    @property
    def dst_blocks(self) -> Mapping[str, tuple[int, ...]]:
        return dict(self._dst_blocks)

    def bind(self, *, layers: Iterable[int] | None = None) -> kv.Transfer:
        return self.routes.bind(
            self.tokens,
            self.src_blocks,
            self.dst_blocks,
            request_key=self.request_key,
            request=self.request,
            layers=layers,
        )

    def __str__(self) -> str:
        drafts = " and draft layers" if self.routes.draft else ""
        lines = [f"model:   {self.routes.model.layers} layers{drafts}"]
        for group in self.routes.model.groups:
            ratio = f", {group.tokens_per_cell} tokens a cell" if group.tokens_per_cell > 1 else ""
            lines.append(f"         {group.name}: {group.kind}{ratio}, {group.heads} heads, layers {group.layers}")
        lines += [f"prefill: {self.routes.prefill}, blocks {self.src_blocks}"]
        lines += [f"decode:  {self.routes.decode}, blocks {self.dst_blocks}"]
        return "\n".join([*lines, f"tokens:  {self.tokens} of {self.request}, request_key={self.request_key}"])


@st.composite
def models(
    draw: st.DrawFn, *, kinds: Sequence[Kind] = _USUAL_KINDS, max_layers: int = 5, irregular: bool = False
) -> Model:
    """Small models with one cache group of each of some of `kinds`. A group with one head stands for MLA.

    In an `irregular` one some layers own no cache, and some have more: a compressed one, a ring, or another like
    the first, with heads of its own.
    """
    layers = draw(st.integers(1, whole("max_layers", max_layers, 1)))
    drafts = draw(st.integers(0, 1))
    choices = st.sampled_from([one_of("kinds", kind, KINDS) for kind in kinds])
    of_layer = [draw(choices) for _ in range(layers + drafts)]
    heads = draw(st.sampled_from(_HEADS))
    groups: list[CacheGroup] = []
    for kind in dict.fromkeys(of_layer):
        members = [layer for layer, found in enumerate(of_layer) if found == kind]
        window = draw(st.integers(1, 40)) if kind in WINDOWED else 0
        parts = [Part(name, draw(st.integers(1, 4))) for name in ("key", "value")]
        name = "attention" if kind == "full" else kind
        own_heads = heads * draw(st.integers(1, 2)) if groups else heads
        groups.append(CacheGroup(name, members, own_heads, parts, kind=kind, window=window))
    if irregular:
        groups = draw(_irregular(groups, layers + drafts))
    return Model(layers, groups, draft_layers=drafts)


@st.composite
def _irregular(draw: st.DrawFn, groups: list[CacheGroup], layers: int) -> list[CacheGroup]:
    """`groups` less some of their layers, and further caches in some of the rest."""
    first = groups[0]
    owners = {0} | draw(st.sets(st.integers(0, layers - 1)))
    kept = [attrs.evolve(g, layers=owners.intersection(g.layers)) for g in groups if owners.intersection(g.layers)]
    further: dict[str, dict[str, Any]] = {
        "compressed": {"kind": "full", "window": 0, "tokens_per_cell": draw(st.sampled_from([2, 4, 3, 16]))},
        "tail": {"kind": "ring", "window": draw(st.integers(1, 20))},
        "second": {},
    }
    for name in draw(st.lists(st.sampled_from(list(further)), min_size=1, unique=True)):
        members = draw(st.sets(st.sampled_from(sorted(owners)), min_size=1))
        heads = draw(st.sampled_from([1, first.heads]))
        kept.append(attrs.evolve(first, name=name, layers=members, heads=heads, **further[name]))
    return kept


def _holds(model: Model, **fields: Any) -> bool:
    try:
        Layout(**fields).shards(model)
    except PlanError:
        return False
    return True


@st.composite
def layouts(
    draw: st.DrawFn,
    model: Model,
    *,
    max_ranks: int = 16,
    block_size: int | None = None,
    conventions: Sequence[Convention] = CONVENTIONS,
    max_pp: int = 3,
) -> Layout:
    """Layouts that can hold `model`. A given `block_size` also leaves the interleave at its default."""
    max_ranks = whole("max_ranks", max_ranks, 1)
    layers = instance("model", model, Model).layers
    Layout().shards(model)  # Refuses a model that no layout holds.
    convention = draw(st.sampled_from([one_of("conventions", each, CONVENTIONS) for each in conventions]))
    pcp = draw(st.integers(1, min(3, max_ranks)))
    pp = draw(st.integers(1, min(whole("max_pp", max_pp, 1), layers, max_ranks // pcp)))
    fields: dict[str, Any] = {"convention": convention, "pcp": pcp}
    tps = [tp for tp in range(1, max_ranks // pcp // pp + 1) if _holds(model, **fields, tp=tp)]
    fields["tp"] = draw(st.sampled_from(tps))
    most_dcp = fields["tp"] * pcp
    dcps = [dcp for dcp in range(1, most_dcp + 1) if most_dcp % dcp == 0 and _holds(model, **fields, dcp=dcp)]
    fields |= {"pp": pp, "dcp": draw(st.sampled_from(dcps))}
    if pp > 1 and draw(st.booleans()):
        cuts = sorted(draw(st.permutations(range(1, layers)))[: pp - 1])
        fields["layer_split"] = [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)]
    if block_size is not None:
        return Layout(**fields, block_size=block_size)
    sizes = st.sampled_from(_SIZES)
    by_group = st.fixed_dictionaries({group.name: sizes for group in model.groups})
    return Layout(**fields, block_size=draw(sizes | by_group), interleave=draw(st.none() | sizes))


@st.composite
def routes(draw: st.DrawFn, /, model: Model | st.SearchStrategy[Model] | None = None, **options: Any) -> kv.Routes:
    """Routes between two `layouts(model, **options)`."""
    if not isinstance(model, Model):
        model = draw(models() if model is None else model)
    sides = draw(layouts(model, **options)), draw(layouts(model, **options))
    can_draft = model.draft_layers > 0 and not any(s.convention == "sglang" and s.dcp > 1 for s in sides)
    return kv.plan_routes(model, *sides, draft=can_draft and draw(st.booleans()))


@st.composite
def requests(
    draw: st.DrawFn,
    between: kv.Routes | st.SearchStrategy[kv.Routes] | None = None,
    *,
    max_tokens: int = 150,
    whole_blocks: bool = False,
) -> Request:
    """Requests with prefix hits, chunks, shuffled tables and spare blocks, over `between` or any `routes()`.

    With `whole_blocks`, every range starts and ends on a block boundary of both sides.
    """
    if not isinstance(between, kv.Routes):
        between = draw(routes() if between is None else between)
    model = between.model
    src_shares = {name: shards[0].share for name, shards in between.prefill.shards(model).items()}
    dst_shares = {name: shards[0].share for name, shards in between.decode.shards(model).items()}
    unit = 1
    if whole_blocks:
        shares = [*src_shares.items(), *dst_shares.items()]
        unit = math.lcm(*(share.block_size * model.group(name).tokens_per_cell for name, share in shares))
    end = draw(st.integers(1, max(1, whole("max_tokens", max_tokens, 1) // unit)))
    hit = draw(st.just(0) | st.integers(0, end))
    start = hit + draw(st.just(0) | st.integers(0, end - hit))
    stop = end - draw(st.just(0) | st.integers(0, end - start))
    src_blocks = {name: _table(draw, model.group(name), share, end * unit) for name, share in src_shares.items()}
    dst_blocks = {name: _table(draw, model.group(name), share, end * unit) for name, share in dst_shares.items()}
    key = draw(st.integers(0, 20))
    return Request(
        between, range(start * unit, stop * unit), range(hit * unit, end * unit), key, src_blocks, dst_blocks
    )


def _table(draw: st.DrawFn, group: CacheGroup, share: Share, tokens: int) -> list[int]:
    """A block table, perhaps with a spare block. A stride that is coprime to its length shuffles it."""
    count = table_length(group, share, tokens) + draw(st.integers(0, 1))
    stride = draw(st.sampled_from([stride for stride in (1, -1, 3, 7) if math.gcd(stride, count) == 1]))
    first = draw(st.integers(0, 3))
    return [first + index * stride % count for index in range(count)]
