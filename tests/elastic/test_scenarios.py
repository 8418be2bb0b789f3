"""Runs scenarios/*.txt: events in, effects out, on the real machines.

A line that starts with `>` is a command, and the lines under it are what it must print.

    world SIZE [FIELD=VALUE ...]    start a cluster; 8 experts and 4 slots a rank unless stated
    resize SIZE [hold] [OPTION=VALUE ...], commit, cancel, lost MEMBER      tell the coordinator
    run [without WHO,WHO] [until MEMBER PHASE_OR_TASK]      let all else happen, and print it
    skip ...                        the same, printing only the coordinator's reports
    timeout WHO, fail MEMBER, kill WHO      a deadline, a failed task, a death; WHO may be coordinator or store
    replace store, replace coordinator      an empty or a new one
    sleep, wake MEMBER              all fall asleep; one wakes
    state                           where everyone stands

After a deliberate change, run with REWRITE=1 and read the difference.
"""

import ast
import os
import re
from pathlib import Path

import pytest

from eeplan import PlanError, elastic
from eeplan.elastic import protocol as p
from eeplan.elastic._cluster import COORDINATOR, ResizeMove, keyed
from eeplan.elastic._model import ClusterModel

BY_COMMAND = p.TimedOut | p.Decided | p.Lost | p.Woke


def _who(name):
    return COORDINATOR if name == "coordinator" else int(name)


def _options(words):
    return {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in words) if value}


class Scenario:
    def __init__(self):
        self.model = ClusterModel(elastic.advance)

    def do(self, move):
        rows = list(self.model.entries(self.cluster, move, 0))
        self.cluster = self.model.apply(self.cluster, move)
        return [f"{row.actor}: {row.event} => {row.state}; {row.effects}".rstrip("; ") for row in rows]

    def tell(self, who, event):
        return self.do(ResizeMove(((who, event),)))

    def world(self, size, *words):
        world = elastic.World.of(int(size), **{"experts": 8, "slots_per_rank": 4, **_options(words)})
        self.cluster = self.model.start(world, (), 0)
        return []

    def resize(self, size, *words):
        world = self.cluster.processes[COORDINATOR].machine.ledger.world
        try:
            resize = elastic.plan_resize(world, int(size), **_options(words))
            return self.tell(COORDINATOR, p.Requested(resize, "hold" in words))
        except PlanError as error:
            return [f"refused: {error}"]

    def commit(self):
        return self.tell(COORDINATOR, p.Decided(True))

    def cancel(self):
        return self.tell(COORDINATOR, p.Decided(False))

    def lost(self, member):
        return self.tell(COORDINATOR, p.Lost(int(member)))

    def timeout(self, who):
        return self.tell(_who(who), p.TimedOut())

    def fail(self, member):
        return self.tell(int(member), p.Failed("out of memory"))

    def kill(self, who):
        return self.do(ResizeMove(store_dies=True) if who == "store" else ResizeMove(dies=_who(who)))

    def replace(self, what):
        return self.do(ResizeMove(new_store=True) if what == "store" else ResizeMove(new_coordinator=True))

    def sleep(self):
        return self.do(ResizeMove(tuple((key, p.Slept()) for key, process in keyed(self.cluster) if process.engine)))

    def wake(self, member):
        return self.tell(int(member), p.Woke())

    def run(self, *words):
        frozen = set(map(_who, words[1].split(","))) if "without" in words else set()
        lines = []
        while not ("until" in words and self._reached(*words[-2:])):
            moves = [
                move
                for move in self.model.moves(self.cluster)
                if move.certain
                and not frozen & {move.writes, *(who for who, _ in move.events)}
                and not any(isinstance(event, BY_COMMAND) for _, event in move.events)
            ]
            if not moves:
                assert "until" not in words
                break
            printed = self.do(min(moves, key=lambda move: move.writes is None))
            lines += [line for line in printed if not line.startswith("store: takes")]
        return lines

    def skip(self, *words):
        return re.findall(r"report .*?(?=, (?:dis)?arm|$)", "\n".join(self.run(*words)), re.MULTILINE)

    def _reached(self, member, goal):
        process = dict(keyed(self.cluster)).get(int(member))
        return process and goal in (process.machine.phase.value, process.job and process.job.task.value)

    def state(self):
        lines = []
        for key, process in keyed(self.cluster):
            it = process.machine
            if it is None:
                text = "dead"
            elif key == COORDINATOR:
                text = it.status.value
            elif it.phase is elastic.Phase.SERVING:
                text = f"serving as rank {it.world.rank(key)} of {it.world.size}, epoch {it.world.epoch}"
            else:
                text = it.phase.value
            lines.append(f"{'coordinator' if key == COORDINATOR else f'member {key}'}: {text}")
        return lines


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("scenarios/*.txt")), ids=lambda path: path.stem)
def test_scenario(path):
    scenario, lines = Scenario(), []
    for line in path.read_text().splitlines():
        if line.startswith("> "):
            command, *words = line[2:].split()
            lines += [line, *(f"  {printed}" for printed in getattr(scenario, command)(*words))]
        elif not line.startswith("  "):
            lines.append(line)
    if os.environ.get("REWRITE"):
        path.write_text("\n".join(lines) + "\n")
    assert lines == path.read_text().splitlines()
