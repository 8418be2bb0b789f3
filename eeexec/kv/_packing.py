"""Indexed copies between a cache and a staging buffer, by tables of addresses."""

import itertools
import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from eeexec.errors import ExecError
from eeplan import kv
from eeplan._values import Ints
from eeplan.kv._rows import Rows, RowTable

# Indexed copies cost by the element, so bytes are viewed as the widest type that they are aligned for.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_MAX_ARRAY_BYTES = 2**62  # numpy counts overlapping rows in full
_BY_NUMPY = ("cpu",)  # It copies an opaque item whole, where torch goes word by word.
_ONE_ADDRESS_SPACE = ("cpu", "cuda")


class _Stretch(NamedTuple):
    """The rows of a copy that lie in one storage, one after another."""

    cache: torch.Tensor  # [unit, word]
    cache_index: torch.Tensor
    span: slice  # of its units among all of the copy's


class _FlatCopy(NamedTuple):
    """Cache and pack as contiguous tensors of equal units.

    Indexing a strided view would make CANN copy all of it, and write all of it back over the model's own writes.
    """

    stretches: list[_Stretch]
    pack: torch.Tensor
    pack_index: torch.Tensor | None  # None if the units fill `pack` in order

    def gather(self) -> None:
        units = self.pack if self.pack_index is None else self.pack.new_empty(len(self.pack_index), self.pack.shape[1])
        for cache, index, span in self.stretches:
            torch.index_select(cache, 0, index, out=units[span])
        if self.pack_index is not None:
            self.pack.index_copy_(0, self.pack_index, units)

    def scatter(self) -> None:
        units = self.pack if self.pack_index is None else self.pack.index_select(0, self.pack_index)
        for cache, index, span in self.stretches:
            cache.index_copy_(0, index, units[span])


