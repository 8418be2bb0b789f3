"""A KV connector for vLLM: `EEPLAN=kv`, or `kv_connector="EeplanConnector"` with this `kv_connector_module_path`.

Decode pulls. When a prefill request finishes, its ranks hold its blocks and its scheduler answers with an
offer, which the proxy passes on as `kv_transfer_params`. Decode's scheduler checks the offer and allocates
blocks; each of its ranks then binds the two block tables and fetches its part. The holds end, and vLLM frees
their blocks, when all is read, when decode gives up or when their lease ends. `eeplan._handoff` decides all that.

vLLM makes one connector in the scheduler and one in each worker, so the class has two sides. It must derive
from vLLM's base classes, and so is put together when it is first asked for.
"""

import functools
import inspect
import os
from typing import Any

from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm._scheduler import SchedulerSide
from eeexec.frameworks.vllm._stats import Data, Observations, PromMetrics, stats_of
from eeexec.frameworks.vllm._versions import BASE, CONNECTORS, NEWER_HOOKS
from eeexec.frameworks.vllm._worker import WorkerSide
from eeexec.transports._installed import first_installed
from eeplan._handoff._instance import Instance
from eeplan._handoff._launch import NAME
from eeplan._handoff._options import Options
from eeplan._handoff._orders import Orders


def _options(transfer_config: Any) -> Options:
    """vLLM logs its flags, so a secret may come from the environment instead."""
    return Options.read(transfer_config.kv_connector_extra_config, os.environ.get("EEPLAN_SECRET"))


class _BothSides(SchedulerSide, WorkerSide):
    def get_kv_connector_stats(self) -> Any:
        data = self._observations.take()
        return stats_of(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: Data | None = None) -> Any:
        return stats_of(data)

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(metric_types, labelnames, per_engine_labelvalues)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        access = need("vllm", "vllm.config.kv_transfer:KVCacheAccess")
        device = need("vllm", "vllm.platforms:current_platform").device_type
        transport = first_installed(_options(kv_transfer_config).transports(device))
        return access.IN_PROCESS if transport == "torch" else access.REGISTERS


def _parameters(owner: type, name: str) -> list[str] | None:
    """None for a property."""
    member = getattr(owner, name)
    return list(inspect.signature(member).parameters) if callable(member) else None


def _check(base: type, hma: type) -> None:
    """A hook that vLLM has renamed would never be called, and one with other parameters would be misread."""
    for name in dir(_BothSides):
        owner = next((each for each in (base, hma) if hasattr(each, name)), None)
        if name.startswith("_") or (owner is None and name in NEWER_HOOKS):
            continue
        if owner is None:
            raise unknown("vllm", f"{base.__name__} has no {name}")
        theirs = _parameters(owner, name)
        if theirs != _parameters(_BothSides, name):
            taken = ", ".join(parameter for parameter in theirs or () if parameter != "self")
            raise unknown("vllm", f"{base.__name__}.{name} takes {taken or 'nothing'}")


@functools.cache
def _derive(base: Any, hma: Any) -> type:
    _check(base, hma)

    class EeplanConnector(_BothSides, base, hma):  # type: ignore[misc]
        """Moves KV caches between vLLM instances of any two layouts."""

        __qualname__ = NAME
        _cache_hit_source = need("vllm", f"{BASE}:CacheHitSource.P2P")

        @reading("vllm")
        def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
            base.__init__(self, vllm_config, role, kv_cache_config)
            options = _options(vllm_config.kv_transfer_config)
            observations = Observations()
            SchedulerSide.__init__(self, vllm_config, kv_cache_config, options, observations)
            WorkerSide.__init__(self, vllm_config, kv_cache_config, options, observations)

    if inspect.isabstract(EeplanConnector):
        raise unknown("vllm", f"a connector must define {', '.join(sorted(EeplanConnector.__abstractmethods__))}")
    need("vllm", f"{BASE}:KVConnectorMetadata").register(Orders)
    need("vllm", f"{BASE}:KVConnectorHandshakeMetadata").register(Instance)
    factory = need("vllm", f"{CONNECTORS}.factory:KVConnectorFactory")
    if NAME not in factory._registry:  # A MultiConnector looks its children's statistics up by name.
        factory.register_connector(NAME, __name__, NAME)
    return EeplanConnector


def __getattr__(name: str) -> type:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; its connector is {NAME}")
    base = need("vllm", f"{BASE}:KVConnectorBase_V1", "vllm_config", "role", "kv_cache_config")
    return _derive(base, need("vllm", f"{BASE}:SupportsHMA"))
