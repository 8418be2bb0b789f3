"""All that the part `elastic` reaches for is in the wheel. Only a GPU or an opt-in server could import that code."""

import ast
import functools
from pathlib import Path

import pytest

from eeexec.frameworks.vllm import _elastic, _elastic_part
from eeexec.frameworks.vllm._elastic import _worker
from tests import peers
from tests.vllm.official import NEWEST

pytestmark = pytest.mark.interface

CORE = "vllm.v1.engine.core"
# The module that defines the attributes of each object, by what the adapter calls that object.
OWNERS = {
    "core": CORE,
    "_core": CORE,
    "scheduler": "vllm.v1.core.sched.scheduler",
    "executor": _worker.EXECUTE,
    "_executor": _worker.EXECUTE,
    "stale": _worker.EXECUTE,
    "worker": "vllm.v1.worker.gpu_worker vllm.v1.worker.worker_base",
    "parallel": "vllm.config.parallel",
    "parallel_config": "vllm.config.parallel",
    "_parallel_config": "vllm.config.parallel",
    "_client": "vllm.v1.engine.core_client",
    "handshakes": "vllm.distributed.elastic_ep.external_elastic_ep",
    "gate": "vllm.entrypoints.serve.elastic_ep.middleware",
}


@functools.cache
def defined(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name) | ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def reached_for():
    """(modules, name)"""
    for module, names in (*_elastic_part._NEEDS.items(), *_worker.FENCED.items()):
        yield from ((module, name.rpartition(".")[2]) for name in names)
    for path in Path(_elastic.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name) if owner in OWNERS:
                    yield OWNERS[owner], name
                case ast.Attribute(value=ast.Name(id="self"), attr=name) if path.stem == "_core":
                    if name not in defined(path):
                        yield CORE, name


def missing(version):
    root = peers.wheel("vllm", version)

    def has(module, name):
        path = root.joinpath(*module.split(".")).with_suffix(".py")
        return path.exists() and name in defined(path)

    return {name for modules, name in reached_for() if not any(has(module, name) for module in modules.split())}


def test_the_newest_wheel_has_it_all():
    assert missing(NEWEST) == set()
    for patch in _elastic_part.PATCHES:
        path = peers.wheel("vllm", NEWEST).joinpath(*patch.module.split("."))
        assert path.is_dir() or path.with_suffix(".py").exists()


def test_an_older_wheel_lacks_something_that_the_part_checks_at_start():
    checked = {name.rpartition(".")[2] for names in _elastic_part._NEEDS.values() for name in names}
    assert missing("0.33.0") & checked
