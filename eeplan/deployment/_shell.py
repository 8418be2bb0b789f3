"""Walks a script in order, and notes each command that launches a server. Nothing is run.

Conditions are not evaluated. Every branch is walked, and a variable on which branches differ is unknown after them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eeplan.deployment._syntax import ARRAY, UNKNOWN, Block, Command, parse
from eeplan.deployment._variables import Variables, unknown
from eeplan.errors import PlanError

MAX_SERVERS = 64

_Values = dict[str, list[str]]

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[[^]]*+\])?(\+?)=(.*)", re.S)
_PROGRAM = re.compile(  # over words that each end in NUL
    r"(?:^|[\0/])(?:(?P<vllm>vllm\0serve|vllm-openai(?::[^\0/]*+)?|vllm\.entrypoints\.(?:openai\.api_server"
    r"|cli\.main\0serve))|sglang\0serve|sglang\.launch_server)\0"
)
_SIDE = re.compile(r"chunked.prefill|spec\w{0,7}.decod|(?:prefill|decode).context|(prefill)|(decod)")
_DECLARES = ("export", "local", "declare", "typeset", "readonly")
_ONLY_TALKS = ("echo", "printf", "grep", "pgrep", "pkill", "killall", "logger", "which", "[", "[[", "test")
_ELSEWHERE = ("ssh", "pdsh", "srun", "mpirun", "docker", "podman", "kubectl")
_TAKES_A_SCRIPT = ("eval", "bash", "sh", "zsh", "su", "tmux", "screen", *_ELSEWHERE)
_PLAIN = dict(zip("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", ("'", "'", '"', '"', "--", "--", "-"), strict=True))


class Launch(NamedTuple):
    """`hint` is the side that the nearest comment names. A `local` one surely runs where the script does."""

    program: str
    arguments: list[str]
    environment: dict[str, str]
    line: int
    hint: str
    local: bool


def side_named_in(text: str) -> str:
    """'prefill' or 'decode' if `text` speaks of only that one."""
    sides = {"prefill" if found[1] else "decode" for found in _SIDE.finditer(text.lower()) if found.lastindex}
    return sides.pop() if len(sides) == 1 else ""


class Shell:
    """`launches` in order, and the `cut_off` lines: flags that a lost backslash parted from a launch.

    `others` are the scripts that this one may `source`, by name. `work` is what earlier scripts have spent.
    """

    def __init__(self, text: str, given: Mapping[str, str], others: Mapping[str, str], work: int) -> None:
        self.variables = Variables(given, work)
        self.sourced: set[str] = set()
        self._others = others
        self.launches: list[Launch] = []
        self.cut_off: list[tuple[int, str]] = []
        self._exported = set(given)
        self._export_all = self._after_launch = False
        self._functions: dict[str, Block] = {}
        self._called: set[str] = set()
        self._hint = ""
        self._walk(parse(text), local=True)
        for name in list(self._functions):  # It may be called by a name that is only known when the script runs.
            if name not in self._called:
                self._hint = side_named_in(name)
                self._scoped(self._functions[name].branches[0], local=False)

    def _walk(self, nodes: Sequence[Command | Block], local: bool) -> None:
        before = Command([], 0)
        for node in nodes:
            self.variables.spend(20)
            if isinstance(node, Block):
                if before.end == "()" and before.words:
                    self._functions[before.words[-1]] = node
                else:
                    self._block(node, local)
                before = Command([], 0)
                continue
            self._hint = side_named_in(node.comment) or self._hint
            if not node.words:
                continue
            if before.end == "||" or (before.end == "&&" and before.words[0] in ("[", "[[", "test", "let")):
                self._merge([self._scoped([node], local=False), {}])
            elif node.end != "()":
                self._command(node, local)
            before = node

    def _scoped(self, nodes: Sequence[Command | Block], local: bool, values: _Values | None = None) -> _Values:
        """Walk `nodes`, and return what they assign instead of keeping it."""
        with self.variables.deeper():
            self.variables.values.maps.insert(0, dict(values or {}))
            self._walk(nodes, local)
            return dict(self.variables.values.maps.pop(0))

    def _merge(self, outcomes: list[_Values]) -> None:
        values = self.variables.values
        for name in {name for outcome in outcomes for name in outcome}:
            self.variables.spend(len(outcomes))
            first, *others = (outcome.get(name, values.get(name)) for outcome in outcomes)
            agreed = first is not None and all(other == first for other in others)
            values[name] = first or [] if agreed else [unknown(f"${name} (set under a condition)")]

    def _block(self, block: Block, local: bool) -> None:
        kind, *head = block.head.words
        if kind in ("{", "("):
            assigned = self._scoped(block.branches[0], local)
            self._merge([assigned if kind == "{" else {}])
            return
        if kind == "for" and head[1:2] == ["in"]:
            items = [item for word in head[2:] for item in self.variables.words(word)]
            if ends := re.fullmatch(r"\{(\d{1,4})\.\.(\d{1,4})\}", " ".join(items)):
                items = [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]
            if len(items) <= MAX_SERVERS and not re.search(f"[{UNKNOWN}*?{{]", "".join(items)):
                for item in items:
                    self._merge([self._scoped(block.branches[0], local, {head[0]: [item]})])
                return
        if kind == "for":
            self._forget(head[1:2] if head[:1] == ["let"] else head[:1])
        last = block.branches[-1][:1]
        complete = any(isinstance(node, Command) and node.words == ["else"] for node in last)
        self._merge([self._scoped(branch, local=False) for branch in block.branches] + [{}] * (not complete))

    def _forget(self, words: Sequence[str]) -> None:
        for name in re.findall(r"[A-Za-z_]\w*", " ".join(words)):
            self.variables.values[name] = [unknown(f"${name}")]

    def _assign(self, word: str, elements: list[str] | None = None) -> None:
        if found := _ASSIGNMENT.fullmatch(word):
            name, index, plus, text = found.groups()
            old = self.variables.values.get(name, []) if plus else []
            self.variables.spend(sum(len(value) + 1 for value in old))
            if elements is None:
                new = ["".join(old[:1] + self.variables.words(text, split=False))]
            else:
                new = old + [value for element in elements for value in self.variables.words(element)]
            self.variables.values[name] = [unknown(f"${name}")] if index else new
            if self._export_all:
                self._exported.add(name)

    def _command(self, command: Command, local: bool) -> None:
        words, elements = command.words, None
        self.variables.spend(sum(len(word) + 2 for word in words))
        if ARRAY in words[1:]:
            words, elements = words[: words.index(ARRAY, 1)], words[words.index(ARRAY, 1) + 1 :]
        if command.odd and words[0] not in _ONLY_TALKS and re.search("vllm|sglang|=|^-", " ".join(words)):
            plain = _PLAIN.get(command.odd, " ")
            raise PlanError(f"line {command.line}: a shell does not read {command.odd!r} as {plain!r}; retype it")
        if self._after_launch and words[0].lstrip().startswith(("-", "{")):  # Read on, so that it is one mistake.
            self.cut_off.append((command.line, words[0]))
            self.launches[-1].arguments.extend(new for word in words for new in self.variables.words(word))
            return
        self._after_launch = False
        if words[0] in _DECLARES or all(map(_ASSIGNMENT.fullmatch, words)):
            for word in words:
                self._assign(word, elements if word is words[-1] else None)
                name = word.partition("=")[0]
                if words[0] == "export" or "-x" in words[:2]:
                    self._exported.add(name)
                elif words[0] == "local":
                    self.variables.values[f"local {name}"] = []
        elif words[0] == "unset":
            self.variables.values.update({name: [] for name in words[1:]})
        elif words[0] == "read" and command.document is not None and "-d" in words:
            self.variables.values[words[-1]] = [self.variables.document(*command.document)]
        elif words[0] in ("source", "."):
            self._source("".join(words[1:2]), command.line, local)
        elif words[0] in ("read", "mapfile", "getopts", "let"):
            self._forget([word for word in words[1:] if words[0] != "let" or re.search(r"\+\+|--|[^<>=!]=[^=]", word)])
        elif words[0] == "shift":
            self.variables.values.update({name: [unknown(f"${name}")] for name in "123456789@*"})
        elif words[0] == "set" and words[1:2] in (["-a"], ["+a"]):
            self._export_all = words[1] == "-a"
        else:
            expanded = [new for word in words for new in self.variables.words(word, split=not _ASSIGNMENT.match(word))]
            if command.document is not None and any(word in _TAKES_A_SCRIPT for word in expanded):
                expanded.append("\n" + self.variables.document(*command.document))
            self._run(expanded, command.line, local)

    def _source(self, word: str, line: int, local: bool) -> None:
        """Only a script that the caller gave can be read."""
        wanted = self.variables.words(word, split=False)[0].rpartition("/")[2]
        names = [name for name in self._others if re.split(r"[/\\]", name)[-1] == wanted]
        if len(names) == 1:
            before = len(self.launches)
            self.variables.spend(len(self._others[names[0]]))
            self._merge([self._scoped(parse(self._others[names[0]]), local)])
            self.sourced.update(names)
            self.launches[before:] = [launch._replace(line=line) for launch in self.launches[before:]]

    def _run(self, words: list[str], line: int, local: bool) -> None:
        program = next((word for word in words if not _ASSIGNMENT.match(word)), None)
        if program is None or program in _ONLY_TALKS:
            self._hint = (program == "echo" and side_named_in(" ".join(words))) or self._hint
            return
        joined = "\0".join(words) + "\0"
        found = None if program in self._functions else _PROGRAM.search(joined)
        before = joined[: found.start()].split("\0") if found else words
        prefix = {m[1]: [m[4]] for m in map(_ASSIGNMENT.fullmatch, before) if m}
        local = local and not any(word in _ELSEWHERE for word in before)
        if found:
            self._launch("vllm" if found["vllm"] else "sglang", joined[found.end() :], prefix, line, local)
        elif program in self._functions:
            self._call(program, words[words.index(program) + 1 :], prefix, local)
        elif any(word.rpartition("/")[2] in _TAKES_A_SCRIPT for word in words):
            scripts = [" ".join(words[1:])] if program == "eval" else words
            for script in scripts:
                if re.search(r"(vllm|sglang)(\s++serve|\.)", script) and " " in script:
                    self.variables.spend(10 * len(script))
                    self._exported.update(prefix)
                    self._scoped(parse(script, line), local, prefix)

    def _call(self, name: str, arguments: list[str], prefix: _Values, local: bool) -> None:
        self._called.add(name)
        self._exported.update(prefix)
        self._hint = side_named_in(name) or self._hint
        own = prefix | {str(n + 1): arguments[n : n + 1] for n in range(9)} | {"@": arguments, "*": arguments}
        assigned = self._scoped(self._functions[name].branches[0], local, own)
        kept = assigned.keys() - own.keys() - {key.removeprefix("local ") for key in assigned if " " in key}
        self._merge([{key: assigned[key] for key in kept if " " not in key}])

    def _launch(self, program: str, rest: str, prefix: _Values, line: int, local: bool) -> None:
        if len(self.launches) == MAX_SERVERS:
            raise PlanError(f"it launches more than {MAX_SERVERS} servers, which is the limit; pass fewer")
        self.variables.spend(len(self._exported))
        values = {name: self.variables.values.get(name) for name in self._exported} | prefix
        environment = {name: value[0] for name, value in values.items() if value}
        given = self.variables.given
        environment |= {name: given[name] for name, value in environment.items() if UNKNOWN in value and name in given}
        self.launches.append(Launch(program, rest.split("\0")[:-1], environment, line, self._hint, local))
        self._hint, self._after_launch = "", True
