"""How one serving instance spreads a model's cache over its ranks."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from eeplan._values import MAX_RANKS, ceil_div, instance, items, nearest, one_of, whole, within
from eeplan.errors import PlanError
from eeplan.model import CacheGroup, Model

__all__ = ["Convention", "Layout", "Shard", "Share"]

MAX_BLOCK_SIZE = 2**20

Convention = Literal["vllm-ascend", "vllm", "sglang"]
CONVENTIONS: tuple[Convention, ...] = ("vllm-ascend", "vllm", "sglang")


class Share(NamedTuple):
    """What cp rank `turn` of `ways` holds, when positions are dealt out in stripes of `interleave`.

    A position is a token, or in a compressed cache group a cell. `interleave` and `block_size` count positions.
    """

    turn: int
    ways: int
    interleave: int
    block_size: int

    def before(self, token: int) -> int:
        """How many of its tokens precede `token`. For one of its own, that is the local position."""
        cycles, in_cycle = divmod(token, self.interleave * self.ways)
        past_its_stripes_start = in_cycle - self.turn * self.interleave
        return cycles * self.interleave + min(max(past_its_stripes_start, 0), self.interleave)


class Shard(NamedTuple):
    """What one rank holds of one cache group. Ranks with equal shards are replicas."""

    layers: tuple[int, ...]
    heads: range
    share: Share


def table_length(group: CacheGroup, share: Share, tokens: int) -> int:
    """The entries of a block table for a request of `tokens`. All of an instance's ranks use one table."""
    if group.kind == "state":
        positions = 1
    elif group.kind == "ring":
        positions = group.window
    else:
        fullest_rank = share._replace(turn=0)
        positions = fullest_rank.before(ceil_div(tokens, group.tokens_per_cell))
    return ceil_div(positions, share.block_size)


def _blocks_held(group: CacheGroup, share: Share, tokens: int) -> int:
    """The blocks that a request keeps: its table's, less those that a window has left behind."""
    if not tokens:
        return 0
    first = 0 if group.is_private else group.positions(range(tokens), range(tokens)).start
    last_rank = share._replace(turn=share.ways - 1)  # A block goes once the window has left it on every rank.
    left_behind = last_rank.before(first) // share.block_size
    return table_length(group, share, tokens) - left_behind


def _block_sizes(sizes: Any) -> int | tuple[tuple[str, int], ...]:
    """One size, or (group, size) pairs in the order of their names."""
    if isinstance(sizes, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in sizes):
        sizes = {instance("block_size's group", name, str): size for name, size in sizes}
    if not isinstance(sizes, Mapping):
        return whole("block_size", sizes, 1, MAX_BLOCK_SIZE)
    names = sorted(instance("block_size's group", name, str) for name in sizes)
    return tuple((name, whole(f"block_size[{name!r}]", sizes[name], 1, MAX_BLOCK_SIZE)) for name in names)


def _interleave(size: Any) -> int | None:
    return None if size is None else whole("interleave", size, 1, MAX_BLOCK_SIZE)


def _split(split: Any) -> tuple[int, ...] | None:
    if split is None:
        return None
    return tuple(whole("layer_split", layers, 1) for layers in items("layer_split", split, MAX_RANKS))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, MAX_RANKS) + 1) if number % n == 0]


def _one_divides_the_other(heads: int, ranks: int) -> bool:
    return heads % ranks == 0 or ranks % heads == 0


