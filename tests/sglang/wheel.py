"""An importable SGLang made from its wheel: a few modules whole, and of the others only names and signatures."""

import __future__

import ast
import dataclasses
import enum
import functools
import importlib.abc
import importlib.machinery
import sys
from contextlib import contextmanager

from tests import peers
from tests.peers import source

WHOLE = ("sglang.srt.disaggregation.base.conn", "sglang.srt.eplb.eplb_algorithms", "sglang.srt.utils.network")
WHOLE_CLASSES = ("KVTransferError", "TransferBackend", "KVClassType")
OURS = "eeexec.frameworks.sglang._kv._"  # These modules bind SGLang's classes when they load.


def _outline(nodes):
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.name in WHOLE_CLASSES:
            yield node
        elif isinstance(node, ast.ClassDef):
            node.body = [*_outline(node.body), ast.Pass()]
            node.bases, node.keywords, node.decorator_list = [], [], []
            yield node
        elif isinstance(node, ast.FunctionDef):
            node.body, node.decorator_list = [ast.Pass()], []
            node.args.defaults = [ast.Constant(None) for _ in node.args.defaults]
            node.args.kw_defaults = [ast.Constant(None) for _ in node.args.kw_defaults]
            yield node
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            yield node
        elif isinstance(node, ast.ImportFrom) and "get_kv_class" in [name.name for name in node.names]:
            node.names = [ast.alias("get_kv_class")]
            yield node


@functools.cache
def _outline_of(path):
    tree = ast.fix_missing_locations(ast.Module(list(_outline(ast.parse(path.read_bytes()).body)), []))
    return compile(tree, path, "exec", __future__.annotations.compiler_flag)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root):
        self._root = root

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "sglang":
            return None
        stem = self._root.joinpath(*name.split("."))
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if not stem.is_dir() and not file.exists():
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=file, is_package=stem.is_dir())
        if stem.is_dir():
            spec.submodule_search_locations.append(str(stem))
        return spec

    def exec_module(self, module):
        file = module.__spec__.origin
        if module.__name__.startswith((*WHOLE, "sglang.srt.environ")):
            source.run_file(module, file)
        elif file.exists():
            vars(module).update(Enum=enum.Enum, dataclasses=dataclasses)
            exec(_outline_of(file), vars(module))


def _forget():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("sglang", OURS))}


@contextmanager
def importable(version):
    finder = _Finder(peers.wheel("sglang", version))
    before = _forget()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        _forget()
        sys.modules.update(before)
