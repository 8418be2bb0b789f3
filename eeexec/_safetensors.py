"""Where a safetensors file keeps its tensors. Only its header is read."""

import json
from pathlib import Path
from typing import NamedTuple

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# What reading a file that is missing, or of another format, may raise.
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class StoredTensor(NamedTuple):
    label: str  # its name, type and shape
    path: Path
    start: int  # in the file
    size: int


def stored_tensors(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
    tensors = []
    for name, entry in header.items():
        if name != "__metadata__":
            start, stop = entry["data_offsets"]
            label = f"{name} {entry['dtype']} {entry['shape']}"
            tensors.append(StoredTensor(label, path, _LENGTH_BYTES + header_bytes + start, stop - start))
    return tensors
