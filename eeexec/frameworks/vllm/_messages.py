"""What the connector's parts tell each other: workers to scheduler, prefill to decode, scheduler to workers."""

import functools
import hashlib
import logging
import re
import reprlib
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from eeplan import Layout, Model, PlanError, kv, serialize
from eeplan._values import instance, items, one_of, whole

Address = tuple[str, int]
Tables = Sequence[Sequence[int]]  # A block table for each of vLLM's cache groups.

log = logging.getLogger("vllm.eeplan")  # Under vLLM's name, so that its handlers and level apply.

_VERSION = 1
_MOST_RANKS = 1024
_MOST_BLOCKS = 2**22
_routes = functools.lru_cache(32)(kv.plan_routes)


def digest(request: Any, tokens: int) -> str:
    """Names what the cache of a request's first `tokens` was computed from."""
    adapter = request.lora_request.lora_name if request.lora_request else ""
    return hashlib.sha256(ascii(adapter).encode() + array("q", (request.prompt_token_ids or [])[:tokens])).hexdigest()


class Offer(NamedTuple):
    """The first `tokens` of a prompt, which a prefill instance holds under `name`."""

    name: str
    prompt: str
    tokens: int
    blocks: Tables
    layout: Layout
    senders: tuple[Address, ...]

    def params(self, engine_id: str, request_id: str) -> dict[str, Any]:
        """As `kv_transfer_params`. The engine, request, host and port are there for proxies; decode reads none."""
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": self.senders[0][0],
            "remote_port": self.senders[0][1],
            "remote_block_ids": [list(table) for table in self.blocks],
            "remote_num_tokens": self.tokens,
            "eeplan": {
                "version": _VERSION,
                "name": self.name,
                "prompt": self.prompt,
                "layout": serialize.dumps(self.layout),
                "senders": [list(address) for address in self.senders],
            },
        }

    @classmethod
    def read(cls, params: dict[str, Any]) -> "Offer":
        """From `kv_transfer_params`, which anyone may have written."""
        if not isinstance(ours := params.get("eeplan"), dict):
            raise PlanError(f"eeplan={reprlib.repr(ours)} is not an offer; pass on all that an EeplanConnector returns")
        one_of("eeplan.version", ours.get("version"), [_VERSION])
        layout = instance("eeplan.layout", serialize.loads(_text("layout", ours.get("layout"), ".", 8192)), Layout)
        senders = tuple(map(_address, items("eeplan.senders", ours.get("senders"), _MOST_RANKS)))
        if len(senders) != layout.ranks:
            raise PlanError(f"eeplan.senders has {len(senders)} addresses; give {layout.ranks}, one for each rank")
        blocks = [
            [whole("remote_block_ids", block) for block in items("remote_block_ids", table, _MOST_BLOCKS)]
            for table in items("remote_block_ids", params.get("remote_block_ids"), 256)
        ]
        name, prompt = (_text(key, ours.get(key), "[0-9a-f]", 64) for key in ("name", "prompt"))
        return cls(
            name, prompt, whole("remote_num_tokens", params.get("remote_num_tokens"), 1), blocks, layout, senders
        )


def _text(name: str, value: Any, letters: str, most: int) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"{letters}{{1,{most}}}", value, re.ASCII):
        raise PlanError(f"eeplan.{name}={reprlib.repr(value)} is not what prefill returned; pass that on unchanged")
    return value


def _address(pair: Any) -> Address:
    host, port, *_ = *items("eeplan.senders", pair, 2), None, None
    return _text("senders' host", host, r"[\w.:%-]", 253), whole("eeplan.senders' port", port, 1, 65535)


class Instance(NamedTuple):
    """One vLLM engine in eeplan's terms. Every worker knows it, and tells the scheduler."""

    model: Model
    layout: Layout
    # For each of the model's groups: which of vLLM's tables it uses, and how many scratch blocks end that table.
    tables: tuple[tuple[int, int], ...]
    senders: tuple[Address, ...] = ()

    @property
    def rewinds(self) -> bool:
        """Whether a prompt's cache serves any shorter prompt too. A window or a state fits one length only."""
        return all(group.kind == "full" for group in self.model.groups)

    def bind(self, offer: Offer, tokens: range, blocks: Tables) -> kv.Transfer:
        """The transfer of `tokens` from the offer's blocks into this instance's."""
        if len(offer.blocks) != len(blocks):
            raise PlanError(
                f"remote_block_ids has {len(offer.blocks)} tables, and this instance {len(blocks)}; "
                "start both with the same model and hybrid KV cache manager setting"
            )
        routes = _routes(self.model, offer.layout, self.layout)
        return routes.bind(tokens, self._by_group(offer.blocks), self._by_group(blocks), request_key=offer.name)

    def _by_group(self, blocks: Tables) -> dict[str, Sequence[int]]:
        """A recurrent state is in the last block before the scratch ones."""
        return {
            group.name: blocks[index][-1 - scratch :][:1] if group.kind == "state" else blocks[index]
            for group, (index, scratch) in zip(self.model.groups, self.tables, strict=True)
        }


class Fetch(NamedTuple):
    """Read `tokens` of an offer into `blocks`. With no tokens, it only releases the offer."""

    request_id: str
    offer: Offer
    tokens: range
    blocks: Tables


class Orders(NamedTuple):
    """What every worker starts in one step. `holds` maps request ids to their offers' names."""

    holds: dict[str, str]
    fetches: list[Fetch]
