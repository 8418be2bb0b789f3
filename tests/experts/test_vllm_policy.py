import abc
import dataclasses
import importlib
import subprocess
import sys

import pytest
import torch

from benchmarks.experts import zipf_loads
from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm import _experts_part, eplb
from eeplan import PlanError
from eeplan.experts import Placement
from tests import peers
from tests.peers import vllm_eplb

LOADS = torch.tensor(zipf_loads(1.0, 0, 0)[0][:4], dtype=torch.int32)
VERSIONS = peers.versions("vllm")[-2:]  # 0.32.0 is a large download, and has the policy package of 0.33.0.
ours = eplb.DefaultEplbPolicy.rebalance_experts


@pytest.fixture(params=[pytest.param(version, marks=pytest.mark.interface) for version in VERSIONS])
def version(request):
    return request.param


@pytest.fixture
def package(version):
    with vllm_eplb.policies(version) as package:
        yield package


def placement(flat):
    return Placement(flat.reshape(len(flat), -1, 9).numpy())


def rebalance(package, loads, replicas, groups, nodes, ranks, old=None):
    """Calls the policy named "default" as that vLLM does."""
    policy = package.EPLB_POLICIES["default"]
    if hasattr(package, "EplbStats"):
        return policy().rebalance_experts(package.EplbStats(loads, replicas, groups, nodes, ranks), old)
    return policy.rebalance_experts(loads, replicas, groups, nodes, ranks, old)


def test_the_flag_makes_it_vllms_default_policy(package, version):
    resolve = vllm_eplb.definition(
        "utils/import_utils.py", "resolve_obj_by_qualname", version, importlib=importlib, Any=object
    )
    extension = resolve("eeexec.frameworks.vllm.eplb.UseEeplan")
    assert package.EPLB_POLICIES["default"].__module__ == eplb.__name__
    assert issubclass(package.EPLB_POLICIES["default"], package.AbstractEplbPolicy)
    assert [name for name in dir(extension) if not name.startswith("__")] == []  # vLLM refuses clashes.


def test_the_part_does_the_same(package):
    patch = _experts_part.PATCHES[0]
    patch.apply(sys.modules[patch.module])
    assert torch.equal(rebalance(package, LOADS, 288, 8, 4, 32), ours(LOADS, 288, 8, 4, 32))


