"""One rank's front end: it passes requests for a size to the scaler, and follows the status that it publishes."""

import asyncio
import json
import time
import uuid
from typing import Any

from eeexec._exit import at_exit
from eeexec.elastic._store import peek
from eeexec.errors import ExecError
from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._elastic import _config, _stores
from eeexec.frameworks.vllm._elastic._scaler import Scaler
from eeexec.frameworks.vllm._elastic._stores import Answer, LedgerAccess, ScaleRequest, ScalerStatus
from eeexec.groups import connect_store
from eeplan import PlanError
from eeplan._values import MAX_RANKS, seconds, whole
from eeplan.elastic._scale import ScaleOutcome

MIDDLEWARE = "vllm.entrypoints.serve.elastic_ep.middleware"
_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.25  # Every rank asks the one store.
_STORE_SECONDS = 60.0


class Admitted:
    """How many HTTP requests have passed this process's gate, and have no full reply yet."""

    count = 0


class FrontEnd:
    """Make it in the event loop of vLLM's `AsyncLLM`."""

    def __init__(self, engine: Any) -> None:
        self._client = engine.engine_core
        self._parallel_config = engine.vllm_config.parallel_config
        self._access = LedgerAccess.of(self._parallel_config, joins=_config.is_joiner())
        self._store: Any = connect_store(self._access.host, self._access.port, _STORE_SECONDS)
        self._scaler = Scaler(self._client, self._access) if self._parallel_config.data_parallel_rank == 0 else None
        if self._scaler:
            at_exit(self._scaler, Scaler.close)
        self._drained_at = 0  # The last epoch for which it has said so.
        self._following = asyncio.Lock()
        self._follower = asyncio.create_task(self._follow())

    async def scale(self, size: object, drain_timeout: object, prepare_timeout: object = None) -> Answer:
        if prepare_timeout is None:
            prepare_timeout = need("vllm", "vllm.envs").VLLM_ENGINE_READY_TIMEOUT_S
        try:
            request = ScaleRequest(
                uuid.uuid4().hex,
                whole("new_data_parallel_size", size, 1, MAX_RANKS),
                seconds("prepare_timeout", prepare_timeout),
                seconds("drain_timeout", drain_timeout),
            )
        except PlanError as error:
            return Answer(ScaleOutcome.IMPOSSIBLE.value, str(error))
        try:
            answer = await self._ask(request)
            await self._follow_once()  # So that this rank's gate agrees with the answer.
        except RuntimeError as error:
            return Answer(ScaleOutcome.FAILED.value, f"rank 0's front end does not answer: {error}")
        return answer

    async def _ask(self, request: ScaleRequest) -> Answer:
        key = _stores.answer_key(request.id)
        patience = request.prepare_timeout + request.drain_timeout + _config.PAUSE_SECONDS + _STORE_SECONDS
        due = time.monotonic() + patience
        await asyncio.to_thread(self._store.queue_push, _stores.REQUESTS, json.dumps(request))
        while not (text := await asyncio.to_thread(peek, self._store, key)):
            if time.monotonic() > due:
                raise ExecError(f"no outcome within {patience:g} s")
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(self._store.delete_key, key)
        return Answer(*json.loads(text))

    async def status(self) -> ScalerStatus:
        return ScalerStatus(*json.loads(await asyncio.to_thread(self._store.get, _stores.STATUS)))

    async def _follow(self) -> None:
        while True:
            try:
                status = await self._follow_once()
            except Exception as error:  # Rank 0 or this rank's engine has ended, which vLLM reports.
                need("vllm", "vllm.logger:init_logger")("vllm.eeplan").warning("[Elastic EP] No status: %s", error)
                return
            await asyncio.sleep(_POLL_SECONDS if status.epoch else _IDLE_POLL_SECONDS)

    async def _follow_once(self) -> ScalerStatus:
        async with self._following:
            status = await self.status()
            member = self._access.member
            is_draining = member in status.draining
            gate = need("vllm", MIDDLEWARE)
            gate.set_elastic_ep_rank_retired(member in status.retired)
            gate.set_scaling_elastic_ep(is_draining)
            if is_draining and status.epoch != self._drained_at and await self._is_drained():
                await asyncio.to_thread(_stores.append_line, self._store, _stores.drained_key(status.epoch), member)
                self._drained_at = status.epoch
            return status

    async def _is_drained(self) -> bool:
        return Admitted.count == 0 and await self._client.call_utility_async("eeplan_is_drained")


def front_end_of(engine: Any) -> FrontEnd | None:
    """None unless vLLM's `AsyncLLM` has elastic EP."""
    if not engine.vllm_config.parallel_config.enable_elastic_ep:
        return None
    if not hasattr(engine, "_eeplan_front_end"):
        engine._eeplan_front_end = FrontEnd(engine)
    front_end: FrontEnd = engine._eeplan_front_end
    return front_end
