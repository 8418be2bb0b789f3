"""A KV connector for vLLM: `kv_connector="EeplanConnector"`, `kv_connector_module_path` this module.

Decode pulls. When a prefill request finishes, its ranks hold its blocks and its scheduler answers with an
offer, which the proxy passes on as `kv_transfer_params`. Decode's scheduler checks the offer and allocates
blocks; each of its ranks then binds the two block tables and fetches its part. The holds end, and vLLM frees
their blocks, when all is read, when decode gives up or when they expire.

vLLM makes one connector in the scheduler and one in each worker, so the class has two sides. It must derive
from vLLM's base classes, and so is put together when it is first asked for.
"""

import functools
import inspect
from typing import Any

from eeexec.frameworks._interface import need, reading, unknown
from eeexec.frameworks.vllm._messages import Instance, Orders
from eeexec.frameworks.vllm._scheduler import SchedulerSide
from eeexec.frameworks.vllm._worker import BASE, Options, WorkerSide

# They came with vLLM 0.33.0. Only a transport that registers the cache's memory cannot do without them.
_SLEEP_HOOKS = ("unregister_kv_caches", "restore_kv_caches")


def _check(base: type, hma: type) -> None:
    """A hook that vLLM has renamed would never be called, and one with other parameters would be misread."""
    for name, ours in (vars(SchedulerSide) | vars(WorkerSide)).items():
        theirs = getattr(base, name, None) or getattr(hma, name, None)
        if name.startswith("_") or (theirs is None and name in _SLEEP_HOOKS):
            continue
        if theirs is None:
            raise unknown("vllm", f"{base.__name__} has no {name}")
        if (taken := list(inspect.signature(theirs).parameters)) != list(inspect.signature(ours).parameters):
            raise unknown("vllm", f"{base.__name__}.{name} takes {', '.join(taken[1:]) or 'nothing'}")


@functools.cache
def _derive(base: Any, hma: Any) -> type:
    _check(base, hma)

    class EeplanConnector(SchedulerSide, WorkerSide, base, hma):  # type: ignore[misc]
        """Moves KV caches between vLLM instances of any two layouts."""

        __qualname__ = "EeplanConnector"
        _cache_hit_source = need("vllm", f"{BASE}:CacheHitSource.P2P")

        @reading("vllm")
        def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
            base.__init__(self, vllm_config, role, kv_cache_config)
            options = Options.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
            sleeps = vllm_config.model_config.enable_sleep_mode
            if sleeps and options.transport != "torch" and not all(hasattr(base, name) for name in _SLEEP_HOOKS):
                raise unknown("vllm", f"it does not tell a connector of a sleep, which {options.transport} must know")
            SchedulerSide.__init__(self, vllm_config, kv_cache_config)
            WorkerSide.__init__(self, vllm_config, kv_cache_config, options)

    if inspect.isabstract(EeplanConnector):
        raise unknown("vllm", f"a connector must define {', '.join(sorted(EeplanConnector.__abstractmethods__))}")
    need("vllm", f"{BASE}:KVConnectorMetadata").register(Orders)
    need("vllm", f"{BASE}:KVConnectorHandshakeMetadata").register(Instance)
    return EeplanConnector


def __getattr__(name: str) -> type:
    if name != "EeplanConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; its connector is EeplanConnector")
    base = need("vllm", f"{BASE}:KVConnectorBase_V1", "vllm_config", "role", "kv_cache_config")
    return _derive(base, need("vllm", f"{BASE}:SupportsHMA"))
