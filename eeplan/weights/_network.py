"""All the tensors that a config describes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from eeplan._values import brief
from eeplan.errors import PlanError
from eeplan.model import Model
from eeplan.weights._families import FAMILIES, Family
from eeplan.weights._keys import ConfigKeys, UnknownSize, unknown_size
from eeplan.weights._tensor import Tensor, column_parallel, vectors
from eeplan.weights._vision import WRAPPERS


class Network(NamedTuple):
    """`draft` is what each draft layer adds. A `tied` head is the embedding itself, unless pp parts the two."""

    layers: tuple[tuple[Tensor, ...], ...]
    draft: tuple[Tensor, ...]
    embedding: Tensor
    head: Tensor
    tied: bool
    vision: Tensor

    @property
    def parameters(self) -> int:
        """Without draft layers, which transformers does not build."""
        final_norm = self.head.columns
        ends = [self.embedding, self.vision] if self.tied else [self.embedding, self.vision, self.head]
        return final_norm + sum(tensor.parameters for layer in (*self.layers, ends) for tensor in layer)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's keys. Older wrappers keep them at the top."""
    for name in ("text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(name), Mapping):
            return inner
    return config


def _family(name: object) -> Family:
    if not isinstance(name, str):
        raise unknown_size("the config has no model_type, so its weights cannot be counted")
    if name not in FAMILIES:
        raise unknown_size(f"eeplan cannot count the weights of model_type {brief(name)}")
    return FAMILIES[name]


def _network(
    layers: list[tuple[Tensor, ...]], draft: tuple[Tensor, ...], *, vocabulary: int, hidden: int, tied: bool, tower: int
) -> Network:
    return Network(
        layers=tuple(layers),
        draft=draft,
        embedding=Tensor("embed_tokens", vocabulary, hidden, "embedding", "rows", quantisable=False),
        head=Tensor("lm_head", vocabulary, hidden, "head", "rows"),
        tied=tied,
        vision=Tensor("vision", tower, 1, "vision", "rows", quantisable=False),
    )


def count(config: Mapping[str, Any]) -> Network:
    """The network that transformers would build. Raises `UnknownSize` rather than guess."""
    name = config.get("model_type")
    wrapper = WRAPPERS.get(str(name))
    text = text_config(config) if wrapper else config
    if wrapper:
        inner = text.get("model_type") or name
        name = wrapper.text if inner in (name, wrapper.text_alias) else inner
    family = _family(name)
    keys = ConfigKeys({**family.defaults, **text})
    unsupported = family.unsupported if family.varies_by_layer else (*family.unsupported, "per_layer_config")
    for key in unsupported:
        if keys.get(key):
            raise unknown_size(f"eeplan cannot count the weights of a {name} config with {key}")

    def layer(number: int) -> tuple[Tensor, ...]:
        tensors = [tensor for block in family.blocks for tensor in block(keys, number)]
        return (*tensors, vectors(family.norms * keys.hidden))

    layers = [layer(number) for number in range(keys.layers)]
    try:
        draft = layer(keys.layers)
    except UnknownSize:  # The keys of a block that no main layer has may be missing.
        draft = layers[-1]
    draft += (Tensor("eh_proj", keys.hidden, 2 * keys.hidden, quantisable=False),)

    tied = keys.flag("tie_word_embeddings")
    tower = 0
    if wrapper:
        tower = wrapper.tower(ConfigKeys(config), keys.hidden)
    if wrapper and wrapper.tied is not None:
        tied = bool(config.get("tie_word_embeddings", wrapper.tied))
    return _network(layers, draft, vocabulary=keys.size("vocab_size"), hidden=keys.hidden, tied=tied, tower=tower)


def sketch(config: Mapping[str, Any], model: Model) -> Network:
    """A usual decoder of about the config's sizes. It only says in which shares a checkpoint's bytes are dealt."""
    text = text_config(config)

    def size(default: int, *names: str) -> int:
        given = [text.get(name) for name in names]
        return next((value for value in given if type(value) is int and value > 0), default)

    hidden = size(0, "hidden_size", "n_embd", "n_embed", "d_model")
    if not hidden:
        raise PlanError("the config has no hidden_size", "pass the model's whole config.json", field="config")
    queries = model.query_heads * size(0, "v_head_dim", "head_dim") or hidden
    width = size(4 * hidden, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
    # Queries and outputs, and keys and values that are a quarter of their size.
    layer = [column_parallel("self_attn", 5 * queries // 2, hidden)]
    if model.experts:
        width = size(width, "moe_intermediate_size", "expert_ffn_hidden_size")
        inputs = size(hidden, "routed_expert_hidden_size", "moe_latent_size")
        layer.append(Tensor("mlp.experts", inputs, 3 * width, "routed", "columns", experts=model.experts))
        if any(value for key, value in text.items() if "shared_exp" in key or key == "shared_intermediate_size"):
            layer.append(Tensor("mlp.shared_experts", hidden, 3 * width, "shared", "columns"))
    else:
        layer.append(Tensor("mlp", hidden, 3 * width, "mlp", "columns"))
    tied = bool(text.get("tie_word_embeddings"))
    layers = [tuple(layer)] * model.layers
    return _network(layers, tuple(layer), vocabulary=size(1, "vocab_size"), hidden=hidden, tied=tied, tower=0)
