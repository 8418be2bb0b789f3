"""The builtins that set variables. Each maps its arguments and a state to the next state."""

import re
from collections.abc import Callable, Sequence

from eeplan.deployment._gaps import UNKNOWN, Gap, from_outside, gaps
from eeplan.deployment._shell._state import ARGUMENTS, EXPORTS_ALL, OUTSIDE, SHIFTED, UNSET, Outcome, State, Variable
from eeplan.deployment._shell._tree import ALL_ARGUMENTS, Input, Text, VariableAssignment
from eeplan.deployment._shell._words import Words

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
ASSIGNMENT = re.compile(rf"(?P<name>{NAME.pattern})(?P<plus>\+?)=(?P<value>.*)", re.DOTALL)

_READ_OPTIONS_WITH_VALUES = "adinNptu"


def hidden_key(calls: int, name: str) -> str:
    """Under which a state keeps the variable that a local of the function at that depth hides."""
    return f"{calls} {name}"


def declare(command: str, arguments: Sequence[str | VariableAssignment], words: Words, calls: int) -> State:
    """`export`, `local` and their kin, inside `calls` functions."""
    options = "".join(word for word in arguments if isinstance(word, str) and word.startswith(("-", "+")))
    if {"f", "F", "p"} & set(options):
        return words.state
    is_local = calls > 0 and command in ("local", "declare", "typeset") and "g" not in options
    assignments: list[tuple[str, VariableAssignment | None]] = []
    for word in arguments:  # All are expanded before any is assigned.
        if isinstance(word, VariableAssignment):
            assignments.append((word.name, _expanded(word, words)))
        elif found := ASSIGNMENT.fullmatch(word):
            value = (Text(found["value"], is_quoted=True),)
            parsed = VariableAssignment(found["name"], index=None, appends=bool(found["plus"]), value=value)
            assignments.append((parsed.name, parsed))
        elif NAME.fullmatch(word):
            assignments.append((word, None))
        elif UNKNOWN in word:
            words.state = words.state.forget_all(f"after `{command} {word}`")
    for name, assignment in assignments:
        old = words.state.get(name)
        if is_local and hidden_key(calls, name) not in words.state.variables:
            words.state = words.state.having({hidden_key(calls, name): old, name: Variable((), old.is_exported)})
        if assignment and "n" in options and command != "export":  # Another name may now change that variable.
            words.state = _unfollowed(words.state, words.text(assignment.value), "named by `declare -n`")
        if assignment:
            words.assign(assignment)
        words.state = _with_attributes(words.state, name, command, options)
    return words.state


def _expanded(assignment: VariableAssignment, words: Words) -> VariableAssignment:
    if assignment.elements is not None or all(isinstance(part, Text) for part in assignment.value):
        return assignment
    value = (Text(words.text(assignment.value), is_quoted=True),)
    return VariableAssignment(assignment.name, assignment.index, assignment.appends, value)


def _unfollowed(state: State, name: str, cause: str) -> State:
    if not NAME.fullmatch(name):
        return state.forget_all(cause)
    state = state.forget([name], cause)
    return state.having({name: state.get(name)._replace(is_followed=False)})


def _with_attributes(state: State, name: str, command: str, options: str) -> State:
    variable = state.get(name)
    if command == "export" or "x" in options:
        is_exported = "+" not in options and not (command == "export" and "n" in options)
        variable = variable._replace(is_exported=is_exported)
    state = state.having({name: variable})
    if command != "export" and set(options) & set("iAlun"):
        return _unfollowed(state, name, f"declared with {options}")
    if command == "readonly" or "r" in options:
        return state.having({name: variable._replace(is_followed=False)})
    return state


def _unset(arguments: Sequence[str], state: State) -> State:
    if "-f" in arguments:
        return state._replace(functions={name: f for name, f in state.functions.items() if name not in arguments})
    for word in arguments:
        if UNKNOWN in word:
            state = state.forget_all(f"after `unset {word}`")
        elif name := NAME.match(word):
            state = _unset_one(name[0], state, has_index=name[0] != word)
    return state


def _unset_one(name: str, state: State, *, has_index: bool) -> State:
    if has_index or not state.get(name).is_followed:
        return state.forget([name], "partly unset")
    may_uncover_what_a_local_hid = any(key.endswith(f" {name}") for key in state.variables)
    if may_uncover_what_a_local_hid:
        return state.forget([name], "unset in a function")
    return state.having({name: UNSET})


