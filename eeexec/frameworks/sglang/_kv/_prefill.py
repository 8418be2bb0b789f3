"""The prefill side: a manager for each rank, and a sender for each request."""

import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np
import torch
from sglang.srt import runtime_context as settings
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVTransferMetric
from sglang.srt.environ import envs

from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks.sglang._kv._channel import Channel
from eeexec.frameworks.sglang._kv._registry import Registration
from eeexec.frameworks.sglang._kv._room import ABORTED, ELSEWHERE, POLLS, Manager, Room
from eeexec.frameworks.sglang._kv._server import AuxRows, read_prompt, read_rank, read_state_tables
from eeexec.groups import listen
from eeexec.kv import Handle, Sender
from eeplan.kv import Endpoint
from eeplan.kv.rooms._decode import plan_ticket
from eeplan.kv.rooms._effects import PostReceive, PostSend, RoomFailure, RoomStatus, WriteAux
from eeplan.kv.rooms._messages import Abort, Message, Open
from eeplan.kv.rooms._prefill import IN_USE, PrefillRoom


class PrefillManager(Manager):
    exchange: Sender
    deferred_bootstrap = None  # SGLang's scheduler reads this attribute and the next.
    is_hybrid_mla_backend = False

    def start(self, queue: Any) -> None:
        parallel = settings.get_parallel()
        rank = read_rank(queue, self.kv_args)
        self.aux = AuxRows(self.kv_args)
        self.device = torch.get_device_module(rank.cache.device)
        self.stream = self.device.Stream()
        self.stages = None  # Under pipeline parallelism, the first stage decides from every stage's status.
        if parallel.pp_size > 1:
            store = need("sglang", "sglang.srt.disaggregation.pp_consensus_store:PPConsensusStore")
            self.stages = store(parallel.pp_size, parallel.pp_rank, parallel.pp_group)
        self.requests: set[PrefillSender] = set()
        self.bootstrap_seconds = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.background = ThreadPoolExecutor(4, "eeplan-registry")
        self._transfer_seconds = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self._rooms: dict[int, Room[PrefillRoom]] = {}
        self._failed_at: OrderedDict[int, float] = OrderedDict()
        self.exchange = Sender(rank.cache, transport=rank.transport, host=rank.host, model_id=rank.instance.model_id)
        self._blank = PrefillRoom(
            number=0, instance=rank.instance, rank=rank.cache.rank, port=self.exchange.address.port
        )
        listener = listen(rank.host, 0)
        self.channel = Channel(self, listener)
        self.channel.start()
        self.registration = Registration()
        self.registration.enter(rank.instance, Endpoint(rank.host, listener.getsockname()[1]))

    def new_room(self, number: int) -> Room[PrefillRoom]:
        return Room(attrs.evolve(self._blank, number=number), self.channel, self._post)

    def room(self, number: int) -> Room[PrefillRoom]:
        """The room that a newcomer under this number enters."""
        if number not in self._rooms or self._rooms[number].state.is_spent:
            self._rooms[number] = self.new_room(number)
        return self._rooms[number]

    def release(self, room: Room[PrefillRoom]) -> None:
        """A failed room stays for a while, so that the side that comes second fails at once."""
        number = room.state.number
        if self._rooms.get(number) is not room:
            return
        if room.state.failure:
            self._failed_at.setdefault(number, time.monotonic())
        else:
            del self._rooms[number]

    def _post(self, effect: PostSend | PostReceive | WriteAux) -> Handle:
        assert isinstance(effect, PostSend)
        return self.exchange.send(effect.name, effect.transfer, timeout=self._transfer_seconds)

    def on_message(self, peer: Endpoint, message: Message) -> None:
        if isinstance(message, Open):
            room = self.room(message.room)
            room.apply(room.state.opened(peer, message))
        elif isinstance(message, Abort):
            room = self._rooms.get(message.room) or self.room(message.room)
            room.refresh()
            room.apply(room.state.aborted(message))
        else:
            raise ExecError(f"it sent {type(message).__name__}, which is prefill's to send")
        if room.state.failure:
            self.release(room)
        self._tell_first_stage()

    def on_lost(self, peer: Endpoint, reason: str) -> None:
        for room in {*self._rooms.values(), *(request.room for request in self.requests)}:
            room.refresh()
            room.apply(room.state.lost(peer, reason))
            if room.state.failure:
                self.release(room)

    def on_tick(self) -> None:
        self._tell_first_stage()
        forget_before = time.monotonic() - self.bootstrap_seconds
        while self._failed_at and next(iter(self._failed_at.values())) < forget_before:
            number, _ = self._failed_at.popitem(last=False)
            del self._rooms[number]

    def _tell_first_stage(self) -> None:
        """The scheduler polls no other stage."""
        if self.stages is not None:
            for request in self.requests:
                request.publish()


