"""The decode side: a manager for each rank, and a receiver for each request."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVReceiver
from sglang.srt.environ import envs

from eeexec.errors import ExecError
from eeexec.frameworks.sglang._kv import _registry
from eeexec.frameworks.sglang._kv._channel import Channel, log
from eeexec.frameworks.sglang._kv._room import ABORTED, ELSEWHERE, POLLS, Manager, Room
from eeexec.frameworks.sglang._kv._server import AuxRows, read_prompt, read_rank, read_state_tables
from eeexec.kv import Handle, Receiver
from eeplan.kv import Endpoint
from eeplan.kv.rooms._decode import DecodeRoom, plan_ticket
from eeplan.kv.rooms._effects import PostReceive, PostSend, RoomFailure, RoomStatus, WriteAux
from eeplan.kv.rooms._messages import Message, Open
from eeplan.kv.rooms._prefill import IN_USE


class DecodeManager(Manager):
    exchange: Receiver
    enable_deferred_decode_kv_release = True

    def start(self, queue: Any) -> None:
        rank = read_rank(queue, self.kv_args)
        self.rank = rank
        self.aux = AuxRows(self.kv_args)
        self.transfer_seconds = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self.requests: dict[str, DecodeReceiver] = {}  # by ticket
        self.prefill_info_table: dict[str, _registry.PrefillServer] = {}  # by bootstrap address
        self._looking_up: set[str] = set()
        self._lookups = ThreadPoolExecutor(16, "eeplan-registry")
        self._recomputes = ThreadPoolExecutor(16, "eeplan-recompute")
        # SGLang would free a failed request's pages after a while, even if a write may still land in them.
        # A quarantine always ends by itself.
        queue.transfer_queue.enable_deferred_kv_release = True
        queue.transfer_queue.deferred_kv_release_timeout = math.inf
        self.exchange = Receiver(rank.cache, transport=rank.transport, host=rank.host, model_id=rank.instance.model_id)
        self.channel = Channel(self)
        self.channel.start()

    # Finding prefill

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return bootstrap_addr in self.prefill_info_table

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        """It never blocks. The scheduler asks again every second, and aborts a request after 15 refusals."""
        with self.channel.lock:
            if bootstrap_addr in self.prefill_info_table:
                return True
            if bootstrap_addr not in self._looking_up:
                self._looking_up.add(bootstrap_addr)
                self._lookups.submit(self._look_up, bootstrap_addr)
            return False

    def _look_up(self, address: str) -> None:
        try:
            server = _registry.look_up(address)
            with self.channel.lock:
                first_instance = server.ranks[0]
                self.channel.watch(first_instance[0])  # so that the entry goes when the server does
                self.prefill_info_table[address] = server
        except ExecError as error:
            log.warning("%s", error)
            with self.channel.lock:
                for request in self.requests.values():
                    if request.bootstrap_addr == address:
                        request.trouble = str(error)
        finally:
            self._looking_up.discard(address)

    def _ensure_prefill_recompute_executor(self) -> ThreadPoolExecutor:
        """Despite its name, the scheduler uses it to ask which of prefill's data-parallel ranks has a request."""
        return self._lookups

    def submit_prefill_recompute(self, kv_receiver: "DecodeReceiver", payload: dict[str, Any]) -> None:
        """A retracted request has no router to send it to prefill, so decode's first rank does."""
        if self.rank.cache.rank == 0:
            self._recomputes.submit(kv_receiver.recompute, payload)

    # Freeing the pages of a failed request

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        with self.channel.lock:
            return not any(
                each.abort_notified for each in self.requests.values() if each.bootstrap_room == bootstrap_room
            )

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """The receiver's `clear` has left nothing."""

    # The channel

    def on_message(self, peer: Endpoint, message: Message) -> None:
        if isinstance(message, Open):
            raise ExecError("it sent Open, which is decode's to send")
        if request := self.requests.get(message.ticket):
            request.room.apply(request.room.state.heard(peer, message))

    def on_lost(self, peer: Endpoint, reason: str) -> None:
        for address, server in list(self.prefill_info_table.items()):
            if any(peer in ranks for ranks in server.ranks):  # If it restarts, it has other ports.
                del self.prefill_info_table[address]
        for request in self.requests.values():
            request.room.refresh()
            request.room.apply(request.room.state.lost(peer, reason))

    def on_tick(self) -> None:
        """The scheduler's polls keep the deadlines."""


