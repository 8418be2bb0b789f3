"""The decode end: it dials the senders that a request names, asks each for a job, and counts what arrives."""

from typing import NamedTuple

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan.errors import PlanError
from eeplan.kv._endpoints import Endpoint
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._inflow import IncomingPack, Inflow
from eeplan.kv.exchange._machine import Connection, Machine, Watch
from eeplan.kv.exchange._outflow import JobId
from eeplan.kv.exchange._terms import CopyMode, Steps, Terms

REDIAL_SECONDS = 0.1


class ReceiverUse(NamedTuple):
    ask: p.Asked
    owing: frozenset[int]  # the prefill ranks that have yet to deliver
    computed: bool = False
    failure: p.Failure | None = None  # Its handle fails too, once no pack is being unpacked into its blocks.


class ReceiverJob(NamedTuple):
    asked: bool = False
    steps: Steps | None = None  # worked out at the first Ready
    arrived: int = 0  # steps
    moved: int = 0  # bytes


class SenderPeer(NamedTuple):
    """What only a receiver keeps of a peer."""

    rank: int
    address: Endpoint
    outbox: FrozenMap[p.Decline | p.Renew, None] = EMPTY  # for when the connection is ready
    declines: tuple[p.Decline, ...] = ()  # for when it is dialled
    old_link: p.LinkId | None = None  # It closes when the peer has let go of it too.


