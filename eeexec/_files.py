"""Finds a model, and reads what its folder says of it."""

import difflib
import json
import os
from pathlib import Path
from typing import Any

from eeexec import _hub
from eeexec._safetensors import UNREADABLE, stored_tensors
from eeplan import Model, PlanError
from eeplan.weights import Checkpoint

_MAX_CONFIG_MIB = 16
_MAX_LISTING_MIB = 256  # An index or a description has a line for each tensor of each expert.

_CONFIG = "config.json"
_MODELOPT = "hf_quant_config.json"
_MODELSLIM = "quant_model_description.json"


def find_checkpoint(
    source: str | os.PathLike[str], *, download: bool = False, revision: str | None = None
) -> Checkpoint:
    """The checkpoint of a `config.json`, of the folder that holds one, of a preset, or of a Hugging Face name.

    A name is looked for in the Hugging Face cache, at `revision`. With `download`, its config is fetched into that
    cache. Last, a well-known family's name stands for its shape, and the checkpoint's `guess` says so.
    The `PlanError` has the field "model" if nothing is found, and another if what is found cannot be read.
    """
    name = os.fspath(source)
    path = _config_path(name, download, revision)
    if path is None:
        return _by_name(name)
    config = _read_object(path, _MAX_CONFIG_MIB)
    _model(config, path)  # It refuses what is no model's config, naming the file.
    if path.name != _CONFIG:  # A copy: the files beside it may be another model's.
        return Checkpoint.from_hf_config(config, name=name)
    if not config.get("quantization_config") and (settings := _quantization(path.parent)):
        config["quantization_config"] = settings
    return Checkpoint.from_hf_config(config, name=name, nbytes=_weight_bytes(path.parent))


def load_model(source: str | os.PathLike[str], *, dtype: str | None = None, indexer_dtype: str | None = None) -> Model:
    """The model of what `find_checkpoint` takes. It downloads nothing, and reads no file but the config.

    The file may be UTF-8, 16 or 32, with or without a BOM. The options are `Model.from_hf_config`'s.
    """
    model, _guess = find_model(os.fspath(source), dtype=dtype, indexer_dtype=indexer_dtype)
    return model


def find_model(name: str, *, download: bool = False, **dtypes: str | None) -> tuple[Model, str]:
    """For what needs no weights: the model, and what was guessed from its name."""
    path = _config_path(name, download, revision=None)
    if path is None:
        checkpoint = _by_name(name)
        return checkpoint.model(**dtypes), checkpoint.guess
    return _model(_read_object(path, _MAX_CONFIG_MIB), path, **dtypes), ""


def _model(config: dict[str, Any], path: Path, **dtypes: str | None) -> Model:
    try:
        return Model.from_hf_config(config, **dtypes)
    except PlanError as error:
        raise error.within(path) from None


def _local_path(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    return path / _CONFIG if os.path.isdir(path) else path


def _config_path(name: str, download: bool, revision: str | None) -> Path | None:
    if not name.strip():
        raise PlanError("the model's name is empty", "give a folder or a Hugging Face name", field="model")
    if os.path.exists(path := _local_path(name)):
        return path
    if name.lower() in Checkpoint.presets() or not _hub.is_name(name):
        return None
    cached = _hub.cached(name, _CONFIG, revision)
    if cached is None and download:
        return _hub.download(name, _CONFIG, revision, beside=(_MODELOPT, _MODELSLIM))
    return cached


def _by_name(name: str) -> Checkpoint:
    if name.lower() in Checkpoint.presets():
        return Checkpoint.preset(name)
    if guessed := Checkpoint.named(name):
        return guessed
    cause = f"{_local_path(name)} does not exist"
    cure = "pass a config.json, its folder, a Hugging Face name or a preset"
    if close := difflib.get_close_matches(name.lower().split("/")[-1][:100], Checkpoint.presets(), 2, cutoff=0.7):
        cure += f", such as {' or '.join(close)}"
    if _hub.is_name(name):
        cause += " here or in the Hugging Face cache"
        cure = f"fetch its config with --download, or {cure}"
    raise PlanError(cause, cure, field="model")


def _read_object(path: Path, max_mib: int) -> dict[str, Any]:
    def refusal(cause: str) -> PlanError:
        name = path.name if path.name in (_MODELOPT, _MODELSLIM) else _CONFIG
        return PlanError(cause, f"use the model's {name} as it was published", field="config")

    try:
        with path.open("rb") as file:
            data = file.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise PlanError(f"cannot read {path} ({error.strerror})", "make it readable", field="config") from None
    if len(data) > max_mib * 2**20:
        raise refusal(f"{path} is larger than {max_mib} MiB")
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise refusal(f"{path} is not JSON ({error})") from None
    if not isinstance(values, dict):
        raise refusal(f"{path} holds a JSON {type(values).__name__}, not an object")
    return values


def _quantization(folder: Path) -> dict[str, Any] | None:
    """The settings that ModelOpt and ModelSlim keep in a file of their own."""
    if os.path.exists(folder / _MODELOPT):
        values = _read_object(folder / _MODELOPT, _MAX_LISTING_MIB)
        inner = values.get("quantization")
        return {**(inner if isinstance(inner, dict) else values), "quant_method": "modelopt"}
    if os.path.exists(folder / _MODELSLIM):
        return {**_read_object(folder / _MODELSLIM, _MAX_LISTING_MIB), "quant_method": "ascend"}
    return None


def _weight_files(folder: Path) -> set[Path]:
    """The files that a server loads. A folder may hold the same weights twice, so an index decides."""
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: not path.name.startswith("model."))
    if not indexes:
        return {folder / "model.safetensors"}
    try:
        files = _read_object(indexes[0], _MAX_LISTING_MIB).get("weight_map")
    except PlanError:
        return set()
    return {folder / name for name in set(map(str, files.values()))} if isinstance(files, dict) else set()


def _weight_bytes(folder: Path) -> int:
    """The size of the tensors, or 0 unless every file is there and whole. An index's own total is often wrong."""
    sizes = [_tensor_bytes(path) for path in _weight_files(folder)]
    return sum(sizes) if all(sizes) else 0


def _tensor_bytes(path: Path) -> int:
    """What a safetensors file holds after its header; 0 for a Git LFS pointer, or a file that is cut short."""
    try:
        size = path.stat().st_size
        if size == 0:  # as a pipe's is, whose opening would wait
            return 0
        tensors = stored_tensors(path)
        is_whole = size == max(tensor.start + tensor.size for tensor in tensors)
        return size - min(tensor.start for tensor in tensors) if is_whole else 0
    except UNREADABLE:
        return 0
