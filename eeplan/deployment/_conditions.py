"""Which branches of a block run, and what a loop goes over, as far as the variables settle it. None is "not known"."""

import operator
import re
from collections.abc import Sequence
from typing import Any

from eeplan.deployment._syntax import BARE, UNKNOWN, Block, Command, mark
from eeplan.deployment._variables import Variables, unknown

_MAX_TURNS = 64
_NUMERIC: dict[str, Any] = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COUNTER = re.compile(r"\(\(\s*+(\w++)\s*+=([^;]++);\s*+\1\s*+<(=?+)([^;]++);\s*+(?:\1\+\+|\+\+\1)\s*+\)\)")


def _matches(text: str, pattern: str) -> bool | None:
    """Quotes are gone by now, so only the usual wildcard, a last `*`, is taken for one."""
    if re.search(rf"[{UNKNOWN}*?\[]", pattern.removesuffix("*")) or (UNKNOWN in text and pattern != "*"):
        return None
    return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern


def truth(command: Command | Block, variables: Variables) -> bool | None:
    """The outcome of a comparison. `[[ a && b ]]` arrives as two commands, each with one of the brackets."""
    if isinstance(command, Block):
        return None
    if command.words[:1] == ["getopts"]:
        return None if variables.words(mark(BARE, "$@")) else False
    words = [variables.words(w, split=False)[0] for w in command.words[:6] if w not in ("[", "[[", "test", "]", "]]")]
    if UNKNOWN in "".join(words):
        return None
    match words:
        case ["-n" | "-z" as test, text]:
            return bool(text) == (test == "-n")
        case [text, "=" | "==" | "!=" as test, pattern]:
            return None if (same := _matches(text, pattern)) is None else same != (test == "!=")
        case [a, test, b] if test in _NUMERIC and re.fullmatch(r"\d{1,9} \d{1,9}", f"{a} {b}"):
            return bool(_NUMERIC[test](int(a), int(b)))
    return None


def runs_after(before: str, status: bool | None) -> bool | None:
    """Whether a command runs, given the operator before it and the outcome so far."""
    if before not in ("&&", "||"):
        return True
    return None if status is None else status == (before == "&&")


def _condition(branch: Sequence[Command | Block], variables: Variables) -> bool | None:
    status: bool | None = None
    before = ""
    for node in branch:
        if isinstance(node, Block) or node.words == ["!"]:
            return None
        if node.words in (["then"], ["do"], ["else"]):
            return node.words == ["else"] or status
        if node.words and node.words != ["elif"]:
            if (runs := runs_after(before, status)) is None:
                return None
            status, before = truth(node, variables) if runs else status, node.end
    return None


def _chosen(block: Block, number: int, variables: Variables) -> bool | None:
    kind, *head = block.head.words
    if kind != "case":
        return _condition(block.branches[number], variables) if kind in ("if", "while") else None
    patterns = [node.comment for node in block.branches[number] if isinstance(node, Command) and node.end == "pattern"]
    subject, *patterns = (
        variables.words(w, split=False)[0] for w in ("".join(head[:1]), *head[2:][: not number], *patterns)
    )
    verdicts = [_matches(subject, pattern) for pattern in patterns]
    return True if any(verdicts) else None if None in verdicts else False


def possible(block: Block, variables: Variables) -> list[Sequence[Command | Block]]:
    """The branches of which one runs, with an empty one if it may be that none does."""
    branches: list[Sequence[Command | Block]] = []
    for number, branch in enumerate(block.branches):
        variables.spend(len(branch))
        if (verdict := _chosen(block, number, variables)) is not False:
            branches.append(branch)
        if verdict and block.head.words[0] != "while":
            return branches
    return [*branches, []]


def agreed(name: str, outcomes: Sequence[list[str] | None]) -> list[str]:
    """A variable's value after branches. Where some only add flags to it, what they add to is still known."""
    known = [outcome for outcome in outcomes if outcome is not None]
    if len(known) == len(outcomes):
        least = min(known, key=lambda value: sum(len(item) + 1 for item in value))
        more = unknown(f"${name} (more flags under a condition)")
        if all(value == least for value in known):
            return least
        if all(value[: len(least)] == least for value in known) and least:
            return [*least, more]
        if all(len(value) == 1 for value in known) and all(f"{v[0]} ".startswith(f"{least[0]} ") for v in known):
            return [f"{least[0]} {more}"]
    return [unknown(f"${name} (set under a condition)")]


def turns(head: Sequence[str], variables: Variables) -> tuple[str, list[str] | None]:
    """The variable of `for HEAD`, and its values."""
    if counter := _COUNTER.fullmatch("".join(head[1:2])):
        first, last = variables.arithmetic(counter[2]), variables.arithmetic(counter[4])
        name, ends = counter[1], first and last and (int(first), int(last) + bool(counter[3]))
    elif list(head[1:2]) == ["in"]:
        name, items = head[0], [item for word in head[2:] for item in variables.words(word)]
        if not (braces := re.fullmatch(r"\{(\d{1,4})\.\.(\d{1,4})\}", " ".join(items))):
            return name, None if len(items) > _MAX_TURNS or re.search(f"[{UNKNOWN}*?{{]", "".join(items)) else items
        ends = int(braces[1]), int(braces[2]) + 1
    else:
        return " ".join(head), None
    return name, list(map(str, range(*ends))) if ends and ends[1] - ends[0] <= _MAX_TURNS else None