def _shift(arguments: Sequence[str], state: State) -> State:
    count = "".join(arguments[:1]) or "1"
    items = state.get(ARGUMENTS).items or ()
    shifted = "".join(state.get(SHIFTED).items or ())
    is_open = not re.fullmatch("[0-9]{1,3}", count) or UNKNOWN in shifted
    if is_open or any(gap.is_many for gap in gaps("".join(items[: int(count)]))):
        return _with_arguments(state, [Gap("$@", is_many=True).mark])
    if shifted:
        state = state.having({SHIFTED: Variable((str(int(shifted) + int(count)),))})
    elif int(count) > len(items):
        return state
    return state.having({ARGUMENTS: Variable(items[int(count) :], is_array=True)})


def _with_arguments(state: State, arguments: Sequence[str]) -> State:
    return state.having({ARGUMENTS: Variable(tuple(arguments), is_array=True), SHIFTED: UNSET})


def _set(arguments: Sequence[str], state: State) -> State:
    words = list(arguments)
    while words and words[0] != "--" and words[0].startswith(("-", "+")):
        option = words.pop(0)
        long_name = words.pop(0) if option.endswith("o") and words else ""
        if "a" in option or long_name == "allexport":
            state = state.having({EXPORTS_ALL: Variable(("on",)) if option[0] == "-" else OUTSIDE})
    if not words:
        return state
    return _with_arguments(state, words[1:] if words[0] == "--" else words)


def _printf(arguments: Sequence[str], state: State) -> State:
    return _forget(arguments[1:2], state, "printf") if "-v" in arguments[:1] else state


def _mapfile(arguments: Sequence[str], state: State) -> State:
    return _forget(arguments[-1:], state, "mapfile")


def _forget(words: Sequence[str], state: State, command: str) -> State:
    if UNKNOWN in "".join(words):
        return state.forget_all(f"after `{command}` into a name that is not known")
    return state.forget([found[0] for found in map(NAME.match, words) if found], f"set by `{command}`")


def _let(arguments: Sequence[str], state: State) -> State:
    text = " ".join(arguments)
    return _forget([text] if UNKNOWN in text else NAME.findall(text), state, "let")


def _trap(arguments: Sequence[str], state: State) -> State:
    """What its command assigns may change at any time, unless it runs only at the end."""
    if set(arguments[1:]) & {"DEBUG", "ERR", "RETURN"}:
        for name in re.findall(rf"({NAME.pattern})\+?=", arguments[0]):
            state = _unfollowed(state, name, "set by a `trap`")
    return state


def getopts(arguments: Sequence[str], words: Words) -> Outcome:
    """Followed only where there is nothing for it to read."""
    if words.arguments(ALL_ARGUMENTS) or arguments[2:]:
        return Outcome.of(_forget([*arguments[1:2], "OPTARG", "OPTIND"], words.state, "getopts"), None)
    return Outcome(None, _forget(arguments[1:2], words.state.assign("OPTIND", ["1"]), "getopts"))


def read(arguments: Sequence[str], expander: Words, source: Input | None) -> State:
    """Follows two idioms with `-r`: `-d ''` for a whole here-document, and `-a` for a list in a string."""
    text = expander.text(source.text) if source else None
    state = expander.state
    separators = next(iter(state.get("IFS").items or ()), None)
    options: dict[str, str] = {}
    words = list(arguments)
    while words and words[0].startswith("-"):
        for letter in words.pop(0)[1:]:
            options[letter] = words.pop(0) if letter in _READ_OPTIONS_WITH_VALUES and words else ""
    reads_it_whole = options == {"r": "", "d": ""} and len(words) == 1
    if text is not None and reads_it_whole and separators in (None, ""):
        return state.assign(words[0], [text.strip(" \t\n") if separators is None else text])
    if text is not None and set(options) == {"r", "a"} and separators in (None, " ", ",", ":", ";"):
        line, _, _ = text.partition("\n")
        return state.assign(options["a"], _fields(line, separators), is_array=True)
    return _forget([*words, options.get("a", "REPLY")], state, "read")


def _fields(line: str, separator: str | None) -> list[str]:
    """`line` as `read -a` splits it. A `separator` of None is the default `IFS`."""
    if missing := gaps(line):
        return [missing[0]._replace(is_many=True).mark]
    if separator is None:
        return re.findall("[^ \t]+", line)
    if separator == " ":
        return re.findall("[^ ]+", line)
    return line.removesuffix(separator).split(separator) if line else []


def script_arguments(given: Sequence[str | None]) -> dict[str, Variable]:
    """For a script that is started from outside, with the arguments that the user gives."""
    items = tuple(from_outside(str(n)).mark if word is None else word for n, word in enumerate(given, 1))
    return {ARGUMENTS: Variable(items, is_array=True), SHIFTED: Variable(("0",))}


SETTERS: dict[str, Callable[[Sequence[str], State], State]] = {
    "unset": _unset,
    "shift": _shift,
    "let": _let,
    "trap": _trap,
    "set": _set,
    "printf": _printf,
    "mapfile": _mapfile,
    "readarray": _mapfile,
}
