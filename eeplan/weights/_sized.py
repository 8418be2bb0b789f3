"""A checkpoint's tensors with the format of each: what a server loads."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from eeplan._values import instance
from eeplan.model import Model
from eeplan.weights import _network, _quantization
from eeplan.weights._checkpoint import Checkpoint
from eeplan.weights._formats import PRECISIONS, Format
from eeplan.weights._keys import UnknownSize, unknown_size
from eeplan.weights._quantization import Scheme
from eeplan.weights._tensor import Tensor

HALF = Format(16)
FLOAT = Format(32)

# How far the files' size may be from the count before it is believed instead.
_TOLERANCE = 0.03
# The values of a server's --quantization that say a precision in other words.
_FLAG_PRECISIONS = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "nvfp4",
    "modelopt_fp8": "fp8",
    "w8a8_fp8": "fp8",
    "w8a8_int8": "w8a8",
}


class Weight(NamedTuple):
    tensor: Tensor
    format: Format

    @property
    def nbytes(self) -> int:
        return self.tensor.experts * self.format.nbytes(self.tensor.rows, self.tensor.columns)


Layer = tuple[Weight, ...]


class Sized(NamedTuple):
    """A `Network` of weights. Layers that are alike are one object. `plain` is the format of what is not quantised.

    Every size is to be multiplied by `scale`, which is not 1 if it comes from the files' size. A `sketch` has only that
    size right, and not the shapes. `named_bits` are the fewest of a precision that only a name or a flag gives.
    """

    model: Model
    layers: tuple[Layer, ...]
    draft: Layer
    embedding: Weight
    head: Weight
    tied: bool
    vision: Weight
    plain: Format
    scale: float = 1
    sketch: bool = False
    named_bits: int = 0

    @property
    def nbytes(self) -> int:
        """Without draft layers."""
        ends = (self.embedding, self.vision) if self.tied else (self.embedding, self.vision, self.head)
        return round(self.scale * sum(map(total, (*self.layers, ends))))


def total(weights: Iterable[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


def is_float32(config: Mapping[str, Any]) -> bool:
    keys = {**config, **_network.text_config(config)}
    return (keys.get("dtype") or keys.get("torch_dtype")) == "float32"


def _weigh(network: _network.Network, scheme: Scheme, model: Model, plain: Format) -> Sized:
    distinct: dict[Layer, Layer] = {}

    def weight(tensor: Tensor, prefix: str = "") -> Weight:
        return Weight(tensor, scheme.format(prefix + tensor.name, tensor) or plain)

    def layer(number: int, tensors: tuple[Tensor, ...]) -> Layer:
        weights = tuple(weight(tensor, f"layers.{number}.") for tensor in tensors)
        return distinct.setdefault(weights, weights)

    return Sized(
        model=model,
        layers=tuple(layer(number, tensors) for number, tensors in enumerate(network.layers)),
        draft=layer(len(network.layers), network.draft),
        embedding=weight(network.embedding),
        head=weight(network.head),
        tied=network.tied,
        vision=weight(network.vision),
        plain=plain,
    )


def _named_scheme(precision: str, model: Model) -> Scheme:
    experts, others = PRECISIONS[precision]
    return Scheme(experts, others if model.experts else experts)


def _flag_precision(checkpoint: Checkpoint, flag: str | None) -> str:
    """The precision that a server's --quantization gives, if the checkpoint does not settle it."""
    if flag is None or checkpoint.precision:
        return ""
    settings = _quantization.settings(checkpoint.config)
    if settings is not None and (not checkpoint.is_preset or settings.get("quant_method") == flag):
        return ""
    precision = _FLAG_PRECISIONS.get(flag, flag)
    if precision in PRECISIONS:
        return precision
    if checkpoint.nbytes:
        return ""
    raise unknown_size(f"--quantization {flag} does not say how many bits the weights of {checkpoint.name} have")


def _scale(stored: Sized, nbytes: int) -> float:
    """The files' size over the count. They may also hold draft layers, with embeddings, and a copy of a tied head."""
    most = stored.nbytes + stored.model.draft_layers * total((*stored.draft, stored.embedding, stored.head))
    most += stored.head.nbytes if stored.tied else 0
    if stored.nbytes * (1 - _TOLERANCE) <= nbytes <= most * (1 + _TOLERANCE):
        return 1
    return nbytes / stored.nbytes


@functools.lru_cache(maxsize=16)
def sized(checkpoint: Checkpoint, dtype: str | None = None, quantization: str | None = None) -> Sized:
    """`dtype` and `quantization` are a server's flags. Raises `UnknownSize` if neither config nor files give a size."""
    config = instance("checkpoint", checkpoint, Checkpoint).config
    model = checkpoint.model()
    precision = checkpoint.precision or _flag_precision(checkpoint, quantization)
    loaded = FLOAT if dtype in ("float", "float32") else HALF  # Both frameworks halve a float32 checkpoint.
    saved = FLOAT if is_float32(config) else HALF

    is_sketch = False
    try:
        network = _network.count(config)
    except UnknownSize:
        if not checkpoint.nbytes:
            raise
        network = _network.sketch(config, model)
        is_sketch = True

    served = _named_scheme(precision, model) if precision else None
    try:
        own = _quantization.read(config)
    except UnknownSize:
        if served is None and not checkpoint.nbytes:
            raise
        own = served or Scheme(None, None)
        saved = loaded

    weights = _weigh(network, served or own, model, loaded)
    if not checkpoint.nbytes:
        return weights._replace(named_bits=served.experts.bits if served and served.experts else 0)
    stored = _weigh(network, own, model, saved)
    if is_sketch:
        return weights._replace(scale=checkpoint.nbytes / stored.nbytes, sketch=True)
    # The files are as the config says, or already as they are served.
    nearer = min(stored, weights, key=lambda form: abs(math.log(form.nbytes / checkpoint.nbytes)))
    return weights._replace(scale=_scale(nearer, checkpoint.nbytes))


def expert_layers(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The main layers that have routed experts."""
    layers = _network.count(instance("checkpoint", checkpoint, Checkpoint).config).layers
    return tuple(number for number, layer in enumerate(layers) if any(tensor.role == "routed" for tensor in layer))


def expert_bytes(checkpoint: Checkpoint) -> int:
    """The bytes of one routed expert of one layer, scales included: the largest, if layers differ. 0 if it is dense."""
    numbers = expert_layers(checkpoint)
    weights = sized(checkpoint)
    sizes = [
        sum(
            weight.nbytes // weight.tensor.experts
            for weight in weights.layers[number]
            if weight.tensor.role == "routed"
        )
        for number in numbers
    ]
    return round(weights.scale * max(sizes, default=0))
