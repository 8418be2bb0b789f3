"""Posting and awaiting work by our own deadline, which neither NCCL's nor HCCL's `wait(timeout)` keeps."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from eeexec.devices._streams import current_stream
from eeexec.errors import ExecError

_EAGER_SECONDS = 0.001  # A step's collective mostly ends within this, and a sleep would delay the step.
_LONGEST_NAP = 0.005

Verb = Literal["send", "recv"]


class PeerCopy(NamedTuple):
    verb: Verb
    tensor: torch.Tensor
    rank: int  # the peer's, in the group


class Posting(NamedTuple):
    rank: int | None  # the peer's, if there is only one
    post: Callable[[dist.ProcessGroup], Any]  # returns the `Work`


def until(deadline: float) -> timedelta:
    return timedelta(milliseconds=max(1, math.ceil((deadline - time.monotonic()) * 1e3)))  # 0 means for ever.


def _ends_by(deadline: float, has_ended: Callable[[], bool]) -> bool:
    start = time.monotonic()
    while not has_ended():
        now = time.monotonic()
        if now > deadline:
            return False
        waited = now - start
        time.sleep(0 if waited < _EAGER_SECONDS else min(waited / 20, _LONGEST_NAP))
    return True


def drain(device: torch.device, deadline: float) -> bool:
    """Whether all that the current stream holds now ends in time."""
    return _ends_by(deadline, current_stream(device).record_event().query)


def finish(work: Any, device: torch.device, deadline: float) -> None:
    """Return once `work` has ended, or raise a `RuntimeError`. The current stream is never left waiting for it.

    Work that another thread has aborted ends with no error and leaves garbage, so check that its group still lives.
    """
    if device.type == "cpu":
        work.wait(until(deadline))
        return
    ended = _ends_by(deadline, work.is_completed)
    if device.type != "npu":
        work.wait(timedelta(milliseconds=1))  # If it has failed or still runs, NCCL aborts the communicator and raises.
    elif not ended:  # HCCL's `wait` only orders streams, whatever has become of the work.
        raise ExecError("HCCL did not finish in time")
    elif not work.is_success():
        raise ExecError("HCCL reports an error; see its log")
    else:
        work.wait()


def postings_for(transfers: Iterable[PeerCopy], device: torch.device) -> list[Posting]:
    """What starts these transfers. The two ranks of each pair must list theirs in the same order.

    On an accelerator they go in batches, which use the group's own communicator. A lone send would build another.
    """
    if device.type == "cpu":
        return [Posting(transfer.rank, partial(_post, transfer)) for transfer in transfers]
    post_batch = _post_to_hccl if device.type == "npu" else _post_to_nccl
    postings = []
    for batch in _batches(transfers):
        peers = {transfer.rank for transfer in batch}
        postings.append(Posting(peers.pop() if len(peers) == 1 else None, partial(post_batch, batch, device)))
    return postings


def _batches(transfers: Iterable[PeerCopy]) -> list[list[PeerCopy]]:
    """Batch n has the nth send to each peer and the nth receive from each, so both ends put a transfer in one batch."""
    batches = defaultdict(list)
    earlier: Counter[tuple[str, int]] = Counter()
    for transfer in transfers:
        batches[earlier[transfer.verb, transfer.rank]].append(transfer)
        earlier[transfer.verb, transfer.rank] += 1
    return list(batches.values())


def _post(transfer: PeerCopy, group: dist.ProcessGroup) -> Any:
    return getattr(group, transfer.verb)([transfer.tensor], transfer.rank, 0)


def _post_to_nccl(batch: list[PeerCopy], device: torch.device, group: dist.ProcessGroup) -> Any:
    group._start_coalescing(device)
    try:
        for transfer in batch:
            _post(transfer, group)
    finally:  # An open batch would take in this thread's later calls, on any group.
        work = group._end_coalescing(device)
    return work


def _post_to_hccl(batch: list[PeerCopy], device: torch.device, group: dist.ProcessGroup) -> Any:
    """HCCL's own call. torch's coalescing needs the default group, and only some chips have it."""
    hccl: Any = group._get_backend(device)
    verbs, tensors, ranks = zip(*batch, strict=True)
    return hccl.batch_isend_irecv([f"i{verb}" for verb in verbs], list(tensors), list(ranks))
