"""Which of prefill's requests end in an offer. A response carries one, so of a request's samples only one may."""

from collections.abc import Hashable

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan._handoff._orders import Hold


@attrs.frozen
class Prefill:
    """The samples of one request are a family. A request with one sample is a family of its own."""

    families: FrozenMap[str, Hashable] = EMPTY  # by request id, while it runs or is held
    running: FrozenMap[Hashable, frozenset[str]] = EMPTY  # by family
    held: FrozenMap[Hashable, str] = EMPTY  # by family
    holds: tuple[Hold, ...] = ()  # for the next step
    withdrawals: tuple[str, ...] = ()

    def arrive(self, request_id: str, family: Hashable) -> "Prefill":
        """A sample that finished before this one came was not the last after all, so its hold ends."""
        withdrawn = (self.held[family],) if family in self.held else ()
        return attrs.evolve(
            self,
            families=self.families.set(request_id, family),
            running=self.running.set(family, self.running.get(family, frozenset()) | {request_id}),
            held=self.held.without(family),
            withdrawals=self.withdrawals + withdrawn,
        )

    def offers(self, request_id: str) -> bool:
        """Whether the request makes an offer if it completes now."""
        return request_id in self.families and len(self.running[self.families[request_id]]) == 1

    def finish(self, request_id: str, name: str | None) -> "Prefill":
        """`name` is that of its offer, if it made one."""
        if request_id not in self.families:
            return self
        family = self.families[request_id]
        others = self.running[family] - {request_id}
        running = self.running.set(family, others) if others else self.running.without(family)
        if name is None:
            return attrs.evolve(self, running=running, families=self.families.without(request_id))
        holds = (*self.holds, Hold(request_id, name))
        return attrs.evolve(self, running=running, held=self.held.set(family, request_id), holds=holds)

    def freed(self, request_id: str) -> "Prefill":
        """Its hold has ended on every rank."""
        if request_id not in self.families:
            return self
        family = self.families[request_id]
        held = self.held.without(family) if self.held.get(family) == request_id else self.held
        return attrs.evolve(self, families=self.families.without(request_id), held=held)

    def after_step(self) -> "Prefill":
        if not self.holds and not self.withdrawals:
            return self
        return attrs.evolve(self, holds=(), withdrawals=())
