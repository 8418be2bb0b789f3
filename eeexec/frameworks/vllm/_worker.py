"""The connector's hooks in vLLM's workers: start the step's holds and fetches, and report those that ended."""

from typing import Any

import attrs
import torch

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need, reading
from eeexec.frameworks.vllm._caches import gather, translate
from eeexec.frameworks.vllm._messages import Fetch, Instance, Orders, log
from eeexec.kv import Handle, Receiver, Sender
from eeexec.kv._ends import STAGING_BYTES
from eeplan import PlanError, kv
from eeplan._values import deadline, instance, one_of, within

BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"


@attrs.frozen(kw_only=True)
class Options:
    """`kv_connector_extra_config`. `Sender` and `Receiver` check what is only passed on to them."""

    transport: str = "torch"
    push: bool | None = None
    port: int = attrs.field(default=0, validator=within(0, 65535))
    timeout: float = attrs.field(default=60.0, validator=deadline)
    hold_timeout: float = attrs.field(default=480.0, validator=deadline)
    staging_bytes: int = STAGING_BYTES

    @classmethod
    def read(cls, extra: Any) -> "Options":
        for key in instance("kv_connector_extra_config", extra, dict):
            one_of("kv_connector_extra_config's key", key, attrs.fields_dict(cls))
        return cls(**extra)


class WorkerSide:
    """No hook waits for a transfer. vLLM acts on a request once every rank has reported it."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, options: Options) -> None:
        self._config, self._cache_config, self._options = vllm_config, kv_cache_config, options
        self._results = need("vllm", f"{BASE}:KVConnectorTransferResults", "failed_recving")
        self._instance: Instance | None = None
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        # By request id. None stands for a call that was refused, and so has failed already.
        self._holds: dict[str, Handle | None] = {}
        self._fetches: dict[str, tuple[Fetch, Handle | None]] = {}
        self._invalid: set[int] = set()

    @reading("vllm")
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        config, options = self._config, self._options
        me, cache, model_id = translate(config, self._cache_config, kv_caches)
        host = need("vllm", "vllm.utils.network_utils:get_ip")()
        shared: dict[str, Any] = {"transport": options.transport, "host": host, "model_id": model_id}
        shared.update(timeout=options.timeout, staging_bytes=options.staging_bytes)
        if config.kv_transfer_config.is_kv_producer:
            port, dp_rank = options.port, config.parallel_config.data_parallel_index
            port = port and kv.plan_endpoints(me.layout, host, port, dp_rank=dp_rank)[cache.rank].port
            self._sender = Sender(cache, port=port, **shared)
            me = me._replace(senders=tuple(gather(self._sender.address, "tp", "pcp", "pp")))
        if config.kv_transfer_config.is_kv_consumer:
            self._receiver = Receiver(cache, push=options.push, **shared)
        self._instance = me
        log.info("Rank %d of %s moves its KV cache by %s", cache.rank, me.layout, options.transport)

    def get_handshake_metadata(self) -> Instance | None:
        return self._instance

    def _ends(self) -> list[Sender | Receiver]:
        return [end for end in (self._sender, self._receiver) if end is not None]

    def unregister_kv_caches(self) -> None:
        for end in self._ends():
            end.unregister()

    def restore_kv_caches(self) -> None:
        for end in self._ends():
            end.register()

    def shutdown(self) -> None:
        for end in self._ends():
            end.close()
        self._sender = self._receiver = None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Holds start here, before the step's forward, because decode is waiting for them."""
        self._connector_metadata = connector_metadata  # as in vLLM's base class, which clears it
        for request_id, name in connector_metadata.holds.items():
            self._holds[request_id] = self._hold(name)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Fetches start here, after vLLM has zeroed the step's new blocks."""
        for fetch in self._connector_metadata.fetches:
            handle = self._start(fetch)
            if fetch.tokens:  # vLLM does not wait for a release, and must not hear of it.
                self._fetches[fetch.request_id] = fetch, handle

    def _hold(self, name: str) -> Handle | None:
        try:
            return self._sender.hold(name, timeout=self._options.hold_timeout) if self._sender else None
        except (PlanError, ExecError) as error:
            log.warning("Cannot hold %s: %s", name, error)
            return None

    def _start(self, fetch: Fetch) -> Handle | None:
        if self._receiver is None or self._instance is None:
            return None
        try:
            transfer = self._instance.bind(fetch.offer, fetch.tokens, fetch.blocks)
            return self._receiver.fetch(fetch.offer.name, transfer, fetch.offer.senders)
        except (PlanError, ExecError) as error:
            log.warning("Cannot fetch request %s: %s", fetch.request_id, error)
            return None

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._results()
        for request_id, handle in list(self._holds.items()):
            if handle is None or handle.done():
                del self._holds[request_id]
                results.finished_sending.add(request_id)
                if handle and handle.error:
                    log.warning("Request %s frees blocks that were not read: %s", request_id, handle.error)
        for request_id, (fetch, handle) in list(self._fetches.items()):
            if handle and request_id in finished_req_ids:
                handle.cancel()
            # vLLM reuses the blocks as soon as it hears, so no late write may be left.
            if handle is None or (handle.done() and not any(handle.quarantined.values())):
                del self._fetches[request_id]
                results.finished_recving.add(request_id)
                if handle is None or handle.error:
                    self._fail(fetch, results)
                if handle and handle.error:
                    log.warning("Request %s did not get its KV cache: %s", request_id, handle.error)
        return results

    def _fail(self, fetch: Fetch, results: Any) -> None:
        """vLLM resumes at the first invalid block, if it has one table. Otherwise it must start over."""
        if len(fetch.blocks) > 1 or not (self._instance and self._instance.rewinds):
            results.failed_recving.add(fetch.request_id)
        else:
            spec, parallel = self._cache_config.kv_cache_groups[0].kv_cache_spec, self._config.parallel_config
            first = fetch.tokens.start // (spec.block_size * parallel.decode_context_parallel_size)
            self._invalid.update(fetch.blocks[0][first:])

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self._invalid = self._invalid, set()
        return invalid

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole cache has arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Decode reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """Held blocks stay allocated until they are reported."""
