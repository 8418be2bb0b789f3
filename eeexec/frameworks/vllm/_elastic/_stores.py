"""What the processes of a deployment leave for each other, beside the ledger."""

import json
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from eeexec.elastic._store import peek
from eeexec.errors import ExecError
from eeexec.groups import connect_store

_PREFIX = "eeplan/vllm/1/"  # 1 is the version of the format.

# In the first store.
FOUNDERS = f"{_PREFIX}founders"  # A line for each first rank that has this part.
REQUESTS = f"{_PREFIX}requests"  # A queue of `ScaleRequest`s.
STATUS = f"{_PREFIX}status"  # The `ScalerStatus`.


def answer_key(request_id: str) -> str:
    return f"{_PREFIX}answer/{request_id}"


def drained_key(epoch: int) -> str:
    """A line for each member that has no request left."""
    return f"{_PREFIX}drained/{epoch}"


# In an attempt's store.
TERMS = f"{_PREFIX}terms"  # The `JoinTerms`.


def prepared_key(rank: int) -> str:
    """A line for each worker of the rank that has ended its preparation: why it failed, or an empty string."""
    return f"{_PREFIX}prepared/{rank}"


class ScaleRequest(NamedTuple):
    id: str
    size: int
    prepare_timeout: float
    drain_timeout: float


class Answer(NamedTuple):
    """`outcome` is a value of `eeplan.elastic._scale.ScaleOutcome`."""

    outcome: str
    message: str


class ScalerStatus(NamedTuple):
    """`report` is for the operator. The rest tells each front end what to do, by member id."""

    report: dict[str, Any]
    epoch: int  # Of the attempt that is under way, or 0.
    draining: list[int]
    retired: list[int]  # Those that have left, and the leavers that drain: their engines may end at any moment.


class JoinTerms(NamedTuple):
    """For the joiners: where the ledger is, and the member id of each rank."""

    ledger_port: int
    members: list[int]


def append_line(store: Any, key: str, value: object) -> None:
    store.append(key, json.dumps(value) + "\n")


def lines(store: dist.Store, key: str) -> list[Any]:
    return [json.loads(line) for line in peek(store, key).splitlines()]


class LedgerAccess(NamedTuple):
    """Where a server finds the ledger, and who it is there."""

    host: str
    port: int
    member: int

    @classmethod
    def of(cls, parallel_config: Any, *, joins: bool) -> Self:
        """Ask at start: a resize changes the configuration."""
        host = parallel_config.data_parallel_master_ip
        port = parallel_config._coord_store_port
        rank = parallel_config.data_parallel_rank
        if not joins:
            return cls(host, port, rank)
        text = peek(connect_store(host, port), TERMS)
        if not text:
            raise ExecError("this rank has EEPLAN=elastic, and rank 0 does not; set it on every rank or on none")
        terms = JoinTerms(*json.loads(text))
        return cls(host, terms.ledger_port, terms.members[rank])
