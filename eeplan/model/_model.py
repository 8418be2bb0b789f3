"""A model, as far as serving plans care: its layers, its caches and its experts."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from eeplan._values import instance, items, one_of, whole, within
from eeplan.errors import PlanError
from eeplan.model._dtypes import ITEM_BYTES, known_dtype

MAX_LAYERS = 4096
MAX_HEADS = 2**20

Kind = Literal["full", "sliding", "chunked", "state", "ring"]
KINDS: tuple[Kind, ...] = ("full", "sliding", "chunked", "state", "ring")
WINDOWED: tuple[Kind, ...] = ("sliding", "chunked", "ring")


@attrs.frozen
class Part:
    """What one head keeps for one token, such as its key: `size` elements of `dtype`."""

    name: str
    size: int = attrs.field(validator=within(1, 2**32))
    dtype: str = "bfloat16"

    def __attrs_post_init__(self) -> None:
        instance("name", self.name, str)
        known_dtype("dtype", self.dtype, ITEM_BYTES)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


def _layer_numbers(layers: Any) -> tuple[int, ...]:
    return tuple(sorted({whole("layers", n, 0, MAX_LAYERS) for n in items("layers", layers, MAX_LAYERS)}))


def _parts(parts: Any) -> tuple[Part, ...]:
    return tuple(instance("parts", part, Part) for part in items("parts", parts, 64))


@attrs.frozen
class CacheGroup:
    """Layers that cache alike: a box of layers x heads x positions, each cell made of `parts`.

    `kind` is the rule from tokens to the positions worth moving: all of them ("full"), the last `window`
    ("sliding"), those of the last `window`-sized chunk ("chunked"), or one recurrent "state". A "ring" keeps the
    last `window` too, but goes round and round in the fewest blocks that hold them.

    A full group may compress: position `p` then stands for `tokens_per_cell` tokens, and exists once the last of
    them does. A layer may be in several groups, or in none. A group that `follows` another uses that one's block
    size and table unless given its own.
    """

    name: str
    layers: tuple[int, ...] = attrs.field(converter=_layer_numbers)
    heads: int = attrs.field(validator=within(1, MAX_HEADS))
    parts: tuple[Part, ...] = attrs.field(converter=_parts)
    kind: Kind = attrs.field(default="full", kw_only=True)
    window: int = attrs.field(default=0, validator=within(), kw_only=True)
    follows: str | None = attrs.field(default=None, kw_only=True)
    tokens_per_cell: int = attrs.field(default=1, validator=within(1, 2**20), kw_only=True)
    cell_bytes: int = attrs.field(init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        instance("name", self.name, str)
        one_of("kind", self.kind, KINDS)
        if self.follows is not None:
            instance("follows", self.follows, str)
        if not self.layers or not self.parts:
            raise PlanError(f"cache group {self.name!r} is empty", "give it at least one layer and one part")
        if (self.kind in WINDOWED) != (self.window > 0):
            raise PlanError(
                f"window={self.window} does not suit kind={self.kind!r}",
                "give 'sliding', 'chunked' and 'ring' groups a window of 1 or more, and other kinds none",
                field="window",
            )
        if self.tokens_per_cell > 1 and self.kind != "full":
            raise PlanError(
                f"tokens_per_cell={self.tokens_per_cell} does not suit kind={self.kind!r}",
                "compress only a 'full' group",
                field="tokens_per_cell",
            )
        object.__setattr__(self, "cell_bytes", sum(part.nbytes for part in self.parts))

    @property
    def is_private(self) -> bool:
        """Whether each token overwrites it. It is then never part of a shared prefix, nor dealt among cp ranks."""
        return self.kind in ("state", "ring")

    def positions(self, tokens: range, request: range) -> range:
        """The positions that move with `tokens`, a chunk of `request`. They suffice to redo its last token."""
        if self.kind == "full":
            ratio = self.tokens_per_cell
            return tokens if ratio == 1 else range(tokens.start // ratio, tokens.stop // ratio)
        if self.is_private:  # All of it moves with the last chunk, whatever prefix decode has.
            if not tokens or tokens.stop < request.stop:
                return range(0)
            return range(1) if self.kind == "state" else range(max(0, request.stop - self.window), request.stop)
        last = request.stop - 1
        first = last + 1 - self.window if self.kind == "sliding" else last - last % self.window
        return range(min(max(first, tokens.start), tokens.stop), tokens.stop)


def _groups(groups: Any) -> tuple[CacheGroup, ...]:
    return tuple(instance("groups", group, CacheGroup) for group in items("groups", groups, 256))


@attrs.frozen
class Model:
    """`layers` main layers, then `draft_layers` speculative ones, and the caches that they keep.

    Sizes that are unknown, or that a dense model lacks, are 0. `unmodelled` names a cache that `groups`
    cannot describe: such a model still plans steps and experts, but no KV transfer.
    """

    layers: int = attrs.field(validator=within(1, MAX_LAYERS))
    groups: tuple[CacheGroup, ...] = attrs.field(converter=_groups)
    draft_layers: int = attrs.field(default=0, validator=within(0, MAX_LAYERS), kw_only=True)
    query_heads: int = attrs.field(default=0, validator=within(), kw_only=True)
    experts: int = attrs.field(default=0, validator=within(), kw_only=True)
    top_k: int = attrs.field(default=0, validator=within(), kw_only=True)
    unmodelled: str = attrs.field(default="", kw_only=True)
    name: str = attrs.field(default="model", eq=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        instance("name", self.name, str)
        instance("unmodelled", self.unmodelled, str)
        if not self.groups and not self.unmodelled:
            raise PlanError(
                "groups=() leaves the model without a cache", "give at least one CacheGroup", field="groups"
            )
        names = [group.name for group in self.groups]
        for group in self.groups:
            if names.count(group.name) > 1:
                raise PlanError(f"two cache groups are named {group.name!r}", "give each its own name")
            if group.follows is not None:
                one_of(f"{group.name}.follows", group.follows, [g.name for g in self.groups if not g.follows])
            whole(f"{group.name}.layers", group.layers[-1], 0, self.layers + self.draft_layers - 1)

    @classmethod
    def from_hf_config(
        cls, config: Mapping[str, Any], *, dtype: str | None = None, indexer_dtype: str | None = None
    ) -> "Model":
        """Read a parsed `config.json`.

        `dtype` is the cache's, where it is not the config's: a torch name, or a quantised format such as "fp8",
        "fp8_per_token_head", "fp8_ds_mla", "mxfp8" or "nvfp4". `indexer_dtype` is that of a sparse-attention
        indexer's keys, such as "fp8" or "mxfp4".
        """
        from eeplan.model._hf_config import read

        return read(config, dtype, indexer_dtype)

    @classmethod
    def preset(cls, name: str, *, dtype: str | None = None, indexer_dtype: str | None = None) -> "Model":
        """A well-known model, by one of the names in `Model.presets()`."""
        from eeplan.model._presets import PRESETS

        config = PRESETS[one_of("model", instance("name", name, str).lower(), PRESETS)]
        return attrs.evolve(cls.from_hf_config(config, dtype=dtype, indexer_dtype=indexer_dtype), name=name)

    @staticmethod
    def presets() -> tuple[str, ...]:
        from eeplan.model._presets import PRESETS

        return tuple(PRESETS)

    def group(self, name: str) -> CacheGroup:
        """The cache group of that name."""
        by_name = {group.name: group for group in self.groups}
        return by_name[one_of("group", name, by_name)]

    def _layer_count(self, *, draft: bool) -> int:
        return self.layers + self.draft_layers if draft else self.layers

    def with_draft(self, draft: "Model") -> "Model":
        """This model with `draft`'s layers as its draft layers, in groups named "draft_..." of their own."""
        instance("draft", draft, Model)
        groups = []
        for model, prefix, shift in ((self, "", 0), (draft, "draft_", self.layers)):
            for group in model.groups:
                if layers := [shift + n for n in group.layers if n < model.layers]:
                    follows = group.follows and prefix + group.follows
                    groups.append(attrs.evolve(group, name=prefix + group.name, layers=layers, follows=follows))
        unmodelled = self.unmodelled or draft.unmodelled
        return attrs.evolve(self, groups=groups, draft_layers=draft.layers, unmodelled=unmodelled)