class Arenas:
    """A cache's storages, as ranges of addresses that one indexed copy can reach.

    On a CPU or CUDA that is the whole address space, so the calls for a pack do not grow with its layers. Other
    devices attach a format to each storage, so there each is its own.
    """

    def __init__(self, storages: Iterable[torch.UntypedStorage], device: torch.device) -> None:
        self._device = device
        distinct = list({storage._cdata: storage for storage in storages}.values())
        self._storages = sorted(distinct, key=torch.UntypedStorage.data_ptr)
        self._places = self._addresses_and_sizes()
        self._bases = np.array([address for address, _ in self._places], np.int64)
        if device.type == "meta":  # Its tensors have no address, so each storage is given one.
            self._bases = np.cumsum([0, *(kv.align_up(size, 512) for _, size in self._places)])[:-1]
        self._base_of = {storage._cdata: int(base) for storage, base in zip(self._storages, self._bases, strict=True)}

    def address(self, view: torch.Tensor) -> int:
        return self._base_of[view.untyped_storage()._cdata] + int(view.storage_offset()) * view.element_size()

    def _addresses_and_sizes(self) -> list[tuple[int, int]]:
        return [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]

    def _owners(self, rows: Rows) -> Ints:
        """For each buffer of `rows`, the number of its storage."""
        return np.searchsorted(self._bases, rows.cache.starts[:, 0], "right") - 1

    def _follow(self, rows: Rows) -> tuple["Arenas", Rows]:
        """These arenas and `rows`, wherever a sleep and a wake have left the storages."""
        places = self._addresses_and_sizes()
        if places == self._places:
            return self, rows
        if any(size < size_before for (_, size), (_, size_before) in zip(places, self._places, strict=True)):
            raise ExecError("the cache's memory has been released; restore it before a copy")
        moved = np.array([address for address, _ in places]) - self._bases
        cache = rows.cache._replace(starts=rows.cache.starts + moved[self._owners(rows), None])
        return Arenas(self._storages, self._device), Rows(cache, rows.pack)

    def gather(self, rows: Rows, buffer: torch.Tensor, offset: int = 0) -> None:
        """Copy `rows` into the pack that starts `offset` bytes into `buffer`."""
        arenas, rows = self._follow(rows)
        if self._device.type in _BY_NUMPY:
            _on_cpu(rows, buffer.data_ptr() + offset, gather=True)
        else:
            arenas._flat_copy(rows, buffer, offset).gather()

    def scatter(self, rows: Rows, buffer: torch.Tensor, offset: int = 0) -> None:
        arenas, rows = self._follow(rows)
        if self._device.type in _BY_NUMPY:
            _on_cpu(rows, buffer.data_ptr() + offset, gather=False)
        else:
            arenas._flat_copy(rows, buffer, offset).scatter()

    def _flat_copy(self, rows: Rows, buffer: torch.Tensor, offset: int) -> _FlatCopy:
        """One index serves all storages, so that each costs a single launch."""
        storages = self._by_storage(rows)
        pack = rows.pack.shifted(int(buffer.storage_offset()) + offset)
        from_first = [table.starts - table.first for _, _, table in storages]
        relative = rows.cache._replace(starts=np.concatenate(from_first))
        width = math.gcd(relative.width, pack.width)
        alignments = [math.gcd(base, table.first) for base, _, table in storages]
        word = math.gcd(4 if self._device.type == "npu" else 16, width, pack.first, *alignments)

        index = self._index(relative, width)
        stretches = []
        start = 0
        for _, storage, table in storages:
            span = slice(start, start + table.starts.size * table.row_bytes // width)
            stretches.append(_Stretch(self._flat(storage, table, width, word), index[span], span))
            start = span.stop
        pack_index = None if pack.is_in_order else self._index(pack, width)
        return _FlatCopy(stretches, self._flat(buffer.untyped_storage(), pack, width, word), pack_index)

    def _by_storage(self, rows: Rows) -> list[tuple[int, Any, RowTable]]:
        """For each run of buffers in one storage: its address, the storage, and their rows counted from there."""
        owners = self._owners(rows)
        if self._device.type in _ONE_ADDRESS_SPACE and owners.min() < owners.max():
            base = int(self._bases[owners.min()])
            storage = torch._C._construct_storage_from_data_pointer(base, self._device, rows.cache.stop - base)
            return [(base, storage, rows.cache.shifted(-base))]
        runs = []
        borders = [0, *(np.flatnonzero(np.diff(owners)) + 1), len(owners)]
        for start, stop in itertools.pairwise(borders):
            base = int(self._bases[owners[start]])
            runs.append((base, self._storages[owners[start]], rows.of_buffers(slice(start, stop)).cache.shifted(-base)))
        return runs

    def _flat(self, storage: torch.UntypedStorage, table: RowTable, width: int, word: int) -> torch.Tensor:
        shape = (table.stop - table.first) // width, width // word
        flat = torch.empty(0, dtype=_WORDS[word], device=self._device)
        return flat.set_(storage, table.first // word, shape, (width // word, 1))

    def _index(self, table: RowTable, width: int) -> torch.Tensor:
        starts, within_row = (torch.from_numpy(units).to(self._device) for units in table.units(width))
        return (starts[:, None] + within_row).flatten()


def _on_cpu(rows: Rows, pack_address: int, *, gather: bool) -> None:
    spacing = rows.cache.spacing
    count = (rows.cache.stop - rows.cache.first) // spacing
    if len(rows.cache.starts) > 1 and count * rows.cache.row_bytes > _MAX_ARRAY_BYTES:
        for number in range(len(rows.cache.starts)):
            _on_cpu(rows.of_buffers([number]), pack_address, gather=gather)
        return
    pack = rows.pack.shifted(pack_address)
    cache, index = _overlapping_rows(rows.cache, spacing)
    if pack.is_in_order:
        packed = _array(pack, len(index), pack.row_bytes)
        pack_index = None
    else:
        packed, pack_index = _overlapping_rows(pack, pack.spacing)
    if not gather:
        cache[index] = packed if pack_index is None else packed[pack_index]
    elif pack_index is None and not pack.shape:  # numpy would gather into a new array, and then copy that.
        torch.index_select(_bytes(cache), 0, torch.from_numpy(index), out=_bytes(packed))
    else:
        packed[... if pack_index is None else pack_index] = cache[index]


def _overlapping_rows(table: RowTable, spacing: int) -> tuple[np.ndarray[Any, Any], Ints]:
    """An array with a row at every address that a row of `table` could have, and the numbers of those that it has."""
    index = (table.starts.ravel() - table.first) // spacing
    return _array(table, int(index.max()) + 1, spacing), index


def _array(table: RowTable, count: int, spacing: int) -> np.ndarray[Any, Any]:
    """`count` rows of opaque items. `tensor.numpy()` would forbid ever freeing the storage in place."""
    layout = {"shape": (count, *table.shape), "strides": (spacing, *table.strides), "typestr": f"|V{table.size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (table.first, False), "version": 3}))


def _bytes(rows: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.from_numpy(rows[:, None].view(np.uint8))
