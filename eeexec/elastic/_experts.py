"""A rank's experts through a resize: place, stage, adopt."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from eeexec.devices._streams import background
from eeexec.errors import ExecError
from eeexec.experts import stage
from eeexec.groups import Group
from eeplan import PlanError, elastic, experts
from eeplan._values import instance
from eeplan.experts._survival import LOSSES


class Experts:
    """The experts of one rank. `weights[layer][slot]` holds expert `placement.slots[layer, rank, slot]`.

    `weights`, `reload`, `in_place` and `timeout` are as for `eeexec.experts.stage`, and `groups` as for
    `experts.place`. A joiner has no `placement` until its first switch. Every resize is planned for the loss
    that the first placement was made to survive.
    """

    def __init__(
        self,
        weights: list[list[Any]],
        placement: experts.Placement | None,
        *,
        reload: Callable[[int, int], Sequence[torch.Tensor]],
        groups: int = 1,
        in_place: bool = False,
        timeout: float = 600.0,
    ) -> None:
        if not callable(reload):
            raise PlanError(
                f"reload={reload!r} is not a function", "pass one from (layer, expert) to its tensors", field="reload"
            )
        self.weights = instance("weights", weights, list)
        self.placement = None if placement is None else instance("placement", placement, experts.Placement)
        self._survive = "nothing" if placement is None else placement.survive
        self._reload = reload
        self._groups = groups
        self._in_place = in_place
        self._timeout = timeout

    def stage(self, resize: elastic.Resize, bridge: Group, loads: ArrayLike) -> Callable[[], None]:
        """`Hooks.stage`, given this rank's count of tokens in `loads[layer, expert]`.

        With tp > 1, every worker calls it, over a group of the workers of `resize.bridge` in that order.
        """
        before = instance("resize", resize, elastic.Resize).before
        layers = len(self.weights)
        device = torch.device(bridge.indexed_device)
        counts = torch.tensor(np.asarray(loads), dtype=torch.float32, device=device)
        if counts.shape != (layers, before.experts):
            raise PlanError(
                f"loads has shape {tuple(counts.shape)}", f"pass ({layers}, {before.experts})", field="loads"
            )
        shape = layers, before.size * before.tp, before.slots_per_rank
        is_a_joiner = self.placement is None and bridge.rank > 0  # Rank 0 tells the joiners.
        if not is_a_joiner and (self.placement is None or self.placement.slots.shape != shape):
            raise PlanError(
                "placement does not describe the world that serves", f"pass one of shape {shape}", field="placement"
            )
        slots = torch.tensor(self.placement.slots if self.placement else np.zeros(shape, np.int64), device=device)
        loss = torch.tensor([LOSSES.index(self._survive)], device=device)
        with background(device), bridge.guard():
            for known_to_the_first in (slots, loss):
                dist.broadcast(known_to_the_first, group=bridge.process_group, group_src=0)
            dist.all_reduce(counts, group=bridge.process_group)
        self._survive = LOSSES[int(loss)]
        plan = resize.plan_moves(slots.cpu().numpy(), counts.cpu().numpy(), groups=self._groups, survive=self._survive)
        staged = stage(plan, self.weights, bridge, reload=self._reload, in_place=self._in_place, timeout=self._timeout)

        def adopt() -> None:
            try:
                staged.switch()
            except ExecError:  # A peer failed amid the rounds in the pause, which overwrite slots.
                if (me := plan.members[bridge.rank]) in plan.new_ranks:
                    self._reload_all(plan.new.slots[:, plan.new_ranks.index(me)].tolist())
            self.placement = plan.new

        return adopt

    @torch.inference_mode()
    def _reload_all(self, rows: list[list[int]]) -> None:
        for layer, row in enumerate(rows):
            slots = self.weights[layer]
            for slot, expert in enumerate(row):
                if slot == len(slots):
                    slots.append(None)
                if slots[slot] is None:
                    slots[slot] = tuple(torch.empty_like(tensor) for tensor in slots[0])
                for target, tensor in zip(slots[slot], self._reload(layer, expert), strict=True):
                    target.copy_(tensor)
