"""What a caller sees of its requests: a handle on each, and counters of them all."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

import attrs

from eeexec.errors import ExecError, PeerError
from eeplan._values import seconds_or_zero
from eeplan.kv._holding import Holding
from eeplan.kv.exchange._protocol import Cause, End, Failure
from eeplan.kv.exchange._requests import written_blocks

log = logging.getLogger("eeexec.kv")
log.addHandler(logging.NullHandler())  # A handle reports its own failure.


@attrs.frozen(kw_only=True)
class Stats:
    """One end's counters since it was made, and what it has in hand now."""

    requests: int = 0  # that succeeded
    bytes: int = 0  # moved for them
    seconds: float = 0.0  # from posting each to its end, summed
    failures: Mapping[str, int] = attrs.field(factory=dict)  # by cause
    in_progress: int = 0
    held: int = 0  # holds among those
    peers: int = 0  # connections


@attrs.define
class PostedRequest:
    """The driver's record of one use."""

    name: str
    timeout: float
    holding: Holding
    cancel: Callable[[], None]
    started: float = attrs.field(factory=time.monotonic)
    moved: int = 0
    end: End | None = None
    error: ExecError | None = None
    released: bool = False  # from its quarantine
    over: threading.Event = attrs.field(factory=threading.Event)

    def finish(self, end: End) -> None:
        self.end = end
        if failure := end.failure:
            self.error = ExecError(failure.message) if failure.is_local else PeerError(failure.message, failure.rank)
        self.over.set()


def count(stats: Stats, request: PostedRequest, failure: Failure | None) -> Stats:
    """`stats` after a request's end, which is also logged."""
    if failure is not None:
        log.log(logging.INFO if failure.cause in (Cause.CANCELLED, Cause.ASLEEP) else logging.WARNING, failure.message)
        cause = failure.cause.value
        return attrs.evolve(stats, failures={**stats.failures, cause: stats.failures.get(cause, 0) + 1})
    seconds = time.monotonic() - request.started
    log.debug("%r moved %d bytes in %.3f s", request.name, request.moved, seconds)
    moved = stats.bytes + request.moved
    return attrs.evolve(stats, requests=stats.requests + 1, bytes=moved, seconds=stats.seconds + seconds)


class Handle:
    """A transfer in progress on one rank. It always ends, at its deadline if not before."""

    def __init__(self, request: PostedRequest) -> None:
        self._request = request

    def __repr__(self) -> str:
        state = "in progress"
        if self.done():
            state = "done" if self.error is None else f"failed: {self.error}"
        return f"<Handle {self.name!r}, {self.moved_bytes:,} bytes moved, {state}>"

    @property
    def name(self) -> str:
        return self._request.name

    @property
    def moved_bytes(self) -> int:
        return self._request.moved

    @property
    def error(self) -> ExecError | None:
        """Why it failed: a `PeerError` if a peer was the cause. None while it runs, and after a success."""
        return self._request.error if self.done() else None

    @property
    def cause(self) -> str | None:
        """The word under which `Stats.failures` counts its `error`."""
        end = self._request.end
        return end.failure.cause.value if end and end.failure else None

    @property
    def invalid(self) -> dict[str, frozenset[int]]:
        """After a receiver's failure, by cache group, the blocks that lack some of their data."""
        request = self._request
        return written_blocks(request.end.invalid, request.holding) if request.end else {}

    @property
    def quarantined(self) -> dict[str, frozenset[int]]:
        """Those `invalid` blocks in which a write may still land. Reuse none until it has left this mapping."""
        request = self._request
        return written_blocks(request.end.quarantined, request.holding) if request.end and not request.released else {}

    def done(self) -> bool:
        """Whether it has ended, well or badly. A sender may then free its blocks."""
        return self._request.over.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Return when it has succeeded, or raise `error`. After a `TimeoutError`, the transfer goes on."""
        request = self._request
        # The time past its deadline only matters if the device hangs in the middle of a pack.
        limit = max(request.started + request.timeout - time.monotonic(), 0) + request.timeout + 10
        if timeout is not None:
            limit = seconds_or_zero("timeout", timeout)
        if not request.over.wait(limit):
            raise TimeoutError(f"{self.name!r} is still in progress after {limit:g} s")
        if request.error is not None:
            raise request.error.with_traceback(None)

    def cancel(self) -> None:
        """Fail it, here and on its peers, unless it is done. Returns once any pack in hand is put down."""
        if not self.done():
            self._request.cancel()
            self._request.over.wait(self._request.timeout)
