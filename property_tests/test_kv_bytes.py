"""Descriptors and packing on real tensors with any strides, against a copy made cell by cell."""

import ctypes
from unittest import mock

import attrs
import torch
from hypothesis import given
from hypothesis import strategies as st

from eeexec.kv import Cache, _packing
from eeplan import kv
from eeplan.kv.exchange._terms import Profile, Terms
from eeplan.testing import requests
from property_tests.kv_oracle import cells_of


def _cache(draw, model, layout, rank, tables, styles):
    """Random bytes in any axis order, padded or not, parts apart or together, kernel blocks or not.

    `styles` keeps each group's choices, so that a second cache with the same dict lays its pages out alike.
    """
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
        cuts = st.sampled_from([group.cell_bytes, group.parts[0].nbytes, 1])
        style = draw(st.tuples(st.permutations(range(4)), st.sampled_from([0, 0, 1, 16]), cuts))
        order, pad, cut = styles.setdefault(name, style)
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
        styles = {}
        src, _ = _cache(data.draw, routes.model, routes.prefill, leg.src, case.src_blocks, styles)
        styles = data.draw(st.sampled_from([styles, {}]))
        dst, storages = _cache(data.draw, routes.model, routes.decode, leg.dst, case.dst_blocks, styles)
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

        for reach in (("cpu",), ()):  # As on CUDA, and as on an NPU.
            with mock.patch.multiple(_packing, _BY_NUMPY=(), _ONE_ADDRESS_SPACE=reach):
                for pack in leg.split(budget):
                    src.pack(pack, buffer)
                    dst.unpack(pack, buffer)
            assert result() == expected

        for min_piece in (None, 0, 64):
            exchange(src, dst, leg, buffer, min_piece)
            assert result() == expected


def exchange(src, dst, leg, buffer, min_piece):
    """Copy `leg` by the steps that a sender and a receiver would take. Returns them."""
    options = {"transport": "", "model_id": "", "slot_bytes": len(buffer), "min_piece": min_piece, "push": True}
    steps = Terms(*(Profile(holding=cache._holding, **options) for cache in (src, dst))).steps([leg], "").steps
    assert sum(step.size for step in steps) == leg.total_bytes
    for step in steps:
        assert step.size <= (2 if step.in_place else 1) * len(buffer)
        if step.in_place:
            for source, target, length in zip(*(a.tolist() for a in attrs.astuple(step.descriptors())), strict=True):
                ctypes.memmove(target, source, length)
            continue
        for rows in step.rows("src"):
            src._arenas.gather(rows, buffer)
        for rows in step.rows("dst"):
            dst._arenas.scatter(rows, buffer)
    return steps
