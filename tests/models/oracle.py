"""A `transformers` cache, seen as the cells of our cache groups."""

import re
from typing import NamedTuple

import torch


class View(NamedTuple):
    """Part number `part` of a cell, as `[position, head, ...]` from position `first` on."""

    part: int
    tensor: torch.Tensor
    first: int = 0


def tensors(past):
    """Every tensor that `past` keeps for a request, whatever we make of it."""
    for layer in past.layers:
        for name, kept in vars(layer).items():
            if name.endswith(("keys", "values", "states", "tails")):
                for tensor in kept.values() if isinstance(kept, dict) else [kept]:
                    if isinstance(tensor, torch.Tensor) and tensor.numel():
                        yield tensor
    yield from (tensor for tensor in getattr(past, "linear_cache", ()) if isinstance(tensor, torch.Tensor))


def role(group):
    return re.sub(r"_\d+$", "", group.name)


def cache_layers(model):
    """Each (group, layer) of the main model, and its place among the layers of a `transformers` cache."""
    places = {}
    for number, group in enumerate(model.groups):
        for layer in (layer for layer in group.layers if layer < model.layers):
            earlier = [other for other in model.groups[:number] if role(other) == role(group) and layer in other.layers]
            places[group.name, layer] = len(earlier), layer  # Its pass through the layer, and the layer.
    if model.name == "longcat_flash":
        return {key: 2 * layer + nth for key, (nth, layer) in places.items()}
    if any(nth for nth, _ in places.values()):  # A loop's later passes follow the whole model.
        order = sorted(set(places.values()))
        return {key: order.index(place) for key, place in places.items()}
    return {key: layer for key, (_, layer) in places.items()}


def views(model, past, tokens):
    """For each (group, layer), the views of `past` after a prompt of `tokens`."""
    found = {}
    for (name, layer), index in cache_layers(model).items():
        group = model.group(name)
        if model.name == "minimax" and group.kind == "state":
            found[name, layer] = [View(0, past.linear_cache[index])]
        elif group.kind == "state":
            found[name, layer] = [View(*each) for each in enumerate(_state(model, group, past.layers[index]))]
        else:
            found[name, layer] = _per_token(model, group, past.layers[index], tokens)
    return found


def _per_token(model, group, layer, tokens):
    stream = "indexer" if group.name.startswith("indexer") else "compressor"
    if role(group) in ("indexer_tail", "indexer_compressor", "compressor"):  # It ends with the cell that is open.
        tail = layer.compression_tails[stream][0].unsqueeze(1)
        ratio = max(other.tokens_per_cell for other in model.groups if group.layers[0] in other.layers)
        first = (tokens // ratio + 1) * ratio - len(tail)
        return [View(n, part, first) for n, part in enumerate(tail.split([part.size for part in group.parts], -1))]
    if role(group) == "indexer" or group.tokens_per_cell > 1:
        return [View(0, layer.compressed_states[stream][0].unsqueeze(1))]
    names = ("prefill_keys", "prefill_values") if hasattr(layer, "prefill_keys") else ("keys", "values")
    kept = [getattr(layer, name)[0].transpose(0, 1) for name in names]
    last = len(group.parts) - 1  # DeepSeek-V4's one part is both key and value.
    return [View(min(n, last), part, tokens - len(part)) for n, part in enumerate(kept) if part.numel()]


def _state(model, group, layer):
    def by_head(tensor):
        return tensor.unflatten(1, (group.heads, -1))

    convs = layer.conv_states
    if role(group) == "state_ngram":
        return [by_head(convs[1]), by_head(convs[2])]
    if model.name == "zaya":
        return [by_head(convs[0]), by_head(layer.recurrent_states[0])]
    convs = [conv[..., 1:] for conv in convs.values() if conv is not None]  # The oldest input is never read again.
    recurrent = layer.recurrent_states[0]
    if recurrent is None:
        return list(map(by_head, convs))
    keys = next((each for each in model.groups if each.name == "state_keys"), None)
    if keys is None:  # Mamba 1
        return [by_head(convs[0]), by_head(recurrent.flatten(1, -2))]
    key_channels = keys.heads * keys.parts[0].size // convs[0].shape[-1]
    value_channels = convs[0].shape[1] - 2 * key_channels
    if model.name in ("mamba2", "zamba2", "falcon_h1", "nemotron_h", "granitemoehybrid", "bamba"):
        value, first, second = convs[0].split([value_channels, key_channels, key_channels], 1)
    else:
        first, second, value = convs[0].split([key_channels, key_channels, value_channels], 1)
    return [by_head(first), by_head(second)] if group is keys else [by_head(value), recurrent]
