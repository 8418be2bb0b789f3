"""The keys of a config's text model.

A misread cache gives garbage tokens, so a `TextConfig` notes each key that was asked for. A key that looks as if it
shapes the cache, and that nothing read, marks the model `unmodelled` instead of being ignored.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from eeplan._values import brief, instance, items, whole
from eeplan.errors import PlanError
from eeplan.model._cells import CellTypes
from eeplan.model._defaults import defaults
from eeplan.model._model import MAX_LAYERS

_SHAPES_THE_CACHE = re.compile(
    r"^(compress_rat|index_|indexer_(types|head|compress)|linear_(att|num|head|conv)|mamba_d_|ssm_|state_size|conv_"
    r"|lru_|rwkv|swa_|sparse_att|hybrid_|block_(configs|types)|layers?_.*types?$|layer_group_size"
    r"|attention_(layers|types|other|window|hidden)|local_att|global_(head|attn)|num_global_|num_kv_shared|kv_shar"
    r"|kv_source|use_cla|cross_att|num_key_value_heads_per|window_size|dense_attention|mem_len|num_loops"
    r"|loop_(num|config)|total_ut_steps|n_recurrent_|(s|short_)conv_kernel|cca_time|ple_layer|full_attn_idxs|skip$"
    r"|compressed_indexer|gdp_|mixer_types)"
)
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_DRAFTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")


class Unmodelled(Exception):
    """The config describes a cache that no `CacheGroup` fits."""


class MissingKey(PlanError):
    """The config lacks `field`."""


def _text_model(config: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(config)
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := values.get(key), Mapping):
            inherited = ("dtype", "torch_dtype", "model_type", "mtp_config")
            values = {**inner} | {name: values.get(name) for name in inherited if inner.get(name) is None}
    for key in ("attn_config", "ffn_config"):
        if isinstance(inner := values.get(key), Mapping):
            values = {**inner, **values}
    if isinstance(drafter := values.get("mtp_config"), Mapping):
        values.setdefault("num_mtp_layers", drafter.get("num_nextn_predict_layers"))
        values.setdefault("mtp_local_layer_ids", drafter.get("local_layer_ids"))
    return values


class TextConfig:
    """The keys as they stand for `layers`, which count the model's `depth` main layers and then its `drafts`."""

    def __init__(self, config: Mapping[str, Any], dtype: str | None, indexer_dtype: str | None) -> None:
        self.values = _text_model(config)
        self._unread = {key for key, value in self.values.items() if value}
        self._defaults: dict[str, Any] = {}
        self.name = str(self.get("model_type") or ("longcat_flash" if self.get("zero_expert_num") else "model"))
        self.family = self.name.removesuffix("_text")
        self._defaults = defaults(self.family)
        blocks = self.values.get("layers_block_type")
        depth = self.number(*_LAYERS, default=len(blocks) if isinstance(blocks, list) else None)
        if self.family == "longcat_flash":  # Its num_hidden_layers, if it has one, counts attention blocks.
            depth = self.number("num_layers", default=depth // 2)
        self.depth = whole("num_hidden_layers", depth, 1, MAX_LAYERS)
        drafts = self.number(*_DRAFTS, default=0) * self.number("mtp_transformer_layers", default=1)
        self.drafts = whole("draft layers", drafts, 0, 64)
        self.layers: Sequence[int] = range(self.depth + self.drafts)
        self.cells = CellTypes.of(self.get("dtype", "torch_dtype"), dtype, indexer_dtype)

    def get(self, *keys: str) -> Any:
        """The value of the first of `keys` that has one."""
        return self._find(keys)[1]

    def _find(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        """The family's default counts only if all of `keys` are left out. A null asks for the usual meaning."""
        self._unread.difference_update(keys)
        source = self._defaults if self.values.keys().isdisjoint(keys) else self.values
        return next(((key, source[key]) for key in keys if source.get(key) is not None), (keys[0], None))

    def ignore(self, *keys: str) -> None:
        """These look as if they shaped the cache, and do not."""
        self._unread.difference_update(keys)

    def strange_keys(self) -> list[str]:
        return sorted(key for key in map(str, self._unread) if _SHAPES_THE_CACHE.match(key))

    def number(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        key, value = self._find(keys)
        if value is not None:
            return whole(key, value, 0 if default == 0 else least)
        if default is None:
            others = f" (or {', '.join(keys[1:])})" if keys[1:] else ""
            whose = f" of {self.name}" if self.get("model_type") else ""
            cure = "add it, or pass the model's whole config.json"
            raise MissingKey(f"the config{whose} has no {keys[0]}{others}", cure, field=keys[0])
        return default

    def numbers(self, key: str) -> list[int]:
        """A list of layer numbers. Empty if the config has none."""
        return [whole(key, number) for number in items(key, self.get(key) or (), MAX_LAYERS)]

    def per_layer(self, *keys: str) -> tuple[Any, ...] | None:
        """An entry for each main layer, and then for each draft layer if the config lists those too."""
        key, values = self._find(keys)
        if values is None:
            return None
        entries = tuple(values) if isinstance(values, str) else items(key, values, MAX_LAYERS)
        if len(entries) < self.depth or not all(isinstance(entry, str | int) for entry in entries):
            raise PlanError(
                f"{key}={brief(values)} does not name {self.depth} layers", "give an entry for each", field=key
            )
        return entries if len(entries) == self.depth + self.drafts else entries[: self.depth]

    def hidden_size(self) -> int:
        return self.number("hidden_size", "n_embd", "n_embed", "d_model")

    def query_heads(self, default: int | None = None) -> int:
        return self.number("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", default=default)

    def overriding(self, **values: Any) -> "TextConfig":
        """This config with other values. One that is None changes nothing."""
        other = copy.copy(self)
        other.values = self.values | {key: value for key, value in values.items() if value is not None}
        return other

    def defaulting(self, **values: Any) -> "TextConfig":
        """This config with `values` for the keys that it lacks."""
        return self.overriding(**{key: value for key, value in values.items() if self.values.get(key) is None})

    def unnesting(self, key: str, **names: str) -> "TextConfig":
        """This config with entries of the mapping under `key` as keys of its own: `names` are ours=theirs."""
        inner = instance(key, self.get(key) or {}, dict)
        return self.overriding(**{ours: inner.get(theirs) for ours, theirs in names.items()})

    def by_layer(self) -> Iterator["TextConfig"]:
        """A config for each set of layers that `per_layer_config` treats alike."""
        overrides = {}
        for layer, values in instance("per_layer_config", self.get("per_layer_config") or {}, dict).items():
            number = int(layer) if isinstance(layer, str) and layer.isdecimal() and len(layer) < 9 else layer
            number = whole("per_layer_config's layer", number, 0, len(self.layers) - 1)
            overrides[number] = instance(f"per_layer_config[{layer!r}]", values, dict)
            self._unread.update(key for key, value in values.items() if value)
        alike: dict[str, list[int]] = {}
        for layer in self.layers:
            alike.setdefault(repr(overrides.get(layer, {})), []).append(layer)
        for layers in alike.values():
            view = copy.copy(self)
            view.values = self.values | overrides.get(layers[0], {})
            view.layers = layers
            yield view
