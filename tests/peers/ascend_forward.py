"""vllm-ascend's forward context, run from its wheel with stand-ins for vLLM and the NPU.

`python -m tests.peers.ascend_forward CHECKOUT` runs its unit tests from a vllm-ascend checkout, against its own
code and against ours.
"""

import ast
import bisect
import enum
import importlib
import importlib.machinery
import logging
import math
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace as NS

import pytest

from tests.peers import versions, wheel
from tests.peers.source import definitions, installed, module, run_file, with_packages

HOST = "vllm_ascend.ascend_forward_context"
HOOK = "set_additional_forward_context"
Device = enum.Enum("Device", ["A2", "A3", "A5", "_310P", "A6"])
GraphMode = enum.Enum("CUDAGraphMode", ["NONE", "FULL", "PIECEWISE", "FULL_AND_PIECEWISE"])

HOST_LINES = """
from eeexec.frameworks.vllm_ascend.forward_context import (
    select_moe_comm_method,
    set_ascend_forward_context,
    set_mc2_mask,
    set_mc2_tokens_capacity,
)
"""
PLATFORM_LINES = """
from eeexec.frameworks.vllm_ascend.forward_context import set_additional_forward_context

NPUPlatform.set_additional_forward_context = staticmethod(set_additional_forward_context)
"""


class Context:
    def __init__(self, dp_metadata, additional_kwargs):
        self.dp_metadata, self.additional_kwargs = dp_metadata, additional_kwargs


class Engine:
    """The answers of the stand-ins. `configure` sets them and gives the matching vllm_config."""

    context = platform_hook = profiles = None
    device = Device.A3

    def adopt(self):
        """Add the released import lines to its sources."""
        exec(HOST_LINES, vars(self.host))
        exec(PLATFORM_LINES, vars(self.platform))

    def import_host(self):
        self.host = importlib.import_module(HOST)

    def configure(
        self,
        device="a3",
        tp=1,
        dp=1,
        pp=1,
        pcp=1,
        experts=256,
        top_k=8,
        expert_parallel=True,
        quantization=None,
        max_batched_tokens=8192,
        max_requests=256,
        decode_tokens=1,
        graph_sizes=(),
        prefill_mc2=False,
        fused_mc2=0,
        flashcomm1=False,
        flashcomm2=False,
        draft=None,
        mega_moe=False,
        deepgemm=False,
        lora=False,
        v2=False,
    ):
        """Takes the fields of `step.Config`. `self.draft_config` becomes the draft's own vllm_config."""
        self.device = Device[{"310p": "_310P"}.get(device, device.upper())]
        self.tp, self.dp_group, self.ep_group = tp, NS(world_size=dp), NS(world_size=tp * dp * pcp)
        self.mega_moe, self.deepgemm, self.ep_group._deepgemm_supported = mega_moe, deepgemm, True
        self.moe, self.drafter_moe = bool(experts), bool(draft and draft.experts)
        self.fuses, self.flashcomm1, self.flashcomm2 = draft is None or draft.fuses, flashcomm1, flashcomm2
        self.enable_prefill_mc2, self.enable_fused_mc2 = prefill_mc2, fused_mc2
        self.envs.VLLM_USE_V2_MODEL_RUNNER = v2

        def model(experts, top_k):
            text = NS(num_experts_per_tok=top_k, quantize=quantization)
            return NS(hf_text_config=text, get_num_experts=lambda: experts, enforce_eager=False)

        config = NS(
            model_config=model(experts, top_k),
            speculative_config=draft
            and NS(draft_model_config=model(draft.experts, draft.top_k), num_speculative_tokens=decode_tokens - 1),
            lora_config=NS() if lora else None,
            kv_transfer_config=None,
            parallel_config=NS(
                enable_expert_parallel=expert_parallel,
                tensor_parallel_size=tp,
                pipeline_parallel_size=pp,
                prefill_context_parallel_size=pcp,
                decode_context_parallel_size=1,
                world_size_across_dp=tp * dp * pp * pcp,
            ),
            scheduler_config=NS(max_num_batched_tokens=max_batched_tokens),
            compilation_config=NS(
                cudagraph_capture_sizes=list(graph_sizes),
                max_cudagraph_capture_size=max(graph_sizes, default=0),
                decode_cudagraph_capture_request_sizes=None,
                cudagraph_mode=GraphMode.FULL,
            ),
            get_decode_cudagraph_query_lens=lambda query_len: {query_len: max_requests},
            use_v2_model_runner=v2,
        )
        self.draft_config = None
        if draft:
            draft_model = config.speculative_config.draft_model_config
            self.draft_config = NS(**vars(config) | {"model_config": draft_model})
        if self.profiles:
            profile = self.profiles.get_hardware_profile(self.profiles.AscendDeviceType[self.device.name])
            self.profiles._CURRENT_HARDWARE_PROFILE = profile
            if draft:
                kinds = [self.host.QuantType[name.upper()] for name in draft.quantizations]
                draft_model.draft_moe_quant_types = {f"layer{index}": kind for index, kind in enumerate(kinds)}
        self.host._mc2_tokens_capacity = self.host._reserved_mc2_mask = None
        self.host.set_mc2_tokens_capacity(config, max_requests, decode_tokens)
        self.host.set_mc2_mask(config, "cpu")
        return config

    @contextmanager
    def set_forward_context(self, attn_metadata, vllm_config, num_tokens=None, num_tokens_across_dp=None, **_):
        """As vLLM's: only a MoE target with several dp ranks has dp metadata."""
        dp, extras, outer = None, {}, self.context
        if num_tokens_across_dp is not None and self.moe and self.dp_group.world_size > 1:
            dp = NS(num_tokens_across_dp_cpu=num_tokens_across_dp)
        if self.platform_hook:
            extras = self.platform_hook(attn_metadata, vllm_config, dp, num_tokens, num_tokens_across_dp)
        self.context = Context(dp, extras)
        try:
            yield
        finally:
            self.context = outer


