"""Drives `eeplan.elastic`'s machines on real groups and a real store.

Each engine owns an `EngineDriver`, supplies `Hooks`, and runs this loop:

    while driver.active:
        if driver.progress(wait=0.01):
            try:
                vote = step(driver.vote)      # max-reduced over the engines, with the step's other counts
            except PeerError as error:
                driver.step_failed(error)
            else:
                driver.stepped(vote)

An engine that builds its own groups, as vLLM does, runs the same loop with a `MemberDriver` and a `Runner`.

Whatever starts the engines owns a `CoordinatorDriver`. Store traffic and preparation run in threads, and their
results reach the machine in `progress`, between steps. Only the pause runs in the engine's own thread.
"""

from eeexec.elastic._attempt import Hooks
from eeexec.elastic._coordinator import CoordinatorDriver
from eeexec.elastic._engine import EngineDriver
from eeexec.elastic._experts import Experts
from eeexec.elastic._member import MemberDriver, Runner

__all__ = ["CoordinatorDriver", "EngineDriver", "Experts", "Hooks", "MemberDriver", "Runner"]
