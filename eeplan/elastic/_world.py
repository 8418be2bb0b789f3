"""Who serves, and how a resize changes that."""

import enum
from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs
from numpy.typing import ArrayLike

from eeplan import experts
from eeplan._values import MAX_RANKS, brief, ceil_div, instance, items, of_type, whole, within
from eeplan.elastic import _experts
from eeplan.errors import PlanError
from eeplan.views import Drawn, Record, Shown


def _distinct(name: str, values: Any, low: int = 0, high: int = 2**31) -> tuple[int, ...]:
    numbers = tuple(whole(name, value, low, high) for value in items(name, values, MAX_RANKS))
    if len(set(numbers)) < len(numbers):
        raise PlanError(f"{name}={brief(numbers)} repeats a number", "give each once", field=name)
    return numbers


def _ports(values: Any) -> tuple[int, ...]:
    return _distinct("ports", values, 1, 65535)


def _lost(values: Any) -> tuple[int, ...]:
    return _distinct("lost", values)


def _members(values: Any) -> tuple["Member", ...]:
    members = tuple(instance("members", value, Member) for value in items("members", values, MAX_RANKS))
    _distinct("member ids", [member.id for member in members])
    return members


@attrs.frozen
class Member:
    """One engine. Its `id` is never reused and outlives renumbering; `local_rank` is its place on `host`."""

    id: int = attrs.field(validator=within())
    host: str = attrs.field(default="127.0.0.1", validator=of_type(str))
    local_rank: int = attrs.field(default=0, validator=within())


@attrs.frozen(kw_only=True, cache_hash=True)
class World(Shown):
    """The engines that serve together, in rank order. Each has `tp` expert ranks.

    `address` and `ports` are for an engine's own rendezvous. `lost` lists the members that failed since the
    last planned resize. Set `warm_in_pause` where a collective on a standby group may not overlap a step.
    `spare` bounds the experts that a rank can receive while it serves; the rest then move in the pause.
    Clear `regroups` for engines that cannot go on without a rank: they stop when one fails.
    """

    members: tuple[Member, ...] = attrs.field(converter=_members)
    experts: int = attrs.field(validator=within(1))
    slots_per_rank: int = attrs.field(validator=within(1))
    tp: int = attrs.field(default=1, validator=within(1, MAX_RANKS))
    address: str = attrs.field(default="127.0.0.1", validator=of_type(str))
    ports: tuple[int, ...] = attrs.field(default=(), converter=_ports)
    warm_in_pause: bool = attrs.field(default=False, validator=of_type(bool))
    spare: int | None = attrs.field(default=None, validator=attrs.validators.optional(within(1)))
    epoch: int = attrs.field(default=0, validator=within())
    lost: tuple[int, ...] = attrs.field(default=(), converter=_lost)
    regroups: bool = attrs.field(default=True, validator=of_type(bool))

    def __attrs_post_init__(self) -> None:
        if self.members:  # A world without members records that the cluster has failed.
            self._check_size(self.size)

    @classmethod
    def of(cls, size: int, *, hosts: Iterable[str] | None = None, **fields: Any) -> "World":
        """A first world of members 0 to `size` - 1. `hosts` gives each one's host; `fields` are the rest."""
        members = _new_members((), 0, _hosts(hosts, whole("size", size, 1, MAX_RANKS), "127.0.0.1"))
        return cls(members=members, **{"address": members[0].host, **fields})

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(member.id for member in self.members)

    @property
    def minimum(self) -> int:
        """The fewest engines that can hold every expert."""
        return ceil_div(self.experts, self.slots_per_rank * self.tp)

    def rank(self, member: int) -> int:
        """The rank of the member with this id."""
        if whole("member", member) not in self.ids:
            raise PlanError(f"member={member!r} is not in this world", f"use one of {brief(self.ids)}", field="member")
        return self.ids.index(member)

    def _check_size(self, size: int) -> None:
        if size < self.minimum:
            raise PlanError(
                f"size={size} gives {size * self.tp * self.slots_per_rank} slots for {self.experts} experts "
                f"(tp={self.tp}, slots_per_rank={self.slots_per_rank})",
                f"the minimum size is {self.minimum}",
                field="size",
            )
        whole("size * tp", size * self.tp, 1, MAX_RANKS)

    def records(self) -> list[Record]:
        return [
            {"rank": rank, "member": member.id, "host": member.host, "local_rank": member.local_rank}
            for rank, member in enumerate(self.members)
        ]

    def _headline(self) -> str:
        return f"epoch {self.epoch}: {self.size} engines, {self.size * self.tp} expert ranks"


