"""Drives the coordinator's machine."""

import time
from collections.abc import Iterable
from typing import Any

from eeexec.elastic._driver import Driver, checked_address, checked_deadlines
from eeexec.elastic._lifeline import Lifelines
from eeexec.elastic._store import write_first_ledger
from eeexec.errors import PeerError
from eeexec.groups import connect_store
from eeplan import PlanError, elastic
from eeplan._values import MAX_RANKS, instance, items, seconds_or_zero, whole
from eeplan.elastic import protocol as p


class CoordinatorDriver(Driver[elastic.Coordinator]):
    """Asks for resizes and reports what becomes of the cluster. It belongs in whatever starts the engines.

    `host:port` is a store from `eeexec.groups.serve_store`. With `world`, this founds the cluster; without,
    it takes over from an earlier coordinator. If the store was replaced too, give `members`: the id of every engine
    that may be alive. One thread uses it, and calls `progress` regularly.
    """

    def __init__(
        self,
        host: str,
        port: int,
        world: elastic.World | None = None,
        *,
        deadlines: elastic.Deadlines | None = None,
        members: Iterable[int] = (),
    ) -> None:
        if world is not None and (instance("world", world, elastic.World).epoch or not world.members):
            raise PlanError(
                f"world has epoch {world.epoch} and {world.size} members", "make it with World.of", field="world"
            )
        running = frozenset(whole("members", member) for member in items("members", members, MAX_RANKS))
        if world and running:
            raise PlanError("members= is for a takeover, and world= founds a cluster", "give one", field="members")
        deadlines = checked_deadlines(deadlines)
        store = connect_store(*checked_address(host, port), deadlines.store)
        if world and not write_first_ledger(store, world):
            raise PlanError(
                "world differs from the one in the store", "leave it out to take that one over", field="world"
            )
        self._notices: list[elastic.Notice] = []
        self._lifelines = Lifelines((host, port), self._joiner_died)
        super().__init__(elastic.Coordinator(running=running), host, port, deadlines, greet=self._lifelines.publish)
        try:
            self._await_ledger(f"{host}:{port}")
        except BaseException:
            self.close()
            raise

    def _await_ledger(self, place: str) -> None:
        due = time.monotonic() + self.deadlines.store
        while self.state.ledger is None:
            if time.monotonic() < due:
                self._pump(0.1)
            elif self.state.running:
                raise PeerError(
                    f"not all of members {sorted(self.state.running)} answered in the store at {place}; "
                    "point each at it with use_store, and leave out those that have ended"
                )
            else:
                raise PeerError(
                    f"found no cluster at {place}; pass world= to found one, or members= if it was replaced"
                )

    @property
    def world(self) -> elastic.World:
        """The last committed world that this coordinator has seen."""
        return instance("ledger", self.state.ledger, p.Ledger).world

    @property
    def removable(self) -> tuple[int, ...]:
        """The ids of all members whose processes may be deleted: they have left, failed or never joined."""
        return self.state.removable

    def progress(self, *, wait: float = 0.0) -> list[elastic.Notice]:
        """The notices since the last call. It waits up to `wait` seconds for news, by default not at all."""
        wait = seconds_or_zero("wait", wait)
        self._pump(0.0 if self._notices else wait)
        notices = self._notices
        self._notices = []
        return notices

    def resize(self, size: int, *, hold: bool = False, **options: Any) -> elastic.Resize:
        """Begin `plan_resize(world, size, **options)`, or raise `PlanError` with nothing changed.

        Start the joiners when a notice says so. With `hold`, the resize waits as PREPARED for `commit`.
        A repeat of the resize that is under way changes nothing. One to the present size places the experts again.
        """
        self._handle(p.Requested(elastic.plan_resize(self.world, size, **options), instance("hold", hold, bool)))
        return instance("resize", self.state.resize, elastic.Resize)

    def ensure(self, size: int, *, hold: bool = False, **options: Any) -> elastic.Resize | None:
        """`resize`, for callers that may repeat themselves.

        It does nothing, and returns None, if the cluster is at `size` without those in `leave`, or on its way there.
        """
        resize = elastic.plan_request(self.state, size, **options)
        if resize is None:
            return None
        self._handle(p.Requested(resize, instance("hold", hold, bool)))
        return self.state.resize

    def commit(self) -> None:
        """Let a held resize commit, as soon as all are ready."""
        self._handle(p.Decided(commit=True))

    def cancel(self) -> None:
        """Abort the resize, unless it has committed. A notice tells which."""
        self._handle(p.Decided(commit=False))

    def lost(self, member: int) -> None:
        """Say that a member's process has ended, which spares the survivors the roll call's deadline."""
        self._handle(p.Lost(whole("member", member)))

    def close(self) -> None:
        """Stop coordinating. The engines serve on."""
        super().close()
        self._lifelines.close()

    def _joiner_died(self, member: int) -> None:
        self._news.put((p.Lost(member), lambda: True))

    def _interval(self) -> float:
        return 0.05 if self.state.idle else 0.01

    def _apply(self, effect: p.Effect) -> None:
        if isinstance(effect, elastic.Notice):
            self._notices.append(effect)
