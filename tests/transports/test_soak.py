"""A short run of the soak on each transport, and proof that it can fail."""

import pytest

from eeexec import PeerError
from eeexec.kv._generation import Generation
from eeexec.transports import TRANSPORTS
from tests.transports import isolated
from tests.transports.soak import FAULTS, soak


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_byte_is_right_through_kills_freezes_sleeps_and_cancels(transport):
    if reason := isolated.obstacle(transport):
        pytest.skip(reason)
    (counts,) = isolated.run(transport, soak, 1, transport, 1, 9, timeout=280)
    assert all(counts[fault] == 1 for fault in FAULTS) and counts["succeeded"] >= 30


def _soak_without_unpacking(me):
    stage = Generation.stage
    Generation.stage = lambda generation, effect: effect.pack.number == 3 or stage(generation, effect)
    soak(me, "torch", 1, 1)


def test_the_soak_sees_one_missing_pack():
    with pytest.raises(PeerError, match="has wrong bytes"):
        isolated.run("torch", _soak_without_unpacking, 1)
