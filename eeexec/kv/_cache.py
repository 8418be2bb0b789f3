"""One rank's paged tensors, and the copies between them and a staging buffer."""

import functools
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch

from eeexec.kv._tensors import extents_of
from eeplan import CacheGroup, Layout, Model, PlanError, kv
from eeplan._values import instance, items, one_of, whole
from eeplan.kv._leg import strips
from eeplan.layout import Shard
from eeplan.views import format_ranges

Key = int | tuple[str, int]

# Indexed copies cost by the element, so bytes are viewed as the widest type that they are aligned for.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Cache:
    """The KV cache of one rank. It keeps views of the tensors, and copies none.

    `tensors` maps each of the rank's layers, by the model's number, to a tensor or to several that together
    make up the layer's cell, such as `(key, value)`. Where a layer is in several cache groups, the key is
    `(group, layer)`. Each tensor is viewed as `[block, token, head, ...]`, with any strides: pass an HND tensor
    as `tensor.transpose(1, 2)`. With one head, `[block, token, size]` will do. Blocks may be a kernel's, and so
    smaller than the layout's. Draft layers may be left out.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        rank: int,
        tensors: Mapping[Any, torch.Tensor | Sequence[torch.Tensor]],
    ) -> None:
        self.model, self.layout, self.rank = model, layout, rank
        self._shards = _shards(model, layout, rank)
        if not isinstance(tensors, Mapping):
            raise PlanError(f"tensors={reprlib.repr(tensors)} is not a mapping; pass {{layer number: (key, value)}}")
        self.tensors: dict[tuple[str, int], tuple[torch.Tensor, ...]] = {}
        for key, given in tensors.items():
            parts = (given,) if isinstance(given, torch.Tensor) else items(f"tensors[{key!r}]", given, 64)
            self.tensors[self._name(key)] = tuple(instance(f"tensors[{key!r}]", t, torch.Tensor) for t in parts)
        for name, shard in self._shards.items():
            if missing := [n for n in shard.layers if n < model.layers and (name, n) not in self.tensors]:
                raise PlanError(
                    f"tensors lacks {name!r} layers {format_ranges(missing)}, which rank {rank} holds; add them"
                )
        devices = {tensor.device for parts in self.tensors.values() for tensor in parts}
        if len(devices) > 1:
            raise PlanError(f"tensors lie on {sorted(map(str, devices))}; keep one rank's cache on one device")
        self.device = devices.pop() if devices else torch.device("cpu")
        self._pieces = {
            (name, layer): _pieces(f"{name!r} layer {layer}", model.group(name), self._shards[name], parts)
            for (name, layer), parts in sorted(self.tensors.items())
        }
        self.memory = kv.Memory(
            kv.Buffer(
                group=name, layer=layer, address=piece.data_ptr(), first_head=self._shards[name].heads.start,
                **dict(zip(("blocks", "block_size", "heads", "size"), piece.shape, strict=True)),
                **dict(zip(("block_stride", "token_stride", "head_stride"), piece.stride(), strict=False)),
            )
            for (name, layer), pieces in self._pieces.items()
            for _, _, piece in pieces
        )  # fmt: skip
        self._slots = {key: min(p.shape[0] * p.shape[1] for _, _, p in found) for key, found in self._pieces.items()}

    @classmethod
    def zeros(
        cls,
        model: Model,
        layout: Layout,
        rank: int,
        blocks: int | Mapping[str, int],
        *,
        device: str | torch.device = "cpu",
    ) -> "Cache":
        """A new cache with a `[block, token, head, size]` tensor for each part of each layer."""
        tensors = {}
        for name, (layers, heads, share) in _shards(model, layout, rank).items():
            shape = (
                whole("blocks", blocks.get(name) if isinstance(blocks, Mapping) else blocks, 1),
                share.block_size,
                len(heads),
            )
            for layer in layers:
                tensors[name, layer] = [
                    torch.zeros(*shape, part.size, dtype=getattr(torch, part.dtype), device=device)
                    for part in model.group(name).parts
                ]
        return cls(model, layout, rank, tensors)

    def _name(self, key: Key) -> tuple[str, int]:
        group, layer = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
        for name, shard in self._shards.items():
            if group in (None, name) and layer in shard.layers:
                return name, int(layer)
        held = "; ".join(f"{name!r} layers {format_ranges(shard.layers)}" for name, shard in self._shards.items())
        raise PlanError(
            f"tensors has the key {key!r}, but rank {self.rank} holds {held}; use the model's layer numbers"
        )

    def extents(self) -> list[kv.Extent]:
        """What `kv.plan_regions` must cover."""
        return extents_of(self.tensors)

    def check(self, leg: kv.Leg, side: Literal["src", "dst"]) -> None:
        """Refuse a leg whose `side` lies outside this cache."""
        rank, slots = (
            (leg.src, leg.src_slots) if one_of("side", side, ("src", "dst")) == "src" else (leg.dst, leg.dst_slots)
        )
        shard = self._shards.get(leg.group)
        if (
            rank != self.rank
            or not shard
            or not shard.heads.start <= leg.heads.start < leg.heads.stop <= shard.heads.stop
        ):
            raise PlanError(
                f"{leg} does not have this cache (rank {self.rank} of {self.layout}) as its {side}; pass that rank's"
            )
        if missing := [layer for layer in leg.layers if (leg.group, layer) not in self._slots]:
            raise PlanError(f"{leg} needs layers {format_ranges(missing)}, which this cache lacks; add their tensors")
        if leg.cell_bytes != self.model.group(leg.group).cell_bytes:
            raise PlanError(f"{leg} was planned for another model or dtype; use one Model for the routes and the cache")
        room, size = min(self._slots[leg.group, layer] for layer in leg.layers), shard.share.block_size
        if slots.min() < 0 or (end := int((slots + leg.lengths).max())) > room:
            block = slots.min() // size if slots.min() < 0 else (end - 1) // size
            raise PlanError(
                f"{side}_blocks names block {block}, but rank {rank} has {room // size}; use ids below that"
            )

    def pack(self, leg: kv.Leg, buffer: torch.Tensor) -> None:
        """Gather the leg's cells into the start of a flat uint8 `buffer`, as [layer][part][token, head, byte]."""
        for rows, index, packed in self._copies(leg, "src", buffer):
            if len(index) == 1 and packed.is_contiguous():
                torch.index_select(rows, 0, index[0], out=packed)
            else:
                packed.copy_(rows[index])

    def unpack(self, leg: kv.Leg, buffer: torch.Tensor) -> None:
        """Scatter what `pack` made into the leg's destination slots."""
        for rows, index, packed in self._copies(leg, "dst", buffer):
            if rows.is_cpu:  # torch scatters word by word; numpy copies an opaque item whole.
                _opaque(rows)[tuple(each.numpy() for each in index)] = _opaque(packed)
            elif len(index) == 1:
                rows.index_copy_(0, index[0], packed)
            else:
                rows[index] = packed

    def _copies(
        self, leg: kv.Leg, side: Literal["src", "dst"], buffer: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, tuple[torch.Tensor, ...], torch.Tensor]]:
        """(cache rows, which of them, their place in `buffer`) for each gather or scatter."""
        self.check(leg, side)
        tokens, heads = leg.tokens, len(leg.heads)
        usable = buffer.dtype == torch.uint8 and buffer.stride() == (1,) and buffer.device == self.device
        if not usable or len(buffer) < leg.total_bytes or buffer.storage_offset() % 16:
            raise PlanError(
                f"buffer cannot stage {leg}; pass a flat uint8 tensor on {self.device}, 16-byte aligned, "
                f"of {leg.total_bytes:,} bytes or more"
            )
        slots, first = (
            leg.src_slots if side == "src" else leg.dst_slots,
            leg.heads.start - self._shards[leg.group].heads.start,
        )
        words: dict[int, torch.Tensor] = {}
        widest = 4 if self.device.type == "npu" else 16
        cells, known = tokens * heads, {}
        for number, layer in enumerate(leg.layers):
            for part, offset, piece in self._pieces[leg.group, layer]:
                blocks, block_size, _, size = piece.shape
                if block_size not in known:
                    found = _strips(slots.tobytes(), leg.lengths.tobytes(), block_size)
                    known[block_size] = [(row, index.to(self.device)) for row, index in found]
                start, width = cells * (number * leg.cell_bytes + part.start) + offset, len(part)
                block_stride, token_stride, head_stride, _ = piece.stride()
                n = math.gcd(widest, start, width, size, piece.storage_offset(), piece.data_ptr(), *piece.stride()[:3])
                cache = piece.view(_WORDS[n]) if n > 1 else piece
                if n not in words:
                    words[n] = buffer[: buffer.numel() // n * n].view(_WORDS[n])
                joined = size == width and (heads == 1 or head_stride == size)
                cell = (1, heads * size // n) if joined else (heads, size // n)
                base = cache.storage_offset() + first * head_stride // n
                for row, index in known[block_size]:
                    shape, each = (row, *cell), block_size // row
                    strides = token_stride // n, head_stride // n, 1
                    packed = words[n].as_strided(
                        (index.numel(), *shape), (row * heads * width // n, heads * width // n, width // n, 1),
                        words[n].storage_offset() + start // n,
                    )  # fmt: skip
                    start += index.numel() * row * heads * width
                    if each == 1 or block_stride == block_size * token_stride:
                        yield (
                            cache.as_strided((blocks * each, *shape), (block_stride // each // n, *strides), base),
                            (index,),
                            packed,
                        )
                    else:
                        rows = cache.as_strided(
                            (blocks, each, *shape), (block_stride // n, row * strides[0], *strides), base
                        )
                        yield rows, (index // each, index % each), packed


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


def _shards(model: Model, layout: Layout, rank: int) -> dict[str, Shard]:
    rank = whole("rank", rank, 0, instance("layout", layout, Layout).ranks - 1)
    return {name: shards[rank] for name, shards in layout.shards(model).items()}


def _as_bytes(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """`[block, token, head, byte]` views. A cell that is not contiguous gives one for each of its rows."""
    if tensor[0, 0, 0].is_contiguous():
        item = tensor.element_size()
        shape, strides = (
            (*tensor.shape[:3], math.prod(tensor.shape[3:]) * item),
            [n * item for n in tensor.stride()[:3]],
        )
        for axis in (
            2,
            1,
            0,
        ):  # An axis of length 1 may have any stride; give it the one that lets pieces join.
            if shape[axis] == 1:
                strides[axis] = shape[3] if axis == 2 else shape[axis + 1] * strides[axis + 1]
        view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        yield view.set_(tensor.untyped_storage(), tensor.storage_offset() * item, shape, (*strides, 1))
    else:
        for row in tensor.unbind(3):
            yield from _as_bytes(row)


def _pieces(
    where: str, group: CacheGroup, shard: Shard, tensors: Sequence[torch.Tensor]
) -> list[tuple[range, int, torch.Tensor]]:
    """The tensors cut at the borders of the model's parts: (the part's bytes in the cell, offset in the part, view)."""
    heads, block_size = len(shard.heads), shard.share.block_size
    views: list[torch.Tensor] = []
    for given in tensors:
        tensor = given.unsqueeze(2) if given.dim() == 3 and heads == 1 else given
        if tensor.dim() < 3 or not tensor.numel() or tensor.shape[2] != heads or block_size % tensor.shape[1]:
            raise PlanError(
                f"{where} has shape {tuple(given.shape)}; view it as [blocks, {block_size} tokens or a divisor "
                f"of that, {heads} heads, ...], for instance with .transpose(1, 2)"
            )
        dtypes = {part.dtype for part in group.parts}
        if tensor.dtype != torch.uint8 and str(tensor.dtype).removeprefix("torch.") not in dtypes:
            raise PlanError(
                f"{where} is {tensor.dtype}, but the model caches {' and '.join(sorted(dtypes))}; "
                "pass dtype= to the Model"
            )
        views += _as_bytes(tensor)
    if (found := sum(view.shape[3] for view in views)) != group.cell_bytes:
        parts = ", ".join(f"{part.name} ({part.size} x {part.dtype})" for part in group.parts)
        raise PlanError(
            f"{where} has {found} bytes for each token and head, not {group.cell_bytes}; pass tensors for {parts}"
        )
    pieces, start = [], 0
    for part in group.parts:
        offset = 0
        while offset < part.nbytes:
            view, left = views.pop(0), part.nbytes - offset
            if view.shape[3] > left:
                views.insert(0, view[..., left:])
            pieces.append((range(start, start + part.nbytes), offset, view[..., :left]))
            offset += min(left, view.shape[3])
        start += part.nbytes
    return pieces


def split_conv(conv: torch.Tensor, channels: Sequence[int], heads: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """Views of a rank's convolution state `[block, channel, past]`, one for each part, shaped for `Cache`.

    `channels` and `heads` count each part on this rank, in the tensor's order: query, key and value for a
    gated delta net; x, B and C for Mamba 2. Pass a `[block, past, channel]` tensor transposed. The views keep
    the order of memory, so both sides must store the same way round.
    """
    pairs = [(whole("channels", c, 1), whole("heads", h, 1)) for c, h in zip(channels, heads, strict=False)]
    if conv.dim() != 3 or sum(channels) != conv.shape[1] or len(channels) != len(heads) or any(c % h for c, h in pairs):
        raise PlanError(
            f"channels={channels} and heads={heads} do not split a tensor of shape {tuple(conv.shape)}; "
            "give counts that add up to its axis 1, each a multiple of its heads"
        )
    views = [
        part.unflatten(1, (h, -1)).unsqueeze(1)
        for part, h in zip(torch.split(conv, list(channels), 1), heads, strict=True)
    ]
    return tuple(view.transpose(3, 4) if conv.stride(1) < conv.stride(2) else view for view in views)
