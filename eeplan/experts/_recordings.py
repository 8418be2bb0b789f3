"""The loads that the frameworks record, from documents that are already parsed. Each is known by its keys."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eeplan._values import Ints, instance, whole
from eeplan.errors import PlanError
from eeplan.experts._documents import entry, read_map
from eeplan.experts._loads import read_array, read_loads, sum_by_expert
from eeplan.experts._slots import EMPTY, Floats

_KNOWN = (
    "pass SGLang's logical_count or records, vLLM's responses or expert_load_window, vllm-ascend's moe_load, "
    "or an array [layer, expert]"
)


class Recording(NamedTuple):
    loads: Floats  # [sample, layer, expert]
    slots: Ints | None = None  # [layer, slot]: the experts that served, where the loads were counted by slot
    steps: Sequence[int] | None = None  # Each sample's step, where every rank records its own part of that step
    lacks_dense_layers: bool = False  # Whether it is known to have a row for the layers with experts alone


def read_recording(document: Any, experts: int | None) -> Recording:
    """`experts` is the model's count, if that is known."""
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict):
        return Recording(read_loads(document))
    if "choices" in first:
        return Recording(_responses(document if isinstance(document, list) else [document], experts))
    if isinstance(document, list):
        return combine([read_recording(instance("a list's item", item, dict), experts) for item in document])
    if "logical_count" in document:
        return Recording(read_loads(document["logical_count"]))
    if "records" in document:
        return _sglang_passes(document)
    if "expert_load_window" in document:
        slots = read_map(document, "physical_to_logical_map")
        loads = _by_expert(document["expert_load_window"], slots)
        return Recording(loads, slots, range(len(loads)), lacks_dense_layers=True)
    if "moe_load" in document:
        return _ascend_tables(document)
    raise PlanError(f"it has no loads among its keys ({', '.join(map(str, document))[:100]})", _KNOWN, field="loads")


def combine(recordings: Sequence[Recording]) -> Recording:
    """One window, with the last known slots. The ranks' parts of a step are added up."""
    shapes = {recording.loads.shape[1:] for recording in recordings}
    if len(shapes) > 1:
        raise PlanError(
            f"the loads differ in [layers, experts]: {' and '.join(str(list(shape)) for shape in sorted(shapes))}",
            "pass loads of one model, from one framework",
            field="loads",
        )
    samples: dict[object, Floats] = {}
    for number, recording in enumerate(recordings):
        keys: Sequence[object] = recording.steps or [(number, index) for index in range(len(recording.loads))]
        for key, sample in zip(keys, recording.loads, strict=True):
            samples[key] = samples[key] + sample if key in samples else sample
    slots = [recording.slots for recording in recordings if recording.slots is not None]
    return Recording(
        np.array(list(samples.values())),
        slots[-1] if slots else None,
        lacks_dense_layers=any(recording.lacks_dense_layers for recording in recordings),
    )


def _by_expert(by_slot: Any, slots: Ints) -> Floats:
    loads = read_loads(by_slot)
    if loads.shape[1:] != slots.shape:
        raise PlanError(
            f"the loads are for {list(loads.shape[1:])} [layers, slots], and the map for {list(slots.shape)}",
            "save both at the same time",
            field="loads",
        )
    return sum_by_expert(loads, slots)


def _sglang_passes(document: dict[str, Any]) -> Recording:
    """One rank's file from the recorder's modes `per_pass` and `per_token`."""
    slots = read_map(document, "last_physical_to_logical_map")
    records = instance("records", document["records"], list)
    counts = [entry(record, "global_physical_count") for record in records]
    steps = [whole("forward_pass_id", entry(record, "forward_pass_id")) for record in records]
    return Recording(_by_expert(counts or np.zeros(slots.shape), slots), slots, steps or None)


def _ascend_tables(document: dict[str, Any]) -> Recording:
    """The `shared_dict` of vllm-ascend 0.23's EPLB. `expert_maps[layer, rank, expert]` is a slot of the rank, or -1."""
    shape = "pass numbers shaped [layer, rank, slot], or a window of them"
    by_slot = read_array("moe_load", document["moe_load"], "iuf", (3, 4), shape)
    maps = read_array("expert_maps", entry(document, "expert_maps"), "i", (3,), "pass [layer, rank, expert]")
    layers, ranks, width = by_slot.shape[-3:]
    if maps.shape[:2] != (layers, ranks) or maps.max() >= width:
        raise PlanError("moe_load and expert_maps are of different sizes", "save both at the same time", field="loads")
    slots = np.full((layers, ranks, width), EMPTY)
    layer, rank, expert = np.nonzero(maps >= 0)
    slots[layer, rank, maps[layer, rank, expert]] = expert
    flat = read_map({"expert_maps": slots.reshape(layers, -1)}, "expert_maps")
    return Recording(_by_expert(by_slot.reshape(-1, *flat.shape), flat), flat, lacks_dense_layers=True)


def _responses(responses: list[Any], experts: int | None) -> Floats:
    """One sample, from what vLLM answers under `--enable-return-routed-experts`."""
    if experts is None:
        raise PlanError("responses do not say how many experts there are", "name the model", field="experts")
    choices = [choice for response in responses for choice in instance("choices", entry(response, "choices"), list)]
    texts = [text for choice in choices if (text := instance("choices", choice, dict).get("routed_experts"))]
    if not texts:
        raise PlanError(
            "no response has routed_experts", "start vLLM with --enable-return-routed-experts", field="loads"
        )
    counted = combine([Recording(_count_routed(text, experts), steps=[0]) for text in texts])
    return counted.loads


def _count_routed(text: str, experts: int) -> Floats:
    try:
        routed = np.lib.format.read_array(io.BytesIO(base64.b64decode(text, validate=True)))
    except (ValueError, TypeError, MemoryError) as error:
        raise PlanError(f"routed_experts is damaged ({error})", "keep it as vLLM sent it", field="loads") from None
    if (
        routed.ndim != 3
        or routed.dtype.kind not in "iu"
        or not 0 <= routed.min(initial=0) <= routed.max(initial=0) < experts
    ):
        raise PlanError(
            f"routed_experts is not [token, layer, choice] of experts below {experts}",
            "name the model that answered",
            field="loads",
        )
    # A dense layer is left at 0. So is a token that was not routed, which shows where a token has several choices.
    layers, top_k = routed.shape[1:]
    was_routed = routed.any(axis=2 if top_k > 1 else (0, 2), keepdims=True)
    keys = (np.arange(layers)[:, None] * experts + routed.astype(np.int64))[np.broadcast_to(was_routed, routed.shape)]
    return np.bincount(keys, minlength=layers * experts).reshape(1, layers, experts).astype(np.float64)
