"""Reads sizes from a config, and asks for the checkpoint's size wherever it would have to guess one."""

from collections.abc import Mapping
from typing import Any

from eeplan._values import brief, items, whole
from eeplan.errors import PlanError
from eeplan.model._model import MAX_LAYERS

MAX_SIZE = 2**32


class UnknownSize(PlanError):
    """The config alone does not say how large the weights are."""


def unknown_size(cause: str) -> UnknownSize:
    cure = "give the size of the checkpoint's weight files in GiB, with `eeplan fit --checkpoint-gib`"
    return UnknownSize(cause, cure, field="checkpoint_gib")


class ConfigKeys:
    """One level of a config. Where a method takes several names, they are spellings of one key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, *names: str) -> Any:
        given = [name for name in names if self.values.get(name) is not None]
        if any(self.values[name] != self.values[given[0]] for name in given):
            raise unknown_size(f"the config's {' and '.join(given)} disagree")
        return self.values[given[0]] if given else None

    def size(self, *names: str, low: int = 1) -> int:
        value = self.get(*names)
        if value is None:
            raise unknown_size(f"the config has no {names[0]}, so its weights cannot be counted")
        return whole(names[0], value, low, MAX_SIZE)

    def size_or_zero(self, *names: str, low: int = 0) -> int:
        """A size that null switches off. To leave the key out does not: transformers would fill in a default."""
        if any(name in self.values for name in names) and self.get(*names) is None:
            return 0
        return self.size(*names, low=low)

    def flag(self, name: str | bool) -> bool:
        """The key of that name, which is off unless given. A bool stands for itself."""
        if isinstance(name, bool):
            return name
        return bool(self.values.get(name))

    def numbers(self, name: str) -> list[int]:
        return [whole(name, value) for value in items(name, self.get(name) or (), MAX_LAYERS)]

    def of_layer(self, name: str, layer: int, meanings: Mapping[Any, Any]) -> Any:
        """What the layer's entry in a list, or its letter in a pattern, stands for."""
        entries = self.get(name)
        if not isinstance(entries, str | list) or layer >= len(entries):
            raise unknown_size(f"the config's {name} does not describe layer {layer}")
        entry = entries[layer]
        if not isinstance(entry, str | int) or entry not in meanings:
            raise unknown_size(f"the weights of a layer whose {name} is {brief(entry)} cannot be counted")
        return meanings[entry]

    def section(self, name: str, defaults: Mapping[str, Any] | None = None) -> "ConfigKeys":
        inner = self.values.get(name)
        return ConfigKeys({**(defaults or {}), **(inner if isinstance(inner, Mapping) else {})})

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def layers(self) -> int:
        if isinstance(listed := self.get("layers_block_type"), list):
            return whole("layers_block_type's length", len(listed), 1, MAX_LAYERS)
        return whole("num_hidden_layers", self.size("num_hidden_layers", "num_layers"), 1, MAX_LAYERS)
