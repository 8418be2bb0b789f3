"""The `kv` and `experts` parts against each SGLang wheel."""

import ast
import importlib
import inspect
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eeexec.frameworks import InterfaceError, _plugin
from eeplan.experts import Placement
from tests import peers
from tests.sglang import wheel

pytestmark = pytest.mark.interface

WITHOUT_KV = ("0.5.20", "0.5.23")

# What SGLang's scheduler asks of a back end only under settings that ours refuses at start-up, or turns off.
NOT_REACHED = {
    "staging": {"set_kv_buffer_tensors", "transfer_infos", "_staging_handler", "require_staging"},
    "a draft cache": {"set_draft_kv_tensors"},
    "a manager that derives from SGLang's common one": {"send_counts"},
    "late allocation": {"conclude_state"},
    "indices that are still on their way to the host": {
        "kv_shard_size",
        "enable_all_cp_ranks_for_transfer",
        "decode_pulls_last_pp_stage",
    },
}


@pytest.fixture(params=peers.versions("sglang"))
def version(request):
    with wheel.importable(request.param):
        yield request.param


@pytest.fixture
def with_kv(version):
    if version in WITHOUT_KV:
        pytest.skip("the part is refused there")
    return version


def apply(part):
    for patch in _plugin.patches_of("sglang", part):
        patch.apply(importlib.import_module(patch.module))


def sglang(name):
    return importlib.import_module(f"sglang.srt.{name}")


def test_listing_the_parts_imports_nothing_heavy():
    code = "import sys, eeexec.frameworks.sglang._parts; assert not {'torch', 'sglang'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kv_takes_the_place_of_every_engine_or_is_refused_by_name(version):
    prefill, decode, utils = (sglang(f"disaggregation.{name}") for name in ("prefill", "decode", "utils"))
    if version in WITHOUT_KV:
        for patch in _plugin.patches_of("sglang", "kv"):
            with pytest.raises(InterfaceError, match=r"cannot import sglang.* needs SGLang 1.0.1 or later"):
                patch.apply(importlib.import_module(patch.module))
        assert prefill.get_kv_class is decode.get_kv_class is utils.get_kv_class
        return
    apply("kv")
    base = sglang("disaggregation.base.conn")
    kinds = utils.KVClassType
    for backend in utils.TransferBackend:
        classes = {
            prefill.get_kv_class(backend, kinds.MANAGER): base.BaseKVManager,
            prefill.get_kv_class(backend, kinds.SENDER): base.BaseKVSender,
            decode.get_kv_class(backend, kinds.MANAGER): base.BaseKVManager,
            decode.get_kv_class(backend, kinds.RECEIVER): base.BaseKVReceiver,
        }
        if backend.value == "fake":
            assert set(classes) == {None}  # what the outline of SGLang's function returns
        else:
            assert len(classes) == 4
            assert all(issubclass(ours, theirs) and not inspect.isabstract(ours) for ours, theirs in classes.items())


def test_kv_refuses_a_new_argument_and_changes_nothing(with_kv):
    def send(self, kv_indices, state_indices=None, num_kv_tokens=None, scales=None): ...

    sglang("disaggregation.base.conn").BaseKVSender.send = send
    queue = sglang("disaggregation.prefill").PrefillBootstrapQueue
    before = dict(vars(queue))
    with pytest.raises(InterfaceError, match=r"BaseKVSender.send takes .* scales"):
        apply("kv")
    assert dict(vars(queue)) == before


def _asked_of(path, holders):
    """The attributes that a file reads or sets on a variable or attribute that is named one of `holders`."""
    attributes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)]
    return {node.attr for node in attributes if getattr(node.value, "attr", getattr(node.value, "id", "")) in holders}


def _offered_by(*classes):
    names = set()
    for kind in classes:
        names |= set(dir(kind))
        for parent in kind.__mro__:
            if parent.__module__.startswith("eeexec"):
                tree = ast.parse(inspect.getsource(parent))
                stores = [node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store)]
                names |= {node.attr for node in stores if isinstance(node, ast.Attribute)}
    return names


def test_kv_has_all_that_the_scheduler_asks_beyond_the_base_classes(with_kv):
    from eeexec.frameworks.sglang._kv._decode import DecodeManager, DecodeReceiver
    from eeexec.frameworks.sglang._kv._prefill import PrefillManager, PrefillSender

    root = peers.wheel("sglang", with_kv) / "sglang" / "srt"
    managers = {"kv_manager", "kv_mgr"}
    uses = [
        ("disaggregation/prefill.py", managers, [PrefillManager]),
        ("disaggregation/prefill.py", {"disagg_kv_sender", "sender"}, [PrefillSender]),
        ("disaggregation/decode.py", managers, [DecodeManager]),
        ("disaggregation/decode.py", {"kv_receiver", "receiver"}, [DecodeReceiver]),
        ("disaggregation/utils.py", {"poller"}, [PrefillSender, DecodeReceiver]),
        ("managers/scheduler_pp_mixin.py", managers, [PrefillManager]),
    ]
    lacking = set()
    for file, holders, classes in uses:
        asked = _asked_of(root / file, holders)
        assert asked, file
        lacking |= asked - _offered_by(*classes)
    assert lacking == set().union(*NOT_REACHED.values())


