"""One simple command: an assignment, a function, a builtin, another script, or a launch."""

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence

from eeplan.deployment._finding import Finding, placed, unresolved
from eeplan.deployment._gaps import MARK, UNKNOWN, brief, only_gap
from eeplan.deployment._launch import (
    DP_LAUNCHER,
    MENTIONS_A_LAUNCH,
    Launch,
    Program,
    Script,
    check_count,
    file_name,
    find_program,
    side_named_in,
)
from eeplan.deployment._shell import _builtins
from eeplan.deployment._shell._conditions import Tester
from eeplan.deployment._shell._flow import ControlFlow, Jump
from eeplan.deployment._shell._outside import Files, Outside, beside
from eeplan.deployment._shell._parser import DECLARES, parse
from eeplan.deployment._shell._state import ARGUMENTS, SHIFTED, UNSET, Defined, Outcome, State, Variable
from eeplan.deployment._shell._tree import Body, Simple, Substitution, VariableAssignment, plain
from eeplan.deployment._shell._words import Words
from eeplan.deployment._shell._wrappers import SHELLS, TAKE_A_SCRIPT, TYPE_A_COMMAND, Command, unwrap
from eeplan.errors import PlanError

_ONLY_TALKS = ("echo", "cat", "tee", "logger", "grep", "pgrep", "pkill", "killall", "which", "type", "alias")
_PASSES_ON = ("sudo", "nohup", "env", "setsid", "xargs", "docker", "podman", "tmux")
_STOPS_SERVERS = re.compile(r"kill|stop|clean_?up|tear_?down|shutdown|scancel|^wait$")
# What sets up a toolkit or an interpreter, and leaves a launch's own variables alone.
_SETS_UP = re.compile(
    r"set_?env\.(ba)?sh|setvars\.sh|activate\b|conda|mamba|pyenv|\.?bashrc|[./_]profile\b|cargo/env|modules?\.sh|ssh-agent"
)
_PLAIN = dict(zip("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", ("'", "'", '"', '"', "--", "--", "-"), strict=True))
_parsed = functools.lru_cache(maxsize=64)(parse)


