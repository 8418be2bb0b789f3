"""A second opinion on a transfer, token by token. It takes only the inputs of a plan, and shares no arithmetic."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from eeplan._values import Ints, instance, items
from eeplan.errors import PlanError
from eeplan.kv._leg import Leg
from eeplan.kv._reference import holders, moving
from eeplan.kv._tables import Blocks
from eeplan.kv._transfer import Transfer
from eeplan.layout import Shard, Share
from eeplan.model import CacheGroup

_Arrivals = dict[tuple[tuple[int, ...], range], Ints]  # For legs of these layers and heads: how often each token came.


class _Wanted(NamedTuple):
    """What one decode rank must get. The arrays have an item for each token, in the order of `dst_slots`."""

    shard: Shard
    tokens: Ints
    src_cp_ranks: Ints
    src_slots: Ints
    dst_slots: Ints


def check(transfer: Transfer, legs: Iterable[Leg] | None = None) -> None:
    """Prove that every wanted cell arrives once, from an owner, in its slot, and that nothing else is written.

    Raises `PlanError` at the first fault. Pass `legs` to hold your own legs to what `transfer` asks for.
    """
    routes = instance("transfer", transfer, Transfer).routes
    if legs is None:
        legs = [leg for rank in range(routes.prefill.ranks) for leg in transfer.sends(rank)]
        if Counter(legs) != Counter(leg for rank in range(routes.decode.ranks) for leg in transfer.receives(rank)):
            raise PlanError("the legs that prefill sends are not the legs that decode waits for")
    model = routes.model
    layer_count = model.layers + model.draft_layers if routes.draft else model.layers
    layers = set(range(layer_count) if transfer.layers is None else transfer.layers)
    groups = [group for group in model.groups if group.layers[0] < layer_count]
    arriving = _by_group_and_receiver(legs, transfer, groups)

    for group, (src_table, dst_table) in zip(groups, transfer._tables, strict=True):
        sources = holders(model, routes.prefill, group)
        targets = holders(model, routes.decode, group)
        tokens = moving(group, transfer.tokens, transfer.request)
        src_cp_ranks, src_slots = deal(group, tokens, sources[0].share, src_table)
        dst_cp_ranks, dst_slots = deal(group, tokens, targets[0].share, dst_table)
        order = np.lexsort((dst_slots, dst_cp_ranks))
        bounds = np.searchsorted(dst_cp_ranks[order], np.arange(targets[0].share.ways + 1))
        for rank, target in enumerate(targets):
            own = order[bounds[target.share.turn] : bounds[target.share.turn + 1]]
            wanted = _Wanted(
                shard=target._replace(layers=tuple(layer for layer in target.layers if layer in layers)),
                tokens=tokens[own],
                src_cp_ranks=src_cp_ranks[own],
                src_slots=src_slots[own],
                dst_slots=dst_slots[own],
            )
            _check_receiver(f"decode rank {rank}, {group.name}", wanted, arriving[group.name, rank], sources)


def _by_group_and_receiver(
    legs: Iterable[Leg], transfer: Transfer, groups: list[CacheGroup]
) -> defaultdict[tuple[str, int], list[Leg]]:
    cell_bytes = {group.name: group.cell_bytes for group in groups}
    arriving = defaultdict(list)
    for leg in items("legs", legs, 2**26):
        instance("legs", leg, Leg)
        if not (0 <= leg.src < transfer.routes.prefill.ranks and 0 <= leg.dst < transfer.routes.decode.ranks):
            raise PlanError(f"{leg} names a rank that does not exist")
        if cell_bytes.get(leg.group) != leg.cell_bytes:
            raise PlanError(f"{leg} has a cache group or a cell size that this transfer does not move")
        arriving[leg.group, leg.dst].append(leg)
    return arriving


def _check_receiver(where: str, wanted: _Wanted, legs: list[Leg], sources: list[Shard]) -> None:
    arrivals: _Arrivals = defaultdict(lambda: np.zeros_like(wanted.tokens))
    for leg in legs:
        source = sources[leg.src]
        found = _locate(leg, source, wanted.shard, wanted.dst_slots)
        not_held = wanted.src_cp_ranks[found] != source.share.turn
        if not_held.any():
            raise PlanError(f"{leg}: prefill rank {leg.src} does not hold token {wanted.tokens[found][not_held][0]}")
        misread = wanted.src_slots[found] != _expand(leg.src_slots, leg.lengths)
        if misread.any():
            raise PlanError(f"{leg} reads token {wanted.tokens[found][misread][0]} from the wrong slot")
        np.add.at(arrivals[leg.layers, leg.heads], found, 1)
    _check_once(where, wanted, arrivals)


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
    """Every slot of these runs."""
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


def _check_once(where: str, wanted: _Wanted, arrivals: _Arrivals) -> None:
    """Layers that lie in the same legs fare alike, so one of each sort is counted. So with heads."""
    sorts_of_layer = {tuple(layer in layers for layers, _ in arrivals): layer for layer in wanted.shard.layers}
    sorts_of_head = {tuple(head in heads for _, heads in arrivals): head for head in wanted.shard.heads}
    for layer, head in itertools.product(sorts_of_layer.values(), sorts_of_head.values()):
        times = np.zeros_like(wanted.tokens)
        for (layers, heads), counts in arrivals.items():
            if layer in layers and head in heads:
                times += counts
        wrong = np.flatnonzero(times != 1)
        if len(wrong):
            token = wanted.tokens[wrong[0]]
            raise PlanError(f"{where}: layer {layer}, head {head}, token {token} arrives {times[wrong[0]]} times")
