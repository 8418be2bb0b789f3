"""Programs that run a command somewhere else, or in another shell."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eeplan.deployment._gaps import UNKNOWN, from_outside, only_gap
from eeplan.deployment._launch import Place, file_name, find_program, serves_by_default
from eeplan.deployment._shell._builtins import ASSIGNMENT, NAME

SHELLS = ("bash", "sh", "zsh", "dash")
_CONTAINERS = ("docker", "podman", "nerdctl")
_CLUSTERS = ("srun", "sbatch", "mpirun", "pdsh", "kubectl", "oc")
_DETACHES = ("tmux", "screen", "setsid", "sbatch")
TYPE_A_COMMAND = ("tmux", "screen", "pdsh")  # They take a command line as one word, with no -c before it.
TAKE_A_SCRIPT = (*SHELLS, *_CONTAINERS, *_CLUSTERS, *_DETACHES, "su", "ssh", "apptainer", "singularity", "enroot")

_SSH_OPTION_WITH_VALUE = re.compile(r"-\w*[BbcDEeFIiJLlmOoPpQRSWw]")
_DOCKER_OPTIONS_WITH_VALUES = ("-e", "--env", "--env-file", "-u", "--user", "-w", "--workdir")


class Command(NamedTuple):
    """`words` run at `place`, with `environment`, and if it `inherits`, with the shell's exported variables too."""

    words: Sequence[str]
    place: Place
    environment: Mapping[str, str]
    inherits: bool = True


def unwrap(words: Sequence[str], place: Place, exported: Mapping[str, str], name: str) -> Command:
    """`name` is for the machine of a command that gets one to itself."""
    program = find_program(words)
    wrappers = words[: program.words.start] if program else words
    names = [file_name(word) for word in wrappers]
    if set(names) & set(_DETACHES):
        place = place._replace(is_background=True)
    for at, word in enumerate(names):
        if word == "ssh":
            return _ssh(words[at + 1 :], place)
        if word in _CONTAINERS and {"run", "exec"} & set(wrappers[at + 1 : at + 3]):
            return _container(words[at:], place, exported, name)
        if word in _CLUSTERS:
            place = place._replace(machine=name)
    if len(wrappers) > 1 and any(gap and gap.is_many for gap in map(only_gap, wrappers)):
        place = place._replace(has_unread_environment=True)
    own = {found["name"]: found["value"] for found in map(ASSIGNMENT.fullmatch, wrappers) if found}
    if _may_drop_variables(names):
        return Command(words, place._replace(has_unread_environment=True), own, inherits=False)
    return Command(words, place, own)


def _may_drop_variables(wrappers: Sequence[str]) -> bool:
    """`sudo` does unless it is told not to, and `env` may if it has an option."""
    pairs = itertools.pairwise([*wrappers, ""])
    return any((name == "sudo" and option != "-E") or (name == "env" and option[:1] == "-") for name, option in pairs)


def _ssh(arguments: Sequence[str], place: Place) -> Command:
    """The far shell reads the words as one line."""
    words = list(arguments)
    host = ""
    while words and (not host or words[0].startswith("-")):
        word = words.pop(0)
        if _SSH_OPTION_WITH_VALUE.fullmatch(word):
            del words[:1]
        elif not word.startswith("-"):
            host = word.split("@")[-1]
    reads_its_input = all(word in SHELLS or word.startswith("-") for word in words)
    script = [] if reads_its_input else ["-c", " ".join(words)]
    return Command(["sh", *script], place._replace(machine=host or "?"), {}, inherits=False)


def _container(words: Sequence[str], place: Place, exported: Mapping[str, str], name: str) -> Command:
    """A container has its own ports, unless it is on the host's network."""
    program = find_program(words)
    image = next((at for at, word in enumerate(words) if serves_by_default(word) and words[at - 1] != "--name"), None)
    end = len(words) if image is None else image
    if program:
        end = program.words.start
    options = [part for word in words[:end] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    pairs = list(itertools.pairwise(options))
    environment = {}
    for value in (value for option, value in pairs if option in ("-e", "--env")):
        if found := ASSIGNMENT.fullmatch(value):
            environment[found["name"]] = found["value"]
        elif NAME.fullmatch(value):
            environment[value] = exported.get(value, from_outside(value).mark)
    is_exec = "exec" in words[1:3]
    if is_exec:
        place = place._replace(machine=f"{place.machine} container {_container_named(pairs)}")
    elif not {("--network", "host"), ("--net", "host")} & set(pairs):
        place = place._replace(machine=name)
    is_detached = any(re.fullmatch(r"-[it]*d[it]*|--detach", option) for option in options)
    is_unread = is_exec or "--env-file" in options or any(o.startswith(UNKNOWN) for o in options)
    place = place._replace(
        image=next((word for word in words[: end + 1] if re.fullmatch(r"[\w./-]+:v\d[\w.+-]*", word)), ""),
        is_background=place.is_background or is_detached,
        has_unread_environment=is_unread,
        container=name,
    )
    if image is not None and not program:
        entry = [value for option, value in pairs if option == "--entrypoint"]
        words = [*(entry or ["vllm", "serve"]), *words[image + 1 :]]
    return Command(words, place, environment, inherits=False)


def _container_named(pairs: Sequence[tuple[str, str]]) -> str:
    """The first word after `docker exec` that is no option, nor the value of one."""
    for before, word in pairs[1:]:
        if not word.startswith("-") and before not in _DOCKER_OPTIONS_WITH_VALUES:
            return word
    return ""
