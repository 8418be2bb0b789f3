"""The exchange of DP sync rows."""

import operator
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from eeexec.devices._work import finish
from eeexec.errors import PeerError
from eeexec.groups import Group
from eeplan import PlanError
from eeplan._values import brief, instance, seconds
from eeplan.step import Decision, SyncConfig, decide
from eeplan.step._row import checked_row

# torch 2.13 gave this collective a public name.
_ALL_GATHER = "all_gather_single" if hasattr(dist.ProcessGroup, "all_gather_single") else "_allgather_base"


class DPSync:
    """Exchanges rows as `config.carrier` says, through buffers that it reuses. One thread uses it at a time.

    `timeout` bounds each collective, in seconds; None leaves that to the group's own timeout.
    """

    def __init__(self, config: SyncConfig, *, timeout: float | None = 60.0) -> None:
        self.config = instance("config", config, SyncConfig)
        self._timeout = None if timeout is None else seconds("timeout", timeout)
        self._wait_arguments = () if self._timeout is None else (timedelta(seconds=self._timeout),)
        self._options: dict[str, Any] = {
            "all_gather": c10d.AllgatherOptions(),
            "all_reduce": dist.AllreduceOptions(),
            "gather": dist.GatherOptions(),
            "broadcast": dist.BroadcastOptions(),
        }
        if self._timeout is not None:
            for options in self._options.values():
                options.timeout = timedelta(seconds=self._timeout)
        self._options["gather"].rootRank = 0
        self._options["broadcast"].rootRank = 0
        self._viewed: tuple[torch.Tensor | None, int, Any] = (None, 0, None)
        self._allocate()

    def _allocate(self) -> None:
        """One tensor holds all rows, then the live flags, then this rank's row; a device has a host twin."""
        if self.config.carrier is None:
            return
        ranks = self.config.ranks
        width = self.config.width
        device = self.config.carrier.device
        sizes = [ranks * width, ranks, width]
        with torch.inference_mode(False):
            try:
                self._host_cells = torch.zeros(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=device != "cpu")
                self._device_cells = self._host_cells.to(device)
            except (RuntimeError, AssertionError) as error:
                raise PlanError(
                    f"device={device!r} cannot hold the rows here", "use one that this torch has", field="device"
                ) from error
            self._rows, self._live, self._row = torch.split(self._device_cells, sizes)
            self._each_row = list(self._rows.view(ranks, width))
            rows, live, row = torch.split(self._host_cells, sizes)
        self._host_rows = rows.numpy().reshape(ranks, width)
        self._host_live = live.numpy()
        self._host_row = row.numpy()
        self._absent_rows = np.tile(self.config._absent_row, (ranks, 1))

    def exchange(self, group: Group | dist.ProcessGroup | None, row: Sequence[int], *, live: Any = None) -> Decision:
        """Send `row` and decide from everyone's. `group` is unused where the sync is skipped.

        `live` is a flag for each rank, as a sequence or a tensor; a tensor is read after the collective,
        which may update it. After a `PeerError`, destroy the group: that also frees the other ranks.
        """
        config = self.config
        row = checked_row(config, row)
        if config.carrier is None:
            return decide(config, (row,))
        peers = group.process_group if isinstance(group, Group) else instance("group", group, dist.ProcessGroup)
        collective = config._collective_in(peers.size(), has_live_flags=live is not None)
        flags_on_device = False
        if isinstance(live, torch.Tensor):
            flags_on_device = not live.is_cpu
            live = live if flags_on_device else self._view_of(live)
        if live is not None and operator.length_hint(live) != config.ranks:
            raise PlanError(
                f"live={brief(live)} is not a flag for each rank", f"pass {config.ranks} of them", field="live"
            )

        on_device = self._device_cells is not self._host_cells
        self._write(row, peers, collective)
        if on_device:
            self._device_cells.copy_(self._host_cells, non_blocking=True)
        failure = None
        try:
            self._collect(peers, collective, self._device_timeout(group) if on_device else None)
        except RuntimeError as error:
            failure = str(error)
        if on_device and isinstance(group, Group) and not group.alive:
            failure = "its group was destroyed meanwhile"  # An aborted collective raises nothing, and leaves garbage.
        if failure is not None:
            del peers, group  # a traceback must not keep the group's sockets open
            self._allocate()  # a late write from the failed collective must not land in the next one
            raise PeerError(f"the DP sync failed: a rank died or missed the deadline ({failure})")
        if flags_on_device:
            self._live.copy_(live)
            live = self._host_live
        if on_device:
            self._host_cells.copy_(self._device_cells)
        return decide(config, self._host_rows, live=live)

    def _write(self, row: Sequence[int], peers: dist.ProcessGroup, collective: str) -> None:
        if collective == "all_reduce":
            self._host_rows.fill(0)
            if (rank := peers.rank()) < self.config.ranks:  # a rank that is still joining has no row
                self._host_rows[rank] = row
        else:
            self._host_rows[:] = self._absent_rows  # a group that outlives a rank leaves its row unwritten
            self._host_row[:] = row

    def _view_of(self, flags: torch.Tensor) -> Any:
        """A CPU tensor as an array that still shows its updates. Callers pass the same tensor on every step."""
        tensor, address, view = self._viewed
        if flags is not tensor or flags.data_ptr() != address:
            view = flags.numpy()
            self._viewed = (flags, flags.data_ptr(), view)
        return view

    def _device_timeout(self, group: Group | dist.ProcessGroup | None) -> float | None:
        """A `Group` has no watchdog to keep its timeout. torch's own groups have."""
        return group.timeout if self._timeout is None and isinstance(group, Group) else self._timeout

    def _collect(self, peers: Any, collective: str, device_timeout: float | None) -> None:
        options = self._options
        if collective == "all_gather":
            work = getattr(peers, _ALL_GATHER)(self._rows, self._row, options["all_gather"])
        elif collective == "gather_broadcast":
            work = peers.gather([self._each_row] if peers.rank() == 0 else [], [self._row], options["gather"])
            self._finish(work, device_timeout)
            work = peers.broadcast([self._rows], options["broadcast"])
        else:
            work = peers.allreduce([self._rows], options["all_reduce"])
        self._finish(work, device_timeout)

    def _finish(self, work: Any, device_timeout: float | None) -> None:
        if device_timeout is None:
            work.wait(*self._wait_arguments)
        else:
            finish(work, self._device_cells.device, time.monotonic() + device_timeout)
