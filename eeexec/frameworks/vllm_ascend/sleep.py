"""Replaces `vllm_ascend.device_allocator.sleep_mem_optimized`.

vllm-ascend's worker frees memory after `sleep()` and restores it before `wakeup(tags)`, so a plan's memory
actions are only recorded here. All its ACL graphs are one set, and all its HCCL groups one group: they must
be rebuilt in the order in which they were first made, which only vLLM's registry knows.
"""

import logging
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch

from eeexec.frameworks._interface import need, reading
from eeplan import sleep as plans
from eeplan._values import one_of
from eeplan.views import format_bytes

__all__ = ["AclGraphSleepWakeupManager", "HcclSleepWakeupManager", "SleepWakeupManager"]

_ASCEND = "vllm-ascend"
_ACL_GRAPH = "vllm_ascend.compilation.acl_graph"
_log = logging.getLogger(f"vllm.{__name__}")  # under vLLM's logger, which has the handlers


def set_current_vllm_config(config: Any) -> AbstractContextManager[None]:
    return need("vllm", "vllm.config:set_current_vllm_config")(config)  # type: ignore[no-any-return]


def _npu() -> Any:
    return need(_ASCEND, "torch:npu")


def _every_graph_params() -> list[Any]:
    names = ("_graph_params", "_draft_graph_params", "_draft_graph_prefill_params")
    return [need(_ASCEND, f"{_ACL_GRAPH}:{name}") for name in names]


class SleepWakeupManager:
    """Releases and restores ACL graphs and HCCL groups. `state` is the `eeplan.sleep.Worker` it plans from.

    `anchor` names a vLLM group, such as "tp", whose HCCL communicator outlives every sleep.
    """

    def __init__(
        self,
        vllm_config: Any,
        worker: Any,
        model_runner_getter: Callable[[], Any],
        *,
        anchor: str | None = None,
    ) -> None:
        self.acl_graph = AclGraphSleepWakeupManager(vllm_config, model_runner_getter)
        self.hccl = HcclSleepWakeupManager(vllm_config, worker, anchor=anchor)
        self.state = plans.Worker(groups=("hccl",), derived=("model_runner",))
        self._runner = model_runner_getter

    def sleep(self) -> None:
        with reading(_ASCEND):
            graphs = ("acl",) if self._runner().use_aclgraph else ()
        self.hccl._anchored()  # Refuses an unknown anchor before anything changes.
        free = _npu().mem_get_info()[0]
        self._apply(plans.plan_sleep(attrs.evolve(self.state, graphs=graphs)))
        _log.info("Graphs and HCCL groups gave back %s.", format_bytes(_npu().mem_get_info()[0] - free))

    def wakeup(self, tags: list[str] | None = None) -> None:
        self._apply(plans.plan_wake(self.state, tags=tags))

    def _apply(self, plan: plans.SleepPlan) -> None:
        calls: dict[type[plans.Action], Callable[[], object]] = {
            plans.Synchronize: self.hccl._drain,
            plans.DropGraphs: self.acl_graph.sleep,
            plans.DestroyGroup: self.hccl.sleep,
            plans.RestoreGroup: self.hccl.wakeup,
            plans.RebuildDerived: getattr(self._runner(), "post_kv_cache_wake_up", lambda: None),
            plans.CaptureGraphs: self.acl_graph.wakeup,
        }
        for index, action in enumerate(plan.actions):
            if call := calls.get(type(action)):
                self.state = plan.after_failure(index)
                call()
        self.state = plan.after


