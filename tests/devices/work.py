"""Small jobs for the simulated accelerator. They use only what the first release has, which also runs them."""

import torch
import torch.distributed as dist

from eeexec.kv import Cache, Receiver, Sender
from eeexec.step import DPSync
from eeplan import CacheGroup, Layout, Model, Part, kv, step
from eeplan.experts import Placement, plan_moves
from tests.devices.harness import LONG

MODEL = Model(2, [CacheGroup("kv", range(2), 2, [Part("key", 8, "float32")])])
LAYOUT = Layout(block_size=4)
TRANSFER = kv.plan_routes(MODEL, LAYOUT, LAYOUT).bind(range(8), [0, 2], [3, 1])
SWAP = plan_moves(Placement([[[0, 1], [2, 3]]]), Placement([[[2, 3], [0, 1]]]))


def cache_of(me, value):
    tensors = {layer: torch.full((4, 4, 2, 8), float(value), device=me.device) for layer in range(2)}
    return Cache(MODEL, LAYOUT, 0, tensors)


def blocks_of(cache):
    """The value that fills each block of the last layer."""
    (tensor,) = cache.tensors["kv", 1]
    return tensor.cpu().mean((1, 2, 3)).tolist()


def open_end(cache, *, sending, **options):
    return (Sender if sending else Receiver)(cache, **{"timeout": LONG, "staging_bytes": 2**16} | options)


def move_a_cache(me, **options):
    """From rank 0 to every other. It returns the open end, and the sender's address."""
    cache = cache_of(me, 7 if me.rank == 0 else 0)
    end = open_end(cache, sending=me.rank == 0, **options)
    address = me.meet("address", end.address if me.rank == 0 else None)[0]
    if me.rank == 0:
        for rank in range(1, me.local.size):
            end.send(f"for {rank}", TRANSFER).wait()
    else:
        end.receive(f"for {me.rank}", TRANSFER, [address]).wait()
        assert blocks_of(cache) == [0, 7, 0, 7]
    return end, address


def expert(number, device="cpu"):
    return torch.full((4, 4), float(number), device=device), torch.full((3,), -float(number), device=device)


def weights_of(me, placement):
    return [[expert(number, me.device) for number in row] for row in placement.slots[:, me.rank].tolist()]


def experts_in(weights):
    return [[(up.cpu().mean().item() - down.cpu().mean().item()) / 2 for up, down in slots] for slots in weights]


def sync(me, group, timeout=LONG):
    """A DP sync on the device. It returns each rank's tokens, which are one more than its number."""
    config = step.SyncConfig(dp=group.size, device=me.kind, prefer_device=True)
    row = step.sync_row(config, step.Batch(step.Mode.DECODE, requests=me.rank + 1))
    return DPSync(config, timeout=timeout).exchange(group, row).tokens


def launch_a_step(group):
    ones = torch.ones(1, device=group.indexed_device)
    dist.all_reduce(ones, group=group.process_group)
    return ones
