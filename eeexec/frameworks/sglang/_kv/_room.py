"""What the two sides share: a room with the transfers that it has posted, and the manager's part in a sleep."""

import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from sglang.srt.disaggregation.base.conn import BaseKVManager, KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from eeexec.errors import ExecError
from eeexec.frameworks.sglang._kv._channel import Channel
from eeexec.kv import Handle, Receiver, Sender
from eeplan import PlanError
from eeplan.kv.rooms._decode import DecodeRoom
from eeplan.kv.rooms._effects import Cancel, Effects, PostReceive, PostSend, RoomFailure, RoomStatus, Tell, WriteAux
from eeplan.kv.rooms._prefill import PrefillRoom

POLLS = {
    RoomStatus.FAILED: KVPoll.Failed,
    RoomStatus.BOOTSTRAPPING: KVPoll.Bootstrapping,
    RoomStatus.WAITING: KVPoll.WaitingForInput,
    RoomStatus.TRANSFERRING: KVPoll.Transferring,
    RoomStatus.SUCCESS: KVPoll.Success,
}
ABORTED = RoomFailure(ABORT_REASON_REQUEST, requested=True)
ELSEWHERE = RoomFailure("it failed on another rank, whose log says why")

State = TypeVar("State", PrefillRoom, DecodeRoom)


class Room(Generic[State]):
    """Applies the effects of one room. `move` applies those that touch memory. Callers hold the channel's lock."""

    def __init__(
        self, state: State, channel: Channel, move: Callable[[PostSend | PostReceive | WriteAux], Handle | None]
    ) -> None:
        self.state: State = state
        self.handles: list[Handle] = []  # those that have not been seen to succeed
        self.moved_bytes = 0
        self._channel = channel
        self._move = move
        self._deadline: tuple[RoomStatus, float, str] | None = None

    def apply(self, transition: tuple[State, Effects]) -> None:
        before = self.state
        self.state, effects = transition
        try:
            for effect in effects:
                if isinstance(effect, Tell):
                    self._channel.send(effect.peer, effect.message)
                elif isinstance(effect, Cancel):
                    for handle in self.handles:
                        handle.cancel()
                elif posted := self._move(effect):
                    self.handles.append(posted)
        except (PlanError, ExecError) as error:
            self.state = before  # It has not happened, so it must not count towards a success.
            self.fail(RoomFailure(str(error)))

    def fail(self, failure: RoomFailure) -> None:
        self.apply(self.state.failed(failure))

    def leave_within(self, status: RoomStatus, seconds: float, otherwise: str) -> None:
        self._deadline = (status, time.monotonic() + seconds, f"{otherwise} within {seconds:g} s")

    def refresh(self) -> RoomStatus:
        """Take in the transfers that have ended, and the deadline."""
        for handle in [each for each in self.handles if each.done()]:
            if handle.error is not None:
                self.fail(RoomFailure(str(handle.error)))
            else:
                self.handles.remove(handle)
                self.moved_bytes += handle.moved_bytes
                self.apply(self.state.moved())
        if self._deadline is not None:
            status, deadline, reason = self._deadline
            if self.state.status is status and time.monotonic() > deadline:
                self.fail(RoomFailure(reason))
        return self.state.status

    def raise_failure(self) -> NoReturn:
        """The ranks have agreed that the request failed, which may be news to this one."""
        self.fail(ELSEWHERE)
        failure = self.state.failure or ELSEWHERE
        raise KVTransferError(self.state.number, failure.reason, is_from_another_rank=failure == ELSEWHERE)


class Manager(BaseKVManager):  # type: ignore[misc]
    """SGLang makes it from addresses alone. `start` follows at once, with the queue that has the tensors."""

    channel: Channel
    exchange: Sender | Receiver

    def __init__(self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False) -> None:
        self.kv_args = args

    def register_to_bootstrap(self) -> None:
        """Only SGLang's own managers call this. Ours registers in `start`."""

    def deregister_buffer_to_engine(self) -> None:
        self.exchange.unregister()

    def register_buffer_to_engine(self) -> None:
        self.exchange.register()

    def teardown(self) -> None:
        self.channel.close()
        self.exchange.close()
