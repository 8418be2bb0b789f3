"""The receiver's packs: who gets staging, where a late write may land, and when the transport starts anew.

No library can withdraw a copy. So a slot that a silent peer may still write to is never reused, and blocks that
it may write to in place are quarantined. Both end with the generation. A new one starts only when a quarantine or
a lack of slots calls for it; each healthy peer moves over between packs, and fails nothing by that.
"""

from typing import NamedTuple

import attrs

from eeplan._frozen_map import EMPTY, FrozenMap
from eeplan.errors import PlanError
from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange._machine import Machine
from eeplan.kv.exchange._outflow import WINDOW
from eeplan.kv.exchange._stages import RECEIVING, PackStage, Trigger, next_stage
from eeplan.kv.exchange._terms import CopyMode, Steps

STALL_SECONDS = 1.0  # longer than a sender's, because a new generation costs more than a spoilt pack


class IncomingPack(NamedTuple):
    ready: p.Ready
    rank: int  # the sender's
    mode: CopyMode
    steps: Steps | None  # None if the job had ended when it was offered
    remote: int
    stage: PackStage = PackStage.OFFERED
    slot: int | None = None  # A pack in place has one too, which bounds the copies in progress.
    sound: bool | None = None  # what Landed said

    @property
    def use(self) -> int:
        return self.ready.job

    @property
    def in_place(self) -> bool:
        return self.steps is not None and self.steps.steps[self.ready.step].in_place

    @property
    def may_be_written(self) -> bool:
        is_granted = self.mode is CopyMode.WRITE and self.stage is PackStage.UNCONFIRMED
        return is_granted or self.stage in (PackStage.COPYING, PackStage.LOST)


