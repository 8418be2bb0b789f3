"""A second opinion on a transfer, token by token. It takes only the inputs of a plan, and shares no arithmetic."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from eeplan._values import Ints, instance, items
from eeplan.errors import PlanError
from eeplan.kv._leg import Leg
from eeplan.kv._reference import holders, moving
from eeplan.kv._tables import Blocks
from eeplan.kv._transfer import Transfer
from eeplan.layout import Shard, Share
from eeplan.model import CacheGroup


def check(transfer: Transfer, legs: Iterable[Leg] | None = None) -> None:
    """Prove that every wanted cell arrives once, from an owner, in its slot, and that nothing else is written.

    Raises `PlanError` at the first fault. Pass `legs` to hold your own legs to what `transfer` asks for.
    """
    routes = instance("transfer", transfer, Transfer).routes
    if legs is None:
        legs = [leg for rank in range(routes.prefill.ranks) for leg in transfer.sends(rank)]
        if Counter(legs) != Counter(leg for rank in range(routes.decode.ranks) for leg in transfer.receives(rank)):
            raise PlanError("the legs that prefill sends are not the legs that decode waits for")
    layers = set(range(routes.model.layers + routes.model.draft_layers * routes.draft))
    if transfer.layers is not None:
        layers = set(transfer.layers)
    last_layer = routes.model.layers + routes.model.draft_layers * routes.draft - 1
    groups = [group for group in routes.model.groups if group.layers[0] <= last_layer]
    arriving = defaultdict(list)
    for leg in items("legs", legs, 2**26):
        if not (0 <= instance("legs", leg, Leg).src < routes.prefill.ranks and 0 <= leg.dst < routes.decode.ranks):
            raise PlanError(f"{leg} names a rank that does not exist")
        if (leg.group, leg.cell_bytes) not in [(group.name, group.cell_bytes) for group in groups]:
            raise PlanError(f"{leg} has a cache group or a cell size that this transfer does not move")
        arriving[leg.group, leg.dst].append(leg)
    for group, tables in zip(groups, transfer._tables, strict=True):
        sources, targets = (holders(routes.model, layout, group) for layout in (routes.prefill, routes.decode))
        tokens = moving(group, transfer.tokens, transfer.request)
        owner, src_slots = deal(group, tokens, sources[0].share, tables[0])
        holder, dst_slots = deal(group, tokens, targets[0].share, tables[1])
        by_slot = np.lexsort((dst_slots, holder))
        bounds = np.searchsorted(holder[by_slot], np.arange(targets[0].share.ways + 1))
        for rank, target in enumerate(targets):
            mine = by_slot[bounds[target.share.turn] : bounds[target.share.turn + 1]]
            wanted = target._replace(layers=tuple(n for n in target.layers if n in layers))
            counts: dict[tuple[tuple[int, ...], range], Ints] = defaultdict(np.zeros(len(mine), np.int64).copy)
            for leg in arriving[group.name, rank]:
                source = sources[leg.src]
                found = _locate(leg, source, wanted, dst_slots[mine])
                if (wrong := owner[mine[found]] != source.share.turn).any():
                    raise PlanError(
                        f"{leg}: prefill rank {leg.src} does not hold token {tokens[mine[found]][wrong][0]}"
                    )
                if (wrong := src_slots[mine[found]] != _expand(leg.src_slots, leg.lengths)).any():
                    raise PlanError(f"{leg} reads token {tokens[mine[found]][wrong][0]} from the wrong slot")
                np.add.at(counts[leg.layers, leg.heads], found, 1)
            _once(f"decode rank {rank}, {group.name}", wanted, tokens[mine], counts)


def deal(group: CacheGroup, tokens: Ints, share: Share, table: Blocks) -> tuple[Ints, Ints]:
    """Each token's context-parallel rank, and its slot there."""
    _, ways, stripe, block_size = share
    position = tokens // (stripe * ways) * stripe + tokens % stripe
    if group.kind == "ring":
        position %= math.ceil(group.window / block_size) * block_size
    entries = position // block_size - table.first
    if (unread := (entries < 0) | (entries >= len(table.ids))).any():
        raise PlanError(f"token {tokens[unread][0]} arrives 0 times: the plan never read its entry of the block table")
    block = table.ids[entries].astype(np.int64)
    return tokens // stripe % ways, block * block_size + position % block_size


def _expand(starts: Ints, lengths: Ints) -> Ints:
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _locate(leg: Leg, source: Shard, wanted: Shard, slots: Ints) -> Ints:
    """Where among the sorted `slots` each of the leg's tokens lands."""
    for role, shard in (("its sender does not hold", source), ("its receiver does not want", wanted)):
        if not (set(leg.layers) <= set(shard.layers) and all(head in shard.heads for head in leg.heads)):
            raise PlanError(f"{leg} has layers or heads that {role}")
    runs = len(leg.lengths)
    if not (runs and len(leg.src_slots) == len(leg.dst_slots) == runs and leg.lengths.min() > 0):
        raise PlanError(f"{leg} has empty or unpaired runs")
    if not leg.heads or not 0 < len(set(leg.layers)) == len(leg.layers) or leg.tokens > len(slots):
        raise PlanError(f"{leg} is empty, repeats a layer or has more tokens than its receiver wants")
    written = _expand(leg.dst_slots, leg.lengths)
    found = np.minimum(np.searchsorted(slots, written), len(slots) - 1)
    if (stray := slots[found] != written).any():
        raise PlanError(f"{leg} writes slot {written[stray][0]}, which holds no wanted token")
    return found


def _once(where: str, wanted: Shard, tokens: Ints, counts: dict[tuple[tuple[int, ...], range], Ints]) -> None:
    """Cells that lie in the same boxes fare alike, so one of each sort is counted."""
    layers = {tuple(layer in box[0] for box in counts): layer for layer in wanted.layers}.values()
    heads = {tuple(head in box[1] for box in counts): head for head in wanted.heads}.values()
    for layer in layers:
        for head in heads:
            covering = (n for box, n in counts.items() if layer in box[0] and head in box[1])
            total = sum(covering, np.zeros_like(tokens))
            if (wrong := total != 1).any():
                raise PlanError(
                    f"{where}: layer {layer}, head {head}, token {tokens[wrong][0]} arrives {total[wrong][0]} times"
                )