class DecodeReceiver(BaseKVReceiver):  # type: ignore[misc]
    """SGLang makes it from a room's number alone. `start` follows at once, with the request."""

    bootstrap_infos = ()  # The scheduler counts these to know how many peers must confirm an abort.

    def __init__(self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int = 0) -> None:
        self.kv_mgr = mgr
        self.bootstrap_addr = bootstrap_addr
        self.bootstrap_room = bootstrap_room
        self.trouble = ""  # why prefill has not been found
        self._lock = mgr.channel.lock
        self._aux_index = 0
        self._api_address = ""

    def start(self, request: Any) -> None:
        manager = self.kv_mgr
        # A retracted request needs a cache for all of its output but the last token, which is its next input.
        prompt = read_prompt([*request.origin_input_ids, *request.output_ids[:-1]])
        state = DecodeRoom(
            number=self.bootstrap_room,
            ticket=plan_ticket(self.bootstrap_room, request.rid, prompt),
            prompt=prompt,
            instance=manager.rank.instance,
            rank=manager.rank.cache.rank,
        )
        self.room = Room(state, manager.channel, self._move)
        self.room.leave_within(RoomStatus.BOOTSTRAPPING, manager.transfer_seconds, "no prefill rank claimed it")
        with self._lock:
            if manager.requests.setdefault(state.ticket, self) is not self:
                self.room.fail(RoomFailure(IN_USE))

    def _move(self, effect: PostSend | PostReceive | WriteAux) -> Handle | None:
        manager = self.kv_mgr
        if isinstance(effect, WriteAux):
            manager.aux.write(self._aux_index, effect.row)
            return None
        assert isinstance(effect, PostReceive)
        return manager.exchange.receive(effect.name, effect.transfer, effect.senders, timeout=manager.transfer_seconds)

    def init(self, prefill_dp_rank: int) -> None:
        with self._lock:
            server = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
            self.trouble = ""
            if server is None:
                self.room.fail(RoomFailure(f"prefill at {self.bootstrap_addr} is lost"))
            elif prefill_dp_rank not in range(server.dp_size):
                self.room.fail(RoomFailure(f"prefill has {server.dp_size} dp ranks, and no rank {prefill_dp_rank}"))
            else:
                self._api_address = server.api_address
                self.room.apply(self.room.state.found(server.description, server.ranks[prefill_dp_rank]))

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int = 0,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
        destination: Any = None,
    ) -> None:
        pages = np.asarray(kv_indices, np.int32).tobytes()
        states = read_state_tables(self.kv_mgr.kv_args, state_indices)
        with self._lock:
            self._aux_index = aux_index
            self.room.apply(self.room.state.allocated(decode_prefix_len or 0, pages, states))
            self.room.leave_within(RoomStatus.TRANSFERRING, self.kv_mgr.transfer_seconds, "its cache did not arrive")

    def recompute(self, request: dict[str, Any]) -> None:
        try:
            _registry.call(self._api_address, "POST", "/generate", request, self.kv_mgr.transfer_seconds)
        except ExecError as error:
            with self._lock:
                self.room.refresh()
                self.room.fail(RoomFailure(f"it was retracted, and cannot be recomputed: {error}"))

    def poll(self) -> int:
        with self._lock:
            return int(POLLS[self.room.refresh()])

    def failure_exception(self) -> None:
        with self._lock:
            self.room.raise_failure()

    def abort(self) -> None:
        with self._lock:
            self.room.fail(RoomFailure(self.trouble) if self.trouble else ABORTED)

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        with self._lock:
            self.room.fail(ELSEWHERE)

    @property
    def abort_notified(self) -> bool:
        """To the scheduler this means: keep the pages until `is_abort_release_safe`."""
        with self._lock:
            return any(not handle.done() or handle.quarantined for handle in self.room.handles)

    def clear(self) -> None:
        with self._lock:
            self.room.fail(ELSEWHERE)
            if self.kv_mgr.requests.get(self.room.state.ticket) is self:
                del self.kv_mgr.requests[self.room.state.ticket]
