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
from tests import peers
from tests.peers.ascend_sleep import CudaGraphManager, GraphParams, framework

pytestmark = pytest.mark.interface
ANCHOR = "sleep_lifecycle_anchor"


@pytest.fixture(params=peers.versions("vllm-ascend"))
def version(request):
    return request.param


@pytest.fixture
def anchored(version):
    """A version whose sleep has a temporary anchor."""
    with framework("theirs", version) as found:
        if not hasattr(found.module.HcclSleepWakeupManager, "release_lifecycle_anchor"):
            pytest.skip("this version has no temporary anchor")
    return version


class Coordinator:
    def __init__(self, name, log):
        self.group_name = name
        self.log = log
        self.device_group = name
        self.cpu_group = f"{name} on the CPU"

    @property
    def alive(self):
        return self.device_group is not None

    def _become(self, alive):
        changed = self.alive != alive
        self.device_group = self.group_name if alive else None
        if changed:
            self.log.append(f"{'restore' if alive else 'destroy'} {self.group_name}")
        return changed

    def destroy_hccl(self):
        return self._become(False)

    def restore_hccl(self):
        return self._become(True)


@contextmanager
def npu_worker(whose, version, use_aclgraph=True, ranks=2, **options):
    log = []
    distributed = {
        "is_initialized": lambda: True,
        "get_world_size": lambda: ranks,
        "barrier": lambda group, device_ids: log.append(f"barrier {group}"),
        "all_reduce": lambda tensor, op, group: None,
    }
    with framework(whose, version) as found, mock.patch.multiple("torch.distributed", **distributed):
        groups = [Coordinator(name, log) for name in ("world", "tp", "mc2")]
        found.groups.update(enumerate([*map(weakref.ref, groups), weakref.ref(groups[1]), lambda: None]))
        mc2 = SimpleNamespace(token_dispatcher=SimpleNamespace(refresh_hccl_group=lambda: log.append("refresh")))
        found.moe_methods.update(mc2=mc2, gather=object())
        wrapper = SimpleNamespace()
        found.acl_graph._acl_graph_wrappers.append(wrapper)

        def new_group(*args, group_name, **kwargs):
            log.append(f"create {group_name} {args} {kwargs}")
            group = Coordinator(group_name, log)
            found.groups[len(found.groups)] = weakref.ref(group)
            return group

        found.new_group.side_effect = new_group

        def fill():
            for name in found.params:
                setattr(found.acl_graph, name, GraphParams({4: ["event"]}, {4: "space"}, {4: [1]}, {4: [()]}))
            vars(wrapper).update(concrete_aclgraph_entries={4: "graph"}, first_run_finished=True)
            runner.cudagraph_manager = CudaGraphManager()
            runner.speculator = SimpleNamespace(decode=CudaGraphManager(), steps=3)

        def held():
            params = [getattr(found.acl_graph, name) for name in found.params]
            graphs = [vars(runner.cudagraph_manager), vars(runner.speculator.decode)]
            return deepcopy([params, wrapper, graphs, worker._pp_send_work])

        runner = SimpleNamespace(use_aclgraph=use_aclgraph, capture_model=lambda: (fill(), log.append("capture")))
        worker = SimpleNamespace(_pp_send_work=[SimpleNamespace(wait=lambda: log.append("send"))])
        fill()
        manager = found.module.SleepWakeupManager(object(), worker, lambda: runner, **options)
        yield SimpleNamespace(**vars(found), manager=manager, log=log, held=held, runner=runner, alive=groups, mc2=mc2)


def history(it, wakes):
    """Two cycles: what is held after each call, and the effects in order."""
    states = []
    for _ in range(2):
        states += [it.manager.sleep(), it.held()]
        for tags in wakes:
            states += [it.manager.wakeup(tags), it.held()]
    log = []
    for entry in it.log:
        if not (entry.startswith("refresh") and entry in log[-2:]):  # Theirs refreshes again on a partial wake.
            log.append(entry)
    return states, log


def with_megamoe(it, prepare=None):
    it.mc2.prepare_hccl_teardown = prepare or (lambda: it.log.append("prepare"))
    it.mc2.refresh_hccl_runtime_state = lambda: it.log.append("refresh state")


WAKES = [[None], [["weights", "kv_cache"]], [["weights"], ["kv_cache"]]]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("use_aclgraph", [True, False])
@pytest.mark.parametrize("wakes", WAKES, ids=str)
def test_the_same_effects_as_theirs(version, wakes, use_aclgraph, ranks):
    with npu_worker("theirs", version, use_aclgraph, ranks) as it:
        expected = history(it, wakes)
    with npu_worker("ours", version, use_aclgraph, ranks) as it:
        assert history(it, wakes) == expected
    assert it.log[0] == "send"
    assert ranks == 1 or it.log.count("destroy mc2") == it.log.count("restore mc2") == 2


@pytest.mark.parametrize("wakes", WAKES, ids=str)
def test_the_temporary_anchor_spans_teardown_and_capture_as_theirs_does(anchored, wakes):
    found = {}
    for whose in ("theirs", "ours"):
        with npu_worker(whose, anchored) as it:
            with_megamoe(it)
            found[whose] = history(it, wakes)
    assert found["ours"] == found["theirs"]
    _, log = found["ours"]
    assert log[log.index(f"restore {ANCHOR}") + 1 :] == [
        *(f"barrier {ANCHOR}", "prepare", "destroy world", "destroy tp", "destroy mc2"),
        *("restore world", "restore tp", "restore mc2", "refresh", "refresh state", "capture"),
        *(f"barrier {ANCHOR}", f"destroy {ANCHOR}"),
    ]


