"""Where one rank's cache lies in memory, as plain numbers that can be sent to a peer."""

import functools
import hashlib
from typing import Any

import attrs

from eeplan._values import Value, instance, items, whole, within
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import Model


@attrs.frozen(kw_only=True)
class Buffer:
    """One strided array of a layer: `size` bytes for each block, token and head. Strides are in bytes.

    `block_size` is the array's own, so it may be a kernel's and smaller than the scheduler's.
    """

    group: str
    layer: int = attrs.field(validator=within())
    address: int = attrs.field(validator=within())
    blocks: int = attrs.field(validator=within(1))
    block_size: int = attrs.field(validator=within(1))
    first_head: int = attrs.field(validator=within())
    heads: int = attrs.field(validator=within(1))
    size: int = attrs.field(validator=within(1))
    block_stride: int = attrs.field(validator=within())
    token_stride: int = attrs.field(validator=within())
    head_stride: int = attrs.field(validator=within())

    def __attrs_post_init__(self) -> None:
        instance("group", self.group, str)
        axes = (
            (self.block_stride, self.blocks),
            (self.token_stride, self.block_size),
            (self.head_stride, self.heads),
        )
        span = self.size
        for stride, length in sorted((stride, length) for stride, length in axes if length > 1):
            if stride < span:
                raise PlanError(
                    f"layer {self.layer}: a stride of {stride} bytes makes cells overlap, as in an expanded view",
                    f"use {span} or more",
                    field="layer",
                )
            span += stride * (length - 1)
        whole("the buffer's last address", self.address + span)


def _buffers(buffers: Any) -> tuple[Buffer, ...]:
    return tuple(instance("buffers", buffer, Buffer) for buffer in items("buffers", buffers, 2**16))


@attrs.frozen(eq=False, repr=False)
class Memory(Value):
    """A rank's buffers. Those of one layer, in order, make up its cell: K then V, or one for both."""

    buffers: tuple[Buffer, ...] = attrs.field(converter=_buffers)

    @functools.cached_property
    def _digest(self) -> bytes:
        """Memories are looked up for every pack, and may have thousands of buffers."""
        return hashlib.sha256(repr(self.buffers).encode()).digest()

    @functools.cached_property
    def _by_layer(self) -> dict[tuple[str, int], list[Buffer]]:
        """The buffers of each (group, layer), in the order of its cell."""
        layers: dict[tuple[str, int], list[Buffer]] = {}
        for buffer in self.buffers:
            layers.setdefault((buffer.group, buffer.layer), []).append(buffer)
        return layers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memory) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<Memory of {len(self.buffers)} buffers>"

    @classmethod
    def dense(cls, model: Model, layout: Layout, rank: int, blocks: int) -> "Memory":
        """A [block, token, head] array for each part of each layer, end to end: for estimates and tests."""
        rank = whole("rank", rank, 0, instance("layout", layout, Layout).ranks - 1)
        blocks = whole("blocks", blocks, 1)
        buffers = []
        address = 0
        for name, shards in layout.shards(model).items():
            layers, heads, share = shards[rank]
            for layer in layers:
                for part in model.group(name).parts:
                    token = len(heads) * part.nbytes
                    block = share.block_size * token
                    buffers.append(
                        Buffer(
                            group=name, layer=layer, address=address, size=part.nbytes,
                            blocks=blocks, block_size=share.block_size, first_head=heads.start, heads=len(heads),
                            block_stride=block, token_stride=token, head_stride=part.nbytes,
                        )
                    )  # fmt: skip
                    address += blocks * block
        return cls(buffers)
