"""What one rank holds of the weights. A stage's ranks are its `dp * pcp * tp`, where tp is attention's.

| Role | Cut over, in vLLM and vllm-ascend | In SGLang |
|---|---|---|
| attention, embedding, vision | tp | tp |
| mlp, head | tp | the stage; with dp and ep, the MLP is whole and the head is cut over tp |
| shared | tp; whole with dp and ep, where vLLM deals out the tokens instead | the stage; whole with ep |
| routed | ep ranks take whole experts, and the stage's other ranks cut each | the same |
"""

import math
from typing import NamedTuple

import attrs

from eeplan._values import MAX_RANKS, ceil_div, instance, whole
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import Model
from eeplan.weights._checkpoint import Checkpoint
from eeplan.weights._formats import MXFP4, Format
from eeplan.weights._keys import UnknownSize
from eeplan.weights._sized import Layer, Sized, Weight, sized
from eeplan.weights._tensor import Role

# Both frameworks cut an expert's blocks of scales finer where they must, down to this.
_FINEST_EXPERT_BLOCK = 32
_FEED_FORWARD = {"mlp": "MLP", "shared": "shared expert", "routed": "routed experts"}


class Cuts(NamedTuple):
    """Into how many pieces a tensor of each role is cut, and over how many ranks the experts are dealt."""

    pieces: dict[Role, int]
    ep: int
    redundant: int


class Held(NamedTuple):
    """The bytes of weights on a rank, and how many of them are routed experts."""

    total: int
    experts: int


