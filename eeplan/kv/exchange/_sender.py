"""The prefill end: which use each want belongs to, when a request is covered, and when its lease ends.

A want joins the use that has its name now, if that use has anything left for the want's rank. Otherwise it is for
the name's next use, and waits. A failure retires the name, so that the side that comes second fails at once; but
it never ends a use that began before the one that failed. A want with `keep` reads a hold, and whatever becomes of
it, leaves the hold as it was.
"""

from typing import NamedTuple

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan.errors import PlanError
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._machine import Connection, Machine
from eeplan.kv.exchange._outflow import JobId, Outflow
from eeplan.kv.exchange._requests import Assignment, Coverage, assign
from eeplan.kv.exchange._settings import MAX_PEERS
from eeplan.kv.exchange._terms import CopyMode, Terms

_REMEMBERED = 4096  # failed names


class SenderUse(NamedTuple):
    offer: p.Offered
    coverage: Coverage | None  # A hold learns it from its first reader.
    computed: bool = False
    jobs: frozenset[JobId] = frozenset()
    ended: bool = False  # Its handle ends too, once no pack is reading its blocks.
    failure: p.Failure | None = None


@attrs.define(unsafe_hash=True, slots=False)
class SenderState(Outflow):
    PEERS = "decode"

    requests: FrozenMap[int, SenderUse] = EMPTY  # by use
    wants: FrozenMap[JobId, p.Want] = EMPTY  # waiting or in progress
    waiting: FrozenMap[str, tuple[JobId, ...]] = EMPTY  # by name
    failed: FrozenMap[str, p.Failure] = EMPTY  # by name
    failed_order: tuple[str, ...] = ()

    # Uses

    def _offered(self, offer: p.Offered) -> None:
        self._claim(offer.name, offer.use)
        coverage = Coverage.of_chunk(offer.assignment, self.profile.holding.rank) if offer.assignment else None
        self.requests = self.requests.set(offer.use, SenderUse(offer, coverage))
        self._do(p.SetTimer(p.Timer(p.Clock.DEADLINE, offer.use), offer.timeout))
        self._renew(offer.use)
        if coverage and not coverage.unread:
            self._end(offer.use, None)
        elif offer.name in self.failed:
            self._end(offer.use, self.failed[offer.name])

    def _computed(self, event: p.Computed) -> None:
        if self._is_live(event.use):
            self._change(event.use, computed=True)
            self._match_waiting(self.requests[event.use].offer.name)

    def _expired(self, event: p.Expired) -> None:
        clock, number = event.timer
        if clock is p.Clock.WATCH:
            self._watch_expired(number)
            return
        request = self.requests[number]
        name = request.offer.name
        timeout = request.offer.timeout
        if clock is p.Clock.LEASE and any(not self._is_stalled(job.peer) for job in request.jobs):
            self._renew(number)
        elif clock is p.Clock.LEASE:
            message = f"{name!r} expired: no decode rank renewed its lease of {request.offer.lease:g} s"
            self._end(number, p.Failure(p.Cause.LEASE, message))
        elif request.coverage is None:
            message = f"{name!r} expired after {timeout:g} s: no decode rank fetched it"
            self._end(number, p.Failure(p.Cause.DEADLINE, message + self._stranger()))
        else:
            self._end(number, self._overdue(name, timeout, request.coverage.readers))

    def _renew(self, use: int) -> None:
        if (lease := self.requests[use].offer.lease) is not None:
            self._do(p.SetTimer(p.Timer(p.Clock.LEASE, use), lease))

    def _is_live(self, use: int | None) -> bool:
        return use is not None and use in self.requests and not self.requests[use].ended

    def _change(self, use: int, **fields: object) -> None:
        self.requests = self.requests.set(use, self.requests[use]._replace(**fields))  # type: ignore[arg-type]

    def _uses(self) -> list[int]:
        return sorted(self.requests)

    def _fail_locally(self, use: int, cause: p.Cause, what: str) -> None:
        if self._is_live(use):
            self._end(use, p.Failure(cause, f"{self.requests[use].offer.name!r} {what}"))

    def _end(self, use: int, failure: p.Failure | None) -> None:
        request = self.requests[use]
        name = request.offer.name
        for job in sorted(request.jobs):
            self._do(p.Send(job.peer, p.Stop(job.number, failure.message if failure else f"{name!r} has ended")))
            self._forget(job)
        self._change(use, ended=True, failure=failure)
        self._do(p.SetTimer(p.Timer(p.Clock.DEADLINE, use), None))
        if request.offer.lease is not None:
            self._do(p.SetTimer(p.Timer(p.Clock.LEASE, use), None))
        if failure:
            self._retire_name(name, failure)
        self._settle(use)

    def _settle(self, use: int) -> None:
        request = self.requests[use]
        if request.ended and not self._is_packing(use):
            self.requests = self.requests.without(use)
            self.names = self.names.without(request.offer.name)
            self._do(p.End(use, request.failure))

    def _retire_name(self, name: str, failure: p.Failure) -> None:
        if name not in self.failed:
            advice = f"{failure.message} (to retry, use a new name)"
            self.failed = self.failed.set(name, failure._replace(message=advice))
            self.failed_order += (name,)
        if len(self.failed_order) > _REMEMBERED:
            self.failed = self.failed.without(self.failed_order[0])
            self.failed_order = self.failed_order[1:]
        self._match_waiting(name)

    # Wants

    def _want(self, peer: int, want: p.Want) -> None:
        job = JobId(peer, want.job)
        if job in self.wants or len(want.name) > p.MAX_NAME:
            raise PlanError("the peer broke the protocol: a Want is malformed or repeated")
        if self.connections[peer].jobs >= p.MAX_REQUESTS:
            raise PlanError("too many requests wait for the sender", "keep fewer in progress")
        self.wants = self.wants.set(job, want)
        self.waiting = self.waiting.set(want.name, (*self.waiting.get(want.name, ()), job))
        self._count_jobs(peer, +1)
        self._match(job)

    def _use_for(self, name: str, peer: int) -> int | None:
        """The live use of `name`, unless the peer's rank is due nothing more of it."""
        use = self.names.get(name)
        if use is None or not self._is_live(use):
            return None
        coverage = self.requests[use].coverage
        return use if coverage is None or self.connections[peer].rank in coverage.readers else None

    def _match_waiting(self, name: str) -> None:
        for job in self.waiting.get(name, ()):
            if job in self.wants and job not in self.flows:  # An earlier match may have settled it.
                self._match(job)

    def _match(self, job: JobId) -> None:
        name = self.wants[job].name
        use = self._use_for(name, job.peer)
        if use is None and name in self.failed:
            self._do(p.Send(job.peer, p.Stop(job.number, self.failed[name].message)))
            self._forget(job)
        elif use is not None and self.requests[use].computed:
            try:
                self._serve(job, use)
            except PlanError as error:
                failure = self._blame(p.Cause.MISMATCH, name, job.peer, str(error))
                if self.wants[job].keep:
                    self._do(p.Send(job.peer, p.Stop(job.number, failure.message)))
                    self._forget(job)
                else:
                    self._end(use, failure)

    def _serve(self, job: JobId, use: int) -> None:
        request = self.requests[use]
        want = self.wants[job]
        terms = self._terms(job.peer)
        assignment = self._assignment(request, want)
        reader = terms.decode.holding.rank
        terms.check(assignment.transfer.routes)
        coverage = request.coverage
        if not want.keep:
            coverage = coverage or Coverage.of_request(assignment, self.profile.holding.rank)
            if not coverage.includes(assignment.transfer):
                raise PlanError("its readers planned differently", "give all the same routes, request and request_key")
        if assignment.digest(reader) != want.digest:
            raise PlanError("the two sides planned differently", "give both the same tokens, tables and request_key")
        steps = terms.steps(assignment.legs.get(reader, ()), want.digest)
        self._change(use, coverage=coverage, jobs=request.jobs | {job})
        self._stop_waiting(job)
        self._start_flow(job, use, steps)
        if not steps.steps:
            self._do(p.Send(job.peer, p.Done(job.number)))
            self._credit(job)

    def _assignment(self, request: SenderUse, want: p.Want) -> Assignment:
        if request.offer.assignment is not None and want.transfer is None:
            return request.offer.assignment
        if request.offer.assignment is None and want.transfer is not None:
            return assign(want.transfer, self.profile.holding, "src")
        raise PlanError("send() pairs with receive(), and hold() with fetch()")

    def _done(self, peer: int, done: p.Done) -> None:
        job = JobId(peer, done.job)
        if job not in self.wants:
            return  # It crossed our Stop.
        if job not in self.flows or self.flows[job].unlanded:
            raise PlanError("the peer broke the protocol: it is Done with a job that has not been sent")
        self._touch(peer, progressed=True)
        self._credit(job)

    def _credit(self, job: JobId) -> None:
        use = self.flows[job].use
        if self.wants[job].keep:
            self._forget(job)
            self._renew(use)
            return
        coverage = self.requests[use].coverage
        assert coverage is not None, "a job that is served has taught it"
        chunk = self.wants[job].transfer or coverage.first.transfer
        coverage = coverage.after(chunk, self._terms(job.peer).decode.holding.rank)
        self._forget(job)
        self._change(use, coverage=coverage)
        if coverage.unread:
            self._renew(use)
        else:
            self._end(use, None)

    def _stop(self, peer: int, stop: p.Stop) -> None:
        if (job := JobId(peer, stop.job)) in self.wants:
            self._fail_job(job, p.Cause.STOPPED, stop.reason)

    def _decline(self, peer: int, decline: p.Decline) -> None:
        if len(decline.name) <= p.MAX_NAME:
            failure = self._blame(p.Cause.STOPPED, decline.name, peer, decline.reason)
            self._fail_name(decline.name, self._use_for(decline.name, peer), failure)

    def _renew_lease(self, peer: int, renew: p.Renew) -> None:
        if self._is_live(self.names.get(renew.name)):
            self._renew(self.names[renew.name])

    def _fail_job(self, job: JobId, cause: p.Cause, reason: str) -> None:
        if self.wants[job].keep:
            self._forget(job)
            return
        name = self.wants[job].name
        use = self.flows[job].use if job in self.flows else self._use_for(name, job.peer)
        self._forget(job)
        self._fail_name(name, use, self._blame(cause, name, job.peer, reason))

    def _fail_name(self, name: str, use: int | None, failure: p.Failure) -> None:
        if use is None:
            self._retire_name(name, failure)
        else:
            self._end(use, failure)

    def _stop_waiting(self, job: JobId) -> None:
        name = self.wants[job].name
        others = tuple(other for other in self.waiting[name] if other != job)
        self.waiting = self.waiting.set(name, others) if others else self.waiting.without(name)

    def _forget(self, job: JobId) -> None:
        if job in self.flows:
            use = self.flows[job].use
            self._change(use, jobs=self.requests[use].jobs - {job})
            self._end_flow(job)
        else:
            self._stop_waiting(job)
        self.wants = self.wants.without(job)
        self._count_jobs(job.peer, -1)

    # Connections

    def _accepted(self, event: p.Accepted) -> None:
        self._admit(event.peer, Connection(event.host))
        if len(self.connections) > MAX_PEERS:
            self._drop(event.peer, f"the sender has {MAX_PEERS:,} connections, which is the limit")

    def _hello(self, peer: int, hello: p.Hello) -> None:
        if not self.awake:
            raise PlanError("the sender is asleep: its cache is unregistered")
        previous = self.connections[peer].link
        if previous is not None:
            self._withdraw(peer)
            self._do(p.CloseLink(previous))
        self._update(peer, rank=hello.profile.holding.rank, link=None, ready=False)
        terms = Terms(self.profile, hello.profile)
        link = p.LinkId(peer, self.generation, previous.number + 1 if previous else 0)
        self._update(peer, link=link, terms=terms, staging=hello.staging)
        self._touch(peer, progressed=True)
        self._do(p.Greet(link))
        self._do(p.OpenLink(link, hello.card, copies=terms.mode is not CopyMode.READ))

    def _linked(self, event: p.LinkOpened) -> None:
        if not self._is_current(event.link):
            return
        peer = event.link.peer
        if event.error:
            self._drop(peer, event.error)
        else:
            self.troubles = self.troubles.without(self.connections[peer].rank)
            self._update(peer, ready=True)
            self._touch(peer, progressed=True)

    def _jobs_of(self, peer: int) -> list[JobId]:
        return sorted(job for job in self.wants if job.peer == peer) if self.connections[peer].jobs else []

    def _withdraw(self, peer: int) -> None:
        """Forget the peer's jobs without failing them: it will ask again."""
        self._drop_packs(peer)
        for job in self._jobs_of(peer):
            if job in self.flows:
                self._do(p.Progress(self.flows[job].use, -self.flows[job].moved))
            self._forget(job)

    def _abandon(self, peer: int, reason: str) -> None:
        self._drop_packs(peer)
        for job in self._jobs_of(peer):
            if job in self.wants:  # Failing one may have stopped another.
                self._fail_job(job, p.Cause.CONNECTION, reason)

    def _ignore(self, _: p.Event) -> None:
        pass

    HANDLERS = {  # noqa: RUF012
        p.Offered: _offered,
        p.Computed: _computed,
        p.Cancelled: Machine._cancelled,
        p.Expired: _expired,
        p.Unregistered: Machine._unregistered,
        p.Registered: Machine._registered,
        p.Accepted: _accepted,
        p.Received: Machine._received,
        p.Disconnected: Machine._disconnected,
        p.LinkOpened: _linked,
        p.PackStaged: Outflow._packed,
        p.PackMoved: Outflow._moved,
        p.LinkClosed: _ignore,
        p.Destroyed: _ignore,
    }
    MESSAGES = {  # noqa: RUF012
        p.Hello: _hello,
        p.Want: _want,
        p.Decline: _decline,
        p.Renew: _renew_lease,
        p.Go: Outflow._go,
        p.Done: _done,
        p.Stop: _stop,
        p.Bye: Machine._bye,
    }
