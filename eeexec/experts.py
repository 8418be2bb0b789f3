"""Apply a move plan to weight tensors: `stage` while the old placement serves, then `switch` in the pause."""

import hashlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from eeexec.devices._backends import check_plain_bytes
from eeexec.devices._streams import background, take_over
from eeexec.devices._work import PeerCopy, Posting, Verb, finish, postings_for, until
from eeexec.errors import ExecError, PeerError
from eeexec.groups import Group
from eeplan import PlanError
from eeplan._values import brief, instance, seconds
from eeplan.experts import Move, MovePlan

__all__ = ["StagedMoves", "stage"]

Expert = Sequence[torch.Tensor]
Reload = Callable[[int, int], Expert]


def stage(
    plan: MovePlan,
    weights: list[list[Any]],
    group: Group,
    *,
    reload: Reload | None = None,
    in_place: bool = False,
    timeout: float = 60.0,
) -> "StagedMoves":
    """Run round 0 with all of `plan.members`, and leave every serving weight as it is.

    `weights[layer][slot]` is one expert: a tuple of contiguous tensors. A joiner passes uninitialised ones,
    at least one slot a layer. `reload(layer, expert)` reads an expert from the checkpoint. With `in_place`,
    the switch copies into the tensors that are there, for stacked weights and captured graphs.

    The call blocks, so run it in a thread, on a group that nothing else uses meanwhile. `timeout` bounds
    it in seconds. A failure destroys `group`, which frees the peers. To abort, drop the result. On an accelerator
    it works on a stream of its own, after what the caller's stream holds, and has finished there when it returns.
    """
    staged = StagedMoves(plan, weights, group, reload, in_place, timeout)
    with background(torch.device(group.indexed_device)):
        staged._run(range(1))
    return staged


class StagedMoves:
    """One rank's incoming experts, waiting in spare memory. `stage` makes it."""

    def __init__(
        self,
        plan: MovePlan,
        weights: list[list[Any]],
        group: Group,
        reload: Reload | None,
        in_place: bool,
        timeout: float,
    ) -> None:
        instance("plan", plan, MovePlan)
        if instance("group", group, Group).size != len(plan.members):
            raise PlanError(
                f"group has {group.size} ranks", f"pass a group of the members {plan.members}", field="group"
            )
        self._plan = plan
        self._weights = weights
        self._group = group
        self._device = torch.device(group.indexed_device)
        self._timeout = seconds("timeout", timeout)
        self._me = plan.members[group.rank]
        self._in_place = instance("in_place", in_place, bool)
        self._rounds = plan.rounds
        self._moves = [move for move in plan.moves if self._me in (move.src, move.dst)]
        self._new_slots = plan._slots_after(self._me)
        must_reload = any(move.src is None for move in self._moves)
        if not callable(reload) and (must_reload or reload is not None):
            raise PlanError(
                f"reload={reload!r}, and the plan reloads {len(plan.reloads)} experts",
                "pass a function from (layer, expert) to its tensors",
                field="reload",
            )
        self._reload = reload
        self._forms = _forms(weights, plan.old.layers, plan._slots_before(self._me, in_place=in_place), self._device)
        self._spare: dict[Move, Expert] = {}
        self._spent = False

    def switch(self) -> None:
        """Make `weights` the new placement. Call it while no forward pass runs; a leaver's stay as they are.

        With one round this only rebinds entries of `weights`, and needs no group. With more, all members
        call it to run the other rounds, and a failure among those leaves `weights` unfit to serve.
        """
        if self._spent:
            raise ExecError("these experts were switched already; stage a new plan")
        if self._rounds > 1 and not self._group.alive:
            raise ExecError(f"group {self._group.name!r} is destroyed; keep it for all {self._rounds} rounds")
        self._spent = True
        take_over((tensor for expert in self._spare.values() for tensor in expert), self._device)
        if self._new_slots and not self._in_place:
            for slots in self._weights:
                slots.extend([None] * (self._new_slots - len(slots)))
        self._settle(0)
        if self._rounds > 1:
            self._run(range(1, self._rounds))
        if self._new_slots and not self._in_place:
            for slots in self._weights:
                del slots[self._new_slots :]

    def _run(self, rounds: range) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            with self._group.guard(self._timeout):
                if rounds.start == 0:
                    self._agree(self._digest(), deadline)
                for number in rounds:
                    self._exchange(number, deadline)
                    if number:
                        self._settle(number)
                self._agree(0, deadline)  # A sender stays until its weights have arrived.
        except BaseException:
            self._group.destroy()
            self._spare.clear()
            raise

    def _digest(self) -> int:
        plan = self._plan
        facts = plan.members, self._forms, [attrs.astuple(move, recurse=False) for move in plan.moves]
        digest = hashlib.sha256(repr(facts).encode() + plan.new.slots.tobytes()).digest()
        return int.from_bytes(digest[:7])  # It must fit a signed 64-bit cell.

    def _agree(self, digest: int, deadline: float) -> None:
        """Wait for all members, and compare digests: a receive of the wrong size would end the process."""
        digests = torch.zeros(self._group.size, dtype=torch.int64, device=self._group.indexed_device)
        digests[self._group.rank] = digest
        options = dist.AllreduceOptions()
        options.timeout = until(deadline)  # Without it, destroying the group waits out the group's timeout.
        self._communicate([Posting(None, lambda group: group.allreduce([digests], options))], deadline)
        for rank, theirs in zip(self._plan.members, digests.tolist(), strict=True):
            if theirs != digest:
                raise PeerError(f"rank {rank} has another move plan, or weights of other shapes or types", rank)

    def _exchange(self, number: int, deadline: float) -> None:
        """One round. All ranks post in the plan's order, so libraries that ignore tags pair up too."""
        transfers = []
        reloads = []
        for move in self._moves:
            if move.round != number:
                continue
            if move.src is None or move.src_slot is None:
                reloads.append(move)
            elif move.src == move.dst:
                _copy(self._landing(move), self._weights[move.layer][move.src_slot])
            elif move.src == self._me:
                transfers += self._transfers("send", self._weights[move.layer][move.src_slot], move.dst)
            else:
                transfers += self._transfers("recv", self._landing(move), move.src)
        self._communicate(postings_for(transfers, self._device), deadline)
        for move in reloads:
            expert = self._reload(move.layer, move.expert) if self._reload else ()
            name = f"reload({move.layer}, {move.expert})"
            form = self._forms[move.layer]
            if [shape for shape, _ in _form(name, expert)] != [shape for shape, _ in form]:
                raise PlanError(f"{name} gave {_form(name, expert)}", f"return tensors like {form}")
            _copy(self._landing(move), expert)

    def _transfers(self, verb: Verb, expert: Expert, peer: int) -> list[PeerCopy]:
        rank = self._plan.members.index(peer)
        return [PeerCopy(verb, t.detach().view(-1).view(torch.uint8), rank) for t in expert if t.numel()]

    def _communicate(self, postings: list[Posting], deadline: float) -> None:
        """Post all of them, then wait for each. No work outlives this, since it would keep sockets open."""
        works: deque[tuple[int | None, Any]] = deque()
        group = self._group.process_group
        rank = None
        work = None
        try:
            for rank, post in postings:
                works.append((rank, post(group)))
            while works:
                rank, work = works.popleft()
                finish(work, self._device, deadline)
        except RuntimeError as error:
            peer = None if rank is None else self._plan.members[rank]
            who = "a rank" if peer is None else f"rank {peer}"
            message = f"moving experts: {who} failed, or missed the {self._timeout:g} s deadline ({error})"
            traceback.clear_frames(error.__traceback__)  # They hold the work and the group too.
            raise PeerError(message, peer) from error
        finally:
            del works, work, group

    def _landing(self, move: Move) -> Expert:
        """The tensors that receive the move: its slot's, or spare ones."""
        slots = self._weights[move.layer]
        if move.held_until is None and move.dst_slot < len(slots):
            return slots[move.dst_slot]  # type: ignore[no-any-return]
        expert = tuple(torch.empty_like(tensor) for tensor in slots[0])
        self._spare[move] = expert
        return expert

    def _settle(self, number: int) -> None:
        """Give their slots to the experts that were held in spare memory until round `number`."""
        for move in [move for move in self._spare if (move.held_until or 0) <= number]:
            expert = self._spare.pop(move)
            if self._in_place:
                _copy(self._weights[move.layer][move.dst_slot], expert)
            else:
                self._weights[move.layer][move.dst_slot] = expert


