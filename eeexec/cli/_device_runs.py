"""Runs the checks of `eeplan doctor --device`, each in new processes, which may hang, crash or be killed.

Alone, one launcher starts all ranks. Under torchrun, each of its workers is a launcher that starts its own rank as a
child, since torchrun would end them all when one is killed.
"""

import importlib.metadata
import importlib.util
import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from eeexec import devices, local
from eeexec.cli import _device_checks as checks
from eeexec.cli import _torchrun
from eeexec.cli._device_checks import CheckRank
from eeexec.cli._findings import Diagnosis
from eeexec.cli._output import libraries_on_stderr
from eeexec.errors import ExecError, PeerError
from eeexec.groups import serve_store
from eeplan import PlanError

_MOST_LOCAL_RANKS = 4
_WATCHDOG_SECONDS = 70.0  # torch's watchdog would end a survivor a minute after the error.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_PACKAGES = ("eeplan", "torch", "torch-npu", "nvidia-nccl", "mooncake-transfer-engine", "nixl")
_SETTINGS = ("NCCL_", "TORCH_NCCL_", "HCCL_", "TORCH_HCCL_", "P2P_HCCL_", "ASCEND_RT_", "CUDA_VISIBLE_", "UCX_", "MC_")


class Check(NamedTuple):
    run: Callable[[CheckRank], str]
    devices: int = 2  # the fewest that it can work with
    ranks: int = 2  # the fewest; on one device they share it
    library: str = "torch"


CHECKS = {
    "pack": Check(checks.pack, devices=1, ranks=1),
    "torch": Check(partial(checks.transfer, "torch")),
    "mooncake": Check(partial(checks.transfer, "mooncake"), devices=1, library="mooncake"),
    "nixl": Check(partial(checks.transfer, "nixl"), devices=1, library="nixl"),
    "step": Check(checks.sync),
    "sleep": Check(checks.sleep, devices=1, ranks=1),
    "resize": Check(checks.resize),
    "killed-peer": Check(checks.killed_peer),
}


def versions() -> Iterator[Diagnosis]:
    """What a report of a bug must say besides."""
    installed = {
        f"{package.name} {package.version}".replace("_", "-") for package in importlib.metadata.distributions()
    }
    ours = sorted(name for name in installed if name.startswith(_PACKAGES))
    yield Diagnosis("ok", "versions", ", ".join([f"Python {platform.python_version()}", platform.platform(), *ours]))
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    yield Diagnosis("ok", "settings", " ".join(settings) or "none for NCCL, HCCL, UCX or Mooncake")


def _device_count(kind: str) -> int:
    if kind == "cpu":
        return 2
    try:
        devices.get(f"{kind}:0")
    except (PlanError, ExecError) as error:
        raise PlanError(
            f"--device {kind}, but torch finds no such device", "use --device cpu", field="--device"
        ) from error
    return int(torch.get_device_module(kind).device_count())


def _run_rank(process: local.Rank, check: Check, ranks: Sequence[CheckRank], interfaces: dict[str, str] | None) -> str:
    """In the child. `local.run` holds it to loopback, which ranks on several machines must undo."""
    if interfaces is None:
        os.environ.setdefault("UCX_NET_DEVICES", local.LOOPBACK)
        os.environ.setdefault("HCCL_SOCKET_IFNAME", local.LOOPBACK)
    else:
        for name in _INTERFACES:
            del os.environ[name]
        os.environ.update(interfaces)
    me = ranks[process.rank]
    devices.get(me.device)  # This imports torch_npu, without which torch knows no "npu".
    torch.get_device_module(torch.device(me.device)).set_device(me.device)
    return check.run(me)


