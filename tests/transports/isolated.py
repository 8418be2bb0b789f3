"""`local.run`, with each transport held to loopback.

Mooncake listens on every interface whatever it is told, so its processes run in a network namespace that has
only loopback. gloo and UCX obey their environment.
"""

import fcntl
import functools
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ENVIRONMENT = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "MC_FORCE_TCP": "1", "MC_LOG_LEVEL": "ERROR"}
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
MODULES = {"mooncake": "mooncake.engine", "nixl": "nixl"}


def _succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True, timeout=120).returncode == 0
    except OSError:
        return False


@functools.cache
def obstacle(transport):
    """Why `transport` cannot run here, or None."""
    if transport in MODULES and not _succeeds(sys.executable, "-c", f"import {MODULES[transport]}"):
        return f"{MODULES[transport]} cannot be imported; run .ci/engines"
    if transport == "mooncake" and not _succeeds(*UNSHARE, "true"):
        return "Mooncake listens on every interface, and no network namespace can be made here"
    return None


def _with_environment(me, function, *args):
    os.environ.update(ENVIRONMENT)
    return function(me, *args)


def run(transport, function, size, *args, timeout=120, **options):
    """Like `local.run`. `function` must be importable by name, from the checkout's root."""
    call = (_with_environment, size, function, *args), {"timeout": timeout, **options}
    if transport != "mooncake":
        from eeexec import local

        return local.run(*call[0], **call[1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "call")
        path.write_bytes(pickle.dumps(call))
        command = [*UNSHARE, sys.executable, "-m", __name__, path]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as child:
            try:
                child.wait(timeout + 60)
            except BaseException:
                os.killpg(child.pid, signal.SIGKILL)
                raise
        if child.returncode:
            raise RuntimeError(f"{function.__name__} failed in its network namespace; see its stderr")
        return pickle.loads(path.read_bytes())


def _inside(path):
    from eeexec import local

    if [name for _, name in socket.if_nameindex() if _is_up(name)]:
        sys.exit("this is not a new network namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    args, options = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(local.run(*args, **options)))


def _is_up(name):
    with socket.socket() as control:
        return fcntl.ioctl(control, 0x8913, struct.pack("16s24x", name.encode()))[16] & 1  # SIOCGIFFLAGS


if __name__ == "__main__":
    _inside(Path(sys.argv[1]))
