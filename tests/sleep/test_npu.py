"""The NPU back end against the strict fake, and all that it called there against torch_npu's wheels."""

import ast
import inspect

import pytest

from eeexec import local
from tests.peers import wheel
from tests.sleep import fake_npu
from tests.sleep.worker import Worker, cycle_every_way

VERSIONS = ("2.11.0", "2.13.0")


def _on_the_fake(me):
    fake_npu.install().set_device(me.rank + 1)
    worker = Worker(me, "npu", tensors="cpu", reduce=fake_npu.mc2_all_reduce)
    found = {"output": cycle_every_way(me, worker), "refusals": []}
    found["devices"] = {group.device for group in fake_npu.communicators.values()}
    found["freed"] = worker.sleeper.sleep().freed_bytes
    worker.sleeper.wake()
    for behind_its_back in (worker.groups["ep"].destroy, lambda: worker.weights.release(False)):
        behind_its_back()
        with pytest.raises(RuntimeError) as caught:
            worker.graphs.replay(4, worker.input)
        found["refusals"].append(str(caught.value))
    return {**found, "calls": fake_npu.calls}


@pytest.fixture(scope="module")
def ranks():
    return local.run(_on_the_fake, 2)


def test_every_kind_of_cycle_works_on_each_ranks_own_device(ranks):
    assert ranks[0]["output"] == ranks[1]["output"]
    assert [rank["devices"] for rank in ranks] == [{1}, {2}]
    assert ranks[0]["freed"] == 2 * 2**20


def test_the_fake_refuses_a_destroyed_group_and_a_stale_graph(ranks):
    group, graph = ranks[0]["refusals"]
    assert "is destroyed" in group and "stale graph" in graph


def _signature(node):
    """That of a function, or of a class's constructor, from its source."""
    if isinstance(node, ast.ClassDef):
        return _method(node, "__init__") or _method(node, "__new__")
    arguments = node.args
    parameter, first_default = inspect.Parameter, len(arguments.args) - len(arguments.defaults)
    return inspect.Signature(
        parameter(a.arg, parameter.POSITIONAL_OR_KEYWORD, default=parameter.empty if i < first_default else None)
        for i, a in enumerate(arguments.args)
    )


def _method(cls, name):
    for node in cls.body:
        if getattr(node, "name", None) == name:
            signature = _signature(node)
            return signature.replace(parameters=list(signature.parameters.values())[1:])
    return None


class Published:
    """What a wheel defines in `torch_npu.npu`, and how its own Python uses its compiled classes."""

    def __init__(self, version):
        root = wheel("torch-npu", version) / "torch_npu"
        modules = ("__init__", "utils", "memory", "streams", "graphs")
        trees = [ast.parse((root / "npu" / f"{name}.py").read_text()) for name in modules]
        (exported,) = (n.value for n in trees[0].body if ast.unparse(n).startswith("__all__ ="))
        exported = ast.literal_eval(exported)
        self.defined = {n.name: n for tree in trees for n in tree.body if getattr(n, "name", "") in exported}
        users = ("_init/registry/distributed.py", "profiler/profiler_interface.py")
        self.uses = [node for name in users for node in ast.walk(ast.parse((root / name).read_text()))]

    def accepts(self, name, positional, keywords):
        if name.startswith("Options."):
            assigned = {ast.unparse(node.targets[0]) for node in self.uses if isinstance(node, ast.Assign)}
            return name.replace("Options", "pg_options") in assigned
        compiled = {"ProcessGroupHCCL": "torch_npu._C._distributed_c10d.", "get_hccl_comm_name": "."}
        if name in compiled:
            calls = (node for node in self.uses if isinstance(node, ast.Call))
            spelled = compiled[name] + name
            return any(
                ast.unparse(c.func).endswith(spelled)
                and len(c.args) == positional
                and set(keywords) <= {keyword.arg for keyword in c.keywords}
                for c in calls
            )
        owner, _, method = name.partition(".")
        try:
            signature = _method(self.defined[owner], method) if method else _signature(self.defined[owner])
            signature.bind(*range(positional), **dict.fromkeys(keywords))
        except (KeyError, AttributeError, TypeError):
            return False
        return True


@pytest.mark.parametrize("version", VERSIONS)
def test_every_call_fits_the_published_wheel(ranks, version):
    published, calls = Published(version), ranks[0]["calls"]
    assert {name for name, _, _ in calls} > set(fake_npu.NPU)
    drop_in = {("synchronize", 0, ()), ("mem_get_info", 0, ())}
    assert [call for call in calls | drop_in if not published.accepts(*call)] == []
    wrong = [
        ("ACLGraph", 0, ()),
        ("set_device", 0, ()),
        ("graph", 1, ("mempool",)),
        ("NPUGraph.launch", 0, ()),
        ("Options.group_name", 0, ()),
        ("ProcessGroupHCCL", 3, ()),
    ]
    assert [call for call in wrong if published.accepts(*call)] == []
