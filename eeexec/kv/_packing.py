"""Indexed copies between a cache and a staging buffer, by tables of addresses."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from eeplan._values import Ints
from eeplan.kv._rows import Rows, Table

# Indexed copies cost by the element, so bytes are viewed as the widest type that they are aligned for.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_MAX_ARRAY_BYTES = 2**62  # numpy counts overlapping rows in full
_BY_NUMPY = ("cpu",)  # It copies an opaque item whole, where torch goes word by word.
_ONE_ADDRESS_SPACE = ("cpu", "cuda")


class Arenas:
    """A cache's storages, as ranges of addresses that one indexed copy can reach.

    On a CPU or CUDA that is the whole address space, so the calls for a pack do not grow with its layers. Other
    devices attach a format to each storage, so there each is its own.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._bases: dict[int, int] = {}  # by storage
        self._storages: list[tuple[int, torch.UntypedStorage]] = []
        made_up = 0  # Meta tensors have no address.
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage._cdata not in self._bases:
                base = made_up if device.type == "meta" else storage.data_ptr()
                made_up += math.ceil(storage.nbytes() / 512) * 512
                self._bases[storage._cdata] = base
                self._storages.append((base, storage))
        self._storages.sort(key=lambda placed: placed[0])

    def address(self, view: torch.Tensor) -> int:
        return self._bases[view.untyped_storage()._cdata] + int(view.storage_offset()) * view.element_size()

    def gather(self, rows: Rows, buffer: torch.Tensor, offset: int = 0) -> None:
        """Copy `rows` into the pack that starts `offset` bytes into `buffer`."""
        if self._device.type in _BY_NUMPY:
            _on_cpu(rows, buffer.data_ptr() + offset, gather=True)
            return
        for cache, cache_index, pack, pack_index in self._flat_copies(rows, buffer, offset):
            if pack_index is None:
                torch.index_select(cache, 0, cache_index, out=pack)
            else:
                pack.index_copy_(0, pack_index, cache.index_select(0, cache_index))

    def scatter(self, rows: Rows, buffer: torch.Tensor, offset: int = 0) -> None:
        if self._device.type in _BY_NUMPY:
            _on_cpu(rows, buffer.data_ptr() + offset, gather=False)
            return
        for cache, cache_index, pack, pack_index in self._flat_copies(rows, buffer, offset):
            cache.index_copy_(0, cache_index, pack if pack_index is None else pack.index_select(0, pack_index))

    def _flat_copies(
        self, rows: Rows, buffer: torch.Tensor, offset: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
        """Cache and pack as contiguous `[n, width]` tensors with their indices; none for a pack that is in order.

        Indexing a strided view would make CANN copy all of it, and write all of it back over the model's own writes.
        """
        for base, storage, some in self._by_storage(rows):
            cache = some.cache.shifted(-base)
            pack = some.pack.shifted(int(buffer.storage_offset()) + offset)
            width = math.gcd(cache.width, pack.width)
            word = math.gcd(4 if self._device.type == "npu" else 16, width, base, cache.first, pack.first)
            yield (
                self._flat(storage, cache, width, word),
                self._index(cache, width),
                self._flat(buffer.untyped_storage(), pack, width, word),
                None if pack.is_in_order else self._index(pack, width),
            )

    def _by_storage(self, rows: Rows) -> Iterator[tuple[int, Any, Rows]]:
        owners = np.searchsorted([base for base, _ in self._storages], rows.cache.starts[:, 0], "right") - 1
        if self._device.type in _ONE_ADDRESS_SPACE and owners.min() < owners.max():
            base = self._storages[owners.min()][0]
            yield base, torch._C._construct_storage_from_data_pointer(base, self._device, rows.cache.stop - base), rows
            return
        for owner in np.unique(owners):
            base, storage = self._storages[owner]
            yield base, storage, rows.of_buffers(owners == owner)

    def _flat(self, storage: torch.UntypedStorage, table: Table, width: int, word: int) -> torch.Tensor:
        shape = (table.stop - table.first) // width, width // word
        flat = torch.empty(0, dtype=_WORDS[word], device=self._device)
        return flat.set_(storage, table.first // word, shape, (width // word, 1))

    def _index(self, table: Table, width: int) -> torch.Tensor:
        starts, within_row = (torch.from_numpy(units).to(self._device) for units in table.units(width))
        return (starts[:, None] + within_row).flatten()


def _on_cpu(rows: Rows, pack_address: int, *, gather: bool) -> None:
    step = rows.cache.step
    count = (rows.cache.stop - rows.cache.first) // step
    if len(rows.cache.starts) > 1 and count * rows.cache.row_bytes > _MAX_ARRAY_BYTES:
        for number in range(len(rows.cache.starts)):
            _on_cpu(rows.of_buffers([number]), pack_address, gather=gather)
        return
    pack = rows.pack.shifted(pack_address)
    cache, index = _overlapping_rows(rows.cache, step)
    if pack.is_in_order:
        packed, pack_index = _array(pack, len(index), pack.row_bytes), None
    else:
        packed, pack_index = _overlapping_rows(pack, pack.step)
    if not gather:
        cache[index] = packed if pack_index is None else packed[pack_index]
    elif pack_index is None and not pack.shape:  # numpy would gather into a new array, and then copy that.
        torch.index_select(_bytes(cache), 0, torch.from_numpy(index), out=_bytes(packed))
    else:
        packed[... if pack_index is None else pack_index] = cache[index]


def _overlapping_rows(table: Table, step: int) -> tuple[np.ndarray[Any, Any], Ints]:
    """An array with a row at every address that a row of `table` could have, and the numbers of those that it has."""
    index = (table.starts.ravel() - table.first) // step
    return _array(table, int(index.max()) + 1, step), index


def _array(table: Table, count: int, step: int) -> np.ndarray[Any, Any]:
    """`count` rows of opaque items. `tensor.numpy()` would forbid ever freeing the storage in place."""
    layout = {"shape": (count, *table.shape), "strides": (step, *table.strides), "typestr": f"|V{table.size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (table.first, False), "version": 3}))


def _bytes(rows: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(rows[:, None].view(np.uint8))
