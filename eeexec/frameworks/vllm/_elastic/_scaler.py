"""The coordinator, in a thread of rank 0's front end. It takes the requests of every front end from the store."""

import json
import math
import re
import threading
import time
from contextlib import suppress
from typing import Any

import attrs

from eeexec.elastic import CoordinatorDriver
from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._elastic import _config, _stores
from eeexec.frameworks.vllm._elastic._stores import Answer, JoinTerms, LedgerAccess, ScaleRequest
from eeexec.groups import connect_store, serve_store
from eeplan import PlanError, elastic
from eeplan.elastic._scale import ScaleAction, ScaleOutcome, draining, may_commit, must_drain, plan_scale


@attrs.define
class _OpenAttempt:
    """A resize that is under way, and what was asked for."""

    resize: elastic.Resize
    request: ScaleRequest
    store: Any  # Where its groups meet.
    handshakes: Any = None  # vLLM's server that tells the joiners where that is.
    drain_due: float = math.inf
    called_off: Answer | None = None
    reason: str = ""


class Scaler:
    def __init__(self, client: Any, access: LedgerAccess) -> None:
        self._client = client
        self._parallel_config = client.vllm_config.parallel_config
        self._access = access
        self._everyone_drains = bool(need("vllm", "vllm.envs").VLLM_ELASTIC_EP_DRAIN_REQUESTS)
        self._log = need("vllm", "vllm.logger:init_logger")("vllm.eeplan")
        self._store: Any = connect_store(access.host, access.port)
        self._coordinator = CoordinatorDriver(access.host, access.port)
        self._attempt: _OpenAttempt | None = None
        self._waiting: list[ScaleRequest] = []
        self._serving_store: Any = None  # The groups that serve met in it, so it must stay open.
        self._largest_size = self._coordinator.world.size
        self._last_report: dict[str, Any] = {
            "phase": "idle",
            "epoch": None,
            "error": None,
            "requested_data_parallel_size": None,
        }
        self._failure = Answer(ScaleOutcome.FAILED.value, "the deployment has failed")
        self._published: _stores.ScalerStatus | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="eeplan-scaler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2.0)

    def _serve(self) -> None:
        with self._coordinator:
            while not self._closed.is_set():
                for notice in self._coordinator.progress(wait=0.01 if self._attempt else 0.05):
                    self._on_notice(notice)
                if self._attempt:
                    self._advance(self._attempt)
                self._publish()
                if not self._coordinator.state.busy:
                    self._answer_waiting()
                if self._store.queue_len(_stores.REQUESTS):
                    self._take(ScaleRequest(*json.loads(self._store.queue_pop(_stores.REQUESTS))))

    # Requests

    def _take(self, request: ScaleRequest) -> None:
        maximum = self._parallel_config.elastic_ep_max_dp_size
        try:
            action = plan_scale(self._coordinator.state, request.size, maximum=maximum)
            if action is ScaleAction.BEGIN:
                self._begin(request)
        except PlanError as error:
            outcome = ScaleOutcome.BUSY if error.field == "status" else ScaleOutcome.IMPOSSIBLE
            self._answer(request, Answer(outcome.value, str(error)))
            return
        except (OSError, RuntimeError) as error:
            self._answer(request, Answer(ScaleOutcome.FAILED.value, f"rank 0 cannot start a store: {error}"))
            return
        if action is ScaleAction.CANCEL and self._attempt:
            self._call_off(self._attempt, ScaleOutcome.FAILED, f"a request for size {request.size} called it off")
        self._waiting.append(request)

    def _begin(self, request: ScaleRequest) -> None:
        coordinator = self._coordinator
        store = serve_store(coordinator.world.address)
        seconds = request.prepare_timeout
        if must_drain(elastic.plan_resize(coordinator.world, request.size), everyone=self._everyone_drains):
            seconds += request.drain_timeout
        coordinator.deadlines = elastic.Deadlines(prepare=seconds)
        resize = coordinator.resize(request.size, hold=True, ports=[store.port])
        store.set(_stores.TERMS, json.dumps(JoinTerms(self._access.port, list(resize.after.ids))))
        self._attempt = _OpenAttempt(resize, request, store)
        self._largest_size = max(self._largest_size, request.size)

    def _answer_waiting(self) -> None:
        coordinator = self._coordinator
        for request in self._waiting:
            if coordinator.state.idle and coordinator.world.size == request.size:
                self._answer(request, Answer(ScaleOutcome.SCALED.value, ""))
            else:
                self._answer(request, self._failure)
        self._waiting.clear()

    def _answer(self, request: ScaleRequest, answer: Answer) -> None:
        self._store.set(_stores.answer_key(request.id), json.dumps(answer))

    # An attempt

    def _on_notice(self, notice: elastic.Notice) -> None:
        self._log.info("[Elastic EP] %s", notice)
        if attempt := self._attempt:
            attempt.reason = notice.reason
            if notice.start:
                self._greet_joiners(attempt)
            if notice.status is elastic.Status.PREPARED:
                attempt.drain_due = time.monotonic() + attempt.request.drain_timeout

    def _greet_joiners(self, attempt: _OpenAttempt) -> None:
        after = attempt.resize.after
        try:
            attempt.handshakes = self._client.external_eep_coordinator._start_scale_up_handshake_server(
                _config.reconfigure_request(self._parallel_config, after),
                attempt.resize.before.size,
                _config.redundant_experts(after),
                self._parallel_config.elastic_ep_max_dp_size,
            )
        except Exception as error:
            self._call_off(attempt, ScaleOutcome.FAILED, f"rank 0 cannot listen for joiners: {error}")

    def _advance(self, attempt: _OpenAttempt) -> None:
        coordinator = self._coordinator
        state = coordinator.state
        if not state.busy:
            self._finish(attempt)
            return
        if attempt.handshakes:
            try:
                attempt.handshakes.raise_if_failed()
            except Exception as error:
                self._call_off(attempt, ScaleOutcome.FAILED, str(error))
        drained = _stores.lines(self._store, _stores.drained_key(attempt.resize.epoch))
        if may_commit(coordinator.state, drained, everyone=self._everyone_drains):
            coordinator.deadlines = elastic.Deadlines(prepare=_config.PAUSE_SECONDS)
            coordinator.commit()
        elif state.hold and time.monotonic() > attempt.drain_due:
            members = [member for member in draining(state, everyone=self._everyone_drains) if member not in drained]
            ranks = [attempt.resize.before.rank(member) for member in members]
            reason = f"ranks {ranks} still had requests after drain_timeout={attempt.request.drain_timeout:g} s"
            self._call_off(attempt, ScaleOutcome.NOT_DRAINED, reason)

    def _call_off(self, attempt: _OpenAttempt, outcome: ScaleOutcome, reason: str) -> None:
        if attempt.called_off is None and self._coordinator.state.resize:
            attempt.called_off = Answer(outcome.value, reason)
            self._coordinator.cancel()

    def _finish(self, attempt: _OpenAttempt) -> None:
        """Dropping the store of a failed attempt frees those who wait in it."""
        self._attempt = None
        if attempt.handshakes:
            with suppress(Exception):  # It raises what `_advance` has seen.
                attempt.handshakes.stop()
        self._store.delete_key(_stores.drained_key(attempt.resize.epoch))
        state = self._coordinator.state
        world = self._coordinator.world
        self._last_report = self._attempt_report(attempt, "completed")
        if state.idle and world == attempt.resize.after:
            self._serving_store = attempt.store
            _config.adopt(self._parallel_config, world)
            return
        failed = Answer(ScaleOutcome.FAILED.value, _with_ranks(attempt.reason, attempt.resize))
        outcome, reason = attempt.called_off or failed
        sequel = f"size {world.size} serves on" if state.idle else f"the deployment's status is {state.status.value}"
        self._failure = Answer(outcome, f"could not scale to {attempt.request.size}: {reason}; {sequel}")
        self._last_report |= {"phase": "failed", "error": self._failure.message}
        self._log.error("[Elastic EP] %s", self._failure.message)

    # The status

    def _attempt_report(self, attempt: _OpenAttempt, phase: str) -> dict[str, Any]:
        """In the words of vLLM's own status."""
        size = attempt.request.size
        return {"phase": phase, "epoch": str(attempt.resize.epoch), "error": None, "requested_data_parallel_size": size}

    def _publish(self) -> None:
        state = self._coordinator.state
        size = self._coordinator.world.size
        report = self._last_report
        in_use = size
        epoch = 0
        if attempt := self._attempt:
            is_prepared = state.status is elastic.Status.PREPARED
            report = self._attempt_report(attempt, "committing" if is_prepared else "preparing")
            in_use = len(attempt.resize.bridge)
            epoch = attempt.resize.epoch
        report = report | {"data_parallel_size": size, "removable_ranks": list(range(in_use, self._largest_size))}
        drains = draining(state, everyone=self._everyone_drains)
        have_left = [member for member in state.removable if member not in self._coordinator.world.ids]
        retired = (*have_left, *draining(state, everyone=False))
        status = _stores.ScalerStatus(report, epoch, list(drains), list(retired))
        if status != self._published:
            self._store.set(_stores.STATUS, json.dumps(status))
            self._published = status


def _with_ranks(reason: str, resize: elastic.Resize) -> str:
    """A reason names members, whose ids part from their ranks after the first attempt."""
    numbers = {int(number) for number in re.findall(r"\d+", reason)}
    ranks = {member: rank for rank, member in enumerate(resize.bridge) if member in numbers}
    renamed = [f"member {member} is rank {rank}" for member, rank in ranks.items() if member != rank]
    return f"{reason} ({', '.join(renamed)})" if renamed else reason
