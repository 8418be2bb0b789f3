"""Reads a script as often as it takes: once for each side, and for each rank, that it tells apart."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eeplan.deployment._finding import Finding
from eeplan.deployment._gaps import Gap, brief
from eeplan.deployment._launch import MENTIONS_A_LAUNCH, Launch, Script, side_named_in
from eeplan.deployment._shell._builtins import script_arguments
from eeplan.deployment._shell._commands import Shell
from eeplan.deployment._shell._outside import Files, Given, Outside
from eeplan.deployment._shell._state import Outcome, State
from eeplan.errors import PlanError

_MAX_RANKS = 8
_MAX_CHOICES = 64


class Reading(NamedTuple):
    launches: list[Launch]
    findings: list[Finding]


def read(script: Script, files: Files, given: Given) -> Reading:
    values = given.for_file(script.file)
    each = {name: choices for name, choices in given.each.items() if name in "".join((*script.prelude, script.text))}
    shells = _for_choices(script, files, values, each, forces=True)
    sides = {name: names for shell in shells for name, names in shell.outside.side_names.items() if name not in values}
    if sides and not each:
        name = next(iter(sides))
        chosen = _for_choices(script, files, values, {name: sides[name]}, forces=False)
        if any(shell.launches for shell in chosen):
            shells = chosen
            each = {name: sides[name]}
    launches = _distinct(shells, set(each))
    findings = [finding for shell in shells for finding in shell.findings]
    if launches:
        findings += _assumptions(script, shells, each, launches)
    return Reading(launches, list(dict.fromkeys(findings)))


def _for_choices(
    script: Script, files: Files, values: Mapping[str, str], each: Mapping[str, tuple[str, ...]], *, forces: bool
) -> list[Shell]:
    choices = list(itertools.islice(itertools.product(*each.values()), _MAX_CHOICES + 1))
    if len(choices) > _MAX_CHOICES:
        raise PlanError(f"each makes more than {_MAX_CHOICES} combinations", "give fewer values", field="each")
    shells = []
    for choice in choices:
        given = {**values, **dict(zip(each, choice, strict=True))}
        forced = frozenset(each if forces else ())
        ranks = list(_for_ranks(script, files, given, forced, choice, assumes=True))
        if not any(shell.launches for shell in ranks) and any(shell.outside.assumed for shell in ranks):
            ranks = list(_for_ranks(script, files, given, forced, choice, assumes=False))  # It insists on more.
        shells += ranks
    return shells


def _for_ranks(
    script: Script,
    files: Files,
    given: Mapping[str, str],
    forced: frozenset[str],
    choice: tuple[str, ...],
    *,
    assumes: bool,
) -> Iterator[Shell]:
    """Rank 0; and if the script reads a rank, 1 and each rank at which one of its comparisons turns."""
    waiting = {0}
    done: set[int] = set()
    while waiting and len(done) < _MAX_RANKS:
        rank = min(waiting)
        run = " ".join((f"{script.file}:{script.line}", script.place.run, *choice, f"rank {rank}"))
        outside = Outside(given, forced, rank, assumes)
        yield _walk(script._replace(place=script.place._replace(run=run)), files, outside)
        done.add(rank)
        if outside.rank_names:
            turning = outside.compared_ranks - {rank}
            waiting |= {1, *turning, *(number + 1 for number in turning)}
        waiting -= done


def _walk(script: Script, files: Files, outside: Outside) -> Shell:
    shell = Shell(script, outside, files)
    count = max((int(name) for name in outside.given if name.isdigit() and len(name) < 3), default=0)
    state = State(script_arguments([outside.given.get(str(n)) for n in range(1, count + 1)]), {})
    for text in script.prelude:
        with shell.setting(jumps=[], hint=shell.hint, comment=""):
            state = shell.body(shell.parsed(script._replace(text=text)), state).state or state
    ends = [shell.body(shell.parsed(script), state), *(jump.outcome for jump in shell.jumps)]
    end = (Outcome.any_of(ends).state or state)._replace(started=frozenset())

    # What launches a server but was never seen to run may be run by a name that is not known, or from outside.
    for name, written in list(shell.written.items()):
        if name not in files.used and name.endswith(".sh") and MENTIONS_A_LAUNCH.search(written.text):
            shell.hint = side_named_in(name)
            shell.in_child(end, shell.parsed(written), State(script_arguments([]), {}))
    if shell.may_call_anything or not (shell.launches or shell.called):
        for defined in list(shell.defined):
            if defined not in shell.called:
                shell.call(defined, [Gap("the function's arguments", is_many=True).mark], end)
    return shell


def _distinct(shells: list[Shell], chosen: set[str]) -> list[Launch]:
    """A launch that several readings share counts once. If the ranks differ, each is a machine."""
    ranks = {name for shell in shells for name in shell.outside.rank_names}

    def key(launch: Launch) -> object:
        environment = sorted((name, value) for name, value in launch.environment.items() if name not in ranks | chosen)
        return launch.file, launch.line, launch.arguments, tuple(environment)

    seen: set[object] = set()
    new: list[tuple[Shell, Launch]] = []
    for shell in shells:
        new += [(shell, launch) for launch in shell.launches if key(launch) not in seen]
        seen.update(map(key, shell.launches))
    ranks_differ = any(shell.outside.rank for shell, _ in new)
    launches = []
    for shell, launch in new:
        place = launch.place._replace(rank=shell.outside.rank) if ranks_differ else launch.place
        if ranks_differ or (chosen and place.machine):
            place = place._replace(machine=f"{place.machine} {place.run}")
        launches.append(launch._replace(place=place))
    return launches


def _assumptions(
    script: Script, shells: list[Shell], each: Mapping[str, tuple[str, ...]], launches: list[Launch]
) -> Iterator[Finding]:
    assumed = {name: value for shell in shells for name, value in shell.outside.assumed.items()}
    if assumed:
        values = brief(", ".join(f"{name}={value}" for name, value in assumed.items()))
        message = f"read with the script's own defaults, {values}; --set gives others"
        yield Finding("note", "unresolved", brief(script.file), message)
    overruled = {name: text for shell in shells for name, text in shell.outside.overruled.items()}
    for name, text in overruled.items():
        if name not in each:
            message = f"the script itself sets {brief(f'{name}={text}')}, which holds over --set; --each replaces it"
            yield Finding("note", "unresolved", brief(script.file), message)
    tried = dict(each)
    if ranks := sorted({launch.place.rank for launch in launches if launch.place.rank is not None}):
        tried |= {name: tuple(map(str, ranks)) for shell in shells for name in shell.outside.rank_names}
    elif names := [name for shell in shells for name in shell.outside.rank_names]:
        tried[names[0]] = ("0",)
    if tried:
        values = brief(" and ".join(f"{name}={','.join(choices)}" for name, choices in tried.items()))
        message = f"read once for each of {values}; --each gives others"
        yield Finding("note", "unresolved", brief(script.file), message)
