"""Placements in the forms that the frameworks load, as plain values for JSON."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eeplan._values import Ints, instance, whole
from eeplan.errors import PlanError
from eeplan.experts._loads import read_array
from eeplan.experts._placement import Placement
from eeplan.experts._slots import EMPTY, occurrence

_MAP = "physical_to_logical_map"


def entry(document: Any, key: str) -> Any:
    if not isinstance(document, dict) or key not in document:
        raise PlanError(f"{key!r} is missing", "keep the file as the framework wrote it", field=key)
    return document[key]


def read_map(document: Any, key: str) -> Ints:
    """The checked `[layer, slot]` -> expert under `key`."""
    flat = read_array(key, entry(document, key), "iu", (2,), "pass expert numbers shaped [layer, slot]")
    return Placement(flat[:, None]).slots[:, 0]


def on_ranks(flat: Ints, ranks: int) -> Placement:
    if flat.shape[1] % whole("ranks", ranks, 1):
        raise PlanError(
            f"its {flat.shape[1]} slots a layer do not fill {ranks} ranks",
            "give the ranks that it is for",
            field="ranks",
        )
    return Placement(flat.reshape(len(flat), ranks, -1))


def read_document(document: Any) -> tuple[Ints, int | None]:
    """A framework's `[layer, slot]` -> expert, and the number of ranks if the form has one."""
    if isinstance(document, dict) and "layer_list" in document:
        table = [
            [entry(device, "device_expert") for device in instance("device_list", entry(layer, "device_list"), list)]
            for layer in instance("layer_list", document["layer_list"], list)
        ]
        placement = Placement(table)
        return placement.slots.reshape(placement.layers, -1), placement.ranks
    if isinstance(document, dict) and "target" in document:
        if (version := whole("version", entry(document, "version"))) != 1:
            raise PlanError(f"version={version} of vllm-ascend's placement is not known", "use 1", field="version")
        return read_map(document["target"], _MAP), whole("ep_size", entry(document, "ep_size"), 1)
    if isinstance(document, dict) and _MAP in document:
        return read_map(document, _MAP), None
    raise PlanError("it is no placement", f"pass one in the form of eeplan, {', '.join(WRITERS)}", field="previous")


def _sglang(placement: Placement) -> dict[str, Any]:
    """For `--init-expert-location`, which takes any further key for an argument."""
    return {_MAP: _full(placement).reshape(placement.layers, -1).tolist()}


def _ascend(placement: Placement) -> dict[str, Any]:
    """For `expert_placement_path`."""
    target = {
        "num_logical_experts": placement.experts,
        "num_redundant_experts": placement.slots[0].size - placement.experts,
        _MAP: _without_twins(placement).reshape(placement.layers, -1).tolist(),
    }
    return {"version": 1, "ep_size": placement.ranks, "target": target}


def _ascend_tables(placement: Placement) -> dict[str, Any]:
    """For `expert_map_path`."""
    layers = [
        {
            "layer_id": layer,
            "device_count": placement.ranks,
            "device_list": [{"device_id": rank, "device_expert": held} for rank, held in enumerate(ranks)],
        }
        for layer, ranks in enumerate(_without_twins(placement).tolist())
    ]
    return {"moe_layer_count": placement.layers, "layer_list": layers}


def _full(placement: Placement) -> Ints:
    if (placement.slots == EMPTY).any():
        raise PlanError(
            "the placement has empty slots, which no framework loads", "fill them with place", field="slots"
        )
    return placement.slots


def _without_twins(placement: Placement) -> Ints:
    for layer, rank, slot in np.argwhere(occurrence(_full(placement)) > 0)[:1]:
        raise PlanError(
            f"rank {rank} has expert {placement.slots[layer, rank, slot]} twice in layer {layer}, "
            "which vllm-ascend does not load",
            "place with load in every layer, no cap, and no more slots a rank than experts",
            field="slots",
        )
    return placement.slots


WRITERS: dict[str, Callable[[Placement], dict[str, Any]]] = {
    "sglang": _sglang,
    "vllm-ascend": _ascend,
    "vllm-ascend-0.23": _ascend_tables,
}
