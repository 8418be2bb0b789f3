"""One rank's paged tensors, checked against the model and the layout."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from eeexec.devices._backends import check_plain_bytes
from eeexec.kv._packing import Arenas
from eeexec.kv._pieces import byte_views
from eeexec.kv._tensors import extents_of
from eeplan import Layout, Model, PlanError, kv
from eeplan._values import brief, instance, items, whole
from eeplan.kv._holding import Holding
from eeplan.kv._rows import Rows, plan_rows
from eeplan.layout import Shard
from eeplan.views import format_ranges

Key = int | tuple[str, int]


class Cache:
    """The KV cache of one rank. It keeps views of the tensors, and copies none.

    `tensors` maps each of the rank's layers, by the model's number, to a tensor or to several that together
    make up the layer's cell, such as `(key, value)`. Where a layer is in several cache groups, the key is
    `(group, layer)`. Each tensor is viewed as `[block, token, head, ...]`, with any strides: pass an HND tensor
    as `tensor.transpose(1, 2)`. With one head, `[block, token, size]` will do. Blocks may be a kernel's, and so
    smaller than the layout's. Draft layers may be left out.
    """

    def __init__(
        self, model: Model, layout: Layout, rank: int, tensors: Mapping[Any, torch.Tensor | Sequence[torch.Tensor]]
    ) -> None:
        self.model = model
        self.layout = layout
        self.rank = rank
        self._shards = _shards(model, layout, rank)
        if not isinstance(tensors, Mapping):
            raise PlanError(
                f"tensors={brief(tensors)} is not a mapping",
                "pass {layer number: (key, value)}",
                field="tensors",
            )
        self.tensors: dict[tuple[str, int], tuple[torch.Tensor, ...]] = {}
        for key, given in tensors.items():
            parts = (given,) if isinstance(given, torch.Tensor) else items(f"tensors[{key!r}]", given, 64)
            self.tensors[self._name(key)] = tuple(instance(f"tensors[{key!r}]", t, torch.Tensor) for t in parts)
            for tensor in parts:
                check_plain_bytes(f"tensors[{key!r}]", tensor, field="tensors")
        for name, shard in self._shards.items():
            if missing := [n for n in shard.layers if n < model.layers and (name, n) not in self.tensors]:
                raise PlanError(
                    f"tensors lacks {name!r} layers {format_ranges(missing)}, which rank {rank} holds",
                    "add them",
                    field="tensors",
                )
        devices = {tensor.device for parts in self.tensors.values() for tensor in parts}
        if len(devices) > 1:
            raise PlanError(
                f"tensors lie on {sorted(map(str, devices))}", "keep one rank's cache on one device", field="tensors"
            )
        self.device = devices.pop() if devices else torch.device("cpu")
        self._arenas = Arenas([t.untyped_storage() for parts in self.tensors.values() for t in parts], self.device)
        self.memory = kv.Memory(
            self._buffer(name, layer, view)
            for (name, layer), parts in sorted(self.tensors.items())
            for view in byte_views(f"{name!r} layer {layer}", model.group(name), self._shards[name], parts)
        )
        self._holding = Holding(model, layout, int(rank), self.memory)

    def _buffer(self, group: str, layer: int, view: torch.Tensor) -> kv.Buffer:
        blocks, block_size, heads, size = view.shape
        block_stride, token_stride, head_stride, _ = view.stride()
        return kv.Buffer(
            group=group, layer=layer, address=self._arenas.address(view), first_head=self._shards[group].heads.start,
            blocks=blocks, block_size=block_size, heads=heads, size=size,
            block_stride=block_stride, token_stride=token_stride, head_stride=head_stride,
        )  # fmt: skip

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
            count = whole("blocks", blocks.get(name) if isinstance(blocks, Mapping) else blocks, 1)
            for layer in layers:
                tensors[name, layer] = [
                    torch.zeros(
                        count, share.block_size, len(heads), part.size, dtype=getattr(torch, part.dtype), device=device
                    )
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
            f"tensors has the key {key!r}, but rank {self.rank} holds {held}",
            "use the model's layer numbers",
            field="tensors",
        )

    def extents(self) -> list[kv.Extent]:
        """What `kv.plan_regions` must cover."""
        return extents_of(self.tensors)

    def check(self, leg: kv.Leg, side: Literal["src", "dst"]) -> None:
        """Refuse a leg whose `side` lies outside this cache."""
        self._holding.check(leg, side)

    def pack(self, leg: kv.Leg, buffer: torch.Tensor) -> None:
        """Gather the leg's cells into the start of a flat uint8 `buffer`, as [layer][part][token, head, byte]."""
        for rows in self._rows(leg, "src", buffer):
            self._arenas.gather(rows, buffer)

    def unpack(self, leg: kv.Leg, buffer: torch.Tensor) -> None:
        """Scatter what `pack` made into the leg's destination slots."""
        for rows in self._rows(leg, "dst", buffer):
            self._arenas.scatter(rows, buffer)

    def _rows(self, leg: kv.Leg, side: Literal["src", "dst"], buffer: torch.Tensor) -> list[Rows]:
        self.check(leg, side)
        usable = buffer.dtype == torch.uint8 and buffer.stride() == (1,) and buffer.device == self.device
        if not usable or len(buffer) < leg.total_bytes or buffer.storage_offset() % 16:
            raise PlanError(
                f"buffer cannot stage {leg}",
                f"pass a flat uint8 tensor on {self.device}, 16-byte aligned, of {leg.total_bytes:,} bytes or more",
                field="buffer",
            )
        slots = leg.src_slots if side == "src" else leg.dst_slots
        return plan_rows(leg, slots, self.memory, tuple(part.nbytes for part in self.model.group(leg.group).parts))


def _shards(model: Model, layout: Layout, rank: int) -> dict[str, Shard]:
    rank = whole("rank", rank, 0, instance("layout", layout, Layout).ranks - 1)
    return {name: shards[rank] for name, shards in layout.shards(model).items()}