class Role(enum.Enum):
    """A member's part in one resize. Those that stay are REMAINING if anyone leaves, else EXISTING."""

    EXISTING = "existing"
    NEW = "new"
    REMAINING = "remaining"
    REMOVING = "removing"


@attrs.frozen(cache_hash=True)
class Resize(Drawn):
    """One attempt to go from one world to the next. In a `regroup`, those that leave have failed."""

    before: World = attrs.field(validator=of_type(World))
    after: World = attrs.field(validator=of_type(World))
    regroup: bool = attrs.field(default=False, kw_only=True, validator=of_type(bool))

    @property
    def epoch(self) -> int:
        return self.after.epoch

    @property
    def joining(self) -> tuple[Member, ...]:
        old = set(self.before.ids)
        return tuple(member for member in self.after.members if member.id not in old)

    @property
    def leaving(self) -> tuple[Member, ...]:
        new = set(self.after.ids)
        return tuple(member for member in self.before.members if member.id not in new)

    @property
    def bridge(self) -> tuple[int, ...]:
        """The ids of all who take part, in their order in the group that weights move over."""
        return self.after.ids if self.regroup else (*self.before.ids, *(m.id for m in self.joining))

    def role(self, member: int) -> Role:
        if member in self.before.ids and member not in self.after.ids:
            return Role.REMOVING
        self.after.rank(member)  # Refuses one that has no part at all.
        if member not in self.before.ids:
            return Role.NEW
        return Role.REMAINING if self.leaving else Role.EXISTING

    def plan_moves(
        self, slots: ArrayLike, loads: ArrayLike, *, groups: int = 1, survive: str | None = None
    ) -> experts.MovePlan:
        """Place the experts for the world after, and plan their moves from `slots[layer, rank, slot]`.

        Each host is a node. Rank `g` of the plan's group belongs to member `bridge[g // tp]`.

        The experts go on surviving the loss of a host ("node") or an engine ("rank") if `slots` do and there is room.
        Name the loss in `survive` to refuse a planned resize that would end this, and to regain it after a regroup.
        """
        return _experts.plan_moves(self, slots, loads, groups, survive)

    def records(self) -> list[Record]:
        old = {member: rank for rank, member in enumerate(self.before.ids)}
        new = {member: rank for rank, member in enumerate(self.after.ids)}
        return [
            {
                "member": member.id,
                "role": self.role(member.id).value,
                "old_rank": old.get(member.id),
                "new_rank": new.get(member.id),
                "host": member.host,
                "local_rank": member.local_rank,
            }
            for member in (*self.after.members, *self.leaving)
        ]

    def _headline(self) -> str:
        kind = "regroup" if self.regroup else "resize"
        return f"{kind} {self.before.size} -> {self.after.size} at epoch {self.epoch}"


def _hosts(hosts: Iterable[str] | None, needed: int, default: str) -> tuple[str, ...]:
    named = (default,) * needed if hosts is None else items("hosts", hosts, MAX_RANKS)
    if len(named) != needed:
        raise PlanError(f"hosts={brief(named)} names {len(named)}", f"give one a new engine, {needed}", field="hosts")
    return tuple(instance("hosts", host, str) for host in named)


