"""vLLM's CPU worker, with two things that it lacks and the GPU worker has."""

from vllm.distributed.kv_transfer import get_kv_transfer_group

try:
    from vllm_cpu_shim.worker import Worker as CPUWorker
except ModuleNotFoundError:  # The CPU build itself needs no shim.
    from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        """An eager CPU worker skips the warm-up, in which a pipeline stage would make its input buffers."""
        runner = self.model_runner
        make = runner.model.make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, self.model_config.dtype, runner.device)
        return super().compile_or_warm_up_model()

    def sleep(self, level=1):
        get_kv_transfer_group().unregister_kv_caches()
        for tensor in self.model_runner.kv_caches:
            tensor.data.zero_()

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            get_kv_transfer_group().restore_kv_caches()


class ExpertMap:
    """A worker extension that tells where the experts are, and who put them there."""

    def expert_map(self):
        state = self.model_runner.eplb.state
        (model,) = state.model_states.values()
        return {"policy": state.policy.__module__, "slots": model.physical_to_logical_map.tolist()}