def _profile_modules(root, engine, utils):
    """What a release with hardware profiles imports besides: its own code, but for the detection of the device."""
    hardware = module("vllm_ascend.device.hardware")
    run_file(hardware, root / "device/hardware.py")
    detected = NS(_device_type=hardware.AscendDeviceType.A3)
    detection = module("vllm_ascend.device.device_config", get_device_config=lambda: detected)
    engine.profiles = module("vllm_ascend.device.hardware_profile")
    with installed(with_packages([hardware, detection, engine.profiles])):
        run_file(engine.profiles, root / "device/hardware_profile.py")
    quant_types = module("vllm_ascend.quantization.quant_type")
    run_file(quant_types, root / "quantization/quant_type.py")

    scaling = module("vllm_ascend.quantization.utils", IntEnum=enum.IntEnum)
    vars(scaling).update({name: value for name, value in vars(engine.profiles).items() if name[0] != "_"})
    names = ["DynamicMXQuantScaleAlg", "get_dynamic_mx_quant_scale_alg"]
    definitions(root / "quantization/utils.py", names, vars(scaling))
    utils |= definitions(root / "utils.py", ["get_pcp_profile_num_tokens", "get_max_replicated_pcp_prefill"], {})
    compilation = module("vllm.config.compilation", bisect=bisect)
    path = wheel("vllm", versions("vllm")[-1]) / "vllm/config/compilation.py"
    definitions(path, ["decode_cudagraph_capture_shapes"], vars(compilation))
    return [engine.profiles, quant_types, scaling, compilation]


