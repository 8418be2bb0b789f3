"""Reading users' files."""

import json
import os
from pathlib import Path

from eeplan import Model, PlanError

_MAX_CONFIG_BYTES = 16 * 2**20


def load_model(source: str | os.PathLike[str], *, dtype: str | None = None, indexer_dtype: str | None = None) -> Model:
    """The model of a `config.json`, of the folder that holds one, or of a preset's name.

    The file may be UTF-8, 16 or 32, with or without a BOM. The options are `Model.from_hf_config`'s.
    """
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        path /= "config.json"
    if not os.path.exists(path):
        if (preset := name.lower().rpartition("/")[2]) in Model.presets():
            return Model.preset(preset, dtype=dtype, indexer_dtype=indexer_dtype)
        raise PlanError(
            f"{path} does not exist", f"pass a config.json, its folder or a preset: {', '.join(Model.presets())}"
        )
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise PlanError(f"cannot read {path} ({error.strerror})", "pass a readable config.json") from None
    if len(data) > _MAX_CONFIG_BYTES:
        raise PlanError(f"{path} is larger than 16 MiB", "pass the model's config.json, not its weights")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not JSON ({error})", "pass the model's config.json") from None
    if not isinstance(config, dict):
        raise PlanError(f"{path} holds a JSON {type(config).__name__}, not an object", "pass the model's config.json")
    try:
        return Model.from_hf_config(config, dtype=dtype, indexer_dtype=indexer_dtype)
    except PlanError as error:
        raise error.within(path) from None
