"""Every call that eeplan makes on the simulated NPU, against torch_npu's wheels."""

import ast
import inspect

import pytest

from eeexec.experts import stage
from tests.devices import harness, simulator, work
from tests.peers import wheel
from tests.sleep.worker import Worker

VERSIONS = ("2.10.0", "2.13.0")
COMPILED = {
    "ProcessGroupHCCL": "torch_npu._C._distributed_c10d.",
    "get_hccl_comm_name": ".",
    "set_watchdog_status": ".",
    "batch_isend_irecv": "_group.",
    "abort_hccl_comm": ".",
}
USERS = (
    "__init__",
    "_init/registry/distributed",
    "profiler/profiler_interface",
    "npu/_recovery",
    "distributed/distributed_c10d",
)


def _use_everything(me):
    simulator.calls.clear()
    work.move_a_cache(me)
    worker = Worker(me.local, "npu")
    worker.sleeper.sleep()
    worker.sleeper.wake()
    worker.step()
    group = me.group()
    stage(work.SWAP, work.weights_of(me, work.SWAP.old), group, timeout=harness.LONG).switch()
    if me.rank == 0:
        work.launch_a_step(group)  # The peer never does, so this must be aborted.
        group.destroy()
        harness.eventually(lambda: ("abort_hccl_comm", 1, ()) in simulator.calls, "it was not aborted")
    return simulator.calls


@pytest.fixture(scope="module")
def calls():
    return harness.run(_use_everything, 2, "npu")[0][0]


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
        users = [path for name in USERS if (path := root / f"{name}.py").exists()]
        self.uses = [node for path in users for node in ast.walk(ast.parse(path.read_text()))]

    def accepts(self, name, positional, keywords):
        if name.startswith("Options."):
            assigned = {ast.unparse(node.targets[0]) for node in self.uses if isinstance(node, ast.Assign)}
            return name.replace("Options", "pg_options") in assigned
        if name in COMPILED:
            calls = (node for node in self.uses if isinstance(node, ast.Call))
            spelled = COMPILED[name] + name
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
def test_every_call_fits_the_published_wheel(calls, version):
    published = Published(version)
    assert {name for name, _, _ in calls} > {*simulator.API, *COMPILED} - {"Event"}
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
