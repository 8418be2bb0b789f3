"""The tasks of one resize on an engine core that is part of the deployment."""

import copy
import threading
import time
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from eeexec._threads import in_thread
from eeexec.elastic._attempt import meet
from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._elastic import _config, _worker
from eeexec.frameworks.vllm._elastic._stores import lines, prepared_key
from eeexec.groups import connect_store
from eeplan import elastic
from eeplan.elastic import Role

_THREAD = "eeplan-elastic"
_POLL_SECONDS = 0.02


def execute(core: Any, method: str, *args: object) -> list[Any]:
    """Call a method of vLLM's `ElasticEPScalingExecutor` in every worker."""
    return list(core.model_executor.collective_rpc("elastic_ep_execute", args=(method, *args)))


def _destroy(dp_group: Any) -> None:
    need("vllm", "vllm.distributed:stateless_destroy_torch_distributed_process_group")(dp_group)


class CoreAttempt:
    """Has one method for each `protocol.Task`, under the task's name. A joiner prepares in `Joining` instead."""

    def __init__(self, core: Any, resize: elastic.Resize, member: int) -> None:
        self._core = core
        self._world = resize.after
        self._role = resize.role(member)
        self._config = copy.deepcopy(core.vllm_config.parallel_config)
        _config.adopt(self._config, resize.after)
        self._over = threading.Event()
        self._connecting: Future[None] | None = None
        self._spare: tuple[Any, Any] | None = None  # The standby dp group and its store, then the retired ones.
        self._workers_prepare = False

    # While it serves. A leaver has no part in the new groups.

    def connect(self) -> Future[None] | None:
        if self._role is Role.REMOVING:
            return None
        self._connecting = in_thread(self._connect, _THREAD)
        return self._connecting

    def _connect(self) -> None:
        """vLLM's own wait for a joiner could not be given up."""
        meet(self._store(), self._world.epoch, self._world.size, self._over.is_set)
        self._spare = self._config.stateless_init_dp_group(return_store=True)

    def warm_group(self) -> None:
        """The workers do that in `move`."""

    def move(self) -> Future[None] | None:
        """The workers build their standby groups, and send the dense weights to the joiners."""
        if self._role is Role.REMOVING:
            return None
        request = _config.reconfigure_request(self._config, self._world)
        self._workers_prepare = True
        self._core.model_executor.collective_rpc(_worker.start_preparing, args=(request, self._config.use_all2all))
        return in_thread(self._await_workers, _THREAD)

    def _await_workers(self) -> None:
        store = self._store()
        while not self._over.wait(_POLL_SECONDS):
            reasons = lines(store, prepared_key(self._config.data_parallel_rank))
            if any(reasons):
                raise ExecError(next(filter(None, reasons)))
            if len(reasons) == self._world.tp:
                return

    def min_kv_memory(self) -> Future[None]:
        dp_group, _ = self._standby()
        memory = self._core.available_gpu_memory_for_kv_cache
        return in_thread(lambda: self._config.sync_kv_cache_memory_size(dp_group, memory), _THREAD)

    # The pause.

    def finish_move(self) -> None:
        """The workers move the experts, take up their new groups and capture their graphs."""
        self._workers_prepare = False
        self._finish_batches()
        keeps_graphs = all(execute(self._core, "_can_reuse_fused_moe_kernel"))
        if not keeps_graphs:
            self._preempt_requests()
        if self._role in (Role.EXISTING, Role.NEW):
            execute(self._core, "commit_scale_up", self._role is Role.EXISTING)
        else:
            execute(self._core, "commit_scale_down", self._world.size, self._role is Role.REMOVING)

    def _finish_batches(self) -> None:
        """Take the output of what asynchronous scheduling has in flight, and schedule nothing."""
        core = self._core
        core.scheduler.should_schedule = lambda: False
        try:
            while core.batch_queue:
                core._process_engine_step()
        finally:
            del core.scheduler.should_schedule

    def _preempt_requests(self) -> None:
        """Capturing empties the workers' tables of requests. A preempted request is sent to them again."""
        scheduler = self._core.scheduler
        while scheduler.running:  # The last first, so that they resume in their order.
            scheduler._preempt_request(scheduler.running.pop(), time.monotonic(), drop_stale_output=True)

    def switch(self) -> None:
        core = self._core
        if self._role is Role.NEW:
            return  # It has started in the new world.
        retired = core.dp_group, core.dp_store
        core.dp_group, core.dp_store = self._standby()
        self._spare = retired
        core.dp_size = self._world.size
        _config.adopt(core.vllm_config.parallel_config, self._world)

    def max_counters(self) -> None:
        core = self._core
        counters = torch.tensor([int(core.engines_running), core.current_wave, core.step_counter], device="cpu")
        dist.all_reduce(counters, dist.ReduceOp.MAX, core.dp_group)
        running, core.current_wave, core.step_counter = counters.tolist()
        core.engines_running = bool(running)

    def capture(self) -> None:
        """The workers have done that in `finish_move`, unless they could keep their graphs."""

    def release(self) -> None:
        self._over.set()
        if self._workers_prepare:
            self._core.model_executor.collective_rpc(_worker.abandon)
        if self._connecting:
            self._connecting.add_done_callback(lambda _: in_thread(self._free_spare, _THREAD))

    def _free_spare(self) -> None:
        if self._spare:
            dp_group, _ = self._spare
            self._spare = None
            _destroy(dp_group)

    def _standby(self) -> tuple[Any, Any]:
        if self._spare is None:
            raise ExecError("there is no standby group")
        return self._spare

    def _store(self) -> dist.Store:
        return connect_store(*_config.store_address(self._world))
