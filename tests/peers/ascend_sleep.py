"""vllm-ascend's sleep manager and its unit tests, run without vLLM or an NPU.

`python -m tests.peers.ascend_sleep CHECKOUT` runs the manager's tests from a checkout of vllm-ascend 0.23.0,
against its own manager and against ours.
"""

import ast
import functools
import logging
import runpy
import sys
import unittest
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from eeexec.frameworks.vllm_ascend import sleep as ours
from tests.peers import wheel

MANAGER = "vllm_ascend.device_allocator.sleep_mem_optimized"
TEST_FILES = (
    "tests/ut/device_allocator/test_sleep_mem_optimized.py",
    "tests/ut/compilation/a2/test_acl_graph.py",
    "tests/ut/worker/a2/test_worker_v1.py",
)


@dataclass
class GraphParams:
    events: dict
    workspaces: dict
    handles: dict
    attn_params: dict


class CudaGraphManager:
    def __init__(self):
        self.graphs = {4: "graph"}
        self._graphs_captured = True

    def release_graphs(self):
        self.graphs.clear()
        self._graphs_captured = False


def _globals(path):
    """The names that a file assigns at its top level, each with its value if that is a literal."""
    found = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = node.value.value if isinstance(node.value, ast.Constant) else None
    return found


@functools.cache
def _version_globals(version):
    """What tells the versions apart: the graph parameters and the anchor's name, of which each has one."""
    root = wheel("vllm-ascend", version) / "vllm_ascend"
    params = [name for name in _globals(root / "compilation/acl_graph.py") if name.endswith("_params")]
    constants = {name: value for name, value in _globals(root / "utils.py").items() if name.startswith("SLEEP_")}
    return params, constants


def _install(path, **names):
    """The module at `path`, made with its parents if need be."""
    if path not in sys.modules:
        sys.modules[path] = ModuleType(path)
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(_install(parent), name, sys.modules[path])
    vars(sys.modules[path]).update(names)
    return sys.modules[path]


def _forget():
    names = [name for name in sys.modules if name.partition(".")[0] in ("vllm", "vllm_ascend")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def framework(whose, version=None):
    """Empty stand-ins for the globals that a manager reaches for, with "ours" or "theirs" as the manager."""
    earlier = _forget()
    try:
        found = SimpleNamespace(groups={}, moe_methods={}, npu=mock.Mock(mem_get_info=lambda: (0, 0)))
        _install("vllm.config", VllmConfig=object, set_current_vllm_config=nullcontext)
        found.new_group = mock.Mock()
        _install(
            "vllm.distributed.parallel_state",
            _groups=found.groups,
            get_world_group=lambda: SimpleNamespace(local_rank=3),
            init_model_parallel_group=found.new_group,
        )
        _install("vllm.v1.worker.gpu.cudagraph_utils", CudaGraphManager=CudaGraphManager)
        _install("vllm.logger", logger=logging.getLogger("vllm"))
        _install("vllm.utils.mem_constants", GiB_bytes=2**30)
        _install("vllm_ascend.ops.fused_moe.moe_comm_method", _MoECommMethods=found.moe_methods)
        found.params, constants = _version_globals(version)
        _install("vllm_ascend.utils", **constants)
        params = dict.fromkeys(found.params)
        found.acl_graph = _install("vllm_ascend.compilation.acl_graph", _acl_graph_wrappers=[], **params)
        found.module = ours if whose == "ours" else ModuleType(MANAGER)
        if whose == "theirs":
            source = wheel("vllm-ascend", version) / f"{MANAGER.replace('.', '/')}.py"
            exec(compile(source.read_text(), source, "exec"), vars(found.module))
        sys.modules[MANAGER] = _install("vllm_ascend.device_allocator").sleep_mem_optimized = found.module
        with mock.patch.object(torch, "npu", found.npu, create=True):
            yield found
    finally:
        _forget()
        sys.modules.update(earlier)


def _unit_tests(checkout, module):
    """(name, function) for each test that uses a manager. Its file's other tests need all of vLLM."""
    whole_file, *mixed_files = (checkout / name for name in TEST_FILES)
    yield from ((name, test) for name, test in runpy.run_path(whole_file).items() if name.startswith("test_"))
    names = {**vars(mock), "torch": torch, "GraphParams": GraphParams}
    names["AclGraphSleepWakeupManager"] = module.AclGraphSleepWakeupManager
    for path in mixed_files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and "SleepWakeupManager" in ast.unparse(node):
                exec(compile(ast.Module([node], []), path, "exec"), names)
                yield node.name, lambda test=names[node.name]: test(unittest.TestCase())


def main(checkout):
    failures = 0
    for whose in ("theirs", "ours"):
        with framework(whose) as found:
            for name, test in _unit_tests(Path(checkout), found.module):
                try:
                    test()
                    print(f"{whose}: passed {name}")
                except Exception as error:
                    failures += 1
                    print(f"{whose}: FAILED {name}: {error!r}")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
