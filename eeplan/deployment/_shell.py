"""Walks a script in order, and notes each command that launches a server. Nothing is run.

Every branch that may run is walked, and a variable on which those differ is unknown after them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eeplan.deployment._conditions import agreed, possible, runs_after, truth, turns
from eeplan.deployment._syntax import ARRAY, UNKNOWN, Block, Command, parse
from eeplan.deployment._variables import IN_FUNCTION, Variables, unknown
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
_ASKS = ("[", "[[", "test", "let", "grep", "pgrep", "which", "command", "type")
_ONLY_TALKS = ("echo", "printf", "pkill", "killall", "logger", *(name for name in _ASKS if name != "command"))
_ELSEWHERE = ("ssh", "pdsh", "srun", "mpirun", "docker", "podman", "kubectl")
_TAKES_A_SCRIPT = ("eval", "bash", "sh", "zsh", "su", "tmux", "screen", *_ELSEWHERE)
_PLAIN = dict(zip("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", ("'", "'", '"', '"', "--", "--", "-"), strict=True))


class Launch(NamedTuple):
    """`hint` is the side that the nearest comment names. A `local` one surely runs where the script does."""

    program: str
    arguments: list[str]
    environment: dict[str, str]
    file: str
    line: int
    hint: str
    local: bool


class _Body(NamedTuple):
    file: str
    nodes: list[Command | Block]


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _parsed(name: str, scripts: Mapping[str, str]) -> list[Command | Block]:
    try:
        return parse(scripts[name])
    except PlanError as error:
        raise error.within(name) from None


def side_named_in(text: str) -> str:
    """'prefill' or 'decode' if `text` speaks of only that one."""
    sides = {"prefill" if found[1] else "decode" for found in _SIDE.finditer(text.lower()) if found.lastindex}
    return sides.pop() if len(sides) == 1 else ""


class Shell:
    """`launches` in order, and the `cut_off` lines: flags that a lost backslash parted from a launch.

    It walks `scripts[name]`, which may run or source the others: those are `used`. `work` is what is spent already.
    """

    def __init__(self, name: str, scripts: Mapping[str, str], given: Mapping[str, str], work: int = 0) -> None:
        self.variables = Variables(given, work)
        self.used: set[str] = set()
        self._scripts, self._files = scripts, [name]
        self._by_file_name: dict[str, list[str]] = {}
        for other in scripts:
            self._by_file_name.setdefault(file_name(other), []).append(other)
        self.launches: list[Launch] = []
        self.cut_off: list[tuple[str, int, str]] = []
        self._exported = set(given)
        self._export_all = self._after_launch = False
        self._functions: dict[str, _Body] = {}
        self._called: set[str] = set()
        self._hint = ""
        self._walk(_parsed(name, scripts), local=True)
        for function, body in list(self._functions.items()):  # It may be called by a name that is not known yet.
            if function not in self._called:
                self._hint = side_named_in(function)
                self._call(body, {}, local=False)

    def _walk(self, nodes: Sequence[Command | Block], local: bool) -> None:
        before = Command([], 0)
        status: bool | None = True
        for node in nodes:
            self.variables.spend(20)
            command = node if isinstance(node, Command) else Command(["{"], 0)
            self._hint = side_named_in(command.comment) or self._hint
            if not command.words:
                continue
            runs = runs_after(before.end, status)
            if isinstance(node, Block) and before.end == "()":
                self._functions[before.words[-1]] = _Body(self._files[-1], node.branches[0])
            elif runs is None:
                self._merge([self._scoped([node], local=False), {}])
            elif runs and command.end != "()":
                if command.words[0] in _ASKS or command.words[-1] == "]]":
                    status = truth(command, self.variables)
                else:  # It is taken to succeed, unless the script itself allows for a failure.
                    status = None if command.end == "||" else True
                if isinstance(node, Block):
                    self._block(node, local)
                else:
                    self._command(node, local)
            before = command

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
            values[name] = agreed(name, [outcome.get(name, values.get(name)) for outcome in outcomes])

    def _block(self, block: Block, local: bool) -> None:
        kind, *head = block.head.words
        if kind in ("{", "("):
            assigned = self._scoped(block.branches[0], local)
            self._merge([assigned if kind == "{" else {}])
            return
        if kind == "for":
            hint, (name, items) = self._hint, turns(head, self.variables)
            for item in items or ():
                self._hint = hint
                self._merge([self._scoped(block.branches[0], local, {name: [item]})])
            if items is not None:
                return
            self._forget([name.partition(";")[0]])
        branches = possible(block, self.variables)
        self._merge([self._scoped(branch, local and len(branches) == 1) for branch in branches])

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
            where = f"{self._files[-1]}: line {command.line}"
            raise PlanError(f"{where}: a shell does not read {command.odd!r} as {plain!r}", "retype it")
        if self._after_launch and words[0].lstrip().startswith(("-", "{")):  # Read on, so that it is one mistake.
            self.cut_off.append((self._files[-1], command.line, words[0]))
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
        elif words[0] in ("read", "mapfile", "getopts", "let"):
            self._forget([word for word in words[1:] if words[0] != "let" or re.search(r"\+\+|--|[^<>=!]=[^=]", word)])
        elif words[0] == "shift":
            self.variables.shift("".join(words[1:2]))
        elif words[0] == "set" and words[1:2] in (["-a"], ["+a"]):
            self._export_all = words[1] == "-a"
        else:
            expanded = [new for word in words for new in self.variables.words(word, split=not _ASSIGNMENT.match(word))]
            if command.document is not None and any(word in _TAKES_A_SCRIPT for word in expanded):
                expanded.append("\n" + self.variables.document(*command.document))
            self._run(expanded, command.line, local)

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
            self._called.add(program)
            self._hint = side_named_in(program) or self._hint
            own = prefix | {"@": words[words.index(program) + 1 :], IN_FUNCTION: []}
            self._merge([self._call(self._functions[program], own, local)])
        elif other := self._script_in(words):
            name, at = other
            self.used.add(name)
            self.variables.spend(len(self._scripts[name]))
            own = prefix | ({"@": words[at + 1 :], IN_FUNCTION: []} if words[at + 1 :] else {})
            assigned = self._call(_Body(name, _parsed(name, self._scripts)), own, local)
            self._merge([assigned if program in ("source", ".") else {}])
        elif any(word.rpartition("/")[2] in _TAKES_A_SCRIPT for word in words):
            scripts = [" ".join(words[1:])] if program == "eval" else words
            for script in scripts:
                if re.search(r"(vllm|sglang)(\s++serve|\.)", script) and " " in script:
                    self.variables.spend(10 * len(script))
                    self._exported.update(prefix)
                    self._scoped(parse(script, line), local, prefix)

    def _script_in(self, words: list[str]) -> tuple[str, int] | None:
        """The given script that a command runs or sources, and where among the words it stands."""
        for at, word in enumerate(words[:12]):
            names = self._by_file_name.get(word.rpartition("/")[2], [])
            runs = all(_ASSIGNMENT.match(w) or w == "nohup" for w in words[:at]) or words[0] in ("source", ".")
            if len(names) == 1 and names[0] not in self._files and (runs or {*words[:at]} & {*_TAKES_A_SCRIPT}):
                return names[0], at
        return None

    def _call(self, body: _Body, own: _Values, local: bool) -> _Values:
        """Walk a function or a script, with its `own` variables, and return what it assigns to others."""
        self._exported.update(own.keys() - {"@", IN_FUNCTION})
        self._files.append(body.file)
        assigned = self._scoped(body.nodes, local, own)
        self._files.pop()
        private = {*own, *(key.removeprefix("local ") for key in assigned if " " in key)}
        return {key: value for key, value in assigned.items() if key not in private and " " not in key}

    def _launch(self, program: str, rest: str, prefix: _Values, line: int, local: bool) -> None:
        if len(self.launches) == MAX_SERVERS:
            raise PlanError(f"the scripts launch more than {MAX_SERVERS} servers, which is the limit", "pass fewer")
        self.variables.spend(len(self._exported))
        values = {name: self.variables.values.get(name) for name in self._exported} | prefix
        environment = {name: value[0] for name, value in values.items() if value}
        given = self.variables.given
        environment |= {name: given[name] for name, value in environment.items() if UNKNOWN in value and name in given}
        self.launches.append(
            Launch(program, rest.split("\0")[:-1], environment, self._files[-1], line, self._hint, local)
        )
        self._hint, self._after_launch = "", True
