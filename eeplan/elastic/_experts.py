"""The experts' side of a resize: hosts as nodes, engines as ranks, and the loss that the experts must survive.

An engine takes all of its tp ranks with it. So both losses are put to `experts` as the loss of a "node": a host, or
an engine.
"""

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from eeplan import experts
from eeplan._values import one_of
from eeplan.errors import PlanError
from eeplan.experts._survival import LOSSES, has_room

if TYPE_CHECKING:
    from eeplan.elastic._world import Resize, World

Domains = dict[str, tuple[int, ...]]  # For each loss, the greatest first: a number for each expert rank.


def plan_moves(
    resize: "Resize", slots: ArrayLike, loads: ArrayLike, groups: int, survive: str | None
) -> experts.MovePlan:
    tp = resize.before.tp
    hosts = list(dict.fromkeys(member.host for member in (*resize.before.members, *resize.after.members)))
    before = _lost_together(resize.before, hosts)
    after = _lost_together(resize.after, hosts)
    old = experts.Placement(slots, before["node"])
    loss = _loss_to_survive(resize, old, before, after, survive)

    going = [resize.before.rank(member.id) * tp + index for member in resize.leaving for index in range(tp)]
    gone: dict[str, Any] = {"dead" if resize.regroup else "leaving": going}
    size = resize.after.size * tp, resize.after.slots_per_rank
    if loss == "rank" and tp > 1:
        try:
            by_engine = experts.place(loads, *size, previous=old, nodes=after["rank"], survive="node", **gone)
        except PlanError as error:
            raise error.within("with each engine as a node") from None
        new = experts.Placement(by_engine.slots, after["node"], survive=loss)
    else:
        new = experts.place(loads, *size, previous=old, nodes=after["node"], groups=groups, survive=loss, **gone)
    return experts.plan_moves(old, new, spare=resize.after.spare, **gone)


def _lost_together(world: "World", hosts: list[str]) -> Domains:
    return {
        "node": tuple(hosts.index(member.host) for member in world.members for _ in range(world.tp)),
        "rank": tuple(rank for rank in range(world.size) for _ in range(world.tp)),
    }


def _loss_to_survive(
    resize: "Resize", old: experts.Placement, before: Domains, after: Domains, named: str | None
) -> str:
    """The loss that is named, or else the greatest that `old` survives; or a lesser one, if there is no room."""
    survived = [loss for loss in before if experts.Placement(old.slots, before[loss]).survives("node")]
    if named is None:
        wanted = survived[0] if survived else "nothing"
    else:
        wanted = one_of("survive", named, LOSSES)
        if wanted in survived and not resize.regroup:
            return wanted  # A planned resize may not end it, so `place` refuses if there is no room.
    possible = [loss for loss in after if has_room("node", old.experts, after[loss], resize.after.slots_per_rank)]
    return next((loss for loss in LOSSES[LOSSES.index(wanted) :] if loss in possible), "nothing")
