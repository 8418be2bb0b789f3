"""vllm-ascend's forward context, run from its wheel with stand-ins for vLLM and the NPU.

`python -m tests.peers.ascend_forward CHECKOUT` runs its unit tests from a vllm-ascend checkout, against its own
code and against ours.
"""

import ast
import enum
import logging
import math
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace as NS

import pytest

from tests.peers import wheel
from tests.peers.source import definitions, installed, module, run_file, with_packages

HOST = "vllm_ascend.ascend_forward_context"
HOOK = "set_additional_forward_context"
PAGE = Path(__file__).parents[2] / "docs" / "vllm-ascend.md"
Device = enum.Enum("Device", ["A2", "A3", "A5", "_310P"])


class Context:
    def __init__(self, dp_metadata, additional_kwargs):
        self.dp_metadata, self.additional_kwargs = dp_metadata, additional_kwargs


class Engine:
    """The answers of the stand-ins. `configure` sets them and gives the matching vllm_config."""

    context = platform_hook = None

    def adopt(self):
        """Make the changes that docs/vllm-ascend.md gives."""
        section = PAGE.read_text().partition("## MoE comm selection")[2]
        for target, block in zip((self.host, self.platform), section.split("```py\n")[1:3], strict=True):
            exec(block.partition("```")[0], vars(target))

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
        v2=False,
    ):
        """Takes the fields of `step.Config`."""
        self.device = Device[{"310p": "_310P"}.get(device, device.upper())]
        self.tp, self.dp_group, self.ep_group = tp, NS(world_size=dp), NS(world_size=tp * dp * pcp)
        self.moe, self.drafter_moe = bool(experts), bool(draft and draft.experts)
        self.fuses, self.flashcomm1, self.flashcomm2 = draft is None or draft.fuses, flashcomm1, flashcomm2
        self.enable_prefill_mc2, self.enable_fused_mc2 = prefill_mc2, fused_mc2
        self.envs.VLLM_USE_V2_MODEL_RUNNER = v2

        def model(experts, top_k):
            text = NS(num_experts_per_tok=top_k, quantize=quantization)
            return NS(hf_text_config=text, get_num_experts=lambda: experts)

        config = NS(
            model_config=model(experts, top_k),
            speculative_config=draft and NS(draft_model_config=model(draft.experts, draft.top_k)),
            parallel_config=NS(
                enable_expert_parallel=expert_parallel,
                tensor_parallel_size=tp,
                pipeline_parallel_size=pp,
                world_size_across_dp=tp * dp * pp * pcp,
            ),
            scheduler_config=NS(max_num_batched_tokens=max_batched_tokens),
            compilation_config=NS(
                cudagraph_capture_sizes=list(graph_sizes), max_cudagraph_capture_size=max(graph_sizes, default=0)
            ),
            use_v2_model_runner=v2,
        )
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


@contextmanager
def ascend():
    """An `Engine` whose `host` is a fresh ascend_forward_context and `their_hook` the v2 platform hook."""
    root, engine = wheel("vllm-ascend") / "vllm_ascend", Engine()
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
    stand_ins = [
        engine.envs,
        module("vllm.logger", logger=logging.getLogger("vllm stand-in")),
        module("vllm.config", CUDAGraphMode=enum.Enum("CUDAGraphMode", ["NONE", "FULL"]), VllmConfig=object),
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
        module("vllm_ascend.ascend_config", get_ascend_config=lambda: engine),
        module("vllm_ascend.ops.fused_moe.moe_comm_method", get_moe_comm_method=lambda kind: ("method", kind)),
        module("vllm_ascend.utils", **utils),
    ]
    engine.host, engine.platform = module(HOST), module("vllm_ascend.platform", envs_vllm=engine.envs, **utils)
    with installed(with_packages([*stand_ins, engine.host, engine.platform])):
        run_file(engine.host, root / "ascend_forward_context.py")
        vars(engine.platform).update(math=math)
        hook = definitions(root / "platform.py", [HOOK], vars(engine.platform))
        engine.platform.NPUPlatform = type("NPUPlatform", (), hook)
        engine.their_hook = getattr(engine.platform.NPUPlatform, HOOK)
        yield engine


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