@attrs.frozen(kw_only=True, repr=False)
class Layout:
    """The parallel sizes of one instance (one data-parallel rank), and how it pages its cache.

    Ranks count `(pp_rank * pcp + pcp_rank) * tp + tp_rank`. `block_size` is a number, or a mapping by cache
    group. Context parallelism deals tokens out `interleave` at a time: by default a block, or 1 in SGLang.
    Both count tokens, and a compressed cache group rounds them up to whole cells.
    `layer_split` gives each pipeline stage's layer count. `convention` names the framework whose rules apply.
    """

    tp: int = attrs.field(default=1, validator=within(1, MAX_RANKS))
    pp: int = attrs.field(default=1, validator=within(1, MAX_RANKS))
    pcp: int = attrs.field(default=1, validator=within(1, MAX_RANKS))
    dcp: int = attrs.field(default=1, validator=within(1, MAX_RANKS))
    block_size: int | tuple[tuple[str, int], ...] = attrs.field(default=16, converter=_block_sizes)
    interleave: int | None = attrs.field(default=None, converter=_interleave)
    layer_split: tuple[int, ...] | None = attrs.field(default=None, converter=_split)
    convention: Convention = "vllm-ascend"

    def __attrs_post_init__(self) -> None:
        one_of("convention", self.convention, CONVENTIONS)
        whole("tp * pp * pcp", self.ranks, 1, MAX_RANKS)
        if self.dcp > 1:
            self._check_dcp()
        if self.layer_split is not None and len(self.layer_split) != self.pp:
            stages = len(self.layer_split)
            raise PlanError(
                f"layer_split={self.layer_split} has {stages} stages but pp={self.pp}",
                f"give {self.pp} layer counts, or use pp={stages}",
                field="layer_split",
            )
        if self.interleave is None:
            object.__setattr__(self, "interleave", self._usual_interleave())

    def _check_dcp(self) -> None:
        if self.convention == "vllm" and self.pcp > 1:
            valid = [1, self.pcp, self.tp * self.pcp]
            fault = "is not 1, pcp or tp * pcp, as vLLM requires"
        else:
            valid = _divisors(self.tp)
            fault = f"does not divide tp={self.tp}"
        if self.dcp not in valid:
            raise PlanError(f"dcp={self.dcp} {fault}", f"use dcp={nearest(self.dcp, valid)}", field="dcp")

    def _usual_interleave(self) -> int | None:
        if self.convention == "sglang":
            return 1
        return self.block_size if isinstance(self.block_size, int) else None

    def __repr__(self) -> str:
        """It shows tp, and whatever else is not as usual."""
        usual = {field.name: field.default for field in attrs.fields(Layout)}
        usual["interleave"] = self._usual_interleave()
        values = attrs.asdict(self, recurse=False)
        if not isinstance(self.block_size, int):
            values["block_size"] = dict(self.block_size)
        shown = [f"{name}={value!r}" for name, value in values.items() if name == "tp" or value != usual[name]]
        return f"Layout({', '.join(shown)})"

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.pcp

    @property
    def _ways(self) -> int:
        """To how many ranks an attention cache's tokens are dealt. Only vllm-ascend deals them by pcp too."""
        return self.pcp * self.dcp if self.convention == "vllm-ascend" else self.dcp

    @property
    def _pcp_within_dcp(self) -> int:
        """vLLM's dcp group can span the pcp ranks, which then count among the copies of a head."""
        return self.pcp if self.convention == "vllm" else 1

    def stages(self, model: Model) -> tuple[range, ...]:
        """The layers of each pipeline stage. Draft layers sit on the last."""
        if self.pp > instance("model", model, Model).layers:
            raise PlanError(
                f"pp={self.pp} is more than the model's {model.layers} layers",
                f"use pp={model.layers} or less",
                field="pp",
            )
        even = self._even_split(model.layers)
        split = self.layer_split or even
        if sum(split) != model.layers:
            left_for_the_last = model.layers - sum(split[:-1])
            valid = (*split[:-1], left_for_the_last) if left_for_the_last > 0 else even
            raise PlanError(
                f"layer_split={split} adds up to {sum(split)}, but the model has {model.layers} layers (draft layers "
                "are not counted)",
                f"use {valid}",
                field="layer_split",
            )
        bounds = [0, *itertools.accumulate(split[:-1]), model.layers + model.draft_layers]
        return tuple(range(start, stop) for start, stop in itertools.pairwise(bounds))

    def _even_split(self, layers: int) -> tuple[int, ...]:
        """Layers that are left over go to the late stages, one each. vLLM leaves out the very last."""
        each, left_over = divmod(layers, self.pp)
        stop = self.pp if self.convention == "sglang" else self.pp - 1
        longer_stages = range(stop - left_over, stop)
        return tuple(each + 1 if stage in longer_stages else each for stage in range(self.pp))

    def shards(self, model: Model) -> dict[str, tuple[Shard, ...]]:
        """For each cache group, what each rank holds. Refuses a layout that cannot hold `model`."""
        if instance("model", model, Model).unmodelled:
            raise PlanError(
                f"{model.name} has {model.unmodelled}, which eeplan does not model",
                "describe its caches yourself with eeplan.CacheGroup",
                field="model",
            )
        if not isinstance(self.block_size, int):
            for name, _ in self.block_size:
                one_of("block_size's group", name, [group.name for group in model.groups])
        self._check_heads(model.groups)
        stages = self.stages(model)
        return {group.name: tuple(self._shards(group, stages)) for group in model.groups}

    def cache_bytes(self, model: Model, tokens: int, *, draft: bool = False) -> tuple[int, ...]:
        """The bytes that each rank holds, in whole blocks, for one request of `tokens`."""
        tokens = whole("tokens", tokens)
        by_group = self.shards(model)
        end = model._layer_count(draft=instance("draft", draft, bool))
        sizes = [0] * self.ranks
        for group in model.groups:
            shards = by_group[group.name]
            share = shards[0].share
            head_bytes = _blocks_held(group, share, tokens) * share.block_size * group.cell_bytes
            for rank, shard in enumerate(shards):
                layers = bisect_left(shard.layers, end)
                sizes[rank] += layers * len(shard.heads) * head_bytes
        return tuple(sizes)

    def _check_heads(self, groups: tuple[CacheGroup, ...]) -> None:
        """Tensor parallelism splits or replicates heads, and dcp deals tokens among a head's replicas."""
        for group in groups:
            if self._fits(group, self.tp, self.dcp):
                continue
            if not self._fits(group, self.tp, dcp=1):
                candidates = range(1, 2 * self.tp + 1)
                valid = [tp for tp in candidates if all(self._fits(each, tp, dcp=1) for each in groups)]
                raise PlanError(
                    f"tp={self.tp} neither divides the {group.heads} KV heads of cache group {group.name!r} nor "
                    "is a multiple of them",
                    f"use tp={nearest(self.tp, valid)}",
                    field="tp",
                )
            divisors = _divisors(self.tp * self._pcp_within_dcp)
            valid = [dcp for dcp in divisors if all(self._fits(each, self.tp, dcp) for each in groups)]
            raise PlanError(
                f"dcp={self.dcp} does not divide the {max(1, self.tp // group.heads)} copies that tp={self.tp} "
                f"makes of each of {group.heads} KV heads",
                f"use dcp={nearest(self.dcp, valid)}, or tp={group.heads * self.dcp}",
                field="dcp",
            )

    def _fits(self, group: CacheGroup, tp: int, dcp: int) -> bool:
        if group.is_private:  # Its tokens are not dealt out.
            return _one_divides_the_other(group.heads, tp)
        if self.convention == "sglang":  # It splits heads over whole dcp groups.
            return _one_divides_the_other(group.heads, tp // dcp)
        copies_of_a_head = max(1, tp // group.heads) * self._pcp_within_dcp
        return _one_divides_the_other(group.heads, tp) and copies_of_a_head % dcp == 0

    def _block_size(self, group: CacheGroup) -> int:
        if isinstance(self.block_size, int):
            return self.block_size
        sizes = dict(self.block_size)
        if group.name in sizes:
            return sizes[group.name]
        if group.follows in sizes:
            return sizes[group.follows]
        raise PlanError(
            f"block_size={sizes} has no entry for cache group {group.name!r}", "add one", field="block_size"
        )

    def _shards(self, group: CacheGroup, stages: tuple[range, ...]) -> Iterable[Shard]:
        ways = 1 if group.is_private else self._ways
        block_size = 1 if group.kind == "state" else ceil_div(self._block_size(group), group.tokens_per_cell)
        interleave = block_size
        if self.interleave and ways > 1:
            interleave = ceil_div(self.interleave, group.tokens_per_cell)
        ranks_that_split_heads = self.tp // ways if self.convention == "sglang" else self.tp
        head_splits = min(group.heads, ranks_that_split_heads)
        heads_on_a_rank = group.heads // head_splits
        for stage in stages:
            layers = tuple(layer for layer in group.layers if layer in stage)
            for pcp_rank, tp_rank in itertools.product(range(self.pcp), range(self.tp)):
                head_split = tp_rank * head_splits // self.tp
                heads = range(head_split * heads_on_a_rank, (head_split + 1) * heads_on_a_rank)
                cp_rank = self._cp_rank(pcp_rank, tp_rank) % ways
                yield Shard(layers, heads, Share(cp_rank, ways, interleave, block_size))

    def _cp_rank(self, pcp_rank: int, tp_rank: int) -> int:
        """Modulo the number of ranks that share the tokens."""
        if self.convention == "vllm":
            return tp_rank * self.pcp + pcp_rank
        return pcp_rank * self.dcp + tp_rank % self.dcp
