"""The sender's packs: what goes next, and who gets staging.

Each peer has two queues of jobs, small and large. Queues take turns at the free slots, and a peer's two take turns
on its link, so a small job waits for one pack of a large one at most.

A slot is only ever read by a peer, so the sender can always take it back. It does so when a job stops, and when
a stalled peer holds what another needs. The pack is then spoilt: its Landed says so, and its step goes again.
"""

from typing import NamedTuple

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._machine import Machine
from eeplan.kv.exchange._stages import SENDING, PackStage, Trigger, next_stage
from eeplan.kv.exchange._terms import CopyMode, Steps

STALL_SECONDS = 0.25
WINDOW = 2  # packs of one queue: one is packed while the other is copied


class JobId(NamedTuple):
    peer: int
    number: int


class QueueId(NamedTuple):
    peer: int
    small: bool


class ServedJob(NamedTuple):
    """A job that is being served."""

    use: int
    steps: Steps
    queue: QueueId
    unlanded: int
    started: int = 0  # steps
    again: tuple[int, ...] = ()  # steps whose packs were spoilt
    moved: int = 0  # bytes

    @property
    def has_steps_left(self) -> bool:
        return bool(self.again) or self.started < len(self.steps.steps)


class OutgoingPack(NamedTuple):
    job: JobId | None  # None once the job has ended
    use: int
    queue: QueueId
    step: int
    stage: PackStage
    slot: int | None  # None once it is taken back. A pack in place has one too, which bounds the copies in progress.
    remote: int = 0


class Pace(NamedTuple):
    """How things have gone with one peer."""

    packs: int = 0
    small_went_last: bool = False
    spoilt: int = 0  # Each copy that was spoilt doubles our patience, so a slow peer still gets through.
    unconfirmed: int = 0  # jobs that have landed, and wait for Done