class AclGraphSleepWakeupManager:
    """The main, draft and draft-prefill graphs and their attention workspaces."""

    def __init__(self, vllm_config: Any, model_runner_getter: Callable[[], Any]) -> None:
        self.vllm_config, self._runner = vllm_config, model_runner_getter

    @staticmethod
    @reading(_ASCEND)
    def clear_attention_workspaces(params: Any) -> None:
        if params is not None:
            params.workspaces.update(dict.fromkeys(params.workspaces))

    @classmethod
    def clear_all_attention_workspaces(cls) -> None:
        for params in _every_graph_params():
            cls.clear_attention_workspaces(params)

    @staticmethod
    def reset_graph_params(params: Any) -> None:
        """Empty the lists that capture filled, keeping the bucket sizes that they are stored under."""
        for table in () if params is None else vars(params).values():
            if isinstance(table, MutableMapping):
                table.update({bucket: [] for bucket in table if isinstance(table[bucket], list)})

    @classmethod
    @reading(_ASCEND)
    def reset_all_graph_params(cls) -> None:
        for params in _every_graph_params():
            cls.reset_graph_params(params)
        for wrapper in tuple(need(_ASCEND, f"{_ACL_GRAPH}:_acl_graph_wrappers")):
            wrapper.first_run_finished = False
            wrapper.concrete_aclgraph_entries.clear()

    @staticmethod
    def reset_model_runner_graph_manager(model_runner: Any) -> None:
        full_graphs: Any = getattr(model_runner, "cudagraph_manager", None)  # only the second model runner's
        getattr(full_graphs, "graphs", {}).clear()
        if getattr(full_graphs, "_graphs_captured", False):
            full_graphs._graphs_captured = False

    def sleep(self) -> None:
        self.clear_all_attention_workspaces()
        self.reset_all_graph_params()
        self.reset_model_runner_graph_manager(self._runner())

    def wakeup(self, tags: list[str] | None = None) -> None:
        """Called alone, it takes the weights to be back. If capturing fails, no graph is left."""
        without_cache = plans.plan_sleep(plans.Worker(), tags=("kv_cache",)).after
        if plans.plan_wake(without_cache, tags=tags).after.can_run:
            try:
                with set_current_vllm_config(self.vllm_config):
                    self._runner().capture_model()
            except Exception:
                self.sleep()
                raise


class HcclSleepWakeupManager:
    """Pending pipeline sends, HCCL groups and the MoE dispatchers that name their communicators."""

    def __init__(self, vllm_config: Any, worker: Any, *, anchor: str | None = None) -> None:
        self.vllm_config, self.worker, self._anchor = vllm_config, worker, anchor

    @staticmethod
    def iter_alive_group_coordinators() -> Iterator[Any]:
        groups = [ref() for ref in tuple(need("vllm", "vllm.distributed.parallel_state:_groups").values())]
        return iter({id(group): group for group in groups if group is not None}.values())

    @classmethod
    @reading(_ASCEND)
    def destroy_hccl(cls, *, keep: Any = None) -> int:
        return sum(group.destroy_hccl() for group in cls.iter_alive_group_coordinators() if group is not keep)

    @classmethod
    @reading(_ASCEND)
    def restore_hccl(cls) -> int:
        return sum(group.restore_hccl() for group in cls.iter_alive_group_coordinators())

    @staticmethod
    def refresh_moe_hccl_groups() -> None:
        for method in need(_ASCEND, "vllm_ascend.ops.fused_moe.moe_comm_method:_MoECommMethods").values():
            if refresh := getattr(getattr(method, "token_dispatcher", None), "refresh_hccl_group", None):
                refresh()

    def sleep(self) -> None:
        if self._drain():
            _log.info("%d HCCL groups are destroyed.", self.destroy_hccl(keep=self._anchored()))

    def wakeup(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            _log.info("%d HCCL groups are restored.", self.restore_hccl())
            self.refresh_moe_hccl_groups()

    def _drain(self) -> bool:
        """Finish sends and synchronise. False if there are no groups at all."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        sends = getattr(self.worker, "_pp_send_work", [])
        while sends:
            sends.pop(0).wait()
        _npu().synchronize()
        return True

    @reading(_ASCEND)
    def _anchored(self) -> Any:
        if self._anchor is None:
            return None
        by_name = {group.group_name: group for group in self.iter_alive_group_coordinators()}
        return by_name[one_of("anchor", self._anchor, by_name)]
