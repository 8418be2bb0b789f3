"""Runs pieces of a wheel's source without importing its package."""

import __future__

import ast
import functools
import sys
from contextlib import contextmanager
from types import ModuleType


def module(name, **contents):
    made = ModuleType(name)
    vars(made).update(contents)
    return made


def with_packages(modules):
    """`modules` and the packages above them, each an attribute of its parent."""
    tree = {m.__name__: m for m in modules}
    for name in list(tree):
        while "." in name:
            parent, _, last = name.rpartition(".")
            setattr(tree.setdefault(parent, module(parent)), last, tree[name])
            name = parent
    return list(tree.values())


@contextmanager
def installed(modules):
    """Put `modules` in `sys.modules` for a while."""
    before = {m.__name__: sys.modules.get(m.__name__) for m in modules}
    sys.modules.update({m.__name__: m for m in modules})
    try:
        yield
    finally:
        for name, old in before.items():
            if old is None:
                del sys.modules[name]
            else:
                sys.modules[name] = old


def run_file(into, path):
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(into))


@functools.cache
def _compiled(path, names):
    nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    first = {node.name: node for node in reversed(nodes)}
    tree = ast.Module([first[name] for name in names], [])
    return compile(tree, path, "exec", __future__.annotations.compiler_flag)


def definitions(path, names, scope):
    """The named functions and classes of a file, defined in `scope`."""
    exec(_compiled(path, tuple(names)), scope)
    return {name: scope[name] for name in names}
