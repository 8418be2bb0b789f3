"""Our sleep manager beside the one in vllm-ascend's wheel, on the same stand-in worker."""

import inspect
import weakref
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import pytest

from eeexec.frameworks import InterfaceError
from eeplan import PlanError
from tests.peers.ascend_sleep import GraphParams, framework

PARAMS = ("_graph_params", "_draft_graph_params", "_draft_graph_prefill_params")


class Coordinator:
    def __init__(self, name, log):
        self.group_name, self.log, self.alive = name, log, True

    def _become(self, alive):
        changed, self.alive = self.alive != alive, alive
        if changed:
            self.log.append(f"{'restore' if alive else 'destroy'} {self.group_name}")
        return changed

    def destroy_hccl(self):
        return self._become(False)

    def restore_hccl(self):
        return self._become(True)


@contextmanager
def npu_worker(whose, use_aclgraph=True, **options):
    with framework(whose) as found, mock.patch("torch.distributed.is_initialized", return_value=True):
        log = []
        groups = [Coordinator(name, log) for name in ("world", "tp", "mc2")]
        found.groups.update(enumerate([*map(weakref.ref, groups), weakref.ref(groups[1]), lambda: None]))
        dispatcher = SimpleNamespace(refresh_hccl_group=lambda: log.append("refresh"))
        found.moe_methods.update(mc2=SimpleNamespace(token_dispatcher=dispatcher), gather=object())
        wrapper = SimpleNamespace()
        found.acl_graph._acl_graph_wrappers.append(wrapper)

        def fill():
            for name in PARAMS:
                setattr(found.acl_graph, name, GraphParams({4: ["event"]}, {4: "space"}, {4: [1]}, {4: [()]}))
            vars(wrapper).update(concrete_aclgraph_entries={4: "graph"}, first_run_finished=True)
            runner.cudagraph_manager = SimpleNamespace(graphs={4: "graph"}, _graphs_captured=True)

        def held():
            graphs = [getattr(found.acl_graph, name) for name in PARAMS]
            return deepcopy([graphs, wrapper, runner.cudagraph_manager, worker._pp_send_work])

        runner = SimpleNamespace(use_aclgraph=use_aclgraph, capture_model=lambda: (fill(), log.append("capture")))
        worker = SimpleNamespace(_pp_send_work=[SimpleNamespace(wait=lambda: log.append("send"))])
        fill()
        manager = found.module.SleepWakeupManager(object(), worker, lambda: runner, **options)
        yield SimpleNamespace(**vars(found), manager=manager, log=log, held=held, runner=runner, alive=groups)


@pytest.mark.parametrize("use_aclgraph", [True, False])
@pytest.mark.parametrize("wakes", [[None], [["weights", "kv_cache"]], [["weights"], ["kv_cache"]]], ids=str)
def test_the_same_effects_as_theirs(wakes, use_aclgraph):
    def history(whose):
        with npu_worker(whose, use_aclgraph) as it:
            states = []
            for _ in range(2):
                states += [it.manager.sleep(), it.held()]
                for tags in wakes:
                    states += [it.manager.wakeup(tags), it.held()]
            log = [entry for entry, before in zip(it.log, [None, *it.log], strict=False) if entry != before]
            return states, log  # Theirs refreshes again on a second partial wake.

    states, log = history("ours")
    assert (states, log) == history("theirs")
    assert log[:5] == ["send", "destroy world", "destroy tp", "destroy mc2", "restore world"]


def test_every_public_method_takes_their_arguments():
    def methods(whose):
        with framework(whose) as found:
            return {
                (cls, name): [p.name for p in inspect.signature(m).parameters.values() if p.kind < p.KEYWORD_ONLY]
                for cls in ("SleepWakeupManager", "AclGraphSleepWakeupManager", "HcclSleepWakeupManager")
                for name, m in inspect.getmembers(getattr(found.module, cls), inspect.isroutine)
                if name == "__init__" or not name.startswith("_")
            }

    assert methods("ours") == methods("theirs")


@pytest.mark.parametrize(("whose", "captures"), [("ours", [0, 1, 1]), ("theirs", [1, 1, 2])])
def test_ours_captures_once_and_only_with_the_weights_back(whose, captures):
    with npu_worker(whose) as it:
        it.manager.sleep()
        for tags, expected in zip((["kv_cache"], ["weights"], None), captures, strict=True):
            it.manager.wakeup(tags)
            assert it.log.count("capture") == expected


@pytest.mark.parametrize(("whose", "graphs_held"), [("ours", True), ("theirs", False)])
def test_ours_synchronises_before_it_drops_graphs(whose, graphs_held):
    with npu_worker(whose) as it:
        seen = []
        it.npu.synchronize = lambda: seen.append(bool(it.runner.cudagraph_manager.graphs))
        it.manager.sleep()
        assert seen[0] is graphs_held


def test_the_runners_state_is_rebuilt_before_capture_and_a_failed_capture_is_retried():
    with npu_worker("ours") as it:
        it.runner.post_kv_cache_wake_up = lambda: it.log.append("rebuild")
        it.manager.sleep()
        asleep, capture = it.held(), it.runner.capture_model
        it.runner.capture_model = lambda: (capture(), 1 / 0)
        with pytest.raises(ZeroDivisionError):
            it.manager.wakeup()
        assert it.held() == asleep and not it.manager.state.can_run
        it.runner.capture_model = capture
        it.manager.wakeup()
        assert it.log[-4:] == ["refresh", "rebuild", "capture", "capture"] and it.manager.state.can_run


def test_an_anchor_stays_alive():
    with npu_worker("ours", anchor="tp") as it:
        it.manager.sleep()
        assert [group.alive for group in it.alive] == [False, True, False]


def test_an_unknown_anchor_tag_or_interface_is_explained():
    with npu_worker("ours", anchor="ep") as it:
        with pytest.raises(PlanError, match=r"anchor='ep'.*world, tp, mc2"):
            it.manager.sleep()
        with pytest.raises(PlanError, match="tags='cache'"):
            it.manager.wakeup(["cache"])
        assert it.log == []
    with npu_worker("ours") as it:
        del it.acl_graph._draft_graph_params
        with pytest.raises(InterfaceError, match=r"_draft_graph_params.*tested with vllm-ascend 0\.23\.0"):
            it.manager.sleep()
