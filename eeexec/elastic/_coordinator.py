"""Drives the coordinator's machine."""

import time
from typing import Any

from eeexec.elastic._driver import Driver
from eeexec.elastic._store import found
from eeexec.errors import PeerError
from eeexec.groups import connect_store
from eeplan import PlanError, elastic
from eeplan._values import instance, seconds_or_zero, whole
from eeplan.elastic import protocol as p


class CoordinatorDriver(Driver[elastic.Coordinator]):
    """Asks for resizes and reports what becomes of the cluster. It belongs in whatever starts the engines.

    `host:port` is a store from `eeexec.groups.serve_store`. With `world`, this founds the cluster; without,
    it takes over from an earlier coordinator. One thread uses it, and calls `progress` regularly.
    """

    def __init__(
        self,
        host: str,
        port: int,
        world: elastic.World | None = None,
        *,
        deadlines: elastic.Deadlines | None = None,
    ) -> None:
        if world is not None and (instance("world", world, elastic.World).epoch or not world.members):
            raise PlanError(
                f"world has epoch {world.epoch} and {world.size} members", "make it with World.of", field="world"
            )
        self._notices: list[elastic.Notice] = []
        super().__init__(elastic.Coordinator(), host, port, deadlines)
        try:
            deadline = time.monotonic() + self.deadlines.store
            if world and not found(connect_store(host, port, self.deadlines.store), world):
                raise PlanError(
                    "world differs from the one in the store", "leave it out to take that one over", field="world"
                )
            while self.state.ledger is None:
                if time.monotonic() > deadline:
                    raise PeerError(f"found no cluster at {host}:{port}; pass world= to found one")
                self._pump(0.1)
        except BaseException:
            self.close()
            raise

    @property
    def world(self) -> elastic.World:
        """The last committed world that this coordinator has seen."""
        return instance("ledger", self.state.ledger, p.Ledger).world

    def progress(self, *, wait: float = 0.0) -> list[elastic.Notice]:
        """The notices since the last call. It waits up to `wait` seconds for news, by default not at all."""
        wait = seconds_or_zero("wait", wait)
        self._pump(0.0 if self._notices else wait)
        notices, self._notices = self._notices, []
        return notices

    def resize(self, size: int, *, hold: bool = False, **options: Any) -> elastic.Resize:
        """Begin `plan_resize(world, size, **options)`, or raise `PlanError` with nothing changed.

        Start the joiners when a notice says so. With `hold`, the resize waits as PREPARED for `commit`.
        """
        self._handle(p.Requested(elastic.plan_resize(self.world, size, **options), instance("hold", hold, bool)))
        return instance("resize", self.state.resize, elastic.Resize)

    def commit(self) -> None:
        """Let a held resize commit, as soon as all are ready."""
        self._handle(p.Decided(commit=True))

    def cancel(self) -> None:
        """Abort the resize, unless it has committed. A notice tells which."""
        self._handle(p.Decided(commit=False))

    def lost(self, member: int) -> None:
        """Say that a member's process has ended, which spares the survivors the roll call's deadline."""
        self._handle(p.Lost(whole("member", member)))

    def _interval(self) -> float:
        return 0.05 if self.state.idle else 0.01

    def _apply(self, effect: p.Effect) -> None:
        if isinstance(effect, elastic.Notice):
            self._notices.append(effect)
