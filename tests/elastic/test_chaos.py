"""Kills a rank in each state of each role, on real processes under traffic."""

import re

import pytest

from eeplan.elastic import Status, explore
from examples.engine.cluster import Cluster
from examples.engine.scenario import Traffic, prompts
from tests.elastic import probe
from tests.elastic.conftest import TOKENS

BEFORE = {
    "existing": "connect warm_group move min_kv_memory ready",
    "new": "joining connect warm_group move min_kv_memory warm_up ready",
    "remaining": "connect warm_group move ready",
    "removing": "connect move ready",
}
AFTER = {
    "existing": "gate switch max_counters capture",
    "new": "switch max_counters capture",
    "remaining": "gate switch max_counters capture",
    "removing": "gate",
}


def _cases(points):
    return [(role, point) for role, names in points.items() for point in names.split()]


@pytest.mark.parametrize(("sizes", "roles"), [((1, 2), ("existing", "new")), ((2, 1), ("remaining", "removing"))])
def test_the_tables_name_every_state_that_a_role_passes_through(sizes, roles):
    rows = explore(sizes, faults=0).example.records()
    for member, role in enumerate(roles):
        mine = [row for row in rows if row["actor"] == f"member {member}"]
        points = {(re.findall(r"run (\w+)", row["effects"]) or [row["state"]])[0] for row in mine}
        listed = set(f"{BEFORE[role]} {AFTER[role]}".split())
        assert points - {"serving", "left"} <= listed <= points | {"joining", "gate"}


@pytest.fixture(scope="module")
def roomy(tiny):
    with Cluster(tiny, 3, target=probe.serve) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tight(tiny):
    with Cluster(tiny, 3, target=probe.serve, spare=1, warm_in_pause=True) as cluster:
        yield cluster


def _traffic_at(cluster, tiny, size):
    traffic = Traffic(cluster, prompts(tiny), TOKENS)
    if cluster.coordinator.world.size != size:
        cluster.coordinator.resize(size)
        traffic.settle()
    assert cluster.coordinator.world.size == size
    return traffic


def _outlive(traffic, tiny, victim):
    coordinator = traffic.cluster.coordinator
    traffic.run_until(lambda: not probe.orders(tiny).exists(), 100)
    traffic.run_until(lambda: coordinator.state.idle and victim not in coordinator.state.running, 100)
    traffic.run_for(2)


def _kill_in_a_resize(cluster, tiny, fixed, role, point):
    """Rank 0 dies if it stays. Returns the resize, and who was killed."""
    growing = role in ("existing", "new")
    traffic = _traffic_at(cluster, tiny, 3 if growing else 4)
    world = cluster.coordinator.world
    victim = {"new": cluster.coordinator.state.ledger.next_id, "removing": world.ids[-1]}.get(role, world.ids[0])
    probe.orders(tiny).write_text(f"{victim} {point}")
    resize = cluster.coordinator.resize(4 if growing else 3)
    assert resize.role(victim).value == role
    _outlive(traffic, tiny, victim)
    probe.check(traffic, fixed)
    return resize, victim


@pytest.mark.parametrize(("role", "point"), _cases(BEFORE))
def test_a_death_before_the_commit_returns_to_the_old_world(roomy, tiny, fixed, role, point):
    resize, victim = _kill_in_a_resize(roomy, tiny, fixed, role, point)
    assert set(roomy.coordinator.world.ids) == set(resize.before.ids) - {victim}


@pytest.mark.parametrize(("role", "point"), _cases(AFTER))
def test_a_death_after_the_commit_leaves_the_rest_of_the_new_world(roomy, tiny, fixed, role, point):
    resize, victim = _kill_in_a_resize(roomy, tiny, fixed, role, point)
    assert set(roomy.coordinator.world.ids) == set(resize.after.ids) - {victim}


@pytest.mark.parametrize(
    "point", ["roll_call", "connect", "warm_group", "move", "ready", "switch", "max_counters", "capture"]
)
def test_a_second_death_in_the_regroup(roomy, tiny, fixed, point):
    traffic = _traffic_at(roomy, tiny, 4)
    second, first, *rest = roomy.coordinator.world.ids
    probe.orders(tiny).write_text(f"{second} {point} regroup")
    roomy.kill(first)
    _outlive(traffic, tiny, second)
    probe.check(traffic, fixed)
    assert list(roomy.coordinator.world.ids) == rest
    assert roomy.notices[-1].status is Status.DEGRADED


@pytest.mark.parametrize(("role", "point"), [*((role, "finish_move") for role in AFTER), ("new", "warm_group")])
def test_a_death_amid_the_work_that_moved_into_the_pause(tight, tiny, fixed, role, point):
    resize, victim = _kill_in_a_resize(tight, tiny, fixed, role, point)
    assert set(tight.coordinator.world.ids) == set(resize.after.ids) - {victim}
    assert any(tight.reported("moved in the pause"))
