"""The modules of vllm-ascend and vLLM that meet eeplan, from their wheels. All their others are stubs."""

import dataclasses
import enum
import functools
import logging
import threading
from contextlib import nullcontext
from typing import Literal

from tests import peers
from tests.peers.partly import Importer

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
REAL = (
    "vllm.plugins",
    "vllm.distributed.eplb.policy",
    "vllm.config.kv_transfer",
    "vllm.v1.metrics.cache_hit_source",
    f"{CONNECTORS}.factory",
    f"{CONNECTORS}.v1.base",
    "vllm_ascend.ascend_forward_context",
    "vllm_ascend._build_info",
    "vllm_ascend.device.device_config",
    "vllm_ascend.device.hardware",
    "vllm_ascend.device.hardware_profile",
    "vllm_ascend.device_allocator.sleep_mem_optimized",
    "vllm_ascend.distributed.eplb.eplb_state",
    "vllm_ascend.distributed.eplb.policy",
    "vllm_ascend.eplb.core",
    "vllm_ascend.platform",
    "vllm_ascend.quantization.quant_type",
    "vllm_ascend.worker.v2.eplb",
    "vllm_ascend.worker.worker",
)
groups = threading.local()  # A rank's process groups.


class Logger(logging.Logger):
    info_once = warning_once = debug_once = logging.Logger.debug


def importer(version, real=REAL, **fakes):
    """Every vllm-ascend gets the newest vLLM: that of 0.23 is not among the tested."""
    roots = {
        "vllm": peers.wheel("vllm", peers.versions("vllm")[-1]),
        "vllm_ascend": peers.wheel("vllm-ascend", version),
    }
    roots |= dict.fromkeys(("torch_npu", "numba", "scipy"))
    logger = Logger("vllm", logging.CRITICAL)
    given = {
        "vllm.config": {"set_current_vllm_config": nullcontext},
        "vllm.config.parallel": {"EPLBPolicyOption": Literal["default"]},
        "vllm.config.utils": {"config": dataclasses.dataclass},
        "vllm.distributed.parallel_state": {
            f"get_{axis}_group": functools.partial(getattr, groups, axis) for axis in ("tp", "pcp", "pp", "dcp")
        },
        "vllm.envs": {"VLLM_PLUGINS": None},
        "vllm.logger": {"init_logger": lambda name: logger, "logger": logger},
        "vllm.utils.mem_constants": {"GiB_bytes": 2**30},
        "vllm_ascend.utils": {"get_ascend_device_type": lambda: enum.Enum("AscendDeviceType", "A2").A2},
    }
    for module, names in fakes.items():
        given[module] = given.get(module, {}) | names
    return Importer(roots, real, given)
