"""The handle on one process group."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from eeexec import devices
from eeexec._exit import at_exit
from eeexec._threads import in_thread
from eeexec.devices._backends import device_of
from eeexec.devices._work import drain
from eeexec.errors import ExecError, PeerError
from eeexec.groups._rendezvous import Rendezvous
from eeplan._values import MAX_RANKS, instance, seconds, whole

T = TypeVar("T")

_GRACE = 5.0  # seconds for a store or a library to return from a call that should not wait


def _within(seconds: float, call: Callable[[], T]) -> T:
    """`call()`, or `TimeoutError`. A call that is stuck inside a library is left to its own thread."""
    outcome = in_thread(call, "eeplan-group")
    wait([outcome], seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()


class Group:
    """A handle on one process group. It stays valid for its holders across `destroy` and `restore`.

    All `size` ranks construct it with the same store and name. `device` picks the library: gloo for "cpu",
    NCCL for "cuda", HCCL for "npu"; in a thread that has not chosen its device, add the index ("cuda:3").
    `timeout` bounds, in seconds, the wait for the other ranks, then the connecting, and each collective.
    On an accelerator, run collectives inside `guard()`, which keeps that deadline.
    """

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        size: int,
        *,
        device: str = "cpu",
        timeout: float = 60.0,
    ) -> None:
        self.size = whole("size", size, 1, MAX_RANKS)
        self.rank = whole("rank", rank, 0, self.size - 1)
        self.store = instance("store", store, dist.Store)
        self.name = instance("name", name, str)
        self._backend = devices.get(device)
        self._place = device_of(self._backend)
        self.device = self._place.type
        self.indexed_device = str(self._place)
        self.timeout = seconds("timeout", timeout)
        self._rendezvous = Rendezvous(store, name, self.rank, self.size)
        self._attempt = -1
        self._group: dist.ProcessGroup | None = None
        self._dropping = threading.Lock()
        self.restore()
        at_exit(self, partial(Group._destroy, tidy=False))  # By then the store's process may have ended.

    @property
    def alive(self) -> bool:
        return self._group is not None

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The torch group, for one call. Keeping it would keep its sockets open after `destroy`."""
        if self._group is None:
            raise ExecError(f"group {self.name!r} is destroyed; restore it before a collective")
        return self._group

    @property
    def communicator_name(self) -> str:
        """What MC2's kernels take as their group. It changes with each restore."""
        return self._backend.communicator_name(self.process_group)

    def restore(self) -> None:
        """Build the group with the other ranks, unless it is alive. Retry it after a `PeerError`."""
        if self._group is not None:
            return
        try:
            self._attempt = _within(self.timeout + _GRACE, partial(self._rendezvous.join, self.timeout))
            connect = partial(self._rendezvous.connect, self._attempt, self._backend, self.timeout)
            self._group = _within(self.timeout + _GRACE, connect)
        except PeerError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise PeerError(f"group {self.name!r} could not be built: {error}") from error

    @contextmanager
    def guard(self, timeout: float | None = None) -> Iterator[None]:
        """Run a block of collectives or graph replays, then wait for the current stream. Trust no result until it ends.

        An accelerator's collective raises nothing when a peer dies: it runs until it is aborted, and leaves garbage.
        So a block that outlasts `timeout`, by default the group's, destroys the group and raises `PeerError`.
        On the CPU this does nothing, as gloo raises by itself.
        """
        timeout = self.timeout if timeout is None else seconds("timeout", timeout)
        if self.device == "cpu":
            yield
            return
        deadline = time.monotonic() + timeout
        attempt = self._attempt
        failure = f"group {self.name!r} is destroyed: a rank died or missed the {timeout:g} s deadline"
        alarm = threading.Timer(timeout, self.destroy)  # The block may be stuck in `.item()`, which only this frees.
        alarm.daemon = True
        alarm.start()
        try:
            yield
            if not drain(self._place, deadline):
                self.destroy()
        except RuntimeError as error:
            if self.alive:
                raise
            raise PeerError(failure) from error
        finally:
            alarm.cancel()
        if not self.alive or self._attempt != attempt:
            raise PeerError(failure)

    def suspend(self) -> None:
        """Free the communicator's device buffers until `resume`. That needs NCCL 2.29.7; gloo has none to free."""
        if self.device != "cpu":
            self._library_group().suspend()

    def resume(self) -> None:
        """Undo `suspend`."""
        if self.device != "cpu":
            self._library_group().resume()

    def _library_group(self) -> Any:
        library = self.process_group._get_backend(self._place)
        if self._place.type == "npu" or not hasattr(library, "suspend"):
            raise ExecError(
                f"group {self.name!r} cannot be suspended: HCCL cannot, nor NCCL under an older torch; "
                "keep the group whole, or let the sleep destroy it"
            )
        return library

    def destroy(self) -> None:
        """Drop the group, needing no other rank. Closing its sockets also frees peers that wait on this one.

        If work that a silent peer never answers is in the way, the rest happens in the background.
        """
        self._destroy(tidy=True)

    def _destroy(self, *, tidy: bool) -> None:
        with self._dropping:
            if self._group is None:
                return
            last_reference = [self._group]
            attempt = self._attempt
            self._group = None

        def close() -> None:
            self._backend.disconnect(last_reference.pop())
            if tidy:
                self._rendezvous.leave(attempt)

        with suppress(TimeoutError):
            _within(_GRACE, close)
