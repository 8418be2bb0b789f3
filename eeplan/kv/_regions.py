"""Which address ranges to register with a transfer engine, which allows only so many."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from eeplan._values import brief, instance, items, whole, within
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record, format_bytes

HCCL_REGIONS = 256  # the most that a process may register
_MAX_AXES = 64


def align_up(address: int, alignment: int) -> int:
    """The first multiple of `alignment` at or after `address`."""
    return whole("address", address) + -address % whole("alignment", alignment, 1)


@attrs.frozen
class Extent:
    """The addresses that one tensor spans, in the allocation named `storage`.

    `logical_size` is the size of its elements, which for a strided or expanded view differs from `size`.
    """

    storage: int = attrs.field(validator=within(0, 2**64))
    start: int = attrs.field(validator=within())
    size: int = attrs.field(validator=within())
    logical_size: int = attrs.field(
        default=attrs.Factory(lambda self: self.size, takes_self=True), validator=within(), kw_only=True
    )

    @classmethod
    def of_view(
        cls, storage: int, start: int, shape: Sequence[int], strides: Sequence[int], item_size: int
    ) -> "Extent":
        """The true span of a view, up to its last byte. `strides` count elements, as torch's do."""
        shape = items("shape", shape, _MAX_AXES)
        strides = items("strides", strides, _MAX_AXES)
        item_size = whole("item_size", item_size, 1)
        if len(shape) != len(strides):
            raise PlanError(
                f"shape={brief(shape)} and strides={brief(strides)} differ in length",
                "give a stride for each axis",
                field="shape",
            )
        last = 0
        elements = 1
        for length, stride in zip(shape, strides, strict=True):
            last += (whole("shape", length) - 1) * whole("strides", stride)
            elements *= length
        size = (last + 1) * item_size if elements else 0
        return cls(storage, start, size, logical_size=elements * item_size)


@attrs.frozen
class Region:
    """`size` bytes from the address `start`, to be registered as one."""

    start: int
    size: int


@attrs.frozen
class Regions(Drawn):
    """Disjoint regions in address order, and the count and size of the tensors that they cover."""

    regions: tuple[Region, ...]
    logical_count: int
    logical_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(region.size for region in self.regions)

    def records(self) -> list[Record]:
        return [{"start": region.start, "bytes": region.size} for region in self.regions]

    def _headline(self) -> str:
        return (
            f"{len(self.regions)} regions of {format_bytes(self.total_bytes)} "
            f"for {self.logical_count} tensors of {format_bytes(self.logical_bytes)}"
        )


@attrs.define
class _Island:
    """Addresses that extents cover without a gap."""

    start: int
    stop: int
    storages: set[int]


def _islands(extents: list[Extent]) -> list[_Island]:
    """Extents that overlap are the same memory, whatever their storages are called."""
    islands: list[_Island] = []
    for extent in sorted(extents, key=lambda extent: extent.start):
        if not islands or extent.start >= islands[-1].stop:
            islands.append(_Island(extent.start, extent.start, set()))
        islands[-1].stop = max(islands[-1].stop, extent.start + extent.size)
        islands[-1].storages.add(extent.storage)
    return islands


def plan_regions(
    extents: Iterable[Extent], *, max_regions: int | None = HCCL_REGIONS, merge_gap: int = 4096, alignment: int = 1
) -> Regions:
    """Cover `extents` with at most `max_regions` regions (HCCL allows 256; None for no limit).

    Neighbours in one storage merge when `merge_gap` bytes or fewer lie between them. Then the smallest gaps
    close until the limit is met, which costs the fewest extra bytes. Separate storages never merge.
    `alignment` rounds each region outward.
    """
    merge_gap = whole("merge_gap", merge_gap)
    alignment = whole("alignment", alignment, 1)
    used = [extent for extent in items("extents", extents, 2**20) if instance("extents", extent, Extent).size]
    logical_bytes = sum(extent.logical_size for extent in used)
    islands = _islands(used)
    limit = len(islands) if max_regions is None else whole("max_regions", max_regions, 1)
    for island in islands:
        island.start -= island.start % alignment
        island.stop = align_up(island.stop, alignment)

    gaps = _closable_gaps(islands, alignment)
    fewest = len(islands) - len(gaps)
    if fewest > limit:
        raise PlanError(
            f"{len(used)} tensors of {format_bytes(logical_bytes)} need {fewest} regions, one "
            f"for each separate allocation, but max_regions={limit}",
            f"allocate several tensors, such as a layer's K and V, as views of one storage until {fewest - limit} "
            "fewer allocations remain",
        )
    too_many = max(0, len(islands) - limit)
    merged = set(sorted(gaps, key=gaps.__getitem__)[:too_many])
    merged.update(number for number, gap in gaps.items() if gap <= merge_gap)

    regions: list[Region] = []
    for number, island in enumerate(islands):
        start = regions.pop().start if number in merged else island.start
        regions.append(Region(start, island.stop - start))
    return Regions(tuple(regions), len(used), logical_bytes)


def _closable_gaps(islands: list[_Island], alignment: int) -> dict[int, int]:
    """The bytes before each island that shares a storage with the one before it, by the island's number."""
    gaps = {}
    for number, (before, island) in enumerate(itertools.pairwise(islands), 1):
        if before.storages & island.storages:
            gaps[number] = island.start - before.stop
        elif island.start < before.stop:
            raise PlanError(
                f"alignment={alignment} makes two storages overlap at {island.start:#x}",
                "allocate each at that alignment, or use a smaller one",
                field="alignment",
            )
    return gaps
