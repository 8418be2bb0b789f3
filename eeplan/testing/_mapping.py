"""Holds somebody else's KV mapping to the same proof as ours."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import errors
from hypothesis import strategies as st

from eeplan import kv
from eeplan._values import brief, instance, items, whole
from eeplan.errors import PlanError
from eeplan.kv._tables import MAX_BLOCK_ID
from eeplan.testing._kv import Request, models, requests, routes

Mapping = Callable[[Request], Iterable[kv.Leg | Sequence[int]] | None]

_MAX_MOVES = 2**20
_MAX_SHOWN = 12
_BLOCK_MOVE = "(src_rank, dst_rank, src_block, dst_block)"


class MappingError(AssertionError):
    """The smallest `request` that a mapping gets wrong, and the `fault`."""

    def __init__(self, request: Request, fault: str) -> None:
        super().__init__(request, fault)
        self.request = request
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault}\n\nThe smallest request that fails:\n{self.request}"


class _BlockMoves:
    """Block moves as legs and back. A block move carries every layer and head that its two ranks have in common."""

    def __init__(self, request: Request) -> None:
        between = request.routes
        model = between.model
        self.group = model.groups[0]
        self.layer_count = between._layer_count
        self.sources = between.prefill.shards(model)[self.group.name]
        self.targets = between.decode.shards(model)[self.group.name]
        src_share = self.sources[0].share
        dst_share = self.targets[0].share
        self.block_size = src_share.block_size
        is_plain = len(model.groups) == 1 and self.group.kind == "full" and self.group.tokens_per_cell == 1
        borders = src_share.interleave, dst_share.interleave, request.tokens.start, request.tokens.stop
        has_whole_blocks = all(border % self.block_size == 0 for border in borders)
        self.suffice = is_plain and dst_share.block_size == self.block_size and has_whole_blocks

    def leg(self, move: Any) -> kv.Leg:
        try:
            src, dst, src_block, dst_block = move
        except (TypeError, ValueError):
            raise PlanError(f"the mapping returned {brief(move)}", f"use kv.Leg or {_BLOCK_MOVE}") from None
        if not self.suffice:
            raise PlanError(
                "block moves describe only whole, equal blocks of one full-attention cache group",
                "return kv.Leg values or None for any other request",
            )
        src = whole("src_rank", src, 0, len(self.sources) - 1)
        dst = whole("dst_rank", dst, 0, len(self.targets) - 1)
        source = self.sources[src]
        target = self.targets[dst]
        return kv.Leg(
            src=src,
            dst=dst,
            group=self.group.name,
            layers=tuple(layer for layer in source.layers if layer in target.layers and layer < self.layer_count),
            heads=range(max(source.heads.start, target.heads.start), min(source.heads.stop, target.heads.stop)),
            cell_bytes=self.group.cell_bytes,
            src_slots=np.array([whole("block", src_block, 0, MAX_BLOCK_ID) * self.block_size]),
            dst_slots=np.array([whole("block", dst_block, 0, MAX_BLOCK_ID) * self.block_size]),
            lengths=np.array([self.block_size]),
        )

    def describe(self, legs: Iterable[kv.Leg]) -> str:
        size = self.block_size
        moves = []
        for leg in legs:
            for src, dst, length in zip(
                leg.src_slots.tolist(), leg.dst_slots.tolist(), leg.lengths.tolist(), strict=True
            ):
                moves += [(leg.src, leg.dst, (src + at) // size, (dst + at) // size) for at in range(0, length, size)]
        shown = " ".join(map(str, sorted(moves)[:_MAX_SHOWN]))
        return f"{shown} ..." if len(moves) > _MAX_SHOWN else shown


def _prove(request: Request, moves: Any) -> None:
    """Raise `PlanError` unless `moves` are right. Wrong block moves are shown beside ours."""
    moves = items("the mapping's result", moves, _MAX_MOVES)
    blocks = _BlockMoves(request)
    transfer = request.bind()
    legs = [move if isinstance(move, kv.Leg) else blocks.leg(move) for move in moves]
    try:
        kv.check(transfer, legs)
    except PlanError as error:
        if not moves or any(isinstance(move, kv.Leg) for move in moves):
            raise
        right = blocks.describe(leg for rank in range(request.routes.prefill.ranks) for leg in transfer.sends(rank))
        raise PlanError(f"{error}\n\nAs {_BLOCK_MOVE}:\nreturned: {blocks.describe(legs)}\neeplan:   {right}") from None


def check_mapping(
    mapping: Mapping, cases: st.SearchStrategy[Request] | None = None, *, max_examples: int = 1000
) -> int:
    """Search `cases` for a request that `mapping` gets wrong, and raise `MappingError` with the smallest.

    `mapping(request)` returns every move of every rank, as `kv.Leg` values or as (src_rank, dst_rank,
    src_block, dst_block), or None for a request that it does not support. Any replica is a right source. An
    exception is a failure. By default the cases are whole 16-token blocks of plain attention, in vllm-ascend's
    convention. The search is seeded. Returns how many requests passed.
    """
    if not callable(mapping):
        raise PlanError(f"mapping={brief(mapping)} cannot be called", "pass a function of one Request", field="mapping")
    if cases is None:
        plain = routes(models(kinds=["full"]), block_size=16, conventions=["vllm-ascend"])
        cases = requests(plain, whole_blocks=True)
    if not isinstance(cases, st.SearchStrategy):
        raise PlanError(
            f"cases={brief(cases)} is not a strategy",
            "pass one such as eeplan.testing.requests()",
            field="cases",
        )
    passed = 0
    faults: dict[Request, tuple[str, Exception | None]] = {}

    def fails(request: Request) -> bool:
        nonlocal passed
        instance("a value drawn from cases", request, Request)
        try:
            moves = mapping(request)
            if isinstance(moves, Iterator):  # A generator's exceptions are the mapping's too.
                moves = list(itertools.islice(moves, _MAX_MOVES + 1))
        except errors.UnsatisfiedAssumption:
            raise
        except Exception as error:
            faults[request] = f"the mapping raised {error!r}", error
            return True
        try:
            if moves is not None:
                _prove(request, moves)
                passed += 1
        except PlanError as error:
            faults[request] = str(error), None
            return True
        return False

    settings = hypothesis.settings(
        max_examples=whole("max_examples", max_examples, 1), derandomize=True, database=None, deadline=None
    )
    try:
        smallest = hypothesis.find(cases, fails, settings=settings)
    except errors.Flaky:
        raise PlanError("the mapping failed on a request and then passed it", "keep no state between calls") from None
    except (errors.NoSuchExample, errors.Unsatisfiable):
        if not passed:
            raise PlanError(
                "the mapping took no request, so nothing was checked", "pass cases that it supports"
            ) from None
        return passed
    fault, cause = faults[smallest]
    raise MappingError(smallest, fault) from cause
