"""The drivers when their store dies, is replaced, or has seen many resizes."""

import json
import multiprocessing
import time
from types import SimpleNamespace

import pytest

from eeexec.elastic import CoordinatorDriver
from eeexec.elastic import _store as stored
from eeexec.errors import PeerError
from eeexec.groups import serve_store
from eeplan.elastic import Deadlines, Status, World
from examples.engine.launch import Processes
from tests.elastic.threads import HOST, Cluster


def _store(pipe):
    store = serve_store()
    pipe.send(store.port)
    pipe.poll(None)


@pytest.fixture
def doomed_store():
    ours, theirs = multiprocessing.Pipe()
    end = Processes().start(_store, theirs)
    theirs.close()
    yield SimpleNamespace(port=ours.recv(), kill=lambda: (end(), ours.poll(60)))  # Its death closes the pipe.
    end()


def _shorten(driver):
    driver.deadlines, driver._due = Deadlines(prepare=0.2, store=0.2), min(driver._due, time.monotonic() + 0.2)


def test_without_the_store_serving_goes_on_and_the_coordinator_says_it_cannot_tell(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        doomed_store.kill()
        cluster.coordinator.deadlines = Deadlines(prepare=0.2, store=0.2)
        cluster.coordinator.resize(3)
        cluster.until(lambda: not cluster.coordinator.state.busy)  # The wait loop of the docs.
        assert cluster.coordinator.state.status is Status.UNKNOWN
        cluster.serves(0, 1)


def test_without_the_store_a_ready_member_stops_rather_than_guess(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        cluster.resize(3, hold=True)
        doomed_store.kill()
        for engine in cluster.engines.values():
            _shorten(engine.driver)
        cluster.until(lambda: all(it.error for it in cluster.engines.values()))
        assert all("could not learn from the store whether epoch 1" in it.error for it in cluster.engines.values())


def point_at_a_new_store(cluster):
    cluster.store = serve_store()
    cluster.port = cluster.store.port
    for engine in cluster.engines.values():
        if engine.is_alive():
            engine.do(lambda engine=engine: engine.driver.use_store(HOST, cluster.port)).result(60)


def test_resizing_and_regrouping_go_on_in_each_new_store(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        cluster.resize(3)
        cluster.resize(4, hold=True)
        doomed_store.kill()
        point_at_a_new_store(cluster)
        cluster.coordinator.use_store(HOST, cluster.port)
        cluster.until(lambda: cluster.coordinator.state.idle)
        assert (cluster.notices[-1].end, cluster.notices[-1].reason) == ((3,), "the store was replaced")
        assert cluster.resize(4).world.ids == (0, 1, 2, 4)
        cluster.serves(0, 1, 2, 4)

        cluster.coordinator.close()
        point_at_a_new_store(cluster)
        with pytest.raises(PeerError, match=r"not all of members \[0, 1, 2, 4, 5\] answered"):
            CoordinatorDriver(HOST, cluster.port, members=[0, 1, 2, 4, 5], deadlines=Deadlines(store=0.5))
        cluster.coordinator = CoordinatorDriver(HOST, cluster.port, members=[0, 1, 2, 4])
        cluster.until(lambda: cluster.coordinator.state.idle)
        cluster.engines[1].quit = True
        cluster.engines[1].join()
        cluster.coordinator.lost(1)
        cluster.serves(0, 2, 4)


def serve_once_free(port):
    """A killed process keeps its port for a moment."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return serve_store(port=port)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def test_a_store_that_restarts_at_its_address_needs_no_call(doomed_store):
    with Cluster(2, doomed_store.port) as cluster:
        doomed_store.kill()
        cluster.store = serve_once_free(cluster.port)
        cluster.until(lambda: cluster.coordinator.state.ledger.reason == "the store was replaced")
        cluster.until(lambda: cluster.coordinator.state.idle)
        assert str(cluster.resize(3)) == "serving at size 3"
        cluster.serves(0, 1, 2)


def test_the_keys_stay_level_through_81_resizes():
    with Cluster(1) as cluster:
        counts = []
        for size in [2, 1, 1] * 27:
            assert cluster.resize(size).world.size == size
            counts.append(cluster.store.num_keys())
        assert max(counts[-9:]) <= max(counts[:9]) + 4, cluster.store.list_keys()  # A late write waits one sweep.


def test_the_ledger_keeps_the_text_of_the_first_release():
    """A compare-and-set compares text, so a cluster that is upgraded rank by rank depends on it."""
    store = serve_store()
    stored.write_first_ledger(store, World.of(1, experts=4, slots_per_rank=4))
    world = {"members": [{"id": 0, "host": HOST, "local_rank": 0}], "experts": 4, "slots_per_rank": 4, "tp": 1}
    world |= {"address": HOST, "ports": [], "warm_in_pause": False, "spare": None, "epoch": 0, "lost": []}
    ledger = {"world": world, "epoch": 0, "next_id": 1, "pending": None, "reason": ""}
    assert store.get("eeplan/elastic/1/ledger").decode() == json.dumps(ledger)
