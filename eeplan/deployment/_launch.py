"""What every form of deployment comes down to: scripts, and the commands in them that start a server."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eeplan.errors import PlanError

MAX_SERVERS = 512
SIDES = ("prefill", "decode")
DP_LAUNCHER = "launch_online_dp.py"

_PROGRAMS = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.cli.main", "serve"): "vllm",
    ("vllm.entrypoints.openai.api_server",): "vllm",
    ("dynamo.vllm",): "vllm",
    ("sglang", "serve"): "sglang",
    ("sglang.launch_server",): "sglang",
    ("dynamo.sglang",): "sglang",
    ("dynamo.sglang.worker",): "sglang",
    (DP_LAUNCHER,): DP_LAUNCHER,
}
MENTIONS_A_LAUNCH = re.compile(
    "|".join([*(r"[\s\\]+".join(map(re.escape, words)) for words in _PROGRAMS), "vllm-openai"])
)
_SIDE = re.compile(
    r"chunked.prefill|spec\w{0,7}.decod|(?:prefill|decode).context"  # features, which name no side
    r"|(?P<prefill>prefill|\bp\d(?![^\W_]))|(?P<decode>decod|\bd\d(?![^\W_]))",
    re.IGNORECASE,
)


class Place(NamedTuple):
    """Where and when a launch runs, as far as its file says.

    Launches on different `machine`s share no ports or devices; an empty name says nothing. Each `container` numbers its
    devices by itself, and `devices` is how many it asks for. `section` is the path to it: its file, then a document or
    some headings. An excerpt is a block of a page, which may show alternatives. Where it `has_scheduler`, such as
    Ray or an operator, that spreads its ranks over the nodes.

    `run` names one reading of one script, and `number` counts its launches. `after` has those that were surely started
    before this one and not stopped since. A launch with a `rank` comes from a value that was tried for one, and stands
    for all the nodes that take the same branches.
    """

    machine: str = ""
    container: str = ""
    image: str = ""
    devices: int | None = None
    section: tuple[str, ...] = ()
    is_excerpt: bool = False
    run: str = ""
    number: int = 0
    after: frozenset[int] = frozenset()
    rank: int | None = None
    is_background: bool = False
    has_scheduler: bool = False
    has_unread_environment: bool = False

    def is_with(self, other: "Place") -> bool:
        """Whether one script starts both, in one go."""
        return self.run == other.run and (self.number in other.after or other.number in self.after)


class Script(NamedTuple):
    """Shell text that starts on `line` of `file`, after the scripts of its `prelude`.

    `hint` is the side that its surroundings name. Under a `harness`, a program of another project splits the text into
    words, and picks the ports and addresses that it leaves out.
    """

    file: str
    text: str
    line: int = 1
    prelude: tuple[str, ...] = ()
    hint: str = ""
    place: Place = Place()
    harness: str = ""


class Launch(NamedTuple):
    """`program` is "vllm", "sglang" or `DP_LAUNCHER`. `comment` is the one on its line, or else the last before it."""

    program: str
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    file: str
    line: int
    hint: str = ""
    comment: str = ""
    place: Place = Place()
    harness: str = ""


class Program(NamedTuple):
    """`words` says which of a command's words name it."""

    name: str
    words: range
    harness: str = ""


def check_count(servers: int) -> None:
    if servers > MAX_SERVERS:
        raise PlanError(f"the files launch more than {MAX_SERVERS} servers, which is the limit", "pass fewer")


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def folder_name(path: str) -> str:
    return path.removesuffix(file_name(path))


def side_named_in(text: str) -> str:
    """'prefill' or 'decode' if `text` speaks of only that one."""
    sides = {found.lastgroup for found in _SIDE.finditer(text) if found.lastgroup}
    return sides.pop() if len(sides) == 1 else ""


def find_program(words: Sequence[str]) -> Program | None:
    """The server that a command starts, behind any wrappers such as `nohup` or `numactl`."""
    for at, word in enumerate(words):
        first = word.split("/")[-1]
        for key in ((first,), (first, *words[at + 1 : at + 2])):
            if key in _PROGRAMS:
                return Program(_PROGRAMS[key], range(at, at + len(key)), "Dynamo" if "dynamo" in first else "")
    return None


def serves_by_default(image: str) -> bool:
    """Whether the image's entry point is vLLM's server."""
    return file_name(image.partition("@")[0]).startswith("vllm-openai")