class TestExperts:
    @pytest.fixture
    def eplb(self, version):
        algorithms = sglang("eplb.eplb_algorithms")
        eplb = SimpleNamespace(theirs=algorithms.rebalance_experts, names=algorithms.EplbAlgorithm, in_use=None)
        sglang("eplb.expert_location").get_global_expert_location_metadata = lambda: eplb.in_use
        apply("experts")
        eplb.ours = algorithms.rebalance_experts
        return eplb

    @staticmethod
    def loads(seed=0):
        """[sample, layer, expert]"""
        rng = np.random.default_rng(0)
        drift = np.random.default_rng(seed).lognormal(0, 0.1, (3, 64))
        return torch.tensor(rng.poisson(rng.lognormal(4, 1, (3, 64)) * drift, (5, 3, 64)), dtype=torch.int32)

    @pytest.mark.parametrize("name", ["deepseek", "deepseek_hierarchical"])
    def test_the_maps_mean_what_sglangs_do(self, eplb, name):
        arguments = (self.loads(), 80, 10, 4, 2, eplb.names[name])
        for algorithm in (eplb.theirs, eplb.ours):
            expert_of, slots_of, counts = algorithm(*arguments)
            assert {each.dtype for each in (expert_of, slots_of, counts)} == {torch.int64}
            assert (expert_of.shape, slots_of.shape, counts.shape) == ((3, 80), (3, 64, counts.max()), (3, 64))
            for layer, expert in np.ndindex(3, 64):
                slots = slots_of[layer, expert].tolist()
                count = counts[layer, expert]
                assert sorted(slots[:count]) == (expert_of[layer] == expert).nonzero().ravel().tolist() != []
                assert set(slots[count:]) <= {-1}
            groups_on_nodes = [len(set(node.tolist())) for node in (expert_of // 16).reshape(-1, 40)]
            assert (set(groups_on_nodes) == {2}) == (name == "deepseek_hierarchical")

    def test_few_slots_change_after_a_drift(self, eplb):
        changed = {}
        for algorithm in (eplb.theirs, eplb.ours):
            before, _, _ = algorithm(self.loads(), 80, 10, None, 1, eplb.names.deepseek)
            eplb.in_use = SimpleNamespace(physical_to_logical_map_cpu=before)
            after, _, _ = algorithm(self.loads(seed=1), 80, 10, None, 1, eplb.names.deepseek)
            changed[algorithm] = int((before != after).sum())
        assert 0 < changed[eplb.ours] < changed[eplb.theirs] / 4

    def test_each_step_of_the_window_is_balanced_and_the_limits_hold(self, eplb, monkeypatch):
        monkeypatch.setenv("EEPLAN_EXPERTS_SURVIVE", "node")
        steps = np.random.default_rng(0).lognormal(4, 0.5, (2, 3, 64)).astype(np.int32)
        buffer = torch.tensor(np.concatenate([steps] * 20 + [steps * 0] * 30))
        expert_of, _, _ = eplb.ours(buffer, 128, 16, None, 2, eplb.names.deepseek)
        placement = Placement(expert_of.reshape(3, 8, 16).numpy(), nodes=2)
        assert placement.survives("node") and max(map(placement.balance, steps)) < 1.03

    def test_elastic_ep_keeps_sglangs_algorithm_and_says_so(self, eplb, caplog):
        manager = sglang("elastic_ep.elastic_ep").ElasticEPStateManager
        manager.instance = lambda: SimpleNamespace(active_ranks=torch.tensor([1, 1, 0, 1, 1, 1, 1, 1]))
        arguments = (self.loads(), 80, 10, None, 1, eplb.names.elasticity_aware)
        assert torch.equal(eplb.ours(*arguments)[0], eplb.theirs(*arguments)[0])
        assert "leaves the EPLB algorithm elasticity_aware to SGLang" in caplog.text

    def test_other_arguments_are_refused(self, version):
        algorithms = sglang("eplb.eplb_algorithms")
        algorithms.rebalance_experts = theirs = lambda statistics: None
        with pytest.raises(InterfaceError, match="rebalance_experts takes statistics"):
            apply("experts")
        assert algorithms.rebalance_experts is theirs
