"""Faults and a meter for resizes, the same with eeplan and without. They are files in the folder `$PROBES`.

While `RANK.METHOD` exists, that method of that rank's executor does what the file says: raise, die or hang.
`moved` gets a line for each expert that a worker receives in a resize.
"""

import os
import signal
import threading
import time
from pathlib import Path

from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor

from .elastic import ExpertMover

_METHODS = ("load_model", "prepare_new_worker", "warmup_new_worker", "prepare_reconfiguration", "transfer_weights")
_resizing = threading.Event()


def _with_faults(folder, name):
    method = getattr(ElasticEPScalingExecutor, name)

    def run(self, *args, **kwargs):
        order = folder / f"{self.worker.vllm_config.parallel_config.data_parallel_rank}.{name}"
        fault = order.read_text() if order.exists() else ""
        if fault == "raise":
            raise MemoryError("no room for a standby group")
        if fault == "die":
            os.killpg(0, signal.SIGKILL)  # This rank's server.
        if fault == "hang":
            (folder / "hanging").touch()
            while order.exists():
                time.sleep(0.05)
        return method(self, *args, **kwargs)

    return run


def patch():
    if "PROBES" not in os.environ:
        return
    folder = Path(os.environ["PROBES"])
    for name in _METHODS:
        setattr(ElasticEPScalingExecutor, name, _with_faults(folder, name))
    reshuffle, add_recv = ElasticEPScalingExecutor._perform_eplb_reshuffle, ExpertMover.add_recv

    def metered_reshuffle(self, *args, **kwargs):
        _resizing.set()
        try:
            return reshuffle(self, *args, **kwargs)
        finally:
            _resizing.clear()

    def metered_recv(self, tensors, src_rank, expert_id):
        if _resizing.is_set():
            with (folder / "moved").open("a") as moved:
                moved.write(f"{expert_id}\n")
        return add_recv(self, tensors, src_rank, expert_id)

    ElasticEPScalingExecutor._perform_eplb_reshuffle = metered_reshuffle
    ExpertMover.add_recv = metered_recv
