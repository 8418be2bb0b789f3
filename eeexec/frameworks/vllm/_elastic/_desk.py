"""The coordinator, in a thread of rank 0's front end. It takes the requests of every front end from the store."""

import json
import math
import threading
import time
from contextlib import suppress
from typing import Any

import attrs

from eeexec.elastic import CoordinatorDriver
from eeexec.frameworks._interface import need
from eeexec.frameworks.vllm._elastic import _config, _stores
from eeexec.frameworks.vllm._elastic._stores import Answer, Request, Seat, Terms
from eeexec.groups import connect_store, serve_store
from eeplan import PlanError, elastic
from eeplan.elastic._scale import Action, Outcome, draining, may_commit, must_drain, plan_scale


@attrs.define
class _Job:
    """One attempt."""

    resize: elastic.Resize
    request: Request
    store: Any  # Where its groups meet.
    handshakes: Any = None  # vLLM's server that tells the joiners where that is.
    drain_due: float = math.inf
    called_off: Answer | None = None
    reason: str = ""


class Desk:
    def __init__(self, client: Any, seat: Seat) -> None:
        self._client = client
        self._parallel_config = client.vllm_config.parallel_config
        self._seat = seat
        self._everyone_drains = bool(need("vllm", "vllm.envs").VLLM_ELASTIC_EP_DRAIN_REQUESTS)
        self._log = need("vllm", "vllm.logger:init_logger")("vllm.eeplan")
        self._store: Any = connect_store(seat.host, seat.port)
        self._coordinator = CoordinatorDriver(seat.host, seat.port)
        self._job: _Job | None = None
        self._waiting: list[Request] = []
        self._serving_store: Any = None
        self._largest = self._coordinator.world.size
        self._last: dict[str, Any] = {
            "phase": "idle",
            "epoch": None,
            "error": None,
            "requested_data_parallel_size": None,
        }
        self._failure = Answer(Outcome.FAILED.value, "the deployment has failed")
        self._published: _stores.Status | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="eeplan-desk", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2.0)

    def _serve(self) -> None:
        with self._coordinator:
            while not self._closed.is_set():
                for notice in self._coordinator.progress(wait=0.01 if self._job else 0.05):
                    self._on_notice(notice)
                if self._job:
                    self._advance(self._job)
                self._publish()
                if not self._coordinator.state.busy:
                    self._answer_waiting()
                if self._store.queue_len(_stores.REQUESTS):
                    self._take(Request(*json.loads(self._store.queue_pop(_stores.REQUESTS))))

    # Requests

    def _take(self, request: Request) -> None:
        maximum = self._parallel_config.elastic_ep_max_dp_size
        try:
            action = plan_scale(self._coordinator.state, request.size, maximum=maximum)
            if action is Action.BEGIN:
                self._begin(request)
        except PlanError as error:
            outcome = Outcome.BUSY if error.field == "status" else Outcome.IMPOSSIBLE
            self._answer(request, Answer(outcome.value, str(error)))
            return
        except (OSError, RuntimeError) as error:
            self._answer(request, Answer(Outcome.FAILED.value, f"rank 0 cannot start a store: {error}"))
            return
        if action is Action.CANCEL and self._job:
            self._call_off(self._job, Outcome.FAILED, f"a request for size {request.size} called it off")
        self._waiting.append(request)

    def _begin(self, request: Request) -> None:
        coordinator = self._coordinator
        store = serve_store(coordinator.world.address)
        seconds = request.prepare_timeout
        if must_drain(elastic.plan_resize(coordinator.world, request.size), everyone=self._everyone_drains):
            seconds += request.drain_timeout
        coordinator.deadlines = elastic.Deadlines(prepare=seconds)
        resize = coordinator.resize(request.size, hold=True, ports=[store.port])
        store.set(_stores.TERMS, json.dumps(Terms(self._seat.port, list(resize.after.ids))))
        self._job = _Job(resize, request, store)
        self._largest = max(self._largest, request.size)

    def _answer_waiting(self) -> None:
        coordinator = self._coordinator
        for request in self._waiting:
            if coordinator.state.idle and coordinator.world.size == request.size:
                self._answer(request, Answer(Outcome.SCALED.value, ""))
            else:
                self._answer(request, self._failure)
        self._waiting.clear()

    def _answer(self, request: Request, answer: Answer) -> None:
        self._store.set(_stores.answer_key(request.id), json.dumps(answer))

    # An attempt

    def _on_notice(self, notice: elastic.Notice) -> None:
        self._log.info("[Elastic EP] %s", notice)
        if job := self._job:
            job.reason = notice.reason
            if notice.start:
                self._greet_joiners(job)
            if notice.status is elastic.Status.PREPARED:
                job.drain_due = time.monotonic() + job.request.drain_timeout

    def _greet_joiners(self, job: _Job) -> None:
        before, after = job.resize.before, job.resize.after
        try:
            job.handshakes = self._client.external_eep_coordinator._start_scale_up_handshake_server(
                _config.reconfigure_request(self._parallel_config, after),
                before.size,
                _config.redundant_experts(after),
                self._parallel_config.elastic_ep_max_dp_size,
            )
        except Exception as error:
            self._call_off(job, Outcome.FAILED, f"rank 0 cannot listen for joiners: {error}")

    def _advance(self, job: _Job) -> None:
        coordinator = self._coordinator
        state = coordinator.state
        if not state.busy:
            self._finish(job)
            return
        if job.handshakes:
            try:
                job.handshakes.raise_if_failed()
            except Exception as error:
                self._call_off(job, Outcome.FAILED, str(error))
        drained = _stores.lines(self._store, _stores.drained_key(job.resize.epoch))
        if may_commit(coordinator.state, drained, everyone=self._everyone_drains):
            coordinator.deadlines = elastic.Deadlines(prepare=_config.PAUSE_SECONDS)
            coordinator.commit()
        elif state.hold and time.monotonic() > job.drain_due:
            members = [member for member in draining(state, everyone=self._everyone_drains) if member not in drained]
            ranks = [job.resize.before.rank(member) for member in members]
            reason = f"ranks {ranks} still had requests after drain_timeout={job.request.drain_timeout:g} s"
            self._call_off(job, Outcome.NOT_DRAINED, reason)

    def _call_off(self, job: _Job, outcome: Outcome, reason: str) -> None:
        if job.called_off is None and self._coordinator.state.resize:
            job.called_off = Answer(outcome.value, reason)
            self._coordinator.cancel()

    def _finish(self, job: _Job) -> None:
        """Dropping the store of a failed attempt frees those who wait in it."""
        self._job = None
        if job.handshakes:
            with suppress(Exception):  # It raises what `_advance` has seen.
                job.handshakes.stop()
        self._store.delete_key(_stores.drained_key(job.resize.epoch))
        state = self._coordinator.state
        world = self._coordinator.world
        self._last = self._attempt_report(job, "completed")
        if state.idle and world == job.resize.after:
            self._serving_store = job.store
            _config.adopt(self._parallel_config, world)
            return
        outcome, reason = job.called_off or Answer(Outcome.FAILED.value, _with_ranks(job.reason, job.resize))
        sequel = f"size {world.size} serves on" if state.idle else f"the deployment's status is {state.status.value}"
        self._failure = Answer(outcome, f"could not scale to {job.request.size}: {reason}; {sequel}")
        self._last |= {"phase": "failed", "error": self._failure.message}
        self._log.error("[Elastic EP] %s", self._failure.message)

    # The status

    def _attempt_report(self, job: _Job, phase: str) -> dict[str, Any]:
        """In the words of vLLM's own status."""
        size = job.request.size
        return {"phase": phase, "epoch": str(job.resize.epoch), "error": None, "requested_data_parallel_size": size}

    def _publish(self) -> None:
        state = self._coordinator.state
        size = self._coordinator.world.size
        report = self._last
        in_use = size
        epoch = 0
        if job := self._job:
            is_prepared = state.status is elastic.Status.PREPARED
            report = self._attempt_report(job, "committing" if is_prepared else "preparing")
            in_use = len(job.resize.bridge)
            epoch = job.resize.epoch
        report = report | {"data_parallel_size": size, "removable_ranks": list(range(in_use, self._largest))}
        drains = draining(state, everyone=self._everyone_drains)
        have_left = [member for member in state.removable if member not in self._coordinator.world.ids]
        retired = (*have_left, *draining(state, everyone=False))
        status = _stores.Status(report, epoch, list(drains), list(retired))
        if status != self._published:
            self._store.set(_stores.STATUS, json.dumps(status))
            self._published = status


def _with_ranks(reason: str, resize: elastic.Resize) -> str:
    """A reason names members, whose ids part from their ranks after the first attempt."""
    renamed = [f"member {member} is rank {rank}" for rank, member in enumerate(resize.bridge) if member != rank]
    return f"{reason} ({', '.join(renamed)})" if renamed else reason