class PrefillSender(BaseKVSender):  # type: ignore[misc]
    """SGLang makes it from a room's number alone. `start` follows at once, with the request."""

    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        self.kv_mgr = mgr
        self.bootstrap_room = bootstrap_room
        self._is_routed = req_has_disagg_prefill_dp_rank
        self._lock = mgr.channel.lock
        self._aux_index = 0
        self._next_send_wait_event: Any = None  # The scheduler sets it while a forward pass may still write the chunk.

    def start(self, request: Any) -> None:
        manager = self.kv_mgr
        prompt = read_prompt(request.origin_input_ids)
        self._ticket = plan_ticket(self.bootstrap_room, request.rid, prompt)
        with self._lock:
            self.room = manager.room(self.bootstrap_room)
            if self.room.state.is_taken:
                self.room = manager.new_room(self.bootstrap_room)
                self.room.fail(RoomFailure(IN_USE))
            self.room.apply(self.room.state.arrived(prompt))
            self.room.leave_within(RoomStatus.BOOTSTRAPPING, manager.bootstrap_seconds, "no decode server asked for it")
            manager.requests.add(self)
            self._make_findable()

    def _make_findable(self) -> None:
        """Unless the router has told it, decode works out our data-parallel rank, or else asks the registry."""
        parallel = settings.get_parallel()
        if parallel.num_dp_ranks == 1 or self._is_routed:
            return
        dp_rank = self.kv_mgr.registration.dp_rank
        must_ask = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK
        if parallel.load_balance_method != "follow_bootstrap_room" or must_ask.get():
            if self.room.state.rank == 0:
                self.kv_mgr.background.submit(self._claim)
        elif dp_rank != self.bootstrap_room % parallel.num_dp_ranks:
            reason = (
                f"it was routed to dp rank {dp_rank}, where its bootstrap_room does not lead; set {must_ask.name}=1"
            )
            self.room.fail(RoomFailure(reason))

    def _claim(self) -> None:
        try:
            self.kv_mgr.registration.claim(self.bootstrap_room)
        except ExecError as error:
            with self._lock:
                self.room.fail(RoomFailure(str(error)))

    def pop_decode_prefix_len(self) -> int:
        return self.room.state.first_token

    def init(self, num_kv_indices: int, aux_index: int = 0) -> None:
        self._aux_index = aux_index

    def send(self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int = 0) -> None:
        manager = self.kv_mgr
        pages = np.asarray(kv_indices, np.int32).tobytes()
        # A send waits for the stream on which it is posted. On the scheduler's, that wait would stall scheduling.
        manager.stream.wait_stream(manager.device.current_stream())
        if self._next_send_wait_event is not None:
            manager.stream.wait_event(self._next_send_wait_event)
            self._next_send_wait_event = None
        states = read_state_tables(manager.kv_args, state_indices)
        with self._lock, manager.device.stream(manager.stream):
            self.room.apply(self.room.state.computed(num_kv_tokens, pages, manager.aux.read(self._aux_index), states))

    def poll(self) -> int:
        with self._lock:
            return int(POLLS[self.room.refresh()])

    def publish(self) -> None:
        stages = self.kv_mgr.stages
        assert stages is not None
        status = self.room.refresh()
        if stages.get(self._ticket) != status:
            stages[self._ticket] = int(status)

    def poll_pp_consensus(self) -> int:
        """The status of all stages, on the first. Each ends its own sends before it frees a failed request's pages."""
        with self._lock:
            self.publish()
        assert self.kv_mgr.stages is not None
        statuses = self.kv_mgr.stages.collect(self._ticket)
        return int(POLLS[RoomStatus.BOOTSTRAPPING if None in statuses else RoomStatus(min(statuses))])

    poll_pp_release = poll_pp_consensus

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric(transfer_total_bytes=self.room.moved_bytes)

    def failed_by_requested_abort(self) -> bool:
        failure = self.room.state.failure
        return failure is not None and failure.requested

    def failure_exception(self) -> None:
        with self._lock:
            self.clear()
            self.room.raise_failure()

    def abort(self) -> None:
        with self._lock:
            self.room.fail(ABORTED)

    def clear(self) -> None:
        """The pages are freed next, so nothing may read them after this."""
        manager = self.kv_mgr
        with self._lock:
            self.room.refresh()
            self.room.fail(ELSEWHERE)
            manager.release(self.room)
            manager.requests.discard(self)
            if manager.stages is not None:
                manager.stages.pop(self._ticket)
