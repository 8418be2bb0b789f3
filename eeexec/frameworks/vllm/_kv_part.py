"""The part `kv`: a configuration that names vLLM's NIXL connector, or ours with no module path, gets ours."""

import functools
import importlib
from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import reading
from eeexec.frameworks._plugin import Patch

_OURS = "EeplanConnector"
_OUR_MODULE = "eeexec.frameworks.vllm.connector"
_NIXL = ("NixlConnector", "NixlPullConnector")
_NIXL_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"


def _choose(config: Any) -> None:
    """A connector with a module path stays as it is."""
    if config.kv_connector in (_OURS, *_NIXL) and config.kv_connector_module_path is None:
        if config.kv_connector in _NIXL:  # The host is set up for that engine.
            config.kv_connector_extra_config.setdefault("transport", "nixl")
        config.kv_connector = _OURS
        config.kv_connector_module_path = _OUR_MODULE
    if config.kv_connector != "MultiConnector":
        return
    children = config.kv_connector_extra_config.get("connectors", [])
    if any(child.get("kv_connector") == _OURS for child in children):  # A fleet in migration wants both.
        for child in children:
            if child.get("kv_connector") in _NIXL and child.get("kv_connector_module_path") is None:
                child["kv_connector_module_path"] = _NIXL_MODULE


@reading("vllm")
def _replace_connector(module: ModuleType) -> None:
    config_class = module.KVTransferConfig
    validate = config_class.__post_init__

    @functools.wraps(validate)
    def choose_and_validate(self: Any) -> None:
        _choose(self)
        validate(self)

    config_class.__post_init__ = choose_and_validate


def _check_connector(_: ModuleType) -> None:
    getattr(importlib.import_module(_OUR_MODULE), _OURS)


PATCHES = (
    Patch("vllm.config.kv_transfer", "NixlConnector in --kv-transfer-config", _replace_connector),
    Patch(
        "vllm.distributed.kv_transfer.kv_connector.factory", "the connector that the factory makes", _check_connector
    ),
)
