"""The plugin's parts, loaded by vLLM's own loader, in the modules of vllm-ascend's wheels."""

import importlib
import importlib.metadata
import pickle
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo  # Where Triton is installed, this reads entry points, which `load` replaces.
import wrapt.importer

from eeexec.frameworks import _plugin
from eeexec.frameworks.vllm.eplb import DefaultEplbPolicy
from eeexec.frameworks.vllm_ascend._table_policy import TablePolicy
from eeplan import PlanError
from eeplan.experts import Placement
from tests import peers
from tests.peers import source
from tests.vllm_ascend import wheels

pytestmark = pytest.mark.interface

ADAPTERS = "eeexec.frameworks.vllm_ascend"
WORKER = "vllm_ascend.worker.worker"
FORWARD = "vllm_ascend.ascend_forward_context"
MANAGERS = "vllm_ascend.device_allocator.sleep_mem_optimized"
CONTROLLER = "vllm_ascend.worker.v2.eplb"
STATE = "vllm_ascend.distributed.eplb.eplb_state"
OWN_EPLB = "vllm_ascend.eplb.core.eplb_worker"
WORKER_NEEDS = (
    ("inspect", "signature"),
    ("functools", "wraps"),
    ("contextlib", "nullcontext"),
    ("vllm_ascend.distributed.eplb.policy", "PreparedLoadStats"),
)
LOADS = np.random.default_rng(0).lognormal(0, 0.8, (3, 32))


class Ascend:
    def __init__(self, version, monkeypatch):
        self.root = peers.wheel("vllm-ascend", version)
        self._monkeypatch = monkeypatch

    def has(self, module):
        return (self.root / f"{module.replace('.', '/')}.py").exists()

    def load(self, parts, ours_first=True):
        """Beside a plugin that imports all that ours replaces, and all that takes it by a from-import."""

        def theirs():
            for name in (WORKER, FORWARD, "vllm_ascend.platform", STATE, CONTROLLER, OWN_EPLB):
                if self.has(name):
                    importlib.import_module(name)
            importlib.import_module("vllm.config.kv_transfer")
            importlib.import_module(f"{wheels.CONNECTORS}.factory")

        (ours,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="eeplan")
        found = [ours, SimpleNamespace(name="ascend", value="", load=lambda: theirs)]
        self._monkeypatch.setenv("EEPLAN", parts)
        with mock.patch("importlib.metadata.entry_points", lambda group: found[:: 1 if ours_first else -1]):
            importlib.import_module("vllm.plugins").load_general_plugins()


