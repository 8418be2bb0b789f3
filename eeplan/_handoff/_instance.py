"""One engine in eeplan's terms, and what a fetch means for its block tables."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from eeplan import kv
from eeplan._handoff._offer import Address, Identity, Offer, Tables
from eeplan._values import ceil_div
from eeplan.errors import PlanError
from eeplan.layout import Layout
from eeplan.model import Model

_routes = functools.lru_cache(32)(kv.plan_routes)

_CURES = {
    "weights": "load one checkpoint on both, or give both one weights_id if their caches are interchangeable",
    "draft layers": 'give both the same drafter, or "draft": false to move the other layers alone',
    "transport": "give both one transport",
    "caches": "give both the same model, attention back end and hybrid KV cache manager setting",
}


class GroupTable(NamedTuple):
    """Where the engine keeps one of the model's cache groups."""

    table: int
    scratch: int = 0  # blocks that end the table, after a recurrent state's own


class Instance(NamedTuple):
    """Every worker knows it, and tells the scheduler."""

    model: Model
    layout: Layout
    places: tuple[GroupTable, ...]  # of each of the model's groups
    identity: Identity = ()
    senders: tuple[Address, ...] = ()
    offers_alone: bool = True  # No other connector of the engine writes `kv_transfer_params`.

    @property
    def rewinds(self) -> bool:
        """Whether a prompt's cache serves any shorter prompt too. A window or a state fits one length only."""
        return all(group.kind == "full" for group in self.model.groups)

    def left_to_decode(self, lookahead: int) -> int:
        """How many tokens prefill stops short. Decode runs the last one again, and drafters look ahead."""
        return max(0 if self.rewinds else 1, lookahead - 1)

    def disagreement(self, offer: Offer) -> str:
        """The first factor in which the offer's instance differs from this one, with its cure. Empty if none."""
        theirs = dict(offer.identity)
        for factor, ours in self.identity:
            if theirs.get(factor) != ours:
                cure = _CURES.get(factor, "start both with the same")
                return f"the two sides disagree on {factor}: prefill has {theirs.get(factor)}, decode {ours}; {cure}"
        return ""

    def bind(self, offer: Offer, tokens: range, blocks: Tables) -> kv.Transfer:
        """The transfer of `tokens` from the offer's blocks into this instance's."""
        needed = max(place.table for place in self.places) + 1
        if len(offer.blocks) < needed:
            raise PlanError(
                f"remote_block_ids has {len(offer.blocks)} tables, not {needed}",
                "pass it on unchanged",
                field="remote_block_ids",
            )
        if tokens and tokens.stop != offer.tokens and not self.rewinds:
            raise PlanError(f"a window or a state fits the offer's {offer.tokens} tokens, not {tokens.stop}")
        routes = _routes(self.model, offer.layout, self.layout)
        return routes.bind(tokens, self._by_group(offer.blocks), self._by_group(blocks), request_key=offer.name)

    def _by_group(self, blocks: Tables) -> dict[str, Sequence[int]]:
        by_group = {}
        for group, place in zip(self.model.groups, self.places, strict=True):
            table = blocks[place.table]
            if group.kind == "state":
                own_and_scratch = table[-1 - place.scratch :]
                table = own_and_scratch[:1]
            by_group[group.name] = table
        return by_group

    def first_whole_blocks(self, tokens: range) -> dict[int, int]:
        """For each table of a sliding window, the first block that a fetch of `tokens` fills from its start.

        The block before it lacks the tokens outside the window, so a prefix cache must not take it.
        """
        first = {}
        for group, place in zip(self.model.groups, self.places, strict=True):
            if group.kind == "sliding":
                first[place.table] = ceil_div(group.positions(tokens, tokens).start, self._block_tokens(group.name))
        return first

    def invalid_blocks(self, tokens: range, blocks: Tables) -> Sequence[int] | None:
        """What a failed fetch leaves unwritten, if the engine can resume before it. None if it must start over."""
        if len(blocks) > 1 or not self.rewinds:
            return None
        return blocks[0][tokens.start // self._block_tokens(self.model.groups[0].name) :]

    def _block_tokens(self, group: str) -> int:
        """The tokens that one entry of a table stands for, on all ranks together."""
        sizes = self.layout.block_size
        return (sizes if isinstance(sizes, int) else dict(sizes)[group]) * self.layout._ways
