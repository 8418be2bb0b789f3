"""The part `elastic`, which `_elastic` explains. It brings our placement too, which is what moves few experts."""

import functools
from types import ModuleType
from typing import Any

from eeexec.errors import ExecError
from eeexec.frameworks import _interface
from eeexec.frameworks._plugin import Patch
from eeexec.frameworks.vllm import _experts_part

_CORE = "vllm.v1.engine.core"
_ELASTIC = "vllm.distributed.elastic_ep"
_SERVE = "vllm.entrypoints.serve.elastic_ep"

# What the part overrides or calls, by the module whose import checks it. Some is first used in the pause.
_NEEDS = {
    _CORE: (
        "DPEngineCoreProc._init_data_parallel", "DPEngineCoreProc._eep_scale_up_before_kv_init",
        "DPEngineCoreProc._process_input_queue", "DPEngineCoreProc._has_global_unfinished_reqs",
        "DPEngineCoreProc._process_engine_step", "DPEngineCoreProc.pause_scheduler", "DPEngineCoreProc.is_sleeping",
    ),
    "vllm.v1.core.sched.scheduler": ("Scheduler._preempt_request", "Scheduler.should_schedule"),
    f"{_ELASTIC}.elastic_execute": (
        "get_ep_all2all_manager", "pop_standby_groups", "ElasticEPScalingExecutor._can_reuse_fused_moe_kernel",
        "ElasticEPScalingExecutor._run_async", "ElasticEPScalingExecutor._destroy_retired_groups",
        "ElasticEPScalingExecutor.prepare_reconfiguration", "ElasticEPScalingExecutor.prepare_new_worker",
        "ElasticEPScalingExecutor.warmup_new_worker",
        "ElasticEPScalingExecutor.commit_scale_up", "ElasticEPScalingExecutor.commit_scale_down",
    ),
    f"{_ELASTIC}.external_elastic_ep": ("ExternalElasticEPScaleCoordinator._start_scale_up_handshake_server",),
}  # fmt: skip


def _check_needs(module: ModuleType) -> None:
    for name in _NEEDS[module.__name__]:
        _interface.need("vllm", f"{module.__name__}:{name}")


def run_engine_core(*args: Any, **kwargs: Any) -> None:
    """The target of an engine core's process. vLLM itself would load its plugins only once its ranks have met."""
    _interface.need("vllm", "vllm.plugins:load_general_plugins")()
    core = _interface.need("vllm", _CORE)
    parallel_config = kwargs["vllm_config"].parallel_config
    if parallel_config.enable_elastic_ep:
        from eeexec.frameworks.vllm._elastic._config import check_supported
        from eeexec.frameworks.vllm._elastic._core import ElasticCore

        check_supported(parallel_config)
        core.DPEngineCoreProc = ElasticCore
    core.EngineCoreProc.run_engine_core_of_vllm(*args, **kwargs)


@_interface.reading("vllm")
def _replace_core(module: ModuleType) -> None:
    _check_needs(module)
    process = module.EngineCoreProc
    process.run_engine_core_of_vllm = staticmethod(process.run_engine_core)
    process.run_engine_core = staticmethod(run_engine_core)


@_interface.reading("vllm")
def _replace_front_end(module: ModuleType) -> None:
    from eeexec.frameworks.vllm._elastic._config import check_supported
    from eeexec.frameworks.vllm._elastic._front_end import front_end_of
    from eeplan import PlanError
    from eeplan.elastic._scale import ScaleOutcome

    engine = module.AsyncLLM
    init = engine.__init__
    start_in_loop = engine._run_output_handler
    vllms_scale = engine.scale_elastic_ep
    vllms_status = engine.get_external_elastic_ep_status

    @functools.wraps(init)
    def check_and_init(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if vllm_config.parallel_config.enable_elastic_ep:
            check_supported(vllm_config.parallel_config)
        init(self, vllm_config, *args, **kwargs)

    def start_both(self: Any) -> None:
        start_in_loop(self)
        front_end_of(self)

    async def scale(self: Any, new_data_parallel_size: int, drain_timeout: int = 300) -> None:
        front_end = front_end_of(self)
        if front_end is None:
            await vllms_scale(self, new_data_parallel_size, drain_timeout)
            return
        answer = await front_end.scale(new_data_parallel_size, drain_timeout)
        errors = {
            ScaleOutcome.IMPOSSIBLE: PlanError,
            ScaleOutcome.BUSY: PlanError,
            ScaleOutcome.NOT_DRAINED: TimeoutError,
        }
        if ScaleOutcome(answer.outcome) is not ScaleOutcome.SCALED:
            raise errors.get(ScaleOutcome(answer.outcome), ExecError)(answer.message)

    async def status(self: Any) -> Any:
        front_end = front_end_of(self)
        if front_end is None:
            return await vllms_status(self)
        return (await front_end.status()).report

    engine.__init__ = check_and_init
    engine._run_output_handler = start_both
    engine.scale_elastic_ep = scale
    engine.get_external_elastic_ep_status = status


def _replace_route(module: ModuleType) -> None:
    from eeexec.frameworks.vllm._elastic._http import replace_route

    replace_route(module)


def _replace_gate(module: ModuleType) -> None:
    from eeexec.frameworks.vllm._elastic._http import replace_gate

    replace_gate(module)


PATCHES = (
    Patch(_CORE, "ElasticEPScalingState", _replace_core),
    Patch("vllm.v1.core.sched.scheduler", "the scheduler's pause in a resize", _check_needs),
    Patch(f"{_ELASTIC}.elastic_execute", "the thread in which a worker prepares a resize", _check_needs),
    Patch(f"{_ELASTIC}.external_elastic_ep", "the coordinator of a resize", _check_needs),
    Patch("vllm.v1.engine.async_llm", "AsyncLLM.scale_elastic_ep", _replace_front_end),
    Patch(f"{_SERVE}.api_router", "the route /scale_elastic_ep", _replace_route),
    Patch(f"{_SERVE}.middleware", "the gate that answers 503 in a resize", _replace_gate),
    *_experts_part.PATCHES,
)