@contextmanager
def ascend(version=None, *, import_host=True):
    """An `Engine` whose `host` is a fresh ascend_forward_context and `their_hook` the v2 platform hook."""
    root, engine = wheel("vllm-ascend", version) / "vllm_ascend", Engine()
    engine.envs = module("vllm.envs")
    utils = {
        "AscendDeviceType": Device,
        "enable_sp": lambda config: engine.flashcomm1,
        "flashcomm2_enable": lambda: engine.flashcomm2,
        "get_ascend_device_type": lambda: engine.device,
        "has_layer_idx": lambda model: model is not None,
        "is_drafter_moe_model": lambda config: engine.drafter_moe,
        "is_moe_model": lambda config: engine.moe,
        "speculative_enable_dispatch_gmm_combine_decode": lambda config: engine.fuses,
    }
    by_release = _profile_modules(root, engine, utils) if (root / "device/hardware_profile.py").exists() else []
    stand_ins = [
        *by_release,
        engine.envs,
        module("vllm.logger", logger=logging.getLogger("vllm stand-in")),
        module("vllm.config", CUDAGraphMode=GraphMode, VllmConfig=object, set_current_vllm_config=None),
        module(
            "vllm.distributed",
            get_dp_group=lambda: engine.dp_group,
            get_ep_group=lambda: engine.ep_group,
            get_tensor_model_parallel_world_size=lambda: engine.tp,
        ),
        module(
            "vllm.forward_context",
            BatchDescriptor=object,
            get_forward_context=lambda: engine.context,
            set_forward_context=engine.set_forward_context,
        ),
        module(
            "vllm_ascend.ascend_config",
            get_ascend_config=lambda: engine,
            is_mega_moe_supported=lambda: engine.mega_moe,
            is_deepgemm_mega_moe_requested=lambda config: engine.deepgemm,
        ),
        module("vllm_ascend.ops.fused_moe.moe_comm_method", get_moe_comm_method=lambda kind: ("method", kind)),
        module("vllm_ascend.utils", **utils),
    ]
    engine.platform = module("vllm_ascend.platform", envs_vllm=engine.envs, math=math, **utils)
    hook = definitions(root / "platform.py", [HOOK], vars(engine.platform))
    engine.platform.NPUPlatform = type("NPUPlatform", (), hook)
    engine.their_hook = getattr(engine.platform.NPUPlatform, HOOK)

    modules = with_packages([*stand_ins, engine.platform])
    (package,) = (each for each in modules if each.__name__ == "vllm_ascend")
    package.__spec__ = importlib.machinery.ModuleSpec("vllm_ascend", None, is_package=True)
    package.__path__ = package.__spec__.submodule_search_locations = [str(root)]
    with installed(modules):
        try:
            if import_host:
                engine.import_host()
            yield engine
        finally:
            sys.modules.pop(HOST, None)


def _hook_tests(checkout):
    """A test file of the platform's tests that call the hook. Its other tests need all of vLLM."""
    tree = ast.parse((checkout / "tests/ut/test_platform.py").read_text())
    (case,) = (node for node in tree.body if getattr(node, "name", "") == "TestNPUPlatform")
    case.body = [node for node in case.body if node.name == "mock_vllm_config" or HOOK in node.name]
    return f"""
from unittest import TestCase as TestBase
from unittest.mock import MagicMock, patch
from vllm.config import CUDAGraphMode
from vllm_ascend.ascend_forward_context import MoECommType, override_mrv2_in_profile_run
from vllm_ascend.platform import NPUPlatform
{ast.unparse(case)}
    def setUp(self):
        self.platform = NPUPlatform()
"""


def main(checkout):
    checkout, worst = Path(checkout), 0
    for whose in ("theirs", "ours"):
        with ascend() as engine, tempfile.TemporaryDirectory() as folder:
            engine.configure()
            if whose == "ours":
                engine.adopt()
            Path(folder, f"test_{whose}_hook.py").write_text(_hook_tests(checkout))
            shutil.copy(checkout / "tests/ut/test_ascend_forward_context.py", Path(folder, f"test_{whose}.py"))
            print(f"{whose}:")
            worst = max(worst, pytest.main(["-q", "-p", "no:cacheprovider", folder]))
    return worst


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