@pytest.mark.parametrize(
    ("groups", "nodes", "dtype"),
    [(1, 1, torch.int32), (8, 1, torch.int64), (8, 4, torch.bfloat16), (8, 16, torch.int32), (1, 4, torch.int32)],
)
def test_the_result_has_vllms_form_and_nearly_its_balance(package, groups, nodes, dtype):
    arguments = LOADS.to(dtype), 288, groups, nodes, 32
    theirs = rebalance(package, *arguments)
    eplb.register()
    mine = rebalance(package, *arguments)
    assert (mine.shape, mine.dtype, mine.device) == (theirs.shape, theirs.dtype, theirs.device)
    assert placement(mine).balance(LOADS) <= placement(theirs).balance(LOADS) * 1.04
    spans = [[len(set((node // 32).tolist())) for node in flat.reshape(16, -1)] for flat in (mine, theirs)]
    assert (max(spans[0]) == 2) == (max(spans[1]) == 2) == (nodes == 4 and groups == 8)


def test_it_takes_over_from_vllms_map_then_grows_and_shrinks_as_vllm_asks(package, version):
    logical_maps = vllm_eplb.definition("distributed/eplb/eplb_state.py", "compute_logical_maps", version, torch=torch)
    old = rebalance(package, LOADS, 288, 1, 1, 32)
    eplb.register()
    for ranks, most in ((36, 0.20), (32, 0.18), (32, 0)):
        given = torch.nn.functional.pad(old, (0, max(0, ranks * 9 - old.shape[1])), value=-1)
        new = rebalance(package, LOADS, ranks * 9, 1, 1, ranks, given)
        assert (new != given[:, : ranks * 9]).float().mean() <= most
        assert placement(new).balance(LOADS) <= 1.02
        assert logical_maps(new, 256)[1].tolist() == placement(new).replicas.tolist()
        old = new


def test_it_plans_in_vllms_policy_process(package, version, tmp_path, monkeypatch):
    folder = peers.wheel("vllm", version) / "vllm/distributed/eplb"
    if not (folder / "policy_process.py").exists():
        pytest.skip("this vLLM plans in a thread")
    # The child imports what is on our path: the wheel's EPLB package, under empty parents.
    (tmp_path / "vllm/distributed").mkdir(parents=True)
    (tmp_path / "vllm/distributed/eplb").symlink_to(folder)
    (tmp_path / "vllm/config").mkdir()
    (tmp_path / "vllm/config/parallel.py").write_text("import typing\nEPLBPolicyOption = typing.Literal['default']")
    (tmp_path / "cloudpickle.py").write_text("from pickle import dumps, loads")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cloudpickle", importlib.import_module("pickle"))

    old = rebalance(package, LOADS.flip(1), 288, 8, 4, 32)
    eplb.register()
    policy_process = importlib.import_module("vllm.distributed.eplb.policy_process")
    child = policy_process.EplbPolicyProcess(package.EPLB_POLICIES["default"]())
    try:
        new = child.rebalance_experts(package.EplbStats(LOADS, 288, 8, 4, 32), old)
    finally:
        child.close()
    assert torch.equal(new, ours(LOADS, 288, 8, 4, 32, old))


def test_loads_by_slot_are_summed_by_expert():
    old = ours(LOADS.flip(1), 288, 1, 1, 32)
    by_slot = (LOADS.double() / torch.tensor(placement(old).replicas)).gather(1, old)
    new = placement(ours(by_slot, 288, 1, 1, 32, old))
    assert new.experts == 256 and new.balance(LOADS) <= 1.02


def test_the_environment_sets_the_limits(monkeypatch):
    old = ours(LOADS.flip(1), 576, 1, 4, 32)
    monkeypatch.setenv("EEPLAN_EXPERTS_MAX_MOVED", " 2% ")
    assert 0 < (ours(LOADS, 576, 1, 4, 32, old) != old).float().mean() <= 0.02
    monkeypatch.setenv("EEPLAN_EXPERTS_MAX_MOVED", "")
    monkeypatch.setenv("EEPLAN_EXPERTS_SURVIVE", "Node")
    assert Placement(ours(LOADS, 576, 8, 4, 32, old).reshape(4, 32, 18).numpy(), 4).survives("node")


def test_limits_that_a_resize_cannot_meet_give_way_and_say_so(monkeypatch, caplog):
    old = torch.nn.functional.pad(ours(LOADS, 288, 1, 1, 32), (0, 36), value=-1)
    monkeypatch.setenv("EEPLAN_EXPERTS_MAX_MOVED", "0")
    monkeypatch.setenv("EEPLAN_EXPERTS_SURVIVE", "rank")
    new = ours(LOADS, 324, 1, 1, 36, old)
    assert torch.equal(new[:, :288], old[:, :288]) and new.min() == 0
    assert "the minimum is 15 slots a rank" in caplog.text and "use 0.112 or more" in caplog.text


@pytest.mark.parametrize(("name", "value"), [("MAX_MOVED", "30"), ("MAX_MOVED", "nan"), ("SURVIVE", "host")])
def test_a_bad_limit_is_refused_at_the_start(package, monkeypatch, name, value):
    monkeypatch.setenv(f"EEPLAN_EXPERTS_{name}", value)
    with pytest.raises(PlanError, match=f"EEPLAN_EXPERTS_{name}='{value}'"):
        eplb.register()
    assert package.EPLB_POLICIES["default"] is package.DefaultEplbPolicy


def test_the_profile_run_has_no_load():
    start = (torch.arange(288) % 256).repeat(4, 1)
    assert torch.equal(ours(torch.zeros_like(LOADS), 288, 8, 4, 32, start), start)


@pytest.mark.parametrize(
    "arguments",
    [
        (None, 288, 1, 1, 32),
        (LOADS, 289, 1, 1, 32),
        (LOADS, 288, 1, 1, 0),
        (LOADS, 224, 1, 1, 32),
        (LOADS, 288, 1, 1, 32, torch.zeros(4, 256)),
    ],
)
def test_bad_input_is_refused(arguments):
    with pytest.raises(PlanError):
        ours(*arguments)


def test_an_unknown_interface_is_named_and_nothing_is_registered(package):
    class Longer(abc.ABC):
        @classmethod
        @abc.abstractmethod
        def rebalance_experts(cls, weight, topology): ...

    class Wider(package.AbstractEplbPolicy):
        @abc.abstractmethod
        def warm_up(self): ...

    for package.AbstractEplbPolicy, message in (
        (Longer, "takes weight, topology"),
        (Wider, "requires warm_up"),
    ):
        with pytest.raises(InterfaceError, match=f"{message}.*0.33.0"):
            eplb.register()
    assert package.EPLB_POLICIES["default"] is package.DefaultEplbPolicy


def test_stats_with_other_fields_are_refused(package):
    if not hasattr(package, "EplbStats"):
        pytest.skip("this vLLM passes plain arguments")
    package.EplbStats = dataclasses.make_dataclass("EplbStats", ["dead_ranks"], bases=(package.EplbStats,))
    with pytest.raises(InterfaceError, match="dead_ranks"):
        eplb.register()
    assert package.EPLB_POLICIES["default"] is package.DefaultEplbPolicy


def test_importing_the_adapter_does_not_import_vllm():
    code = "import sys; sys.modules['vllm'] = None; import eeexec.frameworks.vllm.eplb as e; print(e.__all__)"
    assert b"register" in subprocess.check_output([sys.executable, "-c", code], timeout=200)
