"""vLLM's CPU worker ignores a sleep. This one makes the connector calls of the GPU worker, and loses its cache."""

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def sleep(self, level=1):
        get_kv_transfer_group().unregister_kv_caches()
        for tensor in self.model_runner.kv_caches:
            tensor.data.zero_()

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            get_kv_transfer_group().restore_kv_caches()
