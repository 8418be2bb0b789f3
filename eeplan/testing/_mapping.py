"""Holds somebody else's KV mapping to the same proof as ours."""

import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import errors
from hypothesis import strategies as st

from eeplan import kv
from eeplan._values import instance, items, whole
from eeplan.errors import PlanError
from eeplan.kv._tables import MAX_BLOCK_ID
from eeplan.testing._kv import Request, models, requests, routes

Mapping = Callable[[Request], Iterable[kv.Leg | Sequence[int]] | None]

_MAX_MOVES = 2**20
_BLOCK_MOVE = "(src_rank, dst_rank, src_block, dst_block)"


class MappingError(AssertionError):
    """The smallest `request` that a mapping gets wrong, and the `fault`."""

    def __init__(self, request: Request, fault: str) -> None:
        super().__init__(request, fault)
        self.request, self.fault = request, fault

    def __str__(self) -> str:
        return f"{self.fault}\n\nThe smallest request that fails:\n{self.request}"


class _Blocks:
    """Block moves as legs and back. A block move carries every layer and head that its two ranks have in common."""

    def __init__(self, request: Request) -> None:
        between, model, tokens = request.routes, request.routes.model, request.tokens
        self.group, self.end = model.groups[0], model.layers + model.draft_layers * between.draft
        self.sources, self.targets = (s.shards(model)[self.group.name] for s in (between.prefill, between.decode))
        ours, theirs = self.sources[0].share, self.targets[0].share
        self.size = ours.block_size
        edges = ours.interleave, theirs.interleave, tokens.start, tokens.stop
        is_uncompressed = self.group.kind == "full" and self.group.tokens_per_cell == 1
        plain = len(model.groups) == 1 and is_uncompressed and self.size == theirs.block_size
        self.suffice = plain and not any(edge % self.size for edge in edges)

    def leg(self, move: Any) -> kv.Leg:
        try:
            src, dst, src_block, dst_block = move
        except (TypeError, ValueError):
            raise PlanError(f"the mapping returned {reprlib.repr(move)}", f"use kv.Leg or {_BLOCK_MOVE}") from None
        if not self.suffice:
            raise PlanError(
                "block moves describe only whole, equal blocks of one full-attention cache group",
                "return kv.Leg values or None for any other request",
            )
        src, dst = whole("src_rank", src, 0, len(self.sources) - 1), whole("dst_rank", dst, 0, len(self.targets) - 1)
        src_block, dst_block = (whole("block", block, 0, MAX_BLOCK_ID) for block in (src_block, dst_block))
        runs = np.array([[src_block], [dst_block], [1]]) * self.size
        ours, theirs = self.sources[src], self.targets[dst]
        layers = tuple(n for n in ours.layers if n in theirs.layers and n < self.end)
        heads = range(max(ours.heads.start, theirs.heads.start), min(ours.heads.stop, theirs.heads.stop))
        return kv.Leg(src, dst, self.group.name, layers, heads, self.group.cell_bytes, *runs)

    def moves(self, legs: Iterable[kv.Leg]) -> str:
        moves = sorted(
            (leg.src, leg.dst, (src + offset) // self.size, (dst + offset) // self.size)
            for leg in legs
            for src, dst, length in zip(*(a.tolist() for a in (leg.src_slots, leg.dst_slots, leg.lengths)), strict=True)
            for offset in range(0, length, self.size)
        )
        return " ".join(map(str, moves[:12])) + " ..." * (len(moves) > 12)


def _prove(request: Request, moves: Any) -> None:
    """Raise `PlanError` unless `moves` are right. Wrong block moves are shown beside ours."""
    moves, blocks, transfer = items("the mapping's result", moves, _MAX_MOVES), _Blocks(request), request.bind()
    legs = [move if isinstance(move, kv.Leg) else blocks.leg(move) for move in moves]
    try:
        kv.check(transfer, legs)
    except PlanError as error:
        if not moves or any(isinstance(move, kv.Leg) for move in moves):
            raise
        right = blocks.moves(leg for rank in range(request.routes.prefill.ranks) for leg in transfer.sends(rank))
        raise PlanError(f"{error}\n\nAs {_BLOCK_MOVE}:\nreturned: {blocks.moves(legs)}\neeplan:   {right}") from None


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
        raise PlanError(
            f"mapping={reprlib.repr(mapping)} cannot be called", "pass a function of one Request", field="mapping"
        )
    if cases is None:
        plain = routes(models(kinds=["full"]), block_size=16, conventions=["vllm-ascend"])
        cases = requests(plain, whole_blocks=True)
    if not isinstance(cases, st.SearchStrategy):
        raise PlanError(
            f"cases={reprlib.repr(cases)} is not a strategy",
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
