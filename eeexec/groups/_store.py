"""Serving a store on one address, and connecting to it by a deadline."""

import socket
import time
from datetime import timedelta

import torch.distributed as dist

from eeexec.errors import PeerError
from eeplan._values import seconds, whole


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on `host` alone, by IPv4 or IPv6."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)


def serve_store(host: str = "127.0.0.1", port: int = 0, timeout: float = 60.0) -> dist.TCPStore:
    """Start a store that listens on `host` alone. Port 0 picks a free one: read `.port`."""
    timeout = seconds("timeout", timeout)
    port = whole("port", port, 0, 65_535)
    listener = listen(host, port)  # TCPStore binds every interface
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(host: str, port: int, timeout: float = 60.0) -> dist.TCPStore:
    """A client of the store at `host:port`. A waiting client blocks, so give each thread its own."""
    timeout = seconds("timeout", timeout)
    port = whole("port", port, 1, 65_535)
    try:
        _await_listener(host, port, timeout)
        return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    except (OSError, RuntimeError) as error:
        raise PeerError(f"no store answered at {host}:{port} within {timeout:g} s; start it first") from error


def _await_listener(host: str, port: int, timeout: float) -> None:
    """torch would wait twice as long, and a thread that comes back from it while Python exits aborts the process."""
    due = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), timeout).close()
        except OSError:
            if time.monotonic() > due:
                raise
            time.sleep(0.05)
        else:
            return
