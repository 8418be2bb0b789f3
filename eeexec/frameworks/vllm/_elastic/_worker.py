"""Runs in each worker, by `collective_rpc`: vLLM's preparation, in a thread that can be abandoned.

A thread that waits for a dead joiner inside a library cannot be stopped, and may come back much later. vLLM keeps the
standby groups in module variables, so such a thread is fenced off from those.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from eeexec._threads import in_thread
from eeexec.elastic._member import reason_of
from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._elastic._stores import append_line, prepared_key
from eeexec.groups import connect_store

EXECUTE = "vllm.distributed.elastic_ep.elastic_execute"
STANDBY = "vllm.distributed.elastic_ep.standby_state"
FENCED = {
    STANDBY: ("_init_stateless_group", "_node_count"),  # Their results go into the variables.
    EXECUTE: ("get_standby_dp_group", "get_standby_ep_group", "get_standby_eplb_group", "get_standby_world_group"),
}


class _Preparation(threading.Thread):
    def __init__(self, executor: Any, request: Any, use_all2all: bool) -> None:
        super().__init__(name="eeplan-prepare", daemon=True)
        self.abandoned = False
        self._executor = executor
        self._request = request
        self._use_all2all = use_all2all

    def run(self) -> None:
        request = self._request
        rank = self._executor.worker.vllm_config.parallel_config.data_parallel_rank
        reason = ""
        try:
            self._executor._run_async("prepare_reconfiguration", request, self._use_all2all)
        except Exception as error:
            reason = reason_of(error)
            if not self.abandoned:
                need("vllm", "vllm.logger:init_logger")("vllm.eeplan").exception("Preparing a resize failed")
        if not self.abandoned:
            with suppress(RuntimeError):  # The store closes when the attempt is over.
                store = connect_store(request.new_data_parallel_master_ip, request.coord_store_port)
                append_line(store, prepared_key(rank), reason)


_latest: _Preparation | None = None
_never_exited = ExitStack()


def _fenced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        thread = threading.current_thread()
        if isinstance(thread, _Preparation) and thread.abandoned:
            raise ExecError("this resize is over")
        return result

    return call


def _set_up(vllm_config: Any) -> None:
    for module_name, names in FENCED.items():
        module = need("vllm", module_name)
        for name in names:
            setattr(module, name, _fenced(getattr(module, name)))
    # The current configuration is one variable for all threads. A late one must not put back None under another.
    _never_exited.enter_context(need("vllm", "vllm.config:set_current_vllm_config")(vllm_config))


def start_preparing(worker: Any, request: Any, use_all2all: bool) -> None:
    global _latest
    executor = worker.elastic_ep_executor
    if _latest is None:
        _set_up(worker.vllm_config)
    elif _latest.abandoned and executor._can_reuse_fused_moe_kernel():
        _disconnect_lost_joiners(_latest)
    _latest = _Preparation(executor, request, use_all2all)
    _latest.start()


def _disconnect_lost_joiners(abandoned: _Preparation) -> None:
    """These back ends have one buffer for all sizes, which would take an earlier joiner for the next."""
    if abandoned.is_alive():
        raise ExecError("an earlier attempt still waits in the all-to-all back end; ask again after its timeout")
    torch.accelerator.synchronize()
    need("vllm", f"{EXECUTE}:get_ep_all2all_manager")().commit_ep_size()  # The size that serves.


def abandon(worker: Any) -> None:
    """Leave the thread with the executor that it writes to, and free what it has built."""
    if _latest is None or _latest.abandoned:
        return
    _latest.abandoned = True
    stale = worker.elastic_ep_executor
    stale.worker.elastic_ep_executor = stale.worker._make_elastic_ep_executor()
    standby = need("vllm", f"{STANDBY}:pop_standby_groups")()
    groups = tuple(standby[name] for name in ("dp", "ep", "eplb", "world"))
    in_thread(functools.partial(stale._destroy_retired_groups, groups), "eeplan-abandon")
