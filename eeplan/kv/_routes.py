"""Routes: everything about a transfer that depends only on the model and the two layouts."""

import hashlib
from collections.abc import Iterable

import attrs

from eeplan._values import Value, brief, instance, items, whole
from eeplan.errors import PlanError
from eeplan.kv import _tables
from eeplan.kv._flow import Flow
from eeplan.kv._transfer import Transfer
from eeplan.kv._wiring import Wiring
from eeplan.layout import Layout, Shard
from eeplan.model import Model
from eeplan.model._model import MAX_LAYERS
from eeplan.views import Drawn, Record, format_ranges

MAX_TOKENS = 100_000_000


def _key(request_key: int | str) -> int:
    """Request ids become numbers by a hash that, unlike `hash`, is the same in every process."""
    if isinstance(request_key, str):
        return int.from_bytes(hashlib.sha256(request_key.encode(errors="surrogatepass")).digest()[:6])
    return whole("request_key", request_key, 0, 2**256)


def _span(name: str, tokens: range) -> range:
    if type(tokens) is not range or tokens.step != 1 or not 0 <= tokens.start <= tokens.stop:
        raise PlanError(
            f"{name}={brief(tokens)} is not a run of token positions",
            "pass range(start, stop) with 0 <= start <= stop, such as range(5000)",
            field=name,
        )
    if tokens.stop > MAX_TOKENS:
        raise PlanError(f"{name}={brief(tokens)} is past the limit", f"use {MAX_TOKENS:,} tokens or fewer", field=name)
    return tokens


@attrs.frozen(repr=False)
class Routes(Value, Drawn):
    """Which prefill ranks can feed which decode ranks. Make it once, and `bind` it for each request."""

    model: Model
    prefill: Layout
    decode: Layout
    draft: bool = attrs.field(default=False, kw_only=True)
    _wirings: tuple[Wiring, ...] = attrs.field(init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        model = instance("model", self.model, Model)
        if instance("draft", self.draft, bool) and not model.draft_layers:
            raise PlanError(
                f"draft=True, but {model.name} has no draft layers",
                "use draft=False or Model.with_draft",
                field="draft",
            )
        sources = self._shards("prefill", self.prefill)
        targets = self._shards("decode", self.decode)
        end = self._layer_count
        wirings = [
            Wiring(group, _up_to(end, sources[group.name]), _up_to(end, targets[group.name]))
            for group in model.groups
            if group.layers[0] < end
        ]
        object.__setattr__(self, "_wirings", tuple(wirings))

    @property
    def _layer_count(self) -> int:
        """Draft layers are numbered after the model's own."""
        return self.model._layer_count(draft=self.draft)

    def _shards(self, side: str, layout: Layout) -> dict[str, tuple[Shard, ...]]:
        if instance(side, layout, Layout).convention == "sglang" and layout.dcp > 1 and self.draft:
            raise PlanError(f"{side}: SGLang keeps draft layers outside dcp", "plan them as a model of their own")
        try:
            return layout.shards(self.model)
        except PlanError as error:
            if self.model.unmodelled:  # That is no fault of this side.
                raise
            raise error.within(side) from None

    def bind(
        self,
        tokens: range,
        src_blocks: _tables.Tables,
        dst_blocks: _tables.Tables,
        *,
        request_key: int | str = 0,
        request: range | None = None,
        layers: Iterable[int] | None = None,
    ) -> Transfer:
        """The transfer of exactly `tokens`. A prefix hit on decode only moves the start of the range.

        Tables begin at the request's first block and may hold spare ones; for several cache groups, pass a
        mapping by group. `request_key`, a number or the request's id, picks among replicas and must be the same
        on both sides and for all chunks. For a chunk, `request` is all that moves for the request.
        `layers` limits the transfer to those layers.
        """
        flow = self._flow(_span("tokens", tokens), tokens if request is None else request, request_key, layers)
        tables = []
        for wiring, positions in flow.groups:
            src = _tables.read("src_blocks", src_blocks, wiring.group, wiring.sources[0].share, positions)
            dst = _tables.read("dst_blocks", dst_blocks, wiring.group, wiring.targets[0].share, positions)
            _tables.refuse_repeats("dst_blocks", dst)
            tables.append((src, dst))
        return Transfer(self, flow, tuple(tables))

    def senders_to(self, rank: int, request: range, *, request_key: int | str = 0) -> dict[int, int]:
        """The prefill ranks that decode `rank` waits for over a whole request, and the bytes due from each."""
        return self._flow(request, request, request_key, None).senders_to(rank)

    def receivers_of(self, rank: int, request: range, *, request_key: int | str = 0) -> dict[int, int]:
        """The decode ranks that read prefill `rank`, and their bytes. It frees its blocks when all have."""
        return self._flow(request, request, request_key, None).receivers_of(rank)

    def _flow(self, tokens: range, request: range, key: int | str, layers: Iterable[int] | None) -> Flow:
        if not _span("request", request).start <= tokens.start <= tokens.stop <= request.stop:
            raise PlanError(
                f"tokens={tokens} is not inside request={request}",
                "clip the chunk to the tokens that the request moves",
                field="tokens",
            )
        chosen = None
        if layers is not None:
            last = self._layer_count - 1
            chosen = frozenset(whole("layers", n, 0, last) for n in items("layers", layers, MAX_LAYERS))
        groups = [(wiring, wiring.group.positions(tokens, request)) for wiring in self._wirings]
        return Flow(tokens, request, _key(key), chosen, groups)

    def records(self) -> list[Record]:
        """Who holds what: a row for each side, rank and cache group."""
        return [
            {
                "side": side,
                "rank": rank,
                "group": wiring.group.name,
                "layers": format_ranges(layers),
                "heads": format_ranges(heads),
                "cp_rank": share.turn,
                "cp": share.ways,
                "interleave": share.interleave,
                "block_size": share.block_size,
            }
            for wiring in self._wirings
            for side, shards in (("prefill", wiring.sources), ("decode", wiring.targets))
            for rank, (layers, heads, share) in enumerate(shards)
            if layers
        ]

    def _headline(self) -> str:
        what = f"{self.model.name} with draft layers" if self.draft else self.model.name
        return f"{what}: {self.prefill} -> {self.decode}"

    def __repr__(self) -> str:
        return f"<Routes of {self._headline()}>"


def _up_to(end: int, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
    """`shards` without the layers from `end` on."""
    kept = {layers: tuple(n for n in layers if n < end) for layers in {shard.layers for shard in shards}}
    return tuple(Shard(kept[layers], heads, share) for layers, heads, share in shards)


def plan_routes(model: Model, prefill: Layout, decode: Layout, *, draft: bool = False) -> Routes:
    """Routes between two layouts of `model`. `draft=True` moves the draft layers' cache too."""
    return Routes(model, prefill, decode, draft=draft)
