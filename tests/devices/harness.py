"""Runs a test's body on real processes, each with a simulated accelerator of its own."""

import importlib
import json
import os
import signal
import time

import pytest

from eeexec import _threads
from tests.devices import simulator
from tests.transports import isolated

KINDS = ("cuda", "npu")
LONG = float(os.environ.get("EEPLAN_TEST_PATIENCE", 100))  # seconds, for deadlines that are not under test
SHORT = 0.3  # seconds, for a deadline that must pass


def simulated(size, *, kinds=KINDS, may_die=(), needs="torch"):
    """Turn `body(Rank)` into a test that runs it on `size` processes, for each kind of accelerator."""

    def decorate(body):
        @pytest.mark.parametrize("kind", kinds)
        def test(kind):
            if reason := isolated.obstacle(needs):
                pytest.skip(reason)
            results = run(body, size, kind, may_die=may_die, needs=needs)
            assert [result is None for result in results] == [rank in may_die for rank in range(size)]

        test.body = body
        test.__doc__ = body.__doc__
        return test

    return decorate


def run(body, size, kind, *, may_die=(), needs="torch"):
    """For each rank, a list of what `body` returned, or None if the rank died."""
    return isolated.run(needs, _play, size, kind, body.__module__, body.__name__, timeout=3 * LONG, may_die=may_die)


def _play(local, kind, module, name):
    function = getattr(importlib.import_module(module), name)
    return [getattr(function, "body", function)(Rank(local, kind))]


class Rank:
    """Device 0 is nobody's, so that a thread which has not chosen its device shows."""

    def __init__(self, local, kind):
        self.local = local
        self.rank = local.rank
        self.kind = kind
        self.index = local.rank + 1
        self.device = f"{kind}:{self.index}"
        self.api = simulator.install(kind, self.index)

    def group(self, name="world", timeout=LONG):
        return self.local.group(name, device=self.device, timeout=timeout)

    def meet(self, cue, value=None):
        """Wait for every rank, and return the value that each brought."""
        store = self.local.store(LONG)
        store.set(f"{cue}/{self.rank}", json.dumps(value))
        return [json.loads(store.get(f"{cue}/{rank}")) for rank in range(self.local.size)]

    def lose_the_last_rank(self):
        self.meet("before the death")
        if self.rank == self.local.size - 1:
            self.die()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


def in_thread(call):
    return _threads.in_thread(call, "test")


def eventually(condition, otherwise):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline, otherwise
        time.sleep(0.005)
