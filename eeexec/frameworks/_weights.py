"""Tells checkpoints apart by their content, wherever they lie and whatever they are served as."""

import hashlib
import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from eeexec._safetensors import UNREADABLE, StoredTensor, stored_tensors
from eeexec.errors import ExecError

_BUDGET = 512 * 2**20  # bytes to read, shared evenly among the tensors
_WINDOW = 2**20
# Files that show where a download lies. In a cache folder of their own, the weights come without their config.
_LANDMARKS = ("model.safetensors.index.json", "model.safetensors", "config.json", "adapter_config.json")
_OTHER_FORMATS = ("pytorch_model*.bin", "adapter_model.bin", "*.gguf", "*.pt", "*.pth")


def fingerprint(model: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """A digest of a checkpoint's folder or file, or of a hub name that has been downloaded.

    It covers every tensor's name, type and shape, and of a large tensor some evenly spread values. How safetensors are
    split into files makes no difference. Raises `ExecError` if the weights are not on this host.
    """
    try:
        tensors = sorted(tensor for path in _files(model, revision, cache_dir) for tensor in _tensors(path))
        if not tensors:
            raise ExecError(f"{model} has no weight files")
        share = _BUDGET // len(tensors)
        with ThreadPoolExecutor(16) as pool:  # On a network file system the time goes into waiting.
            digests = pool.map(lambda tensor: _digest(tensor, share), tensors)
            return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    except (ImportError, *UNREADABLE) as error:
        raise ExecError(f"cannot read the weights of {model} ({error})") from error


def _files(model: str, revision: str | None, cache_dir: str | None) -> list[Path]:
    path = Path(model)
    if path.is_file():
        return [path]
    if not path.is_dir():
        hub = importlib.import_module("huggingface_hub")
        cached = (hub.try_to_load_from_cache(model, name, cache_dir, revision) for name in _LANDMARKS)
        landmark = next((found for found in cached if isinstance(found, str)), None)
        if landmark is None:
            raise ExecError(f"{model} is neither a path nor in the Hugging Face cache")
        path = Path(landmark).parent
    index = path / "model.safetensors.index.json"
    if index.exists():  # The folder may hold a second copy in another format.
        return [path / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    for pattern in ("*.safetensors", *_OTHER_FORMATS):
        if files := list(path.glob(pattern)):
            return files
    return []


def _tensors(path: Path) -> list[StoredTensor]:
    """A file of another format counts as one tensor."""
    if path.suffix == ".safetensors":
        return stored_tensors(path)
    size = path.stat().st_size
    shard = path.name if "-of-" in path.name else ""
    return [StoredTensor(f"file of {size} bytes {shard}", path, 0, size)]


def _digest(tensor: StoredTensor, share: int) -> bytes:
    """Reads `share` bytes at most, in windows from the tensor's first byte to its last."""
    if tensor.size <= share:
        window = tensor.size
        offsets = [0]
    else:
        count = max(2, share // _WINDOW)
        window = share // count
        offsets = [(tensor.size - window) * n // (count - 1) for n in range(count)]
    digest = hashlib.sha256(tensor.label.encode())
    with tensor.path.open("rb", buffering=0) as file:
        for offset in offsets:
            file.seek(tensor.start + offset)
            digest.update(file.read(window))
    return digest.digest()
