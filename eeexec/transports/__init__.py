"""torch.distributed, Mooncake and NIXL behind one small protocol, for `eeexec.kv`.

A `Transport` owns one instance of its library, with the given memory registered until it is closed. Two
transports swap cards, which are text, and each makes a `Link` from the pair. A link copies descriptors and
blocks until they have landed. It knows nothing of requests, caches or order.
"""

from eeexec.transports._mooncake import Mooncake
from eeexec.transports._nixl import Nixl
from eeexec.transports._protocol import Link, Setup, Transport
from eeexec.transports._torch import Torch

TRANSPORTS: dict[str, type[Transport]] = {"torch": Torch, "mooncake": Mooncake, "nixl": Nixl}

__all__ = ["TRANSPORTS", "Link", "Setup", "Transport"]
