"""Mooncake knows its peers by port. These tests make engines take each other's ports."""

import json
import os
import time

import numpy as np
import pytest
import torch

from eeexec import ExecError
from eeexec.transports import TRANSPORTS, Setup
from eeplan import kv
from tests.transports import isolated
from tests.transports.harness import DIRECT, on_processes, request_on, routes_of


def _engine(buffer, *, sending):
    """With so few ports to draw from, Mooncake now and then finds none free, and does not start."""
    setup = Setup(sending, "127.0.0.1", buffer, (kv.Region(buffer.data_ptr(), len(buffer)),), 20)
    deadline = time.monotonic() + 70  # A closed socket may keep its port for a minute.
    while True:
        try:
            return TRANSPORTS["mooncake"](setup)
        except ExecError as error:
            if "could not start" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@on_processes(1, transports=["mooncake"], cases=[("alone",), ("after its heir has linked",)])
def test_a_write_never_reaches_the_heir_of_a_port(me, when):
    """Each receiver registers the same addresses and has two ports to draw, as its forerunner had."""
    isolated.crowd_ports(4)
    source, target = torch.ones(4096, dtype=torch.uint8), torch.zeros(4096, dtype=torch.uint8)
    starts = np.arange(0, 4096, 512)
    write = kv.Descriptors(source.data_ptr() + starts, target.data_ptr() + starts, np.full(8, 512))
    sender, receiver = _engine(source, sending=True), _engine(target, sending=False)
    for _ in range(20):
        old = sender.link(sender.card(), card := receiver.card())
        old.move(write)
        assert target.all()
        receiver.close()
        target.zero_()
        receiver = _engine(target, sending=False)
        if when != "alone":
            sender.link(sender.card(), receiver.card()).connect()
        with pytest.raises(ExecError):
            old.move(write)
        assert not target.any()
        for _ in range(3):  # The library alone does write there, once the heir has the same data port.
            sender.engine.transfer_sync_write(old._name, source.data_ptr(), target.data_ptr(), 8)
        if target.any():
            assert json.loads(card)[:2] == json.loads(receiver.card())[:2]
            return
    pytest.fail("no receiver drew its forerunner's ports")


@on_processes(2, transports=["mooncake"], cases=[("push",), ("pull",)])
def test_the_copier_serves_a_peer_that_sleeps_and_keeps_no_socket_for_it(me, direction):
    me.join(routes_of(), push=direction == "push", **DIRECT)
    is_copier, descriptors = me.sending == (direction == "push"), []
    for cycle in range(6):
        me.move(f"wake {cycle}", request_on(me.routes, salt=cycle))
        me.meet(f"moved {cycle}")
        descriptors.append(len(os.listdir("/proc/self/fd")))
        me.meet(f"counted {cycle}")
        if not is_copier:
            me.end.unregister()
            me.end.register()
        me.meet(f"woken {cycle}")
    assert max(descriptors[-2:]) <= descriptors[1] + 3, descriptors  # It pools one to four for a live peer.
