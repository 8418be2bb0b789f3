"""The weights of a layer's second half: an MLP, or a router with its experts."""

from collections.abc import Callable, Iterator

import attrs

from eeplan._values import whole
from eeplan.weights._keys import ConfigKeys, unknown_size
from eeplan.weights._tensor import Role, Tensor, vectors

GATED = ("gate_proj", "up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")

_IS_SPARSE = {"sparse": True, "dense": False}


def _projections(module: str, names: tuple[str, ...], hidden: int, width: int, role: Role) -> Iterator[Tensor]:
    """All but the last of `names` lead from `hidden` to `width`, which is what tensor parallelism cuts."""
    for name in names[:-1]:
        yield Tensor(f"{module}.{name}", width, hidden, role, "rows")
    yield Tensor(f"{module}.{names[-1]}", hidden, width, role, "columns")


@attrs.frozen(kw_only=True)
class Mlp:
    width: str = "intermediate_size"
    names: tuple[str, ...] = GATED
    bias: str | bool = False
    module: str = "mlp"

    def __call__(self, keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
        for tensor in _projections(self.module, self.names, keys.hidden, keys.size(self.width), "mlp"):
            yield tensor
            if keys.flag(self.bias):
                yield vectors(tensor.rows)


def every_layer(keys: ConfigKeys, layer: int) -> bool:
    return True


def after_first_k(keys: ConfigKeys, layer: int) -> bool:
    if keys.get("moe_layer_freq") not in (None, 1):  # The frameworks honour it, and transformers does not.
        raise unknown_size("the weights of a config whose moe_layer_freq is not 1 cannot be counted")
    return layer >= keys.size("first_k_dense_replace", low=0)


def as_listed(keys: ConfigKeys, layer: int) -> bool:
    if keys.get("mlp_layer_types"):
        return bool(keys.of_layer("mlp_layer_types", layer, _IS_SPARSE))
    if isinstance(keys.get("moe_layer_freq"), list):
        return bool(keys.of_layer("moe_layer_freq", layer, {1: True, 0: False}))
    return after_first_k(keys, layer)


def by_sparse_step(keys: ConfigKeys, layer: int) -> bool:
    return layer not in keys.numbers("mlp_only_layers") and (layer + 1) % keys.size("decoder_sparse_step") == 0


def interleaved(keys: ConfigKeys, layer: int) -> bool:
    if keys.get("moe_layers") is not None:
        return layer in keys.numbers("moe_layers")
    return (layer + 1) % keys.size("interleave_moe_layer_step") == 0


def within_range(keys: ConfigKeys, layer: int) -> bool:
    first = keys.size("moe_layer_start_index", low=0)
    last = keys.size("moe_layer_end_index", low=-1)
    if layer < first or (last != -1 and layer > last):
        return False
    return (layer + 1) % keys.size("moe_layer_interval") == 0


@attrs.frozen(kw_only=True)
class ExpertLayer:
    """Routed experts in the layers that are `sparse`, and `dense` in the others. Text fields name keys or modules.

    The shared experts are one MLP, whose width is `shared_width`, or `shared_count` times a routed expert's.
    """

    sparse: Callable[[ConfigKeys, int], bool] = every_layer
    dense: Mlp = Mlp()
    width: str = "moe_intermediate_size"
    shared_count: str = ""
    shared_width: str = ""
    latent: str = ""
    quantises_latent: bool = True
    names: tuple[str, ...] = GATED
    bias: bool = False
    module: str = "mlp"
    shared_module: str = "shared_experts"

    def __call__(self, keys: ConfigKeys, layer: int) -> Iterator[Tensor]:
        if layer < keys.layers and not self.sparse(keys, layer):
            yield from self.dense(keys, layer)
            return
        count = keys.size("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
        whole("the number of experts", count, 1, 2**20)
        width = keys.size(self.width)
        yield Tensor(f"{self.module}.gate", count, keys.hidden, quantisable=False)

        hidden = keys.hidden
        if self.latent and keys.get(self.latent):
            hidden = keys.size(self.latent)
            yield Tensor(f"{self.module}.fc1_latent_proj", hidden, keys.hidden, quantisable=self.quantises_latent)
            yield Tensor(f"{self.module}.fc2_latent_proj", keys.hidden, hidden, quantisable=self.quantises_latent)
        for tensor in _projections(f"{self.module}.experts.0", self.names, hidden, width, "routed"):
            yield tensor._replace(experts=count)
            if self.bias:
                yield vectors(tensor.rows)._replace(role="routed", experts=count)

        shared = 0
        if self.shared_count:
            shared = width * keys.size_or_zero(self.shared_count)
        elif self.shared_width:
            shared = keys.size(self.shared_width, low=0)
        if shared:
            yield from _projections(f"{self.module}.{self.shared_module}", self.names, keys.hidden, shared, "shared")
