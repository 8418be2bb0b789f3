"""`local.run`, with each transport held to loopback.

Mooncake listens on every interface whatever it is told, so it runs only in a network namespace that has nothing
but loopback. gloo and UCX obey their environment, and run without one where none can be made. One launcher
process serves all calls, so that torch is imported once.
"""

import atexit
import fcntl
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

ENVIRONMENT = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "MC_FORCE_TCP": "1", "MC_LOG_LEVEL": "ERROR"}
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
MODULES = {"mooncake": "mooncake.engine", "nixl": "nixl"}


@functools.cache
def _has_namespaces():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=120).returncode == 0
    except OSError:
        return False


def _imports(me, module):
    try:
        return bool(__import__(module))
    except ImportError:
        return False


@functools.cache
def obstacle(transport):
    """Why `transport` cannot run here, or None."""
    if transport == "mooncake" and not _has_namespaces():
        return "Mooncake listens on every interface, and no network namespace can be made here"
    if transport in MODULES and run(transport, _imports, 1, MODULES[transport]) != [True]:
        return f"{MODULES[transport]} cannot be imported; run .ci/engines"
    return None


@functools.cache
def _launcher():
    ours, theirs = multiprocessing.Pipe()
    command = [*(UNSHARE if _has_namespaces() else []), sys.executable, "-m", __name__, str(theirs.fileno())]
    child = subprocess.Popen(
        [*command, str(int(_has_namespaces()))],
        cwd=Path(__file__).parents[2],
        env=os.environ | ENVIRONMENT,
        pass_fds=[theirs.fileno()],
        process_group=0,
    )
    theirs.close()
    atexit.register(_end, child)
    return child, ours


def _end(child):
    if child.returncode is None:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def run(transport, function, size, *args, timeout=120, **options):
    """Like `local.run`. `function` must be importable by name, from the checkout's root."""
    if transport == "mooncake" and not _has_namespaces():
        raise RuntimeError(obstacle(transport))
    child, pipe = _launcher()
    try:
        pipe.send(((function, size, *args), {"timeout": timeout, **options}))
        if not pipe.poll(timeout + 120):
            raise TimeoutError("the launcher does not answer")
        error, results = pipe.recv()
    except BaseException:
        _end(child)
        _launcher.cache_clear()
        raise
    if error:
        raise error
    return results


def crowd_ports(count):
    """Give this process's Mooncake engines only `count` ports, which are free again as soon as they close."""
    if [name for _, name in socket.if_nameindex() if _interface(0x8913, name) & 1] != ["lo"]:
        raise RuntimeError("this is not a network namespace of our own")
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    Path("/proc/sys/net/ipv4/tcp_fin_timeout").write_text("1")
    os.environ.update(MC_MIN_RPC_PORT="18000", MC_MAX_RPC_PORT=str(18000 + count - 1))


def _interface(request, name, flags=0):
    with socket.socket() as control:
        return fcntl.ioctl(control, request, struct.pack("16sH22x", name.encode(), flags))[16]


def _serve(pipe, in_namespace):
    if in_namespace:
        if any(_interface(0x8913, name) & 1 for _, name in socket.if_nameindex()):  # SIOCGIFFLAGS, IFF_UP
            sys.exit("this is not a new network namespace")
        _interface(0x8914, "lo", 1)  # SIOCSIFFLAGS
    multiprocessing.set_forkserver_preload(["eeexec.local", "eeexec.kv", "pytest"])
    multiprocessing.forkserver.ensure_running()
    from eeexec import PeerError, local

    while True:
        try:
            args, options = pipe.recv()
            pipe.send((None, local.run(*args, **options)))
        except PeerError as error:
            pipe.send((error, None))
        except EOFError:
            return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2] == "1")