class Shell(ControlFlow):
    """One reading of a script. `may_call_anything` once it has run a command whose name is not known."""

    def __init__(self, script: Script, outside: Outside, files: Files) -> None:
        super().__init__(script.file, script.place, outside, files)
        self.launches: list[Launch] = []
        self.findings: dict[Finding, None] = {}
        self.may_call_anything = False
        self.called: set[Defined] = set()
        self.written: dict[str, Script] = {}
        self.hint = script.hint
        self._harness = script.harness
        self._open: tuple[Script, ...] = (script,)
        self._calls = 0
        self._is_in_eval = False
        self._follows_launch = False
        self._machines = 0

    def parsed(self, script: Script) -> Body:
        self.files.spend(len(script.text) // 16)
        try:
            return _parsed(script.text, script.line)
        except PlanError as error:
            raise error.within(brief(script.file)) from None

    def simple(self, command: Simple, state: State) -> Outcome:
        words = self.words(state)
        self.note(command.comment)
        self.hint = side_named_in(words.text(command.output)) or self.hint
        count = next((n for n, word in enumerate(command.words) if not isinstance(word, VariableAssignment)), None)
        prefix = [word for word in command.words[:count] if isinstance(word, VariableAssignment)]
        rest = command.words[len(prefix) :]
        follows_launch = self._follows_launch
        self._follows_launch = False
        if rest and (name := plain(rest[0])) in DECLARES:
            self._refuse_typography(command, ["="])
            given: list[str | VariableAssignment] = []
            for word in rest[1:]:
                given += [word] if isinstance(word, VariableAssignment) else words.arguments(word)
            return Outcome(_builtins.declare(str(name), given, words, self._calls))

        arguments = [new for word in rest if not isinstance(word, VariableAssignment) for new in words.arguments(word)]
        self._refuse_typography(command, arguments or ["="])
        before = {each.name: words.state.get(each.name) for each in prefix}
        for assignment in prefix:
            words.assign(assignment)
        if not arguments:
            may_fail = any(isinstance(part, Substitution) for each in prefix for part in each.value)
            return Outcome.of(words.state, None if may_fail else True)
        if follows_launch and arguments[0].lstrip().startswith(("-", "{")):
            self._continue_launch(arguments, command.line)
            return Outcome.of(words.state.having(before), None)

        # The prefix holds for this command alone.
        own = {each.name: words.state.get(each.name)._replace(is_exported=True) for each in prefix}
        outcome = self._command(arguments, command, self.words(words.state.having(own)))
        return outcome.changed(lambda end: end.having(before)) if own else outcome

    def _refuse_typography(self, command: Simple, arguments: Sequence[str]) -> None:
        if command.odd and arguments[0] not in _ONLY_TALKS and re.search("vllm|sglang|=|^-", " ".join(arguments)):
            cause = f"a shell does not read {command.odd!r} as {_PLAIN.get(command.odd, ' ')!r}"
            raise PlanError(f"{brief(self.file)}: line {command.line}: {cause}", "retype it")

    def _report(self, line: int, finding: Finding) -> None:
        if not self.is_dry_run:
            self.findings[placed(finding, f"{brief(self.file)}:{line}")] = None

    def _continue_launch(self, arguments: Sequence[str], line: int) -> None:
        """Reads on past a lost backslash, so that it is one mistake."""
        self._follows_launch = True
        if self.is_dry_run:
            return
        last = self.launches[-1]
        self.launches[-1] = last._replace(arguments=(*last.arguments, *arguments))
        if not self._harness:
            message = (
                f"{brief(arguments[0])} and what follows are cut off from the launch, so the shell runs them as a "
                "command; end the line before with a backslash, with no space after it and no comment or blank line "
                "between"
            )
            self._report(line, Finding("error", "script", "", message))

    def _command(self, arguments: Sequence[str], command: Simple, words: Words) -> Outcome:
        name, *rest = arguments
        state = words.state
        if name in state.functions:
            return Outcome.any_of([self.call(each, rest, state) for each in state.functions[name]])
        if name in ("command", "builtin") and rest and not rest[0].startswith("-"):
            arguments = rest
            name, *rest = arguments
        if (outcome := self._builtin(name, rest, command, words)) is not None:
            return outcome
        if name == "exec" and rest:
            self.jumps.append(Jump("exit", self._program(rest, command, words)))
            return Outcome()
        outcome = self._program(arguments, command, words)
        if UNKNOWN in name and not find_program(arguments):
            return Outcome.any_of([outcome, *self._unknown_command(name, rest, command.line, state)])
        return outcome

    def _builtin(self, name: str, rest: Sequence[str], command: Simple, words: Words) -> Outcome | None:
        state = words.state
        match name:
            case "true" | ":" | "false":
                return Outcome.of(state, name != "false")
            case "echo":
                self.hint = side_named_in(" ".join(rest)) or self.hint
                return Outcome(state)
            case "[" | "test":
                conditions = Tester(words)
                return Outcome.of(state, conditions.command(rest[:-1] if name == "[" else rest), conditions.doubt)
            case "exit" | "return" | "break" | "continue":
                return self._jump(name, "".join(rest[:1]), state)
            case "getopts":
                return _builtins.getopts(rest, words)
            case "read":
                return Outcome.of(_builtins.read(rest, words, command.input), None)
            case "eval":
                return self._eval(" ".join(rest), command.line, state)
            case "source" | "." if rest:
                return self._source(rest[0], rest[1:], state)
            case _ if name in DECLARES:
                return Outcome(_builtins.declare(name, rest, words, self._calls))
            case _ if name in _builtins.SETTERS:
                return Outcome.of(_builtins.SETTERS[name](rest, state), None if name in ("shift", "let") else True)
        return None

    def _jump(self, kind: str, argument: str, state: State) -> Outcome:
        is_number = bool(re.fullmatch("[0-9]{1,2}", argument))
        if kind in ("exit", "return"):
            self.jumps.append(Jump(kind, Outcome.of(state, int(argument) == 0 if is_number else None, state.doubt)))
        elif not self.loops:
            return Outcome(state)
        else:
            counts = [int(argument or 1)] if is_number or not argument else range(1, self.loops + 1)
            self.jumps += [Jump(kind, Outcome(state), min(count, self.loops)) for count in counts]
        return Outcome()

    def call(self, defined: Defined, arguments: Sequence[str], state: State) -> Outcome:
        self.called.add(defined)
        self.hint = side_named_in(defined.function.name) or self.hint
        inside = state.having({ARGUMENTS: Variable(tuple(arguments), is_array=True), SHIFTED: UNSET})
        with self.setting(file=defined.file, _calls=self._calls + 1, loops=0):
            outcome = self.caught(lambda: self.run(defined.function.body, inside), "return")
            own = _builtins.hidden_key(self._calls, "")

        def after_return(end: State) -> State:
            hidden = {key.removeprefix(own): value for key, value in end.variables.items() if key.startswith(own)}
            others = {key: value for key, value in end.variables.items() if not key.startswith(own)}
            return end._replace(variables=others | hidden | {key: state.get(key) for key in (ARGUMENTS, SHIFTED)})

        return outcome.changed(after_return)

    def _unknown_command(self, name: str, rest: Sequence[str], line: int, state: State) -> list[Outcome]:
        """What else it may do than run a program: call a function that its name fits, or in `eval`, anything."""
        gap = only_gap(name)
        if gap is None:
            fits = fnmatch.filter(state.functions, MARK.sub("*", name))
            return [self.call(each, rest, state) for function in fits for each in state.functions[function]]
        self.may_call_anything = True
        if gap.is_launch:
            self._report(line, unresolved("a launch", name, "so it was not checked"))
        if self._is_in_eval and not _SETS_UP.search(gap.label):
            return [Outcome(state.forget_all(f"after `eval {gap.label}`"))]
        return []

    def _eval(self, text: str, line: int, state: State) -> Outcome:
        if (body := self._inner(text, line)) is None:
            return Outcome.of(state.forget_all("after an `eval` that was not followed"), None)
        with self.setting(_is_in_eval=True):
            return self.body(body, state)

    def _inner(self, text: str, line: int) -> Body | None:
        """A script that is a word of another. None if its gaps hide how it is built."""
        try:
            return self.parsed(Script(self.file, text, line))
        except PlanError:
            if not MENTIONS_A_LAUNCH.search(text):
                return None
            if UNKNOWN not in text:
                raise
        self._report(line, unresolved("a launch", text, "so it was not checked"))
        return None

    def _find(self, path: str) -> Script | None:
        """A script that this one wrote, or one that was given. None also for one that is being read."""
        name = file_name(path) if file_name(path) in self.written else self.files.find(path, self.file)
        script = None if name is None else self.written.get(name) or self.files.scripts[name]
        if script is None or any(script.text is each.text for each in self._open):
            return None
        self.files.used.add(str(name))
        if script.file != self.file:
            self.files.used.add(script.file)
        return script

    def _source(self, path: str, arguments: Sequence[str], state: State) -> Outcome:
        if (script := self._find(path)) is None:
            if not _SETS_UP.search(brief(path)):
                self.files.wanted.add(beside(self.file, path))
                state = state.forget_all(f"which {file_name(path)} may change", f"pass {brief(file_name(path))} too")
            return Outcome.of(state, None)
        own = {ARGUMENTS: Variable(tuple(arguments), is_array=True), SHIFTED: UNSET} if arguments else {}
        with self.setting(file=script.file, _open=(*self._open, script)):
            outcome = self.caught(lambda: self.body(self.parsed(script), state.having(own)), "return")
        return outcome.changed(lambda end: end.having({key: state.get(key) for key in own}))

    def _exported(self, state: State) -> dict[str, str]:
        given = {name: value for name, value in self.outside.given.items() if not name.isdigit()}
        values = {name: value for name, value in given.items() if state.get(name).items is None}
        for name, variable in state.variables.items():
            is_text = not variable.is_array and " " not in name
            is_passed_on = variable.is_exported or name in given
            if variable.items and is_text and is_passed_on:
                values[name] = given.get(name, variable.items[0]) if UNKNOWN in variable.items[0] else variable.items[0]
        return values

    def _program(self, arguments: Sequence[str], simple: Simple, words: Words) -> Outcome:
        state = words.state
        names = [file_name(word) for word in arguments]
        document = None if simple.input is None else Script(self.file, words.text(simple.input.text), simple.input.line)
        if document and names[0] in ("cat", "tee"):
            self.written[file_name(words.text(simple.output) if names[0] == "cat" else arguments[-1])] = document
        programs = names[:2] if names[0] in _PASSES_ON else names[:1]
        if "-0" not in arguments and any(map(_STOPS_SERVERS.search, programs)):
            state = state._replace(started=frozenset())
        if re.search(r"\bray start\b|multi-node-serving|run_cluster", " ".join(arguments)):
            self.place = self.place._replace(has_scheduler=True)
        if names[0] in _ONLY_TALKS:
            return Outcome.of(state, None)

        self._machines += 1
        exported = self._exported(state)
        command = unwrap(arguments, self.place, exported, f"{self.place.run} command {self._machines}")
        environment = {**(exported if command.inherits else {}), **command.environment}
        if command.inherits and state.has_unread_environment:
            command = command._replace(place=command.place._replace(has_unread_environment=True))
        program = find_program(command.words)
        if program and set(_ONLY_TALKS).isdisjoint(command.words[: program.words.start]):
            return Outcome.of(self._launch(program, command, environment, simple.line, state), None)
        if (found := self._script_in(command.words, document, simple.line)) is None:
            return Outcome.of(state, None)
        script, body, own = found
        variables = {name: Variable((value,), is_exported=True) for name, value in environment.items()}
        inside = State(variables | {ARGUMENTS: Variable(tuple(own), is_array=True)}, {}, state.started, state.doubt)
        opened = (*self._open, script)
        with self.setting(file=script.file, _open=opened, place=command.place, _calls=0, _is_in_eval=False):
            return Outcome.of(self.in_child(state, body, inside).state or state, None)

    def _script_in(
        self, words: Sequence[str], document: Script | None, line: int
    ) -> tuple[Script, Body, Sequence[str]] | None:
        """The script that a command runs, with its commands and its arguments."""
        takes_a_script = False
        names = set(map(file_name, words))
        types_a_command = not names.isdisjoint(TYPE_A_COMMAND)
        for at, word in enumerate(words):
            is_first = all(_builtins.ASSIGNMENT.match(w) or w in _PASSES_ON for w in words[:at])
            is_typed = types_a_command and MENTIONS_A_LAUNCH.search(word)
            is_a_command_line = is_typed or re.fullmatch("-[a-z]*c[a-z]*|--wrap", words[at - 1])
            may_be_a_file = (takes_a_script or is_first) and " " not in word
            if takes_a_script and " " in word and is_a_command_line:
                body = self._inner(word, line)
                return None if body is None else (Script(self.file, word), body, words[at + 2 :])
            if may_be_a_file and (script := self._find(word)):
                return script, self.parsed(script), words[at + 1 :]
            if takes_a_script and (gap := only_gap(word)) and gap.is_launch:
                self._report(line, unresolved("a launch", word, "so it was not checked"))
            takes_a_script |= file_name(word) in TAKE_A_SCRIPT
        if document is None or names.isdisjoint(SHELLS):
            return None
        body = self._inner(document.text, document.line)  # A shell reads the here-document.
        arguments = words[words.index("--") + 1 :] if "--" in words else ()
        return (document, body, arguments) if body else None

    def _launch(
        self, program: Program, command: Command, environment: Mapping[str, str], line: int, state: State
    ) -> State:
        arguments = tuple(command.words[program.words.stop :])
        asks_for_help = any(word.partition("=")[0] in ("--help", "-h", "--version") for word in arguments)
        is_only_named = program.name == DP_LAUNCHER and not any(word.startswith("--dp") for word in arguments)
        if asks_for_help or is_only_named or not arguments:
            return state
        self._follows_launch = True
        if self.is_dry_run:
            return state
        check_count(len(self.launches) + 1)
        self.files.spend(len(environment) + len(self.launches))
        place = command.place._replace(number=len(self.launches), after=state.started)
        self.launches.append(
            Launch(
                program=program.name,
                arguments=arguments,
                environment=environment,
                file=self.file,
                line=line,
                hint=self.hint,
                comment=self.comment,
                place=place,
                harness=self._harness or program.harness,
            )
        )
        self.hint = ""
        self.comment = ""
        return state._replace(started=state.started | {place.number})
