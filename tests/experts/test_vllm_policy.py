import abc
import importlib
import subprocess
import sys

import pytest
import torch

from benchmarks.experts import zipf_loads
from eeexec.frameworks import InterfaceError
from eeexec.frameworks.vllm import eplb
from eeplan import PlanError
from eeplan.experts import Placement
from tests.peers import vllm_eplb

LOADS = torch.tensor(zipf_loads(1.0, 0, 0)[0][:4], dtype=torch.int32)
ours = eplb.DefaultEplbPolicy.rebalance_experts


@pytest.fixture
def package():
    with vllm_eplb.policies() as package:
        yield package


def placement(flat):
    return Placement(flat.reshape(len(flat), -1, 9).numpy())


def test_the_flag_makes_it_vllms_default_policy(package):
    resolve = vllm_eplb.definition("utils/import_utils.py", "resolve_obj_by_qualname", importlib=importlib, Any=object)
    extension = resolve("eeexec.frameworks.vllm.eplb.UseEeplan")
    assert package.EPLB_POLICIES["default"] is eplb.DefaultEplbPolicy
    assert issubclass(eplb.DefaultEplbPolicy, package.AbstractEplbPolicy)
    assert [name for name in dir(extension) if not name.startswith("__")] == []  # vLLM refuses clashes.


@pytest.mark.parametrize(("groups", "nodes"), [(1, 1), (8, 1), (8, 4), (8, 16), (1, 4)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_the_result_has_vllms_form_and_nearly_its_balance(package, groups, nodes, dtype):
    arguments = LOADS.to(dtype), 288, groups, nodes, 32
    mine, theirs = ours(*arguments), package.DefaultEplbPolicy.rebalance_experts(*arguments)
    assert (mine.shape, mine.dtype, mine.device) == (theirs.shape, theirs.dtype, theirs.device)
    assert placement(mine).balance(LOADS) <= placement(theirs).balance(LOADS) * 1.04
    spans = [[len(set((node // 32).tolist())) for node in flat.reshape(16, -1)] for flat in (mine, theirs)]
    assert (max(spans[0]) == 2) == (max(spans[1]) == 2) == (nodes == 4 and groups == 8)


def test_it_takes_over_from_vllms_map_then_grows_and_shrinks_as_vllm_asks(package):
    logical_maps = vllm_eplb.definition("distributed/eplb/eplb_state.py", "compute_logical_maps", torch=torch)
    old = package.DefaultEplbPolicy.rebalance_experts(LOADS, 288, 1, 1, 32)
    for ranks, most in ((36, 0.20), (32, 0.18), (32, 0)):
        given = torch.nn.functional.pad(old, (0, max(0, ranks * 9 - old.shape[1])), value=-1)
        new = ours(LOADS, ranks * 9, 1, 1, ranks, given)
        assert (new != given[:, : ranks * 9]).float().mean() <= most
        assert placement(new).balance(LOADS) <= 1.02
        assert logical_maps(new, 256)[1].tolist() == placement(new).replicas.tolist()
        old = new


def test_the_profile_run_has_no_load():
    start = (torch.arange(288) % 256).repeat(4, 1)
    assert placement(ours(torch.zeros_like(LOADS), 288, 8, 4, 32, start)).experts == 256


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


def test_importing_the_adapter_does_not_import_vllm():
    code = "import sys; sys.modules['vllm'] = None; import eeexec.frameworks.vllm.eplb as e; print(e.__all__)"
    assert b"register" in subprocess.check_output([sys.executable, "-c", code], timeout=200)