def _copy(into: Expert, source: Expert) -> None:
    with torch.inference_mode():  # Parameters, and tensors that were made in this mode, can then be written.
        for target, tensor in zip(into, source, strict=True):
            target.copy_(tensor)


def _form(name: str, expert: object) -> list[tuple[tuple[int, ...], torch.dtype]]:
    if not isinstance(expert, tuple | list) or not all(isinstance(t, torch.Tensor) for t in expert):
        raise PlanError(f"{name}={brief(expert)} is not an expert", "use a tuple of tensors", field=name)
    return [(tuple(tensor.shape), tensor.dtype) for tensor in expert]


def _forms(weights: list[list[Any]], layers: int, slots: int, device: torch.device) -> list[Any]:
    """The shapes and types of an expert's tensors in each layer, once `weights` is found usable."""
    if len(instance("weights", weights, list)) != layers:
        raise PlanError(f"weights has {len(weights)} layers", f"pass the plan's {layers}", field="weights")
    forms = []
    owners: dict[int, str] = {}
    for layer, experts in enumerate(weights):
        if len(instance(f"weights[{layer}]", experts, list)) < slots:
            raise PlanError(f"weights[{layer}] has {len(experts)} slots", f"pass {slots}", field="weights")
        forms.append(_form(f"weights[{layer}][0]", experts[0]))
        for slot, expert in enumerate(experts):
            name = f"weights[{layer}][{slot}]"
            if _form(name, expert) != forms[-1]:
                raise PlanError(f"{name} is {_form(name, expert)}", f"use tensors like slot 0's, {forms[-1]}")
            for tensor in expert:
                if not tensor.is_contiguous() or tensor.device != device:
                    raise PlanError(f"{name} is strided or on another device", f"use contiguous {device} tensors")
                check_plain_bytes(name, tensor, field="weights")
                if tensor.numel() and (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
                    raise PlanError(f"{name} shares memory with {owner}", "give each slot its own tensors")
    return forms
