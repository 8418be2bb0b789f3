"""Descriptors and packing on real tensors with any strides, against a copy made cell by cell."""

import ctypes

import attrs
import torch
from hypothesis import given
from hypothesis import strategies as st

from eeexec.kv import Cache
from eeplan import kv
from eeplan.testing import requests
from property_tests.kv_oracle import cells_of


def _cache(draw, model, layout, rank, tables):
    """Random bytes in any axis order, padded or not, parts apart or together, kernel blocks or not."""
    tensors, storages = {}, []
    for name, shards in layout.shards(model).items():
        (layers, heads, share), group = shards[rank], model.group(name)
        kernel = draw(st.sampled_from([n for n in range(share.block_size, 0, -1) if share.block_size % n == 0]))
        shape = [
            max(len(layers), 1),
            (max(tables[name]) + 1) * share.block_size // kernel,
            kernel,
            len(heads),
        ]
        order, pad = draw(st.permutations(range(4))), draw(st.sampled_from([0, 0, 1, 16]))
        cut = draw(st.sampled_from([group.cell_bytes, group.parts[0].nbytes, 1]))
        views = []
        for size in filter(None, (cut, group.cell_bytes - cut)):
            outer = [shape[axis] for axis in order]
            storages.append(torch.randint(256, (*outer[:2], outer[2] * outer[3] * size + pad), dtype=torch.uint8))
            cells = storages[-1][..., pad:].unflatten(2, (*outer[2:], size))
            views.append(cells.permute(*(order.index(axis) for axis in range(4)), 4))
        tensors |= {(name, layer): [view[index] for view in views] for index, layer in enumerate(layers)}
    return Cache(model, layout, rank, tensors), storages


def _cell(cache, group, layer, head, slot):
    head -= cache._shards[group].heads.start
    return [t[slot // t.shape[1], slot % t.shape[1], head] for t in cache.tensors[group, layer]]


@given(requests(max_tokens=40), st.data())
def test_descriptors_and_packs_write_the_planned_bytes_and_no_others(case, data):
    routes = case.routes
    for leg in case.bind().receives(data.draw(st.integers(0, routes.decode.ranks - 1)))[:1]:
        src, _ = _cache(data.draw, routes.model, routes.prefill, leg.src, case.src_blocks)
        dst, storages = _cache(data.draw, routes.model, routes.decode, leg.dst, case.dst_blocks)
        before = [storage.clone() for storage in storages]

        def result(storages=storages, before=before):
            after = [storage.numpy().tobytes() for storage in storages]
            for storage, old in zip(storages, before, strict=True):
                storage.copy_(old)
            return after

        for source, target in cells_of(leg):
            pieces = _cell(dst, *target)
            for piece, new in zip(pieces, torch.cat(_cell(src, *source)).split([len(p) for p in pieces]), strict=True):
                piece.copy_(new)
        expected = result()

        found = kv.plan_descriptors(leg, src.memory, dst.memory)
        assert (found.total_bytes, len(found)) == (
            leg.total_bytes,
            kv.count_descriptors(leg, src.memory, dst.memory),
        )
        for source, target, length in zip(*(a.tolist() for a in attrs.astuple(found)), strict=True):
            ctypes.memmove(target, source, length)
        assert result() == expected

        budget = leg.cell_bytes * data.draw(st.sampled_from([10_000, 30, 3]))
        buffer = torch.empty(budget, dtype=torch.uint8)
        for pack in leg.split(budget):
            src.pack(pack, buffer)
            dst.unpack(pack, buffer)
        assert result() == expected
