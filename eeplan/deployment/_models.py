"""Which model each server serves."""

import functools
import re
from collections.abc import Iterator, Sequence

import attrs

from eeplan.deployment._finding import Finding
from eeplan.deployment._gaps import brief, readable
from eeplan.deployment._server import Server
from eeplan.errors import PlanError
from eeplan.model import Model
from eeplan.weights import Checkpoint

_CHANGES_THE_SHAPE = re.compile(r"num_\w*(layers|heads|experts)|n_routed_experts|head_dim|lora_rank|sliding_window")


@functools.lru_cache(maxsize=64)
def _model(checkpoint: Checkpoint, dtype: str | None) -> Model:
    try:
        return checkpoint.model(dtype)
    except PlanError:
        if dtype is None:
            raise
        return checkpoint.model()  # A note says which type the sizes are for.


_named = functools.lru_cache(maxsize=64)(Checkpoint.named)


def with_model(server: Server, given: Model | Checkpoint | None) -> Server:
    """What the caller gives decides, then a config that was found for the server, then its model's name."""
    found = server.checkpoint or _named(readable(server.get("model") or ""))
    if isinstance(given, Model):
        is_the_same = found is not None and _model(found, None).layers == given.layers
        return attrs.evolve(server, given_model=given, checkpoint=found if is_the_same else None)
    checkpoint = given or (None if _CHANGES_THE_SHAPE.search(server.get("overrides") or "") else found)
    model = _model(checkpoint, server.modelled_dtype) if checkpoint else None
    return attrs.evolve(server, checkpoint=checkpoint, given_model=model)


def remarks(servers: Sequence[Server], *, is_given: bool) -> Iterator[Finding]:
    for server in servers:
        if server.given_model is None:
            name = brief(server.get("model") or "none")
            why = "is changed by a flag" if _CHANGES_THE_SHAPE.search(server.get("overrides") or "") else "is not known"
            message = f"the model ({name}) {why}, so the checks that need it did not run; "
            cure = "pass --model with its config.json or a preset, or --download"
            yield Finding("warning", "unresolved", "", message + cure)
        elif server.model.unmodelled:
            message = f"the model has {brief(server.model.unmodelled)}, which eeplan does not model, so its cache was "
            yield Finding("warning", "unresolved", "", message + "not checked")
        if not is_given and server.checkpoint and server.checkpoint.guess:
            yield Finding("note", "unresolved", "", f"{brief(server.checkpoint.guess)}; --model gives another")