@pytest.fixture(params=peers.versions("vllm-ascend"))
def ascend(request, monkeypatch):
    """As in a new process: no part is applied, no hook waits, and the parts are listed anew."""
    monkeypatch.setattr(_plugin, "_waiting_or_applied", set())
    monkeypatch.setattr(wrapt.importer, "_post_import_hooks", {})
    monkeypatch.setattr(wrapt.importer, "_post_import_hooks_init", False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(torch, "npu", mock.Mock(mem_get_info=lambda: (0, 0)), raising=False)
    with wheels.importer(request.param).installed():
        for name in ("_experts_part", "_parts"):
            importlib.reload(importlib.import_module(f"{ADAPTERS}.{name}"))
        yield Ascend(request.param, monkeypatch)


@pytest.mark.parametrize("ours_first", [True, False])
def test_every_part_is_applied_in_either_order_of_plugins(ascend, ours_first, capsys):
    ascend.load("kv,experts,step,sleep", ours_first)
    logged = re.findall(r"eeplan\[\d+\]: (\w+) replaces", capsys.readouterr().err)
    assert sorted(logged) == sorted(part for part, patches in _plugin.parts_of("vllm-ascend").items() for _ in patches)

    modules = sys.modules
    things = [
        modules[WORKER].SleepWakeupManager,
        modules[FORWARD].select_moe_comm_method,
        modules["vllm_ascend.platform"].NPUPlatform.set_additional_forward_context,
    ]
    things += [modules[name].create_eplb_policy for name in (STATE, CONTROLLER) if ascend.has(name)]
    things += [modules[OWN_EPLB].PolicyFactory.generate_policy] if ascend.has(OWN_EPLB) else []
    assert len(things) > 3 and all(thing.__module__.startswith(ADAPTERS) for thing in things)
    config = modules["vllm.config.kv_transfer"].KVTransferConfig(kv_connector="EeplanConnector", kv_role="kv_both")
    assert config.kv_connector_module_path == "eeexec.frameworks.vllm.connector"


@pytest.mark.parametrize(
    ("drift", "named"),
    [
        (lambda m: setattr(m.HcclSleepWakeupManager, "park_streams", lambda self: None), "also has park_streams"),
        (lambda m: setattr(m.SleepWakeupManager, "sleep", lambda self, level: None), "sleep takes self, level"),
        (lambda m: delattr(m.AclGraphSleepWakeupManager, "wakeup"), "AclGraphSleepWakeupManager.wakeup"),
    ],
)
def test_a_sleep_that_has_drifted_stops_the_server_unchanged(ascend, drift, named):
    worker = importlib.import_module(WORKER)
    drift(sys.modules[MANAGERS])
    with pytest.raises(SystemExit, match=f"cannot apply 'sleep'.*{named}"):
        ascend.load("sleep")
    assert worker.SleepWakeupManager is sys.modules[MANAGERS].SleepWakeupManager


@pytest.mark.parametrize(
    "wakes", [[None], [["weights"], ["kv_cache"]], [["kv_cache"], ["weights"]], [["kv_cache"], ["kv_cache"], None]]
)
def test_the_wheels_worker_captures_graphs_once_after_its_last_wake(ascend, wakes):
    ascend.load("sleep")
    module = sys.modules[WORKER]
    config = SimpleNamespace(weight_nz_mode=0, enable_sleep_mode_extra_cleanup=True, rl_config=mock.Mock())
    module.get_ascend_config = lambda: config
    acl_graph = importlib.import_module("vllm_ascend.compilation.acl_graph")
    del acl_graph.__getattr__  # A stub would have the names of both versions.
    acl_graph._acl_graph_wrappers = []
    sys.modules["vllm.distributed.parallel_state"]._groups = {}
    importlib.import_module("vllm_ascend.ops.fused_moe.moe_comm_method")._MoECommMethods = {}

    worker = object.__new__(module.NPUWorker)
    runner = mock.Mock(use_aclgraph=True)
    vars(worker).update(model_runner=runner, vllm_config=mock.Mock(), _sleep_saved_buffers={})
    worker.sleep_wakeup_manager = module.SleepWakeupManager(None, worker, lambda: runner)
    with mock.patch.multiple(
        module.NPUWorker, create=True, sleep_mode_backend=mock.Mock(), synchronize_device=mock.Mock()
    ):
        for cycle in range(2):
            worker.sleep()
            for tags in wakes:
                assert runner.capture_model.call_count == cycle
                worker.wake_up(tags)
            assert runner.capture_model.call_count == cycle + 1
            assert worker.sleep_wakeup_manager.state.can_run and not getattr(worker, "_extra_cleanup_pending", False)


@pytest.mark.parametrize("configured", ["stair", "default"])
def test_the_wheels_controller_and_state_get_our_policy(ascend, configured):
    if not ascend.has(STATE):
        pytest.skip("this version has an EPLB of its own")
    ascend.load("experts")
    parallel = SimpleNamespace(enable_eplb=True, eplb_config=SimpleNamespace(policy=configured))
    with mock.patch.object(sys.modules[CONTROLLER].EPLBController, "__init__", lambda *_: None):
        policy = sys.modules[CONTROLLER].AscendEPLBController(parallel, "cpu").eplb_policy
    state = object.__new__(sys.modules[STATE].AscendEplbState)
    vars(state).update(_configured_policy=None, parallel_config=parallel, policy=policy)
    assert type(state.create_policy()) is type(policy)
    assert state.uses_custom_load_stats

    loads = torch.tensor(LOADS)
    old = (torch.arange(40) % 32).repeat(3, 1)
    stats = sys.modules["vllm.distributed.eplb.policy"].EplbStats(loads, 40, 1, 1, 8)
    new = pickle.loads(pickle.dumps(policy)).rebalance_experts(stats, old)
    assert torch.equal(new, DefaultEplbPolicy.rebalance_experts(loads, 40, 1, 1, 8, old)) and not torch.equal(new, old)


@pytest.mark.parametrize(("configured", "groups_a_node"), [("stair", 4), ("default", 2)])
def test_the_wheels_state_gathers_a_window_and_its_worker_gets_each_step_balanced(ascend, configured, groups_a_node):
    if not ascend.has(STATE):
        pytest.skip("this version has an EPLB of its own")
    ascend.load("experts")
    module = sys.modules[STATE]
    module.all_reduce = lambda tensor, group: None
    module.get_eplb_group = lambda: mock.Mock(device_group=mock.Mock(size=lambda: 4))
    module._eplb_state.EplbStats = sys.modules["vllm.distributed.eplb.policy"].EplbStats
    old = (torch.arange(40) % 32).repeat(3, 1)
    workloads = np.array([LOADS, LOADS[:, ::-1]])
    by_slot = (workloads * 1000 / np.bincount(old[0]))[..., old[0]]
    model = SimpleNamespace(
        expert_load_window=torch.tensor(by_slot.repeat(65, axis=0), dtype=torch.int32),
        physical_to_logical_map=old,
        model=SimpleNamespace(num_logical_experts=32, num_physical_experts=40, num_expert_groups=4),
        communicator=SimpleNamespace(),
        _last_committed_mean_ratios=np.full(3, np.nan),
    )
    state = object.__new__(module.AscendEplbState)
    vars(state).update(
        policy=module.create_eplb_policy(configured, None),
        model_states={"model": model},
        rearrange_event=mock.Mock(),
        _rank_node_ids=np.array([0, 1, 0, 1]),
        _physical_load_sample_slots=torch.arange(130),
        _resolve_included_load_steps=lambda: torch.arange(130),
    )
    state.publish_async_load_stats(state.collect_global_load_stats())

    scope = {name: getattr(importlib.import_module(home), name) for home, name in WORKER_NEEDS}
    scope |= {"_PATCH_MARKER": "patched", "_EXPLICIT_TRANSFER_TARGET_ATTR": "target"}
    names = "_wrap_async_rebalance", "_clear_transfer_target", "_has_explicit_sources"
    wrap = source.definitions(ascend.root / "vllm_ascend/patch/platform/patch_eplb.py", names, scope)[names[0]]
    new = wrap(lambda model_state, eplb_state, physical_to_logical_map_cpu, stream: None)(model, state, old, None)

    by_node = new.view(3, 2, 2, 10).transpose(1, 2).reshape(6, 20)
    assert max(len(set((node // 8).tolist())) for node in by_node) == groups_a_node
    if configured == "stair":
        assert max(map(Placement(new.view(3, 4, 10).numpy()).balance, workloads)) < 1.04


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # the wheel's
@pytest.mark.parametrize("policy_type", [1, 3])
def test_the_wheels_own_eplb_worker_accepts_our_placement_of_loads_by_slot(ascend, policy_type):
    if not ascend.has(OWN_EPLB):
        pytest.skip("this version builds on vLLM's EPLB")
    ascend.load("experts")
    module = sys.modules[OWN_EPLB]
    module.get_ep_group = lambda: SimpleNamespace(rank_in_group=0)
    shared = {}
    worker = module.EplbWorker(shared, policy_type)
    first = sys.modules["vllm_ascend.eplb.core.eplb_utils"].generate_global_placement(32, 8, 8, 0)
    shared["expert_maps"] = worker.local2global(first.long().repeat(3, 1, 1))

    def placement():
        return Placement(worker.global2local(shared["expert_maps"], 5).numpy())

    moved = []
    for loads in (LOADS, LOADS, LOADS[:, ::-1]):
        old = placement()
        by_slot = torch.tensor(np.take_along_axis(loads / old.replicas, old.slots.reshape(3, -1), 1)).view(3, 8, 5)
        shared["moe_load"] = torch.stack([by_slot * 0, by_slot]) if policy_type == 3 else by_slot
        worker.do_update()  # It keeps the old table for a layer that breaks one of its rules.
        assert placement().balance(loads) < 1.05
        moved.append(placement() != old)
    assert moved == [True, False, True]


def test_the_table_policy_fills_empty_slots_and_refuses_loads_by_expert():
    table = torch.tensor([[[0, 1], [2, -1]]])
    changed, _, new = TablePolicy().rebalance_experts(table, torch.tensor([[[9, 1], [1, 1000]]]))
    assert changed and new.tolist() == [[[0, 1], [2, 0]]]
    with pytest.raises(PlanError, match="one load a slot"):
        TablePolicy().rebalance_experts(table, torch.ones(1, 3))
