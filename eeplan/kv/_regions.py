"""Which address ranges to register with a transfer engine, which allows only so many."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from eeplan._values import instance, items, whole, within
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record, format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HCCL_REGIONS = 256  # the most that a process may register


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
        if len(shape) != len(strides):
            raise PlanError(
                f"shape={shape} and strides={strides} differ in length", "give a stride for each axis", field="shape"
            )
        last, elements = 0, 1
        for length, stride in zip(shape, strides, strict=True):
            last += (whole("shape", length) - 1) * whole("strides", stride)
            elements *= length
        return cls(storage, start, (last + 1) * item_size if elements else 0, logical_size=elements * item_size)


@attrs.frozen
class Region:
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

    def figure(self) -> "Figure":
        """The regions on an address line."""
        from eeplan.kv._picture import of_regions

        return of_regions(self)

    def _headline(self) -> str:
        return (
            f"{len(self.regions)} regions of {format_bytes(self.total_bytes)} "
            f"for {self.logical_count} tensors of {format_bytes(self.logical_bytes)}"
        )


@attrs.define
class _Island:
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
    merge_gap, alignment = whole("merge_gap", merge_gap), whole("alignment", alignment, 1)
    used = [extent for extent in items("extents", extents, 2**20) if instance("extents", extent, Extent).size]
    islands = _islands(used)
    limit = len(islands) if max_regions is None else whole("max_regions", max_regions, 1)
    starts = [island.start - island.start % alignment for island in islands]
    stops = [align_up(island.stop, alignment) for island in islands]
    gaps = []
    for n in range(1, len(islands)):
        if islands[n - 1].storages & islands[n].storages:
            gaps.append((starts[n] - stops[n - 1], n))
        elif starts[n] < stops[n - 1]:
            raise PlanError(
                f"alignment={alignment} makes two storages overlap at {starts[n]:#x}",
                "allocate each at that alignment, or use a smaller one",
                field="alignment",
            )
    if (fewest := len(islands) - len(gaps)) > limit:
        raise PlanError(
            f"{len(used)} tensors of {format_bytes(sum(e.logical_size for e in used))} need {fewest} regions, one "
            f"for each separate allocation, but max_regions={limit}",
            f"allocate several tensors, such as a layer's K and V, as views of one storage until {fewest - limit} "
            "fewer allocations remain",
        )
    closed = {n for order, (gap, n) in enumerate(sorted(gaps)) if gap <= merge_gap or order < len(islands) - limit}
    firsts = [n for n in range(len(islands) + 1) if n not in closed]
    regions = tuple(Region(starts[a], stops[b - 1] - starts[a]) for a, b in itertools.pairwise(firsts))
    return Regions(regions, len(used), sum(extent.logical_size for extent in used))
