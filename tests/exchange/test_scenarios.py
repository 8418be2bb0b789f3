"""Runs scenarios/*.txt: events in, effects out, on the real machines.

A line that starts with `>` is a command, and the lines under it are what it must print.

    case SCENARIO COPY [slots=N]    start one of the search's cases, with its ranks P0, P1, D0 and D1
    run [without WHO,WHO] [until WORDS]     let all that is certain happen, or stop after a line that has WORDS
    skip ...                        the same, printing only the ends of uses
    WHO VERB [NUMBER]               posts, hears, stages, cancels USE, freezes, thaws, restarts, sleeps, ...
    WHO times out CLOCK NUMBER      the deadline or lease of a use, or the watch on a peer

After a deliberate change, run with REWRITE=1 and read the difference.
"""

import os
import re
from pathlib import Path

import pytest

from eeplan.kv.exchange import _protocol as p
from eeplan.kv.exchange import advance
from eeplan.kv.exchange._explore import entries
from eeplan.kv.exchange._scenarios import CASES
from eeplan.kv.exchange._system import ExchangeMove, ExchangeSystem, Kind


class Scenario:
    def command(self, line):
        match line.split():
            case ["case", name, copy, *options]:
                fields = {key: int(value) for key, value in (option.split("=") for option in options)}
                self.system = ExchangeSystem(CASES[name]._replace(**fields), copy, advance)
                self.cluster = self.system.start(faults=4)
                return []
            case ["run", *_]:
                return self.run(line)
            case ["skip", *_]:
                return [shown for shown in self.run(line) if re.search("(complete|fail) use", shown)]
            case [who, "times", "out", clock, number]:
                return self.do(
                    ExchangeMove(Kind.FAULT, self.node(who), "times out", p.Timer(p.Clock(clock), int(number)))
                )
            case [who, "cancels", use]:
                return self.do(ExchangeMove(Kind.FAULT, self.node(who), "cancels", int(use)))
            case [who, *verb]:
                wanted = self.node(who), " ".join(verb)
                return self.do(next(move for move in self.moves() if (move.node, move.verb) == wanted))

    def node(self, who):
        return [self.system.properties.label(n) for n in range(len(self.cluster.nodes))].index(who)

    def moves(self):
        return self.system.moves(self.cluster)

    def do(self, move):
        rows = entries(self.system, self.cluster, move)
        self.cluster = self.system.apply(self.cluster, move)
        assert not self.cluster.broken
        return [f"{actor}: {event} => {effects}".removesuffix(" => ") for actor, event, effects in rows]

    def run(self, line):
        line, _, until = line.partition(" until ")
        left_out = [self.node(who) for who in filter(None, line.partition(" without ")[2].split(","))]
        shown = []
        while moves := [move for move in self.moves() if move.kind is Kind.CERTAIN and move.node not in left_out]:
            shown += (lines := self.do(moves[0]))
            if until and any(until in each for each in lines):
                return shown
        assert not until, f"{until!r} never happened"
        return shown


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("scenarios").glob("*.txt")), ids=lambda path: path.stem
)
def test_scenario(path):
    scenario, lines = Scenario(), []
    for line in path.read_text().splitlines():
        if line.startswith(">"):
            lines += [line, *scenario.command(line[1:].strip())]
        elif not line or line.startswith("#"):
            lines.append(line)
    text = "\n".join(lines) + "\n"
    if os.environ.get("REWRITE"):
        path.write_text(text)
    assert text == path.read_text()
