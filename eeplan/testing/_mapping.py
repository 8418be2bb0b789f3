"""Holds somebody else's KV mapping to the same proof as ours."""

import contextlib
import reprlib
from collections.abc import Callable, Iterable, Sequence

import hypothesis
from hypothesis import strategies as st

from eeplan import kv
from eeplan._values import whole
from eeplan.errors import PlanError
from eeplan.testing._kv import Request, models, requests, routes

Mapping = Callable[[Request], Iterable[kv.Leg | Sequence[int]] | None]


class MappingError(AssertionError):
    """The smallest `request` that a mapping gets wrong, and the `fault`."""

    def __init__(self, request: Request, fault: str) -> None:
        super().__init__(f"{fault}\n\nThe smallest request that fails:\n{request}")
        self.request, self.fault = request, fault


def _legs(request: Request, moves: Iterable[kv.Leg | Sequence[int]]) -> list[kv.Leg]:
    """A block move carries every layer and head that its two ranks have in common."""
    model, legs = request.routes.model, []
    group = model.groups[0]
    sources, targets = (side.shards(model)[group.name] for side in (request.routes.prefill, request.routes.decode))
    for move in moves:
        if isinstance(move, kv.Leg):
            legs.append(move)
            continue
        size = sources[0].share.block_size
        if len(move) != 4 or len(model.groups) > 1 or size != targets[0].share.block_size:
            raise PlanError(
                f"{reprlib.repr(move)} is not a block move (src_rank, dst_rank, src_block, dst_block) between equal "
                "block sizes of one cache group; return kv.Leg values for anything else"
            )
        src, dst = (
            whole("src_rank", move[0], 0, len(sources) - 1),
            whole("dst_rank", move[1], 0, len(targets) - 1),
        )
        end = model.layers + model.draft_layers * request.routes.draft
        layers = tuple(n for n in sources[src].layers if n in targets[dst].layers and n < end)
        ours, theirs = sources[src].heads, targets[dst].heads
        heads = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        legs.append(
            kv.Leg(
                src,
                dst,
                group.name,
                layers,
                heads,
                group.cell_bytes,
                [move[2] * size],
                [move[3] * size],
                [size],
            )
        )
    return legs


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
        raise PlanError(f"mapping={reprlib.repr(mapping)} cannot be called; pass a function of one Request")
    if cases is None:
        plain = routes(models(kinds=["full"]), block_size=16, conventions=["vllm-ascend"])
        cases = requests(plain, whole_blocks=True)
    passed = 0

    def fault(request: Request) -> str:
        nonlocal passed
        try:
            if (found := mapping(request)) is None:
                return ""
            moves = list(found)
        except Exception as error:
            return f"the mapping raised {error!r}"
        try:
            kv.check(request.bind(), _legs(request, moves))
        except PlanError as error:
            return str(error)
        passed += 1
        return ""

    settings = hypothesis.settings(
        max_examples=whole("max_examples", max_examples, 1), derandomize=True, database=None, deadline=None
    )
    with contextlib.suppress(hypothesis.errors.NoSuchExample):
        smallest = hypothesis.find(cases, lambda request: bool(fault(request)), settings=settings)
        raise MappingError(smallest, fault(smallest))
    if not passed:
        raise PlanError(
            "the mapping returned None for every request, so nothing was checked; pass cases that it supports"
        )
    return passed
