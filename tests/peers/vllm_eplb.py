"""vLLM's own EPLB policy package, run from its wheel without the rest of vLLM."""

import ast
import contextlib
import importlib
import sys
import types
import typing

from tests.peers import wheel


@contextlib.contextmanager
def policies(version=None):
    """`vllm.distributed.eplb.policy`, importable inside the block. Its parent packages are left empty."""
    root = wheel("vllm", version)
    saved = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "vllm"}
    try:
        for name in (
            "vllm",
            "vllm.config",
            "vllm.config.parallel",
            "vllm.distributed",
            "vllm.distributed.eplb",
        ):
            module = sys.modules[name] = types.ModuleType(name)
            module.__path__ = [str(root.joinpath(*name.split(".")))]
        sys.modules["vllm.config.parallel"].EPLBPolicyOption = definition(
            "config/parallel.py", "EPLBPolicyOption", version, Literal=typing.Literal
        )
        yield importlib.import_module("vllm.distributed.eplb.policy")
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "vllm"]:
            del sys.modules[name]
        sys.modules.update(saved)


def definition(path, name, version=None, **namespace):
    """One top-level function or constant of a vLLM module, evaluated in `namespace`."""
    for node in ast.parse((wheel("vllm", version) / "vllm" / path).read_text()).body:
        if name in (getattr(node, "name", None), *(ast.unparse(t) for t in getattr(node, "targets", ()))):
            exec(compile(ast.Module([node], []), path, "exec"), namespace)
            return namespace[name]
    raise LookupError(f"vllm/{path} defines no {name}")
