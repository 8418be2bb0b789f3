"""A lane: one thread, one connection and one link between a sending rank and a receiving rank.

A lane runs one job (one request's legs between the two) at a time, and a job is a strict ping-pong:

    sender                            receiver
                           <- want                 at any time between jobs
    pack                   ready ->   [read]       for each step
    [write or send]        <- go      [receive]
                           [landed ->]             after a write
                                      unpack       while the sender packs the next step
                           ready ->                once more: the blocks were still the request's
                           <- go                   all is in place, and both count the job

The sender picks which wanted job is next, so callers may post requests in any order. Either side may say
"stop" on its turn, which ends the job. Anything else that goes wrong ends the lane, and no other.
"""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch

from eeexec.errors import ExecError, PeerError
from eeexec.kv._engine import Engine
from eeexec.kv._request import Request
from eeexec.kv._wire import Message, Wire
from eeexec.transports import Link
from eeplan import kv, serialize
from eeplan._values import whole
from eeplan.kv._steps import Hello, Step, Terms

if TYPE_CHECKING:
    from eeexec.kv._station import Station

_STORED = "model", "layout", "memory"  # the fields of a hello that travel as `eeplan.serialize` text


class Lane:
    """What both ends do alike. The attributes below are set by the handshake."""

    engine: Engine
    link: Link
    terms: Terms
    _card: str

    def __init__(self, station: "Station", rank: int | None, where: str) -> None:
        self.station, self.rank, self._where = station, rank, where
        self.wire: Wire | None = None
        self.stopping = False
        self._device = torch.get_device_module(station.cache.device)
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self.thread = threading.Thread(target=self._main, name="eeplan-kv-lane", daemon=True)

    def serve(self, cleanup: ExitStack) -> None:
        """Use one connection until it should close."""
        raise NotImplementedError

    def abandon(self, reason: str) -> None:
        """Leave the station, and fail what was waiting on this lane."""
        raise NotImplementedError

    def _main(self) -> None:
        reason = "this side stopped"
        try:
            self._device.set_device(self.station.cache.device)
            with torch.inference_mode(), self._device.stream(self._device.Stream()):
                while not self.stopping:
                    with ExitStack() as cleanup:
                        try:
                            self.serve(cleanup)
                        except Exception as error:  # The libraries' errors share no base.
                            reason, self.stopping = str(error) or repr(error), True
                            self.station.troubles[self.rank] = reason
                            self.abandon(reason)  # before the clean-up, which may be slow
                            if self.wire is not None:
                                with suppress(OSError):
                                    self.wire.send("bye", reason=reason)
        finally:
            self.abandon(reason)
            self._bell.close()
            self._clapper.close()
            with self.station.lock:
                self.station.lanes.discard(self)

    def wake(self) -> None:
        with suppress(OSError):  # The bell is already ringing, or the lane has ended.
            self._clapper.send(b"!")

    def stop(self) -> None:
        self.stopping = True
        self.wake()
        if (wire := self.wire) is not None:
            with suppress(OSError):
                wire.socket.shutdown(socket.SHUT_RDWR)

    def idle(self, wire: Wire) -> bool:
        """Sleep until woken, or until the peer speaks, which gives True."""
        waiting = select.poll()
        waiting.register(self._bell, select.POLLIN)
        waiting.register(wire.socket, select.POLLIN)
        ready = dict(waiting.poll())
        if self._bell.fileno() in ready:
            self._bell.recv(2**16)
        return wire.socket.fileno() in ready

    def blame(self, name: str, reason: str) -> PeerError:
        return PeerError(
            f"{name!r} failed with {self.station.peers} rank {self.rank} ({self._where}): {reason}", self.rank
        )

    def borrow(self, cleanup: ExitStack) -> None:
        self.engine = self.station.borrow()
        cleanup.callback(self.engine.give_back)
        self._card = self.engine.transport.card()

    def greet(self, wire: Wire) -> None:
        fields = attrs.asdict(self.engine.hello, recurse=False)
        wire.send("hello", **fields | {key: serialize.dumps(fields[key]) for key in _STORED}, card=self._card)

    def agree(self, message: Message) -> None:
        """Settle the lane's terms from the peer's hello, or refuse it."""
        fields = {key: message[key] for key in attrs.fields_dict(Hello)}
        ours, theirs = self.engine.hello, Hello(**fields | {key: serialize.loads(fields[key]) for key in _STORED})
        if self.rank not in (None, theirs.rank):
            raise ExecError(f"prefill rank {theirs.rank} listens there; list `senders` in rank order")
        self.rank = theirs.rank
        self.terms = Terms(ours, theirs) if self.station.sending else Terms(theirs, ours)

    def connect(self, message: Message, cleanup: ExitStack) -> None:
        self.link = self.engine.transport.link(self._card, message["card"])
        cleanup.enter_context(suppress(Exception))  # Closing a link to a dead peer may fail.
        cleanup.callback(self.link.close)
        self.station.troubles.pop(self.rank, None)

    def stage(
        self, request: Request, copy: Callable[[kv.Leg, torch.Tensor], Any], leg: kv.Leg, slot: torch.Tensor
    ) -> None:
        """Pack or unpack, and wait for the device to finish: engines and peers know nothing of streams."""
        with request.touching():
            copy(leg, slot)
            event = self._device.Event()
            event.record()
            event.synchronize()

    def move(self, step: Step, src_slot: int, dst_slot: int) -> None:
        if step.descriptors is not None:
            self.link.move(step.descriptors)
        else:
            row = whole("slot", src_slot), whole("slot", dst_slot), step.leg.total_bytes
            self.link.move(kv.Descriptors(*np.array(row)[:, None]))
