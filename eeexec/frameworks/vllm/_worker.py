"""The connector's hooks in vLLM's workers: carry out the step's orders, and report the transfers that ended."""

import time
from typing import Any, NamedTuple

import torch

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm._caches import gather, translate
from eeexec.frameworks.vllm._identity import identity_of, log
from eeexec.frameworks.vllm._stats import Observations
from eeexec.frameworks.vllm._versions import BASE, SLEEP_HOOKS, multi_connector_keeps_handshakes_apart
from eeexec.kv import Handle, Receiver, Sender
from eeexec.kv._ends import STAGING_BYTES
from eeexec.transports._installed import first_installed
from eeplan import PlanError, kv
from eeplan._handoff._instance import Instance
from eeplan._handoff._launch import check_buffer_device
from eeplan._handoff._offer import Offer
from eeplan._handoff._options import LONGEST_HOLD_SECONDS, Options
from eeplan._handoff._orders import Fetch, HoldNotice, Orders


class _Fetching(NamedTuple):
    fetch: Fetch
    handle: Handle | None  # None if it could not start
    started: float


class WorkerSide:
    """No hook waits for a transfer. vLLM acts on a request once every rank has reported it."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, options: Options, observations: Observations) -> None:
        self._config = vllm_config
        self._cache_config = kv_cache_config
        self._options = options
        self._observations = observations
        self._results = need("vllm", f"{BASE}:KVConnectorTransferResults", "failed_recving")
        self._instance: Instance | None = None
        self._rank = 0
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        self._holds: dict[str, Handle | None] = {}  # by request id; None if it could not start, or was withdrawn
        self._fetches: dict[str, _Fetching] = {}  # by request id
        self._invalid: set[int] = set()

    # Start, sleep and end

    @reading("vllm")
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        config = self._config
        options = self._options
        me, cache = translate(config, self._cache_config, kv_caches, draft=options.draft)
        transport = self._choose_transport(cache.device.type)
        own_identity = identity_of(config, options.weights_id) if cache.rank == 0 else ()  # One rank reads the files.
        identity, *_ = gather(own_identity, "tp", "pcp", "pp")
        me = me._replace(identity=(*identity, *me.identity, ("transport", transport)), offers_alone=self._is_alone())
        host = need("vllm", "vllm.utils.network_utils:get_ip")()
        shared: dict[str, Any] = {
            "transport": transport,
            "host": host,
            "model_id": repr(identity),
            "timeout": options.timeout,
            "staging_bytes": STAGING_BYTES if options.staging_bytes is None else options.staging_bytes,
            "secret": options.secret,
        }
        if config.kv_transfer_config.is_kv_producer:
            port = options.port
            dp_rank = config.parallel_config.data_parallel_index
            if port:
                port = kv.plan_endpoints(me.layout, host, port, dp_rank=dp_rank)[cache.rank].port
            self._sender = Sender(cache, port=port, **shared)
            me = me._replace(senders=tuple(gather(tuple(self._sender.address), "tp", "pcp", "pp")))
        if config.kv_transfer_config.is_kv_consumer:
            self._receiver = Receiver(cache, push=options.push, **shared)
        self._instance = me
        self._rank = cache.rank
        log.info("Rank %d of %s moves its KV cache by %s", cache.rank, me.layout, transport)

    def _choose_transport(self, device: str) -> str:
        check_buffer_device(self._config.kv_transfer_config.kv_buffer_device, device)
        hides_sleeps = self._config.model_config.enable_sleep_mode and not all(
            hasattr(need("vllm", f"{BASE}:KVConnectorBase_V1"), hook) for hook in SLEEP_HOOKS
        )
        transport = first_installed(self._options.transports(device, may_register=not hides_sleeps))
        if hides_sleeps and transport != "torch":
            raise unknown("vllm", f"it does not tell a connector of a sleep, which {transport} must know")
        return transport

    def _is_alone(self) -> bool:
        """Whether no NIXL connector shares a MultiConnector with this one."""
        state = need("vllm", "vllm.distributed.kv_transfer.kv_transfer_state")
        siblings = getattr(state._KV_CONNECTOR_AGENT, "_connectors", ())
        if not any(type(sibling).__name__.startswith("Nixl") for sibling in siblings):
            return True
        if not multi_connector_keeps_handshakes_apart():
            raise unknown("vllm", "its MultiConnector would give NIXL's connector and ours the same handshake")
        return False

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
        self._sender = None
        self._receiver = None

    # Orders

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """All but fetches start here, before the step's forward, because the other side is waiting for them."""
        orders = connector_metadata
        self._connector_metadata = orders  # as in vLLM's base class, which clears it
        for request_id, name in orders.holds:
            self._holds[request_id] = self._hold(name)
        for request_id in orders.withdrawals:
            if handle := self._holds.get(request_id):
                handle.cancel()
        for notice in orders.notices:
            self._tell(notice)
        for offer in orders.releases:
            self._read(offer, range(0), [[] for _ in offer.blocks], keep=False)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Fetches start here, after vLLM has zeroed the step's new blocks."""
        for fetch in self._connector_metadata.fetches:
            started = time.monotonic()
            handle = None if fetch.refusal else self._read(fetch.offer, fetch.tokens, fetch.blocks, keep=fetch.keep)
            self._fetches[fetch.request_id] = _Fetching(fetch, handle, started)

    def _hold(self, name: str) -> Handle | None:
        assert self._sender is not None, "only a producer's scheduler makes offers"
        lease = self._options.hold_timeout
        try:
            return self._sender.hold(name, lease=lease, timeout=max(lease, LONGEST_HOLD_SECONDS))
        except (PlanError, ExecError) as error:
            log.warning("Cannot hold %s: %s", name, error)
            self._observations.failed("hold", "refused")
            return None

    def _tell(self, notice: HoldNotice) -> None:
        assert self._receiver is not None and self._instance is not None, "only a consumer's scheduler takes offers"
        senders = notice.senders_for(self._rank, self._instance.layout.ranks)
        try:
            if notice.refusal:
                self._receiver.decline(notice.name, senders, notice.refusal)
            else:
                self._receiver.renew(notice.name, senders)
        except (PlanError, ExecError) as error:  # Its fetch will meet the same, and report it.
            log.debug("Cannot reach the holders of %s: %s", notice.name, error)

    def _read(self, offer: Offer, tokens: range, blocks: Any, *, keep: bool) -> Handle | None:
        assert self._receiver is not None and self._instance is not None, "only a consumer's scheduler takes offers"
        try:
            transfer = self._instance.bind(offer, tokens, blocks)
            return self._receiver.fetch(offer.name, transfer, offer.senders, keep=keep)
        except (PlanError, ExecError) as error:
            log.warning("Cannot fetch %s: %s", offer.name, error)
            self._observations.failed("fetch", "refused")
            return None

    # Results

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = self._results()
        for request_id, handle in list(self._holds.items()):
            if handle is None or handle.done():
                del self._holds[request_id]
                results.finished_sending.add(request_id)
                if handle is not None and handle.cause not in (None, "cancelled"):
                    log.warning("Request %s frees blocks that were not read: %s", request_id, handle.error)
                    self._observations.failed("hold", str(handle.cause))
        for request_id, fetching in list(self._fetches.items()):
            handle = fetching.handle
            if handle is not None and request_id in finished_req_ids:
                handle.cancel()
            # vLLM reuses the blocks as soon as it hears, so no late write may be left.
            if handle is None or (handle.done() and not any(handle.quarantined.values())):
                del self._fetches[request_id]
                results.finished_recving.add(request_id)
                self._conclude(fetching, results)
        return results

    def _conclude(self, fetching: _Fetching, results: Any) -> None:
        fetch, handle, started = fetching
        if handle is not None and handle.error is None:
            self._observations.fetched(time.monotonic() - started, handle.moved_bytes)
            return
        if handle is not None:
            log.warning("Request %s did not get its KV cache: %s", fetch.request_id, handle.error)
            self._observations.failed("fetch", str(handle.cause))
        assert self._instance is not None
        invalid = self._instance.invalid_blocks(fetch.tokens, fetch.blocks)
        if invalid is None:
            results.failed_recving.add(fetch.request_id)
        else:
            self._invalid.update(invalid)

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid = self._invalid
        self._invalid = set()
        return invalid

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole cache has arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Decode reads the blocks where they are."""

    def wait_for_save(self) -> None:
        """Held blocks stay allocated until they are reported."""