class Launcher:
    def __init__(self, kind: str, timeout: float) -> None:
        self._kind = kind
        self._timeout = timeout
        self._local_devices = _device_count(kind)
        self._launchers: dist.Store | None = None
        self._rank = 0
        self._devices = min(self._local_devices, _MOST_LOCAL_RANKS)
        self._host = "127.0.0.1"
        if _torchrun.is_launcher():
            patience = timedelta(seconds=2 * timeout + _WATCHDOG_SECONDS)
            store, self._rank, self._devices = next(dist.rendezvous("env://", timeout=patience))
            self._launchers = dist.PrefixStore("eeplan/doctor", store)
            self._host = _torchrun.host()
            if kind != "cpu" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > self._local_devices:
                cause = f"torchrun started more ranks here than the {self._local_devices} {kind} devices"
                raise PlanError(cause, "lower --nproc-per-node", field="--device")

    @property
    def speaks(self) -> bool:
        """Under torchrun, one launcher prints for all."""
        return self._rank == 0

    def run(self, names: Sequence[str]) -> Iterator[Diagnosis]:
        for name in names:
            subject = f"{self._kind} {name}"
            obstacles = list(filter(None, self._share(f"{name}/obstacle", self._obstacle(CHECKS[name]))))
            if obstacles:
                yield Diagnosis("absent", subject, f"not run: {obstacles[0]}")
                continue
            failure, found = self._run(name)
            if failures := list(filter(None, self._share(f"{name}/failure", failure))):
                cure = f"run it alone with --only {name}, and report it with what the libraries print"
                yield Diagnosis("error", subject, "; ".join(failures[:3]), cure)
            else:
                yield Diagnosis("ok", subject, found)

    def _obstacle(self, check: Check) -> str:
        if importlib.util.find_spec(check.library) is None:
            return f"{check.library} is not installed"
        if check.library == "nixl" and self._kind == "npu":
            return "NIXL cannot reach an NPU"
        if self._devices < check.devices:
            return f"it needs {check.devices} devices"
        return ""

    def _share(self, key: str, value: str) -> list[str]:
        """Every launcher's value."""
        if self._launchers is None:
            return [value]
        try:
            self._launchers.set(f"{key}/{self._rank}", value)
            return [self._launchers.get(f"{key}/{rank}").decode() for rank in range(self._devices)]
        except RuntimeError as error:
            raise PeerError(f"one of torchrun's ranks stopped answering: {error}") from error

    def _own_ranks(self, check: Check, store_address: tuple[str, int]) -> list[CheckRank]:
        """The ranks that this launcher starts."""
        size = max(self._devices, check.ranks)
        is_the_only_launcher = self._launchers is None or self._devices == 1
        numbers = range(size) if is_the_only_launcher else [self._rank]
        has_watchdog = self._kind == "cuda" and check.run is checks.killed_peer
        return [
            CheckRank(
                rank=rank,
                size=size,
                device=self._device_of(rank),
                host=self._host,
                store_address=store_address,
                timeout=self._timeout / 2,  # so that a rank says what it waited for, before it is ended
                blocks=16 if self._kind == "cpu" else 128,
                linger=_WATCHDOG_SECONDS if has_watchdog else 0.0,
            )
            for rank in numbers
        ]

    def _device_of(self, rank: int) -> str:
        if self._kind == "cpu":
            return "cpu"
        index = rank % self._local_devices if self._launchers is None else int(os.environ.get("LOCAL_RANK", 0))
        return f"{self._kind}:{index}"

    def _run(self, name: str) -> tuple[str, str]:
        """Why this launcher's ranks failed, or else what its first one found."""
        check = CHECKS[name]
        store = serve_store(self._host) if self.speaks else None
        first_address, *_ = self._share(f"{name}/store", json.dumps([self._host, store and store.port]))
        host, port = json.loads(first_address)
        ranks = self._own_ranks(check, (host, port))
        doomed = [n for n, me in enumerate(ranks) if check.run is checks.killed_peer and me.rank == me.size - 1]
        interfaces = None
        if self._launchers is not None:
            interfaces = {name: os.environ[name] for name in _INTERFACES if name in os.environ}
        failure = ""
        found = ""
        try:
            timeout = self._timeout + ranks[0].linger
            with libraries_on_stderr():
                results = local.run(_run_rank, len(ranks), check, ranks, interfaces, timeout=timeout, may_die=doomed)
            found = results[0] or ""
        except PeerError as error:
            failure = " ".join(str(error).split())[:500]
            if self._launchers is not None:
                failure = f"on torchrun's rank {self._rank}, local {failure}"
        self._share(f"{name}/ended", "")  # The store must outlast every rank.
        return failure, found
