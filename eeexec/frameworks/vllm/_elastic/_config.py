"""Translates between vLLM's configuration and a `World`."""

from typing import Any

from eeexec.frameworks._interface import need
from eeplan import PlanError, elastic

# For the pause, which may compile and capture, and for the steps before it.
PAUSE_SECONDS = 1800.0
# An engine leaves the deadline of a preparation to the scaler, which has it from the request.
ENGINE_DEADLINES = elastic.Deadlines(prepare=86_400.0, step=PAUSE_SECONDS, roll_call=2 * PAUSE_SECONDS)


def check_supported(parallel_config: Any) -> None:
    if not parallel_config.data_parallel_external_lb:
        raise PlanError(
            "EEPLAN=elastic resizes servers that have one data-parallel rank each, not the engines of one server "
            f"(--data-parallel-backend {parallel_config.data_parallel_backend})",
            "start a server for each rank with --data-parallel-rank, or take elastic out of EEPLAN",
            field="data_parallel_rank",
        )
    if parallel_config.enable_fault_tolerance:
        raise PlanError(
            "--enable-fault-tolerance removes ranks without telling EEPLAN=elastic",
            "leave out one of them",
            field="enable_fault_tolerance",
        )


def is_joiner() -> bool:
    """Whether this server was started to join a deployment."""
    return bool(need("vllm", "vllm.envs").VLLM_ELASTIC_EP_SCALE_UP_LAUNCH)


def world_of(vllm_config: Any) -> elastic.World:
    """vLLM moves every expert in the pause, and cannot go on without a rank."""
    parallel = vllm_config.parallel_config
    experts = vllm_config.model_config.get_num_experts()
    slots = experts + parallel.eplb_config.num_redundant_experts
    return elastic.World.of(
        parallel.data_parallel_size,
        experts=experts,
        slots_per_rank=slots // (parallel.data_parallel_size * parallel.world_size),
        tp=parallel.world_size,
        address=parallel.data_parallel_master_ip,
        spare=1,
        regroups=False,
    )


def redundant_experts(world: elastic.World) -> int:
    return world.size * world.tp * world.slots_per_rank - world.experts


def store_address(world: elastic.World) -> tuple[str, int]:
    """The store of the attempt that leads to `world`."""
    (port,) = world.ports
    return world.address, port


def adopt(parallel_config: Any, world: elastic.World) -> None:
    parallel_config.data_parallel_size = world.size
    parallel_config.eplb_config.num_redundant_experts = redundant_experts(world)
    parallel_config.data_parallel_master_ip, parallel_config._coord_store_port = store_address(world)


def reconfigure_request(parallel_config: Any, world: elastic.World) -> Any:
    """The new groups publish their ports in the store, so the master ports go unused and may stay."""
    engine = need("vllm", "vllm.v1.engine")
    host, port = store_address(world)
    return engine.ReconfigureDistributedRequest(
        new_data_parallel_size=world.size,
        new_data_parallel_rank=engine.ReconfigureRankType.KEEP_CURRENT_RANK,
        new_data_parallel_rank_local=engine.ReconfigureRankType.KEEP_CURRENT_RANK,
        new_data_parallel_master_ip=host,
        new_data_parallel_master_port=parallel_config.data_parallel_master_port,
        new_data_parallel_master_port_list=list(parallel_config._data_parallel_master_port_list),
        coord_store_port=port,
    )
