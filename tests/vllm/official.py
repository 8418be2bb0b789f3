"""The official wheel's scheduler, block manager and connector interface, run without vLLM's dependencies."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import logging
import sys
import threading
from types import SimpleNamespace
from unittest import mock

from tests import peers

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
# Modules that begin so are the wheel's. Each of vLLM's others is a mock, but for what `FAKES` gives it.
REAL = (
    "vllm.v1.core", "vllm.v1.kv_cache_", "vllm.v1.request", "vllm.v1.outputs", "vllm.v1.token_buffer",
    "vllm.v1.metrics.stats",
    "vllm.v1.metrics.cache_hit_source", "vllm.utils.math_utils", "vllm.config.kv_transfer", f"{CONNECTORS}.base",
    f"{CONNECTORS}.factory", f"{CONNECTORS}.utils", f"{CONNECTORS}.v1.base", f"{CONNECTORS}.v1.metrics",
    f"{CONNECTORS}.v1.multi_connector",
)  # fmt: skip
# The 0.32.0 wheel is left to the real servers: it is a large download, and has the interface of 0.33.0.
VERSIONS = [version for version in peers.versions("vllm") if version != "0.32.0"]
NEWEST = VERSIONS[-1]
groups = threading.local()  # A rank's process groups, while it registers its caches.


class Logger(logging.Logger):
    info_once = warning_once = debug_once = logging.Logger.debug


FAKES = {
    "vllm.distributed.kv_transfer.kv_transfer_state": {"_KV_CONNECTOR_AGENT": None},
    "vllm.model_executor.layers.mamba.mamba_utils": {"is_conv_state_dim_first": lambda: True},
    "vllm.config.utils": {"config": dataclasses.dataclass},
    "vllm.distributed.parallel_state": {
        f"get_{axis}_group": functools.partial(getattr, groups, axis) for axis in ("tp", "pcp", "pp")
    },
    "vllm.envs": {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": True},
    "vllm.logger": {"init_logger": lambda name: Logger(name, logging.CRITICAL)},
    "vllm.utils": {"length_from_prompt_token_ids_or_embeds": lambda ids, embeds: len(ids)},
    "vllm.utils.gc_utils": {"gc_untrack": lambda value: value, "untracked_list": list},
    "vllm.utils.import_utils": {
        "resolve_obj_by_qualname": lambda _: sys.modules["vllm.v1.core.kv_cache_planning"].DefaultKVCacheConfigBuilder
    },
    "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1"},
    "vllm.utils.torch_utils": {"get_dtype_size": lambda dtype: dtype.itemsize},
    "vllm.v1.attention.backend": {"MultipleOf": type("MultipleOf", (), {})},
    "vllm.v1.engine": {"EngineCoreOutput": SimpleNamespace, "EngineCoreOutputs": SimpleNamespace},
    "vllm.v1.hisparse.layout": {"get_hisparse_kv_cache_groups": lambda *_: None},
    "vllm.v1.structured_output.request": {
        "StructuredOutputRequest": SimpleNamespace(from_sampling_params=lambda _: None)
    },
    "vllm.v1.utils": {"ConstantList": lambda items: items, "record_function_or_nullcontext": contextlib.nullcontext},
}


class Importer:
    def __init__(self, version):
        self._root = peers.wheel("vllm", version)

    def find_spec(self, name, path, target=None):
        if name.startswith(REAL) or name == f"{CONNECTORS}.v1":
            return importlib.machinery.PathFinder.find_spec(name, path)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if _is_vllms(name) else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__path__ = [str(self._root.joinpath(*module.__name__.split(".")))]
        module.__getattr__ = functools.cache(_mock)
        vars(module).update(FAKES.get(module.__name__, {}))


def _mock(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.MagicMock(name=name)


def _is_vllms(name):
    return name.partition(".")[0] in ("vllm", "prometheus_client")


@contextlib.contextmanager
def importable(version=NEWEST):
    saved = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_vllms(name)}
    sys.meta_path.insert(0, importer := Importer(version))
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in list(filter(_is_vllms, sys.modules)):
            del sys.modules[name]
        sys.modules.update(saved)
