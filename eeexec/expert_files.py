"""Read the loads and placements that the frameworks write, and write the placements that they load.

A file is `.pt` (which needs torch), `.npy`, `.jsonl` or else JSON. No reader runs code from a file.
"""

import json
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eeplan import PlanError, serialize
from eeplan._values import Ints, instance, one_of, whole
from eeplan.experts import Placement
from eeplan.experts._documents import WRITERS, on_ranks, read_document
from eeplan.experts._recordings import Recording, combine, read_recording

__all__ = ["read_loads", "read_placement", "write_placement"]

FORMATS = ("eeplan", *WRITERS)
Name = str | os.PathLike[str]


def read_loads(*paths: Name, experts: int | None = None) -> NDArray[np.float64]:
    """The window `[sample, layer, expert]` of one or more files. vLLM's responses need the count of `experts`."""
    return read_recordings(paths, None if experts is None else whole("experts", experts, 1, 2**16)).loads


def read_recordings(paths: tuple[Name, ...], experts: int | None) -> Recording:
    if not paths:
        raise PlanError("there is no file of loads", "name one or more", field="loads")
    recordings = []
    for path in map(_path, paths):
        document = _parse(path)
        try:
            recordings.append(read_recording(document, experts))
        except PlanError as error:
            raise error.within(path) from None
    return combine(recordings)


def read_placement(path: Name, *, ranks: int | None = None, slots_per_rank: int | None = None) -> Placement:
    """A placement in any form that `write_placement` writes. SGLang's needs `ranks` or `slots_per_rank`."""
    document = _parse(_path(path))
    try:
        if isinstance(document, dict) and document.get("format") == "eeplan":
            placement = instance("its value", serialize.loads(json.dumps(document)), Placement)
        else:
            flat, stated = read_document(document)
            placement = on_ranks(flat, stated or count_ranks(flat, ranks, slots_per_rank))
        if ranks is not None and ranks != placement.ranks:
            raise PlanError(f"it is for {placement.ranks} ranks, not {ranks}", "leave the count out", field="ranks")
    except PlanError as error:
        raise error.within(path) from None
    return placement


def count_ranks(flat: Ints, ranks: int | None, slots_per_rank: int | None) -> int:
    """The ranks of a `[layer, slot]` that does not say."""
    if ranks is not None:
        return ranks
    if slots_per_rank is None or flat.shape[1] % whole("slots_per_rank", slots_per_rank, 1):
        raise PlanError(f"it does not say how many ranks share its {flat.shape[1]} slots", "give them", field="ranks")
    return int(flat.shape[1]) // slots_per_rank


def write_placement(placement: Placement, path: Name, format: str = "eeplan") -> None:
    """Write JSON for "eeplan", "sglang", "vllm-ascend" or "vllm-ascend-0.23".

    SGLang wants a row for every layer of the model, and vllm-ascend for those with experts alone.
    """
    instance("placement", placement, Placement)
    path = _path(path)
    check_output(path, format)
    text = serialize.dumps(placement) if format == "eeplan" else json.dumps(WRITERS[format](placement))
    try:
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise PlanError(
            f"cannot write {path} ({error.strerror})", "name a file in a writable folder", field="path"
        ) from None


def check_output(path: Path, format: str) -> None:
    if format == "vllm":
        raise PlanError("vLLM loads no placement from a file", "run it with EEPLAN=experts", field="format")
    if one_of("format", format, FORMATS) != "eeplan" and path.suffix != ".json":
        raise PlanError(f"{format} would not load {path}", "end the file's name in .json", field="path")


def _path(name: Name) -> Path:
    return Path(os.path.expanduser(name if isinstance(name, os.PathLike) else instance("path", name, str)))


def _parse(path: Path) -> Any:
    kind = path.suffix.lower()
    try:
        if kind in (".pt", ".pth"):
            return _load_tensors(path)
        if kind == ".npy":
            with path.open("rb") as file:
                return np.lib.format.read_array(file)
        if kind == ".jsonl":
            return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        return json.loads(path.read_bytes())
    except ImportError:
        raise PlanError(f"{path} needs torch", "install eeplan[exec], or save it as JSON", field="path") from None
    except OSError as error:
        raise PlanError(
            f"cannot read {path} ({error.strerror or error})", "name a readable file", field="path"
        ) from None
    except (ValueError, RuntimeError, EOFError, LookupError, MemoryError, pickle.UnpicklingError) as error:
        form = {".pt": "plain tensors", ".pth": "plain tensors", ".npy": "an array", ".jsonl": "JSON lines in UTF-8"}
        raise PlanError(
            f"{path} is not {form.get(kind, 'JSON')} ({str(error).partition(os.linesep)[0][:100]})",
            "pass a whole .json, .jsonl, .npy or .pt file",
            field="path",
        ) from None


def _load_tensors(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)
