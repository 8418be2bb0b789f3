"""The part `kv`: a configuration that names vLLM's NIXL connector, or ours with no module path, gets ours."""

import functools
import importlib
from types import ModuleType
from typing import Any

from eeexec.frameworks._interface import reading
from eeexec.frameworks._plugin import Patch

_OUR_MODULE = "eeexec.frameworks.vllm.connector"
_NIXL_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"


def _choose(config: Any) -> None:
    from eeplan._handoff._launch import NAME, NIXL_NAMES, is_replaced  # Listing the parts must not load eeplan.

    if is_replaced(config.kv_connector, config.kv_connector_module_path):
        if config.kv_connector in NIXL_NAMES:  # The host is set up for that engine.
            config.kv_connector_extra_config.setdefault("transport", "nixl")
        config.kv_connector = NAME
        config.kv_connector_module_path = _OUR_MODULE
    if config.kv_connector != "MultiConnector":
        return
    children = config.kv_connector_extra_config.get("connectors", [])
    if any(child.get("kv_connector") == NAME for child in children):  # A fleet in migration wants both.
        for child in children:
            if child.get("kv_connector") in NIXL_NAMES and child.get("kv_connector_module_path") is None:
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
    from eeplan._handoff._launch import NAME

    getattr(importlib.import_module(_OUR_MODULE), NAME)


PATCHES = (
    Patch("vllm.config.kv_transfer", "NixlConnector in --kv-transfer-config", _replace_connector),
    Patch(
        "vllm.distributed.kv_transfer.kv_connector.factory", "the connector that the factory makes", _check_connector
    ),
)
