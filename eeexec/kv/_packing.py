"""The indexed copies between a cache's pieces and a staging buffer."""

import functools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from eeexec.kv._pieces import Piece
from eeplan import kv
from eeplan._values import Ints
from eeplan.kv._leg import strips

# Indexed copies cost by the element, so bytes are viewed as the widest type that they are aligned for.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Copy(NamedTuple):
    """The cache's `rows[which]` and their place in the buffer."""

    rows: torch.Tensor
    which: tuple[torch.Tensor, ...]
    packed: torch.Tensor

    def gather(self) -> None:
        if len(self.which) == 1 and self.packed.is_contiguous():
            torch.index_select(self.rows, 0, self.which[0], out=self.packed)
        else:
            self.packed.copy_(self.rows[self.which])

    def scatter(self) -> None:
        if self.rows.is_cpu:  # torch scatters word by word; numpy copies an opaque item whole.
            _opaque(self.rows)[tuple(each.numpy() for each in self.which)] = _opaque(self.packed)
        elif len(self.which) == 1:
            self.rows.index_copy_(0, self.which[0], self.packed)
        else:
            self.rows[self.which] = self.packed


def copies(
    leg: kv.Leg, slots: Ints, first_head: int, layers: Sequence[Sequence[Piece]], buffer: torch.Tensor
) -> Iterator[Copy]:
    """One side of `leg`, at `slots` of the pieces of its `layers`. A row is a strip of tokens within one block."""
    heads, cells = len(leg.heads), leg.tokens * len(leg.heads)
    widest = 4 if buffer.device.type == "npu" else 16

    @functools.cache
    def words(n: int) -> torch.Tensor:
        return buffer[: buffer.numel() // n * n].view(_WORDS[n])

    @functools.cache
    def strips_of(block_size: int) -> list[tuple[int, torch.Tensor]]:
        found = _strips(slots.tobytes(), leg.lengths.tobytes(), block_size)
        return [(row, index.to(buffer.device)) for row, index in found]

    for number, pieces in enumerate(layers):
        for part, offset, view in pieces:
            blocks, block_size, _, size = view.shape
            block_stride, token_stride, head_stride, _ = view.stride()
            start, width = cells * (number * leg.cell_bytes + part.start) + offset, len(part)
            n = math.gcd(widest, start, width, size, view.storage_offset(), view.data_ptr(), *view.stride()[:3])
            cache, flat = view.view(_WORDS[n]) if n > 1 else view, words(n)
            joined = size == width and (heads == 1 or head_stride == size)
            cell = (1, heads * size // n) if joined else (heads, size // n)
            base = cache.storage_offset() + first_head * head_stride // n
            strides = token_stride // n, head_stride // n, 1
            for row, index in strips_of(block_size):
                shape, each = (row, *cell), block_size // row
                dense = row * heads * width // n, heads * width // n, width // n, 1
                packed = flat.as_strided((index.numel(), *shape), dense, flat.storage_offset() + start // n)
                start += index.numel() * row * heads * width
                if each == 1 or block_stride == block_size * token_stride:
                    rows = cache.as_strided((blocks * each, *shape), (block_stride // each // n, *strides), base)
                    yield Copy(rows, (index,), packed)
                else:
                    apart = block_stride // n, row * strides[0], *strides
                    rows = cache.as_strided((blocks, each, *shape), apart, base)
                    yield Copy(rows, (index // each, index % each), packed)


@functools.lru_cache(maxsize=32)  # The packs of a leg mostly differ in their layers alone.
def _strips(slots: bytes, lengths: bytes, block_size: int) -> list[tuple[int, torch.Tensor]]:
    found = strips(np.frombuffer(slots, np.int64), np.frombuffer(lengths, np.int64), block_size)
    return [(row, torch.from_numpy(index)) for row, index in found]


def _opaque(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A view with the last axis as one item. `tensor.numpy()` would forbid ever freeing the storage in place."""
    word = tensor.element_size()
    layout = {"shape": tuple(tensor.shape[:-1]), "strides": tuple(n * word for n in tensor.stride()[:-1])}
    memory = {"data": (tensor.data_ptr(), False), "typestr": f"|V{tensor.shape[-1] * word}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout | memory))
