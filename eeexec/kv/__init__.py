"""Moves paged KV caches between processes, over torch.distributed, Mooncake or NIXL.

A rank wraps its tensors in a `Cache`. A prefill rank serves it with a `Sender`, which listens on one port,
and a decode rank fills its own with a `Receiver`, which dials the senders that it needs. Calls return a
`Handle` at once and pair up by name:

    sender.send(name, transfer)    with    receiver.receive(name, transfer, senders)    both have the plan
    sender.hold(name)              with    receiver.fetch(name, transfer, senders)      only decode has it

Each pair of ranks has a lane: a thread on each side, a TCP connection for short messages, and a link of the
transport for the bytes. Both ends work out the same steps alone and compare digests before a byte moves.
Lanes share only a few staging slots and the library's instance, so a peer that dies fails only the requests
that wait for it.
"""

from eeexec.kv._alltoall import gather_heads
from eeexec.kv._cache import Cache
from eeexec.kv._pieces import split_conv
from eeexec.kv._receiver import Receiver
from eeexec.kv._request import Handle
from eeexec.kv._sender import Sender
from eeexec.kv._tensors import align, extents_of

__all__ = ["Cache", "Handle", "Receiver", "Sender", "align", "extents_of", "gather_heads", "split_conv"]
