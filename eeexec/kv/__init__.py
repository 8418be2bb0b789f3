"""Moves paged KV caches between processes, over torch.distributed, Mooncake or NIXL.

A rank wraps its tensors in a `Cache`. A prefill rank serves it with a `Sender`, which listens on one port,
and a decode rank fills its own with a `Receiver`, which dials the senders that it needs. Calls return a
`Handle` at once and pair up by name:

    sender.send(name, transfer)    with    receiver.receive(name, transfer, senders)    both have the plan
    sender.hold(name)              with    receiver.fetch(name, transfer, senders)      only decode has it

Every decision is made by the machines of `eeplan.kv.exchange`. This package drives them: a TCP connection to each
peer carries their messages, and a link of the transport the bytes.
"""

from eeexec.kv._alltoall import gather_heads
from eeexec.kv._cache import Cache
from eeexec.kv._ends import Receiver, Sender
from eeexec.kv._handle import Handle, Stats
from eeexec.kv._pieces import split_conv
from eeexec.kv._tensors import align, extents_of

__all__ = ["Cache", "Handle", "Receiver", "Sender", "Stats", "align", "extents_of", "gather_heads", "split_conv"]
