"""The connector's hooks in vLLM's scheduler: make offers, take offers, and give the workers their orders."""

import uuid
from collections import OrderedDict
from typing import Any

from eeexec.frameworks._interface import reading, unknown
from eeexec.frameworks.vllm._messages import Fetch, Instance, Offer, Orders, Tables, digest, log
from eeplan import PlanError

_REMEMBERED = 2**16


class SchedulerSide:
    """An exception here would end the engine, so nothing that a request carries may raise one."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        self._transfer_config = vllm_config.kv_transfer_config
        self._lookahead: int = vllm_config.num_prefill_lookahead_tokens
        self._group_ids = tuple(range(len(kv_cache_config.kv_cache_groups)))
        self._instance: Instance | None = None
        self._offering: set[str] = set()  # requests that will end in an offer
        self._offers: dict[str, Offer] = {}  # by request id, until fetched or released
        self._starts: dict[str, int] = {}  # where each one's prefix hit ends
        self._seen: OrderedDict[str, None] = OrderedDict()  # names of offers; vLLM gives one to all `n` samples
        self._orders = Orders({}, [])

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Instance]) -> None:
        self._instance = next(iter(metadata.values()))

    @property
    def _me(self) -> Instance:
        if self._instance is None:
            raise unknown("vllm", "the engine did not pass the workers' handshake metadata to the scheduler")
        return self._instance

    @reading("vllm")
    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_decode"):  # First, as it may shorten the prompt that an offer must fit.
            self._prepare(request)
        if params.get("do_remote_prefill"):
            try:
                self._take(request, params)
            except PlanError as error:
                log.warning("Request %s cannot use its kv_transfer_params: %s", request.request_id, error)

    def _take(self, request: Any, params: dict[str, Any]) -> None:
        if not self._transfer_config.is_kv_consumer:
            raise PlanError("do_remote_prefill=True reached a kv_producer; use kv_role kv_consumer or kv_both")
        offer = Offer.read(params)
        room = request.num_prompt_tokens - (not self._me.rewinds)
        fits = offer.tokens <= room and offer.prompt == digest(request, offer.tokens)
        if not fits:  # It is still taken, so that prefill gets to free its blocks.
            offer = offer._replace(tokens=0)
        self._me.bind(offer, range(offer.tokens), [range(offer.tokens)] * len(self._group_ids))  # only to check it
        if offer.name in self._seen:
            raise PlanError(f"eeplan.name={offer.name!r} was used before; ask prefill once for each request")
        self._seen[offer.name] = None
        if len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        self._offers[request.request_id] = offer
        if not fits and not request.abort_immediately:  # vLLM stands a dummy prompt in for a rejected request.
            raise PlanError("eeplan.prompt is for another prompt or adapter; send both instances the same request")

    def _prepare(self, request: Any) -> None:
        """Decode computes the last token again, and drafters look ahead, so prefill may have to stop short."""
        if not self._transfer_config.is_kv_producer:
            log.warning("Request %s has do_remote_decode, but this is a kv_consumer", request.request_id)
            return
        short = max(int(not self._me.rewinds), self._lookahead - 1)
        if request.prompt_embeds is not None or request.num_prompt_tokens <= short:
            return
        if short:
            if request.skip_reading_prefix_cache:  # Prompt logprobs need the whole prompt, on both sides.
                return
            del request.prompt_token_ids[-short:], request._all_token_ids[-short:]
            request.num_prompt_tokens -= short
            request.max_tokens = 1
        self._offering.add(request.request_id)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        offer = self._offers.get(request.request_id)
        if offer is None or offer.tokens <= num_computed_tokens:
            return 0, False
        self._starts[request.request_id] = num_computed_tokens
        return offer.tokens - num_computed_tokens, True

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return self._group_ids

    @reading("vllm")
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if request.request_id in self._offers:
            self._fetch(request.request_id, num_external_tokens, blocks.get_block_ids())

    def _fetch(self, request_id: str, count: int, blocks: Tables) -> None:
        start = self._starts.pop(request_id, 0)
        self._orders.fetches.append(
            Fetch(request_id, self._offers.pop(request_id), range(start, start + count), blocks)
        )

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    @reading("vllm")
    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, dict[str, Any] | None]:
        request_id, tokens = request.request_id, request.num_prompt_tokens
        if request_id in self._offers:  # It was aborted or rejected before it got blocks.
            self._fetch(request_id, 0, [[]] * len(self._group_ids))
        if request_id not in self._offering:
            return False, None
        self._offering.remove(request_id)
        if request.status.name not in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED"):
            return False, None
        offer = Offer(uuid.uuid4().hex, digest(request, tokens), tokens, block_ids, self._me.layout, self._me.senders)
        self._orders.holds[request_id] = offer.name
        return True, offer.params(self._transfer_config.engine_id, request_id)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders({}, [])
        return orders