@attrs.define(unsafe_hash=True, slots=False)
class Outflow(Machine):
    flows: FrozenMap[JobId, ServedJob] = EMPTY
    queues: FrozenMap[QueueId, tuple[JobId, ...]] = EMPTY  # the jobs with steps left, oldest first
    line: tuple[QueueId, ...] = ()  # the same queues, in the order of their turns
    packs: FrozenMap[p.PackId, OutgoingPack] = EMPTY
    paces: FrozenMap[int, Pace] = EMPTY

    def _renew(self, use: int) -> None:
        """The use's reader is alive."""
        raise NotImplementedError

    def _settle(self, use: int) -> None:
        """A pack has stopped reading the use's blocks."""
        raise NotImplementedError

    # Jobs

    def _start_flow(self, job: JobId, use: int, steps: Steps) -> None:
        is_small = sum(step.size for step in steps.steps) <= self._terms(job.peer).slot_bytes
        flow = ServedJob(use, steps, QueueId(job.peer, is_small), unlanded=len(steps.steps))
        self.flows = self.flows.set(job, flow)
        if flow.has_steps_left:
            self._set_queue(flow.queue, (*self.queues.get(flow.queue, ()), job))

    def _end_flow(self, job: JobId) -> None:
        flow = self.flows[job]
        self.flows = self.flows.without(job)
        if flow.has_steps_left:
            jobs = self.queues[flow.queue]
            place = jobs.index(job)
            self._set_queue(flow.queue, jobs[:place] + jobs[place + 1 :])
        if flow.steps.steps and not flow.unlanded and job.peer in self.paces:
            self._pace(job.peer, unconfirmed=self.paces[job.peer].unconfirmed - 1)
        for key, pack in sorted(self.packs.items()):
            if pack.job != job:
                continue
            if pack.stage is PackStage.PACKING:
                self.packs = self.packs.set(key, pack._replace(job=None))
            elif pack.stage is PackStage.COPYING:
                self.packs = self.packs.set(key, pack._replace(job=None, slot=None))
            else:
                self._finish(key, pack._replace(job=None, slot=None))

    def _set_queue(self, queue: QueueId, jobs: tuple[JobId, ...]) -> None:
        if not jobs:
            self.queues = self.queues.without(queue)
            self.line = tuple(other for other in self.line if other != queue)
            return
        if queue not in self.queues:
            self.line += (queue,)
        self.queues = self.queues.set(queue, jobs)

    def _drop_packs(self, peer: int) -> None:
        """The peer's link is going, and with it every pack but those still in this process's hands."""
        self.paces = self.paces.without(peer)
        for key, pack in self.packs.items():
            if key.link.peer == peer and pack.stage is not PackStage.PACKING:
                self.packs = self.packs.without(key)

    def _is_packing(self, use: int) -> bool:
        return any(pack.use == use and pack.stage is PackStage.PACKING for pack in self.packs.values())

    def _pace(self, peer: int, **fields: int) -> None:
        self.paces = self.paces.set(peer, self.paces.get(peer, Pace())._replace(**fields))  # type: ignore[arg-type]

    # Turns

    def _schedule(self) -> None:
        for peer in list(self._touched):
            if peer in self.connections:
                self._start_copy(peer)
        while self.line and self._start_pack():
            pass

    def _start_pack(self) -> bool:
        """Give a slot to the first queue that can use one. Returns whether there was one."""
        packs = self.packs.items()
        taken = {pack.slot for _, pack in packs}
        free = [slot for slot in range(self.settings.slots) if slot not in taken]
        stalled = [] if free else [key for key, pack in packs if self._gives_way(key, pack)]
        if not free and not stalled:
            return False
        in_flight = [pack.queue for _, pack in packs]
        queue = next(
            (each for each in self.line if in_flight.count(each) < WINDOW and self._is_served(each.peer)), None
        )
        if queue is None:
            return False
        self._pack(queue, free[0] if free else self._take_back(stalled))
        return True

    def _is_served(self, peer: int) -> bool:
        is_silent = self._is_stalled(peer) and not self._touched.get(peer) and self._owes_answer(peer)
        return self.connections[peer].ready and not is_silent

    def _gives_way(self, key: p.PackId, pack: OutgoingPack) -> bool:
        return pack.slot is not None and pack.stage is not PackStage.PACKING and not self._is_served(key.link.peer)

    def _take_back(self, candidates: list[p.PackId]) -> int:
        """Spoil a pack for its slot. One whose copy has not begun loses less."""
        key = min(candidates, key=lambda key: (self.packs[key].stage is PackStage.COPYING, key))
        pack = self.packs[key]
        if pack.stage is PackStage.COPYING:
            self._pace(key.link.peer, spoilt=min(self.paces[key.link.peer].spoilt + 1, 32))
        self.packs = self.packs.set(key, pack._replace(slot=None))
        assert pack.slot is not None
        return pack.slot

    def _pack(self, queue: QueueId, slot: int) -> None:
        job = self.queues[queue][0]
        flow = self.flows[job]
        if flow.again:
            number = flow.again[0]
            flow = flow._replace(again=flow.again[1:])
        else:
            number = flow.started
            flow = flow._replace(started=number + 1)
        self.flows = self.flows.set(job, flow)
        self.line = (*(other for other in self.line if other != queue), queue)
        if not flow.has_steps_left:
            self._set_queue(queue, self.queues[queue][1:])
        key = p.PackId(self._link(job.peer), self.paces.get(job.peer, Pace()).packs)
        self._pace(job.peer, packs=key.number + 1)
        pack = OutgoingPack(job, flow.use, queue, number, PackStage.PACKING, slot)
        if flow.steps.steps[number].in_place:
            self._advance_pack(key, pack, Trigger.PACKED)
            self._start_copy(job.peer)
        else:
            self.packs = self.packs.set(key, pack)
            self._do(p.StagePack(key, slot, flow.steps.steps[number]))

    def _start_copy(self, peer: int) -> None:
        """If the peer's link is free, give it to the oldest pack of the queue whose turn it is."""
        while True:
            packs = sorted((key, pack) for key, pack in self.packs.items() if key.link.peer == peer)
            queued = [(key, pack) for key, pack in packs if pack.stage is PackStage.QUEUED]
            if not queued or any(pack.stage is PackStage.COPYING for _, pack in packs):
                return
            last = self.paces[peer].small_went_last
            key, pack = next(((key, pack) for key, pack in queued if pack.queue.small != last), queued[0])
            if pack.slot is None:
                self._finish(key, pack)
            else:
                if pack.queue.small != last:
                    self._pace(peer, small_went_last=pack.queue.small)
                self._advance_pack(key, pack, Trigger.TURN)
                return

    # A pack's events

    def _packed(self, event: p.PackStaged) -> None:
        pack = self.packs[event.pack]
        if pack.job is not None and not event.error:
            self._advance_pack(event.pack, pack, Trigger.PACKED)
            return
        self.packs = self.packs.without(event.pack)
        if pack.job is None:
            self._settle(pack.use)
        else:
            self._fail_locally(pack.use, p.Cause.DEVICE, f"could not be packed: {event.error}")

    def _go(self, peer: int, go: p.Go) -> None:
        key = p.PackId(self._link(peer), go.pack)
        if key in self.packs:  # Otherwise it crossed our Landed.
            self._touch(peer, progressed=True)
            remote = self._remote(peer, self._terms(peer).decode, go.slot)
            self._advance_pack(key, self.packs[key]._replace(remote=remote), Trigger.GO)

    def _moved(self, event: p.PackMoved) -> None:
        if event.pack not in self.packs:
            return  # Its link has gone.
        peer = event.pack.link.peer
        if event.error:
            self._drop(peer, event.error)
        else:
            self._touch(peer, progressed=True)
            self._advance_pack(event.pack, self.packs[event.pack], Trigger.MOVED)

    def _advance_pack(self, key: p.PackId, pack: OutgoingPack, trigger: Trigger) -> None:
        peer = key.link.peer
        mode = self._mode(peer)
        stage = next_stage(SENDING, mode, pack.stage, trigger)
        self._touch(peer)
        if stage is PackStage.OVER:
            self._finish(key, pack)
            return
        self.packs = self.packs.set(key, pack._replace(stage=stage))
        if stage is PackStage.QUEUED:
            return
        assert pack.job is not None and pack.slot is not None, "a spoilt pack never starts a copy"
        step = self.flows[pack.job].steps.steps[pack.step]
        if stage is PackStage.ASKING or mode is not CopyMode.WRITE:
            self._do(p.Send(peer, p.Ready(pack.job.number, key.number, pack.step, step.size, pack.slot)))
        if stage is PackStage.COPYING and mode is not CopyMode.READ:
            self._do(p.MovePack(key, pack.slot, pack.remote, step.size, step if step.in_place else None))

    def _finish(self, key: p.PackId, pack: OutgoingPack) -> None:
        peer = key.link.peer
        is_sound = pack.slot is not None
        self.packs = self.packs.without(key)
        self._touch(peer)
        if pack.stage is PackStage.COPYING or self._mode(peer) is CopyMode.WRITE:  # The receiver has had its Ready.
            self._do(p.Send(peer, p.Landed(key.number, is_sound)))
        if pack.job is None:
            return
        flow = self.flows[pack.job]
        if not is_sound:
            if not flow.has_steps_left:
                self._set_queue(flow.queue, (pack.job, *self.queues.get(flow.queue, ())))
            self.flows = self.flows.set(pack.job, flow._replace(again=(*flow.again, pack.step)))
            return
        size = flow.steps.steps[pack.step].size
        self.flows = self.flows.set(pack.job, flow._replace(unlanded=flow.unlanded - 1, moved=flow.moved + size))
        self._do(p.Progress(flow.use, size))
        self._renew(flow.use)
        if flow.unlanded == 1:
            self._pace(peer, unconfirmed=self.paces[peer].unconfirmed + 1)

    # The watch

    def _owes_answer(self, peer: int) -> bool:
        if not self.connections[peer].ready or self.paces.get(peer, Pace()).unconfirmed:
            return True
        return any(key.link.peer == peer and pack.stage is not PackStage.PACKING for key, pack in self.packs.items())

    def _patience(self, peer: int) -> float:
        return STALL_SECONDS * 2.0 ** self.paces.get(peer, Pace()).spoilt
