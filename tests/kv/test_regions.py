import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eeexec.kv import align, extents_of
from eeplan import PlanError, kv


def spans(caches, **options):
    return [(region.start, region.size) for region in kv.plan_regions(extents_of(caches), **options).regions]


def test_a_strided_view_is_covered_to_its_last_byte():
    column = torch.empty(2, 2)[:, 0]
    assert spans(column) == [(column.data_ptr(), 12)]
    assert kv.plan_regions(extents_of(column)).logical_bytes == 8


def test_interleaved_keys_and_values_in_nested_caches():
    pages = torch.empty(10, 2, 4096)
    plan = kv.plan_regions(extents_of({"layer": [(pages[:, 0], None), {"v": pages[:, 1]}], "empty": torch.empty(0)}))
    assert (plan.regions, plan.logical_count) == ((kv.Region(pages.data_ptr(), pages.nbytes),), 2)


def test_an_expanded_view_stays_inside_its_storage():
    row = torch.empty(4)
    assert spans(row.expand(1000, 4)) == [(row.data_ptr(), 16)]


def test_storages_that_alias_give_no_overlap():
    memory = bytearray(100)
    first, second = (torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=60) for offset in (0, 40))
    assert spans([first, second]) == [(first.data_ptr(), 100)]


@pytest.mark.parametrize(("storage", "gap", "count"), [(1, 4096, 1), (1, 4097, 2), (2, 0, 2)])
def test_neighbours_merge_within_one_storage_and_4096_bytes(storage, gap, count):
    assert len(kv.plan_regions([kv.Extent(1, 0, 8), kv.Extent(storage, 8 + gap, 8)]).regions) == count


def test_the_smallest_gap_closes_to_meet_the_limit():
    starts = [n * 10_000 - 1000 * (n > 100) for n in range(257)]
    plan = kv.plan_regions([kv.Extent(1, start, 8) for start in starts])
    assert (len(plan.regions), plan.regions[100]) == (256, kv.Region(1_000_000, 9008))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.integers(1, 7))
def test_no_other_cover_has_fewer_bytes(gaps, limit):
    starts = list(itertools.accumulate((gap + 1 for gap in gaps), initial=0))
    plan = kv.plan_regions([kv.Extent(1, start, 1) for start in starts], max_regions=limit, merge_gap=0)
    saved = max(sum(kept) for n in range(limit) for kept in itertools.combinations(gaps, n))
    assert len(plan.regions) <= limit and plan.total_bytes == starts[-1] + 1 - saved


def test_too_many_allocations_are_refused_with_the_cure():
    with pytest.raises(PlanError, match=r"need 312 regions.*views of one storage until 56 fewer"):
        kv.plan_regions([kv.Extent(n, n * 2**20, 8) for n in range(78 * 4)])
    shared = [kv.Extent(n - (n % 4 == 1), n * 2**20, 2**20) for n in range(78 * 4)]
    assert len(kv.plan_regions(shared).regions) == 234


def test_alignment():
    assert [kv.align_up(address, 64) for address in (0, 1, 64, 65)] == [0, 64, 64, 128]
    assert kv.plan_regions([kv.Extent(1, 70, 100)], alignment=64).regions == (kv.Region(64, 128),)
    with pytest.raises(PlanError, match="makes two storages overlap"):
        kv.plan_regions([kv.Extent(1, 0, 10), kv.Extent(2, 20, 10)], alignment=64)
    tensor = torch.empty(5000)[1:]
    aligned = align(tensor, 4096)
    assert aligned.data_ptr() % 4096 == 0 and aligned[-1:].data_ptr() == tensor[-1:].data_ptr()
    with pytest.raises(PlanError, match="flat, contiguous"):
        align(torch.empty(4, 4), 4096)