def _new_members(present: Iterable[Member], first_id: int, hosts: Iterable[str]) -> tuple[Member, ...]:
    """Each at the lowest local rank that is free on its host."""
    taken = {(member.host, member.local_rank) for member in present}
    next_local_rank: Counter[str] = Counter()
    members = []
    for number, host in enumerate(hosts, first_id):
        while (host, next_local_rank[host]) in taken:
            next_local_rank[host] += 1
        members.append(Member(number, host, next_local_rank[host]))
        next_local_rank[host] += 1
    return tuple(members)


def _successor(world: World, members: tuple[Member, ...], **fields: Any) -> World:
    """The address follows rank 0 to another host."""
    if members and members[0].host != world.members[0].host:
        fields.setdefault("address", members[0].host)
    return attrs.evolve(world, members=members, **fields)


def plan_resize(
    world: World,
    size: int,
    *,
    leave: Iterable[int] | None = None,
    hosts: Iterable[str] | None = None,
    address: str | None = None,
    ports: Iterable[int] = (),
    renumber_local: bool = False,
) -> Resize:
    """The resize of `world` to `size` engines, or a `PlanError` if that cannot work.

    `leave` holds member ids, by default those of the highest ranks; naming more than a shrink needs replaces
    them. `hosts` places the new engines, by default beside the last one. Those that stay keep their order,
    and their local ranks unless `renumber_local`. `ports` must be new: both worlds listen for a while.
    """
    if not instance("world", world, World).members:
        raise PlanError("world has no members left", "start a new one with World.of", field="world")
    size = whole("size", size, 1, MAX_RANKS)
    world._check_size(size)
    leavers = set(world.ids[size:] if leave is None else _distinct("leave", leave))
    if unknown := sorted(leavers - set(world.ids)):
        raise PlanError(f"leave={unknown} are not members", f"use ids from {brief(world.ids)}", field="leave")
    staying = tuple(member for member in world.members if member.id not in leavers)
    if not 1 <= len(staying) <= size:
        raise PlanError(
            f"leave={brief(sorted(leavers))} keeps {len(staying)} of {world.size} engines",
            f"name {max(world.size - size, 0)} to {world.size - 1} members",
            field="leave",
        )
    new_ports = _ports(ports)
    if clash := sorted(set(new_ports) & set(world.ports)):
        raise PlanError(f"ports={clash} are in use until the resize is over", "choose others", field="ports")
    first_id = max(world.ids + world.lost) + 1
    members = staying + _new_members(world.members, first_id, _hosts(hosts, size - len(staying), staying[-1].host))
    if instance("renumber_local", renumber_local, bool):
        packed = _new_members((), 0, (member.host for member in members))
        members = tuple(attrs.evolve(new, id=old.id) for new, old in zip(packed, members, strict=True))
    chosen = {} if address is None else {"address": address}
    return Resize(world, _successor(world, members, epoch=world.epoch + 1, ports=new_ports, lost=(), **chosen))


def restamp(resize: Resize, epoch: int, first_id: int) -> Resize:
    """`resize` under an epoch and joiner ids that no aborted attempt has used."""
    fresh = {member.id: number for number, member in enumerate(resize.joining, first_id)}
    members = [attrs.evolve(member, id=fresh.get(member.id, member.id)) for member in resize.after.members]
    return Resize(resize.before, attrs.evolve(resize.after, members=members, epoch=epoch))


def plan_regroup(world: World, survivors: Iterable[int], epoch: int) -> Resize:
    """The survivors, renumbered. If they cannot hold every expert, the world after is empty."""
    alive = set(survivors)
    members = tuple(member for member in world.members if member.id in alive)
    lost = world.lost + tuple(member for member in world.ids if member not in alive)
    after = _successor(world, members if len(members) >= world.minimum else (), epoch=epoch, lost=lost)
    return Resize(world, after, regroup=True)
