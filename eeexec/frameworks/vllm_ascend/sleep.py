"""Replaces `vllm_ascend.device_allocator.sleep_mem_optimized`.

vllm-ascend's worker frees memory after `sleep()` and restores it before `wakeup(tags)`, so a plan's memory
actions are only recorded here. All its ACL graphs are one set, and all its HCCL groups one group: they must
be rebuilt in the order in which they were first made, which only vLLM's registry knows.

The classes have the methods of every tested version. Two things differ between versions: where graphs are kept
(`_keeps_graph_params`), and whether a sleep has a temporary anchor (`anchor_name`).
"""

import logging
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch

from eeexec.frameworks._interface import InterfaceError, need, reading
from eeexec.frameworks.vllm_ascend._anchor import TemporaryAnchor, anchor_name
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


def _keeps_graph_params() -> bool:
    """0.23 keeps what capture fills in module globals. Later, each graph manager keeps its own."""
    return hasattr(need(_ASCEND, _ACL_GRAPH), "_graph_params")


def _moe_comm_methods() -> list[Any]:
    return list(need(_ASCEND, "vllm_ascend.ops.fused_moe.moe_comm_method:_MoECommMethods").values())


def _every_graph_params() -> list[Any]:
    names = ("_graph_params", "_draft_graph_params", "_draft_graph_prefill_params")
    return [need(_ASCEND, f"{_ACL_GRAPH}:{name}") for name in names]


