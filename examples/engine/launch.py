"""Where engines run: local processes, or Ray actors."""

import fcntl
import multiprocessing
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from eeexec.errors import ExecError

ROOT = str(Path(__file__).resolve().parent.parent.parent)
Kill = Callable[[], None]
_SIOCGIFFLAGS = 0x8913
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")  # An interface's name and its flags.


class Processes:
    def start(self, function: Callable[..., None], *args: object) -> Kill:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["examples.engine.engine"])  # torch is imported once, not once an engine
        process = context.Process(target=function, args=args, daemon=True)
        process.start()
        return process.kill

    def close(self) -> None:
        pass


def isolated() -> bool:
    """Whether loopback is this process's only network."""
    return [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]


def _is_up(interface: str) -> bool:
    """Some kernels put tunnel devices in every new namespace, and leave them down."""
    if sys.platform != "linux":
        return True
    with socket.socket() as control:
        _, flags = _IFREQ.unpack(fcntl.ioctl(control, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0)))
    return bool(flags & _IFF_UP)


def run_isolated(arguments: list[str]) -> int:
    """Run Python with `arguments` in a new network namespace that has loopback alone. Returns its exit status."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise ExecError("Ray runs in a network namespace, which needs Linux with unshare and ip; install both")
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    return subprocess.call([*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *arguments])


class _Actor:
    def run(self, function: Callable[..., None], *args: object) -> None:
        function(*args)


class RayActors:
    """A private Ray on this host.

    Left alone, Ray asks cloud metadata addresses about its host and listens on the outward address. So it gets
    a home folder that says there is no cloud, and it starts only where there is no network to reach.
    """

    def __init__(self) -> None:
        if not isolated():
            raise ExecError("Ray may start only where loopback is the only network; use run_isolated")
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=self._home.name,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            PYTHONPATH=os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")])),
        )
        import ray  # It reads those variables on import.

        self._ray = ray
        ray.init("local", include_dashboard=False, num_cpus=1, object_store_memory=100 << 20, _temp_dir=self._home.name)

    def start(self, function: Callable[..., None], *args: object) -> Kill:
        actor = self._ray.remote(num_cpus=0)(_Actor).remote()
        actor.run.remote(function, *args)
        return lambda: self._ray.kill(actor)

    def close(self) -> None:
        self._ray.shutdown()
        self._home.cleanup()
