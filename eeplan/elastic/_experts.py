"""The experts' side of a resize: hosts as nodes, engines as ranks, and the loss that the experts must survive."""

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from eeplan import experts
from eeplan._values import one_of
from eeplan.errors import PlanError
from eeplan.experts._survival import LOSSES, has_room

if TYPE_CHECKING:
    from eeplan.elastic._world import Resize, World


def plan_moves(
    resize: "Resize", slots: ArrayLike, loads: ArrayLike, groups: int, survive: str | None
) -> experts.MovePlan:
    before, after, tp = resize.before, resize.after, resize.before.tp
    hosts = list(dict.fromkeys(member.host for member in (*before.members, *after.members)))
    were, are = _lost_together(before, hosts), _lost_together(after, hosts)
    ranks = [before.rank(member.id) * tp + index for member in resize.leaving for index in range(tp)]
    gone: dict[str, Any] = {"dead" if resize.regroup else "leaving": ranks}
    old = experts.Placement(slots, were["node"])

    survived = [loss for loss in were if experts.Placement(slots, were[loss]).survives("node")]
    possible = [loss for loss in are if has_room("node", old.experts, are[loss], after.slots_per_rank)]
    wanted = [*survived, "nothing"][0] if survive is None else one_of("survive", survive, LOSSES)
    if survive in survived and not resize.regroup:
        loss = wanted  # `place` refuses it if there is no room.
    else:
        loss = next(lesser for lesser in LOSSES[LOSSES.index(wanted) :] if lesser in (*possible, "nothing"))

    size = after.size * tp, after.slots_per_rank
    if loss == "rank" and tp > 1:
        try:
            by_engine = experts.place(loads, *size, previous=old, nodes=are["rank"], survive="node", **gone)
        except PlanError as error:
            raise error.within("with each engine as a node") from None
        new = experts.Placement(by_engine.slots, are["node"], survive=loss)
    else:
        new = experts.place(loads, *size, previous=old, nodes=are["node"], groups=groups, survive=loss, **gone)
    return experts.plan_moves(old, new, spare=after.spare, **gone)


def _lost_together(world: "World", hosts: list[str]) -> dict[str, tuple[int, ...]]:
    """For each loss, the greatest first, a number for each expert rank. An engine takes all of its ranks with it."""
    return {
        "node": tuple(hosts.index(member.host) for member in world.members for _ in range(world.tp)),
        "rank": tuple(rank for rank in range(world.size) for _ in range(world.tp)),
    }