def _insist_on_next_wake(worker: Any) -> None:
    """Have the worker call its manager in its next `wake_up`.

    0.35's worker stops doing so once the KV cache is back. If the weights come later, nobody would capture graphs.
    """
    if not hasattr(worker, "_extra_cleanup_pending"):
        return
    wake_up = worker.wake_up

    def wake_up_with_manager(tags: list[str] | None = None) -> None:
        worker.wake_up = wake_up
        worker._extra_cleanup_pending = True
        wake_up(tags)
        worker._extra_cleanup_pending = False  # If memory is still missing, the manager has insisted again.

    worker.wake_up = wake_up_with_manager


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
        free_before, _ = _npu().mem_get_info()
        self._apply(plans.plan_sleep(attrs.evolve(self.state, graphs=graphs)))
        free_after, _ = _npu().mem_get_info()
        _log.info("Graphs and HCCL groups gave back %s.", format_bytes(free_after - free_before))

    def wakeup(self, tags: list[str] | None = None) -> None:
        self._apply(plans.plan_wake(self.state, tags=tags))
        if self.state.can_run:
            self.hccl.release_lifecycle_anchor()
        else:
            _insist_on_next_wake(self.hccl.worker)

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
        self.vllm_config = vllm_config
        self._runner = model_runner_getter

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
        if params is None:
            return
        for table in vars(params).values():
            if isinstance(table, MutableMapping):
                table.update({bucket: [] for bucket in table if isinstance(table[bucket], list)})

    @classmethod
    @reading(_ASCEND)
    def reset_all_graph_params(cls) -> None:
        for params in _every_graph_params():
            cls.reset_graph_params(params)
        cls.reset_graph()

    @classmethod
    @reading(_ASCEND)
    def reset_graph(cls) -> None:
        """Forget the piecewise graphs."""
        for wrapper in tuple(need(_ASCEND, f"{_ACL_GRAPH}:_acl_graph_wrappers")):
            wrapper.first_run_finished = False
            wrapper.concrete_aclgraph_entries.clear()

    @staticmethod
    def reset_model_runner_graph_manager(model_runner: Any) -> None:
        full_graphs: Any = getattr(model_runner, "cudagraph_manager", None)  # only the second model runner's
        getattr(full_graphs, "graphs", {}).clear()
        if getattr(full_graphs, "_graphs_captured", False):
            full_graphs._graphs_captured = False

    @staticmethod
    @reading(_ASCEND)
    def reset_graph_manager(model_runner: Any) -> None:
        """Release the full graphs of the model and of its drafter."""
        manager_class = need("vllm", "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager")
        if model_runner.cudagraph_manager is not None:
            model_runner.cudagraph_manager.release_graphs()
        drafter = getattr(model_runner, "speculator", None)
        for owned in getattr(drafter, "__dict__", {}).values():
            if isinstance(owned, manager_class):
                owned.release_graphs()

    def sleep(self) -> None:
        if _keeps_graph_params():
            self.clear_all_attention_workspaces()
            self.reset_all_graph_params()
            self.reset_model_runner_graph_manager(self._runner())
        else:
            self.reset_graph()
            self.reset_graph_manager(self._runner())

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
        self.vllm_config = vllm_config
        self.worker = worker
        self._anchor = anchor
        self._temporary_anchor = TemporaryAnchor()

    @staticmethod
    def iter_alive_group_coordinators() -> Iterator[Any]:
        groups = [ref() for ref in tuple(need("vllm", "vllm.distributed.parallel_state:_groups").values())]
        return iter({id(group): group for group in groups if group is not None}.values())

    @classmethod
    def _model_groups(cls) -> list[Any]:
        """All but the temporary anchor."""
        groups = list(cls.iter_alive_group_coordinators())
        if anchor_name() is None:
            return groups
        return [group for group in groups if group.group_name != anchor_name()]

    @classmethod
    @reading(_ASCEND)
    def destroy_hccl(cls, *, keep: Any = None) -> int:
        return sum(group.destroy_hccl() for group in cls._model_groups() if group is not keep)

    @classmethod
    @reading(_ASCEND)
    def restore_hccl(cls) -> int:
        return sum(group.restore_hccl() for group in cls._model_groups())

    @staticmethod
    def prepare_moe_hccl_teardown() -> bool:
        """Tell the MoE methods that their groups will go. False if one of them could not do without."""
        for method in _moe_comm_methods():
            try:
                if prepare := getattr(method, "prepare_hccl_teardown", None):
                    prepare()
            except Exception:
                _log.exception("%s cannot give up its HCCL group.", type(method).__name__)
                return False
        return True

    @staticmethod
    def refresh_moe_hccl_groups() -> None:
        for method in _moe_comm_methods():
            if refresh := getattr(getattr(method, "token_dispatcher", None), "refresh_hccl_group", None):
                refresh()

    @staticmethod
    def refresh_moe_hccl_runtime_state() -> None:
        for method in _moe_comm_methods():
            if refresh := getattr(method, "refresh_hccl_runtime_state", None):
                refresh()

    def release_lifecycle_anchor(self) -> bool:
        """Collective. Call it once groups and graphs are back."""
        return self._temporary_anchor.release()

    def sleep(self) -> None:
        if self._drain() and self._groups_may_go():
            _log.info("%d HCCL groups are destroyed.", self.destroy_hccl(keep=self._anchored()))

    def wakeup(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            _log.info("%d HCCL groups are restored.", self.restore_hccl())
            self.refresh_moe_hccl_groups()
            self.refresh_moe_hccl_runtime_state()

    def _groups_may_go(self) -> bool:
        """Hold the temporary anchor and prepare the MoE methods, in versions that need it."""
        if anchor_name() is None:
            return True
        if torch.distributed.get_world_size() == 1:  # One rank can have no anchor.
            return False
        try:
            self._temporary_anchor.hold()
        except InterfaceError:
            raise
        except Exception:
            _log.exception("HCCL groups stay through this sleep, since their anchor could not be built.")
            return False
        # Restoring a group is collective, so a rank that kept its groups alone would hang the others' wake.
        if not self._temporary_anchor.on_every_rank(self.prepare_moe_hccl_teardown()):
            _log.warning("HCCL groups stay through this sleep, since a rank's MoE method cannot give its group up.")
            return False
        return True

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
