"""Which transports' libraries this host can load."""

from collections.abc import Sequence

from eeexec.errors import ExecError
from eeexec.transports._protocol import library

_LIBRARIES = {"torch": "torch.distributed", "mooncake": "mooncake.engine", "nixl": "nixl"}


def first_installed(transports: Sequence[str]) -> str:
    """The last is not tried: using it says how to install it."""
    for transport in transports[:-1]:
        try:
            library(_LIBRARIES[transport], install="")
        except ExecError:
            continue
        return transport
    return transports[-1]
