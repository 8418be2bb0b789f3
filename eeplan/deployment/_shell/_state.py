"""What is known at one point of a script, and what is still known where two branches meet."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from eeplan.deployment._gaps import ANY_FLAG, Gap, gaps, only_gap
from eeplan.deployment._launch import MENTIONS_A_LAUNCH
from eeplan.deployment._shell._tree import Function

# Keys that no variable can have.
ARGUMENTS = "@"
SHIFTED = "@ shifted"  # By how many. Only a script that was started from outside has it.
EXPORTS_ALL = "set -a"

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")
_ORDINARY = re.compile(r"[A-Za-z_]\w*")


class Variable(NamedTuple):
    """`items` has one string unless it is an array or unset. It is None for a variable that comes from outside.

    One that is not `is_followed` has an attribute such as `declare -i`, so what is assigned to it is not known.
    """

    items: tuple[str, ...] | None
    is_exported: bool = False
    is_array: bool = False
    is_followed: bool = True


OUTSIDE = Variable(None)
UNSET = Variable(())


class Defined(NamedTuple):
    file: str
    function: Function


class State(NamedTuple):
    """`functions` has each definition that may be in force. `started` has the launches that surely came before.

    `doubt` is what the last open condition depends on.
    """

    variables: Mapping[str, Variable]
    functions: Mapping[str, tuple[Defined, ...]]
    started: frozenset[int] = frozenset()
    doubt: Gap | None = None
    has_unread_environment: bool = False

    def get(self, name: str) -> Variable:
        return self.variables.get(name, OUTSIDE)

    def having(self, changes: Mapping[str, Variable]) -> "State":
        return self._replace(variables={**self.variables, **changes})

    @property
    def exports_all(self) -> bool:
        """Whether `set -a` may be in force."""
        return bool(self.get(EXPORTS_ALL).items)

    def assign(self, name: str, items: Sequence[str], *, is_array: bool = False) -> "State":
        old = self.get(name)
        if not old.is_followed:
            return self.forget([name], "declared with an attribute")
        exported = old.is_exported or self.exports_all
        return self.having({name: Variable(tuple(items), exported, is_array)})

    def forget(self, names: Iterable[str], cause: str, cure: str = "") -> "State":
        changes = {}
        for name in names:
            old = self.get(name)
            gap = Gap(f"${name} ({cause})", name if _ORDINARY.fullmatch(name) else "", is_many=True, cure=cure)
            changes[name] = old._replace(
                items=(gap._replace(is_launch=_may_launch(old.items or ())).mark,),
                is_exported=old.is_exported or self.exports_all,
            )
        return self.having(changes)

    def forget_all(self, cause: str, cure: str = "") -> "State":
        """After commands that are not known ran in this very shell."""
        names = [name for name in self.variables if _ORDINARY.fullmatch(name) and name != "IFS"]
        return self.forget(names, cause, cure)._replace(has_unread_environment=True)


class Outcome(NamedTuple):
    """The state after a command if it succeeds, and if it fails. None where it cannot."""

    success: State | None = None
    failure: State | None = None

    @classmethod
    def of(cls, state: State, status: bool | None, doubt: Gap | None = None) -> "Outcome":
        if status is None:
            state = state._replace(doubt=doubt)
            return cls(state, state)
        return cls(state, None) if status else cls(None, state)

    @classmethod
    def any_of(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        return cls(join(*(each.success for each in outcomes)), join(*(each.failure for each in outcomes)))

    @property
    def state(self) -> State | None:
        return join(self.success, self.failure)

    def changed(self, change: Callable[[State], State]) -> "Outcome":
        """This outcome with `change` applied to each state that it has."""
        return Outcome(*(None if state is None else change(state) for state in self))


def join(*states: State | None) -> State | None:
    """What holds whichever of these states the script is in."""
    joined = None
    for state in states:
        if joined is None:
            joined = state
        elif state is not None and state is not joined:
            joined = _join_two(joined, state)
    return joined


def _join_two(a: State, b: State) -> State:
    doubt = a.doubt or b.doubt
    variables = a.variables
    if variables is not b.variables:
        names = sorted({*a.variables, *b.variables})
        variables = {name: _either(name, a.get(name), b.get(name), doubt) for name in names}
    functions = a.functions
    if functions is not b.functions:
        functions = {
            name: tuple(dict.fromkeys((*a.functions.get(name, ()), *b.functions.get(name, ()))))
            for name in {**a.functions, **b.functions}
        }
    unread = a.has_unread_environment or b.has_unread_environment
    return State(variables, functions, started=a.started & b.started, doubt=doubt, has_unread_environment=unread)


def _may_launch(items: Sequence[str]) -> bool:
    text = " ".join(items)
    return bool(MENTIONS_A_LAUNCH.search(text)) or any(gap.is_launch for gap in gaps(text))


def _either(name: str, a: Variable, b: Variable, doubt: Gap | None) -> Variable:
    if a == b:
        return a
    name = name.split(" ")[-1]  # A function keeps what its locals hide under "DEPTH NAME".
    if doubt and doubt.variable:
        gap = Gap(f"${name} (set under a condition on {doubt.label})", doubt.variable, cure=doubt.cure)
    else:
        gap = Gap(f"${name} (set under a condition)", name if _ORDINARY.fullmatch(name) else "")
    is_array = a.is_array or b.is_array
    a_words = _words(a.items or (), is_array)
    b_words = _words(b.items or (), is_array)
    gap = gap._replace(
        is_many=is_array or not (_is_one_word(a_words) and _is_one_word(b_words)),
        is_launch=_may_launch(a_words) or _may_launch(b_words),
    )
    items = [gap.mark]
    if a.items is not None and b.items is not None and a.is_exported == b.is_exported:
        items = _with_other_flags(a_words, b_words, gap) or items
    value = tuple(items) if is_array else (" ".join(items),)
    return Variable(value, a.is_exported or b.is_exported, is_array, a.is_followed and b.is_followed)


def _is_one_word(words: Sequence[str]) -> bool:
    return len(words) == 1 and not any(gap.is_many for gap in gaps(words[0]))


def _words(items: Sequence[str], is_array: bool) -> list[str]:
    return list(items) if is_array else re.findall("[^ ]+", "".join(items))


def _with_other_flags(a: Sequence[str], b: Sequence[str], gap: Gap) -> list[str]:
    """Where two lists of words end in different flags, the words before those are still known."""
    shared = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    for length in range(shared, -1, -1):
        rests = [words[length:] for words in (a, b) if words[length:]]
        if rests and all(_may_be_a_flag(rest[0], is_first=length == 0) for rest in rests):
            flags = sorted({flag for rest in rests for flag in _flags_in(rest)})
            ending = gap._replace(is_many=True, flags=tuple(flags), is_launch=any(map(_may_launch, rests)))
            return [*a[:length], ending.mark]
    return []


def _may_be_a_flag(word: str, *, is_first: bool) -> bool:
    """A gap that is a variable's first word may be any value."""
    if _FLAG.match(word) or any(gap.flags for gap in gaps(word)):
        return True
    return not is_first and only_gap(word) is not None


def _flags_in(words: Sequence[str]) -> Iterable[str]:
    for before, word in zip(["", *words], words, strict=False):
        if flag := _FLAG.match(word):
            yield flag[0]
        for gap in gaps(word):
            is_a_value = (flag or _FLAG.match(before)) and not gap.is_many
            yield from gap.flags
            if not gap.flags and not is_a_value:
                yield ANY_FLAG