@attrs.define(unsafe_hash=True, slots=False)
class ReceiverState(Inflow):
    PEERS = "prefill"

    requests: FrozenMap[int, ReceiverUse] = EMPTY  # by use
    jobs: FrozenMap[JobId, ReceiverJob] = EMPTY  # A job's number is its use's.
    sources: FrozenMap[int, SenderPeer] = EMPTY  # by peer
    peers: FrozenMap[tuple[int, Endpoint], int] = EMPTY  # by rank and address
    dialled: int = 0  # peers so far

    # Uses

    def _asked(self, ask: p.Asked) -> None:
        if ask.claims_name:
            self._claim(ask.name, ask.use)
        self.requests = self.requests.set(ask.use, ReceiverUse(ask, frozenset(rank for rank, _ in ask.senders)))
        self._do(p.SetTimer(p.Timer(p.Clock.DEADLINE, ask.use), ask.timeout))
        for rank, address in ask.senders:
            self._add_job(ask.use, rank, address)
        self._settle(ask.use)

    def _computed(self, event: p.Computed) -> None:
        if self._is_live(event.use):
            self.requests = self.requests.set(event.use, self.requests[event.use]._replace(computed=True))
            for job in self._jobs_for(event.use):
                self._want(job)

    def _renewed(self, event: p.Renewed) -> None:
        for rank, address in event.senders:
            self._tell(self._peer_at(rank, address), p.Renew(event.name))

    def _declined(self, event: p.Declined) -> None:
        """These do not wait for the handshake, which fails if the peer has another model or transport."""
        decline = p.Decline(event.name, event.reason)
        for rank, address in event.senders:
            peer = self._peer_at(rank, address)
            if self.connections[peer].link is None:
                source = self.sources[peer]
                self.sources = self.sources.set(peer, source._replace(declines=(*source.declines, decline)))
            else:
                self._do(p.Send(peer, decline))

    def _expired(self, event: p.Expired) -> None:
        clock, number = event.timer
        if clock is p.Clock.DEADLINE:
            request = self.requests[number]
            self._fail(number, self._overdue(request.ask.name, request.ask.timeout, sorted(request.owing)))
        elif self.connections[number].watch is Watch.REDIAL:
            self._update(number, watch=Watch.NONE)
            self._do(p.Dial(number, self.sources[number].address))
        else:
            self._watch_expired(number)

    def _is_live(self, use: int) -> bool:
        return use in self.requests and self.requests[use].failure is None

    def _uses(self) -> list[int]:
        return sorted(self.requests)

    def _fail_locally(self, use: int, cause: p.Cause, what: str) -> None:
        if self._is_live(use):
            self._fail(use, p.Failure(cause, f"{self.requests[use].ask.name!r} {what}"))

    def _fail_job(self, job: JobId, cause: p.Cause, reason: str) -> None:
        """Fail a job's request because of its peer, which need not be told."""
        failure = self._blame(cause, self.requests[job.number].ask.name, job.peer, reason)
        self._forget(job)
        self._fail(job.number, failure)

    def _fail(self, use: int, failure: p.Failure) -> None:
        request = self.requests[use]
        for job in self._jobs_for(use):
            if self.jobs[job].asked:
                self._do(p.Send(job.peer, p.Stop(use, failure.message)))
            elif not request.ask.keep:
                self._tell(job.peer, p.Decline(request.ask.name, failure.message))
            self._forget(job)
        self.requests = self.requests.set(use, request._replace(failure=failure))
        self._do(p.SetTimer(p.Timer(p.Clock.DEADLINE, use), None))
        self._settle(use)

    def _settle(self, use: int) -> None:
        if use not in self.requests:
            return
        ask, owing, _, failure = self.requests[use]
        if (owing and not failure) or self._is_unpacking(use):
            return
        self.requests = self.requests.without(use)
        if ask.claims_name:
            self.names = self.names.without(ask.name)
        if not failure:
            self._do(p.SetTimer(p.Timer(p.Clock.DEADLINE, use), None))
            self._do(p.End(use, None))
            return
        exposed = self._exposed_to(use)
        if exposed:
            self.quarantined |= {use}
        self._do(
            p.End(use, failure, invalid=ask.assignment.legs_with(owing), quarantined=ask.assignment.legs_with(exposed))
        )

    # Jobs

    def _add_job(self, use: int, rank: int, address: Endpoint) -> None:
        peer = self._peer_at(rank, address)
        self.jobs = self.jobs.set(JobId(peer, use), ReceiverJob())
        self._count_jobs(peer, +1)

    def _jobs_for(self, use: int) -> list[JobId]:
        jobs = (JobId(self.peers[sender], use) for sender in self.requests[use].ask.senders if sender in self.peers)
        return [job for job in jobs if job in self.jobs]

    def _jobs_of(self, peer: int) -> list[JobId]:
        return sorted(job for job in self.jobs if job.peer == peer) if self.connections[peer].jobs else []

    def _forget(self, job: JobId) -> None:
        self.jobs = self.jobs.without(job)
        self._count_jobs(job.peer, -1)

    def _want(self, job: JobId) -> None:
        if job not in self.jobs:
            return  # Its request has failed on another sender.
        request = self.requests[job.number]
        if not request.computed or not self.connections[job.peer].ready:
            return
        ask = request.ask
        try:
            self._terms(job.peer).check(ask.assignment.transfer.routes)
        except PlanError as error:
            self._fail(ask.use, self._blame(p.Cause.MISMATCH, ask.name, job.peer, str(error)))
            return
        digest = ask.assignment.digest(self.sources[job.peer].rank)
        transfer = ask.assignment.transfer if ask.fetch else None
        self.jobs = self.jobs.set(job, ReceiverJob(asked=True))
        self._do(p.Send(job.peer, p.Want(ask.use, ask.name, digest, transfer, ask.keep)))

    def _job(self, peer: int, number: int) -> JobId | None:
        """None if a message about it has crossed our Stop."""
        job = JobId(peer, number)
        return job if job in self.jobs else None

    def _ready(self, peer: int, ready: p.Ready) -> None:
        if not self.connections[peer].ready:
            return  # It crossed our new Hello.
        steps = None
        if job := self._job(peer, ready.job):
            steps = self.jobs[job].steps or self._plan(job)
            if not 0 <= ready.step < len(steps.steps) or steps.steps[ready.step].size != ready.size:
                raise PlanError("the peer broke the protocol: it offers a pack that the job does not have")
        self._offer(peer, ready, steps)

    def _plan(self, job: JobId) -> Steps:
        assignment = self.requests[job.number].ask.assignment
        rank = self.sources[job.peer].rank
        steps = self._terms(job.peer).steps(assignment.legs.get(rank, ()), assignment.digest(rank))
        self.jobs = self.jobs.set(job, self.jobs[job]._replace(steps=steps))
        return steps

    def _is_wanted(self, key: p.PackId, pack: IncomingPack) -> bool:
        return pack.steps is not None and JobId(key.link.peer, pack.use) in self.jobs

    def _arrived(self, key: p.PackId, pack: IncomingPack) -> None:
        job = JobId(key.link.peer, pack.use)
        _, steps, arrived, moved = self.jobs[job]
        assert steps is not None
        self.jobs = self.jobs.set(
            job, ReceiverJob(asked=True, steps=steps, arrived=arrived + 1, moved=moved + pack.ready.size)
        )
        self._do(p.Progress(pack.use, pack.ready.size))
        if arrived + 1 == len(steps.steps):
            self._do(p.Send(job.peer, p.Done(job.number)))
            self._complete(job)

    def _done(self, peer: int, done: p.Done) -> None:
        if job := self._job(peer, done.job):
            if self.sources[peer].rank in self.requests[job.number].ask.assignment.legs:
                raise PlanError("the peer broke the protocol: it is Done with a job that has cells")
            self._complete(job)

    def _complete(self, job: JobId) -> None:
        request = self.requests[job.number]
        owing = request.owing - {self.sources[job.peer].rank}
        self.requests = self.requests.set(job.number, request._replace(owing=owing))
        self._forget(job)
        self._settle(job.number)

    def _stop(self, peer: int, stop: p.Stop) -> None:
        if job := self._job(peer, stop.job):
            self._fail_job(job, p.Cause.STOPPED, stop.reason)

    def _start_over(self, job: JobId) -> None:
        if self.jobs[job].moved:
            self._do(p.Progress(job.number, -self.jobs[job].moved))
        self.jobs = self.jobs.set(job, ReceiverJob())

    # Connections

    def _peer_at(self, rank: int, address: Endpoint) -> int:
        if (rank, address) not in self.peers:
            peer = self.dialled
            self.dialled += 1
            self._admit(peer, Connection(f"{address.host}:{address.port}", rank))
            self.peers = self.peers.set((rank, address), peer)
            self.sources = self.sources.set(peer, SenderPeer(rank, address))
            self._do(p.Dial(peer, address))
        return self.peers[rank, address]

    def _tell(self, peer: int, message: p.Decline | p.Renew) -> None:
        source = self.sources[peer]
        if self.connections[peer].ready:
            self._touch(peer, progressed=not self._owes_answer(peer))
            self._do(p.Send(peer, message))
        else:
            self.sources = self.sources.set(peer, source._replace(outbox=source.outbox.set(message, None)))

    def _dialled(self, event: p.Dialled) -> None:
        if event.peer in self.connections:
            for decline in self.sources[event.peer].declines:
                self._do(p.Send(event.peer, decline))
            self._greet(event.peer)
        else:
            self._do(p.Close(event.peer, ""))

    def _dial_failed(self, event: p.DialFailed) -> None:
        """A sender may start after its receivers, so keep trying. But one that holds a request was listening."""
        peer = event.peer
        if peer not in self.connections:
            return
        trouble = f"nothing answers at {self.connections[peer].where} ({event.reason})"
        self.troubles = self.troubles.set(self.sources[peer].rank, trouble)
        for job in self._jobs_of(peer):
            if event.refused and self.requests[job.number].ask.fetch:
                self._fail_job(job, p.Cause.CONNECTION, trouble)
        if self.connections[peer].jobs:
            self.sources = self.sources.set(peer, self.sources[peer]._replace(outbox=EMPTY))
            self._arm(peer, Watch.REDIAL, REDIAL_SECONDS)
        else:
            self._drop(peer, trouble)

    def _greet(self, peer: int) -> None:
        previous = self.connections[peer].link
        if (
            previous is not None and self._mode(peer) is CopyMode.TWO_SIDED
        ):  # Closing it now would fail the peer's send.
            self.sources = self.sources.set(peer, self.sources[peer]._replace(old_link=previous))
        elif previous is not None:
            self._do(p.CloseLink(previous))
        for job in self._jobs_of(peer):
            self._start_over(job)
        link = p.LinkId(peer, self.generation)
        self._update(peer, link=link, ready=False)
        self._touch(peer, progressed=True)
        self._do(p.Greet(link))

    def _hello(self, peer: int, hello: p.Hello) -> None:
        source = self.sources[peer]
        if self.connections[peer].ready:
            raise PlanError("the peer broke the protocol: it says Hello twice")
        if hello.profile.holding.rank != source.rank:
            raise PlanError(f"prefill rank {hello.profile.holding.rank} listens there", "list `senders` in rank order")
        terms = Terms(hello.profile, self.profile)
        self.sources = self.sources.set(peer, SenderPeer(source.rank, source.address))
        self.troubles = self.troubles.without(source.rank)
        self._update(peer, terms=terms, staging=hello.staging, ready=True)
        if source.old_link is not None:
            self._do(p.CloseLink(source.old_link))
        self._do(p.OpenLink(self._link(peer), hello.card, copies=terms.mode is not CopyMode.WRITE))
        for message in sorted(source.outbox, key=repr):
            self._do(p.Send(peer, message))
        for job in self._jobs_of(peer):
            self._want(job)

    def _linked(self, event: p.LinkOpened) -> None:
        if event.error and self._is_current(event.link):
            self._drop(event.link.peer, event.error)

    def _evict(self, peer: int) -> None:
        """Let the sender hang up. If our link closed first, a copy might fail it before it had read our last Done."""
        self._stop_using(peer)
        self._update(peer, ready=False)
        self._touch(peer)
        self._do(p.Send(peer, p.Bye("")))

    def _stop_using(self, peer: int) -> None:
        sender = self.sources[peer].rank, self.sources[peer].address
        if self.peers.get(sender) == peer:
            self.peers = self.peers.without(sender)

    def _abandon(self, peer: int, reason: str) -> None:
        """Without a reason, the sender evicted us as our Want was on its way: ask again on a new connection."""
        source = self.sources[peer]
        jobs = self._jobs_of(peer)
        self._drop_packs(peer)
        self._stop_using(peer)
        for job in jobs:
            if reason:
                self._fail_job(job, p.Cause.CONNECTION, reason)
            else:
                self._start_over(job)
                self._forget(job)
                self._add_job(job.number, source.rank, source.address)
        self.sources = self.sources.without(peer)
        if source.old_link is not None:
            self._do(p.CloseLink(source.old_link))

    HANDLERS = {  # noqa: RUF012
        p.Asked: _asked,
        p.Computed: _computed,
        p.Cancelled: Machine._cancelled,
        p.Renewed: _renewed,
        p.Declined: _declined,
        p.Expired: _expired,
        p.Unregistered: Machine._unregistered,
        p.Registered: Machine._registered,
        p.Dialled: _dialled,
        p.DialFailed: _dial_failed,
        p.Received: Machine._received,
        p.Disconnected: Machine._disconnected,
        p.LinkOpened: _linked,
        p.PackStaged: Inflow._unpacked,
        p.PackMoved: Inflow._moved,
        p.LinkClosed: Inflow._unlinked,
        p.Destroyed: Inflow._destroyed,
    }
    MESSAGES = {  # noqa: RUF012
        p.Hello: _hello,
        p.Ready: _ready,
        p.Landed: Inflow._landed,
        p.Done: _done,
        p.Stop: _stop,
        p.Bye: Machine._bye,
    }