@attrs.define(unsafe_hash=True, slots=False)
class Inflow(Machine):
    packs: FrozenMap[p.PackId, IncomingPack] = EMPTY  # those with a slot
    offers: tuple[tuple[p.PackId, IncomingPack], ...] = ()  # those without, oldest first
    quarantined: frozenset[int] = frozenset()  # uses
    moving_over: frozenset[int] = frozenset()  # peers whose link is of a retired generation

    def _is_wanted(self, key: p.PackId, pack: IncomingPack) -> bool:
        """Whether the pack's job goes on."""
        raise NotImplementedError

    def _arrived(self, key: p.PackId, pack: IncomingPack) -> None:
        """The pack's cells are in place."""
        raise NotImplementedError

    def _settle(self, use: int) -> None:
        """A pack has stopped writing to the use's blocks."""
        raise NotImplementedError

    def _greet(self, peer: int) -> None:
        """Ask the peer for a link of the current generation."""
        raise NotImplementedError

    # Turns

    def _offer(self, peer: int, ready: p.Ready, steps: Steps | None) -> None:
        terms = self._terms(peer)
        key = p.PackId(self._link(peer), ready.pack)
        earlier = [other for other, _ in self.offers if other.link == key.link]
        is_repeated = key in self.packs or key in earlier
        is_past_the_window = terms.mode is not CopyMode.TWO_SIDED and len(earlier) >= 2 * WINDOW
        if is_repeated or is_past_the_window:
            raise PlanError("the peer broke the protocol: it offers a pack twice, or too many")
        if steps is None and terms.mode is CopyMode.TWO_SIDED and not 0 < ready.size <= terms.slot_bytes:
            raise PlanError(f"the peer broke the protocol: a pack of {ready.size:,} bytes does not fit a slot")
        remote = self._remote(peer, terms.prefill, ready.slot)
        self.offers += ((key, IncomingPack(ready, terms.prefill.holding.rank, terms.mode, steps, remote)),)

    def _schedule(self) -> None:
        if self.offers:
            self._grant_slots()
        if self.packs and self._needs_new_generation():
            self._retire()
            self.moving_over = frozenset(peer for peer, connection in self.connections.items() if connection.link)
        for peer in sorted(self.moving_over):
            has_packs = any(
                key.link.peer == peer and pack.stage is not PackStage.LOST for key, pack in self.packs.items()
            )
            if self.connections[peer].ready and not has_packs:
                self.moving_over -= {peer}
                self._drop_offers(peer)
                self._greet(peer)
        for use in sorted(self.quarantined):
            if not self._exposed_to(use):
                self.quarantined -= {use}
                self._do(p.EndQuarantine(use))

    def _grant_slots(self) -> None:
        taken = {pack.slot for _, pack in self._current_packs()}
        free = [slot for slot in range(self.settings.slots) if slot not in taken]
        offers = self.offers
        self.offers = ()
        for key, pack in offers:
            is_wanted = self._is_wanted(key, pack)
            if key.link.generation != self.generation:
                self.offers += ((key, pack),)
            elif not is_wanted and pack.mode is not CopyMode.TWO_SIDED:  # A send must be received even so.
                self._refuse(key, pack)
            elif free:
                self._advance_pack(key, pack._replace(slot=free.pop(0)), Trigger.TURN)
            else:
                self.offers += ((key, pack),)

    def _refuse(self, key: p.PackId, pack: IncomingPack) -> None:
        """A sender withdraws a write by itself when it hears Stop, but must be told that nobody is reading."""
        if pack.mode is CopyMode.READ:
            self._do(p.Send(key.link.peer, p.Go(key.number, 0)))

    def _current_packs(self) -> list[tuple[p.PackId, IncomingPack]]:
        return [(key, pack) for key, pack in self.packs.items() if key.link.generation == self.generation]

    def _needs_new_generation(self) -> bool:
        packs = self._current_packs()
        lost = [pack for _, pack in packs if pack.stage is PackStage.LOST and pack.mode is not CopyMode.TWO_SIDED]
        if any(pack.in_place for pack in lost) or 2 * len(lost) > self.settings.slots:
            return True
        if len(packs) < self.settings.slots or not all(self._is_stuck(key, pack) for key, pack in packs):
            return False
        waiting = [key.link.peer for key, _ in self.offers if key.link.generation == self.generation]
        return any(not self._is_stalled(peer) for peer in waiting)

    def _is_stuck(self, key: p.PackId, pack: IncomingPack) -> bool:
        if pack.stage is PackStage.UNPACKING:
            return False
        return not self._is_current(key.link) or self._is_stalled(key.link.peer)

    def _exposed_to(self, use: int) -> set[int]:
        """The prefill ranks whose bytes may still land in the use's blocks."""
        return {pack.rank for pack in self.packs.values() if pack.use == use and pack.in_place and pack.may_be_written}

    def _is_unpacking(self, use: int) -> bool:
        return any(pack.use == use and pack.stage is PackStage.UNPACKING for pack in self.packs.values())

    # A pack's events

    def _landed(self, peer: int, landed: p.Landed) -> None:
        key = p.PackId(self._link(peer), landed.pack)
        if key in self.packs:
            self._touch(peer, progressed=True)
            self._advance_pack(key, self.packs[key]._replace(sound=landed.sound), Trigger.LANDED)
        elif (pack := dict(self.offers).get(key)) is not None:
            if next_stage(RECEIVING, pack.mode, pack.stage, Trigger.LANDED) is PackStage.OVER:
                self.offers = tuple((other, offered) for other, offered in self.offers if other != key)
            else:
                self.offers = tuple((dict(self.offers) | {key: pack._replace(sound=landed.sound)}).items())

    def _moved(self, event: p.PackMoved) -> None:
        key = event.pack
        pack = self.packs[key]
        if event.error:
            self.packs = self.packs.set(key, pack._replace(stage=PackStage.LOST))
            if self._is_current(key.link):
                self._drop(key.link.peer, event.error)
        elif self._is_current(key.link):
            self._touch(key.link.peer, progressed=True)
            self._advance_pack(key, pack, Trigger.MOVED)
        else:
            self.packs = self.packs.without(key)

    def _unpacked(self, event: p.PackStaged) -> None:
        key = event.pack
        pack = self.packs[key]
        self.packs = self.packs.without(key)
        if not self._is_wanted(key, pack):
            self._settle(pack.use)
        elif event.error:
            self._fail_locally(pack.use, p.Cause.DEVICE, f"could not be unpacked: {event.error}")
        else:
            self._arrived(key, pack)

    def _advance_pack(self, key: p.PackId, pack: IncomingPack, trigger: Trigger) -> None:
        peer = key.link.peer
        stage = next_stage(RECEIVING, pack.mode, pack.stage, trigger)
        pack = pack._replace(stage=stage)
        self._touch(peer)
        if stage is PackStage.UNPACKING:
            self._unpack(key, pack)
            return
        self.packs = self.packs.set(key, pack)
        assert pack.slot is not None
        if stage is PackStage.COPYING and trigger is Trigger.TURN:
            in_place = pack.steps.steps[pack.ready.step] if pack.steps and pack.in_place else None
            self._do(p.MovePack(key, pack.slot, pack.remote, pack.ready.size, in_place))
        elif stage is PackStage.UNCONFIRMED and pack.mode is not CopyMode.TWO_SIDED:
            self._do(p.Send(peer, p.Go(key.number, pack.slot)))
        elif stage is PackStage.UNCONFIRMED and pack.sound is not None:
            self._advance_pack(key, pack, Trigger.LANDED)

    def _unpack(self, key: p.PackId, pack: IncomingPack) -> None:
        self.packs = self.packs.without(key)
        if not pack.sound or not self._is_wanted(key, pack):
            return
        assert pack.steps is not None and pack.slot is not None
        if pack.in_place:
            self._arrived(key, pack)
        else:
            self.packs = self.packs.set(key, pack)
            self._do(p.StagePack(key, pack.slot, pack.steps.steps[pack.ready.step]))

    # Losing peers

    def _drop_offers(self, peer: int) -> None:
        self.offers = tuple((key, pack) for key, pack in self.offers if key.link.peer != peer)

    def _drop_packs(self, peer: int) -> None:
        """The peer will confirm nothing more. Our own copies and unpacks still report."""
        self._drop_offers(peer)
        self.moving_over -= {peer}
        for key, pack in self.packs.items():
            if key.link.peer == peer and pack.stage is PackStage.UNCONFIRMED:
                lost = pack._replace(stage=PackStage.LOST)
                self.packs = self.packs.set(key, lost) if pack.may_be_written else self.packs.without(key)

    def _unlinked(self, event: p.LinkClosed) -> None:
        """A two-sided link takes its receives with it."""
        for key, pack in self.packs.items():
            if key.link == event.link and pack.stage is PackStage.LOST and pack.mode is CopyMode.TWO_SIDED:
                self.packs = self.packs.without(key)

    def _destroyed(self, event: p.Destroyed) -> None:
        for key, _ in self.packs.items():
            if key.link.generation == event.generation:
                self.packs = self.packs.without(key)

    # The watch

    def _owes_answer(self, peer: int) -> bool:
        connection = self.connections[peer]
        if not connection.ready:
            return connection.link is not None
        return any(key.link.peer == peer and pack.stage is not PackStage.UNPACKING for key, pack in self.packs.items())

    def _patience(self, peer: int) -> float:
        return STALL_SECONDS
