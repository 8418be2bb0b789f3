"""What a command that torchrun has started can tell from its environment."""

import os
import socket


def is_launcher() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


def host() -> str:
    """This machine's address that faces the master."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # It sends nothing.
        probe.connect((os.environ["MASTER_ADDR"], 1))
        return str(probe.getsockname()[0])
