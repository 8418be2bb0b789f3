"""One engine: a scheduler, a step loop, and the hooks for resizing and sleep."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from eeexec import devices
from eeexec.elastic import EngineDriver, Experts
from eeexec.errors import ExecError
from eeexec.groups import Group
from eeexec.local import LOOPBACK
from eeexec.sleep import Report, Sleeper
from eeexec.step import DPSync, ForwardContext, MaskBuffer
from eeplan import PlanError, elastic, experts, step
from examples.engine.checkpoint import Checkpoint
from examples.engine.model import Model, Sequence
from examples.engine.moe import MoE

MAX_REQUESTS = 8
MAX_LENGTH = 256
SLEEP = 2**40  # A step's signal from here up is a sleep level; below, it is the resize vote.


@dataclass(frozen=True)
class Settings:
    model: str
    store_port: int
    front_end: str
    deadlines: elastic.Deadlines


class Engine:
    def __init__(self, settings: Settings, member: int, front_end: Connection) -> None:
        self.front_end = front_end
        self.checkpoint = Checkpoint(settings.model)
        self.model = Model(self.checkpoint)
        config = self.checkpoint.config
        self.loads = np.zeros((config.num_hidden_layers, config.num_local_experts))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters = (0, 0, 0)  # Whether any engine has tokens, the waves of requests so far, and the steps.
        self.signal = 0
        self.sleeper: Sleeper | None = None
        self.driver = EngineDriver("127.0.0.1", settings.store_port, member, self, deadlines=settings.deadlines)
        weights = [[tuple(map(torch.empty_like, self.checkpoint.expert(0, 0)))] for _ in self.loads]
        self.experts = Experts(weights, None, reload=self.checkpoint.expert)
        if world := self.driver.world:  # A founder reads its experts. A joiner receives them.
            self.experts.placement = experts.place(self.loads + 1, world.size, world.slots_per_rank)
            self._read_experts(world.rank(member))
            self.warm_up(self.kv_memory())
            self.switch(world, self.driver.groups)

    def run(self) -> None:
        while self.driver.active:
            paused = self.driver.state.phase is elastic.Phase.SWITCHING
            began = time.monotonic()
            can_step = self.driver.progress(wait=0.01)
            if paused and can_step:
                self.front_end.send(("pause", time.monotonic() - began))
            if self.sleeper and not self.sleeper.state.can_run:  # A regroup waits for the wake, so listen for it.
                self._listen(0.005)
            elif can_step:
                any_tokens, _, _ = self.counters
                must_vote = self.driver.vote % 2 == 1
                self._listen(0 if any_tokens or must_vote else 0.005)
                try:
                    self._step()
                except RuntimeError as error:  # Whichever collective it was, the group is no longer in step.
                    self.driver.step_failed(error)

    def _listen(self, wait: float) -> None:
        while self.front_end.poll(wait):
            wait = 0
            match self.front_end.recv():
                case "request", request, tokens, limit:
                    self.waiting.append(Sequence(request, tokens, limit))
                case "sleep", level if self.sleeper.state.can_run:
                    self.signal = SLEEP + level
                case "sleep", level:
                    self._answer(lambda level=level: self.sleeper.sleep(level))
                case "wake", tags:
                    self._answer(lambda tags=tags: self._wake(tags))

    @torch.inference_mode()
    def _step(self) -> None:
        began = time.monotonic()
        self._admit()
        lengths = [len(it.tokens) - it.cached for it in self.running]
        batch = step.Batch(step.Mode.MIXED, extend_lens=lengths) if lengths else None
        row = step.sync_row(self.sync.config, batch, signal=max(self.signal, self.driver.vote))
        decision = self.sync.exchange(self.group, row)
        if decision.signal >= SLEEP:
            return self._sleep(decision.signal - SLEEP)
        if decision.any_tokens:  # A rank without tokens of its own still runs its experts for the others.
            with ForwardContext(step.plan_forward(self.config, sum(lengths), decision.tokens), self.mask):
                hidden = self.model.forward(self.running, self.cache, self.moe)
            self._emit(self.head.replay(len(hidden), hidden).tolist() if lengths else [])
            self.front_end.send(("step", time.monotonic() - began))
        self._count(decision.any_tokens)
        return self.driver.stepped(decision.signal)

    def _admit(self) -> None:
        free_rows = set(range(len(self.cache))) - {it.row for it in self.running}
        while free_rows and self.waiting:
            sequence = self.waiting.popleft()
            sequence.row = free_rows.pop()
            self.running.append(sequence)

    def _count(self, any_tokens: bool) -> None:
        was_running, wave, steps = self.counters
        if any_tokens:
            steps += 1
        elif was_running:
            wave += 1
        self.counters = int(any_tokens), wave, steps

    def _emit(self, tokens: list[int]) -> None:
        for sequence, token in zip(list(self.running), tokens, strict=True):
            sequence.cached = len(sequence.tokens)
            sequence.tokens.append(token)
            done = len(sequence.tokens) == sequence.limit or token == self.model.config.eos_token_id
            if done:
                self.running.remove(sequence)
            self.front_end.send(("token", sequence.request, token, done))

    # Sleep. All engines do so after the same step, or none does.

    def _sleep(self, level: int) -> None:
        self.signal = 0
        resizing = torch.tensor([int(self.sleeper.state.resizing)])
        dist.all_reduce(resizing, dist.ReduceOp.MAX, self.group.process_group)
        if resizing and not self.sleeper.state.resizing:
            self.front_end.send(("answer", PlanError("another engine is resizing; sleep once that is over")))
        else:
            self._answer(lambda: self.sleeper.sleep(level))

    def _wake(self, tags: tuple[str, ...] | None) -> Report:
        report = self.driver.wake(tags)
        if ("memory", "weights") in self.sleeper.state.held:
            self.sleeper.weights_loaded()  # Restoring them has read the checkpoint.
        return report

    def _answer(self, call: Callable[[], object]) -> None:
        try:
            answer = call()
        except (PlanError, ExecError) as error:
            answer = error
        self.front_end.send(("awake", self.sleeper.state.can_run))
        self.front_end.send(("answer", answer))

    def _release_weights(self, offload: bool) -> None:
        if not offload:  # On a CPU, weights that are offloaded to the host stay where they are.
            self.model.weights = {}
            self.experts.weights[:] = [[] for _ in self.loads]

    def _restore_weights(self) -> None:
        if not self.model.weights:
            self._read_experts(self.group.rank)
            self.model.weights = self.checkpoint.dense()

    def _read_experts(self, rank: int) -> None:
        rows = enumerate(self.experts.placement.slots[:, rank].tolist())
        self.experts.weights[:] = [[self.checkpoint.expert(layer, expert) for expert in row] for layer, row in rows]

    def _release_cache(self, _offload: bool) -> None:
        self.cache = self.cache.to("meta")
        for sequence in self.running:
            sequence.cached = 0

    def _restore_cache(self) -> None:
        self.cache = torch.zeros_like(self.cache, device="cpu")

    # The hooks of eeexec.elastic, beside `counters` and `sleeper`.

    def stage(self, resize: elastic.Resize, bridge: Group) -> Callable[[], None]:
        return self.experts.stage(resize, bridge, self.loads + 1)

    def kv_memory(self) -> int:
        return self.model.cache(MAX_REQUESTS, MAX_LENGTH, "meta").nbytes

    def warm_up(self, kv_memory: int | None) -> None:
        row_bytes = self.model.cache(1, MAX_LENGTH, "meta").nbytes
        self.cache = self.model.cache(kv_memory // row_bytes, MAX_LENGTH)
        self.head = devices.Graphs(
            self.model.sample,
            lambda rows: (torch.zeros(rows, self.model.config.hidden_size, dtype=self.cache.dtype),),
            range(1, len(self.cache) + 1),
        )
        self.head.capture()

    def switch(self, world: elastic.World, groups: Mapping[str, Group]) -> None:
        self.group = groups["ep"]
        top_k = self.model.config.num_experts_per_tok
        self.config = step.Config(
            device="cpu",
            dp=world.size,
            experts=world.experts,
            top_k=top_k,
            max_batched_tokens=MAX_REQUESTS * MAX_LENGTH,
            max_requests=MAX_REQUESTS,
        )
        self.sync = DPSync(step.SyncConfig(dp=world.size, signal=True), timeout=None)
        self.mask = MaskBuffer(torch.zeros(self.config.mask_size, dtype=torch.bool))
        self.moe = MoE(self.experts, self.group, top_k, self.loads)
        self.sleeper = self.sleeper or Sleeper(
            groups=groups,
            graphs={"main": self.head},
            memory={
                "weights": SimpleNamespace(release=self._release_weights, restore=self._restore_weights),
                "kv_cache": SimpleNamespace(release=self._release_cache, restore=self._restore_cache),
            },
        )


def serve(settings: Settings, member: int, kind: type[Engine] = Engine) -> None:
    """The life of one process or actor."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    with Client(settings.front_end) as front_end:
        front_end.send(member)
        try:
            engine = kind(settings, member, front_end)
            with engine.driver:
                front_end.send(("started",))
                engine.run()
        except ExecError as error:
            front_end.send(("stopped", str(error)))
        except (EOFError, ConnectionError):
            pass  # The front end has gone.
