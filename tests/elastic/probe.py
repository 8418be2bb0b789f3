"""The example engine, with checks on its weights and an order to die."""

import os
import signal
from pathlib import Path

import torch

from eeplan import elastic
from examples.engine import engine
from examples.engine.scenario import agreement


def orders(model):
    """While this file exists, it names a member and the phase or task at whose start that member dies."""
    return Path(model, "doom")


class Metered(engine.Engine):
    """Counts the tensor operations that adopting the experts takes."""

    def stage(self, resize, bridge):
        adopt = super().stage(resize, bridge)

        def metered():
            with _Operations() as operations:  # A read of the checkpoint is one too.
                adopt()
            self.front_end.send(("moved in the pause", operations.count))

        return metered


class Probed(Metered):
    def stage(self, resize, bridge):
        adopt = super().stage(resize, bridge)

        def cut_off():
            """With spare memory, the pause must do without the bridge."""
            if resize.after.spare is None:
                bridge.destroy()
            adopt()

        return cut_off

    def switch(self, world, groups):
        super().switch(world, groups)
        slots = self.experts.placement.slots
        intact = all(
            set(slots[layer].flat) == set(range(world.experts))
            and len(held) == world.slots_per_rank
            and all(map(torch.equal, tensors, self.checkpoint.expert(layer, expert)))
            for layer, held in enumerate(self.experts.weights)
            for tensors, expert in zip(held, slots[layer, self.group.rank].tolist(), strict=True)
        )
        self.front_end.send(("intact", intact))


class _Operations(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def serve(settings, member):
    real, doom = elastic.advance, orders(settings.model)

    def advance(state, event):
        after, effects = real(state, event)
        try:
            victim, point, *only = doom.read_text().split()
        except (FileNotFoundError, ValueError):
            return after, effects
        if only and not (after.phase is elastic.Phase.ROLL_CALL or (after.resize and after.resize.regroup)):
            return after, effects
        here = after.tasks[0].value if after.tasks else after.phase.value
        if here == point and int(victim) == member:
            doom.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if here == point == "gate":  # Or this member's vote might take the victim past its gate.
            return state, ()
        return after, effects

    elastic.advance = advance
    engine.serve(settings, member, Probed)


def check(traffic, fixed):
    """No request is lost, every token is the fixed run's, and every rank held the right experts throughout."""
    requests = traffic.finish()
    assert agreement(requests, fixed).same_requests == len(requests)
    assert set(traffic.cluster.reported("intact")) == {True}
    assert traffic.cluster.reported("stopped") == []
