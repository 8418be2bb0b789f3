"""`python -m tests.peers.ascend_kv_units CHECKOUT` runs the layerwise connector's unit tests from a vllm-ascend
checkout, with its own helpers and with ours, and counts the tests that reach a helper."""

import enum
import importlib
import importlib.machinery
import runpy
import sys
import unittest
from pathlib import Path
from types import ModuleType
from unittest import mock

from eeexec.frameworks.vllm_ascend import kv_transfer as ours
from tests.peers import wheel

CONNECTOR = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector"
UTILS = "vllm_ascend.distributed.kv_transfer.utils.utils"
TESTS = "tests/ut/kv_offload/test_mooncake_layerwise_connector.py"
KNOWN = {
    "KVConnectorRole": enum.Enum("KVConnectorRole", ["SCHEDULER", "WORKER"]),
    "GET_META_MSG": b"get_meta_msg",
    "round_down": lambda number, unit: number // unit * unit,
    "extract_layer_index": lambda name, *_: int(name.rpartition(".")[2]),
}


class _Base:
    def __init__(self, *args, **options):
        pass

    def __init_subclass__(cls, **options):
        pass


class _StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        made = type(name, (_Base,), {}) if name[0].isupper() else mock.MagicMock(name=name)
        return vars(self).setdefault(name, KNOWN.get(name, made))


class _Importer:
    """The connector and its helpers come from the wheel. Everything else of the frameworks is a stand-in."""

    def __init__(self, whose):
        self.whose, self.calls = whose, 0

    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("vllm", "vllm_ascend", "mooncake", "msgspec", "httpx"):
            return importlib.machinery.ModuleSpec(name, self, is_package=name not in (CONNECTOR, UTILS))
        return None

    def create_module(self, spec):
        return (ModuleType if spec.name in (CONNECTOR, UTILS) else _StandIn)(spec.name)

    def exec_module(self, module):
        if module.__name__ in (CONNECTOR, UTILS):
            path = wheel("vllm-ascend") / f"{module.__name__.replace('.', '/')}.py"
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        for name in ours.__all__:
            if module.__name__ == UTILS and hasattr(module, name):
                setattr(module, name, self._counted(getattr(ours if self.whose == "ours" else module, name)))
            elif module.__name__ == CONNECTOR and "split" in name and self.whose == "ours":
                setattr(module.MooncakeLayerwiseConnectorWorker, f"_{name}", self._counted(getattr(ours, name)))

    def _counted(self, function):
        def call(*args, **options):
            self.calls += 1
            return function(*args, **options)

        return call


def main(checkout):
    outcomes = {}
    for whose in ("theirs", "ours"):
        importer = _Importer(whose)
        with mock.patch.dict(sys.modules), mock.patch.object(sys, "meta_path", [importer, *sys.meta_path]):
            for name, case in runpy.run_path(str(Path(checkout, TESTS))).items():
                for test in unittest.defaultTestLoader.loadTestsFromTestCase(case) if name.startswith("Test") else ():
                    importer.calls, result = 0, unittest.TestResult()
                    test.run(result)
                    outcomes.setdefault(str(test), []).append((result.errors + result.failures, importer.calls > 0))
    stuck = [name for name, ((faults, _), _) in outcomes.items() if faults]
    failed = [name for name, (_, (faults, _)) in outcomes.items() if faults and name not in stuck]
    for name in stuck + failed:
        print(
            "not runnable" if name in stuck else "FAILED",
            name,
            outcomes[name][name in failed][0][0][1].splitlines()[-1],
        )
    reached = sum(called for name, (_, (_, called)) in outcomes.items() if name not in stuck + failed)
    passed = len(outcomes) - len(stuck) - len(failed)
    print(f"{passed} passed ({reached} reach a drop-in), {len(failed)} failed, {len(stuck)} not runnable")
    return min(len(failed), 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
