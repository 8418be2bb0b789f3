"""An engine core as a member: what vLLM's `DPEngineCoreProc` does otherwise under this part."""

from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from vllm.utils.watch_dog import get_watch_dog
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import DPEngineCoreProc

from eeexec.elastic import MemberDriver
from eeexec.elastic._attempt import meet
from eeexec.elastic._store import write_first_ledger
from eeexec.errors import ExecError
from eeexec.frameworks.vllm._elastic import _config
from eeexec.frameworks.vllm._elastic._attempt import CoreAttempt, execute
from eeexec.frameworks.vllm._elastic._joiner import Joining, refusal
from eeexec.frameworks.vllm._elastic._stores import FOUNDERS, LedgerAccess, append_line, lines
from eeexec.groups import connect_store
from eeplan import PlanError, elastic
from eeplan.elastic.protocol import Task

_IDLE_SECONDS = 0.02  # How often an idle engine looks for news.
_DP_COORDINATOR = -1  # Its index among the clients. It wakes the other ranks.


class _Tasks:
    """The core's `Runner`."""

    def __init__(self, core: Any, member: int, joining: Joining | None) -> None:
        self._core = core
        self._member = member
        self._joining = joining
        self._attempt: CoreAttempt | None = None

    def run(self, task: Task, resize: elastic.Resize, paused: bool) -> Future[None] | None:
        if self._joining and not paused:
            return self._joining.tasks[task]
        if self._attempt is None:
            self._attempt = CoreAttempt(self._core, resize, self._member)
        started: Future[None] | None = getattr(self._attempt, task.value)()
        return started

    def release(self) -> None:
        self._joining = None
        if attempt := self._attempt:
            self._attempt = None
            attempt.release()

    def drop(self) -> None:
        """An engine core without its group ends, and vLLM closes the groups then."""


class ElasticCore(DPEngineCoreProc):  # type: ignore[misc]
    engines_running: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._joining = Joining()  # Unused by a first rank.
        with self._joining.reporting_failure():
            super().__init__(*args, **kwargs)

    # Starting

    def _init_data_parallel(self, vllm_config: Any) -> None:
        access = LedgerAccess.of(vllm_config.parallel_config, joins=_config.is_joiner())
        if _config.is_joiner():
            self._arrive(vllm_config, access)
        else:
            self._found(vllm_config, access)

    def _start_driver(self, access: LedgerAccess, joining: Joining | None) -> None:
        tasks = _Tasks(self, access.member, joining)
        self._driver = MemberDriver(access.host, access.port, access.member, tasks, deadlines=_config.ENGINE_DEADLINES)

    def _found(self, vllm_config: Any, access: LedgerAccess) -> None:
        """A rank without this part would answer our vote with vLLM's next collective."""
        world = _config.world_of(vllm_config)
        store = connect_store(access.host, access.port)
        append_line(store, FOUNDERS, access.member)
        super()._init_data_parallel(vllm_config)  # Every rank has come by its end.
        if others := sorted(set(world.ids) - set(lines(store, FOUNDERS))):
            raise ExecError(f"this rank has EEPLAN=elastic, and ranks {others} do not; set it on every rank or on none")
        if not write_first_ledger(store, world):
            raise ExecError("the ranks differ in their experts or their parallel sizes; start them with the same flags")
        self._start_driver(access, None)

    def _arrive(self, vllm_config: Any, access: LedgerAccess) -> None:
        self._start_driver(access, self._joining)
        resize = self._driver.state.resize
        if resize is None:
            raise ExecError(refusal(self._driver))
        self._joining.follow(self._driver)
        world = resize.after
        _check_fit(_config.world_of(vllm_config), world)
        meet(connect_store(*_config.store_address(world)), world.epoch, world.size, lambda: False)
        super()._init_data_parallel(vllm_config)
        self._joining.done(Task.CONNECT, Task.WARM_GROUP)

    def _eep_scale_up_before_kv_init(self) -> None:
        execute(self, "prepare_new_worker")
        self._joining.done(Task.MOVE)
        sync = self.vllm_config.parallel_config.sync_kv_cache_memory_size
        self.available_gpu_memory_for_kv_cache = sync(self.dp_group, -1)  # -1 offers none of its own.
        self._joining.done(Task.MIN_KV_MEMORY)

    def _join(self) -> None:
        """Warm up, and wait for the others. Requests stay in the input queue."""
        with self._joining.reporting_failure():
            execute(self, "warmup_new_worker")
        self._joining.hand_over()
        self._joining.done(Task.WARM_UP)
        while not self._driver.progress(wait=_IDLE_SECONDS):
            if not self._driver.active:
                raise ExecError(refusal(self._driver))
            if not self.is_running():
                raise SystemExit

    # Serving

    def run_busy_loop(self) -> None:
        self.process_input_queue_block = False
        with self._driver:
            if self._driver.world is None:
                with get_watch_dog().disable():
                    self._join()
            try:
                super().run_busy_loop()
            except Exception as error:
                self._driver.step_failed(error)
                raise

    def _process_input_queue(self) -> None:
        """vLLM calls this before each step, and would block in it while idle."""
        self._follow_the_ledger()
        super()._process_input_queue()
        while not self.has_work() and self.is_running():
            with get_watch_dog().disable(), self.input_queue.not_empty:
                has_input = bool(self.input_queue.queue) or self.input_queue.not_empty.wait(_IDLE_SECONDS)
            self._follow_the_ledger()
            if has_input:
                super()._process_input_queue()

    def _follow_the_ledger(self) -> None:
        driver = self._driver
        driver.set_asleep(self.is_sleeping())
        if driver.state.phase is elastic.Phase.SWITCHING:
            with get_watch_dog().disable():
                driver.progress()
        else:
            driver.progress()
        if not driver.active:
            raise SystemExit  # It has left. Its front end stays, for the operator to end.
        knows_of_a_commit = driver.vote % 2 == 1
        if knows_of_a_commit and not self.engines_running:
            self.engines_running = True
            self.output_queue.put_nowait((_DP_COORDINATOR, EngineCoreOutputs(start_wave=self.current_wave)))

    def _has_global_unfinished_reqs(self, local_unfinished: bool) -> bool:
        """Vote in the steps where vLLM syncs its ranks: the first of a wave, and every few."""
        any_unfinished: bool = super()._has_global_unfinished_reqs(local_unfinished)
        if self.step_counter == 1 or self.step_counter % self.dp_sync_interval == 0:
            vote = torch.tensor([self._driver.vote], device="cpu")
            dist.all_reduce(vote, dist.ReduceOp.MAX, self.dp_group)
            self._driver.stepped(int(vote))
        return any_unfinished

    # Calls from the front end

    def pause_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Every pause and every sleep begins here."""
        if self._driver.state.resize:
            raise PlanError("cannot pause or sleep: the deployment is resizing", "ask again when that is over")
        return super().pause_scheduler(*args, **kwargs)

    def eeplan_is_drained(self) -> bool:
        """Blocks that wait for a decode instance count as requests too."""
        return not self.scheduler.has_requests()


def _check_fit(own: elastic.World, joined: elastic.World) -> None:
    """vLLM compares its first ranks' configurations, but not a joiner's."""
    if (own.experts, own.tp) != (joined.experts, joined.tp):
        raise PlanError(
            f"this rank has {own.experts} experts on {own.tp} workers, and the others {joined.experts} on {joined.tp}",
            "start it with their model and flags",
        )