def cuts(model: Model, layout: Layout, dp: int, ep: int, redundant: int) -> Cuts:
    tp = layout.tp
    stage = whole("dp", dp, 1, MAX_RANKS) * layout.pcp * tp
    if stage % whole("ep", ep, 1, MAX_RANKS):
        raise PlanError(f"ep={ep} does not divide a stage's {stage} ranks", f"use ep={stage}", field="ep")
    pieces: dict[Role, int] = dict.fromkeys(("attention", "mlp", "shared", "embedding", "head", "vision"), tp)
    pieces |= {"replicated": 1, "routed": stage // ep}
    if layout.convention == "vllm" and ep > 1 and dp > 1:
        pieces["shared"] = 1
    elif layout.convention == "sglang" and not model.experts:  # Its dp ranks are replicas.
        pieces |= {"mlp": stage // dp, "head": stage // dp}
    elif layout.convention == "sglang":
        pieces |= {"mlp": stage, "head": stage, "shared": stage if ep == 1 else 1}
        if ep > 1 and dp > 1:
            pieces |= {"mlp": 1, "head": tp}
    return Cuts(pieces, ep, whole("redundant", redundant, 0, 2**20) if ep > 1 else 0)


def _check_width(weight: Weight, pieces: int) -> None:
    """An MLP's width is cut evenly, and between blocks of scales. MXFP4 experts are padded instead."""
    tensor = weight.tensor
    block = weight.format.block_columns if weight.format != MXFP4 else 0
    if tensor.role == "routed":
        block = min(block, _FINEST_EXPERT_BLOCK)
    if tensor.columns % (pieces * (block or 1)):
        unit = f" of whole blocks of {block}" if block else ""
        raise PlanError(
            f"the width of the {_FEED_FORWARD[tensor.role]}, {tensor.columns}, cannot be cut into {pieces} parts{unit}",
            "use expert parallelism" if tensor.role == "routed" else "use a smaller tp",
            field="ep" if tensor.role == "routed" else "tp",
        )


def _piece_bytes(weight: Weight, cut: Cuts, form: Format) -> int:
    tensor = weight.tensor
    pieces = min(cut.pieces[tensor.role], tensor.heads or MAX_RANKS)
    rows = math.ceil(tensor.rows / pieces) if tensor.axis == "rows" else tensor.rows
    columns = math.ceil(tensor.columns / pieces) if tensor.axis == "columns" else tensor.columns
    if tensor.role != "routed":
        return form.nbytes(rows, columns)
    if form == MXFP4:
        rows = ceil_div(rows, form.block_columns) * form.block_columns
        columns = ceil_div(columns, form.block_columns) * form.block_columns
    return math.ceil((tensor.experts + cut.redundant) / cut.ep) * form.nbytes(rows, columns)


def _weight_bytes(weights: Sized, weight: Weight, cut: Cuts) -> int:
    tensor = weight.tensor
    pieces = cut.pieces[tensor.role]
    cuts_an_mlps_width = tensor.role in _FEED_FORWARD and tensor.axis == "columns" and pieces > 1
    if cuts_an_mlps_width and not weights.sketch:
        _check_width(weight, pieces)
    size = _piece_bytes(weight, cut, weight.format)
    if tensor.name.endswith("kv_b_proj") and weight.format != weights.plain:  # Decode keeps a dequantised copy.
        size += _piece_bytes(weight, cut, weights.plain)
    return size


def _layer_bytes(weights: Sized, layer: Layer, cut: Cuts) -> Held:
    experts = sum(_weight_bytes(weights, weight, cut) for weight in layer if weight.tensor.role == "routed")
    others = sum(_weight_bytes(weights, weight, cut) for weight in layer if weight.tensor.role != "routed")
    return Held(experts + others, experts)


def _stage_layers(weights: Sized, layout: Layout, draft: bool) -> list[list[Layer]]:
    """What each stage loads. The embedding and the head count as layers of their own."""
    stages = [list(weights.layers[stage.start : stage.stop]) for stage in layout.stages(weights.model)]
    stages[0].append((weights.embedding,))
    if layout.pp > 1 or not weights.tied:
        stages[-1].append((weights.head,))
    if draft:
        stages[-1] += [weights.draft] * weights.model.draft_layers
        if layout.pp > 1:
            stages[-1].append((weights.embedding,))
    return stages


def stage_bytes(weights: Sized, layout: Layout, cut: Cuts, draft: bool) -> list[Held]:
    """For each pipeline stage, what its fullest rank holds. Every stage builds the vision tower."""
    vision = (weights.vision,)
    stages = [[*layers, vision] for layers in _stage_layers(weights, layout, draft)]
    # A layer is slow to hash, and layers that are alike are one object.
    distinct = {id(layer): layer for layers in stages for layer in layers}
    held = {key: _layer_bytes(weights, layer, cut) for key, layer in distinct.items()}
    return [
        Held(
            total=math.ceil(weights.scale * sum(held[id(layer)].total for layer in layers)),
            experts=math.ceil(weights.scale * sum(held[id(layer)].experts for layer in layers)),
        )
        for layers in stages
    ]


def rank_bytes(
    checkpoint: Checkpoint,
    layout: Layout,
    *,
    dp: int = 1,
    ep: int = 1,
    redundant: int = 0,
    draft: bool = False,
    dtype: str | None = None,
    quantization: str | None = None,
) -> int:
    """The bytes of weights on the fullest rank. `dtype` and `quantization` are the server's flags of those names.

    The `PlanError` of a checkpoint whose size is not known has the field "checkpoint_gib". That of a layout that cuts
    an MLP unevenly has "tp" or "ep".
    """
    weights = sized(checkpoint, dtype, quantization)
    cut = cuts(weights.model, instance("layout", layout, Layout), dp, ep, redundant)
    return max(stage_bytes(weights, layout, cut, draft)).total


def least_rank_bytes(
    checkpoint: Checkpoint,
    layout: Layout,
    *,
    dp: int = 1,
    dtype: str | None = None,
    quantization: str | None = None,
) -> int:
    """A lower bound on `rank_bytes`, whatever other flags say: no rank holds a copy, and there is no vision tower.

    Where only a name or a flag gives the precision, every matrix has that precision's fewest bits; where the flag does
    not say how many, 4. Files that are larger than the count do not raise it: they may hold what is not loaded.
    """
    try:
        weights = sized(checkpoint, dtype, quantization)
    except UnknownSize:
        if quantization is None:
            raise
        weights = sized(attrs.evolve(checkpoint, precision="int4"), dtype)

    def least(weight: Weight) -> int:
        tensor = weight.tensor
        if weights.named_bits and tensor.quantisable:
            return tensor.parameters * weights.named_bits // 8
        return weight.nbytes

    ranks = instance("layout", layout, Layout).tp * layout.pcp
    if weights.model.experts or layout.convention == "sglang":
        ranks *= whole("dp", dp, 1, MAX_RANKS)
    stage_layers = _stage_layers(weights, layout, draft=False)
    stages = [sum(least(weight) for layer in layers for weight in layer) for layers in stage_layers]
    if weights.sketch:  # Which stage is the fullest is not known.
        return math.floor(min(stages) * weights.scale / ranks)
    return math.floor(max(stages) * min(weights.scale, 1) / ranks)
