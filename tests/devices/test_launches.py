"""The kernels that a pack launches, counted on meta tensors, which take the way that an NPU's do."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eeexec.kv import Cache
from eeplan import CacheGroup, Layout, Model, Part, kv

MOVES_NO_BYTES = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.set_)
STRIPS = pytest.mark.parametrize(("tokens", "strips"), [(range(64), 1), (range(3, 59), 3)], ids=["whole", "ragged"])


class Launches(TorchDispatchMode):
    """Copies from the host count too."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if result.is_meta and not op.is_view and op.overloadpacket not in MOVES_NO_BYTES:
            self.count += 1
        return result


def launches(layers, tokens, *, shared):
    """Of a pack and of an unpack. Keys and values are apart, and decode has twice the heads."""
    model = Model(layers, [CacheGroup("kv", range(layers), 4, [Part("key", 16), Part("value", 16)])])

    def cache(tp):
        def pages(count):
            return torch.empty(count, 2, 6, 16, 4 // tp, 16, dtype=torch.bfloat16, device="meta")

        each = pages(layers) if shared else [pages(1)[0] for _ in range(layers)]
        return Cache(model, Layout(tp=tp), 0, {layer: each[layer].unbind() for layer in range(layers)})

    src, dst = cache(2), cache(1)
    (leg,) = kv.plan_routes(model, src.layout, dst.layout).bind(tokens, [4, 0, 2, 5], [1, 5, 3, 0]).sends(0)
    buffer = torch.empty(leg.total_bytes, dtype=torch.uint8, device="meta")
    counts = []
    for copy in (src.pack, dst.unpack):
        with Launches() as launched:
            copy(leg, buffer)
        counts.append(launched.count)
    return counts


@STRIPS
def test_layers_that_share_a_storage_add_no_launch(tokens, strips):
    few, many = (launches(layers, tokens, shared=True) for layers in (2, 61))
    assert few == many and 0 < max(many) <= 8 * strips


@STRIPS
def test_a_storage_adds_one_launch_for_whole_blocks_and_one_for_each_ragged_end(tokens, strips):
    few, many = (launches(layers, tokens, shared=False) for layers in (2, 61))
    assert many == [count + 59 * strips for count in few]
