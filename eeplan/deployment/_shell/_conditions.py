"""The tests of `[ ]`, `[[ ]]` and `case`. An answer of None is "not known"."""

import fnmatch
import operator
import re
from collections.abc import Sequence
from typing import Any

from eeplan.deployment._gaps import MARK, UNKNOWN, Gap, gaps, only_gap
from eeplan.deployment._shell._tree import Text, Word, plain
from eeplan.deployment._shell._words import Words

_NUMERIC: dict[str, Any] = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NUMBER = re.compile("0|-?[1-9][0-9]{0,15}")
_MAX_TOKENS = 64
_NESTING: dict[str | None, int] = {"(": 1, ")": -1}


def _outermost(joiner: str, signs: Sequence[str | None]) -> int | None:
    """Where `joiner` first stands between two operands, outside all brackets."""
    depth = 0
    for at, sign in enumerate(signs):
        depth += _NESTING.get(sign, 0)
        if sign == joiner and depth == 0 and 0 < at < len(signs) - 1:
            return at
    return None


class Tester:
    """`doubt` is the first gap that left an answer open."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self.doubt: Gap | None = None

    def _not_known(self, *texts: str) -> bool | None:
        self.doubt = self.doubt or next(iter(gaps("".join(texts))), None)
        return None

    def matches(self, text: str, pattern: str) -> bool | None:
        self._words.outside.note_numbers(text, pattern)
        if gap := only_gap(text):
            self._words.outside.note_word(gap.variable, pattern)
        if pattern == "*":
            return True
        if UNKNOWN in text + pattern or re.search(r"\[\^|\[:|\\", pattern):
            return self._not_known(text, pattern)
        return fnmatch.fnmatchcase(text, pattern)

    def command(self, arguments: Sequence[str]) -> bool | None:
        """`[ ARGUMENTS ]`, whose words are expanded already."""
        if any(gap.is_many for gap in gaps("".join(arguments))) and len(arguments) > 3:
            return self._not_known(*arguments)
        return self._expression(
            [(Text(argument, is_quoted=True),) for argument in arguments], list(arguments), ("-o", "-a")
        )

    def keyword(self, tokens: Sequence[Word]) -> bool | None:
        """`[[ TOKENS ]]`"""
        return self._expression(tokens, [plain(token) for token in tokens], ("||", "&&"))

    def _expression(self, tokens: Sequence[Word], signs: Sequence[str | None], joiners: tuple[str, str]) -> bool | None:
        """`signs` has the text of each token that may be an operator. `joiners` spell "or" and "and"."""
        if len(tokens) > _MAX_TOKENS:
            return None
        for joiner, decisive in zip(joiners, (True, False), strict=True):  # One true side decides an "or".
            if (at := _outermost(joiner, signs)) is None:
                continue
            left = self._expression(tokens[:at], signs[:at], joiners)
            if left is decisive:
                return left
            right = self._expression(tokens[at + 1 :], signs[at + 1 :], joiners)
            return right if right is decisive or left is not None else None
        if len(signs) > 2 and (signs[0], signs[-1]) == ("(", ")"):
            return self._expression(tokens[1:-1], signs[1:-1], joiners)
        if len(signs) > 1 and signs[0] == "!":
            answer = self._expression(tokens[1:], signs[1:], joiners)
            return None if answer is None else not answer
        return self._primary(tokens, signs, is_keyword=joiners[0] == "||")

    def _primary(self, tokens: Sequence[Word], signs: Sequence[str | None], *, is_keyword: bool) -> bool | None:
        text = self._words.text
        match list(signs):
            case []:
                return False
            case [_] | ["-n" | "-z", _]:
                value = text(tokens[-1])
                if UNKNOWN in value and not MARK.sub("", value).strip():
                    return self._not_known(value)
                asks_if_empty = len(signs) == 2 and signs[0] == "-z"
                return not value if asks_if_empty else bool(value)
            case [_, "=" | "==" | "!=" as sign, _]:
                same = self.matches(text(tokens[0]), self._words.pattern(tokens[-1]))
                if same is None or sign != "!=":
                    return same
                return not same
            case [_, str(sign), _] if sign in _NUMERIC:
                a, b = (self._words.number(t) if is_keyword else text(t) for t in (tokens[0], tokens[-1]))
                self._words.outside.note_numbers(a, b)
                if _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b):
                    return bool(_NUMERIC[sign](int(a), int(b)))
                return self._not_known(a, b)
        for token in tokens:  # It tests a file, say. Its expansions may still assign.
            text(token)
        return None
