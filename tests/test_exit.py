"""A program that closes nothing still exits with status 0."""

import subprocess
import sys

import pytest

# Whether a thread left running aborts the process is a race, so the program also checks that none is left.
# Exit handlers run in reverse, and this one is registered before eeexec's.
PRELUDE = """
import atexit, os, threading

def look():
    left = [thread.name for thread in threading.enumerate() if thread.daemon]
    left += [group.name for group in groups if group.alive]
    print("left:", left)

groups = []
atexit.register(look)

import torch
from eeexec.groups import Group, serve_store
store = serve_store()
"""
PROGRAMS = {
    "group": """
groups.append(Group(store, "ep", 0, 1))
torch.distributed.all_reduce(torch.ones(4), group=groups[0].process_group)
""",
    "transfer": """
from eeexec.kv import Cache, Receiver, Sender
from eeplan import CacheGroup, Layout, Model, Part, kv
model, layout = Model(8, [CacheGroup("kv", range(8), 4, [Part("key", 64)])]), Layout(block_size=16)
sender, receiver = (end(Cache.zeros(model, layout, 0, 256), staging_bytes=2**20) for end in (Sender, Receiver))
transfer = kv.plan_routes(model, layout, layout).bind(range(4096), range(256), range(256))
handles = [(sender.send(name, transfer), receiver.receive(name, transfer, [sender.address])) for name in "abcdefgh"]
handles[0][1].wait()
""",
    "resize": """
from unittest.mock import Mock
from eeexec.elastic import CoordinatorDriver, EngineDriver
from eeplan import elastic
coordinator = CoordinatorDriver("127.0.0.1", store.port, elastic.World.of(1, experts=4, slots_per_rank=4))
engine = EngineDriver("127.0.0.1", store.port, 0, Mock(sleeper=None))
groups += engine.groups.values()
""",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_what_is_left_open_is_closed_at_exit(program):
    command = [sys.executable, "-c", PRELUDE + PROGRAMS[program]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["left: []"]), done.stderr