@pytest.mark.parametrize("fault", ["anchor", "teardown"])
def test_groups_stay_when_they_cannot_safely_go_as_theirs_do(anchored, fault):
    found = {}
    for whose in ("theirs", "ours"):
        with npu_worker(whose, anchored) as it:
            with_megamoe(it, mock.Mock(side_effect=RuntimeError) if fault == "teardown" else None)
            if fault == "anchor":
                it.new_group.side_effect = RuntimeError
            found[whose] = history(it, [None])
    assert found["ours"] == found["theirs"]
    assert "destroy tp" not in it.log and it.log.count("capture") == 2


@pytest.mark.parametrize(("whose", "kept"), [("ours", True), ("theirs", False)])
def test_ours_keeps_its_groups_when_another_rank_must(anchored, whose, kept):
    def another_rank_says_no(tensor, op, group):
        assert (op.name, group) == ("MIN", f"{ANCHOR} on the CPU")
        tensor.zero_()

    with npu_worker(whose, anchored) as it, mock.patch("torch.distributed.all_reduce", another_rank_says_no):
        it.manager.sleep()
        assert [group.alive for group in it.alive] == [kept] * 3


def test_the_anchor_outlives_a_failed_capture_and_a_sleep_while_half_awake(anchored):
    with npu_worker("ours", anchored) as it:
        it.manager.sleep()
        it.manager.wakeup(["weights"])
        it.manager.sleep()
        with mock.patch.object(it.runner, "capture_model", side_effect=MemoryError), pytest.raises(MemoryError):
            it.manager.wakeup()
        assert f"destroy {ANCHOR}" not in it.log
        it.manager.wakeup()
        it.manager.wakeup()
        assert it.log[-3:] == ["capture", f"barrier {ANCHOR}", f"destroy {ANCHOR}"]
        assert it.new_group.call_count == 1


def test_every_public_method_takes_their_arguments(version):
    def positional(method):
        parameters = inspect.signature(method).parameters.values()
        return [p.name for p in parameters if p.kind < p.KEYWORD_ONLY and p.name != "self"]

    def methods(whose):
        with framework(whose, version) as found:
            return {
                (cls, name): positional(m)
                for cls in ("SleepWakeupManager", "AclGraphSleepWakeupManager", "HcclSleepWakeupManager")
                for name, m in inspect.getmembers(getattr(found.module, cls), inspect.isroutine)
                if name == "__init__" or not name.startswith("_")
            }

    assert methods("theirs").items() <= methods("ours").items()


@pytest.mark.parametrize(("whose", "captures"), [("ours", [0, 1, 1]), ("theirs", [1, 1, 2])])
def test_ours_captures_once_and_only_with_the_weights_back(version, whose, captures):
    with npu_worker(whose, version) as it:
        it.manager.sleep()
        for tags, expected in zip((["kv_cache"], ["weights"], None), captures, strict=True):
            it.manager.wakeup(tags)
            assert it.log.count("capture") == expected


@pytest.mark.parametrize(("whose", "graphs_held"), [("ours", True), ("theirs", False)])
def test_ours_synchronises_before_it_drops_graphs(version, whose, graphs_held):
    with npu_worker(whose, version) as it:
        seen = []
        it.npu.synchronize = lambda: seen.append(bool(it.runner.cudagraph_manager.graphs))
        it.manager.sleep()
        assert seen[0] is graphs_held


def test_the_runners_state_is_rebuilt_before_capture_and_a_failed_capture_is_retried(version):
    with npu_worker("ours", version) as it:
        it.runner.post_kv_cache_wake_up = lambda: it.log.append("rebuild")
        it.manager.sleep()
        asleep, capture = it.held(), it.runner.capture_model
        it.runner.capture_model = lambda: (capture(), 1 / 0)
        with pytest.raises(ZeroDivisionError):
            it.manager.wakeup()
        assert it.held() == asleep and not it.manager.state.can_run
        it.runner.capture_model = capture
        it.manager.wakeup()
        effects = [entry for entry in it.log if ANCHOR not in entry]
        assert effects[-4:] == ["refresh", "rebuild", "capture", "capture"] and it.manager.state.can_run


def test_an_anchor_stays_alive(version):
    with npu_worker("ours", version, anchor="tp") as it:
        it.manager.sleep()
        assert [group.alive for group in it.alive] == [False, True, False]


def test_an_unknown_anchor_tag_or_interface_is_explained(version):
    with npu_worker("ours", version, anchor="ep") as it:
        with pytest.raises(PlanError, match=r"anchor='ep'.*world, tp, mc2"):
            it.manager.sleep()
        with pytest.raises(PlanError, match="tags='cache'"):
            it.manager.wakeup(["cache"])
        assert it.log == []
    with npu_worker("ours", version) as it:
        del it.acl_graph._acl_graph_wrappers
        with pytest.raises(InterfaceError, match=r"_acl_graph_wrappers.*tested with vllm-ascend 0\.23\.0"):
            it.manager.sleep()
