"""The connector's hooks in vLLM's scheduler. They put its requests to `Prefill` and `Decode`, which decide."""

import re
import time
import uuid
from typing import Any

from eeexec.frameworks._interface import reading, unknown
from eeexec.frameworks.vllm._identity import log, prompt_of
from eeexec.frameworks.vllm._stats import Observations
from eeexec.frameworks.vllm._versions import drop_stale_hashes, needs_whole_prompt
from eeplan import PlanError
from eeplan._handoff._decode import Decode, Refusal
from eeplan._handoff._instance import Instance
from eeplan._handoff._offer import Offer, Tables, is_beside_another
from eeplan._handoff._options import Options
from eeplan._handoff._orders import Fetch, Orders
from eeplan._handoff._prefill import Prefill
from eeplan._handoff._prompt import Prompt

_SAMPLE_ID = re.compile(r"\d+_(?P<parent>.+)", re.DOTALL)  # how vLLM names the samples of a request with `n`
_SHORTENED = "_p_side_truncated"  # as the NIXL connector marks it, so that the two never both shorten a prompt
_COMPLETED = ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")


class SchedulerSide:
    """An exception here would end the engine, so nothing that a request carries may raise one."""

    _kv_cache_manager: Any  # vLLM binds it.

    def __init__(self, vllm_config: Any, kv_cache_config: Any, options: Options, observations: Observations) -> None:
        self._config = vllm_config
        self._cache_config = kv_cache_config
        self._options = options
        self._observations = observations
        self._prefill = Prefill()
        self._started: Decode | None = None

    @reading("vllm")
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Instance]) -> None:
        me = next(iter(metadata.values()), None)
        if not isinstance(me, Instance):
            raise unknown("vllm", f"the scheduler got a {type(me).__name__} as the workers' handshake metadata")
        if self._started is not None:  # A wake changes nothing that a scheduler knows.
            return
        parallel = self._config.parallel_config
        self._started = Decode(
            me=me,
            tables=len(self._cache_config.kv_cache_groups),
            caches_prefixes=bool(self._config.cache_config.enable_prefix_caching),
            sees_all_samples=parallel.data_parallel_size == 1 or bool(parallel.data_parallel_external_lb),
        )

    @property
    def _decode(self) -> Decode:
        if self._started is None:
            raise unknown("vllm", "the engine did not pass the workers' handshake metadata to the scheduler")
        return self._started

    @_decode.setter
    def _decode(self, state: Decode) -> None:
        self._started = state

    def _prompt(self, request: Any) -> Prompt:
        media_config = self._config.model_config.multimodal_config
        return prompt_of(request, sees_media=not getattr(media_config, "language_model_only", False))

    # Arrival

    @reading("vllm")
    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_decode"):  # First, as it may shorten the prompt that an offer must fit.
            self._prepare(request, params)
        is_anothers = "eeplan" not in params and not self._decode.me.offers_alone
        if not params.get("do_remote_prefill") or is_anothers:
            return
        if "eeplan" in params and not is_beside_another(params):  # Or a sibling in a MultiConnector would dial us.
            request.kv_transfer_params = request.kv_transfer_params | {"do_remote_prefill": False}
        try:
            refusal = self._take(request, params)
        except PlanError as error:
            refusal = Refusal("invalid", str(error))
        if refusal is not None and not request.abort_immediately:  # vLLM gives a rejected request a dummy prompt.
            log.warning("Request %s cannot use its kv_transfer_params: %s", request.request_id, refusal.message)
            self._observations.failed("offer", refusal.cause)

    def _take(self, request: Any, params: dict[str, Any]) -> Refusal | None:
        if not self._config.kv_transfer_config.is_kv_consumer:
            raise PlanError(
                "do_remote_prefill=True reached a kv_producer",
                "use kv_role kv_consumer or kv_both",
                field="do_remote_prefill",
            )
        offer = Offer.read(params, self._options.secret)
        is_sample = _SAMPLE_ID.fullmatch(request.request_id) is not None
        self._decode, refusal = self._decode.take(
            request.request_id, offer, self._prompt(request), time.monotonic(), is_sample=is_sample
        )
        return refusal

    def _prepare(self, request: Any, params: dict[str, Any]) -> None:
        if not self._config.kv_transfer_config.is_kv_producer:
            if self._decode.me.offers_alone:
                log.warning("Request %s has do_remote_decode, but this is a kv_consumer", request.request_id)
            return
        if request.prompt_embeds is not None:
            return
        short = self._decode.me.left_to_decode(self._config.num_prefill_lookahead_tokens)
        is_short_already = not self._decode.me.offers_alone and params.get(_SHORTENED)
        if short and not is_short_already:
            media_ends = (each.mm_position.offset + each.mm_position.length for each in request.mm_features or ())
            if request.num_prompt_tokens - short < max(media_ends, default=1) or needs_whole_prompt(request):
                return
            request.prompt_token_ids = request.prompt_token_ids[:-short]  # Samples may share the list.
            del request._all_token_ids[-short:]
            request.num_prompt_tokens -= short
            request.max_tokens = 1
            drop_stale_hashes(request, self._config, self._cache_config)
            request.kv_transfer_params = params | {_SHORTENED: True}
        sample = _SAMPLE_ID.fullmatch(request.request_id)
        family = (sample["parent"], hash(tuple(request.prompt_token_ids))) if sample else request.request_id
        self._prefill = self._prefill.arrive(request.request_id, family)

    # Fetching

    def may_load_async(self, request: Any) -> bool:
        return self._decode.will_fetch(request.request_id)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        self._decode, count = self._decode.match(request.request_id, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """None, so that vLLM zeroes a request's new blocks where its model needs that, before the fetch starts.

        A fetch leaves the rest of its last block, and layers that do not move, as they were. In a hybrid model they
        may have held a state, whose bytes an attention kernel would read as NaN.
        """
        return ()

    @reading("vllm")
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not self._decode.will_fetch(request.request_id):
            return
        self._decode, fetch = self._decode.allocated(
            request.request_id, num_external_tokens, blocks.get_block_ids(), time.monotonic()
        )
        if fetch is not None and self._decode.caches_prefixes:
            self._keep_out_of_prefix_cache(fetch)

    def _keep_out_of_prefix_cache(self, fetch: Fetch) -> None:
        """A table's manager offers the prefix cache only the blocks after those that it counts as cached."""
        for table, first in self._decode.me.first_whole_blocks(fetch.tokens).items():
            cached = self._kv_cache_manager.coordinator.single_type_managers[table].num_cached_block
            cached[fetch.request_id] = max(cached.get(fetch.request_id, 0), first)

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_recving or ():
            self._decode = self._decode.leave(request_id, time.monotonic())
        for request_id in connector_output.finished_sending or ():
            self._prefill = self._prefill.freed(request_id)

    # Finishing

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    @reading("vllm")
    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, dict[str, Any] | None]:
        request_id = request.request_id
        self._decode = self._decode.finished(request_id, time.monotonic())
        if not self._prefill.offers(request_id) or request.status.name not in _COMPLETED:
            self._prefill = self._prefill.finish(request_id, None)
            return False, None
        me = self._decode.me
        prompt = self._prompt(request)
        tokens = request.num_prompt_tokens
        offer = Offer(
            name=uuid.uuid4().hex,
            prompt=prompt.digest(tokens),
            media=prompt.media_within(tokens),
            tokens=tokens,
            blocks=block_ids,
            layout=me.layout,
            senders=me.senders,
            identity=me.identity,
            lease=self._options.hold_timeout,
        )
        self._prefill = self._prefill.finish(request_id, offer.name)
        engine_id = self._config.kv_transfer_config.engine_id
        return True, offer.params(engine_id, request_id, self._options.secret, alone=me.offers_alone)

    def has_pending_push_work(self) -> bool:
        """vLLM goes on stepping while this is true."""
        return self._started is not None and self._started.is_busy

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        self._decode, orders = self._decode.step(time.monotonic())
        orders = orders._replace(holds=self._prefill.holds, withdrawals=self._prefill.withdrawals)
        self._prefill = self._prefill.after_step()
        return orders
